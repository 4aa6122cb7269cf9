//! Squeezing the garbage out of segments, by moving their live records into fewer.

use std::ops::Range;

use super::Items;
use super::log::{Location, Log, Queue, SegmentId};
use super::record::MAX_RECORD;
use super::sweep::SEARCH;
use crate::clock::Time;
use crate::memory::BLOCK;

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
    pub const DESPERATE: Thrift = Thrift { parts: 64, window: 64 };
}

/// Fills segments, one after another, with records that have seen every ban.
pub struct Packer {
    queue: usize,
    ban: u64,
    segments: Vec<SegmentId>,
    /// How many of those are in the queue already.
    queued: usize,
}

impl Packer {
    /// It fills up `first`, if given, before it opens new segments.
    pub fn new(items: &mut Items, queue: usize, first: Option<SegmentId>, now: Time) -> Packer {
        let ban = items.bans.latest();
        // A segment that has yet to see a ban would apply it to newer records too.
        first.filter(|&id| items.log.segment(id).bans_applied < ban).inspect(|&id| items.sweep(id, now));
        Packer { queue, ban, segments: first.into_iter().collect(), queued: first.iter().count() }
    }

    /// Space for the record at `from`, which keeps its age.
    pub fn claim(&mut self, log: &mut Log, from: Location, size: usize, weight: usize) -> Location {
        if self.segments.last().is_none_or(|&last| !log.fits(last, size)) {
            self.segments.push(log.open(self.queue, self.ban));
        }
        let stamp = log.segment(from.segment()).stamp_at(from.offset()).0;
        log.claim(self.segments[self.segments.len() - 1], size, weight, stamp)
    }
}

impl Items {
    /// The bytes of dead records.
    pub fn garbage(&self) -> usize {
        self.log.queues.iter().map(|queue| queue.dead).sum()
    }

    /// Frees memory without evicting, if it can. Returns whether there may be more to do.
    pub fn tidy_step(&mut self, thrift: Thrift, now: Time) -> bool {
        if !self.needs_sweep(now) {
            return self.compact_step(thrift, now);
        }
        self.sweep_step(now);
        true
    }

    /// Rewrites a few neighbouring segments into fewer, if there are any with enough garbage.
    pub fn compact_step(&mut self, thrift: Thrift, now: Time) -> bool {
        let Some((queue, window)) = self.find_garbage(thrift) else { return false };
        self.compact(queue, window, now);
        true
    }

    /// A queue, and the positions in it that are worth compacting.
    pub fn find_garbage(&mut self, thrift: Thrift) -> Option<(usize, Range<usize>)> {
        (0..self.log.queues.len()).find_map(|position| {
            let queue = &self.log.queues[position];
            // Neither the segment that is being evicted nor the one that is being filled is waste.
            // Nor is what is left at the end of a full one.
            let sealed = queue.segments.len().saturating_sub(2) * (BLOCK - self.log.usual_size());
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
                // What is left at the end of a full segment will be left again.
                free += BLOCK - segment.live - (BLOCK - segment.end).min(self.log.usual_size());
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

    fn compact(&mut self, queue: usize, window: Range<usize>, now: Time) {
        let was_seen = self.log.segment(self.log.queues[queue].segments[window.end - 1]).unseen == 0;
        self.tally.all.segments_compacted += window.len() as u64;
        let packer = Packer::new(self, queue, None, now);
        for id in self.repack(packer, window, now, Items::move_to) {
            if was_seen {
                self.log.segment_mut(id).unseen = 0;
            }
        }
    }

    /// Has `move_record` move each live record of a window of segments, and returns the segments that hold
    /// them now. These take the place of the old in their queue, so no record gains or loses age.
    pub(super) fn repack(
        &mut self,
        mut packer: Packer,
        window: Range<usize>,
        now: Time,
        mut move_record: impl FnMut(&mut Items, &mut Packer, Location, u64),
    ) -> Vec<SegmentId> {
        let sources: Vec<SegmentId> = self.log.queues[packer.queue].segments.drain(window.clone()).collect();
        for source in sources {
            let segment = self.log.segment(source);
            self.walk(
                source,
                (segment.start, segment.end),
                |_, _| true,
                |items, at, hash| {
                    if items.reclaim_if_lapsed(at, hash, now).is_none() {
                        move_record(items, &mut packer, at, hash);
                    }
                    true
                },
            );
            self.log.close(source);
        }
        for (position, &id) in (window.start..).zip(&packer.segments[packer.queued..]) {
            self.log.queues[packer.queue].segments.insert(position, id);
        }
        packer.segments
    }

    #[inline]
    pub(super) fn move_to(&mut self, packer: &mut Packer, at: Location, hash: u64) {
        let record = self.log.record(at);
        let (size, weight) = (record.size(), self.log.weight(record));
        let to = packer.claim(&mut self.log, at, size, weight);
        self.relocate(hash, at, to, weight);
    }
}
