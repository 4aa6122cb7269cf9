//! What has changed in one shard since a preload took its ticket.

use foldhash::HashSet;

use crate::store::Key;
use crate::store::routes::{RouteId, RouteTable};
use crate::store::scope::Scope;

/// Changed keys and purged prefixes that a ticket tracks in one shard. Past that, the page is read again.
const MAX_CHANGED: usize = 16 << 10;
const MAX_PURGED: usize = 128;

/// A ticket, as one shard sees it.
pub(super) struct PageWatch {
    pub id: u64,
    pub route: RouteId,
    /// `None` once there are too many, or the whole route has been banned.
    changed: Option<Changes>,
}

/// What has happened to a route's keys since a ticket was taken.
#[derive(Default)]
struct Changes {
    hashes: HashSet<u64>,
    purged: Vec<Box<[u8]>>,
}

impl PageWatch {
    pub fn new(id: u64, route: RouteId) -> PageWatch {
        PageWatch { id, route, changed: Some(Changes::default()) }
    }

    /// Whether the key is unchanged, unless that can no longer be told.
    pub fn vouches_for(&self, key: Key<'_>) -> Option<bool> {
        let Changes { hashes, purged } = self.changed.as_ref()?;
        Some(!hashes.contains(&key.hash) && !purged.iter().any(|prefix| key.bytes.starts_with(prefix)))
    }

    pub fn note_change(&mut self, key: Key<'_>) {
        self.changed.take_if(|changes| changes.hashes.insert(key.hash) && changes.hashes.len() > MAX_CHANGED);
    }

    pub fn note_ban(&mut self, scope: &Scope, routes: &RouteTable) {
        match (routes.get(self.route), scope, &mut self.changed) {
            (Some(rules), ..) if !scope.may_touch(rules.id, &rules.key) => {}
            (Some(rules), Scope::Prefix(prefix), Some(Changes { purged, .. }))
                if prefix.len() > rules.key.prefix().len() && purged.len() < MAX_PURGED =>
            {
                purged.push(prefix.clone());
            }
            _ => self.changed = None,
        }
    }
}
