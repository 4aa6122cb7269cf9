//! One HTTP connection under the cache port's rules: it tells the registry what it holds while its
//! peer stalls, and gives up its buffers while it is idle.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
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
use crate::net::{Client, Transport};

/// For a request's line and headers.
const LONGEST_HEAD: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// About what hyper holds for a connection: a buffer each way, and its state.
const BUFFERS: usize = 20 << 10;
/// A connection that has been idle this long keeps only its socket.
const PARK_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Phase {
    Receiving,
    /// Waiting for an origin is not stalling.
    Answering,
    /// `pages` of a value are kept alive. After a request with a body, hyper may still be skipping
    /// that body, so such a connection is not `parkable`.
    Sending {
        pages: usize,
        parkable: bool,
    },
    Idle {
        since: Time,
    },
}

struct Progress {
    client: Client,
    phase: Mutex<Phase>,
}

impl Progress {
    /// Resolves once the connection is worth parking.
    async fn gone_idle(&self) {
        loop {
            sleep(PARK_AFTER).await;
            match *self.phase.lock() {
                Phase::Idle { since } if Time::now().since(since) >= PARK_AFTER => return,
                // A long `wait` must not look like an idle client.
                Phase::Answering => self.client.note_read(0, Time::now()),
                _ => {}
            }
        }
    }
}

pub async fn serve(site: &impl Site, transport: Box<dyn Transport>, client: Client) -> io::Result<()> {
    let progress = Arc::new(Progress { client, phase: Mutex::new(Phase::Receiving) });
    let mut stream = Watched { transport, progress: progress.clone(), unread: Bytes::new() };
    let answer = |request| answer(site, &progress, request);
    loop {
        if stream.unread.is_empty() {
            let Ok(first) = stream.transport.read_u8().await else { return Ok(()) };
            stream.unread = vec![first].into();
        }
        let _buffers = site.cache().memory().clients.charge(BUFFERS);
        site.cache().store().make_room(0, Time::now());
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
            () = progress.gone_idle() => {}
        }
        let parts = http.into_parts();
        // A copy, because even an empty `read_buf` keeps hyper's buffer alive.
        stream = Watched { unread: Bytes::copy_from_slice(&parts.read_buf), ..parts.io.into_inner() };
    }
}

async fn answer(
    site: &impl Site,
    progress: &Progress,
    request: Request<Incoming>,
) -> Result<Reply, Infallible> {
    let parkable = request.body().is_end_stream();
    *progress.phase.lock() = Phase::Answering;
    progress.client.hold(0, 0);
    let reply = site.answer(request).await;
    *progress.phase.lock() = Phase::Sending { pages: reply.body().pages_held(), parkable };
    Ok(reply)
}

/// A stream that reports its traffic and its stalls.
struct Watched {
    transport: Box<dyn Transport>,
    progress: Arc<Progress>,
    /// Read before hyper took the stream.
    unread: Bytes,
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, waker: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        let poll = match self.unread.len().min(into.remaining()) {
            0 => Pin::new(&mut self.transport).poll_read(waker, into),
            len => {
                into.put_slice(&self.unread.split_to(len));
                Poll::Ready(Ok(()))
            }
        };
        let (client, mut phase) = (&self.progress.client, self.progress.phase.lock());
        if poll.is_ready() {
            client.note_read(into.filled().len() - before, Time::now());
        }
        match (&poll, *phase) {
            (Poll::Ready(_), Phase::Idle { .. }) => *phase = Phase::Receiving,
            (Poll::Pending, Phase::Receiving) => client.hold(BUFFERS, 0),
            _ => {}
        }
        poll
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, waker: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(waker, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        waker: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.transport).poll_write_vectored(waker, slices);
        match (&poll, *self.progress.phase.lock()) {
            (Poll::Ready(Ok(sent)), _) => self.progress.client.note_written(*sent, Time::now()),
            (Poll::Pending, Phase::Sending { pages, .. }) => self.progress.client.hold(BUFFERS, pages),
            _ => {}
        }
        poll
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes once it has written all that it has, and it has a reply all at once.
    fn poll_flush(mut self: Pin<&mut Self>, waker: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.transport).poll_flush(waker))?;
        let mut phase = self.progress.phase.lock();
        if let Phase::Sending { parkable, .. } = *phase {
            *phase = if parkable { Phase::Idle { since: Time::now() } } else { Phase::Receiving };
            self.progress.client.hold(0, 0);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, waker: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(waker)
    }
}
