//! Analysing a route's SQL against the server's schema, which is read as the analysis asks for it.

use std::collections::HashMap;

use super::account::Account;
use super::table::KeyType;
use crate::origin::Error;
use crate::origin::analysis::{self, Analysis, Catalog, ColumnType, Relation, RelationName, Statement, Stop};
use crate::origin::mysql::collation;
use crate::origin::mysql::database::Database;
use crate::origin::mysql::dialect::DIALECT;
use crate::origin::mysql::schema::{self, Column, TableKind};
use crate::origin::mysql::sql::{TableName, same_name};

/// What the server says of a table that the analysis has looked at.
pub struct Definition {
    pub columns: Vec<Column>,
    pub engine: String,
    pub is_versioned: bool,
}

pub type Definitions = HashMap<RelationName, Definition>;

impl From<&RelationName> for TableName {
    fn from(relation: &RelationName) -> TableName {
        TableName { database: relation.schema.clone(), table: relation.name.clone() }
    }
}

/// Why a statement's reads are not known, with the fix.
pub enum Unknown {
    /// The statement hides them, although it may well load.
    Hidden(String),
    /// A table is not there for this user. A migration or a grant may be on its way.
    Missing(String),
}

pub async fn analyse(
    database: &Database,
    statement: &Statement<'_>,
) -> Result<Result<(Analysis, Definitions), Unknown>, Error> {
    let default_schema = database.address().database.clone().unwrap_or_default();
    let functions = schema::functions(database, &default_schema).await?.into_iter().collect();
    let (mut catalog, mut definitions) =
        (Catalog { default_schema, functions, relations: HashMap::new() }, Definitions::new());
    loop {
        match analysis::analyse(statement, &catalog, &DIALECT) {
            Ok(analysis) => return Ok(Ok((analysis, definitions))),
            Err(Stop::LookUp(name)) => {
                let relation = look_up(database, &name, &mut definitions).await?;
                catalog.relations.insert(name, relation);
            }
            Err(Stop::Hidden(why)) => return Ok(Err(Unknown::Hidden(why))),
            Err(Stop::Unreadable(name)) => {
                let (table, account) = (TableName::from(&name), Account::of(database).await?);
                return Ok(Err(match catalog.relations.get(&name) {
                    Some(Some(_)) => Unknown::Hidden(format!(
                        "the user may not see what the view {table} reads; run {}",
                        account.grant("SHOW VIEW", &table)
                    )),
                    _ => Unknown::Missing(format!(
                        "{table} is missing, or the user may not read it; run {}",
                        account.grant("SELECT", &table)
                    )),
                }));
            }
        }
    }
}

async fn look_up(
    database: &Database,
    name: &RelationName,
    definitions: &mut Definitions,
) -> Result<Option<Relation>, Error> {
    let table = TableName::from(name);
    let Some(kind) = schema::kind(database, &table).await? else { return Ok(None) };
    let columns = schema::columns(database, &table).await?;
    let TableKind::Table { engine, is_versioned } = kind else {
        let definition = schema::view_definition(database, &table).await?;
        return Ok(Some(Relation::View {
            definition,
            columns: columns.into_iter().map(|column| column.name).collect(),
        }));
    };
    let indexes = schema::indexes(database, &table).await?;
    let column = |column: &Column| analysis::Column {
        name: column.name.clone(),
        kind: column_type(column),
        is_indexed: indexes.iter().any(|index| same_name(&index.columns[0], &column.name)),
    };
    let relation = Relation::Table(columns.iter().map(column).collect());
    definitions.insert(name.clone(), Definition { columns, engine, is_versioned });
    Ok(Some(relation))
}

fn column_type(column: &Column) -> ColumnType {
    match KeyType::of(column) {
        None => ColumnType::Other,
        Some(KeyType::Integer { .. }) => ColumnType::Integer,
        Some(_) if column.collation.is_empty() => ColumnType::Binary,
        Some(_) => ColumnType::Text {
            collation: column.collation.clone(),
            is_foldable: collation::foldable(&column.collation).is_some(),
        },
    }
}
