//! What has been read from the binlog and not yet yielded, and places in the binlog.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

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
    /// Routes whose tables must be learned again, once this batch is visible.
    pub redefined: BTreeSet<usize>,
    /// What must be visible first.
    pub commits: Vec<Commit>,
}

impl Batch {
    pub fn is_full(&self) -> bool {
        self.changes.keys.len() >= MOST_KEYS
            || self.commits.len() >= MOST_COMMITS
            || !self.redefined.is_empty()
    }
}
