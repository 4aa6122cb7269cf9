//! The MySQL and MariaDB backend.
//!
//! A [`Database`] is one `[backend]`: its address and its connections. Each route reads through it
//! from a [`Source`]: a table, whose keys are batched and can be listed, or a query.

mod address;
mod cell;
mod database;
mod fault;
mod key;
mod learned;
mod pieces;
mod query;
pub mod schema;
mod shape;
mod single;
pub mod sql;
mod table;

use std::sync::Arc;

use super::Backend;
use crate::template::Template;
pub use address::Address;
pub use database::Database;
pub use sql::TableName;

/// Where a route's values are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// `table` is `name` or `database.name`. Each capture of the key is named after its column.
    Table { table: String, select: Select },
    /// SQL with a `:name` for each capture of the key.
    Query { sql: String, rows: Rows },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Select {
    /// The column's bytes.
    One(String),
    /// A JSON object of these columns.
    Object(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// A second row is an error.
    One,
    /// A JSON array.
    All,
}

/// Makes a route's backend, without connecting. An error says what to change in the route.
pub fn backend(database: &Arc<Database>, key: &Template, source: Source) -> Result<Arc<dyn Backend>, String> {
    let database = database.clone();
    Ok(match source {
        Source::Table { table, select } => Arc::new(table::Table::new(database, key, &table, select)?),
        Source::Query { sql, rows } => Arc::new(query::Query::new(database, key, &sql, rows)?),
    })
}
