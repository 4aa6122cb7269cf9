//! Checks on a reply before the SDK reads its body.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::SdkBody;
use http_body_util::Limited;

/// The SDK reads errors and listings whole. A page of 1,000 of the longest names is about 1.5 MiB.
const LONGEST_ERROR: usize = 64 << 10;
const LONGEST_LISTING: usize = 8 << 20;

#[derive(Debug)]
pub enum Guard {
    /// Refuses a reply whose end could not be told from a broken connection, and bounds error bodies.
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

fn limit_body(reply: &mut HttpResponse, limit: usize) {
    *reply.body_mut() = SdkBody::from_body_1_x(Limited::new(reply.take_body(), limit));
}
