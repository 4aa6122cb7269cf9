//! One reading of the figures that `/metrics` and the status page show. It holds no key or value.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cache::{Cache, FamilyReport, ReportedName, RouteReport};
use crate::net::{Clients, Traffic};
use crate::store::Totals;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The page polls every second, and a sample of the store is too costly to take that often.
const SAMPLE_EVERY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Snapshot {
    pub uptime: Duration,
    pub ready: bool,
    pub totals: Totals,
    pub memory_used: u64,
    pub memory_limit: u64,
    /// Of the cache port.
    pub traffic: Traffic,
    pub routes: Vec<RouteReport>,
    /// Multiples of the memory, each with the hit ratio that it would give. Empty until there is enough traffic.
    pub sizing: Vec<(f64, f64)>,
    /// By route. The shapes of other keys are left out, because they can reveal those keys.
    pub savings: BTreeMap<String, Savings>,
}

/// The bytes that compression saves, and those that it would save.
#[derive(Clone, Copy, Debug, Default)]
pub struct Savings {
    pub saved: u64,
    pub savable: u64,
}

impl Snapshot {
    pub async fn take(cache: &Cache, clients: &Clients, started: Instant) -> Snapshot {
        let savings = savings(cache).await;
        Snapshot {
            uptime: started.elapsed(),
            ready: cache.is_ready(),
            totals: cache.totals(),
            memory_used: cache.memory().used() as u64,
            memory_limit: cache.memory().limit() as u64,
            traffic: clients.traffic(),
            routes: cache.route_reports(),
            sizing: cache.store().sizing().into_iter().flatten().collect(),
            savings,
        }
    }

    pub fn savings_of(&self, route: &RouteReport) -> Savings {
        self.savings.get(&route.name).copied().unwrap_or_default()
    }

    /// What `status.js` reads.
    pub fn to_json(&self) -> Value {
        let counters = &self.totals.counters;
        let size_json =
            |(multiple, hit_ratio): &(f64, f64)| json!({ "multiple": multiple, "hit_ratio": hit_ratio });
        json!({
            "version": VERSION,
            "uptime": self.uptime.as_secs_f64(),
            "ready": self.ready,
            "cache": {
                "hits": counters.get_hits,
                "misses": counters.get_misses,
                "writes": counters.cmd_set,
                "evictions": counters.evictions,
                "items": self.totals.items,
                "bytes": self.totals.bytes,
                "memory_used": self.memory_used,
                "memory_limit": self.memory_limit,
                "connections": self.traffic.curr_connections,
                "bytes_sent": self.traffic.bytes_written,
            },
            "routes": self.routes.iter().map(|route| route_json(route, self.savings_of(route))).collect::<Value>(),
            "sizing": self.sizing.iter().map(size_json).collect::<Value>(),
        })
    }
}

async fn savings(cache: &Cache) -> BTreeMap<String, Savings> {
    if !cache.has_routes() {
        return BTreeMap::new();
    }
    let of_route = |FamilyReport { name, figures }: &FamilyReport| match name {
        ReportedName::Route(name) => {
            Some((name.clone(), Savings { saved: figures.saved_bytes, savable: figures.savable_bytes }))
        }
        ReportedName::Shape(_) => None,
    };
    cache.contents(SAMPLE_EVERY).await.iter().filter_map(of_route).collect()
}

fn route_json(route: &RouteReport, savings: Savings) -> Value {
    let millis = |span: Duration| span.as_secs_f64() * 1000.0;
    json!({
        "name": route.name,
        "backend": route.backend,
        "hits": route.hits,
        "misses": route.misses,
        "loads": route.loads,
        "errors": route.errors,
        "origin_requests": route.latency.count(),
        "origin_ms": millis(route.latency.sum),
        "origin_p99_ms": millis(route.latency.quantile(0.99)),
        "items": route.items,
        "bytes": route.bytes,
        "evictions": route.evictions,
        "saved_bytes": savings.saved,
        "savable_bytes": savings.savable,
        // Without the reason, which may name a key.
        "state": route.health.name(),
        "preload": route.preload.as_ref().map(|pass| json!({ "state": pass.state.name(), "keys": pass.keys })),
        "feed": route.feed.as_ref().map(|feed| json!({ "state": feed.state.name(), "lag_ms": millis(feed.lag) })),
    })
}
