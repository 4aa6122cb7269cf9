//! Putting new routes in force, and bringing the entries that stay into line with them.

use std::sync::Arc;

use super::Store;
use super::ban::Scope;
use super::counters::RouteCounters;
use super::log::{Location, QueueId};
use super::record::Routing;
use super::routes::{RouteId, RouteTable};
use super::shard::Shard;
use crate::clock::Time;

/// Entries that are adjusted under one hold of a shard's lock.
const STEP: usize = 256;

impl Store {
    /// Changes the routes. If `drop_misrouted`, entries whose route is another one now are dropped.
    /// Those of a route that keeps its id stay, and follow its new `ttl`, `stale` and `reserve`.
    pub fn set_routes(&self, routes: &Arc<RouteTable>, drop_misrouted: bool, now: Time) {
        let before = self.shards[0].lock().routes.clone();
        for shard in &self.shards {
            let mut shard = shard.lock();
            let ids = shard.route_counters.len().max(routes.id_limit());
            shard.route_counters.resize(ids, RouteCounters::default());
            shard.routes = routes.clone();
            if drop_misrouted {
                shard.ban(&Scope::Misrouted, now);
            }
        }
        let keeps_differently = |id| {
            let terms =
                |table: &RouteTable| table.get(id).map(|rules| (rules.ttl, rules.stale, rules.owner()));
            terms(&before).zip(terms(routes)).is_some_and(|(old, new)| old != new)
        };
        if (0..routes.id_limit()).any(|id| keeps_differently(RouteId(id as u16))) {
            for shard in &self.shards {
                let mut next = Some(0);
                while let Some(bucket) = next {
                    next = shard.lock().adjust_step(bucket, &before, now);
                    self.make_room(0, now);
                }
            }
        }
    }

    /// Moves a route's counts to the id that replaces its old one.
    pub fn pass_on_counters(&self, from: RouteId, to: RouteId) {
        for shard in &self.shards {
            let counters = &mut shard.lock().route_counters;
            // The levels belong to the old entries, which leave under the old id.
            let counts = RouteCounters { items: 0, bytes: 0, ..counters[from.index()].clone() };
            counters[to.index()].add(&counts);
        }
    }
}

impl Shard {
    /// Adjusts the entries of a few buckets, and returns the bucket to go on from.
    fn adjust_step(&mut self, bucket: u32, before: &RouteTable, now: Time) -> Option<u32> {
        let (mut found, mut next) = (Vec::with_capacity(2 * STEP), Some(bucket));
        while let Some(bucket) = next.filter(|_| found.len() < STEP) {
            next = self.index.scan(bucket, &self.log, &mut found);
        }
        found.into_iter().for_each(|at| _ = self.adjust(at, before, now));
        next
    }

    fn adjust(&mut self, at: Location, before: &RouteTable, now: Time) -> Option<()> {
        let record = self.log.record(at);
        let routing = record.routing().filter(|_| self.lapsed(at, record, now).is_none())?;
        let (old, new) = (before.get(routing.route)?, self.routes.get(routing.route)?);
        let expires = if routing.is_loaded() { old.client_expiry(record) } else { record.expires() };
        let fresh_until = routing.fresh_until.min(routing.since.plus(new.ttl));
        let (size, weight, queue) = (record.size(), self.log.weight(record), self.log.queue_of(at));
        let owner = new.owner();

        self.log.record_mut(at).set_routing(Routing { fresh_until, ..routing });
        self.set_expiry(at, expires);
        if queue.owner != owner {
            let hash = self.shared.hash(self.log.record(at).key());
            let queue = self.log.queue(QueueId { owner, ..queue });
            let to = self.log.append(queue, size, weight, self.bans.latest());
            self.relocate(hash, at, to, weight);
            self.log.close_if_empty(at.segment(), false);
        }
        Some(())
    }
}
