//! Hands the heap's free pages back to the system after a burst of traffic.
//!
//! Buffers come from `malloc`, and count against `-m` while they live. Once they are freed, items take
//! their place in the budget, so whatever glibc kept of them would be resident twice.
//!
//! # Safety
//! `malloc_trim` and `mallopt` take no pointer and are thread-safe. The first touches only memory that has
//! been freed, and the second changes only where later allocations come from.
#![allow(unsafe_code)]

/// A smaller fall is not worth walking the heap for.
const FALL: usize = 1 << 20;

/// Has large buffers go back to the system as soon as they are freed. Once glibc has seen one, it would
/// otherwise keep twice its size at the top of each thread's arena, which `malloc_trim` does not reach.
pub(super) fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: see above.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 2 << 20);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, 512 << 10);
    }
}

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
