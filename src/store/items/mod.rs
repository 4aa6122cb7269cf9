//! One shard's items: an index over a log, and the eviction from it. Nothing here reads a clock, takes
//! a lock, or knows how values are loaded.
//!
//! What must stay true: each live record has exactly one index entry, and a lookup never returns
//! a record that has expired or been banned, or whose group has changed.

mod ban;
mod compact;
mod compressed;
mod dictionaries;
mod evict;
mod ghost;
mod index;
mod inspect;
mod log;
mod policy;
mod record;
mod reroute;
mod sample;
mod sweep;
mod usage;
mod worth;
mod write;

use std::sync::Arc;

use self::ban::Bans;
pub use self::compact::Thrift;
pub use self::compressed::{COMPRESSIBLE_SIZES, RawValue, Shrunk};
use self::dictionaries::Dictionaries;
pub use self::evict::{QueueAge, Victim};
use self::ghost::Ghosts;
use self::index::{Index, Lead};
pub use self::inspect::Entry;
pub use self::log::Location;
use self::log::Log;
pub use self::policy::{PROMISE, Policy, Tier};
use self::record::{AfterRead, Compressed};
pub use self::record::{Attributes, Cause, MAX_ETAG, Mark, Record};
pub use self::sample::Sample;
use self::sweep::Lap;
use self::usage::Usage;
pub use self::worth::Price;
use super::Key;
use super::counters::Tally;
use super::routes::{RouteTable, Routing};
use super::shared::Shared;
use crate::clock::Time;
use crate::command::{Cas, Item, Recache};
use crate::memory::{ValueRef, prefetch};

/// Why a lookup found nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    Absent,
    Expired,
    Flushed,
}

pub struct Items {
    shared: Arc<Shared>,
    index: Index,
    log: Log,
    bans: Bans,
    ghosts: Ghosts,
    after_read: AfterRead,
    usage: Usage,
    routes: Arc<RouteTable>,
    lap: Lap,
    tally: Tally,
    /// Holds a record's bytes while its log is being changed.
    scratch: Vec<u8>,
    dictionaries: Dictionaries,
    /// Holds a small value that is stored compressed, while it is read.
    decompressed: Vec<u8>,
    /// Shards take turns in the sequence of tokens, so that two keys never share one.
    last_cas: u64,
    shards: u64,
}

impl Items {
    pub fn new(shared: Arc<Shared>, number: usize, shards: usize) -> Items {
        Items {
            index: Index::new(shared.memory.clone()),
            log: Log::new(shared.clone()),
            bans: Bans::default(),
            ghosts: Ghosts::new(&shared.memory.items),
            after_read: shared.options.policy.after_read(),
            usage: Usage::default(),
            routes: Arc::default(),
            lap: Lap::default(),
            tally: Tally::default(),
            scratch: Vec::new(),
            dictionaries: Dictionaries::default(),
            decompressed: Vec::new(),
            last_cas: shared.options.cas_seed.0.next_multiple_of(shards as u64) + number as u64,
            shards: shards as u64,
            shared,
        }
    }

    /// Counts of what has become of items, and each route's levels.
    pub fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    #[inline]
    fn policy(&self) -> Policy {
        self.shared.options.policy
    }

    fn weight(&self) -> usize {
        self.log.queues.iter().map(|queue| queue.weight).sum()
    }

    fn mean_weight(&self) -> usize {
        self.weight() / self.index.len().max(1)
    }

    /// The token for a new version of an item. Most items are never compared, so one is written
    /// only when it is `wanted`, or `chosen` by the client.
    #[inline]
    pub fn next_cas(&mut self, wanted: bool, chosen: Cas) -> Cas {
        if !self.shared.options.cas_enabled {
            Cas::NONE
        } else if chosen != Cas::NONE || !(wanted || self.policy().always_writes_cas()) {
            chosen
        } else {
            self.last_cas += self.shards;
            Cas(self.last_cas)
        }
    }

    /// The first step of a batch's prefetch.
    #[inline(always)]
    pub fn prefetch_bucket(&self, hash: u64) {
        self.index.prefetch(hash);
    }

    /// The second step of a batch's prefetch. Returns whether another step would help.
    #[inline(always)]
    pub fn prefetch_record(&self, hash: u64, depth: usize, writes: bool) -> bool {
        match self.index.lead(hash, depth) {
            Lead::Record(at) => {
                self.log.prefetch_lines(at, self.log.usual_lines());
                if writes {
                    prefetch(&self.log.segment(at.segment()).live, 0);
                }
            }
            Lead::Nothing if writes => {}
            Lead::Nothing => self.ghosts.prefetch(hash),
            Lead::Deeper => return true,
        }
        false
    }

    /// Starts loading the counters that the likely record's version will be checked against.
    #[inline(always)]
    pub fn prefetch_version(&self, hash: u64, depth: usize) {
        if let Lead::Record(at) = self.index.lead(hash, depth) {
            self.shared.versions.prefetch(self.log.record(at).version());
        }
    }

    pub fn prefetch_record_end(&self, hash: u64) {
        if let Lead::Record(at) = self.index.lead(hash, 0) {
            let bytes = self.log.record(at).bytes();
            (0..3).for_each(|line| prefetch(&bytes[bytes.len() - 1], line));
        }
    }

    /// Why a live record may no longer be served, if so.
    #[inline]
    fn lapsed(&self, at: Location, record: &Record, now: Time) -> Option<Miss> {
        if record.expires() <= now {
            Some(Miss::Expired)
        } else if (self.bans.are_pending() && self.is_banned(at, record))
            || !self.shared.versions.is_current(record.version())
        {
            Some(Miss::Flushed)
        } else {
            None
        }
    }

    fn is_banned(&self, at: Location, record: &Record) -> bool {
        let ban = self.bans.last_covering(record, &self.routes);
        ban.is_some_and(|number| number > self.log.segment(at.segment()).bans_applied)
    }

    /// The number of the last ban.
    pub fn latest_ban(&self) -> u64 {
        self.bans.latest()
    }

    /// Finds a key's record, and removes it instead if it has lapsed.
    #[inline(always)]
    pub fn find(&mut self, key: Key<'_>, now: Time) -> Result<Location, Miss> {
        let at = self
            .index
            .find(
                key.hash,
                #[inline(always)]
                |at| self.log.record(at).has_key(key.bytes),
            )
            .ok_or(Miss::Absent)?;
        match self.lapsed(at, self.log.record(at), now) {
            None => Ok(at),
            Some(miss) => {
                if miss == Miss::Flushed {
                    self.note_dropped(key.hash);
                }
                self.remove(key.hash, at);
                Err(miss)
            }
        }
    }

    /// As [`Items::find`], but a value that is served only as `stale` is nothing to build on.
    #[inline(always)]
    pub fn find_fresh(&mut self, key: Key<'_>, now: Time) -> Option<Location> {
        let at = self.find(key, now).ok()?;
        if self.log.record(at).routing().is_some_and(|routing| routing.fresh_until <= now) {
            self.remove(key.hash, at);
            return None;
        }
        Some(at)
    }

    #[inline(always)]
    pub fn record(&self, at: Location) -> &Record {
        self.log.record(at)
    }

    /// The length of the value that clients see.
    #[inline]
    pub fn value_len(&self, at: Location) -> usize {
        let record = self.log.record(at);
        record.compressed().map_or(self.log.value(record).len(), Compressed::len)
    }

    /// All of an item but its value.
    #[inline(always)]
    pub fn describe(&self, at: Location, now: Time) -> Item<'static> {
        let record = self.log.record(at);
        let fresh_until = record.routing().map_or(Time::NEVER, |routing| routing.fresh_until);
        let expires = record.expires().min(fresh_until);
        Item {
            value: ValueRef::default(),
            flags: record.flags(),
            cas: record.cas(),
            expires,
            expired_before: expires,
            fetched: record.fetched(),
            idle_seconds: record.idle_seconds(now),
            stale: record.is(Mark::Stale),
            recache: if record.is(Mark::Won) { Recache::Another } else { Recache::Nobody },
        }
    }

    /// Sets an expiry, within the bound of the record's route.
    pub fn set_expiry(&mut self, at: Location, expires: Time) {
        let expires = self.bounded(expires, &self.log.record(at).attributes());
        self.log.record_mut(at).set_expires(expires);
        self.log.note_expiry(at, expires);
    }

    #[inline]
    pub fn bounded(&self, expires: Time, attributes: &Attributes<'_>) -> Time {
        let Some(routing) = &attributes.routing else { return expires };
        expires.min(self.routes.get(routing.route).map_or(Time(0), |rules| rules.latest_expiry(routing)))
    }

    /// Gives a record that has routing a new one.
    pub fn set_routing(&mut self, at: Location, routing: Routing) {
        self.log.record_mut(at).set_routing(routing);
    }

    #[inline]
    pub fn set_mark(&mut self, at: Location, mark: Mark, on: bool) {
        self.log.record_mut(at).set(mark, on);
    }
}
