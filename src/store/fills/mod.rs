//! Ordering loads against everything else that happens to a key.
//!
//! Flights live under the shard's lock, beside the items. Whatever changes a key removes its
//! flight, even if there is no item, so an older load can neither store nor be joined. No
//! tombstones or timestamps are needed.

mod flight;
mod watch;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use lru::LruCache;

pub use self::flight::{Errands, Fetched, Flight, Landing, Loaded, Purpose, Trigger};
use self::watch::PageWatch;
use super::Key;
use super::routes::{RouteId, RouteTable, Rules};
use super::scope::Scope;
use super::shared::Shared;
use super::versions::Version;
use crate::clock::Time;
use crate::memory::Charge;

/// Remembered absences, recent prefetches and failed refreshes: one of each for this many bytes of `-m`.
const MEMORY_PER_NOTE: usize = 8 << 10;
const MIN_NOTES: usize = 4096;
/// What one note is charged: a typical key, its node and its slot.
const NOTE_BYTES: usize = 128;
/// A key's prefetch rules fire at most this often.
const REFIRE_AFTER: Duration = Duration::from_secs(5);
/// After a failed refresh, the key's hits start no more for this long.
const REFRESH_RETRY_AFTER: Duration = Duration::from_millis(500);

/// That the origin had no such key.
#[derive(Clone, Copy)]
struct Absence {
    since: Time,
    /// The number of the last ban at the time.
    ban: u64,
    version: Option<Version>,
}

pub struct Fills {
    shared: Arc<Shared>,
    routes: Arc<RouteTable>,
    flights: HashMap<Arc<[u8]>, Arc<Flight>>,
    absences: LruCache<Arc<[u8]>, Absence>,
    /// When each key's rules last fired. A collision costs only a prefetch.
    fired: LruCache<u64, Time>,
    /// Until when each key is not refreshed. A collision costs only a delay.
    refresh_paused: LruCache<u64, Time>,
    notes: Charge,
    watches: Vec<PageWatch>,
}

impl Fills {
    pub fn new(shared: Arc<Shared>, shards: usize) -> Fills {
        let memory = &shared.memory;
        let notes = (memory.limit() / MEMORY_PER_NOTE).max(MIN_NOTES).div_ceil(shards);
        let notes = NonZero::new(notes).unwrap_or(NonZero::<usize>::MIN);
        Fills {
            flights: HashMap::default(),
            absences: LruCache::sparse(notes),
            fired: LruCache::sparse(notes),
            refresh_paused: LruCache::sparse(notes),
            notes: memory.items.charge(0),
            watches: Vec::new(),
            routes: Arc::default(),
            shared,
        }
    }

    pub fn set_routes(&mut self, routes: &Arc<RouteTable>) {
        self.routes = routes.clone();
    }

    /// The key's flight, if a reader may join it. One that has taken longer than `ttl`, or whose group has
    /// changed, may bring a value that is too old.
    pub fn joinable(&self, key: Key<'_>, rules: &Rules, now: Time) -> Option<&Arc<Flight>> {
        self.flights.get(key.bytes).filter(|flight| {
            now < flight.started().plus(rules.ttl) && self.shared.versions.is_current(flight.version())
        })
    }

    /// Makes a new flight the key's own.
    pub fn start(&mut self, key: Key<'_>, rules: &Arc<Rules>, purpose: Purpose, now: Time) -> Arc<Flight> {
        let flight = Arc::new(Flight::new(key, rules, purpose, &self.shared, now));
        self.list(&flight);
        flight
    }

    /// Gives a flight the right to store.
    pub fn list(&mut self, flight: &Arc<Flight>) {
        self.flights.insert(flight.key.clone(), flight.clone());
    }

    /// The key has changed: nothing read from the origin before now may be stored.
    #[inline(always)]
    pub fn cancel(&mut self, key: Key<'_>) {
        if !self.flights.is_empty() {
            self.flights.remove(key.bytes);
        }
        self.forget_absence(key);
        if !self.watches.is_empty()
            && let Some(rules) = self.routes.resolve(key.bytes)
        {
            self.tell_tickets(key, rules.id);
        }
    }

    #[inline]
    pub fn forget_absence(&mut self, key: Key<'_>) {
        if !self.absences.is_empty() {
            self.absences.pop(key.bytes);
        }
    }

    /// Remembers that the origin had nothing for a flight. `ban` is the number of the last ban.
    pub fn note_absence(&mut self, flight: &Flight, ban: u64) {
        self.absences
            .put(flight.key.clone(), Absence { since: flight.started(), ban, version: flight.version() });
        self.charge_notes();
    }

    /// Until when the origin is remembered to have no such key.
    pub fn absent_until(&mut self, key: Key<'_>, latest_ban: u64, now: Time) -> Option<Time> {
        let &Absence { since, ban, version } = self.absences.get(key.bytes)?;
        let rules = self.routes.resolve(key.bytes)?;
        let until = since.plus(rules.missing_ttl?);
        let is_unchanged = ban == latest_ban && self.shared.versions.is_current(version);
        (now < until && is_unchanged && !rules.distrusts(since, now)).then_some(until)
    }

    pub fn open_ticket(&mut self, id: u64, route: RouteId) {
        self.watches.push(PageWatch::new(id, route));
    }

    pub fn close_ticket(&mut self, id: u64) {
        self.watches.retain(|watch| watch.id != id);
    }

    /// A ticket's route, and whether nothing newer has come for the key or is on its way. `None` means
    /// that the ticket is void.
    pub fn check_ticket(&self, id: u64, key: Key<'_>) -> Option<(RouteId, bool)> {
        let watch = self.watches.iter().find(|watch| watch.id == id)?;
        Some((watch.route, watch.vouches_for(key)? && !self.is_loading(key)))
    }

    /// Something newer than their pages has come for a key of `route`.
    pub fn tell_tickets(&mut self, key: Key<'_>, route: RouteId) {
        self.watches.iter_mut().filter(|watch| watch.route == route).for_each(|watch| watch.note_change(key));
    }

    /// Absences need no visit: each is valid only until the next ban.
    pub fn cancel_all(&mut self, scope: &Scope) {
        let routes = &self.routes;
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

    pub fn pause_refresh(&mut self, key: Key<'_>, now: Time) {
        self.refresh_paused.put(key.hash, now.plus(REFRESH_RETRY_AFTER));
        self.charge_notes();
    }

    /// Takes the key's turn to fire its prefetch rules, unless they fired a moment ago.
    pub fn take_turn_to_fire(&mut self, key: Key<'_>, now: Time) -> bool {
        let is_due = self.fired.get(&key.hash).is_none_or(|fired| fired.plus(REFIRE_AFTER) <= now);
        if is_due {
            self.fired.put(key.hash, now);
            self.charge_notes();
        }
        is_due
    }

    fn charge_notes(&mut self) {
        self.notes.set((self.absences.len() + self.fired.len() + self.refresh_paused.len()) * NOTE_BYTES);
    }

    /// Removes `flight` if it is still the key's own. Returns whether it has the right to store.
    pub fn take_if_current(&mut self, flight: &Arc<Flight>) -> bool {
        let current = self.flights.get(&flight.key).is_some_and(|listed| Arc::ptr_eq(listed, flight));
        if current {
            self.flights.remove(&flight.key);
            if self.flights.is_empty() {
                self.flights.shrink_to(1024);
            }
        }
        current && self.shared.versions.is_current(flight.version())
    }
}
