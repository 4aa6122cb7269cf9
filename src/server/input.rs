//! Input that could not be run yet: the start of a command, or a large value that is arriving.

use super::session::{Moment, Stop};
use crate::cache::Cache;
use crate::memory::{INLINE_LIMIT, Value, ValueRef, ValueWriter};
use crate::protocol::MAX_LIST_LINE;

/// Any command with a value under the inline limit fits, so those never wait for room.
const SMALL_INPUT: usize = 9 << 10;

#[derive(Default)]
pub struct Input {
    kept: Vec<u8>,
    /// How much of `kept` has been run.
    used: usize,
    /// The value of the first command in `kept`, which has been cut out of it.
    upload: Option<Box<Upload>>,
}

enum Upload {
    Arriving { writer: ValueWriter, len: usize },
    Whole(Value),
}

impl Input {
    #[inline]
    pub fn is_uploading(&self) -> bool {
        matches!(self.upload.as_deref(), Some(Upload::Arriving { .. }))
    }

    #[inline]
    pub fn is_large(&self) -> bool {
        self.upload.is_some() || self.kept.len() - self.used >= SMALL_INPUT
    }

    /// The most that a large command can come to.
    pub fn expected(&self) -> usize {
        match self.upload.as_deref() {
            Some(Upload::Arriving { len, .. }) => *len,
            Some(Upload::Whole(value)) => value.as_ref().len(),
            None => MAX_LIST_LINE,
        }
    }

    /// Heap bytes. An upload's pages charge themselves, as they arrive.
    #[inline]
    pub fn footprint(&self) -> usize {
        self.kept.capacity() + if self.upload.is_some() { INLINE_LIMIT } else { 0 }
    }

    #[inline]
    pub fn uploaded(&self) -> usize {
        match self.upload.as_deref() {
            None => 0,
            Some(Upload::Arriving { writer, .. }) => writer.written(),
            Some(Upload::Whole(value)) => value.as_ref().len(),
        }
    }

    /// Gives `run` everything that is ready, and keeps what it leaves. In the usual case nothing
    /// was kept before, so `received` is run where it lies.
    #[inline]
    pub fn feed(
        &mut self,
        mut received: &[u8],
        cache: &Cache,
        now: Moment,
        run: impl FnOnce(&[u8], Option<ValueRef<'_>>) -> (usize, Stop),
    ) -> Stop {
        if self.is_uploading() {
            received = self.continue_upload(received, cache, now);
            if self.is_uploading() {
                return Stop::Starved;
            }
        }
        let in_place = self.kept.is_empty();
        if !in_place {
            self.keep(received);
        }
        let upload = match self.upload.as_deref() {
            Some(Upload::Whole(value)) => Some(value.as_ref()),
            _ => None,
        };
        let input = if in_place { received } else { &self.kept[self.used..] };
        let (used, stop) = run(input, upload);
        let rest = &input[used..];
        if used > 0 {
            self.upload = None;
        }
        match stop {
            Stop::Upload { header, len } => {
                let memory = cache.memory();
                let mut writer = ValueWriter::new(memory, memory.clients.charge(0));
                writer.push(&rest[header..]);
                *self = Input {
                    kept: rest[..header].to_vec(),
                    used: 0,
                    upload: Some(Box::new(Upload::Arriving { writer, len })),
                };
                return Stop::Starved;
            }
            _ if rest.is_empty() => (self.kept, self.used) = (Vec::new(), 0),
            // Part of a command is worth a copy if that frees a buffer many times its size.
            _ if in_place || (stop == Stop::Starved && used > 0) => {
                (self.kept, self.used) = (rest.to_vec(), 0)
            }
            _ => self.used += used,
        }
        stop
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.kept.capacity() - self.kept.len() < bytes.len() {
            // Doubling would let a line at the limit take twice the limit.
            self.kept.reserve_exact(bytes.len().max(self.kept.len() / 4));
        }
        self.kept.extend_from_slice(bytes);
    }

    /// Returns the bytes that come after the value.
    fn continue_upload<'a>(&mut self, received: &'a [u8], cache: &Cache, now: Moment) -> &'a [u8] {
        let Some(Upload::Arriving { mut writer, len }) = self.upload.take().map(|upload| *upload) else {
            return received;
        };
        let (value, after) = received.split_at(received.len().min(len - writer.written()));
        cache.store().make_room(value.len(), now.time);
        writer.push(value);
        let upload = if writer.written() == len {
            Upload::Whole(writer.finish())
        } else {
            Upload::Arriving { writer, len }
        };
        self.upload = Some(Box::new(upload));
        after
    }
}
