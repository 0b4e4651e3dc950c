//! A desk's review: what to have, what to give back, and when to look again.

use super::Context;
use super::demand::STEADY_CHECKS;
use super::desk::Desk;
use super::outlook::{BRISK_REFILL, Outlook};
use super::sources::Offer;
use crate::amount::{Amount, Grains, Part};
use crate::ids::NodeId;
use crate::peers::Haste;
use crate::policy::Algorithm;
use crate::table::{Bucket, Slice};
use crate::time::Instant;

/// The tokens fetched ahead are topped up when they fall to this part.
pub(super) const TOP_UP_AT: f64 = 0.7;

/// What a desk remembers from one review to the next.
#[derive(Default)]
pub(super) struct Stance {
    /// A lender is short, so nothing is fetched ahead.
    pub(super) frugal_until: Instant,
    /// A node that outranks this one wants the token of which this one holds a part.
    yields: bool,
    /// A cost that was refused for want of tokens on hand, and until when to expect it again.
    pub(super) wish: (f64, Instant),
    /// The share has been more than a third empty, and is kept level while its traffic lasts.
    pub(super) levelling: bool,
    /// The key is at its limit, and has other holders with refill of their own.
    pub(super) saturated: bool,
    /// See [`Desk::is_tight`].
    pub(super) tight: bool,
    /// Another node is gathering tokens, and would miss those that levelling had under way.
    pub(super) courted_until: Instant,
    /// A neighbour wants the surplus, which it gets through this node's own share.
    relaying_until: Instant,
    /// Since when the checks here have outrun a brisk refill and kept the hand low.
    pub(super) outrun_since: Option<Instant>,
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
        if outlook.waiting > outlook.on_hand.max(0.0) {
            let own = bucket.time_on_hand(bucket.quota.cost(head as u64));
            let mut offers = self.offers(bucket, cx, &outlook);
            offers.retain(|offer| !offer.busy);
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
        if outlook.busy {
            // The key is at its limit, even if stale views hide that.
            bucket.hurry_gossip();
        }
        self.set_alarms(bucket, &outlook);

        next = next.min(self.next_review(bucket, cx, &outlook));
        if next == Instant::MAX {
            bucket.close_pool();
        }
        Review {
            next: (next != Instant::MAX).then_some(next),
            unaided,
        }
    }

    /// Only a key with traffic, loans or waiters is reviewed on every beat. The others wait for
    /// the request path's mark, so that many keys that each borrow once cost little.
    fn next_review(&self, bucket: &Bucket<'_>, cx: &Context<'_>, outlook: &Outlook) -> Instant {
        let future = |at: Instant| Some(at).filter(|&at| at > cx.now);
        let idle_at = self
            .demand
            .last
            .and_then(|last| future(last + cx.drift_window()));
        let lends_refill = bucket
            .pool()
            .is_some_and(|pool| pool.lent.rate > Part::ZERO);
        let busy = (idle_at.is_some() && outlook.evidence >= STEADY_CHECKS)
            || (lends_refill && bucket.hand_deficit() > Grains::ZERO)
            || !self.borrowing.is_empty()
            || !self.queue.is_empty();
        let holds_ahead = self.borrowing.count() > 0 && outlook.ahead > 0.0;
        let times = [
            idle_at,
            busy.then(|| cx.peers.pacer.next_beat(cx.now)),
            holds_ahead.then(|| self.demand.gone_at(cx.drift_window().as_secs_f64())),
            future(self.stance.courted_until).filter(|_| self.stance.levelling),
            self.lending.next_due(cx),
            self.lending.next_call(bucket),
        ];
        times
            .into_iter()
            .flatten()
            .fold(self.borrowing.next_due(), Instant::min)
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

    pub(super) fn offers(
        &self,
        bucket: &Bucket<'_>,
        cx: &Context<'_>,
        outlook: &Outlook,
    ) -> Vec<Offer> {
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
    pub(super) fn share_room(&self, bucket: &Bucket<'_>) -> f64 {
        bucket.quota.tokens(bucket.quota.room(self.sources.share))
    }

    /// How much of the rate to have, borrowed refill included; zero to borrow none.
    fn rate_to_have(&self, bucket: &Bucket<'_>, cx: &Context<'_>, outlook: &Outlook) -> Part {
        let share = outlook.rate * self.sources.share.fraction();
        let worthwhile = share * cx.drift_window().as_secs_f64() >= BRISK_REFILL;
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
        let tokens = if yields {
            0.0
        } else if self.stance.relaying_until > cx.now {
            outlook.on_hand.max(wanted.min(usable))
        } else {
            wanted.min(usable)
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
        let missed = self.demand.last.is_some() && self.stance.wish.0 > 0.0;
        let low_water = if bucket.is_hammered() && missed && outlook.ahead >= 2.0 {
            // The beat is enough for a key that is refused all the time anyway.
            Grains(-1)
        } else if outlook.evidence < STEADY_CHECKS {
            // Until its traffic is steady enough for the beat, each spend is looked at.
            bucket.room()
        } else {
            bucket.quota.grains(Amount::about(below))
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
