//! Compressing values in the background. Writers store them raw. One step copies a segment's values,
//! compresses them with no shard locked, and swaps in those that have not changed meanwhile.

mod learner;

use std::sync::Arc;

use parking_lot::Mutex;

use self::learner::Learners;
use super::Store;
use super::codec::{Encoder, looks_random};
use super::items::{RawValue, Shrunk};
use super::scope::Scope;
use crate::clock::Time;
use crate::memory::ValueWriter;

/// A step ends once its results take this much memory.
const STEP_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Compression {
    /// Taken before a shard's lock, and never by a worker.
    compressor: Mutex<Option<Compressor>>,
    /// Bans that the compressor has yet to hear of. It is `None` until there is a compressor.
    bans: Mutex<Option<Vec<Scope>>>,
}

impl Compression {
    pub fn note_ban(&self, scope: &Scope) {
        self.bans.lock().iter_mut().for_each(|bans| bans.push(scope.clone()));
    }
}

struct Compressor {
    encoder: Encoder,
    learners: Learners,
}

impl Store {
    /// Compresses the oldest raw segment of each shard. Returns whether there was any.
    pub fn compress_step(&self, now: Time) -> bool {
        let mut compressor = self.compression.compressor.lock();
        if !self.options().compress && !self.shards[0].lock().routes().any_compresses() {
            return false;
        }
        let compressor = compressor.get_or_insert_with(|| {
            *self.compression.bans.lock() = Some(Vec::new());
            Compressor { encoder: Encoder::new(&self.memory().items), learners: Learners::new() }
        });
        let mut busy = false;
        for shard in &self.shards {
            self.tell_of_bans(&mut compressor.learners);
            let Some(raw) = shard.lock().items.copy_raw(now) else { continue };
            busy = true;
            if self.tell_of_bans(&mut compressor.learners) {
                // The copy may hold banned values, which no new dictionary may learn.
                continue;
            }
            let (mut shrunk, mut bytes, mut tried) = (Vec::new(), 0, 0);
            for value in raw.values() {
                let result = compressor.shrink(&value, self, &mut tried);
                bytes += result.as_ref().map_or(0, |shrunk| shrunk.value.as_ref().len());
                shrunk.push(result);
                if bytes > STEP_BYTES {
                    break;
                }
            }
            let items = &mut shard.lock().items;
            items.note_prospects(&raw, tried);
            items.swap_in(&raw, shrunk, now);
        }
        compressor.learners.forget_idle(self.stamp());
        busy
    }

    /// Compresses once memory is half full: until then, it would only make hits slower.
    pub(super) fn maintain_compression(&self, now: Time) -> bool {
        if let Some(compressor) = &mut *self.compression.compressor.lock() {
            self.tell_of_bans(&mut compressor.learners);
        }
        self.memory().used() > self.memory().limit() / 2 && self.compress_step(now)
    }

    /// Returns whether there were any.
    fn tell_of_bans(&self, learners: &mut Learners) -> bool {
        let bans = self.compression.bans.lock().as_mut().map(std::mem::take).unwrap_or_default();
        for scope in &bans {
            let routes = self.shards[0].lock().routes().clone();
            learners.forget(scope, &routes);
        }
        !bans.is_empty()
    }
}

impl Compressor {
    fn shrink(&mut self, raw: &RawValue<'_>, store: &Store, tried: &mut usize) -> Option<Shrunk> {
        if raw.value.chunks().next().is_some_and(looks_random) {
            return None;
        }
        let (memory, value) = (store.memory(), &*raw.value.contiguous());
        let mut learner = self.learners.find(raw.route, raw.key, value.len(), memory, store.stamp());
        if learner.as_mut().is_some_and(|learner| !learner.study(value, &mut self.encoder, &memory.items)) {
            return None;
        }
        *tried += 1;
        let encoding = learner.and_then(|learner| learner.encoding.as_ref());
        let mut writer = ValueWriter::new(memory, memory.items.charge(0));
        writer.push(&self.encoder.shrink(value, encoding)?);
        Some(Shrunk {
            value: writer.finish(),
            dictionary: encoding.map(|encoding| Arc::clone(&encoding.dictionary)),
        })
    }
}
