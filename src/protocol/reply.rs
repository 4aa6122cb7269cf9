//! Writing a reply in the style that its request asked for.

use std::fmt::Display;

use super::binary::{Packet, Status, TEXT_COMMAND};
use super::{Output, Refusal, Style, meta};
use crate::clock::Time;
use crate::command::{Cas, Outcome};

const ORIGIN_FAILED: &[u8] = b"SERVER_ERROR the origin failed or was too slow\r\n";

#[inline(always)]
pub fn outcome(out: &mut Output, style: &Style<'_>, key: &[u8], outcome: Outcome<'_>, now: Time) {
    let Style::Value { cas, last } = *style else { return whole_reply(out, style, key, &outcome, now) };
    if let Outcome::Found(item) = outcome {
        out.push(b"VALUE ").push(key).push(b" ").number(item.flags).push(b" ").number(item.value.len());
        if cas {
            out.push(b" ").number(item.cas.0);
        }
        out.push(b"\r\n").value(item.value).push(b"\r\n");
    }
    if last {
        end_of_get(out, false);
    }
}

/// The reply to any command but a text `get`, whose reply has a part for each key.
fn whole_reply(out: &mut Output, style: &Style<'_>, key: &[u8], outcome: &Outcome<'_>, now: Time) {
    match *style {
        Style::Text { noreply: true } => {}
        Style::Binary { opcode, opaque } => Packet { opcode, opaque }.outcome(out, key, *outcome),
        _ => {
            let line: &[u8] = match (outcome, style) {
                (Outcome::NotNumeric, _) => {
                    b"CLIENT_ERROR cannot increment or decrement non-numeric value\r\n"
                }
                (Outcome::TooLarge, _) => b"SERVER_ERROR object too large for cache\r\n",
                (Outcome::OutOfMemory, _) => b"SERVER_ERROR out of memory storing object\r\n",
                (Outcome::OriginFailed, _) => ORIGIN_FAILED,
                (_, Style::Meta { meta, flags }) => {
                    return meta::write(out, *meta, flags, key, *outcome, now);
                }
                (Outcome::Stored { .. }, _) => b"STORED\r\n",
                (Outcome::Found(_), _) => b"TOUCHED\r\n",
                (Outcome::Deleted, _) => b"DELETED\r\n",
                (Outcome::NotFound, _) => b"NOT_FOUND\r\n",
                (Outcome::NotStored, _) => b"NOT_STORED\r\n",
                (Outcome::Exists, _) => b"EXISTS\r\n",
                (Outcome::Counted { value, .. }, _) => {
                    out.number(*value);
                    b"\r\n"
                }
            };
            out.push(line);
        }
    }
}

/// Ends a text `get`. An error takes the place of `END`, so that the command still has one ending.
#[inline]
pub fn end_of_get(out: &mut Output, failed: bool) {
    if failed {
        out.push(ORIGIN_FAILED);
    } else {
        out.push(b"END\r\n");
    }
}

#[inline]
pub fn noop(out: &mut Output, style: &Style<'_>) {
    match style {
        Style::Binary { .. } => done(out, style, "MN", ""),
        _ => _ = out.push(b"MN\r\n"),
    }
}

/// Whether replies are lines of text, bare or in packets.
pub fn is_text(style: &Style<'_>) -> bool {
    !matches!(style, Style::Binary { opcode, .. } if *opcode != TEXT_COMMAND)
}

/// Part of a text reply.
pub fn text(out: &mut Output, style: &Style<'_>, text: &[u8]) {
    match *style {
        Style::Text { noreply: true } => {}
        Style::Binary { opcode, opaque } if !text.is_empty() => Packet { opcode, opaque }.body(out, text),
        _ => _ = out.push(text),
    }
}

/// The last line of a reply, or the `body` that stands for it in the binary protocol.
pub fn done(out: &mut Output, style: &Style<'_>, line: &str, body: &str) {
    if is_text(style) {
        text(out, style, &[line.as_bytes(), b"\r\n"].concat());
    }
    if let Style::Binary { opcode, opaque } = *style {
        Packet { opcode, opaque }.body(out, if is_text(style) { &[] } else { body.as_bytes() });
    }
}

pub fn refusal(out: &mut Output, style: &Style<'_>, refusal: Refusal) {
    match *style {
        _ if refusal.text.is_empty() => {}
        Style::Binary { opcode, opaque } if !is_text(style) || refusal.status == Status::AuthFailed => {
            Packet { opcode, opaque }.failure(out, refusal.status);
        }
        _ => done(out, style, refusal.text, ""),
    }
}

/// One field of a `stats` reply, which [`done`] ends.
pub fn stat(out: &mut Output, style: &Style<'_>, name: &str, value: &dyn Display) {
    match *style {
        Style::Binary { opcode, opaque } if !is_text(style) => {
            let (packet, value) = (Packet { opcode, opaque }, value.to_string());
            packet.write(out, Status::Ok, Cas::NONE, &[], name.as_bytes(), value.as_bytes().into());
        }
        _ => text(out, style, format!("STAT {name} {value}\r\n").as_bytes()),
    }
}
