//! Input means the same wherever the network splits it, and replies survive short writes.

use std::io::IoSlice;

use arrayvec::ArrayVec;
use bytes::Buf;
use larder::command::Command;
use larder::memory::{Memory, ValueRef, ValueWriter};
use larder::protocol::{Output, Parsed, Parser, Request, binary};

const MAX_ITEM: usize = 9000;

/// Feeds `pieces` to a parser as a connection does, and describes each request.
fn requests<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut parser, mut input, mut upload) = (Parser::new(None, MAX_ITEM), Vec::new(), None::<Vec<u8>>);
    let (mut pieces, mut described) = (pieces.into_iter(), Vec::new());
    loop {
        let mut parsed = ArrayVec::<_, 1>::new();
        let step = parser.parse(&input, upload.as_deref().map(ValueRef::from), &mut parsed);
        described.extend(parsed.into_iter().map(|request| match &request {
            Request::Keyed { command: Command::Write(write), .. } => {
                format!("{request:?} {:?}", write.value.tail)
            }
            _ => format!("{request:?}"),
        }));
        match step {
            Parsed::Request(used) | Parsed::Skipped(used) => {
                input.drain(..used);
                upload = None;
            }
            Parsed::Incomplete => match pieces.next() {
                Some(piece) => input.extend_from_slice(piece),
                None => return described,
            },
            Parsed::Upload { header, len } => {
                while input.len() < header + len {
                    input.extend_from_slice(pieces.next().unwrap());
                }
                upload = Some(input.drain(header..header + len).collect());
            }
        }
    }
}

fn assert_splits_agree(stream: &[u8], count: usize) {
    let whole = requests([stream]);
    assert_eq!(whole.len(), count, "{whole:#?}");
    assert_eq!(requests(stream.chunks(1)), whole);
    for at in 0..stream.len() {
        assert_eq!(requests([&stream[..at], &stream[at..]]), whole, "split at {at}");
    }
}

#[test]
fn text_and_meta_split_at_every_byte() {
    let long_key = "k".repeat(251);
    let stream = format!(
        "get a  b c \r\ngets a\ngat 10 a b\r\nset a 1 2 4 noreply\r\n\r\n\r\n\r\ncas a 0 0 0 9\r\n\r\n\
         set a 0 0 1\r\ntoolong\r\nset {long_key} 0 0 3\r\nget\r\nget a {long_key}\r\n\r\nnonsense\r\n\
         incr a 1\r\ndelete a 0 noreply\r\ntouch a -1\r\nflush_all 5 \r\nstats items\r\npurge a\r\n\
         mg YQ== b v k Oxy\r\nms a 2 T5 MA\r\nhi\r\nms a 2 !\r\nhi\r\nmd a q\r\nma a N0 D2\r\nmn\r\n"
    );
    assert_splits_agree(stream.as_bytes(), 26);
}

#[test]
fn large_and_oversized_values_split_at_every_byte() {
    let (large, oversized) = ("v".repeat(8200), "w".repeat(MAX_ITEM));
    let [whole, split] = [usize::MAX, 1].map(|piece| {
        let stream = format!("set a 0 0 8200\r\n{large}\r\nset a 0 0 {MAX_ITEM}\r\n{oversized}\r\nget a\r\n");
        requests(stream.as_bytes().chunks(piece))
    });
    assert_eq!((whole.len(), &whole), (3, &split));
    assert!(whole[1].contains("TooLarge"));
}

#[test]
fn binary_split_at_every_byte() {
    let packet = |opcode: u8, extras: &[u8], key: &str, value: &str| {
        let mut header = [0; binary::HEADER];
        header[..5].copy_from_slice(&[binary::REQUEST, opcode, 0, key.len() as u8, extras.len() as u8]);
        header[11] = (extras.len() + key.len() + value.len()) as u8;
        [&header, extras, key.as_bytes(), value.as_bytes()].concat()
    };
    let stream = [
        packet(0x01, &[0, 0, 0, 7, 0, 0, 0, 9], "a b", "value"),
        packet(0x0d, &[], "a b", ""),
        packet(0x7f, &[], "unknown", "skipped"),
        packet(0x05, &[0; 20], "n", ""),
        packet(0x0e, &[], "a", "more"),
        packet(0x21, &[], "PLAIN", "\0user\0password"),
        packet(binary::TEXT_COMMAND, &[], "", "keys a"),
        packet(0x0a, &[], "", ""),
    ];
    assert_splits_agree(&stream.concat(), stream.len());
}

#[test]
fn replies_come_out_whole_however_little_each_write_takes() {
    let (memory, mut random) = (Memory::new(64 << 20), fastrand::Rng::with_seed(1));
    for _ in 0..50 {
        // Written in turn, so that their pages interleave and each value has several chunks.
        let mut values = [(); 3].map(|()| (ValueWriter::new(&memory, memory.loads.charge(0)), Vec::new()));
        for _ in 0..random.usize(..20) {
            let ((writer, copy), bytes) =
                (&mut values[random.usize(..3)], vec![random.u8(..); random.usize(..3) * 4096]);
            writer.push(&bytes);
            copy.extend(bytes);
        }
        let (mut out, mut expected, mut sent) = (Output::default(), Vec::new(), Vec::<u8>::new());
        for (writer, copy) in values {
            let (mut later, between) = (Output::default(), &b"--"[..random.usize(..3)]);
            later.value(writer.finish().as_ref()).push(between);
            out.append(later);
            expected.extend([&copy, between].concat());
        }
        while out.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 3];
            let count = out.chunks_vectored(&mut slices);
            let before = sent.len();
            sent.extend(slices[..count].iter().flat_map(|slice| slice.iter()).take(random.usize(1..6000)));
            out.advance(sent.len() - before);
            if random.bool() {
                out = out.take_unsent();
            }
        }
        assert!(sent == expected);
    }
}
