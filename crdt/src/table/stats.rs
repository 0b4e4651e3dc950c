//! What a shard counts for status and metrics, under the lock that a check holds anyway.

use super::slab::{Place, Slab};
use crate::ids::PolicyId;

/// How many of its most refused keys each shard remembers.
const LOUDEST: usize = 10;
/// The counts of this many policies share the lock's cache line.
const NEAR: usize = 2;

/// Refused and allowed checks.
type Counts = [u64; 2];

#[derive(Default)]
pub(super) struct Stats {
    near: [Counts; NEAR],
    pub(super) apart: Box<Apart>,
}

/// What has no room beside the lock.
#[derive(Default)]
pub(super) struct Apart {
    far: Vec<Counts>,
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
        if let Some(index) = policy.index().checked_sub(NEAR)
            && self.apart.far.len() <= index
        {
            self.apart.far.resize(index + 1, [0; 2]);
        }
    }

    /// By policy.
    pub(super) fn decisions(&self) -> impl Iterator<Item = &Counts> {
        self.near.iter().chain(&self.apart.far)
    }

    #[inline(always)]
    pub(super) fn count(&mut self, policy: PolicyId, allowed: bool) {
        match policy.index().checked_sub(NEAR) {
            None => self.near[policy.index()][usize::from(allowed)] += 1,
            Some(index) => self.apart.far[index][usize::from(allowed)] += 1,
        }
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
        let listed = self.apart.loudest;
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
            self.apart.loudest[quietest] = place;
        }
    }
}
