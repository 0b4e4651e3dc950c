//! The refill that a full view has lately spilled.
//!
//! A spend that is heard of late would have been paid for by that refill, had it been known in
//! time. Setting it against the spill, once, makes the view what it would have been.

use std::collections::VecDeque;

use crate::amount::Grains;

const MOST_GAPS: usize = 48;

/// A stretch of the refill line that nothing was spent from.
#[derive(Clone, Copy)]
struct Gap {
    start: Grains,
    end: Grains,
}

#[derive(Default)]
pub(super) struct Spill {
    gaps: VecDeque<Gap>,
    /// Where the newest gap stops taking in its successors.
    open_until: Grains,
}

impl Spill {
    /// Notes that the refill from `start` to `end` was spilled. Gaps within `grain` of each
    /// other become one, which ends where the later did.
    pub(super) fn record(&mut self, start: Grains, end: Grains, grain: Grains) {
        match self.gaps.back_mut() {
            Some(last) if end <= self.open_until => {
                *last = Gap {
                    start: start - (last.end - last.start),
                    end,
                };
            }
            _ => {
                self.gaps.push_back(Gap { start, end });
                self.open_until = end + grain;
                self.trim();
            }
        }
    }

    /// Pays for up to `grains` out of what was spilled after `since`, and says how much.
    pub(super) fn cover(&mut self, since: Grains, grains: Grains) -> Grains {
        let mut left = grains;
        let mut at = self.gaps.partition_point(|gap| gap.end <= since);
        if let Some(gap) = self.gaps.get_mut(at).filter(|gap| gap.start < since) {
            let before = Gap {
                start: gap.start,
                end: since,
            };
            gap.start = since;
            self.gaps.insert(at, before);
            at += 1;
        }
        while left > Grains::ZERO
            && let Some(gap) = self.gaps.get_mut(at)
        {
            let taken = left.min(gap.end - gap.start);
            left -= taken;
            gap.start += taken;
            if gap.start == gap.end {
                self.gaps.remove(at);
            }
        }
        // A gap that was cut must not be moved up by the next one.
        self.open_until = Grains::ZERO;
        self.trim();
        grains - left
    }

    fn trim(&mut self) {
        if self.gaps.len() > MOST_GAPS {
            self.gaps.pop_front();
        }
    }
}
