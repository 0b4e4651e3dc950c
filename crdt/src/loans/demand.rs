//! Measuring what is asked of a key on this node.

use std::time::Duration;

use crate::time::Instant;

/// Fewer recent checks than this are no ground for fetching ahead.
pub(super) const STEADY_CHECKS: f64 = 4.0;
/// About how many checks the demand is averaged over.
const MEMORY: f64 = 48.0;
/// A gap in which this many checks were due is not chance.
const GONE_AFTER: f64 = 8.0;

/// Checks and their tokens over seconds, all fading.
#[derive(Clone, Copy, Default)]
pub(super) struct Average {
    pub(super) checks: f64,
    tokens: f64,
    /// The part of those tokens that went to nodes which live on loans.
    lent: f64,
    seconds: f64,
}

impl Average {
    fn add(&mut self, more: Self, memory: f64) {
        let fade = memory / (memory + more.seconds);
        self.checks = (self.checks + more.checks) * fade;
        self.tokens = (self.tokens + more.tokens) * fade;
        self.lent = (self.lent + more.lent) * fade;
        self.seconds = (self.seconds + more.seconds) * fade;
    }

    /// Tokens a second. A few loans do not count: they may be the start of one large borrower,
    /// which will want the refill itself.
    pub(super) fn pace(self, window: f64) -> f64 {
        let passing = if self.checks < STEADY_CHECKS {
            self.lent
        } else {
            0.0
        };
        (self.tokens - passing) / self.span(window)
    }

    /// The tokens of one check.
    pub(super) fn cost(self) -> f64 {
        self.tokens / self.checks.max(1.0)
    }

    /// The part of the tokens that this node's own checks took.
    pub(super) fn own_part(self) -> f64 {
        (1.0 - self.lent / self.tokens.max(f64::MIN_POSITIVE)).max(0.0)
    }

    /// A burst of one instant counts as spread over a little time.
    fn span(self, window: f64) -> f64 {
        self.seconds.max(window * 0.075)
    }
}

/// What is asked of this node: an average that is long enough to be steady, and starts again
/// when the traffic changes by more than chance would.
pub(super) struct Demand {
    long: Average,
    short: Average,
    unsampled: Average,
    updated: Instant,
    /// When this spell of traffic began.
    first: Instant,
    /// When it last rose by more than chance would.
    pub(super) surged: Instant,
    /// When tokens were last asked for.
    pub(super) last: Option<Instant>,
}

impl Demand {
    pub(super) fn new(now: Instant) -> Self {
        let none = Average::default();
        Self {
            long: none,
            short: none,
            unsampled: none,
            updated: now,
            first: now,
            surged: now,
            last: None,
        }
    }

    pub(super) fn add(&mut self, checks: u32, tokens: f64, at: Instant) {
        if self.long.checks + self.unsampled.checks == 0.0 {
            self.first = at;
        }
        self.last = self.last.max(Some(at));
        self.unsampled.checks += f64::from(checks);
        self.unsampled.tokens += tokens;
    }

    pub(super) fn add_loan(&mut self, tokens: f64, at: Instant) {
        self.add(1, tokens, at);
        self.unsampled.lent += tokens;
    }

    /// Whether the traffic is more than the burst of one moment.
    pub(super) fn lasts(&self, drift_window: Duration) -> bool {
        self.last >= Some(self.first + drift_window / 250)
    }

    /// When a gap in the traffic will have become too long for chance.
    pub(super) fn gone_at(&self, window: f64) -> Instant {
        let gap = (GONE_AFTER * self.long.span(window) / self.long.checks).max(window / 16.0);
        self.last
            .zip(Duration::try_from_secs_f64(gap).ok())
            .map_or(Instant::MAX, |(last, gap)| last + gap)
    }

    pub(super) fn sample(&mut self, now: Instant, window: f64) -> Average {
        let mut sample = std::mem::take(&mut self.unsampled);
        sample.seconds = now
            .since(std::mem::replace(&mut self.updated, now))
            .as_secs_f64();
        let pace = self.long.checks / self.long.span(window);
        if pace == 0.0 || self.gone_at(window) <= now {
            // The traffic has yet to come, or has gone elsewhere.
            (self.long, self.short, sample.seconds) = Default::default();
            if pace > 0.0 {
                sample = Average::default();
            }
        }

        let memory = MEMORY * self.long.seconds / self.long.checks.max(1.0);
        self.long
            .add(sample, memory.clamp(window * 0.3, window * 3.0));
        self.short.add(sample, window * 0.1);
        let expected = pace * self.short.span(window);
        if self.short.checks > expected + 4.0 * expected.sqrt() + 2.0 {
            self.long = self.short;
            self.surged = now;
        }
        self.long
    }
}
