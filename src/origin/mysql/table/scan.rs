//! Listing a table in pages, by key, so that no statement runs for long.

use sqlx::mysql::MySqlRow;

use super::plan::Plan;
use crate::origin::mysql::database::{Database, Sink, Statement};
use crate::origin::mysql::shape::{Content, FREE_ALLOWANCE, Reader};
use crate::origin::{Cursor, Error, Found, Listed, Room, Scan};

/// Rows in a page. They are passed on one by one, so this bounds time and not memory.
const PAGE: usize = 4096;

pub(super) async fn page(
    database: &Database,
    plan: &Plan,
    scan: &Scan,
    room: &Room,
    found: &mut Found<'_>,
) -> Result<Option<Cursor>, Error> {
    let mut params = Vec::new();
    if let Some(Cursor(after)) = &scan.after {
        let columns = plan.order.iter().map(|&n| &plan.keys.columns[n]);
        let cursor: Vec<_> = columns.zip(after).filter_map(|(column, text)| column.param(text)).collect();
        // If the table's key has changed since the last page, the listing starts again.
        if cursor.len() == plan.order.len() && cursor.len() == after.len() {
            (1..=cursor.len()).for_each(|len| params.extend_from_slice(&cursor[..len]));
        }
    }
    // Without a unique index, only a lookup can tell that a key has one row.
    let with_values = scan.with_values && plan.unique;
    let allowance = if with_values { FREE_ALLOWANCE } else { 0 };
    let statement =
        Statement { sql: plan.page(allowance, !params.is_empty(), PAGE), params: &params, keep: true };
    let (reader, key, scratch) = (Reader::new(&plan.shape, allowance), Vec::new(), Vec::new());
    let mut page = Page { plan, room, found, with_values, reader, key, scratch, rows: 0, next: None };
    database.run(&statement, &mut page).await?;
    Ok(page.next)
}

struct Page<'a, 'f> {
    plan: &'a Plan,
    room: &'a Room,
    found: &'a mut Found<'f>,
    with_values: bool,
    reader: Reader<'a>,
    key: Vec<u8>,
    scratch: Vec<u8>,
    rows: usize,
    next: Option<Cursor>,
}

impl Sink for Page<'_, '_> {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        let (keys, kinds) = (&self.plan.keys, self.reader.kinds(row));
        self.rows += 1;
        if self.rows == PAGE {
            let text = |&n| {
                let mut text = Vec::new();
                keys.write_column(n, row, kinds, &mut text).map(|()| text)
            };
            self.next = self.plan.order.iter().map(text).collect::<Option<_>>().map(Cursor);
        }
        let Some(key) = keys.of_row(row, kinds, &mut self.key) else { return Ok(()) };
        // A row that is large, or over `max_size`, is left to a load, which reads or reports it.
        let value = match self.reader.content(row) {
            Content::Null => return Ok(()),
            Content::Value if self.with_values => {
                self.room.copy(self.reader.value(row, &mut self.scratch)).await.ok()
            }
            Content::Value | Content::HeldBack(_) => None,
        };
        (self.found)(key, value.map_or(Listed::Key, Listed::Value));
        Ok(())
    }
}
