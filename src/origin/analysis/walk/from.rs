//! The FROM of a select: its joins, and the tables, views and subqueries that they join.

use std::ops::Range;

use sqlparser::ast::{Ident, JoinConstraint, JoinOperator, TableAlias, TableFactor, TableWithJoins};

use super::condition::Operand;
use super::{Names, Result, Walker, parts, unproved};
use crate::origin::analysis::catalog::{Column, Relation, RelationName, Stop};
use crate::origin::analysis::graph::{Node, Occurrence};
use crate::origin::analysis::scope::{self, Binding, Field, Output, Resolved};

/// A query that reads tables more often than this, counting each use of a view, is not followed.
const MOST_OCCURRENCES: usize = 256;
const DEEPEST_VIEW: usize = 16;

impl Walker<'_> {
    pub(super) fn joins(&mut self, joined: &TableWithJoins) -> Result<()> {
        use JoinOperator::*;
        let start = self.scope().bindings.len();
        self.factor(&joined.relation)?;
        for join in &joined.joins {
            let middle = self.scope().bindings.len();
            self.factor(&join.relation)?;
            let end = self.scope().bindings.len();
            let (constraint, restricted) = match &join.join_operator {
                Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (on, start..end),
                Left(on) | LeftOuter(on) => (on, middle..end),
                // With USING, its merged column would be the second table's.
                Right(on @ JoinConstraint::On(_)) | RightOuter(on @ JoinConstraint::On(_)) => {
                    (on, start..middle)
                }
                _ => return unproved("this kind of join"),
            };
            let shared: Vec<String> = match constraint {
                JoinConstraint::None => continue,
                JoinConstraint::On(condition) => {
                    self.scope().joining = Some(start..end);
                    self.condition(condition, &restricted)?;
                    self.scope().joining = None;
                    continue;
                }
                JoinConstraint::Using(names) => names.iter().flat_map(parts).map(|name| name.value).collect(),
                _ => return unproved("a NATURAL join"),
            };
            for name in shared {
                let (left, right) =
                    (self.first_called(&name, start..middle), self.first_called(&name, middle..end));
                let Some((left, right)) = left.zip(right) else {
                    return unproved("a USING of an unknown column");
                };
                self.read(&[&left.field.reads[..], &right.field.reads].concat());
                self.equate(&Operand::Column(left), &Operand::Column(right), &restricted);
            }
        }
        Ok(())
    }

    fn first_called(&self, name: &str, mut bindings: Range<usize>) -> Option<Resolved> {
        let scope = self.names.scopes.len() - 1;
        let field = |binding: usize| self.names.scopes[scope].bindings[binding].field(name).cloned();
        bindings.find_map(|binding| Some(Resolved { scope, binding, field: field(binding)? }))
    }

    fn factor(&mut self, factor: &TableFactor) -> Result<()> {
        let (mut binding, alias) = match factor {
            TableFactor::NestedJoin { table_with_joins, alias: None } => return self.joins(table_with_joins),
            TableFactor::Table { name, .. } if name.to_string().eq_ignore_ascii_case("DUAL") => return Ok(()),
            TableFactor::Table { name, alias, args: None, version: None, .. } => {
                (self.named(&parts(name))?, alias)
            }
            TableFactor::Derived { lateral, subquery, alias, .. } => {
                // Only a lateral one sees the tables beside it.
                let beside = if *lateral { Vec::new() } else { std::mem::take(&mut self.scope().bindings) };
                let output = self.query(subquery)?;
                self.scope().bindings.extend(beside);
                (
                    Binding { name: String::new(), schema: None, fields: renamed(output, alias.as_ref())? },
                    alias,
                )
            }
            _ => return unproved("this kind of table"),
        };
        if let Some(alias) = alias {
            (binding.name, binding.schema) = (alias.name.value.clone(), None);
        }
        self.scope().bindings.push(binding);
        Ok(())
    }

    /// A common table, a view or a table. Each use of it is walked anew.
    fn named(&mut self, name: &[Ident]) -> Result<Binding> {
        let relation = match name {
            [name] => {
                for number in (0..self.names.common_tables.len()).rev() {
                    if scope::is_same_table(
                        &self.names.common_tables[number].0.alias.name.value,
                        &name.value,
                    )? {
                        return Ok(Binding {
                            name: name.value.clone(),
                            schema: None,
                            fields: self.common_table(number)?,
                        });
                    }
                }
                RelationName { schema: self.names.schema.clone(), name: name.value.clone() }
            }
            [schema, name] => RelationName { schema: schema.value.clone(), name: name.value.clone() },
            _ => return unproved("a name of three parts"),
        };
        let fields = match self.catalog.look_up(&relation)? {
            _ if self.graph.occurrences.len() >= MOST_OCCURRENCES
                || self.names.view_depth >= DEEPEST_VIEW =>
            {
                return unproved("so many tables");
            }
            None | Some(Relation::View { definition: None, .. }) => {
                return Err(Stop::Unreadable(relation).into());
            }
            Some(Relation::View { definition: Some(definition), columns }) => {
                self.found.views.insert(relation.clone());
                let (schema, view_depth) = (relation.schema.clone(), self.names.view_depth + 1);
                let outer =
                    std::mem::replace(&mut self.names, Names { schema, view_depth, ..Names::default() });
                let output = self.text(definition)?;
                self.names = outer;
                with_names(output, columns.clone())?
            }
            Some(Relation::Table(columns)) => {
                let occurrence = self.graph.occurrences.len();
                self.graph.occurrences.push(Occurrence {
                    table: relation.clone(),
                    columns,
                    read: Default::default(),
                });
                let field = |(column, definition): (usize, &Column)| {
                    let node = Node { occurrence, column };
                    Field {
                        name: definition.name.clone(),
                        reads: vec![node],
                        source: Some(node),
                        targets: vec![node],
                    }
                };
                columns.iter().enumerate().map(field).collect()
            }
        };
        Ok(Binding { name: relation.name, schema: Some(relation.schema), fields })
    }

    /// Walks a common table with the names that could be seen where it was defined.
    fn common_table(&mut self, number: usize) -> Result<Vec<Field>> {
        let later_tables = self.names.common_tables.split_off(number);
        let (table, depth) = &later_tables[0];
        let later_scopes = self.names.scopes.split_off(*depth);
        let fields = renamed(self.query(&table.query)?, Some(&table.alias));
        self.names.scopes.extend(later_scopes);
        self.names.common_tables.extend(later_tables);
        fields
    }
}

/// The fields of a subquery under the column names of its alias, if that has any.
fn renamed(output: Output, alias: Option<&TableAlias>) -> Result<Vec<Field>> {
    match alias.filter(|alias| !alias.columns.is_empty()) {
        Some(alias) => {
            with_names(output, alias.columns.iter().map(|column| column.name.value.clone()).collect())
        }
        None => Ok(output.fields),
    }
}

fn with_names(output: Output, names: Vec<String>) -> Result<Vec<Field>> {
    if output.has_wildcard || names.len() != output.fields.len() {
        return unproved("new names for columns that cannot all be seen");
    }
    Ok(output.fields.into_iter().zip(names).map(|(field, name)| Field { name, ..field }).collect())
}
