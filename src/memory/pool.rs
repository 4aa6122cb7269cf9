//! Memory mapped from the system and lent out in extents.
//!
//! `malloc` keeps freed memory in holes that a change of value sizes cannot reuse, so RSS would
//! outgrow `-m`. A pool knows which of its free bytes are resident and can hand them back.
//!
//! # Safety
//! The rule is that each
//! byte of a mapping is in exactly one of `warm`, `cold` or a live [`Extent`]. Extents are made
//! only from ranges just removed from the free sets or from another extent, cannot be cloned, and
//! are consumed when they return. So an extent's slice is never aliased, and only unlent bytes are
//! released. Each extent keeps its mapping alive, and anonymous memory is always initialised.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use rangemap::RangeSet;

use super::{BLOCK, Charge, Memory};

const MAPPING: usize = 32 << 20;
/// Mappings are numbered with a gap between them, so that free ranges never join across two.
const STRIDE: usize = 2 * MAPPING;
const LONGEST_PREFAULT: usize = 1 << 20;

pub static SYSTEM_PAGE: LazyLock<usize> = LazyLock::new(|| {
    let size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    size.ok().flatten().expect("POSIX defines the page size") as usize
});

/// Contiguous bytes on loan from a [`Pool`].
pub struct Extent {
    bytes: *mut u8,
    place: Range<usize>,
    mapping: Arc<MmapRaw>,
    /// It was not resident when it was lent.
    was_cold: bool,
}

// SAFETY: an extent owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Extent {}
unsafe impl Sync for Extent {}

impl Deref for Extent {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: see the module's rule.
        unsafe { std::slice::from_raw_parts(self.bytes, self.place.end - self.place.start) }
    }
}

impl DerefMut for Extent {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: see the module's rule.
        unsafe { std::slice::from_raw_parts_mut(self.bytes, self.place.end - self.place.start) }
    }
}

impl Extent {
    /// Splits off its first `len` bytes, or all of it if it is shorter.
    pub fn take_front(&mut self, len: usize) -> Extent {
        let place = self.place.start..self.place.start + len.min(self.place.len());
        let front = Extent { bytes: self.bytes, place, mapping: self.mapping.clone(), ..*self };
        (self.bytes, self.place.start) = (self.bytes.wrapping_add(front.place.len()), front.place.end);
        front
    }

    /// Has the system map a cold extent in one call, which costs much less than a fault for each page.
    /// A very long one is left to fault as it is written, or the caller would stall.
    pub fn prefault(&self) {
        #[cfg(target_os = "linux")]
        if self.was_cold && self.len() <= LONGEST_PREFAULT {
            let _ = self.mapping.advise_range(Advice::PopulateWrite, self.place.start % STRIDE, self.len());
        }
    }

    /// Grows over `next` if that follows directly; otherwise hands it back.
    pub fn join(&mut self, next: Extent) -> Option<Extent> {
        if !Arc::ptr_eq(&self.mapping, &next.mapping) || self.place.end != next.place.start {
            return Some(next);
        }
        self.place.end = next.place.end;
        None
    }
}

/// An extent of [`BLOCK`] bytes that is charged to the items, and returns to its pool on drop.
///
/// It is two words, because every lookup goes through tables of these, which must stay in the
/// processor's cache. `bytes` is the start of the extent, which is not touched until the drop.
pub struct Block {
    bytes: NonNull<[u8; BLOCK]>,
    loan: Box<(Option<Extent>, Arc<Memory>, Charge)>,
}

// SAFETY: as for the extent that it holds.
unsafe impl Send for Block {}
unsafe impl Sync for Block {}

impl Block {
    pub(super) fn new(extent: Extent, memory: &Arc<Memory>) -> Block {
        assert_eq!(extent.len(), BLOCK);
        let bytes = NonNull::new(extent.bytes.cast()).expect("nothing is mapped at zero");
        Block { bytes, loan: Box::new((Some(extent), memory.clone(), memory.items.charge(BLOCK))) }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: see the module's rule.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: see the module's rule.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (extent, memory, _) = &mut *self.loan;
        if let Some(extent) = extent.take() {
            memory.pools.lock().blocks.give_back(extent);
        }
    }
}

#[derive(Default)]
pub struct Pool {
    mappings: Vec<Arc<MmapRaw>>,
    /// Free and resident.
    warm: RangeSet<usize>,
    /// Free and never touched, or given back to the system.
    cold: RangeSet<usize>,
    warm_bytes: usize,
}

impl Pool {
    pub fn warm_bytes(&self) -> usize {
        self.warm_bytes
    }

    /// Lends up to `wanted` bytes, resident ones first. A pool that is only ever asked for
    /// multiples of one power of two only ever lends such multiples.
    pub fn take(&mut self, wanted: usize) -> Extent {
        let was_cold = self.warm.is_empty();
        let place = if let Some(place) = take_lowest(&mut self.warm, wanted) {
            self.warm_bytes -= place.len();
            place
        } else {
            self.take_cold(wanted)
        };
        let mapping = self.mappings[place.start / STRIDE].clone();
        let bytes = mapping.as_mut_ptr().wrapping_add(place.start % STRIDE);
        Extent { bytes, place, mapping, was_cold }
    }

    fn take_cold(&mut self, wanted: usize) -> Range<usize> {
        loop {
            if let Some(place) = take_lowest(&mut self.cold, wanted) {
                let number = place.start / STRIDE;
                if !self.cold.overlaps(&span_of(number)) {
                    allow_huge_pages(&self.mappings[number], true);
                }
                return place;
            }
            let mapping = MmapRaw::from(MmapMut::map_anon(MAPPING).expect("out of memory"));
            allow_huge_pages(&mapping, true);
            self.cold.insert(span_of(self.mappings.len()));
            self.mappings.push(Arc::new(mapping));
        }
    }

    pub fn give_back(&mut self, extent: Extent) {
        let place = self.receive(extent);
        self.warm_bytes += place.len();
        self.warm.insert(place);
    }

    /// Takes back an extent whose pages must never change, because a socket may still refer to them. Its
    /// addresses are lent again only if they have been parted from those pages.
    pub fn retire(&mut self, extent: Extent) {
        let place = self.receive(extent);
        if self.discard(&place) {
            self.cold.insert(place);
        }
    }

    fn receive(&self, extent: Extent) -> Range<usize> {
        let home = &self.mappings[extent.place.start / STRIDE];
        assert!(Arc::ptr_eq(home, &extent.mapping), "extent of another pool");
        extent.place
    }

    /// Gives free ranges back to the system, in multiples of `unit`, until `wanted` bytes have gone.
    pub fn release(&mut self, wanted: usize, unit: usize) -> usize {
        let mut released = 0;
        while released < wanted
            && let Some(free) = self.warm.last()
        {
            let len = free.len().min((wanted - released).next_multiple_of(unit));
            let place = free.end - len..free.end;
            self.discard(&place);
            self.warm.remove(place.clone());
            self.cold.insert(place);
            self.warm_bytes -= len;
            released += len;
        }
        released
    }

    /// Unmaps the pages behind a free range. Returns whether all of them went.
    fn discard(&self, place: &Range<usize>) -> bool {
        let mapping = &self.mappings[place.start / STRIDE];
        // Otherwise the kernel would fill the hole again to make a huge page.
        allow_huge_pages(mapping, false);
        // Round inwards: a system page may be larger than ours, and shared with an extent.
        let start = place.start.next_multiple_of(*SYSTEM_PAGE);
        let end = place.end - place.end % *SYSTEM_PAGE;
        if start >= end {
            return false;
        }
        // SAFETY: the range is not lent, so nothing in the process refers to it.
        let advise =
            |advice, from: usize, len| unsafe { mapping.unchecked_advise_range(advice, from % STRIDE, len) };
        // Linux keeps all of a huge page that is unmapped in part, until memory runs short. This advice has
        // it split the one at each end first.
        for edge in [start, end - *SYSTEM_PAGE] {
            let _ = advise(UncheckedAdvice::Free, edge, *SYSTEM_PAGE);
        }
        advise(UncheckedAdvice::DontNeed, start, end - start).is_ok() && (start..end) == *place
    }
}

fn span_of(mapping: usize) -> Range<usize> {
    mapping * STRIDE..mapping * STRIDE + MAPPING
}

fn take_lowest(free: &mut RangeSet<usize>, wanted: usize) -> Option<Range<usize>> {
    let first = free.first()?;
    let place = first.start..first.end.min(first.start + wanted);
    free.remove(place.clone());
    Some(place)
}

/// Huge pages spare random reads a TLB miss each. This is only advice, so failure is harmless.
fn allow_huge_pages(mapping: &MmapRaw, allow: bool) {
    #[cfg(target_os = "linux")]
    let advice = if allow { Advice::HugePage } else { Advice::NoHugePage };
    #[cfg(not(target_os = "linux"))]
    let advice = if allow { Advice::Random } else { Advice::Normal };
    let _ = mapping.advise(advice);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_never_overlap_and_survive_releases() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut pool = Pool::default();
        let mut lent: Vec<(u8, Extent)> = Vec::new();
        for _ in 0..3000 {
            if lent.len() < 40 || rng.bool() {
                let (mark, mut extent) = (rng.u8(1..), pool.take(4096 * rng.usize(1..5)));
                extent.fill(mark);
                lent.push((mark, extent));
            } else {
                let (mark, extent) = lent.swap_remove(rng.usize(..lent.len()));
                assert_eq!(*extent, *vec![mark; extent.len()]);
                if rng.bool() {
                    pool.give_back(extent)
                } else {
                    pool.retire(extent)
                }
                pool.release(rng.usize(..3) * 4096, 4096);
            }
        }
    }
}
