//! Connections to S3 with small buffers.
//!
//! The SDK's own client lets each connection's read buffer grow to 400 KiB, keeps it while the
//! connection is idle, and has no setting for that. With `max_loads` connections it is 25 MiB or
//! more that `-m` knows nothing of.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_s3::config::SharedHttpClient;
use aws_sdk_s3::config::http::{HttpRequest, HttpResponse};
use aws_sdk_s3::error::ConnectorError;
use aws_sdk_s3::primitives::SdkBody;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{Client, connect};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use crate::tls::{self, Verify};

/// It also bounds a reply's headers, which S3 keeps under 8 KiB.
const READ_BUFFER: usize = 32 << 10;
/// Each piece of an object's metadata is a header, and hyper's own limit is 100.
const MOST_HEADERS: usize = 1024;
/// A request that is given up after this long, with no answer at all, has met a dead connection.
const SUSPECT_SILENCE: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// `None` if the environment names a proxy for the endpoint: only the SDK's client goes through one.
pub fn frugal_client(endpoint: Option<&str>) -> Option<SharedHttpClient> {
    let endpoint = endpoint.unwrap_or("https://s3.amazonaws.com").parse().ok()?;
    if Matcher::from_env().intercept(&endpoint).is_some() {
        return None;
    }
    let mut tcp = connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let tls = tls::client_config(Verify::ChainAndName(tls::system_roots()), None).ok()?;
    let connector = HttpsConnector::from((tcp, Arc::new(tls)));
    let pool = Pool { client: Mutex::new(new_client(&connector)), connector };
    let pool = SharedHttpConnector::new(SharedPool(Arc::new(pool)));
    Some(http_client_fn(move |_, _| pool.clone()))
}

type Connector = HttpsConnector<connect::HttpConnector>;

fn new_client(connector: &Connector) -> Client<Connector, SdkBody> {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http1_max_buf_size(READ_BUFFER)
        .http1_max_headers(MOST_HEADERS)
        .http1_ignore_invalid_headers_in_responses(true)
        .build(connector.clone())
}

#[derive(Debug)]
struct Pool {
    connector: Connector,
    client: Mutex<Client<Connector, SdkBody>>,
}

#[derive(Debug)]
struct SharedPool(Arc<Pool>);

/// A request that waits for its answer. If it is given up, the idle connections are as suspect as
/// its own, and each would cost another request its whole timeout.
struct Waiting {
    pool: Arc<Pool>,
    /// `None` once it has ended by itself.
    since: Option<Instant>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.since.is_some_and(|since| since.elapsed() >= SUSPECT_SILENCE) {
            *self.pool.client.lock() = new_client(&self.pool.connector);
        }
    }
}

impl HttpConnector for SharedPool {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sent = request.try_into_http1x().map(|request| self.0.client.lock().request(request));
        let pool = self.0.clone();
        HttpConnectorFuture::new(async {
            let sent = sent.map_err(|error| ConnectorError::user(error.into()))?;
            let mut waiting = Waiting { pool, since: Some(Instant::now()) };
            let reply = sent.await;
            waiting.since.take();
            // Every request is a read, so the SDK may repeat any that failed.
            let reply = reply.map_err(|error| ConnectorError::io(error.into()))?;
            HttpResponse::try_from(reply.map(SdkBody::from_body_1_x))
                .map_err(|error| ConnectorError::other(error.into(), None))
        })
    }
}
