//! What the eviction policy is told of reads and writes.

use super::Items;
use super::log::Location;
use super::policy::Standing;
use crate::clock::Time;

impl Items {
    /// Counts a read that found the record at `at`.
    #[inline]
    pub fn note_use(&mut self, at: Location, now: Time) {
        self.log.record_mut(at).note_use(now);
    }

    /// As in memcached, a lock that others keep asking for is kept.
    pub fn note_refused_add(&mut self, at: Location) {
        let record = self.log.record_mut(at);
        record.set_hits(record.hits().max(1));
    }

    #[inline]
    pub(super) fn standing(&self, at: Location) -> Standing {
        Standing { tier: self.log.queue_of(at).tier, hits: self.log.record(at).hits() }
    }

    #[inline]
    pub(super) fn admit(&mut self, hash: u64, weight: usize) -> Standing {
        let Some(wanted) = self.ghosts.wanted(hash) else { return Standing::default() };
        self.policy().admit(wanted, || weight as f32 / self.mean_weight().max(1) as f32, &self.shared.balance)
    }

    /// Tells the policy of a read that missed.
    #[inline]
    pub fn note_miss(&mut self, hash: u64) {
        if self.policy().counts_reads()
            && let Some(ghost) = self.ghosts.miss(hash)
        {
            self.shared.balance.regret(ghost, self.shared.memory.limit() / self.mean_weight().max(1));
        }
    }
}
