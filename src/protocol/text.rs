//! Parsing the classic text protocol, and the framing that meta commands share with it.

use arrayvec::ArrayVec;

use super::words::{Words, expiry, position_of, without_trailing_spaces};
use super::{
    Control, Get, Parsed, Parser, Refusal, Request, State, Style, await_value, emit, meta, refuse, value_at,
};
use crate::clock::Ttl;
use crate::command::{Cas, Command, Count, Delete, MAX_KEY, Mode, Read, Write, item_size, number};
use crate::memory::ValueRef;

/// An unfinished line longer than this closes the connection, as in memcached.
pub const MAX_LINE: usize = 2048;
/// The same for commands that list keys: over 16,000 keys of the greatest length.
pub const MAX_LIST_LINE: usize = 4 << 20;
/// memcached reads a length as a signed 32-bit number that must also hold the CRLF.
const MAX_DECLARED_LEN: usize = i32::MAX as usize - 2;

const BAD_EXPIRY: Refusal = Refusal::new("CLIENT_ERROR invalid exptime argument");
const BAD_DELTA: Refusal = Refusal::new("CLIENT_ERROR invalid numeric delta argument");
const BAD_CHUNK: Refusal = Refusal::new("CLIENT_ERROR bad data chunk");
const LINE_TOO_LONG: Refusal = Refusal::new("CLIENT_ERROR line too long: the limit is 4 MiB").and_close();

/// A storage command's line. Its data block follows.
pub(super) struct Storage<'a> {
    pub len: usize,
    pub style: Style<'a>,
    pub request: Result<(std::borrow::Cow<'a, [u8]>, Write<'a>), Refusal>,
}

#[inline]
pub(super) fn key(word: Option<&[u8]>) -> Result<&[u8], Refusal> {
    word.filter(|key| key.len() <= MAX_KEY).ok_or(Refusal::BAD_FORMAT)
}

#[inline]
pub(super) fn declared_len(word: Option<&[u8]>) -> Result<usize, Refusal> {
    word.and_then(number).filter(|&len| len <= MAX_DECLARED_LEN).ok_or(Refusal::BAD_FORMAT)
}

impl Parser {
    #[inline(always)]
    pub(super) fn parse_text<'a, const N: usize>(
        &mut self,
        input: &'a [u8],
        upload: Option<ValueRef<'a>>,
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        let searched = if let State::InLine(searched) = self.state { searched } else { 0 };
        let Some(newline) = position_of(b'\n', &input[searched..]).map(|at| searched + at) else {
            return self.unfinished_line(input, requests);
        };
        self.state = State::Start;
        let (line, used) = (&input[..newline], newline + 1);
        let line = without_trailing_spaces(line.strip_suffix(b"\r").unwrap_or(line));
        let (verb, rest) = line.split_at(line.iter().position(|&byte| byte == b' ').unwrap_or(line.len()));
        let mut words = Words(rest);
        let (mode, compares) = match verb {
            b"get" | b"gets" | b"gat" | b"gats" => {
                let touch = if verb[1] == b'a' { words.next().map(expiry) } else { None };
                let keys = words.rest();
                if keys.is_empty() || has_long_key(keys) {
                    return refuse(requests, Refusal::BAD_FORMAT, Style::TEXT, used);
                } else if touch == Some(None) {
                    return refuse(requests, BAD_EXPIRY, Style::TEXT, used);
                }
                let get = Get {
                    keys: keys.len(),
                    end: used - line.len(),
                    cas: verb.len() == 4,
                    touch: touch.flatten(),
                };
                return self.next_key(input, line.len() - keys.len(), get, requests);
            }
            b"set" => (Mode::Set, false),
            b"mg" => return answer(requests, meta::get(words), Style::TEXT, used),
            b"ms" => {
                return match meta::set(words) {
                    Ok(storage) => self.data_block(input, used, storage, upload, requests),
                    Err(refusal) => refuse(requests, refusal, Style::TEXT, used),
                };
            }
            b"incr" | b"decr" => {
                let style = Style::Text { noreply: words.end_in_noreply() };
                return answer(requests, count(words, verb == b"decr", style), style, used);
            }
            b"add" => (Mode::Add, false),
            b"replace" => (Mode::Replace, false),
            b"append" => (Mode::Append, false),
            b"prepend" => (Mode::Prepend, false),
            b"cas" => (Mode::Set, true),
            _ => {
                let style = Style::Text { noreply: words.end_in_noreply() && takes_noreply(verb) };
                return answer(requests, other(verb, words, style), style, used);
            }
        };
        match storage(words, mode, compares) {
            Ok(storage) => self.data_block(input, used, storage, upload, requests),
            Err(refusal) => refuse(requests, refusal, Style::Text { noreply: words.end_in_noreply() }, used),
        }
    }

    #[cold]
    fn unfinished_line<'a, const N: usize>(
        &mut self,
        input: &[u8],
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        self.state = State::InLine(input.len());
        let lists_keys = ["get ", "gets ", "gat ", "gats ", "prefetch "]
            .iter()
            .any(|verb| input.starts_with(verb.as_bytes()));
        match input.len() {
            ..=MAX_LINE => Parsed::Incomplete,
            len if !lists_keys => refuse(requests, Refusal::HANG_UP, Style::TEXT, len),
            len if len <= MAX_LIST_LINE => Parsed::Incomplete,
            len => refuse(requests, LINE_TOO_LONG, Style::TEXT, len),
        }
    }

    #[inline(always)]
    pub(super) fn next_key<'a, const N: usize>(
        &mut self,
        input: &'a [u8],
        start: usize,
        get: Get,
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        let mut words = Words(&input[start..start + get.keys]);
        let key = words.next().unwrap_or_default();
        let left = words.0.len();
        let last = left == 0;
        self.state = if last { State::Start } else { State::InGet(Get { keys: left, ..get }) };
        let command = Command::Read(Read { wants_cas: get.cas, touch: get.touch, ..Read::default() });
        let request = Request::Keyed { key: key.into(), command, style: Style::Value { cas: get.cas, last } };
        emit(requests, request, start + get.keys - left + if last { get.end } else { 0 })
    }

    #[inline(always)]
    fn data_block<'a, const N: usize>(
        &mut self,
        input: &'a [u8],
        header: usize,
        Storage { len, style, request }: Storage<'a>,
        upload: Option<ValueRef<'a>>,
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        let (key, write) = match request {
            Ok(request) => request,
            Err(refusal) => {
                self.skip(len + 2);
                return refuse(requests, refusal, style, header);
            }
        };
        if item_size(key.len(), len, write.flags) > self.max_item {
            self.skip(len + 2);
            let command = Command::TooLarge { evict: write.always_replaces() };
            return emit(requests, Request::Keyed { key, command, style }, header);
        }
        let Some((value, end)) = value_at(input, header, len, upload) else {
            return await_value(header, len);
        };
        match input.get(end..end + 2) {
            None => Parsed::Incomplete,
            Some(b"\r\n") => emit(
                requests,
                Request::Keyed { key, command: Command::Write(Write { value, ..write }), style },
                end + 2,
            ),
            Some(_) => refuse(requests, BAD_CHUNK, style, end + 2),
        }
    }
}

/// One over-long key fails a whole command, so they are all checked before the first is served.
#[inline]
fn has_long_key(mut keys: &[u8]) -> bool {
    while let Some(window) = keys.get(..=MAX_KEY) {
        match window.iter().rposition(|&byte| byte == b' ') {
            Some(space) => keys = &keys[space + 1..],
            None => return true,
        }
    }
    false
}

#[inline(always)]
fn answer<'a, const N: usize>(
    requests: &mut ArrayVec<Request<'a>, N>,
    request: Result<Request<'a>, Refusal>,
    style: Style<'a>,
    used: usize,
) -> Parsed {
    match request {
        Ok(request) => emit(requests, request, used),
        Err(refusal) => refuse(requests, refusal, style, used),
    }
}

#[inline(always)]
fn storage(mut words: Words<'_>, mode: Mode, compares: bool) -> Result<Storage<'_>, Refusal> {
    let (name, flags, ttl) = (words.next(), words.next(), words.next());
    let len = declared_len(words.next())?;
    let token = compares.then(|| words.next().unwrap_or_default());
    let write = || {
        let mut write = Write::new(mode, ValueRef::default(), number(flags?)?, expiry(ttl?)?);
        if let Some(token) = token {
            write.compare = Some(Cas(number(token)?));
        }
        Some((key(name).ok()?.into(), write))
    };
    Ok(Storage {
        len,
        style: Style::Text { noreply: words.end_in_noreply() },
        request: write().ok_or(Refusal::BAD_FORMAT),
    })
}

#[inline(always)]
fn count<'a>(mut words: Words<'a>, down: bool, style: Style<'a>) -> Result<Request<'a>, Refusal> {
    let key = key(words.next())?.into();
    let delta = number(words.next().ok_or(Refusal::BAD_FORMAT)?).ok_or(BAD_DELTA)?;
    Ok(Request::Keyed { key, command: Command::Count(Count { down, delta, ..Count::default() }), style })
}

fn takes_noreply(verb: &[u8]) -> bool {
    let verbs = ["delete", "touch", "flush_all", "verbosity", "cache_memlimit"];
    verbs.iter().any(|known| known.as_bytes() == verb)
}

/// The commands with no data block and at most one item.
fn other<'a>(verb: &[u8], mut words: Words<'a>, style: Style<'a>) -> Result<Request<'a>, Refusal> {
    let keyed = |key: &'a [u8], command| Ok(Request::Keyed { key: key.into(), command, style });
    match verb {
        b"delete" => {
            let key = key(words.next())?;
            match words.count() {
                // A key that is called `noreply` is only a key.
                0 => Ok(Request::Keyed {
                    key: key.into(),
                    command: Command::Delete(Delete::default()),
                    style: Style::TEXT,
                }),
                1 | 2 => keyed(key, Command::Delete(Delete::default())),
                _ => Err(Refusal::UNKNOWN),
            }
        }
        b"touch" => {
            let key = key(words.next())?;
            let ttl = expiry(words.next().ok_or(Refusal::BAD_FORMAT)?).ok_or(BAD_EXPIRY)?;
            keyed(key, Command::Touch { ttl, wants_cas: false })
        }
        b"md" => meta::delete(words),
        b"ma" => meta::arithmetic(words),
        _ => Ok(Request::Control { control: control(verb, words)?, style }),
    }
}

pub(super) fn control<'a>(verb: &[u8], mut words: Words<'a>) -> Result<Control<'a>, Refusal> {
    let rest = words.rest();
    // A prefix with a space in it would otherwise be cut short, and match more than was meant.
    let only = |mut words: Words<'a>| {
        key(words.next()).ok().filter(|_| words.next().is_none()).ok_or(Refusal::BAD_FORMAT)
    };
    Ok(match verb {
        b"" if rest.is_empty() => return Err(Refusal::BAD_FORMAT),
        b"mn" => Control::Noop,
        b"me" => meta::debug(words)?,
        b"version" => Control::Version,
        b"quit" => Control::Quit,
        b"stats" => Control::Stats(rest),
        b"verbosity" => Control::Verbosity(words.next().and_then(number).ok_or(Refusal::BAD_FORMAT)?),
        b"cache_memlimit" => {
            Control::MemoryLimit { mebibytes: words.next().and_then(number).ok_or(Refusal::UNKNOWN)? }
        }
        b"flush_all" => match words.next().filter(|&word| word != b"noreply").map(expiry) {
            None | Some(Some(Ttl::FOREVER)) => Control::Flush(Ttl::EXPIRED),
            Some(delay) => Control::Flush(delay.ok_or(BAD_EXPIRY)?),
        },
        b"shutdown" if matches!(rest, b"" | b"graceful") => Control::Shutdown,
        b"shutdown" => return Err(Refusal::new("CLIENT_ERROR invalid shutdown mode")),
        b"lru_crawler" => match (words.next(), words.next()) {
            (Some(kind @ (b"metadump" | b"mgdump")), Some(classes)) => {
                let listed = |class: &[u8]| matches!(class, b"all" | b"hash" | b"1");
                Control::Dump {
                    keys_only: kind == b"mgdump",
                    empty: !classes.split(|&byte| byte == b',').any(listed),
                }
            }
            _ => return Err(Refusal::UNKNOWN),
        },
        b"purge" => Control::Purge(only(words)?),
        b"keys" if rest.is_empty() => Control::Keys(rest),
        b"keys" => Control::Keys(only(words)?),
        b"origin_keys" if rest.is_empty() => Control::OriginKeys(rest),
        b"origin_keys" => Control::OriginKeys(only(words)?),
        b"explain" => Control::Explain(only(words)?),
        b"prefetch" if rest.is_empty() || has_long_key(rest) => return Err(Refusal::BAD_FORMAT),
        b"prefetch" => Control::Prefetch(rest),
        // A browser must not be led into sending commands in a request's body.
        _ if words.last().is_some_and(|word| word.starts_with(b"HTTP/")) => return Err(Refusal::HANG_UP),
        _ => return Err(Refusal::UNKNOWN),
    })
}
