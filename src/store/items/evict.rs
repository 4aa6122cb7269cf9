//! Evicting from one queue. The store's cleaner chooses which.

use super::Items;
use super::log::{Location, QueueId};
use super::policy::{Candidate, Standing, Tier};
use super::record::Mark;
use crate::clock::Time;
use crate::memory::BLOCK;
use crate::store::routes::RouteId;
use crate::store::shared::Stamp;

/// A queue that has records, as the cleaner sees it.
pub struct QueueAge {
    pub id: QueueId,
    pub oldest: Stamp,
    pub weight: usize,
    /// Its owner's reserve, in all shards together.
    pub reserve: usize,
}

#[derive(Clone, Copy)]
pub struct Victim {
    pub shard: usize,
    pub queue: QueueId,
    pub oldest: Stamp,
    /// Bytes that may go without cutting into a reserve.
    pub spare: usize,
}

impl Items {
    pub fn queue_ages(&self) -> impl Iterator<Item = QueueAge> {
        self.log.queues.iter().filter_map(|queue| {
            let reserve = self.routes.get(queue.id.owner).map_or(0, |rules| rules.reserve);
            Some(QueueAge { id: queue.id, oldest: self.log.oldest(queue)?, weight: queue.weight, reserve })
        })
    }

    /// Walks the oldest records of a queue, evicting them or giving them another turn.
    pub fn evict_step(&mut self, victim: &Victim, merciful: bool, now: Time) {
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
            |items, at, hash| {
                if let Some(weight) = items.reclaim_if_lapsed(at, hash, now) {
                    freed += weight;
                    return freed < BLOCK;
                }
                let record = items.log.record(at);
                let weight = items.log.weight(record);
                let candidate = Candidate {
                    standing: Standing { tier, hits: record.hits() },
                    rewritten: record.is(Mark::Rewritten),
                    fetched: record.fetched(),
                    weight,
                    mean_weight,
                    dice: (hash as u32 ^ stamp).wrapping_mul(0x9e37_79b1).to_be_bytes()[0],
                };
                match policy.reprieve(&candidate, &mut items.allowance).filter(|_| merciful) {
                    Some(standing) => {
                        let size = record.size();
                        let queue = items.log.queue(QueueId { tier: standing.tier, ..victim.queue });
                        let to = items.log.append(queue, size, weight, items.bans.latest());
                        items.relocate(hash, at, to, weight);
                        let record = items.log.record_mut(to);
                        record.set_hits(standing.hits);
                        record.set(Mark::Rewritten, false);
                        let promoted = tier == Tier::Probation && standing.tier == Tier::Main;
                        *if promoted {
                            &mut items.tally.all.moves_to_warm
                        } else {
                            &mut items.tally.all.moves_within_lru
                        } += 1;
                    }
                    None => {
                        items.ghosts.add(
                            hash,
                            tier,
                            candidate.fetched || candidate.standing.hits > 0,
                            clocks,
                        );
                        items.evict(hash, at);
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

    /// Every record that is evicted leaves through here, while its value can still be read.
    #[inline]
    fn evict(&mut self, hash: u64, at: Location) {
        let record = self.log.record(at);
        self.tally.all.evictions += 1;
        self.tally.all.evicted_nonzero += u64::from(record.expires() != Time::NEVER);
        self.tally.all.evicted_unfetched += u64::from(!record.fetched());
        self.tally.all.evicted_active += u64::from(record.hits() > 0);
        if record.route() != RouteId::NONE {
            self.tally.route(record.route()).evictions += 1;
        }
        self.unlink(hash, at);
    }
}
