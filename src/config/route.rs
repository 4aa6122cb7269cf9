//! How a `[route.NAME]` loads its keys, checked against its backend.

use std::hash::{DefaultHasher, Hash, Hasher};

use itertools::Itertools;

use super::backend::Backend;
use super::{Settings, family, prefetch};
use crate::cache::{FamilyOptions, OnError, RouteOptions};
use crate::document::values::{self, one_of, show_size};
use crate::document::{Problem, Result, Table, suggest};
use crate::origin::{self, RouteSetup};
use crate::store::Writes;
use crate::template::Template;

/// The keys of a route with any type of backend.
const COMMON_KEYS: [&str; 15] = [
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
    "feed_down_ttl",
    "writes",
    "publish",
];
/// The client flags that pymemcache and Django decode.
const TYPES: [(&str, u32); 3] = [("bytes", 0), ("str", 16), ("int", INT_FLAGS)];
const INT_FLAGS: u32 = 2;

/// Refuses keys that no route has, and those that need an origin on a route without one.
pub fn check_keys(table: &Table) -> Result<()> {
    let need_an_origin = COMMON_KEYS.into_iter().chain(origin_keys()).collect_vec();
    table.allow_only(&[&family::KEYS[..], &need_an_origin].concat())?;
    if has_origin(table) {
        return Ok(());
    }
    let fix = "this needs an origin, and `backend` is missing; add backend = \"NAME\", \
               or keep only `key`, `reserve` and `compress` for a family of plain keys";
    table.forbid(&need_an_origin, fix)
}

pub fn has_origin(table: &Table) -> bool {
    table.get("backend").is_some()
}

/// The keys that some type of backend reads in a route.
fn origin_keys() -> impl Iterator<Item = &'static str> {
    origin::TYPES.iter().flat_map(|kind| kind.route_keys).copied().unique()
}

pub fn read(
    family: &FamilyOptions,
    table: &Table,
    backends: &mut [Backend],
    memory: usize,
) -> Result<RouteOptions> {
    let (name, key) = (&*family.name, family.key.clone());
    let backend = &mut backends[table.require("backend", "NAME")?.parse(|name| find(name, backends))?];
    let kind = backend.kind;
    let foreign_keys = origin_keys().filter(|key| !kind.route_keys.contains(key)).collect_vec();
    table.forbid(
        &foreign_keys,
        &format!("this is not for a backend of type {}; {}", kind.name, kind.route_advice),
    )?;

    let switch = |key| Ok(table.optional(key, values::switch)?.unwrap_or(false));
    let (preload, watch, flags) = (switch("preload")?, switch("watch")?, flags(table)?);
    let is_int = flags == INT_FLAGS && table.get("type").is_some();
    let source = backend.origin.add_route(table, &RouteSetup { name, key: &key, preload, watch, is_int })?;
    // How long and how patiently a route loads is no part of its identity.
    let mut identity = DefaultHasher::new();
    (&key, flags, source.identity, backend.origin.location()).hash(&mut identity);

    let ttl = table.require("ttl", "5m")?.parse(values::lifetime)?;
    let on_error = |text: &str| one_of(&[("miss", OnError::Miss), ("error", OnError::Error)], text);
    let writes = |text: &str| one_of(&[("reload", Writes::Reload), ("keep", Writes::Keep)], text);
    let defaults = RouteOptions::new(name, key, backend.limits.clone(), source.backend, ttl);
    Ok(RouteOptions {
        identity: identity.finish(),
        flags,
        max_size: (table.optional("max_size", |text| max_size(text, memory))?)
            .unwrap_or(defaults.max_size.min(memory / 4)),
        wait: table.optional("wait", values::delay)?.unwrap_or(defaults.wait),
        on_error: table.optional("on_error", on_error)?.unwrap_or(defaults.on_error),
        missing_ttl: table.optional("missing_ttl", values::lifetime_or_off)?.flatten(),
        stale: table.optional("stale", values::lifetime_or_off)?.flatten(),
        preload,
        prefetch: prefetch::rules(table, &defaults.key)?,
        watch,
        feed_down_ttl: table.optional("feed_down_ttl", values::age)?.unwrap_or(defaults.feed_down_ttl),
        writes: table.optional("writes", writes)?.unwrap_or(if watch {
            Writes::Reload
        } else {
            Writes::Keep
        }),
        reserve: family.reserve,
        compress: family.compress,
        publish: switch("publish")?,
        ..defaults
    })
}

/// The route's settings that can have no effect.
pub fn doubts(
    route: &RouteOptions,
    table: &Table,
    routes: &[RouteOptions],
    settings: &Settings,
) -> Vec<Problem> {
    let routed = |target: &&Template| routes.iter().any(|route| route.key.overlaps(target));
    let targets = route.prefetch.iter().map(|rule| &rule.key);
    let mut doubts: Vec<_> = (targets.filter(|target| !routed(target)))
        .map(|target| table.problem_at("prefetch", format!("no route matches {target}, so it loads nothing")))
        .collect();
    if route.publish && settings.gateway.is_none() {
        doubts.push(table.problem_at("publish", "nothing is published until `gateway` is set"));
    }
    if !route.watch && table.get("feed_down_ttl").is_some() {
        doubts.push(table.problem_at("feed_down_ttl", "the route has no feed until `watch` is set"));
    }
    doubts
}

/// The position of the backend called `name`.
fn find(name: &str, backends: &[Backend]) -> values::Result<usize> {
    let names = backends.iter().map(|backend| &*backend.limits.name).collect_vec();
    match names.iter().position(|known| *known == name) {
        Some(position) => Ok(position),
        None if names.is_empty() => Err("the file has no backend; add a [backend.NAME] section".into()),
        None => Err(format!("there is no such backend; {}", suggest(name, &names))),
    }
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
