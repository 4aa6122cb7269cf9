//! The two-way mapping between a route's keys and the names of objects or files.
//!
//! It is one to one, so a listing or an event names exactly one key. A name with a `.`, `..` or
//! empty segment has no key: servers resolve such names to other objects, even in other buckets.
//! Nor has one with a backslash, which SeaweedFS reads as a slash.

use crate::document::{self, Table};
use crate::template::{Capture, Kind, Template};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectNames {
    key: Template,
    /// A name is `prefix`, `middle`, `suffix`. They are kept apart because a template matches only
    /// text as short as a key, and names may be longer.
    prefix: String,
    /// From the first capture to the last, each of the kind that it has in the key.
    middle: Option<Template>,
    suffix: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ObjectNamesError {
    #[error("{{{0}}} is not a capture of the route's key; use the key's own capture names")]
    Unknown(String),
    #[error(
        "the key's capture {{{0}}} is missing from the object name; add it, so that an object has one key"
    )]
    Unused(String),
    #[error(
        "an object name cannot have a backslash, or an empty, \".\" or \"..\" segment; remove it, or the / at either end"
    )]
    BadSegment,
}

impl ObjectNames {
    /// What `explain` says of a key that names no object.
    pub(super) const NO_OBJECT: &str =
        "nothing: the key has a backslash or an empty, . or .. segment, or is a second spelling";

    /// The key of a `[route]` that [`ObjectNames::read`] reads, and what to tell someone who gives another.
    pub(super) const KEYS: &[&str] = &["object"];
    pub(super) const ADVICE: &str = "name the object or file with `object`";

    pub(super) fn read(route: &Table, key: &Template) -> document::Result<ObjectNames> {
        let object = route.optional("object", str::parse::<Template>)?;
        let blamed = if object.is_some() { "object" } else { "key" };
        ObjectNames::new(key, object.as_ref()).map_err(|fix| route.problem_at(blamed, fix))
    }

    /// Without an `object` template, an object is named by the key itself.
    pub fn new(key: &Template, object: Option<&Template>) -> Result<ObjectNames, ObjectNamesError> {
        let object = object.unwrap_or(key);
        let kind_in = |template: &Template, name: &str| {
            template.fields().iter().find(|field| field.name == name).map(|field| field.kind)
        };
        if !object.render(|_| Some('x')).is_some_and(|sample| is_plain(&sample)) {
            return Err(ObjectNamesError::BadSegment);
        }
        let (mut middle, mut suffix) = (String::new(), "");
        for field in object.fields() {
            let kind = kind_in(key, &field.name).ok_or(ObjectNamesError::Unknown(field.name.clone()))?;
            middle += &suffix.replace('{', "{{").replace('}', "}}");
            middle += &format!("{{{}{}}}", field.name, if kind == Kind::Int { ":int" } else { "" });
            suffix = &field.suffix;
        }
        if let Some(field) = key.fields().iter().find(|field| kind_in(object, &field.name).is_none()) {
            return Err(ObjectNamesError::Unused(field.name.clone()));
        }
        Ok(ObjectNames {
            key: key.clone(),
            prefix: object.prefix().into(),
            middle: middle.parse().ok(),
            suffix: suffix.into(),
        })
    }

    /// The text that every name starts with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The object that the key with these captures names.
    pub fn object(&self, captures: &[Capture]) -> Option<String> {
        let middle = match &self.middle {
            Some(middle) => String::from_utf8(translate(captures, &self.key, middle)?).ok()?,
            None => String::new(),
        };
        Some([&*self.prefix, &middle, &self.suffix].concat()).filter(|name| is_plain(name))
    }

    /// The key that names `object`.
    pub fn key(&self, object: &str) -> Option<Vec<u8>> {
        let text = object.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix)?;
        match &self.middle {
            _ if !is_plain(object) => None,
            Some(middle) => translate(&middle.captures(text.as_bytes())?, middle, &self.key),
            None => self.key.key(&[]).filter(|_| text.is_empty()),
        }
    }

    /// Text that starts the name of every object whose key starts with `key_prefix`, or `None` if
    /// there can be no such object.
    pub fn listing_prefix(&self, key_prefix: &[u8]) -> Option<String> {
        let literal = self.key.prefix().as_bytes();
        let Some(rest) = key_prefix.strip_prefix(literal) else {
            return literal.starts_with(key_prefix).then(|| self.prefix.clone());
        };
        let mut prefix = self.prefix.clone();
        if let (Some(first), Some(middle)) = (self.key.fields().first(), &self.middle)
            && middle.fields()[0].name == first.name
        {
            let text = rest.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            // The first capture runs at least to where the text after it could begin.
            let end = first.suffix.chars().next().and_then(|next| text.find(next)).unwrap_or(text.len());
            // MinIO refuses a prefix that ends in a segment of dots, though a name may go on from there.
            prefix += text[..end].trim_end_matches('.');
        }
        is_plain(&format!("{prefix}x")).then_some(prefix)
    }
}

/// Writes captures of `from` with `to`, which has the same names in any order.
fn translate(captures: &[Capture], from: &Template, to: &Template) -> Option<Vec<u8>> {
    let reordered = to.fields().iter().map(|field| from.named(captures, &field.name).cloned());
    to.key(&reordered.collect::<Option<Vec<_>>>()?)
}

fn is_plain(name: &str) -> bool {
    !name.contains(['\0', '\\']) && name.split('/').all(|segment| !matches!(segment, "" | "." | ".."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn try_names(key: &str, object: &str) -> Result<ObjectNames, ObjectNamesError> {
        ObjectNames::new(&key.parse().unwrap(), Some(&object.parse().unwrap()))
    }

    fn object_of(names: &ObjectNames, key: &str) -> Option<String> {
        names.object(&names.key.captures(key.as_bytes())?)
    }

    #[test]
    fn keys_and_objects_map_both_ways() {
        let long = "n".repeat(248);
        for (key_template, object_template, key, object) in [
            ("recs:{id:int}", "recs/{id}.json", "recs:7", "recs/7.json"),
            ("{id:int}:{name}", "{name}-{id}", "7:a-b", "a-b-7"),
            ("{a}:{b}", "{a}{{x}}{b}", "1:2", "1{x}2"),
            ("news", "pages/news.html", "news", "pages/news.html"),
            ("p:{name}", "posters/{name}.jpg", &format!("p:{long}"), &format!("posters/{long}.jpg")),
        ] {
            let names = try_names(key_template, object_template).unwrap();
            assert_eq!(object_of(&names, key).unwrap(), object);
            assert_eq!(names.key(object).unwrap(), key.as_bytes());
        }
    }

    #[test]
    fn other_spellings_name_nothing() {
        let posters = try_names("p/{name}", "p/{name}").unwrap();
        for name in ["p/../secret", "p/./a", "p//a", "p/a/", "p/..", "p/a\0", "p/..\\secret", "p/a\\b"] {
            assert_eq!((object_of(&posters, name), posters.key(name)), (None, None), "{name}");
        }
        assert_eq!(try_names("recs:{id:int}", "recs/{id}.json").unwrap().key("recs/007.json"), None);
        assert_eq!(try_names("news", "news.html").unwrap().key("news.html.bak"), None);
    }

    #[test]
    fn an_object_has_one_key_and_lies_under_the_prefix_of_any_start_of_it() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut mapped = 0;
        for object_template in ["o/{a}/{b}", "{b}.{a}", "{a}:{b}/x"] {
            let names = try_names("k{a}:{b}", object_template).unwrap();
            for _ in 0..5000 {
                let tail = (0..rng.usize(3..8)).map(|_| rng.choice(['x', 'é', ':', '/', '.']).unwrap());
                let key: String = std::iter::once('k').chain(tail).collect();
                let Some(object) = object_of(&names, &key) else { continue };
                assert_eq!(names.key(&object).unwrap(), key.as_bytes());
                let prefix = names.listing_prefix(&key.as_bytes()[..rng.usize(..=key.len())]).unwrap();
                assert!(object.starts_with(&prefix), "{key} {object} {prefix}");
                mapped += 1;
            }
        }
        assert!(mapped > 1000, "{mapped}");
    }

    #[test]
    fn a_key_prefix_narrows_the_listing() {
        let names = try_names("p:{name}", "posters/{name}.jpg").unwrap();
        assert_eq!(names.listing_prefix(b"p:2024/a").unwrap(), "posters/2024/a");
        assert_eq!(names.listing_prefix(b"").unwrap(), "posters/");
        assert_eq!(names.listing_prefix(b"q"), None);
        assert_eq!(names.listing_prefix(b"p:../a"), None);
    }

    #[test]
    fn mistakes_are_named() {
        assert_eq!(try_names("r:{id}", "r/{name}"), Err(ObjectNamesError::Unknown("name".into())));
        assert_eq!(try_names("r:{id}:{v}", "r/{id}"), Err(ObjectNamesError::Unused("v".into())));
        assert_eq!(try_names("r:{id}", "/r/{id}"), Err(ObjectNamesError::BadSegment));
    }
}
