//! Writing and removing records, with the index and the counts kept in step.

use std::sync::Arc;

use super::Items;
use super::log::{Location, QueueId};
use super::policy::{Policy, Standing, Tier};
use super::record::{Attributes, Cause, Draft, Mark};
use super::usage::Marks;
use crate::clock::Time;
use crate::command::Cas;
use crate::memory::{INLINE_LIMIT, PAGE, Pages, Value, ValueRef, ValueWriter};
use crate::store::Key;
use crate::store::routes::RouteId;

/// What a record that is being replaced leaves to its successor.
#[derive(Clone, Copy)]
struct Vacated {
    at: Location,
    weight: usize,
}

impl Items {
    pub fn remove(&mut self, hash: u64, at: Location) {
        self.unlink(hash, at);
        self.log.close_if_empty(at.segment(), false);
    }

    /// Removes a record but leaves its segment, for callers that are walking it. Returns its weight.
    #[inline(always)]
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
    fn vacate(&mut self, at: Location) -> (Vacated, Option<Arc<Pages>>) {
        let record = self.log.record(at);
        let weight = self.log.weight(record);
        if record.route() != RouteId::NONE {
            let counters = self.tally.route(record.route());
            counters.items -= 1;
            counters.bytes -= weight as u64;
        }
        if let Some(compressed) = record.compressed() {
            self.dictionaries.release(compressed, self.log.value(record).len());
        }
        (Vacated { at, weight }, self.log.take_pages(at))
    }

    /// Stores an item, in place of the key's `old` record if it has one.
    #[inline(always)]
    pub fn put(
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

    /// Whether a value would take no more memory than the one at `at` does.
    pub fn fits_in_place(
        &self,
        key: Key<'_>,
        at: Location,
        value: ValueRef<'_>,
        attributes: &Attributes<'_>,
    ) -> bool {
        let record = self.log.record(at);
        let draft = Draft { key: key.bytes, tail: value.tail, pages: value.pages.map(|_| 0), attributes };
        draft.size() == record.size() && value.len() <= self.log.value(record).len()
    }

    /// Adds `more` to the end of the value at `at`.
    pub fn append(
        &mut self,
        key: Key<'_>,
        at: Location,
        more: ValueRef<'_>,
        attributes: &Attributes<'_>,
        now: Time,
    ) {
        let at = self.make_raw(key, at, attributes, now);
        if self.log.value(self.log.record(at)).tail_takes(more.len()) {
            return self.extend_tail(key, at, more.tail, attributes, now);
        }
        let memory = self.shared.memory.clone();
        self.rewrite(key, at, attributes, now, |old| {
            let mut writer = ValueWriter::resume(&memory, old);
            writer.push_value(more);
            writer.finish()
        });
    }

    /// Adds `more` to the start of the value at `at`.
    pub fn prepend(
        &mut self,
        key: Key<'_>,
        at: Location,
        more: ValueRef<'_>,
        attributes: &Attributes<'_>,
        now: Time,
    ) {
        let (at, memory) = (self.make_raw(key, at, attributes, now), self.shared.memory.clone());
        self.rewrite(key, at, attributes, now, |old| {
            let mut writer = ValueWriter::new(&memory, memory.items.charge(0));
            writer.push_value(more);
            writer.absorb(old);
            writer.finish()
        });
    }

    /// Stores the value at `at` again, with other attributes.
    pub fn restate(
        &mut self,
        key: Key<'_>,
        at: Location,
        attributes: &Attributes<'_>,
        now: Time,
    ) -> Location {
        let record = self.log.record(at);
        let compressed = record.compressed();
        if let Some(compressed) = compressed {
            self.dictionaries.retain(compressed, self.log.value(record).len());
        }
        self.rewrite(key, at, &Attributes { compressed, ..*attributes }, now, |value| value)
    }

    /// As [`Items::restate`], for a change that is no use of the item and that keeps its other attributes.
    pub(super) fn amend(
        &mut self,
        key: Key<'_>,
        at: Location,
        now: Time,
        change: impl FnOnce(&mut Attributes<'_>),
    ) -> Location {
        let record = self.log.record(at);
        let (etag, idle) = (record.etag().to_vec(), record.idle_seconds(now));
        let mut attributes = Attributes { etag: &etag, cause: Cause::Amendment, ..record.attributes() };
        change(&mut attributes);
        self.restate(key, at, &attributes, now.minus_seconds(idle))
    }

    /// Makes sure that a record has a token, unless tokens are turned off.
    #[inline]
    pub fn give_cas(&mut self, key: Key<'_>, at: Location, now: Time) -> Location {
        if self.log.record(at).cas() != Cas::NONE || !self.shared.options.cas_enabled {
            return at;
        }
        let cas = self.next_cas(true, Cas::NONE);
        self.amend(key, at, now, |attributes| attributes.cas = cas)
    }

    /// Appends to a value whose split into pages and tail stays as it is.
    fn extend_tail(
        &mut self,
        key: Key<'_>,
        at: Location,
        more: &[u8],
        attributes: &Attributes<'_>,
        now: Time,
    ) {
        let record = self.log.record(at);
        let weight = self.log.weight(record);
        if self.policy() != Policy::Fifo
            && record.has_fields_of(attributes)
            && self.log.resize(at, record.size() + more.len())
        {
            self.log.reweigh(at, 0, more.len());
            let marks = self.overwrite(at, weight, attributes);
            let record = self.log.record_mut(at);
            record.extend(more, attributes, now);
            record.set_hits(marks.hits);
            record.set(Mark::Rewritten, marks.rewritten);
            self.count_written(more.len());
            self.note_write(key.hash, weight + more.len(), attributes.expires, true, now);
            self.log.note_expiry(at, attributes.expires);
            if attributes.route() != RouteId::NONE {
                self.tally.route(attributes.route()).bytes += more.len() as u64;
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
    fn rewrite(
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
        if attributes.route() != RouteId::NONE {
            owner = self.routes.owner(attributes.route());
            let counters = self.tally.route(attributes.route());
            counters.items += 1;
            counters.bytes += weight as u64;
        }
        let (at, is_promised) = match old {
            Some(old) if self.policy() != Policy::Fifo && self.log.resize(old.at, size) => {
                self.log.reweigh(old.at, old.weight, weight);
                let marks = self.overwrite(old.at, weight, attributes);
                self.write_record(old.at, &draft, marks, now);
                (old.at, attributes.is_from_client())
            }
            _ => {
                let (tier, marks) = match old {
                    Some(Vacated { at, .. }) => self.succeed(at, weight, attributes),
                    None => {
                        let Standing { tier, hits } = self.admit(key.hash, weight, attributes);
                        (tier, Marks { hits, rewritten: false })
                    }
                };
                let queue = self.log.queue(QueueId { owner, tier });
                let at = self.log.append(queue, size, weight, self.bans.latest());
                self.write_record(at, &draft, marks, now);
                if let Some(old) = old {
                    self.index.relocate(key.hash, old.at, at);
                    self.log.bury(old.at, old.weight);
                    self.log.close_if_empty(old.at.segment(), false);
                } else {
                    self.index.insert(key.hash, at, &self.log);
                }
                (at, tier == Tier::Promised)
            }
        };
        self.log.note_expiry(at, attributes.expires);
        if attributes.cause != Cause::Amendment {
            self.note_write(key.hash, weight, attributes.expires, is_promised, now);
        }
        at
    }

    #[inline(always)]
    fn write_record(&mut self, at: Location, draft: &Draft<'_>, marks: Marks, now: Time) {
        let record = self.log.record_mut(at);
        record.write(draft, marks.hits, now);
        if marks.rewritten {
            record.set(Mark::Rewritten, true);
        }
    }
}
