//! A value's bytes: whole shared pages, then a short tail.
//!
//! A value under [`INLINE_LIMIT`] is all tail. A larger one keeps its whole pages apart, where
//! replies can share them without a copy, and only the remainder in its record. So no size is
//! rounded up, and the split depends on the length alone.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::{Charge, Memory, PAGE, Pages};

/// Values shorter than this live in their record, and are copied into replies.
pub const INLINE_LIMIT: usize = 8 << 10;

/// A borrowed value. One that comes straight from a request may have a tail of any length.
#[derive(Clone, Copy, Default)]
pub struct ValueRef<'a> {
    pub pages: Option<&'a Arc<Pages>>,
    pub tail: &'a [u8],
}

impl<'a> ValueRef<'a> {
    #[inline]
    pub fn len(self) -> usize {
        self.pages.map_or(0, |pages| pages.size()) + self.tail.len()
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

    /// Its bytes in one piece, copied only if it has pages.
    pub fn contiguous(self) -> Cow<'a, [u8]> {
        if self.pages.is_some() { self.to_vec().into() } else { self.tail.into() }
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

    /// A hash of the contents that is the same in every process. Pages are hashed only once.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3::new();
        if let Some(pages) = &self.pages {
            hasher.update(&pages.digest().to_le_bytes());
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
        ValueWriter { pages: Pages::new(memory, charge), tail: Vec::new() }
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
        self.pages.size() + self.tail.len()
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
            Some(Ok(pages)) => pages.drain(|piece| self.push(piece)),
            Some(Err(shared)) => {
                shared.chunks().for_each(|chunk| self.push(chunk));
                shared.disown();
            }
        }
        self.push(&value.tail);
    }

    pub fn finish(self) -> Value {
        Value { pages: self.pages.share(), tail: self.tail }
    }
}

/// A value of a known length, at least [`INLINE_LIMIT`], that a socket is read straight into.
pub struct Upload {
    pages: Pages,
    tail: Vec<u8>,
    /// The next byte goes `offset` into this chunk of the pages, or into the tail after the last.
    chunk: usize,
    offset: usize,
    missing: usize,
}

impl Upload {
    /// `charge` is the reservation for it. The caller has made room.
    pub fn new(memory: &Arc<Memory>, charge: Charge, len: usize) -> Upload {
        let mut pages = Pages::new(memory, charge);
        pages.grow(len - len % PAGE, |_| {});
        Upload { pages, tail: vec![0; len % PAGE], chunk: 0, offset: 0, missing: len }
    }

    pub fn missing(&self) -> usize {
        self.missing
    }

    /// Where the next bytes belong. It is empty only when nothing is missing.
    pub fn space(&mut self) -> &mut [u8] {
        &mut self.pages.chunk_mut(self.chunk).unwrap_or(&mut self.tail)[self.offset..]
    }

    /// Notes that the first `bytes` of [`Upload::space`] have been written.
    pub fn advance(&mut self, bytes: usize) {
        self.missing -= bytes;
        self.offset += bytes;
        if self.pages.chunk(self.chunk).is_some_and(|chunk| chunk.len() == self.offset) {
            (self.chunk, self.offset) = (self.chunk + 1, 0);
        }
    }

    /// Copies what is missing from the start of `bytes`, and returns the rest.
    pub fn fill<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        while self.missing > 0 && !bytes.is_empty() {
            let space = self.space();
            let (now, later) = bytes.split_at(space.len().min(bytes.len()));
            space[..now.len()].copy_from_slice(now);
            self.advance(now.len());
            bytes = later;
        }
        bytes
    }

    pub fn finish(self) -> Value {
        // Until they are written, the pages hold the bytes of other values.
        assert_eq!(self.missing, 0);
        Value { pages: self.pages.share(), tail: self.tail }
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
