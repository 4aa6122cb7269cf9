//! The meaning of each command that changes a key. Reads are in `read.rs`.
//!
//! These act on memory alone, exactly as in memcached. Each cancels the key's load if it succeeds,
//! and also if it finds no key: a client that updates only what is cached has changed the origin.

use super::Key;
use super::log::Location;
use super::record::{Attributes, Draft, Source};
use super::routes::Writes;
use super::shard::Shard;
use super::shared::Space;
use crate::clock::{Time, Ttl};
use crate::command::{Cas, Count, Delete, Mode, Outcome, Write, item_size, number};
use crate::memory::{Value, ValueRef, ValueWriter};

impl Shard {
    /// The attributes of a value that a client has just written.
    #[inline]
    pub(super) fn written(&self, key: Key<'_>, source: Source, ttl: Ttl, now: Time) -> Attributes<'static> {
        let rules = self.routes.resolve(key.bytes);
        let routing = rules.map(|rules| rules.routing(source, now));
        let version = rules.and_then(|rules| self.shared.version_of(rules, key.bytes));
        let expires = now.after(ttl).min(routing.map_or(Time::NEVER, |routing| routing.fresh_until));
        Attributes { expires, routing, version, ..Attributes::default() }
    }

    /// The attributes of a value that a client has derived from the one at `at`. It stays as old.
    #[inline(always)]
    fn derived(&mut self, at: Location, wants_cas: bool, chosen: Cas) -> Attributes<'static> {
        let old = self.log.record(at).attributes();
        let mut new = Attributes {
            flags: old.flags,
            routing: old.routing,
            version: old.version,
            ..Attributes::default()
        };
        if let Some(routing) = &mut new.routing {
            routing.source = Source::Client;
        }
        new.expires = self.bounded(old.expires, &new);
        new.cas = self.next_cas(wants_cas || old.cas != Cas::NONE, chosen);
        new
    }

    #[inline]
    fn cas_at(&self, at: Location) -> Cas {
        self.log.record(at).cas()
    }

    #[inline]
    fn conflicts(&self, at: Location, compare: Option<Cas>) -> bool {
        compare.is_some_and(|cas| cas == Cas::NONE || cas != self.cas_at(at))
    }

    #[inline]
    pub(super) fn write(&mut self, key: Key<'_>, write: &Write<'_>, now: Time) -> Outcome<'static> {
        self.counters.cmd_set += 1;
        let old = self.find_fresh(key, now);
        let extends = matches!(write.mode, Mode::Append | Mode::Prepend);
        let mut outdated = None;
        match (old, write.compare) {
            (None, Some(_)) if !extends => {
                self.counters.cas_misses += 1;
                self.fills.cancel(key, &self.routes);
                return Outcome::NotFound;
            }
            (Some(at), Some(cas)) => {
                if write.accept_older && !extends && cas < self.cas_at(at) {
                    outdated = Some(self.log.record(at).attributes());
                } else if self.conflicts(at, write.compare) {
                    self.counters.cas_badval += 1;
                    return Outcome::Exists;
                }
                self.counters.cas_hits += 1;
            }
            (Some(at), None) if write.mode == Mode::Add => {
                // As in memcached, a lock that others keep asking for is kept.
                let record = self.log.record_mut(at);
                record.set_hits(record.hits().max(1));
                return Outcome::NotStored;
            }
            (None, _) if write.mode == Mode::Replace || (extends && !write.vivify) => {
                self.fills.cancel(key, &self.routes);
                return Outcome::NotStored;
            }
            _ => {}
        }
        if let Some(at) = old.filter(|_| extends) {
            return self.extend(key, at, write, now);
        }

        let mut attributes = self.written(key, Source::Client, write.ttl, now);
        attributes.flags = write.flags;
        let had_cas = old.is_some_and(|at| self.cas_at(at) != Cas::NONE);
        attributes.cas = self.next_cas(write.wants_cas || had_cas, write.new_cas);
        if let Some(outdated) = outdated {
            attributes.expires = self.bounded(outdated.expires, &attributes);
            (attributes.stale, attributes.won) = (true, outdated.won);
        }
        if self.shared.space() == Space::Exhausted
            && !old.is_some_and(|at| self.fits_in_place(key, at, write.value, &attributes))
        {
            return self.refuse_for_memory(key, write.always_replaces(), now);
        }
        self.fills.cancel(key, &self.routes);
        self.counters.total_items += 1;
        self.put(key, old, write.value, &attributes, now);
        self.settle_write(key, &attributes, now);
        Outcome::Stored { cas: attributes.cas, len: write.value.len() }
    }

    fn fits_in_place(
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

    fn extend(&mut self, key: Key<'_>, at: Location, write: &Write<'_>, now: Time) -> Outcome<'static> {
        let record = self.log.record(at);
        let len = self.log.value(record).len() + write.value.len();
        let only_tail_grows =
            write.mode == Mode::Append && self.log.value(record).tail_takes(write.value.len());
        if item_size(key.bytes.len(), len, record.flags()) > self.shared.options.max_item {
            return Outcome::NotStored;
        } else if self.shared.space() == Space::Exhausted {
            self.counters.store_no_memory += 1;
            return Outcome::OutOfMemory;
        }
        let attributes = self.derived(at, write.wants_cas, write.new_cas);
        self.fills.cancel(key, &self.routes);
        self.counters.total_items += 1;
        if only_tail_grows {
            self.extend_tail(key, at, write.value.tail, &attributes, now);
            self.settle_write(key, &attributes, now);
            return Outcome::Stored { cas: attributes.cas, len };
        }
        let memory = self.shared.memory.clone();
        self.rewrite(key, at, &attributes, now, |old| {
            if write.mode == Mode::Append {
                let mut writer = ValueWriter::resume(&memory, old);
                writer.push_value(write.value);
                return writer.finish();
            }
            let mut writer = ValueWriter::new(&memory, memory.items.charge(0));
            writer.push_value(write.value);
            writer.absorb(old);
            writer.finish()
        });
        self.settle_write(key, &attributes, now);
        Outcome::Stored { cas: attributes.cas, len }
    }

    pub(super) fn refuse_too_large(&mut self, key: Key<'_>, evict: bool, now: Time) -> Outcome<'static> {
        self.counters.store_too_large += 1;
        if evict {
            self.invalidate(key, now);
        }
        Outcome::TooLarge
    }

    /// Drops what a client has just written, if its route takes values only from the origin.
    #[inline]
    fn settle_write(&mut self, key: Key<'_>, attributes: &Attributes<'_>, now: Time) {
        if let Some(routing) = &attributes.routing
            && self.routes.get(routing.route).is_some_and(|rules| rules.writes == Writes::Reload)
        {
            self.invalidate(key, now);
        }
    }

    pub(super) fn refuse_for_memory(&mut self, key: Key<'_>, evict: bool, now: Time) -> Outcome<'static> {
        self.counters.store_no_memory += 1;
        if evict {
            self.invalidate(key, now);
        }
        Outcome::OutOfMemory
    }

    /// Drops a key's item, its load and its remembered absence.
    pub(super) fn invalidate(&mut self, key: Key<'_>, now: Time) {
        self.fills.cancel(key, &self.routes);
        if let Ok(at) = self.find(key, now) {
            self.remove(key.hash, at);
        }
    }

    pub(super) fn delete(&mut self, key: Key<'_>, delete: &Delete, now: Time) -> Outcome<'static> {
        let found = self.find_fresh(key, now);
        if found.is_some_and(|at| self.conflicts(at, delete.compare)) {
            self.counters.delete_misses += 1;
            return Outcome::Exists;
        }
        self.fills.cancel(key, &self.routes);
        let Some(at) = found else {
            self.counters.delete_misses += 1;
            return Outcome::NotFound;
        };
        self.counters.delete_hits += 1;
        if !delete.mark_stale && !delete.empty {
            self.remove(key.hash, at);
            return Outcome::Deleted;
        }
        let mut attributes = self.derived(at, true, delete.new_cas);
        attributes.stale = delete.mark_stale;
        if let Some(ttl) = delete.ttl.or(delete.empty.then_some(Ttl::FOREVER)) {
            attributes.expires = self.bounded(now.after(ttl), &attributes);
        }
        if delete.empty {
            self.put(
                key,
                Some(at),
                ValueRef::default(),
                &Attributes { flags: delete.flags, ..attributes },
                now,
            );
            self.settle_write(key, &attributes, now);
        } else {
            let record = self.log.record(at);
            attributes.fetched = record.fetched();
            // A placeholder stays one.
            attributes.routing =
                record.routing().filter(|old| old.source == Source::Placeholder).or(attributes.routing);
            self.rewrite(key, at, &attributes, now, |value: Value| value);
        }
        Outcome::Deleted
    }

    pub(super) fn count(&mut self, key: Key<'_>, count: &Count, now: Time) -> Outcome<'static> {
        let old = self.find_fresh(key, now);
        let (value, mut attributes) = if let Some(at) = old {
            let stored = self.log.value(self.log.record(at));
            // memcached finds an empty value non-numeric before it compares tokens.
            if !stored.is_empty() && self.conflicts(at, count.compare) {
                return Outcome::Exists;
            }
            let Some(number) = stored_number(stored) else {
                return Outcome::NotNumeric;
            };
            *if count.down { &mut self.counters.decr_hits } else { &mut self.counters.incr_hits } += 1;
            let value = if count.down {
                number.saturating_sub(count.delta)
            } else {
                number.wrapping_add(count.delta)
            };
            (value, self.derived(at, count.wants_cas, count.new_cas))
        } else {
            let Some((initial, ttl)) = count.create else {
                *if count.down { &mut self.counters.decr_misses } else { &mut self.counters.incr_misses } +=
                    1;
                self.fills.cancel(key, &self.routes);
                return Outcome::NotFound;
            };
            if self.shared.space() == Space::Exhausted {
                self.counters.store_no_memory += 1;
                return Outcome::OutOfMemory;
            }
            self.counters.total_items += 1;
            let cas = self.next_cas(count.wants_cas, count.new_cas);
            (initial, Attributes { cas, ..self.written(key, Source::Client, ttl, now) })
        };
        let expired_before = attributes.expires;
        if let Some(ttl) = count.touch.filter(|_| old.is_some()) {
            attributes.expires = self.bounded(now.after(ttl), &attributes);
        }
        self.fills.cancel(key, &self.routes);
        let at = self.put(key, old, itoa::Buffer::new().format(value).as_bytes().into(), &attributes, now);
        if old.is_some() {
            // A counter is read by being counted.
            self.log.record_mut(at).note_use(now);
        }
        self.settle_write(key, &attributes, now);
        Outcome::Counted { value, cas: attributes.cas, expires: attributes.expires, expired_before }
    }
}

/// Reads a counter as memcached does: white space and `+` may come first, and anything after a space.
fn stored_number(value: ValueRef<'_>) -> Option<u64> {
    let text = value.pages.is_none().then_some(value.tail)?.trim_ascii_start();
    let text = text.strip_prefix(b"+").unwrap_or(text);
    number(text.split(|&byte| byte.is_ascii_whitespace() || byte == 0).next()?)
}
