//! Key templates such as `user:{id:int}`: matching keys, and writing them from captures.
//!
//! A key and its captures determine each other, so one origin row has one spelling.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::command::MAX_KEY;

/// Bounds the work of matching one key.
pub const MAX_CAPTURES: usize = 8;
/// `-9223372036854775808` and `18446744073709551615` are both this long.
const LONGEST_INT: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Any UTF-8 that is not empty.
    Text,
    /// An integer from `i64::MIN` to `u64::MAX`, with no `+`, leading zero or `-0`.
    Int,
}

/// The part of a key that one `{name}` stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Capture {
    Text(String),
    Int(i128),
}

impl fmt::Display for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Capture::Text(text) => text.fmt(f),
            Capture::Int(number) => number.fmt(f),
        }
    }
}

impl Kind {
    /// Reads `bytes` as this kind of capture.
    pub fn capture(self, bytes: &[u8]) -> Option<Capture> {
        match self {
            Kind::Text => text(bytes).map(|text| Capture::Text(text.to_owned())),
            Kind::Int => canonical_int(bytes).map(Capture::Int),
        }
    }

    fn accepts(self, bytes: &[u8]) -> bool {
        match self {
            Kind::Text => text(bytes).is_some(),
            Kind::Int => canonical_int(bytes).is_some(),
        }
    }
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.is_empty())
}

fn canonical_int(bytes: &[u8]) -> Option<i128> {
    if !matches!(bytes, [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]) {
        return None;
    }
    let number = str::from_utf8(bytes).ok()?.parse().ok()?;
    (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&number).then_some(number)
}

/// One `{name}` and the literal text after it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub name: String,
    pub kind: Kind,
    pub suffix: String,
}

/// Literal text with `{name}` and `{name:int}` captures. `{{` and `}}` are literal braces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Template {
    source: String,
    prefix: String,
    fields: Vec<Field>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("the template is empty; write one such as \"user:{{id:int}}\"")]
    Empty,
    #[error("a brace is not paired; write {{name}} for a capture, or double the brace to keep it")]
    Unpaired,
    #[error("{{{0}}} is not a capture; write {{name}} or {{name:int}}, with letters, digits and _")]
    BadCapture(String),
    #[error("the capture {{{0}}} appears twice; give each its own name")]
    Repeated(String),
    #[error("two captures touch; put a separator such as \":\" before {{{0}}}")]
    Adjacent(String),
    #[error("a template holds at most {MAX_CAPTURES} captures")]
    TooMany,
}

impl FromStr for Template {
    type Err = TemplateError;

    fn from_str(source: &str) -> Result<Template, TemplateError> {
        if source.is_empty() {
            return Err(TemplateError::Empty);
        }
        let mut template = Template { source: source.into(), prefix: String::new(), fields: Vec::new() };
        let mut rest = source;
        while let Some(first) = rest.chars().next() {
            let brace = matches!(first, '{' | '}');
            rest = &rest[first.len_utf8()..];
            if brace && rest.starts_with(first) {
                rest = &rest[1..];
            } else if brace {
                let closed = rest.split_once('}').filter(|_| first == '{');
                let (inside, after) = closed.ok_or(TemplateError::Unpaired)?;
                template.add_field(inside)?;
                rest = after;
                continue;
            }
            let last = template.fields.last_mut();
            last.map_or(&mut template.prefix, |field| &mut field.suffix).push(first);
        }
        Ok(template)
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

type Spans = [Range<usize>; MAX_CAPTURES];
/// For each field, the offsets at which it is known not to match. It keeps backtracking polynomial.
type DeadEnds = [[u64; MAX_KEY.div_ceil(64)]; MAX_CAPTURES];

impl Template {
    fn add_field(&mut self, inside: &str) -> Result<(), TemplateError> {
        let (name, kind) = match inside.strip_suffix(":int") {
            Some(name) => (name, Kind::Int),
            None => (inside, Kind::Text),
        };
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            return Err(TemplateError::BadCapture(inside.into()));
        } else if self.fields.iter().any(|field| field.name == name) {
            return Err(TemplateError::Repeated(name.into()));
        } else if self.fields.last().is_some_and(|field| field.suffix.is_empty()) {
            return Err(TemplateError::Adjacent(name.into()));
        } else if self.fields.len() == MAX_CAPTURES {
            return Err(TemplateError::TooMany);
        }
        self.fields.push(Field { name: name.into(), kind, suffix: String::new() });
        Ok(())
    }

    /// The literal text before the first capture.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// The bytes of literal text. Of two matching templates, the one with more wins.
    pub fn literal_len(&self) -> usize {
        self.prefix.len() + self.fields.iter().map(|field| field.suffix.len()).sum::<usize>()
    }

    #[inline]
    pub fn matches(&self, key: &[u8]) -> bool {
        key.starts_with(self.prefix.as_bytes()) && self.split(key).is_some()
    }

    /// The captures of `key`, in the order of [`Template::fields`]. Each is as short as it can be.
    pub fn captures(&self, key: &[u8]) -> Option<Vec<Capture>> {
        let spans = self.split(key)?;
        self.fields.iter().zip(spans).map(|(field, span)| field.kind.capture(&key[span])).collect()
    }

    /// The key whose captures are exactly these, if there is one.
    pub fn key(&self, captures: &[Capture]) -> Option<Vec<u8>> {
        let mut values = captures.iter();
        let key = self.render(|_| values.next())?.into_bytes();
        (self.captures(&key)? == captures).then_some(key)
    }

    /// Writes the template with what `value_of` gives for each name.
    pub fn render<D: fmt::Display>(&self, mut value_of: impl FnMut(&str) -> Option<D>) -> Option<String> {
        use fmt::Write;
        let mut text = self.prefix.clone();
        for field in &self.fields {
            write!(text, "{}{}", value_of(&field.name)?, field.suffix).ok()?;
        }
        Some(text)
    }

    /// The capture called `name`, among captures that this template produced.
    pub fn named<'a>(&self, captures: &'a [Capture], name: &str) -> Option<&'a Capture> {
        captures.get(self.fields.iter().position(|field| field.name == name)?)
    }

    fn split(&self, key: &[u8]) -> Option<Spans> {
        let mut spans = Spans::default();
        let found = key.len() <= MAX_KEY
            && key.starts_with(self.prefix.as_bytes())
            && self.split_from(0, key, self.prefix.len(), &mut spans, &mut DeadEnds::default());
        found.then_some(spans)
    }

    fn split_from(&self, n: usize, key: &[u8], start: usize, spans: &mut Spans, dead: &mut DeadEnds) -> bool {
        let Some(field) = self.fields.get(n) else {
            return start == key.len();
        };
        let (word, bit) = (start / 64, 1 << (start % 64));
        if dead[n][word] & bit != 0 {
            return false;
        }
        let suffix = field.suffix.as_bytes();
        let mut latest = key.len().saturating_sub(suffix.len());
        let earliest = if n + 1 == self.fields.len() { latest } else { 0 }.max(start + 1);
        if field.kind == Kind::Int {
            latest = latest.min(start + LONGEST_INT);
        }
        for end in earliest..=latest {
            if key[end..].starts_with(suffix)
                && self.split_from(n + 1, key, end + suffix.len(), spans, dead)
                && field.kind.accepts(&key[start..end])
            {
                spans[n] = start..end;
                return true;
            }
        }
        dead[n][word] |= bit;
        false
    }

    /// Whether some key could match both templates.
    pub fn overlaps(&self, other: &Template) -> bool {
        let (ours, theirs) = (self.steps(), other.steps());
        let (mut seen, mut open) = (HashSet::new(), vec![(0, 0)]);
        while let Some((i, j)) = open.pop() {
            if !seen.insert((i, j)) {
                continue;
            }
            let (a, b) = (ours.get(i), theirs.get(j));
            if a.is_none() && b.is_none() {
                return true;
            }
            open.extend(a.filter(|a| a.optional).map(|_| (i + 1, j)));
            open.extend(b.filter(|b| b.optional).map(|_| (i, j + 1)));
            if let (Some(a), Some(b)) = (a, b)
                && a.low.max(b.low) <= a.high.min(b.high)
            {
                open.push((i + usize::from(!a.repeats), j + usize::from(!b.repeats)));
            }
        }
        false
    }

    fn steps(&self) -> Vec<Step> {
        let one = |low, high| Step { low, high, optional: false, repeats: false };
        let more = |low, high| Step { low, high, optional: true, repeats: true };
        let mut steps: Vec<Step> = self.prefix.bytes().map(|byte| one(byte, byte)).collect();
        for field in &self.fields {
            if field.kind == Kind::Int {
                steps.push(Step { optional: true, ..one(b'-', b'-') });
                steps.extend([one(b'0', b'9'), more(b'0', b'9')]);
            } else {
                steps.extend([one(0, 255), more(0, 255)]);
            }
            steps.extend(field.suffix.bytes().map(|byte| one(byte, byte)));
        }
        steps
    }
}

/// One position of a template read as a regular expression.
struct Step {
    low: u8,
    high: u8,
    optional: bool,
    repeats: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(source: &str) -> Template {
        source.parse().unwrap()
    }

    #[test]
    fn an_integer_has_one_spelling() {
        let users = template("user:{id:int}");
        for id in ["0", "7", "-7", "18446744073709551615", "-9223372036854775808"] {
            let captures = users.captures(format!("user:{id}").as_bytes()).unwrap();
            assert_eq!(captures, [Capture::Int(id.parse().unwrap())]);
        }
        for id in ["", "007", "7x", "+7", "-0", " 7", "7.0", "18446744073709551616"] {
            assert!(!users.matches(format!("user:{id}").as_bytes()), "{id}");
        }
        assert!(!users.matches(b"USER:7"));
    }

    #[test]
    fn captures_that_would_read_back_differently_have_no_key() {
        let pair = template("{a}:{b}");
        let text = |a: &str, b: &str| [Capture::Text(a.into()), Capture::Text(b.into())];
        assert_eq!(pair.key(&text("x", "y:z")).unwrap(), b"x:y:z");
        assert_eq!(pair.key(&text("x:y", "z")), None);
        assert_eq!(pair.key(&text("x", &"y".repeat(250))), None);
        assert_eq!(template("{a}:{n:int}").captures(b"x:y:1").unwrap()[0].to_string(), "x:y");
    }

    #[test]
    fn a_hostile_key_is_refused_without_exponential_work() {
        let many = template("{a}:{b}:{c}:{d}:{e}:{f}:{g}:{h}!");
        assert!(!many.matches(&[b':'; 250]));
    }

    #[test]
    fn overlap_needs_a_common_key() {
        let overlap = |a, b| template(a).overlaps(&template(b));
        assert!(overlap("user:{id:int}", "user:{name}"));
        assert!(overlap("a{x}", "{x}b"));
        assert!(!overlap("user:{id}", "recs:{id}"));
        assert!(!overlap("u:{id:int}.a", "u:{id:int}.b"));
        assert!(!overlap("a{id:int}", "{id:int}b"));
    }

    #[test]
    fn mistakes_are_named() {
        let error = |source: &str| source.parse::<Template>().unwrap_err();
        assert_eq!(error("user:{id"), TemplateError::Unpaired);
        assert_eq!(error("{id:float}"), TemplateError::BadCapture("id:float".into()));
        assert_eq!(error("{a}{b}"), TemplateError::Adjacent("b".into()));
        assert_eq!(error("{a}:{a}"), TemplateError::Repeated("a".into()));
        assert!(template("{{tag}}:{id}").matches(b"{tag}:1"));
    }
}
