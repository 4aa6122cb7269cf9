//! `stats` and its groups. Monitors expect slab classes, so every item is shown as one of class 1.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::Itertools;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeVal;

use super::listing::{Format, Listing, escaped};
use crate::cache::{FamilyReport, ReportedName};
use crate::clock::{Time, unix_time};
use crate::command::{MAX_KEY, number};
use crate::net::Endpoint;
use crate::protocol::binary::Status;
use crate::protocol::{MEMCACHED_VERSION, Output, Refusal, Style, Words, reply};
use crate::security::Auth;
use crate::server::{Context, Protocols};
use crate::store::Policy;

const UNKNOWN_GROUP: Refusal = Refusal { status: Status::NotFound, ..Refusal::UNKNOWN };
/// Clients walk the classes upwards until this one is refused.
const CLASSES: u32 = 64;

type Stat<'a> = dyn FnMut(&str, &dyn Display) + 'a;

/// Writes the reply, or returns the listing that will.
pub fn answer(
    context: &Context,
    mut words: Words<'_>,
    style: &Style<'_>,
    out: &mut Output,
    now: Time,
) -> Result<Option<Box<Listing>>, Refusal> {
    let stat: &mut Stat<'_> = &mut |name, value| reply::stat(out, style, name, value);
    let mut ending = "END";
    match words.next().unwrap_or_default() {
        b"" => general(context, stat, now),
        b"settings" => settings(context, stat),
        b"items" => items(context, stat),
        b"slabs" => slabs(context, stat),
        b"conns" => conns(context, stat),
        b"sizes" if context.options.track_sizes => return Ok(Some(Listing::of_sizes(style))),
        b"detail" => return detail(context, words, style, out).map(|()| None),
        b"sizes" => stat("sizes_status", &"disabled"),
        b"routes" => routes(context, stat),
        b"sizing" => sizing(context, stat),
        b"families" if !context.options.dump_enabled => {
            return Err(Refusal::new("CLIENT_ERROR stats families not allowed"));
        }
        b"families" => return Ok(Some(Listing::of_families(context.cache.contents(Duration::ZERO), style))),
        b"hotkeys" if !context.options.dump_enabled => {
            return Err(Refusal::new("CLIENT_ERROR stats hotkeys not allowed"));
        }
        b"hotkeys" => context
            .cache
            .hot_keys()
            .hottest(now)
            .iter()
            .for_each(|(key, reads)| stat(&escaped(key).to_string(), reads)),
        b"explain" => {
            explain(
                context,
                words.next().filter(|key| key.len() <= MAX_KEY).ok_or(Refusal::BAD_FORMAT)?,
                style,
                out,
            );
            return Ok(None);
        }
        b"reset" => {
            context.cache.reset_counters();
            context.clients.reset_traffic();
            context.prefixes.reset();
            [&context.auth.attempts, &context.auth.failures]
                .iter()
                .for_each(|counter| counter.store(0, Relaxed));
            ending = "RESET";
        }
        b"cachedump" if reply::is_text(style) => return cachedump(context, words, style).map(Some),
        _ => return Err(UNKNOWN_GROUP),
    }
    reply::done(out, style, ending, "");
    Ok(None)
}

pub fn explain(context: &Context, key: &[u8], style: &Style<'_>, out: &mut Output) {
    context.cache.explain(key).iter().for_each(|(name, value)| reply::stat(out, style, name, value));
    reply::done(out, style, "END", "");
}

fn detail(context: &Context, words: Words<'_>, style: &Style<'_>, out: &mut Output) -> Result<(), Refusal> {
    let refused = |text| Err(Refusal { text, ..UNKNOWN_GROUP });
    match words.rest() {
        _ if !context.options.dump_enabled => return refused("CLIENT_ERROR stats detail not allowed"),
        b"dump" if reply::is_text(style) => reply::done(out, style, &(context.prefixes.dump() + "END"), ""),
        b"dump" => {
            reply::stat(out, style, "detailed", &(context.prefixes.dump() + "END\r\n"));
            reply::done(out, style, "", "");
        }
        switch @ (b"on" | b"off") => {
            context.prefixes.turn(switch == b"on");
            reply::done(out, style, "OK", "");
        }
        _ => return refused("CLIENT_ERROR usage: stats detail on|off|dump"),
    }
    Ok(())
}

fn cachedump(context: &Context, words: Words<'_>, style: &Style<'_>) -> Result<Box<Listing>, Refusal> {
    if !context.options.dump_enabled {
        return Err(Refusal::new("CLIENT_ERROR stats cachedump not allowed"));
    }
    let numbers = words.map(number::<u32>).next_tuple();
    let (class, limit) = numbers.ok_or(Refusal::new("CLIENT_ERROR bad command line"))?;
    let limit = match class.zip(limit).ok_or(Refusal::BAD_FORMAT)? {
        (CLASSES.., _) => return Err(Refusal::new("CLIENT_ERROR Illegal slab id")),
        (1, 0) => usize::MAX,
        (1, limit) => limit as usize,
        _ => 0,
    };
    Ok(Listing::of_store(Format::Cachedump, b"", limit, style))
}

fn general(context: &Context, stat: &mut Stat<'_>, now: Time) {
    let (cache, traffic) = (&context.cache, context.clients.traffic());
    let (totals, memory) = (cache.totals(), cache.memory());
    let counters = &totals.counters;
    let seconds = |time: TimeVal| format!("{}.{:06}", time.tv_sec(), time.tv_usec());
    stat("pid", &std::process::id());
    stat("uptime", &now.seconds());
    stat("time", &unix_time().as_secs());
    stat("version", &MEMCACHED_VERSION);
    stat("larder_version", &env!("CARGO_PKG_VERSION"));
    stat("pointer_size", &usize::BITS);
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        stat("rusage_user", &seconds(usage.user_time()));
        stat("rusage_system", &seconds(usage.system_time()));
    }
    let figures = [
        ("ready", cache.is_ready().into()),
        ("threads", context.options.threads as u64),
        ("max_connections", context.options.max_connections as u64),
        ("curr_connections", traffic.curr_connections),
        ("total_connections", traffic.total_connections),
        ("rejected_connections", traffic.rejected_connections),
        ("connection_structures", traffic.curr_connections),
        // This very connection shows it.
        ("accepting_conns", 1),
        ("listen_disabled_num", traffic.listen_disabled_num),
        ("time_in_listen_disabled_us", traffic.time_in_listen_disabled.as_micros() as u64),
        ("conn_yields", traffic.conn_yields),
        ("idle_kicks", traffic.idle_kicks),
        ("stall_kicks", traffic.stall_kicks),
        ("auth_cmds", context.auth.attempts.load(Relaxed)),
        ("auth_errors", context.auth.failures.load(Relaxed)),
        ("bytes_read", traffic.bytes_read),
        ("bytes_written", traffic.bytes_written),
        ("limit_maxbytes", memory.limit() as u64),
        ("memory_used", memory.used() as u64),
        ("bytes", totals.bytes),
        ("dead_bytes", totals.dead_bytes),
        ("compressed_items", totals.compressed_items),
        ("compression_saved_bytes", totals.compression_saved_bytes),
        ("hash_bytes", totals.index_bytes),
        ("load_bytes", memory.loads.held() as u64),
        ("client_bytes", memory.clients.held() as u64),
        ("curr_items", totals.items),
        // A reader never keeps an item from being evicted.
        ("lrutail_reflocked", 0),
        ("cmd_get", counters.get_hits + counters.get_misses),
        ("cmd_touch", counters.touch_hits + counters.touch_misses),
    ];
    figures.into_iter().chain(counters.entries()).for_each(|(name, value)| stat(name, &value));
}

fn settings(context: &Context, stat: &mut Stat<'_>) {
    let (options, store, security) =
        (&context.options, context.cache.store().options(), context.security.load());
    let yes_no = |yes| if yes { "yes" } else { "no" };
    let tcp = || {
        context
            .endpoints
            .iter()
            .filter_map(|(_, endpoint)| if let Endpoint::Tcp(at) = endpoint { Some(at) } else { None })
    };
    let unix = context.endpoints.iter().find_map(|(_, endpoint)| match endpoint {
        Endpoint::Unix { path, mode } => Some((path.display().to_string(), mode)),
        Endpoint::Tcp(_) => None,
    });
    let (socket, mode) = unix.unwrap_or(("NULL".into(), &0o700));
    let addresses =
        if tcp().next().is_some() { tcp().map(SocketAddr::ip).unique().join(",") } else { "NULL".into() };
    let protocol = match options.protocols {
        Protocols::Auto => "auto-negotiate",
        Protocols::Text => "ascii",
        Protocols::Binary => "binary",
    };
    stat("maxbytes", &context.cache.memory().limit());
    stat("maxconns", &options.max_connections);
    stat("tcpport", &tcp().next().map_or(0, SocketAddr::port));
    stat("udpport", &0);
    stat("inter", &addresses);
    stat("verbosity", &context.verbosity.load(Relaxed));
    stat("evictions", &if store.policy == Policy::Ttl { "off" } else { "on" });
    stat("eviction_policy", &store.policy.name());
    stat("compress", &yes_no(store.compress));
    for route in context.cache.route_reports() {
        if let Some(compress) = route.compress {
            stat(&format!("{}:compress", escaped(route.name.as_bytes())), &yes_no(compress));
        }
    }
    stat("domain_socket", &socket);
    stat("umask", &format_args!("{mode:o}"));
    stat("shutdown_command", &yes_no(options.shutdown_enabled));
    stat("num_threads", &options.threads);
    stat("cas_enabled", &yes_no(store.cas_enabled));
    stat("tcp_backlog", &context.backlog);
    stat("binding_protocol", &protocol);
    stat("auth_enabled_sasl", &yes_no(matches!(security.auth, Auth::Sasl(_))));
    stat("auth_enabled_ascii", &yes_no(matches!(security.auth, Auth::Text(_))));
    stat("ssl_enabled", &yes_no(security.tls.is_some()));
    stat("item_size_max", &store.max_item);
    stat("maxconns_fast", &"yes");
    stat("lru_crawler", &yes_no(store.sweep));
    stat("flush_enabled", &yes_no(options.flush_enabled));
    stat("dump_enabled", &yes_no(options.dump_enabled));
    stat("idle_timeout", &options.idle_timeout.unwrap_or_default().as_secs());
    stat("busy_poll_us", &options.busy_poll.as_micros());
    stat("detail_enabled", &yes_no(context.prefixes.are_counted()));
    stat("track_sizes", &yes_no(options.track_sizes));
    stat("client_flags_size", &size_of::<u32>());
}

fn items(context: &Context, stat: &mut Stat<'_>) {
    let totals = context.cache.totals();
    let counters = &totals.counters;
    let figures = [
        ("number", totals.items),
        ("age", totals.oldest_idle_seconds.into()),
        ("mem_requested", totals.bytes),
        ("evicted", counters.evictions),
        ("evicted_nonzero", counters.evicted_nonzero),
        ("evicted_unfetched", counters.evicted_unfetched),
        ("evicted_active", counters.evicted_active),
        ("outofmemory", counters.store_no_memory),
        ("reclaimed", counters.reclaimed),
        ("expired_unfetched", counters.expired_unfetched),
        ("moves_to_warm", counters.moves_to_warm),
        ("moves_within_lru", counters.moves_within_lru),
    ];
    figures
        .iter()
        .filter(|_| totals.items > 0)
        .for_each(|(name, value)| stat(&format!("items:1:{name}"), value));
}

fn slabs(context: &Context, stat: &mut Stat<'_>) {
    let totals = context.cache.totals();
    if let Some(mean_size) = totals.bytes.checked_div(totals.items) {
        let shown = [
            "get_hits",
            "cmd_set",
            "delete_hits",
            "incr_hits",
            "decr_hits",
            "cas_hits",
            "cas_badval",
            "touch_hits",
        ];
        let counters = totals.counters.entries().filter(|(name, _)| shown.contains(name));
        // Memory in memcached's units: a chunk is an item of the mean size, and a page is 1 MiB.
        let memory = context.cache.memory();
        let free = memory.limit().saturating_sub(memory.used()) as u64 / mean_size;
        let chunks = [
            ("chunk_size", mean_size),
            ("total_pages", memory.items.held().div_ceil(1 << 20) as u64),
            ("total_chunks", totals.items + free),
            ("used_chunks", totals.items),
            ("free_chunks", free),
        ];
        chunks.into_iter().chain(counters).for_each(|(name, value)| stat(&format!("1:{name}"), &value));
    }
    stat("active_slabs", &u8::from(totals.items > 0));
    stat("total_malloced", &context.cache.memory().items.held());
}

fn conns(context: &Context, stat: &mut Stat<'_>) {
    let name = |endpoint: &Endpoint| match endpoint {
        Endpoint::Tcp(at) => format!("{}:{at}", if at.is_ipv6() { "tcp6" } else { "tcp" }),
        Endpoint::Unix { .. } => format!("unix:{endpoint}"),
    };
    for (descriptor, endpoint) in &context.endpoints {
        stat(&format!("{descriptor}:addr"), &name(endpoint));
        stat(&format!("{descriptor}:state"), &"conn_listening");
    }
    for client in context.clients.reports() {
        let mut field =
            |field: &str, value: &dyn Display| stat(&format!("{}:{field}", client.descriptor), value);
        field("addr", &name(client.peer.map(Endpoint::Tcp).as_ref().unwrap_or(&client.listener)));
        field("listen_addr", &name(&client.listener));
        field("state", &if client.holds_buffers { "conn_nread" } else { "conn_waiting" });
        field("secs_since_last_cmd", &client.idle.as_secs());
    }
}

fn routes(context: &Context, stat: &mut Stat<'_>) {
    for route in context.cache.route_reports() {
        let name = escaped(route.name.as_bytes()).to_string();
        let mut field = |field: &str, value: &dyn Display| stat(&format!("{name}:{field}"), value);
        route.backend.iter().for_each(|backend| field("backend", &escaped(backend.as_bytes())));
        field("state", &route.health.name());
        if let Some(reason) = route.health.reason() {
            field("reason", &reason.replace(char::is_control, " "));
        }
        let figures = [
            ("hits", route.hits),
            ("misses", route.misses),
            ("items", route.items),
            ("bytes", route.bytes),
            ("evictions", route.evictions),
        ];
        figures.iter().for_each(|(name, value)| field(name, value));
        let of_loads = [
            ("stale_hits", route.stale_hits),
            ("loads", route.loads),
            ("origin_requests", route.origin_requests),
            ("coalesced", route.coalesced),
            ("absent", route.absent),
            ("unchanged", route.unchanged),
            ("errors", route.errors),
            ("late", route.late),
            ("latency_mean_us", route.latency.mean().as_micros() as u64),
            ("latency_p50_us", route.latency.quantile(0.5).as_micros() as u64),
            ("latency_p99_us", route.latency.quantile(0.99).as_micros() as u64),
            ("prefetch_issued", route.prefetch_issued),
            ("prefetch_used", route.prefetch_used),
            ("prefetch_dropped", route.prefetch_dropped),
            ("prefetch_malformed", route.prefetch_malformed),
            ("breaker_open", route.breaker_open.into()),
        ];
        of_loads.iter().filter(|_| route.backend.is_some()).for_each(|(name, value)| field(name, value));
        if let Some(preload) = &route.preload {
            field("preload_state", &preload.state.name());
            field("preload_keys", &preload.keys);
            field("preload_passes", &preload.passes);
            field("preload_ms", &preload.took.as_millis());
        }
        if let Some(feed) = &route.feed {
            field("feed_state", &feed.state.name());
            field("feed_lag_ms", &feed.lag.as_millis());
            field("feed_invalidations", &feed.invalidations);
            field("feed_purges", &feed.purges);
        }
    }
}

fn sizing(context: &Context, stat: &mut Stat<'_>) {
    for (multiple, hit_ratio) in context.cache.store().sizing().into_iter().flatten() {
        stat(&format!("{multiple}x"), &format_args!("{hit_ratio:.4}"));
    }
}

pub fn families(contents: &[FamilyReport], stat: &mut Stat<'_>) {
    for FamilyReport { name, figures } in contents {
        let (kind, name) = match name {
            ReportedName::Route(name) => ("route", escaped(name.as_bytes()).to_string()),
            ReportedName::Shape(shape) => ("shape", escaped(shape).to_string()),
        };
        let mut field = |field: &str, value: &dyn Display| stat(&format!("{name}:{field}"), value);
        field("kind", &kind);
        field("items", &figures.items);
        field("bytes", &figures.bytes);
        figures.hit_ratio.iter().for_each(|ratio| field("hit_ratio", &format_args!("{ratio:.4}")));
        field("saved_bytes", &figures.saved_bytes);
        field("savable_bytes", &figures.savable_bytes);
    }
}
