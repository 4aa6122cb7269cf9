//! Connections to S3 with small buffers.
//!
//! The SDK's own client lets each connection's read buffer grow to 400 KiB, keeps it while the
//! connection is idle, and has no setting for that. With `max_loads` connections it is 25 MiB or
//! more that `-m` knows nothing of.

use std::sync::Arc;
use std::time::Duration;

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
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

/// It also bounds a reply's headers, which S3 keeps under 8 KiB.
const READ_BUFFER: usize = 32 << 10;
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
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let tls =
        tls.with_safe_default_protocol_versions().ok()?.with_root_certificates(roots).with_no_client_auth();
    let pool = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http1_max_buf_size(READ_BUFFER)
        .build(HttpsConnector::from((tcp, Arc::new(tls))));
    let pool = SharedHttpConnector::new(Pool(pool));
    Some(http_client_fn(move |_, _| pool.clone()))
}

#[derive(Debug)]
struct Pool(Client<HttpsConnector<connect::HttpConnector>, SdkBody>);

impl HttpConnector for Pool {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sent = request.try_into_http1x().map(|request| self.0.request(request));
        HttpConnectorFuture::new(async {
            let sent = sent.map_err(|error| ConnectorError::user(error.into()))?;
            // Every request is a read, so the SDK may repeat any that failed.
            let reply = sent.await.map_err(|error| ConnectorError::io(error.into()))?;
            HttpResponse::try_from(reply.map(SdkBody::from_body_1_x))
                .map_err(|error| ConnectorError::other(error.into(), None))
        })
    }
}
