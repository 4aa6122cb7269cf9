//! The binary protocol.
//!
//! ```text
//! magic 8 | opcode 8 | key length 16 | extras length 8 | type 8 | status 16
//! body length 32 | opaque 32 | CAS 64 | extras | key | value
//! ```

use arrayvec::ArrayVec;
use bytes::Buf;

use super::words::Words;
use super::{
    Control, Output, Parsed, Parser, Refusal, Request, Style, await_value, emit, refuse, text, value_at,
};
use crate::clock::Ttl;
use crate::command::{Cas, Command, Count, Delete, MAX_KEY, Mode, Outcome, Read, Write, item_size};
use crate::memory::ValueRef;

pub const REQUEST: u8 = 0x80;
pub const RESPONSE: u8 = 0x81;
pub const HEADER: usize = 24;
/// Larder's own opcode: its body is a line such as `purge user:`. SASL works only on binary
/// connections, so this is how the operator's commands reach a server that requires it.
pub const TEXT_COMMAND: u8 = 0xf0;

/// The longest body of a SASL message or a text command.
const MAX_MESSAGE: usize = 64 << 10;
/// As a counter's expiry: do not create it.
const NO_CREATE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok = 0,
    NotFound = 1,
    Exists = 2,
    TooLarge = 3,
    Invalid = 4,
    NotStored = 5,
    NotNumeric = 6,
    AuthFailed = 0x20,
    UnknownCommand = 0x81,
    OutOfMemory = 0x82,
    TemporaryFailure = 0x86,
}

impl Status {
    fn text(self) -> &'static str {
        match self {
            Status::Ok => "",
            Status::NotFound => "Not found",
            Status::Exists => "Data exists for key.",
            Status::TooLarge => "Too large.",
            Status::Invalid => "Invalid arguments",
            Status::NotStored => "Not stored.",
            Status::NotNumeric => "Non-numeric server-side value for incr or decr",
            Status::AuthFailed => "Auth failure.",
            Status::UnknownCommand => "Unknown command",
            Status::OutOfMemory => "Out of memory",
            Status::TemporaryFailure => "The origin failed or was too slow",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Op {
    Get { key: bool, touch: bool },
    Store(Mode),
    Delete,
    Count { down: bool },
    Touch,
    Quit,
    Flush,
    Noop,
    Version,
    Stat,
    SaslList,
    SaslAuth,
    Text,
}

/// An opcode's operation, and whether it is the quiet form.
#[inline]
fn decode(opcode: u8) -> Option<(Op, bool)> {
    let op = match opcode {
        0x00 | 0x09 => Op::Get { key: false, touch: false },
        0x0c | 0x0d => Op::Get { key: true, touch: false },
        0x1d | 0x1e => Op::Get { key: false, touch: true },
        0x23 | 0x24 => Op::Get { key: true, touch: true },
        0x01 | 0x11 => Op::Store(Mode::Set),
        0x02 | 0x12 => Op::Store(Mode::Add),
        0x03 | 0x13 => Op::Store(Mode::Replace),
        0x0e | 0x19 => Op::Store(Mode::Append),
        0x0f | 0x1a => Op::Store(Mode::Prepend),
        0x04 | 0x14 => Op::Delete,
        0x05 | 0x15 => Op::Count { down: false },
        0x06 | 0x16 => Op::Count { down: true },
        0x07 | 0x17 => Op::Quit,
        0x08 | 0x18 => Op::Flush,
        0x0a => Op::Noop,
        0x0b => Op::Version,
        0x10 => Op::Stat,
        0x1c => Op::Touch,
        0x20 => Op::SaslList,
        0x21 | 0x22 => Op::SaslAuth,
        TEXT_COMMAND => Op::Text,
        _ => return None,
    };
    Some((op, matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24)))
}

impl Op {
    /// Whether a request with parts of these lengths is well formed.
    #[inline]
    fn accepts(self, extras: usize, key: usize, value: usize) -> bool {
        match self {
            Op::Get { touch: false, .. } | Op::Delete => extras == 0 && key > 0 && value == 0,
            Op::Get { touch: true, .. } | Op::Touch => extras == 4 && key > 0 && value == 0,
            Op::Store(Mode::Append | Mode::Prepend) => extras == 0 && key > 0,
            Op::Store(_) => extras == 8 && key > 0,
            Op::Count { .. } => extras == 20 && key > 0 && value == 0,
            Op::Flush => matches!(extras, 0 | 4) && key + value == 0,
            Op::Quit | Op::Noop | Op::Version | Op::SaslList => extras + key + value == 0,
            Op::Stat => extras + value == 0,
            Op::SaslAuth => extras == 0 && key > 0 && value <= MAX_MESSAGE,
            Op::Text => extras + key == 0 && value <= MAX_MESSAGE,
        }
    }
}

impl Parser {
    #[inline]
    pub(super) fn parse_binary<'a, const N: usize>(
        &mut self,
        input: &'a [u8],
        upload: Option<ValueRef<'a>>,
        requests: &mut ArrayVec<Request<'a>, N>,
    ) -> Parsed {
        if input[0] != REQUEST {
            return refuse(requests, Refusal::HANG_UP, Style::TEXT, input.len());
        }
        let Some(mut header) = input.get(1..HEADER) else { return Parsed::Incomplete };
        let (opcode, key_len, extras_len) =
            (header.get_u8(), header.get_u16().into(), header.get_u8().into());
        header.advance(3);
        let (body_len, opaque, cas) = (header.get_u32() as usize, header.get_u32(), Cas(header.get_u64()));
        let style = Style::Binary { opcode, opaque };
        let Some(value_len) = body_len.checked_sub(key_len + extras_len) else {
            return refuse(requests, Refusal::UNKNOWN.and_close(), style, HEADER);
        };
        let op = match decode(opcode) {
            Some((op, _)) if key_len <= MAX_KEY && op.accepts(extras_len, key_len, value_len) => op,
            None if key_len <= MAX_KEY => {
                self.skip(body_len);
                return refuse(requests, Refusal::UNKNOWN, style, HEADER);
            }
            _ => return refuse(requests, Refusal::BAD_FORMAT.and_close(), style, HEADER),
        };
        let mut used = HEADER + extras_len + key_len;
        let Some((mut extras, key)) = input.get(HEADER..used).map(|head| head.split_at(extras_len)) else {
            return Parsed::Incomplete;
        };
        let ttl = |seconds: u32| Ttl::from_wire(seconds.into());
        let compare = (cas != Cas::NONE).then_some(cas);
        let command = match op {
            Op::Get { touch, .. } => Command::Read(Read {
                wants_cas: true,
                touch: touch.then(|| ttl(extras.get_u32())),
                ..Read::default()
            }),
            Op::Store(mode) => {
                let (flags, seconds) =
                    if extras.is_empty() { (0, 0) } else { (extras.get_u32(), extras.get_u32()) };
                if item_size(key_len, value_len, flags) > self.max_item {
                    self.skip(value_len);
                    Command::TooLarge { evict: mode == Mode::Set }
                } else {
                    let Some((value, end)) = value_at(input, used, value_len, upload) else {
                        return await_value(used, value_len);
                    };
                    used = end;
                    Command::Write(Write {
                        compare,
                        wants_cas: true,
                        ..Write::new(mode, value, flags, ttl(seconds))
                    })
                }
            }
            Op::Delete => Command::Delete(Delete { compare, ..Delete::default() }),
            Op::Count { down } => {
                let (delta, initial, seconds) = (extras.get_u64(), extras.get_u64(), extras.get_u32());
                let create = (seconds != NO_CREATE).then(|| (initial, ttl(seconds)));
                Command::Count(Count { down, delta, create, compare, wants_cas: true, ..Count::default() })
            }
            Op::Touch => Command::Touch { ttl: ttl(extras.get_u32()), wants_cas: true },
            _ => {
                let Some(message) = input.get(used..used + value_len) else { return Parsed::Incomplete };
                return match control(op, extras, key, message) {
                    Ok(control) => emit(requests, Request::Control { control, style }, used + value_len),
                    Err(refusal) => refuse(requests, refusal, style, used + value_len),
                };
            }
        };
        emit(requests, Request::Keyed { key: key.into(), command, style }, used)
    }
}

fn control<'a>(op: Op, mut extras: &[u8], key: &'a [u8], message: &'a [u8]) -> Result<Control<'a>, Refusal> {
    Ok(match op {
        Op::Quit => Control::Quit,
        Op::Version => Control::Version,
        Op::Stat => Control::Stats(key),
        Op::SaslList => Control::SaslMechanisms,
        Op::SaslAuth => Control::SaslAuth { mechanism: key, message },
        Op::Flush => match extras.try_get_u32() {
            Ok(delay @ 1..) => Control::Flush(Ttl::from_wire(delay.into())),
            _ => Control::Flush(Ttl::EXPIRED),
        },
        Op::Text => {
            let mut words = Words(message.trim_ascii_end());
            text::control(words.next().unwrap_or_default(), words)?
        }
        _ => Control::Noop,
    })
}

/// The header of a reply.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    pub opcode: u8,
    pub opaque: u32,
}

impl Packet {
    #[inline]
    pub fn write(
        self,
        out: &mut Output,
        status: Status,
        cas: Cas,
        extras: &[u8],
        key: &[u8],
        value: ValueRef<'_>,
    ) {
        let mut header = [0; HEADER];
        header[..2].copy_from_slice(&[RESPONSE, self.opcode]);
        header[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
        header[4] = extras.len() as u8;
        header[6..8].copy_from_slice(&(status as u16).to_be_bytes());
        header[8..12].copy_from_slice(&((extras.len() + key.len() + value.len()) as u32).to_be_bytes());
        header[12..16].copy_from_slice(&self.opaque.to_be_bytes());
        header[16..].copy_from_slice(&cas.0.to_be_bytes());
        out.push(&header).push(extras).push(key).value(value);
    }

    /// A success with only a body, unless the request was quiet.
    pub fn body(self, out: &mut Output, body: &[u8]) {
        if decode(self.opcode).is_none_or(|(_, quiet)| !quiet) {
            self.write(out, Status::Ok, Cas::NONE, &[], &[], body.into());
        }
    }

    pub fn failure(self, out: &mut Output, status: Status) {
        self.write(out, status, Cas::NONE, &[], &[], status.text().as_bytes().into());
    }

    #[inline]
    pub fn outcome(self, out: &mut Output, key: &[u8], outcome: Outcome<'_>) {
        let Some((op, quiet)) = decode(self.opcode) else { return };
        let key = if matches!(op, Op::Get { key: true, .. }) { key } else { &[] };
        let nothing = ValueRef::default();
        let status = match outcome {
            Outcome::Found(item) => {
                let value = if op == Op::Touch { nothing } else { item.value };
                return self.write(out, Status::Ok, item.cas, &item.flags.to_be_bytes(), key, value);
            }
            Outcome::Stored { .. } | Outcome::Deleted | Outcome::Counted { .. } if quiet => return,
            Outcome::Stored { cas, .. } => return self.write(out, Status::Ok, cas, &[], &[], nothing),
            Outcome::Deleted => return self.body(out, &[]),
            Outcome::Counted { value, cas, .. } => {
                return self.write(out, Status::Ok, cas, &[], &[], value.to_be_bytes().as_slice().into());
            }
            Outcome::NotFound if quiet && matches!(op, Op::Get { .. }) => return,
            Outcome::NotFound if !key.is_empty() => {
                return self.write(out, Status::NotFound, Cas::NONE, &[], key, nothing);
            }
            Outcome::NotFound => Status::NotFound,
            Outcome::NotStored => match op {
                Op::Store(Mode::Add) => Status::Exists,
                Op::Store(Mode::Replace) => Status::NotFound,
                _ => Status::NotStored,
            },
            Outcome::Exists => Status::Exists,
            Outcome::NotNumeric => Status::NotNumeric,
            Outcome::TooLarge => Status::TooLarge,
            Outcome::OutOfMemory => Status::OutOfMemory,
            Outcome::OriginFailed => Status::TemporaryFailure,
        };
        self.failure(out, status);
    }
}
