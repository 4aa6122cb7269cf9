//! The commands that talk to running servers.
//!
//! Each does its work on every server, prints what succeeded, names what failed, and exits 1 if any did.

mod connection;
mod explain;
mod keys;
mod memory;
mod outcomes;
mod ready;
mod servers;
mod stats;
mod warm;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand};

use crate::command::MAX_KEY;
use servers::{Servers, Target};

#[derive(Subcommand)]
pub enum Command {
    /// Show hits, loads, errors and latency by route
    Stats(Common<stats::Arguments>),
    /// Say where a key comes from, and why it missed
    Explain(Common<explain::Arguments>),
    /// List the cached keys under a prefix
    Keys(Common<keys::List>),
    /// Drop the cached keys under a prefix
    Purge(Common<keys::Purge>),
    /// Load a prefix, or a list of keys, from the origins
    Warm(Common<warm::Arguments>),
    /// Succeed if every server is up and has finished its preloads
    Ready(Common<ready::Arguments>),
}

#[derive(Args)]
pub struct Common<T: Args> {
    #[command(flatten)]
    own: T,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

/// Whom a command asks, and how it answers.
struct Fleet {
    targets: Vec<Target>,
    json: bool,
}

impl<T: Args> Common<T> {
    fn run(self, command: impl AsyncFnOnce(T, &Fleet) -> Result<ExitCode>) -> Result<ExitCode> {
        let fleet = Fleet { targets: self.servers.targets()?, json: self.json };
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(command(self.own, &fleet))
    }
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Stats(command) => command.run(stats::run),
        Command::Explain(command) => command.run(explain::run),
        Command::Keys(command) => command.run(keys::list),
        Command::Purge(command) => command.run(keys::purge),
        Command::Warm(command) => command.run(warm::run),
        Command::Ready(command) => command.run(ready::run),
    }
}

/// A key or prefix that is one word of a command line, and so cannot turn into another command.
#[derive(Clone, Debug, Default)]
struct Word(Vec<u8>);

impl Word {
    fn new(bytes: Vec<u8>) -> Result<Word, String> {
        let fits = (1..=MAX_KEY).contains(&bytes.len()) && !bytes.iter().any(|byte| b" \r\n".contains(byte));
        fits.then_some(Word(bytes)).ok_or(format!("write 1 to {MAX_KEY} bytes, with no space or line break"))
    }

    fn parser() -> impl TypedValueParser<Value = Word> {
        OsStringValueParser::new().try_map(|text: OsString| Word::new(text.into_vec()))
    }

    fn after(&self, verb: &str) -> Vec<u8> {
        [verb.as_bytes(), b" ", &self.0].concat()
    }
}
