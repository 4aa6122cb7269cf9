//! Checks on a reply before the SDK reads its body.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::SdkBody;
use aws_smithy_runtime_api::http::Headers;
use http_body_util::Limited;

/// The SDK reads errors and listings whole. A page of 1,000 of the longest names is about 1.5 MiB.
const LONGEST_ERROR: usize = 64 << 10;
const LONGEST_LISTING: usize = 8 << 20;
/// The headers that Larder or the SDK's retries and checksums use, by their start. The SDK parses
/// dozens more, and fails the whole request if one of them is not as it expects.
const USED_HEADERS: [&str; 8] = [
    "content-length",
    "transfer-encoding",
    "etag",
    "date",
    "retry-after",
    "x-amz-retry-after",
    "x-amz-bucket-region",
    "x-amz-checksum-",
];

#[derive(Debug)]
pub enum Guard {
    /// Refuses a reply whose end could not be told from a broken connection, bounds error bodies, and
    /// removes the headers that are not used.
    Framing,
    ListingSize,
}

impl Intercept for Guard {
    fn name(&self) -> &'static str {
        "Guard"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let reply = context.response_mut();
        *reply.headers_mut() = used_headers(reply.headers());
        let has = |header| reply.headers().contains_key(header);
        match (self, reply.status().as_u16()) {
            (Guard::ListingSize, _) => limit_body(reply, LONGEST_LISTING),
            (_, 200) if has("content-length") || has("transfer-encoding") => {}
            (_, 200) => {
                return Err("the reply has neither a length nor chunks, so it may be cut short".into());
            }
            (_, status @ 201..300) => return Err(format!("HTTP {status} is not a whole object").into()),
            _ => limit_body(reply, LONGEST_ERROR),
        }
        Ok(())
    }
}

/// Of a header that is repeated, one value is kept. One that is not UTF-8 is left out.
fn used_headers(all: &Headers) -> Headers {
    let mut used = Headers::new();
    for (name, value) in all.iter().filter(|(name, _)| USED_HEADERS.iter().any(|used| name.starts_with(used)))
    {
        used.insert(name.to_owned(), value.to_owned());
    }
    used
}

fn limit_body(reply: &mut HttpResponse, limit: usize) {
    *reply.body_mut() = SdkBody::from_body_1_x(Limited::new(reply.take_body(), limit));
}
