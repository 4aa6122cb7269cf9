//! Dropping a group of keys in one step, with no list of them.
//!
//! A table of counters stands for all groups, by hash. A change adds one to its group's counter. An
//! entry remembers its groups' counters from before it was loaded, and lapses once they have moved.
//! Groups that share a counter only cost each other a load.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytemuck::{Pod, Zeroable};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::routes::{RouteId, Rules};
use crate::groups::{Group, MOST_GROUPINGS};
use crate::memory::{Charge, Memory, prefetch};

/// One counter for each of this many bytes of `-m`, so that the table takes a 64th of it at most.
const MEMORY_PER_COUNTER: usize = 256;
const MOST_COUNTERS: usize = 1 << 22;

/// An entry's counters, and their sum when its load began.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Version {
    counters: [u32; MOST_GROUPINGS],
    sum: u32,
}

/// It takes no memory until a route has groups.
#[derive(Default)]
pub struct Versions(OnceLock<(Box<[AtomicU32]>, Charge)>);

impl Versions {
    fn counters(&self, memory: &Memory) -> &[AtomicU32] {
        let make = || {
            let count = (memory.limit() / MEMORY_PER_COUNTER).clamp(1, MOST_COUNTERS);
            (
                (0..count).map(|_| AtomicU32::new(0)).collect(),
                memory.items.charge(count * size_of::<AtomicU32>()),
            )
        };
        &self.0.get_or_init(make).0
    }

    fn position(&self, route: RouteId, group: Group, memory: &Memory) -> u32 {
        (xxh3_64_with_seed(&group.0.to_le_bytes(), route.0.into()) % self.counters(memory).len() as u64)
            as u32
    }

    pub fn advance(&self, route: RouteId, group: Group, memory: &Memory) {
        self.counters(memory)[self.position(route, group, memory) as usize].fetch_add(1, SeqCst);
    }

    /// The version of a key as of now, if its route has groups.
    #[inline]
    pub fn of(&self, rules: &Rules, key: &[u8], memory: &Memory) -> Option<Version> {
        let groupings = rules.watch.as_ref()?.groupings.read();
        let mut positions = groupings
            .iter()
            .map(|grouping| self.position(rules.id, grouping.group_of_key(&rules.key, key), memory));
        let mut counters = [positions.next()?; MOST_GROUPINGS];
        counters[1..].iter_mut().zip(positions).for_each(|(counter, position)| *counter = position);
        Some(Version { counters, sum: self.sum(counters) })
    }

    #[inline]
    pub fn is_current(&self, version: Option<Version>) -> bool {
        version.is_none_or(|version| self.sum(version.counters) == version.sum)
    }

    /// Whether any route has groups.
    #[inline]
    pub fn are_in_use(&self) -> bool {
        self.0.get().is_some()
    }

    #[inline]
    pub fn prefetch(&self, version: Option<Version>) {
        if let Some((version, (counters, _))) = version.zip(self.0.get()) {
            version.counters.iter().for_each(|&position| prefetch(&counters[position as usize], 0));
        }
    }

    #[inline]
    fn sum(&self, positions: [u32; MOST_GROUPINGS]) -> u32 {
        let (counters, _) = self.0.get().expect("a version is made from the table");
        positions.iter().fold(0, |sum, &position| sum.wrapping_add(counters[position as usize].load(SeqCst)))
    }
}
