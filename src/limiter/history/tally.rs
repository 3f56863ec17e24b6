//! The part of the history that is on the path of calls: each worker counts refusals in a table of its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::limiter::RefusalCause;
use crate::store::history::HistoryKey;
use crate::workers::Workers;

/// How many logs the tallies may name between two calls of [`Tallies::take`]. A new tally costs far more
/// than a repeat, so this bounds what a flood of new clients costs.
pub const MAX_LOGS: usize = 2048;
/// Workers past this many share a table with another.
const TABLES: usize = 64;

/// What the refusals of one tally have in common.
pub struct Refused {
    pub domain: String,
    pub descriptor: String,
    /// The keys whose values are IDs in `descriptor`.
    pub secret_keys: BTreeSet<String>,
    pub cause: RefusalCause,
    pub limit: String,
    /// The logs that they belong in, each with the client that it is of.
    pub logs: Vec<(HistoryKey, String)>,
}

pub struct Tally {
    pub refused: Refused,
    pub first: Instant,
    pub last: Instant,
    pub count: u64,
}

pub struct Tallies {
    tables: Vec<Table>,
    logs_named: AtomicUsize,
}

/// The alignment keeps two workers' tables out of one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Table {
    tallies: Mutex<AHashMap<u64, Tally>>,
    dropped: AtomicU64,
}

impl Default for Tallies {
    fn default() -> Self {
        Self {
            tables: (0..TABLES).map(|_| Table::default()).collect(),
            logs_named: AtomicUsize::new(0),
        }
    }
}

impl Tallies {
    /// Counts a refusal. `hash` stands for all that `describe` would say, which is called only for the first.
    pub fn add(&self, hash: u64, now: Instant, describe: impl FnOnce() -> Refused) {
        let table = &self.tables[Workers::current() % TABLES];
        let mut tallies = table.tallies.lock();
        if let Some(tally) = tallies.get_mut(&hash) {
            tally.count += 1;
            tally.last = now;
        } else if self.logs_named.load(Relaxed) < MAX_LOGS {
            let refused = describe();
            self.logs_named.fetch_add(refused.logs.len(), Relaxed);
            let tally = Tally {
                refused,
                first: now,
                last: now,
                count: 1,
            };
            tallies.insert(hash, tally);
        } else {
            table.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Empties the tables. Returns their tallies, and the number of refusals that found no room.
    pub fn take(&self) -> (Vec<Tally>, u64) {
        let mut all = Vec::new();
        let mut dropped = 0;
        self.logs_named.store(0, Relaxed);
        for table in &self.tables {
            let taken = std::mem::take(&mut *table.tallies.lock());
            all.extend(taken.into_values());
            dropped += table.dropped.swap(0, Relaxed);
        }
        (all, dropped)
    }
}
