//! `purge`: how soon one of ten million items answers, and what one or many cost other keys' hits.
//! memcached has no such command.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::conversation::Protocol;
use crate::data::{Id, KEY_PREFIX};
use crate::latency::{percentiles, show};
use crate::load::Load;
use crate::report::{Report, count, median};
use crate::server::{Contender, Setup};
use crate::stream::PATIENCE;

/// In hexadecimal, these ids start with 0 and the kept ones with 1.
const PURGED: Range<Id> = 0..10_000_000;
const KEPT: Range<Id> = 0x1000_0000..0x1000_0000 + 100_000;
const SIZE: usize = 32;
const READS_A_SECOND: u32 = 20_000;
/// How often the sweep's progress is looked at.
const SLICE: Duration = Duration::from_millis(100);

fn measure(larder: &Contender) -> Result<String> {
    let server = larder.start(Setup::with_memory(2048))?;
    server.fill(PURGED, SIZE..=SIZE, 0)?;
    server.fill(KEPT, SIZE..=SIZE, 0)?;
    let items = server.stat("curr_items")?;
    ensure!(items == (PURGED.len() + KEPT.len()) as u64, "only {items} items were stored");

    let mut load = Load::connect(&server.endpoint, 32, Protocol::Text, SIZE..=SIZE)?;
    let mut random = fastrand::Rng::with_seed(6);
    let mut time_hits = |length| {
        let tally =
            load.open_loop(READS_A_SECOND, length, |conversation| conversation.get(random.u32(KEPT)))?;
        ensure!(tally.missed.is_empty(), "keys outside the prefix went missing");
        Ok(tally.latency)
    };
    let before = time_hits(Duration::from_secs(1))?;

    let start = Instant::now();
    server.ask(&format!("purge {KEY_PREFIX}0"), "OK")?;
    let answered = start.elapsed();
    let sample = PURGED.end - 100..PURGED.end;
    ensure!(server.bulk_load(SIZE..=SIZE)?.count_hits(sample)? == 0, "purged keys can still be read");
    let mut during = time_hits(SLICE)?;
    while server.stat("curr_items")? > KEPT.len() as u64 {
        ensure!(start.elapsed() < PATIENCE, "the sweep did not end in {PATIENCE:?}");
        during.add(time_hits(SLICE)?)?;
    }
    let swept = start.elapsed();
    Ok(format!(
        "{answered:.2?} | {swept:.1?} | {} | {}",
        show(percentiles(&before)),
        show(percentiles(&during))
    ))
}

/// Reads a second of a million items: alone, beside 100 purges a second, and after 1,000 at once.
fn measure_many(larder: &Contender, rounds: u8) -> Result<String> {
    const READ: Range<Id> = KEPT.start..KEPT.start + 1_000_000;
    const TURN: Duration = Duration::from_secs(2);
    let server = larder.start(Setup::with_memory(256))?;
    server.fill(READ, 100..=100, 0)?;
    let mut load = Load::connect(&server.endpoint, 32, Protocol::Text, 100..=100)?;
    let (mut random, mut users) = (fastrand::Rng::with_seed(6), fastrand::Rng::with_seed(7));
    // The prefixes differ from the keys that are read only after the part that all keys share.
    let mut purge = || server.ask(&format!("purge {KEY_PREFIX}0{}", users.u32(..100_000)), "OK");
    let mut rates = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        for (rates, (burst, a_second)) in rates.iter_mut().zip([(0, 0.0), (0, 100.0), (1000, 0.0)]) {
            // Long enough for the sweep of the last turn's purges to end.
            std::thread::sleep(TURN);
            (0..burst).try_for_each(|_| purge().map(drop))?;
            let (start, mut purges, mut failures) = (Instant::now(), 0.0, 0);
            let tally = load.closed_loop(|conversation| {
                if purges < start.elapsed().as_secs_f64() * a_second {
                    (purges, failures) = (purges + 1.0, failures + usize::from(purge().is_err()));
                }
                if start.elapsed() < TURN {
                    (0..16).for_each(|_| conversation.get(random.u32(READ)));
                }
            })?;
            ensure!(failures == 0 && tally.missed.is_empty(), "purges failed, or other keys went missing");
            rates.push(tally.keys as f64 / start.elapsed().as_secs_f64());
        }
    }
    let [alone, steady, burst] = rates.map(median);
    Ok(format!("{} | {:.0}% | {:.0}%", count(alone), 100.0 * steady / alone, 100.0 * burst / alone))
}

pub fn run(report: &mut Report, larder: &Contender, rounds: u8) {
    report.table(
        "Purging 10 million items, beside 20,000 hits a second",
        "Answered in | Swept in | Hits before, p50 / p99 / p99.9 in µs | During the sweep",
    );
    report.row("purge/one", |_| measure(larder));
    report.table(
        "Reads of a million items, pipeline 16, beside purges of other keys",
        "Reads a second | With 100 purges a second | In the 2 s after 1,000 at once",
    );
    report.row("purge/many", |_| measure_many(larder, rounds));
}
