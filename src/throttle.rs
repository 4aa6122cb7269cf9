//! Keeps a message that repeats from flooding the log.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Each line that is logged uses up this much of a throttle's allowance.
const INTERVAL: Duration = Duration::from_secs(5);

/// Lets one line through every five seconds, and counts those that it holds back.
#[derive(Debug, Default)]
pub struct Throttle {
    /// How far the allowance may be overdrawn.
    credit: Duration,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// When the lines that were logged so far are paid for.
    paid_at: Option<Instant>,
    held_back: u64,
}

/// How many lines were held back. It displays as the ending of the next line, or as nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldBack(u64);

impl Throttle {
    /// A throttle that lets `lines` through in a row after a quiet time.
    pub fn with_burst(lines: u32) -> Throttle {
        Throttle { credit: INTERVAL * lines.saturating_sub(1), ..Throttle::default() }
    }

    /// `Some` if the line should be logged now.
    pub fn admit(&self) -> Option<HeldBack> {
        self.admit_at(Instant::now())
    }

    fn admit_at(&self, now: Instant) -> Option<HeldBack> {
        let mut state = self.state.lock();
        let paid_at = state.paid_at.map_or(now, |paid_at| paid_at.max(now));
        if paid_at > now + self.credit {
            state.held_back += 1;
            return None;
        }
        state.paid_at = Some(paid_at + INTERVAL);
        Some(HeldBack(std::mem::take(&mut state.held_back)))
    }
}

impl fmt::Display for HeldBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { Ok(()) } else { write!(f, " (and {} more like it)", self.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_next_line_counts_the_rest() {
        let (throttle, start) = (Throttle::with_burst(3), Instant::now());
        assert_eq!((0..10).filter_map(|_| throttle.admit_at(start)).count(), 3);
        assert_eq!(throttle.admit_at(start + INTERVAL).unwrap().to_string(), " (and 7 more like it)");
        assert_eq!(throttle.admit_at(start + INTERVAL), None);
        assert_eq!((0..10).filter_map(|_| throttle.admit_at(start + 100 * INTERVAL)).count(), 3);
    }

    #[test]
    fn by_default_there_is_no_burst() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        assert_eq!(throttle.admit_at(start).unwrap().to_string(), "");
        assert_eq!(throttle.admit_at(start + INTERVAL / 2), None);
    }
}
