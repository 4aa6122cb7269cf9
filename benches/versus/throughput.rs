//! Closed-loop loads: how many keys each server answers per second of its CPU, and per second.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::chart::Bar;
use crate::conversation::{Conversation, Protocol};
use crate::data::{Id, MAX_VALUE};
use crate::load::Load;
use crate::report::{Report, count, median};
use crate::server::{Contender, Contenders, Server, Setup, Transport, each};

const WARM_UP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Mix {
    /// This percentage of `set`s, and the rest `get`s.
    Sets(u8),
    /// `set`s of keys that were never written before.
    NewKeys,
    /// `get`s of this many keys each.
    MultiGet(usize),
    /// A batch of `gets`, then a `cas` for each.
    CheckAndSet,
    Incr,
    /// One command in 32 is a `set` that cuts the value back.
    Append,
}

#[derive(Clone)]
struct Shape {
    setup: Setup,
    protocol: Protocol,
    connections: usize,
    /// Commands in a batch.
    depth: usize,
    keys: Id,
    sizes: RangeInclusive<usize>,
    mix: Mix,
}

const ROOMY: Setup = Setup::with_memory(1024);
const PIPELINE: Shape = Shape {
    setup: ROOMY,
    protocol: Protocol::Text,
    connections: 32,
    depth: 16,
    keys: 1_000_000,
    sizes: 100..=100,
    mix: Mix::Sets(10),
};
const SINGLE: Shape = Shape { connections: 64, depth: 1, ..PIPELINE };
const MULTI_GET: Shape = Shape { depth: 1, mix: Mix::MultiGet(32), ..PIPELINE };
const EVICTING: Shape = Shape { setup: Setup::with_memory(64), mix: Mix::Sets(100), ..PIPELINE };

/// 200 MB of values, which is far more than the processor's cache holds.
const fn large(size: usize, set_percent: u8) -> Shape {
    let keys = (200_000_000 / size) as Id;
    Shape { keys, sizes: size..=size, connections: 16, mix: Mix::Sets(set_percent), ..SINGLE }
}

#[rustfmt::skip]
const MAIN: &[(&str, &str, Shape)] = &[
    ("single", "one request in flight, 64 connections", SINGLE),
    ("pipeline", "pipeline 16, 32 connections", PIPELINE),
    ("multiget", "32 keys a get", MULTI_GET),
    ("evicting", "sets only, pipeline 16, evicting at -m 64", EVICTING),
    ("180kb", "hits of 180 KB, one request in flight", large(180_000, 0)),
];

#[rustfmt::skip]
const LARGE: &[(&str, &str, Shape)] = &[
    ("100kb", "hits of 100 KB", large(100_000, 0)),
    ("400kb", "hits of 400 KB", large(400_000, 0)),
    ("1mb", "hits of 1 MB", large(MAX_VALUE, 0)),
    ("gateway-100kb", "hits of 100 KB, Larder's over HTTP", Shape { setup: PUBLISHED, ..large(100_000, 0) }),
    ("gateway-180kb", "hits of 180 KB, Larder's over HTTP", Shape { setup: PUBLISHED, ..large(180_000, 0) }),
    ("gateway-1mb", "hits of 1 MB, Larder's over HTTP", Shape { setup: PUBLISHED, ..large(MAX_VALUE, 0) }),
    ("100kb-sets", "100 KB, 10% sets", large(100_000, 10)),
    ("180kb-sets", "180 KB, 10% sets", large(180_000, 10)),
    ("1mb-sets", "1 MB, 10% sets", large(MAX_VALUE, 10)),
    ("tight-sets", "180 KB, 10% sets, with little free memory", Shape { setup: Setup::with_memory(256), ..large(180_000, 10) }),
    ("half-sets", "180 KB, 50% sets", large(180_000, 50)),
];

const ROUTED: Setup = Setup { routes: 1, ..ROOMY };
const PUBLISHED: Setup = Setup { gateway: true, ..ROUTED };
const TLS: Setup = Setup { transport: Transport::Tls, ..ROOMY };
const UNIX: Setup = Setup { transport: Transport::Unix, ..ROOMY };
const CROWDED: Setup = Setup { max_connections: 16_000, ..ROOMY };
const HUGE: Setup = Setup::with_memory(6144);

#[rustfmt::skip]
const WIDE: &[(&str, &str, Shape)] = &[
    ("meta", "mg and ms", Shape { protocol: Protocol::Meta, ..PIPELINE }),
    ("binary", "binary protocol", Shape { protocol: Protocol::Binary, ..PIPELINE }),
    ("cas", "gets, then cas", Shape { mix: Mix::CheckAndSet, ..PIPELINE }),
    ("incr", "incr, 100,000 counters", Shape { mix: Mix::Incr, keys: 100_000, ..PIPELINE }),
    ("append", "about 30 appends of 100 B to each value", Shape { mix: Mix::Append, keys: 2_000, ..PIPELINE }),
    ("hot-key", "one key", Shape { keys: 1, ..PIPELINE }),
    ("routed", "every key on a route", Shape { setup: ROUTED, ..PIPELINE }),
    ("routed-multiget", "the same, 32 keys a get", Shape { setup: ROUTED, ..MULTI_GET }),
    ("unrouted-sets", "sets only, no routes", Shape { mix: Mix::Sets(100), ..PIPELINE }),
    ("1000-routes", "sets only, 1,000 routes", Shape { setup: Setup { routes: 1000, ..ROOMY }, mix: Mix::Sets(100), ..PIPELINE }),
    ("resize", "50% sets, each 20 to 300 B", Shape { mix: Mix::Sets(50), sizes: 20..=300, ..PIPELINE }),
    ("new-keys", "sets of new keys only, -m 64", Shape { mix: Mix::NewKeys, ..EVICTING }),
    ("4kb", "4 KB values", Shape { keys: 100_000, sizes: 4_000..=4_000, ..PIPELINE }),
    ("tls", "TLS", Shape { setup: TLS, ..PIPELINE }),
    ("tls-single", "TLS, one request in flight", Shape { setup: TLS, ..SINGLE }),
    ("unix", "Unix socket", Shape { setup: UNIX, ..PIPELINE }),
    ("unix-single", "Unix socket, one request in flight", Shape { setup: UNIX, ..SINGLE }),
    ("connections", "10,000 connections, one request in flight", Shape { setup: CROWDED, connections: 10_000, ..SINGLE }),
    ("threads-2", "-t 2", Shape { setup: Setup { threads: 2, ..ROOMY }, ..PIPELINE }),
    ("threads-4", "-t 4", Shape { setup: Setup { threads: 4, ..ROOMY }, ..PIPELINE }),
];

const SCALE: &[(&str, &str, Shape)] = &[
    ("2m", "2 million items", Shape { setup: HUGE, keys: 2_000_000, ..PIPELINE }),
    ("20m", "20 million items", Shape { setup: HUGE, keys: 20_000_000, ..PIPELINE }),
];

/// What one timed turn came to.
struct Turn {
    keys: f64,
    seconds: f64,
    cpu_seconds: f64,
}

/// A filled server, with the state of its load from turn to turn.
struct Runner<'a> {
    name: &'static str,
    shape: &'a Shape,
    server: Server,
    random: Rng,
    next_new_key: Id,
    turns: Vec<Turn>,
}

impl<'a> Runner<'a> {
    fn prepare(contender: &Contender, shape: &'a Shape) -> Result<Self> {
        let server = contender.start(Setup { expected_items: shape.keys, ..shape.setup })?;
        if let Mix::Incr = shape.mix {
            server.bulk_load(shape.sizes.clone())?.for_each(0..shape.keys, Conversation::set_counter)?;
        } else {
            server.fill(0..shape.keys, shape.sizes.clone(), 0)?;
        }
        server.rest()?;
        server.pause()?;
        let (name, random) = (contender.name, Rng::with_seed(3));
        Ok(Runner { name, shape, server, random, next_new_key: shape.keys, turns: Vec::new() })
    }

    fn write_batch(&mut self, conversation: &mut Conversation) {
        let Runner { shape, random, .. } = self;
        for _ in 0..shape.depth {
            let (id, size) = (random.u32(..shape.keys), random.usize(shape.sizes.clone()));
            match shape.mix {
                Mix::Sets(percent) if random.u8(..100) < percent => conversation.set(id, size, 0),
                Mix::Sets(_) => conversation.get(id),
                Mix::NewKeys => {
                    conversation.set(self.next_new_key, size, 0);
                    self.next_new_key += 1;
                }
                Mix::MultiGet(keys) => conversation.get_many((0..keys).map(|_| random.u32(..shape.keys))),
                Mix::CheckAndSet => match conversation.tokens.pop() {
                    Some((id, token)) => conversation.cas(id, size, token),
                    None => conversation.gets(id),
                },
                Mix::Incr => conversation.incr(id),
                Mix::Append if random.u8(..32) == 0 => conversation.set(id, size, 0),
                Mix::Append => conversation.append(id, size),
            }
        }
    }

    fn drive(&mut self, load: &mut Load, length: Duration) -> Result<Turn> {
        let (cpu_before, start) = (self.server.cpu_time()?, Instant::now());
        let tally = load.closed_loop(|conversation| {
            if start.elapsed() < length {
                self.write_batch(conversation);
            }
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let cpu_seconds = (self.server.cpu_time()? - cpu_before).as_secs_f64();
        // Misses are cheaper than hits, so a server that lost keys would look faster.
        ensure!(tally.missed.is_empty(), "{} of {} keys were missing", tally.missed.len(), tally.keys);
        ensure!(tally.refused * 100 <= tally.keys, "{} of {} writes were refused", tally.refused, tally.keys);
        Ok(Turn { keys: tally.keys as f64, seconds, cpu_seconds })
    }

    fn take_turn(&mut self, length: Duration) -> Result<()> {
        self.server.resume()?;
        let Shape { connections, protocol, ref sizes, .. } = *self.shape;
        let Server { endpoint, gateway, .. } = &self.server;
        let (endpoint, protocol) =
            gateway.as_ref().map_or((endpoint, protocol), |gateway| (gateway, Protocol::Http));
        let mut load = Load::connect(endpoint, connections, protocol, sizes.clone())?;
        self.drive(&mut load, WARM_UP)?;
        let turn = self.drive(&mut load, length)?;
        self.turns.push(turn);
        self.server.pause()
    }
}

/// The ratio of keys per CPU second, and the row's figures.
fn compare(contenders: &Contenders, shape: &Shape, rounds: u8, length: Duration) -> Result<(f64, String)> {
    let mut runners = each(contenders, |contender| Runner::prepare(contender, shape))?;
    for _ in 0..rounds {
        for runner in &mut runners {
            runner.take_turn(length).context(runner.name)?;
        }
    }
    let medians =
        |figure: fn(&Turn) -> f64| runners.each_ref().map(|runner| median(runner.turns.iter().map(figure)));
    let per_cpu = medians(|turn| turn.keys / turn.cpu_seconds);
    let per_second = medians(|turn| turn.keys / turn.seconds);
    let [our_busy, their_busy] = medians(|turn| 100.0 * turn.cpu_seconds / turn.seconds);

    let [ours, theirs] = per_cpu.map(|rate| format!("{} ({} ns)", count(rate), count(1e9 / rate)));
    let [our_rate, their_rate] = per_second.map(count);
    let (ratio, rate_ratio) = (per_cpu[0] / per_cpu[1], per_second[0] / per_second[1]);
    let cells = format!(
        "{ours} | {theirs} | **{ratio:.2}** | {our_rate} | {their_rate} | {rate_ratio:.2} \
         | {our_busy:.0}% / {their_busy:.0}%"
    );
    Ok((ratio, cells))
}

pub fn run(report: &mut Report, contenders: &Contenders, rounds: u8, length: Duration) {
    let groups = [
        ("main", "Speed (1M keys of 20 B, 100 B values, 10% sets, unless stated)", MAIN),
        ("large", "Large values (200 MB of them, 16 connections, one request in flight)", LARGE),
        ("wide", "Other shapes (as main/pipeline, unless stated)", WIDE),
        ("scale", "Growing tenfold (as main/pipeline)", SCALE),
    ];
    for (group, title, shapes) in groups {
        report.table(
            title,
            "Load | Larder, keys per CPU second | memcached | Ratio \
             | Larder, keys per second | memcached | Ratio | Servers busy",
        );
        for (name, about, shape) in shapes {
            report.row(&format!("{group}/{name}"), |bars| {
                let (ratio, cells) = compare(contenders, shape, rounds, length)?;
                if group == "main" {
                    bars.push(Bar {
                        measure: "Keys per second of server CPU",
                        label: about.to_string(),
                        ratio,
                    });
                }
                Ok(format!("{about} | {cells}"))
            });
        }
    }
}
