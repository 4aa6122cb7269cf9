//! Replies that wait to be sent: bytes, with the pages of large values spliced in by reference.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::Buf;

use crate::memory::{Lease, ValueRef};

#[derive(Default)]
pub struct Output {
    bytes: Vec<u8>,
    /// How much of `bytes` has been sent.
    sent: usize,
    /// Pages, each with the offset in `bytes` that it comes before.
    splices: VecDeque<(usize, Lease)>,
    /// How much of the first splice has been sent: whole chunks, and bytes of the next.
    chunks_sent: usize,
    chunk_sent: usize,
    /// Unsent bytes in all splices.
    spliced: usize,
}

impl Output {
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> &mut Output {
        self.bytes.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub fn number(&mut self, number: impl TryInto<u64>) -> &mut Output {
        // Most flags and lengths are short, and a general conversion costs a call and a copy.
        let digit = |number: u64| b'0' + (number % 10) as u8;
        match number.try_into().unwrap_or(u64::MAX) {
            n @ 0..10 => self.push(&[digit(n)]),
            n @ 10..100 => self.push(&[digit(n / 10), digit(n)]),
            n @ 100..1000 => self.push(&[digit(n / 100), digit(n / 10), digit(n)]),
            n => self.push(itoa::Buffer::new().format(n).as_bytes()),
        }
    }

    #[inline]
    pub fn value(&mut self, value: ValueRef<'_>) -> &mut Output {
        if let Some(pages) = value.pages {
            self.spliced += pages.size();
            self.splices.push_back((self.bytes.len(), Lease::new(pages)));
        }
        self.push(value.tail)
    }

    /// Appends replies of which nothing has been sent.
    pub fn append(&mut self, later: Output) {
        let base = self.bytes.len();
        self.splices.extend(later.splices.into_iter().map(|(offset, pages)| (base + offset, pages)));
        self.spliced += later.spliced;
        self.push(&later.bytes);
    }

    /// The unsent bytes that are this buffer's own.
    #[inline]
    pub fn copied(&self) -> usize {
        self.bytes.len() - self.sent
    }

    /// The unsent bytes that it shares with the store.
    #[inline]
    pub fn shared(&self) -> usize {
        self.spliced
    }

    /// Whether `chunk` may be sent by reference: see [`crate::memory::Pages::lend`].
    pub fn lend(&self, chunk: &[u8]) -> bool {
        self.splices.iter().any(|(_, pages)| pages.lend(chunk))
    }

    /// The memory that it has allocated.
    #[inline]
    pub fn footprint(&self) -> usize {
        self.bytes.capacity() + self.splices.capacity() * size_of::<(usize, Lease)>()
    }

    /// Moves what is unsent to a buffer of just that size, and leaves this one empty for reuse.
    pub fn take_unsent(&mut self) -> Output {
        let sent = std::mem::take(&mut self.sent);
        let unsent = Output {
            bytes: self.bytes[sent..].to_vec(),
            sent: 0,
            splices: self.splices.drain(..).map(|(offset, pages)| (offset - sent, pages)).collect(),
            chunks_sent: std::mem::take(&mut self.chunks_sent),
            chunk_sent: std::mem::take(&mut self.chunk_sent),
            spliced: std::mem::take(&mut self.spliced),
        };
        self.bytes.clear();
        unsent
    }

    #[inline]
    fn next_splice(&self) -> usize {
        self.splices.front().map_or(self.bytes.len(), |(offset, _)| *offset)
    }
}

impl Buf for Output {
    #[inline]
    fn remaining(&self) -> usize {
        self.copied() + self.spliced
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        match self.splices.front() {
            Some((offset, pages)) if *offset == self.sent => {
                &pages.chunk(self.chunks_sent).unwrap_or_default()[self.chunk_sent..]
            }
            _ => &self.bytes[self.sent..self.next_splice()],
        }
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let (mut from, mut skip) = (self.sent, (self.chunks_sent, self.chunk_sent));
        let last = self.splices.back().map_or(self.sent, |(offset, _)| *offset);
        let spliced = self.splices.iter().flat_map(|(offset, pages)| {
            let before = &self.bytes[std::mem::replace(&mut from, *offset)..*offset];
            let (chunks, mut bytes) = std::mem::take(&mut skip);
            let chunks = pages.chunks().skip(chunks).map(move |chunk| &chunk[std::mem::take(&mut bytes)..]);
            [before].into_iter().chain(chunks)
        });
        let chunks = spliced.chain([&self.bytes[last..]]).filter(|chunk| !chunk.is_empty());
        slices.iter_mut().zip(chunks).map(|(slice, chunk)| *slice = IoSlice::new(chunk)).count()
    }

    #[inline]
    fn advance(&mut self, mut count: usize) {
        while count > 0 {
            let chunk = self.chunk().len();
            assert!(chunk > 0, "advanced past the end");
            let step = chunk.min(count);
            count -= step;
            if self.sent < self.next_splice() {
                self.sent += step;
                continue;
            }
            self.spliced -= step;
            self.chunk_sent += step;
            if step == chunk {
                (self.chunks_sent, self.chunk_sent) = (self.chunks_sent + 1, 0);
                if self.splices[0].1.chunk(self.chunks_sent).is_none() {
                    self.splices.pop_front();
                    self.chunks_sent = 0;
                }
            }
        }
        if !self.has_remaining() {
            self.bytes.clear();
            self.sent = 0;
        }
    }
}
