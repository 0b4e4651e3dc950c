//! The short way through a check, for a token bucket with no loan, claim or spill.
//!
//! It decides exactly as [`Bucket`] does, in a third of the instructions, because it works each
//! level out once and has no other algorithm to allow for. A test holds the two together.

use super::bucket::{Bucket, MOST_STRIKES};
use super::entry::{Mark, Tick};
use super::shard::{Common, Shard};
use super::slab::Place;
use crate::amount::{Grains, Part};
use crate::ids::PolicyId;
use crate::policy::Algorithm;
use crate::time::COARSE_STEP;
use crate::verdict::{MOMENT, Refusal, Verdict};

impl Shard {
    /// Decides a request, or changes nothing and gives `None` if that takes the general way.
    #[inline(always)]
    pub(super) fn check_plain(
        &mut self,
        common: &Common,
        policy: PolicyId,
        place: Place,
        cost: u64,
    ) -> Option<Verdict> {
        let entry = self.slab.get_mut(place);
        // Not by the entry's policy: this way the quota is fetched while the entry is.
        let quota = self.terms.rule(policy)?.policy.tier(entry.tier);
        if entry.more.is_some()
            || quota.algorithm() != Algorithm::TokenBucket
            || quota.needs_fine_clock
            || !(1..=quota.scale.burst).contains(&cost)
        {
            return None;
        }
        let marks = entry.marks;
        let mut bucket = Bucket {
            quota,
            entry,
            now: self.time.now,
            window: (0, 0),
            clustered: self.terms.clustered,
            drift_window: &self.terms.drift_window,
        };
        let grains = quota.cost(cost);
        let view = bucket.raised(bucket.entry.view, Part::WHOLE, grains);
        let hand = bucket.raised(bucket.entry.hand, bucket.entry.share, grains);
        let short = hand.deficit > quota.room(bucket.entry.share);
        if view.deficit > quota.full {
            let verdict = bucket.refuse_plain(cost, view.deficit - grains, short)?;
            let refusals = bucket.entry.refusals;
            self.stats.count(policy, false);
            self.stats.note_refusal(place, refusals, &self.slab);
            return Some(verdict);
        }
        if short {
            return None;
        }
        let verdict = bucket.admit_plain(cost, view, hand);
        let raised = bucket.entry.marks & !marks;
        self.stats.count(policy, true);
        if raised != 0 {
            self.signal(common, place, raised);
        }
        Some(verdict)
    }
}

/// A level as it would be with the cost taken.
#[derive(Clone, Copy)]
struct Raised {
    full_at: Grains,
    deficit: Grains,
}

impl Bucket<'_> {
    #[inline(always)]
    fn raised(&self, full_at: Grains, rate: Part, cost: Grains) -> Raised {
        let line = self.line(rate, self.now);
        let full_at = full_at.max(line) + cost;
        Raised {
            full_at,
            deficit: full_at - line,
        }
    }

    #[inline(always)]
    fn admit_plain(&mut self, cost: u64, view: Raised, hand: Raised) -> Verdict {
        if self.clustered {
            let low = self.is_low(hand.deficit);
            self.count_unsent(cost as i64, view.deficit);
            if low {
                self.entry.marks |= Mark::Low.bit();
            }
        }
        (self.entry.view, self.entry.hand) = (view.full_at, hand.full_at);
        self.entry.strikes = self.entry.strikes.saturating_sub(1);
        self.entry.touched = Tick::of(self.now);
        Verdict {
            deficit: view.deficit,
            cost,
            charged: true,
            exempt: false,
            ..Verdict::outright(self.quota.scale, None)
        }
    }

    #[inline(always)]
    fn refuse_plain(&mut self, cost: u64, deficit: Grains, short: bool) -> Option<Verdict> {
        let doubtful =
            !self.is_hammered() && self.is_nearly_refilled(deficit + self.quota.cost(cost));
        if doubtful || (self.quota.has_no_slack && self.clustered) {
            return None;
        }
        let strikes = self.entry.strikes * u8::from(self.is_recent());
        self.entry.strikes = (strikes + 1).min(MOST_STRIKES);
        self.entry.touched = Tick::of(self.now);
        self.entry.refusals = self.entry.refusals.saturating_add(1);
        let hammered = self.is_hammered();
        let waits_for_loan = hammered && short && self.clustered;
        Some(Verdict {
            deficit,
            cost,
            wait: u64::from(waits_for_loan) * (MOMENT + COARSE_STEP).as_nanos() as u64,
            hammered,
            ..Verdict::outright(self.quota.scale, Some(Refusal::Exhausted))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::super::{IfShort, Rule, Table, Terms, Turn};
    use super::*;
    use crate::policy::{Overshoot, Policies, PolicySpec};
    use crate::time::{Clock, Instant};
    use crate::verdict::Charge;

    const POLICY: PolicyId = PolicyId(0);

    /// Its coarse reading lags.
    struct Stepping(Instant);

    impl Clock for Stepping {
        fn coarse(&self) -> Instant {
            Instant::from_nanos(self.0.as_nanos() / 4_000_000 * 4_000_000)
        }

        fn fine(&self) -> Instant {
            self.0
        }
    }

    fn terms(rng: &mut fastrand::Rng) -> Arc<Terms> {
        let limit = rng.choice(["5/min", "3/s", "100/s", "600/min", "5/year"]);
        let spec = PolicySpec {
            burst: rng.bool().then(|| rng.u64(1..200)),
            overshoot: Overshoot::Count(rng.u64(..4).pow(2)),
            ..PolicySpec::new("p", limit.unwrap().parse().unwrap())
        };
        let rule = Rule {
            policy: Policies::new(vec![spec]).unwrap().with_plans()[0].clone(),
            deals: Vec::new(),
            usable: Part::one_of(rng.usize(1..4)),
        };
        Arc::new(Terms {
            rules: vec![Some(rule)],
            clustered: rng.u8(..4) > 0,
            drift_window: Duration::from_secs(1),
        })
    }

    /// The key's state, after which its marks are taken as the engine would take them.
    fn look(table: &Table, now: Instant, flush: bool, elsewhere: u64) -> String {
        let look = |bucket: &mut Bucket<'_>| {
            let entry = &mut *bucket.entry;
            let levels = (
                entry.view,
                entry.hand,
                entry.touched,
                entry.strikes,
                entry.refusals,
            );
            let state = format!(
                "{levels:?} {:?}",
                (entry.marks, entry.unsent, entry.unsent_since)
            );
            entry.more = None;
            if flush {
                (entry.marks, entry.unsent) = (0, 0);
            }
            let deficit = bucket.view_deficit() + bucket.quota.cost(elsewhere);
            bucket.set_view_deficit(deficit.min(bucket.quota.full), Duration::ZERO);
            state
        };
        table.with_key(now, POLICY, "key", look).unwrap()
    }

    #[test]
    fn it_decides_and_leaves_exactly_what_the_general_way_does() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let terms = terms(&mut rng);
            let [short, general] =
                [(); 2].map(|()| Table::new(&terms, 10, false, 0, Instant::ZERO));
            let (mut clock, pace) = (Stepping(Instant::ZERO), 10u64.pow(rng.u32(6..10)));
            for step in 0..200 {
                clock.0 = clock.0 + Duration::from_nanos(rng.u64(..pace));
                let charge = Charge {
                    policy: POLICY,
                    key: "key",
                    cost: rng.choice([1, 1, 1, 1, 1, 0, 2, 7, 150]).unwrap(),
                    reserve: false,
                };
                let (flush, elsewhere) = (rng.u8(..5) == 0, rng.u64(..40).saturating_sub(30));
                let verdicts = [
                    short.try_check(&clock, POLICY, charge.key, charge.cost),
                    (general.attempt(&clock, &[charge], Turn::Arriving, IfShort::Wait))
                        .map(|all| all[0]),
                ];
                let [left, right] = verdicts.map(|verdict| format!("{verdict:?}"));
                assert_eq!(left, right, "seed {seed}, step {step}");
                let [left, right] =
                    [&short, &general].map(|table| look(table, clock.coarse(), flush, elsewhere));
                assert_eq!(left, right, "seed {seed}, step {step}");
            }
        }
    }
}
