//! One connection's requests, and the check of each reply against the request that it answers. No I/O.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::{Result, anyhow};
use hdrhistogram::Histogram;

use crate::data::{self, Id, KEY_LEN, Samples};

const BINARY_HEADER: usize = 24;
const BINARY_GET: u8 = 0;
const BINARY_SET: u8 = 1;
const BINARY_NOT_FOUND: u16 = 1;

/// How `get` and `set` are spelled. The other commands are always text.
#[derive(Clone, Copy)]
pub enum Protocol {
    Text,
    Meta,
    Binary,
    /// Larder's gateway, which has no `set`.
    Http,
}

/// What the replies of one run added up to.
pub struct Tally {
    /// Writes that found no room.
    pub refused: u64,
    /// Keys answered, whatever the command.
    pub keys: u64,
    pub hits: u64,
    pub missed: Vec<Id>,
    /// Nanoseconds from when a timed request was due until its last reply.
    pub latency: Histogram<u32>,
}

impl Default for Tally {
    fn default() -> Self {
        let latency = Histogram::new(2).expect("two digits are within the histogram's range");
        Tally { refused: 0, keys: 0, hits: 0, missed: Vec::new(), latency }
    }
}

#[derive(Clone, Copy, Debug)]
enum Awaited {
    /// A `VALUE` block, or nothing for a miss.
    Value(Id),
    End,
    Stored,
    CasOutcome,
    Number,
    MetaValue(Id),
    MetaStored,
    BinaryValue(Id),
    BinaryStored(Id),
    HttpValue(Id),
    /// No bytes: everything before it has been answered.
    Timer(Instant),
}

enum Reply {
    Took(usize),
    Incomplete,
    Wrong,
}

pub struct Conversation {
    protocol: Protocol,
    /// The value sizes that a hit may have.
    sizes: RangeInclusive<usize>,
    /// They take the place of the usual values, in the text protocols.
    pub samples: Option<Samples>,
    awaited: VecDeque<Awaited>,
    pub requests: Vec<u8>,
    /// What `gets` has returned and `cas` has yet to use.
    pub tokens: Vec<(Id, u64)>,
}

impl Conversation {
    pub fn new(protocol: Protocol, sizes: RangeInclusive<usize>) -> Self {
        Conversation {
            protocol,
            sizes,
            samples: None,
            awaited: VecDeque::new(),
            requests: Vec::new(),
            tokens: Vec::new(),
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn get(&mut self, id: Id) {
        match self.protocol {
            Protocol::Text => self.get_many([id]),
            Protocol::Meta => {
                self.word("mg").key(id).word(" v\r\n").awaited.push_back(Awaited::MetaValue(id));
            }
            Protocol::Binary => {
                self.binary_request(BINARY_GET, id, &[], 0);
                self.awaited.push_back(Awaited::BinaryValue(id));
            }
            Protocol::Http => {
                self.word("GET /").requests.extend_from_slice(&data::key(id));
                self.word(" HTTP/1.1\r\nHost: bench\r\n\r\n").awaited.push_back(Awaited::HttpValue(id));
            }
        }
    }

    pub fn get_many(&mut self, ids: impl IntoIterator<Item = Id>) {
        self.retrieve("get", ids);
    }

    pub fn gets(&mut self, id: Id) {
        self.retrieve("gets", [id]);
    }

    fn retrieve(&mut self, command: &str, ids: impl IntoIterator<Item = Id>) {
        self.word(command);
        for id in ids {
            self.key(id).awaited.push_back(Awaited::Value(id));
        }
        self.word("\r\n").awaited.push_back(Awaited::End);
    }

    pub fn set(&mut self, id: Id, size: usize, ttl: u32) {
        let awaited = match self.protocol {
            Protocol::Text | Protocol::Http => {
                self.store("set", id, size, ttl).block(id, size);
                Awaited::Stored
            }
            Protocol::Meta => {
                self.word("ms").key(id).word(" ").number(size).word(" T").number(ttl).block(id, size);
                Awaited::MetaStored
            }
            Protocol::Binary => {
                // The extras are 32 bits of flags, all zero, then the expiry.
                self.binary_request(BINARY_SET, id, &u64::from(ttl).to_be_bytes(), size);
                data::write_value(&mut self.requests, id, size);
                Awaited::BinaryStored(id)
            }
        };
        self.awaited.push_back(awaited);
    }

    /// A `set` with `noreply`. Something that has a reply must follow it.
    pub fn set_quietly(&mut self, id: Id, size: usize, ttl: u32) {
        self.store("set", id, size, ttl).word(" noreply").block(id, size);
    }

    pub fn append(&mut self, id: Id, size: usize) {
        self.store("append", id, size, 0).block(id, size);
        self.awaited.push_back(Awaited::Stored);
    }

    pub fn cas(&mut self, id: Id, size: usize, token: u64) {
        self.store("cas", id, size, 0).word(" ").number(token).block(id, size);
        self.awaited.push_back(Awaited::CasOutcome);
    }

    pub fn set_counter(&mut self, id: Id) {
        self.store("set", id, 1, 0).word("\r\n0\r\n").awaited.push_back(Awaited::Stored);
    }

    pub fn incr(&mut self, id: Id) {
        self.word("incr").key(id).word(" 1\r\n").awaited.push_back(Awaited::Number);
    }

    /// Asks for a key that is never written, so that the reply shows all before it to be done.
    pub fn fence(&mut self) {
        self.get(Id::MAX);
    }

    /// Records, once all that has been asked is answered, how long after `due` that was.
    pub fn time_from(&mut self, due: Instant) {
        self.awaited.push_back(Awaited::Timer(due));
    }

    fn word(&mut self, text: &str) -> &mut Self {
        self.requests.extend_from_slice(text.as_bytes());
        self
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.word(itoa::Buffer::new().format(number))
    }

    fn key(&mut self, id: Id) -> &mut Self {
        self.word(" ").requests.extend_from_slice(&data::key(id));
        self
    }

    fn store(&mut self, command: &str, id: Id, size: usize, ttl: u32) -> &mut Self {
        self.word(command).key(id).word(" 0 ").number(ttl).word(" ").number(size)
    }

    fn block(&mut self, id: Id, size: usize) {
        match self.word("\r\n").samples {
            Some(samples) => self.requests.extend_from_slice(samples.of(id)),
            None => data::write_value(&mut self.requests, id, size),
        }
        self.word("\r\n");
    }

    fn binary_request(&mut self, opcode: u8, id: Id, extras: &[u8], size: usize) {
        let mut header = [0; BINARY_HEADER];
        header[..5].copy_from_slice(&[0x80, opcode, 0, KEY_LEN as u8, extras.len() as u8]);
        header[8..12].copy_from_slice(&((extras.len() + KEY_LEN + size) as u32).to_be_bytes());
        header[12..16].copy_from_slice(&id.to_be_bytes());
        for part in [&header, extras, &data::key(id)] {
            self.requests.extend_from_slice(part);
        }
    }

    /// Checks the complete replies at the start of `input`, and returns how many bytes they took.
    pub fn check(&mut self, input: &[u8], tally: &mut Tally) -> Result<usize> {
        let mut rest = input;
        let wrong = |wanted: &dyn std::fmt::Debug, found: &[u8]| {
            anyhow!("expected {wanted:x?}, got \"{}\"", found[..found.len().min(120)].escape_ascii())
        };
        while let Some(&awaited) = self.awaited.front() {
            match self.check_one(awaited, rest, tally).unwrap_or(Reply::Wrong) {
                Reply::Took(len) => rest = &rest[len..],
                Reply::Incomplete => return Ok(input.len() - rest.len()),
                Reply::Wrong => return Err(wrong(&awaited, rest)),
            }
            tally.keys += u64::from(!matches!(awaited, Awaited::End | Awaited::Timer(_)));
            self.awaited.pop_front();
        }
        if rest.is_empty() { Ok(input.len()) } else { Err(wrong(&"nothing more", rest)) }
    }

    /// `None` is a reply that does not parse.
    fn check_one(&mut self, awaited: Awaited, input: &[u8], tally: &mut Tally) -> Option<Reply> {
        match awaited {
            Awaited::Timer(due) => {
                tally.latency.record(due.elapsed().as_nanos() as u64).ok()?;
                return Some(Reply::Took(0));
            }
            Awaited::BinaryValue(id) => return Some(self.check_binary(BINARY_GET, id, input, tally)),
            Awaited::BinaryStored(id) => return Some(self.check_binary(BINARY_SET, id, input, tally)),
            Awaited::HttpValue(id) => return self.check_http(id, input, tally),
            _ => {}
        }
        let Some(end) = memchr::memchr(b'\n', input) else { return Some(Reply::Incomplete) };
        let line = input[..end].strip_suffix(b"\r")?;
        let (id, size, token) = match (awaited, line) {
            (Awaited::End, b"END")
            | (Awaited::Stored, b"STORED")
            | (Awaited::CasOutcome, b"STORED" | b"EXISTS")
            | (Awaited::MetaStored, b"HD") => return Some(Reply::Took(end + 1)),
            // memcached now and then fails to evict in time. A few such writes count in its favour.
            (Awaited::Stored, b"SERVER_ERROR out of memory storing object") => {
                tally.refused += 1;
                return Some(Reply::Took(end + 1));
            }
            (Awaited::Number, _) => return (decimal(line)? > 0).then_some(Reply::Took(end + 1)),
            (Awaited::MetaValue(id), b"EN") => {
                tally.missed.push(id);
                return Some(Reply::Took(end + 1));
            }
            (Awaited::MetaValue(id), _) => (id, decimal(line.strip_prefix(b"VA ")?)?, None),
            (Awaited::Value(id), _) => {
                let named = line.strip_prefix(b"VALUE ").and_then(|rest| rest.strip_prefix(&data::key(id)));
                let Some(fields) = named else {
                    // The line is left for a later key of this `get`, or else for its `END`.
                    tally.missed.push(id);
                    return Some(Reply::Took(0));
                };
                let mut fields = fields.strip_prefix(b" 0 ")?.splitn(2, |&byte| byte == b' ');
                (id, decimal(fields.next()?)?, fields.next())
            }
            _ => return None,
        };
        let Some(block) = input[end + 1..].get(..size as usize + 2) else { return Some(Reply::Incomplete) };
        if let Some(token) = token {
            self.tokens.push((id, decimal(token)?));
        }
        Some(self.check_hit(id, block.strip_suffix(b"\r\n")?, end + 1 + block.len(), tally))
    }

    fn check_binary(&self, opcode: u8, id: Id, input: &[u8], tally: &mut Tally) -> Reply {
        let Some((header, rest)) = input.split_first_chunk::<BINARY_HEADER>() else {
            return Reply::Incomplete;
        };
        if header[..2] != [0x81, opcode] || header[12..16] != id.to_be_bytes() {
            return Reply::Wrong;
        }
        let body_len = u32::from_be_bytes([header[8], header[9], header[10], header[11]]) as usize;
        let Some(body) = rest.get(..body_len) else { return Reply::Incomplete };
        let len = BINARY_HEADER + body_len;
        match (opcode, u16::from_be_bytes([header[6], header[7]]), body) {
            (BINARY_SET, 0, []) => Reply::Took(len),
            (BINARY_GET, 0, [0, 0, 0, 0, value @ ..]) => self.check_hit(id, value, len, tally),
            (BINARY_GET, BINARY_NOT_FOUND, _) => {
                tally.missed.push(id);
                Reply::Took(len)
            }
            _ => Reply::Wrong,
        }
    }

    fn check_http(&self, id: Id, input: &[u8], tally: &mut Tally) -> Option<Reply> {
        let Some(end) = memchr::memmem::find(input, b"\r\n\r\n") else { return Some(Reply::Incomplete) };
        let head = str::from_utf8(&input[..end]).ok()?;
        let len = head.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?;
        let Some(body) = input[end + 4..].get(..len) else { return Some(Reply::Incomplete) };
        if head.starts_with("HTTP/1.1 404") {
            tally.missed.push(id);
            return Some(Reply::Took(end + 4 + len));
        }
        Some(self.check_hit(id, body, end + 4 + len, tally))
    }

    fn check_hit(&self, id: Id, value: &[u8], reply_len: usize, tally: &mut Tally) -> Reply {
        tally.hits += 1;
        let right = match self.samples {
            Some(samples) => value == samples.of(id),
            None => self.sizes.contains(&value.len()) && data::is_value_of(id, value),
        };
        if right { Reply::Took(reply_len) } else { Reply::Wrong }
    }
}

fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}
