//! Finds the takes that a call must give back, once the verdicts of all its parts are known.

use super::check::Outcome;
use super::router::Answers;
use super::{Action, AnsweredBy, Check, Reading};

/// The checks that reverse a call's takes, by where those were charged.
#[derive(Debug, Default)]
pub struct Undos {
    pub in_store: Vec<Check>,
    pub local: Vec<Check>,
}

impl Undos {
    /// Each part of a call was charged on its own verdict. This decides each charge again on the
    /// `outcome` of the whole call, and corrects the readings to what they are after the undos.
    pub fn for_outcome(checks: &[Check], readings: &mut [Reading], outcome: Outcome) -> Self {
        let mut undos = Self::default();
        for (check, reading) in checks.iter().zip(readings) {
            let Action::Take(charge) = check.action else {
                continue;
            };
            if !reading.charged {
                continue;
            }
            outcome.decide_charge(charge, reading);
            if !reading.charged && check.hits > 0 {
                reading.after = reading.before;
                if !reading.over {
                    reading.wait = 0;
                }
                undos.push_undo(check, reading);
            }
        }
        undos
    }

    /// A call whose caller has gone owes nothing to the limits that charge only allowed calls.
    pub fn abandon(checks: &[Check], answers: &Answers) -> Self {
        let mut undos = Self::default();
        for (check, answer) in checks.iter().zip(answers) {
            if let Ok(reading) = answer
                && reading.charged
                && check.hits > 0
                && check.charges_only_allowed_calls()
            {
                undos.push_undo(check, reading);
            }
        }
        undos
    }

    fn push_undo(&mut self, check: &Check, reading: &Reading) {
        let undo = check.then(
            Action::Undo {
                taken_at: reading.at,
            },
            check.hits,
        );
        match reading.answered_by {
            AnsweredBy::Store => self.in_store.push(undo),
            AnsweredBy::LocalCount => self.local.push(undo),
            AnsweredBy::Policy => {}
        }
    }
}
