//! Looking at the store without using it: totals and listings.

use super::counters::Totals;
use super::items::Entry;
use super::routes::RouteId;
use super::{Key, Store};
use crate::clock::Time;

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

impl Store {
    pub fn totals(&self, now: Time) -> Totals {
        let mut totals = Totals::default();
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.tally().add_to(&mut totals);
            shard.items.add_to(&mut totals, now);
        }
        totals
    }

    /// Zeroes the counters of one route, or all counters.
    pub fn reset_counters(&self, only: Option<RouteId>) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.tally().reset(only);
            shard.items.tally().reset(only);
            if only.is_none() {
                *shard.read_sample() = Default::default();
            }
            shard.items.report_reads();
        }
        if only.is_none() {
            self.shared.sample.lock().restart();
        }
    }

    /// Multiples of the memory limit, each with the hit ratio that recent reads would have had with that
    /// much. There is no answer until there have been enough reads.
    pub fn sizing(&self) -> Option<[(f64, f64); 4]> {
        self.shards.iter().for_each(|shard| shard.lock().items.report_reads());
        self.shared.sample.lock().sizing()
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
        let found = shard.items.find(key, now).ok();
        let found = found.map(|at| if with_cas { shard.items.give_cas(key, at, now) } else { at });
        show(found.map(|at| shard.items.entry(at, now)).as_ref());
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
        let items = &self.shards[cursor.shard].lock().items;
        let (found, bucket) = items.scan(cursor.bucket, now);
        found.into_iter().for_each(|at| show(&items.entry(at, now)));
        let next_shard = ListCursor { shard: cursor.shard + 1, bucket: 0 };
        bucket
            .map(|bucket| ListCursor { bucket, ..cursor })
            .or((next_shard.shard < self.shards.len()).then_some(next_shard))
    }

    /// Panics unless the index, the log and the counts agree.
    pub fn check_invariants(&self) {
        self.shards.iter().for_each(|shard| shard.lock().items.check_invariants());
    }
}
