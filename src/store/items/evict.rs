//! Evicting from one queue. The store's cleaner chooses which.

use super::Items;
use super::log::{Location, QueueId};
use super::policy::{Candidate, Epoch, Policy, Standing, Terms, Tier};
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
        let (policy, tier) = (self.policy(), victim.queue.tier);
        if policy.counts_reads() {
            self.ghosts.fit(self.index.len(), self.weight());
        }
        let worths = self.shared.sample.lock().worths();
        let price = *self.shared.price.lock();
        let terms = Terms { worths: &worths, price, mean_weight: self.mean_weight().max(1) as f32 };
        let (epoch, clock) = (Epoch::of(self.shared.stamp()), self.shared.evicted.read());
        let (mut freed, mut kept, mut evicted) = (0, 0, 0);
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
                let stored = Standing { tier, hits: record.hits() };
                let (standing, is_owed) = match record.is(Mark::Rewritten) {
                    true => policy.rewritten(stored, record.fetched(), epoch),
                    false => (stored, false),
                };
                let dice = (hash as u32 ^ stamp).wrapping_mul(0x9e37_79b1).to_be_bytes()[0];
                // Keeping a promise clears the mark, so it cannot go on for ever.
                let reprieve = policy
                    .reprieve(&Candidate { standing, is_owed, weight, dice }, &terms)
                    .filter(|next| merciful || next.tier == Tier::Promised);
                let size = record.size();
                items.note_verdict(hash, standing, reprieve);
                match reprieve {
                    Some(standing) => {
                        let queue = items.log.queue(QueueId { tier: standing.tier, ..victim.queue });
                        let to = items.log.append(queue, size, weight, items.bans.latest());
                        items.relocate(hash, at, to, weight);
                        let record = items.log.record_mut(to);
                        record.set_hits(standing.hits);
                        record.set(Mark::Rewritten, false);
                        kept += if tier == Tier::Main && !is_owed { weight } else { 0 };
                        let promoted = tier != Tier::Main && standing.tier == Tier::Main;
                        *if promoted {
                            &mut items.tally.all.moves_to_warm
                        } else {
                            &mut items.tally.all.moves_within_lru
                        } += 1;
                    }
                    None => {
                        items.ghosts.add(hash, standing.aged(), clock);
                        items.evict(hash, at);
                        evicted += weight;
                    }
                }
                freed + evicted < BLOCK.min(victim.spare)
            },
        );
        self.shared.evicted.add(evicted, self.shared.memory.limit());
        if policy == Policy::Lru {
            self.shared.price.lock().follow(kept, evicted, self.shared.memory.limit(), &worths);
        }
        self.log.advance(id, reached);
        self.log.close_if_empty(id, true);
    }

    /// Every record that is evicted leaves through here, while its value can still be read.
    #[inline(always)]
    fn evict(&mut self, hash: u64, at: Location) {
        let record = self.log.record(at);
        self.tally.all.evictions += 1;
        self.tally.all.evicted_nonzero += u64::from(record.expires() != Time::NEVER);
        self.tally.all.evicted_unfetched += u64::from(!record.fetched());
        self.tally.all.evicted_active += u64::from(record.fetched() && record.hits() > 0);
        if record.route() != RouteId::NONE {
            self.tally.route(record.route()).evictions += 1;
        }
        self.unlink(hash, at);
    }
}
