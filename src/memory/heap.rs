//! Hands the heap's free pages back to the system after a burst of traffic.
//!
//! Buffers come from `malloc`, and count against `-m` while they live. Once they are freed, items take
//! their place in the budget, so whatever glibc kept of them would be resident twice.
//!
//! # Safety
//! `malloc_trim` takes no pointer, is thread-safe, and touches only memory that has been freed.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A smaller fall is not worth walking the heap for.
const FALL: usize = 2 << 20;

#[derive(Default)]
pub struct Heap {
    /// The most in use since the last trim.
    peak: AtomicUsize,
}

impl Heap {
    pub fn trim_after_fall(&self, recent_peak: usize, in_use: usize) {
        if self.peak.fetch_max(recent_peak, Relaxed).max(recent_peak) >= in_use + FALL {
            self.peak.store(in_use, Relaxed);
            #[cfg(target_env = "gnu")]
            // SAFETY: see above.
            unsafe {
                nix::libc::malloc_trim(0);
            }
        }
    }
}
