//! One HTTP connection under the cache port's rules: what it holds counts as in flight, it is closed if
//! it stalls while that memory is wanted, and it gives up its buffers while it is idle.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::sleep;

use super::Site;
use super::reply::Reply;
use crate::clock::Time;
use crate::memory::{Budget, Lease};
use crate::net::{Accepted, Awaited, Client, Socket, Watchdog};

/// For a request's line and headers.
const LONGEST_HEAD: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// About what hyper holds for a connection: a buffer each way, and its state.
const BUFFERS: usize = 24 << 10;
/// A connection that has been idle this long keeps only its socket.
const PARK_AFTER: Duration = Duration::from_millis(500);

enum Phase {
    Receiving,
    /// Waiting for an origin is neither stalling nor idling.
    Answering,
    /// After a request with a body, hyper may still be skipping that body, so such a connection is not
    /// `parkable`.
    Sending {
        pages: Option<Lease>,
        parkable: bool,
    },
    Idle {
        since: Time,
    },
}

pub async fn serve(site: &impl Site, accepted: Accepted, client: Client, idle_timeout: Duration) {
    let socket = match accepted.register() {
        Ok(socket) => socket,
        Err(error) => return client.note_error(&error),
    };
    let (phase, memory) = (Mutex::new(Phase::Receiving), site.cache().memory());
    let stream = Watched {
        socket,
        client: &client,
        phase: &phase,
        budget: &memory.budget,
        watchdog: Watchdog::new(Some(idle_timeout)),
        unread: Bytes::new(),
    };
    if let Err(error) = converse(site, stream).await {
        client.note_error(&error);
    }
}

async fn converse(site: &impl Site, mut stream: Watched<'_>) -> io::Result<()> {
    let phase = stream.phase;
    let answer = |request| answer(site, phase, request);
    loop {
        if stream.unread.is_empty() {
            let Ok(first) = stream.read_u8().await else { return Ok(()) };
            stream.unread = vec![first].into();
        }
        let _buffers = site.cache().memory().overhead.charge(BUFFERS);
        site.cache().store().make_room_in_flight(Time::now());
        let mut http = Box::new(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .max_buf_size(LONGEST_HEAD)
                .max_header_size(LONGEST_HEAD)
                .half_close(true)
                .writev(true)
                .serve_connection(TokioIo::new(stream), service_fn(answer)),
        );
        tokio::select! {
            biased;
            ended = &mut http => return ended.map_err(io::Error::other),
            () = gone_idle(phase) => {}
        }
        let parts = http.into_parts();
        // A copy, because even an empty `read_buf` keeps hyper's buffer alive.
        stream = Watched { unread: Bytes::copy_from_slice(&parts.read_buf), ..parts.io.into_inner() };
    }
}

/// Resolves once the connection is worth parking.
async fn gone_idle(phase: &Mutex<Phase>) {
    loop {
        sleep(PARK_AFTER).await;
        if matches!(*phase.lock(), Phase::Idle { since } if Time::now().since(since) >= PARK_AFTER) {
            return;
        }
    }
}

async fn answer(
    site: &impl Site,
    phase: &Mutex<Phase>,
    request: Request<Incoming>,
) -> Result<Reply, Infallible> {
    let parkable = request.body().is_end_stream();
    *phase.lock() = Phase::Answering;
    let reply = site.answer(request).await;
    *phase.lock() = Phase::Sending { pages: reply.body().lease(), parkable };
    Ok(reply)
}

/// A socket that fails once its peer has been idle, or has stalled, for too long.
struct Watched<'a> {
    socket: Socket,
    client: &'a Client,
    phase: &'a Mutex<Phase>,
    budget: &'a Budget,
    watchdog: Watchdog,
    /// Read before hyper took the stream.
    unread: Bytes,
}

impl Watched<'_> {
    fn wait<T>(&mut self, waker: &mut Context, awaited: Awaited) -> Poll<io::Result<T>> {
        let verdict = ready!(self.watchdog.poll(waker, awaited, self.socket.bytes_moved(), self.budget));
        Poll::Ready(Err(self.client.close_for(verdict)))
    }
}

impl AsyncRead for Watched<'_> {
    fn poll_read(mut self: Pin<&mut Self>, waker: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let poll = match self.unread.len().min(into.remaining()) {
            0 => Pin::new(&mut self.socket).poll_read(waker, into),
            len => {
                into.put_slice(&self.unread.split_to(len));
                Poll::Ready(Ok(()))
            }
        };
        let mut phase = self.phase.lock();
        match (&poll, &*phase) {
            (Poll::Ready(_), Phase::Idle { .. }) => *phase = Phase::Receiving,
            (Poll::Pending, Phase::Receiving | Phase::Idle { .. }) => {
                return self.wait(waker, Awaited::Command);
            }
            _ => {}
        }
        poll
    }
}

impl AsyncWrite for Watched<'_> {
    fn poll_write(self: Pin<&mut Self>, waker: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(waker, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        waker: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let phase = self.phase.lock();
        let lend =
            |chunk: &[u8]| matches!(&*phase, Phase::Sending { pages: Some(pages), .. } if pages.lend(chunk));
        match self.socket.poll_send(waker, slices, lend) {
            Poll::Pending => self.wait(waker, Awaited::Peer),
            sent => sent,
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes once it has written all that it has, and it has a reply all at once.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        let mut phase = self.phase.lock();
        if let Phase::Sending { parkable, .. } = *phase {
            *phase = if parkable { Phase::Idle { since: Time::now() } } else { Phase::Receiving };
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, waker: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(waker)
    }
}
