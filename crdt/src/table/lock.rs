//! A shard's lock, which costs a check one atomic instruction.
//!
//! A lock that wakes its waiters needs a second one to release, and the two together take longer
//! than the decision between them. So this one is released by a plain store, and a waiter looks
//! again by itself: it spins at first, and naps if the holder seems to have lost its core.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use spin::mutex::SpinMutex;
pub(super) use spin::mutex::SpinMutexGuard as Guard;

/// A waiter that looked more often would keep taking the holder's cache line away.
const SPINS: [u32; 8] = [16, 32, 64, 64, 64, 128, 128, 128];
const NAP: Duration = Duration::from_micros(20);
/// How often long work steps aside for waiters before it goes on regardless.
const MOST_COURTESIES: usize = 4;

#[repr(C, align(128))]
pub(super) struct Lock<T> {
    mutex: SpinMutex<T>,
    waiters: AtomicU32,
}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self {
            mutex: SpinMutex::new(value),
            waiters: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        self.mutex.try_lock().unwrap_or_else(|| self.wait())
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.mutex.try_lock()
    }

    /// For work that takes the lock again and again, and would otherwise starve a check.
    pub(super) fn lock_after_waiters(&self) -> Guard<'_, T> {
        for _ in 0..MOST_COURTESIES {
            if self.waiters.load(Relaxed) == 0 {
                break;
            }
            std::thread::sleep(NAP);
        }
        self.lock()
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        let take = || (!self.mutex.is_locked()).then(|| self.mutex.try_lock())?;
        let spin = |spins| {
            (0..spins).for_each(|_| std::hint::spin_loop());
            take()
        };
        SPINS.into_iter().find_map(spin).unwrap_or_else(|| {
            self.waiters.fetch_add(1, Relaxed);
            let guard = loop {
                std::thread::sleep(NAP);
                if let Some(guard) = take() {
                    break guard;
                }
            };
            self.waiters.fetch_sub(1, Relaxed);
            guard
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_that_has_begun_to_nap_gets_the_lock_once_it_is_free() {
        let lock = Lock::new(0);
        let mut held = lock.lock();
        std::thread::scope(|scope| {
            scope.spawn(|| *lock.lock() *= 2);
            while lock.waiters.load(Relaxed) == 0 {
                std::thread::yield_now();
            }
            *held += 1;
            drop(held);
        });
        assert_eq!(*lock.lock_after_waiters(), 2);
        assert_eq!(lock.waiters.load(Relaxed), 0);
    }
}
