//! From a row event to the cache keys that it touches.

use mysql_async::Value;
use mysql_async::binlog::events::{RowsEventData, TableMapEvent};
use mysql_async::binlog::row::BinlogRow;
use mysql_async::binlog::value::BinlogValue;

use super::table::Parent;
use crate::template::Template;

#[derive(Clone, Copy)]
pub struct KeyColumn {
    pub position: usize,
    pub key_type: KeyType,
}

/// How to spell a column's value in an event as `SELECT` spells it.
#[derive(Clone, Copy)]
pub enum KeyType {
    /// The driver gets the sign wrong for MEDIUMINT, and wherever the event does not state it.
    Integer { bits: u32, signed: bool },
    /// UTF-8 text, or binary data.
    Bytes,
    /// BINARY(n), which loses its trailing zeros.
    Padded(usize),
    /// Text that is not converted, so that only its ASCII reads the same.
    Latin,
}

/// The event does not say which keys it touches.
pub struct Untraceable;

impl KeyType {
    fn write(self, value: &Value, key: &mut Vec<u8>) -> Result<(), Untraceable> {
        let mut digits = itoa::Buffer::new();
        let mut integer = |raw: u64, bits: u32, signed| match (raw << (64 - bits), signed) {
            (top, true) => key.extend(digits.format(top as i64 >> (64 - bits)).bytes()),
            (top, false) => key.extend(digits.format(top >> (64 - bits)).bytes()),
        };
        match (self, value) {
            (KeyType::Integer { bits, signed }, &Value::Int(raw)) => integer(raw as u64, bits, signed),
            (KeyType::Integer { bits, signed }, &Value::UInt(raw)) => integer(raw, bits, signed),
            (KeyType::Bytes, Value::Bytes(bytes)) => key.extend(bytes),
            (KeyType::Latin, Value::Bytes(bytes)) if bytes.is_ascii() => key.extend(bytes),
            (KeyType::Padded(len), Value::Bytes(bytes)) => {
                key.extend(bytes.iter().chain([&0; 255]).take(len))
            }
            _ => return Err(Untraceable),
        }
        Ok(())
    }
}

/// Where columns lie in an event's rows, which may leave some out (`binlog_row_image`).
struct Places {
    before: Option<usize>,
    after: Option<usize>,
}

impl Places {
    fn of(event: &RowsEventData<'_>, position: usize) -> Places {
        let [before, after] = [event.columns_before_image(), event.columns_after_image()]
            .map(|present| present.filter(|bits| bits.get(position).is_some_and(|bit| *bit)))
            .map(|present| present.map(|bits| bits[..position].count_ones()));
        Places { before, after }
    }
}

fn cell<'a>(row: &'a Option<BinlogRow>, place: Option<usize>) -> Option<&'a BinlogValue<'a>> {
    row.as_ref()?.as_ref(place?)
}

/// Gives the key of each row, before and after the change.
pub fn keys(
    event: &RowsEventData<'_>,
    map: &TableMapEvent<'_>,
    template: &Template,
    columns: &[KeyColumn],
    mut touched: impl FnMut(Vec<u8>),
) -> Result<(), Untraceable> {
    let places: Vec<Places> = columns.iter().map(|column| Places::of(event, column.position)).collect();
    for row in event.rows(map) {
        let (before, after) = row.map_err(|_| Untraceable)?;
        let old = places.iter().map(|places| cell(&before, places.before));
        // A column that an update leaves out has not changed.
        let new = places.iter().map(|places| cell(&after, places.after).or(cell(&before, places.before)));
        let old = if before.is_some() { key(template, columns, old)? } else { None };
        let new = if after.is_some() { key(template, columns, new)? } else { None };
        let new = new.filter(|new| old.as_ref() != Some(new));
        old.into_iter().chain(new).for_each(&mut touched);
    }
    Ok(())
}

/// The key with these values, unless no key of the route could be spelt so.
fn key<'a>(
    template: &Template,
    columns: &[KeyColumn],
    values: impl Iterator<Item = Option<&'a BinlogValue<'a>>>,
) -> Result<Option<Vec<u8>>, Untraceable> {
    let mut key = template.prefix().as_bytes().to_vec();
    for ((column, field), value) in columns.iter().zip(template.fields()).zip(values) {
        match value {
            Some(BinlogValue::Value(Value::NULL)) => return Ok(None),
            Some(BinlogValue::Value(value)) => column.key_type.write(value, &mut key)?,
            _ => return Err(Untraceable),
        }
        key.extend(field.suffix.bytes());
    }
    Ok(template.matches(&key).then_some(key))
}

/// Whether this change to a parent may have cascaded.
pub fn cascades(event: &RowsEventData<'_>, map: &TableMapEvent<'_>, parent: &Parent) -> bool {
    match (event.columns_before_image(), event.columns_after_image(), &parent.referenced) {
        (None, _, _) => false,
        (Some(_), None, _) => parent.on_delete,
        (Some(_), Some(_), Some(referenced)) if parent.on_update => {
            let places: Vec<Places> =
                referenced.iter().map(|&position| Places::of(event, position)).collect();
            let changes = |(before, after): (Option<BinlogRow>, Option<BinlogRow>)| {
                let mut written = places.iter().filter(|places| places.after.is_some());
                written.any(|places| cell(&after, places.after) != cell(&before, places.before))
            };
            event.rows(map).any(|row| row.map_or(true, changes))
        }
        (Some(_), Some(_), _) => parent.on_update,
    }
}
