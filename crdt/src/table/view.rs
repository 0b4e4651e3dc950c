//! The view: one replica of a key's global level, kept from the G-counter.
//!
//! The bound never depends on it, so where news is incomplete it errs towards allowing.

use std::time::Duration;

use super::bucket::Bucket;
use super::entry::{Mark, Tick};
use super::spill::Spill;
use crate::amount::{Amount, Grains, Part};
use crate::counter::{Growth, Slot, Totals};
use crate::ids::Run;
use crate::policy::{Algorithm, MAX_TOKENS};
use crate::time::{Instant, nanos};
use crate::wire::{Delta, Millis, Sixteenths};

/// How a delta reached this node.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) run: Run,
    /// How long ago it was written.
    pub(crate) delay: Duration,
    /// For how long earlier deltas of the run may have been missed.
    pub(crate) gap: Duration,
}

impl Bucket<'_> {
    /// Whether the rate is so high that what refills while a message travels matters.
    pub(crate) fn is_fast(&self) -> bool {
        self.quota.refill(Part::WHOLE, nanos(*self.drift_window)) >= self.quota.cost(4)
    }

    /// Adds what is unsent to this run's slot, and returns the delta that tells the others,
    /// unless refill has covered it. `epoch` must be larger than any that this key had before.
    pub(crate) fn publish(&mut self, epoch: u32) -> Option<Delta<'_>> {
        let algorithm = self.quota.algorithm();
        if algorithm == Algorithm::FixedWindow {
            self.drop_unsent_of_past_window();
        }
        self.entry.marks &= !(Mark::Unsent.bit() | Mark::News.bit());
        let unsent = std::mem::take(&mut self.entry.unsent);
        let mut totals = self.entry.counter.get(Run::OWN).unwrap_or(Totals {
            epoch,
            ..Totals::default()
        });
        // Permits that stay out are reported again, or the others would take them to have ended.
        let idle =
            unsent == 0 && (algorithm != Algorithm::Concurrency || totals.outstanding() == 0);
        if idle || (unsent > 0 && self.is_covered()) {
            return None;
        }
        let side = if unsent > 0 {
            &mut totals.spent
        } else {
            &mut totals.refunded
        };
        match side.checked_add(unsent.unsigned_abs()) {
            Some(total) => *side = total,
            None => {
                totals = Totals {
                    epoch,
                    spent: unsent.max(0) as u64,
                    refunded: 0,
                }
            }
        }
        self.entry.counter.merge(Slot {
            run: Run::OWN,
            totals,
            heard: Instant::MAX,
        });
        Some(Delta {
            key: &self.entry.key,
            era: self.era(),
            totals,
            fresh: unsent,
            age: Millis::of(self.entry.unsent_since.age(self.now)),
            deficit: Sixteenths::of(self.quota.amount(self.view_deficit())),
        })
    }

    /// Has what is unsent go with the next round, whatever the view says.
    pub(crate) fn hurry_gossip(&mut self) {
        if self.entry.unsent > 0 {
            self.entry.marks |= Mark::News.bit();
        }
    }

    /// Counts a spend that has just been made from when its check arrived, `waited` ago, as one
    /// bucket would have: a slow key's next token is then due when its client expects it.
    /// `ahead` is what refill had to make up for then before it would spill.
    pub(crate) fn backdate(&mut self, cost: u64, waited: Duration, ahead: Grains) {
        if !self.quota.algorithm().is_bucket() || self.is_fast() {
            return;
        }
        let spilled = (self.refill(waited) - ahead).clamp(Grains::ZERO, self.quota.cost(cost));
        self.entry.view -= spilled.min(self.view_deficit());
        if self.entry.unsent_since.age(self.now) < waited {
            self.entry.unsent_since = Tick::of(self.now.before(waited));
        }
    }

    /// Whether nobody need hear of what was spent here. A full view is not enough for that, as
    /// each of many nodes could be spending the whole rate: the share must be nearly full too.
    fn is_covered(&self) -> bool {
        if self.view_deficit() > Grains::ZERO {
            return false;
        }
        let slack = self.quota.room(self.entry.share).0 / 10;
        !self.quota.algorithm().is_bucket()
            || (self.pool().is_none() && self.hand_deficit() <= self.quota.token.max(Grains(slack)))
    }

    pub(super) fn drop_unsent_of_past_window(&mut self) {
        let window_age = self.quota.scale.period - self.window.1;
        // A tick is coarse, so a spend just after the boundary can look older than the window.
        if self.entry.unsent_since.age_nanos(self.now) > window_age + (1 << 16) {
            self.entry.unsent = 0;
            self.entry.unsent_since = Tick::of(self.now);
        }
    }

    /// Merges another run's delta, and counts what it adds.
    pub(crate) fn merge(&mut self, delta: &Delta<'_>, arrival: Arrival) {
        let same_era = delta.era == self.era();
        if !same_era && self.quota.algorithm() != Algorithm::FixedWindow {
            return;
        }
        // A window that this node has yet to enter is counted when the next delta of it comes.
        if delta.era > self.era() {
            return;
        }
        let busy = !self.entry.counter.is_empty() || self.entry.unsent != 0;
        let growth = self.merge_slot(arrival.run, delta.totals);
        self.entry.touched = Tick::of(self.now);
        if !same_era || self.quota.algorithm() == Algorithm::Concurrency {
            return;
        }
        if busy && self.is_fast() {
            self.entry.more().spill.get_or_insert_with(Spill::default);
        }

        let cost = |tokens: u64| self.quota.cost(tokens.min(2 * MAX_TOKENS));
        let fresh = growth.spent.min(delta.fresh.max(0) as u64);
        let (fresh, older) = (cost(fresh), cost(growth.spent - fresh));
        let refund = cost(growth.refunded.min(if growth.first {
            delta.fresh.min(0).unsigned_abs()
        } else {
            u64::MAX
        }));
        // The way is an estimate, each age was rounded down, and the view errs towards allowing.
        let delay = arrival.delay + arrival.delay / 4 + Duration::from_millis(3);
        let theirs = self.quota.grains(delta.deficit.amount()) - self.refill(delay);
        // Older spends come from deltas that were lost. If there was no slot they may instead
        // have been counted and forgotten, and then only the sender's own view vouches for them.
        let missed = if growth.first {
            Grains::ZERO
        } else {
            (older - self.refill(arrival.gap)).min(theirs - fresh)
        };

        let age = delta.age.duration() + delay;
        let before = self.view_deficit();
        let mut after = before + self.uncovered(fresh, age) + missed.max(Grains::ZERO);
        after = after.max(theirs.min(before + fresh + older));
        let debt = if age > *self.drift_window {
            Grains::ZERO
        } else {
            self.quota.slack()
        };
        after = after.min((self.quota.full + debt).max(before).max(theirs));
        self.set_view_deficit((after - refund).max(Grains::ZERO), age);
    }

    /// Merges totals. Permits are counted here: they are exactly what the slots have outstanding.
    pub(super) fn merge_slot(&mut self, run: Run, totals: Totals) -> Growth {
        if self.quota.algorithm() != Algorithm::Concurrency {
            return self.entry.counter.merge(Slot {
                run,
                totals,
                heard: Instant::MAX,
            });
        }
        let before = self.permits_of(run);
        let growth = self.entry.counter.merge(Slot {
            run,
            totals,
            heard: self.now,
        });
        self.entry.view += self.permits_of(run) - before;
        let end = self.now + self.quota.lease;
        self.entry.more().permits_end.get_or_insert(end);
        growth
    }

    fn permits_of(&self, run: Run) -> Grains {
        let out = self.entry.counter.get(run).map_or(0, Totals::outstanding);
        self.quota.cost(out.min(2 * MAX_TOKENS))
    }

    /// Retires the slots of runs that have reported nothing for a whole lease.
    #[cold]
    pub(super) fn expire_permits(&mut self) {
        let (now, lease) = (self.now, self.quota.lease);
        let ended = self
            .entry
            .counter
            .slots()
            .filter(|slot| slot.heard + lease <= now);
        self.entry.view -= ended.map(|slot| self.permits_of(slot.run)).sum();
        self.entry.counter.retain(|slot| slot.heard + lease > now);
        let next = self
            .entry
            .counter
            .slots()
            .map(|slot| slot.heard + lease)
            .min();
        self.entry.more().permits_end = next.filter(|&end| end != Instant::MAX);
    }

    pub(super) fn refill(&self, span: Duration) -> Grains {
        self.quota.refill(Part::WHOLE, nanos(span).min(1 << 60))
    }

    /// What is left of a spend of `age` ago, after the refill that was spilled since.
    fn uncovered(&mut self, spend: Grains, age: Duration) -> Grains {
        if self.quota.algorithm() == Algorithm::SlidingWindow && age >= self.quota.period() {
            return Grains::ZERO;
        }
        let line = self.line(Part::WHOLE, self.now);
        let then = line - self.refill(age);
        self.note_spill();
        match self
            .entry
            .more
            .as_mut()
            .and_then(|more| more.spill.as_mut())
        {
            Some(spill) => spend - spill.cover(then, spend),
            None => {
                (spend - (line - then.max(self.entry.view)).max(Grains::ZERO)).max(Grains::ZERO)
            }
        }
    }

    /// Records the refill that the view has spilled since it became full.
    #[inline]
    pub(super) fn note_spill(&mut self) {
        let line = self.line(Part::WHOLE, self.now);
        if self.entry.view < line
            && self
                .entry
                .more
                .as_ref()
                .is_some_and(|more| more.spill.is_some())
        {
            let (start, grain) = (self.entry.view, self.refill(*self.drift_window / 64));
            self.entry.view = line;
            if let Some(spill) = &mut self.entry.more().spill {
                spill.record(start, line, grain);
            }
        }
    }

    /// Sets the view. In a sliding window, what that adds was spent `age` ago.
    pub(super) fn set_view_deficit(&mut self, deficit: Grains, age: Duration) {
        let before = self.view_deficit();
        if deficit == before {
            return;
        }
        self.entry.view = self.line(Part::WHOLE, self.now) + deficit;
        if self.quota.algorithm() == Algorithm::SlidingWindow {
            let window = self.quota.period();
            let back = self.now + window.saturating_sub(age);
            let ledger = &mut self.entry.more().view_ledger;
            ledger.add(back, deficit - before, window);
            ledger.cancel(Instant::MAX, before - deficit);
        }
    }

    /// The tokens that the view has; negative in debt.
    pub(crate) fn view_level(&self) -> Amount {
        self.quota.amount(self.quota.full - self.view_deficit())
    }
}
