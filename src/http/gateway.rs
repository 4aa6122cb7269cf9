//! `GET` and `HEAD` of `/<key>` for published routes, through the same cache and the same loads.
//!
//! The path is decoded once and never normalised. That one key decides both whether it is
//! published and what is read, so no spelling reaches an unpublished key.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use headers::{ContentLength, ContentRange, ETag, HeaderMapExt, IfMatch, IfNoneMatch, IfRange};
use http_range::{HttpRange, HttpRangeParseError};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;

use super::reply::{self, Reply, Unsent, WithHeader};
use super::{Cors, Site};
use crate::cache::{Cache, Fetch};
use crate::memory::Value;
use crate::net::Listener;

/// A stored page or SVG may style itself, but runs no script and gets an origin of its own.
const CONTENT_POLICY: &str = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub struct Gateway {
    cache: Arc<Cache>,
    cors: ArcSwap<Cors>,
}

impl Gateway {
    /// Serves on the current runtime, with the cache port's `-c` and `idle_timeout`.
    pub fn start(
        cache: Arc<Cache>,
        listener: Listener,
        max_connections: usize,
        idle_timeout: Option<Duration>,
    ) -> io::Result<Arc<Gateway>> {
        let gateway = Arc::new(Gateway { cache, cors: ArcSwap::default() });
        super::listen(gateway.clone(), listener, max_connections, idle_timeout)?;
        Ok(gateway)
    }

    pub fn set_cors(&self, cors: Cors) {
        self.cors.store(Arc::new(cors));
    }
}

impl Site for Gateway {
    fn cache(&self) -> &Cache {
        &self.cache
    }

    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let (request, _) = request.into_parts();
        let reply = match request.method {
            Method::GET | Method::HEAD => read(&self.cache, &request).await,
            Method::OPTIONS if let Some(preflight) = self.cors.load().preflight(&request.headers) => {
                preflight
            }
            _ => reply::only("GET, HEAD"),
        };
        self.cors.load().allow(&request.headers, reply)
    }
}

async fn read(cache: &Cache, request: &Parts) -> Reply {
    let key: Vec<u8> = percent_decode_str(request.uri.path().strip_prefix('/').unwrap_or_default()).collect();
    let published = || cache.route_for(&key).filter(|route| route.options.publish);
    let Some(route) = published() else {
        return reply::not_found();
    };
    match cache.fetch(&route, &key).await {
        // A reload in between may have handed the key to a route that is not published.
        _ if published().is_none() => reply::not_found(),
        Fetch::Found { value, fresh_for, stale_for } => {
            let mut reply = represent(request, &key, value);
            if !reply.status().is_client_error() {
                let stale_left = route.options.stale.unwrap_or_default().saturating_sub(stale_for);
                reply.headers_mut().insert(header::CACHE_CONTROL, cache_control(fresh_for, stale_left));
            }
            reply
        }
        Fetch::Absent => reply::not_found(),
        Fetch::Failed => reply::line(StatusCode::BAD_GATEWAY, "the origin failed"),
        Fetch::Late => reply::line(StatusCode::GATEWAY_TIMEOUT, "the origin did not answer in time"),
    }
}

/// The value, the part of it that was asked for, or the news that the client has it already.
fn represent(request: &Parts, key: &[u8], value: Value) -> Reply {
    let asked = &request.headers;
    let etag: ETag = format!("\"{:032x}\"", value.digest()).parse().expect("hex digits are a valid tag");
    let len = value.as_ref().len();
    if asked.typed_get::<IfMatch>().is_some_and(|tags| !tags.precondition_passes(&etag)) {
        return reply::line(StatusCode::PRECONDITION_FAILED, "the value has changed");
    }
    if asked.typed_get::<IfNoneMatch>().is_some_and(|tags| !tags.precondition_passes(&etag)) {
        let mut reply = reply::empty(StatusCode::NOT_MODIFIED);
        reply.headers_mut().typed_insert(etag);
        return reply;
    }
    let wanted = if request.method == Method::GET { portion(asked, &etag, len) } else { Portion::Whole };
    let mut reply = reply::empty(StatusCode::OK);
    reply.headers_mut().reserve(10);
    let range = match wanted {
        Portion::Whole => 0..len,
        Portion::Part(range) => {
            let span = ContentRange::bytes(range.start as u64..range.end as u64, len as u64);
            reply.headers_mut().typed_insert(span.expect("a part is not empty"));
            *reply.status_mut() = StatusCode::PARTIAL_CONTENT;
            range
        }
        Portion::Outside => {
            let mut reply = reply::line(StatusCode::RANGE_NOT_SATISFIABLE, "the range is outside the value");
            reply.headers_mut().typed_insert(ContentRange::unsatisfied_bytes(len as u64));
            return reply;
        }
    };
    reply.headers_mut().typed_insert(etag);
    reply.headers_mut().typed_insert(ContentLength(range.len() as u64));
    let kind = mime_guess::from_path(&*String::from_utf8_lossy(key)).first_raw();
    // hyper leaves the body out of a reply to HEAD.
    (reply.map(|_| Unsent::new(value, range)))
        .with(header::CONTENT_TYPE, kind.unwrap_or("application/octet-stream"))
        .with(header::ACCEPT_RANGES, "bytes")
        .with(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .with(header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)
}

#[derive(Debug, PartialEq, Eq)]
enum Portion {
    Whole,
    Part(Range<usize>),
    Outside,
}

/// HTTP lets a server ignore a range. We do for a malformed one, and for several at once.
fn portion(asked: &HeaderMap, etag: &ETag, len: usize) -> Portion {
    let Some(ranges) = asked.get(header::RANGE) else { return Portion::Whole };
    let current = |since: IfRange| !since.is_modified(Some(etag), None);
    if asked.contains_key(header::IF_RANGE) && !asked.typed_get().is_some_and(current) {
        return Portion::Whole;
    }
    match HttpRange::parse_bytes(ranges.as_bytes(), len as u64).as_deref() {
        Ok(&[HttpRange { start, length: length @ 1.. }]) => {
            Portion::Part(start as usize..(start + length) as usize)
        }
        Err(HttpRangeParseError::NoOverlap) => Portion::Outside,
        _ => Portion::Whole,
    }
}

/// A browser may keep the value as long as this cache would, and no longer.
fn cache_control(fresh_for: Duration, stale_left: Duration) -> HeaderValue {
    let text = match (fresh_for.as_secs(), stale_left.as_secs()) {
        (fresh, 0) => format!("public, max-age={fresh}"),
        (fresh, stale) => {
            format!("public, max-age={fresh}, stale-while-revalidate={stale}, stale-if-error={stale}")
        }
    };
    text.try_into().expect("the text is printable ASCII")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_follow_rfc_9110() {
        let portion = |range: &'static str, len| {
            let asked = HeaderMap::from_iter([(header::RANGE, HeaderValue::from_static(range))]);
            portion(&asked, &"\"tag\"".parse().unwrap(), len)
        };
        assert_eq!(portion("bytes=2-4", 10), Portion::Part(2..5));
        assert_eq!(portion("bytes=2-", 10), Portion::Part(2..10));
        assert_eq!(portion("bytes=2-18446744073709551615", 10), Portion::Part(2..10));
        assert_eq!(portion("bytes=-3", 10), Portion::Part(7..10));
        assert_eq!(portion("bytes=-30", 10), Portion::Part(0..10));
        for (range, len) in [("bytes=10-", 10), ("bytes=-0", 10), ("bytes=0-", 0)] {
            assert_eq!(portion(range, len), Portion::Outside, "{range}");
        }
        for range in ["bytes=4-2", "bytes=0-1,4-5", "lines=1-2", "bytes=x", "bytes=", "bytes=-"] {
            assert_eq!(portion(range, 10), Portion::Whole, "{range}");
        }
    }
}
