//! TLS over a socket, with the memory that rustls takes charged to the budget.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;

use super::records::{Position, Records};
use super::{Awaited, Client, Socket, Stream, Watchdog};
use crate::memory::{Charge, Claimant, Memory};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// What rustls keeps for a connection that is idle.
const SESSION_BYTES: usize = 9 << 10;
/// A handshake may send this much without a reservation. rustls holds it in a buffer as long as a record.
const ORDINARY_HANDSHAKE: u64 = 8 << 10;
/// The most that rustls gathers of an unfinished handshake, with the slack of a growing buffer.
const LONGEST_HANDSHAKE: usize = 96 << 10;
/// One record, as it arrives or once it is decrypted.
pub(super) const RECORD: usize = 16 << 10;

pub struct Tls {
    pub(super) stream: TlsStream<Records>,
    _session: Charge,
    /// Room for one record, which has to be read whole however little room is left.
    _set_aside: Charge,
}

impl Tls {
    pub(super) fn has_plaintext(&self) -> bool {
        !self.stream.get_ref().1.wants_read()
    }

    pub(super) fn backlog(&mut self) -> usize {
        let (records, session) = self.stream.get_mut();
        let unsent = session.wants_write().then(|| session.process_new_packets().ok()).flatten();
        let held = usize::from(records.position.is_inside_record()) + usize::from(self.has_plaintext());
        held * RECORD + unsent.map_or(0, |state| state.tls_bytes_to_write())
    }

    pub(super) fn poll_read(&mut self, waker: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        // Reading ahead saves system calls, but a caller that takes only one record is short of memory.
        self.stream.get_mut().0.one_at_a_time = into.remaining() <= RECORD;
        ready!(Pin::new(&mut self.stream).poll_read(waker, into))?;
        let (records, session) = self.stream.get_mut();
        if !records.position.is_inside_record() {
            // rustls shrinks its empty buffer only when it is about to read.
            _ = session.read_tls(&mut NothingYet);
        }
        Poll::Ready(Ok(()))
    }
}

struct NothingYet;

impl io::Read for NothingYet {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// A handshake that is longer than usual waits for a reservation, as an upload does. `make_room`
/// evicts items for whatever has just been charged.
pub async fn accept_tls(
    socket: Socket,
    config: Arc<ServerConfig>,
    client: &Client,
    (memory, claimant): (&Memory, &Claimant),
    make_room: impl Fn(),
) -> io::Result<Stream> {
    let (session, set_aside) = (memory.overhead.charge(SESSION_BYTES), memory.set_aside.charge(RECORD));
    let _handshake = memory.clients.charge(RECORD);
    make_room();
    let records =
        Records { socket, quota: ORDINARY_HANDSHAKE, one_at_a_time: false, position: Position::default() };
    let mut accept = TlsAcceptor::from(config).accept(records);
    let handshake = async {
        let ordinary = poll_fn(|waker| match Pin::new(&mut accept).poll(waker) {
            Poll::Pending if accept.get_ref().is_some_and(|records| records.quota == 0) => Poll::Ready(None),
            progress => progress.map(Some),
        });
        if let Some(ended) = ordinary.await {
            return ended;
        }
        let _gathered = claimant.reserve(LONGEST_HANDSHAKE).await;
        make_room();
        accept.get_mut().into_iter().for_each(|records| records.quota = u64::MAX);
        let mut watchdog = Watchdog::new(None);
        poll_fn(|waker| {
            if let Poll::Ready(ended) = Pin::new(&mut accept).poll(waker) {
                return Poll::Ready(ended);
            }
            let moved = accept.get_ref().map_or(0, |records| records.socket.bytes_moved());
            let verdict = ready!(watchdog.poll(waker, Awaited::Peer, moved, &memory.budget));
            Poll::Ready(Err(client.close_for(verdict)))
        })
        .await
    };
    let mut stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, pin!(handshake)).await??;
    stream.get_mut().0.quota = u64::MAX;
    Ok(Stream::Tls(Box::new(Tls { stream, _session: session, _set_aside: set_aside })))
}
