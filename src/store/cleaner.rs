//! Making room. Shards share one budget, so the store evicts from whichever has the oldest
//! records, and together they behave as one queue of each tier.
//!
//! Writers do this themselves, a segment at a time: first expired and banned records go, then
//! garbage, and only then live records.

use super::Store;
use super::items::{PROMISE, Policy, QueueAge, Thrift, Tier, Victim};
use super::routes::RouteId;
use super::shared::Stamp;
use crate::clock::Time;
use crate::memory::BLOCK;

/// Cleaning starts when less than one part in this many is free. Records that deserve to stay are
/// moved during the writes that use it up, so no single write has to move them all.
const HEADROOM_PARTS: usize = 256;
/// Steps of one call after which it no longer sweeps, and after which it spares only what was promised.
const PATIENT_STEPS: usize = 8;
const MERCIFUL_STEPS: usize = 4096;
/// A write that would be refused sweeps for longer. A stream of purges would keep it sweeping for ever.
const DESPERATE_STEPS: usize = 64;

#[derive(Clone, Copy)]
pub enum Job {
    Sweep { shard: usize },
    Compact { shard: usize },
    Evict(Victim),
}

impl Store {
    #[inline]
    fn headroom(&self) -> usize {
        self.memory().limit() / HEADROOM_PARTS
    }

    /// Call after a batch of commands: one step of cleaning if memory is nearly full.
    #[inline]
    pub fn keep_headroom(&self, now: Time) {
        if !self.memory().has_room_for(self.headroom()) && self.options().policy != Policy::Ttl {
            self.clean_step(0, now);
            self.make_room(0, now);
        }
    }

    /// Cleans until `bytes` more fit, or nothing more can go.
    #[inline]
    pub fn make_room(&self, bytes: usize, now: Time) {
        if !self.memory().has_room_for(bytes) {
            self.clean_until(bytes, now);
        }
    }

    /// Makes room for bytes in flight that have just been charged. They may come from the heap, which
    /// cannot reuse the pools' free memory, so that is given back too.
    pub fn make_room_in_flight(&self, now: Time) {
        self.clean_until(0, now);
    }

    #[cold]
    fn clean_until(&self, bytes: usize, now: Time) {
        let mut steps = 0;
        while !self.memory().has_room_for(bytes) && self.clean_step(steps, now) {
            steps += 1;
        }
        if self.options().policy == Policy::Ttl {
            self.shared.note_garbage(self.shards.iter().map(|shard| shard.lock().items.garbage()).sum());
        }
        self.memory().settle();
    }

    /// Returns whether there was anything to do.
    fn clean_step(&self, steps: usize, now: Time) -> bool {
        // One survey serves many steps, and hands concurrent writers different shards.
        let mut plan = self.plan.lock();
        let refuses = self.options().policy == Policy::Ttl;
        let shards = || 0..self.shards.len();
        if plan.is_empty() && steps < if refuses { DESPERATE_STEPS } else { PATIENT_STEPS } {
            let due = shards().filter(|&shard| self.shards[shard].lock().items.needs_sweep(now));
            plan.extend(due.map(|shard| Job::Sweep { shard }));
        }
        if plan.is_empty() {
            let wasteful = shards()
                .filter(|&shard| self.shards[shard].lock().items.find_garbage(self.thrift()).is_some());
            plan.extend(wasteful.map(|shard| Job::Compact { shard }));
        }
        if plan.is_empty() && !refuses {
            plan.extend(self.victims(|_| true).into_iter().map(Job::Evict));
        }
        let job = plan.pop();
        drop(plan);
        job.map(|job| self.run(job, steps < MERCIFUL_STEPS, now)).is_some()
    }

    fn thrift(&self) -> Thrift {
        if self.options().policy == Policy::Ttl { Thrift::DESPERATE } else { Thrift::FULL }
    }

    fn run(&self, job: Job, merciful: bool, now: Time) {
        match job {
            Job::Sweep { shard } => self.shards[shard].lock().items.sweep_step(now),
            Job::Compact { shard } => _ = self.shards[shard].lock().items.compact_step(self.thrift(), now),
            Job::Evict(victim) => self.shards[victim.shard].lock().items.evict_step(&victim, merciful, now),
        }
    }

    /// The queues whose turn it is: the oldest, in the tier that is due, of the owners that are over
    /// their reserve.
    fn victims(&self, eligible: impl Fn(&Victim) -> bool) -> Vec<Victim> {
        let mut queues: Vec<(Victim, usize)> = Vec::new();
        let mut owners: Vec<(RouteId, isize)> = Vec::new();
        for (number, shard) in self.shards.iter().enumerate() {
            for QueueAge { id, oldest, weight, reserve } in shard.lock().items.queue_ages() {
                queues.push((Victim { shard: number, queue: id, oldest, spare: 0 }, weight));
                let known = owners.iter().position(|&(other, _)| other == id.owner).unwrap_or_else(|| {
                    owners.push((id.owner, -(reserve as isize)));
                    owners.len() - 1
                });
                owners[known].1 += weight as isize;
            }
        }
        for (victim, _) in &mut queues {
            let over =
                owners.iter().find(|&&(owner, _)| owner == victim.queue.owner).map_or(0, |owner| owner.1);
            victim.spare = over.max(0) as usize;
        }
        if queues.iter().any(|(victim, _)| victim.spare > 0) {
            queues.retain(|(victim, _)| victim.spare > 0);
        } else {
            // Reserves and overheads together pass the limit, and the limit wins.
            queues.iter_mut().for_each(|(victim, _)| victim.spare = BLOCK);
        }
        queues.retain(|(victim, _)| eligible(victim));
        let stamp = self.shared.stamp();
        let age = |victim: &Victim| Some(stamp.wrapping_sub(victim.oldest));
        let (mut weights, mut ages) = ([0; Tier::ALL.len()], [None; Tier::ALL.len()]);
        for (victim, weight) in &queues {
            let tier = victim.queue.tier as usize;
            weights[tier] += weight;
            ages[tier] = ages[tier].max(age(victim));
        }
        let tier = Tier::to_evict(weights, ages);
        queues.retain(|(victim, _)| victim.queue.tier == tier && age(victim) == ages[tier as usize]);
        let count = queues.len();
        queues
            .into_iter()
            .map(|(victim, _)| Victim { spare: victim.spare.div_ceil(count), ..victim })
            .collect()
    }

    /// The store's age now, for [`Store::has_room_beyond`].
    pub fn stamp(&self) -> Stamp {
        self.shared.stamp()
    }

    /// Makes room for `bytes` more of a route, but evicts nothing written to its queues since
    /// `stamp`, and breaks no promise. Returns whether they fit.
    pub fn has_room_beyond(&self, route: RouteId, stamp: Stamp, bytes: usize, now: Time) -> bool {
        // Twice the headroom, so that other writers' cleaning does not start on those records either.
        let wanted = bytes + 2 * self.headroom();
        let mut tidy_steps = 0..DESPERATE_STEPS;
        while !self.memory().has_room_for(wanted) {
            let tidy = || self.shards.iter().any(|shard| shard.lock().items.tidy_step(self.thrift(), now));
            if tidy_steps.next().is_some() && tidy() {
                continue;
            } else if self.options().policy == Policy::Ttl {
                return false;
            }
            let owner = self.shards[0].lock().routes().owner(route);
            let is_older = |victim: &Victim| (victim.oldest.wrapping_sub(stamp) as i32) < 0;
            let is_promised = |victim: &Victim| {
                victim.queue.tier == Tier::Promised && self.stamp().wrapping_sub(victim.oldest) < PROMISE
            };
            let may_go =
                |victim: &Victim| (victim.queue.owner != owner || is_older(victim)) && !is_promised(victim);
            match self.victims(may_go).pop() {
                Some(victim) => self.run(Job::Evict(victim), true, now),
                None => return false,
            }
        }
        true
    }
}
