//! The `-m` budget, and the memory that it buys.
//!
//! `budget` counts bytes, and `reserve` queues those who need many. `pool` maps the memory, which
//! becomes a store's blocks, or the `pages` of a large `value`.

mod budget;
mod heap;
mod pages;
mod pool;
mod prefetch;
mod reserve;
mod value;

use std::sync::Arc;

use parking_lot::Mutex;

use budget::Purpose;
pub use budget::{Account, Budget, Charge, LEAST_BUFFERS};
pub use heap::Heap;
pub use pages::{Lease, Pages};
pub use pool::Block;
use pool::{Extent, Pool};
pub use prefetch::{CACHE_LINE, prefetch};
pub use reserve::{Claimant, Order, Reservation};
pub use value::{INLINE_LIMIT, Upload, Value, ValueRef, ValueWriter};

/// The unit of segments and of the index.
pub const BLOCK: usize = 64 << 10;
/// The unit of large values.
pub const PAGE: usize = 4 << 10;

const MIB: usize = 1 << 20;
/// Free memory that may stay resident beyond the limit, so that churn costs no system calls.
const RESIDENT_SLACK: usize = 2 * MIB;

pub struct Memory {
    pub budget: Arc<Budget>,
    /// Segments, stored large values, the index, the ghosts and the sample.
    pub items: Account,
    /// TLS and HTTP sessions, and extra workers. They displace items, and are not in flight, since they stay.
    pub overhead: Account,
    /// In flight: queued loads, and values on their way in from an origin.
    pub loads: Account,
    /// In flight: uploads, unfinished commands, unsent replies and the large values in those.
    pub clients: Account,
    /// No memory yet: room that is kept for the buffers which open connections may fill without asking.
    pub set_aside: Account,
    pools: Mutex<Pools>,
    heap: Mutex<Heap>,
}

/// Two pools, because scattered pages would leave no room for a whole block in one.
#[derive(Default)]
struct Pools {
    blocks: Pool,
    pages: Pool,
}

impl Pools {
    fn idle(&self) -> usize {
        self.blocks.warm_bytes() + self.pages.warm_bytes()
    }

    fn release(&mut self, bytes: usize) {
        // The pool with more to spare is the one that the workload has moved away from.
        if self.pages.warm_bytes() > self.blocks.warm_bytes() {
            let released = self.pages.release(bytes, PAGE);
            self.blocks.release(bytes.saturating_sub(released), BLOCK);
        } else {
            let released = self.blocks.release(bytes, BLOCK);
            self.pages.release(bytes.saturating_sub(released), PAGE);
        }
    }
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Memory> {
        Memory::with_eviction(limit, true)
    }

    pub fn with_eviction(limit: usize, evicts: bool) -> Arc<Memory> {
        heap::return_large_buffers();
        let budget = Budget::new(limit, evicts);
        Arc::new(Memory {
            items: budget.account(Purpose::Items),
            overhead: budget.account(Purpose::Overhead),
            loads: budget.account(Purpose::Loads),
            clients: budget.account(Purpose::Clients),
            set_aside: budget.account(Purpose::SetAside),
            budget,
            pools: Mutex::default(),
            heap: Mutex::default(),
        })
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.budget.limit()
    }

    /// The bytes that count against the limit.
    #[inline]
    pub fn used(&self) -> usize {
        self.budget.used()
    }

    /// Whether `bytes` more fit, leaving the block that the next record may open.
    #[inline]
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.used() + bytes + BLOCK <= self.budget.ceiling()
    }

    /// Gives free memory back to the system until at most `keep` bytes of it are resident.
    pub fn release_idle(&self, keep: usize) {
        // In steps, because writers need the same lock.
        loop {
            let mut pools = self.pools.lock();
            match pools.idle().saturating_sub(keep) {
                0 => return,
                excess => pools.release(excess.min(MIB)),
            }
        }
    }

    /// Gives back the memory that a change in traffic has left resident, and hands the room that items
    /// have left to whoever waits for it. Call it often.
    pub fn tidy(&self) {
        self.settle();
        for in_flight in [self.budget.take_peak(), self.budget.in_flight()] {
            self.heap.lock().note_use(in_flight);
        }
        self.budget.queues.serve(&self.budget);
    }

    /// Free bytes that are still resident.
    pub fn idle(&self) -> usize {
        self.pools.lock().idle()
    }

    /// Keeps used and idle memory together within the limit.
    pub fn settle(&self) {
        let spare = self.budget.ceiling().saturating_sub(self.used());
        if self.idle() > spare + RESIDENT_SLACK {
            self.release_idle(spare + RESIDENT_SLACK / 2);
        }
    }

    /// A block with arbitrary contents, charged to the items. The caller makes room.
    pub fn block(self: &Arc<Self>) -> Block {
        let extent = self.pools.lock().blocks.take(BLOCK);
        let block = Block::new(extent, self);
        self.settle();
        block
    }
}
