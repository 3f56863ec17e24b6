//! Says why one descriptor of a decided call was refused.

use serde::{Deserialize, Serialize};

use super::{Decision, LimitStatus, Match, MatchedDescriptor, Verdict};
use crate::store::AnsweredBy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalCause {
    Limit,
    /// The descriptor would have been refused, but it is in shadow mode.
    Shadow,
    /// A `deny` rule, or a block in the client's record.
    Block,
    /// The store gave no answer, and the `deny` or the `local` policy refused.
    FailurePolicy,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal<'a> {
    pub descriptor: &'a MatchedDescriptor,
    pub cause: RefusalCause,
    /// The limit that had no room. A block has none, and nor has the `deny` policy, which counts nothing.
    pub limit: Option<&'a LimitStatus>,
}

impl RefusalCause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Shadow => "shadow",
            Self::Block => "block",
            Self::FailurePolicy => "failure_policy",
        }
    }
}

impl Decision {
    /// Why the descriptor was refused, or would have been but for a shadow mode.
    pub fn refusal_of<'a>(&'a self, descriptor: &'a MatchedDescriptor) -> Option<Refusal<'a>> {
        if self.verdict == Verdict::Allowed {
            return None;
        }
        if !self.is_over(descriptor) {
            let dry_run = self
                .limits_of(descriptor)
                .find(|status| status.reading.over)?;
            return Some(Refusal {
                descriptor,
                cause: RefusalCause::Shadow,
                limit: Some(dry_run),
            });
        }
        let tightest = self.tightest_of(descriptor);
        let answered_by = tightest.map(|status| status.reading.answered_by);
        let cause = if descriptor.shadow || self.verdict == Verdict::Shadowed {
            RefusalCause::Shadow
        } else if descriptor.is_denied() {
            RefusalCause::Block
        } else if answered_by == Some(AnsweredBy::Store) {
            RefusalCause::Limit
        } else {
            RefusalCause::FailurePolicy
        };
        let limit = tightest.filter(|_| answered_by != Some(AnsweredBy::Policy));
        Some(Refusal {
            descriptor,
            cause,
            limit,
        })
    }

    /// The one refusal that stands for the whole call, which is the one that the caller is told of.
    pub fn refusal(&self) -> Option<Refusal<'_>> {
        let mut descriptors = self.descriptors.iter();
        let descriptor = match self.verdict {
            Verdict::Allowed => return None,
            Verdict::Shadowed => {
                descriptors.find(|descriptor| self.refusal_of(descriptor).is_some())
            }
            Verdict::Refused => self.tightest().map(|status| self.descriptor_of(status)),
            Verdict::Denied => descriptors.find(|descriptor| descriptor.denies()),
        };
        self.refusal_of(descriptor?)
    }

    /// The name of the limit that refused, or else the path of the rule that did, if either did.
    pub fn refusing_name(&self, refusal: &Refusal<'_>) -> Option<String> {
        match (refusal.limit, refusal.descriptor.matched) {
            (Some(status), _) => Some(self.name(status)),
            (None, Match::Denied) => Some(self.rule_path(refusal.descriptor)),
            (None, _) => None,
        }
    }
}
