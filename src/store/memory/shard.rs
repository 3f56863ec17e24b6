//! The counters that share one lock.
//!
//! A hash table can be less than half full, so its empty places must be small. This one holds only
//! positions. The counters are beside it, in pages of one size, so growth copies none and leaves no gaps.

use ahash::RandomState;
use hashbrown::HashTable;

use super::packed::PackedCounter;
use crate::store::CounterKey;

const COUNTERS_PER_PAGE: usize = 32;

type Stored = (CounterKey, PackedCounter);

#[derive(Default)]
pub struct Shard {
    counters: Pages,
    /// Each counter's position in `counters`, by the hash of its key.
    positions: HashTable<u32>,
    hasher: RandomState,
}

impl Shard {
    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Stored> {
        self.counters.0.iter().flatten()
    }

    pub fn get_mut(&mut self, key: CounterKey) -> Option<&mut PackedCounter> {
        let has_key = |&position: &u32| self.counters.key(position) == key;
        let position = *self.positions.find(self.hasher.hash_one(key), has_key)?;
        Some(&mut self.counters.get_mut(position).1)
    }

    /// The shard must not have this key yet.
    pub fn insert(&mut self, key: CounterKey, counter: PackedCounter) {
        let position = self.len() as u32;
        self.counters.push((key, counter));
        let hash_at = |&position: &u32| self.hasher.hash_one(self.counters.key(position));
        self.positions
            .insert_unique(self.hasher.hash_one(key), position, hash_at);
    }

    /// The last counter moves to the freed position.
    pub fn remove(&mut self, key: CounterKey) -> Option<PackedCounter> {
        let has_key = |&position: &u32| self.counters.key(position) == key;
        let entry = self
            .positions
            .find_entry(self.hasher.hash_one(key), has_key);
        let (freed, _) = entry.ok()?.remove();

        let last = self.counters.pop()?;
        let last_position = self.len() as u32;
        if freed == last_position {
            return Some(last.1);
        }
        let is_last = |&position: &u32| position == last_position;
        *self
            .positions
            .find_mut(self.hasher.hash_one(last.0), is_last)? = freed;
        Some(std::mem::replace(self.counters.get_mut(freed), last).1)
    }

    /// Gives memory back if most of the table is unused.
    pub fn shrink(&mut self) {
        if self.positions.capacity() > 4 * self.len() {
            let hash_at = |&position: &u32| self.hasher.hash_one(self.counters.key(position));
            self.positions.shrink_to(2 * self.len(), hash_at);
            self.counters.0.shrink_to_fit();
        }
    }
}

/// A list in which every page but the last is full, and none is empty.
#[derive(Default)]
struct Pages(Vec<Vec<Stored>>);

impl Pages {
    fn key(&self, position: u32) -> CounterKey {
        let position = position as usize;
        self.0[position / COUNTERS_PER_PAGE][position % COUNTERS_PER_PAGE].0
    }

    fn get_mut(&mut self, position: u32) -> &mut Stored {
        let position = position as usize;
        &mut self.0[position / COUNTERS_PER_PAGE][position % COUNTERS_PER_PAGE]
    }

    fn push(&mut self, stored: Stored) {
        match self.0.last_mut() {
            Some(page) if page.len() < COUNTERS_PER_PAGE => page.push(stored),
            _ => {
                let mut page = Vec::with_capacity(COUNTERS_PER_PAGE);
                page.push(stored);
                self.0.push(page);
            }
        }
    }

    fn pop(&mut self) -> Option<Stored> {
        let last = self.0.last_mut()?.pop();
        self.0.pop_if(|page| page.is_empty());
        last
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::algorithm::{Algorithm, Counter, FixedWindow, Limit};
    use crate::store::{MeterId, Retention, Subject};
    use crate::time::SECOND;

    fn count_of(packed: &mut PackedCounter) -> u64 {
        match packed.unpack(Algorithm::FixedWindow) {
            Counter::FixedWindow(window) => window.count,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_shard_holds_what_a_map_would() {
        let limit = Limit::new(Algorithm::FixedWindow, 10, SECOND);
        let keys: Vec<_> = (0..300)
            .map(|number| CounterKey::new(Subject::from_bits(number << 64), MeterId::of(&limit)))
            .collect();
        let mut random = fastrand::Rng::with_seed(1);
        let (mut shard, mut map) = (Shard::default(), HashMap::new());
        for count in 1..20_000 {
            let key = keys[random.usize(..keys.len())];
            assert_eq!(shard.get_mut(key).map(count_of), map.get(&key).copied());
            // The shard fills and empties by turns.
            if count / 2000 % 2 == 1 || map.contains_key(&key) {
                assert_eq!(shard.remove(key).as_mut().map(count_of), map.remove(&key));
                shard.shrink();
            } else {
                let window = Counter::FixedWindow(FixedWindow::new(SECOND, count));
                shard.insert(
                    key,
                    PackedCounter::pack(window, &limit, Retention::Ordinary, 0).unwrap(),
                );
                map.insert(key, count);
            }
            assert_eq!(shard.iter().count(), map.len());
            assert_eq!(
                shard.counters.0.len(),
                map.len().div_ceil(COUNTERS_PER_PAGE)
            );
        }
    }
}
