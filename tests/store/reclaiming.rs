//! Memory comes back: from expiry, purges, overwrites and changes of value size.

use larder::store::Scope;

use super::*;

fn maintain(store: &Store, now: Time) {
    assert!((0..100_000).any(|_| !store.tidy(now)), "maintenance never ends");
    store.check_invariants();
}

#[test]
fn expired_items_give_their_memory_back_without_being_read() {
    let store = store(Policy::Lru, 64 * MIB);
    for n in 0..30_000 {
        let (len, seconds) =
            (if n % 200 == 0 { 50_000 } else { 500 }, if n % 10 == 9 { 0 } else { 1 + n % 20 });
        set_for(&store, &n.to_string(), len, Ttl::from_wire(seconds), START);
    }
    let full = store.memory().used();
    (1..=30).for_each(|second| maintain(&store, START.plus(Duration::from_secs(second))));
    assert_eq!(store.totals(START).items, 3000);
    assert!(store.memory().used() < full / 4, "{} of {full}", store.memory().used());
}

#[test]
fn a_purge_hides_at_once_spares_later_writes_and_is_swept_up() {
    let store = store(Policy::Lru, 64 * MIB);
    fill(&store, "gone", 20_000, 200);
    fill(&store, "kept", 1000, 200);
    store.ban(&Scope::Prefix(b"gone".as_slice().into()), START);
    assert!(store.totals(START).items > 15_000, "the purge itself must not walk the items");
    assert!(!get(&store, "gone19999"));
    fill(&store, "gone", 10, 200);
    maintain(&store, START);
    assert_eq!(store.totals(START).items, 1010);
}

#[test]
fn a_delayed_flush_takes_what_was_written_while_it_waited() {
    let (store, at) = (store(Policy::Lru, 8 * MIB), |seconds| START.plus(Duration::from_secs(seconds)));
    let has = |key, now| {
        run(&store, key, Command::Read(Read::default()), now, |found| matches!(found, Outcome::Found(_)))
    };
    store.flush(Ttl::from_wire(5), START);
    set_for(&store, "during", 1, Ttl::FOREVER, at(1));
    assert!(has("during", at(4)));
    set_for(&store, "after", 1, Ttl::FOREVER, at(5));
    assert_eq!((has("during", at(5)), has("after", at(5))), (false, true));
}

#[test]
fn garbage_from_overwrites_is_compacted_before_anything_is_evicted() {
    let (store, mut random) = (store(Policy::Lru, 8 * MIB), fastrand::Rng::with_seed(2));
    fill(&store, "idle", 2000, 300);
    (0..150_000)
        .for_each(|_| assert!(set(&store, &random.u32(..13_000).to_string(), random.usize(200..400))));
    assert_eq!((surviving(&store, "idle", 2000), store.totals(START).counters.evictions), (2000, 0));
}

#[test]
fn changing_value_sizes_strands_no_memory() {
    let store = store(Policy::Lru, 16 * MIB);
    for (round, len) in [20, 10_000, 300_000, 20].into_iter().enumerate() {
        fill(&store, &format!("{round}:"), 24 * MIB / (len + 30), len);
        let (totals, memory) = (store.totals(START), store.memory());
        assert!(totals.bytes + totals.index_bytes > 14 * MIB as u64, "{len}: {totals:?}");
        assert!(memory.used() <= 16 * MIB && memory.used() + memory.idle() <= 19 * MIB);
    }
}

#[test]
fn a_hit_allocates_nothing() {
    let store = store(Policy::Lru, 8 * MIB);
    fill(&store, "key", 2, 100);
    set(&store, "large", 100_000);
    let counted = allocation_counter::measure(|| assert!(get(&store, "key1") && get(&store, "large")));
    assert_eq!(counted.count_total, 0);
}

#[test]
fn without_eviction_a_delete_makes_room_for_a_set() {
    for len in [100, 1000, 5000, 20_000] {
        let (store, mut random) = (store(Policy::Ttl, 16 * MIB), fastrand::Rng::with_seed(3));
        let count = (100_000..).take_while(|n| set(&store, &n.to_string(), len)).count();
        let mut keys: Vec<usize> = (100_000..100_000 + count).collect();
        let mut delete_one = |keys: &mut Vec<usize>| {
            let key = keys.swap_remove(random.usize(..keys.len())).to_string();
            run(&store, &key, Command::Delete(Default::default()), START, |_| ());
        };
        (0..count / 50).for_each(|_| delete_one(&mut keys));
        for key in 500_000..500_000 + count / 8 {
            delete_one(&mut keys);
            assert!(set(&store, &key.to_string(), len), "{len}: {key} was refused");
            keys.push(key);
        }
    }
}

#[test]
fn without_eviction_a_write_does_not_wait_for_the_whole_sweep_of_a_purge() {
    let store = store(Policy::Ttl, 32 * MIB);
    let count = (0..).take_while(|n| set(&store, &n.to_string(), 4000)).count();
    store.ban(&Scope::Prefix(b"nothing".as_slice().into()), START);
    assert!(!set(&store, "more", 4000));
    assert!(store.tidy(START), "the write finished the sweep");
    assert_eq!(store.totals(START).items as usize, count);
}
