//! What the store needs to know of routes: which one a key belongs to, and how long values last.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;

use crate::clock::{Time, Ttl};
use crate::groups::Grouping;
use crate::template::Template;

/// A route's number. A route gets a new one when what it loads changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId(pub u16);

impl RouteId {
    /// Keys of no route, and the memory that all keys share.
    pub const NONE: RouteId = RouteId(0);

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Where a routed value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Client,
    Origin,
    /// From the origin, by a prefetch that no read has used yet.
    Prefetch,
    /// The empty item of `mg N`.
    Placeholder,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub route: RouteId,
    pub source: Source,
    /// When the load began, or the client wrote.
    pub since: Time,
    pub fresh_until: Time,
}

impl Routing {
    #[inline]
    pub fn is_loaded(&self) -> bool {
        matches!(self.source, Source::Origin | Source::Prefetch)
    }
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub id: RouteId,
    pub key: Template,
    /// A route without one is a family of plain keys: only `reserve` and `compress` apply to it.
    pub has_origin: bool,
    /// It overrides [`super::StoreOptions::compress`].
    pub compress: Option<bool>,
    pub ttl: Duration,
    pub stale: Duration,
    pub missing_ttl: Option<Duration>,
    pub flags: u32,
    pub reserve: usize,
    pub prefetch: Prefetches,
    pub watch: Option<Watch>,
    pub writes: Writes,
}

/// What becomes of a value that a client writes to a route's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    Keep,
    /// The write is answered as usual and then dropped, because it may be older than the origin's value.
    Reload,
}

/// How far the entries of a watched route are trusted.
#[derive(Clone, Debug)]
pub struct Watch {
    pub feed_is_live: Arc<AtomicBool>,
    /// While the feed is not live, an entry that is older than this is revalidated before it is served.
    pub feed_down_ttl: Duration,
    /// How the feed groups the route's keys. It may change, and the route is then purged.
    pub groupings: Arc<RwLock<Vec<Grouping>>>,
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
            has_origin: true,
            compress: None,
            ttl,
            stale: Duration::ZERO,
            missing_ttl: None,
            flags: 0,
            reserve: 0,
            prefetch: Prefetches::Nothing,
            watch: None,
            writes: Writes::Keep,
        }
    }

    /// A named family of plain keys.
    pub fn family(id: RouteId, key: Template) -> Rules {
        Rules { has_origin: false, ..Rules::new(id, key, Duration::ZERO) }
    }

    /// Whether what was current as of `since` may have changed without the route's feed telling.
    #[inline]
    pub(super) fn distrusts(&self, since: Time, now: Time) -> bool {
        (self.watch.as_ref())
            .is_some_and(|watch| !watch.feed_is_live.load(Relaxed) && since.plus(watch.feed_down_ttl) <= now)
    }

    /// The expiry of a loaded record if a client has brought it forward, or else never.
    pub(super) fn client_expiry(&self, routing: Option<Routing>, expires: Time) -> Time {
        let is_early =
            routing.is_some_and(|routing| routing.is_loaded() && expires < self.latest_expiry(&routing));
        if is_early { expires } else { Time::NEVER }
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

/// The routes in force. It is the only place that decides which route a key belongs to.
#[derive(Debug, Default)]
pub struct RouteTable {
    /// The most literal first, which is their order of precedence.
    routes: Vec<Arc<Rules>>,
    /// By id: the position in `routes`, and the refresh lead.
    by_id: Vec<Option<(usize, Ttl)>>,
    /// The text before each template's first capture, so that a key meets only the routes that it could match.
    prefixes: Trie,
}

#[derive(Debug, Default)]
struct Trie {
    /// The positions of the routes whose prefix ends here, in rising order.
    routes: Vec<usize>,
    /// The bytes that can follow, each with the child at the same index.
    bytes: Vec<u8>,
    children: Vec<Trie>,
}

impl Trie {
    #[inline]
    fn index_of(&self, byte: u8) -> Option<usize> {
        self.bytes.iter().position(|&known| known == byte)
    }

    fn insert(&mut self, prefix: &[u8], position: usize) {
        let Some((&byte, rest)) = prefix.split_first() else { return self.routes.push(position) };
        let index = self.index_of(byte).unwrap_or_else(|| {
            self.bytes.push(byte);
            self.children.push(Trie::default());
            self.bytes.len() - 1
        });
        self.children[index].insert(rest, position);
    }
}

impl RouteTable {
    pub fn new(mut routes: Vec<Rules>) -> RouteTable {
        routes.sort_by_key(|rules| Reverse(rules.key.literal_len()));
        let mut by_id = vec![None; routes.iter().map(|rules| rules.id.index() + 1).max().unwrap_or(0)];
        let mut prefixes = Trie::default();
        for (position, rules) in routes.iter().enumerate() {
            by_id[rules.id.index()] = Some((position, rules.refresh_lead()));
            prefixes.insert(rules.key.prefix().as_bytes(), position);
        }
        RouteTable { routes: routes.into_iter().map(Arc::new).collect(), by_id, prefixes }
    }

    #[inline]
    pub fn resolve(&self, key: &[u8]) -> Option<&Rules> {
        if self.routes.is_empty() { None } else { self.search(key) }
    }

    /// The key's route, if it has an origin.
    #[inline]
    pub(super) fn resolve_origin(&self, key: &[u8]) -> Option<&Rules> {
        self.resolve(key).filter(|rules| rules.has_origin)
    }

    pub(super) fn origin_of(&self, key: &[u8]) -> RouteId {
        self.resolve_origin(key).map_or(RouteId::NONE, |rules| rules.id)
    }

    fn search(&self, key: &[u8]) -> Option<&Rules> {
        let (mut node, mut bytes, mut best) = (&self.prefixes, key.iter(), self.routes.len());
        loop {
            let mut better = node.routes.iter().copied().take_while(|&position| position < best);
            best = better.find(|&position| self.routes[position].key.matches(key)).unwrap_or(best);
            match bytes.next().and_then(|&byte| node.index_of(byte)) {
                Some(index) => node = &node.children[index],
                None => return self.routes.get(best).map(Arc::as_ref),
            }
        }
    }

    #[inline]
    pub fn get(&self, id: RouteId) -> Option<&Arc<Rules>> {
        self.with_lead(id).map(|(rules, _)| rules)
    }

    #[inline]
    pub(super) fn with_lead(&self, id: RouteId) -> Option<(&Arc<Rules>, Ttl)> {
        self.by_id.get(id.index()).copied().flatten().map(|(position, lead)| (&self.routes[position], lead))
    }

    pub(super) fn any_compresses(&self) -> bool {
        self.routes.iter().any(|rules| rules.compress == Some(true))
    }

    /// The routes that have no origin.
    pub(super) fn families(&self) -> impl Iterator<Item = RouteId> {
        self.routes.iter().filter(|rules| !rules.has_origin).map(|rules| rules.id)
    }

    pub(super) fn id_limit(&self) -> usize {
        self.by_id.len()
    }

    #[inline]
    pub(super) fn owner(&self, id: RouteId) -> RouteId {
        self.get(id).map_or(RouteId::NONE, |rules| rules.owner())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_belongs_to_the_most_literal_template_that_matches() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut text = |longest| -> String {
            (0..rng.usize(..=longest)).map(|_| rng.choice(['a', 'b', '1']).unwrap()).collect()
        };
        let mut routed = 0;
        for _ in 0..200 {
            let templates = (1..=8).map(|id| {
                let kind = if id % 2 == 0 { "{n:int}" } else { "{n}" };
                Rules::new(RouteId(id), [text(3), text(2)].join(kind).parse().unwrap(), Duration::ZERO)
            });
            let table = RouteTable::new(templates.collect());
            for key in (0..50).map(|_| text(6)) {
                let expected = table.routes.iter().find(|rules| rules.key.matches(key.as_bytes()));
                assert_eq!(table.resolve(key.as_bytes()).map(|r| r.id), expected.map(|r| r.id), "{key}");
                routed += usize::from(expected.is_some());
            }
        }
        assert!(routed > 1000, "{routed}");
    }
}
