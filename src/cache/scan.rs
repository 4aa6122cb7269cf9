//! Listing the keys that an origin holds: a page for a preload, or all of them for `origin_keys`.

use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Cache, Route};
use crate::origin::{Cursor, Error, Found, Listed, Scan};
use crate::store::Scope;

impl Route {
    /// One page of the origin's keys, within the backend's limits.
    pub(super) async fn scan(&self, scan: &Scan, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let origin = &self.options.origin;
        let _slot = self.loader.background_slot().await;
        let page = timeout(origin.timeout, self.options.backend.scan(scan, &self.room, found)).await;
        page.unwrap_or_else(|_| {
            Err(Error::outage(format!("backend {} did not list its keys in time", origin.name)))
        })
    }
}

/// Pages of keys, or the error that ended a listing.
pub type OriginKeys = mpsc::Receiver<Result<Vec<Box<[u8]>>, Error>>;

impl Cache {
    /// Lists the keys under `prefix` that the origins could load. Dropping the receiver stops it.
    pub fn origin_keys(&self, prefix: &[u8]) -> OriginKeys {
        let (pages, receiver) = mpsc::channel(1);
        let (cache, mut scan) = (self.shared(), Scan { key_prefix: prefix.into(), ..Scan::default() });
        self.runtime.spawn(async move {
            let scope = Scope::Prefix(scan.key_prefix.as_slice().into());
            for route in cache.routes().iter().filter(|route| scope.may_touch(route.id, &route.options.key)) {
                loop {
                    let mut keys = Vec::new();
                    let mut found = |key: &[u8], _: Listed<'_>| {
                        if key.starts_with(&scan.key_prefix)
                            && cache.route_for(key).is_some_and(|owner| owner.id == route.id)
                        {
                            keys.push(key.into());
                        }
                    };
                    let next = route.scan(&scan, &mut found).await;
                    let named = |error: Error| Error {
                        message: format!("route {}: {error}", route.options.name),
                        ..error
                    };
                    let page = next.map(|next| scan.after = next).map(|()| keys).map_err(named);
                    if page.is_err() | pages.send(page).await.is_err() {
                        return;
                    } else if scan.after.is_none() {
                        break;
                    }
                }
            }
        });
        receiver
    }
}
