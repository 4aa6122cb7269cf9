//! Reads which objects a notification names: S3's own format, bare or wrapped by SNS, and EventBridge's.

use std::time::SystemTime;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// An object that may have changed. How it changed does not matter: its entry is dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub bucket: String,
    pub object: String,
    pub at: Option<SystemTime>,
}

/// Every field is optional, because test events and subscription notices have none of them.
#[derive(Deserialize)]
struct Notification {
    #[serde(rename = "Records")]
    records: Option<Vec<Record>>,
    /// SNS puts the notification in a string.
    #[serde(rename = "Message")]
    wrapped: Option<String>,
    /// EventBridge sends one change at a time.
    detail: Option<Subject>,
    time: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    #[serde(default)]
    event_name: String,
    event_time: Option<String>,
    s3: Option<Subject>,
}

#[derive(Deserialize)]
struct Subject {
    bucket: Option<Bucket>,
    object: Option<Object>,
}

#[derive(Deserialize)]
struct Bucket {
    name: String,
}

#[derive(Deserialize)]
struct Object {
    key: String,
}

impl Subject {
    fn change(&self, time: Option<&str>, spell: fn(&str) -> Option<String>) -> Option<Change> {
        Some(Change {
            bucket: self.bucket.as_ref()?.name.clone(),
            object: spell(&self.object.as_ref()?.key)?,
            at: time.and_then(|time| humantime::parse_rfc3339(time).ok()),
        })
    }
}

/// Names are encoded as in a web form.
fn decode(name: &str) -> Option<String> {
    Some(percent_decode_str(&name.replace('+', " ")).decode_utf8().ok()?.into_owned())
}

pub fn changes(json: &[u8]) -> serde_json::Result<Vec<Change>> {
    let mut notification: Notification = serde_json::from_slice(json)?;
    if let Some(inner) = notification.wrapped.as_deref().and_then(|text| serde_json::from_str(text).ok()) {
        notification = inner;
    }
    let mut changes: Vec<Change> = (notification.records.iter().flatten())
        // MinIO can report reads. Dropping an entry because it was loaded would load it for ever.
        .filter(|record| !record.event_name.contains("ObjectAccessed"))
        .filter_map(|record| record.s3.as_ref()?.change(record.event_time.as_deref(), decode))
        .collect();
    if let Some(detail) = &notification.detail {
        // Whether EventBridge encodes names is not settled, and dropping one entry too many is harmless.
        let time = notification.time.as_deref();
        changes.extend(detail.change(time, |name| Some(name.into())));
        changes.extend(detail.change(time, decode));
        changes.dedup();
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn record(event: &str, key: &str) -> Value {
        json!({
            "eventName": event,
            "eventTime": "1970-01-01T00:00:07.250Z",
            "s3": { "bucket": { "name": "movies" }, "object": { "key": key, "size": 1 } },
        })
    }

    fn objects(message: &Value) -> Vec<String> {
        changes(message.to_string().as_bytes()).unwrap().into_iter().map(|change| change.object).collect()
    }

    #[test]
    fn names_are_decoded_once() {
        let keys = ["p%2Fa+b", "p%2Fa%2Bb", "p/100%2525", "p/caf%C3%A9", "p/a=b&c", "p/%FF"];
        let message = json!({ "Records": keys.map(|key| record("ObjectCreated:Put", key)) });
        assert_eq!(objects(&message), ["p/a b", "p/a+b", "p/100%25", "p/café", "p/a=b&c"]);
    }

    #[test]
    fn every_event_but_a_read_is_a_change() {
        for event in ["s3:ObjectCreated:Put", "ObjectRemoved:Delete", "LifecycleExpiration:Delete", "New"] {
            let found = changes(json!({ "Records": [record(event, "a")] }).to_string().as_bytes()).unwrap();
            let at = Some(SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(7250));
            assert_eq!(found, [Change { bucket: "movies".into(), object: "a".into(), at }]);
        }
        assert!(objects(&json!({ "Records": [record("s3:ObjectAccessed:Get", "a")] })).is_empty());
    }

    #[test]
    fn an_sns_envelope_is_opened() {
        let inner = json!({ "Records": [record("ObjectCreated:Put", "a+b")] });
        assert_eq!(objects(&json!({ "Type": "Notification", "Message": inner.to_string() })), ["a b"]);
    }

    #[test]
    fn eventbridge_names_count_in_both_spellings() {
        let event = |key| json!({ "detail": { "bucket": { "name": "movies" }, "object": { "key": key } } });
        assert_eq!(objects(&event("a+b")), ["a+b", "a b"]);
        assert_eq!(objects(&event("plain")), ["plain"]);
    }

    #[test]
    fn a_message_may_name_nothing() {
        for message in [
            json!({ "Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "movies" }),
            json!({ "Type": "SubscriptionConfirmation", "Message": "You have chosen to subscribe" }),
            json!({ "Records": null }),
            json!({ "Records": [{ "eventName": "s3:BucketCreated:*", "s3": { "bucket": { "name": "b" } } }] }),
        ] {
            assert!(objects(&message).is_empty(), "{message}");
        }
        assert!(changes(b"not JSON").is_err());
    }
}
