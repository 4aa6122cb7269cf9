//! Walking segments: to drop expired and banned records, and to squeeze out the garbage.

use std::ops::Range;
use std::time::Duration;

use super::Items;
use super::index::Keys;
use super::log::{Location, Queue, SegmentId};
use super::record::MAX_RECORD;
use crate::clock::Time;
use crate::memory::BLOCK;
use crate::store::scope::Scope;

/// Records whose buckets are prefetched together.
const STRIDE: usize = 32;
/// Segments that one step may look at without finding work, which bounds its time under the lock.
const SEARCH: usize = 256;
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

/// How much garbage is worth moving live records for.
#[derive(Clone, Copy)]
pub struct Thrift {
    /// Leave a queue alone while its dead bytes are under one part in this many.
    parts: usize,
    /// The most segments to rewrite in order to free one.
    window: usize,
}

impl Thrift {
    /// With memory to spare, only when it is cheap.
    pub const IDLE: Thrift = Thrift { parts: 2, window: 3 };
    /// Instead of evicting. It costs up to five moves for each dead record.
    pub const FULL: Thrift = Thrift { parts: 10, window: 6 };
    /// Instead of refusing a write.
    pub const DESPERATE: Thrift = Thrift { parts: 1000, window: 32 };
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
        self.lapsed(at, record, now)?;
        self.tally.all.expired_unfetched += u64::from(!record.fetched());
        self.tally.all.reclaimed += 1;
        Some(self.unlink(hash, at))
    }

    /// Copies a live record to `to`, which has been claimed for it, and buries the original.
    #[inline]
    pub(super) fn relocate(&mut self, hash: u64, from: Location, to: Location, weight: usize) {
        self.scratch.clear();
        self.scratch.extend_from_slice(self.log.record(from).bytes());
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

    fn sweep(&mut self, id: SegmentId, now: Time) {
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

    /// Frees memory without evicting, if it can. Returns whether there may be more to do.
    pub fn tidy_step(&mut self, thrift: Thrift, now: Time) -> bool {
        self.needs_sweep(now).then(|| self.sweep_step(now)).is_some() || self.compact_step(thrift, now)
    }

    /// Rewrites a few neighbouring segments into fewer, if there are any with enough garbage.
    pub fn compact_step(&mut self, thrift: Thrift, now: Time) -> bool {
        self.find_garbage(thrift).map(|(queue, window)| self.compact(queue, window, now)).is_some()
    }

    /// A queue, and the positions in it that are worth compacting.
    pub fn find_garbage(&mut self, thrift: Thrift) -> Option<(usize, Range<usize>)> {
        (0..self.log.queues.len()).find_map(|position| {
            let queue = &self.log.queues[position];
            // Neither the segment that is being evicted nor the one that is being filled is waste.
            let sealed = queue.segments.len().saturating_sub(2) * BLOCK;
            let waste = sealed.saturating_sub(queue.live).max(queue.dead);
            let is_wasteful = waste >= (sealed / thrift.parts).max(BLOCK);
            Some((position, is_wasteful.then(|| self.best_window(position, thrift.window))??))
        })
    }

    /// A short run of sealed segments that would fit in one segment fewer. The search goes on from
    /// where it last ended.
    fn best_window(&mut self, queue: usize, longest: usize) -> Option<Range<usize>> {
        /// Having found one, it looks this much further for a shorter one.
        const CHOICE: usize = 32;
        let Queue { segments, compact_at, .. } = &self.log.queues[queue];
        let sealed = usize::from(self.log.segment(*segments.front()?).start > 0)..segments.len() - 1;
        let from = (*compact_at).clamp(sealed.start, sealed.end.max(sealed.start));
        let (mut best, mut left, mut reached) = (None::<Range<usize>>, SEARCH, from);
        for start in (from..sealed.end).chain(sealed.start..from) {
            if left == 0 {
                break;
            }
            (left, reached) = (left - 1, start);
            let (mut free, mut dead) = (0, 0);
            let longest = best.as_ref().map_or(longest, |best| best.len() - 1);
            for (count, &id) in (1..).zip(segments.range(start..sealed.end.min(start + longest))) {
                let segment = self.log.segment(id);
                free += BLOCK - segment.live;
                dead += segment.dead();
                // Records do not pack perfectly, so space that is free but not dead may stay so.
                if free >= BLOCK + if dead >= BLOCK / 4 { BLOCK / 32 } else { count * MAX_RECORD } {
                    (best, left) = (Some(start..start + count), left.min(CHOICE));
                    break;
                }
            }
        }
        self.log.queues[queue].compact_at = best.as_ref().map_or(reached, |best| best.start);
        best
    }

    /// The new segments take the place of the old in their queue, so no record gains or loses age.
    fn compact(&mut self, queue: usize, window: Range<usize>, now: Time) {
        let sources: Vec<SegmentId> = self.log.queues[queue].segments.drain(window.clone()).collect();
        let mut packed: Vec<SegmentId> = Vec::new();
        for source in sources {
            let segment = self.log.segment(source);
            self.walk(
                source,
                (segment.start, segment.end),
                |_, _| true,
                |items, at, hash| {
                    if items.reclaim_if_lapsed(at, hash, now).is_none() {
                        let record = items.log.record(at);
                        let (size, weight) = (record.size(), items.log.weight(record));
                        if packed.last().is_none_or(|&last| !items.log.fits(last, size)) {
                            packed.push(items.log.open(queue, items.bans.latest()));
                        }
                        let stamp = items.log.segment(source).stamp_at(at.offset()).0;
                        let to = items.log.claim(packed[packed.len() - 1], size, weight, stamp);
                        items.relocate(hash, at, to, weight);
                    }
                    true
                },
            );
            self.log.close(source);
            self.tally.all.segments_compacted += 1;
        }
        for (position, id) in (window.start..).zip(packed) {
            self.log.queues[queue].segments.insert(position, id);
        }
    }
}
