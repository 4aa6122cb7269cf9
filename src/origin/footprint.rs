//! Adding up the memory that a preload would take, without loading anything.

/// What the store keeps beside a routed item's key and value: its header, its routing and its index entry.
const ITEM_OVERHEAD: usize = 32;

/// A count that is under way. Whenever it is stopped, it is a lower bound.
#[derive(Debug)]
pub struct Footprint {
    pub keys: usize,
    pub bytes: usize,
    /// A larger value is never loaded, and so does not count.
    pub max_size: usize,
    memory: usize,
}

impl Footprint {
    pub fn new(memory: usize, max_size: usize) -> Footprint {
        Footprint { keys: 0, bytes: 0, max_size, memory }
    }

    /// Counts items whose keys and values come to `bytes`.
    pub fn add(&mut self, keys: usize, bytes: usize) {
        self.keys += keys;
        self.bytes += bytes + keys * ITEM_OVERHEAD;
    }

    pub fn add_object(&mut self, key: &[u8], size: u64) {
        if size <= self.max_size as u64 {
            self.add(1, key.len() + size as usize);
        }
    }

    /// Once this holds, there is no need to count further.
    pub fn exceeds_memory(&self) -> bool {
        self.bytes > self.memory
    }
}
