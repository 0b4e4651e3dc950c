//! Keeping a shard small and current: forgetting, evicting and changing terms.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::bucket::Bucket;
use super::entry::Mark;
use super::shard::{Common, Shard};
use super::slab::Place;
use super::terms::Terms;
use crate::amount::{Grains, Part};
use crate::policy::Algorithm;
use crate::time::Instant;

/// How many keys are compared to choose one to drop from a full table.
const SAMPLES: usize = 4;
/// How many are tried before the table is let grow, because all of them are pinned.
const MOST_SAMPLES: usize = 64;

impl Shard {
    /// Drops the keys that have used the least of their limit, until the table fits.
    #[cold]
    pub(super) fn make_room(&mut self, common: &Common) {
        // A shard that found nothing to drop leaves a debt, which the next ones pay off.
        for _ in 0..MOST_SAMPLES {
            if common.keys.0.load(Ordering::Relaxed) <= common.max_keys {
                return;
            }
            let Some((place, used)) = self.least_used(common) else {
                return;
            };
            self.stats.apart.evictions += u64::from(used > 0.0);
            self.remove(common, place);
        }
    }

    /// The least used of a few keys. The newest is always among them, so that in a flood of
    /// one-off keys it is one of those that goes, however many exhausted keys there are.
    fn least_used(&mut self, common: &Common) -> Option<(Place, f64)> {
        let newest = self.slab.len().checked_sub(1)?;
        let mut least: Option<(Place, f64)> = None;
        for sample in 0..MOST_SAMPLES {
            if least.is_some_and(|(_, used)| used == 0.0 || sample > SAMPLES) {
                break;
            }
            let place = if sample == SAMPLES {
                newest
            } else {
                self.rng.u32(..=newest)
            };
            let used = self.visit(common, place, |bucket| {
                (!bucket.entry.is_pinned()).then(|| bucket.used())
            });
            if let Some(used) = used.filter(|&used| least.is_none_or(|(_, least)| used < least)) {
                least = Some((place, used));
            }
        }
        least
    }

    /// Sweeps one chunk below `below` that is due, and says where to go on from. With
    /// `keep_counters`, some peer has yet to catch up from the counters.
    pub(super) fn sweep(
        &mut self,
        common: &Common,
        below: Place,
        keep_counters: bool,
    ) -> Option<Place> {
        let Some(places) = self.slab.take_due(self.time.now, below) else {
            self.sweep_at = self.slab.next_sweep();
            return None;
        };
        let idle = self.idle_time();
        for place in places.clone().rev() {
            match self.visit(common, place, |bucket| bucket.sweep(idle, keep_counters)) {
                Some(next) => self.slab.sweep_by(place, next),
                None => self.remove(common, place),
            }
        }
        Some(places.start)
    }

    /// Fits an oversized shard to its keys, and gives what it no longer uses.
    pub(super) fn shrink(&mut self, common: &Common) -> impl Sized + use<> {
        let oversized = self.index.is_oversized(self.slab.len() as usize);
        oversized.then(|| (self.reindex(common), self.slab.shrink()))
    }

    /// Moves every key to `terms`, and says whether any has more on loan than its new share.
    pub(super) fn adopt(&mut self, common: &Common, terms: &Arc<Terms>) -> bool {
        let old = std::mem::replace(&mut self.terms, Arc::clone(terms));
        let mut overlent = false;
        for place in (0..self.slab.len()).rev() {
            let entry = self.slab.get_mut(place);
            let rules = old.rule(entry.policy).zip(terms.rule(entry.policy));
            let tier = rules.and_then(|(_, rule)| rule.policy.tier_of(&entry.key));
            let (Some((old_rule, rule)), Some(tier)) = (rules, tier) else {
                self.remove(common, place);
                continue;
            };
            let (old_quota, quota) = (old_rule.policy.tier(entry.tier), rule.policy.tier(tier));
            let share = rule.share(&entry.key);
            entry.tier = tier;
            let changed = old_quota != quota;
            if changed {
                let mut before = common.bucket(&old, old_quota, entry, &mut self.time);
                before.expire_ledgers();
                let spent = before.spent();
                common
                    .bucket(terms, quota, entry, &mut self.time)
                    .respend(&spent);
            }
            if changed || share != entry.share {
                overlent |= self.visit(common, place, |bucket| {
                    bucket.reshare(share);
                    bucket.is_overlent()
                });
                self.sweep_soon(place);
            }
        }
        overlent
    }
}

impl Bucket<'_> {
    /// The fraction of its limit that the key has used, by the view or by the share.
    fn used(&self) -> f64 {
        let deficit = self.view_deficit().max(self.hand_deficit());
        if deficit == Grains::ZERO {
            0.0
        } else {
            deficit.0 as f64 / self.quota.full.0.max(1) as f64
        }
    }

    /// Trims what an idle key no longer needs, and says when to look again; `None` to forget it.
    fn sweep(&mut self, idle: Duration, keep_counters: bool) -> Option<Instant> {
        let idle_for = self.idle_for();
        if self.entry.is_pinned() || self.entry.marks & Mark::Unsent.bit() != 0 {
            // Looking at a key is what ends its leases.
            return Some(self.now + *self.drift_window);
        }
        if idle_for < idle {
            return Some(self.now + (idle - idle_for));
        }
        let full_at = self.full_at();
        if full_at <= self.now {
            return None;
        }
        if self.quota.algorithm() != Algorithm::Concurrency {
            if self.quota.algorithm() != Algorithm::SlidingWindow {
                self.entry.more = None;
            }
            if self.entry.counter.is_large() && keep_counters {
                return Some(self.now + idle);
            }
            if self.entry.counter.is_large() {
                self.entry.counter = Default::default();
            }
        }
        Some(full_at)
    }

    /// When both levels will be full.
    fn full_at(&self) -> Instant {
        let view = match (self.quota.algorithm(), &self.entry.more) {
            _ if self.view_deficit() == Grains::ZERO => self.now,
            (Algorithm::FixedWindow, _) => self.era_end(),
            (Algorithm::SlidingWindow, Some(more)) => more.view_ledger.end().unwrap_or(self.now),
            (Algorithm::Concurrency, Some(more)) => more.permits_end.unwrap_or(self.now),
            _ => self.now + self.quota.scale.refill_time(self.view_deficit()),
        };
        // Without a share there is no refill to wait for, and nothing that forgetting would fill.
        let no_share = self.entry.share == Part::ZERO || self.quota.scale.count == 0;
        if no_share || self.quota.algorithm() == Algorithm::Concurrency {
            view
        } else {
            view.max(self.time_on_hand(self.room()))
        }
    }
}
