//! Analysing a route's SQL against the server's schema, which is read as the analysis asks for it.

use std::collections::HashMap;

use super::server::Server;
use super::table::KeyType;
use crate::origin::Error;
use crate::origin::analysis::{self, Analysis, Catalog, ColumnType, Relation, RelationName, Statement, Stop};
use crate::origin::mysql::collation;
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

/// The inner error says what hides the statement's reads.
pub async fn analyse(
    server: &Server,
    statement: &Statement<'_>,
) -> Result<Result<(Analysis, Definitions), String>, Error> {
    let default_schema = server.database.address().database.clone().unwrap_or_default();
    let functions = schema::functions(&server.database, &default_schema).await?.into_iter().collect();
    let (mut catalog, mut definitions) =
        (Catalog { default_schema, functions, relations: HashMap::new() }, Definitions::new());
    loop {
        match analysis::analyse(statement, &catalog, &DIALECT) {
            Ok(analysis) => return Ok(Ok((analysis, definitions))),
            Err(Stop::LookUp(name)) => {
                let relation = look_up(server, &name, &mut definitions).await?;
                catalog.relations.insert(name, relation);
            }
            Err(Stop::Hidden(why)) => return Ok(Err(why)),
            Err(Stop::Unreadable(name)) => {
                let table = TableName::from(&name);
                return Ok(Err(match catalog.relations.get(&name) {
                    Some(Some(_)) => format!(
                        "the user may not see what the view {table} reads; run {}",
                        server.grant("SHOW VIEW", &table)
                    ),
                    _ => format!(
                        "{table} is missing, or the user may not read it; run {}",
                        server.grant("SELECT", &table)
                    ),
                }));
            }
        }
    }
}

async fn look_up(
    server: &Server,
    name: &RelationName,
    definitions: &mut Definitions,
) -> Result<Option<Relation>, Error> {
    let (database, table) = (&server.database, TableName::from(name));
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
