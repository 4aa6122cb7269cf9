//! The running parts of a server, joined, and the reload that reaches them.

use std::sync::Arc;

use anyhow::{Context, Result};
use itertools::Itertools;
use tracing::warn;

use super::listeners::Listeners;
use super::plan::Plan;
use super::watches;
use crate::cache::Cache;
use crate::cli::variable;
use crate::config::Config;
use crate::feeds::Feeds;
use crate::http::{Admin, Cors, Gateway};
use crate::security::Security;
use crate::server::Server;

pub struct Node {
    cache: Arc<Cache>,
    feeds: Arc<Feeds>,
    gateways: Vec<Arc<Gateway>>,
    pub server: Server,
}

impl Node {
    /// Call it in the origin runtime. The routes are in force before any client is accepted.
    pub fn start(plan: &Plan, listeners: Listeners, security: Security) -> Result<Node> {
        let cache = Cache::start(plan.store.clone());
        let feeds = Feeds::new(cache.clone());
        apply_routes(&plan.config, &cache, &feeds);
        let server = Server::start(cache.clone(), plan.server.clone(), listeners.cache, security)
            .context("cannot start the workers")?;
        for listener in listeners.http {
            Admin::start(cache.clone(), server.clients().clone(), feeds.clone(), listener)?;
        }
        let gateway = |listener| {
            Gateway::start(cache.clone(), listener, plan.server.max_connections, plan.server.idle_timeout)
        };
        let gateways = listeners.gateway.into_iter().map(gateway).try_collect()?;
        let node = Node { cache, feeds, gateways, server };
        node.set_cors(plan, &plan.config);
        Ok(node)
    }

    /// Reads everything before it changes anything, and describes the new routes.
    pub async fn reload(&self, plan: &Plan) -> Result<String> {
        let (config, security) = (plan.reread(&variable)?, plan.security.load()?);
        watches::verify(&config.feeds).await?;
        if plan.is_outdated_by(&config) {
            warn!("the settings at the top of the file changed; they take effect at the next restart");
        }
        apply_routes(&config, &self.cache, &self.feeds);
        self.set_cors(plan, &config);
        self.server.set_security(security);
        Ok(describe_routes(&config))
    }

    fn set_cors(&self, plan: &Plan, config: &Config) {
        let cors = Cors::new(plan.settings_with(config).gateway_cors.unwrap_or_default());
        self.gateways.iter().for_each(|gateway| gateway.set_cors(cors.clone()));
    }
}

fn apply_routes(config: &Config, cache: &Arc<Cache>, feeds: &Feeds) {
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    cache.set_routes_and_families(config.routes.clone(), config.families.clone());
    feeds.set(config.feeds.clone());
}

pub fn describe_routes(config: &Config) -> String {
    let families = config.families.iter().map(|family| (&family.name, &family.key));
    let routes = config.routes.iter().map(|route| (&route.name, &route.key)).chain(families);
    let list = routes.map(|(name, key)| format!("{name} ({key})")).join(", ");
    if list.is_empty() { "no routes".into() } else { format!("routes: {list}") }
}
