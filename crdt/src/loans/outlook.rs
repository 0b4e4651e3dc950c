//! What a key is expected to need on this node. These are estimates, in tokens and seconds.

use super::Context;
use super::desk::Desk;
use crate::amount::Part;
use crate::policy::Algorithm;
use crate::table::Bucket;
use crate::time::Instant;
use crate::verdict::MOMENT;

/// How much more refill than its demand a node wants, to absorb the demand's noise.
const HEADROOM: f64 = 1.25;
/// A key whose shares are less full than this is at its limit.
const SATURATED: f64 = 0.3;
/// About how many checks the demand is averaged over.
const MEMORY: f64 = 48.0;
/// Fewer recent checks than this are no ground for fetching ahead.
pub(super) const STEADY_CHECKS: f64 = 4.0;
/// A gap in which this many checks were due is not chance.
const GONE_AFTER: f64 = 8.0;
/// How many standard deviations of Poisson demand the tokens fetched ahead cover.
const DEVIATIONS: f64 = 2.5;

/// Checks and their tokens over seconds, all fading.
#[derive(Clone, Copy, Default)]
struct Average {
    checks: f64,
    tokens: f64,
    seconds: f64,
}

impl Average {
    fn add(&mut self, more: Self, memory: f64) {
        let fade = memory / (memory + more.seconds);
        self.checks = (self.checks + more.checks) * fade;
        self.tokens = (self.tokens + more.tokens) * fade;
        self.seconds = (self.seconds + more.seconds) * fade;
    }

    /// A burst of one instant counts as spread over a little time.
    fn span(self, window: f64) -> f64 {
        self.seconds.max(window * 0.075)
    }
}

/// What is asked of this node: an average that is long enough to be steady, and starts again
/// when the traffic changes by more than chance would.
pub(super) struct Demand {
    long: Average,
    short: Average,
    unsampled: Average,
    updated: Instant,
    /// When tokens were last asked for.
    pub(super) last: Option<Instant>,
}

impl Demand {
    pub(super) fn new(now: Instant) -> Self {
        let none = Average::default();
        Self {
            long: none,
            short: none,
            unsampled: none,
            updated: now,
            last: None,
        }
    }

    pub(super) fn add(&mut self, checks: u32, tokens: f64, at: Instant) {
        self.last = self.last.max(Some(at));
        self.unsampled.checks += f64::from(checks);
        self.unsampled.tokens += tokens;
    }

    /// When a gap in the traffic will have become too long for chance.
    pub(super) fn gone_at(&self, window: f64) -> Instant {
        let gap = (GONE_AFTER * self.long.span(window) / self.long.checks).max(window / 16.0);
        self.last
            .zip(std::time::Duration::try_from_secs_f64(gap).ok())
            .map_or(Instant::MAX, |(last, gap)| last + gap)
    }

    fn sample(&mut self, now: Instant, window: f64) -> Average {
        let mut sample = std::mem::take(&mut self.unsampled);
        sample.seconds = now
            .since(std::mem::replace(&mut self.updated, now))
            .as_secs_f64();
        let pace = self.long.checks / self.long.span(window);
        if pace == 0.0 || self.gone_at(window) <= now {
            // The traffic has yet to come, or has gone elsewhere.
            (self.long, self.short, sample.seconds) = Default::default();
            if pace > 0.0 {
                sample = Average::default();
            }
        }

        let memory = MEMORY * self.long.seconds / self.long.checks.max(1.0);
        self.long
            .add(sample, memory.clamp(window * 0.3, window * 3.0));
        self.short.add(sample, window * 0.1);
        let expected = pace * self.short.span(window);
        if self.short.checks > expected + 4.0 * expected.sqrt() + 2.0 {
            self.long = self.short;
        }
        self.long
    }
}

pub(super) struct Outlook {
    pub(super) on_hand: f64,
    pub(super) waiting: f64,
    /// What the view has.
    pub(super) level: f64,
    /// This node's share of the room.
    pub(super) share: f64,
    /// How full each share is when the deficit is even.
    pub(super) fill: f64,
    /// The key's whole rate.
    pub(super) rate: f64,
    /// The seconds that it takes to get tokens from the farthest node.
    pub(super) reach: f64,
    pub(super) demand: f64,
    /// The checks that the demand estimate rests on.
    pub(super) evidence: f64,
    /// The tokens to have on hand, so that no check waits while more are fetched.
    pub(super) ahead: f64,
    /// How much of that is for demand beyond the refill here, not for chance.
    pub(super) drain: f64,
    pub(super) wanted_rate: Part,
}

impl Desk {
    pub(super) fn outlook(&mut self, bucket: &mut Bucket<'_>, cx: &Context<'_>) -> Outlook {
        let quota = bucket.quota;
        let pool = bucket.open_pool();
        let (checks, tokens) = std::mem::take(&mut pool.demand);
        if checks > 0 {
            self.demand.add(checks, tokens as f64, pool.last_check);
        }
        let waiting = pool.waiting as f64;
        let missed = std::mem::take(&mut pool.missed);
        if missed > 0 {
            self.stance.wish = (missed as f64, cx.now + cx.farthest + MOMENT * 2);
        }

        let window = cx.drift_window().as_secs_f64();
        let rate = quota.limit().per_second();
        let average = self.demand.sample(cx.now, window);
        let asked = average.tokens / average.span(window);
        let cost = average.tokens / average.checks.max(1.0);
        let demand = if rate > 0.0 { asked.min(rate) } else { asked };

        let on_hand = quota.tokens(bucket.on_hand());
        let level = bucket.view_level().tokens();
        let everywhere = level.max(0.0) + quota.overshoot();
        let fill = everywhere / (quota.burst() as f64 + quota.overshoot()).max(1.0);
        let share = quota.tokens(quota.room(bucket.share()));
        self.stance.saturated = quota.algorithm().is_bucket()
            && share > 0.0
            && bucket.share() != Part::WHOLE
            && (fill < SATURATED || self.sources.are_dry());

        let inflow = match quota.algorithm() {
            Algorithm::FixedWindow => 0.0,
            Algorithm::SlidingWindow => {
                quota.tokens(bucket.hand_deficit()) / quota.period().as_secs_f64()
            }
            Algorithm::Concurrency => demand,
            _ => rate * bucket.rate().fraction(),
        };
        let reach = (cx.farthest + cx.peers.pacer.beat()).as_secs_f64();
        let steady = average.checks >= STEADY_CHECKS && self.stance.frugal_until <= cx.now;
        let drain = (demand - inflow).max(0.0) * reach;
        // A node that has borrowed refill must stay short of full, or it would spill that.
        let deviations = if bucket.rate() > bucket.share() {
            1.0
        } else {
            DEVIATIONS
        };
        let wanted = drain + deviations * (demand * reach * cost).sqrt();
        // Tokens fetched ahead are kept from everyone else, so a node takes only its part of them.
        let part = if rate > 0.0 { demand / rate } else { 0.25 };
        let ahead = if steady {
            wanted.min(everywhere * part).floor()
        } else {
            0.0
        };

        let (wish, until) = self.stance.wish;
        let wished = until > cx.now && wish <= level && self.stance.frugal_until <= cx.now;
        let ahead = if wished { ahead.max(wish) } else { ahead };

        let wanted_rate = if quota.algorithm().is_bucket() && rate > 0.0 {
            Part::about(HEADROOM * demand / rate)
        } else {
            Part::ZERO
        };
        let evidence = average.checks;
        Outlook {
            on_hand,
            waiting,
            level,
            share,
            fill,
            rate,
            reach,
            demand,
            evidence,
            ahead,
            drain,
            wanted_rate,
        }
    }
}
