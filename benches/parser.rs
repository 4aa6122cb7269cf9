//! The parsers alone, on pipelines of 20 B keys and 100 B values.

mod quick;

use std::hint::black_box;

use arrayvec::ArrayVec;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use larder::protocol::{Parsed, Parser, Request, binary};

const KEYS: usize = 32;
const KEY: &str = "bench:parser:key:001";

/// Parses all of `input`, and returns how many keys it names.
fn parse(mut input: &[u8]) -> usize {
    let (mut parser, mut keys) = (Parser::new(None, 1 << 20), 0);
    let mut parsed = ArrayVec::<_, 1>::new();
    while let Parsed::Request(used) = parser.parse(input, None, &mut parsed) {
        keys += usize::from(matches!(black_box(&parsed[0]), Request::Keyed { .. }));
        parsed.clear();
        input = &input[used..];
    }
    keys
}

fn packet(opcode: u8, extras: &[u8], value: &str) -> Vec<u8> {
    let mut header = [0; binary::HEADER];
    header[..5].copy_from_slice(&[binary::REQUEST, opcode, 0, KEY.len() as u8, extras.len() as u8]);
    header[11] = (extras.len() + KEY.len() + value.len()) as u8;
    [&header, extras, KEY.as_bytes(), value.as_bytes()].concat()
}

fn parser(criterion: &mut Criterion) {
    let value = "v".repeat(100);
    let pipeline = |command: String| command.repeat(KEYS).into_bytes();
    let cases = [
        ("text/get", pipeline(format!("get {KEY}\r\n"))),
        ("text/multi-get", format!("get {}\r\n", [KEY; KEYS].join(" ")).into_bytes()),
        ("text/set", pipeline(format!("set {KEY} 0 60 100\r\n{value}\r\n"))),
        ("text/incr", pipeline(format!("incr {KEY} 1\r\n"))),
        ("meta/get", pipeline(format!("mg {KEY} f v t l h\r\n"))),
        ("meta/set", pipeline(format!("ms {KEY} 100 T60 F0\r\n{value}\r\n"))),
        ("binary/get", packet(0, &[], "").repeat(KEYS)),
        ("binary/set", packet(1, &[0; 8], &value).repeat(KEYS)),
    ];
    let mut group = criterion.benchmark_group("parser");
    group.throughput(Throughput::Elements(KEYS as u64));
    for (name, input) in cases {
        group.bench_function(name, |bencher| bencher.iter(|| assert_eq!(parse(black_box(&input)), KEYS)));
    }
}

criterion_group! { name = benches; config = quick::criterion(); targets = parser }
criterion_main!(benches);
