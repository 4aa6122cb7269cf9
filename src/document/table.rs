//! TOML tables whose every value remembers its place, so that any mistake can name its line.

use std::fmt::Display;

use itertools::Itertools;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::variables::{Variables, expand};

/// What web pages and word processors put in place of spaces and quotes.
const LOOKALIKES: [char; 5] = ['\u{a0}', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];

/// A mistake and its fix, at a byte offset of the file.
#[derive(Debug)]
pub struct Problem {
    pub at: usize,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Problem>;

/// One value, under its dotted name.
#[derive(Clone)]
pub struct Entry<'a> {
    name: String,
    at: usize,
    value: &'a DeValue<'a>,
    variables: Variables<'a>,
}

pub struct Table<'a> {
    entry: Entry<'a>,
    entries: &'a DeTable<'a>,
}

/// Parses a whole file. The parser's own rendering of an error quotes the line, which may hold a password.
pub fn parse(text: &str) -> Result<DeValue<'_>> {
    let problem = |error: toml::de::Error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = text.get(at..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let fix = if line.contains(LOOKALIKES) {
            "the line has a no-break space or a curly quote; retype it with plain ones"
        } else {
            "write each setting once, as name = \"value\""
        };
        Problem { at, message: format!("not valid TOML: {}; {fix}", error.message()) }
    };
    Ok(DeValue::Table(DeTable::parse(text).map_err(problem)?.into_inner()))
}

impl<'a> Entry<'a> {
    pub fn root(value: &'a DeValue<'a>, variables: Variables<'a>) -> Entry<'a> {
        Entry { name: String::new(), at: 0, value, variables }
    }

    fn child(&self, key: &str, value: &'a Spanned<DeValue<'a>>) -> Entry<'a> {
        let name = [&self.name, key].iter().filter(|part| !part.is_empty()).join(".");
        Entry { name, at: value.span().start, value: value.get_ref(), variables: self.variables }
    }

    pub fn problem(&self, message: impl Display) -> Problem {
        Problem { at: self.at, message: format!("{}: {message}", self.name) }
    }

    /// Any single value as text, so `ttl = 300` and `preload = "${PRELOAD}"` need no cases of their own.
    pub fn text(&self) -> Result<String> {
        match self.value {
            DeValue::String(text) => expand(text, self.variables).map_err(|fix| self.problem(fix)),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map(|number| number.to_string())
                .map_err(|_| self.problem("this number is too large")),
            DeValue::Float(number) => Ok(number.as_str().into()),
            DeValue::Boolean(truth) => Ok(truth.to_string()),
            other => {
                Err(self.problem(format!("write one value in quotes here (found: {})", other.type_str())))
            }
        }
    }

    /// Reads the text through `parse`, whose error is the fix. The value is never quoted: it may be a secret.
    pub fn parse<T, E: Display>(&self, parse: impl FnOnce(&str) -> std::result::Result<T, E>) -> Result<T> {
        parse(self.text()?.trim()).map_err(|fix| self.problem(fix))
    }

    pub fn is_list(&self) -> bool {
        self.value.is_array()
    }

    pub fn is_table(&self) -> bool {
        self.value.is_table()
    }

    /// A list's items. A single value is a list of one.
    pub fn items(&self) -> Vec<Entry<'a>> {
        match self.value {
            DeValue::Array(items) => items.iter().map(|item| self.child("", item)).collect(),
            _ => vec![self.clone()],
        }
    }

    pub fn table(&self) -> Result<Table<'a>> {
        match self.value {
            DeValue::Table(entries) => Ok(Table { entry: self.clone(), entries }),
            _ => Err(self.problem("this must be a named section, such as [route.users] or [backend.db]")),
        }
    }
}

impl<'a> Table<'a> {
    pub fn problem(&self, message: impl Display) -> Problem {
        self.entry.problem(message)
    }

    /// A problem on the line of `key`.
    pub fn problem_at(&self, key: &str, message: impl Display) -> Problem {
        self.get(key).as_ref().unwrap_or(&self.entry).problem(message)
    }

    pub fn forbid(&self, keys: &[&str], fix: &str) -> Result<()> {
        keys.iter().find_map(|key| self.get(key)).map_or(Ok(()), |entry| Err(entry.problem(fix)))
    }

    /// Keys and values, in the order of the file.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Entry<'a>)> {
        let entries = self.entries.iter().sorted_by_key(|(key, _)| key.span().start);
        entries.map(|(key, value)| (&**key.get_ref(), self.entry.child(key.get_ref(), value)))
    }

    /// Call it first: a misspelt key explains more than the missing one that it was meant to be.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        match self.entries().find(|(key, _)| !known.contains(key)) {
            Some((key, entry)) => Err(entry.problem(format!("unknown key; {}", suggest(key, known)))),
            None => Ok(()),
        }
    }

    pub fn get(&self, key: &str) -> Option<Entry<'a>> {
        self.entries.get(key).map(|value| self.entry.child(key, value))
    }

    pub fn require(&self, key: &str, example: &str) -> Result<Entry<'a>> {
        self.get(key).ok_or_else(|| self.problem(format!("`{key}` is missing; add {key} = {example:?}")))
    }

    pub fn optional<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        self.get(key).map(|entry| entry.parse(parse)).transpose()
    }
}

/// The known word that `word` is a likely misspelling of.
pub fn nearest<'k>(word: &str, known: &[&'k str]) -> Option<&'k str> {
    let word = word.to_lowercase();
    let distances = known.iter().map(|name| (strsim::damerau_levenshtein(&word, name), *name));
    distances.filter(|(distance, name)| *distance <= name.len().div_ceil(4)).min().map(|(_, name)| name)
}

/// What to write instead of an unknown word.
pub fn suggest(word: &str, known: &[&str]) -> String {
    match nearest(word, known) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
