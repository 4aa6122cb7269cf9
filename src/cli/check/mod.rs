//! `larder check`: everything that start-up would validate, and a real request to each origin.

mod preloads;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use futures_util::future::join_all;
use serde::Serialize;

use super::serve::{Flags, Plan};
use super::variable;
use crate::cache::{FamilyOptions, RouteOptions};
use crate::origin::Finding;

#[derive(Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    #[serde(flatten)]
    findings: Findings,
    routes: Vec<RouteReport>,
}

#[derive(Default, Serialize)]
struct RouteReport {
    route: String,
    key: String,
    origin: Option<String>,
    #[serde(flatten)]
    findings: Findings,
    #[serde(skip)]
    preload_bytes: usize,
}

#[derive(Default, Serialize)]
struct Findings {
    errors: Vec<String>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

impl Findings {
    fn print(&self, indent: &str, out: &mut impl Write) -> io::Result<()> {
        self.errors.iter().try_for_each(|error| writeln!(out, "{indent}error: {error}"))?;
        self.warnings.iter().try_for_each(|warning| writeln!(out, "{indent}warning: {warning}"))?;
        self.notes.iter().try_for_each(|note| writeln!(out, "{indent}note: {note}"))
    }
}

pub fn run(Arguments { json, flags }: Arguments) -> Result<ExitCode> {
    let report = match examine(flags) {
        Ok(report) => report,
        Err(error) if json => Report {
            findings: Findings { errors: vec![format!("{error:#}")], ..Findings::default() },
            ..Report::default()
        },
        Err(error) => return Err(error),
    };
    let mut out = io::stdout().lock();
    if json {
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        print(&report, &mut out)?;
    }
    Ok(ExitCode::from(u8::from(!report.ok)))
}

fn examine(mut flags: Flags) -> Result<Report> {
    // `larder check FILE` can mean nothing else.
    flags.config = flags.config.or(flags.stray.pop().map(Into::into));
    let plan = Plan::new(&flags, &variable)?;
    plan.security.load()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut routes =
        runtime.block_on(join_all(plan.config.routes.iter().map(|route| try_route(&plan, route))));
    // A look-up of a name that hangs is not waited for.
    runtime.shutdown_background();
    routes.extend(plan.config.families.iter().map(|FamilyOptions { name, key, .. }| RouteReport {
        route: name.clone(),
        key: key.to_string(),
        ..RouteReport::default()
    }));

    let mut warnings = plan.config.warnings;
    let preload_bytes = routes.iter().map(|route| route.preload_bytes).sum();
    warnings.extend(preloads::warn_of_total(preload_bytes, plan.store.memory));
    if plan.file.is_none() {
        warnings.push("no file was checked; name one with --config or LARDER_CONFIG".into());
    }
    let ok = routes.iter().all(|route| route.findings.errors.is_empty());
    Ok(Report { ok, findings: Findings { warnings, ..Findings::default() }, routes })
}

async fn try_route(plan: &Plan, options: &RouteOptions) -> RouteReport {
    let config = &plan.config;
    let trial = async {
        let mut found = options.backend.check().await;
        let loads_work = !found.iter().any(Finding::is_error);
        for feed in config.feeds.iter().filter(|_| loads_work) {
            if let Some(number) = feed.routes.iter().position(|name| *name == options.name) {
                found.extend(feed.feed.check(number).await);
            }
        }
        found
    };
    let mut found = tokio::time::timeout(options.origin.timeout, trial).await.unwrap_or_else(|_| {
        let waited = humantime::format_duration(options.origin.timeout);
        vec![Finding::Error(format!("no answer within {waited}; check the address and the network"))]
    });
    let mut preload_bytes = 0;
    if options.preload && !found.iter().any(Finding::is_error) {
        let (finding, bytes) = preloads::measure(options, &plan.store).await;
        found.extend(finding);
        preload_bytes = bytes;
    }
    let mut findings = Findings::default();
    for finding in found {
        match finding {
            Finding::Error(error) => findings.errors.push(error),
            Finding::Warning(warning) => findings.warnings.push(warning),
            Finding::Note(note) => findings.notes.push(note),
        }
    }
    RouteReport {
        route: options.name.clone(),
        key: options.key.to_string(),
        origin: Some(config.backend_of(options).origin.location()),
        findings,
        preload_bytes,
    }
}

fn print(report: &Report, out: &mut impl Write) -> io::Result<()> {
    report.findings.print("", out)?;
    for RouteReport { route, key, origin, findings, .. } in &report.routes {
        let verdict = if findings.errors.is_empty() { "ok" } else { "FAILED" };
        let source = origin.as_ref().map_or("with no origin".into(), |origin| format!("from {origin}"));
        writeln!(out, "{verdict:6}  route {route}: {key} {source}")?;
        findings.print("        ", out)?;
    }
    let working = report.routes.iter().filter(|route| route.findings.errors.is_empty()).count();
    writeln!(out, "{working} of {} routes work", report.routes.len())
}
