//! Time as an argument: the core never reads a clock that it was not handed.

use std::ops::Add;
use std::time::Duration;

/// A moment on one node's own monotonic clock. Instants of different nodes are not comparable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    /// The clock's origin.
    pub const ZERO: Self = Self(0);
    /// Later than every moment that a clock reaches.
    pub const MAX: Self = Self(u64::MAX);

    /// The moment `nanos` after the clock's origin.
    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's origin.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if that is later.
    #[inline]
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The moment `span` before this one, or the origin.
    #[inline]
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

/// A duration in nanoseconds, saturating at 584 years.
#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)
}

/// Two readings of one timeline, which must keep running while the process is paused.
///
/// The request path takes the cheap reading, and the exact one only where the difference could
/// change a decision: for borrowed tokens, and for a limit that is about to let a client back in.
pub trait Clock {
    /// A cheap reading. It is never ahead of [`fine`](Self::fine), nor more than
    /// [`COARSE_STEP`] behind.
    fn coarse(&self) -> Instant;
    /// An exact reading.
    fn fine(&self) -> Instant;
}

/// The longest that [`Clock::coarse`] is taken to lag: one tick of a 100 Hz kernel.
pub const COARSE_STEP: Duration = Duration::from_millis(10);

impl Clock for Instant {
    #[inline]
    fn coarse(&self) -> Instant {
        *self
    }

    #[inline]
    fn fine(&self) -> Instant {
        *self
    }
}
