//! The memcached port: worker threads, and the connections that they serve.
//!
//! Each worker is a single-threaded runtime, and a connection stays on one. A hit is parsed,
//! looked up and encoded without an `await`, an allocation or a shared counter.

mod auth;
mod connection;
mod control;
mod input;
mod listing;
mod lookahead;
mod options;
mod prefixes;
mod session;
mod stats;
mod turn;
mod waits;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::{io, thread};

use arc_swap::ArcSwap;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::debug;

use self::connection::Connection;
pub use self::options::*;
use self::prefixes::Prefixes;
use crate::cache::Cache;
use crate::clock::Time;
use crate::net::{Accepted, Acceptor, Client, Clients, Endpoint, Listener, accept_tls};
use crate::security::Security;

/// Connections woken at once. Many more would leave the processor's cache during a lookahead.
const EVENTS_PER_POLL: usize = 64;
/// A lone request runs its task three times.
const TASKS_PER_POLL: u32 = 4 * EVENTS_PER_POLL as u32;
const TOO_MANY: &[u8] = b"ERROR Too many open connections\r\n";

/// What every connection can see.
struct Context {
    cache: Arc<Cache>,
    options: ServerOptions,
    clients: Arc<Clients>,
    security: ArcSwap<Security>,
    /// Each listener, by its descriptor.
    endpoints: Vec<(RawFd, Endpoint)>,
    backlog: u32,
    verbosity: AtomicU32,
    auth: auth::Counters,
    prefixes: Prefixes,
    shutdown: Notify,
}

/// Dropping it stops the listeners and the workers.
pub struct Server {
    context: Arc<Context>,
    _acceptors: JoinSet<()>,
    running: watch::Sender<()>,
    workers: Vec<thread::JoinHandle<()>>,
}

impl Server {
    /// Call this inside a runtime, which will accept the connections.
    pub fn start(
        cache: Arc<Cache>,
        options: ServerOptions,
        listeners: Vec<Listener>,
        security: Security,
    ) -> io::Result<Server> {
        let context = Arc::new(Context {
            clients: Clients::start(cache.memory().clone(), options.max_connections, options.idle_timeout),
            security: ArcSwap::from_pointee(security),
            endpoints: listeners
                .iter()
                .map(|listener| (listener.descriptor(), listener.address().clone()))
                .collect(),
            backlog: listeners.first().map_or(0, Listener::backlog),
            verbosity: AtomicU32::new(options.verbosity.into()),
            auth: Default::default(),
            prefixes: Prefixes::new(options.prefix_delimiter),
            shutdown: Notify::new(),
            cache,
            options,
        });
        let (running, mut handles, mut workers) = (watch::Sender::new(()), Vec::new(), Vec::new());
        for number in 0..context.options.threads {
            let runtime = runtime::Builder::new_current_thread()
                .enable_all()
                .max_io_events_per_tick(EVENTS_PER_POLL)
                .event_interval(TASKS_PER_POLL)
                .build()?;
            let mut running = running.subscribe();
            handles.push(runtime.handle().clone());
            let work = move || _ = runtime.block_on(running.changed());
            workers.push(thread::Builder::new().name(format!("worker-{number}")).spawn(work)?);
        }
        let mut acceptors = JoinSet::new();
        for listener in listeners {
            let tls = listener.uses_tls();
            acceptors.spawn(accept(
                listener.into_acceptor(context.clients.clone())?,
                tls,
                context.clone(),
                handles.clone(),
            ));
        }
        Ok(Server { context, _acceptors: acceptors, running, workers })
    }

    /// For connections that are made, or that authenticate, from now on.
    pub fn set_security(&self, security: Security) {
        self.context.security.store(Arc::new(security));
    }

    pub fn clients(&self) -> &Arc<Clients> {
        &self.context.clients
    }

    /// Resolves when a client sends `shutdown`, which `-A` allows.
    pub async fn shutdown_requested(&self) {
        self.context.shutdown.notified().await;
    }

    /// Closes every connection, and waits for the workers to end.
    pub fn stop(self) {
        drop(self.running);
        self.workers.into_iter().for_each(|worker| _ = worker.join());
    }
}

async fn accept(mut acceptor: Acceptor, tls: bool, context: Arc<Context>, workers: Vec<Handle>) {
    for worker in workers.iter().cycle() {
        let (accepted, client) = acceptor.accept(if tls { &[] } else { TOO_MANY }).await;
        let context = context.clone();
        client.spawn(worker, |client| async move {
            let peer = client.peer();
            if let Err(error) = serve(accepted, tls, client, context).await {
                debug!(
                    "connection{} ended: {error}",
                    peer.map(|peer| format!(" from {peer}")).unwrap_or_default()
                );
            }
        });
    }
}

async fn serve(accepted: Accepted, tls: bool, client: Client, context: Arc<Context>) -> io::Result<()> {
    let mut transport = accepted.into_transport()?;
    if tls {
        let config = context.security.load().tls.clone();
        let config = config.ok_or_else(|| io::Error::other("TLS has no certificate"))?;
        // Sessions are paid for with items.
        context.cache.store().make_room(0, Time::now());
        // Boxed, or the handshake's state would stay in the task of every plain connection.
        transport = Box::pin(accept_tls(transport, config, &client, context.cache.memory())).await?;
    }
    Connection::new(transport, client, context).serve().await
}
