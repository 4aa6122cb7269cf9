//! `explain`: why a key hits or misses. It loads nothing, and never shows the value.

use super::Cache;
use crate::clock::Time;
use crate::store::Source;

impl Cache {
    /// Names and values, each value on one line.
    pub fn explain(&self, key: &[u8]) -> Vec<(String, String)> {
        let (now, route) = (Time::now(), self.route_for(key));
        let yes_no = |yes| if yes { "yes" } else { "no" }.to_owned();
        let seconds = |until: Time| until.seconds_left(now).map_or("-1".into(), |left| left.to_string());
        let routes = self.routes.load();
        let rules = routes.table.resolve(key);
        let name = rules.and_then(|rules| routes.name_of(rules.id));
        let mut facts = vec![("route", name.unwrap_or("none").to_owned())];
        if let Some(rules) = rules {
            facts.push(("template", rules.key.to_string()));
        } else {
            let templates = routes.ids().filter_map(|(_, id)| Some(&routes.table.get(id)?.key));
            let near = templates.filter(|template| key.starts_with(template.prefix().as_bytes()));
            let near = near.max_by_key(|template| template.literal_len());
            facts.extend(near.map(|template| ("does_not_match", template.to_string())));
        }
        if let Some(route) = &route {
            facts.push(("backend", route.options.origin.name.clone()));
            facts.push(("source", route.options.backend.describe(&route.request(key, None))));
        }
        let pending = self.store.inspect(self.store.key(key), false, now, |entry| {
            facts.push(("cached", yes_no(entry.is_some())));
            let Some(entry) = entry else { return };
            facts.push(("bytes", entry.len.to_string()));
            facts.extend((entry.saved > 0).then(|| ("saved_bytes", entry.saved.to_string())));
            facts.push(("ttl", seconds(entry.item.expires)));
            facts.push(("idle", entry.item.idle_seconds.to_string()));
            facts.push(("stale", yes_no(entry.item.stale || entry.item.expires <= now)));
            if let Some((source, since)) = entry.source {
                facts.push(("age", now.since(since).as_secs().to_string()));
                let writer = match source {
                    Source::Client => "client",
                    Source::Origin => "origin",
                    Source::Prefetch => "prefetch",
                    Source::Placeholder => "placeholder",
                };
                facts.push(("written_by", writer.into()));
            }
        });
        if let Some(route) = &route {
            facts.push(("loading", yes_no(pending.loading)));
            facts.extend(pending.absent_until.map(|until| ("absent_for", seconds(until))));
            facts.push(("breaker_open", yes_no(route.breaker_is_open())));
            if let Some((when, error)) = route.tally().errors.peek(key) {
                facts.push(("last_error", error.message.clone()));
                facts.push(("last_error_age", now.since(*when).as_secs().to_string()));
            }
        }
        let plan = route.filter(|route| route.options.watch).map(|route| route.tally().watch_plan.clone());
        let plan = (1..).zip(plan.unwrap_or_default()).map(|(n, line)| (format!("watch_{n}"), line));
        let facts = facts.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(plan);
        facts.map(|(name, value)| (name, value.replace(char::is_control, " "))).collect()
    }
}
