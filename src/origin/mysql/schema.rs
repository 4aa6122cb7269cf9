//! What the server says about a table. Everything here needs only `SELECT` on that table.

use itertools::Itertools;

use super::database::Database;
use super::sql::{TableName, Token, Tokens, same_name};
use crate::origin::{Error, Fault};

pub struct Index {
    pub unique: bool,
    pub columns: Vec<String>,
}

pub async fn indexes(database: &Database, table: &TableName) -> Result<Vec<Index>, Error> {
    let sql = "SELECT INDEX_NAME, NON_UNIQUE, COLUMN_NAME FROM information_schema.STATISTICS \
               WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY INDEX_NAME, SEQ_IN_INDEX";
    let rows = database.ask(sql, &[&table.database, &table.table]).await?;
    let index = |parts: &[Vec<String>]| Index {
        unique: parts[0][1] == "0",
        columns: parts.iter().map(|part| part[2].clone()).collect(),
    };
    Ok(rows.chunk_by(|a, b| a[0] == b[0]).map(index).collect())
}

pub struct Column {
    pub name: String,
    /// From 0. Binlog events name no columns by default.
    pub position: usize,
    /// Such as `int`.
    pub data_type: String,
    /// Such as `int(10) unsigned`.
    pub full_type: String,
    pub charset: String,
    pub collation: String,
    pub octets: Option<usize>,
    pub is_generated: bool,
}

/// The columns that this user may read. A table that is missing has none.
pub async fn columns(database: &Database, table: &TableName) -> Result<Vec<Column>, Error> {
    let sql = "SELECT COLUMN_NAME, ORDINAL_POSITION, DATA_TYPE, COLUMN_TYPE, CHARACTER_SET_NAME, COLLATION_NAME, \
               CHARACTER_OCTET_LENGTH, GENERATION_EXPRESSION FROM information_schema.COLUMNS \
               WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION";
    let column = |row: Vec<String>| {
        let (name, position, data_type, full_type, charset, collation, octets, generated) =
            row.into_iter().collect_tuple()?;
        let position = position.parse::<usize>().ok()?.checked_sub(1)?;
        let (octets, is_generated) = (octets.parse().ok(), !generated.is_empty());
        Some(Column { name, position, data_type, full_type, charset, collation, octets, is_generated })
    };
    Ok(database.ask(sql, &[&table.database, &table.table]).await?.into_iter().filter_map(column).collect())
}

pub fn find<'a>(columns: &'a [Column], name: &str) -> Option<&'a Column> {
    columns.iter().find(|column| same_name(&column.name, name))
}

#[derive(PartialEq, Eq)]
pub enum TableKind {
    View,
    /// With its storage engine in capitals. In a versioned table, a DELETE is logged as an UPDATE.
    Table {
        engine: String,
        is_versioned: bool,
    },
}

/// `None` if this user can see nothing of that name.
pub async fn kind(database: &Database, table: &TableName) -> Result<Option<TableKind>, Error> {
    let sql = "SELECT TABLE_TYPE, UPPER(ENGINE) FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
    let row = database.ask(sql, &[&table.database, &table.table]).await?.concat();
    Ok(row.into_iter().collect_tuple().map(|(kind, engine)| match &*kind {
        "VIEW" => TableKind::View,
        "BASE TABLE" | "SYSTEM VERSIONED" => TableKind::Table { engine, is_versioned: kind != "BASE TABLE" },
        _ => TableKind::Table { engine: kind, is_versioned: false },
    }))
}

/// A view's query, if this user has SHOW VIEW on it.
pub async fn view_definition(database: &Database, view: &TableName) -> Result<Option<String>, Error> {
    let sql =
        "SELECT VIEW_DEFINITION FROM information_schema.VIEWS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
    Ok(database.ask(sql, &[&view.database, &view.table]).await?.concat().pop().filter(|sql| !sql.is_empty()))
}

/// The stored functions of a database that this user may call, in lower case.
pub async fn functions(database: &Database, schema: &str) -> Result<Vec<String>, Error> {
    let sql = "SELECT LOWER(ROUTINE_NAME) FROM information_schema.ROUTINES WHERE ROUTINE_SCHEMA = ? AND ROUTINE_TYPE = 'FUNCTION'";
    Ok(database.ask(sql, &[schema]).await?.concat())
}

/// The table's `CREATE TABLE`, if this user may see it. MariaDB's `information_schema` hides
/// constraints from a user who can only read.
pub async fn definition(database: &Database, table: &TableName) -> Result<Option<String>, Error> {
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
