//! From the equalities in a query to the keys that each table's rows can affect.
//!
//! An edge to a column says: a row of that table makes no difference to the result unless the column
//! equals the edge's source, which is a capture or a column of some row that does make one. Each edge
//! holds for any contents of the tables, so edges can be followed one after another.

use std::collections::{BTreeMap, BTreeSet};

use super::Statement;
use super::catalog::{Column, ColumnType, RelationName};
use crate::template::Kind;

/// A column of one occurrence of a table. A self-join has two occurrences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    pub occurrence: usize,
    pub column: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Capture(usize),
    Column(Node),
}

pub struct Occurrence<'a> {
    pub table: RelationName,
    pub columns: &'a [Column],
    pub read: BTreeSet<usize>,
}

#[derive(Default)]
pub struct Graph<'a> {
    pub occurrences: Vec<Occurrence<'a>>,
    pub edges: Vec<(Source, Node)>,
    /// Somewhere the query merges rows whose text is equal but spelt differently.
    pub merges_rows: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub table: RelationName,
    /// The columns that the query reads. `None` means any.
    pub columns: Option<BTreeSet<String>>,
    pub reach: Reach,
}

/// The keys that a changed row can affect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those whose captures equal these columns of the row. Other captures may be anything.
    Tied(Vec<Tie>),
    /// Those that are tied to the rows of `through` in which `on` equals the row's `column`.
    Joined { column: String, through: RelationName, on: String, ties: Vec<Tie> },
    /// All of them. The text says why, and what would help.
    Everything(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tie {
    pub capture: usize,
    pub column: String,
    /// Present if the two can be equal without being the same bytes.
    pub collation: Option<String>,
}

/// For each column and capture that must be equal, the collation under which they are.
type Ties = BTreeMap<(Node, usize), Option<String>>;

const NO_EQUALITY: &str = "no equality ties its rows to the key; one works as `column = :name` or `column = column`, \
                           in a WHERE or ON and not under OR, NOT, LIMIT or an aggregate";

impl Graph<'_> {
    pub fn column(&self, node: Node) -> &Column {
        &self.occurrences[node.occurrence].columns[node.column]
    }

    pub fn dependencies(&self, statement: &Statement<'_>) -> Vec<Dependency> {
        let ties = self.ties(statement);
        let dependency = |(number, occurrence): (usize, &Occurrence<'_>)| Dependency {
            table: occurrence.table.clone(),
            columns: Some(
                occurrence.read.iter().map(|&column| occurrence.columns[column].name.clone()).collect(),
            ),
            reach: self.reach(number, &ties, statement),
        };
        self.occurrences.iter().enumerate().map(dependency).collect()
    }

    /// Follows the edges from the captures as far as they lead.
    fn ties(&self, statement: &Statement<'_>) -> Ties {
        let mut ties = Ties::new();
        loop {
            let known = ties.len();
            for &(source, target) in &self.edges {
                let reached: Vec<_> = match source {
                    Source::Capture(capture) => self
                        .tie_to_capture(capture, target, statement)
                        .map(|tie| (capture, tie))
                        .into_iter()
                        .collect(),
                    Source::Column(from) if self.are_comparable(from, target) => {
                        let captures = ties.keys().filter(|(node, _)| *node == from);
                        captures
                            .filter_map(|&(_, capture)| Some((capture, self.collation_of(target).ok()?)))
                            .collect()
                    }
                    Source::Column(_) => Vec::new(),
                };
                for (capture, collation) in reached {
                    ties.entry((target, capture)).or_insert(collation);
                }
            }
            if ties.len() == known {
                return ties;
            }
        }
    }

    fn are_comparable(&self, a: Node, b: Node) -> bool {
        self.column(a).kind == self.column(b).kind && self.column(a).kind != ColumnType::Other
    }

    /// The collation under which a column's values are equal, or why they cannot be matched with keys.
    fn collation_of(&self, node: Node) -> Result<Option<String>, String> {
        let name = &self.column(node).name;
        match &self.column(node).kind {
            ColumnType::Integer | ColumnType::Binary => Ok(None),
            ColumnType::Text { collation, is_foldable: true } => Ok(Some(collation.clone())),
            ColumnType::Text { collation, .. } => Err(format!(
                "only the server knows which spellings of {name} are equal under {collation}; use a collation for no one language"
            )),
            ColumnType::Other => Err(format!(
                "{name} cannot be matched with a key; use a column that is an integer, text or binary, and not generated or compressed"
            )),
        }
    }

    fn tie_to_capture(
        &self,
        capture: usize,
        node: Node,
        statement: &Statement<'_>,
    ) -> Result<Option<String>, String> {
        let (field, column) = (&statement.key.fields()[capture], self.column(node));
        let (capture, name) = (&field.name, &column.name);
        match (field.kind, &column.kind) {
            (_, ColumnType::Text { .. }) if statement.has_exact_keys && !self.merges_rows => Ok(None),
            _ if statement.has_exact_keys => self.collation_of(node),
            // The server compares these as numbers, so that 1, 01 and 1x are all equal.
            (Kind::Text, ColumnType::Integer) => {
                Err(format!("{name} is an integer; write {{{capture}:int}} in the key"))
            }
            (Kind::Int, ColumnType::Text { .. } | ColumnType::Binary) => {
                Err(format!("{name} is not an integer; write {{{capture}}} in the key"))
            }
            _ => self.collation_of(node),
        }
    }

    /// One tie for each capture that has any in this occurrence, in the order of the captures.
    fn ties_of(&self, occurrence: usize, ties: &Ties) -> Vec<Tie> {
        let own = ties.iter().filter(|((node, _), _)| node.occurrence == occurrence);
        let tie = |(&(node, capture), collation): (&(Node, usize), &Option<String>)| {
            (capture, Tie { capture, column: self.column(node).name.clone(), collation: collation.clone() })
        };
        own.map(tie).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    fn reach(&self, occurrence: usize, ties: &Ties, statement: &Statement<'_>) -> Reach {
        let own = self.ties_of(occurrence, ties);
        if !own.is_empty() || statement.key.fields().is_empty() {
            return Reach::Tied(own);
        }
        let mut why = None;
        for &(source, target) in self.edges.iter().filter(|(_, target)| target.occurrence == occurrence) {
            let joined = match source {
                Source::Capture(capture) => Err(self.tie_to_capture(capture, target, statement).err()),
                Source::Column(from) => self.joined(from, target, ties),
            };
            match joined {
                Ok(reach) => return reach,
                Err(advice) => why = why.or(advice),
            }
        }
        Reach::Everything(why.unwrap_or_else(|| NO_EQUALITY.into()))
    }

    /// The reach of a table that is joined to one with ties. An error may say what stands in the way.
    fn joined(&self, from: Node, target: Node, ties: &Ties) -> Result<Reach, Option<String>> {
        let (through, on, column) =
            (&self.occurrences[from.occurrence].table, self.column(from), self.column(target));
        let ties = self.ties_of(from.occurrence, ties);
        if ties.is_empty() {
            let is_further = self.edges.iter().any(|&(source, to)| {
                to.occurrence == from.occurrence
                    && !matches!(source, Source::Column(back) if back.occurrence == target.occurrence)
            });
            Err(is_further.then(|| {
                format!("it is joined only to {through}, which has no column that equals a capture")
            }))
        } else if !self.are_comparable(from, target) {
            Err(Some(format!(
                "{} and {through}.{} are not both integers, both binary, or text of one collation",
                column.name, on.name
            )))
        } else if !on.is_indexed {
            Err(Some(format!(
                "finding its keys needs an index; run CREATE INDEX {0} ON {through} ({0})",
                on.name
            )))
        } else {
            Ok(Reach::Joined {
                column: column.name.clone(),
                through: through.clone(),
                on: on.name.clone(),
                ties,
            })
        }
    }
}
