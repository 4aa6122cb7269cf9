//! The meaning of each command that changes a key. Reads are in `read.rs`.
//!
//! These act on memory alone, exactly as in memcached. Each cancels the key's load if it succeeds,
//! and also if it finds no key: a client that updates only what is cached has changed the origin.

use super::Shard;
use crate::clock::{Time, Ttl};
use crate::command::{Cas, Count, Delete, Mode, Outcome, Write, item_size, number};
use crate::memory::ValueRef;
use crate::store::Key;
use crate::store::items::{Attributes, Cause, Location};
use crate::store::routes::{Source, Writes};
use crate::store::shared::Space;

impl Shard {
    /// The attributes of a value that a client has just written.
    #[inline]
    pub(super) fn written(&self, key: Key<'_>, source: Source, ttl: Ttl, now: Time) -> Attributes<'static> {
        let plain = Attributes { expires: now.after(ttl), ..Attributes::default() };
        match self.routes.resolve(key.bytes) {
            None => plain,
            Some(rules) if !rules.has_origin => Attributes { family: rules.id, ..plain },
            Some(rules) => {
                let (routing, version) =
                    (rules.routing(source, now), self.shared.version_of(rules, key.bytes));
                Attributes {
                    expires: plain.expires.min(routing.fresh_until),
                    routing: Some(routing),
                    version,
                    ..plain
                }
            }
        }
    }

    /// The attributes of a value that a client has derived from the one at `at`. It stays as old.
    #[inline(always)]
    fn derived(&mut self, at: Location, wants_cas: bool, chosen: Cas) -> Attributes<'static> {
        let old = self.items.record(at).attributes();
        let mut new = Attributes {
            flags: old.flags,
            routing: old.routing,
            family: old.family,
            version: old.version,
            ..Attributes::default()
        };
        if let Some(routing) = &mut new.routing {
            routing.source = Source::Client;
        }
        new.expires = self.items.bounded(old.expires, &new);
        new.cas = self.items.next_cas(wants_cas || old.cas != Cas::NONE, chosen);
        new
    }

    #[inline]
    fn cas_at(&self, at: Location) -> Cas {
        self.items.record(at).cas()
    }

    #[inline]
    fn conflicts(&self, at: Location, compare: Option<Cas>) -> bool {
        compare.is_some_and(|cas| cas == Cas::NONE || cas != self.cas_at(at))
    }

    #[inline]
    pub fn write(&mut self, key: Key<'_>, write: &Write<'_>, now: Time) -> Outcome<'static> {
        self.tally.all.cmd_set += 1;
        let old = self.items.find_fresh(key, now);
        let extends = matches!(write.mode, Mode::Append | Mode::Prepend);
        let mut outdated = None;
        match (old, write.compare) {
            (None, Some(_)) if !extends => {
                self.tally.all.cas_misses += 1;
                self.fills.cancel(key);
                return Outcome::NotFound;
            }
            (Some(at), Some(cas)) => {
                if write.accept_older && !extends && cas < self.cas_at(at) {
                    outdated = Some(self.items.record(at).attributes());
                } else if self.conflicts(at, write.compare) {
                    self.tally.all.cas_badval += 1;
                    return Outcome::Exists;
                }
                self.tally.all.cas_hits += 1;
            }
            (Some(at), None) if write.mode == Mode::Add => {
                self.items.note_refused_add(key.hash, at, now);
                return Outcome::NotStored;
            }
            (None, _) if write.mode == Mode::Replace || (extends && !write.vivify) => {
                self.fills.cancel(key);
                return Outcome::NotStored;
            }
            _ => {}
        }
        if let Some(at) = old.filter(|_| extends) {
            return self.extend(key, at, write, now);
        }

        let mut attributes = self.written(key, Source::Client, write.ttl, now);
        attributes.flags = write.flags;
        attributes.cause = if write.mode == Mode::Set { Cause::Write } else { Cause::Claim };
        let had_cas = old.is_some_and(|at| self.cas_at(at) != Cas::NONE);
        attributes.cas = self.items.next_cas(write.wants_cas || had_cas, write.new_cas);
        if let Some(outdated) = outdated {
            attributes.expires = self.items.bounded(outdated.expires, &attributes);
            (attributes.stale, attributes.won) = (true, outdated.won);
        }
        if self.shared.space() == Space::Exhausted
            && !old.is_some_and(|at| self.items.fits_in_place(key, at, write.value, &attributes))
        {
            let outcome = self.refuse_for_memory(key, write.always_replaces(), now);
            self.items.note_refused_write(
                key.hash,
                key.bytes.len() + write.value.len(),
                attributes.expires,
                now,
            );
            return outcome;
        }
        self.fills.cancel(key);
        self.tally.all.total_items += 1;
        self.items.put(key, old, write.value, &attributes, now);
        self.settle_write(key, &attributes, now);
        Outcome::Stored { cas: attributes.cas, len: write.value.len() }
    }

    fn extend(&mut self, key: Key<'_>, at: Location, write: &Write<'_>, now: Time) -> Outcome<'static> {
        let record = self.items.record(at);
        let len = self.items.value_len(at) + write.value.len();
        if item_size(key.bytes.len(), len, record.flags()) > self.shared.options.max_item {
            return Outcome::NotStored;
        } else if self.shared.space() == Space::Exhausted {
            self.tally.all.store_no_memory += 1;
            return Outcome::OutOfMemory;
        }
        let attributes = self.derived(at, write.wants_cas, write.new_cas);
        self.fills.cancel(key);
        self.tally.all.total_items += 1;
        if write.mode == Mode::Append {
            self.items.append(key, at, write.value, &attributes, now);
        } else {
            self.items.prepend(key, at, write.value, &attributes, now);
        }
        self.settle_write(key, &attributes, now);
        Outcome::Stored { cas: attributes.cas, len }
    }

    pub fn refuse_too_large(&mut self, key: Key<'_>, evict: bool, now: Time) -> Outcome<'static> {
        self.tally.all.store_too_large += 1;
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

    pub fn refuse_for_memory(&mut self, key: Key<'_>, evict: bool, now: Time) -> Outcome<'static> {
        self.tally.all.store_no_memory += 1;
        if evict {
            self.invalidate(key, now);
        }
        Outcome::OutOfMemory
    }

    /// Drops a key's item, its load and its remembered absence.
    pub fn invalidate(&mut self, key: Key<'_>, now: Time) {
        self.fills.cancel(key);
        self.items.note_dropped(key.hash);
        if let Ok(at) = self.items.find(key, now) {
            self.items.remove(key.hash, at);
        }
    }

    pub fn delete(&mut self, key: Key<'_>, delete: &Delete, now: Time) -> Outcome<'static> {
        let found = self.items.find_fresh(key, now);
        if found.is_some_and(|at| self.conflicts(at, delete.compare)) {
            self.tally.all.delete_misses += 1;
            return Outcome::Exists;
        }
        self.fills.cancel(key);
        self.items.note_dropped(key.hash);
        let Some(at) = found else {
            self.tally.all.delete_misses += 1;
            return Outcome::NotFound;
        };
        self.tally.all.delete_hits += 1;
        if !delete.mark_stale && !delete.empty {
            self.items.remove(key.hash, at);
            return Outcome::Deleted;
        }
        let mut attributes = self.derived(at, true, delete.new_cas);
        attributes.stale = delete.mark_stale;
        if let Some(ttl) = delete.ttl.or(delete.empty.then_some(Ttl::FOREVER)) {
            attributes.expires = self.items.bounded(now.after(ttl), &attributes);
        }
        if delete.empty {
            self.items.put(
                key,
                Some(at),
                ValueRef::default(),
                &Attributes { flags: delete.flags, ..attributes },
                now,
            );
            self.settle_write(key, &attributes, now);
        } else {
            let record = self.items.record(at);
            attributes.fetched = record.fetched();
            // A placeholder stays one.
            attributes.routing =
                record.routing().filter(|old| old.source == Source::Placeholder).or(attributes.routing);
            self.items.restate(key, at, &attributes, now);
        }
        Outcome::Deleted
    }

    pub fn count(&mut self, key: Key<'_>, count: &Count, now: Time) -> Outcome<'static> {
        let old = self.items.find_fresh(key, now);
        let (value, mut attributes) = if let Some(at) = old {
            // memcached finds an empty value non-numeric before it compares tokens.
            if self.items.value_len(at) > 0 && self.conflicts(at, count.compare) {
                return Outcome::Exists;
            }
            let Some(number) = self.items.read_value(at, stored_number) else {
                return Outcome::NotNumeric;
            };
            *if count.down { &mut self.tally.all.decr_hits } else { &mut self.tally.all.incr_hits } += 1;
            let value = if count.down {
                number.saturating_sub(count.delta)
            } else {
                number.wrapping_add(count.delta)
            };
            (value, self.derived(at, count.wants_cas, count.new_cas))
        } else {
            let Some((initial, ttl)) = count.create else {
                *if count.down {
                    &mut self.tally.all.decr_misses
                } else {
                    &mut self.tally.all.incr_misses
                } += 1;
                self.fills.cancel(key);
                return Outcome::NotFound;
            };
            if self.shared.space() == Space::Exhausted {
                self.tally.all.store_no_memory += 1;
                return Outcome::OutOfMemory;
            }
            self.tally.all.total_items += 1;
            let cas = self.items.next_cas(count.wants_cas, count.new_cas);
            (initial, Attributes { cas, cause: Cause::Claim, ..self.written(key, Source::Client, ttl, now) })
        };
        let expired_before = attributes.expires;
        if let Some(ttl) = count.touch.filter(|_| old.is_some()) {
            attributes.expires = self.items.bounded(now.after(ttl), &attributes);
        }
        self.fills.cancel(key);
        let at =
            self.items.put(key, old, itoa::Buffer::new().format(value).as_bytes().into(), &attributes, now);
        if old.is_some() {
            // A counter is read by being counted.
            self.items.note_use(key.hash, at, now);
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
