//! A sample of the keys, chosen by hash, and miniature caches that are run on it.
//!
//! The one of the store's own size mirrors it, and so measures what each class of record is worth to `lru`.
//! The others run the policy for themselves, and tell what more or less memory would do.

mod model;
mod reads;

use foldhash::HashMap;

use self::model::{FIRST_SLOT, Model, Slot};
pub use self::reads::Reads;
use self::reads::Window;
use super::policy::{Policy, Standing};
use super::worth::Worths;
use crate::clock::Time;
use crate::memory::{Account, Charge};

/// The models' sizes, as multiples of `-m`, and the position of the store's own.
const MULTIPLES: [f64; 4] = [0.5, 1.0, 2.0, 4.0];
const ACTUAL: usize = 1;

/// The mirror holds about one item for each of this many bytes of `-m`, within these bounds.
const MEMORY_PER_ITEM: usize = 128 << 10;
const FEWEST_ITEMS: usize = 256;
const MOST_ITEMS: usize = 2048;
/// The largest model needs eight slots for each of those, with its ghosts, and the rate is coarse.
const SLOTS_PER_ITEM: usize = 16;
/// However few items fit, hits must stay cheap. So at most one key in two to this power is sampled, unless
/// values are so large that about this many bytes pass for each sampled command.
const CHEAP_SHIFT: u32 = 3;
const CHEAP_BYTES: usize = 64 << 10;

const _: () = assert!(MOST_ITEMS * SLOTS_PER_ITEM < Slot::MAX as usize / 3 * 2);

/// A record as the store has it.
#[derive(Clone, Copy)]
pub struct Seen {
    pub hash: u64,
    /// With its share of the index.
    pub weight: usize,
    pub expires: Time,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    hash: u64,
    /// As last seen in the store. A model that loaded the key at another time has another.
    expires: Time,
    /// The ticks that it had left then.
    lifetime: u32,
    /// Whether the store has missed it since it was written.
    is_missed: bool,
}

pub struct Sample {
    /// A key is sampled if this many low bits of its hash are zero.
    shift: u32,
    limit: usize,
    /// A moving average of what the shards report.
    mean_weight: f32,
    /// A moving average of the weights that are read and written, which may be far from that.
    busy_weight: usize,
    /// By the high half of the hash. A rare collision only blurs an estimate.
    slots: HashMap<u32, Slot>,
    entries: Vec<Entry>,
    weights: Vec<u32>,
    unused: Vec<Slot>,
    /// Slots that some model has let go of, and that may now be unused.
    forgotten: Vec<Slot>,
    models: [Model; MULTIPLES.len()],
    /// No model's key expires before this.
    next_due: Time,
    writes_since_sweep: usize,
    window: Window,
    charge: Charge,
}

/// A vector's usual slack would double the memory that the sample takes from the items.
fn resize_exactly<T: Clone + Default>(vector: &mut Vec<T>, len: usize) {
    vector.reserve_exact(len.saturating_sub(vector.len()));
    vector.resize(len, T::default());
    vector.shrink_to_fit();
}

impl Sample {
    pub fn new(policy: Policy, limit: usize, account: &Account) -> Sample {
        let mut sample = Sample {
            shift: CHEAP_SHIFT,
            limit,
            mean_weight: 0.0,
            busy_weight: CHEAP_BYTES,
            slots: HashMap::default(),
            entries: vec![Entry::default(); FIRST_SLOT.into()],
            weights: vec![0; FIRST_SLOT.into()],
            unused: Vec::new(),
            forgotten: Vec::new(),
            models: std::array::from_fn(|model| Model::new(policy, model == ACTUAL)),
            next_due: Time::NEVER,
            writes_since_sweep: 0,
            window: Window::default(),
            charge: account.charge(0),
        };
        sample.rescale(CHEAP_SHIFT);
        sample
    }

    /// A key is sampled if its hash has none of these bits.
    pub fn mask(&self) -> u64 {
        (1 << self.shift) - 1
    }

    pub fn worths(&self) -> Worths {
        self.models[ACTUAL].worths()
    }

    fn wanted_items(&self) -> usize {
        (self.limit / MEMORY_PER_ITEM).clamp(FEWEST_ITEMS, MOST_ITEMS)
    }

    fn most_slots(&self) -> usize {
        self.wanted_items() * SLOTS_PER_ITEM
    }

    /// Follows `cache_memlimit`. What was counted at another size says nothing of this one.
    pub fn follow_limit(&mut self, limit: usize) {
        if limit != self.limit {
            self.limit = limit;
            self.restart();
            self.rescale(self.shift);
        }
    }

    /// Keeps the rate at which the models hold about as many items as they should.
    pub fn follow_weight(&mut self, mean_weight: usize) {
        let part = if self.mean_weight == 0.0 { 1.0 } else { 1.0 / 8.0 };
        self.mean_weight += (mean_weight as f32 - self.mean_weight) * part;
        let items = (self.limit >> self.shift) as f32 / self.mean_weight.max(1.0);
        let fullness = items / self.wanted_items() as f32;
        // The bounds are more than a doubling apart, so that the rate does not flap.
        if fullness > 1.6 {
            self.rescale(self.shift + 1);
        } else if fullness < 0.6 && self.slots.len() < self.most_slots() / 3 && self.may_double_rate() {
            self.rescale(self.shift - 1);
        }
    }

    fn may_double_rate(&self) -> bool {
        self.shift > CHEAP_SHIFT || (self.shift > 1 && self.busy_weight << (self.shift - 1) >= CHEAP_BYTES)
    }

    /// Lowers a high rate once small values make up the traffic.
    fn follow_traffic(&mut self, weight: usize) {
        self.busy_weight = self.busy_weight - self.busy_weight / 64 + weight / 64;
        if self.shift < CHEAP_SHIFT && self.busy_weight << self.shift < CHEAP_BYTES / 2 {
            self.rescale(self.shift + 1);
        }
    }

    fn rescale(&mut self, shift: u32) {
        self.shift = shift;
        let mask = self.mask();
        self.remove_where(|entry| entry.hash & mask != 0);
        for (model, multiple) in self.models.iter_mut().zip(MULTIPLES) {
            model.capacity = ((self.limit >> shift) as f64 * multiple).max(1.0) as usize;
        }
        self.make_room();
    }

    fn find(&self, hash: u64) -> Option<Slot> {
        self.slots.get(&((hash >> 32) as u32)).copied()
    }

    /// A slot for a key that has none, unless the key is no longer sampled.
    fn insert(&mut self, hash: u64) -> Option<Slot> {
        if self.slots.len() >= self.most_slots() {
            self.rescale(self.shift + 1);
        }
        if hash & self.mask() != 0 {
            return None;
        } else if self.unused.is_empty() {
            self.resize((self.entries.len() * 9 / 8 + 16).min(Slot::MAX.into()));
        }
        let slot = self.unused.pop()?;
        self.slots.insert((hash >> 32) as u32, slot);
        self.entries[usize::from(slot)] = Entry { hash, ..Entry::default() };
        Some(slot)
    }

    /// It may only shrink when no slot is in use.
    fn resize(&mut self, new: usize) {
        self.unused = (self.entries.len()..new).map(|slot| slot as Slot).collect();
        resize_exactly(&mut self.entries, new);
        resize_exactly(&mut self.weights, new);
        self.models.iter_mut().for_each(|model| model.resize(new));
        // The map may have twice the places that it needs, each with a byte of its own.
        let map = 2 * (size_of::<(u32, Slot)>() + 1);
        let models = MULTIPLES.len() * Model::BYTES_PER_SLOT;
        let slot = size_of::<Entry>() + size_of::<u32>() + size_of::<Slot>() + models + map;
        self.charge.set((new - usize::from(FIRST_SLOT)) * slot);
    }

    fn make_room(&mut self) {
        self.models.iter_mut().for_each(|model| model.make_room(&self.weights, &mut self.forgotten));
        while let Some(slot) = self.forgotten.pop() {
            let key = (self.entries[usize::from(slot)].hash >> 32) as u32;
            if !self.models.iter().any(|model| model.knows(slot)) && self.slots.remove(&key).is_some() {
                self.unused.push(slot);
            }
        }
        if self.slots.is_empty() && !self.unused.is_empty() {
            (self.slots, self.forgotten) = Default::default();
            self.resize(FIRST_SLOT.into());
        }
    }

    fn set_weight(&mut self, slot: Slot, weight: usize) {
        let weight = u32::try_from(weight).unwrap_or(u32::MAX);
        let old = std::mem::replace(&mut self.weights[usize::from(slot)], weight);
        self.models.iter_mut().for_each(|model| model.reweigh(slot, old, weight));
    }

    /// A record that has shrunk with no write.
    pub fn reweigh(&mut self, hash: u64, weight: usize) {
        if let Some(slot) = self.find(hash) {
            self.set_weight(slot, weight);
        }
    }

    /// Takes on what the store has of a key.
    fn update(&mut self, slot: Slot, seen: Seen, now: Time) {
        self.set_weight(slot, seen.weight);
        let entry = &mut self.entries[usize::from(slot)];
        if entry.expires != seen.expires {
            entry.expires = seen.expires;
            entry.lifetime =
                if seen.expires == Time::NEVER { u32::MAX } else { seen.expires.0.saturating_sub(now.0) };
            self.next_due = self.next_due.min(seen.expires);
        }
    }

    /// A read that the store answered. A model that misses it loads the key, as the client would have.
    pub fn hit(&mut self, seen: Seen, now: Time) {
        self.follow_traffic(seen.weight);
        let Some(slot) = self.find(seen.hash) else {
            // The rate has gone up since it was written.
            return self.write(seen, false, now);
        };
        let is_touched = self.entries[usize::from(slot)].expires != seen.expires;
        let mut has_changed = is_touched || self.weights[usize::from(slot)] as usize != seen.weight;
        if has_changed {
            self.update(slot, seen, now);
        }
        let (weight, lifetime) = (self.weights[usize::from(slot)], self.entries[usize::from(slot)].lifetime);
        for (model, misses) in self.models.iter_mut().zip(&mut self.window.model_misses) {
            if !model.read(slot, weight, now) {
                *misses += 1 << self.shift;
                let expires = Time(now.0.saturating_add(lifetime));
                model.write(slot, weight, expires, false, true);
                self.next_due = self.next_due.min(expires);
                has_changed = true;
            } else if is_touched {
                model.set_expiry(slot, seen.expires);
            }
        }
        if has_changed {
            self.forgotten.push(slot);
            self.make_room();
        }
    }

    /// A read that the store missed.
    pub fn miss(&mut self, hash: u64, now: Time) {
        let slot = self.find(hash);
        if let Some(slot) = slot.filter(|&slot| self.models[ACTUAL].holds(slot)) {
            self.models[ACTUAL].remove(slot, self.weights[usize::from(slot)]);
        }
        for (model, misses) in self.models.iter_mut().zip(&mut self.window.model_misses) {
            if !slot.is_some_and(|slot| model.read(slot, self.weights[usize::from(slot)], now)) {
                *misses += 1 << self.shift;
            }
        }
        if let Some(slot) = slot {
            self.entries[usize::from(slot)].is_missed = true;
            self.forgotten.push(slot);
            self.make_room();
        }
    }

    pub fn write(&mut self, seen: Seen, is_promised: bool, now: Time) {
        self.follow_traffic(seen.weight);
        self.sweep(now);
        let Some(slot) = self.find(seen.hash).or_else(|| self.insert(seen.hash)) else { return };
        self.update(slot, seen, now);
        let follows_miss = std::mem::take(&mut self.entries[usize::from(slot)].is_missed);
        // Where the read was a hit, this write would not have been made.
        for model in self.models.iter_mut().filter(|model| !(follows_miss && model.holds(slot))) {
            model.write(slot, self.weights[usize::from(slot)], seen.expires, is_promised, follows_miss);
        }
        self.forgotten.push(slot);
        self.make_room();
    }

    /// A record that the store has judged at its cursor.
    pub fn pass_cursor(&mut self, hash: u64, standing: Standing, reprieve: Option<Standing>) {
        if let Some(slot) = self.find(hash) {
            self.models[ACTUAL].pass_cursor(slot, self.weights[usize::from(slot)], standing, reprieve);
        }
    }

    /// Drops a key that would have gone at any size.
    pub fn remove(&mut self, hash: u64) {
        if let Some(slot) = self.find(hash) {
            self.remove_slot(slot);
            self.make_room();
        }
    }

    pub fn clear(&mut self) {
        self.remove_where(|_| true);
        self.make_room();
    }

    fn remove_slot(&mut self, slot: Slot) {
        self.models.iter_mut().for_each(|model| model.remove(slot, self.weights[usize::from(slot)]));
        self.forgotten.push(slot);
    }

    fn remove_where(&mut self, goes: impl Fn(&Entry) -> bool) {
        let slots = self.slots.values().copied().filter(|&slot| goes(&self.entries[usize::from(slot)]));
        slots.collect::<Vec<_>>().into_iter().for_each(|slot| self.remove_slot(slot));
    }

    /// Takes back the room of expired keys, as the store does. Enough writes must have passed to pay for it.
    fn sweep(&mut self, now: Time) {
        const SLOTS_PER_WRITE: usize = 128;
        self.writes_since_sweep += 1;
        if now < self.next_due || self.writes_since_sweep * SLOTS_PER_WRITE < self.slots.len() {
            return;
        }
        (self.next_due, self.writes_since_sweep) = (Time::NEVER, 0);
        for &slot in self.slots.values() {
            for model in &mut self.models {
                if model.expires(slot) <= now {
                    model.remove(slot, self.weights[usize::from(slot)]);
                    self.forgotten.push(slot);
                }
                self.next_due = self.next_due.min(model.expires(slot));
            }
        }
        self.make_room();
    }

    /// Adds a shard's count of all its reads, sampled or not.
    pub fn count(&mut self, reads: Reads, now: Option<Time>) {
        self.window.add(reads, self.shift, now);
    }

    /// Starts counting again. The models keep their contents, as the store does.
    pub fn restart(&mut self) {
        self.window = Window::default();
    }

    /// Multiples of `-m`, each with its hit ratio.
    pub fn sizing(&self) -> Option<[(f64, f64); 4]> {
        let ratios = self.window.hit_ratios(self.shift, self.models[0].has_been_full)?;
        Some(std::array::from_fn(|model| (MULTIPLES[model], ratios[model])))
    }
}
