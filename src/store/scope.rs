//! What a flush, a purge or a reload drops.

use super::routes::{RouteId, RouteTable};
use crate::template::Template;

/// Which entries a ban drops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    Prefix(Box<[u8]>),
    Route(RouteId),
    /// Entries whose key now has another origin, or has gained or lost one.
    Misrouted,
}

impl Scope {
    /// Whether it covers a key of a `route` that has an origin.
    pub(super) fn covers(&self, key: &[u8], route: RouteId, routes: &RouteTable) -> bool {
        match self {
            Scope::Everything => true,
            Scope::Prefix(prefix) => key.starts_with(prefix),
            Scope::Route(banned) => route == *banned,
            Scope::Misrouted => route != routes.origin_of(key),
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
