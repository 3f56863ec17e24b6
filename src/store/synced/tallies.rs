//! What this replica has allowed on each counter with `sync`, and when it is to be sent.

use std::collections::{BTreeSet, VecDeque};

use ahash::AHashMap;

use crate::store::{Action, Charge, Check, CounterKey, Reading};
use crate::time::{Micros, SECOND};

/// The counter of a client that is spent is read this often, to learn of a reset or a refund.
const SPENT_INTERVAL: Micros = SECOND;
/// A tick sends at most this many sums, and reads at most this many counters of spent clients.
const MAX_SUMS_A_TICK: usize = 2000;
const MAX_SPENT_A_TICK: usize = 20;

#[derive(Default)]
pub struct Tallies {
    pub by_key: AHashMap<CounterKey, Tally>,
    /// The tallies that have been used since they were sent, and those of spent clients, by when each is due.
    pub due: BTreeSet<(Micros, CounterKey)>,
    pub spent: VecDeque<(Micros, CounterKey)>,
    pub exchanges: u64,
}

/// What this replica has allowed on one counter, in the window that it is in.
pub struct Tally {
    pub check: Check,
    pub window_end: Micros,
    /// The time of its last change.
    pub at: Micros,
    pub allowed: i64,
    /// The part of `allowed` that has been sent.
    pub sent: i64,
    pub is_due: bool,
    pub is_watched: bool,
    /// The last call was refused, or left no room for another like it.
    pub is_spent: bool,
    pub in_flight: u32,
    /// The number of the last exchange whose answer was taken in. An earlier one has an older count.
    pub answered: u64,
}

/// A sum on its way to the store.
pub struct Exchange {
    pub number: u64,
    pub check: Check,
    pub sum: i64,
    pub window_end: Micros,
    pub allowed: i64,
}

impl Tallies {
    /// Returns whether there was room for a tally.
    pub fn note(&mut self, check: &Check, reading: &Reading, max_tallies: usize) -> bool {
        if self.by_key.len() >= max_tallies && !self.by_key.contains_key(&check.key) {
            return false;
        }
        let window_end = reading.at + reading.reset;
        let tally = self.by_key.entry(check.key).or_insert_with(|| Tally {
            check: check.clone(),
            window_end,
            at: 0,
            allowed: 0,
            sent: 0,
            is_due: false,
            is_watched: false,
            is_spent: false,
            in_flight: 0,
            answered: 0,
        });
        // A window that has only been given another end keeps its sum.
        if window_end != tally.window_end && reading.before == 0 {
            (tally.allowed, tally.sent) = (0, 0);
        }
        if tally.check.limit != check.limit {
            tally.check = check.clone();
        }
        tally.allowed += match check.action {
            // Another replica may have allowed the hits that are given back, so this one's count may lack them.
            Action::Refund => -(check.hits as i64),
            Action::Undo { taken_at }
                if reading
                    .window_before()
                    .holds(&check.limit, reading.at, taken_at) =>
            {
                -(check.hits as i64)
            }
            _ => reading.after as i64 - reading.before as i64,
        };
        (tally.window_end, tally.at, tally.is_spent, tally.check.hits) =
            (window_end, reading.at, reading.wait > 0, check.hits);
        if !std::mem::replace(&mut tally.is_due, true) {
            self.due.insert((next_turn(check, reading.at), check.key));
        }
        true
    }

    /// After an exchange, a tally is sent again, or watched, or dropped.
    pub fn schedule(&mut self, key: CounterKey, now: Micros) {
        let Some(tally) = self.by_key.get_mut(&key).filter(|tally| !tally.is_due) else {
            return;
        };
        let is_running = now < tally.window_end;
        if is_running && tally.allowed != tally.sent {
            tally.is_due = true;
            self.due.insert((next_turn(&tally.check, now), key));
        } else if is_running && tally.is_spent && !tally.is_watched {
            tally.is_watched = true;
            self.spent.push_back((now + SPENT_INTERVAL, key));
        } else if tally.in_flight == 0 && !tally.is_watched {
            self.by_key.remove(&key);
        }
    }

    pub fn take_due(&mut self, due_by: Micros, now: Micros, is_away: bool) -> Vec<Exchange> {
        let mut keys = Vec::new();
        if is_away {
            // One read at a time finds out whether the store is back.
            let first = self
                .due
                .first()
                .map(|(_, key)| key)
                .or(self.spent.front().map(|(_, key)| key));
            keys.extend(first.filter(|key| {
                self.by_key
                    .get(key)
                    .is_some_and(|tally| tally.in_flight == 0)
            }));
        } else {
            while keys.len() < MAX_SPENT_A_TICK
                && let Some((_, key)) = self.spent.pop_front_if(|(due, _)| *due <= now)
            {
                self.by_key
                    .entry(key)
                    .and_modify(|tally| tally.is_watched = false);
                keys.push(key);
            }
            while keys.len() < MAX_SUMS_A_TICK
                && let Some(&(due, key)) = self.due.first()
                && due <= due_by
            {
                self.due.pop_first();
                self.by_key
                    .entry(key)
                    .and_modify(|tally| tally.is_due = false);
                keys.push(key);
            }
        }
        let exchange = |key| {
            let tally = self.by_key.get_mut(&key)?;
            let sum = if is_away {
                0
            } else {
                tally.allowed - tally.sent
            };
            let taken_at = tally.at;
            let action = match sum {
                0 => Action::Take(Charge::Never),
                1.. => Action::Add { taken_at },
                _ => Action::Undo { taken_at },
            };
            (tally.sent, tally.in_flight, self.exchanges) =
                (tally.sent + sum, tally.in_flight + 1, self.exchanges + 1);
            let check = tally
                .check
                .then(action, sum.unsigned_abs().min(crate::algorithm::MAX_COUNT));
            Some(Exchange {
                number: self.exchanges,
                check,
                sum,
                window_end: tally.window_end,
                allowed: tally.sent,
            })
        };
        keys.into_iter().filter_map(exchange).collect()
    }
}

/// All the counters with one interval go together, so that they share a batch.
fn next_turn(check: &Check, now: Micros) -> Micros {
    (now + 1).next_multiple_of(check.limit.sync.unwrap_or(SECOND))
}
