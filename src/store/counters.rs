//! Statistics that shards keep under their own lock, so that no command touches a shared counter.

use super::routes::{RouteId, RouteTable};

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($field:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name { $(pub $field: u64),* }

        impl $name {
            pub fn add(&mut self, other: &$name) {
                $(self.$field += other.$field;)*
            }

            /// Each counter with its name.
            pub fn entries(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Named as in memcached's `stats`.
    Counters {
        cmd_set, cmd_flush, get_hits, get_misses, get_expired, get_flushed, delete_hits, delete_misses,
        incr_hits, incr_misses, decr_hits, decr_misses, cas_hits, cas_misses, cas_badval, touch_hits,
        touch_misses, store_too_large, store_no_memory, total_items, evictions, evicted_nonzero,
        evicted_unfetched, evicted_active, reclaimed, expired_unfetched, moves_to_warm, moves_within_lru,
        segments_compacted,
    }
}

counters! {
    /// One route's share. `items` and `bytes` are levels, which `stats reset` leaves alone.
    RouteCounters { hits, stale_hits, misses, coalesced, evictions, prefetch_used, items, bytes }
}

/// Counts for all keys together, and for each route.
#[derive(Default)]
pub struct Tally {
    pub all: Counters,
    /// By route id.
    pub routes: Vec<RouteCounters>,
}

impl Tally {
    #[inline]
    pub fn route(&mut self, id: RouteId) -> &mut RouteCounters {
        &mut self.routes[id.index()]
    }

    pub fn make_room_for(&mut self, routes: &RouteTable) {
        self.routes.resize(self.routes.len().max(routes.id_limit()), RouteCounters::default());
    }

    /// Zeroes the counts of one route, or all counts.
    pub fn reset(&mut self, only: Option<RouteId>) {
        if only.is_none() {
            self.all = Counters::default();
        }
        for (index, route) in self.routes.iter_mut().enumerate() {
            if only.is_none_or(|id| id.index() == index) {
                *route = RouteCounters { items: route.items, bytes: route.bytes, ..Default::default() };
            }
        }
    }

    /// Adds a route's counts to the id that replaces its old one.
    pub fn pass_on(&mut self, from: RouteId, to: RouteId) {
        // The levels belong to the old entries, which leave under the old id.
        let counts = RouteCounters { items: 0, bytes: 0, ..self.route(from).clone() };
        self.route(to).add(&counts);
    }

    pub fn add_to(&self, totals: &mut Totals) {
        totals.counters.add(&self.all);
        totals.routes.resize(totals.routes.len().max(self.routes.len()), RouteCounters::default());
        totals.routes.iter_mut().zip(&self.routes).for_each(|(total, own)| total.add(own));
    }
}

/// The whole store's figures.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub counters: Counters,
    pub items: u64,
    /// Live records and their pages.
    pub bytes: u64,
    /// Dead records that wait for compaction.
    pub dead_bytes: u64,
    pub index_bytes: u64,
    pub compressed_items: u64,
    pub compression_saved_bytes: u64,
    /// How long the next item to be evicted has been idle.
    pub oldest_idle_seconds: u32,
    /// By route id.
    pub routes: Vec<RouteCounters>,
}
