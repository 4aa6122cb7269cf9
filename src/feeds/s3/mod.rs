//! Drops entries when S3 says that their objects changed, through an SQS queue or a webhook.
//!
//! An event only ever invalidates, so repeated and reordered events are harmless.

mod notification;
mod queue;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tracing::{error, info, warn};
use url::Url;

pub use self::queue::check_queue;
use super::Feed;
use crate::cache::{Cache, FeedState, Route};
use crate::origin::ObjectNames;
use crate::origin::s3::S3Options;

/// How often one feed repeats a complaint in the log.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// The events of one `[backend]`.
#[derive(Clone)]
pub struct S3FeedOptions {
    pub backend: String,
    pub bucket: S3Options,
    /// `events_queue`: the URL of an SQS queue that only this node reads.
    pub queue: Option<Url>,
    /// `events_token`: the bearer token of `/events/<backend>`. Without one there is no webhook.
    pub token: Option<String>,
    /// The backend's routes that have `watch`, by name.
    pub routes: Vec<(String, ObjectNames)>,
}

impl S3FeedOptions {
    /// Events name the real bucket, which an access point's ARN or alias does not reveal.
    fn reads_bucket(&self, name: &str) -> bool {
        let ours = &self.bucket.bucket;
        ours == name || ours.starts_with("arn:") || ours.ends_with("-s3alias")
    }
}

/// The feeds of all S3 backends.
pub struct S3Feeds {
    cache: Arc<Cache>,
    feeds: Mutex<HashMap<String, Running>>,
}

struct Running {
    watcher: Arc<Watcher>,
    _queue: Option<Feed>,
}

impl S3Feeds {
    pub fn new(cache: Arc<Cache>) -> Arc<S3Feeds> {
        Arc::new(S3Feeds { cache, feeds: Mutex::default() })
    }

    /// Follows exactly these backends. Call it in the origin runtime, after each `Cache::set_routes`.
    pub fn configure(&self, backends: Vec<S3FeedOptions>) {
        let mut feeds = self.feeds.lock();
        let mut before = std::mem::take(&mut *feeds);
        for options in backends {
            let name = options.backend.clone();
            // A poll that is broken off can hide messages for seconds, so an unchanged queue goes on.
            let kept = before.remove(&name).filter(|Running { watcher, .. }| {
                let old = watcher.options.load();
                old.queue == options.queue && old.bucket == options.bucket
            });
            let running = kept.unwrap_or_else(|| self.start(options.clone()));
            running.watcher.options.store(Arc::new(options));
            running.watcher.report_state(&running.watcher.state.lock());
            feeds.insert(name, running);
        }
    }

    fn start(&self, options: S3FeedOptions) -> Running {
        let queue = options.queue.clone();
        let watcher = Arc::new(Watcher {
            cache: self.cache.clone(),
            options: ArcSwap::from_pointee(options),
            // A webhook has no connection to lose: it is live as long as it listens.
            state: Mutex::new(if queue.is_some() { FeedState::Connecting } else { FeedState::Live }),
            complained: Mutex::default(),
        });
        Running { _queue: queue.map(|queue| Feed::spawn(queue::follow(watcher.clone(), queue))), watcher }
    }

    /// Where a webhook request's events go, if it shows the backend's token.
    pub fn webhook(&self, backend: &str, token: Option<&str>) -> Result<Arc<Watcher>, WebhookRefusal> {
        let watcher = self.feeds.lock().get(backend).ok_or(WebhookRefusal::NoWebhook)?.watcher.clone();
        let options = watcher.options.load_full();
        let expected = options.token.as_deref().ok_or(WebhookRefusal::NoWebhook)?;
        if token.is_some_and(|token| !token.is_empty() && token.as_bytes().ct_eq(expected.as_bytes()).into())
        {
            return Ok(watcher);
        }
        if watcher.may_complain() {
            warn!("backend {backend}: refused an event whose bearer token is not events_token");
        }
        Err(WebhookRefusal::WrongToken)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WebhookRefusal {
    NoWebhook,
    WrongToken,
}

/// Where one backend's notifications are applied.
pub struct Watcher {
    cache: Arc<Cache>,
    options: ArcSwap<S3FeedOptions>,
    state: Mutex<FeedState>,
    complained: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the message is not an S3 event notification in JSON")]
pub struct NotANotification;

impl Watcher {
    /// Drops the entries of the objects that a notification names, under every watched route.
    pub fn apply(&self, message: &[u8]) -> Result<(), NotANotification> {
        let options = self.options.load();
        let Ok(changes) = notification::changes(message) else {
            if self.may_complain() {
                warn!("backend {}: {NotANotification}; it was ignored", options.backend);
            }
            return Err(NotANotification);
        };
        for change in changes.iter().filter(|change| options.reads_bucket(&change.bucket)) {
            self.for_each_route(|route, names| {
                if let Some(key) = names.key(&change.object) {
                    self.cache.invalidate(route, &key);
                }
            });
            self.report_lag(change.at.and_then(|at| at.elapsed().ok()).unwrap_or_default());
        }
        Ok(())
    }

    fn for_each_route(&self, mut visit: impl FnMut(&Arc<Route>, &ObjectNames)) {
        for (name, names) in &self.options.load().routes {
            if let Some(route) = self.cache.route(name) {
                visit(&route, names);
            }
        }
    }

    fn report_lag(&self, lag: Duration) {
        self.for_each_route(|route, _| route.set_feed_lag(lag));
    }

    fn report_state(&self, state: &FeedState) {
        self.for_each_route(|route, _| route.set_feed_state(state.clone()));
    }

    /// Returns whether the state is new.
    fn enter(&self, next: FeedState) -> bool {
        let mut state = self.state.lock();
        self.report_state(&next);
        std::mem::replace(&mut *state, next.clone()) != next
    }

    fn reached(&self) {
        if self.enter(FeedState::Live) {
            info!("backend {}: following events_queue", self.options.load().backend);
        }
    }

    fn failed(&self, cause: &str) {
        self.enter(FeedState::Down(cause.into()));
        if self.may_complain() {
            let backend = &self.options.load().backend;
            error!(
                "backend {backend}: the event feed is down, so changed objects stay cached until ttl: {cause}"
            );
        }
    }

    fn may_complain(&self) -> bool {
        let mut last = self.complained.lock();
        let due = last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
