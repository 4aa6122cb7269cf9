//! Hits and misses by the shape of the key, from a random sample of the reads of keys that have no route.

use arrayvec::ArrayVec;

use crate::store::shape::{LONGEST_SHAPE, shapes_of};

const MOST_SHAPES: usize = 64;
/// Every read counts at first. The gap between samples then grows with the reads so far, up to a bound.
const READS_PER_GAP: u64 = 4096;
const LONGEST_GAP: u64 = 1024;

#[derive(Default)]
struct Shape {
    prefix: ArrayVec<u8, LONGEST_SHAPE>,
    hits: u64,
    reads: u64,
}

pub struct ReadSample {
    /// The most recently read comes first. It is made at its full size, so that a hit allocates nothing.
    shapes: Vec<Shape>,
    reads: u64,
    /// The reads that the next sample stands for, and how many of them are still to come.
    gap: u64,
    left: u64,
}

impl Default for ReadSample {
    fn default() -> Self {
        ReadSample { shapes: Vec::with_capacity(MOST_SHAPES), reads: 0, gap: 1, left: 1 }
    }
}

impl ReadSample {
    #[inline(always)]
    pub fn note(&mut self, key: &[u8], is_hit: bool) {
        self.left -= 1;
        if self.left == 0 {
            self.take(key, is_hit);
        }
    }

    #[cold]
    fn take(&mut self, key: &[u8], is_hit: bool) {
        let prefix = shapes_of(key)[0];
        let position = self.shapes.iter().position(|shape| *shape.prefix == *prefix).unwrap_or_else(|| {
            self.shapes.truncate(MOST_SHAPES - 1);
            self.shapes.push(Shape { prefix: prefix.iter().copied().collect(), ..Shape::default() });
            self.shapes.len() - 1
        });
        self.shapes[..=position].rotate_right(1);
        self.shapes[0].hits += self.gap * u64::from(is_hit);
        self.shapes[0].reads += self.gap;
        self.reads += self.gap;
        // The gap is random, so that a client that reads in a fixed pattern is sampled fairly.
        self.gap = fastrand::u64(1..=(self.reads / READS_PER_GAP).clamp(1, LONGEST_GAP));
        self.left = self.gap;
    }

    /// Each shape's prefix, hits and reads.
    pub fn shapes(&self) -> impl Iterator<Item = (&[u8], u64, u64)> {
        self.shapes.iter().map(|shape| (&*shape.prefix, shape.hits, shape.reads))
    }
}
