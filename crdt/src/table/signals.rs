//! How the request path tells the engine that it has left work.

use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use super::entry::Mark;
// From the parent, so that the model check in `tests/signals.rs` can put loom's in their place.
use super::{AtomicBool, Mutex};

/// For each mark, the shards that have it. A shard lists itself only when its first key gets the
/// mark, so this is off the path of nearly every check.
#[derive(Default)]
pub(super) struct Signals {
    shards: [Mutex<Vec<u16>>; Mark::ALL.len()],
    /// Whether each list has anything. Written under the list's lock, read without it.
    raised: [AtomicBool; Mark::ALL.len()],
    waker: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Signals {
    pub(super) fn new(shards: usize) -> Self {
        Self {
            shards: Mark::ALL.map(|_| Mutex::new(Vec::with_capacity(shards))),
            ..Self::default()
        }
    }

    pub(super) fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        // There is one engine to wake, so a second waker has nothing to add.
        let _ = self.waker.set(waker);
    }

    #[cold]
    pub(super) fn raise(&self, mark: Mark, shard: u16) {
        let mut shards = self.shards[mark as usize].lock();
        shards.push(shard);
        let first = !self.raised[mark as usize].swap(true, Ordering::Release);
        drop(shards);
        if let Some(wake) = self.waker.get().filter(|_| first) {
            wake();
        }
    }

    #[inline]
    pub(super) fn is_raised(&self, mark: Mark) -> bool {
        self.raised[mark as usize].load(Ordering::Acquire)
    }

    /// Moves the shards that have `mark` to the end of `into`.
    pub(super) fn take(&self, mark: Mark, into: &mut Vec<u16>) {
        let mut shards = self.shards[mark as usize].lock();
        into.append(&mut shards);
        self.raised[mark as usize].store(false, Ordering::Release);
    }
}
