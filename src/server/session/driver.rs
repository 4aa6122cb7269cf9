//! A session, driven with no socket, for its tests and its fuzz target. Its input is cut anywhere, and its
//! replies leave in short writes.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Buf;
use fastrand::Rng;
use tokio::runtime::{self, Runtime};

use super::{Batch, Moment, Next, Round, Session};
use crate::cache::Cache;
use crate::clock::Time;
use crate::memory::Memory;
use crate::protocol::Output;
use crate::security::Security;
use crate::server::{Context, ServerOptions};
use crate::store::StoreOptions;

/// What a worker is to a session, with a clock that stands still.
pub(super) struct Driver {
    pub(super) context: Context,
    pub(super) session: Session,
    now: Moment,
    pub(super) allowance: usize,
    pub(super) out: Output,
    pub(super) next: Next,
    _runtime: Runtime,
}

impl Driver {
    pub(super) fn new() -> Driver {
        let runtime = runtime::Builder::new_current_thread().build().unwrap();
        // Tokens are counted by shard, and the hash that picks one is seeded afresh.
        let cache =
            runtime.block_on(async { Cache::start(StoreOptions { threads: 1, ..StoreOptions::default() }) });
        let context = Context::new(cache, ServerOptions::default(), &[], Security::default());
        let now = Moment { instant: Instant::now(), time: Time(1 << 20) };
        let session = Session::new(&context, now.instant);
        let (out, next) = (Output::default(), Next::Wait);
        Driver { context, session, now, allowance: 64 << 10, out, next, _runtime: runtime }
    }

    pub(super) fn memory(&self) -> Arc<Memory> {
        self.context.cache.memory().clone()
    }

    /// One round, with a read of at most `size` bytes from `input`.
    pub(super) fn round(&mut self, input: &mut &[u8], size: usize) {
        let size = if self.session.wants_input() { size.min(input.len()) } else { 0 };
        let mut bytes = &[][..];
        if let Some(space) = self.session.upload_space() {
            let len = size.min(space.len());
            space[..len].copy_from_slice(input.split_off(..len).unwrap());
            self.session.note_uploaded(len);
        } else {
            bytes = input.split_off(..size).unwrap();
        }
        let mut batch = Batch::default();
        let received = self.session.parse_ahead(&self.context, bytes, &mut batch);
        batch.prefetch(self.context.cache.store(), self.now.time);
        let round =
            Round { context: &self.context, now: self.now, waker: Waker::noop(), allowance: self.allowance };
        self.next = self.session.run(&round, &received, &batch, &mut self.out);
    }

    /// Feeds `input` for as long as the session takes it. `size` gives the length of each read and write.
    pub(super) fn converse(&mut self, mut input: &[u8], mut size: impl FnMut() -> usize) -> Vec<u8> {
        let mut replies = Vec::new();
        loop {
            self.round(&mut input, size());
            while self.out.has_remaining() {
                let (mut slices, before) = ([IoSlice::new(&[]); 3], replies.len());
                let count = self.out.chunks_vectored(&mut slices);
                replies.extend(slices[..count].iter().flat_map(|slice| slice.iter()).take(size()));
                self.out.advance(replies.len() - before);
                self.out = self.out.take_unsent();
            }
            let is_stuck = input.is_empty() || !self.session.wants_input();
            if self.next == Next::Close || (self.next == Next::Wait && is_stuck) {
                return replies;
            }
        }
    }
}

/// Panics unless `script` gets the same replies whole as it does in pieces that `seed` chooses, and leaves
/// nothing in flight.
pub fn assert_cuts_do_not_matter(script: &[u8], seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let whole = Driver::new().converse(script, || usize::MAX);
    let longest = [3, 100, 20_000][rng.usize(..3)].max(script.len() / 2000);
    let mut driver = Driver { allowance: rng.usize(1..20_000), ..Driver::new() };
    let cut = driver.converse(script, || rng.usize(1..=longest));
    // As in memcached, whether a line that never ends closes the connection depends on how it arrives.
    assert!(
        cut == whole || (driver.next == Next::Close && whole.starts_with(&cut)),
        "{}",
        script.escape_ascii()
    );
    let memory = driver.memory();
    drop(driver.session);
    assert_eq!(memory.budget.in_flight(), 0);
}
