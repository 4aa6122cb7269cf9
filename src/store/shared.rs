//! What all shards of a store have in common.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::StoreOptions;
use super::items::{Policy, Price, Sample};
use super::routes::Rules;
use super::versions::{Version, Versions};
use crate::memory::{BLOCK, Memory};

/// Age, counted in bytes written to the whole store: [`STAMPS_PER_TURNOVER`] to each `-m`. The store's
/// own moves do not count.
pub type Stamp = u32;
pub const STAMPS_PER_TURNOVER: Stamp = 128;

/// Whether a write may take more memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Free,
    Exhausted,
}

pub struct Shared {
    pub options: StoreOptions,
    pub memory: Arc<Memory>,
    /// These two locks are taken after a shard's, and never together.
    pub sample: Mutex<Sample>,
    pub price: Mutex<Price>,
    pub evicted: Odometer,
    pub versions: Versions,
    written: Odometer,
    /// How far writes may pass the limit when nothing is evicted.
    overdraft: AtomicUsize,
}

impl Shared {
    pub fn new(options: StoreOptions) -> Shared {
        let memory = Memory::with_eviction(options.memory, options.policy != Policy::Ttl);
        Shared {
            sample: Mutex::new(Sample::new(options.policy, memory.limit(), &memory.items)),
            price: Mutex::default(),
            evicted: Odometer::default(),
            memory,
            versions: Versions::default(),
            written: Odometer::default(),
            overdraft: AtomicUsize::new(0),
            options,
        }
    }

    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let mut hasher = self.options.hasher.build_hasher();
        hasher.write(key);
        hasher.finish()
    }

    #[inline]
    pub fn stamp(&self) -> Stamp {
        self.written.read()
    }

    /// Other policies can always evict, so they let a write through and make room afterwards.
    #[inline]
    pub fn space(&self) -> Space {
        let refuses = self.options.policy == Policy::Ttl
            && self.memory.used() + BLOCK > self.memory.limit() + self.overdraft.load(Relaxed);
        if refuses { Space::Exhausted } else { Space::Free }
    }

    /// Garbage that is too thinly spread to free a block does not count against a write, up to a 32nd of
    /// the limit. So a delete makes room for a set.
    pub fn note_garbage(&self, bytes: usize) {
        self.overdraft.store(bytes.min(self.memory.limit() / 32), Relaxed);
    }

    #[inline]
    pub fn version_of(&self, rules: &Rules, key: &[u8]) -> Option<Version> {
        self.versions.of(rules, key, &self.memory)
    }

    pub fn note_written(&self, bytes: usize) {
        self.written.add(bytes, self.memory.limit());
    }
}

/// Counts bytes in stamps, with 24 bits of fraction. It wraps, so compare ages, never stamps.
#[derive(Default)]
pub struct Odometer(AtomicU64);

impl Odometer {
    #[inline]
    pub fn read(&self) -> Stamp {
        (self.0.load(Relaxed) >> 24) as Stamp
    }

    pub fn add(&self, bytes: usize, limit: usize) {
        self.0.fetch_add(((bytes as u64 * u64::from(STAMPS_PER_TURNOVER)) << 24) / limit as u64, Relaxed);
    }
}
