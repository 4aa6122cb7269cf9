//! LZ4 with shared dictionaries. Its high-compression encoder is slow, but runs in the background. Its
//! decoder, which every hit waits for, is two to three times as fast as zstd's at the same ratio.

use std::sync::Arc;

use lzzzz::lz4;
use lzzzz::lz4_hc::Compressor;

use crate::memory::{Account, Charge};

/// As far back as LZ4 can refer.
pub const DICTIONARY_SIZE: usize = 64 << 10;
/// A dictionary takes this much of the start of each value, so that it holds many.
const SAMPLE_SIZE: usize = DICTIONARY_SIZE / 32;
/// The encoder's tables, and its own copy of the dictionary.
pub const ENCODER_BYTES: usize = (256 << 10) + DICTIONARY_SIZE;
const LEVEL: i32 = 4;
/// What a record grows by to say how it was compressed.
const RECORD_OVERHEAD: usize = 4;

/// Whether `new` is at least a tenth smaller. A gain under that is worth neither a dictionary nor a decode.
pub fn is_worth_it(new: usize, old: usize) -> bool {
    new * 10 <= old * 9
}

/// Parts of sample values, one after another. It never changes once values depend on it.
pub struct Dictionary {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl Dictionary {
    pub fn new(account: &Account) -> Dictionary {
        Dictionary { bytes: Vec::with_capacity(DICTIONARY_SIZE), _charge: account.charge(DICTIONARY_SIZE) }
    }

    pub fn learn(&mut self, value: &[u8]) {
        let room = SAMPLE_SIZE.min(DICTIONARY_SIZE - self.bytes.len());
        self.bytes.extend_from_slice(&value[..value.len().min(room)]);
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() == DICTIONARY_SIZE
    }
}

/// A dictionary, with the index that compressing against it needs.
pub struct Encoding {
    pub dictionary: Arc<Dictionary>,
    index: Compressor<'static>,
    _charge: Charge,
}

impl Encoding {
    pub fn new(dictionary: Dictionary, account: &Account) -> Encoding {
        let index = Compressor::with_dict(dictionary.bytes.clone(), LEVEL).expect("out of memory");
        Encoding { dictionary: Arc::new(dictionary), index, _charge: account.charge(ENCODER_BYTES) }
    }
}

pub struct Encoder {
    stream: Compressor<'static>,
    _charge: Charge,
}

impl Encoder {
    pub fn new(account: &Account) -> Encoder {
        Encoder { stream: Compressor::new().expect("out of memory"), _charge: account.charge(ENCODER_BYTES) }
    }

    /// A value's compressed form, if that is worth keeping.
    pub fn shrink(&mut self, value: &[u8], encoding: Option<&Encoding>) -> Option<Vec<u8>> {
        let compressed = self.compress(value, encoding);
        // The raw bytes are about to go for good, so it is worth a little time to see that they come back.
        let (dictionary, mut decoded) =
            (encoding.map(|encoding| &*encoding.dictionary), vec![0; value.len()]);
        let is_good = is_worth_it(compressed.len() + RECORD_OVERHEAD, value.len())
            && decompress(&compressed, dictionary, &mut decoded)
            && decoded == value;
        is_good.then_some(compressed)
    }

    pub fn compress(&mut self, value: &[u8], encoding: Option<&Encoding>) -> Vec<u8> {
        // Detaching is what resets the stream. Without it the output would refer to the previous value.
        self.stream.attach_dict(None, LEVEL);
        if let Some(encoding) = encoding {
            self.stream.attach_dict(Some(&encoding.index), LEVEL);
        }
        let mut compressed = Vec::new();
        self.stream.next_to_vec(value, &mut compressed).expect("a vector has room for any output");
        compressed
    }
}

/// Returns whether `compressed` stood for exactly as many bytes as `value` has.
#[inline]
#[must_use]
pub fn decompress(compressed: &[u8], dictionary: Option<&Dictionary>, value: &mut [u8]) -> bool {
    let dictionary = dictionary.map_or(&[][..], |dictionary| &dictionary.bytes);
    lz4::decompress_with_dict(compressed, value, dictionary).is_ok_and(|len| len == value.len())
}

/// Whether bytes look compressed or encrypted already. Of 64 random bytes about 57 differ, and of text
/// under 40. The encoder would take a hundred times as long to find that out.
pub fn looks_random(value: &[u8]) -> bool {
    let has_many_bytes = |probe: &[u8]| {
        let mut seen = [0u64; 4];
        probe.iter().for_each(|&byte| seen[usize::from(byte >> 6)] |= 1 << (byte & 63));
        seen.iter().map(|bits| bits.count_ones()).sum::<u32>() > 48
    };
    let probe = |third: usize| value[value.len() * third / 3..].get(..64);
    probe(1).is_some_and(has_many_bytes) && probe(2).is_none_or(has_many_bytes)
}
