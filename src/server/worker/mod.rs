//! A worker: one task, on a thread of its own, that drives all of that thread's connections.
//!
//! It reads from several ready connections before it answers any, so that their keys form one batch
//! and their cache misses overlap. The buffers are the worker's. A connection keeps only what is left
//! over when it has to wait, so an idle one holds none.

mod busy_poll;
mod connection;
mod inbox;

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;
use std::{io, mem, slice, thread};

use arrayvec::ArrayVec;
use slab::Slab;
use tokio::runtime::Handle;
use tokio::task::{unconstrained, yield_now};

use self::busy_poll::BusyPoll;
use self::connection::Connection;
pub use self::inbox::Inbox;
use super::Context;
use super::session::{BATCH, Batch, Moment, Next, Round};
use crate::memory::Heap;
use crate::protocol::Output;

/// The most replies that a connection makes before the others have their turn. It reads half as much.
const LARGEST_ROUND: usize = 128 << 10;
/// Workers' buffers are outside `-m`, so many workers make do with smaller rounds.
const ALL_ROUNDS: usize = 1 << 20;
const SMALLEST_ROUND: usize = 8 << 10;

pub struct Worker {
    context: Arc<Context>,
    inbox: Arc<Inbox>,
    connections: Slab<(Connection, Waker)>,
    /// As long as a round, which is two reads.
    input: Box<[u8]>,
    /// It is empty between one connection's round and the next's.
    output: Output,
    /// The sum of the connections' footprints.
    footprint: usize,
    heap: Heap,
    busy_poll: BusyPoll,
    /// The connections that have more to do at once.
    unfinished: Vec<usize>,
}

impl Worker {
    pub fn spawn(context: Arc<Context>, runtime: &Handle) -> Arc<Inbox> {
        let inbox = Arc::<Inbox>::default();
        let round = (ALL_ROUNDS / context.options.threads).clamp(SMALLEST_ROUND, LARGEST_ROUND);
        let worker = Worker {
            inbox: inbox.clone(),
            connections: Slab::new(),
            input: vec![0; round].into(),
            output: Output::default(),
            footprint: 0,
            heap: Heap::default(),
            busy_poll: BusyPoll::new(context.options.busy_poll),
            unfinished: Vec::new(),
            context,
        };
        // The worker yields after each pass by itself. tokio's budget would cut a pass short.
        runtime.spawn(unconstrained(worker.run()));
        inbox
    }

    async fn run(mut self) {
        let mut ready = Vec::new();
        loop {
            // Yielding to the runtime lets it ask the kernel which sockets are ready, without sleeping.
            if !self.unfinished.is_empty() {
                yield_now().await;
            } else if self.busy_poll.is_on(Instant::now) {
                // The client may need this very core in order to send its next request.
                thread::yield_now();
                yield_now().await;
            } else {
                self.inbox.wait().await;
            }
            for (stream, client) in self.inbox.take(&mut ready) {
                let entry = self.connections.vacant_entry();
                let waker = self.inbox.waker(entry.key());
                ready.push(entry.key());
                entry.insert((Connection::new(stream, client, &self.context), waker));
            }
            ready.append(&mut self.unfinished);
            // A connection must be answered before it is read from again, so it comes once in a pass.
            ready.sort_unstable();
            ready.dedup();
            let mut rest = ready.iter();
            while rest.len() > 0 {
                self.serve_batch(&mut rest);
                self.heap.note_use(self.footprint);
            }
            if self.unfinished.is_empty() {
                self.busy_poll.note_pass(&ready, Instant::now);
            }
            ready.clear();
        }
    }

    /// Reads from connections until the batch or the buffer is full, and then answers each.
    fn serve_batch(&mut self, ready: &mut slice::Iter<'_, usize>) {
        let Worker { context, connections, output, footprint, unfinished, .. } = self;
        let allowance = context.cache.memory().budget.buffer_allowance().min(self.input.len());
        let (read_size, mut space) = (allowance / 2, &mut self.input[..]);
        let (mut batch, mut visits) = (Batch::default(), ArrayVec::<_, BATCH>::new());
        while !batch.is_full()
            && !visits.is_full()
            && space.len() >= read_size
            && let Some(&id) = ready.next()
        {
            // A connection's wakers outlive it.
            let Some((connection, waker)) = connections.get_mut(id) else { continue };
            match connection.receive(waker, space, read_size) {
                Ok(len) => {
                    let (received, rest) = mem::take(&mut space).split_at_mut(len);
                    space = rest;
                    visits.push((id, connection.session.parse_ahead(context, received, &mut batch)));
                }
                Err(error) => *footprint -= close(connections, id, Err(error)),
            }
        }
        let now = Moment::at(Instant::now());
        batch.prefetch(context.cache.store(), now.time);
        for (id, received) in &visits {
            let (connection, waker) = &mut connections[*id];
            *footprint -= connection.footprint;
            let next =
                connection.respond(&Round { context, now, waker, allowance }, received, &batch, output);
            *footprint += connection.footprint;
            match next {
                Ok(Next::Wait) => {}
                Ok(Next::Continue) => unfinished.push(*id),
                ended => *footprint -= close(connections, *id, ended.map(drop)),
            }
        }
    }
}

/// Returns the footprint that has gone with the connection.
#[cold]
fn close(connections: &mut Slab<(Connection, Waker)>, id: usize, ended: io::Result<()>) -> usize {
    let (connection, _) = connections.remove(id);
    let footprint = connection.footprint;
    connection.close(ended);
    footprint
}
