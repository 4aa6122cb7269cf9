//! The `http` listener's pages: status, metrics, health, and the origins' webhooks.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BufMut;
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_SECURITY_POLICY, WWW_AUTHENTICATE};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use super::reply::{self, Reply, WithHeader};
use super::snapshot::Snapshot;
use super::{Site, metrics};
use crate::cache::Cache;
use crate::feeds::{Feeds, WebhookRefusal};
use crate::net::{Clients, Listener};

const MAX_CONNECTIONS: usize = 256;
/// A record is about 1 KB, and stores send one at a time.
const LONGEST_EVENT: usize = 1 << 20;
const EVENT_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_POLICY: &str =
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:";

pub struct Admin {
    cache: Arc<Cache>,
    /// The cache port's connections.
    clients: Arc<Clients>,
    feeds: Arc<Feeds>,
    started: Instant,
}

impl Site for Admin {
    fn cache(&self) -> &Cache {
        &self.cache
    }

    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let path = request.uri().path();
        if let Some(backend) = path.strip_prefix("/events/") {
            let backend = percent_decode_str(backend).decode_utf8_lossy().into_owned();
            return self.receive_events(&backend, request).await;
        }
        let page = |content_type, text: &str| reply::document(StatusCode::OK, content_type, text);
        let snapshot = || Snapshot::take(&self.cache, &self.clients, self.started);
        match path {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => reply::only("GET, HEAD"),
            "/" => page("text/html", include_str!("status.html")).with(CONTENT_SECURITY_POLICY, PAGE_POLICY),
            "/status.js" => page("text/javascript; charset=utf-8", include_str!("status.js")),
            "/status.json" => page("application/json", &snapshot().await.to_json().to_string()),
            "/metrics" => page(metrics::CONTENT_TYPE, &metrics::render(snapshot().await)),
            "/healthz" => reply::line(StatusCode::OK, "ok"),
            "/readyz" if self.cache.is_ready() => reply::line(StatusCode::OK, "ready"),
            "/readyz" => reply::line(StatusCode::SERVICE_UNAVAILABLE, "preloading"),
            _ => reply::not_found(),
        }
    }
}

impl Admin {
    /// Serves on the current runtime.
    pub fn start(
        cache: Arc<Cache>,
        clients: Arc<Clients>,
        feeds: Arc<Feeds>,
        listener: Listener,
    ) -> io::Result<()> {
        let admin = Admin { cache, clients, feeds, started: Instant::now() };
        super::listen(Arc::new(admin), listener, MAX_CONNECTIONS, None)
    }

    /// The body is read only once the token has been accepted.
    async fn receive_events(&self, backend: &str, request: Request<Incoming>) -> Reply {
        if request.method() != Method::POST {
            return reply::only("POST");
        }
        let bearer = request.headers().typed_get::<Authorization<Bearer>>();
        let runner = match self.feeds.webhook(backend, bearer.as_ref().map(Authorization::token)) {
            Ok(runner) => runner,
            Err(WebhookRefusal::NoWebhook) => {
                return reply::line(StatusCode::NOT_FOUND, "no backend of this name has an events_token");
            }
            Err(WebhookRefusal::WrongToken) => {
                let advice = "send the backend's events_token as a bearer token";
                return reply::line(StatusCode::UNAUTHORIZED, advice).with(WWW_AUTHENTICATE, "Bearer");
            }
        };
        match timeout(EVENT_TIMEOUT, read_event(request.into_body())).await {
            Ok(Ok(message)) => match runner.receive(&message) {
                Ok(()) => reply::line(StatusCode::OK, "applied"),
                Err(why) => reply::line(StatusCode::BAD_REQUEST, &why),
            },
            Ok(Err((status, why))) => reply::line(status, why),
            Err(_) => reply::line(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time"),
        }
    }
}

/// A declared length that is too long is refused before any of it is read.
async fn read_event(mut body: Incoming) -> Result<Vec<u8>, (StatusCode, &'static str)> {
    let mut message = Vec::new();
    while body.size_hint().lower().saturating_add(message.len() as u64) <= LONGEST_EVENT as u64 {
        match body.frame().await {
            None => return Ok(message),
            Some(Ok(frame)) => message.put(frame.into_data().unwrap_or_default()),
            Some(Err(_)) => return Err((StatusCode::BAD_REQUEST, "the body was cut short")),
        }
    }
    Err((StatusCode::PAYLOAD_TOO_LARGE, "a notification may have at most 1 MiB"))
}
