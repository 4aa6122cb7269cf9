//! Eviction policies: where a new record enters, and what happens to one at the eviction cursor.
//!
//! `lru` assumes nothing about which records will be read again. It sorts them into classes, by their
//! tier and by when they were read, and keeps one if its class is measured to earn more hits per byte
//! than the price of memory. `worth.rs` has the measuring and the price.

use super::record::{AfterRead, MAX_HITS};
use super::worth::{Price, Worths};
use crate::store::shared::{STAMPS_PER_TURNOVER, Stamp};

/// How long `lru` keeps a write that may be the only copy. The documents promise a third of a turnover,
/// and the rest covers the clock's coarseness and the headers that a client does not count.
pub const PROMISE: Stamp = STAMPS_PER_TURNOVER * 3 / 8;
/// Probation is evicted from only while it holds one part in this many.
const PROBATION_PARTS: usize = 10;

/// Under `lru`, a record's hit bits say in which of its last three turns it was read.
const THIS_TURN: u8 = 0b001;
const LAST_TURN: u8 = 0b010;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// What is least likely to be read again, for its size, goes first.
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
    /// New records that can be loaded again. Policies with one queue keep everything here.
    #[default]
    Probation,
    /// New records that may be the only copy. They stay for at least [`PROMISE`].
    Promised,
    /// Records that have been judged worth another turn.
    Main,
}

impl Tier {
    pub const ALL: [Tier; 3] = [Tier::Probation, Tier::Promised, Tier::Main];

    /// The tier to evict from, given the bytes in each and the age of its oldest record, if it has any.
    pub fn to_evict(weights: [usize; 3], ages: [Option<Stamp>; 3]) -> Tier {
        let [probation, promised, main] = ages;
        let is_over_share = weights[Tier::Probation as usize] * PROBATION_PARTS >= weights.iter().sum();
        match (probation.filter(|_| is_over_share), promised.filter(|&age| age >= PROMISE)) {
            (probation, promised) if promised > probation => Tier::Promised,
            (Some(_), _) => Tier::Probation,
            _ if main.is_some() => Tier::Main,
            _ if probation.is_some() => Tier::Probation,
            // Reserves or buffers have left too little memory for the promise, and the limit wins.
            _ => Tier::Promised,
        }
    }
}

/// A place at the young end of a queue, and the hit bits that a record takes there.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub tier: Tier,
    pub hits: u8,
}

impl Standing {
    pub const CLASSES: usize = Tier::ALL.len() * (MAX_HITS as usize + 1);
    /// Of a record that a client has overwritten, under `lru`.
    pub const OVERWRITTEN: Standing = Standing { tier: Tier::Promised, hits: LAST_TURN };

    #[inline]
    pub fn class(self) -> usize {
        self.tier as usize * (usize::from(MAX_HITS) + 1) + usize::from(self.hits & MAX_HITS)
    }

    /// Whether it has been wanted more than once, which earns it a turn until its class has been measured.
    pub fn is_proven(self) -> bool {
        self.tier == Tier::Main || self.hits > THIS_TURN
    }

    /// Its hit bits at the start of its next turn, under `lru`.
    #[inline]
    pub fn aged(self) -> u8 {
        self.hits << 1 & MAX_HITS
    }
}

/// A time of writing, in steps of half a [`PROMISE`]. A record that is overwritten in place is newer than
/// its position says, so under `lru` its hit bits hold this instead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(pub u8);

impl Epoch {
    /// Multiplying, unlike dividing, leaves no jump where the stamp wraps.
    #[inline]
    pub fn of(stamp: Stamp) -> Epoch {
        const SHIFT: u32 = Stamp::BITS - MAX_HITS.count_ones();
        Epoch((stamp.wrapping_mul((1 << SHIFT) / (PROMISE / 2)) >> SHIFT) as u8)
    }

    /// It wraps, so a much older one may seem recent. That only costs memory for a while.
    #[inline]
    fn may_be_promised(self, now: Epoch) -> bool {
        now.0.wrapping_sub(self.0) & MAX_HITS <= 2
    }
}

/// Why a key that has no record is being written.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// Whether there may be no other copy.
    pub is_promised: bool,
    /// The hit bits that it left with, if it was missed within a turnover of being evicted.
    pub ghost: Option<u8>,
}

/// A live record at the eviction cursor.
pub struct Candidate {
    pub standing: Standing,
    /// Whether it has been overwritten in place so lately that it is owed another turn.
    pub is_owed: bool,
    pub weight: usize,
    /// Uniform bits, for rounding without bias.
    pub dice: u8,
}

/// What candidates are held against.
pub struct Terms<'a> {
    pub worths: &'a Worths,
    pub price: Price,
    pub mean_weight: f32,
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

    /// A record's hit bits once it has been read again.
    #[inline]
    pub(super) fn read(self, hits: u8) -> u8 {
        match self {
            // With nothing else to go by, a second read says as much as one in an earlier turn.
            Policy::Lru if hits == THIS_TURN => THIS_TURN | LAST_TURN,
            Policy::Lru => hits | THIS_TURN,
            _ => (hits + 1).min(MAX_HITS),
        }
    }

    pub(super) fn after_read(self) -> AfterRead {
        AfterRead::new(
            |hits, rewritten| if rewritten && self == Policy::Lru { hits } else { self.read(hits) },
        )
    }

    #[inline]
    pub(super) fn admit(self, Arrival { is_promised, ghost }: Arrival) -> Standing {
        let (tier, hits) = match (self, ghost) {
            (Policy::Lru, _) if is_promised => (Tier::Promised, ghost.map_or(0, |hits| hits | LAST_TURN)),
            (Policy::Lru, Some(hits)) => (Tier::Main, hits | LAST_TURN),
            (Policy::Lfu, Some(_)) => (Tier::Probation, 1),
            _ => (Tier::Probation, 0),
        };
        Standing { tier, hits }
    }

    /// The standing of a record that was overwritten in place, and whether it is owed another turn.
    #[inline]
    pub(super) fn rewritten(self, stored: Standing, fetched: bool, now: Epoch) -> (Standing, bool) {
        if self != Policy::Lru {
            return (stored, true);
        }
        let hits = Standing::OVERWRITTEN.hits | if fetched { THIS_TURN } else { 0 };
        (Standing { hits, ..Standing::OVERWRITTEN }, Epoch(stored.hits).may_be_promised(now))
    }

    /// Where a candidate goes next, or `None` to evict it.
    #[inline]
    pub(super) fn reprieve(self, candidate: &Candidate, terms: &Terms<'_>) -> Option<Standing> {
        let &Candidate { standing, is_owed, weight, dice } = candidate;
        let size = || weight as f32 / terms.mean_weight;
        match self {
            Policy::Fifo | Policy::Ttl => None,
            Policy::Lru if is_owed => Some(standing),
            Policy::Lru => (terms.worths[standing.class()] > terms.price.of(size()))
                .then(|| Standing { tier: Tier::Main, hits: standing.aged() }),
            Policy::Lfu => {
                // Even the smallest must age.
                const LEAST_RENT: f32 = 0.1;
                let rent = (size().max(LEAST_RENT) + f32::from(dice) / 256.0) as u8;
                let left = standing.hits.checked_sub(rent).filter(|_| standing.hits > 0);
                left.map(|hits| Standing { hits, ..standing }).or(is_owed.then_some(standing))
            }
        }
    }
}
