//! The meta commands. They share the text parser, so each input is made to start with one.
#![no_main]

mod parsing;

use larder::protocol::Dialect;

libfuzzer_sys::fuzz_target!(|input: &[u8]| parsing::check(Dialect::Text, b"m", input));
