//! What the analysis is told of a database: its tables, views and functions, and its dialect.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use sqlparser::ast::Ident;
use sqlparser::tokenizer::Token;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelationName {
    pub schema: String,
    pub name: String,
}

impl fmt::Display for RelationName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

#[derive(Default)]
pub struct Catalog {
    /// Where a name without a schema is looked for.
    pub default_schema: String,
    /// The stored functions of that schema, in lower case.
    pub functions: BTreeSet<String>,
    /// What has been looked up so far. `None` means that the user can see nothing of that name.
    pub relations: HashMap<RelationName, Option<Relation>>,
}

pub enum Relation {
    Table(Vec<Column>),
    /// The definition is `None` if the user may not see it.
    View {
        definition: Option<String>,
        columns: Vec<String>,
    },
}

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// An index starts with it.
    pub is_indexed: bool,
}

/// A column's type, as far as it decides which values are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Integer,
    Binary,
    /// `is_foldable` if the spellings that the collation takes for equal can be told without the server.
    Text {
        collation: String,
        is_foldable: bool,
    },
    /// Its values cannot be matched with keys.
    Other,
}

pub struct Dialect {
    pub parser: &'static (dyn sqlparser::dialect::Dialect + Sync),
    /// In capitals, as the next list is.
    pub aggregates: &'static [&'static str],
    pub volatile_functions: &'static [&'static str],
    /// Names a token that the parser would take differently from the server.
    pub misread: fn(&Token) -> Option<&'static str>,
    /// Whether the text has a part that the server may run and the parser would not see.
    pub hides_text: fn(&str) -> bool,
}

/// Why there is no analysis.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop {
    /// The catalog must say what this is.
    LookUp(RelationName),
    /// The query reads what cannot be seen, for this reason.
    Hidden(String),
    /// The same, because the user may not read this relation, or its definition.
    Unreadable(RelationName),
}

/// What both ways of reading SQL find besides its tables.
#[derive(Default)]
pub(super) struct Found {
    pub views: BTreeSet<RelationName>,
    pub volatile: BTreeSet<String>,
}

impl Catalog {
    pub(super) fn look_up(&self, name: &RelationName) -> Result<Option<&Relation>, Stop> {
        self.relations.get(name).map(Option::as_ref).ok_or_else(|| Stop::LookUp(name.clone()))
    }
}

impl Found {
    /// Takes note of a call. Servers quote or qualify a stored function in a view's definition.
    pub fn call(&mut self, name: &[&Ident], catalog: &Catalog, dialect: &Dialect) -> Result<(), Stop> {
        match name {
            [plain]
                if plain.quote_style.is_none()
                    && !catalog.functions.contains(&plain.value.to_lowercase()) =>
            {
                let name = plain.value.to_uppercase();
                self.volatile.extend(dialect.volatile_functions.contains(&&*name).then_some(name));
                Ok(())
            }
            _ => Err(Stop::Hidden(format!(
                "it calls the stored function {}, which may read any table; write its SQL in the query, or remove watch",
                itertools::join(name.iter().map(|part| &part.value), ".")
            ))),
        }
    }
}
