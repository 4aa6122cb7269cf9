//! A connected TCP or Unix socket, which counts the bytes that it moves.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::splice;

pub struct Socket {
    kind: Kind,
    moved: u64,
}

pub(super) enum Kind {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// tokio's two streams have the same methods, but no trait in common.
macro_rules! either {
    ($kind:expr, $stream:ident => $call:expr) => {
        match $kind {
            Kind::Tcp($stream) => $call,
            Kind::Unix($stream) => $call,
        }
    };
}

impl Socket {
    pub(super) fn new(kind: Kind) -> Socket {
        Socket { kind, moved: 0 }
    }

    #[inline]
    pub fn bytes_moved(&self) -> u64 {
        self.moved
    }

    /// Acknowledges what has been read, now that no reply will. A client with Nagle's algorithm
    /// on, such as pymemcache, would otherwise hold its next command back for 40 ms.
    pub fn acknowledge(&self) {
        #[cfg(target_os = "linux")]
        if let Kind::Tcp(stream) = &self.kind {
            let _ = SockRef::from(stream).set_tcp_quickack(true);
        }
    }

    #[inline]
    pub(super) fn poll_read_ready(&self, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(&self.kind, stream => stream.poll_read_ready(waker))
    }

    /// Sends a prefix of `slices`. Those that `lend` agrees to go by reference, where the system can.
    pub fn poll_send(
        &mut self,
        waker: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        lend: impl Fn(&[u8]) -> bool,
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(waker, |socket| splice::send(&socket, slices, &lend))
    }

    /// Tries `write` even if the socket was full last time. The kernel reports room only once a third of
    /// its buffer has drained, which a slow but steady reader can take many seconds to do.
    #[inline]
    fn poll_write_with(
        &mut self,
        waker: &mut Context<'_>,
        write: impl Fn(SockRef<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let write = || write(either!(&self.kind, stream => SockRef::from(stream)));
        let mut written = write();
        while written.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            ready!(either!(&self.kind, stream => stream.poll_write_ready(waker)))?;
            written = either!(&self.kind, stream => stream.try_io(Interest::WRITABLE, write));
        }
        Poll::Ready(written.inspect(|&bytes| self.moved += bytes as u64))
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(either!(&mut self.kind, stream => Pin::new(stream).poll_read(waker, buffer)))?;
        self.moved += (buffer.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(waker, |socket| socket.send(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(waker, |socket| socket.send_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(either!(&self.kind, stream => SockRef::from(stream).shutdown(Shutdown::Write)))
    }
}
