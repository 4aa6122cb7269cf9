//! What the eviction policy and the sample are told of reads and writes.

use super::Items;
use super::log::Location;
use super::policy::{Arrival, Epoch, PROMISE, Policy, Standing, Tier};
use super::record::{Attributes, Cause, Mark};
use super::sample::{Reads, Sample, Seen};
use crate::clock::Time;
use crate::store::shared::Stamp;

/// What the index takes for each item.
const INDEX_BYTES: usize = 9;
/// A shard adds to the store's clock in steps of this many bytes, so that threads seldom meet there.
const CLOCK_STEP: usize = 16 << 10;

/// What a shard has yet to tell the whole store, and what it last heard.
#[derive(Default)]
pub struct Usage {
    /// A copy of [`Sample::mask`], so that a key that is not sampled costs one test.
    mask: u64,
    reads: Reads,
    written: usize,
    stamp: Stamp,
}

/// The mark and the hit bits of a record that has just been written.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub hits: u8,
    pub rewritten: bool,
}

impl Attributes<'_> {
    /// Whether a client wrote it. Anything else is in the origin, or was there already.
    #[inline]
    pub(super) fn is_from_client(&self) -> bool {
        self.cause != Cause::Amendment && !self.routing.is_some_and(|routing| routing.is_loaded())
    }
}

impl Items {
    #[inline(always)]
    fn is_sampled(&self, hash: u64) -> bool {
        hash & self.usage.mask == 0
    }

    /// Brings the sample up to date with this shard, and lends it to `tell`.
    fn with_sample(&mut self, now: Option<Time>, tell: impl FnOnce(&mut Sample)) {
        let mut sample = self.shared.sample.lock();
        sample.follow_limit(self.shared.memory.limit());
        sample.count(std::mem::take(&mut self.usage.reads), now);
        tell(&mut sample);
        self.usage.mask = sample.mask();
    }

    /// As [`Items::with_sample`], for a key that was sampled when this shard last looked.
    fn with_sampled(&mut self, hash: u64, now: Option<Time>, tell: impl FnOnce(&mut Sample)) {
        self.with_sample(now, |sample| {
            if hash & sample.mask() == 0 {
                tell(sample);
            }
        });
    }

    /// Hands over the reads that have been counted since the last sampled key.
    pub fn report_reads(&mut self) {
        self.with_sample(None, |_| {});
    }

    #[inline(always)]
    pub fn count_hit(&mut self) {
        self.usage.reads.hits += 1;
    }

    /// Tells the policy of a read, a touch or a count that found the record at `at`.
    #[inline(always)]
    pub fn note_use(&mut self, hash: u64, at: Location, now: Time) {
        self.log.record_mut(at).note_use(&self.after_read, now);
        if self.is_sampled(hash) {
            self.sample_use(hash, at, now);
        }
    }

    /// As in memcached, asking for a lock counts as using it.
    pub fn note_refused_add(&mut self, hash: u64, at: Location, now: Time) {
        self.log.record_mut(at).count_read(&self.after_read);
        if self.is_sampled(hash) {
            self.sample_use(hash, at, now);
        }
    }

    #[cold]
    fn sample_use(&mut self, hash: u64, at: Location, now: Time) {
        let record = self.log.record(at);
        let seen = Seen { hash, weight: self.log.weight(record) + INDEX_BYTES, expires: record.expires() };
        self.with_sampled(hash, Some(now), |sample| sample.hit(seen, now));
    }

    /// Tells the policy of a read that missed.
    #[inline]
    pub fn note_miss(&mut self, hash: u64, now: Time) {
        self.usage.reads.misses += 1;
        if self.policy().counts_reads() {
            self.ghosts.miss(hash, self.shared.evicted.read());
        }
        if self.is_sampled(hash) {
            self.sample_miss(hash, now);
        }
    }

    #[cold]
    fn sample_miss(&mut self, hash: u64, now: Time) {
        self.with_sampled(hash, Some(now), |sample| sample.miss(hash, now));
    }

    /// Tells of a key that is deleted or purged, whether or not it has a record: more memory might have.
    #[inline]
    pub fn note_dropped(&mut self, hash: u64) {
        if self.is_sampled(hash) {
            self.sample_drop(hash);
        }
    }

    #[cold]
    fn sample_drop(&mut self, hash: u64) {
        self.with_sampled(hash, None, |sample| sample.remove(hash));
    }

    /// Tells of a record that has been compressed.
    #[inline]
    pub(super) fn note_shrunk(&mut self, hash: u64, weight: usize) {
        if self.is_sampled(hash) {
            self.shared.sample.lock().reweigh(hash, weight + INDEX_BYTES);
        }
    }

    #[inline]
    pub(super) fn note_verdict(&mut self, hash: u64, standing: Standing, reprieve: Option<Standing>) {
        if self.is_sampled(hash) {
            self.sample_verdict(hash, standing, reprieve);
        }
    }

    #[cold]
    fn sample_verdict(&mut self, hash: u64, standing: Standing, reprieve: Option<Standing>) {
        self.shared.sample.lock().pass_cursor(hash, standing, reprieve);
    }

    /// Tells of a write that more memory would have taken.
    pub fn note_refused_write(&mut self, hash: u64, weight: usize, expires: Time, now: Time) {
        self.note_write(hash, weight, expires, false, now);
    }

    #[inline(always)]
    pub(super) fn note_write(
        &mut self,
        hash: u64,
        weight: usize,
        expires: Time,
        is_promised: bool,
        now: Time,
    ) {
        if self.is_sampled(hash) {
            self.sample_write(Seen { hash, weight: weight + INDEX_BYTES, expires }, is_promised, now);
        }
    }

    #[cold]
    fn sample_write(&mut self, seen: Seen, is_promised: bool, now: Time) {
        let mean_weight = self.mean_weight() + INDEX_BYTES;
        self.with_sampled(seen.hash, Some(now), |sample| {
            sample.follow_weight(mean_weight);
            sample.write(seen, is_promised, now);
        });
    }

    /// Moves the clock by which records age.
    #[inline]
    pub(super) fn count_written(&mut self, bytes: usize) {
        self.usage.written += bytes;
        if self.usage.written >= CLOCK_STEP {
            self.report_written();
        }
    }

    #[cold]
    fn report_written(&mut self) {
        self.shared.note_written(std::mem::take(&mut self.usage.written));
        let stamp = self.shared.stamp();
        // If items have become much larger, no key may be sampled until the rate has followed.
        if std::mem::replace(&mut self.usage.stamp, stamp) != stamp && self.index.len() > 0 {
            let mean_weight = self.mean_weight() + INDEX_BYTES;
            self.with_sample(None, |sample| sample.follow_weight(mean_weight));
        }
    }

    /// Where the first record of a key goes.
    #[inline]
    pub(super) fn admit(&mut self, hash: u64, weight: usize, attributes: &Attributes<'_>) -> Standing {
        self.count_written(weight + INDEX_BYTES);
        let wanted = self.ghosts.wanted(hash);
        let is_promised =
            attributes.is_from_client() && (wanted.is_none() || attributes.cause == Cause::Claim);
        self.policy().admit(Arrival { is_promised, ghost: wanted.and_then(|wanted| wanted.ghost) })
    }

    #[inline]
    fn marks(&self, at: Location) -> Marks {
        let record = self.log.record(at);
        Marks { hits: record.hits(), rewritten: record.is(Mark::Rewritten) }
    }

    /// The marks for a record that is about to be written over the one at `at`.
    #[inline]
    pub(super) fn overwrite(&mut self, at: Location, weight: usize, attributes: &Attributes<'_>) -> Marks {
        let old = self.marks(at);
        if self.policy() != Policy::Lru {
            return Marks { rewritten: true, ..old };
        } else if !attributes.is_from_client() {
            return old;
        }
        let Epoch(hits) = Epoch::of(self.shared.stamp());
        // One busy counter must not use up the time that other keys were promised.
        if !old.rewritten || old.hits != hits {
            self.count_written(weight + INDEX_BYTES);
        }
        Marks { hits, rewritten: true }
    }

    /// Where a record goes that replaces the one at `at` and does not fit there.
    #[inline]
    pub(super) fn succeed(
        &mut self,
        at: Location,
        weight: usize,
        attributes: &Attributes<'_>,
    ) -> (Tier, Marks) {
        if attributes.cause != Cause::Amendment {
            self.count_written(weight + INDEX_BYTES);
        }
        if self.policy() != Policy::Lru {
            return (Tier::Probation, Marks { rewritten: false, ..self.marks(at) });
        } else if attributes.is_from_client() {
            let Standing { tier, hits } = Standing::OVERWRITTEN;
            return (tier, Marks { hits, rewritten: false });
        }
        // Only a client's write makes a promise, so one that has run out must not start again.
        let age = self.shared.stamp().wrapping_sub(self.log.segment(at.segment()).stamp_at(at.offset()).0);
        match self.log.queue_of(at).tier {
            Tier::Promised if age >= PROMISE => (Tier::Main, self.marks(at)),
            tier => (tier, self.marks(at)),
        }
    }
}
