//! Walks a parsed query, through its views and subqueries, and builds its [`Graph`].
//!
//! An equality gives an edge only where it simply restricts a table's rows:
//! - It is a whole term of a WHERE or ON that is joined to the rest by AND.
//! - The ON of an outer join restricts only the side that may be missing.
//! - A subquery's conditions restrict only its own tables, unless it must have a row, as under EXISTS or IN.
//! - A filter on a subquery's column restricts the table behind it only if that cannot change the other
//!   rows: not past a LIMIT, a window, or an aggregate over anything but that column.

mod condition;
mod from;
mod reads;

use sqlparser::ast::{
    Cte, Distinct, Expr, GroupByExpr, Ident, ObjectName, OrderBy, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator,
};
use sqlparser::parser::Parser;

use self::condition::Operand;
use super::catalog::{Catalog, Dialect, Found, Stop};
use super::graph::{Graph, Node};
use super::scope::{self, Field, Output, Scope};
use super::{Statement, scan};

pub enum Unproved {
    Stop(Stop),
    /// The query has this, which the walk does not follow.
    Because(String),
}

impl From<Stop> for Unproved {
    fn from(stop: Stop) -> Unproved {
        Unproved::Stop(stop)
    }
}

impl From<String> for Unproved {
    fn from(why: String) -> Unproved {
        Unproved::Because(why)
    }
}

type Result<T> = std::result::Result<T, Unproved>;

fn unproved<T>(why: &str) -> Result<T> {
    Err(Unproved::Because(why.into()))
}

pub fn walk<'a>(
    statement: &'a Statement<'a>,
    catalog: &'a Catalog,
    dialect: &'a Dialect,
) -> Result<(Graph<'a>, Found)> {
    let (graph, found) = Default::default();
    let names = Names { schema: catalog.default_schema.clone(), ..Names::default() };
    let mut walker = Walker { statement, catalog, dialect, graph, found, names };
    let output = walker.text(statement.sql)?;
    walker.read_all(&output);
    Ok((walker.graph, walker.found))
}

struct Walker<'a> {
    statement: &'a Statement<'a>,
    catalog: &'a Catalog,
    dialect: &'a Dialect,
    graph: Graph<'a>,
    found: Found,
    names: Names,
}

/// What the text being walked can name. A view starts afresh.
#[derive(Default)]
struct Names {
    schema: String,
    scopes: Vec<Scope>,
    /// Each with the number of scopes that it can see.
    common_tables: Vec<(Cte, usize)>,
    view_depth: usize,
}

fn parts(name: &ObjectName) -> Vec<Ident> {
    name.0.iter().filter_map(|part| part.as_ident().cloned()).collect()
}

fn column_name(expr: &Expr) -> Option<&[Ident]> {
    match expr {
        Expr::Nested(inner) => column_name(inner),
        Expr::Identifier(name) => Some(std::slice::from_ref(name)),
        Expr::CompoundIdentifier(name) => Some(name),
        _ => None,
    }
}

impl Walker<'_> {
    fn scope(&mut self) -> &mut Scope {
        self.names.scopes.last_mut().expect("a select has a scope")
    }

    fn read(&mut self, nodes: &[Node]) {
        nodes.iter().for_each(|node| _ = self.graph.occurrences[node.occurrence].read.insert(node.column));
    }

    fn read_all(&mut self, output: &Output) {
        output.fields.iter().for_each(|field| self.read(&field.reads));
    }

    fn text(&mut self, sql: &str) -> Result<Output> {
        if let Some(misread) = scan::tokens(sql, self.dialect)?.iter().find_map(self.dialect.misread) {
            return unproved(misread);
        }
        match Parser::parse_sql(self.dialect.parser, sql).as_deref() {
            Ok([sqlparser::ast::Statement::Query(query)]) => self.query(query),
            _ => unproved("its syntax"),
        }
    }

    fn query(&mut self, query: &Query) -> Result<Output> {
        let common_tables = self.names.common_tables.len();
        if let Some(with) = &query.with {
            if with.recursive {
                return unproved("WITH RECURSIVE");
            }
            let depth = self.names.scopes.len();
            self.names.common_tables.extend(with.cte_tables.iter().map(|table| (table.clone(), depth)));
        }
        let mut output = self.body(&query.body, query.order_by.as_ref())?;
        if query.limit_clause.is_some() || query.fetch.is_some() {
            output.fields.iter_mut().for_each(|field| field.targets.clear());
        }
        self.names.common_tables.truncate(common_tables);
        Ok(output)
    }

    fn body(&mut self, body: &SetExpr, order_by: Option<&OrderBy>) -> Result<Output> {
        match body {
            SetExpr::Select(select) => self.select(select, order_by),
            SetExpr::Query(query) if order_by.is_none() => self.query(query),
            SetExpr::SetOperation { left, op: SetOperator::Union, right, .. } => {
                let (left, right) = (self.body(left, None)?, self.body(right, None)?);
                let aliases = left.fields.iter().map(|field| field.name.clone()).collect();
                self.names.scopes.push(Scope { aliases, ..Scope::default() });
                self.visit(&order_by.cloned())?;
                self.names.scopes.pop();
                Ok(self.union(left, right))
            }
            _ => unproved("EXCEPT, INTERSECT, VALUES, or an ORDER BY after parentheses"),
        }
    }

    fn union(&mut self, left: Output, right: Output) -> Output {
        self.read_all(&left);
        self.read_all(&right);
        self.graph.merges_rows = true;
        let has_wildcard = left.has_wildcard || right.has_wildcard;
        let field = |(position, first): (usize, Field)| {
            let second = right.fields.get(position).map_or(&[][..], |field| &field.targets);
            // A column that merges two types compares as neither does.
            let kind = |targets: &[Node]| targets.first().map(|&node| &self.graph.column(node).kind);
            let is_uniform = !has_wildcard && !second.is_empty() && kind(&first.targets) == kind(second);
            let targets = if is_uniform { [&first.targets[..], second].concat() } else { Vec::new() };
            Field { name: first.name, targets, ..Field::default() }
        };
        Output {
            fields: left.fields.into_iter().enumerate().map(field).collect(),
            has_wildcard,
            implied: Vec::new(),
        }
    }

    fn select(&mut self, select: &Select, order_by: Option<&OrderBy>) -> Result<Output> {
        let alias = |item: &SelectItem| match item {
            SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.clone()),
            _ => None,
        };
        self.names.scopes.push(Scope {
            aliases: select.projection.iter().filter_map(alias).collect(),
            ..Scope::default()
        });
        select.from.iter().try_for_each(|joined| self.joins(joined))?;
        // What the joins have implied so far does not have to hold of a row.
        self.scope().implied.clear();
        if let Some(condition) = &select.selection {
            let all = 0..self.scope().bindings.len();
            self.condition(condition, &all)?;
        }
        let mut output = Output::default();
        select.projection.iter().try_for_each(|item| self.project(item, &mut output))?;
        self.visit(&Select { projection: Vec::new(), from: Vec::new(), selection: None, ..select.clone() })?;
        self.visit(&order_by.cloned())?;

        let (is_grouped, groups) = self.groups(&select.group_by)?;
        let scope = self.names.scopes.pop().expect("it was pushed above");
        let is_aggregated = is_grouped || scope.is_aggregated;
        let is_opaque = scope.has_window || matches!(select.distinct, Some(Distinct::On(_)));
        for field in &mut output.fields {
            if is_opaque || (is_aggregated && !groups.contains(&field.targets)) {
                field.targets.clear();
            }
        }
        let merges_rows = is_aggregated || select.distinct.is_some();
        self.graph.merges_rows |= merges_rows;
        if merges_rows || scope.uses_alias || select.having.is_some() || order_by.is_some() {
            // These can use a column by its alias or its position, whether or not anyone else does.
            self.read_all(&output);
        }
        // An aggregate gives a row even of no rows.
        output.implied = if is_aggregated { Vec::new() } else { scope.implied };
        Ok(output)
    }

    /// Whether there is a GROUP BY, and the targets of each plain column that keeps its groups apart.
    fn groups(&mut self, group_by: &GroupByExpr) -> Result<(bool, Vec<Vec<Node>>)> {
        let GroupByExpr::Expressions(expressions, rollups) = group_by else { return Ok((true, Vec::new())) };
        let mut groups = Vec::new();
        for name in expressions.iter().filter_map(column_name).filter(|_| rollups.is_empty()) {
            if !matches!(name, [plain] if self.scope().has_alias(&plain.value)) {
                groups.extend(scope::resolve(&self.names.scopes, name)?.map(|column| column.field.targets));
            }
        }
        Ok((!expressions.is_empty(), groups))
    }

    fn project(&mut self, item: &SelectItem, output: &mut Output) -> Result<()> {
        let (expr, alias) = match item {
            SelectItem::UnnamedExpr(expr) => (expr, column_name(expr).and_then(<[Ident]>::last)),
            SelectItem::ExprWithAlias { expr, alias } => (expr, Some(alias)),
            SelectItem::Wildcard(_) => return self.project_all(&[], output),
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(table), _) => {
                return self.project_all(&parts(table), output);
            }
            _ => return unproved("its select list"),
        };
        let field = match self.operand(expr)? {
            Operand::Column(column) if column.scope + 1 == self.names.scopes.len() => column.field,
            _ => self.visit(expr).map(|()| Field::default())?,
        };
        output.fields.push(Field {
            name: alias.map_or_else(|| expr.to_string(), |alias| alias.value.clone()),
            ..field
        });
        Ok(())
    }

    fn project_all(&mut self, qualifier: &[Ident], output: &mut Output) -> Result<()> {
        output.has_wildcard = true;
        for binding in &self.scope().bindings {
            if binding.is_called(qualifier)? {
                output.fields.extend(binding.fields.iter().cloned());
            }
        }
        Ok(())
    }
}
