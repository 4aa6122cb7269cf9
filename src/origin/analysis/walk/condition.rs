//! The equalities in a WHERE or ON that give edges.

use std::ops::Range;

use sqlparser::ast::{BinaryOperator, Expr, InTarget, Value};

use super::{Result, Walker, column_name};
use crate::origin::analysis::graph::{Node, Source};
use crate::origin::analysis::scope::{self, Implied, Resolved};

/// One side of an equality.
pub enum Operand {
    Capture(usize),
    Column(Resolved),
    Other,
}

impl Operand {
    fn source(&self) -> Option<Source> {
        match self {
            Operand::Capture(capture) => Some(Source::Capture(*capture)),
            Operand::Column(column) => column.field.source.map(Source::Column),
            Operand::Other => None,
        }
    }
}

impl Walker<'_> {
    /// Reads a condition that a row must meet, which restricts these bindings of the current scope.
    pub(super) fn condition(&mut self, condition: &Expr, restricted: &Range<usize>) -> Result<()> {
        match condition {
            Expr::Nested(inner) => self.condition(inner, restricted)?,
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.condition(left, restricted)?;
                self.condition(right, restricted)?;
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                self.visit(condition)?;
                let (left, right) = (self.operand(left)?, self.operand(right)?);
                self.equate(&left, &right, restricted);
            }
            Expr::In { expr, target: InTarget::Subquery(subquery), negated: false, .. } => {
                self.visit(expr)?;
                let (operand, output) = (self.operand(expr)?, self.query(subquery)?);
                self.read_all(&output);
                if let [field] = &output.fields[..] {
                    self.connect(operand.source(), &field.targets);
                    self.restrict(field.source.map(Source::Column), &operand, restricted);
                }
            }
            Expr::Exists { subquery, negated: false } => {
                for implied in
                    self.query(subquery)?.implied.iter().filter(|it| restricted.contains(&it.binding))
                {
                    self.connect(Some(implied.source), &implied.targets);
                }
            }
            _ => self.visit(condition)?,
        }
        Ok(())
    }

    pub(super) fn operand(&self, expr: &Expr) -> Result<Operand> {
        Ok(match (expr, column_name(expr)) {
            (_, Some(name)) => {
                scope::resolve(&self.names.scopes, name)?.map_or(Operand::Other, Operand::Column)
            }
            (Expr::Nested(inner), _) => self.operand(inner)?,
            (Expr::Value(value), _) if let Value::Placeholder(placeholder) = &value.value => {
                let is_it =
                    |field: &crate::template::Field| placeholder.strip_prefix(':') == Some(&field.name);
                self.statement.key.fields().iter().position(is_it).map_or(Operand::Other, Operand::Capture)
            }
            _ => Operand::Other,
        })
    }

    pub(super) fn equate(&mut self, a: &Operand, b: &Operand, restricted: &Range<usize>) {
        self.restrict(a.source(), b, restricted);
        self.restrict(b.source(), a, restricted);
    }

    fn restrict(&mut self, source: Option<Source>, operand: &Operand, restricted: &Range<usize>) {
        let (Some(source), Operand::Column(Resolved { scope, binding, field })) = (source, operand) else {
            return;
        };
        match self.names.scopes.len() - 1 - scope {
            0 if restricted.contains(binding) => self.connect(Some(source), &field.targets),
            1 => self.scope().implied.push(Implied {
                source,
                binding: *binding,
                targets: field.targets.clone(),
            }),
            _ => {}
        }
    }

    fn connect(&mut self, source: Option<Source>, targets: &[Node]) {
        self.graph.edges.extend(targets.iter().filter_map(|&target| Some((source?, target))));
    }
}
