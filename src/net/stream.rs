//! What a client of the cache port arrives on: a socket, or TLS over one.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::Socket;
use super::tls::{RECORD, Tls};

pub enum Stream {
    Plain(Socket),
    Tls(Box<Tls>),
}

impl Stream {
    #[inline]
    pub fn socket(&self) -> &Socket {
        match self {
            Stream::Plain(socket) => socket,
            Stream::Tls(tls) => &tls.stream.get_ref().0.socket,
        }
    }

    /// About how much memory the stream itself holds in the middle of a command or a reply.
    #[inline]
    pub fn backlog(&mut self) -> usize {
        match self {
            Stream::Plain(_) => 0,
            Stream::Tls(tls) => tls.backlog(),
        }
    }

    /// The least that is worth reading. TLS would keep a whole record for the sake of its last byte.
    #[inline]
    pub fn least_read(&self) -> usize {
        if let Stream::Tls(_) = self { RECORD } else { 0 }
    }

    /// Whether a read may find something. It makes no system call.
    #[inline]
    pub fn poll_read_ready(&self, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Stream::Tls(tls) if tls.has_plaintext() => Poll::Ready(Ok(())),
            _ => self.socket().poll_read_ready(waker),
        }
    }

    #[inline]
    pub fn poll_read(&mut self, waker: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        ready!(match self {
            Stream::Plain(socket) => Pin::new(socket).poll_read(waker, &mut buffer),
            Stream::Tls(tls) => tls.poll_read(waker, &mut buffer),
        })?;
        Poll::Ready(Ok(buffer.filled().len()))
    }

    #[inline]
    pub fn poll_write(&mut self, waker: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match self {
            Stream::Plain(socket) => Pin::new(socket).poll_write(waker, bytes),
            Stream::Tls(tls) => Pin::new(&mut tls.stream).poll_write(waker, bytes),
        }
    }

    /// Sends a prefix of `slices`. Without TLS, those that `lend` agrees to go without a copy.
    pub fn poll_send(
        &mut self,
        waker: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        lend: impl Fn(&[u8]) -> bool,
    ) -> Poll<io::Result<usize>> {
        match self {
            Stream::Plain(socket) => socket.poll_send(waker, slices, lend),
            Stream::Tls(tls) => Pin::new(&mut tls.stream).poll_write_vectored(waker, slices),
        }
    }

    #[inline]
    pub fn poll_flush(&mut self, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Stream::Plain(_) => Poll::Ready(Ok(())),
            Stream::Tls(tls) => Pin::new(&mut tls.stream).poll_flush(waker),
        }
    }

    /// Bounds what TLS encrypts ahead of the socket.
    #[inline]
    pub fn limit_backlog(&mut self, bytes: usize) {
        if let Stream::Tls(tls) = self {
            tls.stream.get_mut().1.set_buffer_limit(Some(bytes));
        }
    }

    pub async fn shutdown(&mut self) -> io::Result<()> {
        match self {
            Stream::Plain(socket) => socket.shutdown().await,
            Stream::Tls(tls) => tls.stream.shutdown().await,
        }
    }
}
