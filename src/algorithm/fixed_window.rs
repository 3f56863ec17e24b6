//! A count that starts again at each window's end.
//!
//! A quota's hits come first from its size, then from the client's credit, and then from its overage.

use super::{Alignment, Limit, MAX_COUNT, Meter};
use crate::time::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FixedWindow {
    pub end: Micros,
    pub count: u64,
    /// The part of `count` that credit paid for.
    pub from_credit: u64,
    /// The credit that has been spent in this window and in all before it.
    pub credit_spent: u64,
}

impl FixedWindow {
    pub fn new(end: Micros, count: u64) -> Self {
        Self {
            end,
            count,
            ..Self::default()
        }
    }

    /// The hits beyond the size that credit did not pay for.
    pub fn overage(&self, limit: &Limit) -> u64 {
        if limit.is_unlimited {
            return 0;
        }
        (self.count - self.from_credit).saturating_sub(limit.capacity)
    }

    /// Raises the window to what a ledger has billed.
    pub fn raise(&mut self, count: u64, from_credit: u64, credit_spent: u64) {
        self.count = self.count.max(count);
        self.from_credit = self.from_credit.max(from_credit).min(self.count);
        self.credit_spent = self.credit_spent.max(credit_spent).max(self.from_credit);
    }

    /// Gives back credit that an earlier window spent.
    pub fn return_credit(&mut self, hits: u64) {
        self.credit_spent = self.credit_spent.saturating_sub(hits).max(self.from_credit);
    }

    /// Spends credit for an earlier window, as far as any is left.
    pub fn spend_credit(&mut self, limit: &Limit, hits: u64) {
        self.credit_spent += hits.min(self.credit_left(limit));
    }

    /// Whether `time` is in this window.
    pub fn holds(&self, limit: &Limit, now: Micros, time: Micros) -> bool {
        match &limit.alignment {
            Alignment::Epoch => limit.window_end(time) == self.end,
            Alignment::FirstCall => time + limit.window >= self.end,
            Alignment::Calendar(_) => time >= limit.window_start(now),
        }
    }

    fn credit_left(&self, limit: &Limit) -> u64 {
        limit.credit.saturating_sub(self.credit_spent)
    }
}

impl Meter for FixedWindow {
    fn advance(&mut self, limit: &Limit, now: Micros) {
        if self.count > 0 {
            self.end = limit.spent_window_end(self.end, now);
        }
        let has_not_opened = self.count == 0 && limit.alignment == Alignment::FirstCall;
        if now >= self.end || has_not_opened {
            *self = Self {
                credit_spent: self.credit_spent,
                ..Self::new(limit.window_end(now), 0)
            };
        }
    }

    fn ceiling(&self, limit: &Limit) -> u64 {
        let ceiling = limit.ceiling() + self.from_credit;
        match self.credit_left(limit) {
            0 => ceiling,
            // Credit can be spent even if the size has fallen below the count.
            credit => ceiling.max(self.count) + credit,
        }
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.count
    }

    fn take(&mut self, limit: &Limit, _: Micros, hits: u64) {
        let hits = hits.min(MAX_COUNT - self.count);
        let size_left = (limit.capacity + self.from_credit).saturating_sub(self.count);
        let from_credit = hits.saturating_sub(size_left).min(self.credit_left(limit));
        self.count += hits;
        self.from_credit += from_credit;
        self.credit_spent += from_credit;
    }

    /// Overage is given back first, then credit, and the size last.
    fn refund(&mut self, limit: &Limit, _: Micros, hits: u64) {
        let overage = (self.count - self.from_credit).saturating_sub(limit.capacity);
        let to_credit = hits.saturating_sub(overage).min(self.from_credit);
        self.count = self.count.saturating_sub(hits);
        self.from_credit -= to_credit;
        self.credit_spent -= to_credit;
    }

    fn undo(&mut self, limit: &Limit, now: Micros, hits: u64, taken_at: Micros) {
        if self.holds(limit, now, taken_at) {
            self.refund(limit, now, hits);
        }
    }

    fn until_used(&self, _: &Limit, now: Micros, room: u64) -> Micros {
        if self.count > room { self.end - now } else { 0 }
    }

    fn reset(&self, _: &Limit, now: Micros, _: Option<u64>) -> Micros {
        self.end - now
    }
}
