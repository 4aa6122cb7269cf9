//! Replies that wait for a load, each in its place, with the replies that came after it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::{Moment, Round};
use crate::cache::{Cache, OnError, Route};
use crate::command::{Command, Outcome, Read};
use crate::protocol::{Output, Style, reply};
use crate::store::{Flight, Key, Landing};

/// What one connection's waits may take. It admits 10,000 keys of any length in one `get`, since a
/// lower limit would turn one batch into several round trips.
const MAX_BYTES: usize = 8 << 20;
/// What they may take even with no room left. A page of posters fits.
const LEAST_BYTES: usize = 8 << 10;
/// Later replies are kept in pieces of about this size, so that no buffer that they pass through grows large.
const PIECE_BYTES: usize = 48 << 10;
/// A place, with its entry in the map of keys and the slack of both collections.
const PLACE_BYTES: usize = size_of::<Place>() * 3 / 2 + 32;

#[derive(Default)]
pub struct Waits {
    /// `None` while there are none, so that an idle connection holds nothing.
    inner: Option<Box<Inner>>,
    /// A key of the text `get` that is being parsed has had to wait.
    get_is_open: bool,
    /// A key of the text `get` that is being answered has failed.
    get_failed: bool,
}

#[derive(Default)]
struct Inner {
    places: VecDeque<Place>,
    /// By hash: how many places wait for each key, and whether any of them will change its item.
    keys: HashMap<u64, (u32, bool)>,
    bytes: usize,
    shared: usize,
}

struct Place {
    load: Option<Load>,
    /// The ending of a text `get` comes after the load, if there is one, and before `after`.
    ends_get: bool,
    after: Output,
}

struct Load {
    flight: Arc<Flight>,
    route: Option<Arc<Route>>,
    read: Read,
    style: Style<'static>,
    flags: Box<[u8]>,
    deadline: Instant,
}

impl Place {
    fn bytes(&self) -> usize {
        PLACE_BYTES + self.load.as_ref().map_or(0, |load| load.flags.len())
    }
}

impl Waits {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.inner.is_none()
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        self.inner.as_ref().map_or(0, |inner| inner.bytes)
    }

    /// When the first reply stops waiting for its load.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Some(self.inner.as_ref()?.places.front()?.load.as_ref()?.deadline)
    }

    /// Whether they hold as much as the room that is left for everyone else.
    #[inline]
    pub fn are_full(&self, round: &Round<'_>) -> bool {
        self.inner.as_ref().is_some_and(|inner| {
            let room_left = round.context.cache.memory().budget.room_left();
            inner.bytes >= MAX_BYTES || inner.bytes + inner.shared >= room_left.max(LEAST_BYTES)
        })
    }

    /// Whether `command` has to wait for an earlier read of its key, as it would if the two had been
    /// sent one at a time. Plain reads can share a load.
    #[inline]
    pub fn must_precede(&self, key: Key<'_>, command: &Command<'_>) -> bool {
        let waiting = self.inner.as_ref().and_then(|inner| inner.keys.get(&key.hash));
        waiting.is_some_and(|&(_, changes)| {
            changes || !matches!(command, Command::Read(read) if !read.changes_item())
        })
    }

    /// Gives `write` the buffer in which the next reply belongs.
    #[inline(always)]
    pub fn reply<T>(&mut self, out: &mut Output, write: impl FnOnce(&mut Output) -> T) -> T {
        let (out, counts) = match self.inner.as_deref_mut() {
            None => (out, None),
            Some(inner) => {
                if inner.places.back().is_some_and(|place| place.after.copied() >= PIECE_BYTES) {
                    inner.push(None, false);
                }
                let Inner { places, bytes, shared, .. } = inner;
                let after = &mut places.back_mut().expect("empty waits are dropped").after;
                *bytes -= after.footprint();
                *shared -= after.shared();
                (after, Some((bytes, shared)))
            }
        };
        let result = write(out);
        if let Some((bytes, shared)) = counts {
            *bytes += out.footprint();
            *shared += out.shared();
        }
        result
    }

    /// Holds back the `END` of a `get` that has had to wait, since it may yet become an error.
    /// Returns the style to use instead, after which [`Waits::add_end`] is owed.
    #[inline]
    pub fn defer_end(&self, style: &Style<'_>) -> Option<Style<'static>> {
        match style {
            Style::Value { cas, last: true } if self.get_is_open => {
                Some(Style::Value { cas: *cas, last: false })
            }
            _ => None,
        }
    }

    pub fn add_end(&mut self) {
        self.get_is_open = false;
        self.inner.get_or_insert_default().push(None, true);
    }

    pub fn add(&mut self, cache: &Cache, flight: Arc<Flight>, read: Read, style: &Style<'_>, began: Instant) {
        let route = cache.route_by_id(flight.route);
        let deadline = began + route.as_ref().map(|route| route.options.wait).unwrap_or_default();
        let inner = self.inner.get_or_insert_default();
        let (waiting, changes) = inner.keys.entry(flight.key().hash).or_default();
        (*waiting, *changes) = (*waiting + 1, *changes || read.changes_item());
        if let Style::Value { last, .. } = style {
            self.get_is_open = !last;
        }
        let load =
            Load { flight, route, read, style: style.with_flags(&[]), flags: style.flags().into(), deadline };
        inner.push(Some(load), matches!(style, Style::Value { last: true, .. }));
    }

    /// Moves replies to `out`, up to the first whose load has neither landed nor run out of time.
    /// Returns whether there were any.
    #[inline]
    pub fn resolve(&mut self, round: &Round<'_>, out: &mut Output) -> bool {
        !self.is_empty() && self.resolve_ready(round, out)
    }

    fn resolve_ready(&mut self, round: &Round<'_>, out: &mut Output) -> bool {
        let mut resolved = false;
        while let Some(inner) = self.inner.as_deref_mut()
            && !round.is_filled_by(out)
            && inner.first_is_ready(round)
            && let Some(place) = inner.places.pop_front()
        {
            resolved = true;
            inner.bytes -= place.bytes() + place.after.footprint();
            inner.shared -= place.after.shared();
            if let Some(load) = &place.load {
                inner.stop_waiting_for(load.flight.key());
                self.get_failed |= load.answer(&round.context.cache, out, round.now);
            }
            if place.ends_get {
                reply::end_of_get(out, std::mem::take(&mut self.get_failed));
            }
            out.append(place.after);
            self.inner.take_if(|inner| inner.places.is_empty());
        }
        resolved
    }
}

impl Inner {
    fn push(&mut self, load: Option<Load>, ends_get: bool) {
        let place = Place { load, ends_get, after: Output::default() };
        self.bytes += place.bytes();
        self.places.push_back(place);
    }

    fn stop_waiting_for(&mut self, key: Key<'_>) {
        if let Entry::Occupied(mut waiting) = self.keys.entry(key.hash) {
            waiting.get_mut().0 -= 1;
            if waiting.get().0 == 0 {
                waiting.remove();
            }
        }
    }

    fn first_is_ready(&self, round: &Round<'_>) -> bool {
        let load = self.places.front().and_then(|place| place.load.as_ref());
        load.is_none_or(|load| load.flight.poll(round.waker).is_ready() || load.deadline <= round.now.instant)
    }
}

impl Load {
    /// Returns whether this failed a text `get`, whose ending then says so.
    fn answer(&self, cache: &Cache, out: &mut Output, now: Moment) -> bool {
        let (key, landing) = (self.flight.key().bytes, self.flight.landing());
        let style = match self.style.with_flags(&self.flags) {
            Style::Value { cas, .. } => Style::Value { cas, last: false },
            style => style,
        };
        let mut encode = |outcome: Outcome<'_>| reply::outcome(out, &style, key, outcome, now.time);
        if let Some(route) = self.route.as_ref().filter(|_| matches!(landing, None | Some(Landing::Failed))) {
            if landing.is_none() {
                route.note_late();
            }
            if cache.store().read_cached(&self.flight, &self.read, now.time, &mut encode) {
                return false;
            } else if route.options.on_error == OnError::Error {
                encode(Outcome::OriginFailed);
                return matches!(style, Style::Value { .. });
            }
        }
        cache.store().finish_read(&self.flight, &self.read, now.time, encode);
        false
    }
}
