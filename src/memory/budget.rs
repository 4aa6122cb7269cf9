//! The `-m` budget: who holds how many bytes, and how many more may be in flight.
//!
//! Every byte that grows with the data or the traffic is charged here, either as an item or as a byte
//! in flight. Bytes in flight take free memory first, and may then displace items up to half of the
//! limit. Nothing in this file reads a clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use super::BLOCK;
use super::reserve::{Lane, Queues};

const MIB: usize = 1 << 20;
/// Whatever the others hold, each lane is sure of a share of the room: one part in this many.
const SHARES: usize = 16;
/// A connection's buffers may take one part in this many of the room that is left. Each that stalls
/// leaves less for the next, so the default 1,024 connections together stay within the room.
const BUFFER_PARTS: usize = 512;
/// Even with no room left, a connection may buffer this much, so that small commands never wait.
const LEAST_BUFFER: usize = 4 << 10;
/// What such a connection can come to hold: a read, replies up to the one that passes the allowance, and
/// the holes that `malloc` leaves between them.
pub const LEAST_BUFFERS: usize = 5 * LEAST_BUFFER;

/// What bytes are held for. Those of clients and loads are in flight.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Items,
    Overhead,
    Clients,
    Loads,
    SetAside,
}

pub struct Budget {
    limit: AtomicUsize,
    /// The limit that eviction enforces. It follows a lowered `limit` in small steps.
    ceiling: AtomicUsize,
    /// Whether items make way for bytes in flight. If not, a few of those come on top of the limit.
    evicts: bool,
    held: [AtomicUsize; 5],
    peak_in_flight: AtomicUsize,
    pub(super) queues: Queues,
}

impl Budget {
    pub(super) fn new(limit: usize, evicts: bool) -> Arc<Budget> {
        Arc::new(Budget {
            limit: limit.into(),
            ceiling: limit.into(),
            evicts,
            held: Default::default(),
            peak_in_flight: 0.into(),
            queues: Queues::default(),
        })
    }

    pub(super) fn account(self: &Arc<Self>, purpose: Purpose) -> Account {
        Account { budget: self.clone(), purpose }
    }

    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    #[inline]
    pub(super) fn ceiling(&self) -> usize {
        self.ceiling.load(Relaxed)
    }

    /// A lower limit stops growth at once. [`Budget::lower_ceiling`] then frees the difference.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        self.ceiling.store(limit.max(self.ceiling().min(self.used() + BLOCK)), Relaxed);
    }

    /// Takes one step towards a lowered limit, small enough that no writer has long to evict for it.
    /// Returns whether there was a step to take.
    pub fn lower_ceiling(&self) -> bool {
        let step = |ceiling: usize| {
            (ceiling > self.limit()).then(|| ceiling.saturating_sub(4 * BLOCK).max(self.limit()))
        };
        self.ceiling.fetch_update(Relaxed, Relaxed, step).is_ok()
    }

    #[inline]
    fn held(&self, purpose: Purpose) -> usize {
        self.held[purpose as usize].load(SeqCst)
    }

    #[inline]
    pub fn in_flight(&self) -> usize {
        self.held(Purpose::Clients) + self.held(Purpose::Loads)
    }

    /// The most that has been in flight since the last call, however briefly.
    pub(super) fn take_peak(&self) -> usize {
        self.peak_in_flight.swap(self.in_flight(), Relaxed)
    }

    /// The bytes that count against the limit. Readers can pin every item at once, and evicting those
    /// frees nothing, so new items always have a sixteenth of the limit.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.held(Purpose::Items)
            + (self.held(Purpose::Overhead) + self.in_flight()).min(self.most_displaced())
    }

    #[inline]
    fn most_displaced(&self) -> usize {
        self.ceiling() / 16 * 15
    }

    /// How many bytes may be in flight. Of free memory they leave an eighth of the limit, so that
    /// items can grow, and by growing show that the memory is wanted.
    #[inline]
    pub fn whole_room(&self) -> usize {
        let limit = self.limit();
        let assured = if self.evicts { limit / 2 } else { (8 * MIB + limit / 32).min(limit / 2) };
        assured.max((limit / 8 * 7).saturating_sub(self.held(Purpose::Items) + self.held(Purpose::Overhead)))
    }

    /// The part of that which is handed out. The rest is kept for what connections hold without asking.
    #[inline]
    pub fn room(&self) -> usize {
        let whole = self.whole_room();
        whole - (self.held(Purpose::Overhead) + self.held(Purpose::SetAside)).min(whole - whole / SHARES)
    }

    /// How many more bytes may be in flight.
    #[inline]
    pub fn room_left(&self) -> usize {
        self.room().saturating_sub(self.in_flight())
    }

    /// Whether a lane that has reserved `held` bytes may have `bytes` more. What does not fit must wait,
    /// unless there is no more than a share to wait for. That is so for a value larger than the room once
    /// little else is in flight, and for a lane that would otherwise wait behind somebody else's crowd.
    pub(super) fn admits(&self, held: usize, bytes: usize) -> bool {
        let (share, in_flight) = (self.whole_room() / SHARES, self.in_flight());
        bytes <= self.room_left() || in_flight <= share || (held + bytes <= share && self.can_hold(bytes))
    }

    /// Whether `bytes` more in flight, in the room or not, would keep within the bound on the process's size.
    pub fn can_hold(&self, bytes: usize) -> bool {
        let most = match self.evicts {
            true => self.most_displaced().saturating_sub(self.held(Purpose::Overhead)),
            false => self.whole_room() / 8 * 9,
        };
        self.in_flight() + bytes <= most
    }

    /// How many bytes one connection may buffer without a reservation.
    #[inline]
    pub fn buffer_allowance(&self) -> usize {
        (self.room_left() / BUFFER_PARTS).max(LEAST_BUFFER)
    }

    /// Whether whoever has stalled should give memory back: a reservation waits, or the room is overdrawn.
    pub fn is_wanted(&self) -> bool {
        self.queues.serve(self);
        self.queues.has_waiters() || self.in_flight() > self.whole_room()
    }
}

/// A handle that charges the budget for one purpose.
#[derive(Clone)]
pub struct Account {
    pub(super) budget: Arc<Budget>,
    purpose: Purpose,
}

impl Account {
    #[inline]
    pub fn held(&self) -> usize {
        self.budget.held(self.purpose)
    }

    /// Takes `bytes` at once, whether or not they fit. What is large asks a [`super::Claimant`] instead.
    pub fn charge(&self, bytes: usize) -> Charge {
        self.charge_in(None, bytes)
    }

    pub(super) fn charge_in(&self, lane: Option<Arc<Lane>>, bytes: usize) -> Charge {
        let mut charge = Charge { account: self.clone(), lane, bytes: 0 };
        charge.set(bytes);
        charge
    }
}

/// Bytes taken from the budget, and returned on drop.
#[must_use]
pub struct Charge {
    account: Account,
    /// Set if the bytes were reserved.
    lane: Option<Arc<Lane>>,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            let grows = bytes > self.bytes;
            self.count(bytes);
            self.announce(grows);
        }
    }

    fn count(&mut self, bytes: usize) {
        let Account { budget, purpose } = &self.account;
        // Adding a difference that has wrapped subtracts it.
        let difference = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        budget.held[*purpose as usize].fetch_add(difference, SeqCst);
        if let Some(lane) = &self.lane {
            lane.held.fetch_add(difference, SeqCst);
        }
    }

    fn announce(&self, grows: bool) {
        let Account { budget, purpose } = &self.account;
        match purpose {
            Purpose::Items | Purpose::Overhead | Purpose::SetAside => {}
            _ if !grows => budget.queues.serve(budget),
            _ => _ = budget.peak_in_flight.fetch_max(budget.in_flight(), Relaxed),
        }
    }

    /// Charges `account` with `bytes` instead. The old bytes go first: counted twice, even for a
    /// moment, they could make another thread evict. Nobody is given their room in between.
    pub(super) fn move_to(&mut self, account: &Account, bytes: usize) {
        self.count(0);
        (self.account.purpose, self.lane) = (account.purpose, None);
        self.set(bytes);
        account.budget.queues.serve(&account.budget);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Memory;

    #[test]
    fn bytes_in_flight_take_free_memory_and_then_up_to_half() {
        let memory = Memory::new(64 * MIB);
        assert_eq!(memory.budget.room(), 56 * MIB);
        let mut items = memory.items.charge(10 * MIB);
        assert_eq!(memory.budget.room(), 46 * MIB);
        let _replies = memory.clients.charge(40 * MIB);
        assert!(!memory.budget.is_wanted());
        items.set(20 * MIB);
        assert!(memory.budget.is_wanted());
        items.set(64 * MIB);
        assert_eq!(memory.budget.room(), 32 * MIB);
    }

    #[test]
    fn a_crowd_that_fills_its_allowances_stays_within_half() {
        let memory = Memory::new(64 * MIB);
        let _items = memory.items.charge(64 * MIB);
        let _open = memory.set_aside.charge(1024 * LEAST_BUFFERS);
        let stall = |_| memory.clients.charge(memory.budget.buffer_allowance() * 3 / 2 + 8192);
        let _crowd: Vec<_> = (0..1024).map(stall).collect();
        assert!(memory.budget.in_flight() <= 32 * MIB, "{}", memory.budget.in_flight());
    }

    #[test]
    fn a_lower_limit_stops_growth_at_once_and_frees_memory_in_steps() {
        let memory = Memory::new(512 * MIB);
        let _items = memory.items.charge(300 * MIB);
        memory.budget.set_limit(64 * MIB);
        assert!(memory.has_room_for(0) && !memory.has_room_for(1));
        let steps = std::iter::repeat_with(|| memory.budget.lower_ceiling()).take_while(|&more| more);
        assert!(steps.count() > 236);
        assert_eq!(memory.budget.ceiling(), 64 * MIB);
    }
}
