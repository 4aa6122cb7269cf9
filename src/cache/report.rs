//! The figures that `stats routes`, `/metrics` and the status page show for a route.

use std::time::Duration;

use crate::store::RouteCounters;

/// Upper bounds of the origin latency histogram, in seconds.
pub const LATENCY_BOUNDS: [f64; 14] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

#[derive(Clone, Debug, Default)]
pub struct RouteReport {
    pub name: String,
    /// A route with no origin has none, and no figures of loads either.
    pub backend: Option<String>,
    /// The route's own setting, if it has one.
    pub compress: Option<bool>,
    pub health: Health,
    pub hits: u64,
    /// Hits past `ttl`, within `stale`. They count as hits too.
    pub stale_hits: u64,
    pub misses: u64,
    /// Keys asked of the origin, and the requests that carried them.
    pub loads: u64,
    pub origin_requests: u64,
    /// Misses that joined a load already under way.
    pub coalesced: u64,
    /// Loads that found no such key.
    pub absent: u64,
    /// Revalidations that found the value unchanged.
    pub unchanged: u64,
    pub errors: u64,
    /// Reads that gave up after `wait`.
    pub late: u64,
    pub latency: Latency,
    pub items: u64,
    pub bytes: u64,
    pub evictions: u64,
    pub prefetch_issued: u64,
    pub prefetch_used: u64,
    pub prefetch_dropped: u64,
    /// Values that a JSONPath rule could not parse.
    pub prefetch_malformed: u64,
    pub breaker_open: bool,
    pub preload: Option<PreloadReport>,
    pub feed: Option<FeedReport>,
}

impl RouteReport {
    /// Adds the figures that the store counts.
    pub(super) fn with_stored(self, stored: &RouteCounters) -> RouteReport {
        RouteReport {
            hits: stored.hits,
            stale_hits: stored.stale_hits,
            misses: stored.misses,
            coalesced: stored.coalesced,
            items: stored.items,
            bytes: stored.bytes,
            evictions: stored.evictions,
            prefetch_used: stored.prefetch_used,
            ..self
        }
    }
}

/// One state for the whole route. Each state of trouble has its reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// The origin or the feed has yet to answer for the first time.
    #[default]
    Connecting,
    Ok,
    OriginDown(String),
    /// The origin answers, but refuses the route's loads.
    Failing(String),
    FeedDown(String),
}

impl Health {
    pub fn name(&self) -> &'static str {
        match self {
            Health::Connecting => "connecting",
            Health::Ok => "ok",
            Health::OriginDown(_) => "origin_down",
            Health::Failing(_) => "failing",
            Health::FeedDown(_) => "feed_down",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Health::Connecting | Health::Ok => None,
            Health::OriginDown(reason) | Health::Failing(reason) | Health::FeedDown(reason) => Some(reason),
        }
    }
}

/// Durations of origin requests.
#[derive(Clone, Debug, Default)]
pub struct Latency {
    /// Requests in each bucket alone; the last is above every bound.
    pub buckets: [u64; LATENCY_BOUNDS.len() + 1],
    pub sum: Duration,
}

impl Latency {
    pub fn record(&mut self, took: Duration) {
        self.buckets[LATENCY_BOUNDS.partition_point(|&bound| bound < took.as_secs_f64())] += 1;
        self.sum += took;
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    pub fn mean(&self) -> Duration {
        self.sum.div_f64(self.count().max(1) as f64)
    }

    /// The bound of the bucket that holds this quantile; the last bound if it lies above them all.
    pub fn quantile(&self, quantile: f64) -> Duration {
        let mut left = (self.count() as f64 * quantile).ceil() as u64;
        let mut bound = 0.0;
        for (count, upper) in self.buckets.iter().zip(LATENCY_BOUNDS) {
            if left > 0 {
                (left, bound) = (left.saturating_sub(*count), upper);
            }
        }
        Duration::from_secs_f64(bound)
    }
}

#[derive(Clone, Debug, Default)]
pub struct PreloadReport {
    pub state: PreloadState,
    /// Keys stored by the pass under way, or by the last one.
    pub keys: u64,
    /// Passes that have ended.
    pub passes: u64,
    /// How long the last one took.
    pub took: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreloadState {
    #[default]
    Loading,
    /// The origin failed; the pass resumes where it stopped.
    Retrying,
    Done,
    /// The pass stopped because it would have evicted its own keys.
    Full,
    /// The pass loaded everything, but some of it has been evicted since.
    Evicted,
}

impl PreloadState {
    pub fn name(self) -> &'static str {
        match self {
            PreloadState::Loading => "loading",
            PreloadState::Retrying => "retrying",
            PreloadState::Done => "done",
            PreloadState::Full => "full",
            PreloadState::Evicted => "evicted",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct FeedReport {
    pub state: FeedState,
    /// From the origin's last change to its being applied here.
    pub lag: Duration,
    pub invalidations: u64,
    pub purges: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum FeedState {
    #[default]
    Connecting,
    Live,
    /// With the reason.
    Down(String),
}

impl FeedState {
    pub fn name(&self) -> &'static str {
        match self {
            FeedState::Connecting => "connecting",
            FeedState::Live => "live",
            FeedState::Down(_) => "down",
        }
    }
}
