//! Questions to the server: its settings, where its binlog ends, and whether a commit is visible.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::account::Account;
use super::batch::{Commit, Place};
use crate::origin::mysql::database::Database;
use crate::origin::mysql::fault::Failure;
use crate::origin::mysql::session::Variables;
use crate::origin::mysql::sql::TableName;
use crate::origin::{Error, Finding};

const PARSE_ERROR: u16 = 1064;
const NEEDS_PRIVILEGE: u16 = 1227;
/// Commits are nearly always visible at the first look, and otherwise within milliseconds.
const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// The server as it was at one moment.
pub struct Server {
    pub database: Arc<Database>,
    settings: Variables,
    pub account: Account,
    /// Where the binlog ended, and the databases that it takes and ignores.
    status: Vec<String>,
    /// It takes changes from another server. This is looked at only if it would not log them.
    replicates: bool,
}

impl Server {
    pub async fn examine(database: &Arc<Database>) -> Result<Server, Error> {
        let sql = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('version', 'log_bin', 'binlog_format', \
                   'binlog_row_image', 'read_only', 'log_slave_updates', 'log_replica_updates', 'wsrep_on', \
                   'gtid_slave_pos', 'binlog_order_commits', 'innodb_native_foreign_keys')";
        let settings = Variables::new(database.ask(sql, &[]).await?);
        let account = Account::of(database).await?;
        let mut server =
            Server { database: database.clone(), settings, account, status: Vec::new(), replicates: false };

        server.status = match server.ask_either("SHOW BINARY LOG STATUS", "SHOW MASTER STATUS").await {
            Err(failure) if failure.number == Some(NEEDS_PRIVILEGE) => return Err(server.needs_privileges()),
            status => status?.concat(),
        };
        if server.status.len() < 4 || !server.settings.is("log_bin", "ON") {
            return Err(Error::mistake(
                "watch needs the binlog, which is off; restart the server with --log-bin --binlog-format=ROW",
            ));
        }
        server.replicates = !server.logs_replicated_changes() && server.is_replicating().await?;
        Ok(server)
    }

    /// MySQL 8 has renamed some statements, and MySQL 9 rejects their old names.
    async fn ask_either(&self, new: &str, old: &str) -> Result<Vec<Vec<String>>, Failure> {
        if !self.is_mariadb() {
            match self.database.ask(new, &[]).await {
                Err(failure) if failure.number == Some(PARSE_ERROR) => {}
                rows => return rows,
            }
        }
        self.database.ask(old, &[]).await
    }

    async fn status(&self, pattern: &str) -> Result<Variables, Error> {
        Ok(Variables::new(self.database.ask(&format!("SHOW GLOBAL STATUS LIKE '{pattern}'"), &[]).await?))
    }

    async fn is_replicating(&self) -> Result<bool, Error> {
        if self.is_mariadb() {
            // SHOW SLAVE STATUS would need one more privilege there.
            return Ok(self.settings.is("wsrep_on", "ON")
                || !self.status("Slaves_running").await?.is("slaves_running", "0"));
        }
        Ok(self.settings.is("wsrep_on", "ON")
            || !self.ask_either("SHOW REPLICA STATUS", "SHOW SLAVE STATUS").await?.is_empty())
    }

    pub fn is_mariadb(&self) -> bool {
        self.settings.is_mariadb()
    }

    fn logs_replicated_changes(&self) -> bool {
        self.settings.is("log_replica_updates", "ON") || self.settings.is("log_slave_updates", "ON")
    }

    /// Whether rows that a foreign key changes have events of their own, as they do from MySQL 9.6.
    pub fn logs_cascades(&self) -> bool {
        self.settings.is("innodb_native_foreign_keys", "OFF")
    }

    /// Whether the binlog's filters let this table's changes in.
    pub fn logs(&self, table: &TableName) -> bool {
        let lists = |filter: &str| filter.split(',').any(|database| table.could_be(database, &table.table));
        (self.status[2].is_empty() || lists(&self.status[2])) && !lists(&self.status[3])
    }

    pub fn needs_privileges(&self) -> Error {
        let grant = self.account.grant("REPLICATION SLAVE, REPLICATION CLIENT", "*.*");
        Error::mistake(format!("the user may not read the binlog; run {grant}"))
    }

    /// Why rows may change here without an event, if so. `earlier` shows replication that has come and gone.
    pub fn blindness(&self, earlier: Option<&Server>) -> Option<String> {
        let applied = |server: &Server| server.settings.get("gtid_slave_pos").to_owned();
        let has_replicated = earlier.is_some_and(|earlier| applied(earlier) != applied(self));
        let is_replica = self.replicates || has_replicated || self.settings.is("read_only", "ON");
        let flag = if self.is_mariadb() { "--log-slave-updates" } else { "--log-replica-updates" };
        (is_replica && !self.logs_replicated_changes()).then(|| {
            format!(
                "the server is a replica or a Galera node, and does not log the changes that it is sent; \
                 restart it with {flag}"
            )
        })
    }

    /// Settings under which `watch` is right, but purges far more than it should.
    pub fn findings(&self) -> Vec<Finding> {
        let set = if self.is_mariadb() { "SET GLOBAL" } else { "SET PERSIST" };
        let mut findings = Vec::new();
        if !self.settings.is("binlog_format", "ROW") {
            findings.push(Finding::Error(format!(
                "writes are logged as statements, so a write to any table purges every watched route; \
                 run {set} binlog_format = 'ROW', and keep that in the server's configuration"
            )));
        }
        if self.settings.is("binlog_row_image", "MINIMAL") {
            findings.push(Finding::Warning(format!(
                "the binlog holds only primary keys, so a route with another key is purged at each write; \
                 run {set} binlog_row_image = 'FULL'"
            )));
        }
        findings
    }

    /// A recent place before which every transaction is visible, except for those without a GTID on MySQL.
    pub async fn last_commit(&self) -> Result<Place, Error> {
        let place = |file: &str, offset: &str| Place {
            file: file.into(),
            offset: offset.parse().unwrap_or_default(),
        };
        if self.is_mariadb() {
            let status =
                Variables::new(self.database.ask("SHOW STATUS LIKE 'binlog_snapshot_%'", &[]).await?);
            return Ok(place(status.get("binlog_snapshot_file"), status.get("binlog_snapshot_position")));
        }
        // A transaction owns its GTID from when it is logged until it is visible.
        let committing = self.owned_gtids().await?;
        let mut waiting = self.start_waiting();
        while !committing.is_empty() && !self.owned_gtids().await?.is_disjoint(&committing) {
            waiting.look_again()?;
            sleep_until(waiting.next_look()).await;
        }
        Ok(place(&self.status[0], &self.status[1]))
    }

    /// Whether readers see these commits. `anonymous_read` counts the transactions without a GTID
    /// that have been read from the binlog so far.
    pub async fn are_visible(&self, commits: &[Commit], anonymous_read: u64) -> Result<bool, Error> {
        let (mut gtids, mut last_anonymous, mut last_start) = (Vec::new(), None, None);
        for commit in commits {
            match commit {
                Commit::Gtid(gtid) => gtids.push(gtid.as_str()),
                Commit::Anonymous(number) => last_anonymous = Some(number),
                Commit::After(start) => last_start = Some(start),
            }
        }
        let sql = "SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed)";
        if !gtids.is_empty() && self.database.ask(sql, &[&gtids.join(",")]).await? != [["1"]] {
            return Ok(false);
        }
        if let Some(number) = last_anonymous {
            // The server counts the transactions that are logged but not yet committed, and it commits
            // in the binlog's order. If this one were among them, so would be every later one that we
            // have read. Unlike a locking read, asking holds up no writer.
            let later =
                if self.settings.is("binlog_order_commits", "ON") { anonymous_read - number } else { 0 };
            let name = "ongoing_anonymous_transaction_count";
            if !self.status(name).await?.get(name).parse().is_ok_and(|committing: u64| committing <= later) {
                return Ok(false);
            }
        }
        match last_start {
            Some(start) => Ok(self.last_commit().await?.is_after(start)),
            None => Ok(true),
        }
    }

    async fn owned_gtids(&self) -> Result<HashSet<String>, Error> {
        // Each is written as `number#thread`, after its source.
        let owned = self.database.ask("SELECT @@GLOBAL.gtid_owned", &[]).await?.concat().concat();
        Ok(owned.split([':', ',']).filter(|part| part.contains('#')).map(String::from).collect())
    }

    pub fn start_waiting(&self) -> Waiting {
        Waiting { since: Instant::now(), next_look: Instant::now(), limit: self.database.timeout() }
    }
}

/// The pace of looks at a commit that is not visible yet, for at most the backend's timeout.
pub struct Waiting {
    since: Instant,
    next_look: Instant,
    limit: Duration,
}

impl Waiting {
    pub fn so_far(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn next_look(&self) -> Instant {
        self.next_look
    }

    /// Schedules the next look, unless the wait has been too long.
    pub fn look_again(&mut self) -> Result<(), Error> {
        if self.so_far() > self.limit {
            let limit = humantime::format_duration(self.limit);
            return Err(Error::outage(format!(
                "a commit in the binlog is still not visible after {limit}; it may be waiting for a semi-synchronous \
                 replica, or, without gtid_mode=ON, be hidden by a long replicated transaction"
            )));
        }
        self.next_look = Instant::now() + (self.so_far() / 4).clamp(FIRST_POLL, SLOWEST_POLL);
        Ok(())
    }
}
