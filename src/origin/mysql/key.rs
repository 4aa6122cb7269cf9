//! A table's key columns: binding a cache key to them, and reading the cache key back from a row.
//!
//! The server's `=` is loose: `'01'` finds row 1, and `CAFE` finds `café`. So each column is bound
//! as its own type, and a row counts only if its key reads back as the requested one, byte for byte.

use sqlx::mysql::{MySqlColumn, MySqlRow};
use sqlx::{Column, TypeInfo};

use super::cell::{self, Kind};
use super::database::Param;
use super::sql::quote;
use crate::origin::{Error, Request};
use crate::template::{self, Capture, Template};

pub(super) struct KeyColumn {
    pub sql: String,
    /// The expression to page by. An ENUM sorts by its position but compares as text.
    pub sorted: String,
    kind: Kind,
}

impl KeyColumn {
    /// `text` as the column's own type, if any row could hold it.
    pub fn param<'a>(&self, text: &'a [u8]) -> Option<Param<'a>> {
        match self.kind {
            Kind::Signed | Kind::Unsigned | Kind::Bit => match template::Kind::Int.capture(text)? {
                Capture::Int(number) => self.integer(number),
                Capture::Text(_) => None,
            },
            Kind::Binary => Some(Param::Bytes(text)),
            _ => str::from_utf8(text).ok().map(Param::Text),
        }
    }

    fn integer(&self, number: i128) -> Option<Param<'static>> {
        match self.kind {
            Kind::Signed => number.try_into().ok().map(Param::Signed),
            _ => number.try_into().ok().map(Param::Unsigned),
        }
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
    pub fn new(template: &Template, described: &[MySqlColumn], first: usize) -> Result<Keys, Error> {
        let column = |column: &MySqlColumn| {
            let (sql, kind, name) = (quote(column.name()), Kind::of(column), column.type_info().name());
            if matches!(kind, Kind::Float | Kind::Json) {
                return Err(Error::mistake(format!(
                    "the key column {sql} is {name}, which cannot be matched exactly; use another column, or a query"
                )));
            }
            // The driver names a SET, and an ENUM with a binary collation, as it names CHAR and BINARY.
            let listed =
                ["ENUM", "SET"].iter().any(|flag| format!("{:?}", column.type_info()).contains(flag));
            Ok(KeyColumn { sorted: if listed { format!("CONCAT({sql})") } else { sql.clone() }, sql, kind })
        };
        Ok(Keys {
            template: template.clone(),
            columns: described.iter().map(column).collect::<Result<_, _>>()?,
            first,
        })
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
        let fields = self.template.fields();
        let mut captures = Vec::new();
        key.clear();
        key.extend_from_slice(self.template.prefix().as_bytes());
        for (n, field) in fields.iter().enumerate() {
            let start = key.len();
            self.write_column(n, row, kinds, key)?;
            if fields.len() > 1 {
                captures.push(field.kind.capture(&key[start..])?);
            }
            key.extend_from_slice(field.suffix.as_bytes());
        }
        // With several columns, a separator inside one of them can make the key of another row.
        let named = if fields.len() > 1 {
            self.template.captures(key)? == captures
        } else {
            self.template.matches(key)
        };
        named.then_some(key)
    }
}
