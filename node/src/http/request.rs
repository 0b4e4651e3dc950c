//! What rules can see of a request.

use std::net::IpAddr;

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{Extensions, HeaderMap, Method, Request};
use http_body::Body;

use super::{HttpConfig, path};

/// The head of a request, and where it came from.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    method: &'a Method,
    target: &'a str,
    headers: &'a HeaderMap,
    extensions: Option<&'a Extensions>,
    host: Option<&'a str>,
    body_size: Option<Option<u64>>,
    peer: Option<IpAddr>,
    via_gateway: bool,
}

impl<'a> RequestHead<'a> {
    /// A request for `target`, which is the path and query as they were sent.
    pub fn new(method: &'a Method, target: &'a str, headers: &'a HeaderMap) -> Self {
        Self {
            method,
            target,
            headers,
            extensions: None,
            host: None,
            body_size: None,
            peer: None,
            via_gateway: false,
        }
    }

    /// Says who connected. The forwarded header is believed only if that is a trusted proxy.
    #[must_use]
    pub fn with_peer(mut self, peer: IpAddr) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Says that the peer is a gateway, and is trusted whatever `trusted_proxies` says. The
    /// gateway's own address is never taken for the client's.
    #[must_use]
    pub fn via_gateway(mut self) -> Self {
        self.via_gateway = true;
        self
    }

    /// Says which host was asked for, if the `Host` header does not.
    #[must_use]
    pub fn with_host(mut self, host: &'a str) -> Self {
        self.host = Some(host);
        self
    }

    /// Says how long the body is (`None`: unknown), if the headers do not.
    #[must_use]
    pub fn with_body_size(mut self, bytes: Option<u64>) -> Self {
        self.body_size = Some(bytes);
        self
    }

    /// The head of a request that the layer holds whole.
    #[inline]
    pub(super) fn of<B: Body>(request: &'a Request<B>, peer: Option<IpAddr>) -> Self {
        let uri = request.uri();
        Self {
            method: request.method(),
            target: uri.path_and_query().map_or("/", |target| target.as_str()),
            headers: request.headers(),
            extensions: Some(request.extensions()),
            host: uri.authority().map(|authority| authority.host()),
            body_size: Some(request.body().size_hint().exact()),
            peer,
            via_gateway: false,
        }
    }

    /// Adds the path's segments to `segments`, if all servers read it alike.
    #[inline]
    pub(super) fn plain_segments(&self, segments: &mut path::Segments<'a>) -> bool {
        path::split_plain(self.target, segments)
    }

    /// The method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The path as it was sent, not normalised.
    pub fn path(&self) -> &'a str {
        path::split_target(self.target).0
    }

    /// The query as it was sent, without its `?`.
    pub fn query(&self) -> &'a str {
        path::split_target(self.target).1
    }

    /// All the headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// A header's first value, if it is text.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// A value that an earlier layer, such as authentication, put into the request's extensions.
    pub fn extension<T: Send + Sync + 'static>(&self) -> Option<&'a T> {
        self.extensions?.get()
    }

    /// The host that was asked for, without a port or a final dot.
    pub fn host(&self) -> Option<&'a str> {
        let host = self
            .host
            .or_else(|| self.headers.get(HOST)?.to_str().ok())?;
        let name = match host.rsplit_once(':') {
            Some((name, port)) if !port.ends_with(']') => name,
            _ => host,
        };
        Some(name.trim_end_matches('.'))
    }

    /// The length of the body in bytes, if it is known before it is read.
    pub fn body_size(&self) -> Option<u64> {
        if let Some(Some(exact)) = self.body_size {
            return Some(exact);
        }
        if self.headers.contains_key(TRANSFER_ENCODING) {
            return None;
        }
        match self.headers.get(CONTENT_LENGTH) {
            Some(length) => length.to_str().ok()?.parse().ok(),
            None => {
                let bodiless = self.method.is_safe() || self.method == Method::DELETE;
                (bodiless && self.body_size.is_none()).then_some(0)
            }
        }
    }

    #[inline]
    pub(super) fn client(&self, config: &HttpConfig) -> Option<IpAddr> {
        if self.via_gateway {
            config.forwarded_client(self.headers)
        } else {
            Some(config.client_address(self.peer?, self.headers))
        }
    }

    pub(super) fn is_from_trusted_proxy(&self, config: &HttpConfig) -> bool {
        self.via_gateway
            || self
                .peer
                .is_some_and(|peer| config.trusts(peer.to_canonical()))
    }

    /// Whether the peer looks like a proxy of our own that `trusted_proxies` leaves out.
    pub(super) fn is_from_unlisted_proxy(&self, config: &HttpConfig) -> bool {
        let is_local = |peer: IpAddr| match peer.to_canonical() {
            IpAddr::V4(peer) => peer.is_private() || peer.is_loopback(),
            IpAddr::V6(peer) => peer.is_unique_local() || peer.is_loopback(),
        };
        config.trusted_proxies.is_empty()
            && !self.via_gateway
            && self.peer.is_some_and(is_local)
            && self.headers.contains_key(&config.forwarded_header)
    }
}
