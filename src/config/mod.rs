//! The TOML file, read into routes and backends that are ready to use. Nothing here connects.
//!
//! Every error names the file, the line and the fix, and repeats no value: any of them may be a secret.

pub mod address;
mod backend;
mod family;
mod prefetch;
mod route;
pub mod settings;

use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow};

use crate::cache::{FamilyOptions, RouteOptions};
use crate::document::{self, Entry, Problem, Table, Variables};
use crate::feeds::FeedOptions;
pub use backend::Backend;
pub use settings::Settings;

#[derive(Default)]
pub struct Config {
    /// What the file itself says, before flags and variables.
    pub settings: Settings,
    pub backends: Vec<Backend>,
    pub routes: Vec<RouteOptions>,
    /// The routes that have no origin.
    pub families: Vec<FamilyOptions>,
    pub feeds: Vec<FeedOptions>,
    /// What is allowed, but unlikely to be meant.
    pub warnings: Vec<String>,
}

impl Config {
    /// `overrides` outrank the file, so its routes are checked against them.
    pub fn read(file: &Path, overrides: &Settings, variables: Variables) -> Result<Config> {
        let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        Config::parse(&text, file, overrides, variables)
    }

    fn parse(text: &str, file: &Path, overrides: &Settings, variables: Variables) -> Result<Config> {
        let locate = |Problem { at, message }| {
            let line = 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
            format!("{}:{line}: {message}", file.display())
        };
        let folder = path::absolute(file)?.with_file_name("");
        let mut doubts = Vec::new();
        let config = document::parse(text).and_then(|document| {
            Config::from_table(&Entry::root(&document, variables).table()?, &folder, overrides, &mut doubts)
        });
        let config = config.map_err(|problem| anyhow!(locate(problem)))?;
        Ok(Config { warnings: doubts.into_iter().map(locate).collect(), ..config })
    }

    fn from_table(
        top: &Table,
        folder: &Path,
        overrides: &Settings,
        doubts: &mut Vec<Problem>,
    ) -> document::Result<Config> {
        top.allow_only(&[&Settings::KEYS[..], &["backend", "route"]].concat())?;
        if top.entries().next().is_none() {
            doubts.push(Problem { at: 0, message: "the file sets nothing, so there are no routes".into() });
        }
        let settings = Settings::from_table(top, folder)?;
        let in_force = overrides.clone().or(settings.clone());

        let backends = sections(top, "backend")?;
        let backends = backends.iter().map(|(name, table)| Backend::read(name, table, folder, &in_force));
        let mut backends = backends.collect::<document::Result<Vec<_>>>()?;

        let (mut earlier, mut families) = (Vec::new(), Vec::new());
        let (mut routes, mut tables) = (Vec::new(), Vec::new());
        for (name, table) in sections(top, "route")? {
            route::check_keys(&table)?;
            let family = family::read(name, &table, &earlier, in_force.memory())?;
            if route::has_origin(&table) {
                routes.push(route::read(&family, &table, &mut backends, in_force.memory())?);
                tables.push(table);
            } else {
                families.push(family.clone());
            }
            earlier.push(family);
        }
        for (route, table) in routes.iter().zip(&tables) {
            prefetch::check_targets(route, table, &routes, &families)?;
            doubts.extend(route::doubts(route, table, &routes, &in_force));
        }
        let feeds = backends.iter().filter_map(|backend| {
            let watched = routes.iter().filter(|route| route.watch && route.origin == backend.limits);
            let routes = watched.map(|route| route.name.clone()).collect();
            Some(FeedOptions { backend: backend.limits.name.clone(), routes, feed: backend.origin.feed()? })
        });
        Ok(Config { settings, feeds: feeds.collect(), backends, routes, families, warnings: Vec::new() })
    }

    pub fn backend_of(&self, route: &RouteOptions) -> &Backend {
        let backend = self.backends.iter().find(|backend| backend.limits == route.origin);
        backend.expect("a route is read only if its backend exists")
    }
}

/// Each `[kind.name]`. Names end up in stats lines, metric labels and URLs, so they are kept plain.
fn sections<'a>(top: &Table<'a>, kind: &str) -> document::Result<Vec<(&'a str, Table<'a>)>> {
    let Some(all) = top.get(kind) else { return Ok(Vec::new()) };
    let is_its_own = |key: &&str| kind == "route" && family::KEYS.contains(key);
    let misplaced: Vec<_> = Settings::KEYS.into_iter().filter(|key| !is_its_own(key)).collect();
    let section = |(name, entry): (&'a str, Entry<'a>)| {
        let table = entry.table()?;
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
            return Err(entry.problem("name it with letters, digits, _ and -"));
        }
        table.forbid(&misplaced, "this is a server setting; move it above the first [section]")?;
        Ok((name, table))
    };
    all.table()?.entries().map(section).collect()
}

#[cfg(test)]
mod tests;
