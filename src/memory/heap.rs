//! Hands the heap's free pages back to the system after a burst of traffic.
//!
//! Buffers come from `malloc`, and count against `-m` while they live. Once they are freed, items take
//! their place in the budget, so whatever glibc kept of them would be resident twice.
//!
//! # Safety
//! `malloc_trim` takes no pointer, is thread-safe, and touches only memory that has been freed.
#![allow(unsafe_code)]

/// A smaller fall is not worth walking the heap for.
const FALL: usize = 1 << 20;

/// Watches one user of the heap. glibc gives threads arenas of their own, so each worker has one too.
#[derive(Default)]
pub struct Heap {
    /// The most in use since the last trim.
    peak: usize,
}

impl Heap {
    #[inline]
    pub fn note_use(&mut self, bytes: usize) {
        self.peak = self.peak.max(bytes);
        if self.peak >= bytes + FALL {
            self.peak = bytes;
            #[cfg(target_env = "gnu")]
            // SAFETY: see above.
            unsafe {
                nix::libc::malloc_trim(0);
            }
        }
    }
}
