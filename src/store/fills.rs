//! Ordering loads against everything else that happens to a key.
//!
//! Flights live under the shard's lock, beside the items. Whatever changes a key removes its
//! flight, even if there is no item, so an older load can neither store nor be joined. No
//! tombstones or timestamps are needed.

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use lru::LruCache;

use super::Key;
use super::ban::Scope;
use super::flight::{Errands, Flight, Landing, Loaded, Purpose, Trigger};
use super::log::Location;
use super::record::{Attributes, MAX_ETAG, Mark, Routing, Source};
use super::routes::{Prefetches, RouteId, RouteTable};
use super::shard::Shard;
use super::shared::Space;
use super::ticket::PageWatch;
use super::versions::Version;
use crate::clock::Time;
use crate::command::Cas;
use crate::memory::{Charge, Memory, Value};

/// Remembered absences, recent prefetches and failed refreshes: one of each for this many bytes of `-m`.
const MEMORY_PER_NOTE: usize = 8 << 10;
const MIN_NOTES: usize = 4096;
/// What one note is charged: a typical key, its node and its slot.
const NOTE_BYTES: usize = 128;
/// A flight, with its entries here and in the queue, apart from its key.
const FLIGHT_BYTES: usize = size_of::<Flight>() + 128;
/// A key's prefetch rules fire at most this often.
const REFIRE_AFTER: Duration = Duration::from_secs(5);
/// After a failed refresh, the key's hits start no more for this long.
const REFRESH_RETRY_AFTER: Duration = Duration::from_millis(500);

/// What an origin said of a key.
pub enum Fetched {
    Found { value: Value, etag: Option<String> },
    Unchanged,
    Absent,
    Failed,
}

/// That the origin had no such key.
#[derive(Clone, Copy)]
struct Absence {
    since: Time,
    /// The number of the last ban at the time.
    ban: u64,
    version: Option<Version>,
}

pub struct Fills {
    flights: HashMap<Arc<[u8]>, Arc<Flight>>,
    absences: LruCache<Arc<[u8]>, Absence>,
    /// When each key's rules last fired. A collision costs only a prefetch.
    fired: LruCache<u64, Time>,
    /// Until when each key is not refreshed. A collision costs only a delay.
    refresh_paused: LruCache<u64, Time>,
    notes: Charge,
    pub(super) watches: Vec<PageWatch>,
}

impl Fills {
    pub fn new(memory: &Memory, shards: usize) -> Fills {
        let notes = (memory.limit() / MEMORY_PER_NOTE).max(MIN_NOTES).div_ceil(shards);
        let notes = NonZero::new(notes).unwrap_or(NonZero::<usize>::MIN);
        Fills {
            flights: HashMap::default(),
            absences: LruCache::sparse(notes),
            fired: LruCache::sparse(notes),
            refresh_paused: LruCache::sparse(notes),
            notes: memory.items.charge(0),
            watches: Vec::new(),
        }
    }

    /// The key has changed: nothing read from the origin before now may be stored.
    #[inline(always)]
    pub fn cancel(&mut self, key: Key<'_>, routes: &RouteTable) {
        if !self.flights.is_empty() {
            self.flights.remove(key.bytes);
        }
        self.forget_absence(key);
        if !self.watches.is_empty()
            && let Some(rules) = routes.resolve(key.bytes)
        {
            self.tell_watches(key, rules.id);
        }
    }

    #[inline]
    pub fn forget_absence(&mut self, key: Key<'_>) {
        if !self.absences.is_empty() {
            self.absences.pop(key.bytes);
        }
    }

    fn tell_watches(&mut self, key: Key<'_>, route: RouteId) {
        self.watches.iter_mut().filter(|watch| watch.route == route).for_each(|watch| watch.note_change(key));
    }

    /// Absences need no visit: each is valid only until the next ban.
    pub fn cancel_all(&mut self, scope: &Scope, routes: &RouteTable) {
        self.flights.retain(|key, flight| !scope.covers(key, flight.route, routes));
        self.watches.iter_mut().for_each(|watch| watch.note_ban(scope, routes));
    }

    pub fn is_loading(&self, key: Key<'_>) -> bool {
        self.flights.contains_key(key.bytes)
    }

    /// Whether loading the cached key again has just failed.
    pub fn is_refresh_paused(&mut self, key: Key<'_>, now: Time) -> bool {
        self.refresh_paused.get(&key.hash).is_some_and(|&until| now < until)
    }

    fn charge_notes(&mut self) {
        self.notes.set((self.absences.len() + self.fired.len() + self.refresh_paused.len()) * NOTE_BYTES);
    }

    /// Removes `flight` if it is still the key's own, which is the right to store.
    fn take_if_current(&mut self, flight: &Arc<Flight>) -> bool {
        let current = self.flights.get(&flight.key).is_some_and(|listed| Arc::ptr_eq(listed, flight));
        if current {
            self.flights.remove(&flight.key);
            if self.flights.is_empty() {
                self.flights.shrink_to(1024);
            }
        }
        current
    }
}

impl Shard {
    /// Until when the origin is remembered to have no such key.
    pub(super) fn absent_until(&mut self, key: Key<'_>, now: Time) -> Option<Time> {
        let &Absence { since, ban, version } = self.fills.absences.get(key.bytes)?;
        let rules = self.routes.resolve(key.bytes)?;
        let until = since.plus(rules.missing_ttl?);
        let is_unchanged = ban == self.bans.latest() && self.shared.versions.is_current(version);
        (now < until && is_unchanged && !rules.distrusts(since, now)).then_some(until)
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
        // A load that has taken longer than `ttl`, or whose group has changed, may bring a value too old
        // for this reader.
        let is_recent = |flight: &&Arc<Flight>| {
            now < flight.started.plus(rules.ttl) && self.shared.versions.is_current(flight.version)
        };
        if let Some(flight) = self.fills.flights.get(key.bytes).filter(is_recent) {
            if purpose == Purpose::Demand {
                let counters = &mut self.route_counters[route.index()];
                counters.coalesced += 1;
                if !flight.wanted.swap(true, Relaxed) {
                    counters.prefetch_used += u64::from(matches!(flight.purpose, Purpose::Prefetch { .. }));
                    errands.loads.push(flight.clone());
                }
            }
            return Some(flight.clone());
        }
        let flight = Arc::new(Flight {
            key: key.bytes.into(),
            hash: key.hash,
            route,
            rules: rules.clone(),
            purpose,
            started: now,
            version: self.shared.version_of(rules, key.bytes),
            etag: Default::default(),
            wanted: (purpose == Purpose::Demand).into(),
            claimed: false.into(),
            landing: Default::default(),
            wakers: Default::default(),
            _charge: self.shared.memory.loads.charge(FLIGHT_BYTES + key.bytes.len()),
        });
        self.fills.flights.insert(flight.key.clone(), flight.clone());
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
        let etag = str::from_utf8(self.log.record(at).etag()).ok().filter(|etag| !etag.is_empty());
        *flight.etag.lock() = etag.map(str::to_owned);
        Some(flight)
    }

    /// Loads a key in the background unless it is cached. For [`Purpose::Warm`], a loaded value is
    /// revalidated. For a prefetch, it passes the chain on.
    pub(super) fn load_ahead(
        &mut self,
        key: Key<'_>,
        purpose: Purpose,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Arc<Flight>> {
        let route = self.routes.resolve(key.bytes)?.id;
        let cached = self.find(key, now).ok().and_then(|at| Some((at, self.log.record(at).routing()?)));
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
        let record = self.log.record(at);
        let Some(rules) = record.routing().and_then(|routing| self.routes.get(routing.route)) else { return };
        let recent = |&fired: &Time| now < fired.plus(REFIRE_AFTER);
        if rules.prefetch == Prefetches::Nothing || self.fills.fired.get(&key.hash).is_some_and(recent) {
            return;
        }
        self.fills.fired.put(key.hash, now);
        self.fills.charge_notes();
        let value = (rules.prefetch == Prefetches::FromValue).then(|| self.log.value(record).to_value());
        errands.triggers.push(Trigger { route: rules.id, key: key.bytes.into(), value, depth });
    }

    /// Stores an origin's answer unless the key changed while it was being fetched, and returns
    /// what waiters get. `None` means that the flight must be flown again.
    pub(super) fn finish_fill(
        &mut self,
        flight: &Arc<Flight>,
        fetched: Fetched,
        now: Time,
        errands: &mut Errands,
    ) -> Option<Landing> {
        let key = flight.key();
        let current = self.fills.take_if_current(flight) && self.shared.versions.is_current(flight.version);
        let old = if current { self.find(key, now).ok() } else { None };
        let rules = self.routes.get(flight.route).unwrap_or(&flight.rules);
        let routing = match flight.purpose {
            Purpose::Warm => rules.spread_routing(key.hash, flight.started),
            Purpose::Prefetch { .. } if !flight.is_wanted() => {
                rules.routing(Source::Prefetch, flight.started)
            }
            _ => rules.routing(Source::Origin, flight.started),
        };
        let client_expiry = old.map_or(Time::NEVER, |at| rules.client_expiry(self.log.record(at)));
        let expires = rules.latest_expiry(&routing).min(client_expiry);
        let (flags, remembers_absence) = (rules.flags, rules.missing_ttl.is_some());
        if current && !matches!(fetched, Fetched::Failed) {
            self.fills.tell_watches(key, flight.route);
        }
        let (value, stored) = match fetched {
            Fetched::Failed => {
                if old.is_some() {
                    self.fills.refresh_paused.put(key.hash, now.plus(REFRESH_RETRY_AFTER));
                    self.fills.charge_notes();
                }
                return Some(Landing::Failed);
            }
            Fetched::Absent => {
                if let Some(at) = old.filter(|&at| self.source_at(at) != Some(Source::Placeholder)) {
                    self.remove(key.hash, at);
                }
                if remembers_absence && current {
                    let absence =
                        Absence { since: flight.started, ban: self.bans.latest(), version: flight.version };
                    self.fills.absences.put(flight.key.clone(), absence);
                    self.fills.charge_notes();
                }
                return Some(Landing::Absent);
            }
            Fetched::Unchanged => {
                let Some(at) = old.filter(|&at| self.log.record(at).is_loaded()) else {
                    // The bytes were evicted or invalidated meanwhile. A placeholder may be there.
                    if current {
                        self.fills.flights.insert(flight.key.clone(), flight.clone());
                    }
                    flight.claimed.store(false, Relaxed);
                    return (!current && !flight.is_wanted()).then_some(Landing::Failed);
                };
                self.renew(at, routing);
                (self.log.value(self.log.record(at)).to_value(), Some(at))
            }
            Fetched::Found { value, etag } => {
                let stored = (current && self.shared.space() == Space::Free).then(|| {
                    let etag = etag.as_deref().filter(|etag| etag.len() <= MAX_ETAG).unwrap_or("").as_bytes();
                    let cas = self.next_cas(true, Cas::NONE);
                    let (routing, version) = (Some(routing), flight.version);
                    let attributes =
                        Attributes { flags, cas, expires, routing, etag, version, ..Attributes::default() };
                    self.counters.total_items += 1;
                    self.put(key, old, value.as_ref(), &attributes, now)
                });
                if stored.is_none() {
                    // With no room for the new value, the old one is known to be wrong.
                    old.inspect(|&at| self.remove(key.hash, at));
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
            Some(at) => self.log.record(at).cas(),
            None => self.next_cas(true, Cas::NONE),
        };
        let _tail = self.shared.memory.clients.charge(value.tail.capacity());
        Some(Landing::Found(Loaded { value, flags, cas, fresh_until: routing.fresh_until, _tail }))
    }

    /// Gives a loaded record a new `ttl`, because its origin says that it has not changed.
    pub(super) fn renew(&mut self, at: Location, routing: Routing) {
        let record = self.log.record_mut(at);
        let expires = self.routes.get(routing.route).map_or(Time::NEVER, |rules| rules.client_expiry(record));
        record.set_routing(routing);
        record.set(Mark::Won, false);
        self.set_expiry(at, expires);
    }

    pub(super) fn source_at(&self, at: Location) -> Option<Source> {
        self.log.record(at).routing().map(|routing| routing.source)
    }
}
