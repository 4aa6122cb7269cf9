//! Bulk invalidation. A ban is recorded at once, honoured by every lookup, and swept up later.

use super::routes::{RouteId, RouteTable};
use crate::template::Template;

/// Each lookup in an unswept segment checks them all, so callers wait beyond this many.
pub const MAX_BANS: usize = 128;

/// Which entries a ban drops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    Prefix(Box<[u8]>),
    Route(RouteId),
    /// Entries whose key now belongs to another route, or to none.
    Misrouted,
}

impl Scope {
    #[inline]
    pub(super) fn covers(&self, key: &[u8], route: RouteId, routes: &RouteTable) -> bool {
        match self {
            Scope::Everything => true,
            Scope::Prefix(prefix) => key.starts_with(prefix),
            Scope::Route(banned) => route == *banned,
            Scope::Misrouted => route != routes.resolve(key).map_or(RouteId::NONE, |rules| rules.id),
        }
    }

    /// Whether it could cover any key of a route.
    pub fn may_touch(&self, route: RouteId, key: &Template) -> bool {
        let literal = key.prefix().as_bytes();
        match self {
            Scope::Everything | Scope::Misrouted => true,
            Scope::Prefix(prefix) => prefix.starts_with(literal) || literal.starts_with(prefix),
            Scope::Route(banned) => route == *banned,
        }
    }
}

#[derive(Default)]
pub struct Bans {
    /// By rising number.
    active: Vec<(u64, Scope)>,
    latest: u64,
}

impl Bans {
    #[inline]
    pub fn latest(&self) -> u64 {
        self.latest
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.active.len()
    }

    pub fn add(&mut self, scope: Scope) {
        self.active.retain(|(_, older)| scope != Scope::Everything && scope != *older);
        self.latest += 1;
        self.active.push((self.latest, scope));
    }

    /// The bans that a segment has not seen.
    #[inline]
    pub fn after(&self, applied: u64) -> impl Iterator<Item = &Scope> {
        self.active.iter().rev().take_while(move |(number, _)| *number > applied).map(|(_, scope)| scope)
    }

    /// Forgets the bans that every segment has seen.
    pub fn retire(&mut self, applied: u64) {
        self.active.retain(|(number, _)| *number > applied);
    }
}
