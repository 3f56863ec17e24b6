//! Finds the most frequent items of a stream in bounded memory, by the space-saving algorithm.
//!
//! The console, `headgate replay` and `headgate suggest` use it to rank clients.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Counts items of type `T`, and keeps the latest note `N` that came with each.
pub struct Ranking<T, N = ()> {
    capacity: usize,
    counts: BTreeMap<Arc<T>, Count<N>>,
    /// The same items, ordered so that the first is the one to forget.
    by_upper_bound: BTreeSet<(u64, Arc<T>)>,
    has_forgotten: bool,
}

pub struct Count<N> {
    /// How often the item was seen since it last entered the ranking.
    pub seen: u64,
    /// How often it may have been seen before that. It is the count of the item that it replaced.
    pub error: u64,
    pub note: N,
}

impl<N> Count<N> {
    fn upper_bound(&self) -> u64 {
        self.seen.saturating_add(self.error)
    }
}

impl<T: Ord, N> Ranking<T, N> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            counts: BTreeMap::new(),
            by_upper_bound: BTreeSet::new(),
            has_forgotten: false,
        }
    }

    /// Counts `item`. When the ranking is full, a new item replaces the least frequent one.
    pub fn add(&mut self, item: T, times: u64, note: N) {
        match self.counts.remove_entry(&item) {
            Some((known, count)) => {
                self.by_upper_bound
                    .remove(&(count.upper_bound(), known.clone()));
                self.insert(
                    known,
                    Count {
                        seen: count.seen.saturating_add(times),
                        error: count.error,
                        note,
                    },
                );
            }
            None => {
                let error = self.make_room();
                self.insert(
                    Arc::new(item),
                    Count {
                        seen: times,
                        error,
                        note,
                    },
                );
            }
        }
    }

    /// Halves every count, and forgets the items that reach zero.
    pub fn halve(&mut self) {
        self.by_upper_bound.clear();
        for (item, Count { seen, error, note }) in std::mem::take(&mut self.counts) {
            if seen > 1 {
                self.insert(
                    item,
                    Count {
                        seen: seen / 2,
                        error: error / 2,
                        note,
                    },
                );
            }
        }
    }

    /// The number of different items, which is unknown once one has been replaced.
    pub fn distinct(&self) -> Option<usize> {
        (!self.has_forgotten).then_some(self.counts.len())
    }

    /// The most frequent items first.
    pub fn top(&self, length: usize) -> Vec<(&T, &Count<N>)> {
        let mut items: Vec<_> = self
            .counts
            .iter()
            .map(|(item, count)| (&**item, count))
            .collect();
        items.sort_by_key(|(_, count)| Reverse(count.seen));
        items.truncate(length);
        items
    }

    fn insert(&mut self, item: Arc<T>, count: Count<N>) {
        self.by_upper_bound
            .insert((count.upper_bound(), item.clone()));
        self.counts.insert(item, count);
    }

    /// Forgets the least frequent item if the ranking is full, and returns its count.
    fn make_room(&mut self) -> u64 {
        if self.counts.len() >= self.capacity
            && let Some((upper_bound, item)) = self.by_upper_bound.pop_first()
        {
            self.counts.remove(&item);
            self.has_forgotten = true;
            return upper_bound;
        }
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heavy_clients_outlast_a_flood_of_light_ones() {
        let mut ranking = Ranking::new(8191);
        for index in 0..100_000 {
            ranking.add(format!("light {index}"), 1, ());
            if index % 100 == 0 {
                ranking.add(if index < 60_000 { "early" } else { "late" }.into(), 1, ());
            }
            assert!(ranking.counts.len() < 8192);
        }
        let top = ranking.top(2);
        let top: Vec<_> = top
            .iter()
            .map(|(name, count)| (name.as_str(), count.seen, count.error == 0))
            .collect();
        assert_eq!(top, [("early", 600, true), ("late", 400, false)]);
        assert_eq!(ranking.distinct(), None);
    }
}
