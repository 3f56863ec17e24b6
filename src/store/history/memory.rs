//! The refusal history in memory. `valkey/lua/history.lua` does the same in Valkey.

use std::collections::BTreeSet;
use std::future::ready;

use ahash::AHashMap;

use parking_lot::Mutex;

use super::{
    HistoryKey, HistoryShards, KEPT_MS, MAX_SHARD_BYTES, MAX_SHARD_CLIENTS, SHARDS, Saved,
    ShardReading, Update,
};
use crate::store::Answer;

#[derive(Default)]
pub struct MemoryHistory([Mutex<MemoryShard>; SHARDS]);

impl HistoryShards for MemoryHistory {
    fn read<'a>(&'a self, shard: usize, keys: &'a [HistoryKey]) -> Answer<'a, ShardReading> {
        Box::pin(ready(Ok(self.0[shard].lock().read(keys))))
    }

    fn highest(&self, shard: usize, count: usize) -> Answer<'_, ShardReading> {
        Box::pin(ready(Ok(self.0[shard].lock().highest(count))))
    }

    fn all(&self, shard: usize) -> Answer<'_, Vec<(HistoryKey, Saved)>> {
        Box::pin(ready(Ok(self.0[shard]
            .lock()
            .values
            .iter()
            .map(|(key, (saved, _))| (*key, saved.clone()))
            .collect())))
    }

    fn write<'a>(
        &'a self,
        shard: usize,
        updates: &'a [Update],
        dropped_at_ms: u64,
        now_ms: u64,
    ) -> Answer<'a, Vec<bool>> {
        Box::pin(ready(Ok(self.0[shard].lock().write(
            updates,
            dropped_at_ms,
            now_ms,
        ))))
    }
}

#[derive(Default)]
struct MemoryShard {
    values: AHashMap<HistoryKey, (Saved, u64)>,
    by_rank: BTreeSet<(u64, HistoryKey)>,
    bytes: usize,
    incomplete_until_ms: u64,
}

impl MemoryShard {
    pub fn read(&self, keys: &[HistoryKey]) -> ShardReading {
        let value_of = |key| self.values.get(key).map(|(saved, _)| saved.clone());
        ShardReading {
            values: keys.iter().map(value_of).collect(),
            incomplete_until_ms: self.incomplete_until_ms,
        }
    }

    pub fn highest(&self, count: usize) -> ShardReading {
        let highest = self.by_rank.iter().rev().take(count);
        self.read(&highest.map(|(_, key)| *key).collect::<Vec<_>>())
    }

    pub fn write(&mut self, updates: &[Update], dropped_at_ms: u64, now_ms: u64) -> Vec<bool> {
        self.incomplete_until_ms = self.incomplete_until_ms.max(dropped_at_ms);
        let written = updates.iter().map(|update| self.update(update)).collect();
        while let Some(&(rank, key)) = self.by_rank.first() {
            let has_expired = rank + KEPT_MS < now_ms;
            let is_full = self.values.len() > MAX_SHARD_CLIENTS || self.bytes > MAX_SHARD_BYTES;
            if !has_expired && !is_full {
                break;
            }
            if !has_expired {
                self.incomplete_until_ms = self.incomplete_until_ms.max(rank.min(now_ms));
            }
            self.remove(key);
        }
        written
    }

    fn update(&mut self, update: &Update) -> bool {
        let current = self.values.get(&update.key);
        if current.map(|(saved, _)| saved.revision())
            != update.replaces.as_ref().map(Saved::revision)
        {
            return false;
        }
        self.remove(update.key);
        self.bytes += update.value.0.len();
        self.by_rank.insert((update.rank, update.key));
        self.values
            .insert(update.key, (update.value.clone(), update.rank));
        true
    }

    fn remove(&mut self, key: HistoryKey) {
        if let Some((saved, rank)) = self.values.remove(&key) {
            self.bytes -= saved.0.len();
            self.by_rank.remove(&(rank, key));
        }
    }
}
