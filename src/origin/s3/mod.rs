//! Objects in a bucket of AWS S3 or a compatible server.
//!
//! Only `NoSuchKey` means absent, and only a body that provably ended is a value.

mod guards;
mod transport;

use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use tokio::sync::OnceCell;

use self::guards::Guard;
use super::{
    Answer, Backend, Cursor, Error, Fault, Finding, Found, Listed, ObjectNames, Request, Room, Scan, aws,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct S3Options {
    pub bucket: String,
    /// The `http` or `https` URL of an S3-compatible server. Buckets are then addressed by path.
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

/// One `[backend]`: the connections that its routes share. Nothing is read or opened until first use.
pub struct Bucket {
    options: S3Options,
    client: OnceCell<Client>,
}

enum Object {
    Found(Box<GetObjectOutput>),
    Unchanged,
    Absent,
}

impl Bucket {
    pub fn new(options: S3Options) -> Arc<Bucket> {
        Arc::new(Bucket { options, client: OnceCell::new() })
    }

    async fn client(&self) -> Result<&Client, Error> {
        let connect = async || {
            let S3Options { endpoint, region, .. } = &self.options;
            let settings = aws::settings(endpoint.as_deref(), region.as_deref()).await?;
            let by_path =
                settings.endpoint_url().is_some() || std::env::var_os("AWS_ENDPOINT_URL_S3").is_some();
            let mut config = aws_sdk_s3::config::Builder::from(&settings).force_path_style(by_path);
            config.set_http_client(transport::frugal_client(settings.endpoint_url()));
            Ok(Client::from_conf(config.interceptor(Guard::Framing).build()))
        };
        self.client.get_or_try_init(|| Box::pin(connect())).await
    }

    async fn get(&self, name: &str, etag: Option<&str>) -> Result<Object, Error> {
        let request = self.client().await?.get_object().bucket(&self.options.bucket).key(name);
        match request.set_if_none_match(etag.map(Into::into)).send().await {
            Ok(object) => Ok(Object::Found(Box::new(object))),
            Err(error) => match status(&error) {
                Some(304) if etag.is_some() => Ok(Object::Unchanged),
                Some(404) if error.code() == Some("NoSuchKey") => Ok(Object::Absent),
                _ => Err(self.failure(
                    &error,
                    "allow s3:GetObject on the objects and s3:ListBucket on the bucket, \
                     without which AWS answers 403 for keys that are only missing",
                )),
            },
        }
    }

    async fn list(&self, prefix: &str, token: Option<String>) -> Result<ListObjectsV2Output, Error> {
        let request = self.client().await?.list_objects_v2().bucket(&self.options.bucket).prefix(prefix);
        let page =
            request.set_continuation_token(token).customize().interceptor(Guard::ListingSize).send().await;
        page.map_err(|error| self.failure(&error, "allow s3:ListBucket on the bucket, for preload and warm"))
    }

    /// Decides whose fault an error is, and adds the fix. `grant` is the fix for a denial.
    fn failure<E>(&self, error: &SdkError<E, HttpResponse>, grant: &str) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let ours = self.client.get().and_then(|client| client.config().region()).map(AsRef::as_ref);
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
        Error { fault, message: format!("S3 bucket {:?}: {}{fix}", self.options.bucket, aws::explain(error)) }
    }
}

/// The status of a refusal that was read in full.
fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error.as_service_error().and(error.raw_response()).map(|reply| reply.status().as_u16())
}

/// One route's objects.
pub struct S3Backend {
    bucket: Arc<Bucket>,
    names: ObjectNames,
}

impl S3Backend {
    pub fn new(bucket: Arc<Bucket>, names: ObjectNames) -> S3Backend {
        S3Backend { bucket, names }
    }

    fn url(&self, name: &str) -> String {
        format!("s3://{}/{}", self.bucket.options.bucket, name.escape_debug())
    }

    /// Asks for an object that is missing and for one that exists: AWS checks other rights for each.
    async fn try_reads(&self) -> Result<Option<String>, Error> {
        let prefix = self.names.prefix();
        self.bucket.get(&format!("{prefix}larder-check-{:016x}", fastrand::u64(..)), None).await?;
        let page = match self.bucket.list(prefix, None).await {
            Ok(page) => page,
            Err(error) => return Ok(Some(error.message)),
        };
        let mut objects = page.contents().iter().filter_map(|object| Some((object.key()?, object.e_tag())));
        match objects.find(|(name, _)| self.names.key(name).is_some()) {
            Some((name, etag)) => match self.bucket.get(name, etag).await {
                Err(error) if error.fault != Fault::Key => Err(error),
                _ => Ok(None),
            },
            None if page.next_continuation_token().is_some() => Ok(None),
            None => Ok(Some(format!("no object under {} matches this route yet", self.url(prefix)))),
        }
    }
}

#[async_trait]
impl Backend for S3Backend {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let Some(name) = self.names.object(&request.captures) else {
            return Ok(Answer::Unnameable);
        };
        // The SDK's future is many kilobytes, which need not be held while the body is read.
        let mut object = match Box::pin(self.bucket.get(&name, request.etag.as_deref())).await? {
            Object::Found(object) => object,
            Object::Unchanged => return Ok(Answer::Unchanged),
            Object::Absent => return Ok(Answer::Absent),
        };
        let broken = |error| Error::outage(format!("reading {}: {}", self.url(&name), aws::causes(&error)));
        let mut body = room.body(object.content_length.and_then(|len| len.try_into().ok())).await?;
        // A short body or a wrong checksum is an error here, after the status said 200.
        while let Some(chunk) = object.body.try_next().await.map_err(broken)? {
            body.push(&chunk)?;
        }
        Ok(Answer::Found { value: body.finish(), etag: object.e_tag })
    }

    async fn scan(&self, scan: &Scan, _: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let Some(prefix) = self.names.listing_prefix(&scan.key_prefix) else {
            return Ok(None);
        };
        let page = self.bucket.list(&prefix, scan.after.as_ref().map(Cursor::to_text)).await?;
        for key in page.contents().iter().filter_map(|object| self.names.key(object.key()?)) {
            found(&key, Listed::Key);
        }
        Ok(page.next_continuation_token.filter(|token| !token.is_empty()).map(Cursor::from_text))
    }

    fn describe(&self, request: &Request) -> String {
        self.names.object(&request.captures).map_or(ObjectNames::NO_OBJECT.into(), |name| self.url(&name))
    }

    async fn check(&self) -> Vec<Finding> {
        match self.try_reads().await {
            Ok(warning) => warning.map(Finding::Warning).into_iter().collect(),
            Err(error) => vec![Finding::Error(error.message)],
        }
    }
}
