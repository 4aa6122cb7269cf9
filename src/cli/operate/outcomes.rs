//! What each server answered, as tables for people or JSON for programs.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use futures_util::future::join_all;
use serde::Serialize;
use serde_json::Value;

use super::connection::Fields;
use super::{Fleet, Target};

/// One element of the JSON array that every command prints.
#[derive(Serialize)]
pub struct Outcome<'a, T> {
    pub server: &'a str,
    #[serde(flatten)]
    pub answer: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl<'a, T> Outcome<'a, T> {
    pub fn new(target: &'a Target, result: Result<T>) -> Self {
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        Outcome { server: &target.label, answer: result.ok(), error }
    }
}

impl Fleet {
    /// Works on all servers at once.
    pub async fn ask<T>(&self, work: impl AsyncFn(&Target) -> Result<T>) -> Vec<Outcome<'_, T>> {
        join_all(self.targets.iter().map(async |target| Outcome::new(target, work(target).await))).await
    }

    /// Prints each answer through `describe`, unless JSON is wanted.
    pub fn report<T: Serialize>(
        &self,
        outcomes: &[Outcome<T>],
        describe: impl Fn(&str, &T) -> String,
    ) -> Result<ExitCode> {
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string(outcomes)?)?;
        } else {
            for Outcome { server, answer, .. } in outcomes {
                answer.iter().try_for_each(|answer| writeln!(out, "{}", describe(server, answer)))?;
            }
        }
        name_failures(outcomes)
    }
}

pub fn name_failures<T>(outcomes: &[Outcome<T>]) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for Outcome { server, error, .. } in outcomes {
        if let Some(error) = error {
            writeln!(io::stderr(), "larder: {server}: {error}")?;
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

/// `STAT` fields by name, with numbers as numbers.
#[derive(Debug, Default, Serialize)]
pub struct Figures(BTreeMap<String, Value>);

impl Figures {
    pub fn of(fields: &Fields) -> Figures {
        let mut figures = Figures::default();
        fields.iter().for_each(|(name, value)| figures.insert(name, value));
        figures
    }

    /// Sorts fields that are named `<owner>:<field>`. The owner's name may have colons of its own.
    pub fn by_owner(fields: &Fields) -> BTreeMap<String, Figures> {
        let mut owners = BTreeMap::<String, Figures>::new();
        for (name, value) in fields {
            if let Some((owner, field)) = name.rsplit_once(':') {
                owners.entry(owner.into()).or_default().insert(field, value);
            }
        }
        owners
    }

    pub fn insert(&mut self, name: &str, value: &str) {
        self.0.insert(name.into(), value.parse().map_or_else(|_| value.into(), Value::Number));
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn number(&self, name: &str) -> u64 {
        self.0.get(name).and_then(Value::as_u64).unwrap_or(0)
    }

    pub fn ratio(&self, name: &str) -> Option<f64> {
        self.0.get(name)?.as_f64()
    }

    pub fn word(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }
}

pub fn percent(ratio: f64) -> String {
    format!("{:.1}%", 100.0 * ratio)
}

/// Columns without rules. Those whose position is in `numeric` are set to the right.
pub fn table(
    header: &[&str],
    numeric: impl Fn(usize) -> bool,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    if !header.is_empty() {
        table.set_header(header);
    }
    for (position, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if numeric(position) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
