//! Every open connection: their number, their traffic, and closing those that do harm.
//!
//! A connection that has to wait says how much memory it is holding. When clients together hold
//! more than their share, the ones that have made no headway for longest are closed. One that waits
//! for its turn to be read is not to blame, and goes only when nothing else keeps the memory bound.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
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
/// The same when waiting that long would break the memory bound.
const SHORT_GRACE: Duration = Duration::from_millis(30);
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

/// What a connection that holds memory is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    ForPeer,
    ForTurn,
    /// For its peer, in memory that its turn has promised. It answers for that itself.
    WithTurn,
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
    /// A [`Waiting`].
    waiting: AtomicU8,
    /// Milliseconds since the registry began, and the bytes moved, at the last headway.
    headway_at: AtomicU64,
    headway_bytes: AtomicU64,
}

impl Slot {
    #[inline]
    fn is(&self, waiting: Waiting) -> bool {
        self.waiting.load(Relaxed) == waiting as u8
    }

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

impl Registry {
    fn note_stall_kick(&mut self) {
        self.base.stall_kicks += 1;
        if self.complained.is_none_or(|when| when.elapsed() > COMPLAIN_EVERY) {
            self.complained = Some(Instant::now());
            warn!(
                "closing connections that hold memory while they neither read their replies nor finish their commands"
            );
        }
    }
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
            waiting: (Waiting::ForPeer as u8).into(),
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

    fn millis(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    fn stalled_for(&self, slot: &Slot) -> Duration {
        Duration::from_millis(self.millis().saturating_sub(slot.headway_at.load(Relaxed)))
    }

    /// Closes the longest stalled of those that hold `account`'s memory, until it has room again.
    /// Past the `brink`, waiting out the grace would break the memory bound.
    fn shed(&self, account: &Account, brink: usize, held_by: fn(&Slot) -> usize) {
        let mut held = account.held();
        if held <= account.share() {
            return;
        }
        // The less a connection is to blame, the more must be held before it is closed.
        let past_brink = held > brink;
        let spared_below = |slot: &Slot| match self.stalled_for(slot) {
            _ if slot.closing.load(Relaxed) => 0,
            _ if slot.is(Waiting::WithTurn) => usize::MAX,
            stalled if slot.is(Waiting::ForPeer) && stalled > GRACE => account.share() * 3 / 4,
            stalled if slot.is(Waiting::ForPeer) && stalled > SHORT_GRACE && past_brink => {
                brink - account.overdraft() / 2
            }
            _ => brink,
        };
        let registry = &mut *self.registry.lock();
        let holders = registry.open.values().filter(|slot| held_by(slot) > 0);
        let mut holders: Vec<_> =
            holders.map(|slot| (spared_below(slot), slot.headway_at.load(Relaxed), slot.clone())).collect();
        holders.sort_unstable_by_key(|&(spared_below, since, _)| (spared_below, since));
        for (spared_below, _, slot) in holders {
            if held <= spared_below {
                break;
            }
            held = held.saturating_sub(held_by(&slot));
            if slot.close() {
                registry.note_stall_kick();
            }
        }
    }

    #[inline]
    fn buffers_brink(&self) -> usize {
        let Memory { clients, turns, .. } = &*self.memory;
        clients.share() + clients.overdraft() + turns.promised()
    }
}

async fn patrol(clients: Weak<Clients>, alarm: Arc<Notify>, idle_timeout: Option<Duration>) {
    let mut checked = Instant::now();
    loop {
        let _ = tokio::time::timeout(PATROL_EVERY, alarm.notified()).await;
        let Some(clients) = clients.upgrade() else { return };
        let Memory { clients: buffers, orphans, .. } = &*clients.memory;
        clients.shed(buffers, clients.buffers_brink(), |slot| slot.buffers.load(Relaxed));
        clients.shed(orphans, orphans.share() + orphans.overdraft(), |slot| slot.values.load(Relaxed));
        clients.memory.tidy();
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

    pub fn stalled_for(&self) -> Duration {
        self.clients.stalled_for(&self.slot)
    }

    /// Counts a connection that is closing itself for having stalled.
    pub fn note_stall_kick(&self) {
        self.clients.registry.lock().note_stall_kick();
    }

    /// Says what the connection holds while it waits for its peer: bytes that it has charged to
    /// the clients' account, and bytes of values that it keeps alive.
    #[inline]
    pub fn hold(&self, buffers: usize, values: usize) {
        self.hold_while(Waiting::ForPeer, buffers, values);
    }

    #[inline]
    pub fn hold_while(&self, waiting: Waiting, buffers: usize, values: usize) {
        let slot = &*self.slot;
        let held_before = slot.buffers.load(Relaxed) + slot.values.load(Relaxed) > 0;
        if buffers + values > 0 {
            let moved = slot.bytes_read.load(Relaxed) + slot.bytes_written.load(Relaxed);
            if !held_before || !slot.is(waiting) || moved - slot.headway_bytes.load(Relaxed) >= HEADWAY {
                slot.headway_bytes.store(moved, Relaxed);
                slot.headway_at.store(self.clients.millis(), Relaxed);
                slot.waiting.store(waiting as u8, Relaxed);
            }
            if self.clients.memory.clients.held() > self.clients.buffers_brink() {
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
