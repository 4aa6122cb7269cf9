//! Asks the processor to start loading memory that will be read soon.
//!
//! A lookup is two dependent cache misses. Starting those of a whole batch together is what makes
//! pipelines fast: the `store` benchmark times lookups with and without it.
//!
//! # Safety
//! A prefetch is a hint. It reads and writes nothing that the program can observe, and cannot
//! fault, whatever the address.
#![allow(unsafe_code)]

pub const CACHE_LINE: usize = 64;

/// Starts loading the cache line that lies `lines` after the one that holds `target`.
#[inline(always)]
pub fn prefetch<T>(target: &T, lines: usize) {
    let address = std::ptr::from_ref(target).cast::<i8>().wrapping_add(lines * CACHE_LINE);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: see above; SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address, std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: see above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
