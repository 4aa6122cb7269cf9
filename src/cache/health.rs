//! A route's health: the latest word from its loads, or from a probe when they say nothing, and its feed.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::breaker::Breaker;
use super::{Cache, FeedState, Health, OriginOptions, Route, RouteOptions};
use crate::origin::{Error, Fault};
use crate::store::RouteId;

/// A route is probed when it has had no verdict for this long. With the time that a probe may take,
/// its health turns within 15 s.
const PROBE_AFTER: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct OriginHealth {
    pub breaker: Breaker,
    /// How the last load or probe that counted ended, and when.
    verdict: Option<(Result<(), Error>, Instant)>,
    /// The key whose load gave that verdict, if it was a mistake.
    mistaken_key: Option<Box<[u8]>>,
}

impl Route {
    pub fn health(&self) -> Health {
        let tally = self.tally();
        match (&tally.origin.verdict, &tally.feed.state) {
            (Some((Err(error), _)), _) if error.fault == Fault::Outage => {
                Health::OriginDown(error.to_string())
            }
            (Some((Err(error), _)), _) => Health::Failing(error.to_string()),
            (_, FeedState::Down(reason)) if self.options.watch => Health::FeedDown(reason.clone()),
            (_, FeedState::Connecting) if self.options.watch => Health::Connecting,
            (None, _) => Health::Connecting,
            (Some((Ok(()), _)), _) => Health::Ok,
        }
    }

    pub(super) fn breaker_is_open(&self) -> bool {
        self.tally().origin.breaker.is_open()
    }

    /// Takes note of how a load of `key` that reached the origin ended.
    pub(super) fn note_load(&self, key: &[u8], outcome: Result<(), &Error>) {
        let (now, origin) = (Instant::now(), &mut self.tally().origin);
        let is_exception = origin.breaker.answers_others(now);
        match outcome {
            Ok(()) => origin.breaker.succeed(now),
            // Any client can name a key that fails, so such a key says nothing of the route.
            Err(error) if error.fault == Fault::Key => return origin.breaker.close(),
            Err(error) if error.fault == Fault::Mistake => origin.breaker.close(),
            Err(error) => {
                if origin.breaker.fail(now) {
                    let RouteOptions { name, origin: OriginOptions { name: backend, .. }, .. } =
                        &self.options;
                    warn!(
                        "route {name}: backend {backend} is down, so loads fail at once until it answers: {error}"
                    );
                }
            }
        }
        if outcome.is_ok() || !is_exception {
            self.record(origin, outcome.map_err(Error::clone));
            origin.mistaken_key =
                outcome.is_err_and(|error| error.fault == Fault::Mistake).then(|| key.into());
        }
    }

    fn note_probe(&self, outcome: Result<(), Error>) {
        let origin = &mut self.tally().origin;
        match &outcome {
            Ok(()) => origin.breaker.close(),
            Err(error) => {
                self.warn(&self.state.failed_probes, format_args!("its origin fails a probe: {error}"))
            }
        }
        self.record(origin, outcome);
    }

    fn record(&self, origin: &mut OriginHealth, verdict: Result<(), Error>) {
        if let (Ok(()), Some((Err(_), _))) = (&verdict, &origin.verdict)
            && let Some(more) = self.state.recoveries.admit()
        {
            info!("route {}: backend {} answers again{more}", self.options.name, self.options.origin.name);
        }
        origin.verdict = Some((verdict, Instant::now()));
    }

    /// Probes the origin, and gives it at most `limit` to answer.
    pub(super) async fn probe(&self, limit: Duration) -> Result<(), Error> {
        timeout(limit, self.options.backend.probe()).await.unwrap_or_else(|_| {
            let (backend, limit) = (&self.options.origin.name, humantime::format_duration(limit));
            Err(Error::outage(format!("backend {backend} did not answer a probe within {limit}")))
        })
    }

    /// Logs what the origin says is wrong with the route.
    pub(super) async fn log_findings(self: Arc<Self>) {
        let name = &self.options.name;
        let _slot = self.loader.background_slot().await;
        match timeout(self.options.origin.timeout, self.options.backend.check()).await {
            Err(_) => error!("route {name}: backend {} does not answer", self.options.origin.name),
            Ok(findings) => findings.iter().for_each(|finding| finding.log(&format!("route {name}"))),
        }
    }
}

/// Probes a route whenever its loads have said nothing for a while, starting after `delay`.
pub async fn monitor(cache: Weak<Cache>, id: RouteId, mut delay: Duration) -> Option<()> {
    loop {
        sleep(delay).await;
        // The route is looked up each time, because a reload may give it a new backend.
        let route = cache.upgrade()?.route_by_id(id)?;
        let quiet_for = route.tally().origin.verdict.as_ref().map_or(PROBE_AFTER, |(_, at)| at.elapsed());
        delay = PROBE_AFTER.saturating_sub(quiet_for);
        if delay.is_zero() {
            let probed = route.probe(PROBE_TIMEOUT.min(route.options.origin.timeout)).await;
            let mistaken_key = route.tally().origin.mistaken_key.take();
            match mistaken_key {
                // A probe reads no row, so only the load that failed can show that it is put right.
                Some(key) if probed.is_ok() => _ = cache.upgrade()?.fetch(&route, &key).await,
                _ => route.note_probe(probed),
            }
            delay = PROBE_AFTER;
        }
    }
}
