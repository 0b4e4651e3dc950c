//! Gives the memory of forgotten keys back to the operating system.
//!
//! The table frees it as keys go, but glibc keeps whatever lies below a live allocation.

/// A few megabytes. Less is not worth holding up the application's allocations for.
const LEAST_KEYS: usize = 50_000;

#[derive(Default)]
pub(crate) struct Trimmer {
    /// The most keys that there have been since the last trim.
    peak: usize,
}

impl Trimmer {
    /// Trims, off the driver's thread, once half of the keys have gone.
    pub(crate) fn follow(&mut self, keys: usize) {
        self.peak = self.peak.max(keys);
        if self.peak - keys >= LEAST_KEYS.max(self.peak / 2) {
            self.peak = keys;
            tokio::task::spawn_blocking(trim);
        }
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
