//! What each server holds for the memory that it takes, and how it follows a shift in value sizes.

use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::chart::Bar;
use crate::data::{Id, KEY_LEN};
use crate::replay::read_through;
use crate::report::{Report, count};
use crate::server::{Contender, Contenders, Server, Setup, each};

const DENSITY_MIB: usize = 256;
const SIZES: [(&str, usize); 5] =
    [("12 B", 12), ("32 B", 32), ("100 B", 100), ("1 KB", 1_000), ("20 KB", 20_000)];
/// How long a working set is given to settle. memcached moves memory between sizes on a timer.
const SETTLING: Duration = Duration::from_secs(5);

struct Held {
    items: f64,
    peak_mib: f64,
}

/// Overfills a server, overwrites each key `overwrites` times on average, and counts what can be read.
fn hold(contender: &Contender, sizes: RangeInclusive<usize>, overwrites: Id) -> Result<Held> {
    let server = contender.start(Setup::with_memory(DENSITY_MIB))?;
    // A quarter more than would fit if items had no overhead at all.
    let keys = ((DENSITY_MIB << 20) * 5 / 4 / (KEY_LEN + sizes.start().midpoint(*sizes.end()))) as Id;
    server.fill(0..keys, sizes.clone(), 0)?;
    let mut load = server.bulk_load(sizes.clone())?;
    let mut random = fastrand::Rng::with_seed(5);
    load.for_each(0..keys * overwrites, |conversation, _| {
        conversation.set_quietly(random.u32(..keys), random.usize(sizes.clone()), 0);
    })?;
    Ok(Held { items: load.count_hits(0..keys)? as f64, peak_mib: server.peak_rss_mib()? })
}

/// The ratio of items per byte, and the row's figures.
fn compare(contenders: &Contenders, sizes: RangeInclusive<usize>, overwrites: Id) -> Result<(f64, String)> {
    let held = each(contenders, |contender| hold(contender, sizes.clone(), overwrites))?;
    let cost = |held: &Held| held.peak_mib * f64::from(1 << 20) / held.items;
    let ratio = cost(&held[1]) / cost(&held[0]);
    let [ours, theirs] =
        held.map(|held| format!("{} in {:.1} MiB | {:.1}", count(held.items), held.peak_mib, cost(&held)));
    Ok((ratio, format!("{ours} | {theirs} | **{ratio:.2}**")))
}

/// Reads a working set round and round, setting what misses, until a whole round hits.
fn settle(server: &Server, ids: Range<Id>, size: usize) -> Result<String> {
    let mut load = server.bulk_load(size..=size)?;
    let (start, mut misses) = (Instant::now(), 0);
    while start.elapsed() < SETTLING {
        match read_through(&mut load, ids.clone(), |_| size)?.reads {
            0 => return Ok(count(misses as f64)),
            more => misses += more,
        }
    }
    Ok(format!("{}, unsettled after {SETTLING:?}", count(misses as f64)))
}

fn shift(contender: &Contender) -> Result<String> {
    let server = contender.start(Setup::with_memory(64))?;
    server.fill(0..1_000_000, 100..=100, 0)?;
    let to_large = settle(&server, 1_000_000..1_004_000, 10_000)?;
    let back = settle(&server, 2_000_000..2_200_000, 100)?;
    Ok(format!("{to_large} | {back} | {:.1} MiB", server.peak_rss_mib()?))
}

pub fn run(report: &mut Report, contenders: &Contenders) {
    let columns =
        "Values | Larder, readable items and peak RSS | Bytes an item | memcached | Bytes an item | Ratio";
    report.table("Memory, after overfilling -m 256 with 20 B keys", columns);
    for (label, size) in SIZES {
        report.row(&format!("memory/fill/{size}b"), |bars| {
            let (ratio, cells) = compare(contenders, size..=size, 0)?;
            bars.push(Bar { measure: "Items per byte of memory", label: format!("{label} values"), ratio });
            Ok(format!("{label} | {cells}"))
        });
    }

    report.table("Memory, after as many overwrites again, each with a new size", columns);
    for (label, size) in SIZES {
        report.row(&format!("memory/overwritten/{size}b"), |_| {
            Ok(format!("{label} ± 50% | {}", compare(contenders, size / 2..=size * 3 / 2, 1)?.1))
        });
    }

    report.table("An empty server at -m 64 -t 4", "Larder, peak RSS | memcached | Ratio");
    report.row("memory/empty", |_| {
        let setup = Setup { threads: 4, ..Setup::with_memory(64) };
        let [ours, theirs] = each(contenders, |contender| contender.start(setup)?.peak_rss_mib())?;
        Ok(format!("{ours:.1} MiB | {theirs:.1} MiB | **{:.2}**", theirs / ours))
    });

    report.table(
        "Misses until a new working set settles, at -m 64 full of 100 B values",
        "4,000 × 10 KB | then 200,000 × 100 B | Peak RSS",
    );
    for contender in contenders {
        report.row(&format!("memory/shift/{}", contender.name.to_lowercase()), |_| shift(contender));
    }
}
