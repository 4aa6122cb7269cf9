//! Running statements on a backend's server.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::mysql::{MySqlArguments, MySqlColumn, MySqlRow};
use sqlx::{Arguments, AssertSqlSafe, Connection as _, Executor, SqlSafeStr, Statement as _};

use super::address::Address;
use super::cell;
use super::fault::Failure;
use super::pool::{Connection, Lease, Pool};
use crate::origin::{Error, Fault};

pub struct Database {
    pub pool: Arc<Pool>,
}

/// A bound parameter. Key text reaches SQL in no other way.
#[derive(Clone, Copy, Debug)]
pub(super) enum Param<'a> {
    Signed(i64),
    Unsigned(u64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

impl Param<'_> {
    /// Every character set can hold such a parameter.
    pub fn is_ascii(&self) -> bool {
        match self {
            Param::Signed(_) | Param::Unsigned(_) => true,
            Param::Text(text) => text.is_ascii(),
            Param::Bytes(bytes) => bytes.is_ascii(),
        }
    }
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

impl Database {
    /// Nothing connects until a statement is run.
    pub fn new(address: Address, timeout: Duration, max_loads: usize) -> Arc<Database> {
        // One more, so that probes and the feed's questions do not wait for loads.
        Arc::new(Database { pool: Pool::new(address, timeout, max_loads + 1) })
    }

    pub fn address(&self) -> &Address {
        &self.pool.address
    }

    pub fn timeout(&self) -> Duration {
        self.pool.timeout
    }

    /// The rows of a small statement about the server or its schema, as text, within the timeout.
    pub async fn ask(&self, sql: &str, params: &[&str]) -> Result<Vec<Vec<String>>, Failure> {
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
        let silence = |_| Err(Failure::silence(self.timeout(), self.address()));
        tokio::time::timeout(self.timeout(), work).await.unwrap_or_else(silence)
    }

    /// Runs a route's probe, unless loads hold every connection that a full server has left us. The
    /// probe would then wait for one, and the wait would look like a hang.
    pub(super) async fn probe(&self, probe: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if self.pool.is_crowded() { Ok(()) } else { probe.await }
    }

    /// Runs a statement in one round trip. It is safe to cancel.
    pub(super) async fn run(&self, statement: &Statement<'_>, sink: &mut impl Sink) -> Result<(), Failure> {
        loop {
            let (mut connection, mut lease) = self.pool.lease().await?;
            let sql = AssertSqlSafe(statement.sql.clone());
            let mut rows = connection
                .driver
                .fetch(sqlx::query_with(sql, bind(statement.params)).persistent(statement.keep));
            let outcome = loop {
                match rows.try_next().await {
                    Ok(Some(row)) => {
                        // From here on the sink has seen rows, so the statement cannot run again.
                        (lease.is_reused, lease.was_answered) = (false, true);
                        sink.row(&row).await?;
                    }
                    end => break end.map(|_| ()),
                }
            };
            drop(rows);
            if let Some(outcome) = self.settle(connection, lease, outcome) {
                return outcome.map_err(|failure| blame_collations(failure, statement.params));
            }
        }
    }

    /// The columns that a statement would give, without running it.
    pub(super) async fn columns(&self, sql: &str) -> Result<Vec<MySqlColumn>, Failure> {
        loop {
            let (mut connection, lease) = self.pool.lease().await?;
            // A statement that is already prepared would describe the table as it was.
            let mut outcome = connection.driver.clear_cached_statements().await.map(|()| Vec::new());
            if outcome.is_ok() {
                let prepared = connection.driver.prepare(AssertSqlSafe(sql).into_sql_str()).await;
                outcome = prepared.map(|statement| statement.columns().to_vec());
            }
            if let Some(outcome) = self.settle(connection, lease, outcome) {
                // No key has been sent, so no key is to blame.
                return outcome
                    .map_err(|failure| blame_collations(failure, &[]).of_every_key(Fault::Mistake));
            }
        }
    }

    /// Keeps the connection if it is sound. `None` means that it went bad while idle: try again.
    fn settle<T>(
        &self,
        connection: Connection,
        mut lease: Lease<'_>,
        outcome: Result<T, sqlx::Error>,
    ) -> Option<Result<T, Failure>> {
        let outcome = outcome.map_err(|error| Failure::new(&error, self.address()));
        let failure = outcome.as_ref().err();
        lease.was_answered = !failure.is_some_and(Failure::blames_connection);
        if !lease.was_answered && lease.is_reused {
            return None;
        }
        if lease.was_answered
            && failure.is_none_or(|failure| failure.number.is_some() && failure.error.fault != Fault::Outage)
        {
            lease.give_back(connection);
        }
        Some(outcome)
    }
}

/// ASCII fits every collation, so a clash with such parameters lies in the statement, and not in a key.
fn blame_collations(mut failure: Failure, params: &[Param<'_>]) -> Failure {
    if failure.is_about_collations() && params.iter().all(Param::is_ascii) {
        let fix = "give the expression one collation with COLLATE, in the view or the query";
        failure.error = Error::mistake(format!("{}; {fix}", failure.error));
    }
    failure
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
