//! Bulk invalidation. A ban is recorded at once, honoured by every lookup, and swept up later.
//!
//! Bans are numbered, and each segment knows the last that was applied to it. They are looked up by
//! what they cover, so a check costs the same however many there are.

use std::hash::BuildHasher;

use foldhash::HashMap;

use super::record::Record;
use crate::store::routes::{RouteId, RouteTable};
use crate::store::scope::Scope;

/// Banned prefixes that a shard holds until they are swept up. Callers wait beyond this many.
const MOST_PREFIXES: usize = 4096;

/// For each scope, the number of its last ban, or zero.
#[derive(Default)]
pub struct Bans {
    latest: u64,
    /// Every segment has seen the bans up to this one.
    retired: u64,
    everything: u64,
    misrouted: u64,
    routes: HashMap<RouteId, u64>,
    /// By the hash of the prefix. A collision of all 64 bits would cost a miss.
    prefixes: HashMap<u64, u64>,
    /// The lengths of those prefixes, each with its last ban.
    lengths: Vec<(usize, u64)>,
}

impl Bans {
    #[inline]
    pub fn latest(&self) -> u64 {
        self.latest
    }

    /// Whether some segment may have yet to see one.
    #[inline]
    pub fn are_pending(&self) -> bool {
        self.retired < self.latest
    }

    pub fn are_full(&self) -> bool {
        self.prefixes.len() >= MOST_PREFIXES
    }

    pub fn add(&mut self, scope: &Scope) {
        self.latest += 1;
        match scope {
            Scope::Everything => {
                *self = Bans {
                    latest: self.latest,
                    everything: self.latest,
                    retired: self.retired,
                    ..Bans::default()
                }
            }
            Scope::Misrouted => self.misrouted = self.latest,
            Scope::Route(route) => _ = self.routes.insert(*route, self.latest),
            Scope::Prefix(prefix) => {
                self.prefixes.insert(self.hash(prefix), self.latest);
                self.lengths.retain(|&(length, _)| length != prefix.len());
                self.lengths.push((prefix.len(), self.latest));
            }
        }
    }

    #[inline]
    fn hash(&self, prefix: &[u8]) -> u64 {
        self.prefixes.hasher().hash_one(prefix)
    }

    /// The number of the last pending ban that covers a record, if there is one.
    #[inline]
    pub fn last_covering(&self, record: &Record, routes: &RouteTable) -> Option<u64> {
        let key = record.key();
        let mut last = self.everything.max(self.routes.get(&record.route()).copied().unwrap_or(0));
        for prefix in self.lengths.iter().filter_map(|&(length, _)| key.get(..length)) {
            last = last.max(self.prefixes.get(&self.hash(prefix)).copied().unwrap_or(0));
        }
        let origin = || record.routing().map_or(RouteId::NONE, |routing| routing.route);
        if self.misrouted > last.max(self.retired) && origin() != routes.origin_of(key) {
            last = self.misrouted;
        }
        (last > self.retired).then_some(last)
    }

    /// Forgets the bans that every segment has seen.
    pub fn retire(&mut self, applied: u64) {
        self.retired = applied;
        self.routes.retain(|_, number| *number > applied);
        self.prefixes.retain(|_, number| *number > applied);
        self.lengths.retain(|&(_, number)| number > applied);
    }
}
