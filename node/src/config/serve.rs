//! The tables that only `driftgate serve` acts on. An embedded node reads and ignores them, so
//! that one file can serve both.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use driftgate_crdt::text::Span;
use driftgate_crdt::{Limit, Overshoot};
use serde::Deserialize;

use super::{Invalid, values};

/// The `[serve]` table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ServeConfig {
    /// A Unix socket for the HTTP API. With it, a TCP port is opened only if `[http]` names one.
    pub socket: Option<PathBuf>,
    /// Holds the token for operator actions. Without one they are off.
    pub operator_token_file: Option<PathBuf>,
    /// Holds the token that every check must carry. Without one, checks need none.
    pub check_token_file: Option<PathBuf>,
    /// The most connections open at once, over all listeners.
    pub max_connections: usize,
    /// The most reservations and permits that callers have not yet ended.
    pub max_reservations: usize,
    /// How long after SIGTERM new connections are still served, while `/readyz` answers 503.
    pub drain: Span,
}

impl Default for ServeConfig {
    fn default() -> Self {
        Self {
            socket: None,
            operator_token_file: None,
            check_token_file: None,
            max_connections: 10_000,
            max_reservations: 100_000,
            drain: Span(Duration::ZERO),
        }
    }
}

impl ServeConfig {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        for (key, most) in [
            ("max_connections", self.max_connections),
            ("max_reservations", self.max_reservations),
        ] {
            if most == 0 {
                return Err(Invalid::at(
                    "serve",
                    None,
                    key,
                    format!("`{key}` must be at least 1"),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [
            &mut self.socket,
            &mut self.operator_token_file,
            &mut self.check_token_file,
        ]
        .into_iter()
        .flatten()
    }
}

#[cfg(feature = "layer")]
impl super::Config {
    /// The TCP address of the daemon's HTTP API: `[http] listen`, or else `127.0.0.1:8429` unless
    /// there is a Unix socket.
    pub fn http_address(&self) -> Option<SocketAddr> {
        let usual = (Ipv4Addr::LOCALHOST, 8429).into();
        self.http
            .listen
            .or(self.serve.socket.is_none().then_some(usual))
    }
}

/// The `[envoy]` table: Envoy's rate limit service.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EnvoyConfig {
    /// Where to serve gRPC.
    #[serde(deserialize_with = "values::listen")]
    pub listen: SocketAddr,
    /// Files in the format of envoyproxy/ratelimit, or directories of them.
    pub files: Vec<PathBuf>,
    /// The overshoot of every limit in those files.
    pub overshoot: Overshoot,
    /// Their `max_wait`, if not the usual one. A caller's deadline shortens it.
    pub max_wait: Option<Span>,
    /// The limits that Envoy may send along in a descriptor.
    pub overrides: Vec<Limit>,
}

impl Default for EnvoyConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8081).into(),
            files: Vec::new(),
            overshoot: Overshoot::default(),
            max_wait: None,
            overrides: Vec::new(),
        }
    }
}

impl EnvoyConfig {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.files.is_empty() {
            let message = "[envoy] needs `files`, as in files = [\"ratelimit.yaml\"]";
            return Err(Invalid::at("envoy", None, "files", message));
        }
        Ok(())
    }
}
