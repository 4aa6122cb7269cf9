//! What a shard remembers of the keys that it evicted: four bytes each, with no key.
//! It also remembers the last few misses, to tell a write that fills one from any other.
//!
//! ```text
//! fingerprint 16 | hit bits 3 | when 13
//! ```

use super::record::MAX_HITS;
use crate::memory::{Account, Charge, prefetch};
use crate::store::shared::{STAMPS_PER_TURNOVER, Stamp};

const WAYS: usize = 4;
const WHEN_BITS: u32 = 13;
const WHEN: u32 = (1 << WHEN_BITS) - 1;
/// Misses that may be waiting for their write.
const MISSES: usize = 2048;
/// Enough for a turnover, where items are large enough to pay for them.
const GHOSTS_PER_ITEM: usize = 2;
/// They take at most one part in this many of a shard's bytes.
const WEIGHT_PER_GHOST_BYTE: usize = 80;

/// A recent miss.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    /// Longer than a ghost's fingerprint, because a write that is mistaken for a fill loses its promise.
    check: u32,
    /// The hit bits that the key was evicted with, if that was less than a turnover before.
    pub ghost: Option<u8>,
}

pub struct Ghosts {
    /// Empty until the first miss.
    misses: Vec<Wanted>,
    sets: Vec<[u32; WAYS]>,
    charge: Charge,
}

/// Bits 36 to 51, which neither the index nor the choice of shard uses. Never zero.
#[inline]
fn fingerprint(hash: u64) -> u32 {
    u32::from((hash >> 36) as u16).max(1)
}

/// Never zero.
#[inline]
fn check(hash: u64) -> u32 {
    (hash >> 20) as u32 | 1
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

    /// `clock` counts the bytes evicted.
    #[inline]
    pub fn add(&mut self, hash: u64, hits: u8, clock: Stamp) {
        let set = self.set_of(hash);
        if let Some(set) = self.sets.get_mut(set) {
            // Newest first, so the oldest falls off the end unless there is a gap before it.
            let gap = set.iter().position(|&entry| entry == 0).unwrap_or(WAYS - 1);
            for way in (1..WAYS).rev() {
                set[way] = if way <= gap { set[way - 1] } else { set[way] };
            }
            set[0] = fingerprint(hash) << 16 | u32::from(hits) << WHEN_BITS | clock & WHEN;
        }
    }

    /// Notes a miss, and moves the key's ghost to where its write will look.
    #[inline]
    pub fn miss(&mut self, hash: u64, clock: Stamp) {
        let set = self.set_of(hash);
        let ghost = (self.sets.get_mut(set))
            .and_then(|set| set.iter_mut().find(|entry| **entry >> 16 == fingerprint(hash)))
            .map(std::mem::take)
            .filter(|&entry| clock.wrapping_sub(entry) & WHEN < STAMPS_PER_TURNOVER)
            .map(|entry| (entry >> WHEN_BITS) as u8 & MAX_HITS);
        if self.misses.is_empty() {
            self.misses = vec![Wanted::default(); MISSES];
        }
        let miss = &mut self.misses[hash as usize % MISSES];
        if miss.check != check(hash) || ghost.is_some() {
            *miss = Wanted { check: check(hash), ghost };
        }
    }

    /// Takes the recent miss that a write of this key fills, if there is one.
    #[inline]
    pub fn wanted(&mut self, hash: u64) -> Option<Wanted> {
        self.misses
            .get_mut(hash as usize % MISSES)
            .filter(|miss| miss.check == check(hash))
            .map(std::mem::take)
    }
}
