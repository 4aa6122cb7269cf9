//! Storing the keys of a page that was read under a ticket.

use super::Shard;
use crate::clock::Time;
use crate::command::Cas;
use crate::memory::ValueRef;
use crate::store::Key;
use crate::store::items::Attributes;
use crate::store::routes::{Rules, Source};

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

pub struct PageRow<'a> {
    pub key: Key<'a>,
    pub value: ValueRef<'a>,
    pub since: Time,
    pub may_grow: bool,
}

impl Shard {
    /// The rules of a key that the ticket `watch` may store, or else why it may not.
    fn admit_listed(&self, watch: u64, key: Key<'_>) -> Result<&Rules, Preloaded> {
        let (route, is_unchanged) = self.fills.check_ticket(watch, key).ok_or(Preloaded::Void)?;
        self.routes
            .resolve(key.bytes)
            .filter(|rules| rules.id == route && is_unchanged)
            .ok_or(Preloaded::Skipped)
    }

    pub fn renew_listed(
        &mut self,
        watch: u64,
        key: Key<'_>,
        etag: &str,
        since: Time,
        now: Time,
    ) -> Option<()> {
        let routing = self.admit_listed(watch, key).ok()?.spread_routing(key.hash, since);
        let at = self.items.find(key, now).ok()?;
        let record = self.items.record(at);
        let is_same = record.is_loaded() && !etag.is_empty() && record.etag() == etag.as_bytes();
        is_same.then(|| self.renew(at, routing))
    }

    /// Stores one key of a page that was read under the ticket `watch`.
    pub fn preload(&mut self, watch: u64, row: &PageRow<'_>, now: Time) -> Preloaded {
        let key = row.key;
        let old = self.items.find(key, now).ok();
        let rules = match self.admit_listed(watch, key) {
            Ok(rules) => rules,
            Err(refusal) => return refusal,
        };
        let routing = rules.spread_routing(key.hash, row.since);
        let client_expiry = old.map_or(Time::NEVER, |at| self.client_expiry(at, rules));
        let (flags, expires) = (rules.flags, rules.latest_expiry(&routing).min(client_expiry));
        let mut attributes = Attributes { flags, expires, routing: Some(routing), ..Attributes::default() };
        match old {
            Some(at) if self.items.record(at).source() == Some(Source::Client) => return Preloaded::Skipped,
            Some(at) if !row.may_grow && row.value.len() > self.items.value_len(at) => {
                // With no room for the new value, the old one is known to be wrong.
                self.items.remove(key.hash, at);
                return Preloaded::Full;
            }
            Some(at) => {
                let record = self.items.record(at);
                attributes.fetched = record.fetched();
                attributes.cas = self.items.next_cas(record.cas() != Cas::NONE, Cas::NONE);
            }
            None if !row.may_grow => return Preloaded::Full,
            None => attributes.cas = self.items.next_cas(false, Cas::NONE),
        }
        self.fills.forget_absence(key);
        self.tally.all.total_items += 1;
        self.items.put(key, old, row.value, &attributes, now);
        Preloaded::Stored
    }
}
