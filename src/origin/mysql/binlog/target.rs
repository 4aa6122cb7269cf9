//! From the values of a changed row's tied columns to the key, or the group of keys, that it drops.

use crate::groups::Grouping;
use crate::origin::Changes;
use crate::origin::mysql::key::write_key;
use crate::template::Template;

#[derive(Debug)]
pub enum Target {
    /// There is a value for each capture, and it has one spelling.
    Key(Template),
    Group(Grouping),
}

impl Target {
    pub fn add(&self, route: usize, values: &[Vec<u8>], changes: &mut Changes) {
        match self {
            Target::Key(template) => {
                let mut key = Vec::new();
                let write_value = |n: usize, key: &mut Vec<u8>| values.get(n).map(|value| key.extend(value));
                if write_key(template, &mut key, write_value).is_some() {
                    changes.keys.push((route, key));
                }
            }
            Target::Group(grouping) => match grouping.group_of_values(values) {
                Some(group) => {
                    changes.groups.push((route, group));
                    if grouping.captures.iter().any(|(_, collation)| collation.is_some()) {
                        changes.groups.push((route, grouping.undecided()));
                    }
                }
                None => {
                    changes.purge(route, "a changed row has text that only the server can compare with keys")
                }
            },
        }
    }
}
