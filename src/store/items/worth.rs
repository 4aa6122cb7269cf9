//! What `lru` measures: the hits that each class of record earns, and the price that it must beat.
//!
//! Both are in hits for each turnover that a record of mean size is kept. A turnover is the time in
//! which as many bytes are evicted as the cache holds.

use super::policy::{Standing, Tier};
use super::record::MAX_HITS;

/// By [`Standing::class`].
pub type Worths = [f32; Standing::CLASSES];

/// Turnovers after which evidence counts half.
const HALF_LIFE: f32 = 2.0;
/// What a record that has been wanted twice is taken to be worth until there is evidence: enough to outlast
/// a scan, but too little to drive up the price if it turns out to be worth nothing.
const CREDIT: f32 = 4.0 * Price::LEAST;

/// A trial starts when a record passes the cursor, whether it is kept or not, and its key's next read
/// wins it. So a class that is always evicted is measured too.
pub struct Trials {
    running: [u32; Standing::CLASSES],
    won: [f32; Standing::CLASSES],
    /// The turnovers that trials have run for.
    waited: [f32; Standing::CLASSES],
    pub worths: Worths,
}

impl Default for Trials {
    fn default() -> Trials {
        let none = [0.0; Standing::CLASSES];
        let mut trials = Trials { running: [0; Standing::CLASSES], won: none, waited: none, worths: none };
        trials.pass_time(0.0);
        trials
    }
}

impl Trials {
    #[inline]
    pub fn start(&mut self, class: usize) {
        self.running[class] += 1;
    }

    #[inline]
    pub fn end(&mut self, class: usize, is_won: bool) {
        self.running[class] -= 1;
        self.won[class] += f32::from(is_won);
    }

    pub fn pass_time(&mut self, turnovers: f32) {
        let kept = (-turnovers / HALF_LIFE).exp2();
        for tier in Tier::ALL {
            for standing in (0..=MAX_HITS).map(|hits| Standing { tier, hits }) {
                let class = standing.class();
                self.won[class] *= kept;
                self.waited[class] = self.waited[class] * kept + self.running[class] as f32 * turnovers;
                let won = self.won[class] + if standing.is_proven() { CREDIT } else { 0.0 };
                self.worths[class] = won / (self.waited[class] + 1.0);
            }
        }
    }
}

/// It rises as records go round the main tier again and falls as records are evicted. So it settles where
/// the best of them go round and the copying stays in proportion to the evicting.
#[derive(Clone, Copy)]
pub struct Price(f32);

impl Default for Price {
    fn default() -> Price {
        Price(Price::LEAST)
    }
}

impl Price {
    /// A record that earns less is not worth moving, even if nothing else wants its place.
    const LEAST: f32 = 1.0 / 32.0;
    /// How many times it doubles if a whole cache goes round.
    const GAIN: f32 = 6.0;
    /// Bytes that may go round for each one evicted, usually and in a hurry.
    const USUAL_PACE: f32 = 1.0 / 3.0;
    const HURRIED_PACE: f32 = 2.0;

    /// What a record must be worth, given its size relative to the mean. Being large counts against it only
    /// as far as others want its place.
    #[inline]
    pub fn of(self, size: f32) -> f32 {
        (self.0 - Price::LEAST) * size + Price::LEAST * size.min(1.0)
    }

    pub fn follow(&mut self, kept: usize, evicted: usize, capacity: usize, worths: &Worths) {
        // If records are turned away that are worth twice the idle ones which the main tier still holds, then
        // it is going round too slowly to find those.
        let idle = worths[Standing { tier: Tier::Main, hits: 0 }.class()];
        let pace = if self.0 > 2.0 * idle { Price::HURRIED_PACE } else { Price::USUAL_PACE };
        let excess = (kept as f32 - evicted as f32 * pace) / capacity as f32;
        self.0 = (self.0 * (Price::GAIN * excess.min(1.0)).exp2()).max(Price::LEAST);
    }
}
