//! Which other sites' scripts may read what the gateway serves.

use hyper::StatusCode;
use hyper::header::{self, HeaderMap, HeaderValue};

use super::reply::{self, Reply, WithHeader};

/// `gateway_cors`. The default allows no other site.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Cors {
    #[default]
    Off,
    Any,
    Origins(Vec<String>),
}

impl Cors {
    /// Each entry is `*`, or an origin as browsers spell it.
    pub fn new(origins: Vec<String>) -> Cors {
        match &origins[..] {
            [] => Cors::Off,
            _ if origins.iter().any(|origin| origin == "*") => Cors::Any,
            _ => Cors::Origins(origins),
        }
    }

    /// The answer to a browser that asks before it sends `If-None-Match` or `Range`.
    pub(super) fn preflight(&self, request: &HeaderMap) -> Option<Reply> {
        (*self != Cors::Off && request.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)).then(|| {
            reply::empty(StatusCode::NO_CONTENT)
                .with(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, HEAD")
                .with(header::ACCESS_CONTROL_ALLOW_HEADERS, "*")
                .with(header::ACCESS_CONTROL_MAX_AGE, "86400")
        })
    }

    /// Adds the headers that let the request's origin read the reply, if it may.
    pub(super) fn allow(&self, request: &HeaderMap, mut reply: Reply) -> Reply {
        let allowed = match self {
            Cors::Off => None,
            Cors::Any => Some(HeaderValue::from_static("*")),
            Cors::Origins(origins) => {
                // Also without an origin, or a cache would hand this reply to one that is allowed.
                reply = reply.with(header::VARY, "Origin");
                request
                    .get(header::ORIGIN)
                    .filter(|&asking| origins.iter().any(|ours| ours == asking))
                    .cloned()
            }
        };
        let Some(allowed) = allowed else { return reply };
        reply.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, allowed);
        reply.with(header::ACCESS_CONTROL_EXPOSE_HEADERS, "ETag, Content-Range, Accept-Ranges")
    }
}
