//! Prefetch rules: from a key that was read to the keys that will be read next.

use std::borrow::Cow;
use std::sync::Weak;

use serde_json::Value as Json;
use tokio::sync::mpsc;

use super::{Cache, Route};
use crate::clock::Time;
use crate::command::MAX_KEY;
use crate::memory::Value;
use crate::store::{Errands, Purpose, Trigger};

/// Reads whose rules wait to be run. More are dropped.
pub const MAX_TRIGGERS: usize = 1024;
/// Rules in one chain.
const MAX_DEPTH: u8 = 4;
/// Keys that one read may ask for.
const MAX_FAN_OUT: usize = 256;
/// The largest value that a JSONPath rule reads.
const MAX_JSON: usize = 512 << 10;
/// A parsed document is outside the budget, and one of small objects takes a hundred times its size.
/// So only as much of its start is parsed as fits in this: about 6,000 objects, or 60,000 numbers.
const MAX_PARSED: usize = 6 << 20;
/// Keys that are looked up before their loads are queued, where the bound on the queue applies.
const KEYS_AT_ONCE: usize = 1024;

pub async fn follow_rules(cache: Weak<Cache>, mut fired: mpsc::Receiver<Trigger>) {
    let mut triggers = Vec::new();
    while fired.recv_many(&mut triggers, 64).await > 0 {
        let Some(cache) = cache.upgrade() else { return };
        let mut errands = Errands::default();
        for trigger in triggers.drain(..) {
            if let Some(route) = cache.route_by_id(trigger.route) {
                let keys = targets(&route, &trigger);
                let allowed = if trigger.depth < MAX_DEPTH { MAX_FAN_OUT } else { 0 };
                route.tally().counts.prefetch_dropped += keys.len().saturating_sub(allowed) as u64;
                cache.prefetch(
                    keys.iter().take(allowed).map(String::as_bytes),
                    trigger.depth + 1,
                    &mut errands,
                );
            }
        }
        cache.run_errands(&mut errands);
    }
}

fn targets(route: &Route, trigger: &Trigger) -> Vec<String> {
    let template = &route.options.key;
    let captures = template.captures(&trigger.key).unwrap_or_default();
    let document = trigger.value.as_ref().and_then(|value| {
        let complain = |why: &String| {
            route.tally().counts.prefetch_malformed += 1;
            route.warn(
                &route.state.malformed_json,
                format_args!("cannot prefetch from {}: {why}", trigger.key.escape_ascii()),
            );
        };
        parse(value).inspect_err(complain).ok()
    });
    let mut keys = Vec::new();
    for rule in &route.options.prefetch {
        let render = |value: Option<String>| {
            rule.key.render(|name| match &value {
                Some(value) if name == "value" => Some(value.clone()),
                _ => template.named(&captures, name).map(ToString::to_string),
            })
        };
        match (&rule.each, &document) {
            (None, _) => keys.extend(render(None)),
            (Some(path), Some(document)) => {
                keys.extend(path.query(document).iter().filter_map(|node| match node {
                    Json::String(text) => render(Some(text.clone())),
                    Json::Number(number) => render(Some(number.to_string())),
                    _ => None,
                }))
            }
            (Some(_), None) => {}
        }
    }
    keys
}

/// The error gives a position, and nothing of the value.
fn parse(value: &Value) -> Result<Json, String> {
    if value.as_ref().len() > MAX_JSON {
        return Err(format!("the value is over the {} KiB that a JSONPath rule reads", MAX_JSON >> 10));
    }
    let bytes = value.as_ref().to_vec();
    serde_json::from_slice(&affordable_start(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)))
        .map_err(|error| format!("the value is not JSON, at line {} column {}", error.line(), error.column()))
}

/// The document, cut at the comma where its parsed form would pass [`MAX_PARSED`], and closed again.
fn affordable_start(json: &[u8]) -> Cow<'_, [u8]> {
    // What serde_json allocates for an object's first node, an array's first buffer, and one more element.
    const OBJECT: usize = 720;
    const ARRAY: usize = 144;
    const ELEMENT: usize = 96;
    let (mut closers, mut size, mut in_string) = (Vec::new(), 0, false);
    let mut bytes = json.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'{' | b'[' => {
                let (closer, cost) = if *byte == b'{' { (b'}', OBJECT) } else { (b']', ARRAY) };
                closers.push(closer);
                size += cost;
            }
            b'}' | b']' => _ = closers.pop(),
            b',' if size < MAX_PARSED => size += ELEMENT,
            b',' => return json[..at].iter().chain(closers.iter().rev()).copied().collect(),
            _ => {}
        }
    }
    json.into()
}

impl Cache {
    /// Loads routed keys in the background, unless they are cached. Others are ignored.
    pub fn prefetch<'a>(&self, keys: impl Iterator<Item = &'a [u8]>, depth: u8, errands: &mut Errands) {
        let now = Time::now();
        for key in keys.filter(|key| key.len() <= MAX_KEY) {
            self.store.load_ahead(self.store.key(key), Purpose::Prefetch { depth }, now, errands);
            if errands.loads.len() + errands.triggers.len() >= KEYS_AT_ONCE {
                self.run_errands(errands);
            }
        }
    }

    /// Hands on the reads whose rules are to run. They hold copies of values, so they must not pile up.
    #[inline]
    pub fn queue_triggers(&self, errands: &mut Errands) {
        if !errands.triggers.is_empty() {
            std::mem::take(&mut errands.triggers).into_iter().for_each(|trigger| self.queue_trigger(trigger));
        }
    }

    fn queue_trigger(&self, trigger: Trigger) {
        if let Err(refused) = self.triggers.try_send(trigger)
            && let Some(route) = self.route_by_id(refused.into_inner().route)
        {
            route.tally().counts.prefetch_dropped += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_of_tiny_parts_is_parsed_only_as_far_as_memory_allows() {
        for part in [r#"{"a":"\",]"}"#, r#"{"a":{"b":[1]}}"#, "[[]]", "1", r#""x""#] {
            let text = format!(r#"{{"all":[{}]}}"#, vec![part; (MAX_JSON - 20) / (part.len() + 1)].join(","));
            let (value, mut document) = (Value { pages: None, tail: text.into() }, Json::Null);
            let counted = allocation_counter::measure(|| document = parse(&value).unwrap());
            assert!(counted.bytes_max < MAX_PARSED as u64 + (2 << 20), "{part}: {counted:?}");
            assert_eq!(document["all"][MAX_FAN_OUT].to_string(), part);
        }
    }
}
