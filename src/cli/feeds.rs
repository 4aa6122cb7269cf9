//! The change feeds that a configuration asks for: starting, keeping and checking them.

use std::sync::Arc;
use std::time::Duration;

use crate::cache::Cache;
use crate::config::{Backend, Config, Connection, Route, Source};
use crate::feeds::{Feed, binlog};
use crate::origin::{Finding, mysql};

pub struct Feeds {
    cache: Arc<Cache>,
    binlogs: Vec<(Binlog, Feed)>,
}

/// All that a binlog feed is made from.
#[derive(PartialEq)]
struct Binlog {
    url: String,
    timeout: Duration,
    routes: Vec<binlog::Watched>,
}

impl Feeds {
    pub fn new(cache: &Arc<Cache>) -> Feeds {
        Feeds { cache: cache.clone(), binlogs: Vec::new() }
    }

    /// Call it after `Cache::set_routes`. A new binlog feed purges its routes, so an unchanged one is kept.
    pub fn follow(&mut self, config: &Config) {
        let mut running = std::mem::take(&mut self.binlogs);
        for backend in &config.backends {
            let watched = config.watched(backend);
            match &backend.connection {
                Connection::MySql { database, url } => {
                    let routes: Vec<_> = watched.filter_map(watched_table).collect();
                    let wanted =
                        Binlog { url: url.clone(), timeout: database.timeout(), routes: routes.clone() };
                    if let Some(kept) = running.iter().position(|(made_from, _)| *made_from == wanted) {
                        self.binlogs.push(running.swap_remove(kept));
                    } else if !routes.is_empty() {
                        self.binlogs
                            .push((wanted, binlog::start(self.cache.clone(), database.clone(), routes)));
                    }
                }
                Connection::S3 { .. } | Connection::Directory(_) => {}
            }
        }
    }
}

/// Tries the feed of a route that has `watch`.
pub async fn check(backend: &Backend, route: &Route) -> Vec<Finding> {
    match &backend.connection {
        Connection::MySql { database, .. } => binlog::check(database, watched_table(route).as_slice()).await,
        _ => Vec::new(),
    }
}

fn watched_table(route: &Route) -> Option<binlog::Watched> {
    let Source::Rows(mysql::Source::Table { table, .. }) = &route.source else { return None };
    Some(binlog::Watched {
        route: route.options.name.clone(),
        key: route.options.key.clone(),
        table: table.clone(),
    })
}
