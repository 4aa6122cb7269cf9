//! One event's bytes. Its header, and the table that it is about, are read here without parsing the rest:
//! most events are about tables that nobody watches, and a large one has been cut short.

use std::io;

use mysql_common::binlog::consts::EventType;
use mysql_common::binlog::events::{self, FormatDescriptionEvent, TableMapEvent};
use mysql_common::constants::ColumnType;
use mysql_common::io::ParseBuf;

use crate::origin::mysql::cell::little_endian;

pub const HEADER: usize = 19;
/// A table's id and the event's flags, which start the body of a table map and of rows.
const TABLE_ID: usize = 6;
const FLAGS: usize = 2;
const LAST_ROWS_OF_STATEMENT: u8 = 1;

/// Types that `mysql_common` has no name for.
const HEARTBEAT_V2: u8 = 41;
const MARIADB_ANNOTATE_ROWS: u8 = 160;
const MARIADB_CHECKPOINT: u8 = 161;
const MARIADB_GTID: u8 = 162;
const MARIADB_GTID_LIST: u8 = 163;
const MARIADB_START_ENCRYPTION: u8 = 164;
const MARIADB_COMPRESSED_ROWS: std::ops::RangeInclusive<u8> = 166..=171;
const MARIADB_BLOB_COMPRESSED: u8 = 140;
const MARIADB_VARCHAR_COMPRESSED: u8 = 141;

/// What the decoder makes of an event's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    TableMap,
    Rows,
    CompressedRows,
    MariaDbGtid,
    Heartbeat,
    /// It lies between transactions, and changes nothing.
    Marker,
    /// It only accompanies another event, and may be large.
    Annotation,
    /// It has to be parsed whole.
    Other,
}

#[derive(Clone, Copy)]
pub struct Event<'a>(&'a [u8]);

impl<'a> Event<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Event<'a>> {
        (bytes.len() >= HEADER).then_some(Event(bytes))
    }

    fn word(self, at: usize) -> u32 {
        little_endian(&self.0[at..at + 4]) as u32
    }

    pub fn seconds(self) -> u32 {
        self.word(0)
    }

    pub fn server_id(self) -> u32 {
        self.word(5)
    }

    /// Its size in the binlog.
    pub fn size(self) -> usize {
        self.word(9) as usize
    }

    /// Where it ends in its file. It is zero for an event that has no place of its own there.
    pub fn end(self) -> u64 {
        self.word(13).into()
    }

    pub fn is_whole(self) -> bool {
        self.0.len() == self.size()
    }

    pub fn body(self) -> &'a [u8] {
        &self.0[HEADER..]
    }

    pub fn kind(self) -> Kind {
        use EventType::*;
        match (self.0[4], EventType::try_from(self.0[4])) {
            (_, Ok(TABLE_MAP_EVENT)) => Kind::TableMap,
            (_, Ok(WRITE_ROWS_EVENT_V1 | UPDATE_ROWS_EVENT_V1 | DELETE_ROWS_EVENT_V1))
            | (_, Ok(WRITE_ROWS_EVENT | UPDATE_ROWS_EVENT | DELETE_ROWS_EVENT | PARTIAL_UPDATE_ROWS_EVENT)) => {
                Kind::Rows
            }
            (number, _) if MARIADB_COMPRESSED_ROWS.contains(&number) => Kind::CompressedRows,
            (MARIADB_GTID, _) => Kind::MariaDbGtid,
            (HEARTBEAT_V2, _) | (_, Ok(HEARTBEAT_EVENT)) => Kind::Heartbeat,
            (MARIADB_CHECKPOINT | MARIADB_GTID_LIST | MARIADB_START_ENCRYPTION, _)
            | (_, Ok(STOP_EVENT | PREVIOUS_GTIDS_EVENT)) => Kind::Marker,
            (MARIADB_ANNOTATE_ROWS, _)
            | (_, Ok(ROWS_QUERY_EVENT | IGNORABLE_EVENT | INTVAR_EVENT | RAND_EVENT | USER_VAR_EVENT))
            | (_, Ok(BEGIN_LOAD_QUERY_EVENT | APPEND_BLOCK_EVENT | DELETE_FILE_EVENT))
            | (_, Ok(TRANSACTION_CONTEXT_EVENT | VIEW_CHANGE_EVENT)) => Kind::Annotation,
            _ => Kind::Other,
        }
    }

    pub fn parse(self, format: &FormatDescriptionEvent<'_>) -> io::Result<events::Event> {
        if !self.is_whole() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        events::Event::read(format, self.0)
    }

    /// Of a table map or of rows.
    pub fn table_id(self) -> Option<u64> {
        self.body().get(..TABLE_ID).map(little_endian)
    }

    /// Of rows. Table maps are valid only until then.
    pub fn ends_statement(self) -> bool {
        self.body().get(TABLE_ID).is_some_and(|flags| flags & LAST_ROWS_OF_STATEMENT != 0)
    }

    pub fn mapped_table(self) -> Option<MappedTable<'a>> {
        let mut rest = ParseBuf(self.body().get(TABLE_ID + FLAGS..)?);
        let mut name = || {
            let name = str::from_utf8(rest.checked_eat_u8_str()?).ok()?;
            rest.checked_eat_u8().map(|_nul| name)
        };
        let (database, name) = (name()?, name()?);
        let column_types = rest.checked_eat_lenenc_str()?;
        let types_start = self.0.len() - rest.len() - column_types.len();
        Some(MappedTable { database, name, column_types, event: self, types_start })
    }
}

/// The start of a table map.
pub struct MappedTable<'a> {
    pub database: &'a str,
    pub name: &'a str,
    pub column_types: &'a [u8],
    event: Event<'a>,
    types_start: usize,
}

impl MappedTable<'_> {
    /// `mysql_common` does not know MariaDB's compressed columns, which lie in a row as plain ones do.
    pub fn parse(&self, format: &FormatDescriptionEvent<'_>) -> io::Result<TableMapEvent<'static>> {
        let mut bytes = self.event.0.to_vec();
        for column_type in &mut bytes[self.types_start..][..self.column_types.len()] {
            *column_type = match *column_type {
                MARIADB_BLOB_COMPRESSED => ColumnType::MYSQL_TYPE_BLOB as u8,
                MARIADB_VARCHAR_COMPRESSED => ColumnType::MYSQL_TYPE_VARCHAR as u8,
                other => other,
            };
        }
        Ok(Event(&bytes).parse(format)?.read_event::<TableMapEvent<'_>>()?.into_owned())
    }
}
