//! What is in the cache, by family of keys. Routes have exact counts; all else comes from samples.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Store;
use super::codec::{Dictionary, Encoder, Encoding, looks_random};
use super::items::COMPRESSIBLE_SIZES;
use super::routes::RouteId;
use super::shape::{FamilyName, shapes_of};
use crate::clock::Time;
use crate::memory::Memory;

const SAMPLED_ITEMS: usize = 16 << 10;
/// A shape with under one part in this many of the items, the bytes and the reads joins a wider one.
const RARE_PARTS: f64 = 200.0;
/// The largest families get a trial of compression, on this many values and bytes of each at most.
const MOST_TRIALS: usize = 32;
const TRIAL_VALUES: usize = 1024;
const TRIAL_BYTES: usize = 256 << 10;
const TRIAL_BYTES_PER_VALUE: usize = 8 << 10;

#[derive(Clone, Debug)]
pub struct Family {
    pub name: FamilyName,
    pub items: u64,
    pub bytes: u64,
    /// `None` if no read of it has been seen.
    pub hit_ratio: Option<f64>,
    /// What compression saves now, and what compressing its raw values would save besides.
    pub saved_bytes: u64,
    pub savable_bytes: u64,
}

/// Sums over a sample, scaled to the whole store.
#[derive(Default)]
struct Estimate {
    items: f64,
    bytes: f64,
    hits: f64,
    reads: f64,
    saved: f64,
    /// The bytes of raw values that could be compressed, and the keys of some.
    raw: f64,
    raw_keys: Vec<Box<[u8]>>,
}

impl Estimate {
    fn add(&mut self, other: Estimate) {
        self.items += other.items;
        self.bytes += other.bytes;
        self.hits += other.hits;
        self.reads += other.reads;
        self.saved += other.saved;
        self.raw += other.raw;
        self.raw_keys.extend(other.raw_keys.into_iter().take(TRIAL_VALUES - self.raw_keys.len()));
    }
}

type Estimates = BTreeMap<FamilyName, Estimate>;

impl Store {
    /// The largest comes first. It takes some tens of milliseconds, in short holds of each shard's lock.
    pub fn families(&self, now: Time) -> Vec<Family> {
        let mut estimates = Estimates::new();
        (0..self.shards.len()).for_each(|shard| self.sample_shard(shard, &mut estimates, now));
        let routes = self.shards[0].lock().routes().clone();
        for (index, counts) in self.totals(now).routes.iter().enumerate() {
            let name = FamilyName::Route(RouteId(index as u16));
            let mut sample = estimates.remove(&name).unwrap_or_default();
            if let Some(rules) = routes.get(RouteId(index as u16)) {
                if rules.compress == Some(false) {
                    // How well its values would compress is itself a hint of what they hold.
                    sample.raw_keys.clear();
                }
                let (items, bytes, hits) = (counts.items as f64, counts.bytes as f64, counts.hits as f64);
                let scale = bytes / sample.bytes.max(1.0);
                let (saved, raw, reads) =
                    (sample.saved * scale, sample.raw * scale, hits + counts.misses as f64);
                estimates.insert(name, Estimate { items, bytes, hits, reads, saved, raw, ..sample });
            }
        }
        let mut estimates: Vec<_> = [1, 2].into_iter().fold(estimates, widen_rare).into_iter().collect();
        estimates.sort_by_key(|(_, estimate)| Reverse(estimate.bytes as u64));
        let family = |(rank, (name, estimate)): (usize, (FamilyName, Estimate))| {
            let share = if rank < MOST_TRIALS { self.savable_share(&estimate.raw_keys, now) } else { 0.0 };
            Family {
                name,
                items: estimate.items.round() as u64,
                bytes: estimate.bytes.round() as u64,
                hit_ratio: (estimate.reads > 0.0).then(|| estimate.hits / estimate.reads),
                saved_bytes: estimate.saved as u64,
                savable_bytes: (estimate.raw * share) as u64,
            }
        };
        estimates.into_iter().enumerate().map(family).collect()
    }

    fn sample_shard(&self, shard: usize, estimates: &mut Estimates, now: Time) {
        let (mut sample, mut next, mut count) = (Vec::new(), Some(0), 0);
        while let Some(bucket) = next.filter(|_| count * self.shards.len() < SAMPLED_ITEMS) {
            let items = &self.shards[shard].lock().items;
            let found;
            (found, next) = items.scan(bucket, now);
            count += found.len();
            sample.extend(found.into_iter().map(|at| {
                let entry = items.entry(at, now);
                (Box::<[u8]>::from(entry.key), items.record(at).route(), entry.weight, entry.len, entry.saved)
            }));
        }
        // A scan runs over hashes in order, so its cursor tells what part of them it has covered.
        let scale = next.map_or(1.0, |cursor| f64::from(u32::MAX) / f64::from(cursor));
        for (key, route, weight, len, saved) in sample {
            let name = match route {
                RouteId::NONE => FamilyName::starting_with(shapes_of(&key)[0]),
                _ => FamilyName::Route(route),
            };
            let (bytes, saved) = (weight as f64 * scale, saved as f64 * scale);
            let mut estimate = Estimate { items: scale, bytes, saved, ..Estimate::default() };
            if saved == 0.0 && COMPRESSIBLE_SIZES.contains(&len) {
                (estimate.raw, estimate.raw_keys) = (len as f64 * scale, vec![key]);
            }
            estimates.entry(name).or_default().add(estimate);
        }
        for (shape, hits, reads) in self.shards[shard].lock().read_sample().shapes() {
            let estimate = Estimate { hits: hits as f64, reads: reads as f64, ..Estimate::default() };
            estimates.entry(FamilyName::starting_with(shape)).or_default().add(estimate);
        }
    }

    /// The part of their bytes that values like these would lose. Half of them make a dictionary for the rest.
    fn savable_share(&self, keys: &[Box<[u8]>], now: Time) -> f64 {
        let (mut values, mut bytes) = (Vec::new(), 0);
        for key in keys.iter().map(|key| self.key(key)) {
            let items = &mut self.shard(key).items;
            if let Some(at) = items.find(key, now).ok().filter(|_| bytes < TRIAL_BYTES) {
                let start: Vec<u8> = items.read_value(at, |value| {
                    value.chunks().flatten().take(TRIAL_BYTES_PER_VALUE).copied().collect()
                });
                bytes += start.len();
                values.push((start, items.value_len(at) as f64));
            }
        }
        // A report must evict nothing, so its brief use of memory is not held against the items.
        let account = Memory::new(0).items.clone();
        let (taught, tested) = values.split_at(values.len() / 2);
        let mut dictionary = Dictionary::new(&account);
        taught.iter().for_each(|(start, _)| dictionary.learn(start));
        let (mut encoder, encoding) = (Encoder::new(&account), Encoding::new(dictionary, &account));
        let saved = tested.iter().filter(|(start, _)| !start.is_empty() && !looks_random(start)).map(
            |(start, len)| {
                let size =
                    encoder.shrink(start, Some(&encoding)).map_or(start.len(), |compressed| compressed.len());
                len * (1.0 - size as f64 / start.len() as f64)
            },
        );
        saved.sum::<f64>() / tested.iter().map(|(_, len)| len).sum::<f64>().max(1.0)
    }
}

/// Merges each rare shape into a wider one: that at `width` in [`shapes_of`].
fn widen_rare(estimates: Estimates, width: usize) -> Estimates {
    let measures = |estimate: &Estimate| [estimate.items, estimate.bytes, estimate.reads];
    let totals: [f64; 3] =
        std::array::from_fn(|n| estimates.values().map(|estimate| measures(estimate)[n]).sum());
    let mut merged = Estimates::new();
    for (name, estimate) in estimates {
        let is_rare =
            measures(&estimate).into_iter().zip(totals).all(|(own, total)| own * RARE_PARTS <= total);
        let name = match name {
            FamilyName::Shape(shape) if is_rare => {
                FamilyName::starting_with(shapes_of(&shape[..shape.len() - 1])[width])
            }
            name => name,
        };
        merged.entry(name).or_default().add(estimate);
    }
    merged
}
