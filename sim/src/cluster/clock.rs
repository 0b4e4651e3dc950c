//! One node's clocks, as functions of true time.

use std::time::Duration;

use driftgate_crdt::{Clock, Instant};

use crate::check::Nanos;

const BILLION: i128 = 1_000_000_000;

/// What is wrong with a node's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ClockFault {
    pub offset: i64,
    pub rate: f64,
    pub tick: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NodeClock {
    /// A true time, and what the monotonic clock read then.
    since: Nanos,
    reading: Nanos,
    /// Its nanoseconds in a true second.
    speed: i128,
    /// The Unix time at which it read zero.
    origin: i128,
    fault: ClockFault,
}

impl NodeClock {
    /// A correct clock that reads `reading` at true time `now`, which is Unix time `unix`.
    pub fn new(now: Nanos, reading: Nanos, unix: i128) -> Self {
        Self {
            since: now,
            reading,
            speed: BILLION,
            origin: unix - i128::from(reading),
            fault: ClockFault::default(),
        }
    }

    /// Changes what is wrong from `now` on. The monotonic clock never steps.
    pub fn set_fault(&mut self, now: Nanos, fault: ClockFault) {
        (self.since, self.reading) = (now, self.at(now).as_nanos());
        self.speed = BILLION + (fault.rate.max(-0.9) * 1e9) as i128;
        self.fault = fault;
    }

    #[inline]
    pub fn at(&self, now: Nanos) -> Instant {
        let mut elapsed = now - self.since;
        if self.speed != BILLION {
            elapsed = (i128::from(elapsed) * self.speed / BILLION) as Nanos;
        }
        Instant::from_nanos(self.reading + elapsed)
    }

    /// The first true time at which it reads `instant` or more.
    #[inline]
    pub fn when(&self, instant: Instant) -> Nanos {
        let mut ahead = instant.as_nanos().saturating_sub(self.reading);
        if self.speed != BILLION {
            let nanos = (i128::from(ahead) * BILLION + self.speed - 1) / self.speed;
            ahead = Nanos::try_from(nanos).unwrap_or(Nanos::MAX);
        }
        self.since.saturating_add(ahead)
    }

    pub fn wall(&self, now: Nanos) -> Duration {
        let unix =
            self.origin + i128::from(self.at(now).as_nanos()) + i128::from(self.fault.offset);
        Duration::from_nanos(unix.max(0) as Nanos)
    }

    #[inline]
    pub fn read(&self, now: Nanos) -> Reading {
        let fine = self.at(now);
        let behind = fine.as_nanos().checked_rem(self.fault.tick).unwrap_or(0);
        Reading {
            coarse: Instant::from_nanos(fine.as_nanos() - behind),
            fine,
        }
    }
}

/// What the request path sees.
pub(super) struct Reading {
    coarse: Instant,
    fine: Instant,
}

impl Clock for Reading {
    #[inline]
    fn coarse(&self) -> Instant {
        self.coarse
    }

    #[inline]
    fn fine(&self) -> Instant {
        self.fine
    }
}
