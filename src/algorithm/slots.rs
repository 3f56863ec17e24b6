//! The slots of one client's calls in flight. A slot is held until it is given back, or until its deadline.

use std::collections::BTreeMap;

use super::{Limit, Meter};
use crate::time::{Micros, SECOND};

/// The most slots that one client can hold.
pub const MAX_IN_FLIGHT: u64 = 100_000;
/// Nobody knows when a slot will be freed, so a refused call is told to retry after this long.
pub const RETRY_FOR_A_SLOT: Micros = SECOND;
/// A deadline is rounded up to one of this many steps of the timeout, so that a client has few deadlines.
const STEPS: u64 = 128;

#[derive(Clone, Debug, Default)]
pub struct Slots {
    /// For each deadline, the slots that are freed then.
    by_deadline: BTreeMap<Micros, u64>,
    taken: u64,
    /// The slots that have passed their deadline since the counter was last changed.
    pub timed_out: u64,
}

impl Slots {
    /// When a slot that is taken at `time` is freed. The limit's window is the timeout.
    pub fn deadline(timeout: Micros, time: Micros) -> Micros {
        (time + timeout).next_multiple_of(timeout / STEPS)
    }

    pub fn add(&mut self, deadline: Micros, slots: u64) {
        *self.by_deadline.entry(deadline).or_default() += slots;
        self.taken += slots;
    }

    /// The counter is kept for one timeout after its last deadline, so that those slots can be seen to have timed out.
    pub fn lifetime(&self, limit: &Limit, now: Micros) -> Micros {
        let last = self.by_deadline.last_key_value();
        last.map_or(0, |(deadline, _)| {
            (deadline + limit.window).saturating_sub(now)
        })
    }

    /// Each deadline with its slots, from the earliest.
    pub fn deadlines(&self) -> impl Iterator<Item = (Micros, u64)> {
        self.by_deadline
            .iter()
            .map(|(deadline, slots)| (*deadline, *slots))
    }

    pub fn bytes(&self) -> usize {
        /// A node of the map has room for 11 deadlines, and can be half empty.
        const NODE_BYTES: usize = 192;
        size_of::<Self>() + self.by_deadline.len().div_ceil(5) * NODE_BYTES
    }
}

impl Meter for Slots {
    fn advance(&mut self, _: &Limit, now: Micros) {
        while let Some(first) = self.by_deadline.first_entry()
            && *first.key() <= now
        {
            let slots = first.remove();
            self.taken -= slots;
            self.timed_out += slots;
        }
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.taken
    }

    fn refundable(&self, _: &Limit, _: Micros) -> u64 {
        0
    }

    fn take(&mut self, limit: &Limit, now: Micros, hits: u64) {
        // Only a limit that refuses nothing can be asked for more, and it stops counting there.
        if self.taken + hits <= MAX_IN_FLIGHT {
            self.add(Self::deadline(limit.window, now), hits);
        }
    }

    /// A slot belongs to the call that took it, so a refund frees none.
    fn refund(&mut self, _: &Limit, _: Micros, _: u64) {}

    fn undo(&mut self, limit: &Limit, _: Micros, hits: u64, taken_at: Micros) {
        let deadline = Self::deadline(limit.window, taken_at);
        let held = self.by_deadline.remove(&deadline).unwrap_or(0);
        self.taken -= held;
        if held > hits {
            self.add(deadline, held - hits);
        }
    }

    fn until_used(&self, _: &Limit, _: Micros, room: u64) -> Micros {
        if self.taken > room {
            RETRY_FOR_A_SLOT
        } else {
            0
        }
    }

    fn reset(&self, _: &Limit, _: Micros, refused_hits: Option<u64>) -> Micros {
        refused_hits.map_or(0, |_| RETRY_FOR_A_SLOT)
    }
}
