//! Loads and preloads against the passing of time, placeholders and a full store.

use futures_util::FutureExt;
use larder::memory::Value;
use larder::origin::Room;
use larder::store::{Fetched, Flight, Preloaded};

use super::*;

const ROUTE: RouteId = RouteId(1);
const TTL: Duration = Duration::from_secs(40);
/// Near enough to the end of `TTL` for a hit to start a refresh.
const NEARLY: Duration = Duration::from_secs(35);

fn routed(options: StoreOptions) -> Store {
    let store = Store::new(StoreOptions { threads: 1, ..options });
    set_route(&store, |_| {});
    store
}

fn set_route(store: &Store, adjust: impl FnOnce(&mut Rules)) {
    let mut rules = Rules::new(ROUTE, "k:{id:int}".parse().unwrap(), TTL);
    adjust(&mut rules);
    store.set_routes(&Arc::new(RouteTable::new(vec![rules])), false, START);
}

fn is_cached(store: &Store, key: &str, now: Time) -> bool {
    let mut cached = false;
    store.inspect(store.key(key.as_bytes()), false, now, |entry| cached = entry.is_some());
    cached
}

/// The load that a read starts or joins, whether or not it waits for it.
fn load_for(store: &Store, key: &str, read: Read, now: Time) -> Option<Arc<Flight>> {
    let mut errands = Errands::default();
    store
        .execute(store.key(key.as_bytes()), &Command::Read(read), now, &mut errands, |_| {})
        .or(errands.loads.pop())
}

fn found() -> Fetched {
    Fetched::Found { value: Value { pages: None, tail: b"v".into() }, etag: Some("1".into()) }
}

fn load(store: &Store, key: &str) {
    store.land(
        &load_for(store, key, Read::default(), START).unwrap(),
        found(),
        START,
        &mut Errands::default(),
    );
}

#[test]
fn a_revalidation_does_not_vouch_for_a_placeholder() {
    let store = routed(options());
    load(&store, "k:1");
    let refresh = load_for(&store, "k:1", Read::default(), START.plus(NEARLY)).unwrap();
    assert!(refresh.claim() && refresh.take_etag().is_some());
    let (expired, vivify) =
        (START.plus(TTL), Read { meta: true, vivify: Some(Ttl::FOREVER), ..Read::default() });
    store.finish_read(&load_for(&store, "k:1", vivify, expired).unwrap(), &vivify, expired, |_| {});
    let mut errands = Errands::default();
    store.land(&refresh, Fetched::Unchanged, expired, &mut errands);
    assert!(refresh.landing().is_none() && errands.loads.len() == 1, "it must ask for the bytes");
}

#[test]
fn a_key_that_cannot_be_refreshed_pauses_only_itself() {
    let (store, now) = (routed(options()), START.plus(NEARLY));
    load(&store, "k:1");
    load(&store, "k:2");
    let refresh = |key, now| load_for(&store, key, Read::default(), now);
    store.land(&refresh("k:1", now).unwrap(), Fetched::Failed, now, &mut Errands::default());
    assert!(refresh("k:1", now).is_none());
    assert!(refresh("k:2", now).is_some());
    assert!(refresh("k:1", now.plus(Duration::from_secs(1))).is_some());
}

#[test]
fn a_read_that_loads_touches_with_or_without_tokens() {
    for cas_enabled in [true, false] {
        let store = routed(StoreOptions { cas_enabled, ..options() });
        let gat = Read { touch: Some(Ttl::EXPIRED), ..Read::default() };
        let flight = load_for(&store, "k:0", gat, START).unwrap();
        store.land(&flight, found(), START, &mut Errands::default());
        store.finish_read(&flight, &gat, START, |outcome| assert!(matches!(outcome, Outcome::Found(_))));
        assert_eq!(surviving(&store, "k:", 1), 0);
    }
}

#[test]
fn a_preload_whose_rows_have_grown_stays_within_memory() {
    let store = routed(StoreOptions { memory: 4 * MIB, policy: Policy::Ttl, ..options() });
    let pass = |len: usize| {
        let (ticket, value) = (store.page_ticket(ROUTE, START), vec![b'v'; len]);
        let row = |n| {
            let may_grow = store.has_room_beyond(ROUTE, store.stamp(), len, START);
            ticket.store(store.key(format!("k:{n}").as_bytes()), value.as_slice().into(), may_grow, START)
        };
        (0..4000).map(row).last()
    };
    assert_eq!(pass(10), Some(Preloaded::Stored));
    assert_eq!(pass(4000), Some(Preloaded::Full));
    assert!(store.memory().used() <= 4 * MIB + (128 << 10));
    assert!(surviving(&store, "k:", 4000) < 1100, "rows that are known to be old must go");
}

#[test]
fn loads_stay_near_the_limit_when_nothing_can_be_evicted_for_them() {
    const LIMIT: usize = 1024 * MIB;
    let store = routed(StoreOptions { memory: LIMIT, policy: Policy::Ttl, ..options() });
    let _full = store.memory().items.charge(LIMIT);
    let room = Room::new(store.memory().clone(), LIMIT / 4, || ());
    let admitted: Vec<_> = (0..64).map_while(|_| room.reserve(8 * MIB).now_or_never()).collect();
    assert!(admitted.len() > 1 && store.memory().used() < LIMIT + LIMIT / 20);
    assert_eq!(room.max_size(), LIMIT / 4);
}

#[test]
fn a_refresh_does_not_undo_an_expiry_that_a_client_brought_forward() {
    let (now, second) = (START.plus(NEARLY), Duration::from_secs(1));
    for (left, answer) in itertools::iproduct!([0, 2], [found, || Fetched::Unchanged]) {
        let (store, ttl) = (routed(options()), Ttl::of(left * second));
        load(&store, "k:1");
        let first = load_for(&store, "k:1", Read { touch: Some(ttl), ..Read::default() }, now).unwrap();
        store.land(&first, answer(), now, &mut Errands::default());
        if left > 0 {
            let next = load_for(&store, "k:1", Read::default(), now).unwrap();
            store.land(&next, answer(), now, &mut Errands::default());
            assert!(is_cached(&store, "k:1", now.plus(second)));
        }
        assert!(!is_cached(&store, "k:1", now.after(ttl)), "{left}");
    }
}

#[test]
fn a_touch_keeps_a_value_that_is_served_as_stale() {
    let (store, now) = (routed(options()), START.plus(2 * TTL));
    set_route(&store, |rules| rules.stale = 2 * TTL);
    load(&store, "k:1");
    let touch = Command::Touch { ttl: Ttl::FOREVER, wants_cas: false };
    assert!(run(&store, "k:1", touch, now, |outcome| matches!(outcome, Outcome::Found(_))));
    assert!(is_cached(&store, "k:1", now));
    assert!(!is_cached(&store, "k:1", now.plus(TTL)));
}

#[test]
fn entries_that_outlive_a_reload_follow_its_ttl_and_stale() {
    let store = routed(options());
    load(&store, "k:1");
    assert!(set(&store, "k:2", 1));
    set_route(&store, |rules| (rules.ttl, rules.stale) = (TTL / 4, TTL / 4));
    let cached_after = |span| ["k:1", "k:2"].map(|key| is_cached(&store, key, START.plus(span)));
    assert_eq!([TTL / 8, TTL / 4, TTL / 2].map(cached_after), [[true, true], [true, false], [false, false]]);
}

#[test]
fn a_reserve_that_a_reload_adds_protects_the_entries_that_are_there() {
    let store = routed(StoreOptions { memory: 8 * MIB, ..options() });
    fill(&store, "k:", 5000, 100);
    set_route(&store, |rules| rules.reserve = 2 * MIB);
    fill(&store, "flood", 30_000, 1000);
    assert_eq!(surviving(&store, "k:", 5000), 5000);
    store.check_invariants();
}
