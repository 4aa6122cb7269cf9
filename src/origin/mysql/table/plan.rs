//! A table's column types and indexes, and the statements that follow from them.

use std::iter::repeat_n;
use std::sync::Arc;

use itertools::Itertools;

use super::Table;
use crate::origin::Error;
use crate::origin::mysql::database::{Database, Statement};
use crate::origin::mysql::key::Keys;
use crate::origin::mysql::schema;
use crate::origin::mysql::shape::{FREE_ALLOWANCE, Shape};
use crate::origin::mysql::sql::{TableName, quote, same_name};

/// The most keys in one lookup. Longer lists gain little, and make their first key wait.
pub(super) const BATCH: usize = 256;

pub(super) struct Plan {
    table: TableName,
    pub shape: Shape,
    pub keys: Keys,
    /// Whether an index guarantees one row for each key.
    pub unique: bool,
    pub indexed: bool,
    /// The key columns to page by, in the order of their index.
    pub order: Vec<usize>,
    /// For 1, 2, 4 ... keys. Lists are padded to these lengths, so that few statements are prepared.
    lookups: Vec<Arc<str>>,
}

impl Plan {
    pub async fn learn(table: &Table) -> Result<Plan, Error> {
        let names = table.columns.iter().map(String::as_str).chain(table.key_names()).map(quote).join(", ");
        let described = table.database.columns(&format!("SELECT {names} FROM {}", table.name)).await?;
        let (values, keys) = described.split_at(table.columns.len().min(described.len()));
        let shape = Shape::learn(&table.database, values, table.object, keys.len()).await?;
        let columns = schema::columns(&table.database, &table.name).await?;
        let keys = Keys::new(&table.key, keys, &columns, shape.width())?;

        let indexes = schema::indexes(&table.database, &table.name).await?;
        let position = |column: &String| table.key_names().position(|name| same_name(name, column));
        let unique = indexes.iter().filter(|index| index.unique);
        let unique = unique.filter_map(|index| index.columns.iter().map(position).collect()).next();
        let mut plan = Plan {
            table: table.name.clone(),
            unique: unique.is_some(),
            indexed: indexes.iter().any(|index| table.is_key(&index.columns[0])),
            order: unique.unwrap_or_else(|| (0..keys.columns.len()).collect()),
            lookups: Vec::new(),
            shape,
            keys,
        };
        plan.lookups =
            (0..=BATCH.ilog2()).map(|power| plan.select(FREE_ALLOWANCE, &plan.source(1 << power))).collect();
        // Only if a plain key can be looked up does an error for another key say that it has no row.
        plan.try_lookup(&table.database).await?;
        Ok(plan)
    }

    /// The statement for `count` keys, which is a power of two.
    pub fn lookup(&self, count: usize) -> Arc<str> {
        self.lookups[count.ilog2() as usize].clone()
    }

    /// What follows FROM in a lookup of `count` keys.
    pub fn source(&self, count: usize) -> String {
        let keys = self.key_list();
        let condition = if count == 1 {
            keys.iter().map(|key| format!("{key} = ?")).join(" AND ")
        } else {
            let one = format!("({})", repeat_n("?", keys.len()).join(", "));
            format!("({}) IN ({})", keys.join(", "), repeat_n(one, count).join(", "))
        };
        format!("{} WHERE {condition}", self.table)
    }

    /// A page in key order. After a cursor, its parameters are each prefix of the cursor in turn:
    /// `a > ? OR (a = ? AND b > ?)` uses the index on both servers, and `(a, b) > (?, ?)` does not.
    pub fn page(&self, allowance: usize, after_cursor: bool, rows: usize) -> Arc<str> {
        let order: Vec<&str> = self.order.iter().map(|&n| &*self.keys.columns[n].sorted).collect();
        let mut conditions: Vec<String> =
            order.iter().map(|column| format!("{column} IS NOT NULL")).collect();
        if after_cursor {
            let past = |(n, column)| {
                let equal = order[..n].iter().map(|earlier| format!("{earlier} = ? AND ")).join("");
                format!("({equal}{column} > ?)")
            };
            conditions.push(format!("({})", order.iter().enumerate().map(past).join(" OR ")));
        }
        let (table, conditions, order) = (&self.table, conditions.join(" AND "), order.join(", "));
        self.select(allowance, &format!("{table} WHERE {conditions} ORDER BY {order} LIMIT {rows}"))
    }

    /// Runs a lookup that reads no row, but fails as any other would for its names, privileges or collations.
    pub async fn try_lookup(&self, database: &Database) -> Result<(), Error> {
        let params: Vec<_> = self.keys.columns.iter().filter_map(|column| column.sample()).collect();
        let sql = self.select(0, &format!("{} LIMIT 0", self.source(1)));
        Ok(database.run(&Statement { sql, params: &params, keep: true }, &mut ()).await?)
    }

    fn select(&self, allowance: usize, from: &str) -> Arc<str> {
        self.shape.statement(allowance, &self.key_list(), from).into()
    }

    pub fn key_list(&self) -> Vec<&str> {
        self.keys.columns.iter().map(|column| column.sql.as_str()).collect()
    }
}
