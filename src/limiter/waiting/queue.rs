//! The queues of waiting calls, one for each counter.
//!
//! Each answer from the store says how much room a counter has and when it will have more. The first
//! call that is not yet asking goes as soon as that predicts room for it and for those that are. So many
//! can ask at once, and a queue drains at the limit's pace however far away the store is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::algorithm::{Limit, Room};
use crate::limiter::{Decision, LimitStatus};
use crate::store::{Check, CounterKey, Reading};

const MAX_WAITERS: usize = 10_000;
/// Waiters that hold more than this share half of the memory for waiting, so that small ones keep the rest.
const LARGE_WAITER: usize = 32 << 10;
/// A refused attempt is not repeated sooner than this.
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// A queue asks at least this often, since a refund, a reset or new rules may have made room.
const MAX_PAUSE: Duration = Duration::from_secs(5);

pub struct Queues {
    all: Mutex<AllQueues>,
    max_bytes: usize,
}

#[derive(Default)]
struct AllQueues {
    by_counter: AHashMap<CounterKey, Queue>,
    waiters: usize,
    bytes: usize,
    bytes_of_large: usize,
    next_number: u64,
}

struct Queue {
    /// The hits of each call that is not asking the store, and the way to wake it, in order of arrival.
    sleeping: BTreeMap<u64, (u64, Arc<Notify>)>,
    /// The number of calls that are asking the store, and their hits.
    asking: usize,
    asking_hits: u64,
    /// The hits of all its calls.
    hits: u64,
    latest: Observation,
}

/// What the store last said of a counter.
struct Observation {
    limit: Limit,
    room: Room,
    /// When it was asked. The next attempt takes as long to get there, so the time counts from here.
    asked: Instant,
}

/// A place in a queue, which is given up when this is dropped.
pub struct Ticket<'a> {
    queues: &'a Queues,
    key: CounterKey,
    number: u64,
    hits: u64,
    bytes: usize,
    wake: Arc<Notify>,
}

impl Queues {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            all: Mutex::default(),
            max_bytes,
        }
    }

    pub fn len(&self) -> usize {
        self.all.lock().waiters
    }

    /// Whether the next call to ask about this counter costs at most `hits`.
    pub fn has_waiter_within(&self, key: CounterKey, hits: u64) -> bool {
        let all = self.all.lock();
        let next = all
            .by_counter
            .get(&key)
            .and_then(|queue| queue.sleeping.first_key_value());
        next.is_some_and(|(_, (next_hits, _))| *next_hits <= hits)
    }

    /// The refusal that a call gets if the calls that wait for one of its counters leave it no room.
    pub fn refuse_behind_queue(&self, decision: &Decision, key: CounterKey) -> Option<Decision> {
        let hits_ahead = self.all.lock().by_counter.get(&key)?.hits;
        let status = decision.limit_with_key(key)?;
        let (reading, check) = (&status.reading, &status.matched.check);
        let limit = Limit {
            capacity: reading.capacity,
            ..check.limit.clone()
        };
        let wait = limit.least_wait(reading.after, reading.reset, hits_ahead + check.hits)?;
        Some(decision.refused_by(
            key,
            if reading.over {
                wait.max(reading.reset)
            } else {
                wait
            },
        ))
    }

    /// Takes in a reading that a call from outside the queue got.
    pub fn note_room(&self, check: &Check, reading: &Reading) {
        let mut all = self.all.lock();
        if let Some(queue) = all.by_counter.get_mut(&check.key) {
            queue.latest = Observation::of_reading(check, reading, Instant::now());
            queue.wake_next();
        }
    }

    /// Joins the queue of the limit that refused a call which holds `bytes`, unless too much is waiting.
    pub fn join(&self, status: &LimitStatus, asked: Instant, bytes: usize) -> Option<Ticket<'_>> {
        let mut all = self.all.lock();
        let large_bytes = if bytes > LARGE_WAITER { bytes } else { 0 };
        let has_room = all.bytes + bytes <= self.max_bytes
            && all.bytes_of_large + large_bytes <= self.max_bytes / 2;
        if all.waiters >= MAX_WAITERS || !has_room {
            return None;
        }
        all.waiters += 1;
        all.bytes += bytes;
        all.bytes_of_large += large_bytes;
        all.next_number += 1;

        let check = &status.matched.check;
        let ticket = Ticket {
            queues: self,
            key: check.key,
            number: all.next_number,
            hits: check.hits,
            bytes,
            wake: Arc::default(),
        };
        let queue = all.by_counter.entry(check.key).or_insert_with(|| Queue {
            sleeping: BTreeMap::new(),
            asking: 0,
            asking_hits: 0,
            hits: 0,
            latest: Observation::of(status, asked),
        });
        queue
            .sleeping
            .insert(ticket.number, (ticket.hits, ticket.wake.clone()));
        queue.hits += ticket.hits;
        Some(ticket)
    }
}

impl Observation {
    fn of(status: &LimitStatus, asked: Instant) -> Self {
        let mut observation = Self::of_reading(&status.matched.check, &status.reading, asked);
        if status.is_locked {
            observation.room.used = observation.room.used.max(status.reading.ceiling);
        }
        observation
    }

    fn of_reading(check: &Check, reading: &Reading, asked: Instant) -> Self {
        Self {
            limit: Limit {
                capacity: reading.capacity,
                ..check.limit.clone()
            },
            room: Room {
                used: reading.after,
                reset: reading.reset,
                refused_hits: reading.over.then_some(check.hits),
            },
            asked,
        }
    }
}

impl Queue {
    /// When the next call may ask, if that can be known before those that are asking have their answers.
    fn next_turn(&self, hits: u64) -> Option<Instant> {
        let Observation { limit, room, asked } = &self.latest;
        let wait = limit
            .expected_wait(*room, self.asking_hits + hits)
            .map(Duration::from_micros);
        let min_pause = if room.refused_hits.is_some() {
            MIN_PAUSE
        } else {
            Duration::ZERO
        };
        if self.asking > 0 {
            return wait
                .filter(|wait| *wait <= MAX_PAUSE)
                .map(|wait| *asked + wait.max(min_pause));
        }
        Some(*asked + wait.unwrap_or_default().clamp(min_pause, MAX_PAUSE))
    }

    fn wake_next(&self) {
        if let Some((_, (_, wake))) = self.sleeping.first_key_value() {
            wake.notify_one();
        }
    }
}

impl Ticket<'_> {
    pub fn key(&self) -> CounterKey {
        self.key
    }

    /// Waits until this call should ask the store.
    pub async fn wait_for_turn(&self) {
        loop {
            match self.try_begin_turn() {
                Ok(()) => return,
                Err(None) => self.wake.notified().await,
                Err(Some(due)) => tokio::select! {
                    () = self.wake.notified() => {}
                    () = sleep_until(due) => {}
                },
            }
        }
    }

    /// Tells the queue what the store said, and puts this call back in its place.
    pub fn end_turn(&self, decision: &Decision, asked: Instant) {
        let mut all = self.queues.all.lock();
        let Some(queue) = all.by_counter.get_mut(&self.key) else {
            return;
        };
        if queue
            .sleeping
            .insert(self.number, (self.hits, self.wake.clone()))
            .is_none()
        {
            queue.asking -= 1;
            queue.asking_hits -= self.hits;
        }
        match decision.limit_with_key(self.key) {
            Some(status) if asked >= queue.latest.asked => {
                queue.latest = Observation::of(status, asked)
            }
            Some(_) => {}
            // The limit is gone, or the failure policy let it pass, so the others need not wait either.
            None => {
                queue.latest.room = Room {
                    used: 0,
                    reset: 0,
                    refused_hits: None,
                }
            }
        }
        queue.wake_next();
    }

    /// The error is the time to try again, if there is one short of being woken.
    fn try_begin_turn(&self) -> Result<(), Option<Instant>> {
        let mut all = self.queues.all.lock();
        let queue = all.by_counter.get_mut(&self.key).ok_or(None)?;
        if queue
            .sleeping
            .first_key_value()
            .is_none_or(|(first, _)| *first != self.number)
        {
            return Err(None);
        }
        let due = queue.next_turn(self.hits).ok_or(None)?;
        if due > Instant::now() {
            return Err(Some(due));
        }
        queue.sleeping.remove(&self.number);
        queue.asking += 1;
        queue.asking_hits += self.hits;
        queue.wake_next();
        Ok(())
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut all = self.queues.all.lock();
        all.waiters -= 1;
        all.bytes -= self.bytes;
        if self.bytes > LARGE_WAITER {
            all.bytes_of_large -= self.bytes;
        }
        let Some(queue) = all.by_counter.get_mut(&self.key) else {
            return;
        };
        queue.hits -= self.hits;
        if queue.sleeping.remove(&self.number).is_none() {
            queue.asking -= 1;
            queue.asking_hits -= self.hits;
        }
        queue.wake_next();
        if queue.sleeping.is_empty() && queue.asking == 0 {
            all.by_counter.remove(&self.key);
        }
    }
}
