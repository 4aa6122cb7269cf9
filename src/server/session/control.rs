//! Commands that are about the server, or about many keys.

use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::listing::{Format, Listing};
use super::{Moment, Session, Stop, stats};
use crate::protocol::{Control, MEMCACHED_VERSION, Output, Refusal, Style, Words, reply};
use crate::server::Context;
use crate::store::Scope;

/// memcached's floor for `cache_memlimit`.
const LEAST_MEBIBYTES: u32 = 8;

impl Session {
    pub(super) fn control(
        &mut self,
        context: &Context,
        control: &Control<'_>,
        style: &Style<'_>,
        out: &mut Output,
        now: Moment,
    ) -> Option<Stop> {
        let (cache, options) = (&context.cache, &context.options);
        match control {
            Control::Noop => {
                self.waits.reply(out, |out| reply::noop(out, style));
                return None;
            }
            // Any of the others might observe or undo what an earlier read is loading.
            _ if self.is_waiting() => return Some(Stop::Blocked),
            Control::Purge(_) if options.flush_enabled && cache.store().bans_are_full(now.time) => {
                return Some(Stop::Busy);
            }
            Control::Quit | Control::Shutdown if *control == Control::Quit || options.shutdown_enabled => {
                if *control == Control::Shutdown {
                    context.shutdown.notify_one();
                } else if !reply::is_text(style) {
                    reply::done(out, style, "", "");
                }
                return Some(Stop::Close);
            }
            _ => {}
        }
        if let Err(refusal) = self.answer(context, control, style, out, now) {
            reply::refusal(out, style, refusal);
        }
        None
    }

    fn answer(
        &mut self,
        context: &Context,
        control: &Control<'_>,
        style: &Style<'_>,
        out: &mut Output,
        now: Moment,
    ) -> Result<(), Refusal> {
        let (cache, options) = (&context.cache, &context.options);
        let store = cache.store();
        let allow = |enabled: bool, text| if enabled { Ok(()) } else { Err(Refusal::denied(text)) };
        let ok = |out: &mut Output| reply::done(out, style, "OK", "");
        match control {
            Control::Noop | Control::Quit => {}
            Control::Shutdown => return Err(Refusal::new("SERVER_ERROR: shutdown not enabled")),
            Control::Version => {
                reply::done(out, style, &format!("VERSION {MEMCACHED_VERSION}"), MEMCACHED_VERSION)
            }
            Control::SaslMechanisms | Control::SaslAuth { .. } => self.sasl(context, control, style, out),
            Control::Verbosity(level) => {
                context.verbosity.store(*level, Relaxed);
                ok(out);
            }
            Control::Flush(delay) => {
                allow(options.flush_enabled, "CLIENT_ERROR flush_all not allowed")?;
                cache.flush(*delay, now.time);
                ok(out);
            }
            Control::Purge(prefix) => {
                allow(options.flush_enabled, "CLIENT_ERROR purge not allowed")?;
                cache.purge(&Scope::Prefix((*prefix).into()));
                ok(out);
            }
            Control::Prefetch(keys) => {
                cache.prefetch(Words(keys), 0, &mut self.errands);
                ok(out);
            }
            Control::MemoryLimit { mebibytes } => {
                let limit = (*mebibytes as usize) << 20;
                if *mebibytes < LEAST_MEBIBYTES {
                    return Err(Refusal::new("MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m"));
                } else if limit < 2 * store.options().max_item {
                    return Err(Refusal::new("MEMLIMIT_TOO_SMALL cannot set maxbytes to less than twice -I"));
                } else if limit > store.largest_limit() {
                    return Err(Refusal::new(
                        "MEMLIMIT_ADJUST_FAILED restart with a larger -m to grow this much",
                    ));
                }
                cache.memory().budget.set_limit(limit);
                ok(out);
            }
            Control::Keys(prefix) => {
                allow(options.dump_enabled, "CLIENT_ERROR keys not allowed")?;
                self.listing = Some(Listing::of_store(Format::Keys, prefix, usize::MAX, style));
            }
            Control::OriginKeys(prefix) => {
                allow(options.dump_enabled, "CLIENT_ERROR origin_keys not allowed")?;
                self.listing = Some(Listing::of_origins(cache.origin_keys(prefix), style));
            }
            Control::Dump { keys_only, empty } => {
                allow(options.dump_enabled, "ERROR metadump not allowed")?;
                let format = if *keys_only { Format::MetaGets } else { Format::Metadump };
                reply::text(out, style, b"OK\r\n");
                self.listing =
                    Some(Listing::of_store(format, b"", if *empty { 0 } else { usize::MAX }, style));
            }
            Control::Explain(key) => stats::explain(context, key, style, out),
            Control::Stats(words) => {
                self.listing = stats::answer(context, Words(words), style, out, now.time)?
            }
            Control::Debug { key, base64 } => {
                let name = if *base64 { BASE64_STANDARD.encode(key).into_bytes() } else { key.to_vec() };
                store.flush_if_due(now.time);
                store.inspect(store.key(key), true, now.time, |entry| {
                    let Some(entry) = entry else { return reply::done(out, style, "EN", "") };
                    let (item, size) = (&entry.item, entry.size);
                    let exp = item.expires.seconds_left(now.time).map_or(-1, i64::from);
                    let (la, cas, fetch) =
                        (item.idle_seconds, item.cas.0, if item.fetched { "yes" } else { "no" });
                    reply::text(out, style, &[b"ME ", &name[..]].concat());
                    reply::done(
                        out,
                        style,
                        &format!(" exp={exp} la={la} cas={cas} fetch={fetch} cls=1 size={size}"),
                        "",
                    );
                });
            }
        }
        Ok(())
    }
}
