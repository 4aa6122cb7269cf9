//! Time as the store keeps it: 32 bits of monotonic ticks, so that a step of the wall clock
//! neither expires nor revives anything.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Eighths of a second fit 17 years of uptime in 32 bits.
const TICKS_PER_SECOND: u32 = 8;
const TICK_MILLIS: u32 = 1000 / TICKS_PER_SECOND;

/// On the wire, an expiry above 30 days is a Unix time.
const LONGEST_RELATIVE_EXPIRY: i64 = 30 * 24 * 60 * 60;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A moment since the process started. It rounds down, so nothing outlives its TTL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u32);

impl Time {
    pub const NEVER: Time = Time(u32::MAX);

    pub fn now() -> Time {
        Time::at(Instant::now())
    }

    #[inline]
    pub fn at(instant: Instant) -> Time {
        Time(0).plus(instant.saturating_duration_since(*START))
    }

    /// Whole seconds since the start.
    #[inline]
    pub fn seconds(self) -> u32 {
        self.0 / TICKS_PER_SECOND
    }

    #[inline]
    pub fn plus(self, span: Duration) -> Time {
        self.after(Ttl::of(span))
    }

    #[inline]
    pub fn after(self, ttl: Ttl) -> Time {
        Time(self.0.saturating_add(ttl.0))
    }

    pub fn minus_seconds(self, seconds: u32) -> Time {
        Time(self.0.saturating_sub(seconds.saturating_mul(TICKS_PER_SECOND)))
    }

    /// The span from `earlier` to this moment, or zero.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_millis(u64::from(self.0.saturating_sub(earlier.0)) * u64::from(TICK_MILLIS))
    }

    /// Seconds left until this moment, rounded up; `None` for [`Time::NEVER`].
    pub fn seconds_left(self, now: Time) -> Option<u32> {
        (self != Time::NEVER).then(|| self.0.saturating_sub(now.0).div_ceil(TICKS_PER_SECOND))
    }
}

/// How long something may live, in ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ttl(u32);

impl Ttl {
    pub const FOREVER: Ttl = Ttl(u32::MAX);
    pub const EXPIRED: Ttl = Ttl(0);

    #[inline]
    pub fn of(span: Duration) -> Ttl {
        let whole = span.as_secs().saturating_mul(TICKS_PER_SECOND.into());
        let ticks = whole.saturating_add((span.subsec_millis() / TICK_MILLIS).into());
        Ttl(ticks.try_into().unwrap_or(u32::MAX))
    }

    /// Reads memcached's expiry: 0 is never, a negative is past, and a large one is a Unix time.
    #[inline]
    pub fn from_wire(expiry: i64) -> Ttl {
        match expiry {
            0 => Ttl::FOREVER,
            ..0 => Ttl::EXPIRED,
            1..=LONGEST_RELATIVE_EXPIRY => Ttl(expiry as u32 * TICKS_PER_SECOND),
            _ => Ttl::of(Duration::from_secs(expiry as u64).saturating_sub(unix_time())),
        }
    }
}

/// The wall clock, for absolute expiries and reports only.
pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wire_expiries_follow_memcached() {
        let now = Time(800);
        let left = |expiry| now.after(Ttl::from_wire(expiry)).seconds_left(now);
        assert_eq!(left(0), None);
        assert_eq!(left(-1), Some(0));
        assert_eq!(left(2_592_000), Some(2_592_000));
        assert_eq!(left(2_592_001), Some(0));
        let absolute = left(unix_time().as_secs() as i64 + 100).unwrap();
        assert!((98..=100).contains(&absolute), "{absolute}");
    }
}
