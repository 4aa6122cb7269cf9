//! Follows an SQS queue. A message is deleted only after it has been applied, and the queue keeps
//! what arrives while it is out of reach, so an outage delays changes but loses none.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sqs::Client;
use aws_sdk_sqs::error::SdkError;
use aws_sdk_sqs::operation::receive_message::ReceiveMessageError;
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, Message};
use tokio::time::{sleep, timeout};
use url::Url;

use super::Watcher;
use crate::origin::s3::S3Options;
use crate::origin::{Error, aws};

/// The most that SQS allows of each.
const LONG_POLL: Duration = Duration::from_secs(20);
const MESSAGES_PER_RECEIVE: i32 = 10;
/// A round that takes this much longer than its poll is on a dead link.
const PATIENCE: Duration = Duration::from_secs(5);
/// How soon a message comes back if it was handed to a connection that broke.
const REDELIVERY_SECONDS: i32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A receive and its delete take two round trips, so a bulk upload needs several side by side.
const RECEIVERS: usize = 4;

pub async fn follow(watcher: Arc<Watcher>, queue: Url) {
    let client = loop {
        match connect(&queue, &watcher.options.load_full().bucket).await {
            Ok(client) => break client,
            Err(error) => watcher.failed(&error.message),
        }
        sleep(RETRY_PAUSE).await;
    };
    let receiver = Receiver { watcher: &watcher, client, queue };
    futures_util::future::join_all([(); RECEIVERS].map(|()| receiver.run())).await;
}

/// Tries to read the queue. A message that it is handed stays visible to the queue's real reader.
pub async fn check_queue(queue: &Url, bucket: &S3Options) -> Result<(), String> {
    let client = connect(queue, bucket).await.map_err(|error| error.message)?;
    let receive = client.receive_message().queue_url(queue.as_str());
    receive
        .wait_time_seconds(0)
        .visibility_timeout(0)
        .send()
        .await
        .map(drop)
        .map_err(|error| unreadable(&error))
}

async fn connect(queue: &Url, bucket: &S3Options) -> Result<Client, Error> {
    let region = region_of(queue).or(bucket.region.as_deref());
    Ok(Client::new(&aws::settings(Some(&queue.origin().ascii_serialization()), region).await?))
}

fn unreadable(error: &SdkError<ReceiveMessageError>) -> String {
    format!("{}; check events_queue, and allow sqs:ReceiveMessage on it", aws::explain(error))
}

/// A queue behind SNS may be in another region than the bucket.
fn region_of(queue: &Url) -> Option<&str> {
    let (before, _) = queue.domain()?.split_once(".amazonaws.com")?;
    before.split('.').skip_while(|label| !label.starts_with("sqs")).nth(1)
}

struct Receiver<'a> {
    watcher: &'a Watcher,
    client: Client,
    queue: Url,
}

impl Receiver<'_> {
    async fn run(&self) {
        // The first poll is short, to learn at once that the queue answers.
        let mut poll = Duration::ZERO;
        loop {
            let round = timeout(poll + PATIENCE, Box::pin(self.round(poll))).await;
            match round.unwrap_or_else(|_| Err("the queue did not answer".into())) {
                Ok(()) => {
                    self.watcher.reached();
                    poll = LONG_POLL;
                }
                Err(cause) => {
                    self.watcher.failed(&cause);
                    poll = Duration::ZERO;
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn round(&self, poll: Duration) -> Result<(), String> {
        let receive = (self.client.receive_message().queue_url(self.queue.as_str()))
            .wait_time_seconds(poll.as_secs() as i32)
            .max_number_of_messages(MESSAGES_PER_RECEIVE)
            .visibility_timeout(REDELIVERY_SECONDS);
        let received = receive.send().await.map_err(|error| unreadable(&error))?;
        if received.messages().is_empty() {
            self.watcher.report_lag(Duration::ZERO);
            return Ok(());
        }
        for body in received.messages().iter().filter_map(Message::body) {
            // One that cannot be read has been logged, and would read no better next time.
            let _ = self.watcher.apply(body.as_bytes());
        }
        self.delete(received.messages()).await
    }

    /// A message that survives its delete comes back, and a repeat is harmless.
    async fn delete(&self, messages: &[Message]) -> Result<(), String> {
        let entries = messages.iter().enumerate().filter_map(|(n, message)| {
            let entry = DeleteMessageBatchRequestEntry::builder().id(n.to_string());
            entry.receipt_handle(message.receipt_handle()?).build().ok()
        });
        let delete = self.client.delete_message_batch().queue_url(self.queue.as_str());
        match delete.set_entries(Some(entries.collect())).send().await {
            Ok(_) => Ok(()),
            Err(error) => Err(format!("{}; allow sqs:DeleteMessage on the queue", aws::explain(&error))),
        }
    }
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
