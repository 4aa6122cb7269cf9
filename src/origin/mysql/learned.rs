//! What a route has learned from the schema, kept for a while.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::origin::{Error, Fault};

/// How soon a new column type or index is noticed. Values are read rightly meanwhile.
const LIFETIME: Duration = Duration::from_secs(60);

pub(super) struct Learned<T> {
    known: Mutex<Option<(Arc<T>, Instant)>>,
    /// Loads that start together ask the server once.
    learning: tokio::sync::Mutex<Option<(Error, Instant)>>,
}

impl<T> Learned<T> {
    pub fn new() -> Learned<T> {
        Learned { known: Mutex::new(None), learning: tokio::sync::Mutex::new(None) }
    }

    pub async fn get<F: Future<Output = Result<T, Error>>>(
        &self,
        learn: impl FnOnce() -> F,
    ) -> Result<Arc<T>, Error> {
        if let Some(known) = self.fresh() {
            return Ok(known);
        }
        let asked = Instant::now();
        let mut failed = self.learning.lock().await;
        if let Some(known) = self.fresh() {
            return Ok(known);
        } else if let Some((error, _)) = failed.as_ref().filter(|(_, at)| *at > asked) {
            return Err(error.clone());
        }
        let learned =
            Box::pin(learn()).await.inspect_err(|error| *failed = Some((error.clone(), Instant::now())));
        let learned = Arc::new(learned?);
        *self.known.lock() = Some((learned.clone(), Instant::now()));
        Ok(learned)
    }

    /// Passes an error on. If the server calls our statement a mistake, the schema has changed.
    pub fn doubt(&self, error: impl Into<Error>) -> Error {
        let error = error.into();
        if error.fault == Fault::Mistake {
            self.forget();
        }
        error
    }

    pub fn forget(&self) {
        *self.known.lock() = None;
    }

    fn fresh(&self) -> Option<Arc<T>> {
        self.known.lock().as_ref().filter(|(_, at)| at.elapsed() < LIFETIME).map(|(known, _)| known.clone())
    }
}
