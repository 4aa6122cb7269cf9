//! Turns at receiving something large while memory is short.
//!
//! If every connection read a little, partial values would fill the clients' share and wait for
//! each other for ever. So a few at a time get the room to finish, and the rest wait unread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// How long a holder's peer may stall while others wait. It is quartered by each forfeited turn
/// and doubles with each that is finished, so only a crowd that stalls makes it short.
const LONGEST_PATIENCE: Duration = Duration::from_millis(500);
const MOST_HALVINGS: u32 = 4;

#[derive(Default)]
pub struct Turns {
    share: AtomicUsize,
    /// Bytes promised to the holders.
    promised: AtomicUsize,
    line: Mutex<Line>,
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<Request>,
    /// Turns go to each end by turns: nobody starves, and a newcomer need not outwait a crowd.
    newest_is_next: bool,
    halvings: u32,
}

struct Request {
    bytes: usize,
    asked: Instant,
    sender: oneshot::Sender<Turn>,
}

impl Turns {
    pub(super) fn set_share(&self, bytes: usize) {
        self.share.store(bytes, Relaxed);
    }

    #[inline]
    pub fn promised(&self) -> usize {
        self.promised.load(Relaxed)
    }

    /// Joins the line for room to gather `bytes`. Any size is admitted when no turn is out.
    pub fn ask(self: &Arc<Self>, bytes: usize) -> oneshot::Receiver<Turn> {
        let (sender, receiver) = oneshot::channel();
        self.line.lock().waiting.push_back(Request { bytes, asked: Instant::now(), sender });
        self.hand_out();
        receiver
    }

    fn hand_out(self: &Arc<Self>) {
        // Outside the lock, because a turn that cannot be delivered comes straight back here.
        while let Some(Request { bytes, asked, sender }) = self.next_that_fits() {
            let _ = sender.send(Turn { turns: self.clone(), bytes, asked });
        }
    }

    fn next_that_fits(&self) -> Option<Request> {
        let line = &mut *self.line.lock();
        loop {
            let at = if line.newest_is_next { line.waiting.len().checked_sub(1)? } else { 0 };
            let Request { bytes, sender, .. } = line.waiting.get(at)?;
            if sender.is_closed() {
                line.waiting.remove(at);
            } else if self.promised() == 0 || self.promised() + bytes <= self.share.load(Relaxed) {
                self.promised.fetch_add(*bytes, Relaxed);
                line.newest_is_next = !line.newest_is_next;
                return line.waiting.remove(at);
            } else {
                return None;
            }
        }
    }
}

/// The right to gather one large command although memory is short. It passes on when dropped.
pub struct Turn {
    turns: Arc<Turns>,
    bytes: usize,
    asked: Instant,
}

impl Turn {
    /// Gives back what the command has turned out not to need.
    pub fn shrink_to(&mut self, bytes: usize) {
        if bytes < self.bytes {
            self.turns.promised.fetch_sub(self.bytes - bytes, Relaxed);
            self.bytes = bytes;
            self.turns.hand_out();
        }
    }

    /// How much longer to wait for a peer that has been `stalled` so long. Patience is cut short only
    /// for one that is not `trusted`, and has had the longest patience, since it asked, to queue its bytes.
    pub fn patience_left(&self, stalled: Duration, trusted: bool, now: Instant) -> Duration {
        let patience = LONGEST_PATIENCE / if trusted { 1 } else { 1 << self.turns.line.lock().halvings };
        patience.saturating_sub(stalled).max((self.asked + LONGEST_PATIENCE).saturating_duration_since(now))
    }

    pub fn is_wanted(&self) -> bool {
        !self.turns.line.lock().waiting.is_empty()
    }

    pub fn finish(self) {
        let line = &mut *self.turns.line.lock();
        line.halvings = line.halvings.saturating_sub(1);
    }

    pub fn forfeit(self) {
        let line = &mut *self.turns.line.lock();
        line.halvings = MOST_HALVINGS.min(line.halvings + 2);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns(share: usize) -> Arc<Turns> {
        let turns = Arc::<Turns>::default();
        turns.set_share(share);
        turns
    }

    #[test]
    fn the_newest_and_the_oldest_alternate_and_those_who_left_are_skipped() {
        let turns = turns(10);
        let mut holder = turns.ask(99).try_recv().unwrap();
        let mut line: Vec<_> = (0..6).map(|number| (number, turns.ask(10))).collect();
        line.remove(4);
        let mut order = Vec::new();
        for _ in 0..5 {
            assert!(holder.is_wanted());
            drop(holder);
            let next = line.iter_mut().find_map(|(number, ask)| Some((*number, ask.try_recv().ok()?)));
            let (number, turn) = next.unwrap();
            order.push(number);
            holder = turn;
        }
        assert_eq!(order, [5, 0, 3, 1, 2]);
        drop(holder);
        assert_eq!(turns.promised(), 0);
    }

    #[test]
    fn room_that_is_given_back_goes_to_the_next() {
        let turns = turns(10);
        let mut holder = turns.ask(10).try_recv().unwrap();
        let mut next = turns.ask(6);
        holder.shrink_to(5);
        assert!(next.try_recv().is_err());
        holder.shrink_to(4);
        assert!(next.try_recv().is_ok());
    }

    #[test]
    fn patience_falls_with_forfeits_and_recovers() {
        let turns = turns(10);
        let turn = || turns.ask(1).try_recv().unwrap();
        let patience = |waited, trusted| {
            let turn = turn();
            turn.patience_left(Duration::ZERO, trusted, turn.asked + waited)
        };
        (0..100).for_each(|_| turn().forfeit());
        assert_eq!(patience(LONGEST_PATIENCE, false), LONGEST_PATIENCE / 16);
        assert_eq!(patience(LONGEST_PATIENCE, true), LONGEST_PATIENCE);
        assert_eq!(patience(Duration::ZERO, false), LONGEST_PATIENCE);
        (0..4).for_each(|_| turn().finish());
        assert_eq!(patience(LONGEST_PATIENCE, false), LONGEST_PATIENCE);
    }
}
