//! Looking at the store without using it: totals, listings, and the checker that tests call.

use super::counters::{RouteCounters, Totals};
use super::index::Keys;
use super::log::Location;
use super::record::Source;
use super::routes::RouteId;
use super::shard::Shard;
use super::{Key, Store};
use crate::clock::Time;
use crate::command::{Cas, Item};

/// Entries that one step of a listing reads under the lock.
const LISTING_STEP: usize = 256;

/// An item, for listings and `explain`.
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub item: Item<'a>,
    /// The bytes that it takes from the budget.
    pub weight: usize,
    /// For a routed key: where the value came from, and when.
    pub source: Option<(Source, Time)>,
    /// When it goes, which is after `item.expires` if it may be served stale.
    pub removed: Time,
}

/// A position in a listing. The default is its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListCursor {
    shard: usize,
    bucket: u32,
}

/// What a shard knows of a key that may have no item.
pub struct Pending {
    pub loading: bool,
    pub absent_until: Option<Time>,
}

impl Shard {
    fn entry(&self, at: Location, now: Time) -> Entry<'_> {
        let record = self.log.record(at);
        Entry {
            key: record.key(),
            item: self.item(at, now),
            weight: self.log.weight(record),
            source: record.routing().map(|routing| (routing.source, routing.since)),
            removed: record.expires(),
        }
    }

    fn check_invariants(&self) {
        let mut routes = vec![RouteCounters::default(); self.route_counters.len()];
        let mut items = 0;
        for (position, queue) in self.log.queues.iter().enumerate() {
            let (mut weight, mut all_live, mut dead) = (0, 0, 0);
            for &id in &queue.segments {
                let segment = self.log.segment(id);
                let (mut offset, mut live) = (segment.start, 0);
                while offset < segment.end {
                    let at = Location::new(id, offset);
                    let record = self.log.record(at);
                    offset += record.size();
                    if record.is_dead() {
                        continue;
                    }
                    let indexed =
                        self.index.find(self.log.hash_at(at), |at| self.log.record(at).key() == record.key());
                    assert_eq!(indexed, Some(at), "a live record is its key's only entry");
                    assert_eq!(record.pages().is_some(), self.log.value(record).pages.is_some());
                    (items, live, weight) =
                        (items + 1, live + record.size(), weight + self.log.weight(record));
                    if let Some(routing) = record.routing() {
                        routes[routing.route.index()].items += 1;
                        routes[routing.route.index()].bytes += self.log.weight(record) as u64;
                    }
                }
                assert_eq!((offset, live, position), (segment.end, segment.live, segment.queue));
                (all_live, dead) = (all_live + live, dead + segment.dead());
            }
            assert_eq!((weight, all_live, dead), (queue.weight, queue.live, queue.dead));
        }
        assert_eq!(items, self.index.len());
        for (counted, kept) in routes.iter().zip(&self.route_counters) {
            assert_eq!((counted.items, counted.bytes), (kept.items, kept.bytes));
        }
    }
}

impl Store {
    pub fn totals(&self, now: Time) -> Totals {
        let mut totals = Totals::default();
        for shard in &self.shards {
            let shard = shard.lock();
            totals.counters.add(&shard.counters);
            totals.items += shard.index.len() as u64;
            totals.bytes += shard.weight() as u64;
            totals.index_bytes += shard.index.bytes() as u64;
            for queue in &shard.log.queues {
                totals.dead_bytes += queue.dead as u64;
                if let Some(&id) = queue.segments.front() {
                    let oldest = shard.log.record(Location::new(id, shard.log.segment(id).start));
                    totals.oldest_idle_seconds = totals.oldest_idle_seconds.max(oldest.idle_seconds(now));
                }
            }
            totals
                .routes
                .resize(totals.routes.len().max(shard.route_counters.len()), RouteCounters::default());
            totals.routes.iter_mut().zip(&shard.route_counters).for_each(|(total, own)| total.add(own));
        }
        totals
    }

    /// Zeroes the counters of one route, or all counters.
    pub fn reset_counters(&self, only: Option<RouteId>) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            if only.is_none() {
                shard.counters = Default::default();
            }
            for (index, route) in shard.route_counters.iter_mut().enumerate() {
                if only.is_none_or(|id| id.index() == index) {
                    *route = RouteCounters { items: route.items, bytes: route.bytes, ..Default::default() };
                }
            }
        }
    }

    /// Shows a key's entry, if it has one. It is given a token if `with_cas` is set.
    pub fn inspect(
        &self,
        key: Key<'_>,
        with_cas: bool,
        now: Time,
        show: impl FnOnce(Option<&Entry<'_>>),
    ) -> Pending {
        let mut shard = self.shard(key);
        let mut found = shard.find(key, now).ok();
        if let Some(at) = found.filter(|&at| with_cas && shard.log.record(at).cas() == Cas::NONE) {
            found = Some(shard.give_cas(key, at, now));
        }
        show(found.map(|at| shard.entry(at, now)).as_ref());
        Pending { loading: shard.fills.is_loading(key), absent_until: shard.absent_until(key, now) }
    }

    /// Shows the next few entries, and returns where to go on. One that is there throughout a
    /// listing is shown exactly once.
    pub fn list(
        &self,
        cursor: ListCursor,
        now: Time,
        mut show: impl FnMut(&Entry<'_>),
    ) -> Option<ListCursor> {
        let shard = self.shards[cursor.shard].lock();
        let (mut found, mut bucket) = (Vec::with_capacity(2 * LISTING_STEP), Some(cursor.bucket));
        while let Some(at) = bucket.filter(|_| found.len() < LISTING_STEP) {
            bucket = shard.index.scan(at, &shard.log, &mut found);
        }
        for at in found {
            if shard.lapsed(at, shard.log.record(at), now).is_none() {
                show(&shard.entry(at, now));
            }
        }
        let next_shard = ListCursor { shard: cursor.shard + 1, bucket: 0 };
        bucket
            .map(|bucket| ListCursor { bucket, ..cursor })
            .or((next_shard.shard < self.shards.len()).then_some(next_shard))
    }

    /// Panics unless the index, the log and the counts agree.
    pub fn check_invariants(&self) {
        self.shards.iter().for_each(|shard| shard.lock().check_invariants());
    }
}
