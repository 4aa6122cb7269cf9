//! What is in memory, for each route and each shape of other keys.
//!
//! Sampling the store takes some tens of milliseconds. So it runs on a thread that serves nobody, one
//! sample at a time, and those who ask meanwhile share the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Mutex;

use super::Cache;
use crate::clock::Time;
use crate::store::{Family, FamilyName};

#[derive(Debug)]
pub struct FamilyReport {
    pub name: ReportedName,
    pub figures: Family,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ReportedName {
    Route(String),
    /// It is made from clients' keys, and may reveal them. It ends in `*`, as no route's name can.
    Shape(Box<[u8]>),
}

/// The largest family comes first.
pub type Contents = Arc<[FamilyReport]>;

/// The latest sample, and when it began.
#[derive(Default)]
pub(super) struct LatestContents(Mutex<Option<(Instant, Contents)>>);

impl Cache {
    /// A sample that began at most `max_age` before this call. The future may be polled from any thread.
    pub fn contents(&self, max_age: Duration) -> BoxFuture<'static, Contents> {
        let (cache, asked) = (self.shared(), Instant::now());
        // It is a task of its own, so that a client who leaves or stalls cannot hold up the others.
        let task = self.runtime.spawn(async move {
            let mut latest = cache.latest_contents.0.lock().await;
            if latest.as_ref().is_none_or(|(began, _)| *began + max_age < asked) {
                let (began, cache) = (Instant::now(), cache.clone());
                *latest = Some((began, tokio::task::spawn_blocking(move || cache.sample()).await.ok()?));
            }
            latest.as_ref().map(|(_, contents)| contents.clone())
        });
        // The tasks fail only when the runtime is stopping.
        task.map(|contents| contents.ok().flatten().unwrap_or_default()).boxed()
    }

    fn sample(&self) -> Contents {
        let routes = self.routes.load_full();
        let report = |figures: Family| {
            let name = match &figures.name {
                // A route that a reload has removed has no name, and its entries are on their way out.
                FamilyName::Route(id) => ReportedName::Route(routes.name_of(*id)?.into()),
                FamilyName::Shape(shape) => ReportedName::Shape(shape.clone()),
            };
            Some(FamilyReport { name, figures })
        };
        self.store.families(Time::now()).into_iter().filter_map(report).collect()
    }
}
