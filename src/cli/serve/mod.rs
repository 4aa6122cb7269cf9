//! Starting the server, reloading it and stopping it.
//!
//! All that can refuse a start happens first, in one thread, where `-d` can still fork and report.

mod extended;
mod flags;
mod listeners;
mod log;
mod node;
mod plan;
mod process;
mod watches;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info};

use super::variable;
use crate::document::values::show_size;
use crate::net::Listener;
use crate::security::Security;
pub use flags::Flags;
use listeners::Listeners;
use log::Log;
use node::{Node, describe_routes};
pub use plan::Plan;
use process::RunFile;

/// Descriptors beyond clients' and origins': listeners, event queues, feeds and the `http` port's clients.
const SPARE_DESCRIPTORS: usize = 512;
/// Threads for file reads and name look-ups. They start on demand and end when idle.
const BLOCKING_THREADS: usize = 32;
/// How long a stop waits for one of those.
const LAST_WAIT: Duration = Duration::from_secs(1);
/// memcached stops on SIGUSR1 too.
const STOP_SIGNALS: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1];

pub fn run(flags: &Flags) -> Result<()> {
    if flags.license {
        return Ok(io::stdout().write_all(include_bytes!("../../../LICENSE"))?);
    }
    let mut log = Log::install(flags.verbose);
    crate::fatal::abort_on_panic();
    let plan = Plan::new(flags, &variable)?;
    let security = plan.security.load()?;
    if !plan.inert.is_empty() {
        info!("accepted, with no effect in Larder: {}", plan.inert.join(", "));
    }
    process::raise_descriptor_limit(descriptors(&plan) as u64, plan.server.max_connections)?;
    if flags.enable_coredumps {
        process::allow_core_files()?;
    }

    // Whoever sees the port open may signal at once. The signal waits until there is a handler.
    let handled: SigSet = STOP_SIGNALS.into_iter().chain([Signal::SIGHUP]).collect();
    handled.thread_block()?;
    watches::verify_at_start(&plan.config.feeds)?;
    let mut listeners = Listeners::bind_tcp(&plan, flags)?;
    process::leave_root(flags.user.as_deref())?;
    listeners.bind_unix(&plan, flags)?;
    if flags.daemon {
        log.flush();
        process::detach(flags.verbose > 0)?;
    }
    log.start_thread()?;
    let _run_files = [
        flags.pidfile.as_ref().and_then(|file| RunFile::write(file, std::process::id())),
        plan.address_file.as_ref().and_then(|file| RunFile::write(file, addresses(&listeners.cache, "\n"))),
    ];

    // Loads, preloads, feeds and HTTP run here. Clients have the server's own workers.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(plan.server.threads.div_ceil(2))
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_name("origin")
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(&plan, listeners, security, handled));
    runtime.shutdown_timeout(LAST_WAIT);
    served
}

fn descriptors(plan: &Plan) -> usize {
    let ports = 1 + usize::from(plan.settings.gateway.is_some());
    let origins: usize = plan.config.backends.iter().map(|backend| backend.limits.max_loads).sum();
    ports * plan.server.max_connections + origins + 8 * plan.server.threads + SPARE_DESCRIPTORS
}

async fn serve(plan: &Plan, listeners: Listeners, security: Security, handled: SigSet) -> Result<()> {
    let listen = |number: Signal| signal(SignalKind::from_raw(number as i32));
    let mut hangups = listen(Signal::SIGHUP)?;
    let mut stops: Vec<_> = STOP_SIGNALS.into_iter().map(listen).try_collect()?;
    handled.thread_unblock()?;

    let greeting = greeting(plan, &listeners);
    let node = Node::start(plan, listeners, security)?;
    info!("{greeting}");
    loop {
        tokio::select! {
            _ = hangups.recv() => match node.reload(plan).await {
                Ok(routes) => info!("reloaded; {routes}"),
                Err(cause) => error!("reload refused, and nothing changed: {cause:#}"),
            },
            _ = futures_util::future::select_all(stops.iter_mut().map(|stop| Box::pin(stop.recv()))) => break,
            () = node.server.shutdown_requested() => break,
        }
    }
    node.server.stop();
    info!("stopped");
    Ok(())
}

fn greeting(plan: &Plan, listeners: &Listeners) -> String {
    let web = [("http", &listeners.http), ("gateway", &listeners.gateway)].into_iter();
    let web = web.filter(|(_, bound)| !bound.is_empty());
    format!(
        "larder {} listening on {}{}{}; {}, {}; {}",
        env!("CARGO_PKG_VERSION"),
        addresses(&listeners.cache, ", "),
        if plan.security.tls.is_some() { " with TLS" } else { "" },
        web.map(|(name, bound)| format!("; {name} on {}", addresses(bound, ", "))).join(""),
        show_size(plan.store.memory),
        plan.store.policy.name(),
        describe_routes(&plan.config),
    )
}

fn addresses(listeners: &[Listener], separator: &str) -> String {
    listeners.iter().map(Listener::address).join(separator)
}
