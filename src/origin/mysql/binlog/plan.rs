//! A watched route's plan: for each table that it reads, what a change drops, in code and in words.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use tokio::sync::Mutex;

use super::cascades;
use super::catalog::{self, Definition, Definitions, Unknown};
use super::lookup::{Lookup, MOST_ROWS};
use super::server::Server;
use super::table::{Drops, KeyColumn, KeyType, Table};
use super::target::Target;
use crate::groups::{Collation, Grouping, MOST_GROUPINGS};
use crate::origin::analysis::{Dependency, Reach, Statement, Tie};
use crate::origin::mysql::cell::Kind;
use crate::origin::mysql::collation;
use crate::origin::mysql::schema::{self, Column};
use crate::origin::mysql::sql::{TableName, same_name};
use crate::origin::{Error, Finding, RouteSetup};
use crate::template::Template;

/// A table of these kinds shows rows that change without events of its own.
const UNLOGGED_KINDS: [&str; 7] =
    ["MRG_MYISAM", "FEDERATED", "SPIDER", "CONNECT", "PERFORMANCE_SCHEMA", "SYSTEM VIEW", "SEQUENCE"];

/// A route with `watch`.
#[derive(Clone)]
pub struct Watched {
    route: String,
    key: Template,
    sql: String,
    has_exact_keys: bool,
    is_preloaded: bool,
}

impl Watched {
    pub fn new(route: &RouteSetup, sql: String, has_exact_keys: bool) -> Watched {
        Watched {
            route: route.name.into(),
            key: route.key.clone(),
            sql,
            has_exact_keys,
            is_preloaded: route.preload,
        }
    }

    pub(super) fn statement(&self) -> Statement<'_> {
        Statement { sql: &self.sql, key: &self.key, has_exact_keys: self.has_exact_keys }
    }
}

/// The collations that have been learned so far, by name. Each takes the server a moment.
#[derive(Default)]
pub struct Collations(Mutex<HashMap<String, Arc<Collation>>>);

#[derive(Default)]
pub struct Plan {
    /// One for each time that the route's SQL reads a table.
    pub tables: Vec<Table>,
    pub views: Vec<TableName>,
    pub groupings: Vec<Grouping>,
    /// A warning for each table whose changes purge, and a note for each other.
    pub findings: Vec<Finding>,
    /// Why some changes would not be seen, if so.
    pub blindness: Option<String>,
    /// A definition may have changed since this was learned.
    pub is_outdated: bool,
}

impl Plan {
    pub async fn learn(server: &Server, collations: &Collations, watched: &Watched) -> Result<Plan, Error> {
        let (analysis, definitions) = match catalog::analyse(&server.database, &watched.statement()).await? {
            Ok(analysed) => analysed,
            Err(Unknown::Hidden(why) | Unknown::Missing(why)) => {
                return Ok(Plan {
                    blindness: Some(format!("it cannot be watched: {why}")),
                    ..Plan::default()
                });
            }
        };
        let plan = Plan { views: analysis.views.iter().map_into().collect(), ..Plan::default() };
        let mut planner = Planner { server, collations, watched, definitions: &definitions, plan };
        for dependency in &analysis.dependencies {
            planner.add(dependency).await?;
        }
        let mut plan = planner.plan;
        if !analysis.volatile.is_empty() {
            let calls = analysis.volatile.iter().map(|name| format!("{name}()")).join(", ");
            plan.findings.push(Finding::Note(format!("only ttl bounds what changes with {calls}")));
        }
        plan.findings = plan.findings.into_iter().unique().collect();
        Ok(plan)
    }

    /// The tables and views whose definitions it rests on.
    pub fn sources(&self) -> impl Iterator<Item = &TableName> {
        self.tables.iter().flat_map(Table::sources).chain(&self.views)
    }

    /// Whether seeing more of the schema could make it better.
    pub fn is_incomplete(&self) -> bool {
        self.blindness.is_some() || self.tables.iter().any(|table| matches!(table.drops, Drops::Route(_)))
    }
}

struct Planner<'a> {
    server: &'a Server,
    collations: &'a Collations,
    watched: &'a Watched,
    definitions: &'a Definitions,
    plan: Plan,
}

impl Planner<'_> {
    async fn add(&mut self, dependency: &Dependency) -> Result<(), Error> {
        let (name, definition) = (TableName::from(&dependency.table), &self.definitions[&dependency.table]);
        let drops = self.drops(&dependency.reach, definition).await?;
        let unread = unread_columns(dependency, definition);
        let mut table = Table { name, drops, unread, column_types: None, parents: Vec::new() };
        self.plan.findings.push(self.describe(&table, dependency));

        let name = &table.name;
        let mut blindness = None;
        match cascades::parents(self.server, name).await? {
            _ if UNLOGGED_KINDS.contains(&&*definition.engine) => {
                blindness = Some(format!(
                    "{name} is a {} table, whose changes are not logged; remove watch",
                    definition.engine
                ));
            }
            Ok(parents) => table.parents = parents,
            Err(hidden) => {
                let grant = self.server.account.grant("SELECT", &hidden);
                blindness =
                    Some(format!("foreign keys that cascade into {hidden} cannot be seen; run {grant}"));
            }
        }
        let unlogged = table.sources().find(|source| !self.server.logs(source)).map(|source| {
            format!("the binlog leaves out {source}; restart the server without that --binlog-do-db or --binlog-ignore-db")
        });
        self.plan.blindness = self.plan.blindness.take().or(unlogged).or(blindness);
        self.plan.tables.push(table);
        Ok(())
    }

    async fn drops(&mut self, reach: &Reach, definition: &Definition) -> Result<Drops, Error> {
        let ties = match reach {
            Reach::Everything(why) => return Ok(Drops::Route(why.clone())),
            Reach::Tied(ties) | Reach::Joined { ties, .. } => ties,
        };
        let target = match self.target(ties).await? {
            Ok(target) => target,
            Err(why) => return Ok(Drops::Route(why.into())),
        };
        let Reach::Joined { column, through, on, .. } = reach else {
            return Ok(Drops::Tied {
                columns: ties.iter().map(|tie| key_column(definition, &tie.column)).collect(),
                target,
            });
        };
        let joining = &self.definitions[through];
        let kind = match key_column(joining, on).key_type {
            KeyType::Integer { kind, .. } => kind,
            _ if schema::find(&joining.columns, on).is_some_and(|on| on.collation.is_empty()) => Kind::Binary,
            _ => Kind::Text,
        };
        let tied = ties.iter().map(|tie| tie.column.clone()).collect();
        let lookup = Lookup { table: through.into(), on: on.clone(), kind, tied, target };
        Ok(Drops::Joined { column: key_column(definition, column), lookup: lookup.into() })
    }

    /// The inner error says why these ties are of no use.
    async fn target(&mut self, ties: &[Tie]) -> Result<Result<Target, &'static str>, Error> {
        if self.names_one_key(ties) {
            return Ok(Ok(Target::Key(self.watched.key.clone())));
        } else if self.watched.is_preloaded {
            return Ok(Err(
                "a row may belong to several keys, which a preload could not keep warm; remove preload",
            ));
        }
        let mut captures = Vec::new();
        for tie in ties {
            let name = tie.collation.as_deref().and_then(collation::foldable);
            let mut learned = self.collations.0.lock().await;
            if let Some(name) = name.as_ref().filter(|name| !learned.contains_key(*name)) {
                learned.insert(name.clone(), collation::learn(&self.server.database, name).await?.into());
            }
            captures.push((tie.capture, name.map(|name| learned[&name].clone())));
        }
        let groupings = &mut self.plan.groupings;
        let number = groupings.iter().position(|known| known.captures == captures).unwrap_or(groupings.len());
        if number == MOST_GROUPINGS {
            return Ok(Err("the route's other tables already tie its captures in two other ways"));
        } else if number == groupings.len() {
            groupings.push(Grouping { number, captures });
        }
        Ok(Ok(Target::Group(groupings[number].clone())))
    }

    fn names_one_key(&self, ties: &[Tie]) -> bool {
        ties.len() == self.watched.key.fields().len() && ties.iter().all(|tie| tie.collation.is_none())
    }

    fn describe(&self, table: &Table, dependency: &Dependency) -> Finding {
        let (name, route) = (&table.name, &self.watched.route);
        let changed = match &dependency.columns {
            Some(columns) if !table.unread.is_empty() => format!("{name} ({})", columns.iter().join(", ")),
            _ => name.to_string(),
        };
        let keys = |ties: &[Tie]| {
            let tie = |tie: &Tie| {
                let spellings = if tie.collation.is_some() { " in any spelling" } else { "" };
                format!("{{{}}} is {}{spellings}", self.watched.key.fields()[tie.capture].name, tie.column)
            };
            match ties {
                [] => "the route's one key".into(),
                _ if self.names_one_key(ties) => {
                    format!("the key whose {}", ties.iter().map(tie).join(" and "))
                }
                _ => format!("every key whose {}", ties.iter().map(tie).join(" and ")),
            }
        };
        match (&table.drops, &dependency.reach) {
            (Drops::Route(why), _) | (_, Reach::Everything(why)) => {
                Finding::Warning(format!("a change to {changed} purges route {route}, because {why}"))
            }
            (_, Reach::Tied(ties)) => Finding::Note(format!("a change to {changed} drops {}", keys(ties))),
            (_, Reach::Joined { column, through, on, ties }) => Finding::Note(format!(
                "a change to {changed} looks up the rows of {} whose {on} is its {column}, and for each drops {}; \
                 past {MOST_ROWS} rows it purges the route",
                TableName::from(through),
                keys(ties)
            )),
        }
    }
}

fn key_column(definition: &Definition, name: &str) -> KeyColumn {
    let column = schema::find(&definition.columns, name).expect("the analysis names the catalog's columns");
    KeyColumn {
        position: column.position,
        key_type: KeyType::of(column).expect("the analysis ties only such columns"),
    }
}

fn unread_columns(dependency: &Dependency, definition: &Definition) -> Vec<usize> {
    let is_read = |column: &&Column| {
        dependency.columns.as_ref().is_none_or(|read| read.iter().any(|name| same_name(name, &column.name)))
    };
    // A generated column changes with others, and need not be in the event.
    if definition.is_versioned || definition.columns.iter().filter(is_read).any(|column| column.is_generated)
    {
        return Vec::new();
    }
    definition.columns.iter().filter(|column| !is_read(column)).map(|column| column.position).collect()
}
