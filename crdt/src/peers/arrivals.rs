//! Which of a sequence of numbered things have arrived.

use std::collections::BTreeSet;

#[derive(Default)]
pub(super) struct Arrivals {
    next: u64,
    beyond: BTreeSet<u64>,
}

impl Arrivals {
    /// Every number below this has arrived, or never will.
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn lacks(&self, number: u64) -> bool {
        number >= self.next && !self.beyond.contains(&number)
    }

    /// Says whether the number is new.
    pub(super) fn insert(&mut self, number: u64) -> bool {
        if number == self.next {
            self.close_up(number + 1);
            return true;
        }
        number > self.next && self.beyond.insert(number)
    }

    /// Stops waiting for the numbers below `floor`, and says whether it was waiting for any.
    pub(super) fn skip_to(&mut self, floor: u64) -> bool {
        let skips = floor > self.next;
        if skips {
            self.beyond = self.beyond.split_off(&floor);
            self.close_up(floor);
        }
        skips
    }

    fn close_up(&mut self, mut next: u64) {
        while self.beyond.remove(&next) {
            next += 1;
        }
        self.next = next;
    }
}
