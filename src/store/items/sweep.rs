//! Walking segments, to drop expired and banned records.

use std::time::Duration;

use super::index::Keys;
use super::log::{Location, SegmentId};
use super::{Items, Miss};
use crate::clock::Time;
use crate::store::scope::Scope;

/// Records whose buckets are prefetched together.
const STRIDE: usize = 32;
/// Segments that one step may look at without finding work, which bounds its time under the lock.
pub const SEARCH: usize = 256;
/// A segment is swept when an eighth of it has expired, and at least this soon after any of it has.
const SWEEP_PARTS: usize = 8;
const LONGEST_LINGER: Duration = Duration::from_secs(10);

/// A pass over all of a shard's segments, made one step at a time.
#[derive(Default)]
pub struct Lap {
    /// Zero between laps.
    next: usize,
    /// The last ban at its start, which every segment will have seen by its end.
    ban: u64,
}

impl Items {
    /// Calls `visit` with the hash of each live record from `start` to `end` that `select` picks,
    /// until it returns false. Returns the offset reached. `visit` must not free the segment.
    #[inline]
    pub(super) fn walk(
        &mut self,
        segment: SegmentId,
        (mut start, end): (usize, usize),
        mut select: impl FnMut(&Items, Location) -> bool,
        mut visit: impl FnMut(&mut Items, Location, u64) -> bool,
    ) -> usize {
        while start < end {
            let (mut picked, mut count) = ([(Location(0), 0); STRIDE], 0);
            while start < end && count < STRIDE {
                let at = Location::new(segment, start);
                self.log.prefetch_ahead(at);
                let record = self.log.record(at);
                start += record.size();
                if !record.is_dead() && select(self, at) {
                    let hash = self.log.hash_at(at);
                    self.index.prefetch(hash);
                    self.ghosts.prefetch(hash);
                    picked[count] = (at, hash);
                    count += 1;
                }
            }
            picked[..count].iter().for_each(|&(_, hash)| self.index.prefetch_overflow(hash));
            for &(at, hash) in &picked[..count] {
                if !visit(self, at, hash) {
                    return at.offset() + self.log.record(at).size();
                }
            }
        }
        start
    }

    /// Unlinks the record at `at` if it has expired or been banned, and returns its weight.
    #[inline]
    pub(super) fn reclaim_if_lapsed(&mut self, at: Location, hash: u64, now: Time) -> Option<usize> {
        let record = self.log.record(at);
        let miss = self.lapsed(at, record, now)?;
        self.tally.all.expired_unfetched += u64::from(!record.fetched());
        self.tally.all.reclaimed += 1;
        if miss == Miss::Flushed {
            self.note_dropped(hash);
        }
        Some(self.unlink(hash, at))
    }

    /// Copies a live record to `to`, which has been claimed for it, and buries the original.
    #[inline]
    pub(super) fn relocate(&mut self, hash: u64, from: Location, to: Location, weight: usize) {
        self.scratch.clear();
        self.scratch.extend_from_slice(self.log.record(from).bytes());
        self.relocate_scratch(hash, from, to, weight);
    }

    /// The same, for a record whose new bytes are in `scratch`.
    #[inline]
    pub(super) fn relocate_scratch(&mut self, hash: u64, from: Location, to: Location, weight: usize) {
        let record = self.log.record_mut(to);
        record.copy_from(&self.scratch);
        let expires = record.expires();
        self.log.note_expiry(to, expires);
        self.log.bury(from, weight);
        self.index.relocate(hash, from, to);
    }

    /// Records a ban. Open segments are swept at once, so that they can go on being filled.
    pub fn ban(&mut self, scope: &Scope, now: Time) {
        self.bans.add(scope);
        if !self.shared.options.sweep && matches!(scope, Scope::Everything) {
            // With `-o no_lru_crawler` flushed items stay until a read or an eviction meets them.
            return;
        }
        for queue in 0..self.log.queues.len() {
            if let Some(&open) = self.log.queues[queue].segments.back() {
                self.sweep(open, now);
                self.log.close_if_empty(open, true);
            }
        }
    }

    /// Whether another ban of a prefix should wait for the sweep.
    pub fn bans_are_full(&self) -> bool {
        self.bans.are_full()
    }

    pub fn needs_sweep(&self, now: Time) -> bool {
        self.lap.next > 0 || self.log.next_due <= now || self.bans.are_pending()
    }

    /// Sweeps at most one segment.
    pub fn sweep_step(&mut self, now: Time) {
        if self.lap.next == 0 {
            self.lap.ban = self.bans.latest();
            self.log.next_due = Time::NEVER;
        }
        for _ in 0..SEARCH {
            if self.lap.next >= self.log.id_limit() {
                self.bans.retire(self.lap.ban);
                self.lap.next = 0;
                return;
            }
            let id = self.lap.next as SegmentId;
            self.lap.next += 1;
            if self.log.is_in_use(id) {
                let segment = self.log.segment(id);
                if segment.due <= now || segment.bans_applied < self.bans.latest() {
                    self.sweep(id, now);
                    return self.log.close_if_empty(id, true);
                }
                self.log.next_due = self.log.next_due.min(segment.due);
            }
        }
    }

    pub(super) fn sweep(&mut self, id: SegmentId, now: Time) {
        let segment = self.log.segment(id);
        let mut expiries = Vec::new();
        let has_lapsed = |items: &Items, at| {
            let record = items.log.record(at);
            let lapsed = items.lapsed(at, record, now).is_some();
            if !lapsed && record.expires() != Time::NEVER {
                // Pages come back record by record, so each large value is worth its own visit.
                expiries.push((record.expires(), record.pages().is_some()));
            }
            lapsed
        };
        self.walk(id, (segment.start, segment.end), has_lapsed, |items, at, hash| {
            items.reclaim_if_lapsed(at, hash, now);
            true
        });
        let latest_for =
            |&(expires, large): &(Time, bool)| if large { expires } else { expires.plus(LONGEST_LINGER) };
        let mut due = expiries.iter().map(latest_for).min().unwrap_or(Time::NEVER);
        if !expiries.is_empty() {
            let part = expiries.len() / SWEEP_PARTS;
            due = due.min(expiries.select_nth_unstable(part).1.0);
        }
        let segment = self.log.segment_mut(id);
        (segment.due, segment.bans_applied) = (due, self.bans.latest());
        self.log.next_due = self.log.next_due.min(due);
    }
}
