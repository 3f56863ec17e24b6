//! Drops expired counters, and live ones when there are too many.

use std::sync::atomic::Ordering::Relaxed;

use super::Memory;
use super::priority::{Class, Priority};
use crate::store::CounterKey;
use crate::time::Micros;

/// Eviction frees one in this many of a shard's counters at once, because each eviction scans the whole shard.
const EVICTED_SHARE: usize = 32;

/// Which of a shard's counters to drop.
#[derive(Clone, Copy)]
enum Pruning {
    Expired,
    /// The newcomer that caused the eviction stays, or it would never be limited.
    ExpiredOrLeastSpent {
        newcomer: CounterKey,
    },
}

impl Memory {
    /// Drops expired counters, a shard at a time.
    pub(super) fn drop_expired(&self) {
        let now = self.clock.now();
        for shard in 0..self.shards.len() {
            self.prune(shard, now, Pruning::Expired);
        }
    }

    /// Gets back under the cap. Keys are spread evenly, so one shard is a fair sample of them all.
    pub(super) fn make_room(&self, newcomer: CounterKey, now: Micros) {
        let shards = self.shards.len();
        for _ in 0..shards {
            if !self.is_over_capacity() {
                break;
            }
            let shard = self.next_to_prune.fetch_add(1, Relaxed) % shards;
            self.prune(shard, now, Pruning::ExpiredOrLeastSpent { newcomer });
        }
    }

    fn prune(&self, shard: usize, now: Micros, pruning: Pruning) {
        let mut shard = self.shards[shard].lock();
        let candidates = shard
            .iter()
            .map(|(key, packed)| (packed.priority(now), *key));
        let victims = match pruning {
            Pruning::Expired => candidates
                .filter(|(priority, _)| priority.is_expired())
                .collect(),
            Pruning::ExpiredOrLeastSpent { newcomer } => {
                let candidates = candidates.filter(|(_, key)| *key != newcomer).collect();
                lowest_priorities(candidates, shard.len().div_ceil(EVICTED_SHARE))
            }
        };
        for &(_, key) in &victims {
            if let Some(packed) = shard.remove(key) {
                self.log_bytes.fetch_sub(packed.log_bytes(), Relaxed);
            }
        }
        shard.shrink();
        self.len.fetch_sub(victims.len(), Relaxed);
        let live = victims
            .iter()
            .filter(|(priority, _)| !priority.is_expired())
            .count();
        self.evicted.inc_by(live as u64);
        if victims.iter().any(|(priority, _)| priority.is_lasting())
            && let Some(more) = self.losses.admit()
        {
            tracing::warn!(
                more,
                "memory is full, so a quota's count, a lockout or an open reservation was dropped. Raise --max-counters or --max-memory"
            );
        }
    }
}

/// Chooses every expired counter, and then those of lowest priority until there are `wanted`.
fn lowest_priorities(
    mut candidates: Vec<(Priority, CounterKey)>,
    wanted: usize,
) -> Vec<(Priority, CounterKey)> {
    let expired = candidates
        .iter()
        .filter(|(priority, _)| priority.is_expired())
        .count();
    let count = wanted.max(expired);
    if count < candidates.len() {
        // A class is touched only once those below it are gone. Evicting a refused client would let it in
        // again, so such counters go one at a time.
        let classes = candidates.iter().map(|(priority, _)| priority.class());
        let lowest = classes.clone().min().unwrap_or(Class::Unrefused);
        let count = match lowest {
            Class::Unrefused | Class::Quota => {
                count.min(classes.filter(|class| *class == lowest).count())
            }
            Class::Refused | Class::Spent => 1,
        };
        candidates.select_nth_unstable_by_key(count, |(priority, _)| *priority);
        candidates.truncate(count);
    }
    candidates
}
