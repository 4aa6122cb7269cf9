//! Reading an SQS queue. A message is deleted only after it has been applied, and the queue keeps
//! what arrives while it is out of reach, so an outage delays changes but loses none.

use std::convert::Infallible;
use std::time::Duration;

use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, Message};
use futures_util::future::select_all;
use tokio::time::timeout;
use url::Url;

use crate::origin::Error;
use crate::origin::s3::aws::{self, Credentials, Reloading};
use crate::origin::s3::bucket::BucketOptions;

/// With [`PATIENCE`], this bounds how long a dead link goes unnoticed.
const LONG_POLL: Duration = Duration::from_secs(10);
/// A round that takes this much longer than its poll is on a dead link.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most that SQS allows.
const MESSAGES_PER_RECEIVE: usize = 10;
/// How soon a message comes back if it was handed to a connection that broke.
const REDELIVERY_SECONDS: i32 = 5;
/// A receive and its delete take two round trips, so a bulk upload needs several side by side.
const RECEIVERS: usize = 4;

pub struct Queue<'a> {
    url: &'a Url,
    region: Option<&'a str>,
    client: Reloading<Client>,
}

type Apply<'a> = dyn Fn(&str) + Sync + 'a;
type Drained<'a> = dyn Fn(usize) + Sync + 'a;

impl<'a> Queue<'a> {
    pub fn new(url: &'a Url, bucket: &'a BucketOptions) -> Queue<'a> {
        Queue { url, region: region_of(url).or(bucket.region.as_deref()), client: Reloading::new() }
    }

    /// Gives each message to `apply`, and tells `drained` the size of each batch that was not full.
    pub async fn follow(&self, apply: &Apply<'_>, drained: &Drained<'_>) -> Result<Infallible, Error> {
        select_all([(); RECEIVERS].map(|()| Box::pin(self.keep_receiving(apply, drained)))).await.0
    }

    /// Tries to read the queue. A message that it is handed stays visible to the queue's real reader.
    pub async fn check(&self) -> Result<(), Error> {
        self.receive(Duration::ZERO, 0).await.map(drop)
    }

    async fn keep_receiving(&self, apply: &Apply<'_>, drained: &Drained<'_>) -> Result<Infallible, Error> {
        // The first poll is the shortest that asks all of the queue's servers, to learn soon that it answers.
        let mut poll = Duration::from_secs(1);
        loop {
            let round = async {
                let messages = self.receive(poll, REDELIVERY_SECONDS).await?;
                messages.iter().filter_map(Message::body).for_each(apply);
                self.delete(&messages).await.map(|()| messages.len())
            };
            let silence = |_| Error::outage("events_queue did not answer");
            let received = timeout(poll + PATIENCE, round).await.map_err(silence)??;
            if received < MESSAGES_PER_RECEIVE {
                drained(received);
                poll = LONG_POLL;
            }
        }
    }

    async fn client(&self) -> Result<Client, Error> {
        let connect = async || {
            let endpoint = self.url.origin().ascii_serialization();
            Ok(Client::new(&aws::settings(Some(&endpoint), self.region, Credentials::Usual).await?))
        };
        self.client.get(connect).await
    }

    async fn receive(&self, poll: Duration, hide_for_seconds: i32) -> Result<Vec<Message>, Error> {
        let receive = (self.client().await?.receive_message().queue_url(self.url.as_str()))
            .wait_time_seconds(poll.as_secs() as i32)
            .max_number_of_messages(MESSAGES_PER_RECEIVE as i32)
            .visibility_timeout(hide_for_seconds);
        let received = receive.send().await.map_err(|error| {
            let cause = aws::explain(&error);
            Error::outage(format!("{cause}; check events_queue, and allow sqs:ReceiveMessage on it"))
        })?;
        Ok(received.messages.unwrap_or_default())
    }

    /// A message that survives its delete comes back, and a repeat is harmless.
    async fn delete(&self, messages: &[Message]) -> Result<(), Error> {
        if messages.is_empty() {
            return Ok(());
        }
        let entries = messages.iter().enumerate().filter_map(|(n, message)| {
            let entry = DeleteMessageBatchRequestEntry::builder().id(n.to_string());
            entry.receipt_handle(message.receipt_handle()?).build().ok()
        });
        let delete = self.client().await?.delete_message_batch().queue_url(self.url.as_str());
        delete.set_entries(Some(entries.collect())).send().await.map(drop).map_err(|error| {
            Error::outage(format!("{}; allow sqs:DeleteMessage on the queue", aws::explain(&error)))
        })
    }
}

/// A queue behind SNS may be in another region than the bucket.
fn region_of(queue: &Url) -> Option<&str> {
    let (before, _) = queue.domain()?.split_once(".amazonaws.com")?;
    before.split('.').skip_while(|label| !label.starts_with("sqs")).nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_read_from_an_aws_queue_url() {
        let region = |url: &str| region_of(&url.parse().unwrap()).map(String::from);
        assert_eq!(region("https://sqs.eu-west-1.amazonaws.com/1/q").unwrap(), "eu-west-1");
        assert_eq!(region("https://vpce-1.sqs.us-east-2.vpce.amazonaws.com/1/q").unwrap(), "us-east-2");
        assert_eq!(region("http://127.0.0.1:9324/1/q"), None);
    }
}
