//! What the feed must know of a watched table: where its key lies in a row, and which other tables
//! can change it without an event of its own.

use super::server::Server;
use crate::origin::Error;
use crate::origin::mysql::cell::Kind;
use crate::origin::mysql::schema::{self, Column};
use crate::origin::mysql::sql::{TableName, Token, Tokens, quote};
use crate::template::Template;

/// Bounds the walk up a chain of foreign keys. InnoDB cascades 15 levels at most.
const MAX_PARENTS: usize = 256;
/// A table of these engines shows rows that are kept, and changed, somewhere else.
const BORROWING_ENGINES: [&str; 5] = ["MRG_MYISAM", "FEDERATED", "SPIDER", "CONNECT", "PERFORMANCE_SCHEMA"];

/// A `table` route with `watch`.
#[derive(Clone)]
pub struct Watched {
    pub route: String,
    pub key: Template,
    pub table: TableName,
}

pub struct Table {
    pub name: TableName,
    pub key: Template,
    /// In the order of the key's captures. Without them, every change purges the route.
    pub key_columns: Option<Vec<KeyColumn>>,
    /// The types that its first event had, to notice an `ALTER` that was not logged.
    pub column_types: Option<Vec<u8>>,
    pub parents: Vec<Parent>,
    /// Its definition may have changed since this was learned.
    pub is_outdated: bool,
    /// Why some of its changes would not be seen, if so.
    pub blindness: Option<String>,
    pub warning: Option<String>,
}

#[derive(Clone, Copy)]
pub struct KeyColumn {
    pub position: usize,
    pub key_type: KeyType,
}

/// How a key column's value appears in an event.
#[derive(Clone, Copy)]
pub enum KeyType {
    /// Only its low bytes count: the parser gets the sign wrong for MEDIUMINT, and wherever the event
    /// does not state it.
    Integer { bytes: usize, kind: Kind },
    /// UTF-8 text, or binary data.
    Bytes,
    /// BINARY(n), which loses its trailing zeros.
    Padded(usize),
    /// Text that is not converted, so that only its ASCII reads the same.
    Latin,
}

/// A table whose changes cascade into the watched one, perhaps through others.
pub struct Parent {
    pub name: TableName,
    pub on_delete: bool,
    pub on_update: bool,
    /// The positions of the columns whose update cascades, if they are known.
    pub referenced: Option<Vec<usize>>,
}

#[derive(Debug, PartialEq, Eq)]
struct ForeignKey {
    parent: TableName,
    referenced: Vec<String>,
    on_delete: bool,
    on_update: bool,
}

impl KeyType {
    fn of(column: &Column) -> Option<KeyType> {
        let kind = if column.full_type.contains("unsigned") { Kind::Unsigned } else { Kind::Signed };
        let integer = |bytes| Some(KeyType::Integer { bytes, kind });
        match &*column.data_type {
            // The first can change without being in the event, and the second is there in another form.
            _ if column.is_generated || column.full_type.contains("COMPRESSED") => None,
            "tinyint" => integer(1),
            "smallint" => integer(2),
            "mediumint" => integer(3),
            "int" => integer(4),
            "bigint" => integer(8),
            "binary" => column.octets.map(KeyType::Padded),
            "varbinary" | "tinyblob" | "blob" => Some(KeyType::Bytes),
            "char" | "varchar" | "tinytext" | "text" => match &*column.charset {
                "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Some(KeyType::Bytes),
                charset => charset.starts_with("latin").then_some(KeyType::Latin),
            },
            _ => None,
        }
    }
}

impl Table {
    /// A table of which only the columns are known.
    pub fn new(watched: &Watched, columns: &[Column]) -> Table {
        let Watched { route, key, table: name } = watched;
        let found: Option<Vec<_>> =
            key.fields().iter().map(|field| schema::find(columns, &field.name)).collect();
        let key_column =
            |column: &&Column| Some(KeyColumn { position: column.position, key_type: KeyType::of(column)? });
        let untraceable = found.iter().flatten().find(|column| KeyType::of(column).is_none());
        Table {
            name: name.clone(),
            key: key.clone(),
            key_columns: found.as_ref().and_then(|found| found.iter().map(key_column).collect()),
            column_types: None,
            parents: Vec::new(),
            is_outdated: false,
            blindness: found.is_none().then(|| format!("{name} or its key column is missing, or the user may not read it")),
            warning: untraceable.map(|column| {
                format!(
                    "every change to {name} purges route {route}, because the binlog does not spell {} as a key does; \
                     use a key column that is an integer, text or VARBINARY, and not generated or compressed",
                    quote(&column.name)
                )
            }),
        }
    }

    pub async fn learn(server: &Server, watched: &Watched) -> Result<Table, Error> {
        let name = &watched.table;
        let mut table = Table::new(watched, &schema::columns(&server.database, name).await?);
        match schema::engine(&server.database, name).await?.as_deref() {
            Some(schema::VIEW) => {
                table.blindness = Some(format!(
                    "{name} is a view, which has no changes of its own; name its table, or remove watch"
                ));
            }
            Some(engine) if BORROWING_ENGINES.contains(&engine) => {
                table.blindness =
                    Some(format!("{name} is a {engine} table, whose rows change elsewhere; remove watch"));
            }
            _ if table.blindness.is_none() => table.find_parents(server).await?,
            _ => {}
        }
        let unlogged = table.sources().find(|source| !server.logs(source)).cloned();
        if let Some(unlogged) = unlogged {
            let fix = "restart the server without that --binlog-do-db or --binlog-ignore-db";
            table.blindness = Some(format!("the binlog leaves out {unlogged}; {fix}"));
        }
        Ok(table)
    }

    /// The tables whose changes can change this one.
    pub fn sources(&self) -> impl Iterator<Item = &TableName> {
        [&self.name].into_iter().chain(self.parents.iter().map(|parent| &parent.name))
    }

    async fn find_parents(&mut self, server: &Server) -> Result<(), Error> {
        if server.logs_cascades() {
            return Ok(());
        }
        let mut children = vec![self.name.clone()];
        let mut next = 0;
        while let Some(child) = children.get(next).filter(|_| next < MAX_PARENTS).cloned() {
            next += 1;
            let Some(definition) = schema::definition(&server.database, &child).await? else {
                let grant = server.grant_select(&child);
                self.blindness =
                    Some(format!("foreign keys that cascade into {child} cannot be seen; run {grant}"));
                continue;
            };
            for key in cascading_keys(&definition, &child.database) {
                let columns = schema::columns(&server.database, &key.parent).await?;
                self.parents.push(Parent {
                    name: key.parent.clone(),
                    on_delete: key.on_delete,
                    on_update: key.on_update,
                    referenced: key
                        .referenced
                        .iter()
                        .map(|name| Some(schema::find(&columns, name)?.position))
                        .collect(),
                });
                if !children.contains(&key.parent) {
                    children.push(key.parent);
                }
            }
        }
        Ok(())
    }
}

/// The foreign keys in a `SHOW CREATE TABLE` that change its rows.
fn cascading_keys(definition: &str, database: &str) -> Vec<ForeignKey> {
    let tokens: Vec<Token> = Tokens::new(definition).without_places().collect();
    let key = |clause: &[Token]| {
        let mut parts = clause.splitn(3, |token| matches!(token, Token::Symbol('(' | ')')));
        let names =
            |part: &[Token]| part.iter().filter_map(Token::name).map(String::from).collect::<Vec<_>>();
        let (mut parent, referenced) = (names(parts.next()?), names(parts.next()?));
        let rules = parts.next()?.split(|token| matches!(token, Token::Symbol(_))).next()?;
        let cascades =
            |event| rules.windows(2).any(|rule| rule[0].is(event) && rule[1].is_any(&["CASCADE", "SET"]));
        let parent =
            TableName { table: parent.pop()?, database: parent.pop().unwrap_or_else(|| database.into()) };
        Some(ForeignKey { parent, referenced, on_delete: cascades("DELETE"), on_update: cascades("UPDATE") })
    };
    let clauses = tokens.split(|token| token.is("REFERENCES")).skip(1);
    clauses.filter_map(key).filter(|key| key.on_delete || key.on_update).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_keys_that_change_rows_cascade() {
        let definition = "CREATE TABLE `t` (`references` int COMMENT 'REFERENCES x (y) ON DELETE CASCADE',
            CONSTRAINT `a` FOREIGN KEY (`a`) REFERENCES `plain` (`id`) ON DELETE RESTRICT,
            CONSTRAINT `b` FOREIGN KEY (`b`, `c`) REFERENCES `far`.`p` (`x`, `y`) ON UPDATE SET NULL,
            CONSTRAINT `d` FOREIGN KEY (`d`) REFERENCES `q` (`id`) ON DELETE CASCADE ON UPDATE NO ACTION)";
        let summary = |key: &ForeignKey| {
            format!("{} {:?} {} {}", key.parent, key.referenced, key.on_delete, key.on_update)
        };
        let keys: Vec<String> = cascading_keys(definition, "app").iter().map(summary).collect();
        assert_eq!(keys, [r#"`far`.`p` ["x", "y"] false true"#, r#"`app`.`q` ["id"] true false"#]);
    }
}
