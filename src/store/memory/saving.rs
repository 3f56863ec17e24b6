//! Counters and reservations in the form that a data file keeps them in.

use std::sync::atomic::Ordering::Relaxed;

use prost::Message;

use super::Memory;
use super::packed::PackedCounter;
use super::priority::Priority;
use crate::algorithm::{
    Algorithm, Counter, FixedWindow, Share, SlidingLog, SlidingWindow, Slots, TokenBucket,
};
use crate::store::CounterKey;

/// Its protobuf encoding is the stored form.
#[derive(Message)]
struct Saved {
    /// The number of a counter's algorithm, or 0 for what a swap wrote.
    #[prost(uint32, tag = "1")]
    algorithm: u32,
    /// In seconds since the epoch.
    #[prost(uint32, tag = "2")]
    expires: u32,
    #[prost(uint32, tag = "3")]
    priority: u32,
    /// A counter's fields, in the order of [`numbers_of`].
    #[prost(uint64, repeated, tag = "4")]
    numbers: Vec<u64>,
    #[prost(bytes, tag = "5")]
    value: Vec<u8>,
}

impl Memory {
    pub fn contains(&self, key: CounterKey) -> bool {
        self.shards[self.shard_of(key)]
            .lock()
            .get_mut(key)
            .is_some()
    }

    /// The stored form of a counter of this algorithm, or without one of a swap's value. It is empty if there is none.
    pub fn save(&self, key: CounterKey, algorithm: Option<Algorithm>) -> Vec<u8> {
        let mut shard = self.shards[self.shard_of(key)].lock();
        let Some(packed) = shard.get_mut(key) else {
            return Vec::new();
        };
        let (&mut expires, &mut Priority(priority)) = packed.expiry_and_priority();
        let mut saved = Saved {
            expires,
            priority: priority.into(),
            ..Saved::default()
        };
        match algorithm {
            Some(algorithm) => {
                let counter = packed.unpack(algorithm);
                (saved.algorithm, saved.numbers) = (algorithm as u32, numbers_of(&counter));
                packed.restore(counter, None, 0);
            }
            None => saved.value = packed.value(0).into(),
        }
        saved.encode_to_vec()
    }

    /// Takes in what [`Memory::save`] gave, unless the key is in use already. It is `None` if that is damaged.
    pub fn load(&self, key: CounterKey, stored: &[u8]) -> Option<()> {
        let saved = Saved::decode(stored).ok()?;
        let (expires, priority) = (saved.expires, Priority(saved.priority.try_into().ok()?));
        let packed = match saved.algorithm {
            0 => PackedCounter::Value {
                expires,
                priority,
                value: saved.value.into(),
            },
            number => PackedCounter::of_counter(
                counter_of(Algorithm::numbered(number)?, &saved.numbers)?,
                expires,
                priority,
            ),
        };
        let (now, mut shard) = (self.clock.now(), self.shards[self.shard_of(key)].lock());
        if !packed.priority(now).is_expired() && shard.get_mut(key).is_none() {
            self.len.fetch_add(1, Relaxed);
            self.log_bytes.fetch_add(packed.log_bytes(), Relaxed);
            shard.insert(key, packed);
            drop(shard);
            self.make_room(key, now);
        }
        Some(())
    }
}

fn numbers_of(counter: &Counter) -> Vec<u64> {
    match counter {
        Counter::FixedWindow(window) => vec![
            window.end,
            window.count,
            window.from_credit,
            window.credit_spent,
        ],
        Counter::SlidingWindow(window) => vec![window.start, window.current, window.previous],
        Counter::TokenBucket(bucket) => vec![bucket.at, bucket.spent, bucket.progress],
        Counter::Share(share) => vec![share.at, share.recent_use],
        Counter::SlidingLog(log) => log.entries().flat_map(<[u64; 2]>::from).collect(),
        Counter::InFlight(slots) => slots.deadlines().flat_map(<[u64; 2]>::from).collect(),
    }
}

fn counter_of(algorithm: Algorithm, numbers: &[u64]) -> Option<Counter> {
    let pairs = numbers
        .as_chunks()
        .0
        .iter()
        .map(|&[time, amount]| (time, amount));
    Some(match (algorithm, numbers) {
        (Algorithm::FixedWindow, &[end, count, from_credit, credit_spent]) => {
            Counter::FixedWindow(FixedWindow {
                end,
                count,
                from_credit,
                credit_spent,
            })
        }
        (Algorithm::SlidingWindow, &[start, current, previous]) => {
            Counter::SlidingWindow(SlidingWindow {
                start,
                current,
                previous,
            })
        }
        (Algorithm::TokenBucket, &[at, spent, progress]) => Counter::TokenBucket(TokenBucket {
            at,
            spent,
            progress,
        }),
        (Algorithm::Share, &[at, recent_use]) => Counter::Share(Share::new(at, recent_use)),
        (Algorithm::SlidingLog, _) => Counter::SlidingLog(Box::new(SlidingLog::of_entries(pairs))),
        (Algorithm::InFlight, _) => {
            let mut slots = Box::<Slots>::default();
            pairs.for_each(|(deadline, taken)| slots.add(deadline, taken));
            Counter::InFlight(slots)
        }
        _ => return None,
    })
}
