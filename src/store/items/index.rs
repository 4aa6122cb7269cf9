//! From a key's hash to its record: about nine bytes an item.
//!
//! Linear hashing splits or merges one bucket at a time, so there is no whole-table rehash and no
//! tombstone. A bucket is one cache line. A full one links to an overflow bucket, and a chain has
//! no holes.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use wide::u8x16;

use super::log::Location;
use crate::memory::{BLOCK, Block, CACHE_LINE, Memory, prefetch};

const SLOTS: usize = 12;
const BUCKETS_PER_BLOCK: usize = BLOCK / CACHE_LINE;
/// Mean entries a bucket. Fuller tables save nothing, because they need more overflow buckets.
const SPLIT_ABOVE: usize = 8;
const MERGE_BELOW: usize = 5;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    /// A byte of each hash; zero is an empty slot.
    tags: [u8; SLOTS],
    /// The overflow bucket, or zero.
    next: u32,
    locations: [u32; SLOTS],
}

const _: () = assert!(size_of::<Bucket>() == CACHE_LINE);

impl Bucket {
    /// A bit for each slot that holds `tag`.
    #[inline]
    fn matching(&self, tag: u8) -> u32 {
        let head: [u8; 16] = bytemuck::bytes_of(self)[..16].try_into().expect("16 bytes");
        u8x16::from(head).simd_eq(u8x16::splat(tag)).to_bitmask() & ((1 << SLOTS) - 1)
    }

    #[inline]
    fn len(&self) -> usize {
        (self.matching(0) | 1 << SLOTS).trailing_zeros() as usize
    }
}

/// Bits 28 to 35: the low ones choose the bucket, and the high ones the shard.
#[inline]
fn tag_of(hash: u64) -> u8 {
    ((hash >> 28) as u8).max(1)
}

/// A home bucket's number, or an overflow bucket's with the top bit set.
type Id = u32;
const OVERFLOW: Id = 1 << 31;
const FREE: Id = Id::MAX;

/// Buckets in blocks, growing and shrinking at the end.
#[derive(Default)]
struct Table {
    blocks: Vec<Block>,
    len: usize,
}

impl Table {
    fn push(&mut self, memory: &Arc<Memory>) {
        if self.len == self.blocks.len() * BUCKETS_PER_BLOCK {
            self.blocks.push(memory.block());
        }
        self.len += 1;
        *self.get_mut(self.len - 1) = Bucket::zeroed();
    }

    fn pop(&mut self) {
        self.len -= 1;
        self.blocks.truncate(self.len.div_ceil(BUCKETS_PER_BLOCK));
    }

    #[inline]
    fn get(&self, n: usize) -> &Bucket {
        let block = &self.blocks[n / BUCKETS_PER_BLOCK];
        bytemuck::from_bytes(&block[n % BUCKETS_PER_BLOCK * CACHE_LINE..][..CACHE_LINE])
    }

    #[inline]
    fn get_mut(&mut self, n: usize) -> &mut Bucket {
        let block = &mut self.blocks[n / BUCKETS_PER_BLOCK];
        bytemuck::from_bytes_mut(&mut block[n % BUCKETS_PER_BLOCK * CACHE_LINE..][..CACHE_LINE])
    }
}

/// What a look at a prefetched bucket suggests loading next.
pub enum Lead {
    Record(Location),
    /// An overflow bucket, whose load has begun.
    Deeper,
    Nothing,
}

pub struct Index {
    memory: Arc<Memory>,
    /// Home buckets, then overflow buckets.
    tables: [Table; 2],
    /// The bucket that links to each overflow bucket, so that the last can be moved into a hole.
    parents: Vec<Id>,
    holes: Vec<Id>,
    entries: usize,
}

impl Index {
    pub fn new(memory: Arc<Memory>) -> Index {
        Index { memory, tables: Default::default(), parents: Vec::new(), holes: Vec::new(), entries: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(|table| table.blocks.len() * BLOCK).sum()
    }

    #[inline]
    fn homes(&self) -> usize {
        self.tables[0].len
    }

    #[inline]
    fn bucket(&self, id: Id) -> &Bucket {
        self.tables[(id >> 31) as usize].get((id & !OVERFLOW) as usize)
    }

    #[inline]
    fn bucket_mut(&mut self, id: Id) -> &mut Bucket {
        self.tables[(id >> 31) as usize].get_mut((id & !OVERFLOW) as usize)
    }

    /// `None` until the first insertion, so that an empty shard takes no memory.
    #[inline]
    fn home(&self, hash: u64) -> Option<Id> {
        let homes = self.homes() as u32;
        let mask = u32::MAX >> (homes.checked_sub(1)? | 1).leading_zeros();
        let id = hash as u32 & mask;
        Some(if id < homes { id } else { id & mask >> 1 })
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        if let Some(home) = self.home(hash) {
            prefetch(self.bucket(home), 0);
        }
    }

    /// Looks `depth` links down the chain for the likely record, without touching any.
    #[inline(always)]
    pub fn lead(&self, hash: u64, depth: usize) -> Lead {
        let Some(home) = self.home(hash) else { return Lead::Nothing };
        let mut bucket = self.bucket(home);
        for _ in 0..depth {
            if bucket.next != 0 {
                bucket = self.bucket(bucket.next);
            }
        }
        match bucket.matching(tag_of(hash)) {
            0 if bucket.next == 0 => Lead::Nothing,
            0 => {
                prefetch(self.bucket(bucket.next), 0);
                Lead::Deeper
            }
            slots => Lead::Record(Location(bucket.locations[slots.trailing_zeros() as usize])),
        }
    }

    /// Starts loading the overflow bucket that a removal will take an entry from.
    #[inline]
    pub fn prefetch_overflow(&self, hash: u64) {
        if let Some(next) = self.home(hash).map(|home| self.bucket(home).next).filter(|&next| next != 0) {
            prefetch(self.bucket(next), 0);
        }
    }

    #[inline(always)]
    fn search(&self, hash: u64, mut is_it: impl FnMut(Location) -> bool) -> Option<(Id, usize, Location)> {
        let mut id = self.home(hash)?;
        loop {
            let bucket = self.bucket(id);
            let mut slots = bucket.matching(tag_of(hash));
            while slots != 0 {
                let slot = slots.trailing_zeros() as usize;
                let location = Location(bucket.locations[slot]);
                if is_it(location) {
                    return Some((id, slot, location));
                }
                slots &= slots - 1;
            }
            id = bucket.next;
            if id == 0 {
                return None;
            }
        }
    }

    #[inline]
    pub fn find(&self, hash: u64, is_it: impl FnMut(Location) -> bool) -> Option<Location> {
        self.search(hash, is_it).map(|(.., location)| location)
    }

    #[inline]
    fn slot_of(&self, hash: u64, location: Location) -> (Id, usize) {
        let (id, slot, _) = self.search(hash, |other| other == location).expect("live records are indexed");
        (id, slot)
    }

    #[inline]
    pub fn relocate(&mut self, hash: u64, from: Location, to: Location) {
        let (id, slot) = self.slot_of(hash, from);
        self.bucket_mut(id).locations[slot] = to.0;
    }

    /// Adds an entry. `keys` gives the hashes of other entries, if a bucket must be split.
    #[inline]
    pub fn insert(&mut self, hash: u64, location: Location, keys: &impl Keys) {
        if self.entries >= self.homes() * SPLIT_ABOVE {
            self.split(keys);
        }
        self.entries += 1;
        self.append(self.home(hash).expect("a split leaves a bucket"), tag_of(hash), location);
    }

    #[inline]
    fn append(&mut self, mut id: Id, tag: u8, location: Location) {
        loop {
            let bucket = self.bucket_mut(id);
            let slot = bucket.len();
            if slot < SLOTS {
                bucket.tags[slot] = tag;
                bucket.locations[slot] = location.0;
                return;
            }
            id = if bucket.next == 0 { self.link_overflow(id) } else { bucket.next };
        }
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, location: Location) {
        let (id, slot) = self.slot_of(hash, location);
        let (tag, last) = self.pop_chain(id);
        if last != location {
            let bucket = self.bucket_mut(id);
            bucket.tags[slot] = tag;
            bucket.locations[slot] = last.0;
        }
        self.entries -= 1;
        if self.entries < (self.homes() - 1) * MERGE_BELOW {
            self.merge();
        }
        if self.holes.len() > BUCKETS_PER_BLOCK / 2 + self.parents.len() / 16 {
            self.close_holes();
        }
    }

    /// Takes the last entry of the chain that `id` is in.
    #[inline]
    fn pop_chain(&mut self, mut id: Id) -> (u8, Location) {
        while self.bucket(id).next != 0 {
            id = self.bucket(id).next;
        }
        let bucket = self.bucket_mut(id);
        let slot = bucket.len() - 1;
        let entry = (std::mem::take(&mut bucket.tags[slot]), Location(bucket.locations[slot]));
        if slot == 0 && id & OVERFLOW != 0 {
            let parent = std::mem::replace(&mut self.parents[(id & !OVERFLOW) as usize], FREE);
            self.bucket_mut(parent).next = 0;
            self.holes.push(id);
        }
        entry
    }

    fn link_overflow(&mut self, parent: Id) -> Id {
        let id = self.holes.pop().unwrap_or_else(|| {
            self.tables[1].push(&self.memory);
            self.parents.push(FREE);
            (self.parents.len() - 1) as Id | OVERFLOW
        });
        self.parents[(id & !OVERFLOW) as usize] = parent;
        self.bucket_mut(parent).next = id;
        id
    }

    /// Moves the last overflow buckets into holes, so that their blocks can go.
    #[cold]
    fn close_holes(&mut self) {
        for _ in 0..BUCKETS_PER_BLOCK / 2 {
            let Some(hole) = self.holes.pop() else { return };
            if self.parents.last() == Some(&FREE) {
                self.holes.push(hole);
                let last = (self.parents.len() - 1) as Id | OVERFLOW;
                let listed = self.holes.iter().position(|&id| id == last).expect("free buckets are listed");
                self.holes.swap_remove(listed);
            } else {
                let last = self.parents.len() - 1;
                let (parent, bucket) = (self.parents[last], *self.bucket(last as Id | OVERFLOW));
                *self.bucket_mut(hole) = bucket;
                self.bucket_mut(parent).next = hole;
                self.parents[(hole & !OVERFLOW) as usize] = parent;
                if bucket.next != 0 {
                    self.parents[(bucket.next & !OVERFLOW) as usize] = hole;
                }
            }
            self.parents.pop();
            self.tables[1].pop();
        }
        self.parents.shrink_to(self.parents.len() * 2);
    }

    /// The bucket that home bucket `id` was split from.
    fn buddy(id: Id) -> Id {
        id & !(1 << id.max(1).ilog2())
    }

    fn chain(&self, home: Id) -> impl Iterator<Item = Location> {
        let next = |bucket: &&Bucket| (bucket.next != 0).then(|| self.bucket(bucket.next));
        std::iter::successors(Some(self.bucket(home)), next)
            .flat_map(|bucket| bucket.locations[..bucket.len()].iter().map(|&location| Location(location)))
    }

    fn split(&mut self, keys: &impl Keys) {
        let new = self.homes() as Id;
        self.tables[0].push(&self.memory);
        if new == 0 {
            return;
        }
        let old = Index::buddy(new);
        let mut staying = [(0, Location(0)); 4 * SLOTS];
        let (mut kept, mut spilled) = (0, Vec::new());
        while self.bucket(old).tags[0] != 0 {
            let entry = self.pop_chain(old);
            if self.home(keys.hash_at(entry.1)) == Some(new) {
                self.append(new, entry.0, entry.1);
            } else if kept < staying.len() {
                staying[kept] = entry;
                kept += 1;
            } else {
                spilled.push(entry);
            }
        }
        for &(tag, location) in staying[..kept].iter().chain(&spilled) {
            self.append(old, tag, location);
        }
        // A split reads the key of each entry. Start on those of the next one now.
        self.chain(Index::buddy(new + 1)).for_each(|location| keys.prefetch(location));
        prefetch(self.bucket(Index::buddy(new + 2)), 0);
    }

    fn merge(&mut self) {
        let last = self.homes() as Id - 1;
        while self.bucket(last).tags[0] != 0 {
            let (tag, location) = self.pop_chain(last);
            self.append(Index::buddy(last), tag, location);
        }
        self.tables[0].pop();
    }

    /// Collects one bucket's entries, and returns the cursor of the next. Cursors start at zero
    /// and run over bit-reversed hashes, so an entry that stays throughout is seen exactly once,
    /// however buckets split and merge in between.
    pub fn scan(&self, cursor: u32, keys: &impl Keys, found: &mut Vec<Location>) -> Option<u32> {
        let home = self.home(cursor.reverse_bits().into())?;
        let homes = self.homes() as u32;
        let level = homes.ilog2();
        let is_split = home >= 1 << level || home + (1 << level) < homes;
        let span = u32::MAX >> (level + u32::from(is_split));
        let unseen =
            |&at: &Location| cursor & span == 0 || (keys.hash_at(at) as u32).reverse_bits() >= cursor;
        found.extend(self.chain(home).filter(unseen).inspect(|&location| keys.prefetch(location)));
        (cursor | span).checked_add(1)
    }
}

/// The records behind an index.
pub trait Keys {
    fn hash_at(&self, location: Location) -> u64;
    fn prefetch(&self, location: Location);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    struct Numbers;

    impl Keys for Numbers {
        fn hash_at(&self, location: Location) -> u64 {
            fastrand::Rng::with_seed(location.0.into()).u64(..)
        }

        fn prefetch(&self, _: Location) {}
    }

    fn hash(n: u32) -> u64 {
        Numbers.hash_at(Location(n))
    }

    #[test]
    fn it_grows_shrinks_and_gives_its_memory_back() {
        let mut index = Index::new(Memory::new(64 << 20));
        (0..200_000).for_each(|n| index.insert(hash(n), Location(n), &Numbers));
        assert!(index.bytes() < 200_000 * 11, "{}", index.bytes());
        (100..200_000).for_each(|n| index.remove(hash(n), Location(n)));
        for n in 0..1000 {
            assert_eq!(index.find(hash(n), |at| at.0 == n).is_some(), n < 100);
        }
        assert!(index.bytes() <= 2 * BLOCK, "{}", index.bytes());
    }

    #[test]
    fn a_scan_sees_each_lasting_entry_once_while_the_table_changes() {
        let mut index = Index::new(Memory::new(64 << 20));
        (0..500).for_each(|n| index.insert(hash(n), Location(n), &Numbers));
        let (mut cursor, mut found, mut passing) = (Some(0), Vec::new(), 500..500);
        let mut rng = fastrand::Rng::with_seed(3);
        while let Some(at) = cursor {
            cursor = index.scan(at, &Numbers, &mut found);
            passing.clone().for_each(|n| index.remove(hash(n), Location(n)));
            passing = 500..rng.u32(500..2500);
            passing.clone().for_each(|n| index.insert(hash(n), Location(n), &Numbers));
        }
        found.retain(|at| at.0 < 500);
        assert_eq!(found.len(), 500);
        assert_eq!(found.iter().map(|at| at.0).collect::<BTreeSet<_>>().len(), 500);
    }
}
