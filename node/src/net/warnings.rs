//! Warnings that a peer can provoke, kept from flooding the log.

use std::{
    collections::HashSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(30);
const MAX_PER_PERIOD: usize = 32;

/// Logs each kind of warning once per peer and period, up to a limit for all peers.
pub(super) struct Warnings(Mutex<(Instant, HashSet<(SocketAddr, &'static str)>)>);

impl Warnings {
    pub(super) fn new() -> Self {
        Self(Mutex::new((Instant::now(), HashSet::new())))
    }

    pub(super) fn warn(&self, peer: SocketAddr, what: &'static str, cause: &str) {
        let (since, logged) = &mut *self.0.lock();
        if since.elapsed() >= PERIOD {
            *since = Instant::now();
            logged.clear();
        }
        if logged.len() < MAX_PER_PERIOD && logged.insert((peer, what)) {
            tracing::warn!(%peer, cause, "{what}");
        }
    }
}
