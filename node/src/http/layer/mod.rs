//! The tower layer.

mod body;
mod future;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use axum::extract::ConnectInfo;
use axum::extract::connect_info::MockConnectInfo;
use bytes::Bytes;
use http::{Extensions, Request, Response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use self::body::Occupied;
pub use self::body::ResponseBody;
pub use self::future::ResponseFuture;
use super::gate::{Begun, Permits};
use super::{Gate, RequestHead, Rule, RuleError};
use crate::Node;

type ShedWhen = Arc<dyn Fn(&RequestHead<'_>) -> bool + Send + Sync>;

/// A tower layer that applies a node's rules to an axum, hyper or tonic service.
///
/// A rule that is keyed by address needs the peer's. The layer finds axum's `ConnectInfo` and, with
/// the `tonic` feature, tonic's `TcpConnectInfo`; otherwise give it with
/// [`with_peer`](Self::with_peer). Without it, such requests get a 500 that says so.
///
/// Clones count their requests in flight together.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    gate: Gate,
    peer: Option<IpAddr>,
    shed_when: Option<ShedWhen>,
    in_flight: Arc<AtomicUsize>,
}

impl Node {
    /// A tower layer that enforces this node's `[[rule]]` tables. Until some rule names a policy
    /// to charge, every policy applies to every request, keyed by the client's address.
    pub fn layer(&self) -> RateLimitLayer {
        RateLimitLayer(Arc::new(Settings {
            gate: self.gate(),
            peer: None,
            shed_when: None,
            in_flight: Arc::default(),
        }))
    }
}

impl RateLimitLayer {
    /// Adds rules from code to those of the configuration. They outlast reloads, though one lapses
    /// while its policy is missing.
    pub fn with_rules(mut self, rules: impl IntoIterator<Item = Rule>) -> Result<Self, RuleError> {
        Arc::make_mut(&mut self.0).gate = self.0.gate.with_rules(rules.into_iter().collect())?;
        Ok(self)
    }

    /// Says who the peer is: for hyper, on a clone for each connection; for a Unix socket, an
    /// address that `trusted_proxies` lists.
    pub fn with_peer(mut self, peer: IpAddr) -> Self {
        Arc::make_mut(&mut self.0).peer = Some(peer);
        self
    }

    /// Answers 503, and charges nothing, whenever `overloaded` says so.
    pub fn shed_when(
        mut self,
        overloaded: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).shed_when = Some(Arc::new(overloaded));
        self
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        let layer = self.clone();
        RateLimit { inner, layer }
    }
}

/// The service that a [`RateLimitLayer`] makes.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    layer: RateLimitLayer,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    In: Body,
    Out: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let settings = &*self.layer.0;
        let compiled = settings.gate.current();
        let peer = settings.peer.or_else(|| find_peer(request.extensions()));
        let head = RequestHead::of(&request, peer);

        let limit = compiled.config.http.max_in_flight;
        let slot = limit.map(|limit| Slot::take(&settings.in_flight, limit));
        let overloaded = matches!(slot, Some(None))
            || settings
                .shed_when
                .as_ref()
                .is_some_and(|overloaded| overloaded(&head));
        let begun = if overloaded {
            Begun::Decided(settings.gate.shed(&compiled, &head))
        } else {
            settings.gate.begin(&compiled, &head, Permits::Kept)
        };

        let (slot, config) = (slot.flatten(), &compiled.config);
        match begun {
            Begun::Admitted(answer) => ResponseFuture::running(
                self.inner.call(request),
                answer,
                Occupied::new(Vec::new(), slot),
            ),
            Begun::Decided(outcome) => {
                ResponseFuture::decided(outcome, &mut self.inner, request, slot, config)
            }
            Begun::Waiting(pending) => {
                // The service that was made ready is the one that must take the request.
                let spare = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, spare);
                ResponseFuture::waiting(pending, ready, request, slot, Arc::clone(config))
            }
        }
    }
}

#[inline]
fn find_peer(extensions: &Extensions) -> Option<IpAddr> {
    if let Some(ConnectInfo(peer)) = extensions.get::<ConnectInfo<SocketAddr>>() {
        return Some(peer.ip());
    }
    #[cfg(feature = "tonic")]
    if let Some(info) = extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return Some(info.remote_addr()?.ip());
    }
    let mocked = extensions
        .get::<MockConnectInfo<SocketAddr>>()
        .map(|mock| &mock.0);
    mocked.or_else(|| extensions.get()).map(SocketAddr::ip)
}

/// A place among the requests in flight.
#[derive(Debug)]
struct Slot(Arc<AtomicUsize>);

impl Slot {
    fn take(in_flight: &Arc<AtomicUsize>, limit: usize) -> Option<Self> {
        let one_more = |count| (count < limit).then_some(count + 1);
        let taken = in_flight.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        taken.ok().map(|_| Self(Arc::clone(in_flight)))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
