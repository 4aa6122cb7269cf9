//! A whole session on a real store, in any protocol. It takes the seeds of the three protocol targets.
#![no_main]

mod widening;

/// Statistics differ from run to run, and listings come in the order of a hash that is seeded afresh.
const UNREPEATABLE: [&[u8]; 4] = [b"stats", b"\x80\x10", b"keys", b"dump"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&splitting, input)) = input.split_first() else { return };
    if UNREPEATABLE.iter().all(|command| memchr::memmem::find(input, command).is_none()) {
        whole::server::assert_cuts_do_not_matter(&widening::widen(input), splitting.into());
    }
});
