//! Which columns make a value, the SQL that selects them, and how a row becomes that value.
//!
//! The driver reads a whole row into memory before we see it. So the server is asked to hold back
//! columns that are over an allowance and to send their size, and we ask again with room reserved.

use std::io::{self, Write};
use std::sync::Arc;

use itertools::Itertools;
use sqlx::mysql::{MySqlColumn, MySqlRow};
use sqlx::{Column, Row};

use super::cell::{self, Kind};
use super::pieces::Joined;
use super::sql::{quote, same_name};
use super::{Database, TableName, schema};
use crate::origin::Error;

/// What a load may read with no reservation. `max_loads` of these fit in the process's fixed margin.
pub(super) const FREE_ALLOWANCE: usize = 32 << 10;

pub(super) struct Shape {
    columns: Vec<Selected>,
    /// A JSON object, rather than its one column alone.
    object: bool,
}

pub(super) struct Selected {
    pub sql: String,
    /// `"name":`
    label: String,
    /// Its kind, if it can be of any size. MariaDB's JSON, and any piece, look otherwise on the wire.
    pub unbounded: Option<Kind>,
}

impl Shape {
    pub async fn learn(
        database: &Arc<Database>,
        described: &[MySqlColumn],
        object: bool,
    ) -> Result<Shape, Error> {
        if let Some(name) = described.iter().map(|column| column.name().to_lowercase()).duplicates().next() {
            return Err(Error::mistake(format!("two columns are called {name}; rename one with AS")));
        }
        let mut columns = Vec::new();
        for column in described {
            let mut unbounded = cell::is_unbounded(column).then(|| Kind::of(column));
            if unbounded == Some(Kind::Text) && is_json_on_mariadb(database, column).await? {
                unbounded = Some(Kind::Json);
            }
            let label = format!("{}:", serde_json::Value::from(column.name()));
            columns.push(Selected { sql: quote(column.name()), label, unbounded });
        }
        Ok(Shape { columns, object })
    }

    /// Whether a row could be of any size.
    pub fn is_unbounded(&self) -> bool {
        self.columns.iter().any(|column| column.unbounded.is_some())
    }

    /// The columns of the value, then the size of the unbounded ones if there are any.
    fn select_list(&self, allowance: usize) -> String {
        let unbounded = self.columns.iter().filter(|column| column.unbounded.is_some());
        let size = unbounded.map(|column| format!("IFNULL(OCTET_LENGTH({}), 0)", column.sql)).join(" + ");
        let columns = self.columns.iter().map(|column| match &column.sql {
            sql if column.unbounded.is_some() => format!("IF({size} <= {allowance}, {sql}, NULL)"),
            sql => sql.clone(),
        });
        columns.chain(self.is_unbounded().then(|| format!("CAST({size} AS UNSIGNED)"))).join(", ")
    }

    /// Selects the value and then `keys`, holding back rows that are over `allowance`.
    pub fn statement(&self, allowance: usize, keys: &[&str], from: &str) -> String {
        let keys = keys.iter().map(|key| format!(", {key}")).join("");
        format!("SELECT {}{keys} FROM {from}", self.select_list(allowance))
    }

    /// How many columns come before the keys.
    pub fn width(&self) -> usize {
        self.columns.len() + usize::from(self.is_unbounded())
    }

    pub fn is_object(&self) -> bool {
        self.object
    }

    pub fn columns(&self) -> &[Selected] {
        &self.columns
    }
}

/// MariaDB's JSON is text with a binary collation, which the driver names BLOB, and a constraint.
async fn is_json_on_mariadb(database: &Arc<Database>, column: &MySqlColumn) -> Result<bool, Error> {
    if let Some(source) = column.origin().table_column()
        && column.type_info().to_string().ends_with("BLOB")
        && let Ok(table) = TableName::parse(&source.table, None)
        && let Some(definition) = schema::definition(database, &table).await?
    {
        return Ok(schema::json_columns(&definition).iter().any(|name| same_name(name, &source.name)));
    }
    Ok(false)
}

/// Reads the rows of one result.
pub(super) struct Reader<'a> {
    shape: &'a Shape,
    allowance: usize,
    size_column: Option<usize>,
    kinds: Vec<Kind>,
    /// Present if large columns come in pieces.
    pub joined: Option<Joined>,
}

/// What a row holds.
pub(super) enum Content {
    Value,
    Null,
    /// The server held back this many bytes.
    HeldBack(usize),
}

impl<'a> Reader<'a> {
    pub fn new(shape: &'a Shape, allowance: usize) -> Reader<'a> {
        let size_column = shape.is_unbounded().then_some(shape.columns.len());
        Reader { shape, allowance, size_column, kinds: Vec::new(), joined: None }
    }

    /// The kinds of all of the result's columns. Call this first for each row.
    #[inline]
    pub fn kinds(&mut self, row: &MySqlRow) -> &[Kind] {
        if self.kinds.is_empty() {
            self.kinds.extend(row.columns().iter().map(Kind::of));
            for (kind, column) in self.kinds.iter_mut().zip(&self.shape.columns) {
                if let Some(known) = column.unbounded.filter(|_| matches!(kind, Kind::Text | Kind::Binary)) {
                    *kind = known;
                }
            }
        }
        &self.kinds
    }

    pub fn content(&self, row: &MySqlRow) -> Content {
        let size = self.size_column.and_then(|index| cell::raw(row, index)).map_or(0, cell::little_endian);
        if size > self.allowance as u64 {
            Content::HeldBack(usize::try_from(size).unwrap_or(usize::MAX))
        } else if self.shape.object || cell::raw(row, 0).is_some() {
            Content::Value
        } else {
            Content::Null
        }
    }

    /// The value's bytes, from the row itself if they are there, or else written to `scratch`.
    pub fn value<'b>(&self, row: &'b MySqlRow, scratch: &'b mut Vec<u8>) -> &'b [u8] {
        if !self.shape.object && self.kinds[0].is_verbatim() {
            return cell::raw(row, 0).unwrap_or_default();
        }
        scratch.clear();
        self.write_value(row, scratch).expect("a vector takes any write");
        scratch
    }

    pub fn write_value(&self, row: &MySqlRow, out: &mut impl Write) -> io::Result<()> {
        if self.shape.object {
            return self.write_json(row, out);
        }
        self.kinds[0].write_text(self.cell(row, 0).unwrap_or_default(), out)
    }

    fn cell<'b>(&'b self, row: &'b MySqlRow, index: usize) -> Option<&'b [u8]> {
        let sent = cell::raw(row, index)?;
        Some(self.joined.as_ref().and_then(|joined| joined.column(index)).unwrap_or(sent))
    }

    /// Writes the row as JSON: an object, or its one column.
    pub fn write_json(&self, row: &MySqlRow, out: &mut impl Write) -> io::Result<()> {
        for (index, (column, kind)) in self.shape.columns.iter().zip(&self.kinds).enumerate() {
            if self.shape.object {
                out.write_all(if index == 0 { b"{" } else { b"," })?;
                out.write_all(column.label.as_bytes())?;
            }
            match self.cell(row, index) {
                Some(bytes) => kind.write_json(bytes, out)?,
                None => out.write_all(b"null")?,
            }
        }
        out.write_all(if self.shape.object { b"}" } else { b"" })
    }
}
