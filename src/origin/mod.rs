//! Where values come from.
//!
//! Each type of origin is one folder, and one line in [`TYPES`]. The folder reads its own settings
//! ([`Origin`]), loads a route's values ([`Backend`]), and may report what changes ([`Feed`]).

mod analysis;
mod backend;
pub mod directory;
mod error;
mod feed;
mod footprint;
mod mysql;
mod object_names;
mod plugin;
mod room;
mod s3;

pub use backend::{Answer, Backend, Cursor, Deliver, Found, Listed, Request, Scan};
pub use error::{Error, Fault, Finding};
pub use feed::{Changes, Feed, FeedEvent, Interruption, Position, Unwatchable, Webhook, Yield};
pub use footprint::Footprint;
pub use object_names::{ObjectNames, ObjectNamesError};
pub use plugin::{BackendSetup, Origin, OriginType, RouteSetup, RouteSource};
pub use room::{Body, Room};

/// What `type` can name in a `[backend]` section.
pub const TYPES: &[OriginType] = &[mysql::TYPE, s3::TYPE, directory::TYPE];
