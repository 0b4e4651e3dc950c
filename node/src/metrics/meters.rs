//! The counts that the node keeps outside the engine. None of them is on the request path.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use driftgate_crdt::Instant;
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};

const WAIT_BUCKETS: [f64; 11] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 1.0,
];

/// What a frame is counted as.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Limiter,
    Membership,
}

impl Kind {
    pub(super) const LABELS: [&str; 2] = ["limiter", "membership"];
}

/// Why a frame was not sent, or not used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dropped {
    Unreachable,
    SlowPeer,
    Malformed,
}

impl Dropped {
    pub(super) const LABELS: [&str; 3] = ["unreachable", "slow_peer", "malformed"];
}

/// Frames in one direction, by [`Kind`].
#[derive(Default)]
pub(crate) struct Traffic {
    pub(super) frames: [Counter; 2],
    pub(super) bytes: [Counter; 2],
}

impl Traffic {
    pub(crate) fn add(&self, kind: Kind, bytes: usize) {
        self.frames[kind as usize].inc();
        self.bytes[kind as usize].inc_by(bytes as u64);
    }

    pub(crate) fn limiter_frames(&self) -> u64 {
        self.frames[Kind::Limiter as usize].get()
    }
}

pub(crate) struct Meters {
    pub(crate) waits: Histogram,
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
    pub(super) dropped: [Counter; 3],
    pub(super) reloads_applied: Counter,
    pub(super) reloads_rejected: Counter,
    pub(super) tasks: AtomicU64,
    reload_error: Mutex<Option<String>>,
    driven_at: AtomicU64,
}

impl Meters {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            waits: Histogram::new(WAIT_BUCKETS),
            sent: Traffic::default(),
            received: Traffic::default(),
            dropped: Default::default(),
            reloads_applied: Counter::default(),
            reloads_rejected: Counter::default(),
            tasks: AtomicU64::new(0),
            reload_error: Mutex::default(),
            driven_at: AtomicU64::new(now.as_nanos()),
        }
    }

    pub(crate) fn dropped(&self, reason: Dropped) {
        self.dropped[reason as usize].inc();
    }

    pub(crate) fn reloaded(&self, error: Option<String>) {
        match error {
            None => self.reloads_applied.inc(),
            Some(_) => self.reloads_rejected.inc(),
        };
        *self.reload_error.lock() = error;
    }

    /// Why the latest reload was rejected, if it was.
    pub(crate) fn reload_error(&self) -> Option<String> {
        self.reload_error.lock().clone()
    }

    /// The driver's sign of life.
    pub(crate) fn driven(&self, now: Instant, tasks: usize) {
        self.driven_at.store(now.as_nanos(), Relaxed);
        self.tasks.store(tasks as u64, Relaxed);
    }

    pub(crate) fn driven_at(&self) -> Instant {
        Instant::from_nanos(self.driven_at.load(Relaxed))
    }
}
