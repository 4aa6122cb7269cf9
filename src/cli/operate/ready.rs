//! `larder ready`, for health checks and start-up scripts.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;

use super::connection::{Connection, Locked};
use super::{Fleet, Target};
use crate::document::values;

const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[group(id = "own")]
pub struct Arguments {
    /// Keep trying for this long
    #[arg(long, value_name = "DURATION", value_parser = values::lifetime)]
    wait: Option<Duration>,
    /// Also succeed if a server is up, but wants TLS or a login that was not given
    #[arg(long)]
    or_locked: bool,
}

#[derive(Serialize)]
struct Readiness {
    state: &'static str,
}

pub async fn run(arguments: Arguments, fleet: &Fleet) -> Result<ExitCode> {
    let deadline = Instant::now() + arguments.wait.unwrap_or_default();
    let await_ready = async |target: &Target| loop {
        match probe(target).await {
            Ok(()) => return Ok(Readiness { state: "ready" }),
            Err(error) if arguments.or_locked && error.is::<Locked>() => {
                return Ok(Readiness { state: "locked" });
            }
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(_) => tokio::time::sleep(POLL).await,
        }
    };
    fleet.report(&fleet.ask(await_ready).await, |server, Readiness { state }| format!("{server}: {state}"))
}

async fn probe(target: &Target) -> Result<()> {
    let stats = Connection::open(target).await?.fields(b"stats").await?;
    match stats.iter().find(|(name, _)| name == "ready") {
        Some((_, ready)) if ready == "1" => Ok(()),
        Some(_) => bail!("not ready: a preload has not finished; `larder stats` shows which"),
        None => bail!("it does not report readiness; is it Larder?"),
    }
}
