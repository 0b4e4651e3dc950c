//! What to ask of whom: tokens at once, ahead or to level, and refill.

use super::Context;

use super::desk::Desk;
use super::outlook::Outlook;
use super::plan::TOP_UP_AT;
use super::sources::Offer;
use crate::amount::{Amount, Grains, Part};
use crate::table::{Bucket, Slice};
use crate::time::Instant;
use crate::wire::Need;

/// With no overshoot to absorb an imbalance, shares are levelled to within this many tokens in all.
const LEAST_IMBALANCE: f64 = 1.0 / 32.0;
/// A share's gap is spread over at most this many others at a time.
const MOST_LEVELLERS: usize = 8;

/// What to ask one lender for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) want: Slice,
    pub(super) need: Need,
    pub(super) urgent: bool,
    /// The tokens to count on.
    pub(super) expected: f64,
}

impl Request {
    fn tokens(tokens: f64, need: Need, urgent: bool) -> Self {
        // Rounded up: a hair less than a whole token admits nothing.
        let want = Slice {
            room: Amount::about(tokens) + Amount(1),
            rate: Part::ZERO,
        };
        Self {
            want,
            need,
            urgent,
            expected: tokens,
        }
    }

    fn refill(rate: Part, urgent: bool) -> Self {
        Self {
            want: Slice {
                room: Amount::ZERO,
                rate,
            },
            need: Need::Soon,
            urgent,
            expected: 0.0,
        }
    }

    fn counting_on(self, expected: f64) -> Self {
        Self { expected, ..self }
    }
}

impl Desk {
    /// The tokens counted on from the asks whose need passes `counts`.
    fn expected(&self, counts: impl Fn(Need) -> bool) -> f64 {
        self.borrowing
            .asks
            .iter()
            .filter(|pending| counts(pending.ask.need))
            .map(|pending| pending.expected)
            .sum()
    }

    /// Asks for what waiting checks lack, and says when more holders can be asked.
    pub(super) fn ask_now(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        outlook: &Outlook,
        head: f64,
        offers: &[Offer],
    ) -> Instant {
        let room = self.share_room(bucket);
        let lacking = outlook.waiting - outlook.on_hand;
        let need = Need::Now {
            lacking: Amount::whole(head as u64)
                - bucket
                    .quota
                    .amount(bucket.on_hand())
                    .min(Amount::whole(head as u64)),
        };
        let expected = self.expected(|need| matches!(need, Need::Now { .. }));
        // A second round trip may not fit in the wait, so count on half of what each is thought
        // to have, and ask for more the more is already under way.
        let next_door = offers
            .first()
            .is_some_and(|offer| offer.is_near(cx) && offer.tokens >= 2.0 * lacking);
        let caution = if self.sources.share == Part::WHOLE || next_door {
            1.0
        } else {
            2.0
        };
        let mut missing = caution * lacking - expected;
        if missing <= 0.0 {
            self.ask_neighbours(bucket, cx, lacking.min(room), need, offers);
            return Instant::MAX;
        }
        if expected >= 4.0 {
            missing = missing.max(expected);
        }
        missing = missing.max(0.5) + outlook.ahead;
        let mut retry = Instant::MAX;
        // If the holders are not thought to have it, all of them are asked for all that they have.
        let thought: f64 = offers
            .iter()
            .filter(|offer| offer.responsive)
            .map(|offer| offer.tokens)
            .sum();
        let desperate = thought < missing;
        for offer in offers {
            let most = room - offer.urgently_asked;
            let (want, expected) = if desperate || offer.tokens < missing {
                (missing.min(most), offer.tokens.min(missing))
            } else {
                (missing, missing)
            };
            if offer.rest_until > cx.now {
                retry = retry.min(offer.rest_until);
            } else if want > 0.0
                && (expected >= (missing.min(room) / 16.0).max(0.25)
                    || (desperate && offer.urgently_asked < lacking.min(room * 0.99)))
            {
                let expected = if offer.responsive { expected } else { 0.0 };
                let request = Request::tokens(want, need, true).counting_on(expected);
                self.ask(bucket, cx, offer.node, request);
                missing -= if desperate { 0.0 } else { expected };
            }
            if missing <= 0.0 {
                break;
            }
        }
        self.ask_neighbours(bucket, cx, lacking.min(room), need, offers);
        retry
    }

    /// What is under way from afar may not come, or may go to a neighbour. So each neighbour is
    /// asked too: it calls when it has tokens, and is then asked again.
    fn ask_neighbours(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        tokens: f64,
        need: Need,
        offers: &[Offer],
    ) {
        let is_awaited = |desk: &Self, offer: &Offer| {
            let mut asks = desk.borrowing.asks.iter();
            asks.any(|pending| {
                pending.lender == offer.node && matches!(pending.ask.need, Need::Now { .. })
            })
        };
        let gone_far = (offers.iter()).any(|offer| !offer.is_near(cx) && is_awaited(self, offer));
        for offer in offers {
            let will_call = cx.now < offer.courted + bucket.quota.max_wait;
            if offer.is_near(cx)
                && (offer.restocked || (gone_far && !self.stance.tight && !will_call))
                && !is_awaited(self, offer)
            {
                let request = Request::tokens(tokens, need, true).counting_on(0.0);
                self.ask(bucket, cx, offer.node, request);
            }
        }
    }

    /// Fetches ahead, from the nearest holders.
    pub(super) fn top_up(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>, outlook: &Outlook) {
        // A debt is paid with borrowed tokens, unless it is of tokens that come back by themselves.
        if outlook.on_hand < 0.0 && bucket.quota.hold_time().is_some() {
            return;
        }
        let spare = outlook.on_hand - outlook.waiting;
        // Levelling comes from afar and in no hurry, so it is not counted on.
        let coming = self.expected(|need| !matches!(need, Need::Level { .. }));
        if spare + coming >= outlook.ahead * TOP_UP_AT {
            return;
        }
        let mut missing = outlook.ahead - spare - coming;
        let pressed = spare < outlook.ahead / 2.0 + outlook.drain && !bucket.is_hammered();
        let urgent = pressed || self.stance.tight;
        let mut offers = self.offers(bucket, cx, outlook);
        offers.retain(|offer| !offer.busy);
        if self.stance.tight
            && self.stance.dependent
            && offers.first().is_some_and(|offer| offer.is_near(cx))
        {
            offers.retain(|offer| offer.is_near(cx));
        }
        // Asking for each crumb as it refills would go on at the speed of the network. But the
        // crumbs that are left with all the holders should not add up to more than the overshoot.
        let crumb =
            (bucket.quota.overshoot() * self.sources.share.fraction() / 2.0).clamp(0.25, 0.5);
        let least = (missing.min(self.share_room(bucket)) / 8.0).max(crumb);
        for offer in offers {
            let tokens = offer.tokens.min(missing);
            if offer.responsive
                && offer.rest_until <= cx.now
                && tokens > 0.0
                && tokens >= missing.min(least)
            {
                let request = Request::tokens(tokens, Need::Soon, urgent);
                self.ask(bucket, cx, offer.node, request);
                missing -= tokens;
            }
        }
    }

    /// Borrows into a share that is well below the others, whose refill would otherwise spill.
    pub(super) fn level(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>, outlook: &Outlook) {
        if !bucket.quota.algorithm().is_bucket()
            || bucket.claimed() > Grains::ZERO
            || outlook.share == 0.0
        {
            return;
        }

        self.stance.levelling |= bucket
            .pool()
            .is_some_and(|pool| pool.lent.rate > Part::ZERO)
            || bucket.hand_deficit() > bucket.quota.quiet_deficit(bucket.share());
        let own = outlook.on_hand
            + self.expected(|_| true)
            + bucket.pool().map_or(0.0, |pool| pool.lent.room.tokens());
        let mut gap = outlook.share * outlook.fill - own;
        let refill = (outlook.rate * bucket.rate().fraction() - outlook.demand)
            * cx.drift_window().as_secs_f64();
        let tolerated =
            (bucket.quota.overshoot() / 2.0).max(LEAST_IMBALANCE) * bucket.share().fraction();
        if !self.stance.levelling
            || self.stance.courted_until > cx.now
            || gap <= tolerated.max(refill)
        {
            return;
        }
        let mut offers = self.offers(bucket, cx, outlook);
        // The view can be above what the shares really have, so only fuller ones are asked.
        offers.retain(|offer| {
            offer.responsive && offer.rest_until <= cx.now && offer.tokens > own + tolerated
        });
        offers.sort_by(|a, b| b.tokens.total_cmp(&a.tokens));
        // Borrowers without a share spread their demand over the holders by themselves.
        let most = if outlook.own_part < 0.5 {
            2
        } else {
            MOST_LEVELLERS
        };
        let each = (gap / offers.len().clamp(1, most) as f64).max(tolerated.min(gap));
        let floor = (own + gap / 2.0)
            .min(outlook.share * outlook.fill - tolerated)
            .max(0.0);
        let need = Need::Level {
            fill: Part::about(floor / outlook.share),
        };

        for offer in offers {
            let tokens = each.min(gap);
            if tokens >= each / 2.0 {
                self.ask(bucket, cx, offer.node, Request::tokens(tokens, need, false));
                gap -= tokens;
            }
        }
    }

    /// Borrows refill until the node has `wanted`, from the nearest holders.
    pub(super) fn ask_for_refill(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        outlook: &Outlook,
        wanted: Part,
    ) {
        let coming: Part = self
            .borrowing
            .asks
            .iter()
            .map(|pending| pending.ask.want.rate)
            .fold(Part::ZERO, |sum, rate| (sum + rate).min(Part::WHOLE));
        let mut missing = wanted - bucket.rate() - coming;
        if missing.0 <= wanted.0 / 10 && wanted < Part::WHOLE || missing <= Part::ZERO {
            return;
        }
        let pressed = missing.0 > wanted.0 / 2 && missing.0 > Part::WHOLE.0 / 4;
        for offer in self.offers(bucket, cx, outlook) {
            let rate = offer.rate.min(missing + Part(self.sources.share.0 / 2));
            if missing > Part::ZERO && offer.responsive && rate.0 > self.sources.share.0 / 4 {
                self.ask(bucket, cx, offer.node, Request::refill(rate, pressed));
                missing -= rate;
            }
        }
    }
}
