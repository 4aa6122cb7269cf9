//! The whole pages of a large value, which the store and its readers share.
//!
//! They count as an item while only the store has them. While a reply holds them they are in flight,
//! stored or not, because evicting them would then free nothing.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::pool::SYSTEM_PAGE;
use super::{Charge, Extent, Memory, PAGE};

/// What `malloc` holds for each [`Pages`]: itself, its `Arc` and its list of extents.
const BOOKKEEPING: usize = 256;
/// How much of a value that is being drained is held twice.
const DRAIN_STEP: usize = 256 * PAGE;
/// Below this size, the extra system calls of a send without a copy cost what the copy does.
const LEAST_LENT: usize = 48 << 10;
/// Pages that were lent to the kernel cannot be reused, and new ones cost several copies. So a value
/// is copied to its first readers, and lent only once it has shown that it is read more than written.
const READS_BEFORE_LENDING: u32 = 5;

pub struct Pages {
    memory: Arc<Memory>,
    extents: Vec<Extent>,
    len: usize,
    holders: Mutex<Holders>,
    reads: AtomicU32,
    /// A socket may refer to these pages, for a time that we cannot know.
    lent: AtomicBool,
    digest: OnceLock<u128>,
}

struct Holders {
    charge: Charge,
    stored: bool,
    leases: usize,
}

impl Pages {
    /// `charge` grows with the pages, once they pass what it already holds.
    pub(super) fn new(memory: &Arc<Memory>, charge: Charge) -> Pages {
        Pages {
            memory: memory.clone(),
            extents: Vec::new(),
            len: 0,
            holders: Mutex::new(Holders { charge, stored: false, leases: 0 }),
            reads: 0.into(),
            lent: false.into(),
            digest: OnceLock::new(),
        }
    }

    /// The bytes that these pages hold.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The bytes that they take from the budget.
    #[inline]
    pub fn weight(&self) -> usize {
        self.len + BOOKKEEPING
    }

    /// The `n`th contiguous run.
    pub fn chunk(&self, n: usize) -> Option<&[u8]> {
        self.extents.get(n).map(|extent| &**extent)
    }

    pub(super) fn chunk_mut(&mut self, n: usize) -> Option<&mut [u8]> {
        self.extents.get_mut(n).map(|extent| &mut **extent)
    }

    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.extents.iter().map(|extent| &**extent)
    }

    pub(super) fn digest(&self) -> u128 {
        *self.digest.get_or_init(|| {
            let mut hasher = Xxh3::new();
            self.chunks().for_each(|chunk| hasher.update(chunk));
            hasher.digest128()
        })
    }

    pub fn mark_stored(&self) {
        self.change_holders(|holders| holders.stored = true);
    }

    pub fn is_stored(&self) -> bool {
        self.holders.lock().stored
    }

    /// Lets go of a stored value. Whoever else holds it keeps it in flight.
    pub fn disown(self: Arc<Self>) {
        if Arc::strong_count(&self) > 1 {
            self.change_holders(|holders| holders.stored = false);
        }
    }

    fn change_holders(&self, change: impl FnOnce(&mut Holders)) {
        let mut holders = self.holders.lock();
        change(&mut holders);
        let is_item = holders.stored && holders.leases == 0;
        let account = if is_item { &self.memory.items } else { &self.memory.clients };
        holders.charge.move_to(account, self.weight());
    }

    /// Whether `bytes` are part of these pages, and may be handed to the kernel by reference. If so, the
    /// pages are never written to again, even after they are freed.
    pub fn lend(&self, bytes: &[u8]) -> bool {
        let is_worth_it = self.len >= LEAST_LENT && self.reads.load(Relaxed) > READS_BEFORE_LENDING;
        // A larger system page could not be given back without its neighbours.
        let lends = is_worth_it
            && *SYSTEM_PAGE == PAGE
            && self.chunks().any(|chunk| chunk.as_ptr_range().contains(&bytes.as_ptr()));
        if lends {
            self.lent.store(true, Relaxed);
        }
        lends
    }

    /// Adds `bytes`, a number of whole pages, and has `write` fill each new run.
    pub(super) fn grow(&mut self, mut bytes: usize, mut write: impl FnMut(&mut [u8])) {
        self.len += bytes;
        self.digest.take();
        let (weight, charge) = (self.weight(), &mut self.holders.get_mut().charge);
        charge.set(charge.bytes().max(weight));
        while bytes > 0 {
            let mut extent = self.memory.pools.lock().pages.take(bytes);
            bytes -= extent.len();
            extent.prefault();
            write(&mut extent);
            let apart = match self.extents.last_mut() {
                Some(last) => last.join(extent),
                None => Some(extent),
            };
            self.extents.extend(apart);
        }
        self.memory.settle();
    }

    /// Appends `parts`, whose lengths add up to whole pages.
    pub(super) fn extend(&mut self, mut parts: [&[u8]; 2]) {
        self.grow(parts[0].len() + parts[1].len(), |mut space| {
            for part in &mut parts {
                let (now, later) = part.split_at(part.len().min(space.len()));
                let (filled, rest) = space.split_at_mut(now.len());
                filled.copy_from_slice(now);
                (space, *part) = (rest, later);
            }
        });
    }

    /// Shows the bytes to `read` a piece at a time, and frees each piece as it goes.
    pub(super) fn drain(mut self, mut read: impl FnMut(&[u8])) {
        for mut extent in std::mem::take(&mut self.extents) {
            while !extent.is_empty() {
                let piece = extent.take_front(DRAIN_STEP);
                let charge = &mut self.holders.get_mut().charge;
                charge.set(charge.bytes() - piece.len());
                read(&piece);
                self.free([piece]);
            }
        }
    }

    /// `None` if there are no pages.
    pub(super) fn share(mut self) -> Option<Arc<Pages>> {
        self.extents.shrink_to_fit();
        (self.len > 0).then(|| Arc::new(self))
    }

    fn free(&mut self, extents: impl IntoIterator<Item = Extent>) {
        let (lent, pool) = (*self.lent.get_mut(), &mut self.memory.pools.lock().pages);
        for extent in extents {
            if lent { pool.retire(extent) } else { pool.give_back(extent) }
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let extents = std::mem::take(&mut self.extents);
        self.free(extents);
    }
}

/// A reader's hold on a value's pages.
pub struct Lease(Arc<Pages>);

impl Lease {
    pub fn new(pages: &Arc<Pages>) -> Lease {
        pages.reads.fetch_add(1, Relaxed);
        pages.change_holders(|holders| holders.leases += 1);
        Lease(pages.clone())
    }
}

impl Deref for Lease {
    type Target = Pages;

    #[inline]
    fn deref(&self) -> &Pages {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.change_holders(|holders| holders.leases -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::ValueWriter;

    fn pages(memory: &Arc<Memory>) -> Arc<Pages> {
        let mut writer = ValueWriter::new(memory, memory.loads.charge(0));
        writer.push(&[7; LEAST_LENT]);
        writer.finish().pages.unwrap()
    }

    #[test]
    fn a_value_is_in_flight_once_however_many_read_it() {
        let memory = Memory::new(64 << 20);
        let stored = pages(&memory);
        let (weight, held) = (stored.weight(), || (memory.items.held(), memory.budget.in_flight()));
        stored.mark_stored();
        assert_eq!(held(), (weight, 0));
        let readers = [Lease::new(&stored), Lease::new(&stored)];
        assert_eq!(held(), (0, weight));
        drop(readers);
        assert_eq!(held(), (weight, 0));
        let reader = Lease::new(&stored);
        stored.disown();
        assert_eq!(held(), (0, weight));
        drop(reader);
        assert_eq!(held(), (0, 0));
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn pages_that_were_lent_are_not_reused_in_place() {
        let memory = Memory::new(64 << 20);
        let leftover = || {
            let mut next = Pages::new(&memory, memory.loads.charge(0));
            next.grow(LEAST_LENT, |_| {});
            next.chunk(0).unwrap()[0]
        };
        let unpopular = pages(&memory);
        assert!(!unpopular.lend(unpopular.chunk(0).unwrap()));
        drop(unpopular);
        assert_eq!(leftover(), 7);
        let popular = pages(&memory);
        (0..=READS_BEFORE_LENDING).for_each(|_| drop(Lease::new(&popular)));
        assert!(!popular.lend(b"elsewhere") && popular.lend(popular.chunk(0).unwrap()));
        drop(popular);
        assert_eq!(leftover(), 0);
    }
}
