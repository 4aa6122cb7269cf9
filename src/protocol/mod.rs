//! memcached's three protocols: bytes to requests, and outcomes to bytes. There is no I/O here,
//! and no command's meaning. Requests borrow from the input, and incomplete input is normal.

pub mod binary;
mod meta;
mod output;
pub mod reply;
mod text;
mod words;

use std::borrow::Cow;

use arrayvec::ArrayVec;

pub use self::meta::MetaStyle;
pub use self::output::Output;
pub use self::text::{MAX_LINE, MAX_LIST_LINE};
pub use self::words::Words;
use crate::clock::Ttl;
use crate::command::Command;
use crate::memory::{INLINE_LIMIT, ValueRef};

/// The version of memcached whose behaviour we follow. Clients parse it, so it is nothing else.
pub const MEMCACHED_VERSION: &str = "1.6.45";

const NO_MEMORY_FOR_LINE: Refusal = Refusal::new("SERVER_ERROR out of memory reading request");

#[derive(Debug)]
pub enum Request<'a> {
    /// A command on one key. A multi-get is one of these for each key.
    Keyed {
        key: Cow<'a, [u8]>,
        command: Command<'a>,
        style: Style<'a>,
    },
    Control {
        control: Control<'a>,
        style: Style<'a>,
    },
    Refused {
        refusal: Refusal,
        style: Style<'a>,
    },
}

/// A command that is not about one item.
#[derive(Debug, PartialEq, Eq)]
pub enum Control<'a> {
    Noop,
    Version,
    Verbosity(u32),
    Quit,
    Shutdown,
    /// The words after `stats`.
    Stats(&'a [u8]),
    Flush(Ttl),
    MemoryLimit {
        mebibytes: u32,
    },
    /// `me`
    Debug {
        key: Cow<'a, [u8]>,
        base64: bool,
    },
    /// `lru_crawler metadump` or `mgdump`. Every item is in class 1, so others are `empty`.
    Dump {
        keys_only: bool,
        empty: bool,
    },
    Purge(&'a [u8]),
    Keys(&'a [u8]),
    OriginKeys(&'a [u8]),
    /// Keys, separated by spaces.
    Prefetch(&'a [u8]),
    Explain(&'a [u8]),
    SaslMechanisms,
    SaslAuth {
        mechanism: &'a [u8],
        message: &'a [u8],
    },
}

/// How a request is to be answered.
#[derive(Clone, Copy, Debug)]
pub enum Style<'a> {
    Text {
        noreply: bool,
    },
    /// One key of `get`, `gets`, `gat` or `gats`. The `last` is followed by `END`.
    Value {
        cas: bool,
        last: bool,
    },
    /// `flags` are the request's, which the reply follows in order.
    Meta {
        meta: MetaStyle,
        flags: &'a [u8],
    },
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

impl<'a> Style<'a> {
    pub const TEXT: Style<'static> = Style::Text { noreply: false };

    /// The part that borrows from the input.
    pub fn flags(&self) -> &'a [u8] {
        if let Style::Meta { flags, .. } = self { flags } else { &[] }
    }

    /// The same style over a copy of [`Style::flags`], for a reply that outlives its input.
    pub fn with_flags<'b>(&self, flags: &'b [u8]) -> Style<'b> {
        match *self {
            Style::Text { noreply } => Style::Text { noreply },
            Style::Value { cas, last } => Style::Value { cas, last },
            Style::Meta { meta, .. } => Style::Meta { meta, flags },
            Style::Binary { opcode, opaque } => Style::Binary { opcode, opaque },
        }
    }
}

/// An error reply. One with no text is not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub text: &'static str,
    pub status: binary::Status,
    pub close: bool,
}

impl Refusal {
    pub const UNKNOWN: Refusal = Refusal { status: binary::Status::UnknownCommand, ..Refusal::new("ERROR") };
    pub const BAD_FORMAT: Refusal = Refusal::new("CLIENT_ERROR bad command line format");
    pub const HANG_UP: Refusal = Refusal::new("").and_close();

    pub const fn new(text: &'static str) -> Refusal {
        Refusal { text, status: binary::Status::Invalid, close: false }
    }

    /// For want of a login, or because a flag forbids the command.
    pub const fn denied(text: &'static str) -> Refusal {
        Refusal { status: binary::Status::AuthFailed, ..Refusal::new(text) }
    }

    pub const fn and_close(self) -> Refusal {
        Refusal { close: true, ..self }
    }
}

#[derive(Debug)]
pub enum Parsed {
    /// A request has been pushed, and used this many bytes.
    Request(usize),
    /// This many bytes were of a refused value or line.
    Skipped(usize),
    Incomplete,
    /// A large value of `len` bytes starts at `header` and has not all arrived. Move it out of the
    /// input as it comes, and then parse again with it as the `upload`.
    Upload {
        header: usize,
        len: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Text and meta, which mix freely.
    Text,
    Binary,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Start,
    /// This many bytes of a line have been searched for its end.
    InLine(usize),
    InGet(Get),
    Skipping(usize),
    /// The rest of a line that there was no memory for.
    SkippingLine,
}

/// What is left of a multi-get: its keys take `keys` bytes, and its line's ending `end`.
#[derive(Clone, Copy, Debug)]
struct Get {
    keys: usize,
    end: usize,
    cas: bool,
    touch: Option<Ttl>,
}

/// One connection's place in its input. It is `Copy`, so a caller can go back.
#[derive(Clone, Copy, Debug)]
pub struct Parser {
    dialect: Option<Dialect>,
    state: State,
    /// `-I`
    pub max_item: usize,
}

impl Parser {
    /// With no `dialect`, the first byte decides.
    pub fn new(dialect: Option<Dialect>, max_item: usize) -> Parser {
        Parser { dialect, state: State::Start, max_item }
    }

    /// Whether the next request is a further key of the same command.
    #[inline]
    pub fn is_inside_command(&self) -> bool {
        matches!(self.state, State::InGet(_))
    }

    /// Reads the next request from the start of `input` into `requests`, which must have room.
    /// Building it there is much faster than returning and moving it.
    #[inline(always)]
    pub fn parse<'a, const N: usize>(
        &mut self,
        input: &'a [u8],
        upload: Option<ValueRef<'a>>,
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        let Some(&first) = input.first() else { return Parsed::Incomplete };
        match self.state {
            State::InGet(get) => self.next_key(input, 0, get, requests),
            State::Skipping(left) => {
                let skipped = left.min(input.len());
                self.skip(left - skipped);
                Parsed::Skipped(skipped)
            }
            State::SkippingLine => {
                let Some(newline) = memchr::memchr(b'\n', input) else { return Parsed::Skipped(input.len()) };
                self.state = State::Start;
                refuse(requests, NO_MEMORY_FOR_LINE, Style::TEXT, newline + 1)
            }
            State::Start | State::InLine(_) => {
                let guess = if first == binary::REQUEST { Dialect::Binary } else { Dialect::Text };
                match self.dialect.get_or_insert(guess) {
                    Dialect::Text => self.parse_text(input, upload, requests),
                    Dialect::Binary => self.parse_binary(input, upload, requests),
                }
            }
        }
    }

    /// Whether it has stopped in a line of text that has yet to end.
    pub fn is_inside_line(&self) -> bool {
        matches!(self.state, State::InLine(_))
    }

    /// Gives up on such a line. The caller drops what has arrived of it.
    pub fn abandon_line(&mut self) {
        self.state = State::SkippingLine;
    }

    fn skip(&mut self, bytes: usize) {
        self.state = if bytes == 0 { State::Start } else { State::Skipping(bytes) };
    }
}

/// The value of `len` bytes at `header`, and where it ends in the input, once it has all arrived.
#[inline]
fn value_at<'a>(
    input: &'a [u8],
    header: usize,
    len: usize,
    upload: Option<ValueRef<'a>>,
) -> Option<(ValueRef<'a>, usize)> {
    match upload {
        Some(value) => Some((value, header)),
        None => Some((input.get(header..header + len)?.into(), header + len)),
    }
}

fn await_value(header: usize, len: usize) -> Parsed {
    if len >= INLINE_LIMIT { Parsed::Upload { header, len } } else { Parsed::Incomplete }
}

#[inline(always)]
fn emit<'a, const N: usize>(
    requests: &mut ArrayVec<Request<'a>, N>,
    request: Request<'a>,
    used: usize,
) -> Parsed {
    requests.push(request);
    Parsed::Request(used)
}

#[cold]
fn refuse<'a, const N: usize>(
    requests: &mut ArrayVec<Request<'a>, N>,
    refusal: Refusal,
    style: Style<'a>,
    used: usize,
) -> Parsed {
    emit(requests, Request::Refused { refusal, style }, used)
}
