//! Estimates of how long hits must wait, from what a store last said of their counter.

use super::{Algorithm, Limit, MAX_WINDOW, RETRY_FOR_A_SLOT};
use crate::time::Micros;

/// Another replica can free a slot at any moment, so a call that waits for one asks this often.
const SLOT_POLL: Micros = 50_000;

/// What one reading shows of a counter.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub used: u64,
    /// As [`super::Meter::reset`] gave it, for these `refused_hits`.
    pub reset: Micros,
    pub refused_hits: Option<u64>,
}

impl Limit {
    /// Whether waiting can ever bring room for `hits` at once.
    pub fn can_make_room_for(&self, hits: u64) -> bool {
        let most = if self.algorithm == Algorithm::Share {
            self.depth()
        } else {
            self.ceiling()
        };
        hits <= most && self.rate > 0
    }

    /// The soonest that a call can pass, if it was told to retry after `reset`.
    pub fn soonest_pass(&self, reset: Micros) -> Micros {
        if self.algorithm == Algorithm::InFlight {
            0
        } else {
            reset
        }
    }

    /// The time from a reading until `hits` more can all have passed, if nobody else spends. It is `None`
    /// where the reading does not show that.
    pub fn expected_wait(&self, room: Room, hits: u64) -> Option<Micros> {
        let capacity = self.capacity;
        if room.used + hits <= self.ceiling() && self.algorithm != Algorithm::Share {
            return Some(0);
        }
        let room_at_reset = room.refused_hits.unwrap_or(capacity);
        match self.algorithm {
            Algorithm::FixedWindow => self
                .least_wait(room.used, room.reset, hits)
                .or(Some(room.reset)),
            Algorithm::TokenBucket => {
                let refill_time =
                    |tokens: u64| tokens.saturating_mul(self.window) / self.rate.max(1);
                Some(match hits.checked_sub(room_at_reset) {
                    Some(more) => room.reset.saturating_add(refill_time(more)),
                    None => room.reset.saturating_sub(refill_time(room_at_reset - hits)),
                })
            }
            // These free their hits unevenly, so only the time for the refused hits themselves is known.
            Algorithm::SlidingWindow | Algorithm::SlidingLog => {
                (room.refused_hits == Some(hits)).then_some(room.reset)
            }
            Algorithm::InFlight => Some(SLOT_POLL),
            Algorithm::Share if room.refused_hits.is_none() => Some(0),
            Algorithm::Share => (room.refused_hits == Some(hits)).then_some(room.reset),
        }
    }

    /// The least time in which `queued` hits can all pass, one call after another, on a counter that
    /// has `used` spent and reports `reset`. It is `None` if they all fit now.
    pub fn least_wait(&self, used: u64, reset: Micros, queued: u64) -> Option<Micros> {
        let capacity = self.capacity;
        let excess = (used.min(capacity) + queued).saturating_sub(capacity);
        if excess == 0 || capacity == 0 || self.is_unlimited {
            return None;
        }
        let wait = match self.algorithm {
            // A bucket's use is rounded up, so the first token may be about to arrive.
            Algorithm::TokenBucket => (excess - 1).saturating_mul(self.window) / self.rate.max(1),
            Algorithm::FixedWindow => {
                let further_windows = (excess - 1) / capacity;
                further_windows
                    .saturating_mul(self.window)
                    .saturating_add(reset)
            }
            // What is spent may be about to leave the window, so only the queue itself counts.
            Algorithm::SlidingWindow | Algorithm::SlidingLog => {
                ((queued - 1) / capacity).saturating_mul(self.window)
            }
            Algorithm::InFlight => RETRY_FOR_A_SLOT,
            // The member's use is no part of the wait, and it can at most have all of the pool.
            Algorithm::Share => {
                queued.checked_sub(capacity)?.saturating_mul(self.window) / self.rate.max(1)
            }
        };
        Some(wait.min(MAX_WINDOW))
    }
}
