//! `watch` on MySQL and MariaDB: following the binlog, and yielding the keys that commits touch.
//!
//! ```text
//! link ── events ──> decoder ── batches ──> follower: yields each once it is visible
//! (packets, login)   (event, rows,  ▲       (server, lookup)
//!                     statement)    │
//!          a route's SQL ──> catalog ──> plan: what a change to each table drops (table, target, cascades)
//! ```
//!
//! What cannot be traced to keys purges the routes that it could have touched, and no others.

mod account;
mod batch;
mod cascades;
mod catalog;
mod decoder;
mod event;
mod follower;
mod link;
mod login;
mod lookup;
mod packets;
mod plan;
mod rows;
mod server;
mod statement;
mod table;
mod target;

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::catalog::Unknown;
use self::follower::Follower;
use self::link::Link;
pub use self::plan::Watched;
use self::plan::{Collations, Plan};
use self::server::Server;
use super::database::Database;
use crate::origin::{Error, Feed, Finding, Interruption, Position, Unwatchable, Yield};

/// An event is held about three times over while it is decoded, so it gets this small a part of `-m`.
const EVENTS_IN_MEMORY: usize = 32;
const SMALLEST_EVENT_LIMIT: usize = 4 << 20;

pub struct Binlog {
    database: Arc<Database>,
    routes: Vec<Watched>,
    collations: Collations,
    /// Of a larger event, only the start is read.
    event_limit: usize,
    /// Each finding is logged once, however often the server is looked at.
    logged: Mutex<HashSet<Finding>>,
}

impl Binlog {
    pub fn new(database: Arc<Database>, routes: Vec<Watched>, memory: usize) -> Binlog {
        let event_limit = (memory / EVENTS_IN_MEMORY).max(SMALLEST_EVENT_LIMIT);
        Binlog { database, routes, collations: Collations::default(), event_limit, logged: Mutex::default() }
    }

    async fn try_out(&self, watched: &Watched) -> Result<Vec<Finding>, Interruption> {
        let server = Server::examine(&self.database).await?;
        let place = server.last_commit().await?;
        Link::connect(&server).await?.request(&server, &place, self.event_limit).await?;
        let plan = Plan::learn(&server, &self.collations, watched).await?;
        let blindness = server.blindness(None).or(plan.blindness).map(Finding::Error);
        Ok(server.findings().into_iter().chain(plan.findings).chain(blindness).collect())
    }

    async fn first_hidden(&self, database: &Database) -> Result<Option<Unwatchable>, Error> {
        for (route, watched) in self.routes.iter().enumerate() {
            if let Err(Unknown::Hidden(reason)) = catalog::analyse(database, &watched.statement()).await? {
                return Ok(Some(Unwatchable { route, reason }));
            }
        }
        Ok(None)
    }
}

#[async_trait]
impl Feed for Binlog {
    async fn follow(&self, from: Option<Position>, emit: &Yield<'_>) -> Result<Infallible, Interruption> {
        let log = |finding: &Finding| {
            if self.logged.lock().insert(finding.clone()) {
                finding.log(&format!("MySQL at {}", self.database.address()));
            }
        };
        Follower::connect(&self.database, &self.routes, &self.collations, self.event_limit, from, emit, &log)
            .await?
            .run()
            .await
    }

    async fn find_unwatchable(&self) -> Result<Option<Unwatchable>, Error> {
        // A pool is tied to the runtime that first uses it, so the routes' own pool is left alone.
        let database = Database::new(self.database.address().clone(), self.database.timeout(), 0);
        let found = self.first_hidden(&database).await;
        database.pool.close().await;
        found
    }

    async fn check(&self, route: usize) -> Vec<Finding> {
        self.try_out(&self.routes[route]).await.unwrap_or_else(|interruption| match interruption {
            Interruption::Failed(error) => vec![error.into()],
            Interruption::Gap(cause) => vec![Finding::Error(cause)],
        })
    }
}
