//! The memory that loads read into: it enforces `max_size`, and makes large loads wait for room.

use std::sync::Arc;

use super::Error;
use crate::memory::{Charge, Claimant, INLINE_LIMIT, Memory, Order, Value, ValueWriter};

#[derive(Clone)]
pub struct Room {
    memory: Arc<Memory>,
    claimant: Arc<Claimant>,
    max_size: usize,
    evict: Arc<dyn Fn() + Send + Sync>,
}

impl Room {
    /// `evict` is called after each reservation, to bring memory back within its limit.
    pub fn new(memory: Arc<Memory>, max_size: usize, evict: impl Fn() + Send + Sync + 'static) -> Room {
        let claimant = Arc::new(Claimant::new(&memory.loads, Order::OldestFirst));
        Room { memory, claimant, max_size, evict: Arc::new(evict) }
    }

    /// The room of another route on the same backend. The two wait in the same lanes.
    pub fn with_max_size(&self, max_size: usize) -> Room {
        Room { max_size, ..self.clone() }
    }

    /// The route's `max_size`, within a quarter of the limit, which `cache_memlimit` may have lowered.
    pub fn max_size(&self) -> usize {
        self.max_size.min(self.memory.limit() / 4)
    }

    /// Whether any load of this backend waits for room.
    pub fn is_waited_for(&self) -> bool {
        self.claimant.is_waiting()
    }

    /// Refuses a value of `len` bytes if it is over `max_size`.
    pub fn admit(&self, len: u64) -> Result<usize, Error> {
        let limit = self.max_size();
        usize::try_from(len).ok().filter(|&len| len <= limit).ok_or_else(|| {
            Error::key(format!(
                "the value has at least {len} bytes, over the route's max_size of {limit}; \
                 raise max_size (it may be a quarter of memory)"
            ))
        })
    }

    /// Waits for room for `bytes` that a driver allocates by itself. A small load never waits.
    /// A load that waits while it holds a reservation can block itself: take one, for all it needs.
    pub async fn reserve(&self, bytes: usize) -> Charge {
        if bytes < INLINE_LIMIT {
            return self.memory.loads.charge(0);
        }
        let charge = self.claimant.reserve(bytes).await;
        (self.evict)();
        charge
    }

    /// Waits for room for a value of `len` bytes, or of `max_size` if the length is unknown.
    pub async fn body(&self, len: Option<u64>) -> Result<Body<'_>, Error> {
        let len = len.map_or(Ok(self.max_size()), |len| self.admit(len))?;
        Ok(self.body_in(self.reserve(len).await))
    }

    /// A value that uses a reservation already made.
    pub fn body_in(&self, charge: Charge) -> Body<'_> {
        Body { room: self, writer: ValueWriter::new(&self.memory, charge) }
    }

    /// A value from bytes that are already at hand.
    pub async fn copy(&self, bytes: &[u8]) -> Result<Value, Error> {
        let mut body = self.body(Some(bytes.len() as u64)).await?;
        body.push(bytes)?;
        Ok(body.finish())
    }
}

/// A value being read.
pub struct Body<'a> {
    room: &'a Room,
    writer: ValueWriter,
}

impl Body<'_> {
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.room.admit((self.writer.written() + bytes.len()) as u64)?;
        self.writer.push(bytes);
        Ok(())
    }

    /// Call this only after a clean end: a partial value must never be stored.
    pub fn finish(self) -> Value {
        self.writer.finish()
    }
}
