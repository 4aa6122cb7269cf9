//! Open-loop loads: how long replies take at a fixed offered rate, at rest and during housekeeping.

use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use crate::conversation::Protocol;
use crate::data::Id;
use crate::load::Load;
use crate::report::{Report, count, median};
use crate::server::{Contender, Contenders, Setup, each};

const CONNECTIONS: usize = 32;
const SIZE: usize = 100;

struct Shape {
    memory_mib: usize,
    /// How many keys are written beforehand.
    filled: Id,
    /// Of every write; 0 is never.
    ttl: u32,
    /// Batches a second, and commands in a batch.
    rate: u32,
    depth: usize,
    set_percent: u8,
    /// Whether `set`s add keys, instead of overwriting.
    adds_keys: bool,
    length: Duration,
}

const STEADY: Shape = Shape {
    memory_mib: 1024,
    filled: 1_000_000,
    ttl: 0,
    rate: 40_000,
    depth: 1,
    set_percent: 10,
    adds_keys: false,
    length: Duration::from_secs(1),
};
const ADDING: Shape = Shape { rate: 20_000, depth: 8, set_percent: 50, adds_keys: true, ..STEADY };

#[rustfmt::skip]
const SHAPES: &[(&str, &str, Shape)] = &[
    ("steady", "10% sets", STEADY),
    ("evicting", "50% sets of new keys, -m 64", Shape { memory_mib: 64, ..ADDING }),
    ("expiring", "the same, as 1M items expire", Shape { ttl: 2, length: Duration::from_secs(3), ..ADDING }),
    // Larder's index grows all the time. memcached's doubles at 786,432 items, which this crosses.
    ("growing", "the same, from 750,000 items up", Shape { filled: 750_000, length: Duration::from_secs(2), ..ADDING }),
];

/// p50, p99 and p99.9, in microseconds.
pub fn percentiles(latency: &Histogram<u32>) -> [f64; 3] {
    [0.5, 0.99, 0.999].map(|quantile| latency.value_at_quantile(quantile) as f64 / 1e3)
}

pub fn show(percentiles: [f64; 3]) -> String {
    percentiles.map(count).join(" / ")
}

/// Each turn has a new server, since growth and expiry happen only once.
fn take_turn(contender: &Contender, shape: &Shape) -> Result<[f64; 3]> {
    let server =
        contender.start(Setup { expected_items: shape.filled, ..Setup::with_memory(shape.memory_mib) })?;
    server.fill(0..shape.filled, SIZE..=SIZE, shape.ttl)?;
    server.rest()?;
    let mut load = Load::connect(&server.endpoint, CONNECTIONS, Protocol::Text, SIZE..=SIZE)?;
    let mut random = fastrand::Rng::with_seed(4);
    let mut keys = shape.filled;
    let tally = load.open_loop(shape.rate, shape.length, |conversation| {
        for _ in 0..shape.depth {
            if random.u8(..100) >= shape.set_percent {
                conversation.get(random.u32(..keys));
            } else if shape.adds_keys {
                conversation.set(keys, SIZE, shape.ttl);
                keys += 1;
            } else {
                conversation.set(random.u32(..keys), SIZE, shape.ttl);
            }
        }
    })?;
    ensure!(tally.hits > 0, "every read missed");
    Ok(percentiles(&tally.latency))
}

pub fn run(report: &mut Report, contenders: &Contenders, rounds: u8) {
    report.table(
        "Latency at a fixed offered rate (µs, from when a request was due)",
        "Load | Offered a second | Larder p50 / p99 / p99.9 | memcached | Ratio at p99.9",
    );
    for (name, about, shape) in SHAPES {
        report.row(&format!("latency/{name}"), |_| {
            let turns = (0..rounds)
                .map(|_| each(contenders, |contender| take_turn(contender, shape)))
                .collect::<Result<Vec<_>>>()?;
            let [ours, theirs] =
                [0, 1].map(|side| [0, 1, 2].map(|rank| median(turns.iter().map(|turn| turn[side][rank]))));
            let offered = format!("{} × {}", count(shape.rate.into()), shape.depth);
            Ok(format!(
                "{about} | {offered} | {} | {} | **{:.2}**",
                show(ours),
                show(theirs),
                theirs[2] / ours[2]
            ))
        });
    }
}
