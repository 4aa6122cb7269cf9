//! `watch` on S3: the bucket's event notifications, from an SQS queue or a webhook.
//!
//! An event only ever drops a key, so repeated and reordered events are harmless.

mod notification;
mod queue;

use std::collections::BTreeMap;
use std::convert::Infallible;

use async_trait::async_trait;
use tracing::warn;
use url::Url;

use self::notification::Unreadable;
use self::queue::Queue;
use super::bucket::BucketOptions;
use crate::origin::plugin::hash_of;
use crate::origin::{Changes, Feed, FeedEvent, Finding, Interruption, ObjectNames, Position, Webhook, Yield};
use crate::throttle::Throttle;

#[derive(Clone, Hash)]
pub struct Events {
    pub backend: String,
    pub bucket: BucketOptions,
    /// `events_queue`: the URL of an SQS queue that only this node reads.
    pub queue: Option<Url>,
    /// `events_token`: the bearer token of the webhook.
    pub token: Option<String>,
    /// The objects of each watched route.
    pub routes: Vec<ObjectNames>,
}

impl Events {
    pub fn have_a_source(&self) -> bool {
        self.queue.is_some() || self.token.is_some()
    }

    /// Events name the real bucket, which an access point's ARN or alias does not reveal.
    fn reads_bucket(&self, name: &str) -> bool {
        let ours = &self.bucket.name;
        ours == name || ours.starts_with("arn:") || ours.ends_with("-s3alias")
    }

    fn purge_all(&self, changes: &mut Changes, cause: &'static str) {
        (0..self.routes.len()).for_each(|route| changes.purge(route, cause));
    }

    fn changes_in(&self, message: &[u8]) -> Result<Changes, Unreadable> {
        let mut changes = Changes::default();
        for change in
            notification::changes(message)?.iter().filter(|change| self.reads_bucket(&change.bucket))
        {
            changes.made_at = changes.made_at.or(change.at);
            match &change.object {
                Some(object) => {
                    let routes = self.routes.iter().enumerate();
                    changes
                        .keys
                        .extend(routes.filter_map(|(route, names)| Some((route, names.key(object)?))));
                }
                None => self.purge_all(&mut changes, "its bucket was deleted"),
            }
        }
        Ok(changes)
    }

    /// A queue has no sender to refuse, so a message that may have been a change purges.
    fn changes_in_queued(&self, message: &str, unreadable: &Throttle) -> Changes {
        self.changes_in(message.as_bytes()).unwrap_or_else(|why| {
            if let Some(more) = unreadable.admit() {
                warn!("backend {}: events_queue: {why}{more}", self.backend);
            }
            let mut changes = Changes::default();
            if why == Unreadable::UnknownShape {
                self.purge_all(&mut changes, "an event came in a shape that Larder does not know");
            }
            changes
        })
    }
}

#[async_trait]
impl Feed for Events {
    /// It has no position: a queue keeps what arrives while it is out of reach.
    async fn follow(&self, _: Option<Position>, emit: &Yield<'_>) -> Result<Infallible, Interruption> {
        let live = || emit(FeedEvent::Live { blind: BTreeMap::new() });
        let Some(url) = &self.queue else {
            // A webhook has no connection to lose: it is live as long as it listens.
            live();
            return std::future::pending().await;
        };
        let unreadable = Throttle::default();
        let apply = |message: &str| emit(FeedEvent::Changes(self.changes_in_queued(message, &unreadable)));
        let drained = |last_messages: usize| {
            if last_messages == 0 {
                emit(FeedEvent::Changes(Changes::default()));
            }
            live();
        };
        Ok(Queue::new(url, &self.bucket).follow(&apply, &drained).await?)
    }

    async fn check(&self, _: usize) -> Vec<Finding> {
        let Some(url) = &self.queue else { return Vec::new() };
        Queue::new(url, &self.bucket).check().await.err().map(Finding::from).into_iter().collect()
    }

    /// A poll that is broken off can hide messages for seconds, so an unchanged feed goes on.
    fn fingerprint(&self) -> Option<u64> {
        Some(hash_of(self))
    }

    fn webhook(&self) -> Option<&dyn Webhook> {
        self.token.as_ref().map(|_| self as _)
    }
}

impl Webhook for Events {
    fn token(&self) -> &str {
        self.token.as_deref().unwrap_or_default()
    }

    fn read(&self, body: &[u8]) -> Result<Changes, String> {
        self.changes_in(body).map_err(|why| why.to_string())
    }
}
