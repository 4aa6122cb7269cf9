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

use super::family::NamedFamily;
use super::loader::Loader;
use super::route::{RouteState, counters_of};
use super::{Cache, FamilyOptions, FeedState, Route, RouteOptions, health, preload};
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
    /// The routes that have no origin, by name. The two maps above hold none of them.
    pub families: BTreeMap<String, NamedFamily>,
}

impl Routes {
    /// The name and id of each route in force, with an origin or without.
    pub fn ids(&self) -> impl Iterator<Item = (&str, RouteId)> {
        let families = self.families.iter().map(|(name, family)| (&**name, family.id));
        self.by_name.iter().map(|(name, route)| (&**name, route.id)).chain(families)
    }

    pub fn name_of(&self, id: RouteId) -> Option<&str> {
        self.ids().find(|(_, known)| *known == id).map(|(name, _)| name)
    }

    /// Whether every key belongs to the same id as it does in `other`.
    fn sorts_keys_as(&self, other: &Routes) -> bool {
        let key = |routes: &Routes, id| routes.table.get(id).map(|rules| rules.key.clone());
        self.ids().chain(other.ids()).all(|(_, id)| key(self, id) == key(other, id))
    }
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
            compress: options.compress,
        }
    }
}

impl Cache {
    /// Puts routes in force that all have an origin.
    pub fn set_routes(&self, options: Vec<RouteOptions>) {
        self.set_routes_and_families(options, Vec::new());
    }

    /// Puts exactly these routes in force. Calls must not overlap.
    pub fn set_routes_and_families(&self, options: Vec<RouteOptions>, families: Vec<FamilyOptions>) {
        let old = self.routes.load_full();
        if old.is_configured {
            // Asking records the answer: a node that is ready stays so, whatever the new routes preload.
            self.is_ready();
        }
        let mut free_ids = self.free_ids(&old);
        let mut new_id = || free_ids.next().expect("fewer than 20,000 routes");
        let routes = self.make_routes(options, &old, &mut new_id);
        let family = |options: FamilyOptions| {
            let id = old.families.get(&options.name).map_or_else(&mut new_id, |family| family.id);
            NamedFamily { id, options }
        };
        let families = families.into_iter().map(family).collect_vec();
        let rules = routes.iter().map(|route| route.rules()).chain(families.iter().map(NamedFamily::rules));
        let new = Arc::new(Routes {
            is_configured: true,
            table: Arc::new(RouteTable::new(rules.collect())),
            by_name: routes.iter().map(|route| (route.options.name.clone(), route.clone())).collect(),
            by_id: old.by_name.values().chain(&routes).map(|route| (route.id, route.clone())).collect(),
            families: families.into_iter().map(|family| (family.options.name.clone(), family)).collect(),
        });
        // In this order, so that the store never starts a load for a route that is not known yet.
        self.routes.store(new.clone());
        self.store.set_routes(&new.table, !new.sorts_keys_as(&old), Time::now());

        let old_ids: HashMap<_, _> = old.ids().collect();
        for (name, id) in new.ids() {
            if let Some(&before) = old_ids.get(name).filter(|&&before| before != id) {
                self.store.pass_on_counters(before, id);
            }
        }
        for before in old.by_name.values() {
            match self.route(&before.options.name) {
                Some(route) => self.carry_over(before, &route),
                None => before.note_purge("a reload removed it"),
            }
        }
        self.run_jobs(&routes);
    }

    /// An id is free once the sweep has removed the last of its records. Its counters are cleared as it
    /// is taken.
    fn free_ids(&self, old: &Routes) -> impl Iterator<Item = RouteId> {
        let totals = self.totals();
        let is_known = |id: &RouteId| old.by_id.contains_key(id) || old.table.get(*id).is_some();
        (1..=u16::MAX)
            .map(RouteId)
            .filter(move |id| !is_known(id) && counters_of(&totals, *id).items == 0)
            .inspect(|id| self.store.reset_counters(Some(*id)))
    }

    fn make_routes(
        &self,
        options: Vec<RouteOptions>,
        old: &Routes,
        mut new_id: impl FnMut() -> RouteId,
    ) -> Vec<Arc<Route>> {
        let routes_per_backend = options.iter().counts_by(|options| options.origin.name.clone());
        let mut routes: Vec<Arc<Route>> = Vec::new();
        for options in options {
            let before = old.by_name.get(&options.name);
            let kept = before.filter(|before| before.options.identity == options.identity);
            let id = kept.map_or_else(&mut new_id, |route| route.id);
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
