//! Eviction policies: where a new record enters, and what happens to one at the eviction cursor.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::ghost::Ghost;
use super::record::MAX_HITS;
use super::shared::{Odometer, STAMPS_PER_TURNOVER, Stamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Segmented and scan-resistant.
    #[default]
    Lru,
    /// The fewest hits per byte go first, with ageing.
    Lfu,
    /// The oldest write goes first.
    Fifo,
    /// Only expired items go.
    Ttl,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    /// New records. Policies with one queue keep everything here.
    #[default]
    Probation,
    /// Records that have proved useful.
    Main,
}

/// A place at the young end of a queue, and the hits that a record takes there.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub tier: Tier,
    pub hits: u8,
}

/// A live record at the eviction cursor.
pub struct Candidate {
    pub standing: Standing,
    pub rewritten: bool,
    pub weight: usize,
    pub mean_weight: usize,
    /// Uniform bits, for rounding without bias.
    pub dice: u8,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Policy::Lru => "lru",
            Policy::Lfu => "lfu",
            Policy::Fifo => "fifo",
            Policy::Ttl => "ttl",
        }
    }

    /// Giving a record its first token moves it, which `fifo` would take for a write and `ttl` may
    /// have no room for.
    #[inline]
    pub(super) fn always_writes_cas(self) -> bool {
        matches!(self, Policy::Fifo | Policy::Ttl)
    }

    #[inline]
    pub(super) fn uses_ghosts(self) -> bool {
        matches!(self, Policy::Lru | Policy::Lfu)
    }

    /// Where a key enters that was evicted not long ago.
    pub(super) fn readmit(self, ghost: Ghost, _balance: &Balance) -> Standing {
        match self {
            Policy::Lru => Standing { tier: Tier::Main, hits: ghost.hits() },
            _ => Standing { tier: Tier::Probation, hits: (ghost.hits() + 1).min(MAX_HITS) },
        }
    }

    /// Where a candidate goes next, or `None` to evict it.
    #[inline]
    pub(super) fn reprieve(self, candidate: &Candidate) -> Option<Standing> {
        let Standing { tier, hits } = candidate.standing;
        match self {
            Policy::Fifo | Policy::Ttl => None,
            _ if hits == 0 => candidate.rewritten.then_some(candidate.standing),
            Policy::Lru => Some(Standing { tier: Tier::Main, hits: hits.min(3) - 1 }),
            Policy::Lfu => {
                let rent = (candidate.weight * 256 / candidate.mean_weight.max(1)).max(32);
                let rent = (rent + usize::from(candidate.dice)) / 256;
                let hits = usize::from(hits).checked_sub(rent).or(candidate.rewritten.then_some(0))?;
                Some(Standing { tier, hits: hits as u8 })
            }
        }
    }
}

/// How `lru` divides memory between its tiers.
pub struct Balance {
    /// Probation's share, out of [`Balance::WHOLE`].
    probation: AtomicI64,
    /// Bytes evicted from each tier.
    pub evicted: [Odometer; 2],
}

impl Default for Balance {
    fn default() -> Self {
        Balance { probation: AtomicI64::new(Balance::WHOLE * 6 / 10), evicted: Default::default() }
    }
}

impl Balance {
    const WHOLE: i64 = 1 << 40;

    #[inline]
    pub fn clocks(&self) -> [Stamp; 2] {
        [self.evicted[0].read(), self.evicted[1].read()]
    }

    /// A read missed a key that a larger tier would have kept.
    pub fn regret(&self, ghost: Ghost, mean_weight: usize, limit: usize) {
        if u64::from(ghost.age(self.clocks())) > STAMPS_PER_TURNOVER / 2 {
            return;
        }
        let step = Balance::WHOLE / (limit / mean_weight.max(1)).max(1) as i64;
        let step = if ghost.tier() == Tier::Probation { step } else { -step };
        let share = self.probation.load(Relaxed) + step;
        self.probation.store(share.clamp(Balance::WHOLE / 20, Balance::WHOLE * 19 / 20), Relaxed);
    }

    /// The tier to evict from, given the bytes in each.
    pub fn over_its_share(&self, [probation, main]: [usize; 2]) -> Tier {
        let share = self.probation.load(Relaxed) as f64 / Balance::WHOLE as f64;
        if probation as f64 >= share * (probation + main) as f64 { Tier::Probation } else { Tier::Main }
    }
}
