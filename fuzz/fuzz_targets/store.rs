//! Store operations, checked against the model of the store's own tests and its invariant checker.
#![no_main]

#[path = "../../tests/store/model.rs"]
mod model;

/// Each byte is one of the model's choices, except that this one and the next stand for a run of
/// seeded choices. A short input can so fill the store, and reach eviction and compaction.
const RUN: u8 = u8::MAX;
const RUN_LEN: usize = 1000;
const MOST_RUNS: usize = 8;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut bytes, mut runs, mut run) = (input.iter().copied(), 0..MOST_RUNS, 0..0);
    let mut random = fastrand::Rng::with_seed(0);
    model::run(&mut |below| {
        if run.next().is_none() {
            let byte = bytes.next()?;
            if byte != RUN || runs.next().is_none() {
                return Some(usize::from(byte) % below);
            }
            (random, run) = (fastrand::Rng::with_seed(bytes.next()?.into()), 0..RUN_LEN);
        }
        Some(random.usize(..below))
    });
});
