//! Turns binlog events into [`Changes`], and keeps the position to resume from. It does no I/O.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lru::LruCache;
use mysql_async::binlog::events::{Event, EventData, GtidEvent, RowsEventData, TableMapEvent};

use super::changes::Changes;
use super::link::{Broken, Link};
use super::rows;
use super::server::{Commit, Position};
use super::statement::{self, Statement};
use super::table::Table;

/// Prepared XA transactions that are remembered. The commit of any other purges every route.
const PREPARED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Event types that the driver does not decode.
const HEARTBEAT_V2: u8 = 41;
const MARIADB_ANNOTATE_ROWS: u8 = 160;
const MARIADB_CHECKPOINT: u8 = 161;
const MARIADB_GTID: u8 = 162;
const MARIADB_GTID_LIST: u8 = 163;
const MARIADB_START_ENCRYPTION: u8 = 164;
const MARIADB_FIRST_COMPRESSED_ROWS: u8 = 166;
const MARIADB_LAST_COMPRESSED_ROWS: u8 = 171;

pub struct Decoder {
    pub tables: Vec<Table>,
    pub changes: Changes,
    /// Always between transactions: rows cannot be read without the table map before them.
    pub position: Position,
    /// The server and the second that made the current file. After a failover or a reset, another
    /// file can have the same name.
    file_stamp: Option<(u32, u32)>,
    next_file: Option<Position>,
    transaction: Transaction,
    /// The routes that each prepared XA transaction will change.
    prepared: LruCache<String, BTreeSet<usize>>,
}

struct Transaction {
    commit: Commit,
    committed_at: SystemTime,
    /// Statements do not end it.
    open: bool,
    /// Where a compressed transaction ends, while its contents are being read.
    compressed_until: Option<u32>,
    touched: BTreeSet<usize>,
}

impl Transaction {
    fn new(commit: Commit, committed_at: SystemTime) -> Transaction {
        Transaction { commit, committed_at, open: false, compressed_until: None, touched: BTreeSet::new() }
    }
}

impl Decoder {
    /// Starts by purging every route, since nothing says what changed before `position`.
    pub fn new(tables: Vec<Table>, position: Position) -> Decoder {
        let reason = "the feed does not know what changed before it connected";
        let purges = (0..tables.len()).map(|route| (route, reason)).collect();
        Decoder {
            tables,
            changes: Changes { purges, ..Changes::default() },
            position,
            file_stamp: None,
            next_file: None,
            transaction: Transaction::new(Commit::Anonymous, SystemTime::now()),
            prepared: LruCache::new(PREPARED),
        }
    }

    /// Forgets the transaction that a lost link cut short. It will be sent again.
    pub fn rewind(&mut self) {
        self.next_file = None;
        self.transaction.compressed_until = None;
    }

    pub fn read(&mut self, event: &Event, link: &Link) -> Result<(), Broken> {
        let header = event.header();
        // The contents of a compressed transaction have no positions, and end with its commit.
        if header.log_pos() != 0 && self.transaction.compressed_until.take().is_some() {
            self.redefine_all("a compressed transaction could not be unpacked");
        }
        let Ok(data) = event.read_data() else {
            self.redefine_all("an event could not be read");
            return Ok(());
        };
        match data {
            Some(EventData::RowsEvent(rows)) => match link.table_map(rows.table_id()) {
                Some(map) => self.rows(Some(&rows), map),
                None => self.purge_all("rows came without their table"),
            },
            Some(EventData::GtidEvent(gtid)) => {
                self.begin(Commit::Gtid(gtid_text(&gtid)), commit_time(&gtid, event))
            }
            Some(EventData::AnonymousGtidEvent(gtid)) => {
                self.begin(Commit::Anonymous, commit_time(&gtid.0, event))
            }
            Some(EventData::QueryEvent(query)) => self.statement(&query.query(), &query.schema(), event)?,
            Some(EventData::ExecuteLoadQueryEvent(load)) => {
                self.statement(&load.query(), &load.schema(), event)?
            }
            Some(EventData::XidEvent(_) | EventData::XaPrepareLogEvent(_)) => self.end(event)?,
            Some(EventData::TransactionPayloadEvent(_)) => {
                self.transaction.compressed_until = Some(header.log_pos())
            }
            Some(EventData::RotateEvent(next)) => {
                self.next_file = Some(Position { file: next.name().into(), offset: next.position() });
            }
            Some(EventData::FormatDescriptionEvent(_)) => {
                self.enter_file((header.server_id(), header.timestamp()))?
            }
            Some(
                EventData::TableMapEvent(_)
                | EventData::HeartbeatEvent
                | EventData::StopEvent
                | EventData::PreviousGtidsEvent(_)
                | EventData::RowsQueryEvent(_)
                | EventData::IgnorableEvent(_)
                | EventData::IntvarEvent(_)
                | EventData::RandEvent(_)
                | EventData::UserVarEvent(_)
                | EventData::BeginLoadQueryEvent(_)
                | EventData::AppendBlockEvent(_)
                | EventData::DeleteFileEvent(_)
                | EventData::TransactionContextEvent(_)
                | EventData::ViewChangeEvent(_),
            ) => {}
            Some(_) | None => self.undecoded(event, link),
        }
        Ok(())
    }

    fn undecoded(&mut self, event: &Event, link: &Link) {
        let (header, data) = (event.header(), event.data());
        match header.event_type_raw() {
            HEARTBEAT_V2
            | MARIADB_ANNOTATE_ROWS
            | MARIADB_CHECKPOINT
            | MARIADB_GTID_LIST
            | MARIADB_START_ENCRYPTION => {}
            MARIADB_GTID => {
                let offset = header.log_pos().saturating_sub(header.event_size()).into();
                self.begin(Commit::After(Position { offset, ..self.position.clone() }), end_of_second(event));
                // It stands for BEGIN, unless the flags after its two numbers say that one statement follows.
                self.transaction.open = data.get(12).is_none_or(|flags| flags & 1 == 0);
            }
            MARIADB_FIRST_COMPRESSED_ROWS..=MARIADB_LAST_COMPRESSED_ROWS => {
                let table_id = data.iter().take(6).rfold(0, |id, &byte| id << 8 | u64::from(byte));
                match link.table_map(table_id) {
                    Some(map) => self.rows(None, map),
                    None => self.purge_all("rows came without their table"),
                }
            }
            _ => self.redefine_all("an event of an unknown type came"),
        }
    }

    fn enter_file(&mut self, stamp: (u32, u32)) -> Result<(), Broken> {
        match (self.next_file.take(), self.file_stamp.replace(stamp)) {
            (Some(next), _) => self.position = next,
            (None, Some(known)) if known != stamp => {
                return Err(Broken::gap("the binlog is not the one that it was"));
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn begin(&mut self, commit: Commit, committed_at: SystemTime) {
        self.transaction = Transaction::new(commit, committed_at);
    }

    fn end(&mut self, event: &Event) -> Result<(), Broken> {
        let offset = self.transaction.compressed_until.take().unwrap_or(event.header().log_pos()).into();
        if offset < self.position.offset {
            return Err(Broken::gap("a binlog file has passed 4 GiB, where its positions start again"));
        }
        (self.position.offset, self.transaction.open) = (offset, false);
        Ok(())
    }

    /// `event` is `None` if its rows cannot be decoded.
    fn rows(&mut self, event: Option<&RowsEventData<'_>>, map: &TableMapEvent<'_>) {
        let (database, name) = (map.database_name(), map.table_name());
        for route in 0..self.tables.len() {
            let table = &mut self.tables[route];
            let mut parents = table.parents.iter().filter(|parent| parent.name.could_be(&database, &name));
            if parents.any(|parent| event.is_none_or(|event| rows::cascades(event, map, parent))) {
                self.purge(route, "a foreign key may have cascaded into its table");
            } else if !table.name.could_be(&database, &name) {
                continue;
            } else if *table.width.get_or_insert(map.columns_count()) != map.columns_count() {
                self.redefine(route, "its table's columns changed");
            } else if let (Some(event), Some(columns)) = (event, &table.key_columns) {
                match rows::keys(event, map, &table.key, columns, |key| self.changes.keys.push((route, key)))
                {
                    Ok(()) => self.touch(route),
                    Err(rows::Untraceable) => self.purge(route, "a change did not show its key"),
                }
            } else {
                self.purge(route, "a change could not be traced to its key");
            }
        }
    }

    fn statement(&mut self, sql: &str, database: &str, event: &Event) -> Result<(), Broken> {
        let named = |tables: &[Table], sql: &str| -> Vec<usize> {
            let names = |table: &Table| table.sources().any(|source| statement::names(sql, database, source));
            (0..tables.len()).filter(|&route| names(&tables[route])).collect()
        };
        match Statement::of(sql) {
            Statement::Begin => self.transaction.open = true,
            Statement::End => self.transaction.open = false,
            Statement::Harmless => {}
            Statement::XaEnd(xid) => drop(self.prepared.put(xid.into(), self.transaction.touched.clone())),
            Statement::XaCommit(xid) => {
                let routes = self.prepared.pop(xid).unwrap_or_else(|| (0..self.tables.len()).collect());
                routes.into_iter().for_each(|route| self.purge(route, "an XA transaction committed"));
            }
            Statement::Opaque => self.purge_all("a stored function was logged as a statement"),
            Statement::Write => {
                for route in named(&self.tables, sql) {
                    self.purge(route, "a write was logged as a statement");
                }
            }
            Statement::Creation(head) => {
                named(&self.tables, head)
                    .into_iter()
                    .for_each(|route| self.redefine(route, "its table was created"));
            }
            Statement::Definition => {
                named(&self.tables, sql)
                    .into_iter()
                    .for_each(|route| self.redefine(route, "DDL named its table"));
            }
        }
        if self.transaction.open { Ok(()) } else { self.end(event) }
    }

    /// Notes that the current transaction has changed a route.
    fn touch(&mut self, route: usize) {
        let (transaction, changes) = (&mut self.transaction, &mut self.changes);
        transaction.touched.insert(route);
        changes.since.get_or_insert(transaction.committed_at);
        if changes.commits.last() != Some(&transaction.commit) {
            changes.commits.push(transaction.commit.clone());
        }
    }

    fn purge(&mut self, route: usize, reason: &'static str) {
        self.touch(route);
        self.changes.purges.insert(route, reason);
    }

    fn redefine(&mut self, route: usize, reason: &'static str) {
        self.purge(route, reason);
        self.changes.redefined.insert(route);
    }

    fn purge_all(&mut self, reason: &'static str) {
        (0..self.tables.len()).for_each(|route| self.purge(route, reason));
    }

    fn redefine_all(&mut self, reason: &'static str) {
        (0..self.tables.len()).for_each(|route| self.redefine(route, reason));
    }
}

fn gtid_text(gtid: &GtidEvent) -> String {
    let source = uuid::Uuid::from_bytes(gtid.sid());
    match gtid.tag() {
        Some(tag) => format!("{source}:{tag}:{}", gtid.gno()),
        None => format!("{source}:{}", gtid.gno()),
    }
}

fn commit_time(gtid: &GtidEvent, event: &Event) -> SystemTime {
    match gtid.immediate_commit_timestamp() {
        0 => end_of_second(event),
        microseconds => UNIX_EPOCH + Duration::from_micros(microseconds),
    }
}

/// The latest that an event can have been made, since its header gives whole seconds.
fn end_of_second(event: &Event) -> SystemTime {
    SystemTime::now().min(UNIX_EPOCH + Duration::from_secs(u64::from(event.header().timestamp()) + 1))
}
