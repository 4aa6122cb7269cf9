//! Running several commands in a row. A batch keeps its shard locked until it needs another, since
//! taking a lock costs about as much as a prefetched lookup.

use std::sync::Arc;

use arrayvec::ArrayVec;
use parking_lot::MutexGuard;

use super::shard::Shard;
use super::{Errands, Flight, Key, Store};
use crate::clock::Time;
use crate::command::{Command, Mode, Outcome};

/// The most commands in a [`Plan`].
pub const MAX_BATCH: usize = 64;

/// The commands of a batch, as far as prefetching cares.
#[derive(Default)]
pub struct Plan {
    pub hashes: ArrayVec<u64, MAX_BATCH>,
    /// A bit for each command that may change its record's segment, and for each append.
    writes: u64,
    appends: u64,
}

impl Plan {
    #[inline]
    pub fn add(&mut self, key: Key<'_>, command: &Command<'_>) {
        let n = self.hashes.len();
        self.writes |= u64::from(!matches!(command, Command::Read(_))) << n;
        self.appends |=
            u64::from(matches!(command, Command::Write(write) if write.mode == Mode::Append)) << n;
        self.hashes.push(key.hash);
    }
}

/// While one exists, its thread must reach the store only through it, or after [`Batch::unlock`].
pub struct Batch<'a> {
    store: &'a Store,
    now: Time,
    held: Option<(usize, MutexGuard<'a, Shard>)>,
}

impl Store {
    #[inline]
    pub fn batch(&self, now: Time) -> Batch<'_> {
        self.flush_if_due(now);
        Batch { store: self, now, held: None }
    }
}

impl Batch<'_> {
    #[inline]
    pub fn unlock(&mut self) {
        self.held = None;
    }

    #[inline(always)]
    fn shard(&mut self, number: usize) -> &mut Shard {
        if self.held.as_ref().is_some_and(|(held, _)| *held != number) {
            self.unlock();
        }
        &mut self.held.get_or_insert_with(|| (number, self.store.shards[number].lock())).1
    }

    /// Starts loading what these keys will need: all the buckets, then all the records, so that
    /// their cache misses overlap.
    pub fn prefetch(&mut self, plan: &Plan) {
        let hashes = &plan.hashes;
        let all = u64::MAX.unbounded_shr((MAX_BATCH - hashes.len()) as u32);
        self.visit(hashes, all, |shard, hash, _| {
            shard.items.prefetch_bucket(hash);
            false
        });
        let writes = |n: u32| plan.writes >> n & 1 == 1;
        let deeper =
            self.visit(hashes, all, |shard, hash, n| shard.items.prefetch_record(hash, 0, writes(n)));
        self.visit(hashes, deeper, |shard, hash, n| shard.items.prefetch_record(hash, 1, writes(n)));
        if self.store.shared.versions.are_in_use() {
            self.visit(hashes, all, |shard, hash, n| {
                shard.items.prefetch_version(hash, (deeper >> n & 1) as usize);
                false
            });
        }
        self.visit(hashes, plan.appends, |shard, hash, _| {
            shard.items.prefetch_record_end(hash);
            false
        });
    }

    /// Takes a `step` for each of the `chosen` hashes, shard by shard. Returns those that it picks.
    #[inline(always)]
    fn visit(&mut self, hashes: &[u64], mut chosen: u64, step: impl Fn(&Shard, u64, u32) -> bool) -> u64 {
        let (store, mut picked) = (self.store, 0);
        while chosen != 0 {
            let number = store.shard_number(hashes[chosen.trailing_zeros() as usize]);
            let mut here = chosen;
            if store.shards.len() > 1 {
                let in_shard = |(n, &hash)| u64::from(store.shard_number(hash) == number) << n;
                here &= hashes.iter().enumerate().map(in_shard).sum::<u64>();
            }
            chosen &= !here;
            let shard = self.shard(number);
            while here != 0 {
                let n = here.trailing_zeros();
                picked |= u64::from(step(shard, hashes[n as usize], n)) << n;
                here &= here - 1;
            }
        }
        picked
    }

    /// Runs a command and answers through `reply`, under the shard's lock. A read that needs the
    /// origin returns its flight instead, to be answered by [`Store::finish_read`].
    #[inline(always)]
    pub fn execute(
        &mut self,
        key: Key<'_>,
        command: &Command<'_>,
        errands: &mut Errands,
        reply: impl FnOnce(Outcome<'_>),
    ) -> Option<Arc<Flight>> {
        let (number, now) = (self.store.shard_number(key.hash), self.now);
        let outcome = match command {
            Command::Read(read) => return self.shard(number).read(key, read, now, errands, reply),
            Command::Touch { ttl, wants_cas } => {
                self.shard(number).touch(key, *ttl, *wants_cas, now, reply);
                return None;
            }
            Command::Write(write) => {
                self.make_room(write.value.tail.len());
                self.shard(number).write(key, write, now)
            }
            Command::Count(count) => {
                self.make_room(0);
                self.shard(number).count(key, count, now)
            }
            Command::Delete(delete) => self.shard(number).delete(key, delete, now),
            Command::TooLarge { evict } => self.shard(number).refuse_too_large(key, *evict, now),
            Command::OutOfMemory { evict } => self.shard(number).refuse_for_memory(key, *evict, now),
        };
        reply(outcome);
        None
    }

    #[inline]
    fn make_room(&mut self, bytes: usize) {
        if !self.store.memory().has_room_for(bytes) {
            self.unlock();
            self.store.make_room(bytes, self.now);
        }
    }
}
