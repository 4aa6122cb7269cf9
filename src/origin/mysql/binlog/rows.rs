//! From a row event to the cache keys that it touches.

use mysql_common::Value;
use mysql_common::binlog::events::{RowsEventData, TableMapEvent};
use mysql_common::binlog::row::BinlogRow;
use mysql_common::binlog::value::BinlogValue;

use super::table::{KeyColumn, KeyType, Parent};
use crate::origin::mysql::key::write_key;
use crate::template::Template;

/// The event does not say which keys it touches.
pub struct Untraceable;

/// Spells a column's value in an event as `SELECT` spells it.
fn write_column(key_type: KeyType, value: &BinlogValue<'_>, key: &mut Vec<u8>) -> Result<(), Untraceable> {
    let BinlogValue::Value(value) = value else { return Err(Untraceable) };
    match (key_type, value) {
        (KeyType::Integer { bytes, kind }, &Value::Int(number)) => {
            kind.write_text(&number.to_le_bytes()[..bytes], key).map_err(|_| Untraceable)?
        }
        (KeyType::Integer { bytes, kind }, &Value::UInt(number)) => {
            kind.write_text(&number.to_le_bytes()[..bytes], key).map_err(|_| Untraceable)?
        }
        (KeyType::Bytes, Value::Bytes(bytes)) => key.extend(bytes),
        (KeyType::Latin, Value::Bytes(bytes)) if bytes.is_ascii() => key.extend(bytes),
        (KeyType::Padded(len), Value::Bytes(bytes)) => key.extend(bytes.iter().chain([&0; 255]).take(len)),
        _ => return Err(Untraceable),
    }
    Ok(())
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
        let old = |n: usize| cell(&before, places[n].before);
        // A column that an update leaves out has not changed.
        let new = |n: usize| cell(&after, places[n].after).or(old(n));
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
    value_of: impl Fn(usize) -> Option<&'a BinlogValue<'a>>,
) -> Result<Option<Vec<u8>>, Untraceable> {
    let (mut key, mut traced) = (Vec::new(), Ok(()));
    let written = write_key(template, &mut key, |n, key| {
        traced = match value_of(n) {
            Some(BinlogValue::Value(Value::NULL)) => return None,
            Some(value) => write_column(columns[n].key_type, value, key),
            None => Err(Untraceable),
        };
        traced.is_ok().then_some(())
    });
    let is_named = written.is_some();
    traced.map(|()| is_named.then_some(key))
}

/// Whether this change to a parent may have cascaded. `event` is `None` if its rows cannot be read.
pub fn cascades(event: Option<&RowsEventData<'_>>, map: &TableMapEvent<'_>, parent: &Parent) -> bool {
    let Some(event) = event else { return parent.on_delete || parent.on_update };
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
