//! Replies that wait for a load, each in its place, with the replies that came after it.
//!
//! Values that land behind a slow load cannot be sent yet, and could come to hold the very memory which
//! that load needs. So while memory is wanted, those that the store has evicted are let go, and their keys
//! are read again when their turn comes.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{Moment, Round};
use crate::cache::{Cache, OnError, Route};
use crate::command::{Command, Outcome, Read};
use crate::protocol::{Output, Style, reply};
use crate::store::{Errands, Flight, Key, Landing};

/// What one connection's waits may take. It admits 10,000 keys of any length in one `get`, since a
/// lower limit would turn one batch into several round trips.
const MAX_BYTES: usize = 8 << 20;
/// What they may take even with no room left. A page of posters fits.
const LEAST_BYTES: usize = 8 << 10;
/// Later replies are kept in pieces of about this size, so that no buffer that they pass through grows large.
const PIECE_BYTES: usize = 48 << 10;
/// A place, with its entry in the map of keys and the slack of both collections.
const PLACE_BYTES: usize = size_of::<Place>() * 3 / 2 + 32;
/// How often the values behind a slow load are looked over.
const REVIEW_EVERY: Duration = Duration::from_millis(100);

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
    /// When to look for values to let go, if the first place is still waiting by then.
    review: Option<Instant>,
}

struct Place {
    load: Option<Load>,
    /// The ending of a text `get` comes after the load, if there is one, and before `after`.
    ends_get: bool,
    after: Output,
}

struct Load {
    source: Source,
    hash: u64,
    route: Option<Arc<Route>>,
    read: Read,
    style: Style<'static>,
    flags: Box<[u8]>,
    deadline: Instant,
}

enum Source {
    Flight(Arc<Flight>),
    /// The key of a value that was let go.
    LetGo(Box<[u8]>),
    /// The reply to such a key, if it needed no load when it was read again.
    Reply(Box<Output>),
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

    /// When the first reply stops waiting for its load, or those behind it are to be looked over.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let inner = self.inner.as_ref()?;
        let late = inner.places.front()?.load.as_ref()?.deadline;
        Some(inner.review.map_or(late, |review| review.min(late)))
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
        let (inner, hash) = (self.inner.get_or_insert_default(), flight.key().hash);
        let (waiting, changes) = inner.keys.entry(hash).or_default();
        (*waiting, *changes) = (*waiting + 1, *changes || read.changes_item());
        if let Style::Value { last, .. } = style {
            self.get_is_open = !last;
        }
        let (source, flags) = (Source::Flight(flight), style.flags().into());
        let load = Load { source, hash, route, read, style: style.with_flags(&[]), flags, deadline };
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
            inner.review = None;
            if let Some(load) = place.load {
                inner.stop_waiting_for(load.hash);
                self.get_failed |= load.answer(&round.context.cache, out, round.now);
            }
            if place.ends_get {
                reply::end_of_get(out, std::mem::take(&mut self.get_failed));
            }
            out.append(place.after);
            self.inner.take_if(|inner| inner.places.is_empty());
        }
        if let Some(inner) = &mut self.inner {
            inner.review(round);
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

    fn stop_waiting_for(&mut self, hash: u64) {
        if let Entry::Occupied(mut waiting) = self.keys.entry(hash) {
            waiting.get_mut().0 -= 1;
            if waiting.get().0 == 0 {
                waiting.remove();
            }
        }
    }

    fn first_is_ready(&mut self, round: &Round<'_>) -> bool {
        let Some(load) = self.places.front().and_then(|place| place.load.as_ref()) else { return true };
        match &load.source {
            Source::Flight(flight) => {
                flight.poll(round.waker).is_ready() || load.deadline <= round.now.instant
            }
            Source::Reply(_) => true,
            Source::LetGo(_) => {
                // All at once, so that their loads overlap as they did the first time.
                let (cache, mut errands) = (&round.context.cache, Errands::default());
                self.loads().for_each(|load| load.read_again(cache, round.now, &mut errands));
                cache.run_errands(&mut errands);
                self.first_is_ready(round)
            }
        }
    }

    fn review(&mut self, &Round { context, now, .. }: &Round<'_>) {
        if self.review.take_if(|due| *due <= now.instant).is_some()
            && context.cache.memory().budget.is_wanted()
        {
            self.loads().skip(1).for_each(Load::let_go_if_evicted);
        }
        if self.places.len() > 1 {
            self.review.get_or_insert(now.instant + REVIEW_EVERY);
        }
    }

    fn loads(&mut self) -> impl Iterator<Item = &mut Load> {
        self.places.iter_mut().filter_map(|place| place.load.as_mut())
    }
}

impl Load {
    fn let_go_if_evicted(&mut self) {
        if let Source::Flight(flight) = &self.source
            && let Some(Landing::Found(loaded)) = flight.landing()
            && loaded.value.pages.as_ref().is_some_and(|pages| !pages.is_stored())
        {
            self.source = Source::LetGo(flight.key().bytes.into());
        }
    }

    fn read_again(&mut self, cache: &Cache, now: Moment, errands: &mut Errands) {
        let Source::LetGo(bytes) = &self.source else { return };
        let (key, mut out) = (Key { bytes, hash: self.hash }, Output::default());
        let flight = cache.store().execute(key, &Command::Read(self.read), now.time, errands, |outcome| {
            reply::outcome(&mut out, &self.style(), bytes, outcome, now.time)
        });
        self.source = flight.map_or_else(|| Source::Reply(Box::new(out)), Source::Flight);
    }

    /// The ending of a text `get` is left to its place.
    fn style(&self) -> Style<'_> {
        match self.style.with_flags(&self.flags) {
            Style::Value { cas, .. } => Style::Value { cas, last: false },
            style => style,
        }
    }

    /// Returns whether this failed a text `get`, whose ending then says so.
    fn answer(self, cache: &Cache, out: &mut Output, now: Moment) -> bool {
        let flight = match self.source {
            Source::Flight(ref flight) => flight,
            Source::LetGo(_) => unreachable!("it is read again before it is ready"),
            Source::Reply(reply) => {
                out.append(*reply);
                return false;
            }
        };
        let (key, landing, style) = (flight.key().bytes, flight.landing(), self.style());
        let mut encode = |outcome: Outcome<'_>| reply::outcome(out, &style, key, outcome, now.time);
        if let Some(route) = self.route.as_ref().filter(|_| matches!(landing, None | Some(Landing::Failed))) {
            if landing.is_none() {
                route.note_late();
            }
            if cache.store().read_cached(flight, &self.read, now.time, &mut encode) {
                return false;
            } else if route.options.on_error == OnError::Error {
                encode(Outcome::OriginFailed);
                return matches!(style, Style::Value { .. });
            }
        }
        cache.store().finish_read(flight, &self.read, now.time, encode);
        false
    }
}
