//! One connection's I/O. In a round it reads once, runs its session, and writes what that made.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{self, Poll, Waker, ready};
use std::time::Instant;

use bytes::Buf;
use futures_util::FutureExt;
use tokio::time::{Sleep, sleep_until};

use crate::memory::{Charge, LEAST_BUFFERS};
use crate::net::{Awaited, Client, Stream, Verdict, Watchdog};
use crate::protocol::Output;
use crate::server::Context;
use crate::server::session::{Batch, Next, Received, Round, Session};

/// Slices in one vectored write.
const SLICES: usize = 128;

pub struct Connection {
    pub session: Session,
    stream: Stream,
    client: Client,
    /// Replies that the socket would not take. Nothing more is read or run until it has.
    unsent: Option<Box<Output>>,
    /// The heap bytes that the connection keeps between rounds, and the charge for them.
    pub footprint: usize,
    charge: Charge,
    _set_aside: Charge,
    watchdog: Watchdog,
    /// Wakes the session when a load that it waits for is late.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Connection {
    pub fn new(stream: Stream, client: Client, context: &Context) -> Connection {
        Connection {
            session: Session::new(context, Instant::now()),
            stream,
            client,
            unsent: None,
            footprint: 0,
            charge: context.cache.memory().clients.charge(0),
            _set_aside: context.cache.memory().set_aside.charge(LEAST_BUFFERS),
            watchdog: Watchdog::new(context.options.idle_timeout),
            deadline: None,
        }
    }

    /// Reads about `size` bytes, if the session has a use for them. Returns how many went into `buffer`.
    #[inline]
    pub fn receive(&mut self, waker: &Waker, buffer: &mut [u8], size: usize) -> io::Result<usize> {
        if self.unsent.is_some() || !self.session.wants_input() {
            return Ok(0);
        }
        let waker = &mut task::Context::from_waker(waker);
        if let Some(space) = self.session.upload_space()
            && let Poll::Ready(len) = self.stream.poll_read(waker, space)?
        {
            self.client.note_read(len);
            self.session.note_uploaded(len);
            if len > 0 && self.session.upload_space().is_some() {
                return Ok(0);
            }
        }
        let size = self.session.read_size(size).max(self.stream.least_read()).min(buffer.len());
        let Poll::Ready(len) = self.stream.poll_read(waker, &mut buffer[..size])? else { return Ok(0) };
        self.client.note_read(len);
        if len == 0 {
            self.session.end_input();
        }
        Ok(len)
    }

    /// Runs the session and sends its replies. It leaves `out` empty, whatever happens.
    #[inline]
    pub fn respond(
        &mut self,
        round: &Round<'_>,
        received: &Received<'_>,
        batch: &Batch<'_>,
        out: &mut Output,
    ) -> io::Result<Next> {
        let waker = &mut task::Context::from_waker(round.waker);
        if !received.is_empty() {
            self.client.note_active(round.now.time);
        }
        self.stream.limit_backlog(round.allowance);
        if let Some(unsent) = &mut self.unsent
            && send(&mut self.stream, &self.client, unsent, waker)?.is_ready()
        {
            self.unsent = None;
        }
        let mut next = Next::Wait;
        if self.unsent.is_none() {
            next = self.session.run(round, received, batch, out);
            if out.has_remaining() {
                let sent = send(&mut self.stream, &self.client, out, waker);
                if !matches!(sent, Poll::Ready(Ok(()))) {
                    (self.unsent, next) = (Some(Box::new(out.take_unsent())), Next::Wait);
                    _ = sent?;
                }
            } else if !received.is_empty() {
                self.stream.socket().acknowledge();
            }
        }
        self.account(round.context);
        if next == Next::Wait {
            next = self.wait(round.context, waker)?;
        }
        if next == Next::Continue {
            self.client.note_yield();
        }
        Ok(next)
    }

    #[inline]
    fn account(&mut self, context: &Context) {
        let unsent = self.unsent.as_ref().map_or(0, |unsent| size_of::<Output>() + unsent.footprint());
        let buffers = self.session.footprint() + unsent;
        // Buffers come from `malloc`, which leaves holes between them.
        self.footprint = buffers + buffers / 8 + self.stream.backlog();
        self.charge.set(self.footprint - self.session.reserved());
        self.client.note_buffers(self.footprint > 0);
        if self.footprint > 0 {
            context.make_room();
        }
    }

    /// Arranges to be woken by whatever the connection waits for, unless that has come already.
    #[inline]
    fn wait(&mut self, context: &Context, waker: &mut task::Context<'_>) -> io::Result<Next> {
        let mut awaited = Awaited::Peer;
        if self.unsent.is_none() {
            let has_input = self.session.wants_input() && self.stream.poll_read_ready(waker)?.is_ready();
            if has_input || self.load_is_late(waker) {
                return Ok(Next::Continue);
            }
            awaited = self.session.awaited();
        }
        let moved = match awaited {
            Awaited::Room => self.session.turns_in_queue(),
            _ => self.stream.socket().bytes_moved(),
        };
        match self.watchdog.poll(waker, awaited, moved, &context.cache.memory().budget) {
            Poll::Pending => Ok(Next::Wait),
            Poll::Ready(Verdict::DropUpload) => {
                self.session.drop_upload();
                Ok(Next::Continue)
            }
            Poll::Ready(verdict) => Err(self.client.close_for(verdict)),
        }
    }

    #[inline]
    fn load_is_late(&mut self, waker: &mut task::Context<'_>) -> bool {
        let Some(deadline) = self.session.deadline().map(Into::into) else {
            self.deadline = None;
            return false;
        };
        let timer = self.deadline.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        timer.as_mut().poll(waker).is_ready()
    }

    pub fn close(mut self, ended: io::Result<()>) {
        match ended {
            // Every reply has been sent, so only TLS's farewell is left, which is not worth waiting for.
            Ok(()) => _ = self.stream.shutdown().now_or_never(),
            Err(error) => self.client.note_error(&error),
        }
    }
}

#[inline]
fn send(
    stream: &mut Stream,
    client: &Client,
    out: &mut Output,
    waker: &mut task::Context<'_>,
) -> Poll<io::Result<()>> {
    while out.has_remaining() {
        let sent = ready!(if out.shared() == 0 {
            stream.poll_write(waker, out.chunk())
        } else {
            let mut slices = [IoSlice::new(&[]); SLICES];
            let count = out.chunks_vectored(&mut slices);
            stream.poll_send(waker, &slices[..count], |chunk| out.lend(chunk))
        })?;
        if sent == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        out.advance(sent);
        client.note_written(sent);
    }
    stream.poll_flush(waker)
}
