//! Every open connection: their number, their traffic, and closing those that do harm.
//!
//! A connection that has to wait says how much memory it is holding. When clients together hold
//! more than their share, the ones that have made no headway for longest are closed.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::Socket;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tracing::warn;

use super::Endpoint;
use crate::clock::Time;
use crate::memory::{Account, Memory};

/// How long a connection may hold memory that others need, without making headway.
const GRACE: Duration = Duration::from_millis(500);
/// Headway is this many bytes, so that a trickle does not count.
const HEADWAY: u64 = 16 << 10;
const PATROL_EVERY: Duration = Duration::from_millis(25);
const IDLE_CHECK_EVERY: Duration = Duration::from_millis(500);
const COMPLAIN_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub curr_connections: u64,
    pub total_connections: u64,
    pub rejected_connections: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Times that a busy connection let others go first.
    pub conn_yields: u64,
    pub idle_kicks: u64,
    /// Connections closed for holding memory while stalled.
    pub stall_kicks: u64,
    /// Pauses in accepting, for want of descriptors.
    pub listen_disabled_num: u64,
    pub time_in_listen_disabled: Duration,
}

/// A line of `stats conns`.
pub struct ClientReport {
    pub descriptor: RawFd,
    /// `None` on a Unix socket.
    pub peer: Option<SocketAddr>,
    pub listener: Arc<Endpoint>,
    pub idle: Duration,
    pub stalled: bool,
}

/// What a connection publishes. Only its own task writes the counters.
struct Slot {
    descriptor: RawFd,
    peer: Option<SocketAddr>,
    listener: Arc<Endpoint>,
    task: OnceLock<AbortHandle>,
    closing: AtomicBool,
    last_active: AtomicU32,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    yields: AtomicU64,
    /// Bytes held in buffers and uploads, and in values shared with the store.
    buffers: AtomicUsize,
    values: AtomicUsize,
    /// Milliseconds since the registry began, and the bytes moved, at the last headway.
    headway_at: AtomicU64,
    headway_bytes: AtomicU64,
}

impl Slot {
    fn add_to(&self, traffic: &mut Traffic, combine: fn(u64, u64) -> u64) {
        traffic.bytes_read = combine(traffic.bytes_read, self.bytes_read.load(Relaxed));
        traffic.bytes_written = combine(traffic.bytes_written, self.bytes_written.load(Relaxed));
        traffic.conn_yields = combine(traffic.conn_yields, self.yields.load(Relaxed));
    }

    /// Returns whether this call was the one that closed it.
    fn close(&self) -> bool {
        self.task.get().is_some_and(|task| {
            task.abort();
            !self.closing.swap(true, Relaxed)
        })
    }
}

#[derive(Default)]
struct Registry {
    open: BTreeMap<u64, Arc<Slot>>,
    next_id: u64,
    /// Counts that the open connections' own are added to.
    base: Traffic,
    complained: Option<Instant>,
}

pub struct Clients {
    memory: Arc<Memory>,
    limit: usize,
    began: Instant,
    registry: Mutex<Registry>,
    alarm: Arc<Notify>,
}

impl Clients {
    /// Call this inside a runtime.
    pub fn start(memory: Arc<Memory>, limit: usize, idle_timeout: Option<Duration>) -> Arc<Clients> {
        let clients = Arc::new(Clients {
            memory,
            limit,
            began: Instant::now(),
            registry: Mutex::default(),
            alarm: Arc::default(),
        });
        tokio::spawn(patrol(Arc::downgrade(&clients), clients.alarm.clone(), idle_timeout));
        clients
    }

    pub(super) fn admit(
        self: &Arc<Self>,
        socket: &Socket,
        peer: Option<SocketAddr>,
        listener: &Arc<Endpoint>,
    ) -> Option<Client> {
        let mut registry = self.registry.lock();
        if registry.open.len() >= self.limit {
            registry.base.rejected_connections += 1;
            return None;
        }
        let slot = Arc::new(Slot {
            descriptor: socket.as_raw_fd(),
            peer,
            listener: listener.clone(),
            task: OnceLock::new(),
            closing: false.into(),
            last_active: Time::now().0.into(),
            bytes_read: 0.into(),
            bytes_written: 0.into(),
            yields: 0.into(),
            buffers: 0.into(),
            values: 0.into(),
            headway_at: 0.into(),
            headway_bytes: 0.into(),
        });
        registry.base.total_connections += 1;
        registry.next_id += 1;
        let id = registry.next_id;
        registry.open.insert(id, slot.clone());
        Some(Client { clients: self.clone(), id, slot })
    }

    pub(super) fn note_pause(&self, pause: Duration) {
        let base = &mut self.registry.lock().base;
        base.listen_disabled_num += 1;
        base.time_in_listen_disabled += pause;
    }

    pub fn traffic(&self) -> Traffic {
        let registry = self.registry.lock();
        let mut traffic = Traffic { curr_connections: registry.open.len() as u64, ..registry.base.clone() };
        registry.open.values().for_each(|slot| slot.add_to(&mut traffic, u64::wrapping_add));
        traffic
    }

    pub fn reset_traffic(&self) {
        let Registry { open, base, .. } = &mut *self.registry.lock();
        *base = Traffic::default();
        open.values().for_each(|slot| slot.add_to(base, u64::wrapping_sub));
    }

    pub fn reports(&self) -> Vec<ClientReport> {
        let now = Time::now();
        let report = |slot: &Arc<Slot>| ClientReport {
            descriptor: slot.descriptor,
            peer: slot.peer,
            listener: slot.listener.clone(),
            idle: now.since(Time(slot.last_active.load(Relaxed))),
            stalled: slot.buffers.load(Relaxed) + slot.values.load(Relaxed) > 0,
        };
        self.registry.lock().open.values().map(report).collect()
    }

    fn close_idle(&self, timeout: Duration) {
        let (now, Registry { open, base, .. }) = (Time::now(), &mut *self.registry.lock());
        let idle = open.values().filter(|slot| now.since(Time(slot.last_active.load(Relaxed))) > timeout);
        base.idle_kicks += idle.filter(|slot| slot.close()).count() as u64;
    }

    /// Closes the longest stalled of those that hold `account`'s memory, until it has room again.
    fn shed(&self, account: &Account, held_by: fn(&Slot) -> usize) {
        if !account.is_over() {
            return;
        }
        let grace = if is_far_over(account) { Duration::ZERO } else { GRACE };
        let cutoff = self.began.elapsed().saturating_sub(grace).as_millis() as u64;
        let Registry { open, base, complained, .. } = &mut *self.registry.lock();
        let mut holders: Vec<_> = open.values().filter(|slot| held_by(slot) > 0).collect();
        holders.sort_by_cached_key(|slot| (!slot.closing.load(Relaxed), slot.headway_at.load(Relaxed)));
        // Without grace, take only what brings it back from the brink.
        let target = if grace.is_zero() { account.share() } else { account.share() * 3 / 4 };
        let (mut excess, before) = (account.held().saturating_sub(target), base.stall_kicks);
        for slot in holders {
            if excess == 0 || (slot.headway_at.load(Relaxed) > cutoff && !slot.closing.load(Relaxed)) {
                break;
            }
            excess = excess.saturating_sub(held_by(slot));
            base.stall_kicks += u64::from(slot.close());
        }
        if base.stall_kicks > before && complained.is_none_or(|when| when.elapsed() > COMPLAIN_EVERY) {
            *complained = Some(Instant::now());
            warn!(
                "closing connections that hold memory while they neither read their replies nor finish their commands"
            );
        }
    }
}

/// So far over its share that waiting out the grace would break the memory bound.
#[inline]
fn is_far_over(account: &Account) -> bool {
    account.held() > account.share() + account.overdraft()
}

async fn patrol(clients: Weak<Clients>, alarm: Arc<Notify>, idle_timeout: Option<Duration>) {
    let mut checked = Instant::now();
    loop {
        let _ = tokio::time::timeout(PATROL_EVERY, alarm.notified()).await;
        let Some(clients) = clients.upgrade() else { return };
        clients.shed(&clients.memory.clients, |slot| slot.buffers.load(Relaxed));
        clients.shed(&clients.memory.orphans, |slot| slot.values.load(Relaxed));
        if let Some(timeout) = idle_timeout.filter(|_| checked.elapsed() > IDLE_CHECK_EVERY) {
            checked = Instant::now();
            clients.close_idle(timeout);
        }
        // However often the alarm rings, give the closed connections time to go.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A connection's place in the registry, given up on drop.
pub struct Client {
    clients: Arc<Clients>,
    id: u64,
    slot: Arc<Slot>,
}

/// Cheaper than `fetch_add`, and right as long as one task writes.
#[inline]
fn bump(counter: &AtomicU64, by: usize) {
    counter.store(counter.load(Relaxed) + by as u64, Relaxed);
}

impl Client {
    /// Serves the connection as a task, which the registry closes by aborting.
    pub fn spawn<F>(self, runtime: &Handle, serve: impl FnOnce(Client) -> F)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let slot = self.slot.clone();
        let _ = slot.task.set(runtime.spawn(serve(self)).abort_handle());
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.slot.peer
    }

    #[inline]
    pub fn note_read(&self, bytes: usize, now: Time) {
        bump(&self.slot.bytes_read, bytes);
        self.slot.last_active.store(now.0, Relaxed);
    }

    #[inline]
    pub fn note_written(&self, bytes: usize, now: Time) {
        bump(&self.slot.bytes_written, bytes);
        self.slot.last_active.store(now.0, Relaxed);
    }

    pub fn note_yield(&self) {
        bump(&self.slot.yields, 1);
    }

    /// Says what the connection holds while it waits for its peer or for room: bytes that it has
    /// charged to the clients' account, and bytes of values that it keeps alive.
    #[inline]
    pub fn hold(&self, buffers: usize, values: usize) {
        let slot = &*self.slot;
        let held_before = slot.buffers.load(Relaxed) + slot.values.load(Relaxed) > 0;
        if buffers + values > 0 {
            let moved = slot.bytes_read.load(Relaxed) + slot.bytes_written.load(Relaxed);
            if !held_before || moved - slot.headway_bytes.load(Relaxed) >= HEADWAY {
                slot.headway_bytes.store(moved, Relaxed);
                slot.headway_at.store(self.clients.began.elapsed().as_millis() as u64, Relaxed);
            }
            if is_far_over(&self.clients.memory.clients) {
                self.clients.alarm.notify_one();
            }
        } else if !held_before {
            return;
        }
        slot.buffers.store(buffers, Relaxed);
        slot.values.store(values, Relaxed);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut registry = self.clients.registry.lock();
        registry.open.remove(&self.id);
        self.slot.add_to(&mut registry.base, u64::wrapping_add);
    }
}
