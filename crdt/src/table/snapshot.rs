//! A key's view as a whole: for a node that joins, a link that healed, or a state file.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bucket::Bucket;
use super::entry::Tick;
use super::ledger::Ledger;
use crate::amount::{Amount, Grains};
use crate::counter::{Slot, Totals};
use crate::ids::Run;
use crate::policy::{Algorithm, MAX_TOKENS};
use crate::wire::Millis;

/// What is spent of one key. Merging one takes the larger of the two, so that loading it twice,
/// or from a file and from a peer, counts nothing twice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Level {
    pub(crate) era: u64,
    pub(crate) deficit: Amount,
    /// For a sliding window, how long until each part comes back.
    pub(crate) returns: Vec<(Millis, Amount)>,
}

impl Bucket<'_> {
    /// The view, or `None` if it is full. With `published`, without what gossip has yet to tell.
    pub(crate) fn level(&self, published: bool) -> Option<Level> {
        let unsent = if published {
            self.entry.unsent.clamp(0, MAX_TOKENS as i64)
        } else {
            0
        };
        let deficit = self.view_deficit() - self.quota.cost(unsent as u64);
        let lines = self
            .entry
            .more
            .iter()
            .flat_map(|more| more.view_ledger.iter());
        let returns = lines
            .map(|(back, grains)| (Millis::of(back.since(self.now)), self.quota.amount(grains)));
        (deficit > Grains::ZERO).then(|| Level {
            era: self.era(),
            deficit: self.quota.amount(deficit),
            returns: returns.collect(),
        })
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> + '_ {
        self.entry.counter.slots()
    }

    /// How long ago anything happened to the key.
    pub(crate) fn idle_for(&self) -> Duration {
        self.entry.touched.age(self.now)
    }

    /// Merges a level of `age` ago, and the slots that it was counted from. If this node was cut
    /// off from the level's spends, `gap` says for how long.
    pub(crate) fn merge_level(
        &mut self,
        level: &Level,
        slots: impl Iterator<Item = (Run, Totals)>,
        age: Duration,
        gap: Option<Duration>,
    ) {
        if level.era != self.era() {
            return;
        }
        self.entry.touched = Tick::of(self.now);
        let mut unheard = 0u64;
        for (run, totals) in slots {
            let growth = self.merge_slot(run, totals);
            unheard = unheard.saturating_add(growth.spent.saturating_sub(growth.refunded));
        }
        let before = self.view_deficit();
        let theirs = self
            .quota
            .grains(level.deficit.clamp(Amount::ZERO, Amount::MOST))
            - self.refill(age);
        // Both sides of a split may have spent. What only theirs knows is added, less all the
        // refill that could have covered it, and never into debt.
        let unheard = gap
            .map_or(Grains::ZERO, |gap| {
                self.quota.cost(unheard.min(MAX_TOKENS)) - self.refill(gap)
            })
            .min(theirs);
        let sum = (before + unheard).min(self.quota.full);
        match self.quota.algorithm() {
            Algorithm::Concurrency => {}
            Algorithm::SlidingWindow => self.merge_returns(level, age, sum),
            _ => self.set_view_deficit(before.max(theirs).max(sum), age),
        }
    }

    /// Adds the newest of `level`'s spends until the deficit is the larger of theirs and `sum`.
    fn merge_returns(&mut self, level: &Level, age: Duration, sum: Grains) {
        let (now, window) = (self.now, self.quota.period());
        let mut theirs = Ledger::default();
        for &(left, amount) in &level.returns {
            let grains = self.quota.grains(amount.min(level.deficit));
            theirs.add(
                now + left.duration().saturating_sub(age).min(window),
                grains,
                window,
            );
        }
        theirs.expire(now);
        let lines: Vec<_> = theirs.iter().collect();
        let total = lines
            .iter()
            .map(|line| line.1)
            .sum::<Grains>()
            .min(self.quota.grains(level.deficit));
        let mut missing = total.max(sum) - self.view_deficit();
        for (back, grains) in lines.into_iter().rev() {
            let taken = grains.min(missing).max(Grains::ZERO);
            missing -= taken;
            self.entry.view += taken;
            self.entry.more().view_ledger.add(back, taken, window);
        }
    }

    /// Leaves no more on hand than the view allows, as for room that has just changed hands.
    pub(super) fn lower_hand_to_view(&mut self) {
        let most = (self.quota.full - self.view_deficit()).max(Grains::ZERO);
        self.withhold(self.on_hand() - most);
    }

    /// Takes tokens off the hand that other nodes spent. In a sliding window they come back as
    /// the view's oldest do.
    pub(super) fn withhold(&mut self, mut grains: Grains) {
        if grains <= Grains::ZERO {
            return;
        }
        if self.quota.algorithm() != Algorithm::SlidingWindow {
            self.entry.hand = self.entry.hand.max(self.hand_line()) + grains;
            return;
        }
        let window = self.quota.period();
        for (back, line) in self.entry.more().view_ledger.clone().iter() {
            let taken = line.min(grains);
            grains -= taken;
            self.entry.hand += taken;
            self.entry.more().hand_ledger.add(back, taken, window);
        }
    }
}
