//! Permits and reservations: charges that may still be given back.
//!
//! A refund must not mint tokens (take 10, refill, spend 10, refund 10, spend again). Had a
//! reservation been smaller from the start, the level would have been higher ever since, but
//! never above full. So a claim can give back no more than the *least* deficit since it was made.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use crate::amount::Grains;
use crate::time::Instant;

/// Past this many open reservations on one key, the oldest becomes final.
const MOST_RESERVATIONS: usize = 65_536;

#[derive(Clone, Copy)]
pub(super) struct Open {
    pub(super) id: NonZeroU64,
    pub(super) cost: u64,
    pub(super) made: Instant,
    /// The least that the hand's deficit has been since. An older claim's is never larger.
    pub(super) least_deficit: Grains,
}

/// One key's open claims, oldest first.
#[derive(Default)]
pub(super) struct Claims {
    open: VecDeque<Open>,
    total: u64,
}

impl Claims {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The cost of all of them.
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn oldest(&self) -> Option<&Open> {
        self.open.front()
    }

    pub(super) fn open(&mut self, claim: Open, is_permit: bool) {
        if !is_permit && self.open.len() == MOST_RESERVATIONS {
            self.close(self.open[0].id);
        }
        if self.open.capacity() == 0 {
            // Most keys never have two at once.
            self.open.reserve_exact(1);
        }
        self.total = self.total.saturating_add(claim.cost);
        self.open.push_back(claim);
    }

    pub(super) fn close(&mut self, id: NonZeroU64) -> Option<Open> {
        let at = self.open.binary_search_by_key(&id, |claim| claim.id).ok()?;
        let claim = self.open.remove(at)?;
        self.total = self.total.saturating_sub(claim.cost);
        Some(claim)
    }

    /// Notes the hand's deficit. Call it before anything raises that.
    pub(super) fn observe(&mut self, deficit: Grains) {
        for claim in self
            .open
            .iter_mut()
            .rev()
            .take_while(|claim| claim.least_deficit > deficit)
        {
            claim.least_deficit = deficit;
        }
    }

    /// Rewrites history as if `closed` had cost `refund` less.
    pub(super) fn refunded(&mut self, closed: &Open, refund: Grains) {
        for claim in &mut self.open {
            claim.least_deficit = if claim.id > closed.id {
                claim.least_deficit - refund
            } else {
                claim.least_deficit.min(closed.least_deficit - refund)
            };
        }
    }
}
