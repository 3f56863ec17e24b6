//! A member's share of a pool.
//!
//! A pool is a token bucket, and each member has a count of its recent use. A member may take from the bucket while
//!
//! ```text
//! its use × what the bucket lacks  ≤  its weight × what the bucket holds × the burst
//! ```
//!
//! A full bucket lets anyone in. As it drains, the bar falls on the heaviest members first, and comes to rest where
//! those take just what the others leave. Nobody keeps a list of members.

use super::{Algorithm, Limit, MAX_WINDOW, Meter, mul_div};
use crate::time::Micros;

pub const MAX_WEIGHT: u64 = 1000;
/// Use is kept in this many parts of a hit, so that it can fade between two calls.
const PARTS: u64 = 256;
const MAX_USE: u64 = (1 << 40) - 1;
/// Use is forgotten after this many of the times in which it halves.
const MEMORY: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Membership {
    pub weight: u16,
    /// How many of the pool's priorities are above this member's.
    pub rank: u8,
}

#[derive(Debug, Default)]
pub struct Share {
    /// Use has faded up to this time.
    pub at: Micros,
    /// In [`PARTS`] of a hit.
    pub recent_use: u64,
    /// The tokens that the pool's bucket lacked before this call. It is not stored.
    pub pool_spent: u64,
}

impl Limit {
    /// The bucket of the pool that this is a share of.
    pub fn pool(&self) -> Self {
        Self {
            capacity: self.capacity,
            ..Self::new(Algorithm::TokenBucket, self.rate, self.window)
        }
    }

    /// How far a member may drain its pool. A flood holds the bucket half way to that, which is where the next lower
    /// priority must stop.
    pub fn depth(&self) -> u64 {
        self.capacity >> self.membership.rank
    }

    /// The time in which a pool refills, and in which an idle member's use halves.
    pub fn refill_time(&self) -> Micros {
        mul_div(self.capacity, self.window, self.rate.max(1))
            .0
            .clamp(1, MAX_WINDOW / MEMORY)
    }
}

impl Share {
    pub fn new(at: Micros, recent_use: u64) -> Self {
        Self {
            at,
            recent_use,
            pool_spent: 0,
        }
    }

    fn room(&self, limit: &Limit) -> u64 {
        limit.depth().saturating_sub(self.pool_spent)
    }

    /// The two sides of the rule above, each divided by the burst.
    fn pressure_and_bar(&self, limit: &Limit) -> (u64, u64) {
        (
            mul_div(self.recent_use, self.pool_spent, limit.capacity.max(1)).0,
            u64::from(limit.membership.weight) * self.room(limit) * PARTS,
        )
    }
    /// While the member waits, its use fades, and the bucket gains what the member would have taken.
    fn until_below_the_bar(&self, limit: &Limit) -> Micros {
        let (half_time, own_use) = (
            limit.refill_time(),
            (self.recent_use / PARTS).min(limit.capacity),
        );
        let is_above_after = |wait: Micros| {
            let mut later = Self {
                pool_spent: self
                    .pool_spent
                    .saturating_sub(mul_div(own_use, wait, half_time).0),
                ..*self
            };
            later.advance(limit, self.at + wait);
            let (pressure, bar) = later.pressure_and_bar(limit);
            pressure > bar
        };
        let (mut too_soon, mut enough) = (0, half_time);
        for _ in 0..10 {
            let middle = u64::midpoint(too_soon, enough);
            if is_above_after(middle) {
                too_soon = middle;
            } else {
                enough = middle;
            }
        }
        enough
    }
}

impl Meter for Share {
    /// At a steady rate, the use before each call comes to that rate times the refill time, whatever one call costs.
    fn advance(&mut self, limit: &Limit, now: Micros) {
        if now > self.at {
            let (half_time, passed) = (limit.refill_time(), now - self.at);
            self.recent_use = if passed >= MEMORY * half_time {
                0
            } else {
                mul_div(self.recent_use, half_time, half_time + passed).0
            };
            self.at = now;
        }
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.recent_use.div_ceil(PARTS)
    }

    fn ceiling(&self, limit: &Limit) -> u64 {
        let ((pressure, bar), used) = (self.pressure_and_bar(limit), self.used(limit, self.at));
        if pressure > bar || limit.membership.weight == 0 {
            used.saturating_sub(1)
        } else {
            used + self.room(limit)
        }
    }

    fn take(&mut self, _: &Limit, _: Micros, hits: u64) {
        self.recent_use = (self.recent_use + hits * PARTS).min(MAX_USE);
    }

    fn refund(&mut self, _: &Limit, _: Micros, hits: u64) {
        self.recent_use = self.recent_use.saturating_sub(hits * PARTS);
    }

    /// Only what is left of the take after fading is given back.
    fn undo(&mut self, limit: &Limit, _: Micros, hits: u64, taken_at: Micros) {
        let (half_time, passed) = (limit.refill_time(), self.at.saturating_sub(taken_at));
        let left = if passed >= half_time {
            0
        } else {
            mul_div((hits * PARTS).min(MAX_USE), half_time - passed, half_time).0
        };
        self.recent_use = self.recent_use.saturating_sub(left);
    }

    fn until_used(&self, limit: &Limit, now: Micros, room: u64) -> Micros {
        if self.used(limit, now) > room {
            self.at - now + MEMORY * limit.refill_time()
        } else {
            0
        }
    }

    /// A refused member waits for the tokens that it needs, and for its use to fall to the bar.
    fn reset(&self, limit: &Limit, _: Micros, refused_hits: Option<u64>) -> Micros {
        let refill = |tokens: u64| {
            mul_div(tokens, limit.window, limit.rate.max(1))
                .0
                .min(MAX_WINDOW)
        };
        let Some(hits) = refused_hits else {
            return refill(self.pool_spent);
        };
        let for_tokens =
            refill((self.pool_spent + hits.min(limit.depth())).saturating_sub(limit.depth()));
        for_tokens.max(self.until_below_the_bar(limit)) + refill(1).min(limit.refill_time())
    }
}
