//! Looking at items without using them: totals, listings, and the checker that tests call.

use super::Items;
use super::index::Keys;
use super::log::Location;
use crate::clock::Time;
use crate::command::Item;
use crate::store::counters::{RouteCounters, Totals};
use crate::store::routes::{RouteId, Source};

/// Entries that one step of a scan reads under the lock.
const SCAN_STEP: usize = 256;

/// An item, for listings and `explain`.
pub struct Entry<'a> {
    pub key: &'a [u8],
    /// Its value is left out, and `len` bytes long.
    pub item: Item<'a>,
    pub len: usize,
    /// Its header, key and value, as clients are told: compression does not change it.
    pub size: usize,
    /// The bytes that it takes from the budget.
    pub weight: usize,
    /// The bytes that compression takes off its value.
    pub saved: usize,
    /// For a routed key: where the value came from, and when.
    pub source: Option<(Source, Time)>,
    /// When it goes, which is after `item.expires` if it may be served stale.
    pub removed: Time,
}

impl Items {
    pub fn entry(&self, at: Location, now: Time) -> Entry<'_> {
        let record = self.log.record(at);
        Entry {
            key: record.key(),
            item: self.describe(at, now),
            len: self.value_len(at),
            size: record.size_without_value() + self.value_len(at),
            weight: self.log.weight(record),
            saved: self.value_len(at) - self.log.value(record).len(),
            source: record.routing().map(|routing| (routing.source, routing.since)),
            removed: record.expires(),
        }
    }

    /// The next few records of a scan that starts at bucket zero, and the bucket to go on from. One that
    /// is there throughout a scan is found exactly once.
    pub fn scan(&self, bucket: u32, now: Time) -> (Vec<Location>, Option<u32>) {
        let (mut found, mut next) = (Vec::with_capacity(2 * SCAN_STEP), Some(bucket));
        while let Some(bucket) = next.filter(|_| found.len() < SCAN_STEP) {
            next = self.index.scan(bucket, &self.log, &mut found);
        }
        found.retain(|&at| self.lapsed(at, self.log.record(at), now).is_none());
        (found, next)
    }

    pub fn add_to(&self, totals: &mut Totals, now: Time) {
        self.tally.add_to(totals);
        totals.items += self.index.len() as u64;
        totals.bytes += self.weight() as u64;
        let (compressed, saved) = self.dictionaries.totals();
        totals.compressed_items += compressed as u64;
        totals.compression_saved_bytes += saved as u64;
        totals.dead_bytes += self.garbage() as u64;
        totals.index_bytes += self.index.bytes() as u64;
        for queue in &self.log.queues {
            if let Some(&id) = queue.segments.front() {
                let oldest = self.log.record(Location::new(id, self.log.segment(id).start));
                totals.oldest_idle_seconds = totals.oldest_idle_seconds.max(oldest.idle_seconds(now));
            }
        }
    }

    pub fn check_invariants(&self) {
        let mut routes = vec![RouteCounters::default(); self.tally.routes.len()];
        let (mut items, mut compressed, mut saved) = (0, 0, 0);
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
                    compressed += usize::from(record.compressed().is_some());
                    saved += self.entry(at, Time(0)).saved;
                    if record.route() != RouteId::NONE {
                        routes[record.route().index()].items += 1;
                        routes[record.route().index()].bytes += self.log.weight(record) as u64;
                    }
                }
                assert_eq!((offset, live, position), (segment.end, segment.live, segment.queue));
                (all_live, dead) = (all_live + live, dead + segment.dead());
            }
            assert_eq!((weight, all_live, dead), (queue.weight, queue.live, queue.dead));
            assert!(queue.segments.iter().is_sorted_by_key(|&id| self.log.segment(id).unseen > 0));
        }
        assert_eq!((items, (compressed, saved)), (self.index.len(), self.dictionaries.totals()));
        for (counted, kept) in routes.iter().zip(&self.tally.routes) {
            assert_eq!((counted.items, counted.bytes), (kept.items, kept.bytes));
        }
    }
}
