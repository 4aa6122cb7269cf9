//! A shard's records: segments that are filled in order, and the queues that they stand in.
//!
//! The log knows where bytes are and how many are live. It knows nothing of the index or of why
//! a record dies.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::TransparentWrapper;

use super::index::Keys;
use super::policy::Tier;
use super::record::{FILLER_SIZES, Record};
use crate::clock::Time;
use crate::memory::{BLOCK, Block, CACHE_LINE, Pages, ValueRef, prefetch};
use crate::store::routes::RouteId;
use crate::store::shared::{Shared, Stamp};

pub type SegmentId = u16;

/// A segment in the high half, and an offset in the low.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location(pub u32);

const _: () = assert!(BLOCK == 1 << 16);

impl Location {
    #[inline]
    pub fn new(segment: SegmentId, offset: usize) -> Location {
        Location(u32::from(segment) << 16 | offset as u32)
    }

    #[inline]
    pub fn segment(self) -> SegmentId {
        (self.0 >> 16) as SegmentId
    }

    #[inline]
    pub fn offset(self) -> usize {
        (self.0 & 0xffff) as usize
    }
}

/// A tier of the memory that keys share, or of a route that has a reserve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueId {
    pub owner: RouteId,
    pub tier: Tier,
}

#[derive(Default)]
pub struct Queue {
    pub id: QueueId,
    /// Oldest first. Records are appended to the last.
    pub segments: VecDeque<SegmentId>,
    /// Live bytes, pages included.
    pub weight: usize,
    /// Bytes of live records alone, and of dead ones that the eviction cursor has not passed.
    pub live: usize,
    pub dead: usize,
    /// Where the search for garbage resumes.
    pub compact_at: usize,
    pub stride: Stride,
}

/// How the compressor passes over one queue's segments, while their values do not shrink.
#[derive(Default)]
pub struct Stride {
    /// It grows by one with each segment that has next to nothing worth trying.
    pub length: usize,
    pub to_skip: usize,
}

#[derive(Default)]
pub struct Segment {
    /// The position of its queue in [`Log::queues`].
    pub queue: usize,
    /// Records lie from `start`, where eviction has got to, up to `end`.
    pub start: usize,
    pub end: usize,
    pub live: usize,
    /// Bytes, pages included, that were written to it since the compressor last saw it.
    pub unseen: usize,
    /// When it is next worth sweeping for expired records.
    pub due: Time,
    /// The number of the last ban that has been applied to it.
    pub bans_applied: u64,
    /// When the records from each offset on were written. It lets shards compare their ages.
    pub stamps: Vec<(u16, Stamp)>,
}

impl Segment {
    pub fn dead(&self) -> usize {
        self.end - self.start - self.live
    }

    /// The stamp of the record at `offset`, and the offset at which that stamp ends.
    pub fn stamp_at(&self, offset: usize) -> (Stamp, usize) {
        let next = self.stamps.partition_point(|&(from, _)| usize::from(from) <= offset);
        (self.stamps[next - 1].1, self.stamps.get(next).map_or(self.end, |&(from, _)| from.into()))
    }
}

pub struct Log {
    shared: Arc<Shared>,
    /// Apart from `segments`, because every lookup reads this and little else.
    blocks: Vec<Option<Block>>,
    segments: Vec<Segment>,
    unused_ids: Vec<SegmentId>,
    pub queues: Vec<Queue>,
    pages: Vec<Option<Arc<Pages>>>,
    unused_slots: Vec<u32>,
    /// No segment is due before this.
    pub next_due: Time,
    /// A moving average of record sizes, times 16.
    usual_size: usize,
}

impl Log {
    pub fn new(shared: Arc<Shared>) -> Log {
        Log {
            shared,
            blocks: Vec::new(),
            segments: Vec::new(),
            unused_ids: Vec::new(),
            queues: Vec::new(),
            pages: Vec::new(),
            unused_slots: Vec::new(),
            next_due: Time::NEVER,
            usual_size: 0,
        }
    }

    #[inline]
    pub fn record(&self, at: Location) -> &Record {
        let block = self.blocks[usize::from(at.segment())].as_deref().expect("the segment is in use");
        Record::wrap_ref(&block[at.offset()..])
    }

    #[inline]
    pub fn record_mut(&mut self, at: Location) -> &mut Record {
        let block = self.blocks[usize::from(at.segment())].as_deref_mut().expect("the segment is in use");
        Record::wrap_mut(&mut block[at.offset()..])
    }

    #[inline]
    pub fn value<'a>(&'a self, record: &'a Record) -> ValueRef<'a> {
        ValueRef { pages: self.pages_of(record), tail: record.tail() }
    }

    #[inline(always)]
    fn pages_of(&self, record: &Record) -> Option<&Arc<Pages>> {
        record.pages().and_then(|slot| self.pages[slot as usize].as_ref())
    }

    /// The bytes that a live record takes from the budget.
    #[inline(always)]
    pub fn weight(&self, record: &Record) -> usize {
        record.size() + self.pages_of(record).map_or(0, |pages| pages.weight())
    }

    /// Starts loading the first `lines` cache lines of a record.
    #[inline]
    pub fn prefetch_lines(&self, at: Location, lines: usize) {
        let first = &Record::peel_ref(self.record(at))[0];
        (0..lines).for_each(|line| prefetch(first, line));
    }

    #[inline]
    pub fn usual_size(&self) -> usize {
        self.usual_size / 16
    }

    /// How many cache lines nearly all records span. The processor follows very long ones itself.
    #[inline]
    pub fn usual_lines(&self) -> usize {
        (self.usual_size() + CACHE_LINE * 7 / 8).div_ceil(CACHE_LINE).clamp(2, 6)
    }

    /// For walks and appends, which come back too seldom for the processor to see the pattern.
    #[inline]
    pub fn prefetch_ahead(&self, at: Location) {
        let first = &Record::peel_ref(self.record(at))[0];
        (12..15).for_each(|line| prefetch(first, line));
    }

    #[inline]
    pub fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[usize::from(id)]
    }

    #[inline]
    pub fn segment_mut(&mut self, id: SegmentId) -> &mut Segment {
        &mut self.segments[usize::from(id)]
    }

    /// One more than the highest segment id.
    pub fn id_limit(&self) -> usize {
        self.segments.len()
    }

    pub fn is_in_use(&self, id: SegmentId) -> bool {
        self.blocks[usize::from(id)].is_some()
    }

    #[inline]
    pub fn queue_of(&self, at: Location) -> QueueId {
        self.queues[self.segment(at.segment()).queue].id
    }

    /// The position of a queue, which is made on first use. There are only a few.
    #[inline]
    pub fn queue(&mut self, id: QueueId) -> usize {
        self.queues.iter().position(|queue| queue.id == id).unwrap_or_else(|| {
            self.queues.push(Queue { id, ..Queue::default() });
            self.queues.len() - 1
        })
    }

    /// When the oldest record of a queue was written.
    pub fn oldest(&self, queue: &Queue) -> Option<Stamp> {
        let segment = self.segment(*queue.segments.front()?);
        Some(segment.stamp_at(segment.start).0)
    }

    /// Space for a record at the end of a queue.
    #[inline]
    pub fn append(&mut self, queue: usize, size: usize, weight: usize, bans_applied: u64) -> Location {
        let open = self.queues[queue].segments.back().copied();
        // A segment that has yet to see a ban would apply it to this newer record too.
        let usable = |&id: &SegmentId| self.fits(id, size) && self.segment(id).bans_applied == bans_applied;
        let segment = open.filter(usable).unwrap_or_else(|| {
            let id = self.open(queue, bans_applied);
            self.queues[queue].segments.push_back(id);
            id
        });
        let at = self.claim(segment, size, weight, self.shared.stamp());
        self.prefetch_ahead(at);
        at
    }

    #[inline]
    pub fn fits(&self, id: SegmentId, size: usize) -> bool {
        self.segment(id).end + size <= BLOCK
    }

    /// A new segment. The caller places it in `queue`.
    #[cold]
    pub fn open(&mut self, queue: usize, bans_applied: u64) -> SegmentId {
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.blocks.push(None);
            self.segments.push(Segment::default());
            SegmentId::try_from(self.segments.len() - 1).expect("a shard's budget is half of its ids")
        });
        self.blocks[usize::from(id)] = Some(self.shared.memory.block());
        *self.segment_mut(id) = Segment { queue, due: Time::NEVER, bans_applied, ..Segment::default() };
        id
    }

    /// Space for a record at the end of a segment that it fits.
    #[inline]
    pub fn claim(&mut self, id: SegmentId, size: usize, weight: usize, stamp: Stamp) -> Location {
        let segment = &mut self.segments[usize::from(id)];
        let at = Location::new(id, segment.end);
        if segment.stamps.last().is_none_or(|&(_, last)| last != stamp) {
            segment.stamps.push((segment.end as u16, stamp));
        }
        self.usual_size = self.usual_size - self.usual_size / 16 + size;
        segment.end += size;
        segment.live += size;
        segment.unseen += weight;
        let queue = &mut self.queues[segment.queue];
        queue.weight += weight;
        queue.live += size;
        at
    }

    /// Leaves up to `bytes` of garbage after the record just appended, for it to grow into.
    pub fn leave_slack(&mut self, at: Location, bytes: usize) {
        let end = at.offset() + self.record(at).size();
        let segment = &mut self.segments[usize::from(at.segment())];
        let bytes = bytes.min(BLOCK - end);
        if segment.end == end && FILLER_SIZES.contains(&bytes) {
            segment.end += bytes;
            self.queues[segment.queue].dead += bytes;
            self.record_mut(Location::new(at.segment(), end)).write_filler(bytes);
        }
    }

    /// Makes a record's place `size` bytes long, if it and a dead record after it have that many.
    /// What is left becomes one dead record. The caller writes the record to match, and reweighs it.
    #[inline]
    pub fn resize(&mut self, at: Location, size: usize) -> bool {
        let (id, old) = (at.segment(), self.record(at).size());
        if size == old {
            return true;
        }
        let end = at.offset() + old;
        let next = (end < self.segment(id).end).then(|| self.record(Location::new(id, end)));
        let room = old + next.filter(|next| next.is_dead()).map_or(0, Record::size);
        match room.checked_sub(size) {
            Some(0) => {}
            Some(left) if FILLER_SIZES.contains(&left) => {
                self.record_mut(Location::new(id, at.offset() + size)).write_filler(left);
            }
            _ => return false,
        }
        let segment = &mut self.segments[usize::from(id)];
        segment.live = segment.live + size - old;
        let queue = &mut self.queues[segment.queue];
        (queue.live, queue.dead) = (queue.live + size - old, queue.dead + old - size);
        true
    }

    /// Makes sure that the sweep comes by for a record that expires then.
    #[inline]
    pub fn note_expiry(&mut self, at: Location, expires: Time) {
        if expires != Time::NEVER {
            let segment = self.segment_mut(at.segment());
            segment.due = segment.due.min(expires);
            self.next_due = self.next_due.min(expires);
        }
    }

    /// Turns a record into garbage. Its pages, if any, stay in their slot.
    #[inline(always)]
    pub fn bury(&mut self, at: Location, weight: usize) {
        let record = self.record_mut(at);
        record.set_dead();
        let size = record.size();
        let segment = &mut self.segments[usize::from(at.segment())];
        segment.live -= size;
        let queue = &mut self.queues[segment.queue];
        queue.weight -= weight;
        queue.live -= size;
        queue.dead += size;
    }

    /// Corrects the weight of a record that was overwritten in place.
    #[inline]
    pub fn reweigh(&mut self, at: Location, old: usize, new: usize) {
        if old != new {
            let queue = &mut self.queues[self.segments[usize::from(at.segment())].queue];
            queue.weight = queue.weight - old + new;
        }
    }

    /// Moves a segment's start past dead records.
    pub fn advance(&mut self, id: SegmentId, start: usize) {
        let segment = &mut self.segments[usize::from(id)];
        self.queues[segment.queue].dead -= start - segment.start;
        segment.start = start;
    }

    /// Frees a segment with no live record. The caller takes it out of its queue.
    pub fn close(&mut self, id: SegmentId) {
        debug_assert_eq!(self.segment(id).live, 0);
        self.advance(id, self.segment(id).end);
        *self.segment_mut(id) = Segment::default();
        self.blocks[usize::from(id)] = None;
        self.unused_ids.push(id);
    }

    /// Frees a segment if nothing in it lives. One that is still being filled stays unless `even_open`.
    #[inline]
    pub fn close_if_empty(&mut self, id: SegmentId, even_open: bool) {
        let Segment { live: 0, queue, .. } = *self.segment(id) else { return };
        let segments = &mut self.queues[queue].segments;
        if segments.front() == Some(&id) && (even_open || segments.len() > 1) {
            segments.pop_front();
        } else if even_open || segments.back() != Some(&id) {
            segments.remove(segments.iter().rposition(|&other| other == id).expect("segments are queued"));
        } else {
            return;
        }
        self.close(id);
    }

    pub fn keep_pages(&mut self, pages: Arc<Pages>) -> u32 {
        pages.mark_stored();
        let slot = self.unused_slots.pop().unwrap_or_else(|| {
            self.pages.push(None);
            self.pages.len() as u32 - 1
        });
        self.pages[slot as usize] = Some(pages);
        slot
    }

    /// Empties the slot of a record that is about to die or to be overwritten.
    #[inline(always)]
    pub fn take_pages(&mut self, at: Location) -> Option<Arc<Pages>> {
        let slot = self.record(at).pages()?;
        self.unused_slots.push(slot);
        self.pages[slot as usize].take()
    }
}

impl Keys for Log {
    #[inline]
    fn hash_at(&self, at: Location) -> u64 {
        self.shared.hash(self.record(at).key())
    }

    #[inline]
    fn prefetch(&self, at: Location) {
        self.prefetch_lines(at, 2);
    }
}
