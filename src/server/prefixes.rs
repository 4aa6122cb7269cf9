//! `stats detail`: commands counted by the start of their key, while an operator has that turned on.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use itertools::Itertools;
use lru::LruCache;
use parking_lot::Mutex;

use super::session::escaped;
use crate::clock::Time;
use crate::command::Command;
use crate::store::{Key, Store};

/// Past this many, the prefix that has gone unused longest is forgotten.
const MAX_PREFIXES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

#[derive(Default)]
struct Counts {
    gets: u64,
    hits: u64,
    sets: u64,
    deletes: u64,
}

pub struct Prefixes {
    on: AtomicBool,
    delimiter: u8,
    counts: Mutex<LruCache<Box<[u8]>, Counts>>,
}

impl Prefixes {
    /// Naming a delimiter, with `-D`, also turns counting on.
    pub fn new(delimiter: Option<u8>) -> Prefixes {
        Prefixes {
            on: delimiter.is_some().into(),
            delimiter: delimiter.unwrap_or(b':'),
            counts: Mutex::new(LruCache::sparse(MAX_PREFIXES)),
        }
    }

    #[inline]
    pub fn are_counted(&self) -> bool {
        self.on.load(Relaxed)
    }

    pub fn turn(&self, on: bool) {
        self.on.store(on, Relaxed);
    }

    pub fn reset(&self) {
        self.counts.lock().clear();
    }

    /// Call this before running the command. It looks the key up itself, so that the path of a hit
    /// carries nothing for it.
    #[cold]
    pub fn count(&self, store: &Store, key: Key<'_>, command: &Command<'_>, now: Time) {
        let Some(end) = memchr::memchr(self.delimiter, key.bytes) else { return };
        let mut counts = self.counts.lock();
        let counts = counts.get_or_insert_mut(key.bytes[..end].into(), Counts::default);
        match command {
            Command::Read(_) => {
                counts.gets += 1;
                store.inspect(key, false, now, |entry| counts.hits += u64::from(entry.is_some()));
            }
            Command::Write(_) | Command::TooLarge { .. } | Command::OutOfMemory { .. } => counts.sets += 1,
            Command::Delete(_) => counts.deletes += 1,
            Command::Count(_) | Command::Touch { .. } => {}
        }
    }

    /// A line for each prefix.
    pub fn dump(&self) -> String {
        let line = |(prefix, Counts { gets, hits, sets, deletes }): (&[u8], &Counts)| {
            format!("PREFIX {} get {gets} hit {hits} set {sets} del {deletes}\r\n", escaped(prefix))
        };
        self.counts.lock().iter().map(|(prefix, counts)| line((prefix, counts))).sorted().join("")
    }
}
