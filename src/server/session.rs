//! Running a connection's commands, a batch at a time.
//!
//! A batch is parsed and hashed first, so that the store can prefetch for all of it. Commands act
//! as if they had been sent one by one, although their loads overlap.

use std::task;
use std::time::Instant;

use arrayvec::ArrayVec;
use bytes::Buf;

use super::listing::Listing;
use super::waits::Waits;
use super::{Context, Protocols};
use crate::clock::Time;
use crate::command::Command;
use crate::memory::ValueRef;
use crate::protocol::{Control, Dialect, Output, Parsed, Parser, Request, Style, reply};
use crate::security::Auth;
use crate::store::{Batch, Errands, Key, MAX_BATCH, Plan, Store};

/// Enough lookups to keep the memory system busy, and few enough to bound a batch's replies.
const BATCH: usize = 32;
const _: () = assert!(BATCH <= MAX_BATCH);
/// Replies are written once they reach this many bytes: copied ones, and large values.
const COPIED_LIMIT: usize = 128 << 10;
const SHARED_LIMIT: usize = 1 << 20;
/// The same for both while clients are over their share of memory.
const TIGHT_LIMIT: usize = 4 << 10;

type Requests<'a> = ArrayVec<Request<'a>, BATCH>;

/// One reading of the clock, shared by a round's commands.
#[derive(Clone, Copy)]
pub struct Moment {
    pub instant: Instant,
    pub time: Time,
}

impl Moment {
    #[inline]
    pub fn at(instant: Instant) -> Moment {
        Moment { instant, time: Time::at(instant) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It needs more input.
    Starved,
    /// The same, for a large value: see [`Parsed::Upload`].
    Upload {
        header: usize,
        len: usize,
    },
    /// It can go on once its replies have been written.
    Busy,
    /// It waits for loads or for a listing, and will be woken.
    Blocked,
    Close,
}

pub struct Session {
    parser: Parser,
    pub(super) authenticated: bool,
    pub(super) waits: Waits,
    pub(super) listing: Option<Box<Listing>>,
    pub(super) errands: Errands,
    /// When the command under way began. A long multi-get has one `wait` for all its keys.
    began: Instant,
    reads_until_sample: u32,
}

/// How full a round's output may get.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub tight: bool,
}

impl Limits {
    #[inline]
    pub fn of(context: &Context) -> Limits {
        Limits { tight: context.cache.memory().clients.is_over() }
    }

    #[inline]
    pub fn are_reached(self, out: &Output) -> bool {
        if self.tight {
            out.remaining() >= TIGHT_LIMIT
        } else {
            out.copied() >= COPIED_LIMIT || out.shared() >= SHARED_LIMIT
        }
    }
}

impl Session {
    pub fn new(context: &Context) -> Session {
        let dialect = match context.options.protocols {
            Protocols::Auto => None,
            Protocols::Text => Some(Dialect::Text),
            Protocols::Binary => Some(Dialect::Binary),
        };
        Session {
            parser: Parser::new(dialect, 0),
            authenticated: matches!(context.security.load().auth, Auth::Open),
            waits: Waits::default(),
            listing: None,
            errands: Errands::default(),
            began: Instant::now(),
            reads_until_sample: fastrand::u32(..256),
        }
    }

    /// Whether any reply waits for a load.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waits.is_empty()
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        self.waits.footprint()
    }

    #[inline]
    pub fn values_held(&self) -> usize {
        self.waits.values_held()
    }

    /// The hash of the key, if `input` is exactly one command on one key.
    #[inline]
    pub fn lone_key(&self, store: &Store, input: &[u8]) -> Option<u64> {
        let mut requests = Requests::new();
        let (used, _) = parse(&mut self.parser.clone(), input, None, 1, &mut requests);
        match requests.first() {
            Some(Request::Keyed { key, .. }) if used == input.len() => Some(store.key(key).hash),
            _ => None,
        }
    }

    /// Writes the replies whose loads have ended. Returns whether there were any.
    #[inline]
    pub fn resolve(
        &mut self,
        context: &Context,
        out: &mut Output,
        now: Moment,
        waker: &mut task::Context<'_>,
    ) -> bool {
        self.is_waiting() && self.waits.resolve(&context.cache, out, Limits::of(context), now, waker)
    }

    /// Runs commands from the start of `input`. Returns the bytes that it used, and why it stopped.
    #[inline]
    pub fn run(
        &mut self,
        context: &Context,
        input: &[u8],
        mut upload: Option<ValueRef<'_>>,
        out: &mut Output,
        now: Moment,
        waker: &mut task::Context<'_>,
    ) -> (usize, Stop) {
        let (mut used, limits) = (0, Limits::of(context));
        let stop = loop {
            if let Some(stop) = self.continue_listing(context, out, limits, now, waker) {
                break stop;
            } else if limits.are_reached(out) {
                break Stop::Busy;
            } else if self.waits.are_full(limits, &context.cache.memory().orphans) {
                break Stop::Blocked;
            }
            let (batch, stop) = self.run_batch(context, &input[used..], upload.take(), out, limits, now);
            used += batch;
            context.cache.store().keep_headroom(now.time);
            context.cache.queue_triggers(&mut self.errands);
            if let Some(stop) = stop {
                break stop;
            }
        };
        context.cache.run_errands(&mut self.errands);
        (used, stop)
    }

    #[inline]
    fn run_batch(
        &mut self,
        context: &Context,
        input: &[u8],
        upload: Option<ValueRef<'_>>,
        out: &mut Output,
        limits: Limits,
        now: Moment,
    ) -> (usize, Option<Stop>) {
        let store = context.cache.store();
        self.parser.max_item =
            if self.authenticated { store.options().max_item } else { super::auth::MAX_LOGIN };
        let (start, size) = (self.parser, if self.authenticated && !limits.tight { BATCH } else { 1 });
        let mut requests = Requests::new();
        let (used, stop) = parse(&mut self.parser, input, upload, size, &mut requests);
        let mut plan = Plan::default();
        for request in &requests {
            if let Request::Keyed { key, command, .. } = request {
                plan.add(store.key(key), command);
            }
        }
        let mut batch = store.batch(now.time);
        if plan.hashes.len() > 1 {
            batch.prefetch(&plan);
        }
        let (mut hashes, mut inside_command) = (plan.hashes.iter(), start.is_inside_command());
        for (done, request) in requests.iter().enumerate() {
            if !inside_command {
                self.began = now.instant;
            }
            inside_command =
                matches!(request, Request::Keyed { style: Style::Value { last: false, .. }, .. });
            let interruption = match request {
                _ if !self.authenticated => self.before_login(context, request, out),
                Request::Keyed { key, command, style } => {
                    let key = Key { bytes: key, hash: hashes.next().copied().unwrap_or_default() };
                    self.run_keyed(context, &mut batch, (key, command, style), out, now)
                }
                Request::Control { control, style } => {
                    batch.unlock();
                    self.control(context, control, style, out, now)
                }
                Request::Refused { refusal, style } if !(refusal.close && self.is_waiting()) => {
                    self.waits.reply(out, |out| reply::refusal(out, style, *refusal));
                    refusal.close.then_some(Stop::Close)
                }
                Request::Refused { .. } => Some(Stop::Blocked),
            };
            if let Some(stop) = interruption {
                // Go back to just before this request, which has not been run.
                self.parser = start;
                return (parse(&mut self.parser, input, upload, done, &mut Requests::new()).0, Some(stop));
            }
        }
        (used, stop.filter(|_| self.listing.is_none()))
    }

    #[inline(always)]
    fn run_keyed(
        &mut self,
        context: &Context,
        batch: &mut Batch<'_>,
        (key, command, style): (Key<'_>, &Command<'_>, &Style<'_>),
        out: &mut Output,
        now: Moment,
    ) -> Option<Stop> {
        let cache = &*context.cache;
        if self.waits.must_precede(key, command) {
            return Some(Stop::Blocked);
        }
        if context.prefixes.are_counted() {
            batch.unlock();
            context.prefixes.count(cache.store(), key, command, now.time);
        }
        let deferred = self.waits.defer_end(style);
        let shown = deferred.as_ref().unwrap_or(style);
        let flight = self.waits.reply(
            out,
            #[inline(always)]
            |out| {
                batch.execute(
                    key,
                    command,
                    &mut self.errands,
                    #[inline(always)]
                    |outcome| reply::outcome(out, shown, key.bytes, outcome, now.time),
                )
            },
        );
        if let Command::Read(read) = command {
            self.reads_until_sample = self
                .reads_until_sample
                .checked_sub(1)
                .unwrap_or_else(|| cache.hot_keys().sample(key.bytes, now.time));
            match flight {
                Some(flight) => self.waits.add(cache, flight, *read, style, self.began),
                None if deferred.is_some() => self.waits.add_end(),
                None => {}
            }
        }
        None
    }
}

/// Parses up to `count` requests, ending early after one that is not about a key, since that may
/// change how the rest are run. Returns the bytes used, and a reason if the input ran out.
fn parse<'a>(
    parser: &mut Parser,
    input: &'a [u8],
    mut upload: Option<ValueRef<'a>>,
    count: usize,
    requests: &mut Requests<'a>,
) -> (usize, Option<Stop>) {
    let mut used = 0;
    while requests.len() < count {
        match parser.parse(&input[used..], upload.take(), requests) {
            Parsed::Request(bytes) => {
                used += bytes;
                if !matches!(
                    requests.last(),
                    Some(Request::Keyed { .. } | Request::Control { control: Control::Noop, .. })
                ) {
                    break;
                }
            }
            Parsed::Skipped(bytes) => used += bytes,
            Parsed::Incomplete => return (used, Some(Stop::Starved)),
            Parsed::Upload { header, len } => return (used, Some(Stop::Upload { header, len })),
        }
    }
    (used, (used == input.len()).then_some(Stop::Starved))
}
