//! A load under way, shared by the shard, the loader and everyone who waits for it.
//!
//! The flight is its own ticket: a load may store only while its shard still lists this very
//! flight for the key.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::clock::Time;
use crate::command::{Cas, Item};
use crate::memory::{Charge, Memory, Value};
use crate::store::Key;
use crate::store::routes::{RouteId, Rules};
use crate::store::shared::Shared;
use crate::store::versions::Version;

/// A flight, with its entries in the shard and in the queue, apart from its key.
const FLIGHT_BYTES: usize = size_of::<Flight>() + 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A read is waiting.
    Demand,
    /// The cached value is old.
    Refresh,
    /// A rule or the `prefetch` command expects a read. `depth` counts the rules that led here.
    Prefetch { depth: u8 },
    /// The route is preloaded.
    Warm,
}

pub struct Flight {
    pub(super) key: Arc<[u8]>,
    hash: u64,
    pub route: RouteId,
    /// As they were at the start, so that its readers are answered even if a reload removes the route.
    rules: Arc<Rules>,
    pub purpose: Purpose,
    /// Before the origin was asked, so `ttl` counts from here.
    started: Time,
    /// From the same moment.
    version: Option<Version>,
    etag: Mutex<Option<String>>,
    wanted: AtomicBool,
    claimed: AtomicBool,
    landing: OnceLock<Landing>,
    wakers: Mutex<Vec<Waker>>,
    /// It stays queued after its readers have given up, so it cannot be theirs to pay for.
    _charge: Charge,
}

/// What an origin said of a key.
pub enum Fetched {
    Found { value: Value, etag: Option<String> },
    Unchanged,
    Absent,
    Failed,
}

pub enum Landing {
    Found(Loaded),
    Absent,
    Failed,
}

/// A loaded value, for those who waited. Its token matches nothing if it was not stored.
pub struct Loaded {
    pub value: Value,
    pub flags: u32,
    pub cas: Cas,
    pub fresh_until: Time,
    /// Its pages count as an item until a reply takes them. If they counted as in flight, the later keys
    /// of a `get` could fill the room that its first key is waiting for.
    _tail: Charge,
}

impl Loaded {
    pub(in crate::store) fn new(
        value: Value,
        flags: u32,
        cas: Cas,
        fresh_until: Time,
        memory: &Memory,
    ) -> Loaded {
        Loaded { _tail: memory.clients.charge(value.tail.capacity()), value, flags, cas, fresh_until }
    }

    pub fn item(&self) -> Item<'_> {
        let (value, expires) = (self.value.as_ref(), self.fresh_until);
        Item { value, flags: self.flags, cas: self.cas, expires, expired_before: expires, ..Item::default() }
    }
}

impl Flight {
    pub(super) fn new(
        key: Key<'_>,
        rules: &Arc<Rules>,
        purpose: Purpose,
        shared: &Shared,
        now: Time,
    ) -> Flight {
        Flight {
            key: key.bytes.into(),
            hash: key.hash,
            route: rules.id,
            rules: rules.clone(),
            purpose,
            started: now,
            version: shared.version_of(rules, key.bytes),
            etag: Default::default(),
            wanted: (purpose == Purpose::Demand).into(),
            claimed: false.into(),
            landing: Default::default(),
            wakers: Default::default(),
            _charge: shared.memory.loads.charge(FLIGHT_BYTES + key.bytes.len()),
        }
    }

    pub(in crate::store) fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    pub(in crate::store) fn started(&self) -> Time {
        self.started
    }

    pub(in crate::store) fn version(&self) -> Option<Version> {
        self.version
    }

    /// Notes that a read waits for it. Returns whether that read is the first.
    pub(in crate::store) fn want(&self) -> bool {
        !self.wanted.swap(true, Relaxed)
    }

    /// Lets it be claimed for another attempt.
    pub(in crate::store) fn release(&self) {
        self.claimed.store(false, Relaxed);
    }

    /// Has the load ask only whether the version with this ETag is still current.
    pub(in crate::store) fn revalidate(&self, etag: &[u8]) {
        *self.etag.lock() = str::from_utf8(etag).ok().filter(|etag| !etag.is_empty()).map(str::to_owned);
    }

    pub fn key(&self) -> Key<'_> {
        Key { bytes: &self.key, hash: self.hash }
    }

    /// Whether a read waits for this load.
    pub fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed)
    }

    /// Takes the job of loading. A promoted flight is queued twice, and only one taker succeeds.
    pub fn claim(&self) -> bool {
        !self.claimed.swap(true, Relaxed)
    }

    /// The version to revalidate. It is given once, so that a second attempt asks for the bytes.
    pub fn take_etag(&self) -> Option<String> {
        self.etag.lock().take()
    }

    pub fn landing(&self) -> Option<&Landing> {
        self.landing.get()
    }

    pub fn poll(&self, waker: &Waker) -> Poll<&Landing> {
        if self.landing().is_none() {
            let mut wakers = self.wakers.lock();
            // A connection polls again whenever it wakes, and is seldom far from the end.
            if !wakers.iter().rev().take(256).any(|known| known.will_wake(waker)) {
                wakers.push(waker.clone());
            }
        }
        self.landing().map_or(Poll::Pending, Poll::Ready)
    }

    pub async fn landed(&self) -> &Landing {
        std::future::poll_fn(|context| self.poll(context.waker())).await
    }

    pub(in crate::store) fn land(&self, landing: Landing) {
        let _ = self.landing.set(landing);
        std::mem::take(&mut *self.wakers.lock()).into_iter().for_each(Waker::wake);
    }
}

/// A read of a key whose route has prefetch rules.
pub struct Trigger {
    pub route: RouteId,
    pub key: Box<[u8]>,
    /// Only if a rule looks into it.
    pub value: Option<Value>,
    pub depth: u8,
}

/// Work that commands leave for after the shard is unlocked. Gathering a whole batch's before it
/// is handed on is what lets its misses load together.
#[derive(Default)]
pub struct Errands {
    pub loads: Vec<Arc<Flight>>,
    pub triggers: Vec<Trigger>,
}

impl Errands {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.loads.is_empty() && self.triggers.is_empty()
    }
}
