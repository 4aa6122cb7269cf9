//! `larder explain`: a server's facts about one key, and what they add up to.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::connection::{Connection, Fields};
use super::outcomes::{Figures, table};
use super::{Fleet, Target, Word};

/// An older error is still listed, but is not the verdict.
const RECENT: Duration = Duration::from_secs(300);

#[derive(Args)]
#[group(id = "own")]
pub struct Arguments {
    #[arg(value_parser = Word::parser())]
    key: Word,
}

#[derive(Serialize)]
struct Explanation {
    verdict: String,
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip)]
    facts: Fields,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Cached {
        stale: bool,
    },
    Loading,
    /// With the template that it nearly matches.
    Unrouted(Option<String>),
    /// Its route has no origin.
    Plain,
    Absent,
    Failed(String),
    /// Nothing is known against it: it was never read, has gone, or was absent when last asked for.
    Unloaded,
}

impl Verdict {
    /// An error counts only if it is no older than `within`: a later load may have found the key absent.
    pub fn of(facts: &Fields, within: Duration) -> Verdict {
        let fact = |wanted| facts.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone());
        let holds = |name| fact(name).is_some_and(|value| value == "yes");
        let error_age = fact("last_error_age").and_then(|age| age.parse().ok()).map(Duration::from_secs);
        if holds("cached") {
            Verdict::Cached { stale: holds("stale") }
        } else if fact("template").is_none() {
            Verdict::Unrouted(fact("does_not_match"))
        } else if fact("backend").is_none() {
            Verdict::Plain
        } else if holds("loading") {
            Verdict::Loading
        } else if fact("absent_for").is_some() {
            Verdict::Absent
        } else if let Some(error) = fact("last_error").filter(|_| error_age <= Some(within)) {
            Verdict::Failed(error)
        } else if holds("breaker_open") {
            Verdict::Failed("the origin is down".into())
        } else {
            Verdict::Unloaded
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Verdict::Cached { stale: false } => write!(f, "cached"),
            Verdict::Cached { stale: true } => write!(f, "cached, but stale"),
            Verdict::Loading => write!(f, "being loaded"),
            Verdict::Unrouted(None) => write!(f, "not cached, and no route matches it"),
            Verdict::Unrouted(Some(near)) => {
                write!(f, "not cached, and no route matches it; {near} comes close")
            }
            Verdict::Plain => write!(f, "not cached, and its route has no origin to load it from"),
            Verdict::Absent => write!(f, "absent from the origin, which missing_ttl remembers"),
            Verdict::Failed(cause) => write!(f, "a load failed: {cause}"),
            Verdict::Unloaded => {
                write!(f, "not cached; a read will ask the origin, which may have no such key")
            }
        }
    }
}

pub async fn run(Arguments { key }: Arguments, fleet: &Fleet) -> Result<ExitCode> {
    let explain = async |target: &Target| {
        let facts = Connection::open(target).await?.fields(&key.after("explain")).await?;
        Ok(Explanation {
            verdict: Verdict::of(&facts, RECENT).to_string(),
            figures: Figures::of(&facts),
            facts,
        })
    };
    fleet.report(&fleet.ask(explain).await, |server, Explanation { verdict, facts, .. }| {
        let rows = facts.iter().map(|(name, value)| vec![name.replace('_', " "), value.clone()]);
        format!("{server}: {verdict}\n{}", table(&[], |_| false, rows))
    })
}
