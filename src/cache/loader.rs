//! One backend's queue of loads: who goes next, in what company, and how many at once.
//!
//! Reads that are waiting go before background work, but neither can shut the other out, and no
//! route can take every slot from the others. Behind a backlog the newest go first: taken in order,
//! every load would start just as its time ran out, and none would finish.
//!
//! Nothing here waits: whoever adds a load or finishes one starts what can start.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::breaker::Admission;
use super::hangs::Hangs;
use super::load::Batch;
use super::{Cache, OriginOptions, Route};
use crate::origin::Error;
use crate::store::{Flight, Purpose};

/// Loads that may wait for one backend. More fail at once, or are dropped if nobody waits.
const MAX_WANTED: usize = 32 << 10;
const MAX_BACKGROUND: usize = 16 << 10;
/// Nor may they hold more memory than is left for everything else in flight, at about this much each...
const QUEUED_LOAD_BYTES: usize = 1 << 10;
/// ...although this many may always wait.
const LEAST_QUEUE: usize = 256;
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
    pub hangs: Hangs,
}

#[derive(Default)]
struct State {
    /// Taken in turn, so that one route's backlog does not starve another.
    lanes: VecDeque<Lane>,
    queued: [usize; 2],
    running: [usize; 2],
    /// Background requests that are not loads, waiting for a slot.
    others: VecDeque<oneshot::Sender<Slot>>,
    /// The class of the request that was started last.
    last_class: usize,
    lingering: bool,
}

struct Lane {
    route: Arc<Route>,
    /// Weak, so that a flight that has landed, or been cancelled with nobody waiting, is gone.
    queues: [VecDeque<(Instant, Weak<Flight>)>; 2],
    running: [usize; 2],
}

/// What takes the next free slot.
enum Next {
    /// Loads of the last lane, and when the oldest of them was queued.
    Batch {
        queued_at: Instant,
        flights: Vec<Arc<Flight>>,
    },
    Other(oneshot::Sender<Slot>),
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

/// How many loads of each class may wait for one backend now.
fn queue_limits(cache: &Cache) -> [usize; 2] {
    // What is kept for connections' buffers counts as free, or many connections would get the shortest queue.
    let budget = &cache.memory().budget;
    let affordable =
        LEAST_QUEUE.max(budget.whole_room().saturating_sub(budget.in_flight()) / QUEUED_LOAD_BYTES);
    [MAX_WANTED, MAX_BACKGROUND].map(|limit| limit.min(affordable))
}

impl Loader {
    pub fn new(options: &OriginOptions, cache: Weak<Cache>) -> Arc<Loader> {
        Arc::new(Loader { options: options.clone(), cache, state: Mutex::default(), hangs: Hangs::default() })
    }

    /// Whether more background loads would soon be dropped.
    pub fn is_backed_up(&self, cache: &Cache) -> bool {
        self.state.lock().queued[BACKGROUND] >= queue_limits(cache)[BACKGROUND] / 2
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
        let has_slot = self.has_slot(state.running, WANTED) && self.lane_has_slot(lane, WANTED);
        let is_down = {
            let breaker = &route.tally().origin.breaker;
            breaker.refuses(now) || (breaker.is_open() && !has_slot)
        };
        let limits = queue_limits(cache);
        for flight in flights {
            let class = if flight.is_wanted() { WANTED } else { BACKGROUND };
            if !is_down && state.queued[class] < limits[class] {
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
            let full = format!("{} loads already wait for backend {}", limits[WANTED], self.options.name);
            cache.refuse(route, &refused, &if is_down { self.down() } else { Error::outage(full) });
        }
    }

    fn down(&self) -> Error {
        Error::outage(format!("backend {} is down, and is tried once a second", self.options.name))
    }

    /// Whether a request of `class` fits beside those that are `running`, with `spare` slots left over.
    fn fits(&self, running: [usize; 2], class: usize, spare: usize) -> bool {
        let limit = |slots: usize| slots.saturating_sub(spare).max(1);
        let max_loads = self.options.max_loads;
        running[WANTED] + running[BACKGROUND] < limit(max_loads)
            && (class == WANTED || running[BACKGROUND] < limit(max_loads * 3 / 4))
    }

    fn has_slot(&self, running: [usize; 2], class: usize) -> bool {
        self.fits(running, class, 0)
    }

    /// A route leaves one slot to its siblings, so that it cannot stop them by hanging.
    fn lane_has_slot(&self, lane: &Lane, class: usize) -> bool {
        self.fits(lane.running, class, lane.route.has_siblings.into())
    }

    /// Starts every request that may start now.
    pub fn dispatch(self: &Arc<Self>, cache: &Cache) {
        loop {
            let now = Instant::now();
            let mut state = self.state.lock();
            // A background load that finds memory short would stand in line ahead of real misses.
            let budget = &cache.memory().budget;
            let memory_is_short = state.running[BACKGROUND] > 0 && budget.room_left() < budget.room() / 2;
            let classes = match (state.running[BACKGROUND], state.last_class) {
                _ if memory_is_short => &[WANTED][..],
                // However many reads wait, background work gets one slot, or every other turn at the only one.
                (0, WANTED) => &[BACKGROUND, WANTED],
                _ => &[WANTED, BACKGROUND],
            };
            let Some((class, next)) =
                classes.iter().find_map(|&class| Some((class, self.next(&mut state, class, now)?)))
            else {
                state.lanes.retain(|lane| {
                    lane.running != [0; 2] || lane.queues.iter().any(|queue| !queue.is_empty())
                });
                return self.linger(&mut state, cache);
            };
            match next {
                Next::Other(waiter) => {
                    let slot = self.take_slot(&mut state, class, None);
                    drop(state);
                    // If nobody waits any more, the slot is dropped, and this loop goes on to fill it.
                    let _ = waiter.send(slot);
                }
                Next::Batch { queued_at, flights } => {
                    let route = state.lanes[state.lanes.len() - 1].route.clone();
                    // A background load's time starts now, so that a long queue does not waste it.
                    let deadline = if class == WANTED { queued_at } else { now } + self.options.timeout;
                    let admission = if deadline <= now {
                        Admission::Refused
                    } else {
                        route.tally().origin.breaker.admit(now)
                    };
                    if admission == Admission::Refused {
                        drop(state);
                        let busy = format!("backend {} was too busy to start this load", self.options.name);
                        let error = if deadline <= now { Error::outage(busy) } else { self.down() };
                        cache.refuse(&route, &flights, &error);
                        continue;
                    }
                    state.lanes.back_mut().expect("the chosen lane").running[class] += 1;
                    let slot = self.take_slot(&mut state, class, Some(route.clone()));
                    drop(state);
                    let batch = Batch::new(cache.shared(), route, flights, slot);
                    cache.runtime.spawn(batch.run(deadline, admission));
                }
            }
        }
    }

    fn take_slot(self: &Arc<Self>, state: &mut State, class: usize, lane: Option<Arc<Route>>) -> Slot {
        state.running[class] += 1;
        state.last_class = class;
        Slot { loader: self.clone(), class, lane, is_in_use: false }
    }

    fn next(&self, state: &mut State, class: usize, now: Instant) -> Option<Next> {
        if !self.has_slot(state.running, class) {
            None
        } else if let Some(waiter) = state.others.pop_front_if(|_| class == BACKGROUND) {
            Some(Next::Other(waiter))
        } else {
            self.next_batch(state, class, now)
        }
    }

    /// Takes a batch from the first lane that has one ready, and moves that lane to the back.
    fn next_batch(&self, state: &mut State, class: usize, now: Instant) -> Option<Next> {
        if state.queued[class] == 0 {
            return None;
        }
        for _ in 0..state.lanes.len() {
            state.lanes.rotate_left(1);
            let lane = state.lanes.back_mut()?;
            if !self.lane_has_slot(lane, class) {
                continue;
            }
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
                return Some(Next::Batch { queued_at: oldest, flights });
            }
        }
        None
    }

    /// Comes back for part-filled batches, in case the ones under way are slow.
    fn linger(self: &Arc<Self>, state: &mut State, cache: &Cache) {
        let could_start =
            |lane: &Lane, class: usize| !lane.queues[class].is_empty() && self.lane_has_slot(lane, class);
        let waits = |class| {
            self.has_slot(state.running, class) && state.lanes.iter().any(|lane| could_start(lane, class))
        };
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
        let (waiter, granted) = oneshot::channel();
        self.state.lock().others.push_back(waiter);
        self.cache.upgrade().inspect(|cache| self.dispatch(cache));
        let mut slot = granted.await.expect("a waiter is only ever taken from the queue to be given a slot");
        slot.is_in_use = true;
        slot
    }
}
