//! Keeps a dead origin from being hammered, and notices quickly when it is back.

use std::time::{Duration, Instant};

/// It opens after this many outages in a row, if nothing has succeeded for [`PROBE_EVERY`] either.
const FAILURES_TO_OPEN: u32 = 5;
/// While it is open, one request is let through this often.
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Breaker {
    failures: u32,
    last_success: Option<Instant>,
    /// `Some` while open.
    next_probe: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Normal,
    Probe,
    Refused,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    pub fn admit(&mut self, now: Instant) -> Admission {
        match &mut self.next_probe {
            None => Admission::Normal,
            Some(next) if now < *next => Admission::Refused,
            Some(next) => {
                *next = now + PROBE_EVERY;
                Admission::Probe
            }
        }
    }

    /// The probe never reached the origin. A stream of such keys must not use up every probe.
    pub fn probe_again(&mut self, now: Instant) {
        self.next_probe = self.next_probe.map(|_| now);
    }

    /// The origin answered. Returns whether that closed the breaker.
    pub fn succeed(&mut self, now: Instant) -> bool {
        (self.failures, self.last_success) = (0, Some(now));
        self.next_probe.take().is_some()
    }

    /// Returns whether this outage opened the breaker.
    pub fn fail(&mut self, now: Instant) -> bool {
        self.failures = self.failures.saturating_add(1);
        let answers_others = self.last_success.is_some_and(|success| now < success + PROBE_EVERY);
        let opens = !self.is_open() && self.failures >= FAILURES_TO_OPEN && !answers_others;
        if opens {
            self.next_probe = Some(now + PROBE_EVERY);
        }
        opens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_probes_once_a_second_and_closes() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        assert_eq!(
            (0..6).map(|_| breaker.fail(start)).collect::<Vec<_>>(),
            [false, false, false, false, true, false]
        );
        assert_eq!(breaker.admit(start), Admission::Refused);
        assert_eq!(breaker.admit(start + PROBE_EVERY), Admission::Probe);
        assert_eq!(breaker.admit(start + PROBE_EVERY), Admission::Refused);
        assert!(breaker.succeed(start + PROBE_EVERY));
        assert_eq!(breaker.admit(start + PROBE_EVERY), Admission::Normal);
    }

    #[test]
    fn failures_beside_recent_successes_do_not_open_it() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        breaker.succeed(start);
        assert!((0..1000).all(|_| !breaker.fail(start + PROBE_EVERY / 2)));
    }
}
