//! Larder against memcached: both binaries take the same loads in turn, and the figures come out as
//! Markdown tables. Linux only, with two cores or more.
//!
//! `throughput`, `latency`, `memory`, `real`, `replay` and `purge` hold the scenarios. They start a `server`
//! and drive it with a `load`, whose `conversation`s write the requests and check every reply.

mod chart;
mod conversation;
mod data;
mod latency;
mod load;
mod memory;
mod purge;
mod real;
mod replay;
mod report;
mod server;
mod stream;
mod throughput;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::report::Report;
use crate::server::Contender;

/// Runs Larder and memcached in turn and prints their figures.
#[derive(Parser)]
struct Arguments {
    /// Run the scenarios whose names contain any of these, such as `main/` or `wide/tls` [default: all]
    filters: Vec<String>,
    /// Print the chosen scenarios' names instead of running them
    #[arg(long)]
    list: bool,
    #[arg(long, env = "LARDER_BIN", default_value = env!("CARGO_BIN_EXE_larder"))]
    larder: PathBuf,
    /// Use 1.6.45 or later: Debian's 1.6.18 is four times slower on pipelines
    #[arg(long, env = "MEMCACHED", default_value = "memcached")]
    memcached: PathBuf,
    /// How many timed turns each server takes; the median is reported
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The length of one turn of a throughput scenario
    #[arg(long, default_value = "400ms", value_parser = humantime::parse_duration)]
    turn: Duration,
    #[command(flatten)]
    replay: replay::Options,
    #[command(flatten)]
    real: real::Options,
    /// Draw the ratios of the `main/`, `memory/fill/` and `real/density/` scenarios into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let contenders = Contender::pair(arguments.larder, arguments.memcached)?;
    if !arguments.list {
        println!("{}", server::describe(&contenders)?);
    }

    let mut report = Report::new(arguments.filters, arguments.list);
    throughput::run(&mut report, &contenders, arguments.rounds, arguments.turn);
    latency::run(&mut report, &contenders, arguments.rounds);
    memory::run(&mut report, &contenders);
    real::run(&mut report, &contenders, &arguments.real, arguments.rounds)?;
    replay::run(&mut report, &contenders, &arguments.replay)?;
    purge::run(&mut report, &contenders[0], arguments.rounds);

    if let Some(path) = arguments.chart {
        std::fs::write(&path, chart::draw(&report.bars)).with_context(|| path.display().to_string())?;
    }
    ensure!(report.failures == 0, "{} scenarios failed", report.failures);
    Ok(())
}
