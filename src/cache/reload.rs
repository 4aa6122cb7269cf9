//! Putting a set of routes in force, at start-up and on a reload.
//!
//! A route is known by its name, which keeps its figures. It keeps its id, and with that its entries,
//! for as long as it loads the same thing. A load that began under an old id can never be stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use itertools::Itertools;
use tokio::task::JoinSet;

use super::loader::Loader;
use super::route::{RouteState, counters_of};
use super::{Cache, FeedState, Route, RouteOptions, health, preload};
use crate::clock::Time;
use crate::origin::Room;
use crate::store::{Prefetches, RouteId, RouteTable, Rules, Watch};

/// The routes' probes start this far apart, so that many routes do not reach an origin in one burst.
const PROBE_SPACING: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Routes {
    /// False until routes have been set for the first time, even if to none.
    is_configured: bool,
    /// The store's own table.
    pub table: Arc<RouteTable>,
    pub by_name: BTreeMap<String, Arc<Route>>,
    /// Those in force, and those that they replaced.
    pub by_id: HashMap<RouteId, Arc<Route>>,
}

/// The routes' background tasks. Removing one stops it.
pub type Tasks = HashMap<(RouteId, Job), JoinSet<Option<()>>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Job {
    Check,
    Monitor,
    Preload,
}

impl Route {
    fn rules(&self) -> Rules {
        let options = &self.options;
        Rules {
            id: self.id,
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
            watch: options.watch.then(|| Watch {
                feed_is_live: self.state.feed_is_live.clone(),
                feed_down_ttl: options.feed_down_ttl,
                groupings: self.state.groupings.clone(),
            }),
            writes: options.writes,
            has_origin: true,
            compress: None,
        }
    }
}

impl Cache {
    /// Puts `options` in force. Calls must not overlap.
    pub fn set_routes(&self, options: Vec<RouteOptions>) {
        let old = self.routes.load_full();
        if old.is_configured {
            // Asking records the answer: a node that is ready stays so, whatever the new routes preload.
            self.is_ready();
        }
        let routes = self.make_routes(options, &old);
        let table = Arc::new(RouteTable::new(routes.iter().map(|route| route.rules()).collect()));
        let ids_changed =
            routes.len() != old.by_name.len() || routes.iter().any(|route| old.table.get(route.id).is_none());
        // In this order, so that the store never starts a load for a route that is not known yet.
        self.routes.store(Arc::new(Routes {
            is_configured: true,
            table: table.clone(),
            by_name: routes.iter().map(|route| (route.options.name.clone(), route.clone())).collect(),
            by_id: old.by_name.values().chain(&routes).map(|route| (route.id, route.clone())).collect(),
        }));
        self.store.set_routes(&table, ids_changed, Time::now());

        for before in old.by_name.values() {
            match self.route(&before.options.name) {
                Some(route) => self.carry_over(before, &route),
                None => before.note_purge("a reload removed it"),
            }
        }
        self.run_jobs(&routes);
    }

    fn make_routes(&self, options: Vec<RouteOptions>, old: &Routes) -> Vec<Arc<Route>> {
        let totals = self.totals();
        // An id is free once the sweep has removed the last of its records.
        let mut free_ids = (1..=u16::MAX)
            .map(RouteId)
            .filter(|id| !old.by_id.contains_key(id) && counters_of(&totals, *id).items == 0);
        let routes_per_backend = options.iter().counts_by(|options| options.origin.name.clone());
        let mut routes: Vec<Arc<Route>> = Vec::new();
        for options in options {
            let before = old.by_name.get(&options.name);
            let kept = before.filter(|before| before.options.identity == options.identity);
            let id = kept.map(|route| route.id).unwrap_or_else(|| {
                let id = free_ids.next().expect("fewer than 20,000 routes");
                self.store.reset_counters(Some(id));
                id
            });
            let mut known = routes.iter().chain(old.by_name.values());
            let sibling = known.find(|route| route.options.origin == options.origin);
            let cache = self.myself.clone();
            let evict =
                move || _ = cache.upgrade().inspect(|cache| cache.store.make_room_in_flight(Time::now()));
            routes.push(Arc::new(Route {
                id,
                loader: sibling.map_or_else(
                    || Loader::new(&options.origin, self.myself.clone()),
                    |route| route.loader.clone(),
                ),
                has_siblings: routes_per_backend[&options.origin.name] > 1,
                room: sibling.map_or_else(
                    || Room::new(self.memory().clone(), options.max_size, evict),
                    |route| route.room.with_max_size(options.max_size),
                ),
                state: before.map_or_else(RouteState::new, |route| route.state.clone()),
                options,
            }));
        }
        routes
    }

    /// Does what follows from the differences between two versions of a route.
    fn carry_over(&self, before: &Route, route: &Route) {
        if before.options.watch != route.options.watch {
            route.set_feed_state(FeedState::Connecting);
        }
        if before.id != route.id {
            self.store.pass_on_counters(before.id, route.id);
            route.note_purge("a reload changed what it loads");
        } else if route.options.watch && !before.options.watch {
            self.purge_route(route, "watch was turned on, and nothing tells what changed before");
        } else if route.options.ttl < before.options.ttl {
            route.state.rewarm.notify_one();
        }
    }

    /// Starts the tasks that new routes need, and stops those that no route needs any more.
    fn run_jobs(&self, routes: &[Arc<Route>]) {
        let mut tasks = self.tasks.lock();
        let mut before = std::mem::take(&mut *tasks);
        for (position, route) in routes.iter().enumerate() {
            let preload = route.options.preload.then_some(Job::Preload);
            for job in [Job::Check, Job::Monitor].into_iter().chain(preload) {
                let task = before.remove(&(route.id, job)).unwrap_or_else(|| {
                    let (mut task, cache, route) = (JoinSet::new(), self.myself.clone(), route.clone());
                    let _runtime = self.runtime.enter();
                    match job {
                        Job::Check => task.spawn(route.log_findings().map(Some)),
                        Job::Monitor => {
                            task.spawn(health::monitor(cache, route.id, PROBE_SPACING * position as u32))
                        }
                        Job::Preload => task.spawn(preload::keep_warm(cache, route.id)),
                    };
                    task
                });
                tasks.insert((route.id, job), task);
            }
        }
    }
}
