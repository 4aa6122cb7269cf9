//! Reserving room for something large before it arrives: an upload, a long line or a load.
//!
//! A reservation covers the whole size at once, and nobody waits while holding one, so waiting cannot
//! deadlock. Reservations wait in lanes, one for each claimant and size class, and [`Budget::admits`]
//! keeps a crowd in one lane from stopping another.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Account, Budget, Charge};

/// The largest size in each class. Whatever is larger still forms one more.
const SIZE_CLASSES: [usize; 4] = [32 << 10, 256 << 10, 2 << 20, 8 << 20];

/// Someone who reserves: a group of the cache port's clients, or one backend.
pub struct Claimant {
    account: Account,
    lanes: [Arc<Lane>; SIZE_CLASSES.len() + 1],
}

/// The order in which a lane's queue is served.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// For loads. Replies leave in order, so a load that overtook another would hold room until that one had some.
    OldestFirst,
    /// The oldest and the newest by turns: nobody starves, and a newcomer need not outwait a crowd.
    BothEnds,
}

pub(super) struct Lane {
    pub held: AtomicUsize,
    order: Order,
    /// How many have been served from its queue.
    turns: AtomicU64,
}

impl Claimant {
    pub fn new(account: &Account, order: Order) -> Claimant {
        let lane = |_| Arc::new(Lane { held: 0.into(), order, turns: 0.into() });
        Claimant { account: account.clone(), lanes: std::array::from_fn(lane) }
    }

    fn lane(&self, bytes: usize) -> &Arc<Lane> {
        &self.lanes[SIZE_CLASSES.partition_point(|&largest| largest < bytes)]
    }

    pub fn is_waiting(&self) -> bool {
        let is_ours = |queue: &Queue| self.lanes.iter().any(|lane| Arc::ptr_eq(lane, &queue.lane));
        self.account.budget.queues.queues.lock().iter().any(is_ours)
    }

    /// Takes `bytes` if they fit now. This is for a caller that holds memory, and so must not wait.
    pub fn try_reserve(&self, bytes: usize) -> Option<Charge> {
        let (budget, lane) = (&self.account.budget, self.lane(bytes));
        let _one_at_a_time = budget.queues.queues.lock();
        budget
            .admits(lane.held.load(SeqCst), bytes)
            .then(|| self.account.charge_in(Some(lane.clone()), bytes))
    }

    /// Takes `bytes` as soon as they fit. The caller then evicts items to make them real.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let (budget, lane) = (&self.account.budget, self.lane(bytes));
        let (sender, granted) = oneshot::channel();
        budget.queues.join(&self.account, lane, Waiter { bytes, sender });
        budget.queues.serve(budget);
        Reservation { granted, lane: lane.clone() }
    }
}

/// A place in a lane's queue. Dropping it gives the place up.
pub struct Reservation {
    granted: oneshot::Receiver<Charge>,
    lane: Arc<Lane>,
}

impl Reservation {
    /// A count that grows for as long as its queue moves.
    pub fn turns(&self) -> u64 {
        self.lane.turns.load(Relaxed)
    }
}

impl Future for Reservation {
    type Output = Charge;

    fn poll(mut self: Pin<&mut Self>, waker: &mut Context<'_>) -> Poll<Charge> {
        Pin::new(&mut self.granted).poll(waker).map(|charge| charge.expect("a queue outlives its waiters"))
    }
}

struct Waiter {
    bytes: usize,
    sender: oneshot::Sender<Charge>,
}

struct Queue {
    account: Account,
    lane: Arc<Lane>,
    waiters: VecDeque<Waiter>,
}

impl Queue {
    fn grant(&mut self, budget: &Budget) -> Option<(Waiter, Charge)> {
        loop {
            let last = self.waiters.len().checked_sub(1)?;
            let Lane { held, order, turns } = &*self.lane;
            let next = if *order == Order::BothEnds && turns.load(Relaxed) % 2 == 1 { last } else { 0 };
            let Waiter { bytes, ref sender } = self.waiters[next];
            if sender.is_closed() {
                self.waiters.remove(next);
            } else if budget.admits(held.load(SeqCst), bytes) {
                turns.fetch_add(1, Relaxed);
                let charge = self.account.charge_in(Some(self.lane.clone()), bytes);
                return self.waiters.remove(next).map(|waiter| (waiter, charge));
            } else {
                return None;
            }
        }
    }
}

/// The lanes in which anyone waits.
#[derive(Default)]
pub(super) struct Queues {
    queues: Mutex<Vec<Queue>>,
    has_waiters: AtomicBool,
}

impl Queues {
    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.has_waiters.load(SeqCst)
    }

    fn join(&self, account: &Account, lane: &Arc<Lane>, waiter: Waiter) {
        let mut queues = self.queues.lock();
        match queues.iter_mut().find(|queue| Arc::ptr_eq(&queue.lane, lane)) {
            Some(queue) => queue.waiters.push_back(waiter),
            None => {
                queues.push(Queue { account: account.clone(), lane: lane.clone(), waiters: [waiter].into() })
            }
        }
        self.has_waiters.store(true, SeqCst);
    }

    /// Grants every reservation that fits.
    #[inline]
    pub fn serve(&self, budget: &Budget) {
        while self.has_waiters()
            && let Some((waiter, charge)) = self.next_grant(budget)
        {
            // This is outside the lock, because a charge that nobody takes is dropped, and serves the next.
            let _ = waiter.sender.send(charge);
        }
    }

    fn next_grant(&self, budget: &Budget) -> Option<(Waiter, Charge)> {
        let mut queues = self.queues.lock();
        // Room goes first to the lane that holds least.
        queues.sort_by_cached_key(|queue| queue.lane.held.load(Relaxed));
        let grant = queues.iter_mut().find_map(|queue| queue.grant(budget));
        queues.retain(|queue| !queue.waiters.is_empty());
        self.has_waiters.store(!queues.is_empty(), SeqCst);
        grant
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::memory::Memory;

    const MIB: usize = 1 << 20;

    fn full_cache() -> (Arc<Memory>, Charge) {
        let memory = Memory::new(64 * MIB);
        let items = memory.items.charge(64 * MIB);
        (memory, items)
    }

    /// Reserves until one has to wait.
    fn exhaust(claimant: &Claimant, bytes: usize) -> (Vec<Charge>, Reservation) {
        let mut held = Vec::new();
        loop {
            let mut next = claimant.reserve(bytes);
            match (&mut next).now_or_never() {
                Some(charge) => held.push(charge),
                None => return (held, next),
            }
        }
    }

    #[test]
    fn neither_a_smaller_size_nor_another_claimant_waits_behind_a_crowd() {
        for (evicts, items, room) in [(true, 64, 32), (true, 0, 56), (false, 64, 10), (false, 0, 56)] {
            let memory = Memory::with_eviction(64 * MIB, evicts);
            let _items = memory.items.charge(items * MIB);
            let [crowd, other] = [(); 2].map(|()| Claimant::new(&memory.loads, Order::OldestFirst));
            let (held, _waiting) = exhaust(&crowd, MIB / 2);
            assert_eq!(held.len(), 2 * room);
            assert!(crowd.reserve(100_000).now_or_never().is_some());
            assert!(other.reserve(MIB / 2).now_or_never().is_some());
        }
    }

    #[test]
    fn readers_that_take_all_the_room_leave_a_little_to_each_lane() {
        let (memory, _items) = full_cache();
        let (claimant, mut read) =
            (Claimant::new(&memory.loads, Order::OldestFirst), memory.clients.charge(40 * MIB));
        assert_eq!(exhaust(&claimant, MIB).0.len(), 2);
        read.set(60 * MIB);
        assert!(claimant.try_reserve(MIB).is_none());
    }

    #[test]
    fn bytes_that_change_hands_free_no_room() {
        let (memory, _items) = full_cache();
        let mut read = memory.loads.charge(20 * MIB);
        let mut upload = Claimant::new(&memory.clients, Order::BothEnds).reserve(20 * MIB);
        read.move_to(&memory.clients, 20 * MIB);
        assert!((&mut upload).now_or_never().is_none());
        read.move_to(&memory.items, 20 * MIB);
        assert!(upload.now_or_never().is_some());
    }

    #[test]
    fn the_oldest_and_the_newest_alternate_and_those_who_left_are_skipped() {
        let (memory, _items) = full_cache();
        let claimant = Claimant::new(&memory.clients, Order::BothEnds);
        let (mut held, first) = exhaust(&claimant, MIB);
        let mut queue: Vec<_> =
            [first].into_iter().chain((1..6).map(|_| claimant.reserve(MIB))).zip(0..).collect();
        queue.remove(4);
        let mut order = Vec::new();
        while !queue.is_empty() {
            assert!(memory.budget.is_wanted());
            held.remove(0).set(0);
            queue.retain_mut(|(reservation, number)| {
                reservation.now_or_never().map(|charge| (held.push(charge), order.push(*number))).is_none()
            });
        }
        assert_eq!(order, [0, 5, 1, 3, 2]);
        assert!(!memory.budget.is_wanted());
    }

    #[test]
    fn a_value_as_large_as_the_room_goes_alone() {
        let (memory, _items) = full_cache();
        let (claimant, _buffers) =
            (Claimant::new(&memory.clients, Order::BothEnds), memory.clients.charge(MIB));
        let (held, waiting) = exhaust(&claimant, 32 * MIB);
        assert_eq!(held.len(), 1);
        assert!(claimant.try_reserve(4 * MIB).is_none());
        drop((waiting, held));
        assert_eq!((memory.budget.in_flight(), memory.budget.is_wanted()), (MIB, false));
    }
}
