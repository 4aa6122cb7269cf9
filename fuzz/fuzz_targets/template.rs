//! Route templates. The input is two templates and a key, a line each.
#![no_main]

use std::collections::BTreeSet;

use larder::command::MAX_KEY;
use larder::template::{Kind, Template};

/// Matching as it is defined: try every end for every capture.
fn matches_slowly(template: &Template, key: &[u8]) -> bool {
    if key.len() > MAX_KEY || !key.starts_with(template.prefix().as_bytes()) {
        return false;
    }
    let mut starts = BTreeSet::from([template.prefix().len()]);
    for field in template.fields() {
        starts = (0..=key.len())
            .filter(|&end| key[end..].starts_with(field.suffix.as_bytes()))
            .filter(|&end| starts.range(..end).any(|&start| is_capture(field.kind, &key[start..end])))
            .map(|end| end + field.suffix.len())
            .collect();
    }
    starts.contains(&key.len())
}

fn is_capture(kind: Kind, bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| {
        kind == Kind::Text
            || text.parse::<i64>().is_ok_and(|number| number.to_string() == text)
            || text.parse::<u64>().is_ok_and(|number| number.to_string() == text)
    })
}

/// Whether the template matches the key, after checking all that follows from that.
fn check(template: &Template, key: &[u8]) -> bool {
    let matches = template.matches(key);
    assert_eq!(matches, matches_slowly(template, key));
    let spelled_again = template.captures(key).and_then(|captures| template.key(&captures));
    assert_eq!(spelled_again.as_deref(), matches.then_some(key), "one row has one spelling");
    matches
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.splitn(3, |&byte| byte == b'\n');
    let mut template = || str::from_utf8(lines.next()?).ok()?.parse::<Template>().ok();
    let (Some(first), Some(second), Some(key)) = (template(), template(), lines.next()) else { return };

    // A random key seldom matches, so the same bytes also fill in the first template's captures.
    let mut pieces = key.split(|&byte| byte == b' ');
    let filled = first.render(|_| str::from_utf8(pieces.next()?).ok()).unwrap_or_default();
    let overlap = first.overlaps(&second);
    assert_eq!(overlap, second.overlaps(&first));
    for key in [key, filled.as_bytes()] {
        let both = check(&first, key) & check(&second, key);
        assert!(overlap || !both, "a key matches two templates that are said not to overlap");
    }
});
