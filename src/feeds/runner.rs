//! One feed's runner: it applies what the feed yields, and starts it again when it is interrupted.
//!
//! What must stay true: a route's feed is `live` only while its changes are being applied, and changes
//! that may have been missed are made up for by a purge before it is `live` again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tracing::{error, info, warn};

use super::FeedOptions;
use crate::cache::{Cache, FeedState, Route};
use crate::origin::{Changes, Error, Fault, FeedEvent, Interruption, Position};
use crate::throttle::Throttle;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// A mistake waits for a person, and each attempt adds to the origin's log.
const SLOWEST_RETRY_OF_A_MISTAKE: Duration = Duration::from_secs(5);
/// A feed that has resumed this many times in a row without getting any further skips to the present.
const ATTEMPTS_AT_A_POSITION: u32 = 5;

pub struct Runner {
    cache: Arc<Cache>,
    options: FeedOptions,
    progress: Mutex<Progress>,
    outages: Throttle,
    recoveries: Throttle,
    refusals: Throttle,
}

#[derive(Default)]
struct Progress {
    position: Option<Position>,
    /// How often the feed has reported this same position without going on or catching up.
    attempts: u32,
    /// Interruptions since the feed was last live.
    failures: u32,
    is_live: bool,
    /// The routes whose changes the feed could not see when it last said so.
    blind: BTreeSet<usize>,
    /// A reload has replaced this runner, so the routes' states are no longer its to set.
    is_retired: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WebhookRefusal {
    NoWebhook,
    WrongToken,
}

impl Runner {
    pub(super) fn new(cache: Arc<Cache>, options: FeedOptions, position: Option<Position>) -> Arc<Runner> {
        Arc::new(Runner {
            cache,
            options,
            progress: Mutex::new(Progress { position, ..Progress::default() }),
            outages: Throttle::default(),
            recoveries: Throttle::default(),
            refusals: Throttle::default(),
        })
    }

    /// Whether a runner with these options would do the same as this one.
    pub(super) fn runs(&self, options: &FeedOptions) -> bool {
        let fingerprint = options.feed.fingerprint();
        fingerprint.is_some()
            && fingerprint == self.options.feed.fingerprint()
            && options.routes == self.options.routes
    }

    /// Returns the position from which a successor may go on. With routes that were out of sight there
    /// is none, so that the successor purges.
    pub(super) fn retire(&self) -> Option<Position> {
        let mut progress = self.progress.lock();
        progress.is_retired = true;
        progress.position.clone().filter(|_| progress.blind.is_empty())
    }

    pub(super) async fn run(self: Arc<Self>) {
        let _supervisor = Supervisor(&self);
        loop {
            let position = self.progress.lock().position.clone();
            let Err(interruption) = self.options.feed.follow(position, &|event| self.apply(event)).await;
            tokio::time::sleep(self.interrupted(interruption)).await;
        }
    }

    /// Routes are looked up each time, because a reload replaces them.
    fn routes(&self) -> Vec<Option<Arc<Route>>> {
        self.options.routes.iter().map(|name| self.cache.route(name)).collect()
    }

    fn purge_all(&self, cause: &str) {
        self.routes().iter().flatten().for_each(|route| self.cache.purge_route(route, cause));
    }

    fn apply(&self, event: FeedEvent) {
        match event {
            FeedEvent::Changes(changes) => self.drop_entries(&changes),
            FeedEvent::Reached(position) => {
                let mut progress = self.progress.lock();
                if progress.position.is_none() {
                    self.purge_all("the feed does not know what changed before it connected");
                }
                let is_stuck = progress.position.as_ref() == Some(&position);
                progress.attempts = if is_stuck { progress.attempts + 1 } else { 0 };
                progress.position = Some(position);
            }
            FeedEvent::Planned { route, groupings, description } => {
                let progress = self.progress.lock();
                // A feed without a position is about to purge anyway.
                if let Some(route) =
                    self.cache.route(&self.options.routes[route]).filter(|_| !progress.is_retired)
                    && route.set_watch_plan(groupings, description)
                    && progress.position.is_some()
                {
                    self.cache.purge_route(&route, "its keys are grouped in a new way");
                }
            }
            FeedEvent::Live { blind } => self.go_live(blind),
        }
    }

    fn drop_entries(&self, changes: &Changes) {
        let routes = self.routes();
        for (&number, cause) in &changes.purges {
            routes[number].iter().for_each(|route| self.cache.purge_route(route, cause));
        }
        for (number, key) in changes.keys.iter().filter(|(number, _)| !changes.purges.contains_key(number)) {
            routes[*number].iter().for_each(|route| self.cache.invalidate(route, key));
        }
        for &(number, group) in &changes.groups {
            routes[number].iter().for_each(|route| self.cache.invalidate_group(route, group));
        }
        let lag = changes.made_at.and_then(|at| at.elapsed().ok()).unwrap_or_default();
        routes.iter().flatten().for_each(|route| route.set_feed_lag(lag));
    }

    fn go_live(&self, blind: BTreeMap<usize, String>) {
        let mut progress = self.progress.lock();
        if progress.is_retired {
            return;
        }
        for (number, route) in self.routes().iter().enumerate() {
            let Some(route) = route else { continue };
            match (blind.get(&number), progress.blind.contains(&number)) {
                (Some(reason), false) => {
                    error!("route {}: its feed is not live: {reason}", route.options.name)
                }
                (None, true) => self.cache.purge_route(route, "its feed could not see it until now"),
                _ => {}
            }
            route.set_feed_state(blind.get(&number).cloned().map_or(FeedState::Live, FeedState::Down));
        }
        if !std::mem::replace(&mut progress.is_live, true)
            && let Some(more) = self.recoveries.admit()
        {
            info!("backend {}: following its changes{more}", self.options.backend);
        }
        (progress.attempts, progress.failures, progress.blind) = (0, 0, blind.into_keys().collect());
    }

    fn go_down(&self, progress: &mut Progress, reason: &str) {
        progress.is_live = false;
        for route in self.routes().iter().flatten().filter(|_| !progress.is_retired) {
            route.set_feed_state(FeedState::Down(reason.into()));
        }
    }

    /// Returns how long to wait before the next attempt.
    fn interrupted(&self, interruption: Interruption) -> Duration {
        let (progress, backend) = (&mut *self.progress.lock(), &self.options.backend);
        let mut slowest = SLOWEST_RETRY;
        match interruption {
            Interruption::Failed(error) if progress.attempts < ATTEMPTS_AT_A_POSITION => {
                self.go_down(progress, &error.message);
                if let Some(more) = self.outages.admit() {
                    error!(
                        "backend {backend}: the change feed is down, so reads revalidate old entries: {error}{more}"
                    );
                }
                if error.fault == Fault::Mistake {
                    // An origin that is set up wrongly may not be recording its changes at all.
                    (slowest, progress.position) = (SLOWEST_RETRY_OF_A_MISTAKE, None);
                }
            }
            Interruption::Failed(Error { message: cause, .. }) | Interruption::Gap(cause) => {
                let cause = format!("the feed has a gap: {cause}");
                self.go_down(progress, &cause);
                self.purge_all(&cause);
                (progress.position, progress.attempts) = (None, 0);
            }
        }
        progress.failures += 1;
        FIRST_RETRY.saturating_mul(2u32.saturating_pow(progress.failures - 1)).min(slowest)
    }

    pub(super) fn authorize(&self, token: Option<&str>) -> Result<(), WebhookRefusal> {
        let expected = self.options.feed.webhook().ok_or(WebhookRefusal::NoWebhook)?.token();
        if token.is_some_and(|token| token.as_bytes().ct_eq(expected.as_bytes()).into()) {
            return Ok(());
        }
        self.log_refusal("its bearer token is not events_token");
        Err(WebhookRefusal::WrongToken)
    }

    /// Drops what the body of a webhook request names, or says why it is refused.
    pub fn receive(&self, body: &[u8]) -> Result<(), String> {
        let webhook = self.options.feed.webhook().ok_or("this backend has no webhook")?;
        let changes = webhook.read(body).inspect_err(|why| {
            self.log_refusal(why);
            self.purge_all("an event could not be read, and may have named any key");
        })?;
        self.drop_entries(&changes);
        Ok(())
    }

    fn log_refusal(&self, why: &str) {
        if let Some(more) = self.refusals.admit() {
            warn!("backend {}: refused an event: {why}{more}", self.options.backend);
        }
    }
}

/// Takes the feed down when the runner's task ends in any way but a reload.
struct Supervisor<'a>(&'a Runner);

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.0.go_down(&mut self.0.progress.lock(), "the feed has stopped");
    }
}
