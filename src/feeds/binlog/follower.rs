//! The feed's loop: connect, read, drop keys once their commits are visible, and connect again.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use mysql_async::binlog::EventType;
use mysql_async::binlog::events::Event;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{error, info, warn};

use super::Watched;
use super::changes::Changes;
use super::decoder::Decoder;
use super::link::{Broken, LARGEST_EVENT_LIMIT, Link, SILENCE, SMALLEST_EVENT_LIMIT};
use super::server::{Commit, Server};
use super::table::Table;
use crate::cache::{Cache, FeedState, Route};
use crate::origin::mysql::Database;
use crate::origin::{Error, Finding};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// How often the log repeats that the feed is down, or that routes are being purged.
const REMINDER: Duration = Duration::from_secs(30);
/// After this many links in a row have failed at one position, the feed skips to the present.
const ATTEMPTS_AT_A_POSITION: u32 = 5;
/// Changes wait for no more events than this, however busy other tables keep the binlog.
const EVENTS_IN_A_BATCH: usize = 1024;

/// Without GTIDs, keys are dropped after the usual delay of a commit, and again after an unusual one.
const USUAL_COMMIT: Duration = Duration::from_millis(10);
const UNUSUAL_COMMIT: Duration = Duration::from_secs(1);
/// Past this many keys that wait for their second drop, it becomes a purge.
const MOST_REPEATED_KEYS: usize = 32 << 10;

struct Follower {
    cache: Arc<Cache>,
    database: Arc<Database>,
    routes: Vec<Watched>,
    repeats: VecDeque<(Instant, Changes)>,
    /// Links that have opened since the feed last moved on or caught up.
    attempts: u32,
    retry: Duration,
    last_complaint: Option<Instant>,
}

pub async fn follow(cache: Arc<Cache>, database: Arc<Database>, routes: Vec<Watched>) {
    let mut follower = Follower {
        cache,
        database,
        routes,
        repeats: VecDeque::new(),
        attempts: 0,
        retry: FIRST_RETRY,
        last_complaint: None,
    };
    let mut decoder = None;
    loop {
        let Err(broken) = follower.run(&mut decoder).await;
        follower.report_down(&broken);
        if broken.gap || follower.attempts >= ATTEMPTS_AT_A_POSITION {
            (decoder, follower.attempts) = (None, 0);
        }
        sleep(follower.retry).await;
        follower.retry = SLOWEST_RETRY.min(follower.retry * 2);
    }
}

impl Follower {
    /// Follows one link until it breaks. `decoder` outlives the link, with what it has not applied.
    async fn run(&mut self, decoder: &mut Option<Decoder>) -> Result<Infallible, Broken> {
        let server = Server::meet(&self.database).await?;
        let decoder = match decoder {
            Some(decoder) => decoder,
            None => decoder.insert(self.begin(&server).await?),
        };
        decoder.rewind();
        // The driver holds an event about three times over.
        let event_limit = (self.cache.memory().limit() / 32).clamp(SMALLEST_EVENT_LIMIT, LARGEST_EVENT_LIMIT);
        let mut link = Link::open(&server, &decoder.position, event_limit).await?;
        self.attempts += 1;
        // The file's description comes first, and shows whether the position still means anything.
        let description =
            timeout_at(Instant::now() + SILENCE, link.next()).await.map_err(|_| Broken::silence())??;
        decoder.read(&description, &link)?;
        self.apply(&server, decoder).await?;
        self.report_live(decoder);

        let (mut events, mut offset) = (0, decoder.position.offset);
        loop {
            let ready =
                (events < EVENTS_IN_A_BATCH && !decoder.changes.is_due()).then(|| link.next().now_or_never());
            let event = match ready.flatten() {
                Some(event) => event?,
                None => {
                    events = 0;
                    self.apply(&server, decoder).await?;
                    self.wait_for_event(&mut link).await?
                }
            };
            events += 1;
            catch_unwind(AssertUnwindSafe(|| decoder.read(&event, &link)))
                .unwrap_or_else(|_| Err(Broken::gap("the driver failed on an event")))?;
            let caught_up = event.header().event_type() == Ok(EventType::HEARTBEAT_EVENT);
            if caught_up && decoder.changes.is_empty() {
                self.each_route(|route| route.set_feed_lag(Duration::ZERO));
            }
            if caught_up || offset != decoder.position.offset {
                (self.attempts, self.retry, offset) = (0, FIRST_RETRY, decoder.position.offset);
            }
        }
    }

    /// Takes the position before the schema, so that any later change to the schema is replayed.
    async fn begin(&self, server: &Server) -> Result<Decoder, Error> {
        let position = server.position().await?;
        server.findings().iter().for_each(log);
        let mut tables = Vec::new();
        for watched in &self.routes {
            tables.push(learn(server, watched).await?);
        }
        Ok(Decoder::new(tables, position))
    }

    async fn wait_for_event(&mut self, link: &mut Link) -> Result<Event, Broken> {
        let silent = Instant::now() + SILENCE;
        loop {
            while let Some((_, changes)) = self.repeats.pop_front_if(|(due, _)| *due <= Instant::now()) {
                self.drop_entries(&changes);
            }
            let wake = self.repeats.front().map_or(silent, |(due, _)| silent.min(*due));
            match timeout_at(wake, link.next()).await {
                Ok(event) => return event,
                Err(_) if wake == silent => return Err(Broken::silence()),
                Err(_) => {}
            }
        }
    }

    /// On an error the changes stay in the decoder, for the next link.
    async fn apply(&mut self, server: &Server, decoder: &mut Decoder) -> Result<(), Error> {
        if decoder.changes.is_empty() {
            decoder.changes = Changes::default();
            return Ok(());
        }
        server.await_visible(&decoder.changes.commits).await?;
        let unconfirmed = decoder.changes.commits.contains(&Commit::Anonymous);
        if unconfirmed {
            sleep(USUAL_COMMIT).await;
        }
        for &route in &decoder.changes.redefined {
            decoder.tables[route] = learn(server, &self.routes[route]).await?;
        }
        let mut changes = std::mem::take(&mut decoder.changes);
        self.drop_entries(&changes);
        if !changes.redefined.is_empty() {
            self.report_states(decoder);
        }
        if let Some(since) = changes.since {
            self.each_route(|route| route.set_feed_lag(since.elapsed().unwrap_or_default()));
        }
        if unconfirmed {
            if self.repeats.iter().map(|(_, earlier)| earlier.keys.len()).sum::<usize>() > MOST_REPEATED_KEYS
            {
                changes.coarsen("many rows changed on a server without GTIDs");
            }
            self.repeats.push_back((Instant::now() + UNUSUAL_COMMIT, changes));
        }
        // A long backlog never waits for the network, and loads share this thread.
        tokio::task::yield_now().await;
        Ok(())
    }

    fn drop_entries(&mut self, changes: &Changes) {
        let routes: Vec<_> = self.routes.iter().map(|watched| self.cache.route(&watched.route)).collect();
        for (&n, reason) in &changes.purges {
            routes[n].iter().for_each(|route| self.cache.purge_route(route, reason));
        }
        for (n, key) in changes.keys.iter().filter(|(n, _)| !changes.purges.contains_key(n)) {
            routes[*n].iter().for_each(|route| self.cache.invalidate(route, key));
        }
    }

    fn each_route(&self, action: impl Fn(&Route)) {
        self.routes
            .iter()
            .filter_map(|watched| self.cache.route(&watched.route))
            .for_each(|route| action(&route));
    }

    fn report_states(&self, decoder: &Decoder) {
        for (watched, table) in self.routes.iter().zip(&decoder.tables) {
            let state = if table.is_followed() {
                FeedState::Live
            } else {
                FeedState::Down("its table cannot be followed".into())
            };
            self.cache.route(&watched.route).iter().for_each(|route| route.set_feed_state(state.clone()));
        }
    }

    fn report_live(&mut self, decoder: &Decoder) {
        let (address, position) = (self.database.address(), &decoder.position);
        info!("following the binlog of {address} from {}:{}", position.file, position.offset);
        self.last_complaint = None;
        self.report_states(decoder);
    }

    fn report_down(&mut self, broken: &Broken) {
        self.each_route(|route| route.set_feed_state(FeedState::Down(broken.error.to_string())));
        let (address, cause) = (self.database.address(), &broken.error);
        if broken.gap {
            warn!("the binlog of {address} has a gap, so its routes will be purged: {cause}");
        } else if is_time(&mut self.last_complaint) {
            error!(
                "the binlog feed of {address} is down, so changed rows can be served until their ttl: {cause}"
            );
        }
    }
}

async fn learn(server: &Server, watched: &Watched) -> Result<Table, Error> {
    Table::learn(server, watched).await.inspect(|table| table.findings.iter().for_each(log))
}

fn log(finding: &Finding) {
    match finding {
        Finding::Error(message) => error!("{message}"),
        Finding::Warning(message) => warn!("{message}"),
    }
}

/// Whether a message that repeats is due again, in which case it is noted as given.
fn is_time(last: &mut Option<Instant>) -> bool {
    let due = last.is_none_or(|last| last.elapsed() >= REMINDER);
    if due {
        *last = Some(Instant::now());
    }
    due
}
