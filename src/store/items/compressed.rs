//! Compressed records: handing raw values to the compressor, taking its results, and reading them.
//!
//! What must stay true: in each queue, the segments that the compressor has yet to see come last.

use std::sync::Arc;

use bytemuck::TransparentWrapper;

use super::Items;
use super::compact::Packer;
use super::log::{Location, SegmentId, Stride};
use super::policy::Policy;
use super::record::{Attributes, Compressed, Record};
use crate::clock::Time;
use crate::memory::{BLOCK, INLINE_LIMIT, Pages, Value, ValueRef, ValueWriter};
use crate::store::Key;
use crate::store::codec::{Dictionary, decompress};
use crate::store::routes::RouteId;

/// A shorter value has little to give. A longer one would cost too much at each hit: time under the
/// shard's lock, and a copy for each reader.
pub const COMPRESSIBLE_SIZES: std::ops::RangeInclusive<usize> = 24..=128 << 10;
/// However many segments in a row had next to nothing worth trying, one in this many is still looked at.
const LONGEST_STRIDE: usize = 64;
/// A segment that is still being filled is due once it stands for this many bytes, as with large values.
const DUE_BYTES: usize = 4 * BLOCK;

/// Copies of the raw records of one segment.
pub struct RawSegment {
    id: SegmentId,
    end: usize,
    records: Vec<u8>,
    /// For each copy: where the original lies, where the copy starts, and the pages that they share.
    places: Vec<(Location, usize, Option<Arc<Pages>>)>,
}

pub struct RawValue<'a> {
    at: Location,
    pub key: &'a [u8],
    pub route: RouteId,
    pub value: ValueRef<'a>,
}

impl RawSegment {
    pub fn values(&self) -> impl Iterator<Item = RawValue<'_>> {
        self.places.iter().map(|(at, start, pages)| {
            let record = Record::wrap_ref(&self.records[*start..]);
            let value = ValueRef { pages: pages.as_ref(), tail: record.tail() };
            RawValue { at: *at, key: record.key(), route: record.route(), value }
        })
    }
}

/// The compressed form of a value.
pub struct Shrunk {
    pub value: Value,
    pub dictionary: Option<Arc<Dictionary>>,
}

impl Items {
    /// Whether the keys of a route, or of none, are to be compressed.
    pub fn compresses(&self, route: RouteId) -> bool {
        self.routes.get(route).and_then(|rules| rules.compress).unwrap_or(self.shared.options.compress)
    }

    /// The next segment for the compressor: the first unseen one of the queue that has most of them.
    fn next_raw(&mut self) -> Option<SegmentId> {
        let memory = &self.shared.memory;
        let is_evicting = self.policy() != Policy::Ttl && !memory.has_room_for(memory.limit() / 64);
        loop {
            let due = self.log.queues.iter().enumerate().filter_map(|(number, queue)| {
                let position = queue.segments.partition_point(|&id| self.log.segment(id).unseen == 0);
                let (id, waiting) = (*queue.segments.get(position)?, queue.segments.len() - position);
                (waiting > 1 || self.log.segment(id).unseen >= DUE_BYTES).then_some((waiting, number, id))
            });
            let (waiting, number, id) = due.max()?;
            let queue = &mut self.log.queues[number];
            // A compressor that has fallen behind must not spend itself on what is about to be evicted.
            let is_too_old = is_evicting && waiting > 2 + queue.segments.len() / 4;
            if !is_too_old && queue.stride.to_skip == 0 {
                return Some(id);
            }
            queue.stride.to_skip = queue.stride.to_skip.saturating_sub(1);
            self.log.segment_mut(id).unseen = 0;
        }
    }

    pub fn copy_raw(&mut self, now: Time) -> Option<RawSegment> {
        let id = self.next_raw()?;
        let (mut offset, end) = (self.log.segment(id).start, self.log.segment(id).end);
        let (mut records, mut places) = (Vec::with_capacity(BLOCK), Vec::new());
        while offset < end {
            let at = Location::new(id, offset);
            let record = self.log.record(at);
            offset += record.size();
            let is_live = !record.is_dead() && self.lapsed(at, record, now).is_none();
            if is_live && record.compressed().is_none() && self.compresses(record.route()) {
                let value = self.log.value(record);
                if COMPRESSIBLE_SIZES.contains(&value.len()) {
                    places.push((at, records.len(), value.pages.cloned()));
                    records.extend_from_slice(record.bytes());
                }
            }
        }
        Some(RawSegment { id, end, records, places })
    }

    /// Notes how many values of a segment were worth trying to compress. A few always are, by chance.
    pub fn note_prospects(&mut self, raw: &RawSegment, tried: usize) {
        let queue = self.log.segment(raw.id).queue;
        let stride = &mut self.log.queues[queue].stride;
        if tried > raw.places.len() / 64 {
            *stride = Stride::default();
        } else {
            *stride = Stride { to_skip: stride.length, length: (stride.length + 1).min(LONGEST_STRIDE - 1) };
        }
    }

    /// Rewrites a segment with the `shrunk` form of each of its values that is still the same. It joins the
    /// segment before it, so that both are full, and every record keeps its place in the queue. If `shrunk`
    /// ends early, the rest is left for another step.
    pub fn swap_in(&mut self, raw: &RawSegment, shrunk: Vec<Option<Shrunk>>, now: Time) {
        let queue = self.log.segment(raw.id).queue;
        let segments = &self.log.queues[queue].segments;
        let Some(position) = segments.iter().rposition(|&id| id == raw.id) else { return };
        let before = position.checked_sub(1).map(|position| segments[position]);
        if before.is_some_and(|id| self.log.segment(id).unseen > 0) {
            // The segment has gone, and its id has been given to a newer one.
            return;
        }
        let has_grown = self.log.segment(raw.id).end != raw.end;
        let (has_ended_early, mut has_shrunk) = (shrunk.len() < raw.places.len(), false);
        let mut segments = vec![raw.id];
        if shrunk.iter().any(Option::is_some) {
            let mut results = raw.values().zip(shrunk).peekable();
            let packer = Packer::new(self, queue, before, now);
            segments = self.repack(packer, position..position + 1, now, |items, packer, at, hash| {
                while results.next_if(|(raw, _)| raw.at.0 < at.0).is_some() {}
                let result =
                    results.next_if(|(raw, _)| raw.at == at).filter(|(raw, _)| items.still_holds(raw));
                match result.and_then(|(_, shrunk)| items.move_shrunk(packer, at, hash, shrunk?)) {
                    Some(()) => has_shrunk = true,
                    None => items.move_to(packer, at, hash),
                }
            });
        }
        if !(has_grown || has_ended_early && has_shrunk) {
            segments.into_iter().for_each(|id| self.log.segment_mut(id).unseen = 0);
        }
    }

    fn still_holds(&self, raw: &RawValue<'_>) -> bool {
        let record = self.log.record(raw.at);
        let value = self.log.value(record);
        record.compressed().is_none()
            && (record.key(), record.route(), value.tail) == (raw.key, raw.route, raw.value.tail)
            && value.pages.map(Arc::as_ptr) == raw.value.pages.map(Arc::as_ptr)
    }

    fn move_shrunk(&mut self, packer: &mut Packer, at: Location, hash: u64, shrunk: Shrunk) -> Option<()> {
        let Shrunk { value, dictionary } = shrunk;
        let compressed = self.dictionaries.add(dictionary, self.value_len(at), value.as_ref().len())?;
        let (route, old_weight) = (self.log.record(at).route(), self.log.weight(self.log.record(at)));
        self.log.take_pages(at).into_iter().for_each(Pages::disown);
        let pages_weight = value.pages.as_ref().map_or(0, |pages| pages.weight());
        let slot = value.pages.map(|pages| self.log.keep_pages(pages));
        self.log.record(at).copy_compressed(slot, compressed, &value.tail, &mut self.scratch);
        let weight = self.scratch.len() + pages_weight;
        if route != RouteId::NONE {
            let bytes = &mut self.tally.route(route).bytes;
            *bytes = *bytes - old_weight as u64 + weight as u64;
        }
        let to = packer.claim(&mut self.log, at, self.scratch.len(), weight);
        self.relocate_scratch(hash, at, to, old_weight);
        self.note_shrunk(hash, weight);
        Some(())
    }

    /// Lends a record's value to `reader`.
    #[inline(always)]
    pub fn read_value<T>(&mut self, at: Location, reader: impl FnOnce(ValueRef<'_>) -> T) -> T {
        let large;
        let value = match self.log.record(at).compressed() {
            None => self.log.value(self.log.record(at)),
            Some(compressed) if compressed.len() < INLINE_LIMIT => {
                self.decompress_small(at, compressed).into()
            }
            Some(compressed) => {
                large = self.decompress_large(at, compressed);
                large.as_ref()
            }
        };
        reader(value)
    }

    /// Each reader of a large compressed value gets a copy of its own, which must not break the bound on memory.
    #[inline]
    pub fn has_room_to_read(&self, at: Location) -> bool {
        let copy = self.log.record(at).compressed().map_or(0, Compressed::len);
        copy < INLINE_LIMIT || self.shared.memory.budget.can_hold(copy)
    }

    fn decompress_small(&mut self, at: Location, compressed: Compressed) -> &[u8] {
        self.decompressed.resize(INLINE_LIMIT, 0);
        let value = &mut self.decompressed[..compressed.len()];
        assert!(decompress(self.log.record(at).tail(), self.dictionaries.get(compressed), value));
        value
    }

    fn decompress_large(&self, at: Location, compressed: Compressed) -> Value {
        let (stored, mut value) = (self.log.value(self.log.record(at)), vec![0; compressed.len()]);
        assert!(decompress(&stored.contiguous(), self.dictionaries.get(compressed), &mut value));
        let mut writer = ValueWriter::new(&self.shared.memory, self.shared.memory.clients.charge(0));
        writer.push(&value);
        writer.finish()
    }

    /// Makes sure that a record is raw, because its value is about to be extended.
    #[inline]
    pub(super) fn make_raw(
        &mut self,
        key: Key<'_>,
        at: Location,
        attributes: &Attributes<'_>,
        now: Time,
    ) -> Location {
        if self.log.record(at).compressed().is_none() {
            return at;
        }
        let value = self.read_value(at, |value| value.to_value());
        self.put(key, Some(at), value.as_ref(), attributes, now)
    }
}
