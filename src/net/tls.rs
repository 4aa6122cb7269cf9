//! TLS over any transport, with the memory that rustls takes charged to the budget.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;

use super::{Client, Transport};
use crate::memory::{Charge, Memory};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// What rustls keeps for a connection that is idle. An ordinary handshake fits in it too.
const SESSION_BYTES: usize = 9 << 10;
const ORDINARY_HANDSHAKE: usize = 8 << 10;
/// rustls's limit on records that wait to be sent.
const SEND_BUFFER: usize = 64 << 10;
/// A record as it arrived, and another decrypted.
const RECEIVE_BUFFERS: usize = 36 << 10;

/// rustls gathers up to 64 KiB of an unfinished handshake. What passes the ordinary is charged to
/// the clients, and refused while they are crowded.
pub async fn accept_tls(
    plain: Box<dyn Transport>,
    config: Arc<ServerConfig>,
    client: &Client,
    memory: &Memory,
) -> io::Result<Box<dyn Transport>> {
    let metered = Metered { plain, received: 0, _session: memory.items.charge(SESSION_BYTES) };
    let mut accept = TlsAcceptor::from(config).accept(metered);
    let mut gathered = memory.clients.charge(0);
    let handshake = poll_fn(|waker| {
        let progress = Pin::new(&mut accept).poll(waker);
        let received = accept.get_ref().filter(|_| progress.is_pending()).map_or(0, |io| io.received);
        gathered.set(received.saturating_sub(ORDINARY_HANDSHAKE));
        if gathered.bytes() > 0 && memory.clients_are_crowded() {
            client.note_stall_kick();
            return Poll::Ready(Err(io::Error::other("no memory is free for so long a TLS handshake")));
        }
        client.hold(gathered.bytes(), 0);
        progress
    });
    Ok(Box::new(tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await??))
}

impl Transport for TlsStream<Metered> {
    fn acknowledge(&self) {
        self.get_ref().0.plain.acknowledge();
    }

    fn backlog(&self) -> usize {
        RECEIVE_BUFFERS + if self.get_ref().1.wants_write() { SEND_BUFFER } else { 0 }
    }
}

/// The stream under a TLS session. It counts what it reads.
struct Metered {
    plain: Box<dyn Transport>,
    received: usize,
    _session: Charge,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.plain).poll_read(waker, buffer))?;
        self.received = self.received.saturating_add(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.plain).poll_write(waker, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.plain).poll_write_vectored(waker, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.plain.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.plain).poll_flush(waker)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.plain).poll_shutdown(waker)
    }
}
