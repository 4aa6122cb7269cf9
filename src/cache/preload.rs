//! Keeping a route warm: reading all of its origin, page by page, again and again.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::{sleep, sleep_until, timeout_at};
use tracing::{debug, info, warn};

use super::route::counters_of;
use super::{Cache, FeedState, PreloadState, Route};
use crate::clock::Time;
use crate::origin::{Cursor, Error, Fault, Listed, Scan};
use crate::store::{Errands, Flight, Landing, Preloaded, Purpose, RouteId, Stamp};

/// A pass starts this far into `ttl` after the last one did, before the first of its keys expire.
const REPEAT_AT: f64 = 0.6;
/// A feed purges its routes when it connects, so a first pass waits this long for that.
const FEED_HEAD_START: Duration = Duration::from_secs(2);
const FEED_POLL: Duration = Duration::from_millis(5);
/// A node is ready once a first pass has failed for this long. It is then more use cold than absent.
const READY_DESPITE_FAILURE: Duration = Duration::from_secs(10);
/// The rest before a pass that a purge asks for. It doubles with each such pass, until only the regular
/// passes are left, so that a route which is purged again and again is not read without end.
const LEAST_REST: Duration = Duration::from_millis(200);
/// After this long without a purge, the rest is short again.
const CALM: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// At this attempt at a page, keys that still fail are passed over, unless the breaker is open.
const LAST_ATTEMPT: u32 = 3;
const REPORT_EVERY: Duration = Duration::from_secs(5);
/// Loads under way at once, for backends that list keys without their values.
const LOADS_AT_ONCE: usize = 32;

/// Runs until a reload stops it.
pub async fn keep_warm(cache: Weak<Cache>, id: RouteId) -> Option<()> {
    // The route is looked up for each page, because a reload may give it a new backend.
    let current = || {
        let cache = cache.upgrade()?;
        let route = cache.route_by_id(id)?;
        Some((cache, route))
    };
    let (state, began) = (current()?.1.state.clone(), Instant::now());
    while began.elapsed() < FEED_HEAD_START && current()?.1.awaits_feed() {
        sleep(FEED_POLL).await;
    }
    // The first pass makes up for any purge so far.
    state.rewarm.notified().now_or_never();
    let (mut is_restart, mut rest) = (false, LEAST_REST);
    loop {
        let (started, mut reported) = (Instant::now(), Instant::now());
        let evictions = counters_of(&current()?.0.totals(), id).evictions;
        let mut pass =
            Pass { stamp: current()?.0.store.stamp(), after: None, attempts: 0, keys: 0, loads: 0, bytes: 0 };
        let ending = loop {
            let (cache, route) = current()?;
            let attempted = Instant::now();
            let step = pass.page(&cache, &route).await;
            let progress = if step.is_ok() { PreloadState::Loading } else { PreloadState::Retrying };
            {
                let mut tally = route.tally();
                (tally.preload.state, tally.preload.keys) = (progress, pass.keys);
                tally.preload_failing_since =
                    step.is_err().then_some(tally.preload_failing_since.unwrap_or(attempted));
            }
            match step {
                Ok(Step::More) if reported.elapsed() > REPORT_EVERY => {
                    reported = Instant::now();
                    info!("route {}: preloading, {} keys so far", route.options.name, pass.keys);
                }
                Ok(Step::More) => {}
                Ok(Step::Ended(ending)) => break Some(ending),
                Err(error) => {
                    route.warn(
                        &state.failed_pages,
                        format_args!("preload will resume after {} keys: {error}", pass.keys),
                    );
                    drop((cache, route));
                    sleep(RETRY_AFTER).await;
                }
            }
            // A purge restarts a pass only once, or a stream of them would keep it from ever ending.
            if !is_restart && state.rewarm.notified().now_or_never().is_some() {
                break None;
            }
        };
        is_restart = ending.is_none();
        let Some(ending) = ending else {
            sleep(LEAST_REST.saturating_sub(started.elapsed())).await;
            continue;
        };
        current()?.1.tally().evictions_before_preload = Some(evictions);
        let (ended, due) = (Instant::now(), started + current()?.1.finish_pass(ending, pass.keys, started));
        if timeout_at(due.into(), state.rewarm.notified()).await.is_err() || ended.elapsed() >= CALM {
            rest = LEAST_REST;
            continue;
        }
        sleep_until(due.min(ended + rest).into()).await;
        rest = (rest * 2).min(due - started);
        // The next pass makes up for the purges that came during the rest.
        state.rewarm.notified().now_or_never();
    }
}

impl Route {
    fn awaits_feed(&self) -> bool {
        self.options.watch && self.tally().feed.state == FeedState::Connecting
    }

    /// Whether its first pass is still to end, and is getting somewhere.
    pub(super) fn is_warming_up(&self) -> bool {
        let tally = self.tally();
        let is_stuck = tally.preload_failing_since.is_some_and(|at| at.elapsed() >= READY_DESPITE_FAILURE);
        self.options.preload && tally.preload.passes == 0 && !is_stuck
    }

    /// Reports a pass, and returns how long after its start the next is due.
    fn finish_pass(&self, ending: PreloadState, keys: u64, started: Instant) -> Duration {
        let (name, took) = (&self.options.name, started.elapsed());
        let passes = {
            let report = &mut self.tally().preload;
            (report.state, report.took, report.passes) = (ending, took, report.passes + 1);
            report.passes
        };
        match ending {
            PreloadState::Full => warn!(
                "route {name}: preload stopped after {keys} keys, because more would evict its own; \
                 raise memory (-m), or turn preload off for this route"
            ),
            _ if passes == 1 => info!("route {name}: preloaded {keys} keys in {took:.2?}"),
            _ => debug!("route {name}: preloaded {keys} keys again in {took:.2?}"),
        }
        self.options.ttl.mul_f64(REPEAT_AT)
    }
}

struct Pass {
    /// The store's age when it began. Nothing of the route's that is younger may be evicted for it.
    stamp: Stamp,
    after: Option<Cursor>,
    /// At loading the keys of this page.
    attempts: u32,
    keys: u64,
    /// The keys that were loaded one by one, and the size of their values.
    loads: usize,
    bytes: usize,
}

enum Step {
    More,
    Ended(PreloadState),
}

impl Pass {
    /// Loads the next page. After an error, or a purge in the middle, the same page is next again.
    async fn page(&mut self, cache: &Cache, route: &Route) -> Result<Step, Error> {
        let store = &cache.store;
        let ticket = store.page_ticket(route.id, Time::now());
        let (mut stored, mut verdict, mut may_grow, mut bare_keys) = (0, Preloaded::Stored, true, Vec::new());
        let (stamp, now) = (self.stamp, Time::now());
        let mut found = |key: &[u8], listed: Listed<'_>| match listed {
            Listed::Value(value) => {
                may_grow = may_grow && store.has_room_beyond(route.id, stamp, value.tail.len(), now);
                match ticket.store(store.key(key), value.as_ref(), may_grow, now) {
                    Preloaded::Stored => stored += 1,
                    Preloaded::Skipped => {}
                    stop => verdict = stop,
                }
            }
            Listed::ETag(etag) if ticket.renew(store.key(key), etag, now) => {
                route.tally().counts.unchanged += 1;
                stored += 1;
            }
            Listed::ETag(_) | Listed::Key => bare_keys.push(Box::<[u8]>::from(key)),
        };
        let scan = Scan { after: self.after.clone(), with_values: true, ..Scan::default() };
        let next = route.scan(&scan, &mut found).await?;
        drop(ticket);
        if verdict == Preloaded::Void {
            sleep(LEAST_REST).await;
            return Ok(Step::More);
        }
        self.attempts += 1;
        let fits =
            verdict != Preloaded::Full && self.load_each(cache, route, &bare_keys, &mut stored).await?;
        self.keys += stored;
        (self.after, self.attempts) = (next, 0);
        Ok(match (fits, &self.after) {
            (false, _) => Step::Ended(PreloadState::Full),
            (true, None) => Step::Ended(PreloadState::Done),
            (true, Some(_)) => Step::More,
        })
    }

    /// Loads or revalidates keys one by one. Returns whether they all fitted.
    async fn load_each(
        &mut self,
        cache: &Cache,
        route: &Route,
        keys: &[Box<[u8]>],
        stored: &mut u64,
    ) -> Result<bool, Error> {
        let store = &cache.store;
        let mut keys =
            keys.iter().filter(|key| cache.route_for(key).is_some_and(|owner| owner.id == route.id));
        let (mut flying, mut fits): (VecDeque<Arc<Flight>>, _) = (VecDeque::new(), true);
        loop {
            // Sizes are unknown until they arrive, so start slowly and leave room for the usual.
            let (usual, stamp) = (self.bytes / self.loads.max(1), self.stamp);
            while fits
                && flying.len() < LOADS_AT_ONCE.min(self.loads + 1)
                && let Some(key) = keys.next()
            {
                let (key, now, mut errands) = (store.key(key), Time::now(), Errands::default());
                let mut is_cached = false;
                store.inspect(key, false, now, |entry| is_cached = entry.is_some());
                let has_room =
                    |loads: usize| is_cached || store.has_room_beyond(route.id, stamp, usual * loads, now);
                while !has_room(2 * (flying.len() + 1))
                    && let Some(flight) = flying.pop_front()
                {
                    self.await_load(route, &flight, stored).await?;
                }
                fits = has_room(2);
                if fits {
                    flying.extend(store.load_ahead(key, Purpose::Warm, now, &mut errands));
                    cache.run_errands(&mut errands);
                }
            }
            match flying.pop_front() {
                Some(flight) => self.await_load(route, &flight, stored).await?,
                None => return Ok(fits),
            }
        }
    }

    async fn await_load(&mut self, route: &Route, flight: &Flight, stored: &mut u64) -> Result<(), Error> {
        match flight.landed().await {
            Landing::Found(loaded) => {
                *stored += 1;
                (self.loads, self.bytes) = (self.loads + 1, self.bytes + loaded.value.as_ref().len());
            }
            // One object that is too large, or too slow, must not stop the rest. An outage repeats the page.
            Landing::Failed if self.attempts >= LAST_ATTEMPT && !route.breaker_is_open() => {}
            Landing::Failed => {
                let error = route.tally().errors.peek(flight.key().bytes).map(|(_, error)| error.clone());
                if error.as_ref().is_none_or(|error| error.fault == Fault::Outage) {
                    return Err(error.unwrap_or_else(|| Error::outage("the origin is down")));
                }
            }
            Landing::Absent => {}
        }
        Ok(())
    }
}
