//! What the three protocol targets check: input means the same however it is split, each request
//! is within the limits that the store relies on, and each reply is framed.

#[path = "widening.rs"]
mod widening;

use arrayvec::ArrayVec;
use bytes::Buf;
use larder::clock::{Time, Ttl, unix_time};
use larder::command::{Cas, Command, Item, MAX_KEY, Outcome, item_size};
use larder::memory::ValueRef;
use larder::protocol::{Dialect, MAX_LINE, Output, Parsed, Parser, Refusal, Request, Style, binary, reply};

const MAX_ITEM: usize = 20_000;

/// The first byte chooses how the rest is split.
pub fn check(dialect: Dialect, prefix: &[u8], input: &[u8]) {
    let Some((&splitting, input)) = input.split_first() else { return };
    let stream = [prefix, &widening::widen(input)].concat();
    let longest = [1, 4, 40, 5000][usize::from(splitting % 4)].max(stream.len() / 500);

    // An absolute expiry is read against the wall clock, so a tick between the two would tell them apart.
    let tomorrow = unix_time().as_secs() as i64 + 86_400;
    let tick = Ttl::from_wire(tomorrow);
    let mut random = fastrand::Rng::with_seed(splitting.into());
    let (mut whole, _) = read(dialect, &stream, || usize::MAX);
    let (split, cut_short) = read(dialect, &stream, || random.usize(1..=longest));
    if cut_short {
        whole.truncate(split.len());
    }
    if Ttl::from_wire(tomorrow) == tick {
        assert_eq!(whole, split);
    }
}

/// Feeds a parser as a connection does. Returns its requests, and whether it gave up on an
/// unfinished line: as in memcached, that alone depends on how the bytes arrive.
fn read(dialect: Dialect, mut stream: &[u8], mut piece: impl FnMut() -> usize) -> (Vec<String>, bool) {
    let mut parser = Parser::new(Some(dialect), MAX_ITEM);
    let (mut requests, mut input, mut upload) = (Vec::new(), Vec::new(), None::<Vec<u8>>);
    loop {
        let mut parsed = ArrayVec::<_, 1>::new();
        let step = parser.parse(&input, upload.as_deref().map(ValueRef::from), &mut parsed);
        let request = parsed.into_iter().next();
        let used = match step {
            Parsed::Request(used) => {
                let request = request.unwrap();
                let unfinished =
                    dialect == Dialect::Text && input.len() > MAX_LINE && !input.contains(&b'\n');
                if unfinished && matches!(request, Request::Refused { refusal: Refusal::HANG_UP, .. }) {
                    return (requests, true);
                }
                requests.push(describe(dialect, &request));
                if matches!(request, Request::Refused { refusal: Refusal { close: true, .. }, .. }) {
                    return (requests, false);
                }
                used
            }
            Parsed::Skipped(used) => used,
            Parsed::Incomplete if stream.is_empty() => return (requests, false),
            Parsed::Incomplete => {
                input.extend_from_slice(stream.split_off(..piece().min(stream.len())).unwrap());
                continue;
            }
            Parsed::Upload { header, len } => {
                assert!(upload.is_none() && len <= MAX_ITEM);
                let mut value = input.split_off(header);
                let Some(rest) = stream.split_off(..len - value.len()) else { return (requests, false) };
                value.extend_from_slice(rest);
                upload = Some(value);
                continue;
            }
        };
        assert!(used > 0, "the connection would spin");
        input.drain(..used);
        upload = None;
    }
}

/// All that a request means, with the replies that it could get.
fn describe(dialect: Dialect, request: &Request<'_>) -> String {
    let mut description = format!("{request:?}");
    let mut add_reply = |style: &Style<'_>, write: &dyn Fn(&mut Output)| {
        let mut out = Output::default();
        write(&mut out);
        let bytes = out.copy_to_bytes(out.remaining());
        assert!(bytes.is_empty() || !matches!(style, Style::Text { noreply: true }));
        assert!(is_framed(dialect, &bytes), "{bytes:?} in reply to {request:?}");
        description.push_str(&String::from_utf8_lossy(&bytes));
    };
    match request {
        Request::Keyed { key, command, style } => {
            assert!((1..=MAX_KEY).contains(&key.len()), "{request:?}");
            let item = Item { value: b"value".as_slice().into(), cas: Cas(3), ..Item::default() };
            let success = match command {
                Command::Read(_) | Command::Touch { .. } => Outcome::Found(&item),
                Command::Write(write) => Outcome::Stored { cas: item.cas, len: write.value.len() },
                Command::Delete(_) => Outcome::Deleted,
                Command::Count(_) => Outcome::Counted {
                    value: 7,
                    cas: item.cas,
                    expires: Time::NEVER,
                    expired_before: Time::NEVER,
                },
                Command::TooLarge { .. } => Outcome::TooLarge,
                Command::OutOfMemory { .. } => Outcome::OutOfMemory,
            };
            for outcome in [success, Outcome::NotFound, Outcome::Exists, Outcome::OutOfMemory] {
                add_reply(style, &|out| reply::outcome(out, style, key, outcome, Time(0)));
            }
            if let Command::Write(write) = command {
                assert!(item_size(key.len(), write.value.len(), write.flags) <= MAX_ITEM);
                description += &xxhash_rust::xxh3::xxh3_64(write.value.tail).to_string();
            }
        }
        Request::Control { style, .. } => add_reply(style, &|out| reply::done(out, style, "OK", "body")),
        Request::Refused { refusal, style } => add_reply(style, &|out| reply::refusal(out, style, *refusal)),
    }
    description
}

/// Whether a client could find where these replies end.
fn is_framed(dialect: Dialect, mut replies: &[u8]) -> bool {
    if dialect == Dialect::Text {
        return replies.split_inclusive(|&byte| byte == b'\n').all(|line| line.ends_with(b"\r\n"));
    }
    while let [binary::RESPONSE, _, _, _, _, _, _, _, a, b, c, d, ..] = *replies {
        if replies.split_off(..binary::HEADER + u32::from_be_bytes([a, b, c, d]) as usize).is_none() {
            return false;
        }
    }
    replies.is_empty()
}
