//! Requests to one bucket, and what their failures mean. Only `NoSuchKey` means absent.

use std::sync::Arc;

use aws_sdk_s3::Client;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;

use super::aws::{self, Credentials, Reloading};
use super::guards::Guard;
use super::transport;
use crate::origin::{Error, Fault};

#[derive(Clone, Debug, Hash)]
pub struct BucketOptions {
    pub name: String,
    /// The `http` or `https` URL of an S3-compatible server. Buckets are then addressed by path.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// The bucket is public, so requests are not signed and no credentials are looked for.
    pub anonymous: bool,
}

/// The connections that a backend's routes share. Nothing is read or opened until first use.
pub struct Bucket {
    pub options: BucketOptions,
    client: Reloading<Client>,
}

pub enum Object {
    Found(Box<GetObjectOutput>),
    Unchanged,
    Absent,
    /// Without the right to list the bucket, this is also what AWS says of a missing object.
    Denied(Error),
}

impl Bucket {
    pub fn new(options: BucketOptions) -> Arc<Bucket> {
        Arc::new(Bucket { options, client: Reloading::new() })
    }

    async fn client(&self) -> Result<Client, Error> {
        let connect = async || {
            let BucketOptions { endpoint, region, anonymous, .. } = &self.options;
            let credentials = if *anonymous { Credentials::None } else { Credentials::Usual };
            let settings = aws::settings(endpoint.as_deref(), region.as_deref(), credentials).await?;
            let by_path =
                settings.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
            let mut config = aws_sdk_s3::config::Builder::from(&settings).force_path_style(by_path);
            config.set_http_client(transport::frugal_client(settings.endpoint_url()));
            Ok(Client::from_conf(config.interceptor(Guard::Framing).build()))
        };
        self.client.get(connect).await
    }

    pub async fn get(&self, name: &str, etag: Option<&str>) -> Result<Object, Error> {
        let client = self.client().await?;
        let request = client.get_object().bucket(&self.options.name).key(name);
        let error = match request.set_if_none_match(etag.map(Into::into)).send().await {
            Ok(object) => return Ok(Object::Found(Box::new(object))),
            Err(error) => error,
        };
        let grant = "allow s3:GetObject on the objects and s3:ListBucket on the bucket, \
                     without which AWS answers 403 for keys that are only missing";
        match (status(&error), error.code()) {
            (Some(304), _) if etag.is_some() => Ok(Object::Unchanged),
            (Some(404), Some("NoSuchKey")) => Ok(Object::Absent),
            (Some(403), Some("AccessDenied")) => Ok(Object::Denied(self.failure(&client, &error, grant))),
            _ => Err(self.failure(&client, &error, grant)),
        }
    }

    pub async fn list(&self, prefix: &str, token: Option<String>) -> Result<ListObjectsV2Output, Error> {
        let client = self.client().await?;
        let request = client.list_objects_v2().bucket(&self.options.name).prefix(prefix);
        let page =
            request.set_continuation_token(token).customize().interceptor(Guard::ListingSize).send().await;
        let grant = "allow s3:ListBucket on the bucket, for preload and warm";
        page.map_err(|error| self.failure(&client, &error, grant))
    }

    /// Decides whose fault an error is, and adds the fix. `grant` is the fix for a denial.
    fn failure<E>(&self, client: &Client, error: &SdkError<E, HttpResponse>, grant: &str) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let ours = client.config().region().map(AsRef::as_ref);
        let theirs = error.raw_response().and_then(|reply| reply.headers().get("x-amz-bucket-region"));
        let moved = theirs.filter(|_| theirs != ours).map(|name| format!("set region = {name:?}"));
        let (fault, fix) = match (status(error), error.code().unwrap_or_default()) {
            (None | Some(408 | 429 | 500..), _) | (_, "RequestTimeout") => (Fault::Outage, None),
            (Some(300..=400), _) if moved.is_some() => (Fault::Mistake, moved.as_deref()),
            (_, "NoSuchBucket" | "InvalidBucketName") => {
                (Fault::Mistake, Some("correct bucket, or create it"))
            }
            (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken") => {
                (Fault::Mistake, Some("correct the AWS credentials"))
            }
            (_, "RequestTimeTooSkewed") => (Fault::Mistake, Some("set this machine's clock")),
            (_, "InvalidObjectState") => (Fault::Key, Some("restore the archived object")),
            (Some(401 | 403), _) => (Fault::Mistake, Some(grant)),
            (Some(400 | 414), _) => (Fault::Key, None),
            _ => {
                (Fault::Mistake, Some("check that endpoint is an S3 server, and bucket and region are right"))
            }
        };
        let fix = fix.map(|fix| format!("; {fix}")).unwrap_or_default();
        Error { fault, message: format!("S3 bucket {:?}: {}{fix}", self.options.name, aws::explain(error)) }
    }
}

/// The status of a refusal that was read in full.
fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error.as_service_error().and(error.raw_response()).map(|reply| reply.status().as_u16())
}
