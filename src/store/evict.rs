//! Making room. Shards share one budget, so the store evicts from whichever has the oldest
//! records, and together they behave as one queue of each tier.
//!
//! Writers do this themselves, a segment at a time: first expired and banned records go, then
//! garbage, and only then live records.

use super::Store;
use super::log::{Location, QueueId};
use super::policy::{Candidate, Policy, Standing, Tier};
use super::record::Mark;
use super::routes::RouteId;
use super::shard::Shard;
use super::shared::Stamp;
use super::sweep::Thrift;
use crate::clock::Time;
use crate::memory::BLOCK;

/// Cleaning starts when less than one part in this many is free. Records that deserve to stay are
/// moved during the writes that use it up, so no single write has to move them all.
const HEADROOM_PARTS: usize = 256;
/// Steps of one call after which it no longer sweeps, and after which it spares nothing.
const PATIENT_STEPS: usize = 8;
const MERCIFUL_STEPS: usize = 4096;

#[derive(Clone, Copy)]
pub enum Job {
    Sweep { shard: usize },
    Compact { shard: usize },
    Evict(Victim),
}

#[derive(Clone, Copy)]
pub struct Victim {
    shard: usize,
    queue: QueueId,
    oldest: Stamp,
    /// Bytes that may go without cutting into a reserve.
    spare: usize,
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
        self.memory().settle();
    }

    /// Returns whether there was anything to do.
    fn clean_step(&self, steps: usize, now: Time) -> bool {
        // One survey serves many steps, and hands concurrent writers different shards.
        let mut plan = self.plan.lock();
        let refuses = self.options().policy == Policy::Ttl;
        let shards = || 0..self.shards.len();
        if plan.is_empty() && (refuses || steps < PATIENT_STEPS) {
            let due = shards().filter(|&shard| self.shards[shard].lock().needs_sweep(now));
            plan.extend(due.map(|shard| Job::Sweep { shard }));
        }
        if plan.is_empty() {
            let wasteful =
                shards().filter(|&shard| self.shards[shard].lock().find_garbage(self.thrift()).is_some());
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
            Job::Sweep { shard } => self.shards[shard].lock().sweep_step(now),
            Job::Compact { shard } => _ = self.shards[shard].lock().compact_step(self.thrift(), now),
            Job::Evict(victim) => self.shards[victim.shard].lock().evict_step(&victim, merciful, now),
        }
    }

    /// The queues whose turn it is: the oldest, in the tier that is over its share, of the owners
    /// that are over their reserve.
    fn victims(&self, eligible: impl Fn(&Victim) -> bool) -> Vec<Victim> {
        let mut queues: Vec<(Victim, usize)> = Vec::new();
        let mut owners: Vec<(RouteId, isize)> = Vec::new();
        for (number, shard) in self.shards.iter().enumerate() {
            let shard = shard.lock();
            for queue in &shard.log.queues {
                let Some(oldest) = shard.log.oldest(queue) else { continue };
                queues.push((Victim { shard: number, queue: queue.id, oldest, spare: 0 }, queue.weight));
                let owner = queue.id.owner;
                let known = owners.iter().position(|&(other, _)| other == owner).unwrap_or_else(|| {
                    owners
                        .push((owner, -(shard.routes.get(owner).map_or(0, |rules| rules.reserve) as isize)));
                    owners.len() - 1
                });
                owners[known].1 += queue.weight as isize;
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
        let mut weights = [0; 2];
        queues.iter().for_each(|(victim, weight)| weights[victim.queue.tier as usize] += weight);
        let tier = self.shared.balance.over_its_share(weights);
        if queues.iter().any(|(victim, _)| victim.queue.tier == tier) {
            queues.retain(|(victim, _)| victim.queue.tier == tier);
        }
        let stamp = self.shared.stamp();
        let greatest_age = queues.iter().map(|(victim, _)| stamp.wrapping_sub(victim.oldest)).max();
        queues.retain(|(victim, _)| Some(stamp.wrapping_sub(victim.oldest)) == greatest_age);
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
    /// `stamp`. Returns whether they fit.
    pub fn has_room_beyond(&self, route: RouteId, stamp: Stamp, bytes: usize, now: Time) -> bool {
        // Twice the headroom, so that other writers' cleaning does not start on those records either.
        let wanted = bytes + 2 * self.headroom();
        while !self.memory().has_room_for(wanted) {
            if self.shards.iter().any(|shard| shard.lock().tidy_step(self.thrift(), now)) {
                continue;
            } else if self.options().policy == Policy::Ttl {
                return false;
            }
            let owner = self.shards[0].lock().routes.owner(route);
            let is_older = |victim: &Victim| (victim.oldest.wrapping_sub(stamp) as i32) < 0;
            match self.victims(|victim| victim.queue.owner != owner || is_older(victim)).pop() {
                Some(victim) => self.run(Job::Evict(victim), true, now),
                None => return false,
            }
        }
        true
    }
}

impl Shard {
    /// Walks the oldest records of a queue, evicting them or giving them another turn.
    fn evict_step(&mut self, victim: &Victim, merciful: bool, now: Time) {
        let queue = self.log.queue(victim.queue);
        let Some(&id) = self.log.queues[queue].segments.front() else { return };
        let start = self.log.segment(id).start;
        let (stamp, end) = self.log.segment(id).stamp_at(start);
        if stamp != victim.oldest {
            return;
        }
        let (policy, mean_weight, tier) = (self.policy(), self.mean_weight(), victim.queue.tier);
        if policy.counts_reads() {
            self.allowance.fit(self.weight());
            self.ghosts.fit(self.index.len(), self.weight());
        }
        let clocks = self.shared.balance.clocks();
        let (mut freed, mut evicted) = (0, 0);
        let reached = self.walk(
            id,
            (start, end),
            |_, _| true,
            |shard, at, hash| {
                if let Some(weight) = shard.reclaim_if_lapsed(at, hash, now) {
                    freed += weight;
                    return freed < BLOCK;
                }
                let record = shard.log.record(at);
                let weight = shard.log.weight(record);
                let candidate = Candidate {
                    standing: Standing { tier, hits: record.hits() },
                    rewritten: record.is(Mark::Rewritten),
                    fetched: record.fetched(),
                    weight,
                    mean_weight,
                    dice: (hash as u32 ^ stamp).wrapping_mul(0x9e37_79b1).to_be_bytes()[0],
                };
                match policy.reprieve(&candidate, &mut shard.allowance).filter(|_| merciful) {
                    Some(standing) => {
                        let size = record.size();
                        let queue = shard.log.queue(QueueId { tier: standing.tier, ..victim.queue });
                        let to = shard.log.append(queue, size, weight, shard.bans.latest());
                        shard.relocate(hash, at, to, weight);
                        let record = shard.log.record_mut(to);
                        record.set_hits(standing.hits);
                        record.set(Mark::Rewritten, false);
                        let promoted = tier == Tier::Probation && standing.tier == Tier::Main;
                        *if promoted {
                            &mut shard.counters.moves_to_warm
                        } else {
                            &mut shard.counters.moves_within_lru
                        } += 1;
                    }
                    None => {
                        shard.ghosts.add(
                            hash,
                            tier,
                            candidate.fetched || candidate.standing.hits > 0,
                            clocks,
                        );
                        shard.evict(hash, at);
                        evicted += weight;
                    }
                }
                freed + evicted < BLOCK.min(victim.spare)
            },
        );
        self.shared.balance.evicted[tier as usize].add(evicted, self.shared.memory.limit());
        self.log.advance(id, reached);
        self.log.close_if_empty(id, true);
    }

    #[inline]
    fn evict(&mut self, hash: u64, at: Location) {
        let record = self.log.record(at);
        self.counters.evictions += 1;
        self.counters.evicted_nonzero += u64::from(record.expires() != Time::NEVER);
        self.counters.evicted_unfetched += u64::from(!record.fetched());
        self.counters.evicted_active += u64::from(record.hits() > 0);
        if let Some(routing) = record.routing() {
            self.route_counters[routing.route.index()].evictions += 1;
        }
        self.unlink(hash, at);
    }
}
