//! A route at run time: its parts, its figures and its log.

use std::fmt::Arguments;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::sync::Notify;
use tracing::{info, warn};

use super::health::OriginHealth;
use super::loader::Loader;
use super::{FeedReport, FeedState, PreloadReport, PreloadState, RouteOptions, RouteReport};
use crate::clock::Time;
use crate::groups::Grouping;
use crate::origin::{self, Fault, Room};
use crate::store::{RouteCounters, RouteId, Totals};
use crate::throttle::Throttle;

/// This many purges in a row are each logged. Of a longer stream, the log gives samples and the count.
const PURGES_LOGGED_IN_FULL: u32 = 50;
/// Keys whose last error `explain` can show.
const REMEMBERED_ERRORS: NonZero<usize> = NonZero::new(256).unwrap();

pub struct Route {
    pub options: RouteOptions,
    pub(super) id: RouteId,
    pub(super) loader: Arc<Loader>,
    /// Whether other routes load through the same backend.
    pub(super) has_siblings: bool,
    pub(super) room: Room,
    /// Survives every reload that keeps the route's name.
    pub(super) state: Arc<RouteState>,
}

pub(super) struct RouteState {
    tally: Mutex<Tally>,
    /// Asks for a preload pass ahead of its time.
    pub rewarm: Notify,
    /// The feed's state again, for the store, which reads it on every hit.
    pub feed_is_live: Arc<AtomicBool>,
    pub groupings: Arc<RwLock<Vec<Grouping>>>,
    // Each kind of message has a throttle of its own, so that one cannot hide another.
    late_reads: Throttle,
    outages: Throttle,
    mistakes: Throttle,
    failed_keys: Throttle,
    purges: Throttle,
    pub failed_probes: Throttle,
    pub recoveries: Throttle,
    pub failed_pages: Throttle,
    pub malformed_json: Throttle,
}

/// What is counted away from the hit path. The store counts the rest.
pub(super) struct Tally {
    pub counts: RouteReport,
    pub preload: PreloadReport,
    pub feed: FeedReport,
    pub errors: LruCache<Box<[u8]>, (Time, origin::Error)>,
    /// What the feed says that each kind of change drops.
    pub watch_plan: Vec<String>,
    pub origin: OriginHealth,
    /// When the preload began the first of the attempts that have all failed since.
    pub preload_failing_since: Option<Instant>,
    /// The route's count of evictions when the last pass to end began. It is `None` if there have been
    /// more since, and `stats reset` has cleared the count.
    pub evictions_before_preload: Option<u64>,
}

impl Route {
    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.state.tally.lock()
    }

    pub fn set_feed_state(&self, state: FeedState) {
        let mut tally = self.tally();
        self.state.feed_is_live.store(state == FeedState::Live, Relaxed);
        tally.feed.state = state;
    }

    /// Returns whether the groupings are new, which makes the route's entries unreachable for its feed.
    pub fn set_watch_plan(&self, groupings: Vec<Grouping>, description: Vec<String>) -> bool {
        self.tally().watch_plan = description;
        let current = &mut *self.state.groupings.write();
        std::mem::replace(current, groupings) != *current
    }

    pub fn set_feed_lag(&self, lag: Duration) {
        self.tally().feed.lag = lag;
    }

    /// Counts a read that gave up after `wait`.
    pub fn note_late(&self) {
        self.tally().counts.late += 1;
        let wait = humantime::format_duration(self.options.wait);
        self.warn(
            &self.state.late_reads,
            format_args!("a read gave up after wait = {wait}; its load goes on"),
        );
    }

    pub(super) fn note_error(&self, key: &[u8], error: &origin::Error) {
        let mut tally = self.tally();
        tally.counts.errors += 1;
        tally.errors.put(key.into(), (Time::now(), error.clone()));
        drop(tally);
        let throttle = match error.fault {
            Fault::Outage => &self.state.outages,
            Fault::Mistake => &self.state.mistakes,
            Fault::Key => &self.state.failed_keys,
        };
        self.warn(throttle, format_args!("cannot load {}: {error}", key.escape_ascii()));
    }

    pub(super) fn warn(&self, throttle: &Throttle, message: Arguments<'_>) {
        if let Some(more) = throttle.admit() {
            warn!("route {}: {message}{more}", self.options.name);
        }
    }

    /// Logs that all of the route's entries were dropped, and has a preloaded route warmed again.
    pub(super) fn note_purge(&self, cause: &str) {
        self.state.rewarm.notify_one();
        if let Some(more) = self.state.purges.admit() {
            info!("purged route {}: {cause}{more}", self.options.name);
        }
    }

    pub(super) fn keeps_warm(&self) -> bool {
        self.options.preload && self.tally().preload.state != PreloadState::Full
    }

    /// `totals` are the store's from just before its own counters were cleared.
    pub(super) fn reset_counters(&self, totals: &Totals) {
        let mut tally = self.tally();
        let has_none_since = tally.evictions_before_preload == Some(counters_of(totals, self.id).evictions);
        (tally.counts, tally.evictions_before_preload) =
            (RouteReport::default(), has_none_since.then_some(0));
    }

    pub(super) fn report(&self, totals: &Totals) -> RouteReport {
        let stored = counters_of(totals, self.id);
        let health = self.health();
        let tally = self.tally();
        RouteReport {
            name: self.options.name.clone(),
            backend: Some(self.options.origin.name.clone()),
            compress: self.options.compress,
            health,
            breaker_open: tally.origin.breaker.is_open(),
            preload: self.options.preload.then(|| tally.preload_report(&stored)),
            feed: self.options.watch.then(|| tally.feed.clone()),
            ..tally.counts.clone().with_stored(&stored)
        }
    }
}

impl Tally {
    fn preload_report(&self, stored: &RouteCounters) -> PreloadReport {
        // Either sign alone would mislead: deletes also lower the count, and reads bring evicted keys back.
        let has_lost_keys =
            stored.items < self.preload.keys && self.evictions_before_preload != Some(stored.evictions);
        match self.preload.state {
            PreloadState::Done if has_lost_keys => {
                PreloadReport { state: PreloadState::Evicted, ..self.preload.clone() }
            }
            _ => self.preload.clone(),
        }
    }
}

/// What the store has counted for a route.
pub(super) fn counters_of(totals: &Totals, id: RouteId) -> RouteCounters {
    totals.routes.get(id.index()).cloned().unwrap_or_default()
}

impl RouteState {
    pub fn new() -> Arc<RouteState> {
        let tally = Tally {
            counts: RouteReport::default(),
            preload: PreloadReport::default(),
            feed: FeedReport::default(),
            errors: LruCache::sparse(REMEMBERED_ERRORS),
            watch_plan: Vec::new(),
            origin: OriginHealth::default(),
            preload_failing_since: None,
            evictions_before_preload: None,
        };
        Arc::new(RouteState {
            tally: Mutex::new(tally),
            rewarm: Notify::new(),
            feed_is_live: Arc::default(),
            groupings: Arc::default(),
            late_reads: Throttle::default(),
            outages: Throttle::default(),
            mistakes: Throttle::default(),
            failed_keys: Throttle::default(),
            purges: Throttle::with_burst(PURGES_LOGGED_IN_FULL),
            failed_probes: Throttle::default(),
            recoveries: Throttle::default(),
            failed_pages: Throttle::default(),
            malformed_json: Throttle::default(),
        })
    }
}
