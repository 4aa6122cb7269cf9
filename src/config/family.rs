//! What every `[route.NAME]` says of its family of keys, checked against the routes before it. A route
//! without a `backend` has nothing more.

use crate::cache::FamilyOptions;
use crate::command::MAX_KEY;
use crate::document::values::{self, show_size};
use crate::document::{Result, Table};
use crate::template::Template;

pub const KEYS: [&str; 3] = ["key", "reserve", "compress"];
/// Anything less is a number of MiB that lost its unit.
const LEAST_RESERVE: usize = 64 << 10;

pub fn read(name: &str, table: &Table, earlier: &[FamilyOptions], memory: usize) -> Result<FamilyOptions> {
    Ok(FamilyOptions {
        name: name.into(),
        key: table.require("key", "user:{id:int}")?.parse(|text| key_template(text, earlier))?,
        reserve: table.optional("reserve", |text| reserve(text, earlier, memory))?.unwrap_or(0),
        compress: table.optional("compress", values::switch)?,
    })
}

fn key_template(text: &str, earlier: &[FamilyOptions]) -> values::Result<Template> {
    let key = text.parse::<Template>().map_err(|fix| fix.to_string())?;
    if key.literal_len() + key.fields().len() > MAX_KEY {
        return Err(format!("no key of {MAX_KEY} bytes or fewer can match; shorten it"));
    }
    let ties =
        |other: &&FamilyOptions| other.key.literal_len() == key.literal_len() && other.key.overlaps(&key);
    match earlier.iter().find(ties) {
        Some(FamilyOptions { name, key, .. }) => Err(format!(
            "some keys match both this and route {name} ({key}), and neither is more literal; \
             give one a prefix or suffix of its own"
        )),
        None => Ok(key),
    }
}

fn reserve(text: &str, earlier: &[FamilyOptions], memory: usize) -> values::Result<usize> {
    let bytes = values::size(text)?;
    let total = earlier.iter().fold(bytes, |total, route| total.saturating_add(route.reserve));
    if (1..LEAST_RESERVE).contains(&bytes) {
        Err("write a size of at least 64KiB, with its unit, such as \"64MiB\"".into())
    } else if total > memory {
        let (total, memory) = (show_size(total), show_size(memory));
        Err(format!(
            "the reserves come to {total}, but the memory is {memory}; lower them, or raise `memory`"
        ))
    } else {
        Ok(bytes)
    }
}
