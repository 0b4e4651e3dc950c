//! The response future. It allocates only for a request that waits or is refused.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::Slot;
use super::body::{Occupied, ResponseBody};
use crate::Config;
use crate::http::gate::Pending;
use crate::http::{Answer, Outcome, Reservation, STAMP_HEADER};

pin_project! {
    /// The future of a [`RateLimit`](super::RateLimit) service.
    #[must_use]
    pub struct ResponseFuture<S, B> where S: Service<Request<B>> {
        #[pin]
        state: State<S::Future, Waiting<S, B>>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, W> {
        Running { #[pin] inner: F, answer: Answer, occupied: Occupied },
        Refused { response: Option<Response<Bytes>> },
        Waiting { pending: Pending, rest: Option<Box<W>> },
    }
}

struct Waiting<S, B> {
    service: S,
    request: Request<B>,
    slot: Option<Slot>,
    config: Arc<Config>,
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    #[inline]
    pub(super) fn running(inner: S::Future, answer: Answer, occupied: Occupied) -> Self {
        let state = State::Running {
            inner,
            answer,
            occupied,
        };
        Self { state }
    }

    #[inline(never)]
    pub(super) fn decided(
        outcome: Outcome,
        service: &mut S,
        mut request: Request<B>,
        slot: Option<Slot>,
        config: &Config,
    ) -> Self {
        let Outcome {
            answer,
            stamp,
            permits,
            reserved,
        } = outcome;
        if !answer.is_allowed() {
            let response = Some(refusal(answer, request.headers(), config));
            let state = State::Refused { response };
            return Self { state };
        }
        if let Some(stamp) = stamp {
            request.headers_mut().insert(STAMP_HEADER, stamp);
        }
        if !reserved.is_empty() {
            let extensions = request.extensions_mut();
            extensions
                .get_or_insert_default::<Reservation>()
                .add(reserved);
        }
        Self::running(service.call(request), answer, Occupied::new(permits, slot))
    }

    pub(super) fn waiting(
        pending: Pending,
        service: S,
        request: Request<B>,
        slot: Option<Slot>,
        config: Arc<Config>,
    ) -> Self {
        let rest = Some(Box::new(Waiting {
            service,
            request,
            slot,
            config,
        }));
        let state = State::Waiting { pending, rest };
        Self { state }
    }
}

#[cold]
fn refusal(answer: Answer, headers: &HeaderMap, config: &Config) -> Response<Bytes> {
    let is_grpc = |kind: &&http::HeaderValue| kind.as_bytes().starts_with(b"application/grpc");
    match headers.get(CONTENT_TYPE).filter(is_grpc) {
        Some(kind) => {
            let mut response = answer.into_grpc_response();
            // A gRPC-Web client takes only its own type.
            if kind.as_bytes().starts_with(b"application/grpc-web") {
                let own = http::HeaderValue::from_static("application/grpc-web+proto");
                response.headers_mut().insert(CONTENT_TYPE, own);
            }
            response
        }
        None => answer.into_response(config.http.request_id(headers)),
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const FINISHED: &str = "polled after it had finished";
        loop {
            match self.as_mut().project().state.project() {
                StateProjection::Running {
                    inner,
                    answer,
                    occupied,
                } => {
                    let mut result = ready!(inner.poll(cx));
                    if let Ok(response) = &mut result {
                        answer.take_quota_headers(response.headers_mut());
                    }
                    let occupied = std::mem::take(occupied);
                    let wrap = |body| ResponseBody::inner(body, occupied);
                    return Poll::Ready(result.map(|response| response.map(wrap)));
                }
                StateProjection::Refused { response } => {
                    let response = response.take().expect(FINISHED);
                    return Poll::Ready(Ok(response.map(ResponseBody::refusal)));
                }
                StateProjection::Waiting { pending, rest } => {
                    let outcome = ready!(pending.as_mut().poll(cx));
                    let Waiting {
                        mut service,
                        request,
                        slot,
                        config,
                    } = *rest.take().expect(FINISHED);
                    self.set(Self::decided(outcome, &mut service, request, slot, &config));
                }
            }
        }
    }
}
