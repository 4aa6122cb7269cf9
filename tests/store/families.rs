//! Families of plain keys, and the report of what is in the cache.

use larder::store::{Family, FamilyName, Scope};

use super::compression::{compress_all, document, put};
use super::*;

fn family(store: &Store, name: FamilyName) -> Family {
    let families = store.families(START);
    families.iter().find(|family| family.name == name).unwrap_or_else(|| panic!("{families:?}")).clone()
}

fn shape(store: &Store, shape: &str) -> Family {
    family(store, FamilyName::Shape(shape.as_bytes().into()))
}

#[track_caller]
fn assert_near(estimate: f64, truth: f64) {
    assert!((estimate - truth).abs() < truth * 0.15, "{estimate} for {truth}");
}

#[test]
fn shapes_have_their_items_bytes_and_hit_ratios() {
    let store = store(Policy::Lru, 64 * MIB);
    fill(&store, "session:", 40_000, 100);
    fill(&store, "shop:cart:", 10_000, 1000);
    for id in 0..50_000 {
        get(&store, &format!("session:{id}"));
        get(&store, &format!("shop:cart:{}", id % 20_000));
    }
    for (name, items, bytes, hit_ratio) in
        [("session:*", 40e3, 5e6, 0.8), ("shop:cart:*", 10e3, 10.25e6, 0.6)]
    {
        let family = shape(&store, name);
        assert_near(family.items as f64, items);
        assert_near(family.bytes as f64, bytes);
        assert_near(family.hit_ratio.unwrap(), hit_ratio);
    }
    store.reset_counters(None);
    assert_eq!(shape(&store, "session:*").hit_ratio, None);
}

#[test]
fn a_rare_shape_is_not_named() {
    let (store, mut random) = (store(Policy::Lru, 64 * MIB), fastrand::Rng::with_seed(1));
    let mut word = || (0..8).map(|_| random.lowercase()).collect::<String>();
    (0..2000).for_each(|_| assert!(set(&store, &format!("user:{}:cart", word()), 10)));
    (0..1000).for_each(|_| assert!(set(&store, &format!("{}:1", word()), 10)));
    assert_eq!(store.families(START).len(), 2);
    assert_eq!((shape(&store, "user:*").items, shape(&store, "*").items), (2000, 1000));
}

#[test]
fn what_compression_would_save_is_what_it_then_saves() {
    let store = Store::new(StoreOptions { compress: true, ..options() });
    (0..20_000).for_each(|id| put(&store, &format!("doc:{id}"), &document(1, 20, id)));
    let before = shape(&store, "doc:*");
    compress_all(&store);
    assert_eq!(before.saved_bytes, 0);
    assert_near(before.savable_bytes as f64, store.totals(START).compression_saved_bytes as f64);
    assert_near(
        shape(&store, "doc:*").saved_bytes as f64,
        store.totals(START).compression_saved_bytes as f64,
    );
}

#[test]
fn a_route_that_refuses_compression_gets_no_trial_of_it() {
    let store = Store::new(options());
    let rules = Rules { compress: Some(false), ..Rules::family(RouteId(1), "doc:{id}".parse().unwrap()) };
    store.set_routes(&Arc::new(RouteTable::new(vec![rules])), true, START);
    (0..1000).for_each(|id| put(&store, &format!("doc:{id}"), &document(1, 20, id)));
    let documents = family(&store, FamilyName::Route(RouteId(1)));
    assert_eq!((documents.items, documents.savable_bytes), (1000, 0));
}

#[test]
fn keys_join_and_leave_a_family_without_being_lost() {
    let store = store(Policy::Lru, 8 * MIB);
    fill(&store, "session:", 5000, 100);
    let rules = Rules { reserve: 2 * MIB, ..Rules::family(RouteId(1), "session:{id}".parse().unwrap()) };
    store.set_routes(&Arc::new(RouteTable::new(vec![rules])), true, START);
    fill(&store, "poster:", 500, 100_000);
    assert!(get(&store, "session:1") && !get(&store, "session:none"));
    let sessions = family(&store, FamilyName::Route(RouteId(1)));
    assert_eq!((sessions.items, sessions.hit_ratio), (5000, Some(0.5)));
    store.ban(&Scope::Prefix(b"poster:".as_slice().into()), START);
    store.set_routes(&Arc::default(), true, START);
    store.check_invariants();
    assert_eq!((surviving(&store, "session:", 5000), store.totals(START).routes[1].items), (5000, 0));
}
