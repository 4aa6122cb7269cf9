//! Putting new routes in force, and bringing the entries that stay into line with them.

use std::sync::Arc;

use super::Store;
use super::routes::{RouteId, RouteTable};
use super::scope::Scope;
use crate::clock::Time;

impl Store {
    /// Changes the routes. `keys_moved` says that some key may have another route now: entries whose origin
    /// has changed are then dropped.
    /// Those of a route that keeps its id stay, and follow its new `ttl`, `stale` and `reserve`. Plain
    /// keys stay too, and join or leave families.
    pub fn set_routes(&self, routes: &Arc<RouteTable>, keys_moved: bool, now: Time) {
        let before = self.shards[0].lock().routes().clone();
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.set_routes(routes);
            if keys_moved {
                shard.ban(&Scope::Misrouted, now);
            }
        }
        self.compression.note_ban(&Scope::Misrouted);
        let keeps_differently = |id| {
            let terms =
                |table: &RouteTable| table.get(id).map(|rules| (rules.ttl, rules.stale, rules.owner()));
            terms(&before).zip(terms(routes)).is_some_and(|(old, new)| old != new)
        };
        let has_families = before.families().chain(routes.families()).next().is_some();
        if (keys_moved && has_families)
            || (0..routes.id_limit()).any(|id| keeps_differently(RouteId(id as u16)))
        {
            for shard in &self.shards {
                let mut next = Some(0);
                while let Some(bucket) = next {
                    next = shard.lock().items.reroute_step(bucket, &before, now);
                    self.make_room(0, now);
                }
            }
        }
    }

    /// Moves a route's counts to the id that replaces its old one.
    pub fn pass_on_counters(&self, from: RouteId, to: RouteId) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.tally().pass_on(from, to);
            shard.items.tally().pass_on(from, to);
        }
    }
}
