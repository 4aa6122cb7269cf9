//! The two HTTP listeners: `http` for operators, and `gateway` for browsers.
//!
//! Each has a registry of connections to itself, so that neither browsers nor a full cache port
//! can lock out the other, or a health check.

mod admin;
mod connection;
mod cors;
mod gateway;
mod metrics;
mod reply;
mod snapshot;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;

pub use self::admin::Admin;
pub use self::cors::Cors;
pub use self::gateway::Gateway;
use self::reply::Reply;
use crate::cache::Cache;
use crate::net::{Clients, Listener};

/// Longer than the minute for which load balancers keep a connection, so that they close it first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const TOO_MANY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\ncache-control: no-store\r\nconnection: close\r\n\
                          content-length: 26\r\n\r\ntoo many open connections\n";

/// What one listener serves.
trait Site: Send + Sync + 'static {
    fn cache(&self) -> &Cache;

    fn answer(&self, request: Request<Incoming>) -> impl Future<Output = Reply> + Send;
}

/// Serves `site` on the current runtime, for as long as that runs.
fn listen(site: Arc<impl Site>, listener: Listener, limit: usize, idle: Option<Duration>) -> io::Result<()> {
    let mut acceptor = listener.into_acceptor(Clients::new(limit))?;
    tokio::spawn(async move {
        loop {
            let (accepted, client) = acceptor.accept(TOO_MANY).await;
            let site = site.clone();
            tokio::spawn(async move {
                connection::serve(&*site, accepted, client, idle.unwrap_or(IDLE_TIMEOUT)).await
            });
        }
    });
    Ok(())
}
