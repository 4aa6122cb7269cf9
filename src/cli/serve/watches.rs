//! Refusing a configuration in which a watched route hides what it reads.
//!
//! Only the origin can tell, and an origin that is down or slow must not keep the cache from serving.
//! So it gets a short time to answer. What it does not say in that time, the route's feed finds later.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::feeds::FeedOptions;
use crate::origin::Unwatchable;

const PATIENCE: Duration = Duration::from_secs(2);
/// How long the threads of name look-ups get to end. One that hangs is left behind.
const LAST_WAIT: Duration = Duration::from_millis(100);

pub async fn verify(feeds: &[FeedOptions]) -> Result<()> {
    try_join_all(feeds.iter().map(verify_feed)).await.map(drop)
}

/// The same before the server's runtime exists, on one that is gone again by the time that `-d` forks.
pub fn verify_at_start(feeds: &[FeedOptions]) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let verdict = runtime.block_on(verify(feeds));
    runtime.shutdown_timeout(LAST_WAIT);
    verdict
}

async fn verify_feed(FeedOptions { backend, routes, feed }: &FeedOptions) -> Result<()> {
    match timeout(PATIENCE, feed.find_unwatchable()).await {
        Ok(Ok(None)) => {}
        Ok(Ok(Some(Unwatchable { route, reason }))) => {
            bail!("route {} cannot be watched: {reason}", routes[route])
        }
        // The feed is about to meet the same failure, and reports it.
        Ok(Err(error)) => debug!("backend {backend}: cannot tell yet what its routes read: {error}"),
        Err(_) => warn!("backend {backend} is slow to say what its watched routes read; going on without it"),
    }
    Ok(())
}
