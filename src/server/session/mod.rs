//! One client's conversation, with no I/O: bytes go in, and bytes and a reason to wait come out.
//!
//! A session reads no clock and touches no socket. Its driver feeds it what arrives, sends what it
//! makes, and asks it what it is waiting for.

mod auth;
mod batch;
mod control;
#[cfg(any(test, feature = "fuzzing"))]
pub mod driver;
mod execute;
mod input;
mod listing;
mod stats;
#[cfg(test)]
mod tests;
mod waits;

use std::mem;
use std::task::Waker;
use std::time::Instant;

use self::batch::Part;
pub use self::batch::{BATCH, Batch};
use self::input::{Input, Uploaded};
use self::listing::Listing;
pub use self::listing::escaped;
use self::waits::Waits;
use super::{Context, Protocols};
use crate::clock::Time;
use crate::net::Awaited;
use crate::protocol::{Dialect, Output, Parser};
use crate::security::Auth;
use crate::store::Errands;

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

/// What a session is given each time that it runs.
pub struct Round<'a> {
    pub context: &'a Context,
    pub now: Moment,
    /// Woken when a load lands, a listing goes on, or a reservation is granted.
    pub waker: &'a Waker,
    /// The round ends once it has made this many bytes of replies.
    pub allowance: usize,
}

impl Round<'_> {
    /// Large values are shared with the store and with other readers, so they count for less.
    #[inline]
    fn is_filled_by(&self, out: &Output) -> bool {
        out.copied() + out.shared() / 8 >= self.allowance
    }
}

/// The bytes of one read, of which the first requests may be in a [`Batch`] already.
pub struct Received<'a> {
    bytes: &'a [u8],
    parsed: Option<Part>,
}

impl Received<'_> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

/// What the driver is to do once it has sent a round's replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Run the session again, after the other connections.
    Continue,
    /// Wait for input, the waker or the [`Session::deadline`].
    Wait,
    Close,
}

/// Why commands stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    /// They need more input.
    Starved,
    /// The same, for a large value: see [`crate::protocol::Parsed::Upload`].
    Upload {
        header: usize,
        len: usize,
    },
    /// They can go on once their replies have been sent.
    Busy,
    /// They wait for loads or for a listing, which will wake the session.
    Blocked,
    Close,
}

pub struct Session {
    parser: Parser,
    input: Input,
    input_has_ended: bool,
    stop: Stop,
    authenticated: bool,
    /// Whether its last upload arrived whole: see [`Context::regulars`].
    is_regular: bool,
    waits: Waits,
    listing: Option<Box<Listing>>,
    errands: Errands,
    /// When the command under way began. A long multi-get has one `wait` for all its keys.
    began: Instant,
    reads_until_sample: u32,
}

impl Session {
    pub fn new(context: &Context, now: Instant) -> Session {
        let dialect = match context.options.protocols {
            Protocols::Auto => None,
            Protocols::Text => Some(Dialect::Text),
            Protocols::Binary => Some(Dialect::Binary),
        };
        Session {
            parser: Parser::new(dialect, 0),
            input: Input::default(),
            input_has_ended: false,
            stop: Stop::Starved,
            authenticated: matches!(context.security.load().auth, Auth::Open),
            is_regular: false,
            waits: Waits::default(),
            listing: None,
            errands: Errands::default(),
            began: now,
            reads_until_sample: fastrand::u32(..256),
        }
    }

    /// Whether it may be given bytes. Until then they wait in the kernel, which holds the client back.
    #[inline]
    pub fn wants_input(&self) -> bool {
        self.stop == Stop::Starved && !self.input_has_ended && self.input.awaited() != Awaited::Room
    }

    /// How much to read: the `usual` amount, or more if its memory is reserved.
    #[inline]
    pub fn read_size(&self, usual: usize) -> usize {
        usual.max(self.input.expected())
    }

    /// Where to read to, in the middle of a large value. [`Session::note_uploaded`] must follow.
    #[inline]
    pub fn upload_space(&mut self) -> Option<&mut [u8]> {
        self.input.upload_space()
    }

    pub fn note_uploaded(&mut self, bytes: usize) {
        self.input.note_uploaded(bytes);
    }

    /// The client has sent its last byte. What it has asked for is still answered.
    pub fn end_input(&mut self) {
        self.input_has_ended = true;
    }

    /// Adds the first requests in `bytes` to `batch`, unless they continue something that was kept.
    /// [`Session::run`] must be given the result before anything else.
    #[inline]
    pub fn parse_ahead<'a>(
        &mut self,
        context: &Context,
        bytes: &'a [u8],
        batch: &mut Batch<'a>,
    ) -> Received<'a> {
        let is_fresh = self.input.is_empty() && !bytes.is_empty();
        Received { bytes, parsed: is_fresh.then(|| self.parse(context, (bytes, None), batch)) }
    }

    /// Runs what it can, and appends the replies that are ready to `out`.
    #[inline]
    pub fn run(
        &mut self,
        round: &Round<'_>,
        received: &Received<'_>,
        batch: &Batch<'_>,
        out: &mut Output,
    ) -> Next {
        self.waits.resolve(round, out);
        let has_work = match self.stop {
            Stop::Close => return Next::Close,
            Stop::Starved => !received.is_empty() || self.input.has_large_command(),
            _ => true,
        };
        let claimant = if self.is_regular { &round.context.regulars } else { &round.context.claimant };
        if has_work {
            let (mut input, ahead) =
                (mem::take(&mut self.input), received.parsed.as_ref().map(|part| (batch, part)));
            self.stop = input.feed(round, claimant, received.bytes, |bytes, uploaded| {
                self.is_regular =
                    uploaded.map_or(self.is_regular, |value| matches!(value, Uploaded::Whole(_)));
                self.execute(round, (bytes, uploaded), ahead, out)
            });
            self.input = input;
        }
        if self.stop == Stop::Starved
            && !self.input.is_empty()
            && self.input.reserve(round, claimant).is_err()
        {
            self.drop_upload();
        }
        // A load that has only just been asked for has no waker of ours yet.
        let has_resolved = self.waits.resolve(round, out);
        match self.stop {
            Stop::Close => Next::Close,
            Stop::Busy => Next::Continue,
            Stop::Blocked if has_resolved => Next::Continue,
            _ if self.is_waiting() && round.is_filled_by(out) => Next::Continue,
            Stop::Starved if self.input_has_ended && !self.is_waiting() => Next::Close,
            _ => Next::Wait,
        }
    }

    /// Throws away the large command that is arriving. It is answered with an error once it has ended.
    pub fn drop_upload(&mut self) {
        match self.input.drop_large() {
            true => {}
            false if self.parser.is_inside_line() => self.parser.abandon_line(),
            // It is a login of many kilobytes, or some such oddity.
            false => self.stop = Stop::Close,
        }
    }

    /// What it waits for, after [`Next::Wait`].
    #[inline]
    pub fn awaited(&self) -> Awaited {
        match self.input.awaited() {
            _ if self.stop != Stop::Starved => Awaited::Server,
            Awaited::Command if self.is_waiting() => Awaited::Server,
            awaited => awaited,
        }
    }

    /// While it waits for room, a count that grows for as long as its queue moves.
    pub fn turns_in_queue(&self) -> u64 {
        self.input.turns_in_queue()
    }

    /// When it must run again even if nothing wakes it, because a load is slow.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.waits.deadline()
    }

    /// The heap bytes that it keeps between rounds.
    #[inline]
    pub fn footprint(&self) -> usize {
        self.input.footprint() + self.waits.footprint()
    }

    /// How many of those it has charged to the budget itself.
    #[inline]
    pub fn reserved(&self) -> usize {
        self.input.reserved()
    }

    /// Whether any reply waits for a load.
    #[inline]
    fn is_waiting(&self) -> bool {
        !self.waits.is_empty()
    }
}
