//! What every connection can see.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::ServerOptions;
use super::prefixes::Prefixes;
use crate::cache::Cache;
use crate::clock::Time;
use crate::memory::{Claimant, Order};
use crate::net::{Clients, Endpoint, Listener};
use crate::security::Security;

pub struct Context {
    pub cache: Arc<Cache>,
    pub options: ServerOptions,
    pub clients: Arc<Clients>,
    /// Reserves room for uploads, long lines and long TLS handshakes.
    pub claimant: Claimant,
    /// The same, for connections whose last upload arrived whole. An upload that waits is unread, so
    /// nothing else tells it from a crowd that will stall.
    pub regulars: Claimant,
    pub security: ArcSwap<Security>,
    /// Each listener, by its descriptor.
    pub endpoints: Vec<(RawFd, Endpoint)>,
    pub backlog: u32,
    pub verbosity: AtomicU32,
    pub auth: Logins,
    pub prefixes: Prefixes,
    pub shutdown: Notify,
}

#[derive(Default)]
pub struct Logins {
    pub attempts: AtomicU64,
    pub failures: AtomicU64,
}

impl Context {
    pub fn new(
        cache: Arc<Cache>,
        options: ServerOptions,
        listeners: &[Listener],
        security: Security,
    ) -> Context {
        Context {
            clients: Clients::new(options.max_connections),
            claimant: Claimant::new(&cache.memory().clients, Order::BothEnds),
            regulars: Claimant::new(&cache.memory().clients, Order::BothEnds),
            security: ArcSwap::from_pointee(security),
            endpoints: listeners
                .iter()
                .map(|listener| (listener.descriptor(), listener.address().clone()))
                .collect(),
            backlog: listeners.first().map_or(0, Listener::backlog),
            verbosity: AtomicU32::new(options.verbosity.into()),
            auth: Logins::default(),
            prefixes: Prefixes::new(options.prefix_delimiter),
            shutdown: Notify::new(),
            cache,
            options,
        }
    }

    /// Evicts items to pay for what has just been charged.
    pub fn make_room(&self) {
        self.cache.store().make_room_in_flight(Time::now());
    }
}
