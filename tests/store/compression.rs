//! Compression holds more, follows the data, and is never seen by a client.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use larder::store::Scope;

use super::*;

fn compressing(memory: usize) -> Store {
    Store::new(StoreOptions { memory, threads: 1, compress: true, ..options() })
}

/// A record of `fields` numbers. Its field names depend on `schema`, and do not repeat within it.
pub fn document(schema: u64, fields: usize, id: usize) -> Vec<u8> {
    let (mut names, mut numbers) = (fastrand::Rng::with_seed(schema), fastrand::Rng::with_seed(id as u64));
    let field = |_| {
        let name: String = (0..30).map(|_| names.lowercase()).collect();
        format!("\"{name}\":{},", numbers.u16(..1000))
    };
    (0..fields).map(field).collect::<String>().into()
}

pub fn put(store: &Store, key: &str, value: &[u8]) {
    let write = Write::new(Mode::Set, value.into(), 0, Ttl::FOREVER);
    assert!(run(store, key, Command::Write(write), START, |outcome| matches!(
        outcome,
        Outcome::Stored { .. }
    )));
}

fn value_of(store: &Store, key: &str) -> Option<Vec<u8>> {
    run(store, key, Command::Read(Read::default()), START, |outcome| match outcome {
        Outcome::Found(item) => Some(item.value.to_vec()),
        _ => None,
    })
}

pub fn compress_all(store: &Store) {
    assert!((0..100_000).any(|_| !store.compress_step(START)), "compression never ends");
}

/// Writes documents, and returns how many times smaller their values are once compressed.
fn ratio(store: &Store, prefix: &str, schema: u64, ids: std::ops::Range<usize>) -> f64 {
    compress_all(store);
    let (before, mut bytes) = (store.totals(START).compression_saved_bytes, 0.0);
    for id in ids {
        let value = document(schema, 20, id);
        put(store, &format!("{prefix}{id}"), &value);
        bytes += value.len() as f64;
    }
    compress_all(store);
    bytes / (bytes - (store.totals(START).compression_saved_bytes - before) as f64)
}

#[test]
fn a_full_store_holds_three_times_the_items_and_gives_each_back() {
    let (store, count) = (compressing(8 * MIB), 3 * 8 * MIB / 730);
    for id in 0..count {
        put(&store, &format!("doc:{id}"), &document(1, 20, id));
        store.maintain(START);
    }
    store.check_invariants();
    assert!((0..count).all(|id| value_of(&store, &format!("doc:{id}")) == Some(document(1, 20, id))));
}

#[test]
fn each_family_gets_a_dictionary_that_follows_its_values() {
    let store = compressing(64 * MIB);
    for (prefix, schema) in [("shop:user:", 1), ("shop:cart:", 2), ("other:", 3)] {
        ratio(&store, prefix, schema, 0..1000);
        assert!(ratio(&store, prefix, schema, 1000..2000) > 3.0, "{prefix}");
    }
    assert!(ratio(&store, "other:", 4, 2000..3000) < 1.2);
    ratio(&store, "other:", 4, 3000..9000);
    assert!(ratio(&store, "other:", 4, 9000..10_000) > 3.0);
    assert_eq!(value_of(&store, "other:1500"), Some(document(3, 20, 1500)));
}

#[test]
fn keys_whose_ids_look_like_words_share_a_dictionary() {
    let store = compressing(64 * MIB);
    let name =
        |id: usize| id.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect::<String>();
    (0..3000).for_each(|id| put(&store, &format!("user:{}:cart", name(id)), &document(1, 20, id)));
    compress_all(&store);
    assert!(store.totals(START).compressed_items > 2000);
}

#[test]
fn so_do_more_families_than_there_is_room_to_learn() {
    let store = compressing(8 * MIB);
    let tenant =
        |id: usize| [id % 20, id / 20 % 20].map(|n| char::from(b'a' + n as u8)).iter().collect::<String>();
    (0..5000).for_each(|id| put(&store, &format!("{}:user:{id}", tenant(id)), &document(1, 20, id)));
    compress_all(&store);
    assert!(store.totals(START).compressed_items > 4000);
}

#[test]
fn a_compressor_that_cannot_keep_up_still_gains_what_it_can() {
    let store = compressing(8 * MIB);
    // A segment holds 87 of these, so it gets to two in three.
    for id in 0..60_000 {
        put(&store, &format!("doc:{id}"), &document(1, 20, id));
        _ = id % 130 == 0 && store.maintain(START);
    }
    let (items, raw) = (store.totals(START).items as usize, 8 * MIB / 750);
    assert!(items > raw * 5 / 4, "{items} against {raw}");
}

#[test]
fn flushed_values_teach_no_dictionary() {
    let store = Store::new(StoreOptions { threads: 1, compress: true, sweep: false, ..options() });
    (0..1000).for_each(|id| put(&store, &format!("doc:{id}"), &document(1, 20, id)));
    store.flush(Ttl::EXPIRED, START);
    compress_all(&store);
    (1000..1150).for_each(|id| put(&store, &format!("doc:{id}"), &document(1, 20, id)));
    compress_all(&store);
    assert_eq!(store.totals(START).compressed_items, 0);
}

#[test]
fn a_flush_or_the_purge_of_a_family_takes_its_dictionary_too() {
    for scope in [Scope::Everything, Scope::Prefix(b"doc:".as_slice().into())] {
        let store = compressing(64 * MIB);
        put(&store, "doc:0", b"");
        compress_all(&store);
        let empty = store.memory().used();
        assert!(ratio(&store, "doc:", 1, 0..3000) > 2.0);
        store.ban(&scope, START);
        while store.tidy(START) | store.maintain(START) {}
        let left = store.memory().used().saturating_sub(empty);
        assert!(left < 32 << 10, "{left} bytes are left, and a dictionary has 64 KiB");
        assert_eq!(ratio(&store, "doc:", 1, 0..200), 1.0);
    }
}

#[test]
fn a_route_can_turn_it_off_or_on() {
    for by_default in [true, false] {
        let store = Store::new(StoreOptions { compress: by_default, ..options() });
        let family = Rules::family(RouteId(1), "own:{id}".parse().unwrap());
        let routes = RouteTable::new(vec![Rules { compress: Some(!by_default), ..family }]);
        store.set_routes(&Arc::new(routes), false, START);
        assert_eq!(ratio(&store, "own:", 1, 0..6000) > 1.0, !by_default);
        let ratio = ratio(&store, "plain:", 1, 0..6000);
        assert_eq!(ratio > 1.5, by_default, "{ratio}");
    }
}

#[test]
fn large_values_shrink_among_posters_which_stay_as_they_are() {
    let (store, mut random) = (compressing(64 * MIB), fastrand::Rng::with_seed(1));
    let poster: Vec<u8> = (0..180_000).map(|_| random.u8(..)).collect();
    let page = |id| document(1, 600, id).repeat(1 + id % 5);
    for id in 0..50 {
        put(&store, &format!("poster:{id}"), &poster);
        put(&store, &format!("page:{id}"), &page(id));
    }
    compress_all(&store);
    store.check_invariants();
    assert!((42..=50).contains(&store.totals(START).compressed_items));
    assert!((0..50).all(|id| value_of(&store, &format!("page:{id}")) == Some(page(id))));
    assert_eq!((value_of(&store, "poster:7"), store.memory().budget.in_flight()), (Some(poster), 0));
}

#[test]
fn a_write_that_races_the_compressor_wins() {
    let (store, is_over) = (compressing(16 * MIB), AtomicBool::new(false));
    // All have one size, so that each overwrites its record in place while that is raw.
    let value = |version: usize| format!("{version:08}").repeat(50).into_bytes();
    let (mut random, mut versions) = (fastrand::Rng::with_seed(4), vec![None; 2000]);
    let stale = std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_over.load(Relaxed) {
                store.compress_step(START);
                std::thread::yield_now();
            }
        });
        let stale = (0..100_000).filter(|&version| {
            let id = random.usize(..versions.len());
            let is_stale = value_of(&store, &id.to_string()) != versions[id].replace(version).map(value);
            put(&store, &id.to_string(), &value(version));
            is_stale
        });
        let stale = stale.count();
        is_over.store(true, Relaxed);
        stale
    });
    compress_all(&store);
    store.check_invariants();
    assert_eq!((stale, store.totals(START).compressed_items > 0), (0, true));
}
