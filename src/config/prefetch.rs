//! A route's `prefetch` rules: `"recs:{id}"`, or `{ each = "$.posters[*]", key = "posters/{value}" }`.

use itertools::Itertools;
use serde_json_path::JsonPath;

use crate::cache::{FamilyOptions, PrefetchRule, RouteOptions};
use crate::document::values;
use crate::document::{Entry, Result, Table};
use crate::template::Template;

/// The name under which `each` offers what it finds.
const VALUE: &str = "value";

pub fn rules(route: &Table, key: &Template) -> Result<Vec<PrefetchRule>> {
    route.get("prefetch").iter().flat_map(Entry::items).map(|entry| rule(&entry, key)).collect()
}

/// Refuses a rule whose keys belong to a route with no origin, because it could never load them.
pub fn check_targets(
    route: &RouteOptions,
    table: &Table,
    routes: &[RouteOptions],
    families: &[FamilyOptions],
) -> Result<()> {
    for target in route.prefetch.iter().map(|rule| &rule.key) {
        let loaders = routes.iter().map(|route| &route.key).filter(|key| key.overlaps(target));
        let best_loader = loaders.map(Template::literal_len).max();
        // A family that is more literal than the target takes only some of its keys from their loader.
        let takes_all = |key: &Template| {
            best_loader.is_none_or(|loader| (loader + 1..=target.literal_len()).contains(&key.literal_len()))
        };
        if let Some(family) =
            families.iter().find(|family| family.key.overlaps(target) && takes_all(&family.key))
        {
            let fix = format!(
                "{target} belongs to route {}, which has no origin to load it from; \
                 give that route a `backend`, or remove this rule",
                family.name
            );
            return Err(table.problem_at("prefetch", fix));
        }
    }
    Ok(())
}

fn rule(entry: &Entry, key: &Template) -> Result<PrefetchRule> {
    let (each, target) = if entry.is_table() {
        let table = entry.table()?;
        table.allow_only(&["each", "key"])?;
        let path = |text: &str| {
            JsonPath::parse(text)
                .map_err(|error| format!("{error}; write a JSONPath such as \"$.posters[*]\""))
        };
        (table.optional("each", path)?, table.require("key", "posters/{value}")?)
    } else {
        (None, entry.clone())
    };
    Ok(PrefetchRule { key: target.parse(|text| template(text, key, each.is_some()))?, each })
}

fn template(text: &str, key: &Template, has_each: bool) -> values::Result<Template> {
    let target = text.parse::<Template>().map_err(|fix| fix.to_string())?;
    let names = |template: &Template| template.fields().iter().map(|field| field.name.clone()).collect_vec();
    let (mut offered, used) = (names(key), names(&target));
    if has_each {
        if offered.contains(&VALUE.into()) {
            return Err(
                "{value} is what `each` finds; rename the capture of that name in the route's key".into()
            );
        }
        offered.push(VALUE.into());
    }
    match used.iter().find(|name| !offered.contains(name)) {
        Some(name) if name == VALUE => {
            Err("{value} needs `each`; write { each = \"$.ids[*]\", key = \"...\" }".into())
        }
        Some(name) if offered.is_empty() => {
            Err(format!("the route's key has no captures; remove {{{name}}}"))
        }
        Some(name) => Err(format!("the route's key has no {{{name}}}; use {{{}}}", offered.join("} or {"))),
        None if has_each && !used.contains(&VALUE.into()) => {
            Err("put {value} where each match belongs".into())
        }
        None => Ok(target),
    }
}
