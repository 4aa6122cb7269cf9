//! The dictionaries that a shard's records depend on. Each stays until its last record goes.

use std::sync::Arc;

use super::record::Compressed;
use crate::store::codec::Dictionary;

#[derive(Default)]
struct Slot {
    /// Values can be compressed without one.
    dictionary: Option<Arc<Dictionary>>,
    records: usize,
}

#[derive(Default)]
pub struct Dictionaries {
    slots: Vec<Slot>,
    saved_bytes: usize,
}

impl Dictionaries {
    #[inline]
    pub fn get(&self, compressed: Compressed) -> Option<&Dictionary> {
        self.slots[compressed.slot()].dictionary.as_deref()
    }

    /// Counts a new record, whose value of `len` bytes is `stored` in fewer, unless all slots are taken.
    pub fn add(
        &mut self,
        dictionary: Option<Arc<Dictionary>>,
        len: usize,
        stored: usize,
    ) -> Option<Compressed> {
        let address = |dictionary: &Option<Arc<Dictionary>>| dictionary.as_ref().map(Arc::as_ptr);
        let known = self.slots.iter().position(|slot| address(&slot.dictionary) == address(&dictionary));
        let slot = known
            .or_else(|| self.slots.iter().position(|slot| slot.records == 0))
            .unwrap_or(self.slots.len());
        let compressed = Compressed::new(slot, len)?;
        self.slots.resize_with(self.slots.len().max(slot + 1), Slot::default);
        self.slots[slot].dictionary = dictionary;
        self.retain(compressed, stored);
        Some(compressed)
    }

    pub fn retain(&mut self, compressed: Compressed, stored: usize) {
        self.slots[compressed.slot()].records += 1;
        self.saved_bytes += compressed.len() - stored;
    }

    pub fn release(&mut self, compressed: Compressed, stored: usize) {
        let slot = &mut self.slots[compressed.slot()];
        slot.records -= 1;
        slot.dictionary.take_if(|_| slot.records == 0);
        self.saved_bytes -= compressed.len() - stored;
    }

    /// How many records are compressed, and the bytes that this saves.
    pub fn totals(&self) -> (usize, usize) {
        (self.slots.iter().map(|slot| slot.records).sum(), self.saved_bytes)
    }
}
