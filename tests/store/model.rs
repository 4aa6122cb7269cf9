//! The store beside a map that does the same the obvious way. The seeded tests and the fuzzer both
//! drive it: `pick(n)` chooses a number below `n`, or ends the run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::SeedableRandomState;
use larder::clock::{Time, Ttl};
use larder::command::{Cas, Command, Count, Delete, Mode, Outcome, Read, Write, item_size};
use larder::memory::ValueWriter;
use larder::store::{
    Errands, Fetched, Flight, ListCursor, Policy, RouteId, RouteTable, Rules, Scope, Store, StoreOptions,
};

const ROUTE: RouteId = RouteId(1);
const ROUTE_TTL: Duration = Duration::from_secs(40);
const MAX_ITEM: usize = 60_000;
const PREFIXES: [&str; 3] = ["a:", "ab:", "routed:"];

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    value: Vec<u8>,
    flags: u32,
    expires: Time,
    /// The latest that a touch can make it expire.
    bound: Time,
    /// The token that the last `gets` showed, while it is still good.
    cas: Option<Cas>,
}

struct Pair {
    store: Store,
    /// The routes without and with a family of plain keys, which must make no difference.
    tables: [Arc<RouteTable>; 2],
    /// Whether the store is small enough to evict, and so may lack what the map has.
    lossy: bool,
    now: Time,
    entries: BTreeMap<Vec<u8>, Entry>,
    /// Loads under way: each with its start, and whether it may still store.
    flights: Vec<(Arc<Flight>, Time, bool)>,
}

pub fn run(pick: &mut dyn FnMut(usize) -> Option<usize>) -> Option<()> {
    let policy = [Policy::Lru, Policy::Lfu, Policy::Fifo, Policy::Ttl][pick(4)?];
    let lossy = policy != Policy::Ttl && pick(2)? == 1;
    let (memory, threads) = if lossy { (1 << 20, 1) } else { (256 << 20, 1 + pick(2)?) };
    let options = StoreOptions { memory, threads, policy, max_item: MAX_ITEM, ..StoreOptions::default() };
    let store =
        Store::new(StoreOptions { compress: pick(2)? == 1, hasher: SeedableRandomState::fixed(), ..options });
    let rules = Rules {
        flags: 16,
        reserve: pick(2)? << 17,
        ..Rules::new(ROUTE, "routed:{id:int}".parse().unwrap(), ROUTE_TTL)
    };
    let family = Rules { reserve: pick(2)? << 16, ..Rules::family(RouteId(2), "ab:{id}".parse().unwrap()) };
    let tables = [vec![rules.clone()], vec![rules, family]].map(|routes| Arc::new(RouteTable::new(routes)));
    store.set_routes(&tables[0], false, Time(0));
    let mut pair = Pair { store, tables, lossy, now: Time(8), entries: BTreeMap::new(), flights: Vec::new() };
    let keys = [4, 60, 250][pick(3)?];
    while pair.step(pick, keys).is_some() {}
    pair.compare_everything();
    None
}

fn value(pick: &mut dyn FnMut(usize) -> Option<usize>) -> Option<Vec<u8>> {
    let len = match pick(8)? {
        0 => return Some(pick(200)?.to_string().into_bytes()),
        1 | 2 => 100,
        3 => pick(250)?,
        4 | 5 => pick(250)? * 31,
        6 => 8190 + pick(4)?,
        _ => pick(200)? * 256,
    };
    let seed = pick(250)?;
    Some((0..len).map(|n| b'a' + ((seed + n + n / 251) % 26) as u8).collect())
}

impl Pair {
    fn step(&mut self, pick: &mut dyn FnMut(usize) -> Option<usize>, keys: usize) -> Option<()> {
        let key = format!("{}{}", PREFIXES[pick(3)?], pick(keys)?).into_bytes();
        let ttl = Ttl::from_wire([0, 0, 0, -1, 2, 30, 300][pick(7)?]);
        match pick(200)? {
            0..70 => {
                let mode =
                    [Mode::Set, Mode::Set, Mode::Add, Mode::Replace, Mode::Append, Mode::Prepend][pick(6)?];
                let (value, flags, compares) = (value(pick)?, [0, 7][pick(2)?], pick(4)? == 0);
                self.write(&key, Write::new(mode, value.as_slice().into(), flags, ttl), compares);
            }
            70..135 => self.read(&key, pick(3)? == 0, (pick(6)? == 0).then_some(ttl)),
            135..150 if !self.flights.is_empty() => {
                self.land(pick(self.flights.len().min(250))?, pick(4)?, value(pick)?)
            }
            150..162 => self.count(&key, pick(2)? == 0, pick(250)? as u64),
            162..177 => {
                let had = self.current(&key).is_some();
                assert_eq!(
                    self.execute(&key, Command::Delete(Delete::default())),
                    if had { "Deleted" } else { "NotFound" }
                );
                self.change(&key, None);
            }
            177..187 => self.now.0 += pick(24)? as u32,
            187..193 => _ = self.store.tidy(self.now) | self.store.maintain(self.now),
            193..196 => _ = self.store.compress_step(self.now),
            196 if pick(8)? == 0 => self.store.set_routes(&self.tables[pick(2)?], true, self.now),
            197 if pick(3)? == 0 => {
                let prefix = &key[..pick(key.len() + 1)?];
                self.store.ban(&Scope::Prefix(prefix.into()), self.now);
                self.entries.retain(|key, _| !key.starts_with(prefix));
                self.flights
                    .iter_mut()
                    .for_each(|(flight, _, good)| *good &= !flight.key().bytes.starts_with(prefix));
            }
            198 => self.store.check_invariants(),
            199 if pick(4)? == 0 => self.compare_everything(),
            _ => self.store.keep_headroom(self.now),
        }
        Some(())
    }

    /// The key's entry. A lossy store may have evicted it, and is given room so that it evicts no more.
    fn current(&mut self, key: &[u8]) -> Option<Entry> {
        self.store.make_room(MAX_ITEM, self.now);
        let mut is_stored = true;
        if self.lossy {
            self.store.inspect(self.store.key(key), false, self.now, |entry| is_stored = entry.is_some());
        }
        if !is_stored || self.entries.get(key).is_some_and(|entry| entry.expires <= self.now) {
            self.entries.remove(key);
        }
        self.entries.get(key).cloned()
    }

    fn change(&mut self, key: &[u8], entry: Option<Entry>) {
        self.flights.iter_mut().for_each(|(flight, _, good)| *good &= flight.key().bytes != key);
        match entry {
            Some(entry) => self.entries.insert(key.into(), entry),
            None => self.entries.remove(key),
        };
    }

    /// The name of the outcome.
    fn execute(&self, key: &[u8], command: Command<'_>) -> String {
        let mut name = String::new();
        let reply = |outcome: Outcome<'_>| name = format!("{outcome:?}").split(' ').next().unwrap().into();
        self.store.execute(self.store.key(key), &command, self.now, &mut Errands::default(), reply);
        name
    }

    fn write(&mut self, key: &[u8], mut write: Write<'_>, compares: bool) {
        let (old, new) = (self.current(key), write.value.to_vec());
        let token = old.as_ref().and_then(|old| old.cas);
        write.compare = (compares && write.mode == Mode::Set).then_some(token.unwrap_or(Cas(u64::MAX)));
        let bound = if key.starts_with(b"routed:") { self.now.plus(ROUTE_TTL) } else { Time::NEVER };
        let expires = self.now.after(write.ttl).min(bound);
        let joined = |old: Entry, parts: [&[u8]; 2]| {
            let fits = item_size(key.len(), parts.concat().len(), old.flags) <= MAX_ITEM;
            fits.then(|| Entry { value: parts.concat(), cas: None, ..old }).ok_or("NotStored")
        };
        let is_missing = old.is_none();
        let expected = match (write.mode, old) {
            (_, None) if write.compare.is_some() => Err("NotFound"),
            (_, Some(_)) if write.compare.is_some() && token.is_none() => Err("Exists"),
            (Mode::Add, Some(_)) | (Mode::Replace | Mode::Append | Mode::Prepend, None) => Err("NotStored"),
            (Mode::Append, Some(old)) => joined(old.clone(), [&old.value, &new]),
            (Mode::Prepend, Some(old)) => joined(old.clone(), [&new, &old.value]),
            _ => Ok(Entry { value: new, flags: write.flags, expires, bound, cas: None }),
        };
        assert_eq!(self.execute(key, Command::Write(write)), *expected.as_ref().err().unwrap_or(&"Stored"));
        if expected.is_ok() || is_missing {
            self.change(key, expected.ok());
        }
    }

    fn count(&mut self, key: &[u8], down: bool, delta: u64) {
        let old = self.current(key);
        let outcome = self.execute(key, Command::Count(Count { down, delta, ..Count::default() }));
        let Some(old) = old else {
            self.change(key, None);
            return assert_eq!(outcome, "NotFound");
        };
        let Ok(number) = String::from_utf8_lossy(&old.value).parse::<u64>() else {
            return assert_eq!(outcome, "NotNumeric");
        };
        assert_eq!(outcome, "Counted");
        let number = if down { number.saturating_sub(delta) } else { number.wrapping_add(delta) };
        self.change(key, Some(Entry { value: number.to_string().into(), cas: None, ..old }));
    }

    fn read(&mut self, key: &[u8], wants_cas: bool, touch: Option<Ttl>) {
        let (expected, mut found) = (self.current(key), None);
        let command = Command::Read(Read { wants_cas, touch, ..Read::default() });
        let mut errands = Errands::default();
        let flight = self.store.execute(self.store.key(key), &command, self.now, &mut errands, |outcome| {
            if let Outcome::Found(item) = outcome {
                found = Some((item.value.to_vec(), item.flags, item.cas));
            }
        });
        assert_eq!(flight.is_some(), expected.is_none() && key.starts_with(b"routed:"));
        // A hit near the end of `ttl` starts a load too.
        for flight in errands.loads.into_iter().chain(flight) {
            match self.flights.iter().find(|(known, ..)| Arc::ptr_eq(known, &flight)) {
                Some((.., good)) => assert!(good, "a read joined a load that had been cancelled"),
                None => {
                    self.change(key, expected.clone());
                    self.flights.push((flight, self.now, true));
                }
            }
        }
        let Some(mut entry) = expected else { return assert!(found.is_none(), "a read found what is gone") };
        let (value, flags, cas) = found.expect("a read lost an item");
        assert!(value == entry.value && flags == entry.flags, "a read found something else");
        if wants_cas {
            assert!(cas != Cas::NONE && entry.cas.replace(cas).is_none_or(|earlier| earlier == cas));
        }
        entry.expires = touch.map_or(entry.expires, |ttl| self.now.after(ttl).min(entry.bound));
        self.entries.insert(key.into(), entry);
    }

    fn land(&mut self, which: usize, answer: usize, value: Vec<u8>) {
        let (flight, started, good) = self.flights.swap_remove(which);
        let memory = self.store.memory();
        let mut writer = ValueWriter::new(memory, memory.loads.charge(0));
        writer.push(&value);
        let fetched = match answer {
            0 => Fetched::Absent,
            1 => Fetched::Failed,
            _ => Fetched::Found { value: writer.finish(), etag: (answer == 2).then(|| "etag".into()) },
        };
        self.store.land(&flight, fetched, self.now, &mut Errands::default());
        if good && answer == 0 {
            self.change(flight.key().bytes, None);
        } else if good && answer >= 2 {
            let bound = started.plus(ROUTE_TTL);
            self.change(
                flight.key().bytes,
                Some(Entry { value, flags: 16, expires: bound, bound, cas: None }),
            );
        }
    }

    fn compare_everything(&mut self) {
        self.store.check_invariants();
        self.store.make_room(0, self.now);
        assert!(self.store.memory().used() <= self.store.memory().limit());
        self.entries.retain(|_, entry| self.now < entry.expires);
        let (mut cursor, mut listed) = (Some(ListCursor::default()), 0);
        while let Some(at) = cursor {
            cursor = self.store.list(at, self.now, |stored| {
                let entry = self.entries.get(stored.key).expect("the store has what is gone");
                assert_eq!(stored.len, entry.value.len());
                assert_eq!((stored.item.flags, stored.item.expires), (entry.flags, entry.expires));
                listed += 1;
            });
        }
        assert!(self.lossy || listed == self.entries.len(), "the store lost an item");
    }
}
