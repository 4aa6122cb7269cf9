//! The bytes of one item in a segment. Records are unaligned, and a field costs only when used.
//!
//! ```text
//! expiry  32 bits   ticks
//! shape   32 bits   key length 8 | tail length 13 | state 8 | hits 3
//! usage   24 bits   seconds at last use 22 | won 1 | fetched 1
//! key
//! flags   32 bits   if FLAGS
//! cas     64 bits   if CAS
//! pages   32 bits   if PAGES: a slot in the log's table of large values
//! form    32 bits   if COMPRESSED: a slot in the table of dictionaries 11 | the value's own length 21
//! route   24 bits   if ROUTED: route 16 | marks 8
//! routing 72 bits   if the marks say that the route has an origin: since 32 | fresh until 32 | validator length 8
//! validator         the origin's ETag or, if the marks say so, the version of the key's groups
//! tail
//! ```
//!
//! `form` says how the stored bytes stand for the value. It is the place for any other way of keeping one.

use std::num::NonZero;

use bytemuck::TransparentWrapper;

use crate::clock::Time;
use crate::command::{Cas, MAX_KEY};
use crate::memory::{BLOCK, INLINE_LIMIT};
use crate::store::routes::{RouteId, Routing, Source};
use crate::store::versions::Version;

const SHAPE: usize = 4;
const USAGE: usize = 8;
const HEADER: usize = 11;
const ROUTE: usize = 3;
const ROUTING: usize = ROUTE + 9;
/// The routing's marks: the source in the low bits, and these.
const MARKS: usize = 2;
const HAS_ORIGIN: u8 = 1 << 6;
const VERSIONED: u8 = 1 << 7;

const TAIL_SHIFT: u32 = 8;
const TAIL_BITS: u32 = 13;
const HITS_SHIFT: u32 = 29;
pub const MAX_HITS: u8 = 7;
pub const MAX_ETAG: usize = u8::MAX as usize;

const FETCHED: u32 = 1 << 23;
const WON: u32 = 1 << 22;
/// Idle time wraps after 48 days.
const USED_AT: u32 = WON - 1;

const DEAD: u32 = 1 << 21;
const FLAGS: u32 = 1 << 22;
const CAS: u32 = 1 << 23;
const PAGES: u32 = 1 << 24;
const COMPRESSED: u32 = 1 << 25;
const ROUTED: u32 = 1 << 26;

const _: () = assert!(INLINE_LIMIT <= 1 << TAIL_BITS && MAX_KEY <= u8::MAX as usize);
pub const FILLER_SIZES: std::ops::Range<usize> = HEADER..HEADER + INLINE_LIMIT;
pub const MAX_RECORD: usize = HEADER + MAX_KEY + 20 + ROUTING + MAX_ETAG + INLINE_LIMIT;
const _: () = assert!(MAX_RECORD < BLOCK / 4);

/// State that changes in place. Each is the number of a bit, counted from the start of the shape.
#[derive(Clone, Copy)]
pub enum Mark {
    /// By `md I`.
    Stale = 27,
    /// Overwritten in place, so newer than its position says.
    Rewritten = 28,
    /// A client has won the right to recache.
    Won = 32 + WON.ilog2() as isize,
}

impl Mark {
    #[inline]
    fn byte_and_bit(self) -> (usize, u8) {
        (SHAPE + self as usize / 8, 1 << (self as usize % 8))
    }
}

/// How a value was compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed(NonZero<u32>);

impl Compressed {
    const LEN_BITS: u32 = 21;

    /// `None` if either is too large.
    pub fn new(slot: usize, len: usize) -> Option<Compressed> {
        let bits = u32::try_from(slot << Compressed::LEN_BITS | len).ok();
        bits.filter(|_| len >> Compressed::LEN_BITS == 0).and_then(NonZero::new).map(Compressed)
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0.get() >> Compressed::LEN_BITS) as usize
    }

    /// The length of the value that clients see.
    #[inline]
    pub fn len(self) -> usize {
        self.0.get() as usize & ((1 << Compressed::LEN_BITS) - 1)
    }
}

/// What a read does to the hit bits, for each value of them and of [`Mark::Rewritten`].
pub struct AfterRead([u8; 16]);

impl AfterRead {
    pub fn new(hits_after: impl Fn(u8, bool) -> u8) -> AfterRead {
        AfterRead(std::array::from_fn(|bits| hits_after(bits as u8 >> 1, bits & 1 == 1)))
    }
}

/// Why a record is written, as far as eviction cares. It is not stored.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Cause {
    #[default]
    Write,
    /// An `add`, a counter or a placeholder, which may be the only copy even though it follows a miss.
    Claim,
    /// The store's own change, which is no use of the item.
    Amendment,
}

/// Everything of an item but its key and value.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a> {
    pub flags: u32,
    pub cas: Cas,
    pub expires: Time,
    pub routing: Option<Routing>,
    /// The key's route, if that has no origin.
    pub family: RouteId,
    pub etag: &'a [u8],
    /// It takes the place of the ETag.
    pub version: Option<Version>,
    /// Only [`super::Items::restate`] sets it, since any other write brings a raw value.
    pub compressed: Option<Compressed>,
    pub stale: bool,
    pub won: bool,
    pub fetched: bool,
    pub cause: Cause,
}

impl Attributes<'_> {
    #[inline]
    pub fn route(&self) -> RouteId {
        self.routing.map_or(self.family, |routing| routing.route)
    }

    #[inline]
    fn validator(&self) -> &[u8] {
        self.version.as_ref().map_or(self.etag, bytemuck::bytes_of)
    }
}

/// A record about to be written.
pub struct Draft<'a> {
    pub key: &'a [u8],
    pub tail: &'a [u8],
    pub pages: Option<u32>,
    pub attributes: &'a Attributes<'a>,
}

impl Draft<'_> {
    #[inline]
    fn shape(&self) -> u32 {
        let bit = |present: bool, bit: u32| if present { bit } else { 0 };
        let attributes = self.attributes;
        self.key.len() as u32
            | (self.tail.len() as u32) << TAIL_SHIFT
            | bit(attributes.flags != 0, FLAGS)
            | bit(attributes.cas != Cas::NONE, CAS)
            | bit(self.pages.is_some(), PAGES)
            | bit(attributes.route() != RouteId::NONE, ROUTED)
            | bit(attributes.stale, 1 << Mark::Stale as u32)
            | bit(attributes.compressed.is_some(), COMPRESSED)
    }

    #[inline]
    pub fn size(&self) -> usize {
        let routing = match self.attributes.routing {
            Some(_) => ROUTING + self.attributes.validator().len(),
            None if self.attributes.family != RouteId::NONE => ROUTE,
            None => 0,
        };
        offset_of(ROUTED, self.shape()) + routing + self.tail.len()
    }
}

/// Where an optional field lies, or would lie.
#[inline]
fn offset_of(field: u32, shape: u32) -> usize {
    let width = |bit: u32, bytes: usize| if bit < field && shape & bit != 0 { bytes } else { 0 };
    HEADER
        + (shape & 0xff) as usize
        + width(FLAGS, 4)
        + width(CAS, 8)
        + width(PAGES, 4)
        + width(COMPRESSED, 4)
}

/// The bytes from a record's start to the end of its segment.
#[derive(TransparentWrapper)]
#[repr(transparent)]
pub struct Record([u8]);

impl Record {
    #[inline]
    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        self.0[at..at + N].try_into().expect("the slice has N bytes")
    }

    #[inline]
    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array(at))
    }

    #[inline]
    fn put(&mut self, at: usize, bytes: &[u8]) -> usize {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        at + bytes.len()
    }

    #[inline]
    fn shape(&self) -> u32 {
        self.word(SHAPE)
    }

    #[inline]
    fn field(&self, field: u32) -> Option<usize> {
        let shape = self.shape();
        (shape & field != 0).then(|| offset_of(field, shape))
    }

    #[inline(always)]
    pub fn write(&mut self, draft: &Draft<'_>, hits: u8, now: Time) {
        let attributes = draft.attributes;
        self.set_expires(attributes.expires);
        self.put(SHAPE, &(draft.shape() | u32::from(hits) << HITS_SHIFT).to_le_bytes());
        self.set_usage(
            if attributes.fetched { FETCHED } else { 0 } | if attributes.won { WON } else { 0 },
            now,
        );
        let mut at = self.put(HEADER, draft.key);
        if attributes.flags != 0 {
            at = self.put(at, &attributes.flags.to_le_bytes());
        }
        if attributes.cas != Cas::NONE {
            at = self.put(at, &attributes.cas.0.to_le_bytes());
        }
        if let Some(slot) = draft.pages {
            at = self.put(at, &slot.to_le_bytes());
        }
        if let Some(compressed) = attributes.compressed {
            at = self.put(at, &compressed.0.get().to_le_bytes());
        }
        if let Some(routing) = attributes.routing {
            self.0[at + MARKS] = HAS_ORIGIN | attributes.version.map_or(0, |_| VERSIONED);
            self.set_routing(routing);
            at = self.put(at + ROUTING - 1, &[attributes.validator().len() as u8]);
            at = self.put(at, attributes.validator());
        } else if attributes.family != RouteId::NONE {
            at = self.put(at, &attributes.family.0.to_le_bytes());
            at = self.put(at, &[0]);
        }
        self.put(at, draft.tail);
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.tail_start() + self.tail_len()
    }

    /// Its size apart from its value, and from the fields that say how that is kept.
    pub fn size_without_value(&self) -> usize {
        self.tail_start() - offset_of(ROUTED, self.shape()) + offset_of(PAGES, self.shape())
    }

    /// Whether `attributes` need just the optional fields that it has.
    #[inline]
    pub fn has_fields_of(&self, attributes: &Attributes<'_>) -> bool {
        (self.cas() == Cas::NONE) == (attributes.cas == Cas::NONE) && self.etag().is_empty()
    }

    /// Adds to the tail, over bytes that the caller has freed, and takes on derived `attributes`.
    #[inline]
    pub fn extend(&mut self, more: &[u8], attributes: &Attributes<'_>, now: Time) {
        self.put(self.size(), more);
        let shape = self.shape() + ((more.len() as u32) << TAIL_SHIFT);
        self.put(SHAPE, &(shape & !(1 << Mark::Stale as u32)).to_le_bytes());
        self.set_expires(attributes.expires);
        self.set_usage(0, now);
        if let Some(at) = self.field(CAS) {
            self.put(at, &attributes.cas.0.to_le_bytes());
        }
        if let Some(routing) = attributes.routing {
            self.set_routing(routing);
        }
    }

    /// Makes this a dead record of `size` bytes, one of [`FILLER_SIZES`].
    #[inline]
    pub fn write_filler(&mut self, size: usize) {
        self.put(SHAPE, &(DEAD | ((size - HEADER) as u32) << TAIL_SHIFT).to_le_bytes());
    }

    /// The whole record, for moving it.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0[..self.size()]
    }

    /// Writes to `out` a copy of a raw record that has the compressed form of its value.
    pub fn copy_compressed(
        &self,
        pages: Option<u32>,
        compressed: Compressed,
        tail: &[u8],
        out: &mut Vec<u8>,
    ) {
        out.clear();
        out.extend_from_slice(&self.0[..offset_of(PAGES, self.shape())]);
        out.extend(pages.into_iter().chain([compressed.0.get()]).flat_map(u32::to_le_bytes));
        out.extend_from_slice(&self.0[offset_of(ROUTED, self.shape())..self.tail_start()]);
        out.extend_from_slice(tail);
        let changed = COMPRESSED | PAGES | ((1 << TAIL_BITS) - 1) << TAIL_SHIFT;
        let bits = COMPRESSED | pages.map_or(0, |_| PAGES) | (tail.len() as u32) << TAIL_SHIFT;
        Record::wrap_mut(out).set_bits(changed, bits);
    }

    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) {
        self.put(0, bytes);
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.0[HEADER..HEADER + usize::from(self.0[SHAPE])]
    }

    /// Two overlapping loads cover the usual lengths, for less than a call to `memcmp`.
    #[inline(always)]
    pub fn has_key(&self, key: &[u8]) -> bool {
        let own = self.key();
        match key.len() {
            len if len != own.len() => false,
            8..=16 => {
                own.first_chunk::<8>() == key.first_chunk() && own.last_chunk::<8>() == key.last_chunk()
            }
            17..=32 => {
                own.first_chunk::<16>() == key.first_chunk() && own.last_chunk::<16>() == key.last_chunk()
            }
            _ => own == key,
        }
    }

    #[inline]
    fn tail_start(&self) -> usize {
        let (shape, at) = (self.shape(), offset_of(ROUTED, self.shape()));
        if shape & ROUTED == 0 {
            at
        } else if self.0[at + MARKS] & HAS_ORIGIN == 0 {
            at + ROUTE
        } else {
            at + ROUTING + usize::from(self.0[at + ROUTING - 1])
        }
    }

    #[inline]
    fn tail_len(&self) -> usize {
        (self.shape() >> TAIL_SHIFT) as usize & ((1 << TAIL_BITS) - 1)
    }

    #[inline]
    pub fn tail(&self) -> &[u8] {
        &self.0[self.tail_start()..][..self.tail_len()]
    }

    #[inline]
    pub fn expires(&self) -> Time {
        Time(self.word(0))
    }

    #[inline]
    pub fn set_expires(&mut self, expires: Time) {
        self.put(0, &expires.0.to_le_bytes());
    }

    #[inline]
    pub fn flags(&self) -> u32 {
        self.field(FLAGS).map_or(0, |at| self.word(at))
    }

    #[inline]
    pub fn cas(&self) -> Cas {
        self.field(CAS).map_or(Cas::NONE, |at| Cas(u64::from_le_bytes(self.array(at))))
    }

    #[inline]
    pub fn pages(&self) -> Option<u32> {
        self.field(PAGES).map(|at| self.word(at))
    }

    #[inline(always)]
    pub fn compressed(&self) -> Option<Compressed> {
        NonZero::new(self.word(self.field(COMPRESSED)?)).map(Compressed)
    }

    /// Its route, with or without an origin.
    #[inline(always)]
    pub fn route(&self) -> RouteId {
        self.field(ROUTED).map_or(RouteId::NONE, |at| RouteId(u16::from_le_bytes(self.array(at))))
    }

    /// Where its route lies, if the marks under `mask` are `marks`.
    #[inline(always)]
    fn route_marked(&self, mask: u8, marks: u8) -> Option<usize> {
        self.field(ROUTED).filter(|at| self.0[at + MARKS] & mask == marks)
    }

    #[inline(always)]
    pub fn routing(&self) -> Option<Routing> {
        const SOURCES: [Source; 4] = [Source::Client, Source::Origin, Source::Prefetch, Source::Placeholder];
        let at = self.route_marked(HAS_ORIGIN, HAS_ORIGIN)?;
        Some(Routing {
            route: RouteId(u16::from_le_bytes(self.array(at))),
            source: SOURCES[usize::from(self.0[at + MARKS]) % SOURCES.len()],
            since: Time(self.word(at + 3)),
            fresh_until: Time(self.word(at + 7)),
        })
    }

    pub fn source(&self) -> Option<Source> {
        self.routing().map(|routing| routing.source)
    }

    /// Whether its value came from an origin.
    pub fn is_loaded(&self) -> bool {
        self.routing().is_some_and(|routing| routing.is_loaded())
    }

    /// Only for a record that already has routing.
    #[inline]
    pub fn set_routing(&mut self, routing: Routing) {
        let mut at = self.field(ROUTED).expect("a routed record");
        at = self.put(at, &routing.route.0.to_le_bytes());
        at = self.put(at, &[self.0[at] & VERSIONED | HAS_ORIGIN | routing.source as u8]);
        at = self.put(at, &routing.since.0.to_le_bytes());
        self.put(at, &routing.fresh_until.0.to_le_bytes());
    }

    pub fn etag(&self) -> &[u8] {
        let routing = self.route_marked(HAS_ORIGIN | VERSIONED, HAS_ORIGIN);
        routing.map_or(&[], |at| &self.0[at + ROUTING..self.tail_start()])
    }

    #[inline(always)]
    pub fn version(&self) -> Option<Version> {
        let at = self.route_marked(VERSIONED, VERSIONED)?;
        Some(bytemuck::pod_read_unaligned(&self.0[at + ROUTING..][..size_of::<Version>()]))
    }

    /// Without the ETag, which would borrow the record.
    #[inline(always)]
    pub fn attributes(&self) -> Attributes<'static> {
        Attributes {
            flags: self.flags(),
            cas: self.cas(),
            expires: self.expires(),
            routing: self.routing(),
            family: self.route_marked(HAS_ORIGIN, 0).map_or(RouteId::NONE, |_| self.route()),
            etag: &[],
            version: self.version(),
            compressed: None,
            stale: self.is(Mark::Stale),
            won: self.is(Mark::Won),
            fetched: self.fetched(),
            cause: Cause::default(),
        }
    }

    #[inline]
    fn set_bits(&mut self, mask: u32, bits: u32) {
        self.put(SHAPE, &(self.shape() & !mask | bits).to_le_bytes());
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        self.shape() & DEAD != 0
    }

    #[inline]
    pub fn set_dead(&mut self) {
        self.set_bits(DEAD, DEAD);
    }

    #[inline]
    pub fn is(&self, mark: Mark) -> bool {
        let (byte, bit) = mark.byte_and_bit();
        self.0[byte] & bit != 0
    }

    #[inline]
    pub fn set(&mut self, mark: Mark, on: bool) {
        let (byte, bit) = mark.byte_and_bit();
        self.0[byte] = self.0[byte] & !bit | if on { bit } else { 0 };
    }

    #[inline]
    pub fn hits(&self) -> u8 {
        (self.shape() >> HITS_SHIFT) as u8
    }

    #[inline]
    pub fn set_hits(&mut self, hits: u8) {
        self.set_bits(u32::from(MAX_HITS) << HITS_SHIFT, u32::from(hits) << HITS_SHIFT);
    }

    #[inline]
    fn usage(&self) -> u32 {
        self.word(USAGE - 1) >> 8
    }

    #[inline]
    fn set_usage(&mut self, marks: u32, now: Time) {
        let usage = now.seconds() & USED_AT | marks;
        self.put(USAGE, &usage.to_le_bytes()[..3]);
    }

    #[inline]
    pub fn fetched(&self) -> bool {
        self.usage() & FETCHED != 0
    }

    #[inline]
    pub fn idle_seconds(&self, now: Time) -> u32 {
        match now.seconds().wrapping_sub(self.usage()) & USED_AT {
            // Another thread read its clock a moment after ours.
            USED_AT => 0,
            idle => idle,
        }
    }

    #[inline]
    pub fn count_read(&mut self, after_read: &AfterRead) {
        const _: () = assert!(Mark::Rewritten as u32 == HITS_SHIFT - 1);
        self.set_hits(after_read.0[(self.shape() >> (HITS_SHIFT - 1)) as usize]);
    }

    /// Counts a read, and notes its time.
    #[inline]
    pub fn note_use(&mut self, after_read: &AfterRead, now: Time) {
        self.count_read(after_read);
        self.set_usage(FETCHED | self.usage() & WON, now);
    }
}
