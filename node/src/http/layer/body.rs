//! The response body, which keeps a request's permits until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::Slot;
use crate::Decision;

/// What a request occupies while it is in flight. Dropping it frees all of it.
#[derive(Debug, Default)]
pub(super) struct Occupied {
    _permits: Vec<Decision>,
    _slot: Option<Slot>,
}

impl Occupied {
    #[inline]
    pub(super) fn new(permits: Vec<Decision>, slot: Option<Slot>) -> Self {
        Self {
            _permits: permits,
            _slot: slot,
        }
    }
}

pin_project! {
    /// The inner service's response body, or a refusal's.
    ///
    /// The request's concurrency permits are freed when it ends, fails or is dropped.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    #[derive(Debug)]
    enum Kind<B> {
        Inner { #[pin] body: B, occupied: Occupied },
        Refusal { rest: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, occupied: Occupied) -> Self {
        let kind = Kind::Inner { body, occupied };
        Self { kind }
    }

    pub(super) fn refusal(rest: Bytes) -> Self {
        let kind = Kind::Refusal { rest };
        Self { kind }
    }
}

/// An empty body. tonic's own layers need one for the errors that they make.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            KindProjection::Inner { mut body, occupied } => {
                let frame = ready!(body.as_mut().poll_frame(cx));
                // Before the last frame leaves, so that the client's next request finds them free.
                let goes_on =
                    matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !body.is_end_stream();
                if !goes_on {
                    *occupied = Occupied::default();
                }
                Poll::Ready(frame)
            }
            KindProjection::Refusal { rest } => {
                Poll::Ready((!rest.is_empty()).then(|| Ok(Frame::data(std::mem::take(rest)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Refusal { rest } => rest.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Refusal { rest } => SizeHint::with_exact(rest.len() as u64),
        }
    }
}
