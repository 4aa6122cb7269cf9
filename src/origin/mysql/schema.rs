//! What the server says about a table. Everything here needs only `SELECT` on that table.

use std::sync::Arc;

use itertools::Itertools;

use super::sql::{Token, Tokens};
use super::{Database, TableName};
use crate::origin::{Error, Fault};

pub struct Index {
    pub unique: bool,
    pub columns: Vec<String>,
}

pub async fn indexes(database: &Arc<Database>, table: &TableName) -> Result<Vec<Index>, Error> {
    let sql = "SELECT INDEX_NAME, NON_UNIQUE, COLUMN_NAME FROM information_schema.STATISTICS \
               WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY INDEX_NAME, SEQ_IN_INDEX";
    let rows = database.ask(sql, &[&table.database, &table.table]).await?;
    let index = |parts: &[Vec<String>]| Index {
        unique: parts[0][1] == "0",
        columns: parts.iter().map(|part| part[2].clone()).collect(),
    };
    Ok(rows.chunk_by(|a, b| a[0] == b[0]).map(index).collect())
}

pub async fn is_view(database: &Arc<Database>, table: &TableName) -> Result<bool, Error> {
    let sql = "SELECT 1 FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND TABLE_TYPE = 'VIEW'";
    Ok(!database.ask(sql, &[&table.database, &table.table]).await?.is_empty())
}

/// The table's `CREATE TABLE`, if this user may see it. MariaDB's `information_schema` hides
/// constraints from a user who can only read.
pub async fn definition(database: &Arc<Database>, table: &TableName) -> Result<Option<String>, Error> {
    match database.ask(&format!("SHOW CREATE TABLE {table}"), &[]).await {
        Ok(rows) => Ok(rows.into_iter().flatten().nth(1)),
        Err(failure) if failure.number.is_some() && failure.error.fault != Fault::Outage => Ok(None),
        Err(failure) => Err(failure.error),
    }
}

/// The columns that MariaDB calls JSON: text with `CHECK (json_valid(column))`.
pub(super) fn json_columns(definition: &str) -> Vec<String> {
    let checks = Tokens::new(definition).without_places().tuple_windows();
    let column = |(function, _, column): (Token, Token, Token)| {
        column.name().filter(|_| function.is("json_valid")).map(String::from)
    };
    checks.filter_map(column).collect()
}
