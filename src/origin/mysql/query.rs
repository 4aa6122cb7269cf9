//! A route that runs its own SQL, with a `:name` parameter for each capture of the key.

use std::sync::Arc;

use async_trait::async_trait;

use super::database::{Param, Statement};
use super::learned::Learned;
use super::shape::{FREE_ALLOWANCE, Shape};
use super::single::{Single, Size};
use super::sql::{Token, Tokens, describe};
use super::{Database, Rows};
use crate::origin::{Answer, Backend, Error, Fault, Finding, Request, Room};
use crate::template::{Capture, Kind, Template};

pub(super) struct Query {
    database: Arc<Database>,
    key: Template,
    text: Text,
    rows: Rows,
    plan: Learned<Plan>,
}

/// The query as the server takes it.
#[derive(Debug, PartialEq, Eq)]
struct Text {
    sql: String,
    /// For each `?`, the capture that it stands for.
    captures: Vec<usize>,
    /// It has an ORDER BY and no LIMIT. MariaDB ignores that order in a subquery.
    loosely_ordered: bool,
}

struct Plan {
    shape: Shape,
    usual: Arc<str>,
    from: String,
}

impl Text {
    fn parse(query: &str, key: &Template) -> Result<Text, String> {
        let mut tokens: Vec<_> = Tokens::new(query).collect();
        let mut end = query.len();
        while let Some((_, place)) = tokens.pop_if(|(token, _)| *token == Token::Symbol(';')) {
            end = place.start;
        }
        let first = tokens.iter().find(|(token, _)| *token != Token::Symbol('('));
        if !first.is_some_and(|(token, _)| token.is_any(&["SELECT", "WITH"])) {
            return Err("a query is one SELECT statement; Larder never writes to an origin".into());
        }
        let mut text = Text { sql: String::new(), captures: Vec::new(), loosely_ordered: false };
        let (mut copied, mut depth) = (0, 0);
        for (n, (token, place)) in tokens.iter().enumerate() {
            match (token, tokens.get(n + 1)) {
                (Token::Symbol(':'), Some((Token::Word(name), next))) if next.start == place.end => {
                    let capture = key.fields().iter().position(|field| field.name == *name);
                    let missing = || {
                        format!("the query uses :{name}, but the key has no {{{name}}}; add it to the key")
                    };
                    text.captures.push(capture.ok_or_else(missing)?);
                    text.sql.extend([&query[copied..place.start], "?"]);
                    copied = next.end;
                }
                (Token::Symbol('?'), _) => {
                    return Err("write :name instead of ?, after a capture of the key".into());
                }
                (Token::Symbol(';'), _) => {
                    return Err("a query is one statement; remove what follows the ;".into());
                }
                _ if token.is("INTO") => return Err("a query must return its rows; remove INTO".into()),
                (Token::Symbol('('), _) => depth += 1,
                (Token::Symbol(')'), _) => depth -= 1,
                _ if depth == 0 && token.is("ORDER") => text.loosely_ordered = true,
                _ if depth == 0 && token.is_any(&["LIMIT", "FETCH", "FOR", "LOCK"]) => {
                    text.loosely_ordered = false
                }
                _ => {}
            }
        }
        text.sql.push_str(&query[copied..end]);
        match key.fields().iter().enumerate().find(|(n, _)| !text.captures.contains(n)) {
            Some((_, field)) => Err(format!(
                "the query never uses the key's {{{0}}}, so every key would get the same value; write :{0}, unquoted",
                field.name
            )),
            None => Ok(text),
        }
    }

    fn as_subquery(&self) -> String {
        let limit = if self.loosely_ordered { format!("LIMIT {}", i64::MAX) } else { String::new() };
        format!("({}\n{limit}) AS result", self.sql)
    }
}

impl Query {
    pub fn new(database: Arc<Database>, key: &Template, sql: &str, rows: Rows) -> Result<Query, String> {
        Ok(Query { database, key: key.clone(), text: Text::parse(sql, key)?, rows, plan: Learned::new() })
    }

    async fn learn(&self) -> Result<Plan, Error> {
        let columns = self.database.columns(&self.text.sql).await?;
        let shape = Shape::learn(&self.database, &columns, columns.len() > 1).await?;
        // The query runs as written, unless its rows could be of any size.
        let from = self.text.as_subquery();
        let usual = if shape.is_unbounded() {
            shape.statement(FREE_ALLOWANCE, &[], &from)
        } else {
            self.text.sql.clone()
        };
        Ok(Plan { shape, usual: usual.into(), from })
    }

    /// Runs the query once, with 1 for every capture.
    async fn try_out(&self) -> Result<(), Error> {
        let plan = self.database.in_time(async { Ok(self.learn().await?) }).await?;
        let sample = |&n: &usize| match self.key.fields()[n].kind {
            Kind::Int => Param::Signed(1),
            Kind::Text => Param::Text("1"),
        };
        let params: Vec<Param> = self.text.captures.iter().map(sample).collect();
        let statement = Statement { sql: plan.usual, params: &params, keep: false };
        match self.database.in_time(self.database.run(&statement, &mut ())).await {
            // The sample may not suit the query.
            Err(failure) if failure.error.fault == Fault::Key && !params.is_empty() => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

#[async_trait]
impl Backend for Query {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let plan = self.plan.get(|| self.learn()).await?;
        let param = |&n: &usize| match &request.captures[n] {
            Capture::Text(text) => Param::Text(text),
            Capture::Int(number) => {
                i64::try_from(*number).map_or(Param::Unsigned(*number as u64), Param::Signed)
            }
        };
        let single = Single {
            database: &self.database,
            shape: &plan.shape,
            rows: self.rows,
            usual: plan.usual.clone(),
            from: &plan.from,
            keys: &[],
            params: &self.text.captures.iter().map(param).collect::<Vec<_>>(),
            filter: &|_, _| true,
        };
        single.read(Size::default(), room).await.map_err(|failure| self.plan.doubt(failure))
    }

    fn describe(&self, request: &Request) -> String {
        describe(&self.text.sql, self.text.captures.iter().map(|&n| &request.captures[n]))
    }

    async fn check(&self) -> Vec<Finding> {
        self.try_out().await.err().map(|error| Finding::Error(error.message)).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(query: &str) -> Result<Text, String> {
        Text::parse(query, &"m:{genre}:{year:int}".parse().unwrap())
    }

    #[test]
    fn parameters_are_found_outside_strings_and_comments() {
        let text =
            parse("SELECT ':year', @a:=1 /* :x */ FROM m WHERE y=:year AND :genre IN (g, :genre); -- end");
        let sql = "SELECT ':year', @a:=1 /* :x */ FROM m WHERE y=? AND ? IN (g, ?)".into();
        assert_eq!(text, Ok(Text { sql, captures: vec![1, 0, 0], loosely_ordered: false }));
    }

    #[test]
    fn only_an_outer_order_without_a_limit_is_loose() {
        let loose = |tail: &str| parse(&format!("SELECT :genre, :year FROM {tail}")).unwrap().loosely_ordered;
        assert!(loose("(SELECT 1 LIMIT 1) m ORDER BY 1"));
        assert!(!loose("m ORDER BY 1 LIMIT 5"));
        assert!(!loose("(SELECT 1 ORDER BY 1) m"));
    }

    #[test]
    fn mistakes_say_the_fix() {
        for (query, fix) in [
            ("DELETE FROM m WHERE g = :genre AND y = :year", "one SELECT"),
            ("SELECT :genre, :year; DROP TABLE m", "one statement"),
            ("SELECT :genre, :year INTO OUTFILE 'x'", "remove INTO"),
            ("SELECT :genre, :yr", "has no {yr}"),
            ("SELECT :genre, ?", ":name instead"),
            ("SELECT ':genre', :year", "write :genre"),
        ] {
            assert!(parse(query).unwrap_err().contains(fix), "{query}");
        }
    }
}
