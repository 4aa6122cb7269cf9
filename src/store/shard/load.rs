//! Starting loads, and storing what they bring.

use std::sync::Arc;

use super::Shard;
use crate::clock::Time;
use crate::command::Cas;
use crate::store::Key;
use crate::store::fills::{Errands, Fetched, Flight, Landing, Loaded, Purpose, Trigger};
use crate::store::items::{Attributes, Location, MAX_ETAG, Mark};
use crate::store::routes::{Prefetches, RouteId, Routing, Rules, Source};
use crate::store::shared::Space;

impl Shard {
    /// Until when the origin is remembered to have no such key.
    pub fn absent_until(&mut self, key: Key<'_>, now: Time) -> Option<Time> {
        self.fills.absent_until(key, self.items.latest_ban(), now)
    }

    /// Joins the key's flight or starts one, unless the key is remembered to be absent.
    pub(super) fn board(
        &mut self,
        key: Key<'_>,
        route: RouteId,
        purpose: Purpose,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        if self.absent_until(key, now).is_some() {
            return None;
        }
        let rules = self.routes.get(route)?;
        if let Some(flight) = self.fills.joinable(key, rules, now) {
            if purpose == Purpose::Demand {
                let counters = self.tally.route(route);
                counters.coalesced += 1;
                if flight.want() {
                    counters.prefetch_used += u64::from(matches!(flight.purpose, Purpose::Prefetch { .. }));
                    errands.loads.push(flight.clone());
                }
            }
            return Some(flight.clone());
        }
        let flight = self.fills.start(key, rules, purpose, now);
        errands.loads.push(flight.clone());
        Some(flight)
    }

    /// Starts loading a cached key again, unless that is under way.
    #[cold]
    pub(super) fn refresh(
        &mut self,
        key: Key<'_>,
        at: Location,
        routing: Routing,
        now: Time,
        errands: &mut Errands,
    ) {
        if !self.fills.is_refresh_paused(key, now) && !self.fills.is_loading(key) {
            self.revalidate(key, at, routing.route, Purpose::Refresh, now, errands);
        }
    }

    /// Joins or starts a load that asks the origin whether the record at `at` is still current.
    pub(super) fn revalidate(
        &mut self,
        key: Key<'_>,
        at: Location,
        route: RouteId,
        purpose: Purpose,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        let flight = self.board(key, route, purpose, now, errands)?;
        flight.revalidate(self.items.record(at).etag());
        Some(flight)
    }

    /// Loads a key in the background unless it is cached. For [`Purpose::Warm`], a loaded value is
    /// revalidated. For a prefetch, it passes the chain on.
    pub fn load_ahead(
        &mut self,
        key: Key<'_>,
        purpose: Purpose,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        let route = self.routes.resolve_origin(key.bytes)?.id;
        let cached =
            self.items.find(key, now).ok().and_then(|at| Some((at, self.items.record(at).routing()?)));
        let Some((at, routing)) = cached.filter(|(_, routing)| routing.source != Source::Placeholder) else {
            return self.board(key, route, purpose, now, errands);
        };
        if let Purpose::Prefetch { depth } = purpose {
            self.fire_rules(key, at, depth, now, errands);
        }
        let outdated = purpose == Purpose::Warm || routing.fresh_until <= now;
        if outdated && routing.is_loaded() {
            self.revalidate(key, at, route, purpose, now, errands)
        } else {
            None
        }
    }

    /// Asks for the key's prefetch rules to be run, unless they were a moment ago.
    pub(super) fn fire_rules(
        &mut self,
        key: Key<'_>,
        at: Location,
        depth: u8,
        now: Time,
        errands: &mut Errands,
    ) {
        let record = self.items.record(at);
        let Some(rules) = record.routing().and_then(|routing| self.routes.get(routing.route)) else { return };
        if rules.prefetch == Prefetches::Nothing || !self.fills.take_turn_to_fire(key, now) {
            return;
        }
        let value = (rules.prefetch == Prefetches::FromValue)
            .then(|| self.items.read_value(at, |value| value.to_value()));
        errands.triggers.push(Trigger { route: rules.id, key: key.bytes.into(), value, depth });
    }

    /// Stores an origin's answer unless the key changed while it was being fetched, and returns
    /// what waiters get. `None` means that the flight must be flown again.
    pub fn finish_fill(
        &mut self,
        flight: &Arc<Flight>,
        fetched: Fetched,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Landing> {
        let key = flight.key();
        let current = self.fills.take_if_current(flight);
        let old = if current { self.items.find(key, now).ok() } else { None };
        let rules = self.routes.get(flight.route).unwrap_or(flight.rules());
        let routing = match flight.purpose {
            Purpose::Warm => rules.spread_routing(key.hash, flight.started()),
            Purpose::Prefetch { .. } if !flight.is_wanted() => {
                rules.routing(Source::Prefetch, flight.started())
            }
            _ => rules.routing(Source::Origin, flight.started()),
        };
        let client_expiry = old.map_or(Time::NEVER, |at| self.client_expiry(at, rules));
        let expires = rules.latest_expiry(&routing).min(client_expiry);
        let (flags, remembers_absence) = (rules.flags, rules.missing_ttl.is_some());
        if current && !matches!(fetched, Fetched::Failed) {
            self.fills.tell_tickets(key, flight.route);
        }
        let (value, stored) = match fetched {
            Fetched::Failed => {
                if old.is_some() {
                    self.fills.pause_refresh(key, now);
                }
                return Some(Landing::Failed);
            }
            Fetched::Absent => {
                if let Some(at) =
                    old.filter(|&at| self.items.record(at).source() != Some(Source::Placeholder))
                {
                    self.items.remove(key.hash, at);
                }
                if remembers_absence && current {
                    self.fills.note_absence(flight, self.items.latest_ban());
                }
                return Some(Landing::Absent);
            }
            Fetched::Unchanged => {
                let Some(at) = old.filter(|&at| self.items.record(at).is_loaded()) else {
                    // The bytes were evicted or invalidated meanwhile. A placeholder may be there.
                    if current {
                        self.fills.list(flight);
                    }
                    flight.release();
                    return (!current && !flight.is_wanted()).then_some(Landing::Failed);
                };
                self.renew(at, routing);
                (self.items.read_value(at, |value| value.to_value()), Some(at))
            }
            Fetched::Found { value, etag } => {
                let stored = (current && self.shared.space() == Space::Free).then(|| {
                    let etag = etag.as_deref().filter(|etag| etag.len() <= MAX_ETAG).unwrap_or("").as_bytes();
                    let cas = self.items.next_cas(true, Cas::NONE);
                    let (routing, version) = (Some(routing), flight.version());
                    let attributes =
                        Attributes { flags, cas, expires, routing, etag, version, ..Attributes::default() };
                    self.tally.all.total_items += 1;
                    self.items.put(key, old, value.as_ref(), &attributes, now)
                });
                if stored.is_none() {
                    // With no room for the new value, the old one is known to be wrong.
                    old.inspect(|&at| self.items.remove(key.hash, at));
                }
                (value, stored)
            }
        };
        let depth = match flight.purpose {
            _ if flight.is_wanted() => Some(0),
            Purpose::Prefetch { depth } => Some(depth),
            _ => None,
        };
        if let Some((at, depth)) = stored.zip(depth) {
            self.fire_rules(key, at, depth, now, errands);
        }
        // A token that was never stored matches nothing.
        let cas = match stored {
            Some(at) => self.items.record(at).cas(),
            None => self.items.next_cas(true, Cas::NONE),
        };
        Some(Landing::Found(Loaded::new(value, flags, cas, routing.fresh_until, &self.shared.memory)))
    }

    /// Gives a loaded record a new `ttl`, because its origin says that it has not changed.
    pub(super) fn renew(&mut self, at: Location, routing: Routing) {
        let expires =
            self.routes.get(routing.route).map_or(Time::NEVER, |rules| self.client_expiry(at, rules));
        self.items.set_routing(at, routing);
        self.items.set_mark(at, Mark::Won, false);
        self.items.set_expiry(at, expires);
    }

    pub(super) fn client_expiry(&self, at: Location, rules: &Rules) -> Time {
        let record = self.items.record(at);
        rules.client_expiry(record.routing(), record.expires())
    }
}
