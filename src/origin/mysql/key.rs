//! A table's key columns: binding a cache key to them, and reading the cache key back from a row.
//!
//! The server's `=` is loose: `'01'` finds row 1, and `CAFE` finds `café`. So each column is bound
//! as its own type, and a row counts only if its key reads back as the requested one, byte for byte.

use sqlx::mysql::{MySqlColumn, MySqlRow};
use sqlx::{Column, TypeInfo};

use super::cell::{self, Kind};
use super::database::Param;
use super::fault::Failure;
use super::schema;
use super::sql::quote;
use crate::origin::{Error, Request};
use crate::template::{self, Capture, Template};

pub(super) struct KeyColumn {
    pub sql: String,
    /// The expression to page by. An ENUM sorts by its position but compares as text.
    pub sorted: String,
    kind: Kind,
}

impl Kind {
    /// `text` as a parameter of this kind, if a column of this kind could hold it.
    pub(super) fn param(self, text: &[u8]) -> Option<Param<'_>> {
        let integer = || match template::Kind::Int.capture(text)? {
            Capture::Int(number) => Some(number),
            Capture::Text(_) => None,
        };
        match self {
            Kind::Signed => integer()?.try_into().ok().map(Param::Signed),
            Kind::Unsigned | Kind::Bit => integer()?.try_into().ok().map(Param::Unsigned),
            Kind::Binary => Some(Param::Bytes(text)),
            _ => str::from_utf8(text).ok().map(Param::Text),
        }
    }
}

impl KeyColumn {
    pub fn param<'a>(&self, text: &'a [u8]) -> Option<Param<'a>> {
        self.kind.param(text)
    }

    /// A parameter of the column's own type, to try a statement with.
    pub fn sample(&self) -> Option<Param<'static>> {
        self.param(if self.kind.is_temporal() { b"2001-01-01 01:01:01" } else { b"1" })
    }
}

pub(super) struct Keys {
    template: Template,
    /// In the order of the template's fields.
    pub columns: Vec<KeyColumn>,
    /// Where they start in a row.
    first: usize,
}

impl Keys {
    /// `schema` tells what `described` does not: the driver names a SET, and an ENUM with a binary
    /// collation, as it names CHAR and BINARY.
    pub fn new(
        template: &Template,
        described: &[MySqlColumn],
        schema: &[schema::Column],
        first: usize,
    ) -> Result<Keys, Error> {
        let column = |column: &MySqlColumn| {
            let (sql, kind, name) = (quote(column.name()), Kind::of(column), column.type_info().name());
            if matches!(kind, Kind::Float | Kind::Json) {
                return Err(Error::mistake(format!(
                    "the key column {sql} is {name}, which cannot be matched exactly; use another column, or a query"
                )));
            }
            let listed = schema::find(schema, column.name())
                .is_some_and(|column| matches!(&*column.data_type, "enum" | "set"));
            Ok(KeyColumn { sorted: if listed { format!("CONCAT({sql})") } else { sql.clone() }, sql, kind })
        };
        Ok(Keys {
            template: template.clone(),
            columns: described.iter().map(column).collect::<Result<_, _>>()?,
            first,
        })
    }

    /// Whether `failure` only says that one of `params` is nothing that its column could hold: an emoji
    /// against latin1, or text that is no date.
    pub fn cannot_hold(&self, params: &[Param<'_>], failure: &Failure) -> bool {
        (failure.is_about_charsets() && !params.iter().all(Param::is_ascii))
            || (failure.is_about_dates() && self.columns.iter().any(|column| column.kind.is_temporal()))
    }

    /// Appends a request's parameters. It appends none, and says no, if no row could have this key.
    pub fn bind<'a>(&self, request: &'a Request, params: &mut Vec<Param<'a>>) -> bool {
        let (before, mut at) = (params.len(), self.template.prefix().len());
        for ((column, field), capture) in
            self.columns.iter().zip(self.template.fields()).zip(&request.captures)
        {
            let len = match capture {
                Capture::Text(text) => text.len(),
                Capture::Int(number) => itoa::Buffer::new().format(*number).len(),
            };
            params.extend(request.key.get(at..at + len).and_then(|text| column.param(text)));
            at += len + field.suffix.len();
        }
        let bound = params.len() == before + self.columns.len();
        if !bound {
            params.truncate(before);
        }
        bound
    }

    /// Appends the text of a row's `n`th key column.
    pub fn write_column(&self, n: usize, row: &MySqlRow, kinds: &[Kind], out: &mut Vec<u8>) -> Option<()> {
        kinds.get(self.first + n)?.write_text(cell::raw(row, self.first + n)?, out).ok()
    }

    /// The row's cache key, written in `key`, if some key names this row.
    pub fn of_row<'a>(&self, row: &MySqlRow, kinds: &[Kind], key: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        write_key(&self.template, key, |n, key| self.write_column(n, row, kinds, key))
    }
}

/// Writes a row's cache key in `key`, for reads and for the binlog alike. `write_column` appends the text of
/// the `n`th key column, or gives `None` for NULL. The result is `None` if no key names this row.
pub(super) fn write_key<'a>(
    template: &Template,
    key: &'a mut Vec<u8>,
    mut write_column: impl FnMut(usize, &mut Vec<u8>) -> Option<()>,
) -> Option<&'a [u8]> {
    let fields = template.fields();
    let mut captures = Vec::new();
    key.clear();
    key.extend_from_slice(template.prefix().as_bytes());
    for (n, field) in fields.iter().enumerate() {
        let start = key.len();
        write_column(n, key)?;
        if fields.len() > 1 {
            captures.push(field.kind.capture(&key[start..])?);
        }
        key.extend_from_slice(field.suffix.as_bytes());
    }
    // With several columns, a separator inside one of them can make the key of another row.
    let named = if fields.len() > 1 { template.captures(key)? == captures } else { template.matches(key) };
    named.then_some(key)
}
