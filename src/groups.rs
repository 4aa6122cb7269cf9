//! Groups of keys that one changed row drops together: all the pages of a list, or every spelling of a
//! name. A group is known only by a hash, so nobody has to list its keys.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::template::Template;

/// A key is in at most this many groups, one for each of its route's groupings.
pub const MOST_GROUPINGS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group(pub u64);

/// One way to group a route's keys: by the values of some of their captures.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// Its place among the route's groupings.
    pub number: usize,
    /// Each capture, with the collation under which its values are compared unless that is byte for byte.
    pub captures: Vec<(usize, Option<Arc<Collation>>)>,
}

impl Grouping {
    /// The group of the keys whose captures equal `values`. It is `None` if the collation cannot tell.
    pub fn group_of_values(&self, values: &[Vec<u8>]) -> Option<Group> {
        let mut hash = self.undecided().0;
        for ((_, collation), value) in self.captures.iter().zip(values) {
            hash = match collation {
                Some(collation) => xxh3_64_with_seed(&collation.sort_key(str::from_utf8(value).ok()?)?, hash),
                None => xxh3_64_with_seed(value, hash),
            };
        }
        Some(Group(hash))
    }

    /// The group of the keys that might equal any value. Every change drops it too.
    pub fn undecided(&self) -> Group {
        Group(self.number as u64)
    }

    pub fn group_of_key(&self, template: &Template, key: &[u8]) -> Group {
        let group = || {
            let captures = template.captures(key)?;
            let value = |(capture, _): &(usize, _)| Some(captures.get(*capture)?.to_string().into_bytes());
            self.group_of_values(&self.captures.iter().map(value).collect::<Option<Vec<_>>>()?)
        };
        group().unwrap_or(self.undecided())
    }
}

/// A database's collation, as the weights that the database gives to single characters.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Collation {
    /// By character: where its weight lies in `weights`. One that has none may depend on its neighbours.
    places: Vec<Option<(u32, u8)>>,
    weights: Vec<u8>,
}

impl Collation {
    pub fn add(&mut self, character: char, weight: &[u8]) {
        self.places.resize(self.places.len().max(character as usize + 1), None);
        self.places[character as usize] =
            u8::try_from(weight.len()).ok().map(|len| (self.weights.len() as u32, len));
        self.weights.extend_from_slice(weight);
    }

    fn weight(&self, character: char) -> Option<&[u8]> {
        let (start, len) = (*self.places.get(character as usize)?)?;
        Some(&self.weights[start as usize..][..len.into()])
    }

    /// Bytes that are the same for texts that are equal. Most collations ignore spaces at the end.
    fn sort_key(&self, text: &str) -> Option<Vec<u8>> {
        let mut key = Vec::with_capacity(2 * text.len());
        for character in text.chars() {
            key.extend_from_slice(self.weight(character)?);
        }
        let space = self.weight(' ')?;
        while !space.is_empty() && key.ends_with(space) {
            key.truncate(key.len() - space.len());
        }
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_and_the_keys_that_equal_it_share_a_group() {
        let mut collation = Collation::default();
        for (characters, weight) in [("aAá", &b"a"[..]), ("sS", b"s"), ("ß", b"ss"), (" ", b" ")] {
            characters.chars().for_each(|character| collation.add(character, weight));
        }
        let grouping = Grouping { number: 0, captures: vec![(0, Some(collation.into()))] };
        let of_key =
            |key: &str| grouping.group_of_key(&"k:{name}:{page:int}".parse().unwrap(), key.as_bytes());
        let row = grouping.group_of_values(&["áß ".into()]).unwrap();
        assert_eq!(["k:ass:1", "k:ASs:2", "k:aß:1"].map(of_key), [row; 3]);
        assert!(!["k:sas:1", "k:as:1"].map(of_key).contains(&row));
        assert_eq!(of_key("k:a🎬:1"), grouping.undecided());
        assert_eq!(grouping.group_of_values(&["a🎬".into()]), None);
    }
}
