//! What `stats sizing` says that more or less memory would do, against what it does.

use larder::command::Delete;

use super::*;

const MEMORY: usize = 16 * MIB;
const LEN: usize = 2000;
/// About how many values of that length fit.
const FIT: usize = MEMORY / LEN;

/// Reads a key, and sets it if it is missed. Returns whether it was a hit.
fn read_through(store: &Store, key: &str, ttl: Ttl, now: Time) -> bool {
    let read = Command::Read(Read::default());
    let is_hit = run(store, key, read, now, |outcome| matches!(outcome, Outcome::Found(_)));
    if !is_hit {
        set_for(store, key, LEN, ttl, now);
    }
    is_hit
}

/// Reads any of `keys` keys, `reads` times.
fn read_evenly(store: &Store, keys: usize, reads: usize, now: Time) {
    let mut random = fastrand::Rng::with_seed(keys as u64);
    (0..reads).for_each(|_| _ = read_through(store, &random.usize(..keys).to_string(), Ttl::FOREVER, now));
}

fn ratios(store: &Store) -> [f64; 4] {
    store.sizing().expect("there have been enough reads").map(|(_, ratio)| ratio)
}

#[track_caller]
fn assert_near(estimates: [f64; 4], truths: [f64; 4], within: f64) {
    let is_near = estimates.iter().zip(truths).all(|(estimate, truth)| (estimate - truth).abs() <= within);
    assert!(is_near, "{estimates:.3?} against {truths:.3?}");
}

/// Runs `load` at each size, and compares the hit ratios with the estimates made at one of them.
#[track_caller]
fn assert_foresees(policy: Policy, load: impl Fn(&Store)) {
    let runs = [MEMORY / 2, MEMORY, 2 * MEMORY, 4 * MEMORY].map(|memory| {
        let store = store(policy, memory);
        load(&store);
        let counters = store.totals(START).counters;
        (counters.get_hits as f64 / (counters.get_hits + counters.get_misses) as f64, store.sizing())
    });
    let sizing = runs[1].1.expect("there have been enough reads");
    assert_eq!(sizing.map(|(multiple, _)| multiple), [0.5, 1.0, 2.0, 4.0]);
    // Each store hashes with its own seed, so this allows for an unlucky sample of so small a cache.
    assert_near(sizing.map(|(_, ratio)| ratio), runs.map(|(ratio, _)| ratio), 0.03);
}

/// Keys whose popularity falls off as 1/rank.
fn skewed_keys() -> impl Iterator<Item = (u32, String)> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..60_000).map(move |n| (n, (100_000f64.powf(random.f64()) as u32).to_string()))
}

#[test]
fn it_foresees_other_sizes_under_each_policy() {
    for policy in [Policy::Lru, Policy::Lfu, Policy::Fifo, Policy::Ttl] {
        assert_foresees(policy, |store| {
            skewed_keys().for_each(|(_, key)| _ = read_through(store, &key, Ttl::FOREVER, START));
        });
    }
}

#[test]
fn memory_does_not_save_what_expires() {
    assert_foresees(Policy::Lru, |store| {
        for (n, key) in skewed_keys() {
            read_through(store, &key, Ttl::from_wire(5), START.plus(Duration::from_secs((n / 1000).into())));
        }
    });
}

#[test]
fn memory_does_not_save_what_is_deleted_or_flushed() {
    let drops: [fn(&Store); 2] = [
        |store| store.flush(Ttl::EXPIRED, START),
        |store| {
            (0..2 * FIT)
                .for_each(|n| run(store, &n.to_string(), Command::Delete(Delete::default()), START, |_| ()))
        },
    ];
    for drop_all in drops {
        let store = store(Policy::Lru, MEMORY);
        for _ in 0..3 {
            // Half of these have been evicted when they are dropped, but four times the memory has them all.
            (0..2 * FIT).for_each(|n| assert!(!read_through(&store, &n.to_string(), Ttl::FOREVER, START)));
            drop_all(&store);
        }
        assert_eq!(ratios(&store), [0.0; 4]);
    }
}

#[test]
fn it_waits_for_enough_reads_and_starts_again_at_a_reset() {
    let store = store(Policy::Lru, MEMORY);
    read_evenly(&store, 10, 20, START);
    assert_eq!(store.sizing(), None);
    read_evenly(&store, 100_000, 20_000, START);
    assert!(ratios(&store)[3] < 0.2);

    store.reset_counters(None);
    assert_eq!(store.sizing(), None);
    read_evenly(&store, 10, 20_000, START);
    assert_near(ratios(&store), [1.0; 4], 0.01);
}

#[test]
fn old_traffic_fades() {
    let store = store(Policy::Lru, MEMORY);
    read_evenly(&store, 1_000_000, 30_000, START);
    for hour in 1..=8 {
        read_evenly(&store, 200, 15_000, START.plus(Duration::from_secs(hour * 3600)));
    }
    assert_near(ratios(&store), [1.0; 4], 0.02);
}

#[test]
fn it_follows_a_new_limit() {
    let store = store(Policy::Lru, MEMORY);
    read_evenly(&store, FIT * 3 / 2, 10 * FIT, START);
    assert!(ratios(&store)[1] < 0.7);

    store.memory().budget.set_limit(2 * MEMORY);
    assert_eq!(store.sizing(), None);
    read_evenly(&store, FIT * 3 / 2, 10 * FIT, START);
    let [half, rest @ ..] = ratios(&store);
    assert!(half < 0.8 && rest.iter().all(|&ratio| ratio > 0.9), "{half} and {rest:?}");
}

#[test]
fn the_sample_takes_little_of_the_memory_however_many_keys_pass() {
    let store = store(Policy::Lru, MEMORY);
    read_evenly(&store, usize::MAX, 12 * FIT, START);
    let held = store.totals(START).bytes as usize;
    assert!(store.memory().used() <= MEMORY && held > MEMORY / 10 * 9, "{held}");
}
