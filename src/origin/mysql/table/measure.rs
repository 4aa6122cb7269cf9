//! Having the server add up the sizes of a table's keys and values, so that none of them is sent.

use itertools::Itertools;

use super::Table;
use crate::origin::mysql::sql::quote;
use crate::origin::{Error, Footprint};

/// Each later statement counts as many rows as all before it, so a table that is far larger than the
/// memory is not read to its end.
const FIRST_ROWS: usize = 1000;
/// The quotes, colon and comma around a label in a JSON object.
const PUNCTUATION: usize = 4;

pub(super) async fn measure(table: &Table, footprint: &mut Footprint) -> Result<(), Error> {
    let length = |column: &str| format!("LENGTH({})", quote(column));
    let key = format!("{} + {}", table.key.literal_len(), table.key_names().map(length).join(" + "));
    // A lone column that is NULL gives no item, and fails the comparison with `max_size`.
    let member = |column: &String| match table.object {
        true => format!("{} + COALESCE({}, 0)", column.len() + PUNCTUATION, length(column)),
        false => length(column),
    };
    let value = table.columns.iter().map(member).join(" + ");
    let sizes =
        format!("SELECT {key} + {value} AS size FROM {} WHERE {value} <= {}", table.name, footprint.max_size);
    while !footprint.exceeds_memory() {
        let (counted, wanted) = (footprint.keys, footprint.keys.max(FIRST_ROWS));
        let sql = format!("SELECT COUNT(*), SUM(size) FROM ({sizes} LIMIT {counted}, {wanted}) AS page");
        let row = table.database.ask(&sql, &[]).await?.concat();
        let (rows, bytes) =
            row.iter().map(|text| text.parse().unwrap_or(0)).collect_tuple().unwrap_or((0, 0));
        footprint.add(rows, bytes);
        if rows < wanted {
            break;
        }
    }
    Ok(())
}
