//! One column of one row, from the binary protocol to text or JSON.
//!
//! Types are taken from each result and never remembered, so a changed table cannot be misread.

use std::io::{self, Write};

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use sqlx::mysql::{MySqlColumn, MySqlRow};
use sqlx::{Column, Decode, MySql, Row, Type, TypeInfo};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Signed,
    Unsigned,
    Bit,
    Float,
    Decimal,
    Date,
    DateTime,
    Time,
    Text,
    Json,
    Binary,
}

impl Kind {
    pub fn of(column: &MySqlColumn) -> Kind {
        let info = column.type_info();
        match info.name() {
            "BIT" => Kind::Bit,
            "YEAR" => Kind::Unsigned,
            // The driver calls every TINYINT(1) a BOOLEAN, signed or not.
            _ if <u64 as Type<MySql>>::compatible(info) => Kind::Unsigned,
            _ if <i64 as Type<MySql>>::compatible(info) => Kind::Signed,
            "FLOAT" | "DOUBLE" => Kind::Float,
            "DECIMAL" => Kind::Decimal,
            "DATE" => Kind::Date,
            "DATETIME" | "TIMESTAMP" => Kind::DateTime,
            "TIME" => Kind::Time,
            "JSON" => Kind::Json,
            // By collation, since text in a `_bin` collation is named VARBINARY or BLOB.
            name if name == "SET" || <str as Type<MySql>>::compatible(info) => Kind::Text,
            _ => Kind::Binary,
        }
    }

    pub fn is_temporal(self) -> bool {
        matches!(self, Kind::Date | Kind::DateTime | Kind::Time)
    }

    /// Whether the bytes on the wire are already the text.
    pub fn is_verbatim(self) -> bool {
        matches!(self, Kind::Decimal | Kind::Text | Kind::Json | Kind::Binary)
    }

    /// Writes the value as the `mysql` client shows it. BIT is a number.
    pub fn write_text(self, bytes: &[u8], out: &mut impl Write) -> io::Result<()> {
        let mut digits = itoa::Buffer::new();
        let field = |at: usize, len: usize| little_endian(bytes.get(at..at + len).unwrap_or_default());
        match self {
            Kind::Unsigned => out.write_all(digits.format(little_endian(bytes)).as_bytes()),
            Kind::Signed => {
                let unused = 64 - 8 * bytes.len().clamp(1, 8);
                out.write_all(digits.format((little_endian(bytes) << unused) as i64 >> unused).as_bytes())
            }
            Kind::Bit => {
                write!(out, "{}", bytes.iter().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte)))
            }
            Kind::Float if bytes.len() == 4 => {
                Ok(serde_json::to_writer(out, &f32::from_bits(field(0, 4) as u32))?)
            }
            Kind::Float => Ok(serde_json::to_writer(out, &f64::from_bits(field(0, 8)))?),
            // A length comes first, and fields that are zero are left off the end.
            Kind::Date => write!(out, "{:04}-{:02}-{:02}", field(1, 2), field(3, 1), field(4, 1)),
            Kind::DateTime => {
                Kind::Date.write_text(bytes, out)?;
                write!(out, " {:02}:{:02}:{:02}", field(5, 1), field(6, 1), field(7, 1))?;
                write_fraction(field(8, 4), out)
            }
            Kind::Time => {
                let (sign, hours) = (if field(1, 1) == 1 { "-" } else { "" }, field(2, 4) * 24 + field(6, 1));
                write!(out, "{sign}{hours:02}:{:02}:{:02}", field(7, 1), field(8, 1))?;
                write_fraction(field(9, 4), out)
            }
            Kind::Decimal | Kind::Text | Kind::Json | Kind::Binary => out.write_all(bytes),
        }
    }

    /// Writes the value as JSON: numbers as numbers, JSON nested, and binary data in base64.
    pub fn write_json(self, bytes: &[u8], out: &mut impl Write) -> io::Result<()> {
        match self {
            Kind::Signed | Kind::Unsigned | Kind::Bit | Kind::Float => self.write_text(bytes, out),
            Kind::Decimal => {
                // ZEROFILL pads with zeros, which JSON forbids.
                let padding = bytes.windows(2).take_while(|pair| pair[0] == b'0' && pair[1] != b'.').count();
                out.write_all(&bytes[padding..])
            }
            Kind::Date | Kind::DateTime | Kind::Time => {
                out.write_all(b"\"")?;
                self.write_text(bytes, out)?;
                out.write_all(b"\"")
            }
            // MariaDB keeps JSON as text, and its check can be turned off.
            Kind::Json if serde_json::from_slice::<&serde_json::value::RawValue>(bytes).is_ok() => {
                out.write_all(bytes)
            }
            Kind::Text | Kind::Json => Ok(serde_json::to_writer(out, &String::from_utf8_lossy(bytes))?),
            Kind::Binary => write!(out, "\"{}\"", Base64Display::new(bytes, &STANDARD)),
        }
    }
}

pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn write_fraction(microseconds: u64, out: &mut impl Write) -> io::Result<()> {
    match microseconds {
        0 => Ok(()),
        _ if microseconds.is_multiple_of(1000) => write!(out, ".{:03}", microseconds / 1000),
        _ => write!(out, ".{microseconds:06}"),
    }
}

/// Whether a column's type lets it hold more than 64 KiB. The wire does not tell TEXT from LONGTEXT.
pub(super) fn is_unbounded(column: &MySqlColumn) -> bool {
    let name = column.type_info().name();
    name.ends_with("TEXT") || name.ends_with("BLOB") || matches!(name, "JSON" | "GEOMETRY")
}

/// A column's bytes on the wire, or `None` for NULL. The driver's own test takes a zero date for NULL.
#[inline]
pub(super) fn raw(row: &MySqlRow, index: usize) -> Option<&[u8]> {
    <&[u8] as Decode<MySql>>::decode(row.try_get_raw(index).ok()?).ok()
}

/// A column as the `mysql` client shows it, or `None` for NULL.
pub(super) fn text(row: &MySqlRow, column: &MySqlColumn) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    Kind::of(column).write_text(raw(row, column.ordinal())?, &mut text).ok().map(|()| text)
}

/// Every column as text, with NULL as the empty string.
pub(super) fn texts(row: &MySqlRow) -> Vec<String> {
    let text = |column| String::from_utf8_lossy(&text(row, column).unwrap_or_default()).into_owned();
    row.columns().iter().map(text).collect()
}
