//! What has been read from the binlog and not yet yielded, and places in the binlog.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lookup::{Lookup, Search};
use crate::origin::Changes;

/// A batch is closed when this much has gathered, even in the middle of a transaction: only
/// committed ones reach the binlog. So a statement of any size takes bounded memory.
const MOST_KEYS: usize = 4096;
const MOST_COMMITS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    pub offset: u64,
}

impl Place {
    pub fn is_after(&self, other: &Place) -> bool {
        // A file's number gains a digit after 999999.
        (self.file.len(), &self.file, self.offset) > (other.file.len(), &other.file, other.offset)
    }
}

/// A place between two transactions, from which reading can go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub place: Place,
    /// The server id and the second that made the file. After a reset, another can have the same name.
    pub file_stamp: Option<(u32, u32)>,
}

/// How to tell that a transaction is visible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Commit {
    /// On MySQL, it is among the executed GTIDs.
    Gtid(String),
    /// On MySQL without GTIDs, by its number among such transactions since the link opened.
    Anonymous(u64),
    /// On MariaDB, the last commit lies past this place, where the transaction starts.
    After(Place),
}

#[derive(Debug, Default)]
pub struct Batch {
    pub changes: Changes,
    /// They add to `changes`, once this batch is visible.
    pub searches: Vec<Search>,
    /// Routes whose tables must be learned again, once this batch is visible.
    pub redefined: BTreeSet<usize>,
    /// What must be visible first.
    pub commits: Vec<Commit>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.searches.is_empty()
    }

    /// The number of keys, groups and values that it holds.
    pub fn size(&self) -> usize {
        self.changes.size() + self.searches.iter().map(|search| search.values.len()).sum::<usize>()
    }

    pub fn is_full(&self) -> bool {
        self.size() >= MOST_KEYS || self.commits.len() >= MOST_COMMITS || !self.redefined.is_empty()
    }

    pub fn search(&mut self, route: usize, lookup: &Arc<Lookup>, values: Vec<Vec<u8>>) {
        match self.searches.iter_mut().find(|search| Arc::ptr_eq(&search.lookup, lookup)) {
            Some(search) => search.values.extend(values),
            None => self.searches.push(Search {
                route,
                lookup: lookup.clone(),
                values: values.into_iter().collect(),
            }),
        }
    }

    /// Replaces all that it names by purges of their routes.
    pub fn coarsen(&mut self, cause: &'static str) {
        self.changes.coarsen(cause);
        self.searches.drain(..).for_each(|search| self.changes.purge(search.route, cause));
    }
}
