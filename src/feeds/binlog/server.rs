//! Questions to the server: its settings, where its binlog ends, and whether a commit is visible.
//!
//! An event can arrive before its commit is visible. A key that was dropped at that moment would
//! be loaded again with the old row, and stay stale.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::origin::mysql::{Database, TableName};
use crate::origin::{Error, Finding};

const PARSE_ERROR: u16 = 1064;
const NEEDS_PRIVILEGE: u16 = 1227;
/// Commits are nearly always visible at the first look, and otherwise within milliseconds.
const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// A place in the binlog.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub file: String,
    pub offset: u64,
}

impl Position {
    fn new(file: &str, offset: &str) -> Position {
        Position { file: file.into(), offset: offset.parse().unwrap_or_default() }
    }

    /// A file's number gains a digit after 999999.
    fn order(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

/// How to tell that a transaction is visible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Commit {
    /// On MySQL, it is among the executed GTIDs.
    Gtid(String),
    /// On MariaDB, the last commit lies past this position, where the transaction starts.
    After(Position),
    /// MySQL without GTIDs gives no way to tell.
    Anonymous,
}

pub struct Server {
    pub database: Arc<Database>,
    settings: HashMap<String, String>,
    /// The user, as a `GRANT` names it.
    account: String,
    /// Where the binlog ended, and the databases that it takes and ignores.
    status: Vec<String>,
}

impl Server {
    pub async fn meet(database: &Arc<Database>) -> Result<Server, Error> {
        let sql = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'log_bin', 'binlog_format', \
                   'binlog_row_image', 'gtid_mode', 'read_only', 'log_slave_updates', 'log_replica_updates', \
                   'innodb_native_foreign_keys')";
        let settings = pairs(database.ask(sql, &[]).await?);
        let user = database.ask("SELECT CURRENT_USER()", &[]).await?.concat().concat();
        let (user, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
        let account = format!("'{}'@'{host}'", user.replace('\'', "''"));
        let mut server = Server { database: database.clone(), settings, account, status: Vec::new() };

        // The first is MySQL's since 8.2, and the second everybody else's.
        let status = match database.ask("SHOW BINARY LOG STATUS", &[]).await {
            Err(failure) if failure.number == Some(PARSE_ERROR) => {
                database.ask("SHOW MASTER STATUS", &[]).await
            }
            status => status,
        };
        server.status = match status {
            Err(failure) if failure.number == Some(NEEDS_PRIVILEGE) => return Err(server.needs_privileges()),
            status => status?.concat(),
        };
        if server.status.len() < 4 || !server.is("log_bin", "ON") {
            return Err(Error::mistake(
                "watch needs the binlog, which is off; restart the server with --log-bin --binlog-format=ROW",
            ));
        }
        Ok(server)
    }

    fn is(&self, setting: &str, value: &str) -> bool {
        self.settings.get(setting).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    }

    pub fn is_mariadb(&self) -> bool {
        self.settings.get("version").is_some_and(|version| version.contains("MariaDB"))
    }

    /// Whether rows that a foreign key changes have events of their own, as they do from MySQL 9.6.
    pub fn logs_cascades(&self) -> bool {
        self.is("innodb_native_foreign_keys", "OFF")
    }

    /// Whether the binlog's filters let this table's changes in.
    pub fn logs(&self, table: &TableName) -> bool {
        let lists = |filter: &str| filter.split(',').any(|database| table.could_be(database, &table.table));
        (self.status[2].is_empty() || lists(&self.status[2])) && !lists(&self.status[3])
    }

    pub fn needs_privileges(&self) -> Error {
        let account = &self.account;
        Error::mistake(format!(
            "the user may not read the binlog; run GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account}"
        ))
    }

    /// Settings under which `watch` works badly.
    pub fn findings(&self) -> Vec<Finding> {
        let set = if self.is_mariadb() { "SET GLOBAL" } else { "SET PERSIST" };
        let mut warnings = Vec::new();
        if !self.is("binlog_format", "ROW") {
            warnings.push(format!(
                "writes are logged as statements, so each one purges its whole route; run {set} binlog_format = 'ROW'"
            ));
        }
        if self.is("binlog_row_image", "MINIMAL") {
            warnings.push(format!(
                "the binlog holds only primary keys, so a route with another key is purged at each write; \
                 run {set} binlog_row_image = 'FULL'"
            ));
        }
        if !self.is_mariadb() && !self.is("gtid_mode", "ON") {
            warnings.push(
                "without GTIDs, a commit that takes over a second to become visible can leave an old row cached \
                 until ttl; run SET PERSIST enforce_gtid_consistency = ON, then SET PERSIST gtid_mode = \
                 OFF_PERMISSIVE, ON_PERMISSIVE and ON in turn"
                    .into(),
            );
        }
        if self.is("read_only", "ON")
            && (self.is("log_replica_updates", "OFF") || self.is("log_slave_updates", "OFF"))
        {
            warnings.push(
                "this looks like a replica that does not log what it replicates, so no change will be seen; \
                 restart it with --log-slave-updates"
                    .into(),
            );
        }
        warnings.into_iter().map(Finding::Warning).collect()
    }

    /// A recent position before which every commit is visible.
    pub async fn position(&self) -> Result<Position, Error> {
        if self.is_mariadb() {
            return self.last_commit().await;
        }
        // A transaction owns its GTID from when it is logged until it is visible.
        let committing = self.owned_gtids().await?;
        let waiting = self.waiting();
        while !committing.is_empty() && !self.owned_gtids().await?.is_disjoint(&committing) {
            waiting.pause().await?;
        }
        Ok(Position::new(&self.status[0], &self.status[1]))
    }

    /// Waits until these commits are visible, for at most the backend's timeout.
    pub async fn await_visible(&self, commits: &[Commit]) -> Result<(), Error> {
        let (mut gtids, mut latest) = (Vec::new(), None);
        for commit in commits {
            match commit {
                Commit::Gtid(gtid) => gtids.push(gtid.as_str()),
                Commit::After(position) => latest = Some(position),
                Commit::Anonymous => {}
            }
        }
        let waiting = self.waiting();
        let (sql, gtids) = ("SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed)", gtids.join(","));
        while !gtids.is_empty() && self.database.ask(sql, &[&gtids]).await? != [["1"]] {
            waiting.pause().await?;
        }
        while let Some(start) = latest
            && self.last_commit().await?.order() <= start.order()
        {
            waiting.pause().await?;
        }
        Ok(())
    }

    async fn owned_gtids(&self) -> Result<HashSet<String>, Error> {
        // Each is written as `number#thread`, after its source.
        let owned = self.database.ask("SELECT @@GLOBAL.gtid_owned", &[]).await?.concat().concat();
        Ok(owned.split([':', ',']).filter(|part| part.contains('#')).map(String::from).collect())
    }

    async fn last_commit(&self) -> Result<Position, Error> {
        let status = pairs(self.database.ask("SHOW STATUS LIKE 'binlog_snapshot_%'", &[]).await?);
        let field = |name| status.get(name).map_or("", String::as_str);
        Ok(Position::new(field("binlog_snapshot_file"), field("binlog_snapshot_position")))
    }

    fn waiting(&self) -> Waiting {
        Waiting { since: Instant::now(), limit: self.database.timeout() }
    }
}

struct Waiting {
    since: Instant,
    limit: Duration,
}

impl Waiting {
    async fn pause(&self) -> Result<(), Error> {
        let waited = self.since.elapsed();
        if waited > self.limit {
            let limit = humantime::format_duration(self.limit);
            return Err(Error::outage(format!(
                "a commit in the binlog is still not visible after {limit}; is it waiting for a semi-synchronous replica?"
            )));
        }
        tokio::time::sleep((waited / 4).clamp(FIRST_POLL, SLOWEST_POLL)).await;
        Ok(())
    }
}

/// The rows of a `SHOW`, by name in lower case.
fn pairs(rows: Vec<Vec<String>>) -> HashMap<String, String> {
    let pair = |row: Vec<String>| Some((row.first()?.to_lowercase(), row.get(1)?.clone()));
    rows.into_iter().filter_map(pair).collect()
}
