//! One reading of the figures that `/metrics` and the status page show. It holds no key or value.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cache::{Cache, RouteReport};
use crate::net::{Clients, Traffic};
use crate::store::Totals;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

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
}

impl Snapshot {
    pub fn take(cache: &Cache, clients: &Clients, uptime: Duration) -> Snapshot {
        Snapshot {
            uptime,
            ready: cache.is_ready(),
            totals: cache.totals(),
            memory_used: cache.memory().used() as u64,
            memory_limit: cache.memory().limit() as u64,
            traffic: clients.traffic(),
            routes: cache.route_reports(),
        }
    }

    /// What `status.js` reads.
    pub fn to_json(&self) -> Value {
        let counters = &self.totals.counters;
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
            "routes": self.routes.iter().map(route_json).collect::<Value>(),
        })
    }
}

fn route_json(route: &RouteReport) -> Value {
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
        // Without the reason, which may name a key.
        "state": route.health.name(),
        "preload": route.preload.as_ref().map(|pass| json!({ "state": pass.state.name(), "keys": pass.keys })),
        "feed": route.feed.as_ref().map(|feed| json!({ "state": feed.state.name(), "lag_ms": millis(feed.lag) })),
    })
}
