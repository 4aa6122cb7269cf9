//! How a type of origin turns its part of the configuration into backends and a feed.
//!
//! Nothing here connects: a configuration must be readable while its origins are down.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::backend::Backend;
use super::feed::Feed;
use crate::document::{Result, Table};
use crate::template::Template;

#[derive(Clone, Copy)]
pub struct OriginType {
    pub name: &'static str,
    /// The keys that it reads in a `[backend]` and in a `[route]`, besides those of every type.
    pub backend_keys: &'static [&'static str],
    pub route_keys: &'static [&'static str],
    /// What to tell someone who gives its route the keys of another type.
    pub route_advice: &'static str,
    /// The default, which must be safe with ten nodes on one stock server.
    pub max_loads: usize,
    pub read: fn(&Table, &BackendSetup) -> Result<Box<dyn Origin>>,
}

/// What is known of a `[backend]` before its type reads its own keys.
pub struct BackendSetup<'a> {
    pub name: &'a str,
    /// Paths are relative to this.
    pub folder: &'a Path,
    pub timeout: Duration,
    pub max_loads: usize,
    /// `-m`, in bytes.
    pub memory: usize,
    /// Whether there is a listener for webhooks.
    pub has_http: bool,
}

/// The same for a `[route]`.
pub struct RouteSetup<'a> {
    pub name: &'a str,
    pub key: &'a Template,
    pub preload: bool,
    pub watch: bool,
    /// Clients will read its values as integers.
    pub is_int: bool,
}

/// One `[backend]`: what its routes share.
pub trait Origin: Send + Sync {
    /// Where it points, without credentials.
    fn location(&self) -> String;

    /// Reads a route's own keys. It refuses `preload` and `watch` where it cannot do them.
    fn add_route(&mut self, table: &Table, route: &RouteSetup) -> Result<RouteSource>;

    /// The feed of the routes that were added with `watch`, which it numbers in that order.
    fn feed(&self) -> Option<Arc<dyn Feed>> {
        None
    }
}

pub struct RouteSource {
    pub backend: Arc<dyn Backend>,
    /// A hash of the origin's settings that decide what a key's value is, apart from its location.
    pub identity: u64,
}

impl RouteSource {
    pub fn new(backend: impl Backend, identity: impl Hash) -> RouteSource {
        RouteSource { backend: Arc::new(backend), identity: hash_of(identity) }
    }
}

pub(super) fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
