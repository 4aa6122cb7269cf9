//! Running the origins' change feeds: one runner for each backend that has a feed.

mod runner;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinSet;

pub use self::runner::{Runner, WebhookRefusal};
use crate::cache::Cache;
use crate::origin::Feed;

#[derive(Clone)]
pub struct FeedOptions {
    pub backend: String,
    /// The names of the watched routes, by the numbers that the feed gives them.
    pub routes: Vec<String>,
    pub feed: Arc<dyn Feed>,
}

pub struct Feeds {
    cache: Arc<Cache>,
    /// By backend.
    running: Mutex<HashMap<String, Running>>,
}

struct Running {
    runner: Arc<Runner>,
    /// Dropping it stops the runner.
    _task: JoinSet<()>,
}

impl Feeds {
    pub fn new(cache: Arc<Cache>) -> Arc<Feeds> {
        Arc::new(Feeds { cache, running: Mutex::default() })
    }

    /// Runs exactly these feeds. Call it in the origin runtime, after each `Cache::set_routes`.
    pub fn set(&self, feeds: Vec<FeedOptions>) {
        let mut running = self.running.lock();
        let mut before = std::mem::take(&mut *running);
        for options in feeds {
            let backend = options.backend.clone();
            let runner = match before.remove(&backend) {
                Some(same) if same.runner.runs(&options) => same,
                other => {
                    let position = other.and_then(|old| old.runner.retire());
                    let (runner, mut task) =
                        (Runner::new(self.cache.clone(), options, position), JoinSet::new());
                    task.spawn(runner.clone().run());
                    Running { runner, _task: task }
                }
            };
            running.insert(backend, runner);
        }
        before.values().for_each(|old| _ = old.runner.retire());
    }

    /// The runner that takes a webhook request's events, if the request shows the backend's token.
    pub fn webhook(&self, backend: &str, token: Option<&str>) -> Result<Arc<Runner>, WebhookRefusal> {
        let runner = self.running.lock().get(backend).ok_or(WebhookRefusal::NoWebhook)?.runner.clone();
        runner.authorize(token).map(|()| runner)
    }
}
