//! The registry of open connections: their number and their traffic, for `-c` and `stats`.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;
use tracing::{debug, warn};

use super::{Endpoint, Verdict};
use crate::clock::Time;
use crate::throttle::Throttle;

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
    pub holds_buffers: bool,
}

/// What a connection publishes. Only it writes the counters.
struct Slot {
    descriptor: RawFd,
    peer: Option<SocketAddr>,
    listener: Arc<Endpoint>,
    last_active: AtomicU32,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    yields: AtomicU64,
    holds_buffers: AtomicBool,
}

impl Slot {
    fn add_to(&self, traffic: &mut Traffic, combine: fn(u64, u64) -> u64) {
        traffic.bytes_read = combine(traffic.bytes_read, self.bytes_read.load(Relaxed));
        traffic.bytes_written = combine(traffic.bytes_written, self.bytes_written.load(Relaxed));
        traffic.conn_yields = combine(traffic.conn_yields, self.yields.load(Relaxed));
    }
}

#[derive(Default)]
struct Registry {
    open: BTreeMap<u64, Arc<Slot>>,
    next_id: u64,
    /// Counts that the open connections' own are added to.
    base: Traffic,
}

pub struct Clients {
    limit: usize,
    registry: Mutex<Registry>,
    stall_warnings: Throttle,
}

impl Clients {
    pub fn new(limit: usize) -> Arc<Clients> {
        Arc::new(Clients { limit, registry: Mutex::default(), stall_warnings: Throttle::default() })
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
            last_active: Time::now().0.into(),
            bytes_read: 0.into(),
            bytes_written: 0.into(),
            yields: 0.into(),
            holds_buffers: false.into(),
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
            holds_buffers: slot.holds_buffers.load(Relaxed),
        };
        self.registry.lock().open.values().map(report).collect()
    }
}

/// A connection's place in the registry, given up on drop.
pub struct Client {
    clients: Arc<Clients>,
    id: u64,
    slot: Arc<Slot>,
}

/// Cheaper than `fetch_add`, and right as long as there is one writer.
#[inline]
fn bump(counter: &AtomicU64, by: usize) {
    counter.store(counter.load(Relaxed) + by as u64, Relaxed);
}

impl Client {
    /// Logs why a connection ended, at `-v`.
    pub fn note_error(&self, error: &io::Error) {
        let from = self.slot.peer.map(|peer| format!(" from {peer}"));
        debug!("connection{} ended: {error}", from.unwrap_or_default());
    }

    #[inline]
    pub fn note_read(&self, bytes: usize) {
        bump(&self.slot.bytes_read, bytes);
    }

    #[inline]
    pub fn note_written(&self, bytes: usize) {
        bump(&self.slot.bytes_written, bytes);
    }

    #[inline]
    pub fn note_active(&self, now: Time) {
        self.slot.last_active.store(now.0, Relaxed);
    }

    pub fn note_yield(&self) {
        bump(&self.slot.yields, 1);
    }

    #[inline]
    pub fn note_buffers(&self, holds_any: bool) {
        self.slot.holds_buffers.store(holds_any, Relaxed);
    }

    /// Counts a connection that its watchdog has given up on. Returns the error that ends it.
    pub fn close_for(&self, verdict: Verdict) -> io::Error {
        if verdict == Verdict::Idle {
            self.clients.registry.lock().base.idle_kicks += 1;
            return io::Error::other("it was idle for too long");
        }
        self.clients.registry.lock().base.stall_kicks += 1;
        if let Some(more) = self.clients.stall_warnings.admit() {
            warn!("closing connections that hold memory which others need, and move no bytes{more}");
        }
        io::Error::other("it stalled while its memory was wanted")
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut registry = self.clients.registry.lock();
        registry.open.remove(&self.id);
        self.slot.add_to(&mut registry.base, u64::wrapping_add);
    }
}
