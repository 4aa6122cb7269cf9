//! Eviction policies: where a new record enters, and what happens to one at the eviction cursor.
//!
//! `lru` has two tiers. A record leaves probation for the main tier by being wanted twice, and the
//! miss that caused it to be written counts as once. So neither a scan nor a stream of keys that
//! are written and then read once can displace anything, and the latter has all free memory.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::ghost::{Ghost, Wanted};
use super::record::MAX_HITS;
use crate::store::shared::{Odometer, STAMPS_PER_TURNOVER, Stamp};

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
    /// Whether it has been read since it was written.
    pub fetched: bool,
    pub weight: usize,
    pub mean_weight: usize,
    /// Uniform bits, for rounding without bias.
    pub dice: u8,
}

impl Candidate {
    /// The hits that another turn costs, given how that grows with relative size.
    #[inline]
    fn rent(&self, growth: impl Fn(f32) -> f32) -> u8 {
        const LEAST: f32 = 0.1;
        let rent = growth(self.weight as f32 / self.mean_weight.max(1) as f32).max(LEAST);
        (rent + f32::from(self.dice) / 256.0) as u8
    }
}

/// Bytes that a shard may spend on a second turn in probation for records that were read only once.
/// They outlive unread ones that way, but cannot shorten the first turn of newer ones by much.
#[derive(Default)]
pub struct Allowance {
    spent: usize,
    most: usize,
}

impl Allowance {
    /// It holds a fifth of a shard, and regains a quarter of what passes the cursor.
    pub fn fit(&mut self, shard_weight: usize) {
        self.most = shard_weight / 5;
    }

    #[inline]
    fn grants(&mut self, candidate: &Candidate) -> bool {
        self.spent = self.spent.saturating_sub(candidate.weight / 4);
        let granted = candidate.fetched && candidate.standing.hits > 0 && self.spent <= self.most;
        self.spent += if granted { candidate.weight } else { 0 };
        granted
    }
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
        !self.counts_reads()
    }

    #[inline]
    pub(super) fn counts_reads(self) -> bool {
        matches!(self, Policy::Lru | Policy::Lfu)
    }

    /// Where a key enters that a read has just missed. `size` is relative to the mean.
    pub(super) fn admit(self, Wanted(ghost): Wanted, size: impl Fn() -> f32, balance: &Balance) -> Standing {
        // The larger it is, the sooner it must have come back.
        const TURNOVERS: f32 = 1.5;
        let proved =
            |ghost: Ghost| ghost.tier() == Tier::Main || balance.turnovers_since(ghost) * size() < TURNOVERS;
        match (self, ghost) {
            (Policy::Lru, Some(ghost)) if proved(ghost) => Standing { tier: Tier::Main, hits: 0 },
            (Policy::Lfu, Some(_)) => Standing { tier: Tier::Probation, hits: 1 },
            _ => Standing { tier: Tier::Probation, hits: (self == Policy::Lru).into() },
        }
    }

    /// Where a candidate goes next, or `None` to evict it.
    #[inline]
    pub(super) fn reprieve(self, candidate: &Candidate, allowance: &mut Allowance) -> Option<Standing> {
        let Standing { tier, hits } = candidate.standing;
        let pay = |rent: u8| Some(Standing { tier, hits: hits.checked_sub(rent)? });
        let earned = match (self, tier) {
            (Policy::Fifo | Policy::Ttl, _) => return None,
            (Policy::Lfu, _) if hits == 0 => None,
            (Policy::Lfu, _) => pay(candidate.rent(|size| size)),
            // The square root favours small items without giving up the bytes of large ones.
            (Policy::Lru, Tier::Main) => pay(candidate.rent(f32::sqrt).min(MAX_HITS)),
            // Hits that come in one burst say little, so none is carried over.
            (Policy::Lru, Tier::Probation) if hits > 1 && hits > candidate.rent(f32::sqrt).min(3) => {
                Some(Standing { tier: Tier::Main, hits: 0 })
            }
            (Policy::Lru, Tier::Probation) => {
                (allowance.grants(candidate) && hits == 1).then_some(Standing::default())
            }
        };
        earned.or(candidate.rewritten.then_some(candidate.standing))
    }
}

/// How `lru` divides memory between its tiers. Each miss that a slightly larger tier would have
/// saved moves the line by one item.
pub struct Balance {
    /// Probation's share, out of [`Balance::WHOLE`].
    probation: AtomicI64,
    /// Bytes evicted from each tier.
    pub evicted: [Odometer; 2],
}

impl Default for Balance {
    fn default() -> Self {
        Balance { probation: AtomicI64::new(Balance::WHOLE / 10), evicted: Default::default() }
    }
}

impl Balance {
    const WHOLE: i64 = 1 << 40;

    #[inline]
    pub fn clocks(&self) -> [Stamp; 2] {
        [self.evicted[0].read(), self.evicted[1].read()]
    }

    /// How much larger its tier would have had to be to keep it, as a part of all memory.
    fn turnovers_since(&self, ghost: Ghost) -> f32 {
        ghost.age(self.clocks()) as f32 / STAMPS_PER_TURNOVER as f32
    }

    /// A read missed a key that was evicted. `items` is how many the whole cache holds.
    pub fn regret(&self, ghost: Ghost, items: usize) {
        const NEAR: f32 = 0.1;
        const FAR: f32 = 0.75;
        let item = Balance::WHOLE / items.max(1) as i64;
        let step = match (ghost.tier(), self.turnovers_since(ghost)) {
            (Tier::Main, ..NEAR) => -item,
            (Tier::Probation, ..NEAR) => item,
            // A key written for a read that comes much later, such as a login, gives no nearer sign.
            (Tier::Probation, ..FAR) if ghost.was_never_wanted() => item / 2,
            _ => return,
        };
        let share = self.probation.load(Relaxed) + step;
        self.probation.store(share.clamp(Balance::WHOLE / 20, Balance::WHOLE * 4 / 5), Relaxed);
    }

    /// The tier to evict from, given the bytes in each.
    pub fn over_its_share(&self, [probation, main]: [usize; 2]) -> Tier {
        let share = self.probation.load(Relaxed) as f64 / Balance::WHOLE as f64;
        if probation as f64 >= share * (probation + main) as f64 { Tier::Probation } else { Tier::Main }
    }
}
