//! One shard: its items and its fills, under one lock, and the meaning of each command in terms of both.

mod commands;
mod load;
mod preload;
mod read;
mod sample;

use std::sync::Arc;

pub use self::preload::{PageRow, Preloaded};
use self::sample::ReadSample;
use super::counters::Tally;
use super::fills::Fills;
use super::items::Items;
use super::routes::RouteTable;
use super::scope::Scope;
use super::shared::Shared;
use crate::clock::Time;

pub struct Shard {
    pub items: Items,
    pub fills: Fills,
    shared: Arc<Shared>,
    routes: Arc<RouteTable>,
    tally: Tally,
    read_sample: ReadSample,
}

impl Shard {
    pub fn new(shared: Arc<Shared>, number: usize, shards: usize) -> Shard {
        Shard {
            items: Items::new(shared.clone(), number, shards),
            fills: Fills::new(shared.clone(), shards),
            routes: Arc::default(),
            tally: Tally::default(),
            read_sample: ReadSample::default(),
            shared,
        }
    }

    /// Counts of commands and their outcomes.
    pub fn tally(&mut self) -> &mut Tally {
        &mut self.tally
    }

    pub fn read_sample(&mut self) -> &mut ReadSample {
        &mut self.read_sample
    }

    pub fn routes(&self) -> &Arc<RouteTable> {
        &self.routes
    }

    pub fn set_routes(&mut self, routes: &Arc<RouteTable>) {
        self.items.set_routes(routes);
        self.fills.set_routes(routes);
        self.tally.make_room_for(routes);
        self.routes = routes.clone();
    }

    pub fn ban(&mut self, scope: &Scope, now: Time) {
        self.fills.cancel_all(scope);
        self.items.ban(scope, now);
    }
}
