//! `type = "mysql"`: rows of MySQL and MariaDB.
//!
//! A [`Database`] is one `[backend]`: its address and its connections. Each route reads through it
//! from a table, whose keys are batched and can be listed, or from a query. Both can be watched.

mod address;
mod binlog;
mod cell;
mod collation;
mod database;
mod dialect;
mod fault;
mod key;
mod learned;
mod pool;
mod query;
mod row_buffers;
mod schema;
mod session;
mod shape;
mod single;
mod sql;
mod table;

use std::sync::Arc;

use self::address::Address;
use self::binlog::{Binlog, Watched};
use self::database::Database;
#[cfg(test)]
pub(super) use self::dialect::DIALECT;
use self::query::Query;
use self::single::Rows;
use self::sql::TableName;
use self::table::{Select, Table};
use super::{BackendSetup, Feed, Origin, OriginType, RouteSetup, RouteSource};
use crate::document::values::{not_empty, one_of};
use crate::document::{self, Result};

pub(super) const TYPE: OriginType = OriginType {
    name: "mysql",
    backend_keys: &["url"],
    route_keys: &["table", "select", "query", "rows"],
    route_advice: "use `table` and `select`, or `query`",
    // A stock server takes 151 connections, and the application needs its share of them.
    max_loads: 8,
    read,
};

struct MySql {
    database: Arc<Database>,
    memory: usize,
    watched: Vec<Watched>,
}

fn read(section: &document::Table, backend: &BackendSetup) -> Result<Box<dyn Origin>> {
    let url = section.require("url", "mysql://user:password@host/database")?;
    let address = url.parse(|url| Address::parse(url, backend.folder)?.with_readable_files())?;
    let database = Database::new(address, backend.timeout, backend.max_loads);
    Ok(Box::new(MySql { database, memory: backend.memory, watched: Vec::new() }))
}

impl Origin for MySql {
    fn location(&self) -> String {
        let address = self.database.address();
        let time_zone = address.time_zone.as_ref().map(|zone| format!(" in time zone {zone}"));
        format!("mysql://{address}{}", time_zone.unwrap_or_default())
    }

    fn add_route(&mut self, section: &document::Table, route: &RouteSetup) -> Result<RouteSource> {
        match section.optional("query", not_empty)? {
            Some(sql) => self.add_query(section, route, &sql),
            None => self.add_table(section, route),
        }
    }

    fn feed(&self) -> Option<Arc<dyn Feed>> {
        let binlog = || Binlog::new(self.database.clone(), self.watched.clone(), self.memory);
        (!self.watched.is_empty()).then(|| Arc::new(binlog()) as _)
    }
}

impl MySql {
    fn add_query(&mut self, section: &document::Table, route: &RouteSetup, sql: &str) -> Result<RouteSource> {
        section.forbid(&["table", "select"], "this does not go with `query`; keep one or the other")?;
        let rows =
            section.optional("rows", |text| one_of(&[("one", Rows::One), ("all", Rows::All)], text))?;
        let rows = rows.unwrap_or(Rows::One);
        let query = Query::new(self.database.clone(), route, sql, rows);
        let query = query.map_err(|fix| section.problem_at("query", fix))?;
        if route.preload {
            return Err(
                section.problem_at("preload", "a query's keys cannot be listed; use `table`, or remove this")
            );
        }
        self.watched.extend(route.watch.then(|| Watched::new(route, sql.into(), false)));
        Ok(RouteSource::new(query, (sql, rows)))
    }

    fn add_table(&mut self, section: &document::Table, route: &RouteSetup) -> Result<RouteSource> {
        section.forbid(&["rows"], "this goes with `query`; a `table` route reads one row")?;
        let default_database = self.database.address().database.as_deref();
        let name =
            section.require("table", "users")?.parse(|name| TableName::parse(name, default_database))?;
        let columns = section.require("select", "password")?;
        let select =
            match columns.items().iter().map(|column| column.parse(not_empty)).collect::<Result<Vec<_>>>()? {
                names if names.is_empty() => return Err(columns.problem("name at least one column")),
                names if columns.is_list() => Select::Object(names),
                mut name => Select::One(name.remove(0)),
            };
        let table = Table::new(self.database.clone(), route, name.clone(), select.clone());
        let table = table.map_err(|fix| section.problem_at("table", fix))?;
        self.watched
            .extend(route.watch.then(|| Watched::new(route, table.sql(|name| format!(":{name}")), true)));
        Ok(RouteSource::new(table, (name, select)))
    }
}
