//! One shard: an index over a log. It reads no clock, takes no lock and does no I/O.
//!
//! What must stay true: each live record has exactly one index entry, and a lookup never returns
//! a record that has expired or been banned, or whose group has changed.

use std::sync::Arc;

use super::ban::{Bans, Scope};
use super::counters::{Counters, RouteCounters};
use super::fills::Fills;
use super::ghost::Ghosts;
use super::index::{Index, Lead};
use super::log::{Location, Log, QueueId};
use super::policy::{Allowance, Policy, Standing};
use super::record::{Attributes, Draft, Mark, Record};
use super::routes::{RouteId, RouteTable};
use super::shared::Shared;
use super::sweep::Lap;
use super::{Key, SHARD_BITS};
use crate::clock::Time;
use crate::command::{Cas, Item, Recache};
use crate::memory::{INLINE_LIMIT, PAGE, Pages, Value, ValueRef, ValueWriter, prefetch};

/// Why a lookup found nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    Absent,
    Expired,
    Flushed,
}

pub struct Shard {
    pub(super) shared: Arc<Shared>,
    pub(super) index: Index,
    pub(super) log: Log,
    pub(super) bans: Bans,
    pub(super) ghosts: Ghosts,
    pub(super) allowance: Allowance,
    pub(super) routes: Arc<RouteTable>,
    pub(super) fills: Fills,
    pub(super) lap: Lap,
    pub(super) counters: Counters,
    /// By route id.
    pub(super) route_counters: Vec<RouteCounters>,
    /// Holds a record's bytes while its log is being changed.
    pub(super) scratch: Vec<u8>,
    /// The shard's number is in the low bits, so that two keys never share a token.
    last_cas: u64,
}

/// What a record that is being replaced leaves to its successor.
#[derive(Clone, Copy)]
pub(super) struct Vacated {
    at: Location,
    weight: usize,
}

impl Shard {
    pub(super) fn new(shared: Arc<Shared>, number: usize, shards: usize) -> Shard {
        Shard {
            index: Index::new(shared.memory.clone()),
            log: Log::new(shared.clone()),
            bans: Bans::default(),
            ghosts: Ghosts::new(&shared.memory.items),
            allowance: Allowance::default(),
            routes: Arc::default(),
            fills: Fills::new(&shared.memory, shards),
            lap: Lap::default(),
            counters: Counters::default(),
            route_counters: Vec::new(),
            scratch: Vec::new(),
            last_cas: number as u64,
            shared,
        }
    }

    #[inline]
    pub(super) fn policy(&self) -> Policy {
        self.shared.options.policy
    }

    pub(super) fn weight(&self) -> usize {
        self.log.queues.iter().map(|queue| queue.weight).sum()
    }

    pub(super) fn mean_weight(&self) -> usize {
        self.weight() / self.index.len().max(1)
    }

    /// The token for a new version of an item. Most items are never compared, so one is written
    /// only when it is `wanted`, or `chosen` by the client.
    #[inline]
    pub(super) fn next_cas(&mut self, wanted: bool, chosen: Cas) -> Cas {
        if !self.shared.options.cas_enabled {
            Cas::NONE
        } else if chosen != Cas::NONE || !(wanted || self.policy().always_writes_cas()) {
            chosen
        } else {
            self.last_cas += 1 << SHARD_BITS;
            Cas(self.last_cas)
        }
    }

    /// The second step of a batch's prefetch. Returns whether another step would help.
    #[inline(always)]
    pub(super) fn prefetch_record(&self, hash: u64, depth: usize, writes: bool) -> bool {
        match self.index.lead(hash, depth) {
            Lead::Record(at) => {
                self.log.prefetch_lines(at, self.log.usual_lines());
                if writes {
                    prefetch(&self.log.segment(at.segment()).live, 0);
                }
            }
            Lead::Nothing if writes => {}
            Lead::Nothing => self.ghosts.prefetch(hash),
            Lead::Deeper => return true,
        }
        false
    }

    pub(super) fn prefetch_record_end(&self, hash: u64) {
        if let Lead::Record(at) = self.index.lead(hash, 0) {
            let bytes = self.log.record(at).bytes();
            (0..3).for_each(|line| prefetch(&bytes[bytes.len() - 1], line));
        }
    }

    /// Why a live record may no longer be served, if so.
    #[inline]
    pub(super) fn lapsed(&self, at: Location, record: &Record, now: Time) -> Option<Miss> {
        if record.expires() <= now {
            Some(Miss::Expired)
        } else if (self.bans.len() > 0 && self.is_banned(at, record))
            || !self.shared.versions.is_current(record.version())
        {
            Some(Miss::Flushed)
        } else {
            None
        }
    }

    fn is_banned(&self, at: Location, record: &Record) -> bool {
        let route = record.routing().map_or(RouteId::NONE, |routing| routing.route);
        let covers = |scope: &Scope| scope.covers(record.key(), route, &self.routes);
        self.bans.after(self.log.segment(at.segment()).bans_applied).any(covers)
    }

    /// Finds a key's record, and removes it instead if it has lapsed.
    #[inline(always)]
    pub(super) fn find(&mut self, key: Key<'_>, now: Time) -> Result<Location, Miss> {
        let at = self
            .index
            .find(
                key.hash,
                #[inline(always)]
                |at| self.log.record(at).has_key(key.bytes),
            )
            .ok_or(Miss::Absent)?;
        match self.lapsed(at, self.log.record(at), now) {
            None => Ok(at),
            Some(miss) => {
                self.remove(key.hash, at);
                Err(miss)
            }
        }
    }

    /// As [`Shard::find`], but a value that is served only as `stale` is nothing to build on.
    #[inline(always)]
    pub(super) fn find_fresh(&mut self, key: Key<'_>, now: Time) -> Option<Location> {
        let at = self.find(key, now).ok()?;
        if self.log.record(at).routing().is_some_and(|routing| routing.fresh_until <= now) {
            self.remove(key.hash, at);
            return None;
        }
        Some(at)
    }

    #[inline(always)]
    pub(super) fn item(&self, at: Location, now: Time) -> Item<'_> {
        let record = self.log.record(at);
        let fresh_until = record.routing().map_or(Time::NEVER, |routing| routing.fresh_until);
        let expires = record.expires().min(fresh_until);
        Item {
            value: self.log.value(record),
            flags: record.flags(),
            cas: record.cas(),
            expires,
            expired_before: expires,
            fetched: record.fetched(),
            idle_seconds: record.idle_seconds(now),
            stale: record.is(Mark::Stale),
            recache: if record.is(Mark::Won) { Recache::Another } else { Recache::Nobody },
        }
    }

    /// Sets an expiry, within the bound of the record's route.
    pub(super) fn set_expiry(&mut self, at: Location, expires: Time) {
        let expires = self.bounded(expires, &self.log.record(at).attributes());
        self.log.record_mut(at).set_expires(expires);
        self.log.note_expiry(at, expires);
    }

    #[inline]
    pub(super) fn bounded(&self, expires: Time, attributes: &Attributes<'_>) -> Time {
        let Some(routing) = &attributes.routing else { return expires };
        expires.min(self.routes.get(routing.route).map_or(Time(0), |rules| rules.latest_expiry(routing)))
    }

    pub(super) fn remove(&mut self, hash: u64, at: Location) {
        self.unlink(hash, at);
        self.log.close_if_empty(at.segment(), false);
    }

    /// Removes a record but leaves its segment, for callers that are walking it. Returns its weight.
    #[inline]
    pub(super) fn unlink(&mut self, hash: u64, at: Location) -> usize {
        let (Vacated { weight, .. }, pages) = self.vacate(at);
        if let Some(pages) = pages {
            pages.disown();
        }
        self.log.bury(at, weight);
        self.index.remove(hash, at);
        weight
    }

    /// Takes a record's pages and its share of the counts. It must be buried or overwritten next.
    #[inline(always)]
    pub(super) fn vacate(&mut self, at: Location) -> (Vacated, Option<Arc<Pages>>) {
        let record = self.log.record(at);
        let weight = self.log.weight(record);
        if let Some(routing) = record.routing() {
            let counters = &mut self.route_counters[routing.route.index()];
            counters.items -= 1;
            counters.bytes -= weight as u64;
        }
        (Vacated { at, weight }, self.log.take_pages(at))
    }

    /// Stores an item, in place of the key's `old` record if it has one.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        key: Key<'_>,
        old: Option<Location>,
        value: ValueRef<'_>,
        attributes: &Attributes<'_>,
        now: Time,
    ) -> Location {
        let old = old.map(|at| {
            let (vacated, pages) = self.vacate(at);
            if let Some(pages) = pages {
                pages.disown();
            }
            vacated
        });
        if value.tail.len() < INLINE_LIMIT {
            return self.put_vacated(key, old, value, attributes, now);
        }
        let memory = &self.shared.memory;
        let mut writer = ValueWriter::new(memory, memory.items.charge(0));
        writer.push_value(value);
        self.put_vacated(key, old, writer.finish().as_ref(), attributes, now)
    }

    /// Appends to a value whose split into pages and tail stays as it is.
    pub(super) fn extend_tail(
        &mut self,
        key: Key<'_>,
        at: Location,
        more: &[u8],
        attributes: &Attributes<'_>,
        now: Time,
    ) {
        let record = self.log.record(at);
        if self.policy() != Policy::Fifo
            && record.has_fields_of(attributes)
            && self.log.resize(at, record.size() + more.len())
        {
            self.log.reweigh(at, 0, more.len());
            self.log.record_mut(at).extend(more, attributes, now);
            self.log.note_expiry(at, attributes.expires);
            if let Some(routing) = attributes.routing {
                self.route_counters[routing.route.index()].bytes += more.len() as u64;
            }
            return;
        }
        let at = self.rewrite(key, at, attributes, now, |mut value| {
            value.tail.extend_from_slice(more);
            value
        });
        // What is appended to once is usually appended to again. Compaction takes back what is not.
        self.log.leave_slack(at, (self.log.record(at).size() + 4 * more.len()).min(PAGE));
    }

    /// Stores the value of the record at `at` again, as `change` leaves it.
    pub(super) fn rewrite(
        &mut self,
        key: Key<'_>,
        at: Location,
        attributes: &Attributes<'_>,
        now: Time,
        change: impl FnOnce(Value) -> Value,
    ) -> Location {
        let mut tail = std::mem::take(&mut self.scratch);
        tail.clear();
        tail.extend_from_slice(self.log.record(at).tail());
        let (vacated, pages) = self.vacate(at);
        let value = change(Value { pages, tail });
        let at = self.put_vacated(key, Some(vacated), value.as_ref(), attributes, now);
        self.scratch = value.tail;
        at
    }

    #[inline]
    fn put_vacated(
        &mut self,
        key: Key<'_>,
        old: Option<Vacated>,
        value: ValueRef<'_>,
        attributes: &Attributes<'_>,
        now: Time,
    ) -> Location {
        let pages = value.pages.map(|pages| self.log.keep_pages(pages.clone()));
        let draft = Draft { key: key.bytes, tail: value.tail, pages, attributes };
        let size = draft.size();
        let weight = size + value.pages.map_or(0, |pages| pages.weight());
        let mut owner = RouteId::NONE;
        if let Some(routing) = &attributes.routing {
            owner = self.routes.owner(routing.route);
            let counters = &mut self.route_counters[routing.route.index()];
            counters.items += 1;
            counters.bytes += weight as u64;
        }
        let at = match old {
            Some(old) if self.policy() != Policy::Fifo && self.log.resize(old.at, size) => {
                self.log.reweigh(old.at, old.weight, weight);
                let record = self.log.record_mut(old.at);
                record.write(&draft, record.hits(), now);
                record.set(Mark::Rewritten, true);
                old.at
            }
            _ => {
                let Standing { tier, hits } = match old {
                    Some(Vacated { at, .. }) => self.standing(at),
                    None => self.admit(key.hash, weight),
                };
                let queue = self.log.queue(QueueId { owner, tier });
                let at = self.log.append(queue, size, weight, self.bans.latest());
                self.log.record_mut(at).write(&draft, hits, now);
                if let Some(old) = old {
                    self.index.relocate(key.hash, old.at, at);
                    self.log.bury(old.at, old.weight);
                    self.log.close_if_empty(old.at.segment(), false);
                } else {
                    self.index.insert(key.hash, at, &self.log);
                }
                at
            }
        };
        self.log.note_expiry(at, attributes.expires);
        at
    }

    #[inline]
    pub(super) fn standing(&self, at: Location) -> Standing {
        Standing { tier: self.log.queue_of(at).tier, hits: self.log.record(at).hits() }
    }

    #[inline]
    fn admit(&mut self, hash: u64, weight: usize) -> Standing {
        let Some(wanted) = self.ghosts.wanted(hash) else { return Standing::default() };
        self.policy().admit(wanted, || weight as f32 / self.mean_weight().max(1) as f32, &self.shared.balance)
    }

    /// Tells the policy of a read that missed.
    #[inline]
    pub(super) fn note_miss(&mut self, hash: u64) {
        if self.policy().counts_reads()
            && let Some(ghost) = self.ghosts.miss(hash)
        {
            self.shared.balance.regret(ghost, self.shared.memory.limit() / self.mean_weight().max(1));
        }
    }
}
