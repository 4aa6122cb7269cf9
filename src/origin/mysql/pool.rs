//! The connections to one server: few, young, and opened with care.
//!
//! - A connection is reused only after a statement has ended cleanly. A cancelled load drops its
//!   connection, so nothing half read is ever reused. sqlx's own pool cannot promise that.
//! - No connection gets old, so reads follow a name or a proxy that moves to another server, and
//!   a `GRANT`, which need not reach open connections, takes effect.
//! - After a failure to connect there is a pause, and then one attempt. MySQL blocks a host whose
//!   handshakes keep failing, and the application shares that host.

use std::pin::pin;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::{Connection as _, MySqlConnection};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::address::Address;
use super::fault::Failure;
use super::session::{self, ServerIdentity};
use crate::origin::Fault;

/// A server that accepts and then says nothing must not hold up a load for long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// While the server is in doubt, an attempt to connect keeps others waiting for at most this long.
const HEAD_START: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_AFTER_A_MISTAKE: Duration = Duration::from_secs(5);
const MAX_AGE: Duration = Duration::from_secs(10);
/// Every idle connection but one is closed after this long.
const SPARE_FOR: Duration = Duration::from_secs(2);
/// The last connection is replaced when it gets old, if there was a use for it this recently.
const KEEP_ONE_FOR: Duration = Duration::from_secs(30);
/// How long the pool stays smaller after the server was full.
const SHRINK_FOR: Duration = Duration::from_secs(30);
const TIDY_EVERY: Duration = Duration::from_millis(500);

pub struct Pool {
    pub address: Address,
    /// The server stops a statement that outlasts this.
    pub timeout: Duration,
    most_connections: usize,
    state: Mutex<State>,
    /// A connection has become free, or an attempt has ended.
    changed: Notify,
    keeper: Once,
}

pub struct Connection {
    pub driver: MySqlConnection,
    server: ServerIdentity,
    opened: Instant,
}

#[derive(Default)]
struct State {
    /// With when each was last used. The most recent comes last, and is taken first.
    idle: Vec<(Connection, Instant)>,
    in_use: usize,
    /// When each attempt that is under way began.
    attempts: Vec<Instant>,
    /// The last attempt's failure, the pause that follows it, and when that ends.
    failure: Option<(Failure, Duration, Instant)>,
    /// A lower limit on connections, and until when it holds.
    shrunk: Option<(usize, Instant)>,
    wanted_at: Option<Instant>,
    /// Present while a feed follows one server, which reads must then come from too.
    followed: Option<Followed>,
}

struct Followed {
    /// The server that the newest connection reached.
    server: ServerIdentity,
    has_moved: bool,
}

/// The right to use one connection.
pub struct Lease<'a> {
    pool: &'a Pool,
    /// The connection had been idle, and so may have died unnoticed.
    pub is_reused: bool,
    /// If the lease ends without this, the server has hung or gone. The idle connections are then as
    /// suspect, and each would cost another load its whole timeout.
    pub was_answered: bool,
}

/// An attempt to connect that is under way.
struct Attempt<'a>(&'a Pool, Instant);

enum Step<'a> {
    Reuse(Connection),
    Connect(Attempt<'a>),
    Wait(Instant),
    Fail(Failure),
}

impl State {
    fn is_usable(&self, connection: &Connection) -> bool {
        connection.opened.elapsed() < MAX_AGE
            && self.followed.as_ref().is_none_or(|followed| followed.server == connection.server)
    }

    fn open(&self) -> usize {
        self.idle.len() + self.in_use
    }

    fn note_server(&mut self, server: &ServerIdentity) {
        if self.followed.as_ref().is_some_and(|followed| followed.server != *server) {
            self.followed = Some(Followed { server: server.clone(), has_moved: true });
        }
    }

    fn note_failure(&mut self, failure: Failure) {
        let (now, is_mistake) = (Instant::now(), failure.error.fault == Fault::Mistake);
        if failure.is_server_full() && self.shrunk.is_none_or(|(_, until)| until <= now) {
            // Give half back, so that the application is not the one to go without.
            self.shrunk = Some(((self.open() / 2).max(1), now + SHRINK_FOR));
        }
        let longest = if is_mistake { LONGEST_PAUSE_AFTER_A_MISTAKE } else { LONGEST_PAUSE };
        let pause = self.failure.as_ref().map_or(FIRST_PAUSE, |(_, pause, _)| longest.min(*pause * 2));
        self.failure = Some((failure, pause, now + pause));
    }
}

impl Pool {
    pub fn new(address: Address, timeout: Duration, most_connections: usize) -> Arc<Pool> {
        let (state, changed, keeper) = (Mutex::default(), Notify::new(), Once::new());
        Arc::new(Pool { address, timeout, most_connections, state, changed, keeper })
    }

    /// Waits for a connection. It is safe to cancel.
    pub async fn lease(self: &Arc<Self>) -> Result<(Connection, Lease<'_>), Failure> {
        self.keeper.call_once(|| drop(tokio::spawn(keep(Arc::downgrade(self)))));
        self.state.lock().wanted_at = Some(Instant::now());
        self.acquire().await
    }

    async fn acquire(&self) -> Result<(Connection, Lease<'_>), Failure> {
        let lease = |is_reused| Lease { pool: self, is_reused, was_answered: false };
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            match self.next_step() {
                Step::Reuse(connection) => return Ok((connection, lease(true))),
                // Boxed, because connecting is rare and its future is large.
                Step::Connect(attempt) => match Box::pin(self.connect(attempt)).await {
                    Ok(connection) => return Ok((connection, lease(false))),
                    Err(failure) if self.state.lock().open() == 0 => return Err(failure),
                    // Those that are open can still serve this load.
                    Err(_) => {}
                },
                Step::Wait(until) => _ = timeout_at(until, changed).await,
                Step::Fail(failure) => return Err(failure),
            }
        }
    }

    /// Whether loads hold every connection that a full server has left us.
    pub fn is_crowded(&self) -> bool {
        let state = self.state.lock();
        let limit = self.limit(&state);
        limit < self.most_connections && state.in_use >= limit
    }

    fn limit(&self, state: &State) -> usize {
        state
            .shrunk
            .filter(|(_, until)| Instant::now() < *until)
            .map_or(self.most_connections, |(limit, _)| limit)
    }

    fn next_step(&self) -> Step<'_> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        while let Some((connection, _)) = state.idle.pop() {
            if state.is_usable(&connection) {
                state.in_use += 1;
                return Step::Reuse(connection);
            }
            close(connection);
        }
        let is_in_doubt = state.failure.is_some() || state.in_use == 0;
        match (&state.failure, state.attempts.last()) {
            (Some((failure, _, until)), _) if now < *until && state.in_use == 0 => {
                Step::Fail(failure.clone())
            }
            (Some((_, _, until)), _) if now < *until => Step::Wait(*until),
            (_, Some(&began)) if is_in_doubt && now < began + HEAD_START => Step::Wait(began + HEAD_START),
            _ if state.in_use + state.attempts.len() >= self.limit(&state) => Step::Wait(now + HEAD_START),
            _ => {
                state.attempts.push(now);
                Step::Connect(Attempt(self, now))
            }
        }
    }

    async fn connect(&self, _attempt: Attempt<'_>) -> Result<Connection, Failure> {
        let opened = Instant::now();
        let connected = match timeout(CONNECT_TIMEOUT, session::open(&self.address, self.timeout)).await {
            Ok(connected) => connected.map_err(|error| Failure::to_connect(&error, &self.address)),
            Err(_) => Err(Failure::silence(CONNECT_TIMEOUT, &self.address)),
        };
        let mut state = self.state.lock();
        let (driver, server) = connected.inspect_err(|failure| state.note_failure(failure.clone()))?;
        state.note_server(&server);
        (state.failure, state.in_use) = (None, state.in_use + 1);
        Ok(Connection { driver, server, opened })
    }

    /// From now on, only connections to one server are reused: this one, until a new connection
    /// reaches another.
    pub fn follow(&self, server: &ServerIdentity) {
        let mut state = self.state.lock();
        state.followed.get_or_insert_with(|| Followed { server: server.clone(), has_moved: false });
        state.note_server(server);
    }

    /// Whether reads have come from another server since this was last asked.
    pub fn take_move(&self) -> bool {
        self.state.lock().followed.as_mut().is_some_and(|followed| std::mem::take(&mut followed.has_moved))
    }

    /// Says goodbye on the idle connections, so that the server does not log them as aborted.
    pub async fn close(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        for (connection, _) in idle {
            let _ = connection.driver.close().await;
        }
    }

    /// Closes what is old or spare. Returns whether that left none, although one is wanted.
    fn tidy(&self) -> bool {
        let mut state = self.state.lock();
        let had_any = state.open() > 0;
        for (connection, used) in std::mem::take(&mut state.idle).into_iter().rev() {
            let is_spare = state.open() > 0 && used.elapsed() >= SPARE_FOR;
            if is_spare || !state.is_usable(&connection) {
                close(connection);
            } else {
                state.idle.insert(0, (connection, used));
            }
        }
        had_any && state.open() == 0 && state.wanted_at.is_some_and(|at| at.elapsed() < KEEP_ONE_FOR)
    }
}

impl Lease<'_> {
    /// Offers a sound connection for reuse.
    pub fn give_back(mut self, mut connection: Connection) {
        self.was_answered = true;
        connection.driver.shrink_buffers();
        let mut state = self.pool.state.lock();
        if state.open() <= self.pool.limit(&state) {
            state.idle.push((connection, Instant::now()));
        } else {
            close(connection);
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.in_use -= 1;
        if !self.was_answered {
            state.idle.clear();
        }
        self.pool.changed.notify_waiters();
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let attempts = &mut self.0.state.lock().attempts;
        attempts.remove(attempts.iter().position(|began| *began == self.1).expect("attempts are listed"));
        self.0.changed.notify_waiters();
    }
}

/// The goodbye only keeps the server's log quiet, so its failure does not matter.
fn close(connection: Connection) {
    tokio::spawn(timeout(CONNECT_TIMEOUT, connection.driver.close()));
}

/// Tidies the pool, and has a connection ready, so that a lone miss does not wait for a login.
async fn keep(pool: Weak<Pool>) {
    loop {
        sleep(TIDY_EVERY).await;
        let Some(pool) = pool.upgrade() else { return };
        if pool.tidy()
            && let Ok((connection, lease)) = pool.acquire().await
        {
            lease.give_back(connection);
        }
    }
}
