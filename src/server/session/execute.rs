//! Running requests, a batch at a time. They act as if they had been sent one by one, although their
//! loads overlap.

use super::batch::{BATCH, Batch, Part};
use super::input::Uploaded;
use super::{Round, Session, Stop, auth};
use crate::command::Command;
use crate::protocol::{Output, Request, Style, reply};
use crate::server::Context;
use crate::store::{self, Key};

impl Session {
    /// Adds the next requests of `input` to `batch`.
    #[inline]
    pub(super) fn parse<'a>(
        &mut self,
        context: &Context,
        input: (&'a [u8], Option<Uploaded<'a>>),
        batch: &mut Batch<'a>,
    ) -> Part {
        let store = context.cache.store();
        // A login changes how the next request is parsed.
        let (max_item, count) =
            if self.authenticated { (store.options().max_item, BATCH) } else { (auth::MAX_LOGIN, 1) };
        self.parser.max_item = max_item;
        batch.parse(store, &mut self.parser, input, count)
    }

    /// Runs commands from the start of `input`, of which the first may have been parsed `ahead`. Returns the
    /// bytes that it used, and why it stopped.
    #[inline]
    pub(super) fn execute(
        &mut self,
        round: &Round<'_>,
        (input, mut uploaded): (&[u8], Option<Uploaded<'_>>),
        mut ahead: Option<(&Batch<'_>, &Part)>,
        out: &mut Output,
    ) -> (usize, Stop) {
        let (cache, mut used) = (&round.context.cache, 0);
        let stop = loop {
            let rest = (&input[used..], uploaded.take());
            let (mut own_batch, own_part);
            let (batch, part) = match ahead.take() {
                Some(parsed) => parsed,
                None => {
                    if let Some(stop) =
                        self.continue_listing(round, out).or_else(|| self.must_pause(round, out))
                    {
                        break stop;
                    }
                    own_batch = Batch::default();
                    own_part = self.parse(round.context, rest, &mut own_batch);
                    own_batch.prefetch(cache.store(), round.now.time);
                    (&own_batch, &own_part)
                }
            };
            let (bytes, stop) = match self.run_part(round, batch, part, out) {
                Ok(()) => (part.used, part.stop.filter(|_| self.listing.is_none())),
                Err((done, stop)) => (self.rewind(round.context, rest, part, done), Some(stop)),
            };
            used += bytes;
            cache.store().keep_headroom(round.now.time);
            cache.queue_triggers(&mut self.errands);
            if let Some(stop) = stop {
                break stop;
            }
        };
        cache.run_errands(&mut self.errands);
        (used, stop)
    }

    /// Puts the parser just after the first `done` requests of `part`, and returns the bytes up to there.
    /// Finding that place again costs less than noting it for every request.
    #[cold]
    fn rewind(
        &mut self,
        context: &Context,
        input: (&[u8], Option<Uploaded<'_>>),
        part: &Part,
        done: usize,
    ) -> usize {
        self.parser = part.start;
        Batch::default().parse(context.cache.store(), &mut self.parser, input, done).used
    }

    /// Why no further request may run now, if so: its reply would take too much memory.
    #[inline(always)]
    fn must_pause(&self, round: &Round<'_>, out: &Output) -> Option<Stop> {
        if round.is_filled_by(out) {
            Some(Stop::Busy)
        } else {
            self.waits.are_full(round).then_some(Stop::Blocked)
        }
    }

    /// The error says how many requests were run before one had to stop, and why.
    #[inline]
    fn run_part(
        &mut self,
        round: &Round<'_>,
        batch: &Batch<'_>,
        part: &Part,
        out: &mut Output,
    ) -> Result<(), (usize, Stop)> {
        let &Round { context, now, .. } = round;
        let (requests, hashes) = batch.part(part);
        let (mut hashes, mut inside_command) = (hashes.iter(), part.start.is_inside_command());
        let mut shards = context.cache.store().batch(now.time);
        for (done, request) in requests.iter().enumerate() {
            if !inside_command {
                self.began = now.instant;
            }
            inside_command =
                matches!(request, Request::Keyed { style: Style::Value { last: false, .. }, .. });
            let interruption = match request {
                _ if let Some(stop) = self.must_pause(round, out) => Some(stop),
                _ if !self.authenticated => self.before_login(context, request, out),
                Request::Keyed { key, command, style } => {
                    let key = Key { bytes: key, hash: hashes.next().copied().unwrap_or_default() };
                    self.run_keyed(round, &mut shards, (key, command, style), out)
                }
                Request::Control { control, style } => {
                    shards.unlock();
                    self.control(context, control, style, out, now)
                }
                Request::Refused { refusal, style } if !(refusal.close && self.is_waiting()) => {
                    self.waits.reply(out, |out| reply::refusal(out, style, *refusal));
                    refusal.close.then_some(Stop::Close)
                }
                Request::Refused { .. } => Some(Stop::Blocked),
            };
            if let Some(stop) = interruption {
                return Err((done, stop));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn run_keyed(
        &mut self,
        &Round { context, now, .. }: &Round<'_>,
        shards: &mut store::Batch<'_>,
        (key, command, style): (Key<'_>, &Command<'_>, &Style<'_>),
        out: &mut Output,
    ) -> Option<Stop> {
        let cache = &*context.cache;
        if self.waits.must_precede(key, command) {
            return Some(Stop::Blocked);
        }
        if context.prefixes.are_counted() {
            shards.unlock();
            context.prefixes.count(cache.store(), key, command, now.time);
        }
        let deferred = self.waits.defer_end(style);
        let shown = deferred.as_ref().unwrap_or(style);
        let flight = self.waits.reply(
            out,
            #[inline(always)]
            |out| {
                shards.execute(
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
