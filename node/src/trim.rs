//! Gives the memory of forgotten keys, and of the gossip about new ones, back to the operating
//! system.
//!
//! Both are freed as they go, but glibc keeps whatever lies below a live allocation.

use std::time::Duration;

use driftgate_crdt::Instant;

/// A few megabytes. Less is not worth holding up the application's allocations for.
const LEAST_KEYS: usize = 50_000;
/// By this long after a burst of new keys, the peers have acknowledged the gossip about it.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Trimmer {
    /// How many keys there were at the last trim.
    base: usize,
    /// The most that there have been since.
    peak: usize,
    /// When that was.
    peaked: Instant,
    /// How many there were at the last look.
    last: usize,
}

impl Trimmer {
    /// Trims if that is due. A trim holds the allocator's locks, so it is made on the driver's own
    /// thread: beside it, the driver would wait for those with a shard locked.
    pub(crate) fn follow(&mut self, keys: usize, now: Instant) {
        if self.is_due(keys, now) {
            trim();
        }
    }

    /// Whether half of the keys have gone, or they have doubled, and that has ended: a trim in
    /// the middle of a sweep would have to be made again.
    fn is_due(&mut self, keys: usize, now: Instant) -> bool {
        if keys > self.peak {
            (self.peak, self.peaked) = (keys, now);
        }
        let shrunk = self.peak - keys >= LEAST_KEYS.max(self.peak / 2);
        let grown = self.peak - self.base >= LEAST_KEYS.max(self.base);
        let sweeping = std::mem::replace(&mut self.last, keys) > keys + keys / 64;
        let due = !sweeping && (shrunk || (grown && now.since(self.peaked) >= SETTLING));
        if due {
            (self.base, self.peak) = (keys, keys);
        }
        due
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the standard library has no call for this")]
fn trim() {
    // SAFETY: this is glibc's signature, and any thread may call it at any time.
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }
    malloc_trim(0);
}

/// Other systems' allocators have no such call.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn trim() {}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which it trims, given the thousands of keys in each.
    fn trims(thousands: &[usize]) -> Vec<u64> {
        let mut trimmer = Trimmer::default();
        let at = |second| Instant::ZERO + Duration::from_secs(second);
        let due = (0..)
            .zip(thousands)
            .filter(|&(second, keys)| trimmer.is_due(keys * 1000, at(second)));
        due.map(|(second, _)| second).collect()
    }

    #[test]
    fn it_trims_once_after_a_burst_and_once_after_a_sweep() {
        let keys = [
            0, 400, 800, 800, 800, 800, 810, 800, 800, 800, 500, 300, 0, 0,
        ];
        assert_eq!(trims(&keys), [5, 13]);
    }

    #[test]
    fn it_leaves_a_small_table_alone() {
        assert!(trims(&[0, 40, 40, 40, 40, 40, 0, 45, 45, 45, 45, 0]).is_empty());
    }
}
