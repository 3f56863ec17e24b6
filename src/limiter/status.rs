//! Where one limit stands after a call.

use super::plan::{Kind, MatchedLimit};
use crate::algorithm::{Algorithm, NO_CEILING, SHOWN_AS_UNLIMITED};
use crate::store::{AnsweredBy, Reading, Role};
use crate::time::Micros;

/// A limit that the call met, and what the store said of it.
#[derive(Clone, Debug)]
pub struct LimitStatus {
    pub matched: MatchedLimit,
    pub reading: Reading,
    /// A lockout refuses the client, whatever the count.
    pub is_locked: bool,
    /// The call's cost was a report.
    pub is_report: bool,
    /// For a limit with a lockout: the reading of its own counter as the store gave it, and that of its spent hits.
    pub(super) before_lockout: Option<Box<[Reading; 2]>>,
}

impl LimitStatus {
    /// Takes the readings of the limit's checks.
    pub(super) fn new(matched: MatchedLimit, readings: &mut impl Iterator<Item = Reading>) -> Self {
        let mut next = || readings.next().unwrap_or_default();
        let reading = next();
        let lockout = matched.lockout.as_ref().map(|_| (next(), next()));
        let reporting = matched.reporting.as_deref();
        let is_report = reporting
            .is_some_and(|reporting| reporting.is_report(reporting.check().map(|_| next())));
        let mut status = Self {
            matched,
            reading,
            is_locked: false,
            is_report,
            before_lockout: lockout.map(|(_, spent)| Box::new([reading, spent])),
        };
        if let Some((lock, _)) = lockout
            && lock.over
        {
            status.lock_for(lock.reset);
        }
        status
    }

    pub(super) fn lock_for(&mut self, time: Micros) {
        let reading = &mut self.reading;
        reading.reset = if reading.over {
            reading.reset.max(time)
        } else {
            time
        };
        reading.wait = reading.wait.max(time);
        (reading.over, self.is_locked) = (true, true);
    }

    /// What the store said of the limit's own counter, whatever a lockout has made of that.
    pub fn counter_reading(&self) -> &Reading {
        self.before_lockout
            .as_deref()
            .map_or(&self.reading, |[own, _]| own)
    }

    /// The credit that is left.
    pub fn credit(&self) -> i64 {
        let limit = &self.matched.check.limit;
        if self.matched.account.is_none() {
            return 0;
        }
        limit.credit as i64 - self.counter_reading().window_after(limit).credit_spent as i64
    }

    pub fn remaining(&self) -> u64 {
        if self.is_locked {
            return 0;
        }
        if self.matched.check.limit.is_unlimited || self.matched.check.limit.overage == NO_CEILING {
            return SHOWN_AS_UNLIMITED;
        }
        self.reading.ceiling.saturating_sub(self.reading.after)
    }

    /// Whether the call costs more than the limit can ever hold.
    pub fn is_too_small(&self) -> bool {
        let (hits, limit) = (self.matched.check.hits, &self.matched.check.limit);
        if self.is_pool() {
            hits > limit.depth()
        } else {
            hits > self.reading.ceiling && !limit.is_unlimited
        }
    }

    /// Whether it is a member's share of a pool.
    pub fn is_pool(&self) -> bool {
        self.matched.check.limit.algorithm == Algorithm::Share
    }

    pub fn is_dry_run(&self) -> bool {
        self.matched.kind == Kind::DryRun
    }

    /// Nothing is known of a limit that the failure policy let pass.
    pub(super) fn is_shown(&self) -> bool {
        let is_limit = matches!(self.matched.kind, Kind::Limit | Kind::DryRun);
        let is_counted = self.reading.answered_by != AnsweredBy::Policy;
        if is_limit {
            return is_counted || (self.reading.over && !self.is_dry_run());
        }
        // A client that has too many reservations open must be told to wait.
        self.matched.kind == Kind::Slots && is_counted && self.reading.over
    }

    pub(super) fn role(&self) -> Role {
        self.matched.check.role
    }

    /// A limit that is over is tighter than one that is not. Between two that are not, the one with less
    /// remaining is tighter. Otherwise it is the one that resets later.
    pub(super) fn is_tighter_than(&self, other: &Self) -> bool {
        match (self.reading.over, other.reading.over) {
            (false, false) if self.remaining() != other.remaining() => {
                self.remaining() < other.remaining()
            }
            (true, true) | (false, false) => self.reading.reset > other.reading.reset,
            (over, _) => over,
        }
    }

    /// Orders limits by how long they hold a repeat of the call back.
    pub(super) fn delay(&self) -> (Micros, bool) {
        (self.reading.wait, self.reading.over)
    }
}
