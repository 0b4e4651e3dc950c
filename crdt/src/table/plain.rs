//! The short way through a check, for a token bucket with no loan, claim or spill.
//!
//! It decides exactly as [`Bucket`] does, in half the time, because it works each
//! level out once and has no other algorithm to allow for. A test holds the two together.

use smallvec::SmallVec;

use super::Table;
use super::bucket::{Bucket, MOST_STRIKES};
use super::entry::{Mark, Tick};
use super::lock::Guard;
use super::shard::{Common, Shard};
use super::slab::Place;
use crate::amount::{Grains, Part};
use crate::ids::PolicyId;
use crate::policy::{Algorithm, Scale};
use crate::time::{COARSE_STEP, Clock, Instant};
use crate::verdict::{Charge, MOMENT, Refusal, Verdict};

/// A request under this many limits is decided without an allocation.
const USUAL_CHARGES: usize = 16;

/// A charge that is plainly admitted, and has yet to be made.
struct Weighed {
    /// Which of the locked shards has its key.
    shard: usize,
    place: Place,
    policy: PolicyId,
    cost: u64,
    view: Raised,
    hand: (Grains, bool),
}

impl Table {
    /// The short way through [`try_check_all`](Self::try_check_all): if every charge is plainly
    /// admitted it makes them all, and gives `each` their verdicts in order. Otherwise it changes
    /// nothing and says `false`, which is not a refusal.
    #[inline]
    pub fn try_admit_all<'a>(
        &self,
        clock: &impl Clock,
        charges: impl Iterator<Item = Charge<'a>>,
        each: impl FnMut(Verdict),
    ) -> bool {
        self.admit_all(clock.coarse(), charges, each).is_some()
    }

    #[inline(always)]
    fn admit_all<'a>(
        &self,
        now: Instant,
        charges: impl Iterator<Item = Charge<'a>>,
        mut each: impl FnMut(Verdict),
    ) -> Option<()> {
        let mut shards = SmallVec::<[Guard<'_, Shard>; USUAL_CHARGES]>::new();
        let mut weighed = SmallVec::<[Weighed; USUAL_CHARGES]>::new();
        for Charge {
            policy,
            key,
            cost,
            reserve,
        } in charges
        {
            let hash = self.common.hash(policy, key);
            let number = self.shard_of(hash);
            // No lock is waited for, so their order does not matter. One that is taken may be ours.
            let (nth, shared) = match self.shards[number].try_lock() {
                Some(shard) => {
                    shards.push(shard);
                    (shards.len() - 1, false)
                }
                None => (
                    shards
                        .iter()
                        .position(|shard| usize::from(shard.number) == number)?,
                    true,
                ),
            };
            let shard = &mut *shards[nth];
            shard.advance(now);
            let place = shard.find_first(hash, policy, key)?;
            let is_twin = |other: &Weighed| (other.shard, other.place) == (nth, place);
            let bucket = shard.plain(policy, place, cost)?;
            let view = bucket.take_from_view(cost);
            if reserve
                || view.deficit > bucket.quota.full
                || (shared && weighed.iter().any(is_twin))
            {
                return None;
            }
            let hand = bucket.take_from_hand(cost)?;
            weighed.push(Weighed {
                shard: nth,
                place,
                policy,
                cost,
                view,
                hand,
            });
        }
        for one in &weighed {
            let shard = &mut *shards[one.shard];
            let mut bucket = shard
                .plain(one.policy, one.place, one.cost)
                .expect("it was weighed");
            let (verdict, raised) = bucket.admit_plain(one.cost, one.view, one.hand);
            shard.note_admission(&self.common, one.policy, one.place, raised);
            each(verdict);
        }
        Some(())
    }
}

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
        let mut bucket = self.plain(policy, place, cost)?;
        let view = bucket.take_from_view(cost);
        if view.deficit > bucket.quota.full {
            let deficit = view.deficit - bucket.quota.cost(cost);
            let verdict = bucket.refuse_plain(cost, deficit)?;
            let refusals = bucket.entry.refusals;
            self.stats.count(policy, false);
            self.stats.note_refusal(place, refusals, &self.slab);
            return Some(verdict);
        }
        let hand = bucket.take_from_hand(cost)?;
        let (verdict, raised) = bucket.admit_plain(cost, view, hand);
        self.note_admission(common, policy, place, raised);
        Some(verdict)
    }

    /// The key's bucket, if it is plain and `cost` can fit it.
    #[inline(always)]
    fn plain(&mut self, policy: PolicyId, place: Place, cost: u64) -> Option<Bucket<'_>> {
        let entry = self.slab.get_mut(place);
        // Not by the entry's policy: this way the quota is fetched while the entry is.
        let quota = self.terms.rule(policy)?.policy.tier(entry.tier);
        if entry.more.is_some() || !(1..=quota.most_plain).contains(&cost) {
            return None;
        }
        Some(Bucket {
            quota,
            entry,
            now: self.time.now,
            window: (0, 0),
            clustered: self.terms.clustered,
            drift_window: &self.terms.drift_window,
        })
    }

    #[inline(always)]
    fn note_admission(&mut self, common: &Common, policy: PolicyId, place: Place, raised: u8) {
        self.stats.count(policy, true);
        if raised != 0 {
            self.signal(common, place, raised);
        }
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
    fn raised(&self, full_at: Grains, rate: Part, cost: u64) -> Raised {
        let line = self.line(rate, self.now);
        let deficit = (full_at - line).max(Grains::ZERO) + self.quota.cost(cost);
        Raised {
            full_at: line + deficit,
            deficit,
        }
    }

    /// Says the algorithm outright, so that the caller's tests of it compile away.
    #[inline(always)]
    fn bucket_scale(&self) -> Scale {
        Scale {
            algorithm: Algorithm::TokenBucket,
            ..self.quota.scale
        }
    }

    #[inline(always)]
    fn take_from_view(&self, cost: u64) -> Raised {
        self.raised(self.entry.view, Part::WHOLE, cost)
    }

    /// Where the hand would be full with `cost` taken, and whether it would be low; `None` if it
    /// is short.
    #[inline(always)]
    fn take_from_hand(&self, cost: u64) -> Option<(Grains, bool)> {
        let share = self.entry.share;
        let hand = self.raised(self.entry.hand, share, cost);
        if hand.deficit <= self.quota.quiet_deficit(share) {
            return Some((hand.full_at, false));
        }
        (hand.deficit <= self.quota.room(share)).then(|| (hand.full_at, self.is_low(hand.deficit)))
    }

    /// The verdict, and the marks that are new.
    #[inline(always)]
    fn admit_plain(
        &mut self,
        cost: u64,
        view: Raised,
        (hand, low): (Grains, bool),
    ) -> (Verdict, u8) {
        (self.entry.view, self.entry.hand) = (view.full_at, hand);
        self.entry.strikes = self.entry.strikes.saturating_sub(1);
        self.entry.touched = Tick::of(self.now);
        let marks = self.entry.marks;
        if self.clustered {
            self.count_unsent(cost as i64, view.deficit);
            if low {
                self.entry.marks |= Mark::Low.bit();
            }
        }
        let verdict = Verdict {
            deficit: view.deficit,
            cost,
            charged: true,
            exempt: false,
            ..Verdict::outright(self.bucket_scale(), None)
        };
        (verdict, self.entry.marks & !marks)
    }

    #[inline(always)]
    fn refuse_plain(&mut self, cost: u64, deficit: Grains) -> Option<Verdict> {
        let doubtful =
            !self.is_hammered() && self.is_nearly_refilled(deficit + self.quota.cost(cost));
        if doubtful || (self.quota.has_no_slack && self.clustered) {
            return None;
        }
        let short = self.take_from_hand(cost).is_none();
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
            ..Verdict::outright(self.bucket_scale(), Some(Refusal::Exhausted))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::super::{IfShort, Rule, Terms, Turn};
    use super::*;
    use crate::policy::{Overshoot, Policies, PolicySpec};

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
                    reserve: rng.u8(..8) == 0,
                };
                let (flush, elsewhere) = (rng.u8(..5) == 0, rng.u64(..40).saturating_sub(30));
                let verdicts = [
                    short.try_check_all(&clock, &[charge]),
                    general.attempt(&clock, &[charge], Turn::Arriving, IfShort::Wait),
                ];
                let [left, right] = verdicts.map(|verdict| format!("{verdict:?}"));
                assert_eq!(left, right, "seed {seed}, step {step}");
                let [left, right] =
                    [&short, &general].map(|table| look(table, clock.coarse(), flush, elsewhere));
                assert_eq!(left, right, "seed {seed}, step {step}");
            }
        }
    }

    #[test]
    fn several_limits_are_charged_as_the_general_way_charges_them() {
        let mut short_ways = 0;
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let terms = terms(&mut rng);
            let [short, general] =
                [(); 2].map(|()| Table::new(&terms, 100_000, seed % 2 == 0, seed, Instant::ZERO));
            let mut now = Instant::ZERO;
            for step in 0..100 {
                now = now + Duration::from_millis(rng.u64(..300));
                let charges = [(); 3].map(|()| Charge {
                    policy: POLICY,
                    key: rng.choice(["key", "a", "b", "c", "d", "e"]).unwrap(),
                    cost: rng.u64(1..3),
                    reserve: false,
                });
                let mut verdicts = Some(crate::Verdicts::new());
                let keep = |verdict| verdicts.as_mut().unwrap().push(verdict);
                if short.try_admit_all(&now, charges.into_iter(), keep) {
                    short_ways += 1;
                } else {
                    verdicts = short.try_check_all(&now, &charges);
                }
                let expected = general.try_check_all(&now, &charges);
                assert_eq!(
                    format!("{verdicts:?}"),
                    format!("{expected:?}"),
                    "seed {seed}, step {step}"
                );
                assert_eq!(look(&short, now, false, 0), look(&general, now, false, 0));
            }
        }
        assert!(short_ways > 500, "{short_ways}");
    }
}
