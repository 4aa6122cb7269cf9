//! `watch` on MySQL and MariaDB: following the binlog, and yielding the keys that commits touch.
//!
//! ```text
//! link ── events ──> decoder ── batches ──> follower: yields each once it is visible
//! (packets, login)   (event, rows,          (server: settings, positions and visibility)
//!                     statement, table)
//! ```
//!
//! What cannot be traced to keys purges the routes that it could have touched, and no others.

mod batch;
mod decoder;
mod event;
mod follower;
mod link;
mod login;
mod packets;
mod rows;
mod server;
mod statement;
mod table;

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::follower::Follower;
use self::link::Link;
use self::server::Server;
use self::table::Table;
pub use self::table::Watched;
use super::database::Database;
use crate::origin::{Feed, Finding, Interruption, Position, Yield};

/// An event is held about three times over while it is decoded, so it gets this small a part of `-m`.
const EVENTS_IN_MEMORY: usize = 32;
const SMALLEST_EVENT_LIMIT: usize = 4 << 20;

pub struct Binlog {
    database: Arc<Database>,
    routes: Vec<Watched>,
    /// Of a larger event, only the start is read.
    event_limit: usize,
    /// Each finding is logged once, however often the server is looked at.
    logged: Mutex<HashSet<Finding>>,
}

impl Binlog {
    pub fn new(database: Arc<Database>, routes: Vec<Watched>, memory: usize) -> Binlog {
        let event_limit = (memory / EVENTS_IN_MEMORY).max(SMALLEST_EVENT_LIMIT);
        Binlog { database, routes, event_limit, logged: Mutex::default() }
    }

    async fn try_out(&self, watched: &Watched) -> Result<Vec<Finding>, Interruption> {
        let server = Server::examine(&self.database).await?;
        let place = server.last_commit().await?;
        Link::connect(&server).await?.request(&server, &place, self.event_limit).await?;
        let table = Table::learn(&server, watched).await?;
        let blindness = server.blindness(None).or(table.blindness).map(Finding::Error);
        Ok(server
            .findings()
            .into_iter()
            .chain(table.warning.map(Finding::Warning))
            .chain(blindness)
            .collect())
    }
}

#[async_trait]
impl Feed for Binlog {
    async fn follow(&self, from: Option<Position>, emit: &Yield<'_>) -> Result<Infallible, Interruption> {
        let log = |finding: Finding| {
            if self.logged.lock().insert(finding.clone()) {
                finding.log(&format!("MySQL at {}", self.database.address()));
            }
        };
        Follower::connect(&self.database, &self.routes, self.event_limit, from, emit, &log).await?.run().await
    }

    async fn check(&self, route: usize) -> Vec<Finding> {
        self.try_out(&self.routes[route]).await.unwrap_or_else(|interruption| match interruption {
            Interruption::Failed(error) => vec![error.into()],
            Interruption::Gap(cause) => vec![Finding::Error(cause)],
        })
    }
}
