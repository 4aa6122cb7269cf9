//! A miniature cache: the store's policy, run on the sampled keys in the same part of some memory.

use crate::clock::Time;
use crate::store::items::policy::{Arrival, Candidate, Epoch, Policy, Standing, Terms, Tier};
use crate::store::items::worth::{Price, Trials, Worths};
use crate::store::shared::{STAMPS_PER_TURNOVER, Stamp};

/// A sampled key's position, which is the same in every model.
pub type Slot = u16;

/// The queues are rings, and the first slots are their heads: one for each tier, and then the ghosts.
const GHOSTS: Slot = Tier::ALL.len() as Slot;
pub const FIRST_SLOT: Slot = GHOSTS + 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Nowhere,
    Ghost,
    In(Tier),
}

#[derive(Clone, Copy, Default)]
struct Node {
    older: Slot,
    newer: Slot,
    expires: Time,
    /// When it was queued: by the bytes evicted for a ghost, and else by the bytes written.
    stamp: u16,
    place: Place,
    hits: u8,
    /// The class for which it is on trial.
    trial: Option<u8>,
}

/// Counts bytes in stamps.
#[derive(Default)]
struct Clock {
    stamp: u16,
    bytes: usize,
}

impl Clock {
    /// Returns the stamps that have passed.
    fn add(&mut self, bytes: usize, capacity: usize) -> usize {
        let step = capacity.div_ceil(STAMPS_PER_TURNOVER as usize);
        self.bytes += bytes;
        if self.bytes < step {
            return 0;
        }
        let passed = self.bytes / step;
        (self.stamp, self.bytes) = (self.stamp.wrapping_add(passed as u16), self.bytes % step);
        passed
    }

    fn since(&self, stamp: u16) -> Stamp {
        self.stamp.wrapping_sub(stamp).into()
    }
}

/// Methods that take `weights` are given each slot's, which the models share.
pub struct Model {
    policy: Policy,
    /// Whether it follows the store's verdicts instead of reaching its own.
    is_mirror: bool,
    pub capacity: usize,
    nodes: Vec<Node>,
    /// Bytes by tier.
    held: [usize; 3],
    items: usize,
    written: Clock,
    evicted: Clock,
    trials: Trials,
    price: Price,
    pub has_been_full: bool,
}

impl Model {
    pub const BYTES_PER_SLOT: usize = size_of::<Node>();

    pub fn new(policy: Policy, is_mirror: bool) -> Model {
        Model {
            policy,
            is_mirror,
            capacity: 1,
            nodes: (0..FIRST_SLOT).map(|head| Node { older: head, newer: head, ..Node::default() }).collect(),
            held: [0; 3],
            items: 0,
            written: Clock::default(),
            evicted: Clock::default(),
            trials: Trials::default(),
            price: Price::default(),
            has_been_full: false,
        }
    }

    pub fn worths(&self) -> Worths {
        self.trials.worths
    }

    pub fn resize(&mut self, slots: usize) {
        super::resize_exactly(&mut self.nodes, slots);
    }

    fn node(&mut self, slot: Slot) -> &mut Node {
        &mut self.nodes[usize::from(slot)]
    }

    /// Whether it has the key, or its ghost.
    pub fn knows(&self, slot: Slot) -> bool {
        self.nodes[usize::from(slot)].place != Place::Nowhere
    }

    pub fn holds(&self, slot: Slot) -> bool {
        matches!(self.nodes[usize::from(slot)].place, Place::In(_))
    }

    /// When the key expires, if it is held.
    pub fn expires(&self, slot: Slot) -> Time {
        if self.holds(slot) { self.nodes[usize::from(slot)].expires } else { Time::NEVER }
    }

    pub fn set_expiry(&mut self, slot: Slot, expires: Time) {
        self.node(slot).expires = expires;
    }

    pub fn reweigh(&mut self, slot: Slot, old: u32, new: u32) {
        if let Place::In(tier) = self.node(slot).place {
            self.held[tier as usize] = self.held[tier as usize] - old as usize + new as usize;
        }
    }

    fn oldest(&self, head: Slot) -> Option<(Slot, &Node)> {
        let slot = self.nodes[usize::from(head)].newer;
        (slot != head).then(|| (slot, &self.nodes[usize::from(slot)]))
    }

    fn link(&mut self, slot: Slot, head: Slot, node: Node) {
        let older = std::mem::replace(&mut self.node(head).older, slot);
        self.node(older).newer = slot;
        *self.node(slot) = Node { older, newer: head, ..node };
    }

    fn hold(&mut self, slot: Slot, Standing { tier, hits }: Standing, weight: u32, node: Node) {
        self.link(
            slot,
            tier as Slot,
            Node { place: Place::In(tier), hits, stamp: self.written.stamp, ..node },
        );
        self.held[tier as usize] += weight as usize;
        self.items += 1;
    }

    /// Forgets a key, ghost and all.
    pub fn remove(&mut self, slot: Slot, weight: u32) {
        let node = std::mem::take(self.node(slot));
        match node.place {
            Place::Nowhere => return,
            Place::Ghost => {}
            Place::In(tier) => {
                self.held[tier as usize] -= weight as usize;
                self.items -= 1;
            }
        }
        self.node(node.older).newer = node.newer;
        self.node(node.newer).older = node.older;
        if let Some(class) = node.trial {
            self.trials.end(class.into(), false);
        }
    }

    /// Returns whether it is a hit.
    #[inline]
    pub fn read(&mut self, slot: Slot, weight: u32, now: Time) -> bool {
        let node = &mut self.nodes[usize::from(slot)];
        if node.expires <= now {
            self.remove(slot, weight);
            return false;
        } else if let Some(class) = node.trial.take() {
            self.trials.end(class.into(), true);
        }
        let is_hit = matches!(node.place, Place::In(_));
        if is_hit {
            node.hits = self.policy.read(node.hits);
        }
        is_hit
    }

    /// An overwrite always moves the key, which the store only imitates with its marks.
    pub fn write(&mut self, slot: Slot, weight: u32, expires: Time, is_promised: bool, follows_miss: bool) {
        let Node { place, hits, stamp, .. } = *self.node(slot);
        let standing = match place {
            Place::In(_) if is_promised && self.policy == Policy::Lru => Standing::OVERWRITTEN,
            Place::In(tier) => Standing { tier, hits },
            _ if self.policy == Policy::Ttl && self.weight() + weight as usize > self.capacity => {
                self.has_been_full = true;
                return;
            }
            _ => {
                let ghost = (place == Place::Ghost && follows_miss).then_some(hits);
                self.policy.admit(Arrival { is_promised, ghost })
            }
        };
        self.remove(slot, weight);
        self.hold(slot, standing, weight, Node { expires, ..Node::default() });
        if place != Place::In(Tier::Promised)
            || Epoch::of(stamp.into()) != Epoch::of(self.written.stamp.into())
        {
            self.written.add(weight as usize, self.capacity);
        }
    }

    fn weight(&self) -> usize {
        self.held.iter().sum()
    }

    /// Evicts what does not fit. Slots that it no longer knows are added to `forgotten`.
    #[inline]
    pub fn make_room(&mut self, weights: &[u32], forgotten: &mut Vec<Slot>) {
        // A mirror is told what to evict. It only needs a bound for the records that left in other ways.
        let most = if self.is_mirror { 3 * self.capacity } else { self.capacity };
        while self.policy != Policy::Ttl && self.weight() > most {
            self.judge_oldest(weights);
        }
        while let Some((slot, ghost)) = self.oldest(GHOSTS)
            && self.evicted.since(ghost.stamp) >= STAMPS_PER_TURNOVER
        {
            self.remove(slot, 0);
            forgotten.push(slot);
        }
    }

    fn judge_oldest(&mut self, weights: &[u32]) {
        let ages =
            Tier::ALL.map(|tier| self.oldest(tier as Slot).map(|(_, node)| self.written.since(node.stamp)));
        let tier = Tier::to_evict(self.held, ages);
        let (slot, &Node { hits, .. }) = self.oldest(tier as Slot).expect("its bytes are in a queue");
        let (standing, weight) = (Standing { tier, hits }, weights[usize::from(slot)]);
        let dice = (u32::from(slot ^ self.written.stamp)).wrapping_mul(0x9e37_79b1).to_be_bytes()[0];
        let mean_weight = self.weight() as f32 / self.items as f32;
        let terms = Terms { worths: &self.trials.worths, price: self.price, mean_weight };
        let candidate = Candidate { standing, is_owed: false, weight: weight as usize, dice };
        let reprieve = self.policy.reprieve(&candidate, &terms);
        match reprieve {
            None => self.price.follow(0, candidate.weight, self.capacity, &self.trials.worths),
            Some(_) if tier == Tier::Main => {
                self.price.follow(candidate.weight, 0, self.capacity, &self.trials.worths)
            }
            Some(_) => {}
        }
        self.pass_cursor(slot, weight, standing, reprieve);
    }

    /// Moves or evicts a key that has been judged, and puts it on trial.
    pub fn pass_cursor(&mut self, slot: Slot, weight: u32, standing: Standing, reprieve: Option<Standing>) {
        let node =
            Node { expires: self.expires(slot), trial: Some(standing.class() as u8), ..Node::default() };
        self.has_been_full = true;
        self.remove(slot, weight);
        self.trials.start(standing.class());
        if let Some(next) = reprieve {
            return self.hold(slot, next, weight, node);
        }
        let ghost = Node { place: Place::Ghost, hits: standing.aged(), stamp: self.evicted.stamp, ..node };
        self.link(slot, GHOSTS, ghost);
        match self.evicted.add(weight as usize, self.capacity) {
            0 => {}
            stamps => self.trials.pass_time(stamps as f32 / STAMPS_PER_TURNOVER as f32),
        }
    }
}
