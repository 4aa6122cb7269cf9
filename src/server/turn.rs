//! A connection's wait for a turn at receiving something large, and its hold on one.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::Sleep;

use crate::memory::{Memory, Turn};
use crate::net::{Client, Waiting};

#[derive(Default)]
pub enum TurnState {
    #[default]
    Unneeded,
    InLine(oneshot::Receiver<Turn>),
    Held(Turn, Pin<Box<Sleep>>),
}

impl TurnState {
    #[inline]
    pub fn waiting(&self) -> Waiting {
        match self {
            TurnState::Unneeded => Waiting::ForPeer,
            TurnState::InLine(_) => Waiting::ForTurn,
            TurnState::Held(..) => Waiting::WithTurn,
        }
    }

    /// Ready when the connection may read more of a command that needs up to `bytes`.
    pub fn poll_leave(&mut self, memory: &Memory, bytes: usize, waker: &mut task::Context<'_>) -> Poll<()> {
        if matches!(self, TurnState::Unneeded) && memory.clients_are_crowded() {
            *self = TurnState::InLine(memory.turns.ask(bytes));
        }
        if let TurnState::InLine(line) = self {
            let turn = ready!(Pin::new(line).poll(waker)).expect("the line outlives its connections");
            let timer =
                Box::pin(tokio::time::sleep(turn.patience_left(Duration::ZERO, false, Instant::now())));
            *self = TurnState::Held(turn, timer);
        }
        Poll::Ready(())
    }

    #[inline]
    pub fn shrink_to(&mut self, bytes: usize) {
        if let TurnState::Held(turn, _) = self {
            turn.shrink_to(bytes);
        }
    }

    #[inline]
    pub fn finish(&mut self) {
        if matches!(self, TurnState::Held(..))
            && let TurnState::Held(turn, _) = std::mem::take(self)
        {
            turn.finish();
        }
    }

    /// Fails if the peer has stalled for too long on a turn that others want. The connection asks this
    /// itself, having just tried its socket, so that a busy server never passes for a stalled peer.
    #[inline]
    pub fn check_stall(
        &mut self,
        client: &Client,
        trusted: bool,
        waker: &mut task::Context<'_>,
    ) -> io::Result<()> {
        let TurnState::Held(turn, timer) = self else { return Ok(()) };
        while timer.as_mut().poll(waker).is_ready() {
            let now = Instant::now();
            let left = turn.patience_left(client.stalled_for(), trusted, now);
            if left.is_zero() && turn.is_wanted() {
                if let TurnState::Held(turn, _) = std::mem::take(self) {
                    turn.forfeit();
                }
                client.note_stall_kick();
                return Err(io::Error::other("it stalled while others waited for memory"));
            }
            let pause = if left.is_zero() { turn.patience_left(Duration::ZERO, trusted, now) } else { left };
            timer.as_mut().reset((now + pause).into());
        }
        Ok(())
    }
}
