//! One backend's queue of loads: who goes next, in what company, and how many at once.
//!
//! Reads that are waiting always go before background loads, which also leave some of `max_loads`
//! free for them. Behind a backlog the newest go first: taken in order, every load would start
//! just as its time ran out, and none would finish.
//!
//! Nothing here waits: whoever adds a load or finishes one starts what can start.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::breaker::{Admission, Breaker};
use super::load::Batch;
use super::{Cache, OriginOptions, Route};
use crate::origin::Error;
use crate::store::{Flight, Purpose};

/// Loads that may wait for one backend. More fail at once, or are dropped if nobody waits.
const MAX_WANTED: usize = 32 << 10;
const MAX_BACKGROUND: usize = 16 << 10;
/// Once a route has this many batches under way, a part-filled one waits for company...
const EAGER_BATCHES: usize = 2;
/// ...until one of those ends, or for this long.
const LINGER: Duration = Duration::from_millis(2);

const WANTED: usize = 0;
const BACKGROUND: usize = 1;

pub struct Loader {
    options: OriginOptions,
    cache: Weak<Cache>,
    state: Mutex<State>,
    /// Tells probes that are still hanging that the origin is back.
    pub recovered: Notify,
}

#[derive(Default)]
struct State {
    /// Taken in turn, so that one route's backlog does not starve another.
    lanes: VecDeque<Lane>,
    queued: [usize; 2],
    running: [usize; 2],
    lingering: bool,
    breaker: Breaker,
}

struct Lane {
    route: Arc<Route>,
    /// Weak, so that a flight that has landed, or been cancelled with nobody waiting, is gone.
    queues: [VecDeque<(Instant, Weak<Flight>)>; 2],
    running: [usize; 2],
}

/// One of `max_loads`, given back on drop.
pub struct Slot {
    loader: Arc<Loader>,
    class: usize,
    lane: Option<Arc<Route>>,
    /// A runtime that is stopping drops a batch inside [`Loader::dispatch`], which must not recurse.
    pub is_in_use: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.loader.state.lock();
        state.running[self.class] -= 1;
        if let Some(lane) =
            self.lane.as_ref().and_then(|route| state.lanes.iter_mut().find(|lane| lane.route.id == route.id))
        {
            lane.running[self.class] -= 1;
        }
        drop(state);
        if self.is_in_use {
            self.loader.cache.upgrade().inspect(|cache| self.loader.dispatch(cache));
        }
    }
}

impl Loader {
    pub fn new(options: &OriginOptions, cache: Weak<Cache>) -> Arc<Loader> {
        Arc::new(Loader {
            options: options.clone(),
            cache,
            state: Mutex::default(),
            recovered: Notify::new(),
        })
    }

    pub fn breaker_is_open(&self) -> bool {
        self.state.lock().breaker.is_open()
    }

    /// Whether more background loads would soon be dropped.
    pub fn is_backed_up(&self) -> bool {
        self.state.lock().queued[BACKGROUND] >= MAX_BACKGROUND / 2
    }

    /// Queues flights of one route. [`Loader::dispatch`] starts them.
    pub fn enqueue(&self, cache: &Cache, route: &Arc<Route>, flights: impl Iterator<Item = Arc<Flight>>) {
        let (now, mut refused, mut prefetches) = (Instant::now(), Vec::new(), 0);
        let state = &mut *self.state.lock();
        let known = state.lanes.iter().position(|lane| lane.route.id == route.id).unwrap_or_else(|| {
            state.lanes.push_back(Lane { route: route.clone(), queues: Default::default(), running: [0; 2] });
            state.lanes.len() - 1
        });
        let lane = &mut state.lanes[known];
        lane.route = route.clone();
        for flight in flights {
            let class = if flight.is_wanted() { WANTED } else { BACKGROUND };
            if state.queued[class] < [MAX_WANTED, MAX_BACKGROUND][class] {
                prefetches +=
                    u64::from(class == BACKGROUND && matches!(flight.purpose, Purpose::Prefetch { .. }));
                state.queued[class] += 1;
                lane.queues[class].push_back((now, Arc::downgrade(&flight)));
            } else if flight.claim() {
                refused.push(flight);
            }
        }
        if prefetches > 0 {
            route.tally().counts.prefetch_issued += prefetches;
        }
        if !refused.is_empty() {
            let why = format!("{MAX_WANTED} loads already wait for backend {}", self.options.name);
            cache.refuse(route, &refused, &Error::outage(why));
        }
    }

    fn has_slot(&self, running: [usize; 2], class: usize) -> bool {
        let max_loads = self.options.max_loads;
        running[WANTED] + running[BACKGROUND] < max_loads
            && (class == WANTED || running[BACKGROUND] < (max_loads * 3 / 4).max(1))
    }

    /// Starts every batch that may start now.
    pub fn dispatch(self: &Arc<Self>, cache: &Cache) {
        loop {
            let now = Instant::now();
            let mut state = self.state.lock();
            // A background load that finds memory short would stand in line ahead of real misses.
            let loads = &cache.memory().loads;
            let memory_is_short = state.running[BACKGROUND] > 0 && loads.held() > loads.share() / 2;
            let classes = if memory_is_short { &[WANTED][..] } else { &[WANTED, BACKGROUND] };
            let Some((class, queued_at, flights)) =
                classes.iter().find_map(|&class| self.next_batch(&mut state, class, now))
            else {
                state.lanes.retain(|lane| {
                    lane.running != [0; 2] || lane.queues.iter().any(|queue| !queue.is_empty())
                });
                return self.linger(&mut state, cache);
            };
            let route = state.lanes[state.lanes.len() - 1].route.clone();
            // A background load's time starts now, so that a long queue does not waste it.
            let deadline = if class == WANTED { queued_at } else { now } + self.options.timeout;
            let admission = if deadline <= now { Admission::Refused } else { state.breaker.admit(now) };
            if admission == Admission::Refused {
                drop(state);
                let why = if deadline <= now {
                    "was too busy to start this load"
                } else {
                    "is down, and is tried once a second"
                };
                cache.refuse(
                    &route,
                    &flights,
                    &Error::outage(format!("backend {} {why}", self.options.name)),
                );
                continue;
            }
            state.running[class] += 1;
            state.lanes.back_mut().expect("the chosen lane").running[class] += 1;
            drop(state);
            let slot = Slot { loader: self.clone(), class, lane: Some(route.clone()), is_in_use: false };
            cache.runtime.spawn(Batch::new(cache.shared(), route, flights, slot).run(deadline, admission));
        }
    }

    /// Takes a batch from the first lane that has one ready, and moves that lane to the back.
    /// Returns its class, and when the oldest of it was queued.
    fn next_batch(
        &self,
        state: &mut State,
        class: usize,
        now: Instant,
    ) -> Option<(usize, Instant, Vec<Arc<Flight>>)> {
        if state.queued[class] == 0 || !self.has_slot(state.running, class) {
            return None;
        }
        for _ in 0..state.lanes.len() {
            state.lanes.rotate_left(1);
            let lane = state.lanes.back_mut()?;
            let (size, queue) = (lane.route.options.backend.batch_size(), &mut lane.queues[class]);
            let Some(&(queued_at, _)) = queue.front() else { continue };
            if queue.len() < size && lane.running[class] >= EAGER_BATCHES && now < queued_at + LINGER {
                continue;
            }
            let before = queue.len();
            let has_waited = |since: Instant, span| class == WANTED && since + span <= now;
            let (timeout, wait) = (self.options.timeout, lane.route.options.wait);
            let next = || {
                if has_waited(queued_at, timeout) {
                    // These are refused, and must take no others with them.
                    queue.pop_front_if(|(since, _)| has_waited(*since, timeout))
                } else if has_waited(queued_at, wait.min(timeout / 2)) {
                    queue.pop_back()
                } else {
                    queue.pop_front()
                }
            };
            let alive =
                std::iter::from_fn(next).filter_map(|(since, flight)| Some((since, flight.upgrade()?)));
            let (times, flights): (Vec<_>, Vec<_>) =
                alive.filter(|(_, flight)| flight.claim()).take(size).unzip();
            state.queued[class] -= before - queue.len();
            if let Some(oldest) = times.into_iter().min() {
                return Some((class, oldest, flights));
            }
        }
        None
    }

    /// Comes back for part-filled batches, in case the ones under way are slow.
    fn linger(self: &Arc<Self>, state: &mut State, cache: &Cache) {
        let waits = |class| state.queued[class] > 0 && self.has_slot(state.running, class);
        if !state.lingering && (waits(WANTED) || waits(BACKGROUND)) {
            state.lingering = true;
            let loader = self.clone();
            cache.runtime.spawn(async move {
                tokio::time::sleep(LINGER).await;
                loader.state.lock().lingering = false;
                loader.cache.upgrade().inspect(|cache| loader.dispatch(cache));
            });
        }
    }

    /// A slot for a request that is not a load, such as a page of a listing.
    pub async fn background_slot(self: &Arc<Self>) -> Slot {
        loop {
            {
                let mut state = self.state.lock();
                if self.has_slot(state.running, BACKGROUND) {
                    state.running[BACKGROUND] += 1;
                    return Slot { loader: self.clone(), class: BACKGROUND, lane: None, is_in_use: true };
                }
            }
            tokio::time::sleep(LINGER).await;
        }
    }

    pub fn note_answer(&self) {
        if self.state.lock().breaker.succeed(Instant::now()) {
            info!("backend {} answers again", self.options.name);
            self.recovered.notify_waiters();
        }
    }

    pub fn note_unused_probe(&self) {
        self.state.lock().breaker.probe_again(Instant::now());
    }

    pub fn note_outage(&self, error: &Error) {
        if self.state.lock().breaker.fail(Instant::now()) {
            warn!(
                "backend {} is down, and its loads fail at once until it answers again: {error}",
                self.options.name
            );
        }
    }
}
