//! Learning a dictionary for each family of keys, and learning it again as the values drift.

use std::hash::BuildHasher;
use std::num::NonZero;

use foldhash::HashMap;
use itertools::Itertools;
use lru::LruCache;

use crate::memory::{Account, Memory};
use crate::store::codec::{DICTIONARY_SIZE, Dictionary, ENCODER_BYTES, Encoder, Encoding, is_worth_it};
use crate::store::routes::{RouteId, RouteTable};
use crate::store::scope::Scope;
use crate::store::shape::shapes_of;
use crate::store::shared::{STAMPS_PER_TURNOVER, Stamp};

/// The bytes of values after which a family is worth a dictionary, and after which it tries a new one.
const COMMON_AFTER: usize = 2 * DICTIONARY_SIZE;
const RELEARN_AFTER: usize = 4 << 20;
/// Families whose bytes are being counted.
const MOST_COUNTED: NonZero<usize> = NonZero::new(1024).unwrap();
/// Learners take at most one part in this many of memory, apart from candidates on trial.
const MEMORY_PARTS: usize = 8;

enum Stage {
    Sampling(Dictionary),
    /// The sizes so far: raw, as they are compressed today, and with the candidate.
    Trying {
        candidate: Encoding,
        raw: usize,
        today: usize,
        with_candidate: usize,
    },
    Resting {
        bytes_left: usize,
        values_shrink: bool,
    },
}

pub struct Learner {
    route: RouteId,
    prefix: Box<[u8]>,
    pub encoding: Option<Encoding>,
    stage: Stage,
    last_seen: Stamp,
}

impl Learner {
    /// Learns from a value. Returns whether it is worth trying to compress.
    pub fn study(&mut self, value: &[u8], encoder: &mut Encoder, account: &Account) -> bool {
        let placeholder = Stage::Resting { bytes_left: 0, values_shrink: true };
        self.stage = match std::mem::replace(&mut self.stage, placeholder) {
            Stage::Sampling(dictionary) if dictionary.is_full() => Stage::Trying {
                candidate: Encoding::new(dictionary, account),
                raw: 0,
                today: 0,
                with_candidate: 0,
            },
            Stage::Sampling(mut dictionary) => {
                dictionary.learn(value);
                Stage::Sampling(dictionary)
            }
            Stage::Trying { candidate, raw, today, with_candidate } if raw >= DICTIONARY_SIZE => {
                if is_worth_it(with_candidate, today.min(raw)) {
                    self.encoding = Some(candidate);
                }
                Stage::Resting {
                    bytes_left: RELEARN_AFTER,
                    values_shrink: is_worth_it(with_candidate.min(today), raw),
                }
            }
            Stage::Trying { candidate, raw, today, with_candidate } => Stage::Trying {
                raw: raw + value.len(),
                today: today + encoder.compress(value, self.encoding.as_ref()).len(),
                with_candidate: with_candidate + encoder.compress(value, Some(&candidate)).len(),
                candidate,
            },
            Stage::Resting { bytes_left: 0, .. } => Stage::Sampling(Dictionary::new(account)),
            Stage::Resting { bytes_left, values_shrink } => {
                Stage::Resting { bytes_left: bytes_left.saturating_sub(value.len()), values_shrink }
            }
        };
        !matches!(self.stage, Stage::Resting { values_shrink: false, .. })
    }

    /// Whether a ban drops its whole family.
    fn is_dropped_by(&self, scope: &Scope, routes: &RouteTable) -> bool {
        let rules = routes.get(self.route);
        match scope {
            Scope::Everything => true,
            Scope::Route(route) => self.route == *route,
            Scope::Prefix(prefix) => {
                rules.map_or(&*self.prefix, |rules| rules.key.prefix().as_bytes()).starts_with(prefix)
            }
            Scope::Misrouted => self.route != RouteId::NONE && rules.is_none(),
        }
    }
}

/// Both tables are by the hash of a family's route and prefix.
pub struct Learners {
    learners: HashMap<u64, Learner>,
    bytes_seen: LruCache<u64, usize>,
}

impl Learners {
    pub fn new() -> Learners {
        Learners { learners: HashMap::default(), bytes_seen: LruCache::sparse(MOST_COUNTED) }
    }

    /// The learner of the narrowest family that a value of `len` bytes is in, and that is common.
    pub fn find(
        &mut self,
        route: RouteId,
        key: &[u8],
        len: usize,
        memory: &Memory,
        stamp: Stamp,
    ) -> Option<&mut Learner> {
        let prefixes = if route == RouteId::NONE { shapes_of(key) } else { [&[][..]; 3] };
        let mut prefixes = prefixes.into_iter().dedup();
        let id = prefixes.find_map(|prefix| self.admit(route, prefix, len, memory))?;
        let learner = self.learners.get_mut(&id)?;
        learner.last_seen = stamp;
        Some(learner)
    }

    fn admit(&mut self, route: RouteId, prefix: &[u8], len: usize, memory: &Memory) -> Option<u64> {
        let id = self.learners.hasher().hash_one((route, prefix));
        if !self.learners.contains_key(&id) {
            let seen = self.bytes_seen.get_or_insert_mut(id, || 0);
            *seen += len;
            let needed = (self.learners.len() + 1) * (ENCODER_BYTES + DICTIONARY_SIZE);
            // The widest family takes in all those for which there is no room.
            let is_widest = route == RouteId::NONE && prefix.is_empty();
            if *seen < COMMON_AFTER || (needed > memory.limit() / MEMORY_PARTS && !is_widest) {
                return None;
            }
            self.bytes_seen.pop(&id);
            let stage = Stage::Sampling(Dictionary::new(&memory.items));
            self.learners
                .insert(id, Learner { route, prefix: prefix.into(), encoding: None, stage, last_seen: 0 });
        }
        Some(id)
    }

    pub fn forget(&mut self, scope: &Scope, routes: &RouteTable) {
        self.learners.retain(|_, learner| !learner.is_dropped_by(scope, routes));
    }

    /// Makes room for new families, by dropping those that had no value while all memory turned over.
    pub fn forget_idle(&mut self, stamp: Stamp) {
        self.learners.retain(|_, learner| stamp.wrapping_sub(learner.last_seen) < STAMPS_PER_TURNOVER);
    }
}
