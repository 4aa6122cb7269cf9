//! A value's bytes: whole shared pages, then a short tail.
//!
//! A value under [`INLINE_LIMIT`] is all tail. A larger one keeps its whole pages apart, where
//! replies can share them without a copy, and only the remainder in its record. So no size is
//! rounded up, and the split depends on the length alone.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::{Account, Charge, Extent, Memory, PAGE};

/// Values shorter than this live in their record, and are copied into replies.
pub const INLINE_LIMIT: usize = 8 << 10;

/// What `malloc` holds for each [`Pages`]: itself, its `Arc` and its list of extents.
const BOOKKEEPING: usize = 256;
/// How much of a value that is being absorbed is held twice.
const ABSORB_STEP: usize = 256 * PAGE;

/// The whole pages of a large value.
pub struct Pages {
    memory: Arc<Memory>,
    extents: Vec<Extent>,
    len: usize,
    charge: Mutex<Charge>,
    digest: OnceLock<u128>,
}

impl Pages {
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

    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        self.extents.iter().map(|extent| &**extent)
    }

    /// Moves the cost of these pages to another account.
    pub fn charge_to(&self, account: &Arc<Account>) {
        *self.charge.lock() = account.charge(self.weight());
    }

    /// Lets go of a stored value. If readers still hold it, it is an orphan until they finish.
    pub fn disown(self: Arc<Self>) {
        if Arc::strong_count(&self) > 1 {
            self.charge_to(&self.memory.orphans);
        }
    }

    /// Appends `parts`, whose lengths add up to whole pages.
    fn extend(&mut self, mut parts: [&[u8]; 2]) {
        let mut wanted = parts[0].len() + parts[1].len();
        self.len += wanted;
        self.digest.take();
        let (weight, charge) = (self.weight(), self.charge.get_mut());
        charge.set(charge.bytes().max(weight));
        while wanted > 0 {
            let mut extent = self.memory.pools.lock().pages.take(wanted);
            wanted -= extent.len();
            let mut space = &mut *extent;
            for part in &mut parts {
                let (now, later) = part.split_at(part.len().min(space.len()));
                let (filled, rest) = space.split_at_mut(now.len());
                filled.copy_from_slice(now);
                (space, *part) = (rest, later);
            }
            let apart = match self.extents.last_mut() {
                Some(last) => last.join(extent),
                None => Some(extent),
            };
            self.extents.extend(apart);
        }
        self.memory.settle();
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut pools = self.memory.pools.lock();
        for extent in self.extents.drain(..) {
            pools.pages.give_back(extent);
        }
    }
}

/// A borrowed value. One that comes straight from a request may have a tail of any length.
#[derive(Clone, Copy, Default)]
pub struct ValueRef<'a> {
    pub pages: Option<&'a Arc<Pages>>,
    pub tail: &'a [u8],
}

impl<'a> ValueRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        self.pages.map_or(0, |pages| pages.len) + self.tail.len()
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether `more` bytes would all join the tail.
    #[inline]
    pub fn tail_takes(self, more: usize) -> bool {
        self.tail.len() + more < if self.pages.is_some() { PAGE } else { INLINE_LIMIT }
    }

    pub fn chunks(self) -> impl Iterator<Item = &'a [u8]> {
        self.pages.into_iter().flat_map(|pages| pages.chunks()).chain([self.tail])
    }

    pub fn to_vec(self) -> Vec<u8> {
        self.chunks().collect::<Vec<_>>().concat()
    }

    /// Shares the pages and copies the tail.
    pub fn to_value(self) -> Value {
        Value { pages: self.pages.cloned(), tail: self.tail.to_vec() }
    }
}

impl<'a> From<&'a [u8]> for ValueRef<'a> {
    #[inline]
    fn from(tail: &'a [u8]) -> Self {
        ValueRef { pages: None, tail }
    }
}

impl fmt::Debug for ValueRef<'_> {
    /// Values never reach logs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

/// An owned value.
#[derive(Clone, Default)]
pub struct Value {
    pub pages: Option<Arc<Pages>>,
    pub tail: Vec<u8>,
}

impl Value {
    #[inline]
    pub fn as_ref(&self) -> ValueRef<'_> {
        ValueRef { pages: self.pages.as_ref(), tail: &self.tail }
    }

    /// See [`Pages::disown`].
    pub fn disown(self) {
        if let Some(pages) = self.pages {
            pages.disown();
        }
    }

    /// A hash of the contents that is the same in every process. Pages are hashed only once.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3::new();
        if let Some(pages) = &self.pages {
            let digest = pages.digest.get_or_init(|| {
                let mut hasher = Xxh3::new();
                pages.chunks().for_each(|chunk| hasher.update(chunk));
                hasher.digest128()
            });
            hasher.update(&digest.to_le_bytes());
        }
        hasher.update(&self.tail);
        hasher.digest128()
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().fmt(f)
    }
}

/// Builds a [`Value`] from pieces. It takes memory without asking, so the caller makes room.
pub struct ValueWriter {
    pages: Pages,
    tail: Vec<u8>,
}

impl ValueWriter {
    /// `charge` grows with the pages, once they pass what it already holds.
    pub fn new(memory: &Arc<Memory>, charge: Charge) -> ValueWriter {
        let pages = Pages {
            memory: memory.clone(),
            extents: Vec::new(),
            len: 0,
            charge: Mutex::new(charge),
            digest: OnceLock::new(),
        };
        ValueWriter { pages, tail: Vec::new() }
    }

    /// Carries on after a value that has left the store, in place unless a reader shares its pages.
    pub fn resume(memory: &Arc<Memory>, value: Value) -> ValueWriter {
        let tail = value.tail;
        let fresh = || ValueWriter::new(memory, memory.items.charge(0));
        match value.pages.map(Arc::try_unwrap) {
            None => ValueWriter { tail, ..fresh() },
            Some(Ok(pages)) => ValueWriter { pages, tail },
            Some(Err(shared)) => {
                let mut writer = fresh();
                writer.absorb(Value { pages: Some(shared), tail });
                writer
            }
        }
    }

    /// The bytes written so far.
    pub fn written(&self) -> usize {
        self.pages.len + self.tail.len()
    }

    pub fn push(&mut self, mut bytes: &[u8]) {
        let loose = self.tail.len() + bytes.len();
        if self.written() + bytes.len() >= INLINE_LIMIT && loose >= PAGE {
            let whole = loose - loose % PAGE;
            let (paged, rest) = bytes.split_at(whole - self.tail.len());
            self.pages.extend([&self.tail, paged]);
            self.tail.clear();
            bytes = rest;
        }
        self.tail.extend_from_slice(bytes);
    }

    pub fn push_value(&mut self, value: ValueRef<'_>) {
        value.chunks().for_each(|chunk| self.push(chunk));
    }

    /// Appends a value that has left the store. Unless a reader shares its pages, they are given
    /// back as they are copied, so that a large one is never held twice.
    pub fn absorb(&mut self, value: Value) {
        match value.pages.map(Arc::try_unwrap) {
            None => {}
            Some(Ok(mut pages)) => {
                let charge = pages.charge.get_mut();
                for mut extent in pages.extents.drain(..) {
                    while !extent.is_empty() {
                        let piece = extent.take_front(ABSORB_STEP);
                        charge.set(charge.bytes() - piece.len());
                        self.push(&piece);
                        pages.memory.pools.lock().pages.give_back(piece);
                    }
                }
            }
            Some(Err(shared)) => {
                shared.chunks().for_each(|chunk| self.push(chunk));
                shared.disown();
            }
        }
        self.push(&value.tail);
    }

    pub fn finish(mut self) -> Value {
        self.pages.extents.shrink_to_fit();
        Value { pages: (self.pages.len > 0).then(|| Arc::new(self.pages)), tail: self.tail }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_do_not_matter_and_every_byte_is_returned() {
        let mut rng = fastrand::Rng::with_seed(7);
        let memory = Memory::new(64 << 20);
        for len in [0, 1, 4095, 4096, 8191, 8192, 8193, 12_288, 100_000] {
            let bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
            let [whole, pieces] = [len.max(1), rng.usize(1..5000)].map(|step| {
                let mut writer = ValueWriter::new(&memory, memory.loads.charge(0));
                bytes.chunks(step).for_each(|piece| writer.push(piece));
                writer.finish()
            });
            assert_eq!(pieces.as_ref().to_vec(), bytes);
            assert_eq!(pieces.tail.len(), if len < INLINE_LIMIT { len } else { len % PAGE });
            assert_eq!(whole.digest(), pieces.digest());
        }
        assert_eq!(memory.used(), 0);
    }
}
