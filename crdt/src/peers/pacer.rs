//! When to send what nobody is waiting for.

use std::time::Duration;

use crate::time::{Instant, nanos};

/// How many rounds a node that has been quiet may send without waiting for the beat.
const MOST_CREDIT: u64 = 32;
/// And how many single messages.
const MOST_HURRIED: u32 = 128;
/// Rounds are at least this far apart, so that a burst of checks makes one.
const LEAST_GAP: Duration = Duration::from_millis(1);

/// Gossip and background loans go out in *rounds*, one frame to each peer. A quiet node sends a
/// round at once, so its news is fresh; a busy one sends one each beat, so its news is batched.
pub(crate) struct Pacer {
    beat: u64,
    /// Rounds are paid for up to here.
    paid_until: Instant,
    last: Option<Instant>,
    /// Messages that could have waited for a round are paid for up to here.
    hurried_until: Instant,
}

impl Pacer {
    pub(super) fn new(drift_window: Duration) -> Self {
        Self {
            beat: nanos(drift_window / 8),
            paid_until: Instant::ZERO,
            last: None,
            hurried_until: Instant::ZERO,
        }
    }

    pub(crate) fn beat(&self) -> Duration {
        Duration::from_nanos(self.beat)
    }

    /// The first beat after `now`. Periodic work is done on the beat, to share its frames.
    pub(crate) fn next_beat(&self, now: Instant) -> Instant {
        Instant::from_nanos((now.as_nanos() / self.beat + 1) * self.beat)
    }

    /// When the next round may go.
    pub(crate) fn next_round(&self) -> Instant {
        let Some(last) = self.last else {
            return Instant::ZERO;
        };
        let in_credit = self.paid_until.since(last) < self.beat() * (MOST_CREDIT - 1) as u32;
        if in_credit {
            self.next_beat(last).min(last + LEAST_GAP)
        } else {
            self.next_beat(last)
        }
    }

    /// Whether a message that could wait for a round may go at once: two a drift window may, over time.
    pub(crate) fn allows_hurry(&mut self, now: Instant) -> bool {
        let gap = self.beat() * 4;
        let allowed = self.hurried_until.since(now) < gap * MOST_HURRIED;
        if allowed {
            self.hurried_until = self.hurried_until.max(now) + gap;
        }
        allowed
    }

    pub(super) fn sent_round(&mut self, now: Instant) {
        let most = now + self.beat() * (MOST_CREDIT + 1) as u32;
        self.paid_until = (self.paid_until.max(now) + self.beat()).min(most);
        self.last = Some(now);
    }
}
