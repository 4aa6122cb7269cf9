//! How long a connection may go without progress.
//!
//! Each connection judges itself, just after it has tried its socket, and it counts the ticks of its own
//! timer instead of reading a clock. So a server that was stopped, or too busy to look, never takes its
//! own delay for the client's.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use crate::memory::Budget;

const TICK: Duration = Duration::from_millis(250);
/// A connection that holds memory and has moved no byte for this long is closed, if the memory is wanted.
const PEER_PATIENCE: Duration = Duration::from_secs(5);
/// An upload loses only its value, so it is given less time.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(1);
/// How long an upload waits in a queue that does not move. By then, a reader that had stalled in its way
/// has been closed.
const ROOM_PATIENCE: Duration = Duration::from_secs(10);

/// What a connection is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Awaited {
    /// The client's next command, or the rest of a small one.
    Command,
    /// The client, to read its replies or finish its handshake, while the connection holds memory.
    Peer,
    /// The rest of a value or a line whose memory is reserved.
    Upload,
    /// A reservation for one of those.
    Room,
    /// The server's own work, such as a load. That is never the client's fault.
    #[default]
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Close the connection: `idle_timeout` has passed.
    Idle,
    /// Close the connection: it has stalled, and its memory is wanted.
    Stalled,
    /// Throw the upload away, and keep the connection.
    DropUpload,
}

/// The rules, which are given the time.
#[derive(Default)]
struct Patience {
    idle_timeout: Option<Duration>,
    /// What was awaited at the last tick, and the bytes that had been moved.
    seen: (Awaited, u64),
    quiet_for: Duration,
}

impl Patience {
    /// How soon the next tick is due, if any is needed.
    #[inline]
    fn period(&self, awaited: Awaited) -> Option<Duration> {
        match awaited {
            Awaited::Command => self.idle_timeout.map(|timeout| TICK.max(timeout / 8)),
            Awaited::Server => None,
            _ => Some(TICK),
        }
    }

    fn tick(
        &mut self,
        span: Duration,
        now: (Awaited, u64),
        is_wanted: impl FnOnce() -> bool,
    ) -> Option<Verdict> {
        let is_quiet = std::mem::replace(&mut self.seen, now) == now;
        self.quiet_for = if is_quiet { self.quiet_for + span } else { Duration::ZERO };
        let (patience, verdict) = match now.0 {
            Awaited::Server => return None,
            Awaited::Room => return (self.quiet_for >= ROOM_PATIENCE).then_some(Verdict::DropUpload),
            _ if self.idle_timeout.is_some_and(|timeout| self.quiet_for >= timeout) => {
                return Some(Verdict::Idle);
            }
            Awaited::Command => return None,
            Awaited::Peer => (PEER_PATIENCE, Verdict::Stalled),
            Awaited::Upload => (UPLOAD_PATIENCE, Verdict::DropUpload),
        };
        (self.quiet_for >= patience && is_wanted()).then_some(verdict)
    }
}

pub struct Watchdog {
    patience: Patience,
    /// The next tick, and the time that it stands for.
    timer: Option<(Pin<Box<Sleep>>, Duration)>,
}

impl Watchdog {
    pub fn new(idle_timeout: Option<Duration>) -> Watchdog {
        Watchdog { patience: Patience { idle_timeout, ..Patience::default() }, timer: None }
    }

    /// Call this whenever the connection has to wait. `moved` counts the bytes of its socket, or the
    /// turns of the queue in which it waits for room. Each tick wakes the connection, so that it tries
    /// its socket again.
    #[inline]
    pub fn poll(
        &mut self,
        waker: &mut Context<'_>,
        awaited: Awaited,
        moved: u64,
        budget: &Budget,
    ) -> Poll<Verdict> {
        match self.patience.period(awaited) {
            Some(period) => self.poll_ticks(waker, period, (awaited, moved), budget),
            None => {
                self.patience.seen.0 = awaited;
                Poll::Pending
            }
        }
    }

    fn poll_ticks(
        &mut self,
        waker: &mut Context<'_>,
        period: Duration,
        now: (Awaited, u64),
        budget: &Budget,
    ) -> Poll<Verdict> {
        self.timer.take_if(|(_, span)| *span > period);
        let (timer, span) = self.timer.get_or_insert_with(|| (Box::pin(sleep(period)), period));
        loop {
            ready!(timer.as_mut().poll(waker));
            timer.as_mut().reset(Instant::now() + period);
            if let Some(verdict) =
                self.patience.tick(std::mem::replace(span, period), now, || budget.is_wanted())
            {
                return Poll::Ready(verdict);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on a connection that makes no progress, and how long it takes to come.
    fn fate(awaited: Awaited, wanted: bool, idle_seconds: Option<u64>) -> Option<(Verdict, f32)> {
        let mut patience =
            Patience { idle_timeout: idle_seconds.map(Duration::from_secs), ..Patience::default() };
        (0..1000)
            .find_map(|n| Some((patience.tick(TICK, (awaited, 7), || wanted)?, (TICK * n).as_secs_f32())))
    }

    #[test]
    fn a_stall_costs_something_only_if_the_memory_is_wanted() {
        assert_eq!(fate(Awaited::Peer, true, None), Some((Verdict::Stalled, 5.0)));
        assert_eq!(fate(Awaited::Upload, true, None), Some((Verdict::DropUpload, 1.0)));
        assert_eq!(fate(Awaited::Room, true, None), Some((Verdict::DropUpload, 10.0)));
        assert_eq!(fate(Awaited::Peer, false, None), None);
        assert_eq!(fate(Awaited::Upload, false, None), None);
        assert_eq!(fate(Awaited::Command, true, None), None);
    }

    #[test]
    fn waiting_for_the_server_is_not_idling() {
        assert_eq!(fate(Awaited::Command, false, Some(2)), Some((Verdict::Idle, 2.0)));
        assert_eq!(fate(Awaited::Peer, false, Some(2)), Some((Verdict::Idle, 2.0)));
        assert_eq!(fate(Awaited::Server, true, Some(2)), None);
        assert_eq!(fate(Awaited::Room, true, Some(2)), Some((Verdict::DropUpload, 10.0)));
    }

    #[test]
    fn one_byte_now_and_then_is_progress() {
        let mut patience = Patience::default();
        assert!((0..1000).all(|n| patience.tick(TICK, (Awaited::Peer, n / 19), || true).is_none()));
    }
}
