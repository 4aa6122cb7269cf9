//! What the store needs to know of routes: which one a key belongs to, and how long values last.

use std::cmp::Reverse;
use std::time::Duration;

use super::record::{Routing, Source};
use crate::clock::{Time, Ttl};
use crate::template::Template;

/// A route's number. A route that changes gets a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RouteId(pub u16);

impl RouteId {
    /// Keys of no route, and the memory that all keys share.
    pub const NONE: RouteId = RouteId(0);

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub id: RouteId,
    pub key: Template,
    pub ttl: Duration,
    pub stale: Duration,
    pub missing_ttl: Option<Duration>,
    pub flags: u32,
    pub reserve: usize,
    pub prefetch: Prefetches,
}

/// What a route's prefetch rules need when one of its keys is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetches {
    Nothing,
    FromKey,
    FromValue,
}

impl Rules {
    /// A route with nothing but a `ttl`.
    pub fn new(id: RouteId, key: Template, ttl: Duration) -> Rules {
        Rules {
            id,
            key,
            ttl,
            stale: Duration::ZERO,
            missing_ttl: None,
            flags: 0,
            reserve: 0,
            prefetch: Prefetches::Nothing,
        }
    }

    /// The routing of a value that is current as of `since`.
    #[inline]
    pub(super) fn routing(&self, source: Source, since: Time) -> Routing {
        Routing { route: self.id, source, since, fresh_until: since.plus(self.ttl) }
    }

    /// The same for a preloaded key. Its hash takes up to 15% off `ttl`, so that a table that was
    /// loaded in one second does not expire in one.
    pub(super) fn spread_routing(&self, hash: u64, since: Time) -> Routing {
        let ttl = self.ttl.mul_f64(1.0 - 0.15 * f64::from(hash as u16) / f64::from(u16::MAX));
        Routing { fresh_until: since.plus(ttl), ..self.routing(Source::Origin, since) }
    }

    /// The latest that a value may expire, whatever a client asks.
    #[inline]
    pub(super) fn latest_expiry(&self, routing: &Routing) -> Time {
        if routing.is_loaded() { routing.fresh_until.plus(self.stale) } else { routing.fresh_until }
    }

    /// A read this close to `ttl` starts a refresh: a fifth of it, or enough for a slow load.
    fn refresh_lead(&self) -> Ttl {
        Ttl::of((self.ttl / 5).max(Duration::from_secs(1)).min(self.ttl / 2))
    }

    /// Whose queues hold this route's records.
    #[inline]
    pub(super) fn owner(&self) -> RouteId {
        if self.reserve > 0 { self.id } else { RouteId::NONE }
    }
}

#[derive(Debug, Default)]
pub struct RouteTable {
    /// The most literal first.
    routes: Vec<Rules>,
    /// By id: the position in `routes`, and the refresh lead.
    by_id: Vec<Option<(usize, Ttl)>>,
}

impl RouteTable {
    pub fn new(mut routes: Vec<Rules>) -> RouteTable {
        routes.sort_by_key(|rules| Reverse(rules.key.literal_len()));
        let mut by_id = vec![None; routes.iter().map(|rules| rules.id.index() + 1).max().unwrap_or(0)];
        for (position, rules) in routes.iter().enumerate() {
            by_id[rules.id.index()] = Some((position, rules.refresh_lead()));
        }
        RouteTable { routes, by_id }
    }

    #[inline]
    pub fn resolve(&self, key: &[u8]) -> Option<&Rules> {
        self.routes.iter().find(|rules| rules.key.matches(key))
    }

    #[inline]
    pub fn get(&self, id: RouteId) -> Option<&Rules> {
        self.with_lead(id).map(|(rules, _)| rules)
    }

    #[inline]
    pub(super) fn with_lead(&self, id: RouteId) -> Option<(&Rules, Ttl)> {
        self.by_id.get(id.index()).copied().flatten().map(|(position, lead)| (&self.routes[position], lead))
    }

    pub(super) fn id_limit(&self) -> usize {
        self.by_id.len()
    }

    #[inline]
    pub(super) fn owner(&self, id: RouteId) -> RouteId {
        self.get(id).map_or(RouteId::NONE, Rules::owner)
    }
}
