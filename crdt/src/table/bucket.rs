//! One key at one moment: its two levels, and the decision that they give.
//!
//! A request is admitted when the *view* has its tokens and the node has them on *hand*. The five
//! algorithms differ only in when a spent token comes back.

use std::num::NonZeroU64;
use std::time::Duration;

use super::claims::Open;
use super::entry::{Entry, Mark, Tick};
use crate::amount::{Grains, Part};
use crate::policy::{Algorithm, Quota};
use crate::time::{COARSE_STEP, Instant, nanos};
use crate::verdict::{Charge, MOMENT, Refusal, Verdict};

/// A key with this many strikes is being hammered, and its checks do not queue.
const HAMMERED: u8 = 4;
pub(super) const MOST_STRIKES: u8 = 32;

/// Nobody can tell when a permit will be dropped, so this is only advice.
const PERMIT_RETRY: Duration = Duration::from_secs(1);

/// What a key can do for a cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Assessment {
    Admit,
    /// The view has the tokens and the hand does not.
    Short,
    Refuse(Refusal),
}

/// Where a check stands among the key's waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// It has just arrived, and must leave them their tokens.
    Arriving,
    /// It is one of them.
    Waiting,
}

pub(crate) struct Bucket<'a> {
    pub(crate) quota: &'a Quota,
    pub(super) entry: &'a mut Entry,
    pub(super) now: Instant,
    /// For a fixed window, its number and the nanoseconds left of it.
    pub(super) window: (u64, u64),
    pub(super) clustered: bool,
    pub(super) drift_window: &'a Duration,
}

impl Bucket<'_> {
    /// Where the refill line stands at `at`, for `part` of the rate. A fixed window's jumps at
    /// each boundary by more than any deficit; a line that never moves stays at zero.
    #[inline(always)]
    pub(super) fn line(&self, part: Part, at: Instant) -> Grains {
        self.quota.refill(part, at.as_nanos()) + Grains(i128::from(self.window.0) << 64)
    }

    /// How far the view is below the burst.
    #[inline(always)]
    pub(crate) fn view_deficit(&self) -> Grains {
        (self.entry.view - self.line(Part::WHOLE, self.now)).max(Grains::ZERO)
    }

    /// What loans and deltas must agree on to be about the same tokens.
    pub(crate) fn era(&self) -> u64 {
        match self.quota.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => 0,
            Algorithm::SlidingWindow => 1,
            Algorithm::Concurrency => 2,
            Algorithm::FixedWindow => self.window.0.saturating_add(3),
        }
    }

    /// When the era ends.
    pub(crate) fn era_end(&self) -> Instant {
        match self.quota.algorithm() {
            Algorithm::FixedWindow => self.now + Duration::from_nanos(self.window.1),
            _ => Instant::MAX,
        }
    }

    /// Gives back the tokens whose window or lease has ended.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        if self.entry.more.as_ref().is_some_and(|more| !more.is_idle()) {
            self.catch_up_more();
        }
    }

    #[inline(never)]
    fn catch_up_more(&mut self) {
        let (now, lease) = (self.now, self.quota.lease);
        self.expire_ledgers();
        let permits_ended = self.entry.more().permits_end.is_some_and(|end| end <= now);
        while let Some(&claim) = self
            .entry
            .more()
            .claims
            .oldest()
            .filter(|old| old.made + lease <= now)
        {
            self.end_claim(claim.id, claim.cost);
        }
        if permits_ended {
            self.expire_permits();
        }
    }

    #[inline]
    pub(super) fn expire_ledgers(&mut self) {
        if let Some(more) = &mut self.entry.more {
            self.entry.view -= more.view_ledger.expire(self.now);
            self.entry.hand -= more.hand_ledger.expire(self.now);
        }
    }

    #[inline(always)]
    pub(crate) fn assess(&self, cost: u64, turn: Turn) -> Assessment {
        if !(1..=self.quota.scale.burst).contains(&cost) {
            return match cost {
                0 => Assessment::Admit,
                _ => Assessment::Refuse(Refusal::NeverFits),
            };
        }
        let mut needed = self.quota.cost(cost);
        let mut frozen = false;
        if let Some(pool) = self.pool() {
            frozen = self.now >= pool.valid_until;
            if turn == Turn::Arriving {
                needed += self.quota.cost(pool.waiting);
            }
        }
        if self.view_deficit() + needed > self.quota.full {
            Assessment::Refuse(Refusal::Exhausted)
        } else if needed > self.on_hand() || frozen {
            Assessment::Short
        } else {
            Assessment::Admit
        }
    }

    /// Whether the key was refused again and again, until a moment ago.
    #[inline(always)]
    pub(crate) fn is_hammered(&self) -> bool {
        self.entry.strikes >= HAMMERED && self.is_recent()
    }

    #[inline(always)]
    pub(super) fn is_recent(&self) -> bool {
        self.entry.touched.age_nanos(self.now) < MOMENT.as_nanos() as u64
    }

    /// Whether `assessment`, made by the coarse clock, must be made again by the fine one: a
    /// loan must not outlive a pause, and a client that waited as told must not be refused.
    #[inline(always)]
    pub(super) fn is_doubtful(&self, assessment: Assessment, cost: u64) -> bool {
        match assessment {
            Assessment::Admit => self
                .pool()
                .is_some_and(|pool| pool.valid_until != Instant::MAX),
            _ if self.is_hammered() => false,
            Assessment::Refuse(Refusal::Exhausted) if self.quota.algorithm().is_bucket() => {
                self.is_nearly_refilled(self.view_deficit() + self.quota.cost(cost))
            }
            _ => true,
        }
    }

    /// Whether one step of the coarse clock would bring `deficit` within the burst.
    #[inline(always)]
    pub(super) fn is_nearly_refilled(&self, deficit: Grains) -> bool {
        deficit <= self.quota.full + self.quota.refill(Part::WHOLE, nanos(COARSE_STEP))
    }

    /// Admits a request. If it is a permit or a reservation, its claim is `id`.
    #[inline(always)]
    pub(super) fn admit(&mut self, charge: &Charge<'_>, id: NonZeroU64) -> Verdict {
        let claims = charge.reserve || self.quota.algorithm() == Algorithm::Concurrency;
        let (cost, claim) = (charge.cost, claims.then_some(id));
        // Waiters are admitted in a rush when a loan comes, which says nothing of the client.
        if self.entry.strikes > 0 && self.pool().is_none_or(|pool| pool.waiting == 0) {
            self.entry.strikes -= 1;
        }
        self.spend(cost);
        if let Some(id) = claim {
            self.open_claim(id, cost);
        }
        Verdict {
            claim,
            charged: true,
            ..self.verdict(cost, None)
        }
    }

    #[inline(never)]
    fn open_claim(&mut self, id: NonZeroU64, cost: u64) {
        let claim = Open {
            id,
            cost,
            made: self.now,
            least_deficit: self.hand_deficit(),
        };
        let is_permit = self.quota.algorithm() == Algorithm::Concurrency;
        self.entry.more().claims.open(claim, is_permit);
    }

    /// Takes `cost` from both levels, whether or not they have it.
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: u64) {
        let grains = self.quota.cost(cost);
        if self.entry.more.is_some() || !self.quota.algorithm().is_bucket() {
            self.spend_more(cost);
        }
        let (view_line, hand_line) = (self.line(Part::WHOLE, self.now), self.hand_line());
        self.entry.view = self.entry.view.max(view_line) + grains;
        self.entry.hand = self.entry.hand.max(hand_line) + grains;
        self.entry.touched = Tick::of(self.now);
        if self.clustered {
            self.count_unsent(cost as i64, self.entry.view - view_line);
            if self.is_low(self.entry.hand - hand_line) {
                self.entry.marks |= Mark::Low.bit();
            }
        }
    }

    #[inline(never)]
    fn spend_more(&mut self, cost: u64) {
        match self.quota.algorithm() {
            Algorithm::SlidingWindow => {
                let (window, grains) = (self.quota.period(), self.quota.cost(cost));
                let back = self.now + window;
                let more = self.entry.more();
                more.view_ledger.add(back, grains, window);
                more.hand_ledger.add(back, grains, window);
            }
            Algorithm::FixedWindow => self.drop_unsent_of_past_window(),
            _ => {}
        }
        if self.entry.more.is_some() {
            self.note_spill();
            self.observe_deficit();
            self.note_demand(cost);
        }
    }

    /// Leaves a spend or a refund for gossip: at once if the key is near its limit or moving fast.
    #[inline(always)]
    pub(super) fn count_unsent(&mut self, tokens: i64, view_deficit: Grains) {
        let entry = &mut *self.entry;
        entry.unsent = entry.unsent.saturating_add(tokens);
        if entry.marks & Mark::News.bit() != 0 {
            return;
        }
        if entry.marks & Mark::Unsent.bit() == 0 {
            entry.marks |= Mark::Unsent.bit();
            entry.unsent_since = Tick::of(self.now);
        }
        if entry.unsent.unsigned_abs() >= self.quota.batch || view_deficit > self.quota.half {
            entry.marks |= Mark::News.bit();
        }
    }

    /// Refuses a request, which costs it nothing.
    #[inline(always)]
    pub(super) fn refuse(&mut self, cost: u64, refusal: Refusal) -> Verdict {
        if refusal.is_retryable() {
            let strikes = if self.is_recent() {
                self.entry.strikes
            } else {
                0
            };
            self.entry.strikes = (strikes + 1).min(MOST_STRIKES);
            self.entry.touched = Tick::of(self.now);
            if self.entry.more.is_some() || refusal == Refusal::NotOnHand {
                self.note_refused(cost, refusal);
            }
        }
        self.entry.refusals = self.entry.refusals.saturating_add(1);
        self.verdict(cost, Some(refusal))
    }

    /// The key's figures, without changing them.
    #[inline(always)]
    pub(super) fn verdict(&self, cost: u64, refusal: Option<Refusal>) -> Verdict {
        let mut deficit = self.view_deficit();
        if let Some(pool) = self.pool() {
            deficit += self.quota.cost(pool.waiting);
        }
        let (mut wait, mut reset, mut hammered) = (0, 0, false);
        if !self.quota.algorithm().is_bucket() {
            (wait, reset) = self.window_times(deficit, cost, refusal);
        }
        if refusal.is_some() {
            hammered = self.is_hammered();
            if self.quota.has_no_slack && self.clustered {
                wait = wait.max(self.levelling_margin(deficit, cost));
            }
            if refusal == Some(Refusal::NotOnHand) {
                wait = nanos(self.time_to_restock(cost));
            } else if hammered && self.quota.cost(cost) > self.on_hand() && self.clustered {
                // Only a check that is not hammered waits for a loan.
                wait = wait.max((MOMENT + COARSE_STEP).as_nanos() as u64);
            }
        }
        let scale = self.quota.scale;
        Verdict {
            deficit,
            scale,
            cost,
            wait,
            reset,
            claim: None,
            refusal,
            charged: false,
            exempt: false,
            hammered,
        }
    }

    /// The nanoseconds until `cost` fits with a little to spare. With no overshoot, the shares
    /// together trail the view by what levelling tolerates.
    #[cold]
    fn levelling_margin(&self, deficit: Grains, cost: u64) -> u64 {
        if self.entry.share == Part::WHOLE || cost > self.quota.scale.burst {
            return 0;
        }
        let margin = Grains(self.quota.token.0 / 16);
        nanos(
            self.quota
                .scale
                .refill_time(deficit + self.quota.cost(cost) + margin - self.quota.full),
        )
    }

    /// The nanoseconds until `cost` fits, and until everything has come back.
    #[inline(never)]
    fn window_times(&self, deficit: Grains, cost: u64, refusal: Option<Refusal>) -> (u64, u64) {
        let until = |at: Instant| nanos(at.since(self.now));
        match (self.quota.algorithm(), &self.entry.more) {
            (Algorithm::FixedWindow, _) => (self.window.1, self.window.1),
            (Algorithm::SlidingWindow, Some(more)) => {
                let reset = more.view_ledger.end().map_or(0, until);
                let missing = || deficit + self.quota.cost(cost.max(1)) - self.quota.full;
                let fits = refusal
                    .filter(|why| why.is_retryable())
                    .and_then(|_| more.view_ledger.time_of(missing()));
                (fits.map_or(self.quota.scale.period, until), reset)
            }
            (Algorithm::SlidingWindow, None) => (0, 0),
            _ => (nanos(PERMIT_RETRY.min(self.quota.lease)), 0),
        }
    }

    /// When to come back for tokens that exist but are elsewhere: once this node has its own, or
    /// else once every loan that could be keeping them has ended.
    #[cold]
    fn time_to_restock(&self, cost: u64) -> Duration {
        let own = self.time_on_hand(self.quota.cost(cost)).since(self.now);
        own.min(*self.drift_window).max(MOMENT + COARSE_STEP)
    }

    /// Ends a claim at what it really cost. A permit always comes back whole.
    pub(super) fn end_claim(&mut self, id: NonZeroU64, actual: u64) {
        self.observe_deficit();
        let Some(claim) = self
            .entry
            .more
            .as_mut()
            .and_then(|more| more.claims.close(id))
        else {
            return;
        };
        if self.quota.algorithm() == Algorithm::Concurrency {
            return self.give_back(claim.cost, claim.made);
        }
        let safe = (claim.least_deficit.0.max(0) / self.quota.token.0) as u64;
        let unused = claim.cost.saturating_sub(actual);
        let gone = self
            .quota
            .hold_time()
            .is_some_and(|window| claim.made + window <= self.now);
        if unused > 0 && !gone {
            // A fraction that has refilled is given back as far as it has not.
            let grains = self
                .quota
                .cost(unused)
                .min(claim.least_deficit.max(Grains::ZERO));
            self.entry.more().claims.refunded(&claim, grains);
            self.restore(grains, unused.min(safe + 1), claim.made);
        }
    }

    /// Gives back `tokens` that were spent at `spent`, as far as the levels have room.
    pub(super) fn give_back(&mut self, tokens: u64, spent: Instant) {
        self.restore(self.quota.cost(tokens), tokens, spent);
    }

    fn restore(&mut self, grains: Grains, tokens: u64, spent: Instant) {
        let deficit = self.view_deficit();
        let (mut view, mut hand) = (grains.min(deficit), grains.min(self.hand_deficit()));
        if self.quota.algorithm() == Algorithm::SlidingWindow {
            let due = spent + self.quota.period();
            view = self.entry.more().view_ledger.cancel(due, view);
            hand = self.entry.more().hand_ledger.cancel(due, hand);
        }
        self.entry.view -= view;
        self.entry.hand -= hand;
        if self.clustered && grains > Grains::ZERO {
            self.count_unsent(-(tokens as i64), deficit);
            // Waiters can use the tokens, and a lender can use the room.
            if self
                .pool()
                .is_some_and(|pool| pool.waiting > 0 || pool.returns_promptly)
            {
                self.entry.marks |= Mark::Low.bit();
            }
        }
    }

    #[inline]
    pub(super) fn observe_deficit(&mut self) {
        let open = self
            .entry
            .more
            .as_ref()
            .is_some_and(|more| !more.claims.is_empty());
        if open && self.quota.algorithm() != Algorithm::Concurrency {
            let deficit = self.hand_deficit();
            self.entry.more().claims.observe(deficit);
        }
    }

    /// Makes both levels full.
    pub(crate) fn reset(&mut self) {
        let more = self.entry.more.take();
        (self.entry.view, self.entry.hand) = (Grains::ZERO, Grains::ZERO);
        (self.entry.strikes, self.entry.refusals) = (0, 0);
        if self.quota.algorithm() == Algorithm::Concurrency {
            self.entry.counter = Default::default();
        }
        self.entry.unsent = 0;
        if let Some(pool) = more.and_then(|more| more.pool) {
            self.entry.more().pool = Some(pool);
        }
    }
}
