//! From the models' misses to hit ratios.
//!
//! A sample's own hit ratio is far off whenever it has, or lacks, one of the hottest keys. Its misses are
//! spread over many keys, so only they are used, and only to correct the store's exact count.

use std::time::Duration;

use super::{ACTUAL, MULTIPLES};
use crate::clock::Time;

/// Reads before there is an estimate, and sampled ones too if memory has made any difference.
const FEWEST: u64 = 1000;
const FEWEST_SAMPLED: u64 = 256;
/// All counts are halved each hour, and whenever there are both this many reads and this many sampled.
const HALF_LIFE: Duration = Duration::from_secs(3600);
const MOST: u64 = 1 << 21;
const MOST_SAMPLED: u64 = 1 << 13;

#[derive(Clone, Copy, Default)]
pub struct Reads {
    pub hits: u64,
    pub misses: u64,
}

/// Recent reads.
#[derive(Default)]
pub struct Window {
    actual: Reads,
    /// Each sampled miss counts for all that it stands for.
    pub model_misses: [u64; MULTIPLES.len()],
    halves_at: Option<Time>,
}

impl Window {
    fn reads(&self) -> u64 {
        self.actual.hits + self.actual.misses
    }

    fn halve(&mut self) {
        self.actual = Reads { hits: self.actual.hits / 2, misses: self.actual.misses / 2 };
        self.model_misses = self.model_misses.map(|misses| misses / 2);
    }

    pub fn add(&mut self, reads: Reads, shift: u32, now: Option<Time>) {
        while let Some(now) = now
            && let due = *self.halves_at.get_or_insert_with(|| now.plus(HALF_LIFE))
            && due <= now
        {
            self.halves_at = Some(due.plus(HALF_LIFE));
            // A quiet store keeps enough to answer from.
            if self.reads() / 2 >= FEWEST.max(FEWEST_SAMPLED << shift) {
                self.halve();
            }
        }
        self.actual.hits += reads.hits;
        self.actual.misses += reads.misses;
        while self.reads() > MOST.max(MOST_SAMPLED << shift) {
            self.halve();
        }
    }

    pub fn hit_ratios(&self, shift: u32, memory_matters: bool) -> Option<[f64; MULTIPLES.len()]> {
        if self.reads() < FEWEST || (memory_matters && self.reads() >> shift < FEWEST_SAMPLED) {
            return None;
        }
        let (actual, modelled) = (self.actual.misses as f64, self.model_misses[ACTUAL] as f64);
        // The sample may have more or fewer keys than its share. A handful of misses cannot tell.
        let handful = (16u64 << shift) as f64;
        let scale = (actual + handful) / (modelled + handful);
        let mut ratios = self.model_misses.map(|misses| {
            (1.0 - (actual + (misses as f64 - modelled) * scale) / self.reads() as f64).clamp(0.0, 1.0)
        });
        // Noise must not say that more memory would do harm.
        (0..ACTUAL).rev().for_each(|model| ratios[model] = ratios[model].min(ratios[model + 1]));
        (ACTUAL + 1..ratios.len()).for_each(|model| ratios[model] = ratios[model].max(ratios[model - 1]));
        Some(ratios)
    }
}
