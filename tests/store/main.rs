//! The store on its own, with the time given to it: no socket, no runtime and no sleep.

mod compression;
mod eviction;
mod families;
mod history;
mod loading;
mod model;
mod reclaiming;
mod sizing;

use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::SeedableRandomState;
use larder::clock::{Time, Ttl};
use larder::command::{Command, Mode, Outcome, Read, Write};
use larder::store::{Errands, Policy, RouteId, RouteTable, Rules, Store, StoreOptions};

const MIB: usize = 1 << 20;
const START: Time = Time(8);

/// With a fixed hash, because which keys are sampled decides what `lru` learns.
fn options() -> StoreOptions {
    StoreOptions { hasher: SeedableRandomState::fixed(), ..StoreOptions::default() }
}

fn store(policy: Policy, memory: usize) -> Store {
    Store::new(StoreOptions { memory, policy, threads: 2, ..options() })
}

fn reserve(store: &Store, template: &str, bytes: usize) {
    let rules = Rules::new(RouteId(1), template.parse().unwrap(), Duration::from_secs(1 << 20));
    store.set_routes(&Arc::new(RouteTable::new(vec![Rules { reserve: bytes, ..rules }])), false, START);
}

/// Runs one command as a connection would.
fn run<T>(
    store: &Store,
    key: &str,
    command: Command<'_>,
    now: Time,
    read: impl FnOnce(Outcome<'_>) -> T,
) -> T {
    let mut result = None;
    store.execute(store.key(key.as_bytes()), &command, now, &mut Errands::default(), |outcome| {
        result = Some(read(outcome))
    });
    store.keep_headroom(now);
    result.expect("an unrouted key needs no load")
}

fn set_for(store: &Store, key: &str, len: usize, ttl: Ttl, now: Time) -> bool {
    static BYTES: [u8; MIB] = [b'v'; MIB];
    let write = Write::new(Mode::Set, BYTES[..len].into(), 0, ttl);
    run(store, key, Command::Write(write), now, |outcome| matches!(outcome, Outcome::Stored { .. }))
}

fn set(store: &Store, key: &str, len: usize) -> bool {
    set_for(store, key, len, Ttl::FOREVER, START)
}

fn get(store: &Store, key: &str) -> bool {
    run(store, key, Command::Read(Read::default()), START, |outcome| matches!(outcome, Outcome::Found(_)))
}

/// How many of `prefix0`, `prefix1`... are stored. Looking does not count as reading.
fn surviving(store: &Store, prefix: &str, count: usize) -> usize {
    let mut found = 0;
    for n in 0..count {
        let key = format!("{prefix}{n}");
        store.inspect(store.key(key.as_bytes()), false, START, |entry| found += usize::from(entry.is_some()));
    }
    found
}

fn fill(store: &Store, prefix: &str, count: usize, len: usize) {
    (0..count).for_each(|n| assert!(set(store, &format!("{prefix}{n}"), len)));
}

#[test]
fn the_store_does_what_a_simple_map_does() {
    for seed in 0..32 {
        let (mut random, mut picks) = (fastrand::Rng::with_seed(seed), 0..25_000);
        println!("seed {seed}");
        model::run(&mut |below| picks.next().map(|_| random.usize(..below)));
    }
}
