//! The meta commands: `mg`, `ms`, `md`, `ma` and `me`.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::text::{self, Storage};
use super::words::{Words, expiry};
use super::{Control, Output, Refusal, Request, Style};
use crate::clock::{Time, Ttl};
use crate::command::{Cas, Command, Count, Delete, Item, Mode, Outcome, Read, Recache, Write, number};
use crate::memory::ValueRef;

const MAX_OPAQUE: usize = 31;

const INVALID_FLAG: Refusal = Refusal::new("CLIENT_ERROR invalid flag");
const DUPLICATE_FLAG: Refusal = Refusal::new("CLIENT_ERROR duplicate flag");
const BAD_TOKEN: Refusal = Refusal::new("CLIENT_ERROR bad token in command line format");
const BAD_KEY: Refusal = Refusal::new("CLIENT_ERROR error decoding key");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Get,
    Set,
    Delete,
    Arithmetic,
}

/// What a reply needs of its request, besides the text of the flags.
#[derive(Clone, Copy, Debug)]
pub struct MetaStyle {
    verb: Verb,
    quiet: bool,
    value: bool,
    base64: bool,
    /// The length of an `ms`'s value, which `s` shows if it is not stored.
    sent: u32,
}

/// Every flag of every command. Each command reads those that mean something to it.
#[derive(Default)]
struct Flags {
    /// A bit for each letter, counted from `A`.
    seen: u64,
    /// The letters that came before `T`. Flags take effect in their order.
    ttl_follows: u64,
    compare: Option<Cas>,
    new_cas: Cas,
    ttl: Option<Ttl>,
    vivify: Option<Ttl>,
    recache: Option<Ttl>,
    client_flags: u32,
    initial: u64,
    delta: Option<u64>,
    mode: Option<u8>,
}

impl Flags {
    #[inline]
    fn parse(words: Words<'_>) -> Result<Flags, Refusal> {
        let mut flags = Flags::default();
        for word in words {
            let (letter, token) = (word[0], &word[1..]);
            if !letter.is_ascii_alphabetic() {
                return Err(INVALID_FLAG);
            } else if flags.has(letter) {
                return Err(DUPLICATE_FLAG);
            }
            flags.seen |= 1 << (letter - b'A');
            match letter {
                b'b' | b'c' | b'f' | b'h' | b'k' | b'l' | b'q' | b's' | b't' | b'u' | b'v' | b'x' => {}
                // `L` and `P` are for proxies.
                b'I' | b'L' | b'P' => {}
                b'O' if token.len() <= MAX_OPAQUE => {}
                b'O' => return Err(Refusal::new("CLIENT_ERROR opaque token too long")),
                b'C' => flags.compare = Some(Cas(number(token).ok_or(BAD_TOKEN)?)),
                b'E' => flags.new_cas = Cas(number(token).ok_or(BAD_TOKEN)?),
                b'T' => {
                    flags.ttl = Some(expiry(token).ok_or(BAD_TOKEN)?);
                    flags.ttl_follows = flags.seen;
                }
                b'N' => flags.vivify = Some(expiry(token).ok_or(BAD_TOKEN)?),
                b'R' => {
                    flags.recache = Some(expiry(token).ok_or(BAD_TOKEN)?).filter(|&ttl| ttl != Ttl::FOREVER)
                }
                b'F' => flags.client_flags = number(token).ok_or(Refusal::BAD_FORMAT)?,
                b'J' => {
                    flags.initial =
                        number(token).ok_or(Refusal::new("CLIENT_ERROR invalid numeric initial value"))?;
                }
                b'D' => {
                    flags.delta =
                        Some(number(token).ok_or(Refusal::new("CLIENT_ERROR invalid numeric delta value"))?);
                }
                b'M' => flags.mode = Some(token.first().copied().unwrap_or_default()),
                _ => return Err(INVALID_FLAG),
            }
        }
        Ok(flags)
    }

    #[inline]
    fn has(&self, letter: u8) -> bool {
        self.seen & 1 << (letter - b'A') != 0
    }

    #[inline]
    fn precedes_ttl(&self, letter: u8) -> bool {
        self.ttl_follows & 1 << (letter - b'A') != 0
    }

    /// The TTL of an item that `N` creates.
    #[inline]
    fn created_ttl(&self) -> Option<Ttl> {
        if self.precedes_ttl(b'N') { self.ttl } else { self.vivify }
    }

    #[inline]
    fn key<'a>(&self, word: Option<&'a [u8]>) -> Result<Cow<'a, [u8]>, Refusal> {
        let word = text::key(word)?;
        if self.has(b'b') {
            BASE64_STANDARD.decode(word).map(Cow::Owned).or(Err(BAD_KEY))
        } else {
            Ok(word.into())
        }
    }

    #[inline]
    fn style<'a>(&self, verb: Verb, words: Words<'a>, sent: u32) -> Style<'a> {
        let meta =
            MetaStyle { verb, quiet: self.has(b'q'), value: self.has(b'v'), base64: self.has(b'b'), sent };
        Style::Meta { meta, flags: words.0 }
    }
}

#[inline(always)]
fn keyed<'a>(
    verb: Verb,
    mut words: Words<'a>,
    command: impl FnOnce(&Flags) -> Result<Command<'a>, Refusal>,
) -> Result<Request<'a>, Refusal> {
    let key = text::key(words.next())?;
    let flags = Flags::parse(words)?;
    Ok(Request::Keyed {
        key: flags.key(Some(key))?,
        command: command(&flags)?,
        style: flags.style(verb, words, 0),
    })
}

#[inline(always)]
pub fn get(words: Words<'_>) -> Result<Request<'_>, Refusal> {
    keyed(Verb::Get, words, |flags| {
        Ok(Command::Read(Read {
            wants_cas: flags.has(b'c'),
            meta: true,
            peek: flags.has(b'u'),
            touch: flags.ttl,
            vivify: flags.created_ttl(),
            recache_within: flags.recache,
            recache_before_touch: flags.precedes_ttl(b'R'),
            new_cas: flags.new_cas,
        }))
    })
}

pub fn delete(words: Words<'_>) -> Result<Request<'_>, Refusal> {
    keyed(Verb::Delete, words, |flags| {
        Ok(Command::Delete(Delete {
            compare: flags.compare,
            new_cas: flags.new_cas,
            mark_stale: flags.has(b'I'),
            ttl: flags.ttl,
            empty: flags.has(b'x'),
            flags: flags.client_flags,
        }))
    })
}

pub fn arithmetic(words: Words<'_>) -> Result<Request<'_>, Refusal> {
    keyed(Verb::Arithmetic, words, |flags| {
        Ok(Command::Count(Count {
            down: match flags.mode {
                None | Some(b'I' | b'+') => false,
                Some(b'D' | b'-') => true,
                Some(_) => return Err(Refusal::new("CLIENT_ERROR invalid mode for ma M token")),
            },
            delta: flags.delta.unwrap_or(1),
            create: flags.created_ttl().map(|ttl| (flags.initial, ttl)),
            touch: flags.ttl,
            compare: flags.compare.filter(|&cas| cas != Cas::NONE),
            new_cas: flags.new_cas,
            wants_cas: flags.has(b'c'),
        }))
    })
}

#[inline(always)]
pub fn set(mut words: Words<'_>) -> Result<Storage<'_>, Refusal> {
    let key = words.next();
    let len = text::declared_len(words.next())?;
    let mut style = Style::TEXT;
    let request = Flags::parse(words).and_then(|flags| {
        let mode = match flags.mode {
            None | Some(b'S') => Mode::Set,
            Some(b'E') => Mode::Add,
            Some(b'R') => Mode::Replace,
            Some(b'A') => Mode::Append,
            Some(b'P') => Mode::Prepend,
            Some(_) => return Err(Refusal::new("CLIENT_ERROR invalid mode for ms M token")),
        };
        let extends = matches!(mode, Mode::Append | Mode::Prepend);
        let vivify = flags.vivify.filter(|_| extends);
        let ttl = vivify.or(flags.ttl).unwrap_or(Ttl::FOREVER);
        let write = Write {
            compare: flags.compare.filter(|&cas| mode != Mode::Add && !(extends && cas == Cas::NONE)),
            new_cas: flags.new_cas,
            wants_cas: flags.has(b'c'),
            accept_older: flags.has(b'I'),
            vivify: vivify.is_some(),
            ..Write::new(mode, ValueRef::default(), flags.client_flags, ttl)
        };
        style = flags.style(Verb::Set, words, len as u32);
        Ok((flags.key(key)?, write))
    });
    Ok(Storage { len, style, request })
}

pub fn debug(mut words: Words<'_>) -> Result<Control<'_>, Refusal> {
    let key = words.next();
    let flags = Flags::parse(words)?;
    Ok(Control::Debug { key: flags.key(key)?, base64: flags.has(b'b') })
}

/// Writes any outcome but an error.
#[inline]
pub fn write(out: &mut Output, meta: MetaStyle, flags: &[u8], key: &[u8], outcome: Outcome<'_>, now: Time) {
    let mut digits = itoa::Buffer::new();
    let nothing = Item::default();
    // What each outcome has to show, and the letters that may show it.
    let (code, item, letters): (_, _, &[u8]) = match outcome {
        Outcome::Found(item) => (b"HD", *item, b"cfhlst"),
        Outcome::Counted { value, cas, expires, expired_before } => {
            let value = digits.format(value).as_bytes().into();
            (b"HD", Item { value, cas, expires, expired_before, ..nothing }, b"ct")
        }
        Outcome::Stored { cas, .. } => (b"HD", Item { cas, ..nothing }, b"cs"),
        Outcome::Deleted => (b"HD", nothing, b""),
        Outcome::NotFound if meta.verb == Verb::Get => (b"EN", nothing, b""),
        failure => {
            let code = match failure {
                Outcome::NotFound => b"NF",
                Outcome::Exists => b"EX",
                _ => b"NS",
            };
            (code, nothing, if meta.verb == Verb::Set { b"cs" } else { b"" })
        }
    };
    if meta.quiet && code == if meta.verb == Verb::Get { b"EN" } else { b"HD" } {
        return;
    }
    let unchanged = || Words(flags).any(|word| word[0] == b'C' && number(&word[1..]) == Some(item.cas.0));
    let with_value = meta.value
        && match outcome {
            Outcome::Found(_) => item.cas == Cas::NONE || !unchanged(),
            outcome => matches!(outcome, Outcome::Counted { .. }),
        };
    if with_value {
        out.push(b"VA ").number(item.value.len());
    } else {
        out.push(code);
    }
    let mut expires = item.expired_before;
    for word in Words(flags) {
        let letter = word[0];
        let shown = match letter {
            b'O' => {
                out.push(b" ").push(word);
                continue;
            }
            b'k' if meta.base64 => {
                out.push(b" k").push(BASE64_STANDARD.encode(key).as_bytes()).push(b" b");
                continue;
            }
            b'k' => {
                out.push(b" k").push(key);
                continue;
            }
            b'T' => {
                expires = item.expires;
                continue;
            }
            _ if !letters.contains(&letter) => continue,
            b'c' => Some(item.cas.0),
            b'f' => Some(item.flags.into()),
            b'h' => Some(item.fetched.into()),
            b'l' => Some(item.idle_seconds.into()),
            b's' => Some(match outcome {
                Outcome::Found(_) => item.value.len() as u64,
                Outcome::Stored { len, .. } => len as u64,
                _ => meta.sent.into(),
            }),
            _ => expires.seconds_left(now).map(u64::from),
        };
        out.push(&[b' ', letter]);
        match shown {
            Some(number) => out.number(number),
            None => out.push(b"-1"),
        };
    }
    for (applies, mark) in [
        (item.recache == Recache::Another, b" Z"),
        (item.stale, b" X"),
        (item.recache == Recache::ThisClient, b" W"),
    ] {
        if applies {
            out.push(mark);
        }
    }
    out.push(b"\r\n");
    if with_value {
        out.value(item.value).push(b"\r\n");
    }
}
