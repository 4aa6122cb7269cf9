//! What the S3 and SQS clients share: their settings, and their errors in plain words.

use std::time::{Duration, SystemTime};
use std::{env, fs};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use itertools::Itertools;
use tokio::sync::Mutex;

use crate::origin::Error;

/// The pauses between attempts add up to at most 150 ms, well within a route's default `wait`.
const ATTEMPTS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// What S3-compatible servers expect unless they are told otherwise.
const COMPATIBLE_REGION: &str = "us-east-1";
/// Characters of a server's own words that an error repeats.
const LONGEST_QUOTE: usize = 300;

/// Whether requests are signed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credentials {
    Usual,
    None,
}

/// A client that is made on first use, and again when the AWS configuration files change. The SDK
/// reads those files once, but tools that rotate credentials rewrite them.
pub struct Reloading<Client>(Mutex<Option<(FileStamps, Client)>>);

type FileStamps = [Option<(SystemTime, u64)>; 2];

impl<Client: Clone> Reloading<Client> {
    pub fn new() -> Reloading<Client> {
        Reloading(Mutex::new(None))
    }

    pub async fn get<F>(&self, make: impl FnOnce() -> F) -> Result<Client, Error>
    where
        F: Future<Output = Result<Client, Error>>,
    {
        let mut current = self.0.lock().await;
        let stamps = file_stamps();
        match &*current {
            Some((known, client)) if *known == stamps => Ok(client.clone()),
            // Boxed, because this is rare and its future is large.
            _ => Ok(current.insert((stamps, Box::pin(make()).await?)).1.clone()),
        }
    }
}

fn file_stamps() -> FileStamps {
    [("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config")].map(
        |(variable, default)| {
            let path = env::var(variable).unwrap_or_else(|_| default.into());
            let file = fs::metadata(&*shellexpand::tilde(&path)).ok()?;
            Some((file.modified().ok()?, file.len()))
        },
    )
}

/// Reads the SDK's usual sources. This can take seconds, so it belongs in a load, not in start-up.
pub async fn settings(
    endpoint: Option<&str>,
    region: Option<&str>,
    credentials: Credentials,
) -> Result<SdkConfig, Error> {
    let retries = RetryConfig::standard().with_max_attempts(ATTEMPTS).with_initial_backoff(FIRST_BACKOFF);
    let mut loader = aws_config::defaults(BehaviorVersion::latest())
        .retry_config(retries.with_max_backoff(FIRST_BACKOFF * 2))
        // The caller's deadline covers the body too, and catches a drip, which this does not.
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
    if credentials == Credentials::None {
        loader = loader.no_credentials();
    }
    let configured = RegionProviderChain::first_try(region.map(|name| Region::new(name.to_owned())));
    loader = match endpoint {
        // The instance's own region says nothing about another server, so it is not looked up.
        Some(endpoint) => loader.endpoint_url(endpoint).region(
            configured
                .or_else(EnvironmentVariableRegionProvider::new())
                .or_else(ProfileFileRegionProvider::new())
                .or_else(COMPATIBLE_REGION),
        ),
        None => loader.region(configured.or_default_provider()),
    };
    let settings = loader.load().await;
    match settings.region().filter(|region| !region.as_ref().is_empty()) {
        Some(_) => Ok(settings),
        None => Err(Error::mistake("no AWS region is set; give the backend a region, or set AWS_REGION")),
    }
}

/// The status, code and message of a refusal, or why there was no answer.
///
/// The SDK's own `Display` is "service error", and its `DisplayErrorContext` prints the whole reply,
/// in which S3 echoes the signed request and its session token.
pub fn explain<E>(error: &SdkError<E, HttpResponse>) -> String
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let SdkError::ServiceError(refusal) = error else {
        return causes(std::error::Error::source(error).unwrap_or(error));
    };
    let words = [error.code(), error.message()].into_iter().flatten().join(": ");
    format!("HTTP {} {}", refusal.raw().status(), quote(&words)).trim_end().into()
}

/// An error and what led to it, on one line.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(|error| quote(&error.to_string()))
        .join(": ")
}

fn quote(words: &str) -> String {
    words.chars().take(LONGEST_QUOTE).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
