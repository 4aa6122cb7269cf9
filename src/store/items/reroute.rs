//! Bringing the records that a reload keeps into line with the new routes.

use std::sync::Arc;

use super::Items;
use super::index::Keys;
use super::log::{Location, QueueId};
use crate::clock::Time;
use crate::store::Key;
use crate::store::routes::{RouteId, RouteTable, Routing};

impl Items {
    pub fn set_routes(&mut self, routes: &Arc<RouteTable>) {
        self.tally.make_room_for(routes);
        self.routes = routes.clone();
    }

    /// Adjusts the records of a few buckets, and returns the bucket to go on from.
    pub fn reroute_step(&mut self, bucket: u32, before: &RouteTable, now: Time) -> Option<u32> {
        let (found, next) = self.scan(bucket, now);
        for mut at in found {
            match self.log.record(at).routing() {
                Some(routing) => self.follow_ttl(at, routing, before),
                None => at = self.follow_family(at, now),
            }
            self.follow_reserve(at);
        }
        next
    }

    fn follow_ttl(&mut self, at: Location, routing: Routing, before: &RouteTable) {
        let Some((old, new)) = before.get(routing.route).zip(self.routes.get(routing.route)) else { return };
        let mut expires = self.log.record(at).expires();
        if routing.is_loaded() {
            expires = old.client_expiry(Some(routing), expires);
        }
        let fresh_until = routing.fresh_until.min(routing.since.plus(new.ttl));
        self.set_routing(at, Routing { fresh_until, ..routing });
        self.set_expiry(at, expires);
    }

    fn follow_family(&mut self, at: Location, now: Time) -> Location {
        let record = self.log.record(at);
        let family = self.routes.resolve(record.key()).map_or(RouteId::NONE, |rules| rules.id);
        if family == record.route() {
            return at;
        }
        let bytes = record.key().to_vec();
        let key = Key { bytes: &bytes, hash: self.log.hash_at(at) };
        self.amend(key, at, now, |attributes| attributes.family = family)
    }

    fn follow_reserve(&mut self, at: Location) {
        let record = self.log.record(at);
        let (queue, owner) = (self.log.queue_of(at), self.routes.owner(record.route()));
        if queue.owner != owner {
            let (size, weight, hash) = (record.size(), self.log.weight(record), self.log.hash_at(at));
            let queue = self.log.queue(QueueId { owner, ..queue });
            let to = self.log.append(queue, size, weight, self.bans.latest());
            self.relocate(hash, at, to, weight);
            self.log.close_if_empty(at.segment(), false);
        }
    }
}
