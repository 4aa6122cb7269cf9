//! What each policy keeps, in ways that tell it from the other three.

use std::num::NonZero;

use larder::command::Count;
use lru::LruCache;

use super::*;

const POLICIES: [Policy; 3] = [Policy::Lru, Policy::Lfu, Policy::Fifo];

fn read_each(store: &Store, prefix: &str, count: usize, times: usize) {
    (0..times * count).for_each(|n| assert!(get(store, &format!("{prefix}{}", n % count))));
}

/// Writes values of `len` bytes, each after a miss, until they come to `bytes`.
fn read_through(store: &Store, prefix: &str, bytes: usize, len: usize) {
    (0..bytes / len)
        .map(|n| format!("{prefix}{n}"))
        .for_each(|key| assert!(get(store, &key) || set(store, &key, len)));
}

/// A cache that has long been full of items that are all read often.
fn hot_store() -> Store {
    let (store, mut random) = (store(Policy::Lru, 8 * MIB), fastrand::Rng::with_seed(1));
    for key in (0..80_000).map(|_| format!("hot{}", random.usize(..10_000))) {
        assert!(get(&store, &key) || set(&store, &key, 1000));
    }
    store
}

fn add(store: &Store, key: &str) -> bool {
    let write = Write::new(Mode::Add, b"1"[..].into(), 0, Ttl::from_wire(3600));
    run(store, key, Command::Write(write), START, |outcome| matches!(outcome, Outcome::Stored { .. }))
}

fn increment(store: &Store, key: &str) -> u64 {
    let count = Count { delta: 1, create: Some((1, Ttl::FOREVER)), ..Count::default() };
    run(store, key, Command::Count(count), START, |outcome| match outcome {
        Outcome::Counted { value, .. } => value,
        _ => panic!("{key} is not a counter"),
    })
}

/// The ways to write a third of the memory: with and without misses, and in small and large values.
fn write_a_third(store: &Store, round: usize) {
    let (prefix, len) = (format!("round{round}:"), [1000, 30_000][round / 2 % 2]);
    match round % 2 {
        0 => read_through(store, &prefix, 8 * MIB / 3, len),
        _ => fill(store, &prefix, 8 * MIB / 3 / len, len),
    }
}

#[test]
fn a_lock_is_not_taken_twice_while_a_third_of_the_memory_is_written() {
    let store = hot_store();
    for round in 0..8 {
        let locks = || (0..300).map(|n| format!("lock{round}:{n}"));
        // Some clients look before they add, which must not make the lock pass for a fill.
        locks().step_by(2).for_each(|lock| assert!(!get(&store, &lock)));
        assert!(locks().all(|lock| add(&store, &lock)));
        write_a_third(&store, round);
        assert_eq!(locks().filter(|lock| add(&store, lock)).count(), 0, "round {round}");
    }
}

#[test]
fn sessions_and_counters_outlast_a_third_of_the_memory() {
    let store = hot_store();
    for round in 0..8 {
        let (sessions, counter) = (format!("session{round}:"), format!("counter{round}"));
        fill(&store, &sessions, 100, 500);
        assert!(!get(&store, &counter));
        assert_eq!(increment(&store, &counter), 1);
        write_a_third(&store, round);
        assert_eq!(
            (surviving(&store, &sessions, 100), increment(&store, &counter)),
            (100, 2),
            "round {round}"
        );
    }
}

#[test]
fn an_overwrite_outlasts_a_third_of_the_memory_wherever_its_record_lies() {
    // The same length is written in place, and a greater one is not.
    for (round, len) in [1000, 1000, 1000, 1000, 1100, 1100].into_iter().enumerate() {
        let (store, mut random) = (store(Policy::Lru, 8 * MIB), fastrand::Rng::with_seed(round as u64));
        fill(&store, "old", 7500, 1000);
        // Everything has been overwritten at some time, so that alone sets nothing apart.
        (0..20_000 + 700 * round)
            .for_each(|_| assert!(set(&store, &format!("old{}", random.usize(..7500)), 1000)));
        fill(&store, "old", 50, len);
        write_a_third(&store, round);
        assert_eq!(surviving(&store, "old", 50), 50, "round {round}");
    }
}

#[test]
fn a_busy_counter_does_not_use_up_the_promise_to_a_lock() {
    let store = hot_store();
    assert!(add(&store, "lock"));
    (1..200_000).for_each(|n| assert_eq!(increment(&store, "a counter with a rather long name"), n));
    read_through(&store, "later", 2 * MIB, 1000);
    assert!(!add(&store, "lock"));
}

#[test]
fn giving_old_items_their_tokens_does_not_push_out_a_new_lock() {
    let store = store(Policy::Lru, 8 * MIB);
    fill(&store, "old", 9000, 1000);
    assert!(add(&store, "lock"));
    for n in 0..9000 {
        run(
            &store,
            &format!("old{n}"),
            Command::Read(Read { wants_cas: true, ..Read::default() }),
            START,
            |_| (),
        );
    }
    write_a_third(&store, 1);
    assert!(!add(&store, "lock"));
}

#[test]
fn the_limit_holds_when_reserves_leave_too_little_for_the_promise() {
    let store = store(Policy::Lru, 8 * MIB);
    reserve(&store, "user{id:int}", 6 * MIB);
    fill(&store, "user", 5800, 1000);
    fill(&store, "other", 10_000, 1000);
    assert!(store.memory().used() <= 8 * MIB);
    assert_eq!(surviving(&store, "user", 5800), 5800);
    assert!(get(&store, "other9999"));
}

#[test]
fn only_lru_keeps_a_working_set_through_a_long_scan() {
    let kept = POLICIES.map(|policy| {
        let store = store(policy, 8 * MIB);
        fill(&store, "hot", 2000, 1000);
        read_each(&store, "hot", 2000, 2);
        fill(&store, "scan", 50_000, 1000);
        surviving(&store, "hot", 2000)
    });
    assert_eq!(kept, [2000, 0, 0]);
}

#[test]
fn only_lfu_ranks_by_hits_per_byte_and_in_the_end_forgets() {
    let kept = POLICIES.map(|policy| {
        let store = store(policy, 8 * MIB);
        for (prefix, count, len, reads) in
            [("often", 200, 1000, 7), ("seldom", 200, 1000, 2), ("large", 20, 30_000, 7)]
        {
            fill(&store, prefix, count, len);
            read_each(&store, prefix, count, reads);
        }
        fill(&store, "scan", 32_000, 1000);
        let kept = [
            surviving(&store, "often", 200),
            surviving(&store, "seldom", 200),
            surviving(&store, "large", 20),
        ];
        fill(&store, "more", 60_000, 1000);
        (kept, surviving(&store, "often", 200))
    });
    assert_eq!(kept, [([200, 200, 20], 200), ([200, 0, 0], 0), ([0, 0, 0], 0)]);
}

#[test]
fn fifo_goes_by_the_last_write_alone() {
    for len in [1000, 100_000] {
        let (store, tenth) = (store(Policy::Fifo, 32 * MIB), 32 * MIB / len / 10);
        fill(&store, "rewritten", tenth, len);
        fill(&store, "read", tenth, len);
        fill(&store, "gap", tenth, len);
        fill(&store, "unread", tenth, len);
        fill(&store, "rewritten", tenth, len);
        read_each(&store, "read", tenth, 5);
        fill(&store, "later", tenth * 7, len);
        assert_eq!(
            ["read", "unread", "rewritten"].map(|prefix| surviving(&store, prefix, tenth)),
            [0, tenth, tenth]
        );
    }
}

#[test]
fn ttl_refuses_writes_until_something_expires() {
    let store = store(Policy::Ttl, 8 * MIB);
    (0..2000).for_each(|n| assert!(set_for(&store, &format!("brief{n}"), 1000, Ttl::from_wire(10), START)));
    let lasting = (0..).take_while(|n| set(&store, &format!("lasting{n}"), 1000)).count();
    assert!((4500..6200).contains(&lasting), "{lasting}");
    assert_eq!(surviving(&store, "brief", 2000), 2000);
    assert!(set(&store, "lasting0", 1000), "an overwrite of the same size needs no room");

    let later = START.plus(Duration::from_secs(10));
    (0..1500).for_each(|n| assert!(set_for(&store, &format!("new{n}"), 1000, Ttl::FOREVER, later)));
    assert_eq!((surviving(&store, "lasting", lasting), store.totals(later).counters.evictions), (lasting, 0));
}

#[test]
fn a_value_just_overwritten_is_not_the_next_to_go() {
    for policy in POLICIES {
        let store = store(policy, 8 * MIB);
        fill(&store, "old", 7000, 1000);
        fill(&store, "old", 100, 1000);
        fill(&store, "new", 3000, 1000);
        assert_eq!(surviving(&store, "old", 100), 100, "{policy:?}");
    }
}

#[test]
fn lru_misses_less_than_an_exact_lru_of_as_many_items() {
    let (store, mut random) = (store(Policy::Lru, 8 * MIB), fastrand::Rng::with_seed(1));
    // Popularity falls off as 1/rank.
    let reads: Vec<u32> = (0..150_000).map(|_| 200_000f64.powf(random.f64()) as u32).collect();
    let misses =
        reads.iter().map(u32::to_string).filter(|key| !get(&store, key) && set(&store, key, 2000)).count();
    let mut exact = LruCache::new(NonZero::new(store.totals(START).items as usize).unwrap());
    let exact_misses = reads.iter().filter(|&&key| exact.put(key, ()).is_none()).count();
    assert!(misses < exact_misses * 95 / 100, "{misses} against {exact_misses}");
}

#[test]
fn keys_written_once_are_still_there_half_a_cache_later() {
    let store = store(Policy::Lru, 8 * MIB);
    for n in 0..40_000 {
        assert!(set(&store, &n.to_string(), 1000));
        assert!(n < 4000 || get(&store, &(n - 4000).to_string()), "lost after {n}");
    }
}

/// Misses and sets each key of a range, and reads it once more half a cache later. Returns how many are lost.
fn lost_before_a_late_read(store: &Store, keys: std::ops::Range<usize>) -> usize {
    let is_lost = |n: &usize| {
        assert!(!get(store, &n.to_string()) && set(store, &n.to_string(), 1000));
        *n >= 4000 && !get(store, &(n - 4000).to_string())
    };
    keys.filter(is_lost).count()
}

#[test]
fn keys_that_are_missed_and_set_are_still_there_half_a_cache_later() {
    assert_eq!(lost_before_a_late_read(&store(Policy::Lru, 8 * MIB), 0..40_000), 0);
}

#[test]
fn lru_learns_to_keep_fills_for_a_late_read() {
    let store = hot_store();
    lost_before_a_late_read(&store, 0..40_000);
    assert_eq!(lost_before_a_late_read(&store, 40_000..56_000), 0);
}

#[test]
fn lru_makes_room_for_late_reads_when_the_workload_turns_to_them() {
    let store = store(Policy::Lru, 8 * MIB);
    fill(&store, "former", 7000, 1000);
    read_each(&store, "former", 7000, 2);
    let missed =
        |n: &usize| set(&store, &n.to_string(), 1000) && *n >= 4000 && !get(&store, &(n - 4000).to_string());
    assert!((0..30_000).filter(missed).count() > 0);
    assert_eq!((30_000..40_000).filter(missed).count(), 0);
}

#[test]
fn a_reserve_is_kept_from_other_keys_and_lent_while_unused() {
    for policy in POLICIES {
        let store = store(policy, 8 * MIB);
        reserve(&store, "user{id:int}", 3 * MIB);
        fill(&store, "lent", 70, 100_000);
        assert_eq!(surviving(&store, "lent", 70), 70);
        fill(&store, "user", 2500, 1000);
        fill(&store, "poster", 800, 100_000);
        assert_eq!(surviving(&store, "user", 2500), 2500, "{policy:?}");

        fill(&store, "user", 6000, 1000);
        fill(&store, "poster", 800, 100_000);
        let held = store.totals(START).routes[1].bytes as usize;
        assert!((3 * MIB - 8000..3 * MIB + 8000).contains(&held), "{policy:?} holds {held}");
    }
}
