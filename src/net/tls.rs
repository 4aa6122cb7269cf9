//! TLS over a socket, with the memory that rustls takes charged to the budget.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;

use super::{Awaited, Client, Socket, Stream, Watchdog};
use crate::memory::{Charge, Claimant, Memory};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// What rustls keeps for a connection that is idle. An ordinary handshake fits in it too.
const SESSION_BYTES: usize = 9 << 10;
const ORDINARY_HANDSHAKE: u64 = 8 << 10;
/// The most that rustls gathers of an unfinished handshake, with the slack of a growing buffer.
const LONGEST_HANDSHAKE: usize = 96 << 10;
/// One record, as it arrives or once it is decrypted.
const RECORD: usize = 18 << 10;

pub struct Tls {
    pub(super) stream: TlsStream<Socket>,
    unsent_limit: usize,
    _session: Charge,
}

impl Tls {
    pub(super) fn has_plaintext(&self) -> bool {
        !self.stream.get_ref().1.wants_read()
    }

    pub(super) fn backlog(&self) -> usize {
        let unsent = if self.stream.get_ref().1.wants_write() { self.unsent_limit } else { 0 };
        RECORD + if self.has_plaintext() { RECORD } else { 0 } + unsent
    }

    pub(super) fn limit_unsent(&mut self, bytes: usize) {
        self.unsent_limit = bytes;
        self.stream.get_mut().1.set_buffer_limit(Some(bytes));
    }
}

/// A handshake that is longer than usual waits for a reservation, as an upload does. `make_room`
/// evicts items for whatever has just been charged.
pub async fn accept_tls(
    mut socket: Socket,
    config: Arc<ServerConfig>,
    client: &Client,
    (memory, claimant): (&Memory, &Claimant),
    make_room: impl Fn(),
) -> io::Result<Stream> {
    let session = memory.overhead.charge(SESSION_BYTES);
    make_room();
    socket.read_quota = ORDINARY_HANDSHAKE;
    let mut accept = TlsAcceptor::from(config).accept(socket);
    let handshake = async {
        let ordinary = poll_fn(|waker| match Pin::new(&mut accept).poll(waker) {
            Poll::Pending if accept.get_ref().is_some_and(Socket::has_used_its_quota) => Poll::Ready(None),
            progress => progress.map(Some),
        });
        if let Some(ended) = ordinary.await {
            return ended;
        }
        let _gathered = claimant.reserve(LONGEST_HANDSHAKE).await;
        make_room();
        accept.get_mut().into_iter().for_each(|socket| socket.read_quota = u64::MAX);
        let mut watchdog = Watchdog::new(None);
        poll_fn(|waker| {
            if let Poll::Ready(ended) = Pin::new(&mut accept).poll(waker) {
                return Poll::Ready(ended);
            }
            let moved = accept.get_ref().map_or(0, Socket::bytes_moved);
            let verdict = ready!(watchdog.poll(waker, Awaited::Peer, moved, &memory.budget));
            Poll::Ready(Err(client.close_for(verdict)))
        })
        .await
    };
    let mut stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, pin!(handshake)).await??;
    stream.get_mut().0.read_quota = u64::MAX;
    Ok(Stream::Tls(Box::new(Tls { stream, unsent_limit: 0, _session: session })))
}
