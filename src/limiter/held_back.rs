//! Answers for a domain whose rule file has never loaded. Its limits are unknown, so the failure policy decides.

use super::plan::{Plan, Purpose};
use super::{Decision, Error, Limiter, Verdict};
use crate::policy::FailurePolicy;
use crate::store::Readings;

impl Limiter {
    pub(super) fn answer_held_back(&self, plan: Plan, purpose: Purpose) -> Result<Decision, Error> {
        if matches!(purpose, Purpose::Usage | Purpose::Inspect | Purpose::Reset) {
            return Err(Error::HeldBack);
        }
        let policy = self.settings.on_store_failure;
        let degraded = &self.observers.metrics.degraded;
        degraded.with_label_values(&[policy.name()]).inc();
        let verdict = match policy {
            FailurePolicy::Error => return Err(Error::HeldBack),
            FailurePolicy::Deny if self.settings.shadow_mode => Verdict::Shadowed,
            FailurePolicy::Deny => Verdict::Refused,
            // There is no limit to count against locally.
            FailurePolicy::Allow | FailurePolicy::Local => Verdict::Allowed,
        };
        let mut decision = Decision::new(plan, Readings::new(), self.settings.shadow_mode);
        decision.verdict = verdict;
        decision.degraded = true;
        decision.is_spared = verdict == Verdict::Shadowed;
        Ok(decision)
    }
}

impl Decision {
    /// Whether the failure policy answered because the domain is held back. A domain without rules asks
    /// nothing of the store, so nothing else makes its answer degraded.
    pub fn is_held_back(&self) -> bool {
        self.degraded && !self.has_domain
    }
}
