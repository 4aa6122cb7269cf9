//! One `[route.NAME]`, checked against its backend and the routes before it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;

use super::backend::{Backend, Connection};
use super::{Settings, prefetch};
use crate::cache::{OnError, RouteOptions};
use crate::command::MAX_KEY;
use crate::document::values::{self, not_empty, one_of, show_size};
use crate::document::{Problem, Result, Table, suggest};
use crate::origin::directory::DirectoryBackend;
use crate::origin::mysql::{self, Rows, Select};
use crate::origin::s3::S3Backend;
use crate::origin::{self, ObjectNames};
use crate::template::Template;

const COMMON_KEYS: [&str; 15] = [
    "key",
    "backend",
    "ttl",
    "type",
    "flags",
    "max_size",
    "wait",
    "on_error",
    "missing_ttl",
    "stale",
    "preload",
    "prefetch",
    "watch",
    "reserve",
    "publish",
];
const ROW_KEYS: [&str; 4] = ["table", "select", "query", "rows"];
const OBJECT_KEYS: [&str; 1] = ["object"];
/// The client flags that pymemcache and Django decode.
const TYPES: [(&str, u32); 3] = [("bytes", 0), ("str", 16), ("int", 2)];
/// Anything less is a number of MiB that lost its unit.
const LEAST_RESERVE: usize = 64 << 10;

pub struct Route {
    pub options: RouteOptions,
    pub source: Source,
}

/// What a route's keys name in its origin.
#[derive(Hash)]
pub enum Source {
    Rows(mysql::Source),
    Objects(ObjectNames),
}

impl Route {
    pub(super) fn read(
        name: &str,
        table: &Table,
        backends: &[Backend],
        earlier: &[Route],
        memory: usize,
    ) -> Result<Route> {
        table.allow_only(&[&COMMON_KEYS[..], &ROW_KEYS, &OBJECT_KEYS].concat())?;
        let key = table.require("key", "user:{id:int}")?.parse(|text| key_template(text, earlier))?;
        let backend = table.require("backend", "NAME")?.parse(|name| find(name, backends))?;
        let (source, reader) = source(table, &key, &backend.connection)?;
        let ttl = table.require("ttl", "5m")?.parse(values::lifetime)?;
        let switch = |key| Ok(table.optional(key, values::switch)?.unwrap_or(false));
        let on_error = |text: &str| one_of(&[("miss", OnError::Miss), ("error", OnError::Error)], text);

        let defaults = RouteOptions::new(name, key, backend.limits.clone(), reader, ttl);
        let mut options = RouteOptions {
            flags: flags(table)?,
            max_size: (table.optional("max_size", |text| max_size(text, memory))?)
                .unwrap_or(defaults.max_size.min(memory / 4)),
            wait: table.optional("wait", values::delay)?.unwrap_or(defaults.wait),
            on_error: table.optional("on_error", on_error)?.unwrap_or(defaults.on_error),
            missing_ttl: table.optional("missing_ttl", values::lifetime_or_off)?.flatten(),
            stale: table.optional("stale", values::lifetime_or_off)?.flatten(),
            preload: switch("preload")?,
            prefetch: prefetch::rules(table, &defaults.key)?,
            watch: switch("watch")?,
            reserve: table.optional("reserve", |text| reserve(text, earlier, memory))?.unwrap_or(0),
            publish: switch("publish")?,
            ..defaults
        };
        options.identity = identity(&options, &source, backend);
        let route = Route { options, source };
        route.refuse_unsupported(table, &backend.connection)?;
        Ok(route)
    }

    fn refuse_unsupported(&self, table: &Table, connection: &Connection) -> Result<()> {
        let RouteOptions { preload, watch, .. } = self.options;
        let is_query = matches!(self.source, Source::Rows(mysql::Source::Query { .. }));
        let (key, fix) = match connection {
            _ if is_query && preload => {
                ("preload", "a query's keys cannot be listed; use `table`, or remove this")
            }
            _ if is_query && watch => {
                ("watch", "a change cannot be traced to a query's keys; use `table`, or remove this")
            }
            Connection::Directory(_) if watch => {
                ("watch", "a directory has no change feed; remove this, and rely on `ttl`")
            }
            Connection::S3 { events_queue: None, events_token: None, .. } if watch => {
                ("watch", "the backend receives no events; give it `events_queue` or `events_token`")
            }
            _ => return Ok(()),
        };
        Err(table.problem_at(key, fix))
    }

    /// Settings that can have no effect.
    pub(super) fn doubts(&self, table: &Table, routes: &[Route], settings: &Settings) -> Vec<Problem> {
        let routed = |target: &&Template| routes.iter().any(|route| route.options.key.overlaps(target));
        let targets = self.options.prefetch.iter().map(|rule| &rule.key);
        let mut doubts: Vec<_> = (targets.filter(|target| !routed(target)))
            .map(|target| {
                table.problem_at("prefetch", format!("no route matches {target}, so it loads nothing"))
            })
            .collect();
        if self.options.publish && settings.gateway.is_none() {
            doubts.push(table.problem_at("publish", "nothing is published until `gateway` is set"));
        }
        doubts
    }
}

fn key_template(text: &str, earlier: &[Route]) -> values::Result<Template> {
    let key = text.parse::<Template>().map_err(|fix| fix.to_string())?;
    if key.literal_len() + key.fields().len() > MAX_KEY {
        return Err(format!("no key of {MAX_KEY} bytes or fewer can match; shorten it"));
    }
    let ties =
        |other: &&RouteOptions| other.key.literal_len() == key.literal_len() && other.key.overlaps(&key);
    match earlier.iter().map(|route| &route.options).find(ties) {
        Some(RouteOptions { name, key, .. }) => Err(format!(
            "some keys match both this and route {name} ({key}), and neither is more literal; \
             give one a prefix or suffix of its own"
        )),
        None => Ok(key),
    }
}

fn find<'a>(name: &str, backends: &'a [Backend]) -> values::Result<&'a Backend> {
    let names = backends.iter().map(|backend| &*backend.limits.name).collect_vec();
    match names.iter().position(|known| *known == name) {
        Some(position) => Ok(&backends[position]),
        None if names.is_empty() => Err("the file has no backend; add a [backend.NAME] section".into()),
        None => Err(format!("there is no such backend; {}", suggest(name, &names))),
    }
}

fn source(
    table: &Table,
    key: &Template,
    connection: &Connection,
) -> Result<(Source, Arc<dyn origin::Backend>)> {
    let objects = |reader: &dyn Fn(ObjectNames) -> Arc<dyn origin::Backend>| {
        table.forbid(&ROW_KEYS, "this is for a mysql backend; name the object or file with `object`")?;
        let object = table.optional("object", str::parse::<Template>)?;
        let blamed = if object.is_some() { "object" } else { "key" };
        let names = ObjectNames::new(key, object.as_ref()).map_err(|fix| table.problem_at(blamed, fix))?;
        Ok((Source::Objects(names.clone()), reader(names)))
    };
    match connection {
        Connection::S3 { bucket, .. } => objects(&|names| Arc::new(S3Backend::new(bucket.clone(), names))),
        Connection::Directory(path) => objects(&|names| Arc::new(DirectoryBackend::new(path.clone(), names))),
        Connection::MySql { database, .. } => {
            table.forbid(
                &OBJECT_KEYS,
                "this is not for a mysql backend; use `table` and `select`, or `query`",
            )?;
            let (blamed, rows) = rows(table)?;
            let reader =
                mysql::backend(database, key, rows.clone()).map_err(|fix| table.problem_at(blamed, fix))?;
            Ok((Source::Rows(rows), reader))
        }
    }
}

/// The source of a MySQL route, and the key that holds it.
fn rows(table: &Table) -> Result<(&'static str, mysql::Source)> {
    if let Some(sql) = table.optional("query", not_empty)? {
        table.forbid(&["table", "select"], "this does not go with `query`; keep one or the other")?;
        let rows = table.optional("rows", |text| one_of(&[("one", Rows::One), ("all", Rows::All)], text))?;
        return Ok(("query", mysql::Source::Query { sql, rows: rows.unwrap_or(Rows::One) }));
    }
    table.forbid(&["rows"], "this goes with `query`; a `table` route reads one row")?;
    let name = table.require("table", "users")?.parse(not_empty)?;
    let columns = table.require("select", "password")?;
    let select =
        match columns.items().iter().map(|column| column.parse(not_empty)).collect::<Result<Vec<_>>>()? {
            names if names.is_empty() => return Err(columns.problem("name at least one column")),
            names if columns.is_list() => Select::Object(names),
            mut name => Select::One(name.remove(0)),
        };
    Ok(("table", mysql::Source::Table { table: name, select }))
}

fn flags(table: &Table) -> Result<u32> {
    match table.optional("type", |text| one_of(&TYPES, text))? {
        Some(flags) => {
            table.forbid(&["flags"], "`type` sets the flags too; keep one or the other").map(|()| flags)
        }
        None => Ok(table.optional("flags", values::number(0..=u32::MAX))?.unwrap_or(0)),
    }
}

fn max_size(text: &str, memory: usize) -> values::Result<usize> {
    match values::size(text)? {
        0 => Err("no value would fit; write a size such as \"1MiB\"".into()),
        bytes if bytes > memory / 4 => Err(format!(
            "a value may take a quarter of the memory, {}; lower this, or raise `memory` to {}",
            show_size(memory / 4),
            show_size(bytes.saturating_mul(4))
        )),
        bytes => Ok(bytes),
    }
}

fn reserve(text: &str, earlier: &[Route], memory: usize) -> values::Result<usize> {
    let bytes = values::size(text)?;
    let total = earlier.iter().fold(bytes, |total, route| total.saturating_add(route.options.reserve));
    if (1..LEAST_RESERVE).contains(&bytes) {
        Err("write a size of at least 64KiB, with its unit, such as \"64MiB\"".into())
    } else if total > memory {
        let (total, memory) = (show_size(total), show_size(memory));
        Err(format!(
            "the reserves come to {total}, but the memory is {memory}; lower them, or raise `memory`"
        ))
    } else {
        Ok(bytes)
    }
}

/// A hash of what the route loads. How long and how patiently it does so is no part of it.
fn identity(options: &RouteOptions, source: &Source, backend: &Backend) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&options.key, options.flags, source, backend.location()).hash(&mut hasher);
    hasher.finish()
}
