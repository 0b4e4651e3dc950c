//! What a shard counts for status and metrics, under the lock that a check holds anyway.

use smallvec::SmallVec;

use super::slab::{Place, Slab};
use crate::ids::PolicyId;

/// How many of its most refused keys each shard remembers.
const LOUDEST: usize = 10;

#[derive(Default)]
#[repr(C)]
pub(super) struct Stats {
    /// Refused and allowed checks, by policy. The first few lie beside the lock.
    pub(super) decisions: SmallVec<[[u64; 2]; 3]>,
    /// Places of keys that are refused often. One that has moved is found again at its next
    /// refusals.
    pub(super) loudest: [Place; LOUDEST],
    /// Keys dropped from a full table before they were full.
    pub(super) evictions: u64,
}

impl Stats {
    /// Makes room to count `policy`, so that counting never allocates.
    #[inline]
    pub(super) fn cover(&mut self, policy: PolicyId) {
        if self.decisions.len() <= policy.index() {
            self.decisions.resize(policy.index() + 1, [0; 2]);
        }
    }

    #[inline(always)]
    pub(super) fn count(&mut self, policy: PolicyId, allowed: bool) {
        self.decisions.as_mut_slice()[policy.index()][usize::from(allowed)] += 1;
    }

    #[inline(always)]
    pub(super) fn note_refusal(&mut self, place: Place, refusals: u32, slab: &Slab) {
        // Ranking reads ten other keys, so it is done at the 1st, 16th, 256th... refusal.
        if refusals.is_power_of_two() && refusals.trailing_zeros().is_multiple_of(4) {
            self.rank(place, slab);
        }
    }

    #[cold]
    fn rank(&mut self, place: Place, slab: &Slab) {
        let listed = self.loudest;
        if listed.contains(&place) {
            return;
        }
        let weight = |nth: usize| {
            let live = listed[nth] < slab.len() && !listed[..nth].contains(&listed[nth]);
            if live {
                slab.get(listed[nth]).refusals
            } else {
                0
            }
        };
        let quietest = (0..LOUDEST).min_by_key(|&nth| weight(nth)).unwrap_or(0);
        if weight(quietest) <= slab.get(place).refusals {
            self.loudest[quietest] = place;
        }
    }
}
