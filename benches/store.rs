//! The store alone: a million keys of 20 B with values of 100 B, far more than the processor caches.

mod quick;

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use larder::clock::{Time, Ttl};
use larder::command::{Command, Mode, Outcome, Read, Write};
use larder::store::{Errands, Plan, Store, StoreOptions};

const KEYS: u32 = 1_000_000;
const BATCH: usize = 32;
const VALUE: [u8; 120] = [b'v'; 120];
const NOW: Time = Time(0);

fn key(id: u32) -> [u8; 20] {
    let mut key = *b"bench:store:key:....";
    key[16..].copy_from_slice(&id.to_be_bytes());
    key
}

fn set(size: usize) -> Command<'static> {
    Command::Write(Write::new(Mode::Set, VALUE[..size].into(), 0, Ttl::FOREVER))
}

/// Runs a command on each key as a connection would, and returns how many were found or stored.
fn run_batch(store: &Store, ids: [u32; BATCH], command: &Command<'_>, prefetch: bool) -> usize {
    let names = ids.map(key);
    let keys = names.each_ref().map(|name| store.key(name));
    let mut batch = store.batch(NOW);
    if prefetch {
        let mut plan = Plan::default();
        keys.iter().for_each(|&key| plan.add(key, command));
        batch.prefetch(&plan);
    }
    let (mut errands, mut reply, mut successes) = (Errands::default(), VALUE, 0);
    for key in keys {
        batch.execute(key, command, &mut errands, |outcome| {
            if let Outcome::Found(item) = outcome {
                reply[..item.value.len()].copy_from_slice(item.value.tail);
            }
            successes += usize::from(matches!(outcome, Outcome::Found(_) | Outcome::Stored { .. }));
        });
        black_box(&reply);
    }
    batch.unlock();
    store.keep_headroom(NOW);
    successes
}

fn filled(memory_mib: usize) -> Store {
    let store = Store::new(StoreOptions { memory: memory_mib << 20, threads: 1, ..StoreOptions::default() });
    for first in (0..KEYS).step_by(BATCH) {
        run_batch(&store, std::array::from_fn(|n| first + n as u32), &set(100), true);
    }
    store
}

fn store(criterion: &mut Criterion) {
    let (roomy, full) = (filled(256), filled(64));
    let get = [Command::Read(Read::default())];
    let cases = [
        ("hit", &roomy, 0..KEYS, &get[..], BATCH),
        ("miss", &roomy, KEYS..u32::MAX, &get, 0),
        ("overwrite", &roomy, 0..KEYS, &[set(100)], BATCH),
        ("resize", &roomy, 0..KEYS, &[set(80), set(90), set(110), set(120)], BATCH),
        ("evict", &full, KEYS..u32::MAX, &[set(100)], BATCH),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut group = criterion.benchmark_group("store");
    group.throughput(Throughput::Elements(BATCH as u64));
    for (name, store, ids, commands, successes) in cases {
        for (manner, prefetch) in [("prefetched", true), ("not prefetched", false)] {
            let mut commands = commands.iter().cycle();
            group.bench_function(format!("{name}/{manner}"), |bencher| {
                bencher.iter(|| {
                    let batch = std::array::from_fn(|_| random.u32(ids.clone()));
                    assert_eq!(run_batch(store, batch, commands.next().unwrap(), prefetch), successes);
                });
            });
        }
    }
}

criterion_group! { name = benches; config = quick::criterion(); targets = store }
criterion_main!(benches);
