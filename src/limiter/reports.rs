//! Reports: costs that say what a request has already used. They are charged and billed whether or not they fit.
//!
//! A gateway that reports first asks at a cost of 0. That marks the client, and a descriptor's own cost is a report
//! while the mark lasts.

use crate::algorithm::{Algorithm, Limit};
use crate::store::{
    Action, AnsweredBy, Charge, Check, Companion, CounterKey, MeterId, Reading, Role, Subject,
};
use crate::time::Micros;

/// What a call has to do with reports on one limit.
#[derive(Clone, Debug)]
pub enum Reporting {
    /// The limit has `charge: reported`, so the cost is a report.
    Stated,
    /// The call costs nothing, and this check marks its client.
    Ask(Check),
    /// The cost is a report if this check finds the mark. It `is_likely` if this replica has seen an ask on the rule.
    IfAsked { mark: Check, is_likely: bool },
}

impl Reporting {
    /// A check that reads a client's mark. The mark is a bucket of one token that comes back in `timeout`, and can be one
    /// token in debt. So it lasts for between one and two timeouts after the last ask.
    pub fn mark(subject: Subject, timeout: Micros) -> Check {
        let limit = Limit::new(Algorithm::TokenBucket, 1, timeout);
        let key = CounterKey::new(
            subject,
            MeterId::of(&limit).companion(Companion::ReportsDue),
        );
        Check::new(key, limit, Action::Take(Charge::Never), 0, Role::Advisory)
    }

    pub fn check(&self) -> Option<&Check> {
        match self {
            Self::Stated => None,
            Self::Ask(mark) | Self::IfAsked { mark, .. } => Some(mark),
        }
    }

    /// Whether the cost is taken for a report before the store has answered, or if it does not.
    pub fn is_likely(&self) -> bool {
        matches!(
            self,
            Self::Stated
                | Self::IfAsked {
                    is_likely: true,
                    ..
                }
        )
    }

    /// Whether the cost is a report, given the reading of [`Reporting::check`].
    pub fn is_report(&self, mark: Option<Reading>) -> bool {
        match (self, mark) {
            (Self::IfAsked { .. }, Some(mark)) if mark.answered_by == AnsweredBy::Store => {
                mark.before > 0
            }
            _ => self.is_likely(),
        }
    }
}
