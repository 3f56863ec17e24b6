//! Counts the gaps that other replicas left, since a replica that was killed cannot count its own.

use std::collections::BTreeSet;

use super::fleet::{Fleet, GapCause, SILENCE};
use crate::time::Micros;

#[derive(Default)]
pub struct GapWatch {
    /// It is `None` before the first look.
    known: Option<BTreeSet<(GapCause, Micros)>>,
    last_look: Micros,
    /// Since this time, the store has answered every look.
    steady_since: Micros,
}

impl GapWatch {
    /// The causes of the gaps that have appeared since the last look.
    pub fn look(&mut self, fleet: &Fleet, now: Micros) -> Vec<GapCause> {
        if now > self.last_look + SILENCE / 3 {
            self.steady_since = now;
        }
        self.last_look = now;
        let gaps = fleet.inferred_gaps(now);
        let known = self.known.get_or_insert_with(|| gaps.clone());
        // After an outage every replica looks silent, until it has had time to report.
        if now < self.steady_since + SILENCE {
            return Vec::new();
        }
        let new = gaps.difference(known).map(|&(cause, _)| cause).collect();
        *known = gaps;
        new
    }
}
