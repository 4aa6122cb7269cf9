//! Ordering a preload against everything else that happens to its keys.
//!
//! A page's keys are not known until it has been read, so it cannot have flights. It takes one
//! ticket instead, for which each shard notes what changes meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;

use super::ban::Scope;
use super::record::{Attributes, Source};
use super::routes::{RouteId, RouteTable, Rules};
use super::shard::Shard;
use super::{Key, Store};
use crate::clock::Time;
use crate::command::Cas;
use crate::memory::ValueRef;

/// Changed keys and purged prefixes that a ticket tracks in one shard. Past that, the page is read again.
const MAX_CHANGED: usize = 16 << 10;
const MAX_PURGED: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preloaded {
    Stored,
    /// Something newer is there, or on its way.
    Skipped,
    /// The ticket no longer vouches for anything: read the page again.
    Void,
    /// Room could be made only by evicting rows of this very pass.
    Full,
}

impl Store {
    /// Takes a ticket for a page of a route's keys, before the page is read.
    pub fn page_ticket(&self, route: RouteId, now: Time) -> PageTicket<'_> {
        self.flush_if_due(now);
        let id = self.tickets.fetch_add(1, Relaxed);
        for shard in &self.shards {
            shard.lock().fills.watches.push(PageWatch { id, route, changed: Some(Default::default()) });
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
        self.store
            .shards
            .iter()
            .for_each(|shard| shard.lock().fills.watches.retain(|watch| watch.id != self.id));
    }
}

/// A ticket, as one shard sees it.
pub(super) struct PageWatch {
    id: u64,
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

impl Changes {
    fn cover(&self, key: Key<'_>) -> bool {
        self.hashes.contains(&key.hash) || self.purged.iter().any(|prefix| key.bytes.starts_with(prefix))
    }
}

struct PageRow<'a> {
    key: Key<'a>,
    value: ValueRef<'a>,
    since: Time,
    may_grow: bool,
}

impl Shard {
    /// The rules of a key that the ticket `watch` may store, or else why it may not.
    fn admit_listed(&self, watch: u64, key: Key<'_>) -> Result<&Rules, Preloaded> {
        let watch = self.fills.watches.iter().find(|other| other.id == watch);
        let Some(PageWatch { route, changed: Some(changed), .. }) = watch else {
            return Err(Preloaded::Void);
        };
        let rules = self.routes.resolve(key.bytes).filter(|rules| rules.id == *route);
        rules.filter(|_| !changed.cover(key) && !self.fills.is_loading(key)).ok_or(Preloaded::Skipped)
    }

    fn renew_listed(&mut self, watch: u64, key: Key<'_>, etag: &str, since: Time, now: Time) -> Option<()> {
        let routing = self.admit_listed(watch, key).ok()?.spread_routing(key.hash, since);
        let at = self.find(key, now).ok()?;
        let record = self.log.record(at);
        let is_same = record.is_loaded() && !etag.is_empty() && record.etag() == etag.as_bytes();
        is_same.then(|| self.renew(at, routing))
    }

    /// Stores one key of a page that was read under the ticket `watch`.
    fn preload(&mut self, watch: u64, row: &PageRow<'_>, now: Time) -> Preloaded {
        let key = row.key;
        let old = self.find(key, now).ok();
        let rules = match self.admit_listed(watch, key) {
            Ok(rules) => rules,
            Err(refusal) => return refusal,
        };
        let routing = rules.spread_routing(key.hash, row.since);
        let client_expiry = old.map_or(Time::NEVER, |at| rules.client_expiry(self.log.record(at)));
        let (flags, expires) = (rules.flags, rules.latest_expiry(&routing).min(client_expiry));
        let mut attributes = Attributes { flags, expires, routing: Some(routing), ..Attributes::default() };
        match old {
            Some(at) if self.source_at(at) == Some(Source::Client) => return Preloaded::Skipped,
            Some(at) if !row.may_grow && row.value.len() > self.log.value(self.log.record(at)).len() => {
                // With no room for the new value, the old one is known to be wrong.
                self.remove(key.hash, at);
                return Preloaded::Full;
            }
            Some(at) => {
                let record = self.log.record(at);
                attributes.fetched = record.fetched();
                attributes.cas = self.next_cas(record.cas() != Cas::NONE, Cas::NONE);
            }
            None if !row.may_grow => return Preloaded::Full,
            None => attributes.cas = self.next_cas(false, Cas::NONE),
        }
        self.fills.forget_absence(key);
        self.counters.total_items += 1;
        self.put(key, old, row.value, &attributes, now);
        Preloaded::Stored
    }
}
