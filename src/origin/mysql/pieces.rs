//! Large rows, sent by the server in pieces and joined here.
//!
//! The driver would read such a row into `malloc`'s memory, twice over from 16 MiB, and `malloc`
//! keeps what is freed. So one statement, which sees one version of the row, gives a result row
//! for each piece, and the pieces are joined in mappings that go straight back to the system.

use itertools::Itertools;
use memmap2::MmapMut;
use sqlx::Row;
use sqlx::mysql::MySqlRow;

use super::cell::{self, Kind};
use super::shape::Shape;
use crate::origin::Error;

/// The most that the driver is asked to read as one row.
pub(super) const PIECE: usize = 256 << 10;

/// Selects what [`Shape::statement`] does, then the piece's number and the last number.
pub(super) fn statement(shape: &Shape, allowance: usize, keys: &[&str], from: &str) -> String {
    let columns = || shape.columns().iter().enumerate();
    let large = || columns().filter(|(_, column)| column.unbounded.is_some());
    let step = PIECE / large().count().max(1);
    let lengths = || large().map(|(n, _)| format!("IFNULL(OCTET_LENGTH(c{n}), 0)"));
    let size = lengths().join(" + ");
    let more = format!("IF({size} <= {allowance}, GREATEST(0, {}) DIV {step}, 0)", lengths().join(", "));

    // As bytes, so that finding a piece does not mean counting characters.
    let inner = columns().map(|(n, column)| match (column.unbounded, &column.sql) {
        (Some(Kind::Text | Kind::Json), sql) => {
            format!("CONVERT(CONVERT({sql} USING utf8mb4) USING binary) AS c{n}")
        }
        (_, sql) => format!("{sql} AS c{n}"),
    });
    let inner = inner.chain(keys.iter().enumerate().map(|(n, key)| format!("{key} AS k{n}"))).join(", ");
    let outer = columns().map(|(n, column)| match column.unbounded {
        Some(_) => format!("SUBSTRING(c{n}, (piece - 1) * {step} + 1, {step})"),
        None => format!("c{n}"),
    });
    let outer =
        outer.chain([format!("CAST({size} AS UNSIGNED)")]).chain((0..keys.len()).map(|n| format!("k{n}")));
    // The LIMIT makes the server work the subquery out once. JSON_TABLE counts each row's pieces.
    format!(
        "SELECT {}, piece, CAST({more} + 1 AS UNSIGNED) FROM (SELECT {inner} FROM {from} LIMIT {}) AS whole, \
         JSON_TABLE(CONCAT('[0', REPEAT(',0', {more}), ']'), '$[*]' COLUMNS (piece FOR ORDINALITY)) AS pieces",
        outer.format(", "),
        i64::MAX
    )
}

/// The large columns of the row that is arriving.
pub(super) struct Joined {
    /// A mapping takes memory only as far as it is filled.
    columns: Vec<Option<(MmapMut, usize)>>,
    next_piece: u64,
}

impl Joined {
    pub fn new(shape: &Shape, allowance: usize) -> Result<Joined, Error> {
        let map = |_| MmapMut::map_anon(allowance).map(|map| (map, 0));
        let columns =
            shape.columns().iter().map(|column| column.unbounded.map(map).transpose()).try_collect();
        let columns = columns.map_err(|error| Error::key(format!("no memory for a large row: {error}")))?;
        Ok(Joined { columns, next_piece: 1 })
    }

    /// Takes one piece, and says whether it was its row's last.
    pub fn add(&mut self, row: &MySqlRow) -> Result<bool, Error> {
        let broken = || Error::key("the server sent the pieces of a large row out of order");
        let number =
            |from_end: usize| cell::raw(row, row.len().checked_sub(from_end)?).map(cell::little_endian);
        let (piece, last) =
            number(2).zip(number(1)).filter(|&(piece, _)| piece == self.next_piece).ok_or_else(broken)?;
        for (index, column) in self.columns.iter_mut().enumerate() {
            if let Some((map, len)) = column {
                let (start, bytes) =
                    (if piece == 1 { 0 } else { *len }, cell::raw(row, index).unwrap_or_default());
                *len = start + bytes.len();
                map.get_mut(start..*len).ok_or_else(broken)?.copy_from_slice(bytes);
            }
        }
        self.next_piece = if piece == last { 1 } else { piece + 1 };
        Ok(piece == last)
    }

    pub fn column(&self, index: usize) -> Option<&[u8]> {
        self.columns.get(index)?.as_ref().map(|(map, len)| &map[..*len])
    }
}
