//! Input that could not be run yet: the start of a command, or something large that is arriving.
//!
//! A large value or a long line is read only into memory that has been reserved for it. If there is
//! none, or it is taken away, the rest is read and thrown away, and the command is answered with an error.

use std::task::{self, Poll};

use futures_util::FutureExt;

use super::{Round, Stop};
use crate::memory::{Charge, Claimant, INLINE_LIMIT, Reservation, Upload, Value, ValueRef};
use crate::net::Awaited;
use crate::protocol::MAX_LIST_LINE;

/// Any command with a value under the inline limit fits, so those never wait for room.
const SMALL_INPUT: usize = 9 << 10;
/// A line does not declare its length. This holds a thousand of the longest keys.
const FIRST_LINE_RESERVATION: usize = 256 << 10;
/// The most of a value that one read takes, so that other connections have their turn.
const UPLOAD_READ_SIZE: usize = 256 << 10;

#[derive(Default)]
pub struct Input {
    kept: Vec<u8>,
    /// How much of `kept` has been run.
    used: usize,
    large: Option<Box<Large>>,
}

/// The first command in `kept`, if it is large.
enum Large {
    /// Its value of `len` bytes starts at `header`, and waits for room.
    QueuedValue {
        reservation: Reservation,
        header: usize,
        len: usize,
    },
    /// Its value has been cut out of `kept`, which holds what comes before and after.
    Arriving(Upload),
    Whole(Value),
    /// The same, but the value is thrown away.
    Dropping {
        missing: usize,
    },
    /// Its line has yet to end, and waits for room.
    QueuedLine(Reservation),
    /// The reservation that `kept` is held in.
    Line(Charge),
}

/// What has become of the value that was cut out of the first command.
#[derive(Clone, Copy)]
pub enum Uploaded<'a> {
    Whole(ValueRef<'a>),
    Dropped,
}

impl<'a> Uploaded<'a> {
    pub fn value(self) -> ValueRef<'a> {
        if let Uploaded::Whole(value) = self { value } else { ValueRef::default() }
    }
}

/// A line has outgrown its reservation, and there is no room for a larger one.
pub struct NoRoom;

impl Input {
    #[inline]
    fn of(kept: &[u8], large: Option<Large>) -> Input {
        Input { kept: kept.to_vec(), used: 0, large: large.map(Box::new) }
    }

    /// A command whose value of `len` bytes has room, and has begun to arrive.
    fn uploading(round: &Round<'_>, charge: Charge, (header, arrived): (&[u8], &[u8]), len: usize) -> Input {
        round.context.make_room();
        let mut upload = Upload::new(round.context.cache.memory(), charge, len);
        upload.fill(arrived);
        Input::of(header, Some(Large::Arriving(upload)))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    #[inline]
    pub fn has_large_command(&self) -> bool {
        self.large.is_some()
    }

    /// What a session that has run all it can is waiting for.
    #[inline]
    pub fn awaited(&self) -> Awaited {
        match self.large.as_deref() {
            None | Some(Large::Dropping { .. }) => Awaited::Command,
            Some(Large::QueuedValue { .. } | Large::QueuedLine(_)) => Awaited::Room,
            Some(Large::Arriving(_) | Large::Whole(_) | Large::Line(_)) => Awaited::Upload,
        }
    }

    pub fn turns_in_queue(&self) -> u64 {
        match self.large.as_deref() {
            Some(Large::QueuedValue { reservation, .. } | Large::QueuedLine(reservation)) => {
                reservation.turns()
            }
            _ => 0,
        }
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        self.kept.capacity()
    }

    /// How much of the footprint a reservation has paid for.
    #[inline]
    pub fn reserved(&self) -> usize {
        if let Some(Large::Line(charge)) = self.large.as_deref() {
            charge.bytes().min(self.footprint())
        } else {
            0
        }
    }

    /// How many more bytes can arrive without needing more memory.
    #[inline]
    pub fn expected(&self) -> usize {
        match self.large.as_deref() {
            Some(Large::Arriving(upload)) => upload.missing(),
            Some(Large::Dropping { missing }) => *missing,
            Some(Large::Line(charge)) => charge.bytes().saturating_sub(self.kept.len()),
            _ => 0,
        }
    }

    /// The place of a value's next bytes, if it is large enough to be worth a read of its own.
    #[inline]
    pub fn upload_space(&mut self) -> Option<&mut [u8]> {
        let Large::Arriving(upload) = self.large.as_deref_mut()? else { return None };
        let space = upload.space();
        let len = space.len().min(UPLOAD_READ_SIZE);
        (len >= INLINE_LIMIT).then(|| &mut space[..len])
    }

    pub fn note_uploaded(&mut self, bytes: usize) {
        if let Some(Large::Arriving(upload)) = self.large.as_deref_mut() {
            upload.advance(bytes);
        }
    }

    /// Gives `run` everything that is ready, and keeps what it leaves. In the usual case nothing was kept
    /// before, so `received` is run where it lies.
    #[inline]
    pub fn feed(
        &mut self,
        round: &Round<'_>,
        claimant: &Claimant,
        received: &[u8],
        run: impl FnOnce(&[u8], Option<Uploaded<'_>>) -> (usize, Stop),
    ) -> Stop {
        let in_place = self.kept.is_empty();
        if !in_place && !self.gather(received) {
            return Stop::Starved;
        }
        let uploaded = match self.large.as_deref() {
            Some(Large::Whole(value)) => Some(Uploaded::Whole(value.as_ref())),
            Some(Large::Dropping { .. }) => Some(Uploaded::Dropped),
            _ => None,
        };
        let input = if in_place { received } else { &self.kept[self.used..] };
        let (used, stop) = run(input, uploaded);
        let rest = &input[used..];
        if let Stop::Upload { header, len } = stop {
            let mut reservation = claimant.reserve(len);
            *self = match poll(&mut reservation, round) {
                Some(charge) => Input::uploading(round, charge, rest.split_at(header), len),
                None => Input::of(rest, Some(Large::QueuedValue { reservation, header, len })),
            };
            return Stop::Starved;
        } else if in_place || rest.is_empty() || (stop == Stop::Starved && self.used + used > 0) {
            // Part of a command is worth a copy, since that frees a buffer many times its size.
            *self = Input::of(rest, None);
        } else if used > 0 {
            self.used += used;
            match self.large.as_deref_mut() {
                Some(Large::Line(charge)) => charge.set(charge.bytes().min(self.kept.capacity())),
                _ => self.large = None,
            }
        }
        stop
    }

    /// Adds `received` to what is kept. Returns whether that is worth parsing.
    fn gather(&mut self, mut received: &[u8]) -> bool {
        match self.large.as_deref_mut() {
            Some(Large::QueuedValue { .. } | Large::QueuedLine(_)) => return false,
            Some(Large::Arriving(upload)) => {
                received = upload.fill(received);
                if upload.missing() > 0 {
                    return false;
                } else if let Some(Large::Arriving(upload)) = self.large.take().map(|large| *large) {
                    self.set_large(Large::Whole(upload.finish()));
                }
            }
            Some(Large::Dropping { missing }) => {
                let dropped = received.len().min(*missing);
                (*missing, received) = (*missing - dropped, &received[dropped..]);
                if *missing > 0 {
                    return false;
                }
            }
            _ => {}
        }
        if self.kept.capacity() - self.kept.len() < received.len() {
            // Doubling would let a line at the limit take twice the limit.
            self.kept.reserve_exact(received.len().max(self.kept.len() / 4));
        }
        self.kept.extend_from_slice(received);
        true
    }

    /// Reserves the memory that the rest of an unfinished command needs, or goes on waiting for it.
    pub fn reserve(&mut self, round: &Round<'_>, claimant: &Claimant) -> Result<(), NoRoom> {
        let (context, unfinished) = (round.context, self.kept.len() - self.used);
        if self.large.is_none() && unfinished >= SMALL_INPUT {
            self.set_large(Large::QueuedLine(claimant.reserve(FIRST_LINE_RESERVATION)));
        }
        match self.large.as_deref_mut() {
            Some(Large::QueuedValue { reservation, header, len }) => {
                if let Some(charge) = poll(reservation, round) {
                    *self = Input::uploading(round, charge, self.kept.split_at(*header), *len);
                }
            }
            Some(Large::QueuedLine(reservation)) => {
                if let Some(charge) = poll(reservation, round) {
                    self.set_large(Large::Line(charge));
                    context.make_room();
                }
            }
            // Lines that waited for more while holding some could wait for each other for ever.
            Some(Large::Line(charge)) if unfinished >= charge.bytes() => {
                charge.set(0);
                *charge = claimant.try_reserve(MAX_LIST_LINE.min(2 * unfinished)).ok_or(NoRoom)?;
                context.make_room();
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives up the memory of a large command, or its place in the queue. Returns whether it has a value,
    /// whose header is kept in order to answer it. Of a line, nothing is kept.
    pub fn drop_large(&mut self) -> bool {
        let missing = match self.large.as_deref() {
            Some(&Large::QueuedValue { header, len, .. }) => {
                let arrived = self.kept.len() - header;
                self.kept = self.kept[..header].to_vec();
                len - arrived
            }
            Some(Large::Arriving(upload)) => upload.missing(),
            Some(Large::Whole(_)) => 0,
            Some(Large::Dropping { missing }) => *missing,
            None | Some(Large::QueuedLine(_) | Large::Line(_)) => {
                *self = Input::default();
                return false;
            }
        };
        self.set_large(Large::Dropping { missing });
        true
    }

    fn set_large(&mut self, large: Large) {
        self.large = Some(Box::new(large));
    }
}

fn poll(reservation: &mut Reservation, round: &Round<'_>) -> Option<Charge> {
    match reservation.poll_unpin(&mut task::Context::from_waker(round.waker)) {
        Poll::Ready(charge) => Some(charge),
        Poll::Pending => None,
    }
}
