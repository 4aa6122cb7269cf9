//! What the feed must know of a watched table: where its key lies in a row, and which other tables
//! can change it without an event of its own.

use itertools::Itertools;

use super::Watched;
use super::rows::{KeyColumn, KeyType};
use super::server::Server;
use crate::origin::mysql::sql::{Token, Tokens, quote, same_name};
use crate::origin::mysql::{TableName, schema};
use crate::origin::{Error, Finding};
use crate::template::Template;

/// Bounds the walk up a chain of foreign keys. InnoDB cascades 15 levels at most.
const MAX_PARENTS: usize = 256;

pub struct Table {
    pub name: TableName,
    pub key: Template,
    /// In the order of the key's captures. Without them, every change purges the route.
    pub key_columns: Option<Vec<KeyColumn>>,
    /// How many columns its events had, to notice an `ALTER` that was not logged.
    pub width: Option<u64>,
    pub parents: Vec<Parent>,
    /// Tables with a trigger that mentions this one, and views of it. A write to them that is
    /// logged as a statement does not name this table.
    pub writers: Vec<TableName>,
    /// An error among these means that changes will not be seen.
    pub findings: Vec<Finding>,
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

struct Column {
    name: String,
    position: usize,
    key_type: Option<KeyType>,
}

impl Table {
    pub async fn learn(server: &Server, watched: &Watched) -> Result<Table, Error> {
        let database = &server.database;
        let name = TableName::parse(&watched.table, database.address().database.as_deref())
            .map_err(Error::mistake)?;
        let (route, mut findings) = (&watched.route, Vec::new());
        if schema::is_view(database, &name).await? {
            findings.push(Finding::Error(format!(
                "route {route} watches {name}, a view, which has no changes of its own; name its table, or remove watch"
            )));
        } else if !server.logs(&name) {
            findings.push(Finding::Error(format!(
                "route {route} watches {name}, which the binlog leaves out; \
                 restart the server without that --binlog-do-db or --binlog-ignore-db"
            )));
        }

        let columns = columns(server, &name).await?;
        let mut key_columns = Vec::new();
        for field in watched.key.fields() {
            // A missing table or column is for the route's own check to report.
            match columns.iter().find(|column| same_name(&column.name, &field.name)) {
                Some(&Column { position, key_type: Some(key_type), .. }) => {
                    key_columns.push(KeyColumn { position, key_type });
                }
                Some(column) => findings.push(Finding::Warning(format!(
                    "every change to {name} purges route {route}, because the binlog does not spell {} as a key does; \
                     use a key column that is an integer, text or VARBINARY, and not generated",
                    quote(&column.name)
                ))),
                None => {}
            }
        }
        let mut table = Table {
            key: watched.key.clone(),
            key_columns: (key_columns.len() == watched.key.fields().len()).then_some(key_columns),
            width: None,
            parents: Vec::new(),
            writers: writers(server, &name).await?,
            name,
            findings,
        };
        if !columns.is_empty() {
            table.find_parents(server).await?;
        }
        Ok(table)
    }

    pub fn is_followed(&self) -> bool {
        !self.findings.iter().any(|finding| matches!(finding, Finding::Error(_)))
    }

    /// The tables that a statement must name in order to change this one.
    pub fn sources(&self) -> impl Iterator<Item = &TableName> {
        [&self.name].into_iter().chain(self.parents.iter().map(|parent| &parent.name)).chain(&self.writers)
    }

    async fn find_parents(&mut self, server: &Server) -> Result<(), Error> {
        let mut children = vec![self.name.clone()];
        let mut next = 0;
        while let Some(child) = children.get(next).filter(|_| next < MAX_PARENTS).cloned() {
            next += 1;
            let Some(definition) = schema::definition(&server.database, &child).await? else {
                if !server.logs_cascades() {
                    self.findings.push(Finding::Warning(format!(
                        "foreign keys that cascade into {child} cannot be seen, and so are not followed; \
                         GRANT SELECT ON {child} to the backend's user"
                    )));
                }
                continue;
            };
            for key in cascading_keys(&definition, &child.database) {
                let columns = columns(server, &key.parent).await?;
                let position =
                    |name: &String| Some(columns.iter().find(|c| same_name(&c.name, name))?.position);
                // Where cascades have row events, a parent matters only to statements that name it.
                let hidden = !server.logs_cascades();
                self.parents.push(Parent {
                    name: key.parent.clone(),
                    on_delete: key.on_delete && hidden,
                    on_update: key.on_update && hidden,
                    referenced: key.referenced.iter().map(position).collect(),
                });
                if !children.contains(&key.parent) {
                    children.push(key.parent);
                }
            }
        }
        Ok(())
    }
}

/// Events name no columns by default, so positions come from the schema.
async fn columns(server: &Server, table: &TableName) -> Result<Vec<Column>, Error> {
    let sql = "SELECT COLUMN_NAME, ORDINAL_POSITION, DATA_TYPE, COLUMN_TYPE, CHARACTER_SET_NAME, \
               CHARACTER_OCTET_LENGTH, GENERATION_EXPRESSION FROM information_schema.COLUMNS \
               WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?";
    let column = |row: Vec<String>| {
        let (name, position, data_type, full_type, charset, len, generated) =
            row.into_iter().collect_tuple()?;
        let integer = |bits| Some(KeyType::Integer { bits, signed: !full_type.contains("unsigned") });
        let key_type = match &*data_type {
            // It can change without being in the event.
            _ if !generated.is_empty() => None,
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "binary" => len.parse().ok().map(KeyType::Padded),
            "varbinary" | "tinyblob" | "blob" => Some(KeyType::Bytes),
            "char" | "varchar" | "tinytext" | "text" => match &*charset {
                "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Some(KeyType::Bytes),
                _ => charset.starts_with("latin").then_some(KeyType::Latin),
            },
            _ => None,
        };
        Some(Column { name, position: position.parse::<usize>().ok()?.checked_sub(1)?, key_type })
    };
    Ok(server
        .database
        .ask(sql, &[&table.database, &table.table])
        .await?
        .into_iter()
        .filter_map(column)
        .collect())
}

/// The server shows triggers and views only to a user with TRIGGER and SHOW VIEW.
async fn writers(server: &Server, table: &TableName) -> Result<Vec<TableName>, Error> {
    let sql = "SELECT EVENT_OBJECT_SCHEMA, EVENT_OBJECT_TABLE, ACTION_STATEMENT FROM information_schema.TRIGGERS \
               WHERE TRIGGER_SCHEMA = ?";
    let mut rows = server.database.ask(sql, &[&table.database]).await?;
    let sql = "SELECT TABLE_SCHEMA, TABLE_NAME, VIEW_DEFINITION FROM information_schema.VIEWS WHERE TABLE_SCHEMA = ?";
    rows.extend(server.database.ask(sql, &[&table.database]).await?);
    let writer = |row: Vec<String>| {
        let (database, name, body) = row.into_iter().collect_tuple()?;
        super::statement::names(&body, &database, table).then_some(TableName { database, table: name })
    };
    Ok(rows.into_iter().filter_map(writer).collect())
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
