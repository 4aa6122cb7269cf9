//! Ordering a preload against everything else that happens to its keys.
//!
//! A page's keys are not known until it has been read, so it cannot have flights. It takes one
//! ticket instead, for which each shard notes what changes meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use super::routes::RouteId;
use super::shard::{PageRow, Preloaded};
use super::{Key, Store};
use crate::clock::Time;
use crate::memory::ValueRef;

impl Store {
    /// Takes a ticket for a page of a route's keys, before the page is read.
    pub fn page_ticket(&self, route: RouteId, now: Time) -> PageTicket<'_> {
        self.flush_if_due(now);
        let id = self.tickets.fetch_add(1, Relaxed);
        for shard in &self.shards {
            shard.lock().fills.open_ticket(id, route);
        }
        PageTicket { store: self, id, since: now }
    }
}

/// The right to store a page of keys, except those that change meanwhile.
pub struct PageTicket<'a> {
    store: &'a Store,
    id: u64,
    since: Time,
}

impl PageTicket<'_> {
    /// Stores one key, as of when the ticket was taken. A key that is new, or has grown,
    /// is stored only if the cache `may_grow`.
    pub fn store(&self, key: Key<'_>, value: ValueRef<'_>, may_grow: bool, now: Time) -> Preloaded {
        self.store.flush_if_due(now);
        self.store.shard(key).preload(self.id, &PageRow { key, value, since: self.since, may_grow }, now)
    }

    /// Gives a cached key a new `ttl` if the listing shows the ETag that it was loaded with.
    pub fn renew(&self, key: Key<'_>, etag: &str, now: Time) -> bool {
        self.store.flush_if_due(now);
        self.store.shard(key).renew_listed(self.id, key, etag, self.since, now).is_some()
    }
}

impl Drop for PageTicket<'_> {
    fn drop(&mut self) {
        self.store.shards.iter().for_each(|shard| shard.lock().fills.close_ticket(self.id));
    }
}
