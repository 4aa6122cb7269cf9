//! The most read keys, estimated from a sample so that a hit pays only for a countdown.

use std::cmp::Reverse;
use std::num::NonZero;

use itertools::Itertools;
use lru::LruCache;
use parking_lot::Mutex;

use crate::clock::Time;

/// On average, one read in this many is sampled.
const SAMPLE_EVERY: u32 = 128;
const TRACKED: NonZero<usize> = NonZero::new(1024).unwrap();
const SHOWN: usize = 20;
/// A count halves this often, so that the list shows what is hot now.
const HALF_LIFE_SECONDS: u32 = 60;

/// Samples, as of a period.
#[derive(Clone, Copy)]
struct Heat {
    samples: u64,
    period: u32,
}

impl Heat {
    fn at(self, period: u32) -> u64 {
        self.samples.unbounded_shr(period.saturating_sub(self.period))
    }
}

pub struct HotKeys(Mutex<LruCache<Box<[u8]>, Heat>>);

impl Default for HotKeys {
    fn default() -> Self {
        HotKeys(Mutex::new(LruCache::sparse(TRACKED)))
    }
}

impl HotKeys {
    /// Notes a read, and returns how many to let pass before the next. It never waits.
    #[cold]
    pub fn sample(&self, key: &[u8], now: Time) -> u32 {
        if let Some(mut keys) = self.0.try_lock() {
            let period = now.seconds() / HALF_LIFE_SECONDS;
            match keys.get_mut(key) {
                Some(heat) => *heat = Heat { samples: heat.at(period) + 1, period },
                None => _ = keys.put(key.into(), Heat { samples: 1, period }),
            }
        }
        // Random, or a regular pattern of reads could hide from the sample.
        fastrand::u32(..2 * SAMPLE_EVERY - 1)
    }

    /// The hottest keys, each with an estimate of its recent reads.
    pub fn hottest(&self, now: Time) -> Vec<(Box<[u8]>, u64)> {
        let (keys, period) = (self.0.lock(), now.seconds() / HALF_LIFE_SECONDS);
        let reads = keys.iter().map(|(key, heat)| (key, heat.at(period) * u64::from(SAMPLE_EVERY)));
        let hottest =
            reads.filter(|&(_, reads)| reads > 0).k_smallest_by_key(SHOWN, |&(_, reads)| Reverse(reads));
        hottest.map(|(key, reads)| (key.clone(), reads)).collect()
    }
}
