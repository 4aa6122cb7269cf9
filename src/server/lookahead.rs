//! Prefetching for a request that came alone.
//!
//! It has no batch to overlap its two cache misses with, and they are most of what the store
//! costs it. So it starts each load and then lets the thread's other connections run.

use arrayvec::ArrayVec;

use crate::store::Store;

/// A read, or a small write. Every connection has this much.
const LONGEST: usize = 192;

#[derive(Default)]
pub struct Lookahead {
    request: ArrayVec<u8, LONGEST>,
    /// Until its record has been asked for.
    hash: Option<u64>,
}

pub enum Held {
    Nothing,
    /// Come back after the others.
    Loading,
    /// The request, of this many bytes, is in the buffer again.
    Ready(usize),
}

impl Lookahead {
    /// Keeps `input` and starts on its bucket, if it is short and `lone_key` finds one key's hash.
    #[inline]
    pub fn hold(&mut self, store: &Store, input: &[u8], lone_key: impl FnOnce() -> Option<u64>) -> bool {
        self.hash = (input.len() <= LONGEST).then(lone_key).flatten();
        let Some(hash) = self.hash else { return false };
        store.prefetch_bucket(hash);
        self.request.try_extend_from_slice(input).is_ok()
    }

    #[inline]
    pub fn resume(&mut self, store: &Store, buffer: &mut [u8]) -> Held {
        if let Some(hash) = self.hash.take() {
            store.prefetch_record(hash);
            return Held::Loading;
        }
        let len = self.request.len();
        if len == 0 {
            return Held::Nothing;
        }
        buffer[..len].copy_from_slice(&self.request);
        self.request.clear();
        Held::Ready(len)
    }
}
