//! The classic text protocol.
#![no_main]

mod parsing;

use larder::protocol::Dialect;

libfuzzer_sys::fuzz_target!(|input: &[u8]| parsing::check(Dialect::Text, b"", input));
