//! The meaning of reads and touches, and the decision to go to an origin.

use std::sync::Arc;

use super::Shard;
use crate::clock::{Time, Ttl};
use crate::command::{Item, Outcome, Read, Recache};
use crate::memory::ValueRef;
use crate::store::Key;
use crate::store::fills::{Errands, Flight, Landing, Purpose};
use crate::store::items::{Attributes, Cause, Location, Mark, Miss, Record};
use crate::store::routes::{Prefetches, RouteId, Routing, Source};
use crate::store::shared::Space;

/// What a record that was found means for a read.
enum Verdict {
    Hit,
    /// It is a placeholder, or is marked stale.
    NoValue,
    /// Its route's feed is down, so the read waits for this load.
    Revalidating(Arc<Flight>),
}

/// Whether a routed record can answer this read at all.
#[inline]
fn is_value(record: &Record, routing: &Routing, read: &Read) -> bool {
    routing.source != Source::Placeholder && (read.meta || !record.is(Mark::Stale))
}

impl Shard {
    /// Answers through `reply`, or returns the load to wait for.
    #[inline]
    pub fn read(
        &mut self,
        key: Key<'_>,
        read: &Read,
        now: Time,
        errands: &mut Errands,
        reply: impl FnOnce(Outcome<'_>),
    ) -> Option<Arc<Flight>> {
        let miss = match self.items.find(key, now) {
            Ok(at) if !self.items.has_room_to_read(at) => Miss::Absent,
            Ok(at) => {
                let record = self.items.record(at);
                let verdict = match record.routing() {
                    None if record.route() == RouteId::NONE => {
                        self.read_sample.note(key.bytes, true);
                        Verdict::Hit
                    }
                    None => {
                        self.tally.route(record.route()).hits += 1;
                        Verdict::Hit
                    }
                    Some(routing) => self.routed_hit(key, at, routing, read, now, errands),
                };
                if let Verdict::Revalidating(flight) = verdict {
                    return Some(flight);
                } else if matches!(verdict, Verdict::Hit) {
                    *if read.touch.is_some() {
                        &mut self.tally.all.touch_hits
                    } else {
                        &mut self.tally.all.get_hits
                    } += 1;
                    self.items.count_hit();
                    self.serve(key, at, read, now, reply);
                    return None;
                }
                Miss::Absent
            }
            Err(miss) => miss,
        };
        let flight = self.miss(key, miss, read, now, errands);
        if flight.is_none() {
            self.answer_miss(key, read, now, reply);
        }
        flight
    }

    /// Whether a routed record answers this read. If so, does what the hit sets in motion.
    #[inline]
    fn routed_hit(
        &mut self,
        key: Key<'_>,
        at: Location,
        routing: Routing,
        read: &Read,
        now: Time,
        errands: &mut Errands,
    ) -> Verdict {
        let Some((rules, lead)) = self.routes.with_lead(routing.route) else { return Verdict::NoValue };
        if !is_value(self.items.record(at), &routing, read) {
            return Verdict::NoValue;
        }
        let prefetch = rules.prefetch;
        if rules.distrusts(routing.since, now)
            && !self.fills.is_refresh_paused(key, now)
            && let Some(flight) = self.revalidate(key, at, routing.route, Purpose::Demand, now, errands)
        {
            self.tally.all.get_misses += 1;
            self.tally.route(routing.route).misses += 1;
            return Verdict::Revalidating(flight);
        }
        let counters = self.tally.route(routing.route);
        counters.hits += 1;
        if routing.source == Source::Prefetch {
            counters.prefetch_used += 1;
            self.items.set_routing(at, Routing { source: Source::Origin, ..routing });
        }
        if now.after(lead) >= routing.fresh_until && routing.is_loaded() {
            counters.stale_hits += u64::from(now >= routing.fresh_until);
            self.refresh(key, at, routing, now, errands);
        }
        if prefetch != Prefetches::Nothing && !read.peek {
            self.fire_rules(key, at, 0, now, errands);
        }
        Verdict::Hit
    }

    fn miss(
        &mut self,
        key: Key<'_>,
        miss: Miss,
        read: &Read,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        self.tally.all.get_expired += u64::from(miss == Miss::Expired);
        self.tally.all.get_flushed += u64::from(miss == Miss::Flushed);
        self.items.note_miss(key.hash, now);
        let rules = self.routes.resolve(key.bytes);
        match rules {
            Some(rules) => self.tally.route(rules.id).misses += 1,
            None => self.read_sample.note(key.bytes, false),
        }
        let route = rules.filter(|rules| rules.has_origin).map(|rules| rules.id);
        if read.touch.is_some() && !read.meta && route.is_none() {
            self.tally.all.touch_misses += 1;
        } else {
            self.tally.all.get_misses += 1;
        }
        self.board(key, route?, Purpose::Demand, now, errands)
    }

    /// Answers a read that has no value: with a miss, or with the placeholder that `mg N` asks for.
    fn answer_miss(&mut self, key: Key<'_>, read: &Read, now: Time, reply: impl FnOnce(Outcome<'_>)) {
        let Some(ttl) = read.vivify else { return reply(Outcome::NotFound) };
        if let Ok(at) = self.items.find(key, now) {
            return self.serve(key, at, read, now, reply);
        } else if self.shared.space() == Space::Exhausted {
            return reply(Outcome::NotFound);
        }
        let cas = self.items.next_cas(true, read.new_cas);
        let attributes = Attributes {
            cas,
            won: true,
            cause: Cause::Claim,
            ..self.written(key, Source::Placeholder, ttl, now)
        };
        self.tally.all.total_items += 1;
        let at = self.items.put(key, None, ValueRef::default(), &attributes, now);
        reply(Outcome::Found(&Item { recache: Recache::ThisClient, ..self.items.describe(at, now) }));
        if !read.peek {
            self.items.note_use(key.hash, at, now);
        }
    }

    #[inline(always)]
    fn serve(
        &mut self,
        key: Key<'_>,
        mut at: Location,
        read: &Read,
        now: Time,
        reply: impl FnOnce(Outcome<'_>),
    ) {
        if read.wants_cas {
            at = self.items.give_cas(key, at, now);
        }
        let before = read.touch.map(|ttl| {
            let before = self.items.describe(at, now).expires;
            if now.after(ttl) < self.items.record(at).expires() {
                // A refresh that landed after the new expiry would bring the key back.
                self.fills.cancel(key);
            }
            self.items.set_expiry(at, now.after(ttl));
            before
        });
        let mut item = self.items.describe(at, now);
        item.expired_before = before.unwrap_or(item.expires);
        let running_out = |within: Ttl| {
            let expires = if read.recache_before_touch { item.expired_before } else { item.expires };
            expires != Time::NEVER && expires < now.after(within)
        };
        let wins = read.meta
            && item.recache == Recache::Nobody
            && (item.stale || read.recache_within.is_some_and(running_out));
        if wins {
            item.recache = Recache::ThisClient;
        }
        self.items.read_value(
            at,
            #[inline(always)]
            |value| reply(Outcome::Found(&Item { value, ..item })),
        );
        if wins {
            self.items.set_mark(at, Mark::Won, true);
        }
        if !read.peek {
            self.items.note_use(key.hash, at, now);
        }
    }

    pub fn touch(
        &mut self,
        key: Key<'_>,
        ttl: Ttl,
        wants_cas: bool,
        now: Time,
        reply: impl FnOnce(Outcome<'_>),
    ) {
        if ttl == Ttl::EXPIRED {
            // Some clients delete this way.
            self.fills.cancel(key);
        }
        let Ok(at) = self.items.find(key, now) else {
            self.tally.all.touch_misses += 1;
            return reply(Outcome::NotFound);
        };
        self.tally.all.touch_hits += 1;
        self.serve(key, at, &Read { touch: Some(ttl), wants_cas, ..Read::default() }, now, reply);
    }

    /// Answers a read whose load failed or is late with the value that is cached, if there is one.
    pub fn read_cached(
        &mut self,
        key: Key<'_>,
        read: &Read,
        now: Time,
        reply: impl FnOnce(Outcome<'_>),
    ) -> bool {
        let answers =
            |record: &Record| record.routing().is_none_or(|routing| is_value(record, &routing, read));
        let found = self.items.find(key, now).ok().filter(|&at| answers(self.items.record(at)));
        found.map(|at| self.serve(key, at, read, now, reply)).is_some()
    }

    /// Answers a read that waited for a load, which brought nothing if `landing` is `None`.
    pub fn finish_read(
        &mut self,
        key: Key<'_>,
        read: &Read,
        landing: Option<&Landing>,
        now: Time,
        reply: impl FnOnce(Outcome<'_>),
    ) {
        let Some(Landing::Found(loaded)) = landing else { return self.answer_miss(key, read, now, reply) };
        // With `-C` no tokens differ, and any loaded value is this one or a newer.
        let is_it = |record: &Record| record.cas() == loaded.cas && record.is_loaded();
        match self.items.find(key, now) {
            // Touches and recache tokens act on the item, if it is still the one that was loaded.
            Ok(at) if is_it(self.items.record(at)) => {
                self.serve(key, at, &Read { peek: true, ..*read }, now, reply);
            }
            _ => reply(Outcome::Found(&loaded.item())),
        }
    }
}
