//! Which columns make a value, the SQL that selects them, and how a row becomes that value.
//!
//! The driver reads a whole row into memory before we see it. So the server is asked to hold back
//! columns that are over an allowance and to send their size, and we ask again with room reserved.
//!
//! Labels and types come from each result. What is learned beforehand only decides what to hold back.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use itertools::Itertools;
use sqlx::mysql::{MySqlColumn, MySqlRow};
use sqlx::{Column, Row, TypeInfo};

use super::cell::{self, Kind};
use super::database::Database;
use super::schema;
use super::sql::{TableName, quote, same_name};
use crate::origin::{Error, Finding};

/// What a load may read with no reservation. `max_loads` of these fit in the process's fixed margin.
pub(super) const FREE_ALLOWANCE: usize = 32 << 10;

pub(super) struct Shape {
    columns: Vec<Selected>,
    /// A JSON object even if it has only one column.
    always_object: bool,
    /// How many key columns follow the value's in a result.
    keys: usize,
    /// A result had columns that were not there when this was learned.
    is_outdated: AtomicBool,
}

struct Selected {
    name: String,
    is_unbounded: bool,
    /// MariaDB's JSON looks like text on the wire.
    is_json: bool,
    kind: Kind,
    is_computed: bool,
}

impl Shape {
    pub async fn learn(
        database: &Database,
        described: &[MySqlColumn],
        always_object: bool,
        keys: usize,
    ) -> Result<Shape, Error> {
        if let Some(name) = described.iter().map(|column| column.name().to_lowercase()).duplicates().next() {
            return Err(Error::mistake(format!("two columns are called {name}; rename one with AS")));
        }
        let mut columns = Vec::new();
        for column in described {
            let (is_unbounded, kind) = (cell::is_unbounded(column), Kind::of(column));
            let is_json =
                kind == Kind::Json || (kind == Kind::Text && is_json_on_mariadb(database, column).await?);
            let is_computed = column.origin().table_column().is_none();
            columns.push(Selected { name: column.name().into(), is_unbounded, is_json, kind, is_computed });
        }
        Ok(Shape { columns, always_object, keys, is_outdated: AtomicBool::new(false) })
    }

    /// Whether a row could be of any size.
    pub fn is_unbounded(&self) -> bool {
        self.columns.iter().any(|column| column.is_unbounded)
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name)
    }

    /// Whether these are the columns that were learned.
    fn has(&self, columns: &[MySqlColumn]) -> bool {
        let learned = self.columns.iter().map(|column| (&*column.name, column.is_unbounded));
        learned.eq(columns.iter().map(|column| (column.name(), cell::is_unbounded(column))))
    }

    /// The columns of the value, then the size of the unbounded ones if there are any.
    fn select_list(&self, allowance: usize) -> String {
        let unbounded = self.columns.iter().filter(|column| column.is_unbounded);
        let size =
            unbounded.map(|column| format!("IFNULL(OCTET_LENGTH({}), 0)", quote(&column.name))).join(" + ");
        let columns = self.columns.iter().map(|column| match quote(&column.name) {
            sql if column.is_unbounded => format!("IF({size} <= {allowance}, {sql}, NULL) AS {sql}"),
            sql => sql,
        });
        columns.chain(self.is_unbounded().then(|| format!("CAST({size} AS UNSIGNED)"))).join(", ")
    }

    /// Selects the value and then `keys`, holding back rows that are over `allowance`.
    pub fn statement(&self, allowance: usize, keys: &[&str], from: &str) -> String {
        let keys = keys.iter().map(|key| format!(", {key}")).join("");
        format!("SELECT {}{keys} FROM {from}", self.select_list(allowance))
    }

    /// What stands in the way of a client that reads the value, or a list of them, as an integer.
    pub fn as_integer(&self, is_list: bool) -> Option<Finding> {
        let problem = |what: &str| {
            format!("type = \"int\" makes clients read an integer, but {what}; use type = \"str\"")
        };
        let [Selected { name, kind, is_computed, .. }] = &self.columns[..] else {
            return Some(Finding::Error(problem("the value is a JSON object")));
        };
        match kind {
            _ if is_list || self.always_object => Some(Finding::Error(problem("the value is JSON"))),
            Kind::Signed | Kind::Unsigned | Kind::Bit | Kind::Text | Kind::Binary | Kind::Json => None,
            // The sum of integers is a DECIMAL with no fraction, and the driver does not give the scale.
            Kind::Decimal if *is_computed => Some(Finding::Warning(
                problem(&format!("{name} is a DECIMAL, which may have a fraction"))
                    + ", or CAST it AS SIGNED",
            )),
            Kind::Decimal => Some(Finding::Error(problem(&format!("{name} is a DECIMAL")))),
            Kind::Float | Kind::Date | Kind::DateTime | Kind::Time => {
                Some(Finding::Error(problem(&format!("{name} is not one"))))
            }
        }
    }

    /// How many columns come before the keys.
    pub fn width(&self) -> usize {
        self.columns.len() + usize::from(self.is_unbounded())
    }

    pub fn is_object(&self) -> bool {
        self.always_object || self.columns.len() > 1
    }
}

/// MariaDB's JSON is text with a binary collation, which the driver names BLOB, and a constraint.
async fn is_json_on_mariadb(database: &Database, column: &MySqlColumn) -> Result<bool, Error> {
    if let Some(source) = column.origin().table_column()
        && column.type_info().name().ends_with("BLOB")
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
    /// `"name":` for each column of the value, if it is an object.
    labels: Vec<String>,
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
        Reader { shape, allowance, size_column, kinds: Vec::new(), labels: Vec::new() }
    }

    /// The kinds of all of the result's columns. Call this first for each row.
    #[inline]
    pub fn kinds(&mut self, row: &MySqlRow) -> &[Kind] {
        if self.kinds.is_empty() {
            self.describe(row.columns());
        }
        &self.kinds
    }

    fn describe(&mut self, columns: &[MySqlColumn]) {
        let shape = self.shape;
        let values = &columns[..self.size_column.unwrap_or(columns.len().saturating_sub(shape.keys))];
        self.kinds.extend(columns.iter().map(Kind::of));
        for (kind, column) in self.kinds.iter_mut().zip(values).filter(|(kind, _)| **kind == Kind::Text) {
            if shape.columns.iter().any(|known| known.is_json && known.name == column.name()) {
                *kind = Kind::Json;
            }
        }
        if shape.always_object || values.len() > 1 {
            self.labels
                .extend(values.iter().map(|column| format!("{}:", serde_json::Value::from(column.name()))));
        }
        if !shape.is_unbounded() && !shape.has(values) {
            shape.is_outdated.store(true, Relaxed);
        }
    }

    fn is_object(&self) -> bool {
        !self.labels.is_empty()
    }

    pub fn content(&self, row: &MySqlRow) -> Content {
        let size = self.size_column.and_then(|index| cell::raw(row, index)).map_or(0, cell::little_endian);
        if size > self.allowance as u64 {
            Content::HeldBack(usize::try_from(size).unwrap_or(usize::MAX))
        } else if self.is_object() || cell::raw(row, 0).is_some() {
            Content::Value
        } else {
            Content::Null
        }
    }

    /// The value's bytes, from the row itself if they are there, or else written to `scratch`.
    pub fn value<'b>(&self, row: &'b MySqlRow, scratch: &'b mut Vec<u8>) -> &'b [u8] {
        if !self.is_object() && self.kinds[0].is_verbatim() {
            return cell::raw(row, 0).unwrap_or_default();
        }
        scratch.clear();
        self.write_value(row, scratch).expect("a vector takes any write");
        scratch
    }

    pub fn write_value(&self, row: &MySqlRow, out: &mut impl Write) -> io::Result<()> {
        if self.is_object() {
            return self.write_json(row, out);
        }
        self.kinds[0].write_text(cell::raw(row, 0).unwrap_or_default(), out)
    }

    /// Writes the row as JSON: an object, or its one column.
    pub fn write_json(&self, row: &MySqlRow, out: &mut impl Write) -> io::Result<()> {
        if !self.is_object() {
            return self.write_cell(row, 0, out);
        }
        for (index, label) in self.labels.iter().enumerate() {
            out.write_all(if index == 0 { b"{" } else { b"," })?;
            out.write_all(label.as_bytes())?;
            self.write_cell(row, index, out)?;
        }
        out.write_all(b"}")
    }

    fn write_cell(&self, row: &MySqlRow, index: usize, out: &mut impl Write) -> io::Result<()> {
        match cell::raw(row, index) {
            Some(bytes) => self.kinds[index].write_json(bytes, out),
            None => out.write_all(b"null"),
        }
    }
}
