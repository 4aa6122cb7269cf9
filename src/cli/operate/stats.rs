//! `larder stats`: each server's totals, its routes, its memory and its hot keys.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use indicatif::{BinaryBytes, HumanCount, HumanDuration};
use itertools::Itertools;
use serde::Serialize;

use super::connection::Connection;
use super::memory::MemoryReport;
use super::outcomes::{Figures, Outcome, percent, table};
use super::{Fleet, Target};
use crate::document::values;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
#[group(id = "own")]
pub struct Arguments {
    /// Keep printing, with the rates since the last time
    #[arg(long, value_name = "EVERY", num_args = 0..=1, default_missing_value = "2s")]
    #[arg(value_parser = values::delay)]
    watch: Option<Duration>,
    /// Add the most-read keys, from a sample of reads
    #[arg(long, alias = "hotkeys")]
    hot: bool,
}

#[derive(Serialize)]
struct Snapshot {
    stats: Figures,
    routes: BTreeMap<String, Figures>,
    #[serde(flatten)]
    memory: MemoryReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    hot_keys: Option<Vec<HotKey>>,
    #[serde(skip)]
    taken: Instant,
}

#[derive(Serialize)]
struct HotKey {
    key: String,
    reads: u64,
}

pub async fn run(arguments: Arguments, fleet: &Fleet) -> Result<ExitCode> {
    let mut earlier: Vec<Outcome<Snapshot>> = Vec::new();
    loop {
        let now = fleet.ask(async |target| snapshot(target, arguments.hot).await).await;
        if arguments.watch.is_some() && !fleet.json && io::stdout().is_terminal() {
            write!(io::stdout(), "{CLEAR_SCREEN}")?;
        }
        let before = |server: &str| earlier.iter().find(|outcome| outcome.server == server)?.answer.as_ref();
        let status = fleet.report(&now, |server, snapshot| describe(server, snapshot, before(server)))?;
        match arguments.watch {
            Some(every) => tokio::time::sleep(every).await,
            None => return Ok(status),
        }
        earlier = now;
    }
}

async fn snapshot(target: &Target, hot: bool) -> Result<Snapshot> {
    let mut server = Connection::open(target).await?;
    let stats = Figures::of(&server.fields(b"stats").await?);
    let routes = Figures::by_owner(&server.fields(b"stats routes").await?);
    let taken = Instant::now();
    let memory = MemoryReport::ask(&mut server).await?;
    let mut snapshot = Snapshot { stats, routes, memory, hot_keys: None, taken };
    if hot {
        let keys = server.fields(b"stats hotkeys").await?.into_iter();
        snapshot.hot_keys =
            Some(keys.map(|(key, reads)| reads.parse().map(|reads| HotKey { key, reads })).try_collect()?);
    }
    Ok(snapshot)
}

/// Counters as totals, or as rates when there is an earlier reading.
struct Counters<'a> {
    now: &'a Figures,
    earlier: Option<(&'a Figures, Duration)>,
}

impl Counters<'_> {
    fn count(&self, name: &str) -> u64 {
        self.now.number(name).saturating_sub(self.earlier.map_or(0, |(earlier, _)| earlier.number(name)))
    }

    fn show(&self, name: &str) -> String {
        match self.earlier {
            Some((_, since)) => {
                format!("{}/s", HumanCount((self.count(name) as f64 / since.as_secs_f64()).round() as u64))
            }
            None => HumanCount(self.count(name)).to_string(),
        }
    }

    fn ratio(&self, hits: &str, misses: &str) -> String {
        match (self.count(hits), self.count(misses)) {
            (0, 0) => "-".into(),
            (hits, misses) => percent(hits as f64 / (hits + misses) as f64),
        }
    }
}

fn describe(server: &str, now: &Snapshot, earlier: Option<&Snapshot>) -> String {
    let earlier = earlier.map(|earlier| (earlier, now.taken - earlier.taken));
    let all = Counters { now: &now.stats, earlier: earlier.map(|(earlier, since)| (&earlier.stats, since)) };
    let total = |name| now.stats.number(name);
    let mut text = format!(
        "{server}: up {}, {} items in {} of {}, {} connections\n  gets {}, hit ratio {}, sets {}, evictions {}\n",
        HumanDuration(Duration::from_secs(total("uptime"))),
        HumanCount(total("curr_items")),
        BinaryBytes(total("bytes")),
        BinaryBytes(total("limit_maxbytes")),
        HumanCount(total("curr_connections")),
        all.show("cmd_get"),
        all.ratio("get_hits", "get_misses"),
        all.show("cmd_set"),
        all.show("evictions"),
    );
    if !now.routes.is_empty() {
        let header = [
            "ROUTE", "HITS", "MISSES", "RATIO", "LOADS", "ERRORS", "LATE", "P50", "P99", "ITEMS", "SIZE",
            "STATE",
        ];
        let rows = now.routes.iter().map(|(name, now)| {
            let earlier = earlier.and_then(|(earlier, since)| Some((earlier.routes.get(name)?, since)));
            route_row(name, &Counters { now, earlier })
        });
        text += &format!("\n{}\n", table(&header, |column| (1..header.len() - 1).contains(&column), rows));
        for (name, figures) in &now.routes {
            text.extend(figures.word("reason").map(|reason| format!("  {name}: {reason}\n")));
        }
    }
    text += &now.memory.describe(total("limit_maxbytes"));
    match now.hot_keys.as_deref() {
        None => {}
        Some([]) => text += "\n  no hot keys yet\n",
        Some(keys) => {
            let rows = keys.iter().map(|hot| vec![HumanCount(hot.reads).to_string(), hot.key.clone()]);
            text += &format!("\n{}\n", table(&["~READS", "HOT KEY"], |column| column == 0, rows));
        }
    }
    text
}

fn route_row(name: &str, route: &Counters) -> Vec<String> {
    let figures = route.now;
    let latency = |field| match figures.number(field) {
        0 => "-".into(),
        micros => format!("{:?}", Duration::from_micros(micros)),
    };
    // A route with no origin has no figures of loads.
    let of_loads = |field| if figures.has(field) { route.show(field) } else { "-".into() };
    let state = [
        figures.word("state").map(|state| state.replace('_', " ")),
        figures.word("preload_state").map(|state| format!("preload {state}")),
        (figures.word("feed_state") == Some("live"))
            .then(|| format!("feed live, lag {}ms", figures.number("feed_lag_ms"))),
    ];
    vec![
        name.into(),
        route.show("hits"),
        route.show("misses"),
        route.ratio("hits", "misses"),
        of_loads("loads"),
        of_loads("errors"),
        of_loads("late"),
        latency("latency_p50_us"),
        latency("latency_p99_us"),
        HumanCount(figures.number("items")).to_string(),
        BinaryBytes(figures.number("bytes")).to_string(),
        state.into_iter().flatten().join(", "),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reads(hits: &str, misses: &str) -> Figures {
        let mut figures = Figures::default();
        figures.insert("hits", hits);
        figures.insert("misses", misses);
        figures
    }

    #[test]
    fn a_watch_shows_only_what_happened_since_the_last_reading() {
        let (earlier, now) = (reads("1000", "1000"), reads("7000", "3000"));
        let totals = route_row("users", &Counters { now: &now, earlier: None });
        assert_eq!(totals[..4], ["users", "7,000", "3,000", "70.0%"]);
        let rates =
            route_row("users", &Counters { now: &now, earlier: Some((&earlier, Duration::from_secs(2))) });
        assert_eq!(rates[..4], ["users", "3,000/s", "1,000/s", "75.0%"]);
    }
}
