//! The items: shards of segment logs with compact indexes, under one memory budget.
//!
//! Everything here is synchronous and is given the time. Each shard has one mutex, and no thread
//! ever holds two.

mod batch;
mod cleaner;
mod codec;
mod compress;
mod counters;
mod families;
mod fills;
mod inspect;
mod items;
mod reload;
mod routes;
mod scope;
mod shape;
mod shard;
mod shared;
mod ticket;
mod versions;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use foldhash::quality::SeedableRandomState;
use parking_lot::{Mutex, MutexGuard};

pub use self::batch::{Batch, MAX_BATCH, Plan};
use self::compress::Compression;
pub use self::counters::{Counters, RouteCounters, Totals};
pub use self::families::Family;
pub use self::fills::{Errands, Fetched, Flight, Landing, Loaded, Purpose, Trigger};
pub use self::inspect::{ListCursor, Pending};
use self::items::Thrift;
pub use self::items::{Entry, Policy};
pub use self::routes::{Prefetches, RouteId, RouteTable, Rules, Source, Watch, Writes};
pub use self::scope::Scope;
pub use self::shape::FamilyName;
pub use self::shard::Preloaded;
use self::shard::Shard;
use self::shared::Shared;
pub use self::shared::Stamp;
pub use self::ticket::PageTicket;
use crate::clock::{Time, Ttl};
use crate::command::{Cas, Command, Outcome, Read};
use crate::groups::Group;
use crate::memory::Memory;

/// The top bits of a hash choose the shard.
const SHARD_BITS: u32 = 12;
/// For each thread that another could collide with. A lone thread locks once for a whole batch.
const SHARDS_PER_RIVAL: usize = 4;
/// A shard keeps a few part-filled blocks, which must stay a small part of it.
const MIN_SHARD_BYTES: usize = 4 << 20;
/// Half of what a shard's locations can address.
const MAX_SHARD_BYTES: usize = 2 << 30;

#[derive(Clone, Debug)]
pub struct StoreOptions {
    /// `-m`, in bytes.
    pub memory: usize,
    /// `-t`, which decides the number of shards.
    pub threads: usize,
    pub policy: Policy,
    /// `-I`
    pub max_item: usize,
    /// `-C` turns it off.
    pub cas_enabled: bool,
    /// Every token is greater than this.
    pub cas_seed: Cas,
    /// It is random, so that clients cannot aim keys at one bucket. A fixed one makes a run repeatable.
    pub hasher: SeedableRandomState,
    /// Whether expired items go without being read. `-o no_lru_crawler` turns it off.
    pub sweep: bool,
    /// `--compress`. A route can say otherwise.
    pub compress: bool,
}

impl Default for StoreOptions {
    fn default() -> Self {
        StoreOptions {
            memory: 64 << 20,
            threads: 4,
            policy: Policy::Lru,
            max_item: 1 << 20,
            cas_enabled: true,
            cas_seed: Cas::NONE,
            hasher: SeedableRandomState::random(),
            sweep: true,
            compress: false,
        }
    }
}

/// A key of 1 to 250 bytes, hashed once.
#[derive(Clone, Copy, Default)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
}

/// On its own cache lines, so that threads in neighbouring shards do not slow each other.
#[repr(align(128))]
struct Locked(Mutex<Shard>);

impl Locked {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Shard> {
        self.0.lock()
    }
}

pub struct Store {
    shared: Arc<Shared>,
    shards: Box<[Locked]>,
    /// Taken before a shard's lock, never after.
    plan: Mutex<Vec<cleaner::Job>>,
    /// When a delayed `flush_all` takes effect.
    flush_at: AtomicU32,
    flushing: Mutex<()>,
    tickets: AtomicU64,
    compression: Compression,
}

impl Store {
    pub fn new(options: StoreOptions) -> Store {
        let affordable = 1 << (options.memory / MIN_SHARD_BYTES).max(1).ilog2();
        let count =
            (options.threads.saturating_sub(1) * SHARDS_PER_RIVAL).next_power_of_two().min(affordable);
        let count =
            count.max(options.memory.div_ceil(MAX_SHARD_BYTES).next_power_of_two()).min(1 << SHARD_BITS);
        let shared = Arc::new(Shared::new(options));
        Store {
            shards: (0..count)
                .map(|number| Locked(Mutex::new(Shard::new(shared.clone(), number, count))))
                .collect(),
            shared,
            plan: Mutex::default(),
            flush_at: AtomicU32::new(Time::NEVER.0),
            flushing: Mutex::default(),
            tickets: AtomicU64::new(0),
            compression: Compression::default(),
        }
    }

    #[inline]
    pub fn options(&self) -> &StoreOptions {
        &self.shared.options
    }

    #[inline]
    pub fn memory(&self) -> &Arc<Memory> {
        &self.shared.memory
    }

    /// The most that the limit can be raised to while running.
    pub fn largest_limit(&self) -> usize {
        self.shards.len() * MAX_SHARD_BYTES
    }

    #[inline]
    pub fn key<'a>(&self, bytes: &'a [u8]) -> Key<'a> {
        Key { bytes, hash: self.shared.hash(bytes) }
    }

    #[inline]
    fn shard_number(&self, hash: u64) -> usize {
        (hash >> (64 - SHARD_BITS)) as usize & (self.shards.len() - 1)
    }

    #[inline]
    fn shard(&self, key: Key<'_>) -> MutexGuard<'_, Shard> {
        self.shards[self.shard_number(key.hash)].lock()
    }

    /// A batch of one command: see [`Batch::execute`].
    pub fn execute(
        &self,
        key: Key<'_>,
        command: &Command<'_>,
        now: Time,
        errands: &mut Errands,
        reply: impl FnOnce(Outcome<'_>),
    ) -> Option<Arc<Flight>> {
        self.batch(now).execute(key, command, errands, reply)
    }

    /// Answers a read whose flight has landed, or has been given up on.
    pub fn finish_read(&self, flight: &Flight, read: &Read, now: Time, reply: impl FnOnce(Outcome<'_>)) {
        match flight.landing() {
            landing if read.changes_item() => {
                self.shard(flight.key()).finish_read(flight.key(), read, landing, now, reply)
            }
            Some(Landing::Found(loaded)) => reply(Outcome::Found(&loaded.item())),
            _ => reply(Outcome::NotFound),
        }
    }

    /// Answers a read whose flight failed or is late with the key's cached value. Returns whether
    /// there was one.
    pub fn read_cached(
        &self,
        flight: &Flight,
        read: &Read,
        now: Time,
        reply: impl FnOnce(Outcome<'_>),
    ) -> bool {
        self.flush_if_due(now);
        self.shard(flight.key()).read_cached(flight.key(), read, now, reply)
    }

    /// Presents an origin's answer, stores it if the flight is still current, and wakes its waiters.
    pub fn land(&self, flight: &Arc<Flight>, fetched: Fetched, now: Time, errands: &mut Errands) {
        self.flush_if_due(now);
        self.make_room(0, now);
        let landing = self.shard(flight.key()).finish_fill(flight, fetched, now, errands);
        match landing {
            Some(landing) => flight.land(landing),
            None => errands.loads.push(flight.clone()),
        }
    }

    /// Starts a background load of a routed key, if it needs one.
    pub fn load_ahead(
        &self,
        key: Key<'_>,
        purpose: Purpose,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        self.flush_if_due(now);
        self.shard(key).load_ahead(key, purpose, now, errands)
    }

    /// Drops a key because its origin changed.
    pub fn invalidate(&self, key: Key<'_>, now: Time) {
        self.shard(key).invalidate(key, now);
    }

    /// Drops every key of a group, in one step.
    pub fn invalidate_group(&self, route: RouteId, group: Group) {
        self.shared.versions.advance(route, group, self.memory());
    }

    /// Drops everything in `scope`, in a time that does not depend on how much that is.
    pub fn ban(&self, scope: &Scope, now: Time) {
        self.shards.iter().for_each(|shard| shard.lock().ban(scope, now));
        self.compression.note_ban(scope);
        if matches!(scope, Scope::Everything) {
            self.shared.sample.lock().clear();
        }
    }

    /// Whether another ban of a prefix should wait. Each call helps the sweep along.
    pub fn bans_are_full(&self, now: Time) -> bool {
        let mut full = false;
        for shard in &self.shards {
            let mut shard = shard.lock();
            if shard.items.bans_are_full() {
                shard.items.sweep_step(now);
                full = true;
            }
        }
        full
    }

    /// `flush_all`: drops everything after `delay`, including what is written until then.
    pub fn flush(&self, delay: Ttl, now: Time) {
        self.flush_if_due(now);
        self.shards[0].lock().tally().all.cmd_flush += 1;
        let _one_at_a_time = self.flushing.lock();
        if delay == Ttl::EXPIRED {
            self.ban(&Scope::Everything, now);
        }
        self.flush_at.store(if delay == Ttl::EXPIRED { Time::NEVER } else { now.after(delay) }.0, Relaxed);
    }

    /// Carries out a delayed flush whose time has come.
    #[inline]
    pub fn flush_if_due(&self, now: Time) {
        if Time(self.flush_at.load(Relaxed)) <= now {
            self.flush_now_due(now);
        }
    }

    #[cold]
    fn flush_now_due(&self, now: Time) {
        // Others wait here, so that nobody reads from a shard that the flush has yet to reach.
        let _one_at_a_time = self.flushing.lock();
        if Time(self.flush_at.load(Relaxed)) <= now {
            self.ban(&Scope::Everything, now);
            self.flush_at.store(Time::NEVER.0, Relaxed);
        }
    }

    /// One step of reclaiming memory in each shard that has any to give. Returns whether there may be more.
    pub fn tidy(&self, now: Time) -> bool {
        let mut busy = false;
        for shard in &self.shards {
            let mut shard = shard.lock();
            busy |= self.options().sweep && shard.items.tidy_step(Thrift::IDLE, now);
            MutexGuard::unlock_fair(shard);
        }
        busy
    }

    /// One step of the background work that should not wait. Returns whether there may be more.
    pub fn maintain(&self, now: Time) -> bool {
        self.flush_if_due(now);
        let busy = self.memory().budget.lower_ceiling() | self.maintain_compression(now);
        self.make_room(0, now);
        busy
    }
}
