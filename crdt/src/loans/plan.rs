//! When to borrow, how much, and when to give it back.

use super::Context;
use super::borrow::Request;
use super::desk::Desk;
use super::outlook::Outlook;
use super::sources::Offer;
use crate::amount::{Amount, Grains, Part};
use crate::ids::NodeId;
use crate::peers::Haste;
use crate::policy::Algorithm;
use crate::table::{Bucket, Slice};
use crate::time::Instant;
use crate::verdict::MOMENT;
use crate::wire::Need;

/// Refill is lent only where a share's is at least this many tokens a drift window. Below that,
/// renewing it costs more messages than fetching its tokens does.
const LEAST_LENT_REFILL: f64 = 2.0;
/// The tokens fetched ahead are topped up when they fall to this part.
const TOP_UP_AT: f64 = 0.7;
/// With no overshoot to absorb an imbalance, shares are levelled to within this many tokens in all.
const LEAST_IMBALANCE: f64 = 1.0 / 32.0;

/// What a desk remembers from one review to the next.
#[derive(Default)]
pub(super) struct Stance {
    /// A lender is short, so nothing is fetched ahead.
    pub(super) frugal_until: Instant,
    /// A node that outranks this one wants the token of which this one holds a part.
    yields: bool,
    /// A cost that was refused for want of tokens on hand, and until when to expect it again.
    wish: (f64, Instant),
    /// The share has been more than a third empty, and is kept level while its traffic lasts.
    levelling: bool,
    /// The key is at its limit, and has other holders with refill of their own.
    pub(super) saturated: bool,
    /// See [`Desk::is_tight`].
    tight: bool,
    /// Another node is gathering tokens, and would miss those that levelling had under way.
    pub(super) courted_until: Instant,
    /// A neighbour wants the surplus, which it gets through this node's own share.
    relaying_until: Instant,
    /// The node gets its tokens from the holders' refill, not from refill of its own.
    pub(super) dependent: bool,
}

/// What a review found.
pub(crate) struct Review {
    /// When the next one is due; `None` if the desk can be closed.
    pub(crate) next: Option<Instant>,
    /// When waiting checks can at best be served, if nobody can be asked.
    pub(crate) unaided: Option<Instant>,
}

impl Desk {
    /// Ends the loans whose time is up. It must come before anything else is done to the key.
    pub(crate) fn end_loans(&mut self, bucket: &mut Bucket<'_>, cx: &mut Context<'_>) {
        bucket.open_pool();
        self.end_borrowed(bucket, cx);
        self.end_lent(bucket, cx);
    }

    /// Notes that a lender turned `needy` down.
    pub(crate) fn take_recall(&mut self, cx: &Context<'_>, needy: NodeId) {
        self.stance.frugal_until = cx.now + cx.peers.pacer.beat() * 2;
        self.stance.yields |= needy < cx.peers.own;
    }

    /// Notes that a lender has `spare` tokens again.
    pub(crate) fn take_restocked(&mut self, lender: NodeId, spare: Amount, now: Instant) {
        self.sources.restocked(lender, spare, now);
    }

    /// Gives back what is not needed, asks for what is, and renews the rest.
    pub(crate) fn review(&mut self, bucket: &mut Bucket<'_>, cx: &mut Context<'_>) -> Review {
        self.chase(cx);
        self.sources.refresh(&self.name, cx);
        let mut outlook = self.outlook(bucket, cx);
        let tight = self.is_tight(bucket, &outlook);
        self.stance.tight = tight;
        let missed = std::mem::take(&mut bucket.open_pool().missed) as f64;
        if missed > 0.0 {
            self.stance.wish = (missed, cx.now + cx.farthest + MOMENT * 2);
        }
        if self.stance.wish.1 > cx.now
            && self.stance.wish.0 <= outlook.level
            && self.stance.frugal_until <= cx.now
        {
            outlook.ahead = outlook.ahead.max(self.stance.wish.0);
        }
        let head = self.queue.front().map_or(0.0, |&(_, cost)| cost as f64);
        let yields = std::mem::take(&mut self.stance.yields)
            && outlook.on_hand < head
            && outlook.level < head + 1.0;
        let wanted_rate = self.rate_to_have(bucket, cx, &outlook);
        self.stance.dependent = bucket.share() == Part::ZERO && wanted_rate == Part::ZERO;
        if self.call_suitors(bucket, cx, &outlook) {
            self.stance.relaying_until = cx.now + cx.farthest / 4;
        }
        self.give_back(bucket, cx, &outlook, wanted_rate, yields);
        outlook.on_hand = bucket.quota.tokens(bucket.on_hand());

        let mut next = self.borrowing.next_due();
        let mut unaided = None;
        if outlook.waiting > outlook.on_hand {
            let own = bucket.time_on_hand(bucket.quota.cost(head as u64));
            let mut offers = self.offers(bucket, cx, &outlook);
            // What this node has lent may come back, or be reported spent.
            let cut_off = offers.is_empty()
                && (self.sources.has_any() || outlook.share == 0.0)
                && self.lending.count() == 0;
            unaided = cut_off.then_some(own);
            let inflow = outlook.rate * bucket.rate().fraction();
            let refills_in_time = outlook.waiting - outlook.on_hand
                < inflow * bucket.quota.max_wait.as_secs_f64()
                && own != Instant::MAX;
            let near_will_do = head <= 1.0
                && outlook.waiting < 4.0
                && offers.iter().any(|offer| offer.is_near(cx));
            if tight && (refills_in_time || near_will_do) {
                offers.retain(|offer| offer.is_near(cx));
            }
            let retry = if yields {
                cx.now + cx.farthest + cx.peers.pacer.beat() / 8
            } else {
                self.ask_now(bucket, cx, &outlook, head, &offers)
            };
            next = next
                .min(retry)
                .min(if own > cx.now { own } else { Instant::MAX });
            self.recall(cx, cx.peers.own);
        } else if !tight || wanted_rate > Part::ZERO || self.stance.dependent {
            self.top_up(bucket, cx, &outlook);
            if wanted_rate == Part::ZERO {
                self.level(bucket, cx, &outlook);
            }
        }
        self.ask_for_refill(bucket, cx, &outlook, wanted_rate);
        self.renew_loans(bucket, cx);
        self.set_alarms(bucket, &outlook);

        let courted = self.stance.levelling
            && (self.stance.courted_until > cx.now
                || (self.lending.count() > 0 && bucket.hand_deficit() > Grains::ZERO));
        let active = courted
            || self
                .demand
                .last
                .is_some_and(|last| cx.now < last + cx.drift_window());
        if active || !self.borrowing.is_empty() || !self.queue.is_empty() {
            next = next
                .min(self.borrowing.next_due())
                .min(cx.peers.pacer.next_beat(cx.now));
        }
        if self.borrowing.count() > 0 && outlook.ahead > 0.0 {
            next = next.min(self.demand.gone_at(cx.drift_window().as_secs_f64()));
        }
        next = next.min(self.lending.next_due(cx).unwrap_or(Instant::MAX));
        if next == Instant::MAX {
            bucket.close_pool();
        }
        Review {
            next: (next != Instant::MAX).then_some(next),
            unaided,
        }
    }

    /// How soon a message goes. A key at its limit gains little by hurrying, since all of its
    /// refill is spent either way, so such keys share a budget of urgent messages.
    pub(super) fn haste(&self, cx: &mut Context<'_>, urgent: bool) -> Haste {
        Haste::now_if(
            urgent
                && (!self.stance.saturated
                    || self.stance.tight
                    || cx.peers.pacer.allows_hurry(cx.now)),
        )
    }

    fn offers(&self, bucket: &Bucket<'_>, cx: &Context<'_>, outlook: &Outlook) -> Vec<Offer> {
        self.sources
            .offers(&self.borrowing.asks, outlook, self.share_room(bucket), cx)
    }

    /// Whether a share refills in less time than a loan from afar takes. A lender cannot refill room
    /// that is on loan, so such a loan costs the cluster more tokens than it brings.
    fn is_tight(&self, bucket: &Bucket<'_>, outlook: &Outlook) -> bool {
        bucket.quota.algorithm().is_bucket()
            && self.share_room(bucket)
                < outlook.rate * self.sources.share.fraction() * outlook.reach / 2.0
    }

    /// The room in each holder's share.
    fn share_room(&self, bucket: &Bucket<'_>) -> f64 {
        bucket.quota.tokens(bucket.quota.room(self.sources.share))
    }

    /// The tokens counted on from the asks whose need passes `counts`.
    fn expected(&self, counts: impl Fn(Need) -> bool) -> f64 {
        self.borrowing
            .asks
            .iter()
            .filter(|pending| counts(pending.ask.need))
            .map(|pending| pending.expected)
            .sum()
    }

    /// How much of the rate to have, borrowed refill included; zero to borrow none.
    fn rate_to_have(&self, bucket: &Bucket<'_>, cx: &Context<'_>, outlook: &Outlook) -> Part {
        let share = outlook.rate * self.sources.share.fraction();
        let worthwhile = share * cx.drift_window().as_secs_f64() >= LEAST_LENT_REFILL;
        let borrowing = bucket
            .pool()
            .is_some_and(|pool| pool.borrowed.rate > Part::ZERO);
        // The demand must exceed a share's rate by more than chance would make it.
        let chance = 1.0 + 2.5 / outlook.evidence.max(1.0).sqrt();
        let heavy = outlook.demand > share * chance
            || (outlook.demand >= outlook.rate * 0.5 && bucket.share() == Part::ZERO);
        let steady = outlook.evidence >= 8.0 && heavy;
        if worthwhile && (steady || (borrowing && outlook.demand > share / 2.0)) {
            outlook.wanted_rate
        } else {
            Part::ZERO
        }
    }

    fn give_back(
        &mut self,
        bucket: &mut Bucket<'_>,
        cx: &mut Context<'_>,
        outlook: &Outlook,
        wanted_rate: Part,
        yields: bool,
    ) {
        let Some(borrowed) = bucket
            .pool()
            .map(|pool| pool.borrowed)
            .filter(|&slice| slice != Slice::EMPTY)
        else {
            return;
        };
        let quota = bucket.quota;
        let held = held_room(bucket, cx);
        // Lent tokens bring their own room, so empty room is of use only to refill.
        let refill = outlook.rate * bucket.rate().fraction() * cx.drift_window().as_secs_f64();
        let usable = outlook.on_hand.max(0.0) + refill;
        let head = self.queue.front().map_or(0.0, |&(_, cost)| cost as f64);
        let wanted = outlook.waiting.min(outlook.on_hand.max(head)) + outlook.ahead;
        let tokens = match () {
            _ if yields => 0.0,
            _ if self.stance.relaying_until > cx.now => outlook.on_hand.max(wanted.min(usable)),
            _ => wanted.min(usable),
        };
        let needed = quota.grains(Amount::about(tokens)) + held;
        let mut room = quota
            .amount(bucket.room() - needed)
            .min(borrowed.room)
            .max(Amount::ZERO);
        if room < borrowed.room && room.tokens() < outlook.ahead / 8.0 {
            room = Amount::ZERO;
        }
        let mut rate = (bucket.rate() - wanted_rate)
            .min(borrowed.rate)
            .max(Part::ZERO);
        if rate < borrowed.rate && rate.0 < wanted_rate.0 / 4 + self.sources.share.0 / 2 {
            rate = Part::ZERO;
        }
        // Tokens that others may be waiting for go back at once.
        let scarce =
            outlook.level < 2.0 * self.share_room(bucket) || self.stance.frugal_until > cx.now;
        let with_tokens =
            bucket.on_hand() >= bucket.room() - quota.grains(room) - held + quota.token;
        // So does much room of a fast key: until it is back, its lender has nowhere to refill.
        let blocking = (bucket.is_fast()
            && room.tokens()
                > self.share_room(bucket) / if self.stance.dependent { 5.0 } else { 2.0 })
            || outlook.waiting > 0.0
            || rate > Part::ZERO;
        let urgent = yields || blocking || (scarce && with_tokens);
        let haste = self.haste(cx, urgent && Slice { room, rate } != Slice::EMPTY);
        self.release(bucket, cx, Slice { room, rate }, held, haste);
    }

    /// Asks for what waiting checks lack, and says when more holders can be asked.
    fn ask_now(
        &mut self,
        bucket: &Bucket<'_>,
        cx: &mut Context<'_>,
        outlook: &Outlook,
        head: f64,
        offers: &[Offer],
    ) -> Instant {
        let room = self.share_room(bucket);
        let lacking = outlook.waiting - outlook.on_hand;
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
            return Instant::MAX;
        }
        if expected >= 4.0 {
            missing = missing.max(expected);
        }
        missing = missing.max(0.5) + outlook.ahead;
        let need = Need::Now {
            lacking: Amount::whole(head as u64)
                - bucket
                    .quota
                    .amount(bucket.on_hand())
                    .min(Amount::whole(head as u64)),
        };
        let (mut retry, urgent) = (Instant::MAX, true);
        // If the holders are not thought to have it, all of them are asked for all that they have.
        let thought: f64 = offers
            .iter()
            .filter(|offer| offer.responsive)
            .map(|offer| offer.tokens)
            .sum();
        let desperate = thought < missing;
        for offer in offers {
            let most = room - offer.urgently_asked;
            let (want, expected) = match () {
                _ if desperate => (missing.min(most), offer.tokens.min(missing)),
                _ if offer.tokens < missing => (missing.min(most), offer.tokens),
                _ => (missing, missing),
            };
            if offer.rest_until > cx.now {
                retry = retry.min(offer.rest_until);
            } else if want > 0.0
                && (expected >= 0.25
                    || (desperate && offer.urgently_asked < lacking.min(room * 0.99)))
            {
                let expected = if offer.responsive { expected } else { 0.0 };
                let want = Slice {
                    room: Amount::about(want) + Amount(1),
                    rate: Part::ZERO,
                };
                self.ask(
                    bucket,
                    cx,
                    offer.node,
                    Request {
                        want,
                        need,
                        urgent,
                        expected,
                    },
                );
                missing -= if desperate { 0.0 } else { expected };
            }
            if missing <= 0.0 {
                break;
            }
        }
        retry
    }

    /// Fetches ahead, from the nearest holders.
    fn top_up(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>, outlook: &Outlook) {
        let spare = outlook.on_hand - outlook.waiting;
        // Levelling comes from afar and in no hurry, so it is not counted on.
        let coming = self.expected(|need| !matches!(need, Need::Level { .. }));
        if spare + coming >= outlook.ahead * TOP_UP_AT {
            return;
        }
        let mut missing = outlook.ahead - spare - coming;
        let pressed = spare < outlook.ahead / 2.0 + outlook.drain && !bucket.is_hammered();
        let (need, urgent) = (Need::Soon, pressed || self.stance.tight);
        let mut offers = self.offers(bucket, cx, outlook);
        if self.stance.tight
            && self.stance.dependent
            && offers.first().is_some_and(|offer| offer.is_near(cx))
        {
            offers.retain(|offer| offer.is_near(cx));
        }
        for offer in offers {
            let tokens = offer.tokens.min(missing);
            if offer.responsive
                && offer.rest_until <= cx.now
                && tokens > 0.0
                && tokens >= missing.min(0.5)
            {
                let want = Slice {
                    room: Amount::about(tokens) + Amount(1),
                    rate: Part::ZERO,
                };
                self.ask(
                    bucket,
                    cx,
                    offer.node,
                    Request {
                        want,
                        need,
                        urgent,
                        expected: tokens,
                    },
                );
                missing -= tokens;
            }
        }
    }

    /// Borrows into a share that is well below the others, whose refill would otherwise spill.
    fn level(&mut self, bucket: &Bucket<'_>, cx: &mut Context<'_>, outlook: &Outlook) {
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
        let each = (gap / offers.len().max(1) as f64).max(tolerated.min(gap));
        let floor = (own + gap / 2.0)
            .min(outlook.share * outlook.fill - tolerated)
            .max(0.0);
        let need = Need::Level {
            fill: Part::about(floor / outlook.share),
        };
        let urgent = false;
        for offer in offers {
            let tokens = each.min(gap);
            if tokens >= each / 2.0 {
                let want = Slice {
                    room: Amount::about(tokens),
                    rate: Part::ZERO,
                };
                self.ask(
                    bucket,
                    cx,
                    offer.node,
                    Request {
                        want,
                        need,
                        urgent,
                        expected: tokens,
                    },
                );
                gap -= tokens;
            }
        }
    }

    fn ask_for_refill(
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
                let want = Slice {
                    room: Amount::ZERO,
                    rate,
                };
                let (need, urgent) = (Need::Soon, pressed);
                self.ask(
                    bucket,
                    cx,
                    offer.node,
                    Request {
                        want,
                        need,
                        urgent,
                        expected: 0.0,
                    },
                );
                missing -= rate;
            }
        }
    }

    /// Tells the request path when not to leave the key until the next beat.
    fn set_alarms(&self, bucket: &mut Bucket<'_>, outlook: &Outlook) {
        let marks = [
            outlook.share
                - bucket
                    .quota
                    .tokens(bucket.quota.quiet_deficit(bucket.share())),
            outlook.ahead * TOP_UP_AT,
            outlook.on_hand / 2.0,
        ];
        let below = marks
            .into_iter()
            .filter(|&mark| mark >= 1.0 && mark <= outlook.on_hand)
            .fold(0.0, f64::max);
        let quiet = self.demand.last.is_none() || self.stance.wish.0 == 0.0;
        let low_water = match () {
            _ if bucket.is_hammered() && !quiet && outlook.ahead >= 2.0 => Grains(-1),
            // The first spend starts the beat that follows the key's demand.
            _ if self.demand.last.is_none() => bucket.room(),
            _ => bucket.quota.grains(Amount::about(below)),
        };
        let returns_promptly = !self.borrowing.is_empty() && outlook.ahead == 0.0;
        let pool = bucket.open_pool();
        (pool.low_water, pool.returns_promptly) = (low_water, returns_promptly);
    }
}

/// The empty room that must stay on this node, for tokens that will come back into it.
fn held_room(bucket: &Bucket<'_>, cx: &Context<'_>) -> Grains {
    let deficit = bucket.hand_deficit();
    match bucket.quota.algorithm() {
        Algorithm::Concurrency => deficit,
        // A lender counts spent room for a whole window from when it hears of it. So only what
        // was just spent is handed over, and in a short window, where even that shows, nothing.
        Algorithm::SlidingWindow => {
            let short = bucket.quota.period() <= cx.drift_window() * 10;
            if short || bucket.claimed() > Grains::ZERO {
                return deficit;
            }
            let older = bucket.spent_before(cx.now.before(cx.peers.pacer.beat() * 5 / 4));
            older.min(bucket.unlent().0).max(Grains::ZERO)
        }
        _ => bucket.claimed().min(deficit),
    }
}
