//! What a key is expected to need on this node. These are estimates, in tokens and seconds.

use super::Context;
use super::demand::STEADY_CHECKS;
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
/// A share that refills this many tokens a drift window is brisk. Only then is its refill lent:
/// below that, renewing it costs more messages than fetching its tokens does.
pub(super) const BRISK_REFILL: f64 = 2.0;
/// How many standard deviations of Poisson demand the tokens fetched ahead cover.
const DEVIATIONS: f64 = 2.5;
/// A small share would run out before its traffic is known to be steady, so until then it keeps
/// enough for this many checks.
const FIRST_CHECKS: f64 = 3.0;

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
    /// The part of it that is this node's own checks, and not its borrowers'.
    pub(super) own_part: f64,
    /// The checks that the demand estimate rests on.
    pub(super) evidence: f64,
    /// The tokens to have on hand, so that no check waits while more are fetched.
    pub(super) ahead: f64,
    /// How much of that is for demand beyond the refill here, not for chance.
    pub(super) drain: f64,
    pub(super) wanted_rate: Part,
    /// The checks here have taken all of a brisk refill for a drift window, which no burst does.
    pub(super) busy: bool,
    /// When the demand last rose by more than chance would.
    pub(super) surged: Instant,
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
        let (asked, cost, own) = (average.pace(window), average.cost(), average.own_part());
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
        let brisk = quota.algorithm().is_bucket()
            && rate * bucket.share().fraction() * window >= BRISK_REFILL;
        let recent = self.demand.last > Some(cx.now.before(cx.drift_window() / 4));
        let drain = (demand - inflow).max(0.0) * reach;
        let ahead = if self.stance.frugal_until > cx.now {
            0.0
        } else if average.checks >= STEADY_CHECKS && self.demand.lasts(cx.drift_window()) {
            // A borrower that finds nothing here by chance asks next door, so it needs no margin.
            let wanted = drain + DEVIATIONS * (demand * own * reach * cost).sqrt();
            // Tokens fetched ahead are kept from everyone else, so a node takes only its part.
            let part = if rate > 0.0 { demand / rate } else { 0.25 };
            wanted.min(everywhere * part).floor()
        } else if brisk && recent && own > 0.5 && fill > 0.5 {
            (FIRST_CHECKS * cost).min(share).floor()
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
        // A tight share runs low at any load.
        let outrun = brisk
            && !self.stance.tight
            && evidence >= STEADY_CHECKS
            && demand * own > inflow
            && on_hand < (share / 2.0).max(share.min(FIRST_CHECKS));
        let since = self.stance.outrun_since.unwrap_or(cx.now);
        self.stance.outrun_since = outrun.then_some(since);
        let busy = outrun && since + cx.drift_window() <= cx.now;
        Outlook {
            on_hand,
            waiting,
            level,
            share,
            fill,
            rate,
            reach,
            demand,
            own_part: own,
            evidence,
            ahead,
            drain,
            wanted_rate,
            busy,
            surged: self.demand.surged,
        }
    }
}
