//! One connection's I/O: read once, run what came, write once.
//!
//! The buffers belong to the thread. A connection keeps only what is left over when it has to
//! wait, so an idle one holds none, and what a stalled one holds is charged to the budget.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Buf;
use tokio::io::{AsyncWriteExt, ReadBuf};

use super::Context;
use super::input::Input;
use super::lookahead::{Held, Lookahead};
use super::session::{Moment, Session, Stop};
use super::turn::TurnState;
use crate::clock::Time;
use crate::memory::Charge;
use crate::net::{Client, Transport};
use crate::protocol::Output;

/// One read's worth of commands, and of a large value.
const READ_SIZE: usize = 64 << 10;
const UPLOAD_READ_SIZE: usize = 256 << 10;
/// While clients are crowded. Every connection may end up keeping a few of these.
const CROWDED_READ_SIZE: usize = 3 << 10;
/// Slices in one vectored write.
const SLICES: usize = 128;
/// A connection that has moved this many bytes, or gone this many rounds, lets the others go first.
const BYTES_PER_TURN: usize = 64 << 10;
const ROUNDS_PER_TURN: usize = 8;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

struct Scratch {
    input: Box<[u8]>,
    output: Output,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> =
        RefCell::new(Scratch { input: vec![0; UPLOAD_READ_SIZE].into(), output: Output::default() });
}

pub struct Connection {
    transport: Box<dyn Transport>,
    client: Client,
    context: Arc<Context>,
    session: Session,
    input: Input,
    lookahead: Lookahead,
    /// Replies that the socket would not take. Nothing more is run until it has.
    unsent: Output,
    needs_flush: bool,
    /// Why the session last stopped.
    stop: Stop,
    peer_is_done: bool,
    charge: Charge,
    turn: TurnState,
    /// It has finished a large command before, so a pause in another is unlikely to be a stall.
    trusted: bool,
}

enum Next {
    Yield,
    Close,
}

impl Connection {
    pub fn new(transport: Box<dyn Transport>, client: Client, context: Arc<Context>) -> Connection {
        Connection {
            transport,
            client,
            session: Session::new(&context),
            input: Input::default(),
            lookahead: Lookahead::default(),
            unsent: Output::default(),
            needs_flush: false,
            stop: Stop::Starved,
            peer_is_done: false,
            charge: context.cache.memory().clients.charge(0),
            turn: TurnState::Unneeded,
            trusted: false,
            context,
        }
    }

    pub async fn serve(&mut self) -> io::Result<()> {
        while let Next::Yield =
            poll_fn(|waker| SCRATCH.with_borrow_mut(|scratch| self.poll(waker, scratch))).await?
        {
            self.client.note_yield();
            tokio::task::yield_now().await;
        }
        Box::pin(tokio::time::timeout(CLOSE_TIMEOUT, self.transport.shutdown())).await?
    }

    fn poll(&mut self, waker: &mut task::Context<'_>, scratch: &mut Scratch) -> Poll<io::Result<Next>> {
        // Only a panic in another connection's task leaves replies here, and they are not ours.
        if scratch.output.has_remaining() {
            scratch.output = Output::default();
        }
        let next = self.poll_rounds(waker, scratch);
        if scratch.output.has_remaining() {
            self.unsent = scratch.output.take_unsent();
        }
        if self.account() && next.is_pending() && tokio::task::coop::has_budget_remaining() {
            self.turn.check_stall(&self.client, self.trusted, waker)?;
        }
        next
    }

    #[inline]
    fn poll_rounds(
        &mut self,
        waker: &mut task::Context<'_>,
        scratch: &mut Scratch,
    ) -> Poll<io::Result<Next>> {
        let mut moved = 0;
        if self.unsent.has_remaining() || self.needs_flush {
            let now = Moment::at(Instant::now());
            ready!(send(&mut *self.transport, &self.client, &mut self.unsent, now, waker))?;
            (self.unsent, self.needs_flush) = (Output::default(), false);
        }
        for _ in 0..ROUNDS_PER_TURN {
            let is_done = self.peer_is_done && self.stop == Stop::Starved && !self.session.is_waiting();
            if is_done || self.stop == Stop::Close {
                return Poll::Ready(Ok(Next::Close));
            }
            let mut received = 0;
            if self.stop == Stop::Starved && !self.peer_is_done {
                match self.poll_input(waker, &mut scratch.input)? {
                    Poll::Ready(bytes) => (received, self.peer_is_done) = (bytes, bytes == 0),
                    Poll::Pending if self.session.is_waiting() => {}
                    Poll::Pending => return Poll::Pending,
                }
            }
            let (now, out) = (Moment::at(Instant::now()), &mut scratch.output);
            if received > 0 {
                self.client.note_read(received, now.time);
            }
            let mut progressed = self.session.resolve(&self.context, out, now, waker) || received > 0;
            if received > 0 || self.stop != Stop::Starved {
                let (context, session) = (&*self.context, &mut self.session);
                let (was_large, mut ran) = (self.input.is_large(), false);
                self.stop =
                    self.input.feed(&scratch.input[..received], &context.cache, now, |input, upload| {
                        let (used, stop) = session.run(context, input, upload, out, now, waker);
                        ran = used > 0;
                        (used, stop)
                    });
                self.trusted |= was_large && ran;
                if !self.input.is_large()
                    || (ran && (self.stop == Stop::Starved || self.session.is_waiting()))
                {
                    self.turn.finish();
                } else if ran {
                    self.turn.shrink_to(self.input.footprint());
                }
                // A load that has only just been asked for has no waker of ours yet.
                progressed |=
                    self.session.resolve(context, out, now, waker) || ran || self.stop == Stop::Busy;
            }
            moved += received + out.remaining();
            if out.has_remaining() {
                self.needs_flush = true;
                ready!(send(&mut *self.transport, &self.client, out, now, waker))?;
                self.needs_flush = false;
            } else if received > 0 {
                self.transport.acknowledge();
            } else if !progressed && (self.session.is_waiting() || self.stop == Stop::Blocked) {
                return Poll::Pending;
            }
            if moved >= BYTES_PER_TURN && (self.stop != Stop::Starved || received >= READ_SIZE) {
                break;
            }
        }
        Poll::Ready(Ok(Next::Yield))
    }

    /// The next input to run: what the lookahead is done with, or what it has no use for.
    #[inline]
    fn poll_input(&mut self, waker: &mut task::Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        match self.lookahead.resume(self.context.cache.store(), buffer) {
            Held::Ready(len) => return Poll::Ready(Ok(len)),
            Held::Loading => {}
            Held::Nothing => {
                let len = ready!(self.poll_read(waker, buffer))?;
                let (store, input) = (self.context.cache.store(), &buffer[..len]);
                if self.input.footprint() > 0
                    || !self.lookahead.hold(store, input, || self.session.lone_key(store, input))
                {
                    return Poll::Ready(Ok(len));
                }
            }
        }
        waker.waker().wake_by_ref();
        Poll::Pending
    }

    /// Reads into `buffer`. While clients are crowded, it reads little, and a connection that is
    /// gathering something large waits for its turn.
    #[inline]
    fn poll_read(&mut self, waker: &mut task::Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let memory = self.context.cache.memory();
        let size = if self.input.is_large() {
            ready!(self.turn.poll_leave(memory, self.input.expected(), waker));
            if self.input.is_uploading() { UPLOAD_READ_SIZE } else { READ_SIZE }
        } else if memory.clients_are_crowded() {
            CROWDED_READ_SIZE
        } else {
            READ_SIZE
        };
        let mut buffer = ReadBuf::new(&mut buffer[..size]);
        ready!(Pin::new(&mut *self.transport).poll_read(waker, &mut buffer))?;
        Poll::Ready(Ok(buffer.filled().len()))
    }

    /// Charges what the connection keeps while it waits, and tells the registry if that is for
    /// its peer to free, which it returns. Waiting for an origin is not stalling.
    #[inline]
    fn account(&mut self) -> bool {
        let blocked = self.unsent.has_remaining() || self.needs_flush;
        let mut buffers = self.input.footprint() + self.unsent.footprint() + self.session.footprint();
        if blocked || buffers > 0 {
            buffers += self.transport.backlog();
        }
        self.charge.set(buffers);
        let on_peer = blocked || (self.stop == Stop::Starved && !self.session.is_waiting());
        if on_peer {
            let values = self.unsent.shared() + self.session.values_held();
            self.client.hold_while(self.turn.waiting(), buffers + self.input.uploaded(), values);
        } else {
            self.client.hold(0, 0);
        }
        if buffers > 0 {
            self.context.cache.store().make_room(0, Time::now());
        }
        on_peer
    }
}

#[inline]
fn send(
    transport: &mut dyn Transport,
    client: &Client,
    out: &mut Output,
    now: Moment,
    waker: &mut task::Context<'_>,
) -> Poll<io::Result<()>> {
    let mut transport = Pin::new(transport);
    while out.has_remaining() {
        let sent = ready!(if out.shared() == 0 {
            transport.as_mut().poll_write(waker, out.chunk())
        } else {
            let mut slices = [IoSlice::new(&[]); SLICES];
            let count = out.chunks_vectored(&mut slices);
            transport.as_mut().poll_write_vectored(waker, &slices[..count])
        })?;
        if sent == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        out.advance(sent);
        client.note_written(sent, now.time);
    }
    transport.poll_flush(waker)
}
