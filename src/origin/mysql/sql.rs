//! SQL as text: splitting it into tokens, and quoting names.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use itertools::Itertools;

use crate::template::Capture;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a number or a bare name.
    Word(&'a str),
    /// A name in backticks, or in double quotes (a string, unless the mode is `ANSI_QUOTES`).
    Quoted(Cow<'a, str>),
    String,
    Symbol(char),
}

impl Token<'_> {
    pub fn is(&self, keyword: &str) -> bool {
        matches!(self, Token::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    pub fn is_any(&self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Token::Word(name) => Some(name),
            Token::Quoted(name) => Some(name),
            Token::String | Token::Symbol(_) => None,
        }
    }
}

/// The tokens of a statement, with their places. Comments are skipped, except the `/*! */` kind,
/// which the server runs.
#[derive(Clone)]
pub struct Tokens<'a> {
    sql: &'a str,
    at: usize,
    backslash_escapes: bool,
    in_live_comment: bool,
}

impl<'a> Tokens<'a> {
    pub fn new(sql: &'a str) -> Tokens<'a> {
        Tokens { sql, at: 0, backslash_escapes: true, in_live_comment: false }
    }

    /// Reads strings as the mode `NO_BACKSLASH_ESCAPES` does.
    pub fn with_plain_backslashes(self) -> Tokens<'a> {
        Tokens { backslash_escapes: false, ..self }
    }

    pub fn without_places(self) -> impl Iterator<Item = Token<'a>> + Clone {
        self.map(|(token, _)| token)
    }

    /// The length of the comment, or comment marker, that `rest` starts with.
    fn comment(&mut self, rest: &str) -> Option<usize> {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        if let Some(code) = rest.strip_prefix("/*!").or_else(|| rest.strip_prefix("/*M!")) {
            self.in_live_comment = true;
            Some(rest.len() - code.trim_start_matches(|c: char| c.is_ascii_digit()).len())
        } else if rest.starts_with("*/") && std::mem::take(&mut self.in_live_comment) {
            Some(2)
        } else if let Some(inside) = rest.strip_prefix("/*") {
            Some(inside.find("*/").map_or(rest.len(), |at| at + 4))
        } else {
            let dashes =
                rest.strip_prefix("--").is_some_and(|text| text.bytes().next().is_none_or(|b| b <= b' '));
            (dashes || rest.starts_with('#')).then(|| through("\n"))
        }
    }

    /// The length of the quoted text that `rest` starts with, up to its closing quote.
    fn quoted(&self, rest: &[u8]) -> usize {
        let (quote, mut at) = (rest[0], 1);
        while let Some(&byte) = rest.get(at) {
            match byte {
                b'\\' if self.backslash_escapes && quote != b'`' => at += 2,
                _ if byte != quote => at += 1,
                _ if rest.get(at + 1) == Some(&quote) => at += 2,
                _ => return at,
            }
        }
        rest.len()
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = (Token<'a>, Range<usize>);

    fn next(&mut self) -> Option<Self::Item> {
        let in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '$') || !c.is_ascii();
        loop {
            let rest = self.sql[self.at..].trim_ascii_start();
            let (start, first) = (self.sql.len() - rest.len(), rest.chars().next()?);
            if let Some(len) = self.comment(rest) {
                self.at = start + len;
                continue;
            }
            let (token, len) = if matches!(first, '\'' | '"' | '`') {
                let end = self.quoted(rest.as_bytes());
                let token = match (first, &rest[1..end]) {
                    ('\'', _) => Token::String,
                    (_, name) if !name.contains(first) => Token::Quoted(name.into()),
                    (_, name) => Token::Quoted(name.replace(&rest[..1].repeat(2), &rest[..1]).into()),
                };
                (token, rest.len().min(end + 1))
            } else if in_word(first) {
                let len = rest.find(|c| !in_word(c)).unwrap_or(rest.len());
                (Token::Word(&rest[..len]), len)
            } else {
                (Token::Symbol(first), 1)
            };
            self.at = start + len;
            return Some((token, start..self.at));
        }
    }
}

/// A name as SQL, whatever it holds.
pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A statement on one line, then its parameters.
pub(super) fn describe<'a>(sql: &str, params: impl Iterator<Item = &'a Capture>) -> String {
    let mut params = params.map(|param| match param {
        Capture::Int(number) => number.to_string(),
        Capture::Text(text) => format!("{text:?}"),
    });
    format!("{} [{}]", sql.split_whitespace().join(" "), params.join(", "))
}

/// A table and its database. `Display` gives SQL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    /// Reads `table` or `database.table`. A name that holds a dot goes in backticks.
    pub fn parse(text: &str, default_database: Option<&str>) -> Result<TableName, String> {
        let tokens: Vec<Token> = Tokens::new(text).without_places().collect();
        let (database, table) = match &tokens[..] {
            _ if !text.contains('`') => match text.split_once('.') {
                Some((database, table)) => (Some(database), Some(table)),
                None => (default_database, Some(text)),
            },
            [table] => (default_database, table.name()),
            [database, Token::Symbol('.'), table] => (database.name(), table.name()),
            _ => (None, None),
        };
        let table =
            table.filter(|table| !table.is_empty()).ok_or("write the table as name or database.name")?;
        let database = database.ok_or_else(|| {
            format!(
                "no database is named; end the backend's url with /DATABASE, or write \"DATABASE.{table}\""
            )
        })?;
        Ok(TableName { database: database.into(), table: table.into() })
    }

    /// Whether these could name this table. Case counts on some servers only, so it is ignored.
    pub fn could_be(&self, database: &str, table: &str) -> bool {
        same_name(&self.table, table) && same_name(&self.database, database)
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", quote(&self.database), quote(&self.table))
    }
}

/// Compares names without regard to case.
pub fn same_name(a: &str, b: &str) -> bool {
    a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(tokens: Tokens) -> String {
        itertools::join(tokens.without_places().filter_map(|token| token.name().map(String::from)), " ")
    }

    #[test]
    fn strings_and_comments_hide_their_words() {
        let sql = "/* a */ b 'c''d\\'e' `f``g` -- h\n i--j # k\n /*!50100 l */ \"m\" 'n";
        assert_eq!(names(Tokens::new(sql)), "b f`g i j l m");
        assert_eq!(names(Tokens::new("'a\\' b 'c'").with_plain_backslashes()), "b");
    }

    #[test]
    fn any_text_is_split_without_a_panic() {
        let mut rng = fastrand::Rng::with_seed(3);
        let parts = ["'", "\"", "`", "\\", "/*", "*/", "/*!", "--", " ", "\n", "#", "é", "a", ".", "1"];
        for _ in 0..5000 {
            let sql: String = (0..rng.usize(..10)).map(|_| parts[rng.usize(..parts.len())]).collect();
            assert!(Tokens::new(&sql).all(|(_, place)| sql.get(place).is_some_and(|text| !text.is_empty())));
        }
    }

    #[test]
    fn table_names_stay_names() {
        let sql = |text| TableName::parse(text, Some("app")).map(|name| name.to_string());
        assert_eq!(sql("order-lines").unwrap(), "`app`.`order-lines`");
        assert_eq!(sql("shop.users").unwrap(), "`shop`.`users`");
        assert_eq!(sql("`a.b``c`").unwrap(), "`app`.`a.b``c`");
        assert!(sql("`a`; DROP TABLE b").is_err());
        assert!(TableName::parse("users", None).unwrap_err().contains("/DATABASE"));
    }
}
