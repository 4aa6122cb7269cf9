//! Reading one key's value, of any size, within the memory budget.
//!
//! The first attempt reserves nothing, and only measures a value that turns out large. The next
//! reserves room for the value and for what the driver holds of its largest row.

use std::io::{self, Write};
use std::sync::Arc;

use sqlx::mysql::MySqlRow;

use super::cell::Kind;
use super::database::{Database, Param, Sink, Statement};
use super::fault::Failure;
use super::row_buffers;
use super::shape::{Content, FREE_ALLOWANCE, Reader, Shape};
use crate::origin::{Answer, Body, Error, Room};

/// A value that outgrows its reservation this many times in a row is a failed load.
const ATTEMPTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rows {
    /// A second row is an error.
    One,
    /// A JSON array.
    All,
}

/// Says whether a row is the one that was asked for, and not another that its collation matches.
pub(super) type Filter<'a> = dyn Fn(&MySqlRow, &[Kind]) -> bool + Sync + 'a;

pub(super) struct Single<'a> {
    pub database: &'a Database,
    pub shape: &'a Shape,
    pub rows: Rows,
    /// The statement for the first attempt.
    pub usual: Arc<str>,
    /// What follows FROM in that statement, and the columns that it selects for `filter`.
    pub from: &'a str,
    pub keys: &'a [&'a str],
    pub params: &'a [Param<'a>],
    pub filter: &'a Filter<'a>,
}

/// The sizes of a value and of its largest row.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    value: usize,
    row: usize,
}

impl Size {
    pub fn of_row(row: usize) -> Size {
        Size { value: row, row }
    }
}

pub(super) fn several_rows() -> Error {
    Error::key("several rows match this key; make the key unique, or use a query with rows = \"all\"")
}

impl Single<'_> {
    /// `size` is what is known of the value so far.
    pub async fn read(&self, mut size: Size, room: &Room) -> Result<Answer, Failure> {
        for _ in 0..ATTEMPTS {
            let reserved = room.admit(size.value as u64)?;
            // A little more, so that a row which is being edited does not slip away each time.
            let allowance = FREE_ALLOWANCE + size.row;
            let mut output = Output { small: Vec::new(), body: None, written: 0, room };
            if reserved > 0 {
                // Base64 adds a third, and escapes seldom add more.
                let json = self.shape.is_object() || self.rows == Rows::All;
                let value = if json { room.max_size().min(reserved + reserved / 3) } else { reserved };
                output.body = Some(room.body_in(room.reserve(value + row_buffers::held_for(size.row)).await));
            }
            let reader = Reader::new(self.shape, allowance);
            let sql = match size.row {
                0 => self.usual.clone(),
                _ => self.shape.statement(allowance, self.keys, self.from).into(),
            };
            let mut attempt =
                Attempt { single: self, reader, output, rows: 0, null: false, held_back: Size::default() };
            let statement = Statement { sql, params: self.params, keep: size.row == 0 };
            self.database.run(&statement, &mut attempt).await?;
            let Attempt { mut output, rows, null, held_back, .. } = attempt;
            if self.rows == Rows::All {
                output.push(if rows == 0 { b"[]" } else { b"]" })?;
            } else if rows == 0 || null {
                return Ok(Answer::Absent);
            }
            let value = match output.body {
                Some(body) if held_back.row == 0 => body.finish(),
                None if held_back.row == 0 && output.written == output.small.len() => {
                    room.copy(&output.small).await?
                }
                _ => {
                    size = Size { value: output.written + held_back.value, row: size.row.max(held_back.row) };
                    continue;
                }
            };
            return Ok(Answer::Found { value, etag: None });
        }
        Err(Error::key("the value kept growing while it was being read").into())
    }
}

struct Attempt<'a> {
    single: &'a Single<'a>,
    reader: Reader<'a>,
    output: Output<'a>,
    rows: usize,
    null: bool,
    held_back: Size,
}

impl Sink for Attempt<'_> {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        if !(self.single.filter)(row, self.reader.kinds(row)) {
            return Ok(());
        }
        self.rows += 1;
        match self.single.rows {
            Rows::One if self.rows > 1 => return Err(several_rows()),
            Rows::One => {}
            Rows::All => self.output.push(if self.rows == 1 { b"[" } else { b"," })?,
        }
        match (self.reader.content(row), self.single.rows) {
            (Content::HeldBack(bytes), _) => {
                self.held_back =
                    Size { value: self.held_back.value + bytes, row: self.held_back.row.max(bytes) };
                Ok(())
            }
            (Content::Null, Rows::One) => {
                self.null = true;
                Ok(())
            }
            (_, Rows::One) => self.reader.write_value(row, &mut self.output),
            (_, Rows::All) => self.reader.write_json(row, &mut self.output),
        }
        .map_err(|error| Error::key(error.to_string()))
    }
}

/// Where a value goes: to its reserved body, or to a small buffer past which it is only counted.
struct Output<'a> {
    small: Vec<u8>,
    body: Option<Body<'a>>,
    written: usize,
    room: &'a Room,
}

impl Output<'_> {
    fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.written = self.room.admit((self.written + bytes.len()) as u64)?;
        match &mut self.body {
            Some(body) => body.push(bytes)?,
            None if self.written <= 2 * FREE_ALLOWANCE => self.small.extend_from_slice(bytes),
            None => {}
        }
        Ok(())
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
