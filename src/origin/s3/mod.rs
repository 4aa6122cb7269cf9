//! `type = "s3"`: objects in a bucket of AWS S3 or a compatible server.

mod aws;
mod bucket;
mod events;
mod guards;
mod objects;
mod transport;

use std::sync::Arc;

use url::Url;

use self::bucket::{Bucket, BucketOptions};
use self::events::Events;
use self::objects::Objects;
use super::{BackendSetup, Feed, ObjectNames, Origin, OriginType, RouteSetup, RouteSource};
use crate::document::values::{self, not_empty, unless_empty};
use crate::document::{Result, Table};

pub(super) const TYPE: OriginType = OriginType {
    name: "s3",
    backend_keys: &["bucket", "endpoint", "region", "anonymous", "events_queue", "events_token"],
    route_keys: ObjectNames::KEYS,
    route_advice: ObjectNames::ADVICE,
    max_loads: 64,
    read,
};

struct S3 {
    bucket: Arc<Bucket>,
    events: Events,
}

fn read(table: &Table, backend: &BackendSetup) -> Result<Box<dyn Origin>> {
    let endpoint = table.optional("endpoint", web_url)?.flatten();
    let options = BucketOptions {
        name: table.require("bucket", "movies")?.parse(bucket_name)?,
        endpoint: endpoint.map(|url| url.as_str().trim_end_matches('/').into()),
        region: table.optional("region", unless_empty)?.flatten(),
        anonymous: table.optional("anonymous", values::switch)?.unwrap_or(false),
    };
    let events = Events {
        backend: backend.name.into(),
        bucket: options.clone(),
        queue: table.optional("events_queue", web_url)?.flatten(),
        token: table.optional("events_token", unless_empty)?.flatten(),
        routes: Vec::new(),
    };
    if events.token.is_some() && !backend.has_http {
        let fix = "the webhook needs the http listener; add http = \"127.0.0.1:9150\" at the top";
        return Err(table.problem_at("events_token", fix));
    }
    Ok(Box::new(S3 { bucket: Bucket::new(options), events }))
}

impl Origin for S3 {
    fn location(&self) -> String {
        match &self.bucket.options {
            BucketOptions { name, endpoint: None, .. } => format!("s3://{name}"),
            BucketOptions { name, endpoint: Some(endpoint), .. } => format!("s3://{name} at {endpoint}"),
        }
    }

    fn add_route(&mut self, table: &Table, route: &RouteSetup) -> Result<RouteSource> {
        let names = ObjectNames::read(table, route.key)?;
        if route.watch && !self.events.have_a_source() {
            let fix = "the backend receives no events; give it `events_queue` or `events_token`";
            return Err(table.problem_at("watch", fix));
        }
        self.events.routes.extend(route.watch.then(|| names.clone()));
        Ok(RouteSource::new(Objects::new(self.bucket.clone(), names.clone()), names))
    }

    /// Events are taken even if no route is watched, so that they do not pile up at their sender.
    fn feed(&self) -> Option<Arc<dyn Feed>> {
        self.events.have_a_source().then(|| Arc::new(self.events.clone()) as _)
    }
}

fn bucket_name(text: &str) -> values::Result<String> {
    if !text.starts_with("arn:") && text.contains(['/', ':', ' ']) {
        return Err("write the bucket's name alone; a folder goes in the route's `object`".into());
    }
    not_empty(text)
}

/// These URLs are shown in logs, so one that could hold a secret is refused.
fn web_url(text: &str) -> values::Result<Option<Url>> {
    match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        _ if text.is_empty() => Ok(None),
        None => Err("write a URL that starts with https:// or http://".into()),
        Some(_) if text.contains(['@', '?', '#']) => {
            Err("write the URL without credentials or a query; keys come from AWS_ACCESS_KEY_ID and the like"
                .into())
        }
        url => Ok(url),
    }
}
