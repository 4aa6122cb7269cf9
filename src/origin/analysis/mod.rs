//! What a query reads, and which keys a changed row can affect. SQL and schema go in, and dependencies
//! come out: there is no I/O here, and what differs between databases is in a [`Dialect`].
//!
//! ```text
//! SQL ── walk ──> a graph of the equalities that restrict each table ── graph ──> dependencies
//!     └─ scan, for SQL that the walk cannot follow ──> every table that it names, each purging the route
//! ```
//!
//! What must stay true: whatever is not proved reaches [`Reach::Everything`].

mod catalog;
mod graph;
mod scan;
mod scope;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeSet;

pub use self::catalog::{Catalog, Column, ColumnType, Dialect, Relation, RelationName, Stop};
pub use self::graph::{Dependency, Reach, Tie};
use self::walk::Unproved;
use crate::template::Template;

/// A route's SQL, with a `:name` for each capture of its key.
pub struct Statement<'a> {
    pub sql: &'a str,
    pub key: &'a Template,
    /// Only a row whose key columns read back as the key, byte for byte, counts. `table` routes see to that.
    pub has_exact_keys: bool,
}

#[derive(Debug)]
pub struct Analysis {
    /// One for each time that a table is read.
    pub dependencies: Vec<Dependency>,
    pub views: BTreeSet<RelationName>,
    /// Functions such as NOW, whose results change although no row does.
    pub volatile: BTreeSet<String>,
}

/// Call it again whenever it stops for a relation that is not in the catalog yet.
pub fn analyse(statement: &Statement<'_>, catalog: &Catalog, dialect: &Dialect) -> Result<Analysis, Stop> {
    let (dependencies, found) = match walk::walk(statement, catalog, dialect) {
        Ok((graph, found)) => (graph.dependencies(statement), found),
        Err(Unproved::Stop(stop)) => return Err(stop),
        Err(Unproved::Because(why)) => {
            let (tables, found) = scan::scan(statement.sql, catalog, dialect)?;
            let reach = Reach::Everything(format!("the analysis does not follow {why}"));
            let dependency = |table| Dependency { table, columns: None, reach: reach.clone() };
            (tables.into_iter().map(dependency).collect(), found)
        }
    };
    Ok(Analysis { dependencies, views: found.views, volatile: found.volatile })
}
