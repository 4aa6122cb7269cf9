//! The memory that the driver takes from `malloc` to read a large row.
//!
//! # Safety
//! `mallopt` takes no pointer and is thread-safe. It changes only where later allocations come from.
#![allow(unsafe_code)]

use std::sync::Once;

/// A longer row comes in several packets.
const LONGEST_PACKET: usize = 0xff_ffff;

/// What the driver holds while it reads a row of this size. It receives a packet into one buffer and
/// copies it into another, behind its header. Several packets are then joined in a third.
pub fn held_for(row: usize) -> usize {
    if row < LONGEST_PACKET { 2 * row } else { 2 * LONGEST_PACKET + row }
}

/// Has large buffers go back to the system as soon as they are freed. glibc would otherwise keep them
/// in each thread's arena, resident beside the items that take their place in the budget.
pub fn return_when_freed() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        #[cfg(target_env = "gnu")]
        // SAFETY: see above.
        unsafe {
            nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 2 << 20);
        }
    });
}
