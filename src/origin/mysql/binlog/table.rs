//! One table that a watched route reads: where its columns lie in an event, and what a changed row drops.

use std::sync::Arc;

use super::cascades::Parent;
use super::lookup::Lookup;
use super::target::Target;
use crate::origin::mysql::cell::Kind;
use crate::origin::mysql::schema::Column;
use crate::origin::mysql::sql::TableName;

pub struct Table {
    pub name: TableName,
    pub drops: Drops,
    /// The positions of the columns whose changes make no difference to the route.
    pub unread: Vec<usize>,
    /// The types that its first event had, to notice an `ALTER` that was not logged.
    pub column_types: Option<Vec<u8>>,
    pub parents: Vec<Parent>,
}

pub enum Drops {
    /// What the values of these columns name.
    Tied { columns: Vec<KeyColumn>, target: Target },
    /// What a lookup finds for the value of this column.
    Joined { column: KeyColumn, lookup: Arc<Lookup> },
    /// The whole route, for this reason.
    Route(String),
}

impl Table {
    /// The tables whose changes can change this one.
    pub fn sources(&self) -> impl Iterator<Item = &TableName> {
        [&self.name].into_iter().chain(self.parents.iter().map(|parent| &parent.name))
    }
}

#[derive(Clone, Copy)]
pub struct KeyColumn {
    pub position: usize,
    pub key_type: KeyType,
}

/// How a key column's value appears in an event.
#[derive(Clone, Copy)]
pub enum KeyType {
    /// Only its low bytes count: the parser gets the sign wrong for MEDIUMINT, and wherever the event
    /// does not state it.
    Integer { bytes: usize, kind: Kind },
    /// UTF-8 text, or binary data.
    Bytes,
    /// BINARY(n), which loses its trailing zeros.
    Padded(usize),
    /// Text that is not converted, so that only its ASCII reads the same.
    Latin,
}

impl KeyType {
    pub fn of(column: &Column) -> Option<KeyType> {
        let kind = if column.full_type.contains("unsigned") { Kind::Unsigned } else { Kind::Signed };
        let integer = |bytes| Some(KeyType::Integer { bytes, kind });
        match &*column.data_type {
            // The first can change without being in the event, and the second is there in another form.
            _ if column.is_generated || column.full_type.contains("COMPRESSED") => None,
            "tinyint" => integer(1),
            "smallint" => integer(2),
            "mediumint" => integer(3),
            "int" => integer(4),
            "bigint" => integer(8),
            "binary" => column.octets.map(KeyType::Padded),
            "varbinary" | "tinyblob" | "blob" => Some(KeyType::Bytes),
            "char" | "varchar" | "tinytext" | "text" => match &*column.charset {
                "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Some(KeyType::Bytes),
                charset => charset.starts_with("latin").then_some(KeyType::Latin),
            },
            _ => None,
        }
    }
}
