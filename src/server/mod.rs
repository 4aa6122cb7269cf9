//! The memcached port.
//!
//! A `session` turns one client's bytes into replies, and does no I/O. A `worker` is a thread that
//! moves the bytes for many sessions. A hit is parsed, looked up and encoded without an `await` or an
//! allocation.

mod context;
mod options;
mod prefixes;
mod session;
mod worker;

use std::sync::Arc;
use std::{io, thread};

use tokio::runtime::{self, Handle};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::context::Context;
pub use self::options::*;
#[cfg(feature = "fuzzing")]
pub use self::session::driver::assert_cuts_do_not_matter;
use self::worker::{Inbox, Worker};
use crate::cache::Cache;
use crate::memory::Charge;
use crate::net::{Accepted, Acceptor, Client, Clients, Listener, Stream, accept_tls};
use crate::security::Security;

const TOO_MANY: &[u8] = b"ERROR Too many open connections\r\n";
/// The memory bound has room outside `-m` for this many workers. Each further one is paid for with items.
const FREE_WORKERS: usize = 8;
/// A worker's stack, runtime and buffers.
const WORKER_BYTES: usize = 128 << 10;

/// Dropping it stops the listeners and the workers.
pub struct Server {
    context: Arc<Context>,
    _acceptors: JoinSet<()>,
    _extra_workers: Charge,
    running: watch::Sender<()>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Server {
    /// Call this inside a runtime, which will accept the connections.
    pub fn start(
        cache: Arc<Cache>,
        options: ServerOptions,
        listeners: Vec<Listener>,
        security: Security,
    ) -> io::Result<Server> {
        let context = Arc::new(Context::new(cache, options, &listeners, security));
        let (running, mut workers, mut threads) = (watch::Sender::new(()), Vec::new(), Vec::new());
        for number in 0..context.options.threads {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            workers.push((runtime.handle().clone(), Worker::spawn(context.clone(), runtime.handle())));
            let mut running = running.subscribe();
            let work = move || _ = runtime.block_on(running.changed());
            threads.push(thread::Builder::new().name(format!("worker-{number}")).spawn(work)?);
        }
        let mut acceptors = JoinSet::new();
        for listener in listeners {
            let tls = listener.uses_tls();
            let acceptor = listener.into_acceptor(context.clients.clone())?;
            acceptors.spawn(accept(acceptor, tls, context.clone(), workers.clone()));
        }
        let extra_workers =
            context.cache.memory().overhead.charge(threads.len().saturating_sub(FREE_WORKERS) * WORKER_BYTES);
        Ok(Server { context, _acceptors: acceptors, _extra_workers: extra_workers, running, threads })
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
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

async fn accept(
    mut acceptor: Acceptor,
    tls: bool,
    context: Arc<Context>,
    workers: Vec<(Handle, Arc<Inbox>)>,
) {
    for (runtime, inbox) in workers.iter().cycle() {
        let (accepted, client) = acceptor.accept(if tls { &[] } else { TOO_MANY }).await;
        let (context, inbox) = (context.clone(), inbox.clone());
        runtime.spawn(async move {
            match open(accepted, tls, &client, &context).await {
                Ok(stream) => inbox.admit(stream, client),
                Err(error) => client.note_error(&error),
            }
        });
    }
}

async fn open(accepted: Accepted, tls: bool, client: &Client, context: &Context) -> io::Result<Stream> {
    let socket = accepted.register()?;
    if !tls {
        return Ok(Stream::Plain(socket));
    }
    let config = context.security.load().tls.clone();
    let config = config.ok_or_else(|| io::Error::other("TLS has no certificate"))?;
    accept_tls(socket, config, client, (context.cache.memory(), &context.claimant), || context.make_room())
        .await
}
