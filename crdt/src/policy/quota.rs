//! A validated limit, and the exact arithmetic that follows from it.

use std::time::Duration;

use super::limit::{Algorithm, Limit, Overshoot};
use super::spec::PolicySpec;
use crate::amount::{Amount, Grains, PARTS, Part};
use crate::time::{COARSE_STEP, nanos};

/// The largest count, burst or overshoot: a million million tokens.
pub const MAX_TOKENS: u64 = 1_000_000_000_000;

/// A key gets as many holders as leaves each this many tokens,
const LEAST_SHARE: i64 = 4;
/// or one token and this many a second: loans cannot carry a high rate through a small bucket.
const LEAST_REFILL: u128 = 3;
/// A busy key's chatter grows with its holders, so only shares of twice the least go past the first.
const MOST_HOLDERS: std::ops::RangeInclusive<i64> = 36..=128;

const DAY: Duration = Duration::from_secs(86_400);

/// The limit of one key, validated.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    /// One token.
    pub(crate) token: Grains,
    /// The burst.
    pub(crate) full: Grains,
    /// Half of it. With less left, every spend is gossiped at once.
    pub(crate) half: Grains,
    /// So are this many tokens.
    pub(crate) batch: u64,
    /// The room in one [`Part`] of burst + overshoot.
    part_room: Grains,
    /// How much of that can be empty before a holder borrows.
    part_quiet: Grains,
    /// The grains in one part of a token.
    grain: u64,
    /// The grains that one [`Part`] of the rate refills in a nanosecond; zero unless a bucket.
    part_flow: u64,
    pub(crate) scale: Scale,
    /// The largest cost that takes the short way: none, unless it is a token bucket that the
    /// coarse clock serves.
    pub(crate) most_plain: u64,
    /// The limit is so fast that a step of the coarse clock would show.
    pub(crate) needs_fine_clock: bool,
    /// It is a bucket with next to no overshoot that can have several holders.
    pub(crate) has_no_slack: bool,
    overshoot: Amount,
    pub(crate) max_wait: Duration,
    pub(crate) lease: Duration,
}

/// As much of a quota as it takes to read a level. A verdict carries a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scale {
    pub(crate) count: u64,
    /// In nanoseconds.
    pub(crate) period: u64,
    pub(crate) burst: u64,
    pub(crate) algorithm: Algorithm,
}

impl Scale {
    #[inline]
    fn grain(self) -> u64 {
        if self.algorithm.is_bucket() {
            self.period
        } else {
            1
        }
    }

    #[inline]
    pub(crate) fn grains(self, tokens: u64) -> Grains {
        Grains(i128::from(self.grain()) * i128::from(PARTS) * i128::from(tokens))
    }

    /// How long the whole rate takes to refill `grains`, rounded up.
    #[inline]
    pub(crate) fn refill_time(self, grains: Grains) -> Duration {
        let flow = u128::from(self.count.max(1)) * PARTS as u128;
        let nanos = (grains.0.max(0) as u128).div_ceil(flow);
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

/// The field that is wrong, and why.
pub(super) type Fault = (&'static str, String);

impl Quota {
    pub(super) fn new(
        policy: &PolicySpec,
        limit: Limit,
        burst: Option<u64>,
        overshoot: Overshoot,
    ) -> Result<Self, Fault> {
        let algorithm = policy.algorithm;
        check_limit(algorithm, limit).map_err(|why| ("limit", why))?;
        let burst = check_burst(algorithm, limit, burst).map_err(|why| ("burst", why))?;
        let overshoot = Amount::from_wide(match overshoot {
            Overshoot::Percent(percent) => percent.of(Amount::whole(burst).0),
            Overshoot::Count(count) => Amount::whole(count).0.into(),
        });
        if !(Amount::ZERO..=Amount::whole(MAX_TOKENS)).contains(&overshoot) {
            return Err((
                "overshoot",
                format!("must be from 0 to {MAX_TOKENS} tokens"),
            ));
        }

        let scale = Scale {
            count: limit.count,
            period: nanos(limit.period),
            burst,
            algorithm,
        };
        let grain = scale.grain();
        let room = i128::from((Amount::whole(burst) + overshoot).0) * i128::from(grain);
        // While a share is low and others are full, refill spills. The overshoot absorbs that up to
        // four times its size: at the default, a third of the room. Windows have no refill to spill.
        let absorbed = if algorithm.is_bucket() {
            4 * i128::from(overshoot.0) * i128::from(grain)
        } else {
            room
        };
        let quiet = absorbed.min(room / 3);
        let cycle = match algorithm {
            Algorithm::Concurrency => policy.lease.0,
            Algorithm::FixedWindow | Algorithm::SlidingWindow => limit.period,
            _ => scale.refill_time(scale.grains(burst)),
        };
        // A leaky bucket's delays would show the steps, too.
        let needs_fine_clock = cycle < COARSE_STEP * 40 || algorithm == Algorithm::LeakyBucket;
        let is_plain = algorithm == Algorithm::TokenBucket && !needs_fine_clock;
        Ok(Self {
            token: scale.grains(1),
            full: scale.grains(burst),
            half: Grains(scale.grains(burst).0 / 2),
            batch: match algorithm {
                // It remembers when each token was spent, so its spends are not batched.
                Algorithm::SlidingWindow => 0,
                _ => burst / 16 + 1,
            },
            part_room: Grains(room / i128::from(PARTS)),
            part_quiet: Grains(quiet / i128::from(PARTS) + 1),
            grain,
            part_flow: if algorithm.is_bucket() {
                limit.count
            } else {
                0
            },
            scale,
            most_plain: if is_plain { burst } else { 0 },
            needs_fine_clock,
            has_no_slack: algorithm.is_bucket() && overshoot.0 < PARTS / 16 && burst >= 2,
            overshoot,
            max_wait: policy.max_wait.0,
            lease: policy.lease.0,
        })
    }

    /// The count per period.
    pub fn limit(&self) -> Limit {
        Limit::new(self.scale.count, self.period())
    }

    /// The most that one ideal limiter admits at once.
    pub fn burst(&self) -> u64 {
        self.scale.burst
    }

    /// How many tokens more than the burst the whole cluster may admit.
    pub fn overshoot(&self) -> f64 {
        self.overshoot.tokens()
    }

    /// When a spent token comes back.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.scale.algorithm
    }

    /// How many of `members` nodes hold a share of each key.
    pub fn holders(&self, members: usize) -> usize {
        let room = (Amount::whole(self.burst()) + self.overshoot).0 / PARTS;
        let refill = u128::from(self.part_flow) * 1_000_000_000 / u128::from(self.grain);
        let by_refill = i64::try_from(refill / LEAST_REFILL)
            .unwrap_or(i64::MAX)
            .min(room);
        let shares = usize::try_from((room / LEAST_SHARE).max(by_refill)).unwrap_or(usize::MAX);
        let most = (room / (2 * LEAST_SHARE)).clamp(*MOST_HOLDERS.start(), *MOST_HOLDERS.end());
        shares.min(members).clamp(1, most as usize)
    }

    /// The longest step of the clock that the key is read by. The bound grows by the rate times
    /// this, and a fast limit is read by the fine clock for that reason.
    pub fn clock_step(&self) -> Duration {
        if self.needs_fine_clock {
            Duration::ZERO
        } else {
            COARSE_STEP
        }
    }

    pub(crate) fn period(&self) -> Duration {
        Duration::from_nanos(self.scale.period)
    }

    #[inline]
    pub(crate) fn cost(&self, tokens: u64) -> Grains {
        Grains(self.token.0 * i128::from(tokens))
    }

    /// The room in `part` of burst + overshoot.
    #[inline]
    pub(crate) fn room(&self, part: Part) -> Grains {
        Grains(self.part_room.0 * i128::from(part.0 as u32))
    }

    /// How much of a share of `part` a key can use without any loan.
    #[inline]
    pub(crate) fn quiet_deficit(&self, part: Part) -> Grains {
        Grains(self.part_quiet.0 * i128::from(part.0 as u32))
    }

    /// What `part` of the rate refills in `nanos`.
    #[inline]
    pub(crate) fn refill(&self, part: Part, nanos: u64) -> Grains {
        let flow = self.part_flow * u64::from(part.0 as u32);
        Grains((u128::from(flow) * u128::from(nanos)) as i128)
    }

    pub(crate) fn slack(&self) -> Grains {
        self.grains(self.overshoot)
    }

    pub(crate) fn grains(&self, amount: Amount) -> Grains {
        Grains(i128::from(amount.0) * i128::from(self.grain))
    }

    /// Rounds down.
    pub(crate) fn amount(&self, grains: Grains) -> Amount {
        Amount::from_wide(grains.0.div_euclid(i128::from(self.grain)))
    }

    /// For heuristics and reports only.
    pub(crate) fn tokens(&self, grains: Grains) -> f64 {
        self.amount(grains).tokens()
    }

    /// How long a spent token keeps its room, for the algorithms in which it does.
    pub(crate) fn hold_time(&self) -> Option<Duration> {
        match self.algorithm() {
            Algorithm::SlidingWindow => Some(self.period()),
            Algorithm::Concurrency => Some(self.lease),
            _ => None,
        }
    }
}

fn check_limit(algorithm: Algorithm, limit: Limit) -> Result<(), String> {
    let Limit { count, period } = limit;
    let concurrency = algorithm == Algorithm::Concurrency;
    if count > MAX_TOKENS {
        Err(format!(
            "{count} is more than the largest count, {MAX_TOKENS}"
        ))
    } else if concurrency && !period.is_zero() {
        Err(format!(
            "a concurrency limit has no period: write \"{count}\""
        ))
    } else if !concurrency && period.is_zero() {
        Err(format!(
            "needs a period, as in \"{count}/s\" or \"{count}/min\""
        ))
    } else if !concurrency && !(Duration::from_millis(1)..=DAY * 732).contains(&period) {
        Err("the period must be from 1ms to 2 years".to_owned())
    } else if algorithm == Algorithm::FixedWindow
        && period > DAY
        && period.as_nanos() % DAY.as_nanos() != 0
    {
        Err(format!(
            "fixed windows do not follow the calendar: give whole days, as in \"{count}/30days\""
        ))
    } else {
        Ok(())
    }
}

fn check_burst(algorithm: Algorithm, limit: Limit, burst: Option<u64>) -> Result<u64, String> {
    match burst {
        None => Ok(limit.count),
        Some(burst) if burst == limit.count => Ok(burst),
        Some(_) if !algorithm.is_bucket() => Err(format!(
            "only buckets have a burst; {algorithm} admits its whole limit at once"
        )),
        Some(_) if limit.count == 0 => Err("a limit of 0 admits nothing: leave it out".to_owned()),
        Some(burst) if (1..=MAX_TOKENS).contains(&burst) => Ok(burst),
        Some(_) => Err(format!("must be from 1 to {MAX_TOKENS}")),
    }
}
