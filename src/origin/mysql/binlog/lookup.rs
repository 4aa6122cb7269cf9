//! Finding the keys of a row that is one join away, by asking the table that joins it.
//!
//! The lookup sees that table as it is now, and not as it was at the change. That is enough: a row of
//! it that has come or gone since has an event of its own, which drops the same keys.

use std::collections::BTreeSet;
use std::iter::repeat_n;
use std::sync::Arc;

use itertools::Itertools;
use sqlx::Row;
use sqlx::mysql::MySqlRow;

use super::target::Target;
use crate::origin::mysql::cell::{self, Kind};
use crate::origin::mysql::database::{Database, Param, Sink, Statement};
use crate::origin::mysql::sql::{TableName, quote};
use crate::origin::{Changes, Error, Fault};

const VALUES_IN_A_LOOKUP: usize = 256;
/// A lookup that finds more rows than this purges the route instead.
pub const MOST_ROWS: usize = 10_000;

#[derive(Debug)]
pub struct Lookup {
    pub table: TableName,
    /// The column to search by, and how a value is bound to it.
    pub on: String,
    pub kind: Kind,
    /// The columns that are tied to captures.
    pub tied: Vec<String>,
    pub target: Target,
}

/// A lookup that a batch needs, and the values of its changed rows.
#[derive(Debug)]
pub struct Search {
    pub route: usize,
    pub lookup: Arc<Lookup>,
    pub values: BTreeSet<Vec<u8>>,
}

impl Search {
    pub async fn run(&self, database: &Database, changes: &mut Changes) -> Result<(), Error> {
        let Lookup { table, on, kind, tied, target } = &*self.lookup;
        // A value that the column cannot hold is in none of its rows.
        let params = self.values.iter().filter_map(|value| kind.param(value)).collect_vec();
        for params in params.chunks(VALUES_IN_A_LOOKUP) {
            if changes.purges.contains_key(&self.route) {
                break;
            }
            // Lists are padded to a few lengths, so that few statements are prepared.
            let params: Vec<Param> =
                params.iter().cycle().take(params.len().next_power_of_two()).copied().collect();
            let (columns, list) =
                (tied.iter().map(|name| quote(name)).join(", "), repeat_n("?", params.len()).join(", "));
            let sql = format!(
                "SELECT {columns} FROM {table} WHERE {} IN ({list}) LIMIT {}",
                quote(on),
                MOST_ROWS + 1
            );
            let mut found = Found::default();
            let statement = Statement { sql: sql.into(), params: &params, keep: true };
            match database.in_time(database.run(&statement, &mut found)).await {
                Err(failure) if failure.error.fault == Fault::Outage => return Err(failure.error),
                Err(failure) => {
                    changes.purge(self.route, format!("a lookup in {table} failed: {}", failure.error))
                }
                Ok(()) if found.rows > MOST_ROWS => {
                    changes.purge(self.route, format!("a change reaches over {MOST_ROWS} rows of {table}"))
                }
                Ok(()) => found.values.iter().for_each(|values| target.add(self.route, values, changes)),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Found {
    rows: usize,
    /// Of the rows that have no NULL, which equals no key.
    values: BTreeSet<Vec<Vec<u8>>>,
}

impl Sink for Found {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        self.rows += 1;
        self.values
            .extend(row.columns().iter().map(|column| cell::text(row, column)).collect::<Option<Vec<_>>>());
        Ok(())
    }
}
