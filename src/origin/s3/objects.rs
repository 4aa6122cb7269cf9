//! One route's objects. Only a body that provably ended is a value.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::aws;
use super::bucket::{Bucket, Object};
use crate::origin::{
    Answer, Backend, Cursor, Error, Fault, Finding, Footprint, Found, Listed, ObjectNames, Request, Room,
    Scan,
};

pub struct Objects {
    bucket: Arc<Bucket>,
    names: ObjectNames,
    /// The object that was read last, for probes of a bucket that denies reads of missing ones.
    last_read: Mutex<Option<String>>,
}

impl Objects {
    pub fn new(bucket: Arc<Bucket>, names: ObjectNames) -> Objects {
        Objects { bucket, names, last_read: Mutex::default() }
    }

    fn url(&self, name: &str) -> String {
        format!("s3://{}/{}", self.bucket.options.name, name.escape_debug())
    }

    async fn get_missing_object(&self) -> Result<Object, Error> {
        self.bucket
            .get(&format!("{}larder-check-{:016x}", self.names.prefix(), fastrand::u64(..)), None)
            .await
    }

    /// Asks for an object that is missing and for one that exists: AWS checks other rights for each.
    async fn try_reads(&self) -> Result<Option<String>, Error> {
        let prefix = self.names.prefix();
        match self.get_missing_object().await? {
            // Public buckets seldom allow listing, and their users cannot change that.
            Object::Denied(error) if self.bucket.options.anonymous => return Ok(Some(error.message)),
            Object::Denied(error) => return Err(error),
            _ => {}
        }
        let page = match self.bucket.list(prefix, None).await {
            Ok(page) => page,
            Err(error) => return Ok(Some(error.message)),
        };
        let mut objects = page.contents().iter().filter_map(|object| Some((object.key()?, object.e_tag())));
        match objects.find(|(name, _)| self.names.key(name).is_some()) {
            Some((name, etag)) => match self.bucket.get(name, etag).await {
                Ok(Object::Denied(error)) | Err(error) if error.fault != Fault::Key => Err(error),
                _ => Ok(None),
            },
            None if page.next_continuation_token().is_some() => Ok(None),
            None => Ok(Some(format!("no object under {} matches this route yet", self.url(prefix)))),
        }
    }
}

#[async_trait]
impl Backend for Objects {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let Some(name) = self.names.object(&request.captures) else {
            return Ok(Answer::Unnameable);
        };
        // The SDK's future is many kilobytes, which need not be held while the body is read.
        let mut object = match Box::pin(self.bucket.get(&name, request.etag.as_deref())).await? {
            Object::Found(object) => object,
            Object::Unchanged => return Ok(Answer::Unchanged),
            Object::Absent => return Ok(Answer::Absent),
            Object::Denied(error) => return Err(error),
        };
        let broken = |error| Error::outage(format!("reading {}: {}", self.url(&name), aws::causes(&error)));
        let mut body = room.body(object.content_length.and_then(|len| len.try_into().ok())).await?;
        // A short body or a wrong checksum is an error here, after the status said 200.
        while let Some(chunk) = object.body.try_next().await.map_err(broken)? {
            body.push(&chunk)?;
        }
        *self.last_read.lock() = Some(name);
        Ok(Answer::Found { value: body.finish(), etag: object.e_tag })
    }

    async fn scan(&self, scan: &Scan, _: &Room, found: &mut Found<'_>) -> Result<Option<Cursor>, Error> {
        let Some(prefix) = self.names.listing_prefix(&scan.key_prefix) else {
            return Ok(None);
        };
        let page = self.bucket.list(&prefix, scan.after.as_ref().map(Cursor::to_text)).await?;
        for object in page.contents() {
            if let Some(key) = object.key().and_then(|name| self.names.key(name)) {
                found(&key, object.e_tag().map_or(Listed::Key, Listed::ETag));
            }
        }
        Ok(page.next_continuation_token.filter(|token| !token.is_empty()).map(Cursor::from_text))
    }

    async fn measure(&self, footprint: &mut Footprint) -> Result<(), Error> {
        let mut token = None;
        loop {
            let page = self.bucket.list(self.names.prefix(), token).await?;
            for object in page.contents() {
                if let Some(key) = object.key().and_then(|name| self.names.key(name)) {
                    footprint.add_object(&key, object.size.unwrap_or(0).unsigned_abs());
                }
            }
            token = page.next_continuation_token.filter(|token| !token.is_empty());
            if token.is_none() || footprint.exceeds_memory() {
                return Ok(());
            }
        }
    }

    fn describe(&self, request: &Request) -> String {
        self.names.object(&request.captures).map_or(ObjectNames::NO_OBJECT.into(), |name| self.url(&name))
    }

    async fn probe(&self) -> Result<(), Error> {
        let Object::Denied(error) = self.get_missing_object().await? else { return Ok(()) };
        let last_read = self.last_read.lock().clone();
        let Some(name) = last_read else {
            return if self.bucket.options.anonymous { Ok(()) } else { Err(error) };
        };
        // Any version matches `*`, so the object is not sent.
        match self.bucket.get(&name, Some("*")).await? {
            Object::Denied(error) => Err(error),
            _ => Ok(()),
        }
    }

    async fn check(&self) -> Vec<Finding> {
        match self.try_reads().await {
            Ok(warning) => warning.map(Finding::Warning).into_iter().collect(),
            Err(error) => vec![error.into()],
        }
    }
}
