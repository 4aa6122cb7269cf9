//! The tables of SQL that cannot be parsed or followed: every word that names one counts.
//!
//! A column or an alias may be taken for a table, which only purges more than is needed.

use std::collections::BTreeSet;

use sqlparser::ast::Ident;
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::catalog::{Catalog, Dialect, Found, Relation, RelationName, Stop};

/// The tokens of `sql`, without spaces and comments.
pub fn tokens(sql: &str, dialect: &Dialect) -> Result<Vec<Token>, Stop> {
    if (dialect.hides_text)(sql) {
        return Err(Stop::Hidden("it has a comment that the server may run; remove the comment".into()));
    }
    let tokens = Tokenizer::new(dialect.parser, sql).tokenize();
    let mut tokens =
        tokens.map_err(|error| Stop::Hidden(format!("its text cannot be read: {}", error.message)))?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    Ok(tokens)
}

pub fn scan(
    sql: &str,
    catalog: &Catalog,
    dialect: &Dialect,
) -> Result<(BTreeSet<RelationName>, Found), Stop> {
    let (mut tables, mut found) = (BTreeSet::new(), Found::default());
    let mut texts = vec![(sql, catalog.default_schema.clone())];
    while let Some((sql, schema)) = texts.pop() {
        let tokens = tokens(sql, dialect)?;
        let mut at = 0;
        while at < tokens.len() {
            let (start, parts) = (at, dotted_name(&tokens[at..]));
            at += (2 * parts.len()).saturating_sub(1).max(1);
            let before = tokens[..start].iter().rfind(|token| **token != Token::LParen);
            let is_new_name = is_keyword(before, &[Keyword::AS, Keyword::WITH, Keyword::RECURSIVE]);
            let name = match &parts[..] {
                [] => continue,
                _ if tokens.get(at) == Some(&Token::LParen) && !is_new_name => {
                    found.call(&parts.iter().collect::<Vec<_>>(), catalog, dialect)?;
                    continue;
                }
                [name] => RelationName { schema: schema.clone(), name: name.value.clone() },
                [schema, name, ..] => RelationName { schema: schema.value.clone(), name: name.value.clone() },
            };
            match catalog.look_up(&name)? {
                Some(Relation::Table(_)) => drop(tables.insert(name)),
                Some(Relation::View { definition: None, .. }) => return Err(Stop::Unreadable(name)),
                Some(Relation::View { definition: Some(definition), .. }) => {
                    texts.extend(found.views.insert(name.clone()).then_some((&**definition, name.schema)));
                }
                // The user can read all that the query itself names, but not all that a view does.
                None if parts.len() == 2
                    && is_table_position(&tokens[..start])
                    && !found.views.is_empty() =>
                {
                    return Err(Stop::Unreadable(name));
                }
                None => {}
            }
        }
    }
    Ok((tables, found))
}

/// The parts of the name that `tokens` start with, such as `a.b`.
fn dotted_name(tokens: &[Token]) -> Vec<Ident> {
    let mut parts = Vec::new();
    for pair in tokens.chunks(2) {
        parts.push(match &pair[0] {
            Token::Word(word) => Ident { quote_style: word.quote_style, ..Ident::new(&word.value) },
            // It is a name under MySQL's ANSI_QUOTES.
            Token::DoubleQuotedString(name) => Ident::with_quote('"', name),
            _ => break,
        });
        if pair.get(1) != Some(&Token::Period) {
            break;
        }
    }
    parts
}

fn is_keyword(token: Option<&Token>, keywords: &[Keyword]) -> bool {
    matches!(token, Some(Token::Word(word)) if word.quote_style.is_none() && keywords.contains(&word.keyword))
}

fn is_table_position(before: &[Token]) -> bool {
    let last = before.iter().rfind(|token| **token != Token::LParen);
    is_keyword(last, &[Keyword::FROM, Keyword::JOIN, Keyword::STRAIGHT_JOIN])
}
