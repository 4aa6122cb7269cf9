//! Reads which objects a notification names: S3's own format, bare or wrapped by SNS, EventBridge's,
//! and SeaweedFS's. A message in any other shape is refused, because it may have named a change.

use std::time::SystemTime;

use itertools::Itertools;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

/// Where SeaweedFS's filer keeps its buckets.
const SEAWEED_BUCKETS: &str = "/buckets/";

/// An object that may have changed. How it changed does not matter: its entry is dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    pub bucket: String,
    /// `None` stands for all of the bucket's objects.
    pub object: Option<String>,
    pub at: Option<SystemTime>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("the message is not an S3 event notification in JSON")]
    NotJson,
    #[error(
        "the message is not an S3 event notification in a known shape: S3's, SNS's, EventBridge's or SeaweedFS's"
    )]
    UnknownShape,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Notification {
    S3 {
        #[serde(rename = "Records")]
        records: Vec<Record>,
    },
    /// SNS puts the notification in a string.
    Sns {
        #[serde(rename = "Type")]
        kind: String,
        #[serde(rename = "Message")]
        message: String,
    },
    EventBridge {
        detail: Subject,
        time: Option<String>,
    },
    SeaweedFs {
        /// The path in the filer, before a rename.
        key: String,
        event_type: String,
        message: SeaweedEvent,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    #[serde(default)]
    event_name: String,
    event_time: Option<String>,
    s3: Subject,
}

#[derive(Deserialize)]
struct Subject {
    bucket: Named,
    object: Option<Object>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct Object {
    key: String,
}

#[derive(Deserialize)]
struct SeaweedEvent {
    new_parent_path: Option<String>,
    new_entry: Option<Named>,
}

impl Subject {
    /// S3 and MinIO encode names as in a web form, and Ceph does not. Dropping one entry too many is
    /// harmless, so both spellings count.
    fn changes(&self, time: Option<&str>) -> Vec<Change> {
        let Some(Object { key }) = self.object.as_ref().filter(|object| !object.key.is_empty()) else {
            // The bucket itself has come or gone, and its objects get no events of their own.
            return vec![Change { bucket: self.bucket.name.clone(), object: None, at: None }];
        };
        let decoded = percent_decode_str(&key.replace('+', " ")).decode_utf8().ok().map(String::from);
        let at = time.and_then(|time| humantime::parse_rfc3339(time).ok());
        let change = |object| Change { bucket: self.bucket.name.clone(), object: Some(object), at };
        decoded.into_iter().chain([key.clone()]).dedup().map(change).collect()
    }
}

/// The change to a path in SeaweedFS's filer, if it lies in a bucket.
fn seaweed_change(path: &str, is_deleted: bool) -> Option<Change> {
    let path = path.strip_prefix(SEAWEED_BUCKETS)?;
    let Some((bucket, object)) = path.split_once('/') else {
        // The objects of a bucket that is deleted get no events of their own.
        return is_deleted.then(|| Change { bucket: path.into(), object: None, at: None });
    };
    // In a bucket with versioning, an object's versions are files in the folder `NAME.versions`.
    let folder = object.rsplit_once('/').map_or(object, |(folder, _)| folder);
    let object = object.strip_suffix(".versions").or(folder.strip_suffix(".versions")).unwrap_or(object);
    Some(Change { bucket: bucket.into(), object: Some(object.into()), at: None })
}

pub fn changes(json: &[u8]) -> Result<Vec<Change>, Unreadable> {
    let message: Value = serde_json::from_slice(json).map_err(|_| Unreadable::NotJson)?;
    // Stores try out a new destination with these.
    let is_blank = message.as_object().is_some_and(|fields| fields.values().all(Value::is_null));
    if is_blank || message["Event"] == "s3:TestEvent" {
        return Ok(Vec::new());
    }
    Ok(match Notification::deserialize(message).map_err(|_| Unreadable::UnknownShape)? {
        Notification::S3 { records } => (records.iter())
            // MinIO can report reads. Dropping an entry because it was loaded would load it for ever.
            .filter(|record| !record.event_name.contains("ObjectAccessed"))
            .flat_map(|record| record.s3.changes(record.event_time.as_deref()))
            .collect(),
        Notification::Sns { kind, message } if kind == "Notification" => changes(message.as_bytes())?,
        // A notice about the subscription.
        Notification::Sns { .. } => Vec::new(),
        Notification::EventBridge { detail, time } => detail.changes(time.as_deref()),
        Notification::SeaweedFs { key, event_type, message } => {
            let new_path = message.new_parent_path.zip(message.new_entry);
            let new_path = new_path.map(|(parent, entry)| format!("{parent}/{}", entry.name));
            let paths = [key].into_iter().chain(new_path).dedup();
            paths.filter_map(|path| seaweed_change(&path, event_type == "delete")).collect()
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn record(event: &str, key: &str) -> Value {
        json!({
            "eventName": event,
            "eventTime": "1970-01-01T00:00:07.250Z",
            "s3": { "bucket": { "name": "movies" }, "object": { "key": key, "size": 1 } },
        })
    }

    fn objects(message: &Value) -> Vec<String> {
        changes(message.to_string().as_bytes())
            .unwrap()
            .into_iter()
            .filter_map(|change| change.object)
            .collect()
    }

    #[test]
    fn a_name_counts_as_it_came_and_decoded_once() {
        for (key, names) in [
            ("p/a+b", &["p/a b", "p/a+b"][..]),
            ("p%2Fa%2Bb", &["p/a+b", "p%2Fa%2Bb"]),
            ("p/100%2525", &["p/100%25", "p/100%2525"]),
            ("p/caf%C3%A9", &["p/café", "p/caf%C3%A9"]),
            ("p/a=b&c", &["p/a=b&c"]),
            ("p/%FF", &["p/%FF"]),
        ] {
            assert_eq!(objects(&json!({ "Records": [record("ObjectCreated:Put", key)] })), names);
            let detail = json!({ "bucket": { "name": "movies" }, "object": { "key": key } });
            assert_eq!(objects(&json!({ "detail": detail })), names);
        }
    }

    #[test]
    fn every_event_but_a_read_is_a_change() {
        for event in ["s3:ObjectCreated:Put", "ObjectRemoved:Delete", "LifecycleExpiration:Delete", "New"] {
            let found = changes(json!({ "Records": [record(event, "a")] }).to_string().as_bytes()).unwrap();
            let at = Some(SystemTime::UNIX_EPOCH + std::time::Duration::from_millis(7250));
            assert_eq!(found, [Change { bucket: "movies".into(), object: Some("a".into()), at }]);
        }
        assert!(objects(&json!({ "Records": [record("s3:ObjectAccessed:Get", "a")] })).is_empty());
    }

    #[test]
    fn an_sns_envelope_is_opened() {
        let inner = json!({ "Records": [record("ObjectCreated:Put", "a")] });
        assert_eq!(objects(&json!({ "Type": "Notification", "Message": inner.to_string() })), ["a"]);
    }

    #[test]
    fn a_rename_in_seaweedfs_changes_both_names() {
        let message = json!({ "new_parent_path": "/buckets/movies/p", "new_entry": { "name": "b+c" } });
        let event = json!({ "key": "/buckets/movies/a", "event_type": "rename", "message": message });
        assert_eq!(objects(&event), ["a", "p/b+c"]);
    }

    #[test]
    fn an_unknown_shape_is_refused() {
        for message in [
            json!({ "kind": "storage#object", "bucket": "movies", "name": "a" }),
            json!({ "Records": [{ "eventName": "ObjectCreated:Put", "key": "a" }] }),
            json!({ "Type": "Notification", "Message": "{\"name\": \"a\"}" }),
            json!({ "detail": { "requestParameters": { "key": "a" } } }),
            json!([record("ObjectCreated:Put", "a")]),
        ] {
            assert_eq!(changes(message.to_string().as_bytes()), Err(Unreadable::UnknownShape), "{message}");
        }
    }

    #[test]
    fn an_event_of_the_bucket_changes_all_its_objects() {
        let message = json!({ "Records": [record("s3:BucketRemoved:*", "")] }).to_string();
        assert!(matches!(&changes(message.as_bytes()).unwrap()[..], [Change { object: None, .. }]));
    }

    #[test]
    fn a_message_may_name_nothing() {
        for message in [
            json!({ "Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "movies" }),
            json!({ "Type": "SubscriptionConfirmation", "Message": "You have chosen to subscribe" }),
            json!({ "Records": null }),
        ] {
            assert!(objects(&message).is_empty(), "{message}");
        }
        assert!(changes(b"not JSON").is_err());
    }
}
