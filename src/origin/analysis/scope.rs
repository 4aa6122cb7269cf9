//! Names: which table's column a word in a query means.

use std::ops::Range;

use sqlparser::ast::Ident;

use super::graph::{Node, Source};

/// A column of a table, or of a subquery's result.
#[derive(Clone, Default)]
pub struct Field {
    pub name: String,
    /// The columns that whoever uses it reads.
    pub reads: Vec<Node>,
    /// The column that each of its values comes from, if there is just one.
    pub source: Option<Node>,
    /// The columns on which a filter has the same effect as on this one.
    pub targets: Vec<Node>,
}

/// The result of a subquery.
#[derive(Default)]
pub struct Output {
    pub fields: Vec<Field>,
    /// A `*` may leave out or reorder columns, so the fields are right by name but not by position.
    pub has_wildcard: bool,
    /// What must hold of the enclosing query's row if there is any result at all.
    pub implied: Vec<Implied>,
}

/// An equality that restricts a table of the enclosing query.
pub struct Implied {
    pub source: Source,
    pub binding: usize,
    pub targets: Vec<Node>,
}

/// One item of a FROM.
pub struct Binding {
    pub name: String,
    /// Present if it is a table or view under its own name.
    pub schema: Option<String>,
    pub fields: Vec<Field>,
}

/// One SELECT.
#[derive(Default)]
pub struct Scope {
    pub bindings: Vec<Binding>,
    /// The names that its select list gives to expressions.
    pub aliases: Vec<String>,
    /// Something in it, such as a window or a subquery, may use a column by its alias.
    pub uses_alias: bool,
    /// While an ON is read: the bindings that it joins.
    pub joining: Option<Range<usize>>,
    pub is_aggregated: bool,
    pub has_window: bool,
    pub implied: Vec<Implied>,
}

/// A field, and where it was found.
pub struct Resolved {
    pub scope: usize,
    pub binding: usize,
    pub field: Field,
}

/// Whether two columns' names are the same.
pub fn is_same(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

/// Whether two tables' names are the same. Servers differ on whether case counts.
pub fn is_same_table(a: &str, b: &str) -> Result<bool, String> {
    if a != b && is_same(a, b) {
        Err(format!("the names {a} and {b}, which differ only in case"))
    } else {
        Ok(a == b)
    }
}

impl Binding {
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| is_same(&field.name, name))
    }

    pub fn is_called(&self, qualifier: &[Ident]) -> Result<bool, String> {
        Ok(match qualifier {
            [] => true,
            [name] => is_same_table(&name.value, &self.name)?,
            [.., schema, name] => {
                is_same_table(&name.value, &self.name)?
                    && self.schema.as_ref().is_none_or(|own| is_same(own, &schema.value))
            }
        })
    }
}

impl Scope {
    pub fn has_alias(&self, name: &str) -> bool {
        self.aliases.iter().any(|alias| is_same(alias, name))
    }
}

/// Finds a column in the innermost scope that has it. An error says why its meaning is in doubt.
pub fn resolve(scopes: &[Scope], name: &[Ident]) -> Result<Option<Resolved>, String> {
    let Some((column, qualifier)) = name.split_last() else { return Ok(None) };
    let mut matches = Vec::new();
    for (depth, scope) in scopes.iter().enumerate().rev() {
        for (number, binding) in scope.bindings.iter().enumerate() {
            if binding.is_called(qualifier)? {
                matches.extend(binding.field(&column.value).map(|field| (depth, number, field)));
            }
        }
    }
    let Some(&(depth, binding, field)) = matches.first() else { return Ok(None) };
    // An ON cannot see every table before it, so there the server may mean another column.
    let is_out_of_sight = scopes[depth].joining.as_ref().is_some_and(|joining| !joining.contains(&binding));
    // An enclosing select list's alias may win over its tables' columns.
    let is_shadowed = qualifier.is_empty()
        && depth + 1 < scopes.len()
        && scopes[depth..].iter().any(|scope| scope.has_alias(&column.value));
    // Two tables of one FROM share an unqualified name only through USING, where the first one's counts.
    let is_repeated = !qualifier.is_empty() && matches.get(1).is_some_and(|other| other.0 == depth);
    if (is_out_of_sight && matches.len() > 1) || is_shadowed || is_repeated {
        return Err(format!("the name {}, which could mean two things; qualify it", column.value));
    }
    Ok(Some(Resolved { scope: depth, binding, field: field.clone() }))
}
