//! When the spent tokens of a sliding window come back.

use std::collections::VecDeque;
use std::time::Duration;

use crate::amount::Grains;
use crate::time::Instant;

/// Once a ledger has this many lines, spends within this fraction of the window come back
/// together, at the later one's time. So a small limit is exact, and a large one takes bounded
/// memory.
const LINES_PER_WINDOW: u32 = 128;

#[derive(Clone, Copy)]
struct Line {
    /// When the first spend on the line is due.
    first: Instant,
    /// When the last one is, and so when all of them come back.
    back: Instant,
    grains: Grains,
}

/// Spends in the order in which they come back.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    lines: VecDeque<Line>,
}

impl Ledger {
    pub(super) fn add(&mut self, back: Instant, grains: Grains, window: Duration) {
        if grains <= Grains::ZERO {
            return;
        }
        if self.lines.capacity() == 0 {
            // Most keys never get a second line.
            self.lines.reserve_exact(1);
        }
        let after = self.lines.iter().rposition(|line| line.first <= back);
        let crowded = self.lines.len() >= LINES_PER_WINDOW as usize;
        let together = if crowded {
            window / LINES_PER_WINDOW
        } else {
            Duration::ZERO
        };
        match after.map(|at| &mut self.lines[at]) {
            Some(line) if back.since(line.first) <= together => {
                line.back = line.back.max(back);
                line.grains += grains;
            }
            _ => self.lines.insert(
                after.map_or(0, |at| at + 1),
                Line {
                    first: back,
                    back,
                    grains,
                },
            ),
        }
    }

    /// Removes what has come back by `now`, and says how much that is.
    pub(super) fn expire(&mut self, now: Instant) -> Grains {
        let mut back = Grains::ZERO;
        while let Some(line) = self.lines.pop_front_if(|line| line.back <= now) {
            back += line.grains;
        }
        back
    }

    /// Removes up to `grains` of the newest spends that were due by `due`, and says how much.
    pub(super) fn cancel(&mut self, due: Instant, grains: Grains) -> Grains {
        let mut left = grains;
        while left > Grains::ZERO
            && let Some(at) = self.lines.iter().rposition(|line| line.first <= due)
        {
            let taken = left.min(self.lines[at].grains);
            left -= taken;
            self.lines[at].grains -= taken;
            if self.lines[at].grains == Grains::ZERO {
                self.lines.remove(at);
            }
        }
        grains - left
    }

    /// When `grains` will have come back.
    pub(super) fn time_of(&self, grains: Grains) -> Option<Instant> {
        let mut back = Grains::ZERO;
        self.iter().find_map(|(at, line)| {
            back += line;
            (back >= grains).then_some(at)
        })
    }

    /// When everything will have come back.
    pub(super) fn end(&self) -> Option<Instant> {
        self.lines.back().map(|line| line.back)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Instant, Grains)> + '_ {
        self.lines.iter().map(|line| (line.back, line.grains))
    }
}
