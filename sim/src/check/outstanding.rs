//! Tokens that each come back at a known time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Nanos;

/// The spends inside a sliding window, or the permits in flight.
#[derive(Default)]
pub(super) struct Outstanding {
    returns: BinaryHeap<Reverse<(Nanos, u64)>>,
    total: u64,
}

impl Outstanding {
    /// The tokens still out at `now`, which never goes back.
    pub fn at(&mut self, now: Nanos) -> u64 {
        while let Some(&Reverse((back, cost))) = self.returns.peek()
            && back <= now
        {
            self.returns.pop();
            self.total = self.total.saturating_sub(cost);
        }
        self.total
    }

    /// The same without forgetting anything.
    pub fn peek(&self, now: Nanos) -> u64 {
        let out = self.returns.iter().filter(|entry| entry.0.0 > now);
        out.fold(0, |total, entry| total.saturating_add(entry.0.1))
    }

    pub fn add(&mut self, cost: u64, back: Nanos) {
        self.returns.push(Reverse((back, cost)));
        self.total = self.total.saturating_add(cost);
    }
}
