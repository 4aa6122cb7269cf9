//! The columns, calls and subqueries in any part of a query.

use std::ops::ControlFlow;

use sqlparser::ast::{BinaryOperator, Expr, Function, Ident, Query, Value, Visit, Visitor};

use super::{Result, Unproved, Walker, parts, unproved};
use crate::origin::analysis::scope;

impl Walker<'_> {
    /// Notes every column, call and subquery in a part of the query that restricts nothing.
    pub(super) fn visit(&mut self, part: &impl Visit) -> Result<()> {
        let mut reads = Reads { walker: self, subqueries: 0, aggregates: 0, is_under_exists: false };
        part.visit(&mut reads).break_value().map_or(Ok(()), Err)
    }
}

/// The parser's own traversal, so that no kind of expression is overlooked.
struct Reads<'w, 'a> {
    walker: &'w mut Walker<'a>,
    /// How deep the traversal is in subqueries, which the walker has already been through.
    subqueries: usize,
    aggregates: usize,
    is_under_exists: bool,
}

impl Reads<'_, '_> {
    fn is_aggregate(&self, call: &Function) -> bool {
        call.over.is_none()
            && self.walker.dialect.aggregates.contains(&&*call.name.to_string().to_uppercase())
    }

    fn expression(&mut self, expr: &Expr) -> Result<()> {
        self.is_under_exists = matches!(expr, Expr::Exists { .. });
        match expr {
            Expr::Identifier(name) => self.column(std::slice::from_ref(name))?,
            Expr::CompoundIdentifier(name) => self.column(name)?,
            // It is a name under MySQL's ANSI_QUOTES.
            Expr::Value(value) if let Value::DoubleQuotedString(text) = &value.value => {
                self.column(&[Ident::new(text)])?
            }
            Expr::Function(call) => {
                self.aggregates += usize::from(self.is_aggregate(call));
                let Walker { found, catalog, dialect, .. } = self.walker;
                found.call(&parts(&call.name).iter().collect::<Vec<_>>(), catalog, dialect)?;
                let scope = self.walker.scope();
                scope.is_aggregated |= self.aggregates > 0;
                scope.has_window |= call.over.is_some();
            }
            // Its scores depend on every row of the table.
            Expr::MatchAgainst { .. } => return unproved("MATCH"),
            // The parser gives BINARY all that follows it, which hides an OR from the terms before it.
            Expr::Cast { expr, .. } if matches!(**expr, Expr::BinaryOp { op: BinaryOperator::Or, .. }) => {
                return unproved("an OR after BINARY; write CAST(... AS BINARY)");
            }
            Expr::CompoundFieldAccess { .. } => return unproved("its syntax"),
            _ => {}
        }
        Ok(())
    }

    fn column(&mut self, name: &[Ident]) -> Result<()> {
        let scopes = &mut self.walker.names.scopes;
        if let [plain] = name {
            scopes.iter_mut().for_each(|scope| scope.uses_alias |= scope.has_alias(&plain.value));
        }
        match (scope::resolve(scopes, name)?, name) {
            (Some(column), _) => {
                // An aggregate of an enclosing query's column can belong to that query.
                scopes[column.scope].is_aggregated |= self.aggregates > 0;
                self.walker.read(&column.field.reads);
            }
            (None, [plain]) if scopes.iter().any(|scope| scope.has_alias(&plain.value)) => {}
            // The parser takes units and other keywords for names. `_rowid` stands for the primary key.
            (None, [plain]) if plain.quote_style.is_none() && !plain.value.starts_with('_') => {}
            (None, _) => return unproved(&format!("the name {}", itertools::join(name, "."))),
        }
        Ok(())
    }
}

fn flow(result: Result<()>) -> ControlFlow<Unproved> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl Visitor for Reads<'_, '_> {
    type Break = Unproved;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Unproved> {
        self.subqueries += 1;
        if self.subqueries > 1 {
            return ControlFlow::Continue(());
        }
        flow(self.walker.query(query).map(|output| {
            if !self.is_under_exists {
                self.walker.read_all(&output);
            }
        }))
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Unproved> {
        self.subqueries -= 1;
        self.is_under_exists &= self.subqueries > 0;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Unproved> {
        flow(if self.subqueries == 0 { self.expression(expr) } else { Ok(()) })
    }

    fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Unproved> {
        if self.subqueries == 0 && matches!(expr, Expr::Function(call) if self.is_aggregate(call)) {
            self.aggregates -= 1;
        }
        ControlFlow::Continue(())
    }
}
