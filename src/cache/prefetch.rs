//! Prefetch rules: from a key that was read to the keys that will be read next.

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
/// A parsed document takes many times its size, outside the budget.
const MAX_JSON: usize = 512 << 10;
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
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| format!("the value is not JSON, at line {} column {}", error.line(), error.column()))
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
