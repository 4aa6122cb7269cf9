//! Several threads at once, while eviction, expiry, compaction and purges are all at work.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::thread;

use larder::command::{Cas, Count};
use larder::store::{Scope, Totals};

use super::*;

const THREADS: u64 = 4;
const STEPS: u64 = 30_000;

/// Says whose it is, and how long, in every part.
fn value_for(key: &str, len: usize) -> Vec<u8> {
    let unit = format!("{key}/{len};");
    unit.repeat(len / unit.len() + 1).into_bytes()
}

struct History {
    store: Store,
    clock: AtomicU32,
    increments: AtomicU64,
    winning_tokens: Mutex<HashSet<u64>>,
}

impl History {
    fn run<T>(&self, key: &str, command: Command<'_>, read: impl FnOnce(Outcome<'_>) -> T) -> T {
        run(&self.store, key, command, Time(self.clock.load(SeqCst)), read)
    }

    fn gets(&self, key: &str) -> Option<(String, Cas)> {
        self.run(key, Command::Read(Read { wants_cas: true, ..Read::default() }), |outcome| match outcome {
            Outcome::Found(item) => Some((String::from_utf8(item.value.to_vec()).unwrap(), item.cas)),
            _ => None,
        })
    }

    fn write(&self, key: &str, value: &[u8], ttl: Ttl, compare: Option<Cas>) -> bool {
        let write = Write { compare, ..Write::new(Mode::Set, value.into(), 0, ttl) };
        self.run(key, Command::Write(write), |outcome| matches!(outcome, Outcome::Stored { .. }))
    }

    fn work(&self, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..STEPS {
            let key = format!("churn{}:{}", random.u8(..8), random.u32(..2500));
            match random.u8(..10) {
                0..5 => {
                    // Mostly overwrites of a few keys, for garbage; the rest overfills the cache.
                    let key = if random.u8(..4) > 0 { format!("churn0:{}", random.u32(..2500)) } else { key };
                    let len =
                        if random.u8(..40) == 0 { random.usize(..40_000) } else { random.usize(..2000) };
                    self.write(&key, &value_for(&key, len), Ttl::from_wire(random.i64(0..3) * 20), None);
                }
                5..8 => {
                    if let Some((value, _)) = self.gets(&key) {
                        let len = value.split(['/', ';']).nth(1).unwrap().parse().unwrap();
                        assert!(value.as_bytes() == value_for(&key, len), "{key} has another's value");
                    }
                }
                8 => {
                    let count = Command::Count(Count { delta: 1, ..Count::default() });
                    assert!(
                        self.run("kept:counter", count, |outcome| matches!(outcome, Outcome::Counted { .. }))
                    );
                    self.increments.fetch_add(1, SeqCst);
                }
                _ => {
                    let (value, cas) = self.gets("kept:swapped").unwrap();
                    thread::yield_now();
                    let next = (value.parse::<u64>().unwrap() + 1).to_string();
                    if self.write("kept:swapped", next.as_bytes(), Ttl::FOREVER, Some(cas)) {
                        assert!(self.winning_tokens.lock().unwrap().insert(cas.0), "two won with one token");
                    }
                }
            }
        }
    }
}

#[test]
fn no_wrong_value_no_lost_increment_and_one_winner_for_each_token() {
    let totals = run_history(store(Policy::Lru, 8 * MIB));
    assert!(totals.counters.evictions > 0 && totals.counters.segments_compacted > 0, "{totals:?}");
}

#[test]
fn nor_with_compression() {
    let store = Store::new(StoreOptions { memory: 4 * MIB, compress: true, ..options() });
    assert!(run_history(store).compressed_items > 0);
}

fn run_history(store: Store) -> Totals {
    // A reserve, so that the two tallies cannot be evicted.
    reserve(&store, "kept:{name}", 4096);
    let history =
        History { store, clock: START.0.into(), increments: 0.into(), winning_tokens: Mutex::default() };
    assert!(["kept:counter", "kept:swapped"].iter().all(|key| history.write(key, b"0", Ttl::FOREVER, None)));

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            // Time follows the work, so a slow machine sees the same history as a fast one.
            while !done.load(SeqCst) {
                let now = Time(START.0 + history.increments.load(SeqCst) as u32 / 16);
                if history.clock.swap(now.0, SeqCst) / 128 != now.0 / 128 {
                    history
                        .store
                        .ban(&Scope::Prefix(format!("churn{}", now.0 / 128 % 8).as_bytes().into()), now);
                }
                history.store.tidy(now);
                history.store.maintain(now);
                thread::sleep(Duration::from_micros(200));
            }
        });
        let history = &history;
        let workers: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || history.work(seed))).collect();
        let results: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        done.store(true, SeqCst);
        assert!(results.iter().all(Result::is_ok));
    });

    assert_eq!(history.gets("kept:counter").unwrap().0, history.increments.load(SeqCst).to_string());
    assert_eq!(
        history.gets("kept:swapped").unwrap().0,
        history.winning_tokens.lock().unwrap().len().to_string()
    );
    history.store.check_invariants();
    super::compression::compress_all(&history.store);
    let totals = history.store.totals(START);
    assert!(totals.counters.reclaimed > 0 && totals.counters.cas_badval > 0, "{totals:?}");
    totals
}
