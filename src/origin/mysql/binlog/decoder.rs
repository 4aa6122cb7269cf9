//! Turns binlog events into a [`Batch`], and keeps the bookmark to resume from. It does no I/O.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use foldhash::HashMap;
use lru::LruCache;
use mysql_common::binlog::consts::{BinlogChecksumAlg, BinlogVersion};
use mysql_common::binlog::events::{
    BinlogEventFooter, EventData, FormatDescriptionEvent, GtidEvent, QueryEvent, RowsEventData,
    TableMapEvent, TransactionPayloadEvent,
};

use super::batch::{Batch, Bookmark, Commit, Place};
use super::event::{Event, HEADER, Kind};
use super::plan::Plan;
use super::rows;
use super::statement::{self, Statement};
use super::table::{Drops, Table};
use crate::fatal;
use crate::origin::Interruption;

/// Prepared XA transactions that are remembered. The commit of any other purges every route.
const PREPARED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A compressed transaction is one batch. Past this many keys, it purges their routes instead.
const MOST_KEYS_UNPACKED: usize = 64 << 10;

pub struct Decoder {
    /// By route.
    pub plans: Vec<Plan>,
    pub batch: Batch,
    pub bookmark: Bookmark,
    /// How many transactions without a GTID have begun.
    pub anonymous_transactions: u64,
    event_limit: usize,
    format: FormatDescriptionEvent<'static>,
    /// The tables of the current statement, by id. Those that concern no route have no map.
    maps: HashMap<u64, Option<TableMapEvent<'static>>>,
    next_file: Option<Place>,
    transaction: Transaction,
    /// The routes that each prepared XA transaction will change.
    prepared: LruCache<String, BTreeSet<usize>>,
}

struct Transaction {
    commit: Option<Commit>,
    committed_at: SystemTime,
    /// Statements do not end it.
    is_open: bool,
    touched: BTreeSet<usize>,
}

impl Transaction {
    fn new(commit: Option<Commit>, committed_at: SystemTime) -> Transaction {
        Transaction { commit, committed_at, is_open: false, touched: BTreeSet::new() }
    }
}

/// Why an event could not be used.
enum Trouble {
    /// The events after it can still be read.
    Unreadable,
    Gap(&'static str),
}

impl From<io::Error> for Trouble {
    fn from(_: io::Error) -> Trouble {
        Trouble::Unreadable
    }
}

impl Decoder {
    pub fn new(plans: Vec<Plan>, bookmark: Bookmark, event_limit: usize) -> Decoder {
        Decoder {
            plans,
            batch: Batch::default(),
            bookmark,
            anonymous_transactions: 0,
            event_limit,
            format: FormatDescriptionEvent::new(BinlogVersion::Version4),
            maps: HashMap::default(),
            next_file: None,
            transaction: Transaction::new(None, SystemTime::now()),
            prepared: LruCache::new(PREPARED),
        }
    }

    /// Returns the event's kind. After an error the decoder must not be used again.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Kind, Interruption> {
        let gap = |cause: &str| Interruption::Gap(cause.into());
        let event = Event::new(bytes).ok_or_else(|| gap("an event has no header"))?;
        // The library unwraps as it parses.
        match fatal::contain(|| self.decode(event)).ok_or_else(|| gap("an event could not be parsed"))? {
            Ok(()) => {}
            Err(Trouble::Unreadable) if event.is_whole() => self.redefine_all("an event could not be read"),
            Err(Trouble::Unreadable) => {
                self.redefine_all("a statement or compressed transaction is too large to read")
            }
            Err(Trouble::Gap(cause)) => return Err(gap(cause)),
        }
        Ok(event.kind())
    }

    fn decode(&mut self, event: Event<'_>) -> Result<(), Trouble> {
        match event.kind() {
            Kind::TableMap => self.map_table(event)?,
            Kind::Rows | Kind::CompressedRows => self.rows(event)?,
            Kind::MariaDbGtid => {
                let start = Place {
                    offset: event.end().saturating_sub(event.size() as u64),
                    ..self.bookmark.place.clone()
                };
                self.begin(Commit::After(start), end_of_second(event));
                // It stands for BEGIN, unless the flags after its two numbers say that one statement follows.
                self.transaction.is_open = event.body().get(12).is_none_or(|flags| flags & 1 == 0);
            }
            Kind::Marker => self.bookmark.place.offset = self.bookmark.place.offset.max(event.end()),
            Kind::Heartbeat | Kind::Annotation => {}
            Kind::Other => self.decode_whole(event)?,
        }
        Ok(())
    }

    fn decode_whole(&mut self, event: Event<'_>) -> Result<(), Trouble> {
        let parsed = event.parse(&self.format)?;
        match parsed.read_data()?.ok_or(Trouble::Unreadable)? {
            EventData::GtidEvent(gtid) => {
                self.begin(Commit::Gtid(gtid_text(&gtid)), commit_time(&gtid, event))
            }
            EventData::AnonymousGtidEvent(gtid) => {
                self.anonymous_transactions += 1;
                self.begin(Commit::Anonymous(self.anonymous_transactions), commit_time(&gtid.0, event));
            }
            EventData::QueryEvent(query) => {
                self.statement(&query);
                if !self.transaction.is_open {
                    self.end(event)?;
                }
            }
            EventData::ExecuteLoadQueryEvent(_) => self.purge_all(statement::LOGGED_AS_TEXT),
            EventData::XidEvent(_) | EventData::XaPrepareLogEvent(_) => self.end(event)?,
            EventData::TransactionPayloadEvent(payload) => {
                self.unpack(&payload)?;
                self.end(event)?;
            }
            EventData::RotateEvent(next) => {
                self.next_file = Some(Place { file: next.name().into(), offset: next.position() });
            }
            EventData::FormatDescriptionEvent(format) => {
                self.format = format.into_owned();
                self.enter_file((event.server_id(), event.seconds()))?;
            }
            _ => return Err(Trouble::Unreadable),
        }
        Ok(())
    }

    /// Decodes the events of a compressed transaction one by one. They have no checksums.
    fn unpack(&mut self, payload: &TransactionPayloadEvent<'_>) -> Result<(), Trouble> {
        let no_checksum = BinlogEventFooter::new(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_OFF);
        let inner_format = self.format.clone().with_footer(no_checksum);
        let outer_format = std::mem::replace(&mut self.format, inner_format);
        let mut decode_each = || {
            let mut contents = payload.decompressed()?;
            while contents.has_data_left()? {
                let mut bytes = vec![0; HEADER];
                contents.read_exact(&mut bytes)?;
                let size = Event::new(&bytes).and_then(|header| header.size().checked_sub(HEADER));
                let mut body = contents.by_ref().take(size.ok_or(Trouble::Unreadable)? as u64);
                body.by_ref().take(self.event_limit as u64).read_to_end(&mut bytes)?;
                io::copy(&mut body, &mut io::sink())?;
                self.decode(Event::new(&bytes).ok_or(Trouble::Unreadable)?)?;
                if self.batch.size() > MOST_KEYS_UNPACKED {
                    self.batch.coarsen("a compressed transaction changed very many rows");
                }
            }
            Ok(())
        };
        let decoded = decode_each();
        self.format = outer_format;
        decoded
    }

    fn enter_file(&mut self, stamp: (u32, u32)) -> Result<(), Trouble> {
        match (self.next_file.take(), self.bookmark.file_stamp.replace(stamp)) {
            (Some(next), _) => self.bookmark.place = next,
            (None, Some(known)) if known != stamp => {
                return Err(Trouble::Gap("the binlog is not the one that it was"));
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn begin(&mut self, commit: Commit, committed_at: SystemTime) {
        self.transaction = Transaction::new(Some(commit), committed_at);
    }

    fn end(&mut self, event: Event<'_>) -> Result<(), Trouble> {
        self.transaction.is_open = false;
        self.maps.clear();
        match event.end() {
            // It lies in a compressed transaction, whose own end counts.
            0 => {}
            end if end < self.bookmark.place.offset => {
                return Err(Trouble::Gap("a binlog file has passed 4 GiB, where its positions start again"));
            }
            end => self.bookmark.place.offset = end,
        }
        Ok(())
    }

    fn map_table(&mut self, event: Event<'_>) -> Result<(), Trouble> {
        let (id, mapped) = event.table_id().zip(event.mapped_table()).ok_or(Trouble::Unreadable)?;
        for route in 0..self.plans.len() {
            let mut tables = self.plans[route]
                .tables
                .iter_mut()
                .filter(|table| table.name.could_be(mapped.database, mapped.name));
            if tables.any(|table| {
                table.column_types.get_or_insert_with(|| mapped.column_types.into()) != mapped.column_types
            }) {
                self.redefine(route, "a table's columns changed");
            }
        }
        let mut sources = self.plans.iter().flat_map(Plan::sources);
        let is_source = sources.any(|source| source.could_be(mapped.database, mapped.name));
        self.maps.insert(id, is_source.then(|| mapped.parse(&self.format)).transpose()?);
        Ok(())
    }

    fn rows(&mut self, event: Event<'_>) -> Result<(), Trouble> {
        for route in 0..self.plans.len() {
            // Its new definition may let any table's changes cascade into it.
            if self.plans[route].is_outdated {
                self.purge(route, "rows changed before its table's new definition was known");
            }
        }
        let id = event.table_id().ok_or(Trouble::Unreadable)?;
        let map = self.maps.remove(&id).ok_or(Trouble::Unreadable)?;
        if let Some(map) = &map {
            self.rows_of_source(event, map);
        }
        if event.ends_statement() {
            self.maps.clear();
        } else {
            self.maps.insert(id, map);
        }
        Ok(())
    }

    fn rows_of_source(&mut self, event: Event<'_>, map: &TableMapEvent<'_>) {
        let parsed = event.parse(&self.format).ok();
        let rows = match parsed.as_ref().map(|parsed| parsed.read_data()) {
            Some(Ok(Some(EventData::RowsEvent(rows)))) => Some(rows),
            _ => None,
        };
        for route in 0..self.plans.len() {
            let mut is_touched = false;
            for table in &self.plans[route].tables {
                is_touched |= apply_rows(route, table, rows.as_ref(), map, event.is_whole(), &mut self.batch);
            }
            if is_touched {
                self.touch(route);
            }
        }
    }

    fn statement(&mut self, query: &QueryEvent<'_>) {
        let Some(sql) = statement::text(query) else {
            return self.redefine_all("a statement came in a character set other than UTF-8");
        };
        let database = query.schema();
        match Statement::of(&sql) {
            Statement::Begin => self.transaction.is_open = true,
            Statement::End => self.transaction.is_open = false,
            Statement::Harmless => {}
            Statement::Grant => self.redefine_each(Plan::is_incomplete, "privileges changed"),
            Statement::XaEnd(xid) => drop(self.prepared.put(xid.into(), self.transaction.touched.clone())),
            Statement::XaCommit(xid) => {
                let routes = self.prepared.pop(xid).unwrap_or_else(|| (0..self.plans.len()).collect());
                routes.into_iter().for_each(|route| self.purge(route, "an XA transaction committed"));
            }
            Statement::Write => self.purge_all(statement::LOGGED_AS_TEXT),
            Statement::Definition(text) => {
                let is_named =
                    |plan: &Plan| plan.sources().any(|source| statement::names(text, &database, source));
                // It may also have made what a route lacks.
                self.redefine_each(
                    |plan| is_named(plan) || plan.blindness.is_some(),
                    "DDL or TRUNCATE named its table",
                );
            }
            Statement::Unknown => self.redefine_all("a statement could not be proved harmless"),
        }
    }

    /// Notes that the current transaction has changed a route.
    fn touch(&mut self, route: usize) {
        let (transaction, batch) = (&mut self.transaction, &mut self.batch);
        transaction.touched.insert(route);
        batch.changes.made_at.get_or_insert(transaction.committed_at);
        if batch.commits.last() != transaction.commit.as_ref() {
            batch.commits.extend(transaction.commit.clone());
        }
    }

    fn purge(&mut self, route: usize, cause: &'static str) {
        self.touch(route);
        self.batch.changes.purge(route, cause);
    }

    fn purge_all(&mut self, cause: &'static str) {
        (0..self.plans.len()).for_each(|route| self.purge(route, cause));
    }

    fn redefine(&mut self, route: usize, cause: &'static str) {
        self.purge(route, cause);
        self.plans[route].is_outdated = true;
        self.batch.redefined.insert(route);
    }

    fn redefine_each(&mut self, is_affected: impl Fn(&Plan) -> bool, cause: &'static str) {
        for route in 0..self.plans.len() {
            if is_affected(&self.plans[route]) {
                self.redefine(route, cause);
            }
        }
    }

    fn redefine_all(&mut self, cause: &'static str) {
        self.redefine_each(|_| true, cause);
    }
}

/// Adds what an event drops of a route that reads `table`, and returns whether that is anything.
/// `rows` is `None` if they cannot be read.
fn apply_rows(
    route: usize,
    table: &Table,
    rows: Option<&RowsEventData<'_>>,
    map: &TableMapEvent<'_>,
    is_whole: bool,
    batch: &mut Batch,
) -> bool {
    let (database, name) = (map.database_name(), map.table_name());
    let mut parents = table.parents.iter().filter(|parent| parent.name.could_be(&database, &name));
    let cause = match rows {
        _ if parents.any(|parent| rows::cascades(rows, map, parent)) => {
            "a foreign key may have cascaded into"
        }
        _ if !table.name.could_be(&database, &name) => return false,
        None if is_whole => "the server compressed a change to",
        None => "a changed row is too large to read in",
        Some(rows) => {
            let columns = match &table.drops {
                Drops::Tied { columns, .. } => columns,
                Drops::Joined { column, .. } => std::slice::from_ref(column),
                Drops::Route(_) => &[],
            };
            let mut is_touched = false;
            let traced = rows::tied_values(rows, map, columns, &table.unread, |values| {
                is_touched = true;
                match &table.drops {
                    Drops::Tied { target, .. } => target.add(route, &values, &mut batch.changes),
                    Drops::Joined { lookup, .. } => batch.search(route, lookup, values),
                    Drops::Route(_) => {}
                }
            });
            match (traced, &table.drops) {
                (Err(rows::Untraceable), _) => "an event did not show the key of a change to",
                (Ok(()), Drops::Route(_)) if is_touched => "no key can be traced from a change to",
                (Ok(()), _) => return is_touched,
            }
        }
    };
    batch.changes.purge(route, format!("{cause} {}", table.name));
    true
}

fn gtid_text(gtid: &GtidEvent) -> String {
    let source = uuid::Uuid::from_bytes(gtid.sid());
    match gtid.tag() {
        Some(tag) => format!("{source}:{tag}:{}", gtid.gno()),
        None => format!("{source}:{}", gtid.gno()),
    }
}

fn commit_time(gtid: &GtidEvent, event: Event<'_>) -> SystemTime {
    match gtid.immediate_commit_timestamp() {
        0 => end_of_second(event),
        microseconds => UNIX_EPOCH + Duration::from_micros(microseconds),
    }
}

/// The latest that an event can have been made, since its header gives whole seconds.
fn end_of_second(event: Event<'_>) -> SystemTime {
    SystemTime::now().min(UNIX_EPOCH + Duration::from_secs(u64::from(event.seconds()) + 1))
}

#[cfg(test)]
mod tests;
