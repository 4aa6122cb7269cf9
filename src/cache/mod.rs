//! The store and the origins, joined: loads, preloads, prefetches and upkeep.
//!
//! Commands go straight to the store, which leaves [`Errands`] for this layer. Everything slow runs
//! on the runtime that the cache was started in, away from the threads that serve hits.

mod breaker;
mod contents;
mod explain;
mod family;
mod hangs;
mod health;
mod hot_keys;
mod load;
mod loader;
mod maintain;
mod options;
mod prefetch;
mod preload;
mod reload;
mod report;
mod route;
mod scan;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use self::contents::LatestContents;
pub use self::contents::{Contents, FamilyReport, ReportedName};
pub use self::hot_keys::HotKeys;
pub use self::options::*;
use self::reload::{Routes, Tasks};
pub use self::report::*;
pub use self::route::Route;
pub use self::scan::OriginKeys;
use crate::clock::{Time, Ttl};
use crate::command::{Command, MAX_KEY, Outcome, Read};
use crate::groups::Group;
use crate::memory::{Memory, Value};
use crate::store::{Errands, Landing, Purpose, RouteId, Scope, Store, StoreOptions, Totals, Trigger};

pub struct Cache {
    store: Store,
    routes: ArcSwap<Routes>,
    tasks: Mutex<Tasks>,
    has_been_ready: AtomicBool,
    runtime: Handle,
    triggers: mpsc::Sender<Trigger>,
    hot_keys: HotKeys,
    latest_contents: LatestContents,
    /// Warms preloaded routes again after a delayed flush.
    after_flush: Mutex<Option<AbortHandle>>,
    myself: Weak<Cache>,
}

/// The answer to [`Cache::fetch`].
#[derive(Debug)]
pub enum Fetch {
    Found {
        value: Value,
        /// Zero for a value that is served as `stale`.
        fresh_for: Duration,
        /// How long past `ttl` it is.
        stale_for: Duration,
    },
    Absent,
    Failed,
    /// The route's `wait` ran out. The load goes on.
    Late,
}

impl Cache {
    /// Call this inside the runtime that is to run the loads.
    pub fn start(options: StoreOptions) -> Arc<Cache> {
        let (triggers, fired) = mpsc::channel(prefetch::MAX_TRIGGERS);
        let cache = Arc::new_cyclic(|myself| Cache {
            store: Store::new(options),
            routes: ArcSwap::default(),
            tasks: Mutex::default(),
            has_been_ready: AtomicBool::new(false),
            runtime: Handle::current(),
            triggers,
            hot_keys: HotKeys::default(),
            latest_contents: LatestContents::default(),
            after_flush: Mutex::default(),
            myself: myself.clone(),
        });
        tokio::spawn(prefetch::follow_rules(cache.myself.clone(), fired));
        maintain::spawn(cache.myself.clone());
        cache
    }

    #[inline]
    pub fn store(&self) -> &Store {
        &self.store
    }

    #[inline]
    pub fn memory(&self) -> &Arc<Memory> {
        self.store.memory()
    }

    pub fn hot_keys(&self) -> &HotKeys {
        &self.hot_keys
    }

    pub fn totals(&self) -> Totals {
        self.store.totals(Time::now())
    }

    fn shared(&self) -> Arc<Cache> {
        self.myself.upgrade().expect("a cache lives in its Arc")
    }

    /// Whether there is any route, with an origin or without.
    pub fn has_routes(&self) -> bool {
        self.routes.load().ids().next().is_some()
    }

    /// Only a route with an origin is a [`Route`].
    pub fn routes(&self) -> Vec<Arc<Route>> {
        self.routes.load().by_name.values().cloned().collect()
    }

    pub fn route(&self, name: &str) -> Option<Arc<Route>> {
        self.routes.load().by_name.get(name).cloned()
    }

    pub fn route_for(&self, key: &[u8]) -> Option<Arc<Route>> {
        let routes = self.routes.load();
        routes.by_id.get(&routes.table.resolve(key)?.id).cloned()
    }

    /// It also finds a route that the last reload replaced, whose loads may still be on their way.
    pub fn route_by_id(&self, id: RouteId) -> Option<Arc<Route>> {
        self.routes.load().by_id.get(&id).cloned()
    }

    /// Starts the loads and prefetches that commands have asked for.
    #[inline]
    pub fn run_errands(&self, errands: &mut Errands) {
        if !errands.is_empty() {
            let (loads, mut loaders) = (std::mem::take(&mut errands.loads), Vec::new());
            for (id, flights) in &loads.into_iter().chunk_by(|flight| flight.route) {
                let Some(route) = self.route_by_id(id) else {
                    flights.for_each(|flight| self.abandon(&flight));
                    continue;
                };
                route.loader.enqueue(self, &route, flights);
                if !loaders.iter().any(|known| Arc::ptr_eq(known, &route.loader)) {
                    loaders.push(route.loader.clone());
                }
            }
            // Only now, so that keys which alternate between routes still share batches.
            loaders.iter().for_each(|loader| loader.dispatch(self));
            self.queue_triggers(errands);
        }
    }

    /// Reads one key of `route` as a `get` would, for callers that are not a memcached connection.
    pub async fn fetch(&self, route: &Route, key: &[u8]) -> Fetch {
        if !(1..=MAX_KEY).contains(&key.len()) {
            return Fetch::Absent;
        }
        let (mut errands, mut fetch) = (Errands::default(), Fetch::Absent);
        let mut keep = |outcome: Outcome<'_>| {
            if let Outcome::Found(item) = outcome {
                let now = Time::now();
                let (fresh_for, stale_for) = (item.expires.since(now), now.since(item.expires));
                fetch = Fetch::Found { value: item.value.to_value(), fresh_for, stale_for };
            }
        };
        let read = Read::default();
        let flight = self.store.execute(
            self.store.key(key),
            &Command::Read(read),
            Time::now(),
            &mut errands,
            &mut keep,
        );
        self.run_errands(&mut errands);
        if let Some(flight) = flight {
            let failure = match tokio::time::timeout(route.options.wait, flight.landed()).await {
                Ok(Landing::Failed) => Some(Fetch::Failed),
                Ok(_) => None,
                Err(_) => {
                    route.note_late();
                    Some(Fetch::Late)
                }
            };
            match failure {
                None => self.store.finish_read(&flight, &read, Time::now(), keep),
                Some(_) if self.store.read_cached(&flight, &read, Time::now(), keep) => {}
                Some(failure) => return failure,
            }
        }
        fetch
    }

    /// Drops a key because its origin has changed. On a preloaded route, it is loaded again.
    pub fn invalidate(&self, route: &Route, key: &[u8]) {
        // A more literal route with no origin may have the key, and then its value is the only copy.
        if self.routes.load().table.resolve(key).is_some_and(|rules| !rules.has_origin) {
            return;
        }
        route.tally().feed.invalidations += 1;
        let (key, now) = (self.store.key(key), Time::now());
        self.store.invalidate(key, now);
        if !route.keeps_warm() {
            return;
        }
        if route.loader.is_backed_up(self) {
            route.state.rewarm.notify_one();
        } else {
            let mut errands = Errands::default();
            self.store.load_ahead(key, Purpose::Warm, now, &mut errands);
            self.run_errands(&mut errands);
        }
    }

    pub fn invalidate_group(&self, route: &Route, group: Group) {
        route.tally().feed.invalidations += 1;
        self.store.invalidate_group(route.id, group);
    }

    /// Drops all of a route's entries because its origin has changed in ways unknown.
    pub fn purge_route(&self, route: &Route, cause: &str) {
        route.tally().feed.purges += 1;
        self.store.ban(&Scope::Route(route.id), Time::now());
        route.note_purge(cause);
    }

    /// The `purge` command.
    pub fn purge(&self, scope: &Scope) {
        self.store.ban(scope, Time::now());
        for route in self.routes.load().by_name.values() {
            let key = &route.options.key;
            match scope {
                _ if !scope.may_touch(route.id, key) => {}
                Scope::Prefix(prefix) if prefix.len() > key.prefix().len() => route.state.rewarm.notify_one(),
                _ => route.note_purge("a client sent purge"),
            }
        }
    }

    pub fn flush(&self, delay: Ttl, now: Time) {
        self.store.flush(delay, now);
        let mut after_flush = self.after_flush.lock();
        after_flush.take().inspect(AbortHandle::abort);
        if delay == Ttl::EXPIRED {
            return self.note_flush();
        }
        let cache = self.myself.clone();
        let task = self.runtime.spawn(async move {
            tokio::time::sleep(now.after(delay).since(now)).await;
            cache.upgrade().inspect(|cache| cache.note_flush());
        });
        *after_flush = Some(task.abort_handle());
    }

    fn note_flush(&self) {
        self.routes.load().by_name.values().for_each(|route| route.note_purge("a client sent flush_all"));
    }

    /// False until no first preload is worth waiting for. Once it has been true, it stays true.
    pub fn is_ready(&self) -> bool {
        let routes = self.routes.load();
        let is_ready = !routes.by_name.values().any(|route| route.is_warming_up());
        self.has_been_ready.fetch_or(is_ready, Relaxed) || is_ready
    }

    /// Of all routes, with an origin or without, by name.
    pub fn route_reports(&self) -> Vec<RouteReport> {
        let (totals, routes) = (self.totals(), self.routes.load());
        let families = routes.families.values().map(|family| family.report(&totals));
        let reports = routes.by_name.values().map(|route| route.report(&totals));
        reports.merge_by(families, |a, b| a.name < b.name).collect()
    }

    /// `stats reset`
    pub fn reset_counters(&self) {
        let totals = self.totals();
        self.store.reset_counters(None);
        self.routes().iter().for_each(|route| route.reset_counters(&totals));
    }
}
