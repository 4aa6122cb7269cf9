//! Keeps a route whose loads fail from hammering its origin, and notices quickly when they work again.

use std::time::{Duration, Instant};

/// It opens after this many outages in a row, if nothing has succeeded for [`TRIAL_EVERY`] either.
const FAILURES_TO_OPEN: u32 = 5;
/// While it is open, one request is let through this often.
const TRIAL_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Breaker {
    failures: u32,
    last_success: Option<Instant>,
    /// `Some` while open.
    next_trial: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Normal,
    Trial,
    Refused,
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.next_trial.is_some()
    }

    /// Whether a request would be refused now.
    pub fn refuses(&self, now: Instant) -> bool {
        self.next_trial.is_some_and(|next| now < next)
    }

    pub fn admit(&mut self, now: Instant) -> Admission {
        match &mut self.next_trial {
            None => Admission::Normal,
            Some(next) if now < *next => Admission::Refused,
            Some(next) => {
                *next = now + TRIAL_EVERY;
                Admission::Trial
            }
        }
    }

    /// The trial never reached the origin. A stream of such keys must not use up every trial.
    pub fn allow_trial(&mut self, now: Instant) {
        self.next_trial = self.next_trial.map(|_| now);
    }

    /// The origin answered a load.
    pub fn succeed(&mut self, now: Instant) {
        self.close();
        self.last_success = Some(now);
    }

    pub fn close(&mut self) {
        (self.failures, self.next_trial) = (0, None);
    }

    /// Whether loads have just been answered, so that a failure is the trouble of some keys only.
    pub fn answers_others(&self, now: Instant) -> bool {
        self.last_success.is_some_and(|success| now < success + TRIAL_EVERY)
    }

    /// Returns whether this outage opened the breaker.
    pub fn fail(&mut self, now: Instant) -> bool {
        self.failures = self.failures.saturating_add(1);
        let opens = !self.is_open() && self.failures >= FAILURES_TO_OPEN && !self.answers_others(now);
        if opens {
            self.next_trial = Some(now + TRIAL_EVERY);
        }
        opens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_tries_once_a_second_and_closes() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        assert_eq!(
            (0..6).map(|_| breaker.fail(start)).collect::<Vec<_>>(),
            [false, false, false, false, true, false]
        );
        assert_eq!(breaker.admit(start), Admission::Refused);
        assert_eq!(breaker.admit(start + TRIAL_EVERY), Admission::Trial);
        assert_eq!(breaker.admit(start + TRIAL_EVERY), Admission::Refused);
        breaker.succeed(start + TRIAL_EVERY);
        assert_eq!(breaker.admit(start + TRIAL_EVERY), Admission::Normal);
    }

    #[test]
    fn failures_beside_recent_successes_do_not_open_it() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        breaker.succeed(start);
        assert!((0..1000).all(|_| !breaker.fail(start + TRIAL_EVERY / 2)));
    }
}
