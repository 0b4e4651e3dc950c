//! Carrying a key over to new terms: another version of its policy, or another share.

use std::time::Duration;

use super::bucket::Bucket;
use crate::amount::{Amount, Grains, Part};
use crate::policy::{Algorithm, Quota};
use crate::time::Instant;

/// What is spent of a key, in a unit that outlasts its quota.
pub(super) struct Spent {
    view: Amount,
    hand: Amount,
    algorithm: Algorithm,
}

impl Bucket<'_> {
    pub(super) fn spent(&self) -> Spent {
        // Rounded up, so that no change of unit gives anything back.
        let amount = |deficit: Grains| -self.quota.amount(-deficit);
        Spent {
            view: amount(self.view_deficit()),
            hand: amount(self.hand_deficit()),
            algorithm: self.quota.algorithm(),
        }
    }

    /// Restates the levels under this bucket's quota. What was spent stays spent, except that a
    /// bucket whose limit was cut owes at most one more burst.
    pub(super) fn respend(&mut self, spent: &Spent) {
        let quota: &Quota = self.quota;
        let (algorithm, before) = (quota.algorithm(), spent.algorithm);
        let (mut view, mut hand) = (quota.grains(spent.view), quota.grains(spent.hand));
        if let Some(more) = &mut self.entry.more {
            more.spill = None;
            if algorithm.is_bucket() {
                more.claims.observe(Grains::ZERO);
            }
        }
        if algorithm != before {
            let pool = self.entry.more.take().and_then(|more| more.pool);
            if pool.is_some() {
                self.entry.more().pool = pool;
            }
            (self.entry.counter, self.entry.unsent) = (Default::default(), 0);
            match algorithm {
                // No permit exists that could give them back.
                Algorithm::Concurrency => (view, hand) = (Grains::ZERO, Grains::ZERO),
                Algorithm::SlidingWindow => {
                    let (back, window): (Instant, Duration) =
                        (self.now + quota.period(), quota.period());
                    self.entry.more().view_ledger.add(back, view, window);
                    self.entry.more().hand_ledger.add(back, hand, window);
                }
                _ => {}
            }
        }
        self.fit_pool();
        if algorithm.is_bucket() {
            view = view.min(quota.full + quota.full);
            hand = hand.min(self.room() + self.room());
        }
        self.entry.view = self.line(Part::WHOLE, self.now) + view;
        self.entry.hand = self.hand_line() + hand;
    }

    /// Changes the share. Room that is added starts with as many tokens as the view has.
    pub(super) fn reshare(&mut self, share: Part) {
        self.observe_deficit();
        let (room, deficit) = (self.room(), self.hand_deficit());
        self.entry.share = share;
        self.fit_pool();
        let grown = self.room() - room;
        // Empty room goes first, unless it is kept by tokens that have yet to come back.
        let freed = match self.quota.hold_time() {
            None => (-grown).clamp(Grains::ZERO, deficit),
            Some(_) => Grains::ZERO,
        };
        self.entry.hand = self.hand_line() + deficit - freed;
        if self.quota.algorithm() != Algorithm::Concurrency {
            let level = (self.quota.full - self.view_deficit()).max(Grains::ZERO);
            self.withhold((grown - level).min(self.view_deficit()));
        }
    }
}
