//! The keys and values of every load. Both follow from a number, so any reply can be checked without
//! remembering what was written, and the load keeps no table that would crowd the server's CPU cache.

use std::sync::LazyLock;

/// Names one key.
pub type Id = u32;

pub const KEY_PREFIX: &str = "bench:items:";
pub const KEY_LEN: usize = KEY_PREFIX.len() + STAMP_LEN;
/// Just under both servers' default item limit.
pub const MAX_VALUE: usize = 1_000_000;

const STAMP_LEN: usize = 8;
const FILLER_STARTS: usize = 251;

static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..MAX_VALUE + FILLER_STARTS).map(|_| random.alphanumeric() as u8).collect()
});

/// The id in hexadecimal.
fn stamp(id: Id) -> [u8; STAMP_LEN] {
    std::array::from_fn(|digit| b"0123456789abcdef"[(id >> (28 - 4 * digit)) as usize & 15])
}

pub fn key(id: Id) -> [u8; KEY_LEN] {
    let mut key = [0; KEY_LEN];
    key[..KEY_PREFIX.len()].copy_from_slice(KEY_PREFIX.as_bytes());
    key[KEY_PREFIX.len()..].copy_from_slice(&stamp(id));
    key
}

fn filler(id: Id, len: usize) -> &'static [u8] {
    &FILLER[id as usize % FILLER_STARTS..][..len]
}

pub fn write_value(out: &mut Vec<u8>, id: Id, size: usize) {
    let stamped = size.min(STAMP_LEN);
    out.extend_from_slice(&stamp(id)[..stamped]);
    out.extend_from_slice(filler(id, size - stamped));
}

pub fn is_value_of(id: Id, value: &[u8]) -> bool {
    let (head, rest) = value.split_at(value.len().min(STAMP_LEN));
    stamp(id).starts_with(head) && rest == filler(id, rest.len())
}

/// Real values, which keys take in turn.
#[derive(Clone, Copy)]
pub struct Samples(pub &'static [&'static [u8]]);

impl Samples {
    pub fn of(self, id: Id) -> &'static [u8] {
        self.0[id as usize % self.0.len()]
    }

    pub fn mean_len(self) -> usize {
        self.0.iter().map(|value| value.len()).sum::<usize>() / self.0.len()
    }
}
