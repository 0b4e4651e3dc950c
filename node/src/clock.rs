//! The node's one timeline. It is monotonic and keeps counting while the machine is suspended,
//! so a loan that expired during a pause is seen as expired.

use std::time::{Duration, SystemTime};

use driftgate_crdt::{Clock, Instant};

/// Reads the operating system's clocks.
pub(crate) struct SystemClock;

impl Clock for SystemClock {
    #[inline]
    fn coarse(&self) -> Instant {
        Instant::from_nanos(os::coarse())
    }

    #[inline]
    fn fine(&self) -> Instant {
        Instant::from_nanos(os::fine())
    }
}

pub(crate) use os::calibrate;

/// An exact reading of the timeline.
pub(crate) fn now() -> Instant {
    SystemClock.fine()
}

/// The wall clock, which may step. No bucket refills by it.
pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod os {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use rustix::time::{ClockId, clock_gettime};

    /// Time spent suspended, which the coarse clock does not count. Never overestimated, so a
    /// coarse reading is never ahead of a fine one.
    static SUSPENDED: AtomicU64 = AtomicU64::new(0);

    #[inline]
    fn read(clock: ClockId) -> u64 {
        let time = clock_gettime(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline]
    pub(super) fn coarse() -> u64 {
        read(ClockId::MonotonicCoarse) + SUSPENDED.load(Relaxed)
    }

    #[inline]
    pub(super) fn fine() -> u64 {
        read(ClockId::Boottime)
    }

    /// Brings the coarse clock back onto the timeline after a suspend.
    pub(crate) fn calibrate() {
        // In this order, a delay between the two readings only makes the difference smaller.
        let boot = fine();
        let suspended = boot.saturating_sub(read(ClockId::Monotonic));
        // Request threads keep this cache line shared unless there is something to say.
        if suspended > SUSPENDED.load(Relaxed) {
            SUSPENDED.fetch_max(suspended, Relaxed);
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod os {
    use std::{sync::LazyLock, time::Instant};

    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

    pub(super) use fine as coarse;

    #[inline]
    pub(super) fn fine() -> u64 {
        ORIGIN.elapsed().as_nanos() as u64
    }

    /// There is one clock here, so there is nothing to align.
    pub(crate) fn calibrate() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coarse_reading_is_never_ahead_of_a_fine_one() {
        for _ in 0..10_000 {
            calibrate();
            let coarse = SystemClock.coarse();
            assert!(coarse <= SystemClock.fine());
        }
    }
}
