//! A bucket that refills continuously.
//!
//! It stores what is spent rather than what is left, so that a new burst keeps it, and progress
//! towards the next token as an exact fraction, so that nothing drifts at any rate.

use super::{Limit, Meter, mul_div};
use crate::time::Micros;

/// Waits saturate here, at 142 years.
const MAX_WAIT: Micros = 1 << 52;

#[derive(Debug, Default)]
pub struct TokenBucket {
    /// Refill is accounted for up to this time.
    pub at: Micros,
    /// Tokens missing from a full bucket.
    pub spent: u64,
    /// How far the next token has come, out of `window`.
    pub progress: u64,
}

impl TokenBucket {
    fn fill(&mut self, tokens: u64, progress: u64) {
        self.spent = self.spent.saturating_sub(tokens);
        self.progress = if self.spent == 0 { 0 } else { progress };
    }
}

/// A bucket can be empty and one burst in debt.
fn deepest_debt(limit: &Limit) -> u64 {
    2 * limit.capacity
}

impl Meter for TokenBucket {
    fn advance(&mut self, limit: &Limit, now: Micros) {
        // The bucket may have been larger when this was spent.
        self.fill(
            self.spent.saturating_sub(deepest_debt(limit)),
            self.progress,
        );
        if now > self.at {
            if self.spent > 0 {
                let (tokens, fraction) = mul_div(now - self.at, limit.rate, limit.window);
                let progress = self.progress + fraction;
                self.fill(
                    tokens.saturating_add(progress / limit.window),
                    progress % limit.window,
                );
            }
            self.at = now;
        }
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.spent
    }

    fn take(&mut self, limit: &Limit, _: Micros, hits: u64) {
        self.spent = (self.spent + hits).min(deepest_debt(limit)).max(self.spent);
    }

    fn refund(&mut self, _: &Limit, _: Micros, hits: u64) {
        self.fill(hits, self.progress);
    }

    fn undo(&mut self, limit: &Limit, _: Micros, hits: u64, taken_at: Micros) {
        // Without the take the bucket might have been full, and the refill since would have spilled.
        let (spilled, fraction) =
            mul_div(self.at.saturating_sub(taken_at), limit.rate, limit.window);
        if spilled < hits {
            let borrowed = u64::from(self.progress < fraction);
            self.fill(
                hits - spilled - borrowed,
                self.progress + borrowed * limit.window - fraction,
            );
        }
    }

    fn until_used(&self, limit: &Limit, now: Micros, room: u64) -> Micros {
        if self.spent <= room {
            return 0;
        }
        if limit.rate == 0 {
            return limit.window;
        }
        let rate = limit.rate;
        let (whole_tokens, fraction) = mul_div(limit.window, self.spent - room - 1, rate);
        let wait =
            whole_tokens.saturating_add((fraction + limit.window - self.progress).div_ceil(rate));
        wait.saturating_add(self.at - now).min(MAX_WAIT)
    }
}
