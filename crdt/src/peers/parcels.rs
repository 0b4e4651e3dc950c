//! Getting parcels to a peer exactly once, in any order, over frames that may be lost.
//!
//! The receiver asks for what it lacks. What is not delivered within a few drift windows is
//! dropped, and the receiver catches up from the sender's view instead.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::arrivals::Arrivals;
use crate::time::Instant;
use crate::wire::{Millis, Parcel};

/// The most bytes that wait for one peer. All peers share the same parcels.
const MOST_QUEUED: usize = 64 << 20;
/// The most bytes that are sent and not acknowledged.
const MOST_IN_FLIGHT: usize = 2 << 20;
/// The receiver acknowledges at once after this many bytes, and otherwise with its next frame.
const ACK_BYTES: usize = MOST_IN_FLIGHT / 8;
const MOST_ASKED: usize = 256;

struct Kept {
    contents: Arc<[u8]>,
    written: Instant,
    sent: Instant,
}

#[derive(Default)]
pub(super) struct Outbound {
    /// The number of the first that is kept.
    first: u64,
    kept: VecDeque<Kept>,
    /// How many of them were sent.
    sent: usize,
    again: BTreeSet<u64>,
    queued_bytes: usize,
    sent_bytes: usize,
}

impl Outbound {
    /// `first` must be above every number that this run has used towards the peer.
    pub(super) fn starting_at(first: u64) -> Self {
        Self {
            first,
            ..Self::default()
        }
    }

    pub(super) fn end(&self) -> u64 {
        self.first + self.kept.len() as u64
    }

    /// The first that is kept, and how many from there were sent.
    pub(super) fn span(&self) -> (u64, u32) {
        (self.first, self.sent as u32)
    }

    /// When the oldest parcel that is not acknowledged was written.
    pub(super) fn oldest(&self) -> Option<Instant> {
        self.kept.front().map(|kept| kept.written)
    }

    pub(super) fn push(&mut self, contents: Arc<[u8]>, now: Instant) {
        self.queued_bytes += contents.len();
        self.kept.push_back(Kept {
            contents,
            written: now,
            sent: now,
        });
        while self.queued_bytes > MOST_QUEUED {
            self.pop();
        }
    }

    fn pop(&mut self) {
        let Some(kept) = self.kept.pop_front() else {
            return;
        };
        self.again.remove(&self.first);
        self.first += 1;
        self.queued_bytes -= kept.contents.len();
        if self.sent > 0 {
            self.sent -= 1;
            self.sent_bytes -= kept.contents.len();
        }
    }

    pub(super) fn acknowledge(&mut self, received: u64) {
        while self.first < received && self.sent > 0 {
            self.pop();
        }
    }

    pub(super) fn drop_older_than(&mut self, at: Instant) {
        while self.oldest().is_some_and(|written| written < at) {
            self.pop();
        }
        if self.kept.is_empty() {
            self.kept.shrink_to(16);
        }
    }

    /// Queues again those of `numbers` that were last sent by `sent_by`.
    pub(super) fn repeat(&mut self, numbers: &[u64], sent_by: Instant) {
        let due = |number: &u64| {
            let offset = number
                .checked_sub(self.first)
                .filter(|&offset| offset < self.sent as u64);
            offset.is_some_and(|offset| self.kept[offset as usize].sent <= sent_by)
        };
        let due: Vec<u64> = numbers.iter().copied().filter(due).collect();
        self.again.extend(due);
    }

    fn next(&self) -> Option<usize> {
        let new =
            (self.sent < self.kept.len() && self.sent_bytes < MOST_IN_FLIGHT).then_some(self.sent);
        self.again
            .first()
            .map(|number| (number - self.first) as usize)
            .or(new)
    }

    pub(super) fn has_due(&self) -> bool {
        self.next().is_some()
    }

    /// Marks parcels of up to `budget` bytes as sent, and gives their offsets.
    pub(super) fn take(
        &mut self,
        mut budget: usize,
        now: Instant,
    ) -> smallvec::SmallVec<[usize; 4]> {
        let mut offsets = smallvec::SmallVec::new();
        while let Some(offset) = self.next()
            && let Some(left) = budget.checked_sub(self.kept[offset].contents.len() + 8)
        {
            if self.again.pop_first().is_none() {
                self.sent += 1;
                self.sent_bytes += self.kept[offset].contents.len();
            }
            self.kept[offset].sent = now;
            offsets.push(offset);
            budget = left;
        }
        offsets
    }

    pub(super) fn parcel(&self, offset: usize, now: Instant) -> Parcel<'_> {
        let kept = &self.kept[offset];
        Parcel {
            offset: offset as u32,
            age: Millis::of(now.since(kept.written)),
            contents: &kept.contents,
        }
    }
}

#[derive(Default)]
pub(super) struct Inbound {
    numbers: Arrivals,
    /// A frame has come, and told where the numbers begin.
    started: bool,
    /// Every parcel below this was sent.
    sent: u64,
    unacknowledged_bytes: usize,
    /// When nothing was last missing.
    complete_at: Instant,
}

impl Inbound {
    /// What to acknowledge.
    pub(super) fn acknowledge(&mut self) -> u64 {
        self.unacknowledged_bytes = 0;
        self.numbers.next()
    }

    pub(super) fn owes_ack(&self) -> bool {
        self.unacknowledged_bytes >= ACK_BYTES
    }

    /// Learns which parcels the sender keeps, and says whether any that is missing is gone.
    pub(super) fn learn_span(&mut self, first: u64, count: u32, now: Instant) -> bool {
        let started = std::mem::replace(&mut self.started, true);
        if !started {
            self.complete_at = now;
        }
        self.sent = self.sent.max(first + u64::from(count));
        self.numbers.skip_to(first) && started
    }

    /// Says whether the parcel is new.
    pub(super) fn receive(&mut self, number: u64, bytes: usize) -> bool {
        self.unacknowledged_bytes += bytes;
        self.numbers.insert(number)
    }

    /// Notes the time if nothing is missing, and says whether that is so.
    pub(super) fn check_complete(&mut self, now: Instant) -> bool {
        let complete = self.numbers.next() >= self.sent;
        if complete {
            self.complete_at = now;
        }
        complete
    }

    /// For how long something may have been missing.
    pub(super) fn lag(&self, now: Instant) -> Duration {
        now.since(self.complete_at)
    }

    pub(super) fn missing(&self) -> Vec<u64> {
        (self.numbers.next()..self.sent)
            .filter(|&number| self.numbers.lacks(number))
            .take(MOST_ASKED)
            .collect()
    }
}
