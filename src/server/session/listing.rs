//! Replies that go through many keys. They are made a little at a time or on another thread, so that
//! they do not hold up a worker.

use std::collections::BTreeMap;
use std::io::Write;
use std::task::{self, Poll};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, PercentEncode, percent_encode};

use super::{Round, Session, Stop, stats};
use crate::cache::{Contents, OriginKeys};
use crate::clock::{Time, unix_time};
use crate::protocol::{Output, Style, reply};
use crate::store::{Entry, ListCursor};

/// `stats sizes` rounds each item up to a multiple of this.
const SIZE_STEP: usize = 32;

/// A key as one word of a text reply. Binary clients can store keys with spaces and line ends.
pub fn escaped(key: &[u8]) -> PercentEncode<'_> {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    percent_encode(key, UNSAFE)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Keys,
    Cachedump,
    Metadump,
    /// `lru_crawler mgdump`
    MetaGets,
}

pub struct Listing {
    style: Style<'static>,
    source: Source,
}

enum Source {
    Store { format: Format, prefix: Box<[u8]>, left: usize, cursor: ListCursor },
    Sizes { counts: BTreeMap<usize, u64>, cursor: ListCursor },
    Origins(OriginKeys),
    Families(BoxFuture<'static, Contents>),
}

impl Listing {
    pub fn of_store(format: Format, prefix: &[u8], limit: usize, style: &Style<'_>) -> Box<Listing> {
        let source =
            Source::Store { format, prefix: prefix.into(), left: limit, cursor: ListCursor::default() };
        Box::new(Listing { style: style.with_flags(&[]), source })
    }

    pub fn of_sizes(style: &Style<'_>) -> Box<Listing> {
        let source = Source::Sizes { counts: BTreeMap::new(), cursor: ListCursor::default() };
        Box::new(Listing { style: style.with_flags(&[]), source })
    }

    pub fn of_families(sample: BoxFuture<'static, Contents>, style: &Style<'_>) -> Box<Listing> {
        Box::new(Listing { style: style.with_flags(&[]), source: Source::Families(sample) })
    }

    pub fn of_origins(pages: OriginKeys, style: &Style<'_>) -> Box<Listing> {
        Box::new(Listing { style: style.with_flags(&[]), source: Source::Origins(pages) })
    }
}

impl Session {
    /// Writes the next part of a listing. Returns why nothing else may run yet, if so.
    #[inline]
    pub(super) fn continue_listing(&mut self, round: &Round<'_>, out: &mut Output) -> Option<Stop> {
        let &Round { context, now, waker, .. } = round;
        let listing = self.listing.as_deref_mut()?;
        if round.is_filled_by(out) {
            return Some(Stop::Busy);
        }
        let mut lines = Vec::new();
        let ending = match &mut listing.source {
            Source::Store { format, prefix, left, cursor } => {
                let next = context.cache.store().list(*cursor, now.time, |entry| {
                    if *left > 0 && entry.key.starts_with(prefix) {
                        *left -= 1;
                        write_entry(&mut lines, *format, entry, now.time).expect("a Vec takes any write");
                    }
                });
                *cursor = next.unwrap_or_default();
                (next.is_none() || *left == 0)
                    .then(|| if *format == Format::MetaGets { "EN" } else { "END" }.to_owned())
            }
            Source::Sizes { counts, cursor } => {
                let next = context.cache.store().list(*cursor, now.time, |entry| {
                    *counts.entry(entry.size.next_multiple_of(SIZE_STEP)).or_default() += 1;
                });
                *cursor = next.unwrap_or_default();
                next.is_none().then(|| {
                    counts
                        .iter()
                        .for_each(|(size, count)| reply::stat(out, &listing.style, &size.to_string(), count));
                    "END".to_owned()
                })
            }
            Source::Families(sample) => match sample.poll_unpin(&mut task::Context::from_waker(waker)) {
                Poll::Pending => return Some(Stop::Blocked),
                Poll::Ready(contents) => {
                    stats::families(&contents, &mut |name, value| {
                        reply::stat(out, &listing.style, name, value)
                    });
                    Some("END".to_owned())
                }
            },
            Source::Origins(pages) => match pages.poll_recv(&mut task::Context::from_waker(waker)) {
                Poll::Pending => return Some(Stop::Blocked),
                Poll::Ready(None) => Some("END".to_owned()),
                Poll::Ready(Some(Err(error))) => {
                    Some(format!("SERVER_ERROR {error}").replace(char::is_control, " "))
                }
                Poll::Ready(Some(Ok(keys))) => {
                    lines
                        .extend(keys.iter().flat_map(|key| format!("KEY {}\r\n", escaped(key)).into_bytes()));
                    None
                }
            },
        };
        reply::text(out, &listing.style, &lines);
        let Some(ending) = ending else { return Some(Stop::Busy) };
        reply::done(out, &listing.style, &ending, "");
        self.listing = None;
        None
    }
}

fn write_entry(lines: &mut Vec<u8>, format: Format, entry: &Entry<'_>, now: Time) -> std::io::Result<()> {
    let (key, item) = (entry.key, &entry.item);
    let (len, left) = (entry.len, item.expires.seconds_left(now).map(i64::from));
    let unix_expiry = || left.map(|left| unix_time().as_secs() as i64 + left);
    match format {
        Format::Keys => write!(lines, "KEY {} {len} {}\r\n", escaped(key), left.unwrap_or(-1)),
        Format::Cachedump => {
            // Clients use these keys as they stand, so only one that would break the line is escaped.
            let breaks_line = key.iter().any(|byte| b" \r\n".contains(byte));
            let key = if breaks_line { escaped(key).to_string().into_bytes() } else { key.to_vec() };
            lines.extend([b"ITEM ", &key[..]].concat());
            write!(lines, " [{len} b; {} s]\r\n", unix_expiry().unwrap_or(0))
        }
        Format::Metadump => {
            const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
            let (exp, la) =
                (unix_expiry().unwrap_or(-1), unix_time().as_secs() - u64::from(item.idle_seconds));
            let (cas, fetch) = (item.cas.0, if item.fetched { "yes" } else { "no" });
            let (key, size, flags) = (percent_encode(key, RESERVED), entry.size, item.flags);
            writeln!(
                lines,
                "key={key} exp={exp} la={la} cas={cas} fetch={fetch} cls=1 size={size} flags={flags} "
            )
        }
        Format::MetaGets if key.iter().all(u8::is_ascii_graphic) => {
            lines.write_all(&[b"mg ", key, b"\r\n"].concat())
        }
        Format::MetaGets => write!(lines, "mg {} b\r\n", BASE64_STANDARD.encode(key)),
    }
}
