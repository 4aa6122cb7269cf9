//! What a cache and its routes are made from.

use std::sync::Arc;
use std::time::Duration;

use serde_json_path::JsonPath;

use crate::origin::Backend;
use crate::store::Writes;
use crate::template::Template;

/// The limits that all routes of one `[backend]` share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OriginOptions {
    pub name: String,
    /// For a whole load, from queueing to the last byte.
    pub timeout: Duration,
    /// Requests to the origin at once. A batch is one.
    pub max_loads: usize,
}

/// A route with no origin: a named family of plain keys.
#[derive(Clone, Debug)]
pub struct FamilyOptions {
    pub name: String,
    pub key: Template,
    pub reserve: usize,
    /// `None` follows the server's setting.
    pub compress: Option<bool>,
}

#[derive(Clone)]
pub struct RouteOptions {
    pub name: String,
    pub key: Template,
    pub origin: OriginOptions,
    pub backend: Arc<dyn Backend>,
    /// A hash of what the route loads: its keys, its flags, and where they are in which origin.
    /// Across a reload, a route keeps its entries only if its name and this stay the same.
    pub identity: u64,
    pub ttl: Duration,
    /// The client flags of loaded values.
    pub flags: u32,
    pub max_size: usize,
    pub wait: Duration,
    pub on_error: OnError,
    pub missing_ttl: Option<Duration>,
    pub stale: Option<Duration>,
    pub preload: bool,
    pub prefetch: Vec<PrefetchRule>,
    /// A feed follows this route's origin.
    pub watch: bool,
    /// While that feed is not live, an older entry is revalidated before it is served.
    pub feed_down_ttl: Duration,
    pub writes: Writes,
    pub reserve: usize,
    /// `None` follows the server's setting.
    pub compress: Option<bool>,
    pub publish: bool,
}

impl RouteOptions {
    /// A route with every optional setting at its default.
    pub fn new(
        name: &str,
        key: Template,
        origin: OriginOptions,
        backend: Arc<dyn Backend>,
        ttl: Duration,
    ) -> Self {
        RouteOptions {
            name: name.into(),
            key,
            origin,
            backend,
            identity: 0,
            ttl,
            flags: 0,
            max_size: 16 << 20,
            wait: Duration::from_millis(750),
            on_error: OnError::Miss,
            missing_ttl: None,
            stale: None,
            preload: false,
            prefetch: Vec::new(),
            watch: false,
            feed_down_ttl: Duration::from_secs(5),
            writes: Writes::Keep,
            reserve: 0,
            compress: None,
            publish: false,
        }
    }
}

impl OriginOptions {
    /// An origin with the default limits.
    pub fn new(name: &str) -> OriginOptions {
        OriginOptions { name: name.into(), timeout: Duration::from_secs(10), max_loads: 64 }
    }
}

/// What a failed or late load answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnError {
    Miss,
    Error,
}

/// Keys to load when a key of the route is read.
#[derive(Clone, Debug)]
pub struct PrefetchRule {
    /// Each string or number that this finds in the value is the `{value}` of one key.
    pub each: Option<JsonPath>,
    /// A template over the route's captures.
    pub key: Template,
}
