//! Counts the calls that one rule has answered, for the console.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::RefusalCause;

/// A call is recent if it came in this period or in the one before.
const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RuleCalls {
    allowed: AtomicU64,
    refused: AtomicU64,
    shadowed: AtomicU64,
    /// The number of the last period that had a call.
    period: AtomicU64,
    /// The sum of the counts when that period began, and when the one before it began.
    sum_at_period: AtomicU64,
    sum_at_previous_period: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallCounts {
    pub allowed: u64,
    pub refused: u64,
    pub shadowed: u64,
    /// Calls of all three kinds in the last five to ten seconds.
    pub recent: u64,
}

impl RuleCalls {
    /// Counts a call that came when the limiter had run for `uptime`. Returns how many came before it in its period.
    pub fn add(&self, refusal: Option<RefusalCause>, uptime: Duration) -> u64 {
        let period = period_at(uptime);
        if self.period.load(Relaxed) < period {
            self.begin_period(period);
        }
        let count = match refusal {
            None => &self.allowed,
            Some(RefusalCause::Shadow) => &self.shadowed,
            Some(_) => &self.refused,
        };
        count.fetch_add(1, Relaxed);
        self.sum()
            .saturating_sub(self.sum_at_period.load(Relaxed) + 1)
    }

    pub fn counts(&self, uptime: Duration) -> CallCounts {
        let sum_before_recent = match period_at(uptime).saturating_sub(self.period.load(Relaxed)) {
            0 => self.sum_at_previous_period.load(Relaxed),
            1 => self.sum_at_period.load(Relaxed),
            _ => self.sum(),
        };
        CallCounts {
            allowed: self.allowed.load(Relaxed),
            refused: self.refused.load(Relaxed),
            shadowed: self.shadowed.load(Relaxed),
            recent: self.sum().saturating_sub(sum_before_recent),
        }
    }

    fn begin_period(&self, period: u64) {
        let last = self.period.fetch_max(period, Relaxed);
        // Another worker has just begun it.
        if last >= period {
            return;
        }
        let sum = self.sum();
        let sum_at_last = self.sum_at_period.swap(sum, Relaxed);
        let sum_at_previous = if last + 1 == period { sum_at_last } else { sum };
        self.sum_at_previous_period.store(sum_at_previous, Relaxed);
    }

    fn sum(&self) -> u64 {
        self.allowed.load(Relaxed) + self.refused.load(Relaxed) + self.shadowed.load(Relaxed)
    }
}

fn period_at(uptime: Duration) -> u64 {
    uptime.as_secs() / PERIOD.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_recent_until_the_next_period_ends() {
        let calls = RuleCalls::default();
        let recent_at = |second| calls.counts(Duration::from_secs(second)).recent;
        for second in [1, 2, 6] {
            calls.add(None, Duration::from_secs(second));
        }
        assert_eq!([9, 10, 14, 15].map(recent_at), [3, 1, 1, 0]);
        calls.add(Some(RefusalCause::Limit), Duration::from_secs(60));
        assert_eq!([60, 69, 70].map(recent_at), [1, 1, 0]);
    }
}
