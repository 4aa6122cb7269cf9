//! `watch` on MySQL and MariaDB: following the binlog, and dropping the keys that commits touch.
//!
//! ```text
//! link ── events ──> decoder ── changes ──> follower: waits until they are visible, then drops
//!                    (rows, statement)      (server: positions and visibility)
//! ```
//!
//! What cannot be traced to keys purges the routes that it could have touched, and no others.

mod changes;
mod decoder;
mod follower;
mod link;
mod rows;
mod server;
mod statement;
mod table;

use std::sync::Arc;

use super::Feed;
use crate::cache::Cache;
use crate::origin::mysql::Database;
use crate::origin::{Error, Finding};
use crate::template::Template;
use link::Link;
use server::Server;
use table::Table;

/// A `table` route with `watch`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watched {
    pub route: String,
    pub key: Template,
    /// As in [`crate::origin::mysql::Source::Table`].
    pub table: String,
}

/// Follows one database for all of its watched routes. Call it inside the runtime.
///
/// A new feed purges its routes when it connects. Routes are found by name, so a feed whose
/// arguments are the same after a reload should be kept.
pub fn start(cache: Arc<Cache>, database: Arc<Database>, routes: Vec<Watched>) -> Feed {
    Feed::spawn(follower::follow(cache, database, routes))
}

/// Tries the server's settings, the user's privileges and each route's table.
pub async fn check(database: &Arc<Database>, routes: &[Watched]) -> Vec<Finding> {
    try_out(database, routes).await.unwrap_or_else(|error| vec![Finding::Error(error.message)])
}

async fn try_out(database: &Arc<Database>, routes: &[Watched]) -> Result<Vec<Finding>, Error> {
    let server = Server::meet(database).await?;
    let position = server.position().await?;
    Link::open(&server, &position, link::SMALLEST_EVENT_LIMIT).await.map_err(|broken| broken.error)?;
    let mut findings = server.findings();
    for watched in routes {
        findings.extend(Table::learn(&server, watched).await?.findings);
    }
    Ok(findings)
}
