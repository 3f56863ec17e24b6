//! Counters in this process's memory.

mod eviction;
mod packed;
mod priority;
#[cfg(feature = "sqlite")]
mod saving;
mod shard;
mod tables;

use std::future::ready;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use self::packed::PackedCounter;
use self::shard::Shard;
pub use self::tables::MemoryTables;
use super::check::{Check, Readings};
use super::evaluate::{OpenCounter, evaluate};
use super::{Answer, CounterKey, Counters, Health, Swap, Swapped};
use crate::algorithm::Counter;
use crate::clock::Clock;
use crate::memory_limit::{BYTES_PER_COUNTER, MemoryLimit};
use crate::policy::FailurePolicy;
use crate::telemetry::Throttle;

/// A shard is grown, swept and searched under its lock, so shards are kept this small.
const COUNTERS_PER_SHARD: usize = 2048;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

type Few<T> = SmallVec<[T; 4]>;

/// How much the memory store may hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub counters: NonZeroUsize,
    /// Beyond this many bytes of sliding logs, long logs keep coarser times. Logs may also use the memory
    /// of the counters that do not exist.
    pub log_bytes: usize,
}

impl From<MemoryLimit> for Capacity {
    fn from(memory: MemoryLimit) -> Self {
        Self {
            counters: memory.counters(),
            log_bytes: memory.log_bytes(),
        }
    }
}

impl Default for Capacity {
    fn default() -> Self {
        MemoryLimit::DEFAULT.into()
    }
}

pub struct Memory {
    /// Their number is a power of two.
    shards: Box<[Mutex<Shard>]>,
    /// It chooses the shard. Its key is secret, so callers cannot crowd one shard.
    hasher: ahash::RandomState,
    len: AtomicUsize,
    /// Shards take turns, so that none loses live counters twice while another keeps expired ones.
    next_to_prune: AtomicUsize,
    /// The bytes that sliding logs and reservations hold outside the shards.
    log_bytes: AtomicUsize,
    /// Spaces out the warnings that a quota, a lockout or a reservation was evicted.
    losses: Throttle,
    capacity: Capacity,
    evicted: prometheus::IntCounter,
    clock: Clock,
}

/// Where one of a call's counters is.
struct Location<'a> {
    /// The first check that names the counter.
    check: &'a Check,
    /// The position of the shard's lock among those that the call holds.
    lock: usize,
}

impl Memory {
    /// On the system's clock, a thread sweeps the counters for as long as they exist.
    pub fn start(capacity: Capacity, clock: Clock, evicted: prometheus::IntCounter) -> Arc<Self> {
        let shards = (capacity.counters.get() / COUNTERS_PER_SHARD)
            .clamp(2, 1 << 16)
            .next_power_of_two();
        let memory = Arc::new(Self {
            shards: (0..shards).map(|_| Mutex::default()).collect(),
            hasher: ahash::RandomState::new(),
            len: AtomicUsize::new(0),
            next_to_prune: AtomicUsize::new(0),
            log_bytes: AtomicUsize::new(0),
            losses: Throttle::new(Duration::from_secs(10)),
            capacity,
            evicted,
            clock,
        });
        if let Clock::System = memory.clock {
            let weak = Arc::downgrade(&memory);
            std::thread::spawn(move || {
                while let Some(memory) = weak.upgrade() {
                    memory.drop_expired();
                    drop(memory);
                    std::thread::sleep(SWEEP_INTERVAL);
                }
            });
        }
        memory
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn log_bytes(&self) -> usize {
        self.log_bytes.load(Relaxed)
    }

    pub fn max_counters(&self) -> usize {
        self.capacity.counters.get()
    }

    /// Checks and charges a call as one step, under the locks of all the shards that it touches.
    pub fn count(&self, checks: &[impl AsRef<Check>]) -> Readings {
        // Sorting brings the repeats of a counter together, and makes all calls lock shards in one
        // order, so that they cannot deadlock.
        let mut order = Few::with_capacity(checks.len());
        for (position, check) in checks.iter().enumerate() {
            let key = &check.as_ref().key;
            order.push((self.shard_of(*key), key.bytes(), position));
        }
        order.sort_unstable();

        let mut locks = Few::new();
        let mut locations = Few::new();
        let mut counter_of = Few::from_elem(0, checks.len());
        for same_shard in order.chunk_by(|one, other| one.0 == other.0) {
            locks.push(self.shards[same_shard[0].0].lock());
            for same_counter in same_shard.chunk_by(|one, other| one.1 == other.1) {
                for &(_, _, position) in same_counter {
                    counter_of[position] = locations.len();
                }
                let (_, _, first) = same_counter[0];
                locations.push(Location {
                    check: checks[first].as_ref(),
                    lock: locks.len() - 1,
                });
            }
        }

        // The clock is read under the locks, so that no counter sees time run backwards between threads.
        let now = self.clock.now();
        let logs_are_large = self.log_bytes() > self.capacity.log_bytes;
        let mut log_bytes_before = 0;
        let mut counters = Few::new();
        for Location { check, lock } in &locations {
            let mut counter = match locks[*lock].get_mut(check.key) {
                Some(packed) => {
                    log_bytes_before += packed.log_bytes();
                    packed.unpack(check.limit.algorithm)
                }
                None => Counter::unspent(check.limit.algorithm),
            };
            if let Counter::SlidingLog(log) = &mut counter {
                log.set_coarse(logs_are_large);
            }
            counter.meter().advance(&check.limit, now);
            counters.push(OpenCounter::new(counter, &check.limit, now));
        }
        let readings = evaluate(checks, |position| counter_of[position], &mut counters, now);

        let mut grown = Few::new();
        let mut log_bytes_after = 0;
        for (Location { check, lock }, open) in locations.into_iter().zip(counters) {
            let shard = &mut locks[lock];
            let Some(changed_by) = open.changed_by else {
                if let Some(packed) = shard.get_mut(check.key) {
                    packed.restore(open.counter, open.was_over.then_some(&check.limit), now);
                    log_bytes_after += packed.log_bytes();
                }
                continue;
            };

            let packed =
                PackedCounter::pack(open.counter, &changed_by.limit, changed_by.retention, now);
            log_bytes_after += packed.as_ref().map_or(0, PackedCounter::log_bytes);
            match (packed, shard.get_mut(check.key)) {
                (Some(packed), Some(stored)) => *stored = packed,
                (Some(packed), None) => {
                    shard.insert(check.key, packed.into_newcomer());
                    self.len.fetch_add(1, Relaxed);
                    grown.push(check.key);
                }
                (None, Some(_)) => {
                    shard.remove(check.key);
                    self.len.fetch_sub(1, Relaxed);
                }
                (None, None) => {}
            }
        }
        if log_bytes_after != log_bytes_before {
            self.log_bytes
                .fetch_add(log_bytes_after.wrapping_sub(log_bytes_before), Relaxed);
        }
        drop(locks);
        if log_bytes_after > log_bytes_before {
            grown.push(checks[0].as_ref().key);
        }
        for newcomer in grown {
            self.make_room(newcomer, now);
        }
        readings
    }

    /// The checks are applied just after the swap and not under its lock, since nothing can fail in between.
    pub fn swap_value(&self, swap: &Swap, checks: &[Check]) -> Swapped {
        let now = self.clock.now();
        let mut shard = self.shards[self.shard_of(swap.key)].lock();
        let stored = shard
            .get_mut(swap.key)
            .map(|packed| packed.value(now))
            .unwrap_or_default();
        if stored != swap.expected {
            return Swapped::Conflict(stored);
        }
        if stored != swap.new {
            if let Some(old) = shard.remove(swap.key) {
                self.len.fetch_sub(1, Relaxed);
                self.log_bytes.fetch_sub(old.log_bytes(), Relaxed);
            }
            let packed = PackedCounter::of_value(swap);
            self.len.fetch_add(1, Relaxed);
            self.log_bytes.fetch_add(packed.log_bytes(), Relaxed);
            shard.insert(swap.key, packed);
        }
        drop(shard);
        self.make_room(swap.key, now);
        Swapped::Done(self.count(checks))
    }

    fn is_over_capacity(&self) -> bool {
        let Some(unused) = self.max_counters().checked_sub(self.len()) else {
            return true;
        };
        self.log_bytes()
            > unused
                .saturating_mul(BYTES_PER_COUNTER)
                .saturating_add(2 * self.capacity.log_bytes)
    }

    fn shard_of(&self, key: CounterKey) -> usize {
        self.hasher.hash_one(key) as usize & (self.shards.len() - 1)
    }
}

impl Counters for Arc<Memory> {
    fn apply(
        &self,
        checks: &[&Check],
        _: FailurePolicy,
        _: Option<Instant>,
    ) -> Answer<'_, Readings> {
        Box::pin(ready(Ok(self.count(checks))))
    }

    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped> {
        Box::pin(ready(Ok(self.swap_value(&swap, &checks))))
    }

    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64> {
        Box::pin(ready(Ok(self
            .count(&checks)
            .iter()
            .map(|reading| reading.before)
            .max()
            .unwrap_or(0))))
    }

    fn health(&self) -> Health {
        Health {
            kind: "memory",
            counters: self.len(),
            max_counters: self.max_counters(),
            primaries: Vec::new(),
            error: None,
        }
    }

    fn sweep(&self) {
        self.drop_expired();
    }
}
