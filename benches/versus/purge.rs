//! `purge` over ten million items: how soon it answers, and what its sweep costs other keys' hits.
//! memcached has no such command.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::conversation::Protocol;
use crate::data::{Id, KEY_PREFIX};
use crate::latency::{percentiles, show};
use crate::load::Load;
use crate::report::Report;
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

pub fn run(report: &mut Report, larder: &Contender) {
    report.table(
        "Purging 10 million items, beside 20,000 hits a second",
        "Answered in | Swept in | Hits before, p50 / p99 / p99.9 in µs | During the sweep",
    );
    report.row("purge", |_| measure(larder));
}
