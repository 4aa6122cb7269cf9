//! A route that reads a table by its key columns.

mod lookup;
mod measure;
mod plan;
mod scan;

use std::sync::Arc;

use async_trait::async_trait;
use itertools::Itertools;

use super::database::Database;
use super::learned::Learned;
use super::schema;
use super::sql::{TableName, describe, quote, same_name};
use crate::origin::{
    Answer, Backend, Cursor, Deliver, Error, Finding, Footprint, Found, Request, Room, RouteSetup, Scan,
};
use crate::template::Template;
use plan::{BATCH, Plan};

/// The rows that a check looks at, to tell a key that lacks its index from one that names a list.
const SAMPLE_ROWS: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Select {
    /// The column's bytes.
    One(String),
    /// A JSON object of these columns.
    Object(Vec<String>),
}

pub(super) struct Table {
    database: Arc<Database>,
    name: TableName,
    key: Template,
    columns: Vec<String>,
    object: bool,
    is_int: bool,
    plan: Learned<Plan>,
}

impl Table {
    pub fn new(
        database: Arc<Database>,
        route: &RouteSetup,
        name: TableName,
        select: Select,
    ) -> Result<Table, String> {
        let (columns, object) = match select {
            Select::One(column) => (vec![column], false),
            Select::Object(columns) => (columns, true),
        };
        if route.key.fields().is_empty() {
            return Err(
                "the key needs a capture named after the table's key column, as in \"user:{id:int}\"".into(),
            );
        } else if columns.is_empty() || columns.iter().any(|column| column.is_empty() || column == "*") {
            return Err("select names one column, or a list of columns such as [\"name\", \"email\"]".into());
        } else if let Some(column) = columns.iter().duplicates().next() {
            return Err(format!("select names {column} twice; remove one"));
        }
        Ok(Table {
            database,
            name,
            key: route.key.clone(),
            columns,
            object,
            is_int: route.is_int,
            plan: Learned::new(),
        })
    }

    /// The statement that a load amounts to, with a `parameter` for each capture.
    pub fn sql(&self, parameter: impl Fn(&str) -> String) -> String {
        let columns = self.columns.iter().map(|column| quote(column)).join(", ");
        let condition =
            self.key_names().map(|name| format!("{} = {}", quote(name), parameter(name))).join(" AND ");
        format!("SELECT {columns} FROM {} WHERE {condition}", self.name)
    }

    async fn plan(&self) -> Result<Arc<Plan>, Error> {
        self.plan.get(|| Plan::learn(self)).await
    }

    fn key_names(&self) -> impl Iterator<Item = &str> {
        self.key.fields().iter().map(|field| field.name.as_str())
    }

    fn is_key(&self, column: &str) -> bool {
        self.key_names().any(|name| same_name(name, column))
    }

    async fn try_out(&self) -> Result<Vec<Finding>, Error> {
        let plan = self.database.in_time(async { Ok(Plan::learn(self).await?) }).await?;
        let mut findings: Vec<_> =
            self.is_int.then(|| plan.shape.as_integer(false)).flatten().into_iter().collect();
        // A view has no indexes of its own to judge.
        if !plan.unique && schema::kind(&self.database, &self.name).await? != Some(schema::TableKind::View) {
            findings.push(Finding::Warning(self.advice_on_key(plan.indexed).await?));
        }
        Ok(findings)
    }

    /// What to do about key columns that have no unique index.
    async fn advice_on_key(&self, is_indexed: bool) -> Result<String, Error> {
        let (table, columns) = (&self.name, self.key_names().map(quote).join(", "));
        let repeats = format!(
            "SELECT 1 FROM (SELECT {columns} FROM {table} LIMIT {SAMPLE_ROWS}) AS sample \
             WHERE ({columns}) = ({columns}) GROUP BY {columns} HAVING COUNT(*) > 1 LIMIT 1"
        );
        let list = "to get a list, use `query` with rows = \"all\"";
        Ok(if !self.database.ask(&repeats, &[]).await?.is_empty() {
            format!("({columns}) repeats in {table}, and a key with several rows fails to load; {list}")
        } else {
            let problem = match is_indexed {
                true => format!("is not unique in {table}, so a key with several rows fails to load"),
                false => format!("has no index in {table}, so every miss reads the whole table"),
            };
            format!("({columns}) {problem}; run ALTER TABLE {table} ADD UNIQUE ({columns}), or {list}")
        })
    }
}

#[async_trait]
impl Backend for Table {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let mut answer = Ok(Answer::Absent);
        self.load_batch(std::slice::from_ref(request), room, &mut |_, given| answer = given).await?;
        answer
    }

    fn batch_size(&self) -> usize {
        BATCH
    }

    async fn load_batch(
        &self,
        requests: &[Request],
        room: &Room,
        deliver: &mut Deliver<'_>,
    ) -> Result<(), Error> {
        let plan = self.plan().await?;
        let loaded = lookup::load(&self.database, &plan, requests, room, deliver).await;
        if plan.shape.is_outdated() {
            self.plan.forget();
        }
        loaded.map_err(|error| self.plan.doubt(error))
    }

    async fn scan(&self, scan: &Scan, room: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let plan = self.plan().await?;
        scan::page(&self.database, &plan, scan, room, found).await.map_err(|error| self.plan.doubt(error))
    }

    async fn measure(&self, footprint: &mut Footprint) -> Result<(), Error> {
        measure::measure(self, footprint).await
    }

    fn describe(&self, request: &Request) -> String {
        describe(&self.sql(|_| "?".into()), request.captures.iter())
    }

    async fn probe(&self) -> Result<(), Error> {
        let lookup = async {
            self.plan().await?.try_lookup(&self.database).await.map_err(|error| self.plan.doubt(error))
        };
        self.database.probe(lookup).await
    }

    async fn check(&self) -> Vec<Finding> {
        self.try_out().await.unwrap_or_else(|error| vec![error.into()])
    }
}
