//! The feed's loop for one link: read events, and yield each batch once its commits are visible.
//!
//! An event can arrive before its commit is visible. A key that was dropped at that moment would be
//! loaded again with the old row, and stay stale. So batches wait, in order, while reading goes on.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::batch::{Batch, Bookmark, Commit, Place};
use super::decoder::Decoder;
use super::event::Kind;
use super::link::{Events, Link};
use super::lookup::Search;
use super::plan::{Collations, Plan, Watched};
use super::server::{Server, Waiting};
use crate::origin::mysql::database::Database;
use crate::origin::mysql::session::ServerIdentity;
use crate::origin::{Changes, Error, FeedEvent, Finding, Interruption, Position, Yield};

/// Changes wait for no more events than this, however busy other tables keep the binlog.
const EVENTS_IN_A_BATCH: usize = 1024;
/// Reading pauses while this many keys and commits wait to become visible.
const MOST_WAITING: usize = 64 << 10;
/// After a pause this long, the keys become purges, because only later events may show that they are visible.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A commit that is not known to be visible after this long may be so all the same: without GTIDs, a
/// replica's next transaction hides the answer. So what waits is dropped ahead, and again in the end.
const DROP_AHEAD_AFTER: Duration = Duration::from_millis(100);
/// How often the server's settings are looked at again.
const REVIEW_EVERY: Duration = Duration::from_secs(5);
const ANOTHER_SERVER: &str = "the backend's address has reached another server";

/// What a [`Position`] of this feed holds.
#[derive(Serialize, Deserialize)]
struct ServerBookmark {
    server: ServerIdentity,
    bookmark: Bookmark,
}

pub struct Follower<'a> {
    routes: &'a [Watched],
    collations: &'a Collations,
    emit: &'a Yield<'a>,
    log: &'a (dyn Fn(&Finding) + Sync),
    server: Server,
    identity: ServerIdentity,
    /// Why no route's changes may be seen, if so.
    blindness: Option<String>,
    review_at: Instant,
    events: Events,
    decoder: Decoder,
    /// The batches that are not yet known to be visible, each with the bookmark at its end.
    pending: VecDeque<(Batch, Bookmark)>,
    /// Present once the first of them has been found not to be.
    waiting: Option<Waiting>,
    /// How many of them have been dropped ahead.
    dropped_ahead: usize,
    yielded: Option<Bookmark>,
    /// Where the binlog ended when the link opened, until the feed has got that far.
    backlog_end: Option<Place>,
}

impl<'a> Follower<'a> {
    pub async fn connect(
        database: &Arc<Database>,
        routes: &'a [Watched],
        collations: &'a Collations,
        event_limit: usize,
        from: Option<Position>,
        emit: &'a Yield<'a>,
        log: &'a (dyn Fn(&Finding) + Sync),
    ) -> Result<Follower<'a>, Interruption> {
        // Asking the pool first keeps the link from adding failed handshakes to the pool's.
        let link = Link::connect(&Server::examine(database).await?).await?;
        let identity = link.server.clone();
        database.pool.follow(&identity);
        let has_moved = database.pool.take_move();
        // From here on, questions go to the link's server, or else the feed notices that they did not.
        let server = Server::examine(database).await?;
        let end = server.last_commit().await?;
        let mut first = Batch::default();
        let bookmark = match from.map(|position| serde_json::from_str::<ServerBookmark>(&position.0)) {
            Some(Ok(from)) if from.server == identity && !has_moved => from.bookmark,
            Some(_) => return Err(Interruption::Gap(ANOTHER_SERVER.into())),
            None => {
                // Transactions without a GTID may lie before `end` and still be committing.
                first.commits.extend((!server.is_mariadb()).then_some(Commit::Anonymous(0)));
                Bookmark { place: end.clone(), file_stamp: None }
            }
        };
        let mut events = link.request(&server, &bookmark.place, event_limit).await?;
        let plans = routes.iter().map(|_| Plan { is_outdated: true, ..Plan::default() }).collect();
        let mut decoder = Decoder::new(plans, bookmark, event_limit);
        // The file's description comes first, and shows whether the place still means anything.
        decoder.read(&events.next().await?)?;
        let mut follower = Follower {
            routes,
            collations,
            emit,
            log,
            blindness: server.blindness(None),
            server,
            identity,
            review_at: Instant::now() + REVIEW_EVERY,
            events,
            pending: [(first, decoder.bookmark.clone())].into(),
            decoder,
            waiting: None,
            dropped_ahead: 0,
            yielded: None,
            backlog_end: Some(end),
        };
        // The schema is learned after the place was taken, so any later change to it will be read.
        follower.learn_outdated().await?;
        Ok(follower)
    }

    pub async fn run(mut self) -> Result<Infallible, Interruption> {
        let mut is_idle = false;
        loop {
            self.yield_visible().await?;
            let mut has_news = self.learn_outdated().await?;
            if self.review_at <= Instant::now() {
                self.review().await?;
                has_news = true;
            }
            if self.server.database.pool.take_move() {
                return Err(Interruption::Gap(ANOTHER_SERVER.into()));
            }
            is_idle &= self.pending.is_empty();
            if is_idle {
                (self.emit)(FeedEvent::Changes(Changes::default()));
            }
            let has_reached =
                |end: &mut Place| self.yielded.as_ref().is_some_and(|at| !end.is_after(&at.place));
            has_news |= self.backlog_end.take_if(|end| is_idle || has_reached(end)).is_some();
            if has_news && self.backlog_end.is_none() {
                self.report();
            }
            is_idle = self.read_batch().await? == Some(Kind::Heartbeat);
        }
    }

    /// Waits for an event, or for the next look at a commit, and then reads the events that are at hand.
    /// Returns the kind of the last one.
    async fn read_batch(&mut self) -> Result<Option<Kind>, Interruption> {
        let wake = self.waiting.as_ref().map_or(self.review_at, Waiting::next_look);
        let waiting = self.pending.iter().map(|(batch, _)| batch.size() + batch.commits.len());
        if waiting.sum::<usize>() >= MOST_WAITING {
            if self.waiting.as_ref().is_some_and(|waiting| waiting.so_far() >= LONGEST_PAUSE) {
                let cause = "very many rows changed behind a commit that is slow to become visible";
                self.pending.iter_mut().for_each(|(batch, _)| batch.coarsen(cause));
            }
            sleep_until(wake).await;
            return Ok(None);
        }
        let Ok(event) = timeout_at(wake, self.events.next()).await else { return Ok(None) };
        let mut last = self.decoder.read(&event?)?;
        for _ in 1..EVENTS_IN_A_BATCH {
            let Some(event) =
                (!self.decoder.batch.is_full()).then(|| self.events.next().now_or_never()).flatten()
            else {
                break;
            };
            last = self.decoder.read(&event?)?;
        }
        let (batch, bookmark) = (std::mem::take(&mut self.decoder.batch), self.decoder.bookmark.clone());
        match self.pending.back_mut() {
            Some((_, end)) if batch.is_empty() => *end = bookmark,
            _ => self.pending.push_back((batch, bookmark)),
        }
        // A long backlog never waits for the network, and loads share this thread.
        tokio::task::yield_now().await;
        Ok(Some(last))
    }

    async fn yield_visible(&mut self) -> Result<(), Error> {
        if self.waiting.as_ref().is_some_and(|waiting| Instant::now() < waiting.next_look()) {
            return Ok(());
        }
        while let Some((batch, bookmark)) = self.pending.pop_front() {
            if !self.server.are_visible(&batch.commits, self.decoder.anonymous_transactions).await? {
                self.pending.push_front((batch, bookmark));
                let waiting = self.waiting.get_or_insert_with(|| self.server.start_waiting());
                waiting.look_again()?;
                if waiting.so_far() >= DROP_AHEAD_AFTER {
                    for (batch, _) in self.pending.range(self.dropped_ahead..) {
                        yield_changes(batch.changes.clone(), &batch.searches, &self.server, self.emit)
                            .await?;
                    }
                    self.dropped_ahead = self.pending.len();
                }
                return Ok(());
            }
            (self.waiting, self.dropped_ahead) = (None, self.dropped_ahead.saturating_sub(1));
            yield_changes(batch.changes, &batch.searches, &self.server, self.emit).await?;
            if self.yielded.replace(bookmark.clone()).as_ref() != Some(&bookmark) {
                let position =
                    serde_json::to_string(&ServerBookmark { server: self.identity.clone(), bookmark });
                (self.emit)(FeedEvent::Reached(Position(
                    position.expect("it holds only strings and numbers"),
                )));
            }
        }
        Ok(())
    }

    /// Learns the plans whose every change of definition is visible now. Returns whether there were any.
    async fn learn_outdated(&mut self) -> Result<bool, Error> {
        let mut learned = false;
        for (route, plan) in self.decoder.plans.iter_mut().enumerate() {
            if plan.is_outdated && !self.pending.iter().any(|(batch, _)| batch.redefined.contains(&route)) {
                *plan = Plan::learn(&self.server, self.collations, &self.routes[route]).await?;
                let description = plan.findings.iter().map(|finding| finding.message().into());
                let description = plan.blindness.clone().into_iter().chain(description).collect();
                (self.emit)(FeedEvent::Planned { route, groupings: plan.groupings.clone(), description });
                learned = true;
            }
        }
        Ok(learned)
    }

    /// Looks for what leaves no event: a changed setting, replication that starts, an unlogged grant.
    async fn review(&mut self) -> Result<(), Error> {
        let server = Server::examine(&self.server.database).await?;
        self.blindness = server.blindness(Some(&self.server));
        self.server = server;
        self.decoder.plans.iter_mut().for_each(|plan| plan.is_outdated |= plan.blindness.is_some());
        self.learn_outdated().await?;
        self.review_at = Instant::now() + REVIEW_EVERY;
        Ok(())
    }

    fn report(&self) {
        let plans = &self.decoder.plans;
        self.server.findings().iter().chain(plans.iter().flat_map(|plan| &plan.findings)).for_each(self.log);
        let reason = |plan: &Plan| self.blindness.clone().or_else(|| plan.blindness.clone());
        let blind = plans.iter().enumerate().filter_map(|(route, plan)| Some((route, reason(plan)?)));
        (self.emit)(FeedEvent::Live { blind: blind.collect() });
    }
}

async fn yield_changes(
    mut changes: Changes,
    searches: &[Search],
    server: &Server,
    emit: &Yield<'_>,
) -> Result<(), Error> {
    for search in searches {
        search.run(&server.database, &mut changes).await?;
    }
    // Several rows often name one key, which is then loaded again only once.
    changes.remove_repeats();
    if !changes.is_empty() {
        emit(FeedEvent::Changes(changes));
    }
    Ok(())
}
