//! A route at run time: its parts, its figures and its log.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tracing::warn;

use super::loader::Loader;
use super::{FeedReport, FeedState, PreloadReport, PreloadState, RouteOptions, RouteReport};
use crate::clock::Time;
use crate::origin::{self, Room};
use crate::store::{RouteId, Rules, Totals};

/// Each kind of trouble on a route is logged at most this often.
const LOG_EVERY: Duration = Duration::from_secs(5);
/// Keys whose last error `explain` can show.
const REMEMBERED_ERRORS: NonZero<usize> = NonZero::new(256).unwrap();

pub struct Route {
    pub options: RouteOptions,
    pub(super) id: RouteId,
    pub(super) rules: Rules,
    pub(super) loader: Arc<Loader>,
    pub(super) room: Room,
    /// Survives a reload that leaves the route as it was.
    pub(super) state: Arc<RouteState>,
}

pub(super) struct RouteState {
    tally: Mutex<Tally>,
    /// Asks for a preload pass ahead of its time.
    pub rewarm: Notify,
}

/// What is counted away from the hit path. The store counts the rest.
pub(super) struct Tally {
    pub counts: RouteReport,
    pub preload: PreloadReport,
    pub feed: FeedReport,
    pub errors: LruCache<Box<[u8]>, (Time, origin::Error)>,
    /// For each topic: when it was last logged, and how many have been held back since.
    logged: Vec<(&'static str, Instant, u64)>,
}

impl Route {
    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.state.tally.lock()
    }

    pub fn feed_state(&self, state: FeedState) {
        self.tally().feed.state = state;
    }

    pub fn feed_lag(&self, lag: Duration) {
        self.tally().feed.lag = lag;
    }

    /// Counts a read that gave up after `wait`.
    pub fn note_late(&self) {
        self.tally().counts.late += 1;
        let wait = humantime::format_duration(self.options.wait);
        self.warn("late", format_args!("a read gave up after wait = {wait}; its load goes on"));
    }

    pub(super) fn note_error(&self, key: &[u8], error: &origin::Error) {
        let mut tally = self.tally();
        tally.counts.errors += 1;
        tally.errors.put(key.into(), (Time::now(), error.clone()));
        drop(tally);
        let topic = match error.fault {
            origin::Fault::Outage => "outage",
            origin::Fault::Mistake => "mistake",
            origin::Fault::Key => "key",
        };
        self.warn(topic, format_args!("cannot load {}: {error}", key.escape_ascii()));
    }

    /// Logs `message`, unless its topic was logged a moment ago.
    pub(super) fn warn(&self, topic: &'static str, message: std::fmt::Arguments<'_>) {
        let mut tally = self.tally();
        let held_back = match tally.logged.iter_mut().find(|(known, ..)| *known == topic) {
            Some((_, when, held_back)) if when.elapsed() < LOG_EVERY => return *held_back += 1,
            Some((_, when, held_back)) => {
                *when = Instant::now();
                std::mem::take(held_back)
            }
            None => {
                tally.logged.push((topic, Instant::now(), 0));
                0
            }
        };
        drop(tally);
        let more = if held_back > 0 { format!(" (and {held_back} more like it)") } else { String::new() };
        warn!("route {}: {message}{more}", self.options.name);
    }

    pub(super) fn keeps_warm(&self) -> bool {
        self.options.preload && self.tally().preload.state != PreloadState::Full
    }

    pub(super) fn report(&self, totals: &Totals) -> RouteReport {
        let stored = totals.routes.get(self.id.index()).cloned().unwrap_or_default();
        let breaker_open = self.loader.breaker_is_open();
        let tally = self.tally();
        RouteReport {
            name: self.options.name.clone(),
            backend: self.options.origin.name.clone(),
            hits: stored.hits,
            stale_hits: stored.stale_hits,
            misses: stored.misses,
            coalesced: stored.coalesced,
            items: stored.items,
            bytes: stored.bytes,
            evictions: stored.evictions,
            prefetch_used: stored.prefetch_used,
            breaker_open,
            preload: self.options.preload.then(|| tally.preload.clone()),
            feed: self.options.watch.then(|| tally.feed.clone()),
            ..tally.counts.clone()
        }
    }
}

impl RouteState {
    pub fn new() -> Arc<RouteState> {
        let tally = Tally {
            counts: RouteReport::default(),
            preload: PreloadReport::default(),
            feed: FeedReport::default(),
            errors: LruCache::sparse(REMEMBERED_ERRORS),
            logged: Vec::new(),
        };
        Arc::new(RouteState { tally: Mutex::new(tally), rewarm: Notify::new() })
    }
}
