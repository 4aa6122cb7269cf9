//! Requests that have been parsed and hashed but not yet run, so that the store can prefetch for all of
//! them at once. They borrow from the input, and may come from several connections.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Stop;
use super::input::Uploaded;
use crate::clock::Time;
use crate::command::Command;
use crate::protocol::{Control, Parsed, Parser, Request};
use crate::store::{MAX_BATCH, Plan, Store};

/// Enough lookups to keep the memory system busy. A batch that is not full takes this many more.
pub const BATCH: usize = MAX_BATCH / 2;

#[derive(Default)]
pub struct Batch<'a> {
    requests: ArrayVec<Request<'a>, MAX_BATCH>,
    plan: Plan,
}

/// One connection's part of a batch.
pub struct Part {
    requests: Range<usize>,
    first_hash: usize,
    /// The parser as it was before them.
    pub start: Parser,
    /// The bytes of input that they took, and why there are no more, if the input ran out.
    pub used: usize,
    pub stop: Option<Stop>,
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.requests.len() >= BATCH
    }

    /// Parses up to `count` requests. It ends early after one that is not about a key, since that may
    /// change how the rest are run.
    pub(super) fn parse(
        &mut self,
        store: &Store,
        parser: &mut Parser,
        (input, uploaded): (&'a [u8], Option<Uploaded<'a>>),
        count: usize,
    ) -> Part {
        let (start, first, first_hash) = (*parser, self.requests.len(), self.plan.hashes.len());
        let (mut used, mut value) = (0, uploaded.map(Uploaded::value));
        let stop = loop {
            if used == input.len() {
                break Some(Stop::Starved);
            } else if self.requests.len() == first + count {
                break None;
            }
            match parser.parse(&input[used..], value.take(), &mut self.requests) {
                Parsed::Request(bytes) => {
                    used += bytes;
                    match self.requests.last() {
                        Some(Request::Keyed { key, command, .. }) => self.plan.add(store.key(key), command),
                        Some(Request::Control { control: Control::Noop, .. }) => {}
                        _ => break (used == input.len()).then_some(Stop::Starved),
                    }
                }
                Parsed::Skipped(bytes) => used += bytes,
                Parsed::Incomplete => break Some(Stop::Starved),
                Parsed::Upload { header, len } => break Some(Stop::Upload { header, len }),
            }
        };
        if let Some(Uploaded::Dropped) = uploaded
            && let Some(Request::Keyed { command, .. }) = self.requests.get_mut(first)
            && let Command::Write(write) = command
        {
            *command = Command::OutOfMemory { evict: write.always_replaces() };
        }
        Part { requests: first..self.requests.len(), first_hash, start, used, stop }
    }

    /// A lone key has no other cache miss to overlap with.
    #[inline]
    pub fn prefetch(&self, store: &Store, now: Time) {
        if self.plan.hashes.len() > 1 {
            store.batch(now).prefetch(&self.plan);
        }
    }

    /// A part's requests, and the hashes of those that have a key.
    #[inline]
    pub(super) fn part(&self, part: &Part) -> (&[Request<'a>], &[u64]) {
        (&self.requests[part.requests.clone()], &self.plan.hashes[part.first_hash..])
    }
}
