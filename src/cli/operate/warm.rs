//! `larder warm`: reads keys so that each server loads them, and accounts for every one.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use percent_encoding::percent_decode;
use serde::Serialize;

use super::connection::Connection;
use super::explain::Verdict;
use super::outcomes::Figures;
use super::{Fleet, Target, Word};
use crate::command::MAX_KEY;

/// The keys are held in memory, so that progress has a total.
const MOST_KEYS: usize = 10_000_000;
/// Keys asked for at once: enough to fill the origin's batches, and no more than a route remembers errors for.
const BATCH: usize = 128;
const POLL: Duration = Duration::from_millis(20);
/// A server gives an error's age in whole seconds, by a coarse clock.
const AGE_STEP: Duration = Duration::from_secs(1);
/// A percent-encoded key with its CRLF, and some slack.
const LONGEST_LINE: u64 = 4 * MAX_KEY as u64;

#[derive(Args)]
#[group(id = "own")]
pub struct Arguments {
    /// Load all that the origins hold under this prefix
    #[arg(value_parser = Word::parser(), required_unless_present = "file", conflicts_with = "file")]
    prefix: Option<Word>,
    /// Load the keys in this file, one a line; - is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The file's keys are percent-encoded, as `larder keys` prints them
    #[arg(long, requires = "file")]
    encoded: bool,
}

#[derive(Default, Serialize)]
struct Tally {
    cached: u64,
    absent: u64,
    failed: u64,
    /// Of any keys, while the warming ran.
    evictions: u64,
    #[serde(skip)]
    first_failure: Option<String>,
}

pub async fn run(arguments: Arguments, fleet: &Fleet) -> Result<ExitCode> {
    let given = arguments.file.as_deref().map(|file| read_keys(file, arguments.encoded)).transpose()?;
    let (prefix, bars) = (arguments.prefix.unwrap_or_default(), MultiProgress::new());
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len} keys, {eta} left")?;
    let warm = async |target: &Target| {
        let bar = ProgressBar::new(0).with_style(style.clone()).with_finish(ProgressFinish::AndClear);
        let bar = bars.add(bar.with_prefix(target.label.clone()));
        let mut server = Connection::open(target).await?;
        let keys = match &given {
            Some(keys) => keys,
            None => &list_keys(&mut server, &prefix, &bar).await?,
        };
        load(&mut server, keys, &bar).await
    };
    let mut outcomes = fleet.ask(warm).await;
    for outcome in &mut outcomes {
        if let Some(Tally { failed, first_failure: Some(first), .. }) = &outcome.answer {
            outcome.error = Some(format!("{failed} of the keys did not load; the first is {first}"));
        }
    }
    fleet.report(&outcomes, |server, tally| {
        let [cached, absent, failed, evictions] =
            [tally.cached, tally.absent, tally.failed, tally.evictions].map(HumanCount);
        let full = if tally.evictions > 0 {
            format!("; memory is full, and {evictions} items were evicted")
        } else {
            String::new()
        };
        format!("{server}: {cached} cached, {absent} absent from the origin, {failed} failed{full}")
    })
}

fn read_keys(file: &Path, encoded: bool) -> Result<Vec<Vec<u8>>> {
    let unreadable = || format!("cannot read {}", file.display());
    let mut input: Box<dyn BufRead> = match file.to_str() {
        Some("-") => Box::new(io::stdin().lock()),
        _ => Box::new(BufReader::new(File::open(file).with_context(unreadable)?)),
    };
    let (mut keys, mut line) = (Vec::new(), Vec::new());
    for number in 1.. {
        line.clear();
        if input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).with_context(unreadable)? == 0 {
            break;
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        let key: Vec<u8> = if encoded { percent_decode(text).collect() } else { text.into() };
        ensure!(
            key.len() <= MAX_KEY,
            "{}: line {number} is longer than a key's {MAX_KEY} bytes",
            file.display()
        );
        if !key.is_empty() {
            add(&mut keys, key)?;
        }
    }
    Ok(keys.into_iter().unique().collect())
}

async fn list_keys(server: &mut Connection, prefix: &Word, bar: &ProgressBar) -> Result<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    server.send([prefix.after("origin_keys")]).await?;
    while let Some(key) = server.item("KEY ").await? {
        add(&mut keys, percent_decode(key.as_bytes()).collect())?;
        bar.inc_length(1);
    }
    ensure!(!keys.is_empty(), "its origins hold no keys under this prefix");
    Ok(keys)
}

fn add(keys: &mut Vec<Vec<u8>>, key: Vec<u8>) -> Result<()> {
    ensure!(
        keys.len() < MOST_KEYS,
        "there are more than {MOST_KEYS} keys; warm them in parts, or use `preload`"
    );
    keys.push(key);
    Ok(())
}

async fn load(server: &mut Connection, keys: &[Vec<u8>], bar: &ProgressBar) -> Result<Tally> {
    let evictions = async |server: &mut Connection| {
        anyhow::Ok(Figures::of(&server.fields(b"stats").await?).number("evictions"))
    };
    let (mut tally, before) = (Tally::default(), evictions(server).await?);
    bar.set_length(keys.len() as u64);
    for batch in keys.chunks(BATCH) {
        let asked = Instant::now();
        let hits = server.read_keys(batch).await?;
        let misses = batch.iter().zip(hits).filter(|(_, hit)| !hit).map(|(key, _)| key).collect_vec();
        tally.cached += (batch.len() - misses.len()) as u64;
        settle(server, misses, asked, &mut tally).await?;
        bar.inc(batch.len() as u64);
    }
    tally.evictions = evictions(server).await?.saturating_sub(before);
    Ok(tally)
}

/// A miss may be absent, failed or merely slower than the route's `wait`. `explain` tells which.
async fn settle(
    server: &mut Connection,
    misses: Vec<&Vec<u8>>,
    asked: Instant,
    tally: &mut Tally,
) -> Result<()> {
    let (mut open, spaced): (Vec<_>, Vec<_>) =
        misses.into_iter().map(|key| Word::new(key.clone()).map_err(|_| key)).partition_result();
    while !open.is_empty() {
        server.send(open.iter().map(|key| key.after("explain"))).await?;
        for key in std::mem::take(&mut open) {
            match Verdict::of(&server.read_fields().await?, asked.elapsed() + AGE_STEP) {
                Verdict::Loading => open.push(key),
                Verdict::Cached { .. } => tally.cached += 1,
                Verdict::Absent | Verdict::Unloaded => tally.absent += 1,
                cause @ (Verdict::Unrouted(_) | Verdict::Plain | Verdict::Failed(_)) => {
                    tally.fail(&key.0, cause)
                }
            }
        }
        // The backend's `timeout` ends every load, and so this loop.
        if !open.is_empty() {
            tokio::time::sleep(POLL).await;
        }
    }
    for (key, hit) in spaced.iter().zip(server.read_keys(&spaced).await?) {
        if hit {
            tally.cached += 1
        } else {
            tally.fail(key, "it missed twice, and a key with a space cannot be explained")
        }
    }
    Ok(())
}

impl Tally {
    fn fail(&mut self, key: &[u8], cause: impl std::fmt::Display) {
        self.failed += 1;
        self.first_failure.get_or_insert_with(|| format!("{}: {cause}", key.escape_ascii()));
    }
}
