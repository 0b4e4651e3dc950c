//! What a key is expected to need on this node. These are estimates, in tokens and seconds.

use super::Context;
use super::desk::Desk;
use crate::amount::Part;
use crate::policy::Algorithm;
use crate::table::Bucket;
use crate::time::Instant;

/// How much more refill than its demand a node wants, to absorb the demand's noise.
const HEADROOM: f64 = 1.2;
/// How many standard deviations of Poisson demand the tokens fetched ahead cover.
const DEVIATIONS: f64 = 2.5;

/// A fading average of the tokens asked of this node.
pub(super) struct Demand {
    tokens: f64,
    seconds: f64,
    updated: Instant,
    /// When tokens were last asked for.
    pub(super) last: Option<Instant>,
    unsampled: f64,
}

impl Demand {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            tokens: 0.0,
            seconds: 0.0,
            updated: now,
            last: None,
            unsampled: 0.0,
        }
    }

    pub(super) fn add(&mut self, tokens: f64) {
        self.unsampled += tokens;
    }

    /// Tokens a second, averaged over about `memory` seconds.
    fn sample(&mut self, now: Instant, memory: f64) -> f64 {
        let elapsed = now.since(self.updated).as_secs_f64();
        let rate = |demand: &Self| demand.tokens / demand.seconds.max(memory / 4.0);
        if self.unsampled > 0.0 {
            self.last = Some(now);
        } else if self
            .last
            .is_some_and(|last| rate(self) * now.since(last).as_secs_f64() > 8.0)
        {
            // No chance gap is this long: the traffic has gone elsewhere.
            (self.tokens, self.seconds) = (0.0, 0.0);
        }
        let fade = memory / (memory + elapsed);
        self.tokens = (self.tokens + std::mem::take(&mut self.unsampled)) * fade;
        self.seconds = (self.seconds + elapsed) * fade;
        self.updated = now;
        rate(self)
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
    pub(super) demand: f64,
    /// The tokens that the demand estimate rests on.
    pub(super) evidence: f64,
    /// The tokens to have on hand, so that no check waits while more are fetched.
    pub(super) ahead: f64,
    pub(super) wanted_rate: Part,
}

impl Desk {
    pub(super) fn outlook(&mut self, bucket: &mut Bucket<'_>, cx: &Context<'_>) -> Outlook {
        let quota = bucket.quota;
        let pool = bucket.open_pool();
        self.demand.add(std::mem::take(&mut pool.demand) as f64);
        let waiting = pool.waiting as f64;

        let window = cx.drift_window().as_secs_f64();
        let rate = quota.limit().per_second();
        let memory = if rate > 0.0 {
            (24.0 / rate).clamp(window * 0.3, window * 3.0)
        } else {
            window
        };
        let asked = self.demand.sample(cx.now, memory);
        let demand = if rate > 0.0 { asked.min(rate) } else { asked };

        let on_hand = quota.tokens(bucket.on_hand());
        let level = bucket.view_level().tokens();
        let everywhere = level.max(0.0) + quota.overshoot();
        let fill = everywhere / (quota.burst() as f64 + quota.overshoot()).max(1.0);
        let share = quota.tokens(quota.room(bucket.share()));

        let inflow = match quota.algorithm() {
            Algorithm::FixedWindow => 0.0,
            Algorithm::SlidingWindow => {
                quota.tokens(bucket.hand_deficit()) / quota.period().as_secs_f64()
            }
            Algorithm::Concurrency => demand,
            _ => rate * bucket.rate().fraction(),
        };
        let reach = (cx.farthest + cx.peers.pacer.beat()).as_secs_f64();
        let steady = self.demand.tokens >= 4.0 && self.stance.frugal_until <= cx.now;
        let wanted = (demand - inflow).max(0.0) * reach + DEVIATIONS * (demand * reach).sqrt();
        // Tokens fetched ahead are kept from everyone else, so a node takes only its part of them.
        let part = if rate > 0.0 { demand / rate } else { 0.25 };
        let ahead = if steady {
            wanted.min(everywhere * part).floor()
        } else {
            0.0
        };

        let catch_up = (share * fill - on_hand.min(share)) / window;
        let wanted_rate = if quota.algorithm().is_bucket() && rate > 0.0 {
            Part::about((HEADROOM * demand + catch_up) / rate)
        } else {
            Part::ZERO
        };
        let evidence = self.demand.tokens;
        Outlook {
            on_hand,
            waiting,
            level,
            share,
            fill,
            rate,
            demand,
            evidence,
            ahead,
            wanted_rate,
        }
    }
}
