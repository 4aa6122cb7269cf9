//! Putting a set of routes in force, at start-up and on a reload.

use std::cmp::Reverse;
use std::sync::Arc;

use tracing::{error, warn};

use super::loader::Loader;
use super::route::RouteState;
use super::{Cache, Route, RouteOptions, preload};
use crate::clock::Time;
use crate::origin::{Finding, Room};
use crate::store::{Prefetches, RouteId, RouteTable, Rules};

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

impl Route {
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
