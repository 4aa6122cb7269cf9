//! The `-m` budget, and the memory that it buys.
//!
//! Every byte that grows with the data or the traffic is in exactly one of four accounts. Items
//! get whatever the other three leave, and those three have bounded shares, so traffic cannot
//! empty the cache.

mod account;
mod heap;
mod pool;
mod prefetch;
mod turns;
mod value;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub use account::{Account, Charge};
use heap::Heap;
use pool::{Extent, Pool};
pub use prefetch::{CACHE_LINE, prefetch};
pub use turns::{Turn, Turns};
pub use value::{INLINE_LIMIT, Pages, Value, ValueRef, ValueWriter};

/// The unit of segments and of the index.
pub const BLOCK: usize = 64 << 10;
/// The unit of large values.
pub const PAGE: usize = 4 << 10;

const MIB: usize = 1 << 20;
/// Free memory that may stay resident beyond the limit, so that churn costs no system calls.
const RESIDENT_SLACK: usize = 2 * MIB;

pub struct Memory {
    limit: AtomicUsize,
    /// Whether items make way for traffic. If not, traffic comes on top of the limit.
    evicts: bool,
    /// Segments, stored large values, the index and the ghosts; and TLS sessions, which stay too.
    pub items: Arc<Account>,
    /// Values on their way in from an origin.
    pub loads: Arc<Account>,
    /// Uploads, unfinished commands and unsent replies.
    pub clients: Arc<Account>,
    /// Values that only a reader keeps alive.
    pub orphans: Arc<Account>,
    /// Who may go on receiving something large while clients are crowded.
    pub turns: Arc<Turns>,
    pools: Mutex<Pools>,
    heap: Heap,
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
        let memory = Memory {
            limit: AtomicUsize::new(0),
            evicts,
            items: Arc::default(),
            loads: Arc::default(),
            clients: Arc::default(),
            orphans: Arc::default(),
            turns: Arc::default(),
            pools: Mutex::default(),
            heap: Heap::default(),
        };
        memory.set_limit(limit);
        Arc::new(memory)
    }

    #[inline]
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        // Buffers come from `malloc`, which wastes some: their share grows slower than the limit.
        let clients = (limit / 4).min(8 * MIB + limit / if self.evicts { 16 } else { 32 }).max(4 * MIB);
        self.loads.set_share(if self.evicts { limit / 4 } else { clients.min(limit / 4) });
        self.clients.set_share(clients);
        self.orphans.set_share(clients);
        self.turns.set_share(clients / 2);
    }

    /// Whether clients have taken the half of their share that is not kept for [`Turns`].
    #[inline]
    pub fn clients_are_crowded(&self) -> bool {
        self.clients.held() > self.clients.share() / 2
    }

    /// Bytes that count against the limit. Orphans beyond their share do not: evicting would only
    /// make more of them, so their readers are closed instead.
    #[inline]
    pub fn used(&self) -> usize {
        let orphans = self.orphans.held().min(self.orphans.share());
        let clients = self.clients.held();
        // Many buffers come with many tasks, and with holes in the heap. Neither is charged.
        let waste = clients.min(self.clients.share()) / 2;
        self.items.held() + self.loads.held() + clients + waste + orphans
    }

    /// Whether `bytes` more fit, leaving the block that the next record may open.
    #[inline]
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.used() + bytes + BLOCK <= self.limit()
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

    /// Gives back the memory that a change in traffic has left resident. Call it often.
    pub fn tidy(&self) {
        self.settle();
        let peak = self.clients.take_peak() + self.loads.held();
        self.heap.trim_after_fall(peak, self.clients.held() + self.loads.held());
    }

    /// Free bytes that are still resident.
    pub fn idle(&self) -> usize {
        self.pools.lock().idle()
    }

    /// Keeps used and idle memory together within the limit.
    pub fn settle(&self) {
        let spare = self.limit().saturating_sub(self.used());
        if self.idle() > spare + RESIDENT_SLACK {
            self.release_idle(spare + RESIDENT_SLACK / 2);
        }
    }

    /// A block with arbitrary contents, charged to the items. The caller makes room.
    pub fn block(self: &Arc<Self>) -> Block {
        let extent = self.pools.lock().blocks.take(BLOCK);
        let block = Block { extent: Some(extent), memory: self.clone(), _charge: self.items.charge(BLOCK) };
        self.settle();
        block
    }
}

/// [`BLOCK`] bytes, aligned to a page.
pub struct Block {
    extent: Option<Extent>,
    memory: Arc<Memory>,
    _charge: Charge,
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.extent.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.extent.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(extent) = self.extent.take() {
            self.memory.pools.lock().blocks.give_back(extent);
        }
    }
}
