//! `larder keys` and `larder purge`: what a server holds under a prefix, and dropping it.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{BinaryBytes, HumanCount};
use itertools::Itertools;
use serde::Serialize;

use super::connection::{Connection, refusal};
use super::outcomes::{Outcome, name_failures};
use super::{Fleet, Target, Word};

/// The keys that a dry run shows.
const SAMPLE: usize = 10;

#[derive(Args)]
#[group(id = "own")]
pub struct List {
    /// [default: every key]
    #[arg(value_parser = Word::parser())]
    prefix: Option<Word>,
    /// Stop after this many keys of each server
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

#[derive(Args)]
#[group(id = "own")]
pub struct Purge {
    #[arg(value_parser = Word::parser())]
    prefix: Word,
    /// Count the keys that would go, and keep them
    #[arg(short = 'n', long)]
    dry_run: bool,
}

#[derive(Serialize)]
struct Key {
    key: String,
    bytes: u64,
    /// Seconds left, if it expires.
    ttl: Option<u64>,
}

/// A server's reply to `keys`, read as it streams.
struct Listing(Connection);

impl Listing {
    async fn open(target: &Target, prefix: &Word) -> Result<Listing> {
        let mut server = Connection::open(target).await?;
        server.send([prefix.after("keys")]).await?;
        Ok(Listing(server))
    }

    async fn next(&mut self) -> Result<Option<Key>> {
        let Some(line) = self.0.item("KEY ").await? else { return Ok(None) };
        let (key, bytes, ttl) = line.split(' ').collect_tuple().context("its listing is malformed")?;
        Ok(Some(Key { key: key.into(), bytes: bytes.parse()?, ttl: ttl.parse().ok() }))
    }
}

/// Rows are printed as they come, a server at a time, so a listing of any length takes no memory.
pub async fn list(arguments: List, fleet: &Fleet) -> Result<ExitCode> {
    let prefix = arguments.prefix.unwrap_or_default();
    let mut rows = Rows::new(fleet)?;
    let mut failures = Vec::new();
    for target in &fleet.targets {
        let mut listing = Listing::open(target, &prefix).await;
        let mut left = arguments.limit.unwrap_or(u64::MAX);
        while left > 0
            && let Ok(open) = &mut listing
        {
            match open.next().await {
                Ok(Some(key)) => rows.write(&Outcome::new(target, Ok(key)))?,
                Ok(None) => break,
                Err(error) => listing = Err(error),
            }
            left -= 1;
        }
        failures.extend(listing.err().map(|error| Outcome::new(target, Err(error))));
    }
    failures.iter().try_for_each(|failure| rows.write(failure))?;
    rows.finish()?;
    name_failures(&failures)
}

struct Rows {
    out: BufWriter<io::StdoutLock<'static>>,
    json: bool,
    /// The width of the server column. With one server there is none.
    server_width: Option<usize>,
    started: bool,
}

impl Rows {
    fn new(fleet: &Fleet) -> io::Result<Rows> {
        let widest = fleet.targets.iter().map(|target| target.label.len()).max();
        let server_width = widest.filter(|_| fleet.targets.len() > 1);
        let mut rows =
            Rows { out: BufWriter::new(io::stdout().lock()), json: fleet.json, server_width, started: false };
        if rows.json {
            write!(rows.out, "[")?
        } else {
            rows.line("SERVER", "BYTES", "TTL", "KEY")?
        }
        Ok(rows)
    }

    fn write(&mut self, row: &Outcome<Key>) -> io::Result<()> {
        if self.json {
            writeln!(self.out, "{}", if std::mem::replace(&mut self.started, true) { "," } else { "" })?;
            serde_json::to_writer(&mut self.out, row)?;
        } else if let Some(Key { key, bytes, ttl }) = &row.answer {
            let ttl = ttl.map_or("never".into(), |ttl| {
                humantime::format_duration(Duration::from_secs(ttl)).to_string()
            });
            self.line(row.server, &bytes.to_string(), &ttl.replace(' ', ""), key)?;
        }
        Ok(())
    }

    fn line(&mut self, server: &str, bytes: &str, ttl: &str, key: &str) -> io::Result<()> {
        if let Some(width) = self.server_width {
            write!(self.out, "{server:width$}  ")?;
        }
        writeln!(self.out, "{bytes:>9}  {ttl:>14}  {key}")
    }

    fn finish(mut self) -> io::Result<()> {
        if self.json {
            writeln!(self.out, "\n]")?;
        }
        self.out.flush()
    }
}

#[derive(Serialize)]
struct Purged {
    purged: bool,
}

#[derive(Default, Serialize)]
struct Matched {
    purged: bool,
    keys: u64,
    bytes: u64,
    sample: Vec<String>,
}

pub async fn purge(Purge { prefix, dry_run }: Purge, fleet: &Fleet) -> Result<ExitCode> {
    if dry_run {
        let outcomes = fleet.ask(async |target| count(target, &prefix).await).await;
        return fleet.report(&outcomes, |server, Matched { keys, bytes, sample, .. }| {
            let total = format!("{server}: would purge {} keys, {}", HumanCount(*keys), BinaryBytes(*bytes));
            let more = (*keys > sample.len() as u64).then_some("...");
            [&*total].into_iter().chain(sample.iter().map(String::as_str)).chain(more).join("\n  ")
        });
    }
    let purge = async |target: &Target| {
        let reply = Connection::open(target).await?.ask(&prefix.after("purge")).await?;
        ensure!(reply == b"OK", refusal(&reply));
        Ok(Purged { purged: true })
    };
    fleet.report(&fleet.ask(purge).await, |server, _| format!("{server}: purged {}", prefix.0.escape_ascii()))
}

async fn count(target: &Target, prefix: &Word) -> Result<Matched> {
    let (mut listing, mut matched) = (Listing::open(target, prefix).await?, Matched::default());
    while let Some(Key { key, bytes, .. }) = listing.next().await? {
        matched.keys += 1;
        matched.bytes += bytes;
        if matched.sample.len() < SAMPLE {
            matched.sample.push(key);
        }
    }
    Ok(matched)
}
