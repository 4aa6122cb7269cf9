//! What a shard remembers of the keys that it evicted: four bytes each, with no key.
//! It also remembers the last few misses, to tell a write that fills one from any other.
//!
//! ```text
//! fingerprint 16 | ever wanted 1 | tier 1 | when 14
//! ```

use super::policy::Tier;
use crate::memory::{Account, Charge, prefetch};
use crate::store::shared::Stamp;

const WAYS: usize = 4;
const WHEN: u32 = (1 << 14) - 1;
/// Misses that may be waiting for their write.
const MISSES: usize = 2048;
/// Ghosts for each item, where items are large enough to pay for them.
const GHOSTS_PER_ITEM: usize = 4;
/// They take at most one part in this many of a shard's bytes.
const WEIGHT_PER_GHOST_BYTE: usize = 80;

#[derive(Clone, Copy)]
pub struct Ghost(u32);

impl Ghost {
    pub fn was_never_wanted(self) -> bool {
        self.0 >> 15 & 1 == 0
    }

    pub fn tier(self) -> Tier {
        if self.0 >> 14 & 1 == 0 { Tier::Probation } else { Tier::Main }
    }

    /// Stamps since the eviction, by the clock of its tier.
    #[inline]
    pub fn age(self, clocks: [Stamp; 2]) -> Stamp {
        clocks[self.tier() as usize].wrapping_sub(self.0) & WHEN
    }
}

/// A recent miss, with the key's ghost if it had one.
pub struct Wanted(pub Option<Ghost>);

pub struct Ghosts {
    /// A fingerprint and a ghost each. Empty until the first miss.
    misses: Vec<[u32; 2]>,
    sets: Vec<[u32; WAYS]>,
    charge: Charge,
}

/// Bits 36 to 51, which neither the index nor the choice of shard uses. Never zero.
#[inline]
fn fingerprint(hash: u64) -> u32 {
    u32::from((hash >> 36) as u16).max(1)
}

impl Ghosts {
    pub fn new(account: &Account) -> Ghosts {
        Ghosts { misses: Vec::new(), sets: Vec::new(), charge: account.charge(0) }
    }

    /// Follows the shard's contents. A resize forgets everything, so it waits for a large change.
    pub fn fit(&mut self, items: usize, weight: usize) {
        let ghosts = (items * GHOSTS_PER_ITEM).min(weight / WEIGHT_PER_GHOST_BYTE / size_of::<u32>());
        let wanted = (ghosts / WAYS).max(64);
        if !(wanted / 2..=wanted * 2).contains(&self.sets.len()) {
            self.sets = vec![[0; WAYS]; wanted];
            self.charge.set(size_of_val(&*self.sets));
        }
    }

    #[inline]
    fn set_of(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.sets.len() as u64) >> 32) as usize
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        if let Some(set) = self.sets.get(self.set_of(hash)) {
            prefetch(set, 0);
        }
    }

    #[inline]
    pub fn add(&mut self, hash: u64, tier: Tier, ever_wanted: bool, clocks: [Stamp; 2]) {
        let set = self.set_of(hash);
        if let Some(set) = self.sets.get_mut(set) {
            // Newest first, so the oldest falls off the end unless there is a gap before it.
            let gap = set.iter().position(|&entry| entry == 0).unwrap_or(WAYS - 1);
            for way in (1..WAYS).rev() {
                set[way] = if way <= gap { set[way - 1] } else { set[way] };
            }
            let when = clocks[tier as usize] & WHEN;
            set[0] = fingerprint(hash) << 16 | u32::from(ever_wanted) << 15 | (tier as u32) << 14 | when;
        }
    }

    /// Notes a miss. Returns the key's ghost, the first time only.
    #[inline]
    pub fn miss(&mut self, hash: u64) -> Option<Ghost> {
        let set = self.set_of(hash);
        let entry = self
            .sets
            .get_mut(set)
            .and_then(|set| set.iter_mut().find(|entry| **entry >> 16 == fingerprint(hash)));
        let ghost = entry.map(std::mem::take);
        if self.misses.is_empty() {
            self.misses = vec![[0; 2]; MISSES];
        }
        let miss = &mut self.misses[hash as usize % MISSES];
        if miss[0] != fingerprint(hash) || ghost.is_some() {
            *miss = [fingerprint(hash), ghost.unwrap_or(0)];
        }
        ghost.map(Ghost)
    }

    /// Takes the recent miss that a write of this key fills, if there is one.
    #[inline]
    pub fn wanted(&mut self, hash: u64) -> Option<Wanted> {
        let miss = self.misses.get_mut(hash as usize % MISSES).filter(|miss| miss[0] == fingerprint(hash))?;
        let [_, ghost] = std::mem::take(miss);
        Some(Wanted((ghost != 0).then_some(Ghost(ghost))))
    }
}
