//! Replies, whose bodies go to the socket straight from a value's pages.

use std::convert::Infallible;
use std::io::IoSlice;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Buf;
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{Response, StatusCode};

use crate::memory::{Lease, Value};

pub type Reply = Response<Unsent>;

/// What is left to send of a value.
#[derive(Default)]
pub struct Unsent {
    value: Value,
    /// The next byte is `offset` into this run of the pages, or into the tail after the last run.
    run: usize,
    offset: usize,
    left: usize,
}

impl Unsent {
    pub fn new(value: Value, range: Range<usize>) -> Unsent {
        let mut unsent = Unsent { value, run: 0, offset: 0, left: range.end };
        unsent.advance(range.start);
        unsent
    }

    /// Counts the value's pages as in flight, and allows sending them without a copy.
    pub fn lease(&self) -> Option<Lease> {
        self.value.pages.as_ref().map(Lease::new)
    }

    fn pages(&self, run: usize) -> Option<&[u8]> {
        self.value.pages.as_ref()?.chunk(run)
    }

    fn runs(&self) -> impl Iterator<Item = &[u8]> {
        let (mut skip, mut left) = (self.offset, self.left);
        (self.run..).map_while(|run| self.pages(run)).chain([&*self.value.tail]).map_while(move |run| {
            let run = &run[std::mem::take(&mut skip)..];
            let run = &run[..run.len().min(left)];
            left -= run.len();
            Some(run).filter(|run| !run.is_empty())
        })
    }
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.left
    }

    fn chunk(&self) -> &[u8] {
        self.runs().next().unwrap_or_default()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(self.runs()).fold(0, |filled, (slice, run)| {
            *slice = IoSlice::new(run);
            filled + 1
        })
    }

    fn advance(&mut self, sent: usize) {
        self.left -= sent;
        self.offset += sent;
        while let Some(past) = self.pages(self.run).and_then(|run| self.offset.checked_sub(run.len())) {
            (self.run, self.offset) = (self.run + 1, past);
        }
    }
}

/// All of it is one frame.
impl Body for Unsent {
    type Data = Unsent;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Unsent>, Infallible>>> {
        Poll::Ready(self.has_remaining().then(|| Ok(Frame::data(std::mem::take(&mut *self)))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}

/// A reply with no body.
pub fn empty(status: StatusCode) -> Reply {
    let mut reply = Reply::default();
    *reply.status_mut() = status;
    reply
}

/// A reply of our own making, which nothing may cache.
pub fn document(status: StatusCode, content_type: &'static str, text: impl Into<String>) -> Reply {
    let tail = text.into().into_bytes();
    let whole = 0..tail.len();
    (empty(status).map(|_| Unsent::new(Value { pages: None, tail }, whole)))
        .with(CONTENT_TYPE, content_type)
        .with(CACHE_CONTROL, "no-store")
        .with(X_CONTENT_TYPE_OPTIONS, "nosniff")
}

/// One line for a person to read.
pub fn line(status: StatusCode, text: &str) -> Reply {
    document(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

pub fn not_found() -> Reply {
    line(StatusCode::NOT_FOUND, "not found")
}

pub fn only(methods: &'static str) -> Reply {
    line(StatusCode::METHOD_NOT_ALLOWED, &format!("only {methods}")).with(hyper::header::ALLOW, methods)
}

pub trait WithHeader {
    fn with(self, name: HeaderName, value: &'static str) -> Self;
}

impl WithHeader for Reply {
    fn with(mut self, name: HeaderName, value: &'static str) -> Reply {
        self.headers_mut().insert(name, HeaderValue::from_static(value));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Memory, ValueWriter};

    #[test]
    fn any_range_is_sent_whole_whatever_the_socket_takes() {
        let mut rng = fastrand::Rng::with_seed(5);
        let memory = Memory::new(64 << 20);
        for len in [0, 100, 8192, 12_288, 100_001] {
            let bytes: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
            // Two writers in turn scatter each other's pages.
            let mut writers = [(); 2].map(|()| ValueWriter::new(&memory, memory.loads.charge(0)));
            bytes.chunks(9000).for_each(|piece| writers.iter_mut().for_each(|writer| writer.push(piece)));
            let [value, _other] = writers.map(ValueWriter::finish);
            for _ in 0..50 {
                let start = rng.usize(..=len);
                let range = if rng.bool() { start..rng.usize(start..=len) } else { 0..len };
                let (mut unsent, mut sent) = (Unsent::new(value.clone(), range.clone()), Vec::new());
                while unsent.has_remaining() {
                    let mut slices = [IoSlice::new(&[]); 3];
                    let filled = unsent.chunks_vectored(&mut slices);
                    assert_eq!(unsent.chunk(), &*slices[0]);
                    let offered = slices[..filled].iter().map(|slice| &**slice).collect::<Vec<_>>().concat();
                    let taken = rng.usize(1..=offered.len());
                    sent.extend_from_slice(&offered[..taken]);
                    unsent.advance(taken);
                }
                assert!(sent == bytes[range]);
            }
        }
    }
}
