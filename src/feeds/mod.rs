//! Following an origin's changes, for routes with `watch`. A feed only ever drops entries.

pub mod binlog;
pub mod s3;

use tokio::task::JoinHandle;

/// A running feed. Dropping it stops the feed.
#[must_use]
pub struct Feed(JoinHandle<()>);

impl Feed {
    pub fn spawn(follow: impl Future<Output = ()> + Send + 'static) -> Feed {
        Feed(tokio::spawn(follow))
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.0.abort();
    }
}
