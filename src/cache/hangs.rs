//! Noticing that an origin has hung and is back.
//!
//! A request that was sent into a hang is often never answered, and would keep its slot until its
//! timeout. But a slow request looks the same, and repeating those would crowd a struggling origin.
//! A cheap probe tells them apart: a slow origin answers it, and one that hangs does not.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::Route;
use crate::origin::Fault;

/// A backend is probed when a load has waited this long, and no other was answered meanwhile.
const SILENCE: Duration = Duration::from_millis(250);
/// The time that a probe gets, and the time from one to the next.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// One backend's watch for hangs.
#[derive(Default)]
pub struct Hangs {
    answered_at: Mutex<Option<Instant>>,
    /// When a probe last failed. The load that has waited longest holds the lock, and probes for all.
    prober: tokio::sync::Mutex<Option<Instant>>,
    ended: Notify,
}

impl Hangs {
    pub fn note_answer(&self) {
        *self.answered_at.lock() = Some(Instant::now());
    }

    /// Returns once the origin has hung and come back since this was called. Otherwise it never does.
    pub async fn end_of_hang(&self, route: &Route) {
        let called = Instant::now();
        sleep(SILENCE).await;
        // Boxed, because few loads get this far, and a probe's future is large.
        Box::pin(async {
            tokio::select! {
                () = self.ended.notified() => {}
                () = self.probe_until_back(route, called) => self.ended.notify_waiters(),
            }
            // An origin that was only paused answers the first request now.
            sleep(SILENCE).await;
        })
        .await;
    }

    async fn probe_until_back(&self, route: &Route, since: Instant) {
        let mut failed_at = self.prober.lock().await;
        loop {
            let next = Instant::now() + PROBE_INTERVAL;
            let is_silent = self.answered_at.lock().is_none_or(|at| at.elapsed() >= SILENCE);
            if is_silent && route.probe(PROBE_INTERVAL).await.is_err_and(|error| error.fault == Fault::Outage)
            {
                *failed_at = Some(Instant::now());
            } else if failed_at.take().is_some_and(|at| at > since) {
                return;
            }
            sleep_until(next).await;
        }
    }
}
