//! Reporting what changes at an origin, for routes with `watch`.
//!
//! A feed only yields changes and its position. [`crate::feeds`] does the rest for every feed: state,
//! retries, back-off, reloads, dropping entries, figures and the log.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::SystemTime;

use async_trait::async_trait;

use super::error::{Error, Finding};
use crate::groups::{Group, Grouping};

/// The changes of one backend's watched routes, which it names by their numbers.
#[async_trait]
pub trait Feed: Send + Sync + 'static {
    /// Yields what happens after `from`, or else from now on, until it is interrupted. It is dropped
    /// at any `await` when a reload replaces it.
    async fn follow(&self, from: Option<Position>, emit: &Yield<'_>) -> Result<Infallible, Interruption>;

    /// Finds a route that hides what it reads, for which a start or a reload is refused. It may run
    /// on a runtime that ends before `follow` begins, and may be dropped at any `await`.
    async fn find_unwatchable(&self) -> Result<Option<Unwatchable>, Error> {
        Ok(None)
    }

    /// Tries whether a route can be followed, for `larder check`.
    async fn check(&self, route: usize) -> Vec<Finding>;

    /// A reload keeps a running feed if the new one has the same fingerprint. Otherwise the new one
    /// takes over from its position.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// Present if the origin posts its changes to `/events/<backend>`.
    fn webhook(&self) -> Option<&dyn Webhook> {
        None
    }
}

pub struct Unwatchable {
    pub route: usize,
    /// What hides the route's reads, and the fix.
    pub reason: String,
}

pub trait Webhook: Send + Sync {
    /// The bearer token that a request must show.
    fn token(&self) -> &str;

    /// The changes that a request's body names, or why it is refused.
    fn read(&self, body: &[u8]) -> Result<Changes, String>;
}

/// Takes an event, and returns once it has been applied.
pub type Yield<'a> = dyn Fn(FeedEvent) + Send + Sync + 'a;

#[derive(Debug)]
pub enum FeedEvent {
    /// A load that starts now must see them. With none, the feed says that it is not behind.
    Changes(Changes),
    /// Every change before this has been yielded. If the feed was given no position to start from,
    /// its first one purges its routes.
    Reached(Position),
    /// How a route's keys are grouped from now on, and for `explain`, what each kind of change drops.
    Planned { route: usize, groupings: Vec<Grouping>, description: Vec<String> },
    /// The feed has caught up, and will see every change of its routes, except for those in `blind`.
    /// Each of these has its reason.
    Live { blind: BTreeMap<usize, String> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub keys: Vec<(usize, Vec<u8>)>,
    pub groups: Vec<(usize, Group)>,
    /// Routes in which any key may have changed, each with the cause.
    pub purges: BTreeMap<usize, Cow<'static, str>>,
    /// When the origin made the oldest of these changes.
    pub made_at: Option<SystemTime>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.size() == 0 && self.purges.is_empty()
    }

    /// The number of keys and groups.
    pub fn size(&self) -> usize {
        self.keys.len() + self.groups.len()
    }

    pub fn remove_repeats(&mut self) {
        self.keys.sort_unstable();
        self.keys.dedup();
        self.groups.sort_unstable();
        self.groups.dedup();
    }

    /// The first cause that a route is given stands.
    pub fn purge(&mut self, route: usize, cause: impl Into<Cow<'static, str>>) {
        self.purges.entry(route).or_insert_with(|| cause.into());
    }

    /// Replaces the keys and groups by purges of their routes.
    pub fn coarsen(&mut self, cause: &'static str) {
        let keys = std::mem::take(&mut self.keys).into_iter().map(|(route, _)| route);
        let groups = std::mem::take(&mut self.groups).into_iter().map(|(route, _)| route);
        keys.chain(groups).for_each(|route| self.purge(route, cause));
    }
}

/// A place in an origin's history, meaningful only to its type of feed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position(pub String);

#[derive(Debug)]
pub enum Interruption {
    /// The feed can go on from its last position.
    Failed(Error),
    /// It cannot, for this reason, and so changes are lost.
    Gap(String),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Interruption {
        Interruption::Failed(error)
    }
}
