//! Whether a worker should look for the next request instead of going to sleep.
//!
//! For a client that makes one request at a time, most of a round trip is the two wake-ups. Polling
//! saves one of them, and the cost of waking the other. It is waste for any other kind of traffic, so
//! a worker polls only while one connection alone keeps coming back within the window.

use std::time::{Duration, Instant};

/// However often polling fails, it is tried again after this many requests.
const LONGEST_PAUSE: u32 = 255;

pub struct BusyPoll {
    window: Duration,
    /// The connection that had the last pass to itself.
    last: Option<usize>,
    /// The end of the window that is open.
    until: Option<Instant>,
    /// How often the worker has looked in that window.
    looks: u32,
    /// How many requests go unpolled after a window in which none came, and how many of those are left.
    pause: u32,
    pause_left: u32,
}

impl BusyPoll {
    pub fn new(window: Duration) -> BusyPoll {
        BusyPoll { window, last: None, until: None, looks: 0, pause: 0, pause_left: 0 }
    }

    /// The clock is read only if it matters.
    #[inline]
    pub fn is_on(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.until.take_if(|until| *until <= now()).is_some() {
            self.back_off();
        }
        self.looks = self.looks.saturating_add(1);
        self.until.is_some()
    }

    /// Notes which connections a pass has served.
    #[inline]
    pub fn note_pass(&mut self, served: &[usize], now: impl FnOnce() -> Instant) {
        let alone = match served {
            [] => return,
            [id] => Some(*id),
            _ => None,
        };
        let is_back = std::mem::replace(&mut self.last, alone) == alone && alone.is_some();
        let now = (is_back && !self.window.is_zero()).then(now);
        match (self.until.take(), now) {
            (None, _) => {}
            (Some(until), Some(now)) if now <= until && self.looks > 1 => self.pause /= 2,
            // Others came instead, or another process has had the core. If the request was there at the
            // first look, that process was the client. In each case a sleeper would have done as well.
            _ => self.back_off(),
        }
        if let Some(now) = now {
            (self.until, self.looks) = ((self.pause_left == 0).then(|| now + self.window), 0);
            self.pause_left = self.pause_left.saturating_sub(1);
        }
    }

    fn back_off(&mut self) {
        self.pause = LONGEST_PAUSE.min(self.pause * 2 + 1);
        self.pause_left = self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_micros(50);

    /// How many of the requests, each from a connection after a gap in µs, were polled for.
    fn polled(window: Duration, requests: impl Iterator<Item = (usize, u64)>) -> usize {
        let (mut poll, mut now) = (BusyPoll::new(window), Instant::now());
        let was_polled_for = |&(id, gap): &(usize, u64)| {
            let was_on = poll.is_on(|| now);
            now += Duration::from_micros(gap);
            poll.is_on(|| now);
            poll.note_pass(&[id], || now);
            was_on
        };
        requests.filter(was_polled_for).count()
    }

    #[test]
    fn only_a_lone_client_that_comes_straight_back_is_polled_for() {
        assert_eq!(polled(WINDOW, (0..10_000).map(|_| (0, 20))), 9998);
        assert_eq!(polled(Duration::ZERO, (0..10_000).map(|_| (0, 20))), 0);
        assert_eq!(polled(WINDOW, (0..10_000).map(|n| (n % 2, 20))), 0);
        assert!(polled(WINDOW, (0..10_000).map(|_| (0, 60))) < 50);
        assert!(polled(WINDOW, (0..10_000).map(|n| (n / 2 % 8, 20))) < 50);
    }

    #[test]
    fn a_client_on_the_same_core_is_not_polled_for() {
        let (mut poll, now) = (BusyPoll::new(WINDOW), Instant::now());
        let was_polled_for = |_: &u32| {
            poll.note_pass(&[0], || now);
            poll.is_on(|| now)
        };
        assert!((0..10_000).filter(was_polled_for).count() < 50);
    }

    #[test]
    fn a_pause_between_pages_costs_little_of_the_next_page() {
        assert!(polled(WINDOW, (0..3000).map(|n| (0, if n % 30 == 0 { 5000 } else { 20 }))) > 2800);
    }
}
