//! Reading a row event: whether it matters to a route, and the values of the columns that name its keys.

use mysql_common::Value;
use mysql_common::binlog::events::{RowsEventData, TableMapEvent};
use mysql_common::binlog::row::BinlogRow;
use mysql_common::binlog::value::BinlogValue;

use super::cascades::Parent;
use super::table::{KeyColumn, KeyType};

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

/// Whether an update has written another value to any of these columns.
fn has_changed(places: &[Places], before: &Option<BinlogRow>, after: &Option<BinlogRow>) -> bool {
    let mut written = places.iter().filter(|places| places.after.is_some());
    written.any(|places| cell(after, places.after) != cell(before, places.before))
}

/// Gives the values of `columns` in each row, before and after the change. It passes over a row with a
/// NULL there, which equals nothing, and over an update of only `unread` columns.
pub fn tied_values(
    event: &RowsEventData<'_>,
    map: &TableMapEvent<'_>,
    columns: &[KeyColumn],
    unread: &[usize],
    mut found: impl FnMut(Vec<Vec<u8>>),
) -> Result<(), Untraceable> {
    let read = (0..map.columns_count() as usize).filter(|position| !unread.contains(position));
    let read: Vec<Places> = read.map(|position| Places::of(event, position)).collect();
    let places: Vec<Places> = columns.iter().map(|column| Places::of(event, column.position)).collect();
    for row in event.rows(map) {
        let (before, after) = row.map_err(|_| Untraceable)?;
        if before.is_some() && after.is_some() && !unread.is_empty() && !has_changed(&read, &before, &after) {
            continue;
        }
        let old = |n: usize| cell(&before, places[n].before);
        // A column that an update leaves out has not changed.
        let new = |n: usize| cell(&after, places[n].after).or(old(n));
        let old = if before.is_some() { texts(columns, old)? } else { None };
        let new = if after.is_some() { texts(columns, new)? } else { None };
        let new = new.filter(|new| old.as_ref() != Some(new));
        old.into_iter().chain(new).for_each(&mut found);
    }
    Ok(())
}

fn texts<'a>(
    columns: &[KeyColumn],
    value_of: impl Fn(usize) -> Option<&'a BinlogValue<'a>>,
) -> Result<Option<Vec<Vec<u8>>>, Untraceable> {
    let mut texts = vec![Vec::new(); columns.len()];
    for (n, (column, text)) in columns.iter().zip(&mut texts).enumerate() {
        match value_of(n).ok_or(Untraceable)? {
            BinlogValue::Value(Value::NULL) => return Ok(None),
            value => write_column(column.key_type, value, text)?,
        }
    }
    Ok(Some(texts))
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
            event
                .rows(map)
                .any(|row| row.map_or(true, |(before, after)| has_changed(&places, &before, &after)))
        }
        (Some(_), Some(_), _) => parent.on_update,
    }
}
