//! What has been read from the binlog and not yet dropped from the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use super::server::Commit;

/// Changes are applied when this many have gathered, even in the middle of a transaction: only
/// committed ones reach the binlog. So a statement of any size takes bounded memory.
const MOST_KEYS: usize = 4096;
const MOST_COMMITS: usize = 256;

/// Routes are named by their place in the feed's list.
#[derive(Default)]
pub struct Changes {
    /// In the order of their commits.
    pub keys: Vec<(usize, Vec<u8>)>,
    /// Each with its reason.
    pub purges: BTreeMap<usize, &'static str>,
    /// Routes whose tables must be learned again, before another event is read.
    pub redefined: BTreeSet<usize>,
    /// What must be visible first.
    pub commits: Vec<Commit>,
    /// When the server made the oldest of these changes.
    pub since: Option<SystemTime>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.purges.is_empty()
    }

    pub fn is_due(&self) -> bool {
        self.keys.len() >= MOST_KEYS || self.commits.len() >= MOST_COMMITS || !self.redefined.is_empty()
    }

    /// Replaces the keys by purges of their routes.
    pub fn coarsen(&mut self, reason: &'static str) {
        self.purges.extend(std::mem::take(&mut self.keys).into_iter().map(|(route, _)| (route, reason)));
    }
}
