//! The change feeds that a configuration asks for: starting, keeping and checking them.

use std::sync::Arc;
use std::time::Duration;

use crate::cache::Cache;
use crate::config::{Backend, Config, Connection, Route, Source};
use crate::feeds::s3::{S3FeedOptions, S3Feeds, check_queue};
use crate::feeds::{Feed, binlog};
use crate::origin::{Finding, mysql};

pub struct Feeds {
    cache: Arc<Cache>,
    pub s3: Arc<S3Feeds>,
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
        Feeds { cache: cache.clone(), s3: S3Feeds::new(cache.clone()), binlogs: Vec::new() }
    }

    /// Call it after `Cache::set_routes`. A new binlog feed purges its routes, so an unchanged one is kept.
    pub fn follow(&mut self, config: &Config) {
        let (mut running, mut buckets) = (std::mem::take(&mut self.binlogs), Vec::new());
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
                Connection::S3 { options, events_queue, events_token, .. } => {
                    let names = |route: &Route| match &route.source {
                        Source::Objects(names) => Some((route.options.name.clone(), names.clone())),
                        Source::Rows(_) => None,
                    };
                    buckets.push(S3FeedOptions {
                        backend: backend.limits.name.clone(),
                        bucket: options.clone(),
                        queue: events_queue.clone(),
                        token: events_token.clone(),
                        routes: watched.filter_map(names).collect(),
                    });
                }
                Connection::Directory(_) => {}
            }
        }
        self.s3.configure(buckets);
    }
}

/// Tries the feed of a route that has `watch`.
pub async fn check(backend: &Backend, route: &Route) -> Vec<Finding> {
    match &backend.connection {
        Connection::MySql { database, .. } => binlog::check(database, watched_table(route).as_slice()).await,
        Connection::S3 { events_queue: Some(queue), options, .. } => {
            check_queue(queue, options).await.err().map(Finding::Error).into_iter().collect()
        }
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
