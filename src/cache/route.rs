//! A route at run time, and replacing the set of routes.

use std::cmp::Reverse;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tracing::{error, warn};

use super::loader::Loader;
use super::{Cache, FeedReport, FeedState, PreloadReport, PreloadState, RouteOptions, RouteReport, preload};
use crate::clock::Time;
use crate::origin::{self, Finding, Room};
use crate::store::{Prefetches, RouteId, RouteTable, Rules, Totals};

/// Each kind of trouble on a route is logged at most this often.
const LOG_EVERY: Duration = Duration::from_secs(5);
/// Keys whose last error `explain` can show.
const REMEMBERED_ERRORS: NonZero<usize> = NonZero::new(256).unwrap();

pub struct Route {
    pub options: RouteOptions,
    pub(super) id: RouteId,
    pub(super) rules: Rules,
    pub(super) loader: Arc<Loader>,
    pub(super) room: Room,
    /// Survives a reload that leaves the route as it was.
    pub(super) state: Arc<RouteState>,
}

pub(super) struct RouteState {
    tally: Mutex<Tally>,
    /// Asks for a preload pass ahead of its time.
    pub rewarm: Notify,
}

/// What is counted away from the hit path. The store counts the rest.
pub(super) struct Tally {
    pub counts: RouteReport,
    pub preload: PreloadReport,
    pub feed: FeedReport,
    pub errors: LruCache<Box<[u8]>, (Time, origin::Error)>,
    /// For each topic: when it was last logged, and how many have been held back since.
    logged: Vec<(&'static str, Instant, u64)>,
}

impl Route {
    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.state.tally.lock()
    }

    pub fn feed_state(&self, state: FeedState) {
        self.tally().feed.state = state;
    }

    pub fn feed_lag(&self, lag: Duration) {
        self.tally().feed.lag = lag;
    }

    /// Counts a read that gave up after `wait`.
    pub fn note_late(&self) {
        self.tally().counts.late += 1;
        let wait = humantime::format_duration(self.options.wait);
        self.warn("late", format_args!("a read gave up after wait = {wait}; its load goes on"));
    }

    pub(super) fn note_error(&self, key: &[u8], error: &origin::Error) {
        let mut tally = self.tally();
        tally.counts.errors += 1;
        tally.errors.put(key.into(), (Time::now(), error.clone()));
        drop(tally);
        let topic = match error.fault {
            origin::Fault::Outage => "outage",
            origin::Fault::Mistake => "mistake",
            origin::Fault::Key => "key",
        };
        self.warn(topic, format_args!("cannot load {}: {error}", key.escape_ascii()));
    }

    /// Logs `message`, unless its topic was logged a moment ago.
    pub(super) fn warn(&self, topic: &'static str, message: std::fmt::Arguments<'_>) {
        let mut tally = self.tally();
        let held_back = match tally.logged.iter_mut().find(|(known, ..)| *known == topic) {
            Some((_, when, held_back)) if when.elapsed() < LOG_EVERY => return *held_back += 1,
            Some((_, when, held_back)) => {
                *when = Instant::now();
                std::mem::take(held_back)
            }
            None => {
                tally.logged.push((topic, Instant::now(), 0));
                0
            }
        };
        drop(tally);
        let more = if held_back > 0 { format!(" (and {held_back} more like it)") } else { String::new() };
        warn!("route {}: {message}{more}", self.options.name);
    }

    pub(super) fn keeps_warm(&self) -> bool {
        self.options.preload && self.tally().preload.state != PreloadState::Full
    }

    pub(super) fn report(&self, totals: &Totals) -> RouteReport {
        let stored = totals.routes.get(self.id.index()).cloned().unwrap_or_default();
        let breaker_open = self.loader.breaker_is_open();
        let tally = self.tally();
        RouteReport {
            name: self.options.name.clone(),
            backend: self.options.origin.name.clone(),
            hits: stored.hits,
            stale_hits: stored.stale_hits,
            misses: stored.misses,
            coalesced: stored.coalesced,
            items: stored.items,
            bytes: stored.bytes,
            evictions: stored.evictions,
            prefetch_used: stored.prefetch_used,
            breaker_open,
            preload: self.options.preload.then(|| tally.preload.clone()),
            feed: self.options.watch.then(|| tally.feed.clone()),
            ..tally.counts.clone()
        }
    }

    /// Logs what the origin says is wrong, without holding up start-up.
    async fn check(self: Arc<Self>) {
        let name = &self.options.name;
        let _slot = self.loader.background_slot().await;
        match tokio::time::timeout(self.options.origin.timeout, self.options.backend.check()).await {
            Err(_) => error!("route {name}: backend {} does not answer", self.options.origin.name),
            Ok(findings) => findings.into_iter().for_each(|finding| match finding {
                Finding::Error(message) => error!("route {name}: {message}"),
                Finding::Warning(message) => warn!("route {name}: {message}"),
            }),
        }
    }
}

impl RouteState {
    fn new() -> Arc<RouteState> {
        let tally = Tally {
            counts: RouteReport::default(),
            preload: PreloadReport::default(),
            feed: FeedReport::default(),
            errors: LruCache::sparse(REMEMBERED_ERRORS),
            logged: Vec::new(),
        };
        Arc::new(RouteState { tally: Mutex::new(tally), rewarm: Notify::new() })
    }
}

fn rules_of(id: RouteId, options: &RouteOptions) -> Rules {
    Rules {
        id,
        key: options.key.clone(),
        ttl: options.ttl,
        stale: options.stale.unwrap_or_default(),
        missing_ttl: options.missing_ttl,
        flags: options.flags,
        reserve: options.reserve,
        prefetch: match &options.prefetch[..] {
            [] => Prefetches::Nothing,
            rules if rules.iter().any(|rule| rule.each.is_some()) => Prefetches::FromValue,
            _ => Prefetches::FromKey,
        },
    }
}

impl Cache {
    /// Puts `options` in force. A route that has not changed keeps its entries and its figures.
    /// Calls must not overlap.
    pub fn set_routes(&self, mut options: Vec<RouteOptions>) {
        options.sort_by_key(|options| Reverse(options.key.literal_len()));
        let (old, totals) = (self.routes(), self.totals());
        // An id is free once the sweep has removed the last of its records.
        let mut free_ids = (1..=u16::MAX).map(RouteId).filter(|&id| {
            old.iter().all(|route| route.id != id)
                && totals.routes.get(id.index()).is_none_or(|route| route.items == 0)
        });
        let (mut routes, mut added): (Vec<Arc<Route>>, Vec<Arc<Route>>) = Default::default();
        for options in options {
            let same = |route: &&Arc<Route>| {
                (&route.options.name, route.options.identity) == (&options.name, options.identity)
            };
            let kept = old.iter().find(same);
            let id =
                kept.map_or_else(|| free_ids.next().expect("fewer than 32,767 routes"), |route| route.id);
            let sibling = routes.iter().chain(&*old).find(|route| route.options.origin == options.origin);
            let cache = self.myself.clone();
            let evict = move || _ = cache.upgrade().inspect(|cache| cache.store.make_room(0, Time::now()));
            let route = Arc::new(Route {
                id,
                rules: rules_of(id, &options),
                loader: sibling.map_or_else(
                    || Loader::new(&options.origin, self.myself.clone()),
                    |route| route.loader.clone(),
                ),
                room: Room::new(self.memory().clone(), options.max_size, evict),
                state: kept.map_or_else(RouteState::new, |route| route.state.clone()),
                options,
            });
            if kept.is_none() {
                self.store.reset_counters(Some(id));
                // A feed outlives a change to its route, and reports only when its own state changes.
                if let Some(before) = old.iter().find(|before| before.options.name == route.options.name) {
                    let state = before.tally().feed.state;
                    route.feed_state(state);
                }
                added.push(route.clone());
            }
            routes.push(route);
        }
        let changed = !added.is_empty() || routes.len() != old.len();
        let table = RouteTable::new(routes.iter().map(|route| route.rules.clone()).collect());
        // In this order, so that the store never starts a load for a route that is not known yet.
        self.routes.store(Arc::new(routes));
        self.store.set_routes(&Arc::new(table), changed, Time::now());
        for route in &*old {
            if self.route_by_id(route.id).is_none() {
                // Its preload task finds the route gone, and ends.
                route.state.rewarm.notify_one();
            }
        }
        for route in added {
            if route.options.preload {
                self.runtime.spawn(preload::keep_warm(self.myself.clone(), route.id, route.state.clone()));
            }
            self.runtime.spawn(route.check());
        }
    }
}
