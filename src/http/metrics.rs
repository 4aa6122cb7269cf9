//! A snapshot in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram, Info};
use prometheus_client::registry::Registry;

use super::snapshot::{Savings, Snapshot, VERSION};
use crate::cache::{FeedState, Health, LATENCY_BOUNDS, PreloadState, RouteReport};

pub use prometheus_text::CONTENT_TYPE;

/// A name, its type, its help, and how to read it. The encoder adds `_total` to a counter's name.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);

fn count(value: impl Into<u64>) -> Option<f64> {
    Some(value.into() as f64)
}

#[rustfmt::skip]
const OF_THE_CACHE: &[Metric<Snapshot>] = &[
    ("ready", Gauge, "1 once every first preload has ended, or has failed for 10 s.", |s| count(s.ready)),
    ("uptime_seconds", Gauge, "Time since start-up.", |s| Some(s.uptime.as_secs_f64())),
    ("get_hits", Counter, "Keys read from memory.", |s| count(s.totals.counters.get_hits)),
    ("get_misses", Counter, "Keys read that were not in memory.", |s| count(s.totals.counters.get_misses)),
    ("sets", Counter, "Storage commands.", |s| count(s.totals.counters.cmd_set)),
    ("items", Gauge, "Items in memory.", |s| count(s.totals.items)),
    ("item_bytes", Gauge, "Memory held by items.", |s| count(s.totals.bytes)),
    ("evictions", Counter, "Live items dropped to make room.", |s| count(s.totals.counters.evictions)),
    ("memory_used_bytes", Gauge, "Items, the index and bytes in flight.", |s| count(s.memory_used)),
    ("memory_limit_bytes", Gauge, "The memory setting.", |s| count(s.memory_limit)),
    ("connections", Gauge, "Open connections to the cache port.", |s| count(s.traffic.curr_connections)),
    ("connections_rejected", Counter, "Connections refused at the limit.", |s| count(s.traffic.rejected_connections)),
    ("received_bytes", Counter, "Bytes received on the cache port.", |s| count(s.traffic.bytes_read)),
    ("sent_bytes", Counter, "Bytes sent on the cache port.", |s| count(s.traffic.bytes_written)),
];

#[rustfmt::skip]
const OF_A_ROUTE: &[Metric<RouteReport>] = &[
    ("healthy", Gauge, "1 while the route's origin answers it and its feed, if any, is live.",
        |r| count(r.health == Health::Ok)),
    ("hits", Counter, "Keys read from memory.", |r| count(r.hits)),
    ("misses", Counter, "Keys read that were not in memory.", |r| count(r.misses)),
    ("hit_ratio", Gauge, "Hits among all reads since start-up; absent before the first.",
        |r| Some(r.hits as f64 / (r.hits + r.misses) as f64).filter(|ratio| !ratio.is_nan())),
    ("items", Gauge, "Items in memory.", |r| count(r.items)),
    ("item_bytes", Gauge, "Memory held by items.", |r| count(r.bytes)),
    ("evictions", Counter, "Live items dropped to make room.", |r| count(r.evictions)),
];

#[rustfmt::skip]
const OF_A_ROUTE_WITH_AN_ORIGIN: &[Metric<RouteReport>] = &[
    ("stale_hits", Counter, "Hits past ttl, within stale.", |r| count(r.stale_hits)),
    ("coalesced", Counter, "Misses that joined a load under way.", |r| count(r.coalesced)),
    ("late", Counter, "Reads that gave up after wait.", |r| count(r.late)),
    ("loads", Counter, "Keys asked of the origin.", |r| count(r.loads)),
    ("absent", Counter, "Loads that found no such key.", |r| count(r.absent)),
    ("unchanged", Counter, "Revalidations that found the value unchanged.", |r| count(r.unchanged)),
    ("errors", Counter, "Loads that failed.", |r| count(r.errors)),
    ("breaker_open", Gauge, "1 while the route's loads fail at once.", |r| count(r.breaker_open)),
    ("prefetch_issued", Counter, "Keys prefetched.", |r| count(r.prefetch_issued)),
    ("prefetch_used", Counter, "Prefetched keys that were then read.", |r| count(r.prefetch_used)),
    ("prefetch_dropped", Counter, "Prefetches dropped at a limit.", |r| count(r.prefetch_dropped)),
    ("prefetch_malformed", Counter, "Values that a prefetch rule could not parse.",
        |r| count(r.prefetch_malformed)),
    ("preload_done", Gauge, "1 if the latest preload loaded everything, until some of it is evicted.",
        |r| count(r.preload.as_ref()?.state == PreloadState::Done)),
    ("preload_keys", Gauge, "Keys stored by the latest preload.", |r| count(r.preload.as_ref()?.keys)),
    ("preload_passes", Counter, "Preloads that have ended.", |r| count(r.preload.as_ref()?.passes)),
    ("feed_up", Gauge, "1 while the change feed is live.", |r| count(r.feed.as_ref()?.state == FeedState::Live)),
    ("feed_lag_seconds", Gauge, "From the origin's last change to its being applied.",
        |r| Some(r.feed.as_ref()?.lag.as_secs_f64())),
    ("feed_invalidations", Counter, "Keys that the feed dropped.", |r| count(r.feed.as_ref()?.invalidations)),
    ("feed_purges", Counter, "Times that the feed dropped the whole route.", |r| count(r.feed.as_ref()?.purges)),
];

#[rustfmt::skip]
const OF_COMPRESSION: &[Metric<Savings>] = &[
    ("compression_saved_bytes", Gauge, "Memory that compression saves, from a sample.", |s| count(s.saved)),
    ("compression_savable_bytes", Gauge, "Memory that compressing the rest would save, from a sample.",
        |s| count(s.savable)),
];

pub fn render(snapshot: Snapshot) -> String {
    let mut registry = Registry::with_prefix("larder");
    registry.register_collector(Box::new(snapshot));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut build = encoder.encode_descriptor("build", "The version of Larder.", None, Info)?;
        build.encode_info(&[("version", VERSION)])?;
        for &(name, kind, help, read) in OF_THE_CACHE {
            sample(encoder.encode_descriptor(name, help, None, kind)?, kind, read(self))?;
        }
        let help = "The hit ratio that recent traffic would have had with this multiple of the memory.";
        let mut family = encoder.encode_descriptor("sizing_hit_ratio", help, None, Gauge)?;
        for (multiple, hit_ratio) in &self.sizing {
            family.encode_family(&[("memory", format!("{multiple}x"))])?.encode_gauge(hit_ratio)?;
        }
        by_route(&mut encoder, OF_COMPRESSION, self.savings.iter())?;
        let with_origin = || self.routes.iter().filter(|route| route.backend.is_some());
        by_route(&mut encoder, OF_A_ROUTE, self.routes.iter().map(|route| (&route.name, route)))?;
        by_route(&mut encoder, OF_A_ROUTE_WITH_AN_ORIGIN, with_origin().map(|route| (&route.name, route)))?;
        let (name, help) = ("route_origin_latency_seconds", "Durations of requests to the origin.");
        let mut family = encoder.encode_descriptor(name, help, None, Histogram)?;
        for RouteReport { name, latency, .. } in with_origin() {
            // The encoder adds the bucket that has no bound.
            let buckets: Vec<_> = LATENCY_BOUNDS.into_iter().zip(latency.buckets).collect();
            let (sum, count) = (latency.sum.as_secs_f64(), latency.count());
            let labels = [("route", name)];
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }
}

fn by_route<'a, T: 'a>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    routes: impl Iterator<Item = (&'a String, &'a T)> + Clone,
) -> fmt::Result {
    for &(name, kind, help, read) in metrics {
        let name = format!("route_{name}");
        let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
        for (route, figures) in routes.clone() {
            sample(family.encode_family(&[("route", route)])?, kind, read(figures))?;
        }
    }
    Ok(())
}

fn sample(mut encoder: MetricEncoder, kind: MetricType, value: Option<f64>) -> fmt::Result {
    match (value, kind) {
        (None, _) => Ok(()),
        (Some(value), Counter) => encoder.encode_counter::<NoLabelSet, _, f64>(&value, None),
        (Some(value), _) => encoder.encode_gauge(&value),
    }
}
