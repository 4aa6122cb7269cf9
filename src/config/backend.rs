//! One `[backend.NAME]`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use url::Url;

use super::Settings;
use crate::cache::OriginOptions;
use crate::document::values::{self, not_empty, one_of, unless_empty};
use crate::document::{Result, Table};
use crate::origin::mysql::Database;
use crate::origin::s3::{Bucket, S3Options};

const MOST_LOADS: usize = 10_000;

pub struct Backend {
    pub limits: OriginOptions,
    pub connection: Connection,
}

/// What the routes of a backend share.
pub enum Connection {
    /// The URL, which holds the password, tells whether a reload changed the login.
    MySql {
        database: Arc<Database>,
        url: String,
    },
    S3 {
        bucket: Arc<Bucket>,
        options: S3Options,
        events_queue: Option<Url>,
        events_token: Option<String>,
    },
    Directory(PathBuf),
}

type Reader = fn(&Table, &Path, &OriginOptions) -> Result<Connection>;

/// Each type, with the keys that only it takes.
const TYPES: [(&str, (&[&str], Reader)); 3] = [
    ("mysql", (&["url"], mysql)),
    ("s3", (&["bucket", "endpoint", "region", "events_queue", "events_token"], s3)),
    ("directory", (&["path"], directory)),
];
const COMMON_KEYS: [&str; 3] = ["type", "timeout", "max_loads"];

impl Backend {
    pub(super) fn read(name: &str, table: &Table, folder: &Path, settings: &Settings) -> Result<Backend> {
        let Some((own_keys, connect)) = table.optional("type", |text| one_of(&TYPES, text))? else {
            return Err(table.problem("`type` is missing; add type = \"mysql\", \"s3\" or \"directory\""));
        };
        table.allow_only(&[own_keys, &COMMON_KEYS].concat())?;
        let defaults = OriginOptions::new(name);
        let limits = OriginOptions {
            timeout: table.optional("timeout", values::delay)?.unwrap_or(defaults.timeout),
            max_loads: table
                .optional("max_loads", values::number(1..=MOST_LOADS))?
                .unwrap_or(defaults.max_loads),
            ..defaults
        };
        let connection = connect(table, folder, &limits)?;
        if matches!(connection, Connection::S3 { events_token: Some(_), .. }) && settings.http.is_none() {
            let fix = "the webhook needs the http listener; add http = \"127.0.0.1:9150\" at the top";
            return Err(table.problem_at("events_token", fix));
        }
        Ok(Backend { limits, connection })
    }

    /// Where it points, without credentials.
    pub fn location(&self) -> String {
        match &self.connection {
            Connection::MySql { database, .. } => format!("mysql://{}", database.address()),
            Connection::S3 { options: S3Options { bucket, endpoint: None, .. }, .. } => {
                format!("s3://{bucket}")
            }
            Connection::S3 { options: S3Options { bucket, endpoint: Some(endpoint), .. }, .. } => {
                format!("s3://{bucket} at {endpoint}")
            }
            Connection::Directory(path) => path.display().to_string(),
        }
    }
}

fn mysql(table: &Table, folder: &Path, limits: &OriginOptions) -> Result<Connection> {
    let url = table.require("url", "mysql://user:password@host/database")?;
    Ok(Connection::MySql {
        database: url.parse(|url| Database::new(url, folder, limits.timeout))?,
        url: url.text()?,
    })
}

fn s3(table: &Table, _: &Path, _: &OriginOptions) -> Result<Connection> {
    let endpoint = table.optional("endpoint", web_url)?.flatten();
    let options = S3Options {
        bucket: table.require("bucket", "movies")?.parse(bucket_name)?,
        endpoint: endpoint.map(|url| url.as_str().trim_end_matches('/').into()),
        region: table.optional("region", unless_empty)?.flatten(),
    };
    Ok(Connection::S3 {
        bucket: Bucket::new(options.clone()),
        options,
        events_queue: table.optional("events_queue", web_url)?.flatten(),
        events_token: table.optional("events_token", unless_empty)?.flatten(),
    })
}

fn directory(table: &Table, folder: &Path, _: &OriginOptions) -> Result<Connection> {
    let path = folder.join(table.require("path", "data")?.parse(not_empty)?);
    Ok(Connection::Directory(path.components().collect()))
}

fn bucket_name(text: &str) -> values::Result<String> {
    if !text.starts_with("arn:") && text.contains(['/', ':', ' ']) {
        return Err("write the bucket's name alone; a folder goes in the route's `object`".into());
    }
    not_empty(text)
}

/// These URLs are shown in logs, so one that could hold a secret is refused.
fn web_url(text: &str) -> values::Result<Option<Url>> {
    match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        _ if text.is_empty() => Ok(None),
        None => Err("write a URL that starts with https:// or http://".into()),
        Some(_) if text.contains(['@', '?', '#']) => {
            Err("write the URL without credentials or a query; keys come from AWS_ACCESS_KEY_ID and the like"
                .into())
        }
        url => Ok(url),
    }
}
