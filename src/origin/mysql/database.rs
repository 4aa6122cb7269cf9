//! The connections to one server, and running a statement on them.
//!
//! A connection goes back on the idle list only after a statement has ended cleanly. A cancelled
//! load simply drops its connection, so nothing half read is ever reused. sqlx's own pool cannot
//! promise that, and it pings on every release. The cache's `max_loads` bounds how many are open.

use std::path::Path;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use sqlx::mysql::{MySqlArguments, MySqlColumn, MySqlConnectOptions, MySqlRow};
use sqlx::{Arguments, AssertSqlSafe, Connection, Executor, MySqlConnection, SqlSafeStr, Statement as _};

use super::fault::Failure;
use super::{Address, cell};
use crate::origin::{Error, Fault};

/// A server that accepts and then says nothing must not hold up the next attempt for long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// An unused connection is closed after one to two of these, well before a firewall forgets it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Prepared statements on each connection. The server allows 16,382 for all of its clients.
const STATEMENTS: usize = 48;

pub struct Database {
    address: Address,
    options: MySqlConnectOptions,
    timeout: Duration,
    /// The most recently used comes last, and is taken first.
    idle: Mutex<Vec<(MySqlConnection, Instant)>>,
    reaper: Once,
}

/// A bound parameter. Key text reaches SQL in no other way.
#[derive(Clone, Copy, Debug)]
pub(super) enum Param<'a> {
    Signed(i64),
    Unsigned(u64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

pub(super) struct Statement<'a> {
    pub sql: Arc<str>,
    pub params: &'a [Param<'a>],
    /// Whether the same text will run again, so that it is worth keeping prepared.
    pub keep: bool,
}

/// Takes a statement's rows as they arrive. An error abandons the rest.
pub(super) trait Sink: Send {
    fn row(&mut self, row: &MySqlRow) -> impl Future<Output = Result<(), Error>> + Send;
}

/// Collects rows as text, with NULL as the empty string.
impl Sink for Vec<Vec<String>> {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        self.push(cell::texts(row));
        Ok(())
    }
}

/// Discards rows.
impl Sink for () {
    async fn row(&mut self, _: &MySqlRow) -> Result<(), Error> {
        Ok(())
    }
}

/// A connection in use. If its load is given up, the server has hung or gone, and the idle
/// connections are as suspect: each would cost another load its whole timeout.
struct Lease<'a> {
    database: &'a Database,
    reused: bool,
    answered: bool,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if !self.answered {
            self.database.idle.lock().clear();
        }
    }
}

impl Database {
    /// Reads the URL, whose paths are relative to `folder`, without connecting.
    /// `timeout` is the backend's: the server stops a statement that outlasts it.
    pub fn new(url: &str, folder: &Path, timeout: Duration) -> Result<Arc<Database>, String> {
        let address = Address::parse(url, folder)?;
        let identity = address.ssl_identity.iter().flat_map(|(cert, key)| [cert, key]);
        for path in address.ssl_ca.iter().chain(identity) {
            std::fs::File::open(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        }
        let options = address.connect_options().statement_cache_capacity(STATEMENTS);
        Ok(Arc::new(Database { address, options, timeout, idle: Mutex::default(), reaper: Once::new() }))
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The rows of a small statement about the server or its schema, as text, within the timeout.
    pub async fn ask(self: &Arc<Self>, sql: &str, params: &[&str]) -> Result<Vec<Vec<String>>, Failure> {
        let params: Vec<Param> = params.iter().map(|text| Param::Text(text)).collect();
        let mut rows = Vec::new();
        self.in_time(self.run(&Statement { sql: sql.into(), params: &params, keep: false }, &mut rows))
            .await?;
        Ok(rows)
    }

    /// Bounds work that the cache does not time: checks, and the feed's questions.
    pub(super) async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or_else(|_| Err(self.silence(self.timeout)))
    }

    /// Runs a statement in one round trip. It is safe to cancel.
    pub(super) async fn run(
        self: &Arc<Self>,
        statement: &Statement<'_>,
        sink: &mut impl Sink,
    ) -> Result<(), Failure> {
        loop {
            let (mut connection, mut lease) = self.lease().await?;
            let sql = AssertSqlSafe(statement.sql.clone());
            let mut rows =
                connection.fetch(sqlx::query_with(sql, bind(statement.params)).persistent(statement.keep));
            let outcome = loop {
                match rows.try_next().await {
                    Ok(Some(row)) => {
                        // From here on the sink has seen rows, so the statement cannot run again.
                        (lease.reused, lease.answered) = (false, true);
                        sink.row(&row).await?;
                    }
                    end => break end.map(|_| ()),
                }
            };
            drop(rows);
            if let Some(outcome) = self.settle(connection, lease, outcome) {
                return outcome;
            }
        }
    }

    /// The columns that a statement would give, without running it.
    pub(super) async fn columns(self: &Arc<Self>, sql: &str) -> Result<Vec<MySqlColumn>, Failure> {
        loop {
            let (mut connection, lease) = self.lease().await?;
            // A statement that is already prepared would describe the table as it was.
            let mut outcome = connection.clear_cached_statements().await.map(|()| Vec::new());
            if outcome.is_ok() {
                let prepared = connection.prepare(AssertSqlSafe(sql).into_sql_str()).await;
                outcome = prepared.map(|statement| statement.columns().to_vec());
            }
            if let Some(outcome) = self.settle(connection, lease, outcome) {
                return outcome;
            }
        }
    }

    async fn lease(self: &Arc<Self>) -> Result<(MySqlConnection, Lease<'_>), Failure> {
        let idle = self.idle.lock().pop();
        let reused = idle.is_some();
        let connection = match idle {
            Some((connection, _)) => connection,
            // Boxed, because connecting is rare and its future is large.
            None => match tokio::time::timeout(CONNECT_TIMEOUT, Box::pin(self.connect())).await {
                Ok(connected) => connected.map_err(|error| Failure::new(&error, &self.address))?,
                Err(_) => return Err(self.silence(CONNECT_TIMEOUT)),
            },
        };
        Ok((connection, Lease { database: self, reused, answered: false }))
    }

    /// Keeps the connection if it is sound. `None` means that it went bad while idle: try again.
    fn settle<T>(
        &self,
        mut connection: MySqlConnection,
        mut lease: Lease<'_>,
        outcome: Result<T, sqlx::Error>,
    ) -> Option<Result<T, Failure>> {
        let outcome = outcome.map_err(|error| Failure::new(&error, &self.address));
        let failure = outcome.as_ref().err();
        lease.answered = !failure.is_some_and(Failure::blames_connection);
        if !lease.answered && lease.reused {
            return None;
        }
        if lease.answered
            && failure.is_none_or(|failure| failure.number.is_some() && failure.error.fault != Fault::Outage)
        {
            connection.shrink_buffers();
            self.idle.lock().push((connection, Instant::now()));
        }
        Some(outcome)
    }

    async fn connect(self: &Arc<Self>) -> Result<MySqlConnection, sqlx::Error> {
        self.reaper.call_once(|| drop(tokio::spawn(close_idle(Arc::downgrade(self)))));
        let mut connection = MySqlConnection::connect_with(&self.options).await?;
        // Dropping a connection does not stop its statement, so the server must. Each of the two
        // servers runs one of these comments: MariaDB skips those for MySQL 5.7 and later.
        // The rest undoes server defaults that would give old, uncommitted or missing rows.
        let milliseconds = self.timeout.as_millis().clamp(1, u32::MAX.into());
        let settings = format!(
            "SET autocommit = 1, sql_select_limit = {} \
             /*!50708 , max_execution_time = {milliseconds} */ /*M! , max_statement_time = {milliseconds}e-3 */; \
             SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY",
            u64::MAX
        );
        connection.execute(AssertSqlSafe(settings)).await?;
        Ok(connection)
    }

    fn silence(&self, waited: Duration) -> Failure {
        let waited = humantime::format_duration(waited);
        Error::outage(format!("MySQL at {} did not answer within {waited}", self.address)).into()
    }
}

fn bind(params: &[Param<'_>]) -> MySqlArguments {
    let mut arguments = MySqlArguments::default();
    arguments.reserve(params.len(), params.len() * 8);
    for param in params {
        let added = match *param {
            Param::Signed(number) => arguments.add(number),
            Param::Unsigned(number) => arguments.add(number),
            Param::Text(text) => arguments.add(text),
            Param::Bytes(bytes) => arguments.add(bytes),
        };
        added.expect("integers and strings always encode");
    }
    arguments
}

async fn close_idle(database: Weak<Database>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT).await;
        let Some(database) = database.upgrade() else { return };
        let old: Vec<_> =
            database.idle.lock().extract_if(.., |(_, since)| since.elapsed() > IDLE_TIMEOUT).collect();
        for (connection, _) in old {
            // The goodbye only keeps the server's log quiet, so its failure does not matter.
            let _ = tokio::time::timeout(CONNECT_TIMEOUT, connection.close()).await;
        }
    }
}
