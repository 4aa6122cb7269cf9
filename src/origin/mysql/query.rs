//! A route that runs its own SQL, with a `:name` parameter for each capture of the key.

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::mysql::MySqlRow;
use sqlx::{Column, Row};

use super::database::{Database, Param, Sink, Statement};
use super::learned::Learned;
use super::shape::{FREE_ALLOWANCE, Shape};
use super::single::{Rows, Single, Size};
use super::sql::{Token, Tokens, describe};
use crate::origin::{Answer, Backend, Error, Fault, Finding, Request, Room, RouteSetup};
use crate::template::{Capture, Kind, Template};

/// A load starts again this often if the columns of a `*` change under it.
const ATTEMPTS: usize = 3;

pub(super) struct Query {
    database: Arc<Database>,
    key: Template,
    text: Text,
    rows: Rows,
    is_int: bool,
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
    /// It selects `*`, so its columns change with its tables.
    has_star: bool,
}

struct Plan {
    shape: Shape,
    usual: Arc<str>,
    from: String,
    /// For a `*` whose columns `usual` spells out: gives one row of NULLs, with the columns as they are now.
    current_columns: Option<Arc<str>>,
}

/// Compares the columns of a result with those that were learned.
struct SameColumns<'a> {
    shape: &'a Shape,
    are_same: bool,
}

impl Sink for SameColumns<'_> {
    async fn row(&mut self, row: &MySqlRow) -> Result<(), Error> {
        // Only the names compare, because a subquery turns a long computed VARCHAR into TEXT.
        self.are_same = self.shape.names().eq(row.columns().iter().map(Column::name));
        Ok(())
    }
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
        let mut text =
            Text { sql: String::new(), captures: Vec::new(), loosely_ordered: false, has_star: false };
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
                (Token::Symbol('*'), Some((next, _))) if *next == Token::Symbol(',') || next.is("FROM") => {
                    text.has_star = true
                }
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
    pub fn new(database: Arc<Database>, route: &RouteSetup, sql: &str, rows: Rows) -> Result<Query, String> {
        let (key, text) = (route.key.clone(), Text::parse(sql, route.key)?);
        Ok(Query { database, key, text, rows, is_int: route.is_int, plan: Learned::new() })
    }

    async fn learn(&self) -> Result<Plan, Error> {
        let columns = self.database.columns(&self.text.sql).await?;
        let shape = Shape::learn(&self.database, &columns, false, 0).await?;
        // The query runs as written, unless its rows could be of any size.
        let from = self.text.as_subquery();
        let usual = if shape.is_unbounded() {
            shape.statement(FREE_ALLOWANCE, &[], &from)
        } else {
            self.text.sql.clone()
        };
        let current_columns = (self.text.has_star && shape.is_unbounded()).then(|| {
            format!("SELECT none.* FROM (SELECT 1) AS one LEFT JOIN (SELECT * FROM {from} LIMIT 0) AS none ON FALSE")
        });
        Ok(Plan { shape, usual: usual.into(), from, current_columns: current_columns.map(Into::into) })
    }

    /// Whether a result that `plan` has just given has the columns that the query as written would have.
    async fn has_same_columns(&self, plan: &Plan, params: &[Param<'_>]) -> Result<bool, Error> {
        let Some(sql) = plan.current_columns.clone() else { return Ok(true) };
        let mut same = SameColumns { shape: &plan.shape, are_same: false };
        self.database.run(&Statement { sql, params, keep: true }, &mut same).await?;
        Ok(same.are_same)
    }

    /// Runs the query once, with 1 for every capture.
    async fn try_out(&self) -> Result<Vec<Finding>, Error> {
        let plan = self.database.in_time(async { Ok(self.learn().await?) }).await?;
        let sample = |&n: &usize| match self.key.fields()[n].kind {
            Kind::Int => Param::Signed(1),
            Kind::Text => Param::Text("1"),
        };
        let params: Vec<Param> = self.text.captures.iter().map(sample).collect();
        let statement = Statement { sql: plan.usual, params: &params, keep: false };
        match self.database.in_time(self.database.run(&statement, &mut ())).await {
            // The sample may not suit the query.
            Err(failure) if failure.error.fault == Fault::Key && !params.is_empty() => {}
            outcome => outcome?,
        }
        Ok(self.is_int.then(|| plan.shape.as_integer(self.rows == Rows::All)).flatten().into_iter().collect())
    }
}

#[async_trait]
impl Backend for Query {
    async fn load(&self, request: &Request, room: &Room) -> Result<Answer, Error> {
        let param = |&n: &usize| match &request.captures[n] {
            Capture::Text(text) => Param::Text(text),
            Capture::Int(number) => {
                i64::try_from(*number).map_or(Param::Unsigned(*number as u64), Param::Signed)
            }
        };
        let params: Vec<_> = self.text.captures.iter().map(param).collect();
        for _ in 0..ATTEMPTS {
            let plan = self.plan.get(|| self.learn()).await?;
            let single = Single {
                database: &self.database,
                shape: &plan.shape,
                rows: self.rows,
                usual: plan.usual.clone(),
                from: &plan.from,
                keys: &[],
                params: &params,
                filter: &|_, _| true,
            };
            let answer = single.read(Size::default(), room).await.map_err(|failure| self.plan.doubt(failure));
            if plan.shape.is_outdated() {
                self.plan.forget();
            }
            let is_outage = answer.as_ref().is_err_and(|error| error.fault == Fault::Outage);
            if is_outage || self.has_same_columns(&plan, &params).await? {
                return answer;
            }
            self.plan.forget();
        }
        Err(Error::key("the query's columns kept changing while it was being read"))
    }

    fn describe(&self, request: &Request) -> String {
        describe(&self.text.sql, self.text.captures.iter().map(|&n| &request.captures[n]))
    }

    /// The server prepares the query, which checks its names and privileges, but does not run it.
    async fn probe(&self) -> Result<(), Error> {
        self.database.probe(async { Ok(self.database.columns(&self.text.sql).await.map(drop)?) }).await
    }

    async fn check(&self) -> Vec<Finding> {
        self.try_out().await.unwrap_or_else(|error| vec![error.into()])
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
        assert_eq!(text, Ok(Text { sql, captures: vec![1, 0, 0], loosely_ordered: false, has_star: false }));
    }

    #[test]
    fn only_an_outer_order_without_a_limit_is_loose() {
        let loose = |tail: &str| parse(&format!("SELECT :genre, :year FROM {tail}")).unwrap().loosely_ordered;
        assert!(loose("(SELECT 1 LIMIT 1) m ORDER BY 1"));
        assert!(!loose("m ORDER BY 1 LIMIT 5"));
        assert!(!loose("(SELECT 1 ORDER BY 1) m"));
    }

    #[test]
    fn a_star_is_told_from_a_count_and_a_product() {
        let has_star =
            |list: &str| parse(&format!("SELECT {list} FROM m WHERE :genre < :year")).unwrap().has_star;
        assert_eq!(["*", "m.*, 1", "COUNT(*)", "a * b"].map(has_star), [true, true, false, false]);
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
