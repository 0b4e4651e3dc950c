//! The tokens on hand: the node's share of a key, less what it lent, plus what it borrowed.
//!
//! All of it is one bucket. Lending, borrowing and returning only change that bucket's room and
//! rate, and move tokens along with the room that they occupy.

use std::time::Duration;

use super::bucket::Bucket;
use super::entry::Mark;
use crate::amount::{Amount, Grains, Part};
use crate::policy::Algorithm;
use crate::time::Instant;
use crate::verdict::Refusal;

/// Some room and some of the rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Slice {
    pub(crate) room: Amount,
    pub(crate) rate: Part,
}

impl Slice {
    pub(crate) const EMPTY: Self = Self {
        room: Amount::ZERO,
        rate: Part::ZERO,
    };

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            room: self.room + other.room,
            rate: self.rate + other.rate,
        }
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        Self {
            room: self.room - other.room,
            rate: self.rate - other.rate,
        }
    }

    pub(crate) fn at_most(self, other: Self) -> Self {
        Self {
            room: self.room.min(other.room),
            rate: self.rate.min(other.rate),
        }
    }
}

/// What the request path needs to know of a key's loans and waiters. The engine keeps the rest.
#[derive(Debug)]
pub(crate) struct Pool {
    /// The room and rate that result from the share and the loans.
    room: Grains,
    rate: Part,
    pub(crate) lent: Slice,
    pub(crate) borrowed: Slice,
    /// When the first borrowed loan ends. From then on the hand neither refills nor admits
    /// until the engine has taken that loan out, however late it comes to it.
    pub(crate) valid_until: Instant,
    /// The cost of the checks that wait.
    pub(crate) waiting: u64,
    /// With fewer tokens on hand than this, the engine wants to know.
    pub(crate) low_water: Grains,
    /// The engine wants to know of tokens that are given back.
    pub(crate) returns_promptly: bool,
    /// The checks made here since the engine last looked, and their tokens.
    pub(crate) demand: (u32, u64),
    /// When the last of them was.
    pub(crate) last_check: Instant,
    /// The cost of a check that was refused for want of tokens on hand since then.
    pub(crate) missed: u64,
}

impl Bucket<'_> {
    #[inline(always)]
    pub(crate) fn pool(&self) -> Option<&Pool> {
        self.entry.more.as_ref()?.pool.as_deref()
    }

    /// The pool, which pins the key until [`Self::close_pool`].
    pub(crate) fn open_pool(&mut self) -> &mut Pool {
        let (room, rate) = (self.quota.room(self.entry.share), self.entry.share);
        self.entry.more().pool.get_or_insert_with(|| {
            Box::new(Pool {
                room,
                rate,
                lent: Slice::EMPTY,
                borrowed: Slice::EMPTY,
                valid_until: Instant::MAX,
                waiting: 0,
                low_water: Grains::ZERO,
                returns_promptly: false,
                demand: (0, 0),
                last_check: Instant::ZERO,
                missed: 0,
            })
        })
    }

    pub(crate) fn close_pool(&mut self) {
        let pool = self.entry.more.as_mut().and_then(|more| more.pool.take());
        debug_assert!(pool.is_none_or(|pool| pool.lent.plus(pool.borrowed) == Slice::EMPTY));
        self.entry
            .more
            .take_if(|more| more.is_idle() && more.spill.is_none());
    }

    pub(crate) fn share(&self) -> Part {
        self.entry.share
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> Grains {
        self.pool()
            .map_or_else(|| self.quota.room(self.entry.share), |pool| pool.room)
    }

    #[inline(always)]
    pub(crate) fn rate(&self) -> Part {
        self.pool().map_or(self.entry.share, |pool| pool.rate)
    }

    /// The part of the share that is not on loan. Only that can be lent: a loan is never lent on.
    pub(crate) fn unlent(&self) -> (Grains, Part) {
        let lent = self.pool().map_or(Slice::EMPTY, |pool| pool.lent);
        (
            self.quota.room(self.entry.share) - self.quota.grains(lent.room),
            self.entry.share - lent.rate,
        )
    }

    /// Whether more is on loan than the share, as it can be just after the share shrank.
    pub(crate) fn is_overlent(&self) -> bool {
        let (room, rate) = self.unlent();
        room < Grains::ZERO || rate < Part::ZERO
    }

    #[inline(always)]
    pub(super) fn hand_line(&self) -> Grains {
        match self.pool() {
            None => self.line(self.entry.share, self.now),
            Some(pool) => self.line(pool.rate, self.now.min(pool.valid_until)),
        }
    }

    /// How much of the room is empty.
    #[inline(always)]
    pub(crate) fn hand_deficit(&self) -> Grains {
        (self.entry.hand - self.hand_line()).max(Grains::ZERO)
    }

    /// Negative after a cost was settled above what there was.
    #[inline(always)]
    pub(crate) fn on_hand(&self) -> Grains {
        self.room() - self.hand_deficit()
    }

    /// Whether the engine should look at the key.
    #[inline(always)]
    pub(super) fn is_low(&self, deficit: Grains) -> bool {
        match self.pool() {
            None => {
                deficit > self.quota.quiet_deficit(self.entry.share)
                    && self.entry.share != Part::WHOLE
            }
            Some(pool) => pool.room - deficit < pool.low_water,
        }
    }

    /// When the node will have `grains` on hand without borrowing.
    pub(crate) fn time_on_hand(&self, grains: Grains) -> Instant {
        let missing = grains - self.on_hand();
        let flow = self.quota.refill(self.rate(), 1);
        match (self.quota.algorithm(), &self.entry.more) {
            _ if missing <= Grains::ZERO => self.now,
            _ if grains > self.room() => Instant::MAX,
            (Algorithm::FixedWindow, _) => self.era_end(),
            (Algorithm::SlidingWindow, Some(more)) => {
                more.hand_ledger.time_of(missing).unwrap_or(Instant::MAX)
            }
            _ if flow == Grains::ZERO => Instant::MAX,
            _ => {
                let nanos = (missing.0 as u128).div_ceil(flow.0 as u128);
                self.now + Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
            }
        }
    }

    /// In a sliding window, how much of the hand's deficit was spent before `at`.
    pub(crate) fn spent_before(&self, at: Instant) -> Grains {
        let lines = self
            .entry
            .more
            .iter()
            .flat_map(|more| more.hand_ledger.iter());
        lines
            .take_while(|line| line.0 < at + self.quota.period())
            .map(|line| line.1)
            .sum()
    }

    /// The cost of the open permits and reservations.
    pub(crate) fn claimed(&self) -> Grains {
        self.quota.cost(
            self.entry
                .more
                .as_ref()
                .map_or(0, |more| more.claims.total()),
        )
    }

    /// Makes the open reservations final, because the spends that they stand for have left.
    pub(crate) fn void_refunds(&mut self) {
        self.entry.more().claims.observe(Grains::ZERO);
    }

    pub(crate) fn note_demand(&mut self, cost: u64) {
        if let Some(pool) = self.entry.more.as_mut().and_then(|more| more.pool.as_mut()) {
            pool.demand = (
                pool.demand.0.saturating_add(1),
                pool.demand.1.saturating_add(cost),
            );
            pool.last_check = self.now;
        }
    }

    #[inline(never)]
    pub(super) fn note_refused(&mut self, cost: u64, refusal: Refusal) {
        if refusal == Refusal::NotOnHand && self.clustered {
            let pool = self.open_pool();
            let first = pool.missed == 0 && pool.low_water >= Grains::ZERO;
            pool.missed = pool.missed.max(cost);
            if first {
                self.entry.marks |= Mark::Low.bit();
            }
        }
        self.note_demand(cost);
    }

    /// Changes the loans through `change`. `gained` is told how much the room grew, and says
    /// how many tokens came with it; both are negative for what leaves. Tokens that the new room
    /// does not hold are lost.
    pub(crate) fn reshape(
        &mut self,
        change: impl FnOnce(&mut Pool),
        gained: impl FnOnce(Grains) -> Grains,
    ) {
        self.observe_deficit();
        let (room, tokens, deficit) = (self.room(), self.on_hand(), self.hand_deficit());
        let pool = self.open_pool();
        let valid_until = pool.valid_until;
        change(pool);
        // A frozen hand is changed at the moment it froze, and refills from there.
        let at = self.now.min(valid_until).min(self.open_pool().valid_until);
        self.fit_pool();
        let tokens = (tokens + gained(self.room() - room)).min(self.room());
        let target = self.room() - tokens;
        self.entry.hand = self.line(self.rate(), at) + target;
        if self.quota.algorithm() == Algorithm::SlidingWindow {
            let (now, window) = (self.now, self.quota.period());
            let ledger = &mut self.entry.more().hand_ledger;
            ledger.add(now + window, target - deficit, window);
            ledger.cancel(Instant::MAX, deficit - target);
        }
        self.assert_invariant();
    }

    /// Works the pool's room and rate out again.
    pub(super) fn fit_pool(&mut self) {
        let Some(borrowed) = self.pool().map(|pool| pool.borrowed) else {
            return;
        };
        let (room, rate) = self.unlent();
        let room = room.max(Grains::ZERO) + self.quota.grains(borrowed.room);
        let rate = (rate.max(Part::ZERO) + borrowed.rate).min(Part::WHOLE);
        let pool = self.open_pool();
        (pool.room, pool.rate) = (room, rate);
    }

    /// The whole proof of the bound: what this node can spend and refill of its own, plus what it
    /// has on loan, is at most its share. (A share that shrank is not dealt to others until its
    /// loans fit it.)
    fn assert_invariant(&self) {
        if let Some(pool) = self
            .pool()
            .filter(|_| cfg!(debug_assertions) && !self.is_overlent())
        {
            let own_tokens = self.on_hand() - self.quota.grains(pool.borrowed.room);
            let on_loan = self.quota.grains(pool.lent.room);
            debug_assert!(own_tokens + on_loan <= self.quota.room(self.entry.share));
            debug_assert!(self.rate() - pool.borrowed.rate + pool.lent.rate <= self.entry.share);
            debug_assert!(pool.lent.at_most(pool.borrowed).at_most(Slice::EMPTY) == Slice::EMPTY);
        }
    }
}
