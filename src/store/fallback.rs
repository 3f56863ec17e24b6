//! Applies the failure policy to the checks that the store did not answer.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::memory::Memory;
use super::router::Answers;
use super::{Action, AnsweredBy, Cause, Check, Failure, Reading, Readings, Swap, Swapped};

use crate::policy::FailurePolicy;
use crate::telemetry::{Metrics, Throttle};
use crate::time::{Micros, SECOND};

/// A call that the `deny` policy refuses is told to come back after this long.
const RETRY_AFTER_FAILURE: Micros = SECOND;

pub struct Fallback {
    local: Arc<Memory>,
    local_replicas: NonZeroU32,
    metrics: Arc<Metrics>,
    warnings: Throttle,
}

impl Fallback {
    pub fn new(local: Arc<Memory>, local_replicas: NonZeroU32, metrics: Arc<Metrics>) -> Self {
        // Every series exists from the start, so that an alert on its rate sees the first failure.
        for cause in Cause::ALL {
            metrics.store_failures.with_label_values(&[cause.name()]);
        }
        for policy in FailurePolicy::ALL {
            metrics.degraded.with_label_values(&[policy.name()]);
        }
        Self {
            local,
            local_replicas,
            metrics,
            warnings: Throttle::new(Duration::from_secs(5)),
        }
    }

    pub(super) fn local(&self) -> &Arc<Memory> {
        &self.local
    }

    /// Returns a reading for every check, and the first failure if there was one.
    pub fn complete(
        &self,
        checks: &[Check],
        answers: Answers,
        policy: FailurePolicy,
    ) -> (Readings, Option<Failure>) {
        let Some(failure) = answers
            .iter()
            .find_map(|answer| answer.as_ref().err())
            .cloned()
        else {
            return (answers.into_iter().flatten().collect(), None);
        };
        self.report(&failure, policy);
        let unanswered = checks
            .iter()
            .zip(&answers)
            .filter(|(_, answer)| answer.is_err())
            .map(|(check, _)| check);
        let mut substitutes = self.substitute(unanswered, policy).into_iter();
        let readings = answers
            .into_iter()
            .filter_map(|answer| answer.ok().or_else(|| substitutes.next()));
        (readings.collect(), Some(failure))
    }

    /// Applies checks to the counters of the `local` policy.
    pub fn apply_locally(&self, checks: &[Check]) {
        if !checks.is_empty() {
            self.count_locally(checks.iter());
        }
    }

    /// Swaps a value that is kept on this replica because the store was away.
    pub fn swap_locally(&self, swap: &Swap) -> Swapped {
        self.local.swap_value(swap, &[])
    }

    fn substitute<'a>(
        &self,
        checks: impl Iterator<Item = &'a Check>,
        policy: FailurePolicy,
    ) -> Readings {
        if policy == FailurePolicy::Local {
            return self.count_locally(checks);
        }
        let substitute = |check: &Check| {
            let over = policy == FailurePolicy::Deny && matches!(check.action, Action::Take(_));
            let wait = if over { RETRY_AFTER_FAILURE } else { 0 };
            Reading {
                over,
                over_at_start: over,
                reset: wait,
                wait,
                capacity: check.limit.capacity,
                ceiling: check.limit.ceiling(),
                answered_by: AnsweredBy::Policy,
                ..Reading::default()
            }
        };
        checks.map(substitute).collect()
    }

    /// Counts in this replica's memory, against its share of each limit.
    pub fn count_locally<'a>(&self, checks: impl Iterator<Item = &'a Check>) -> Readings {
        let share = |check: &Check| Check {
            limit: check.limit.divided_by(self.local_replicas),
            role: check.role.on_its_own(),

            ..check.clone()
        };
        let mut readings = self.local.count(&checks.map(share).collect::<Vec<_>>());
        for reading in &mut readings {
            reading.answered_by = AnsweredBy::LocalCount;
        }
        readings
    }

    pub fn report(&self, failure: &Failure, policy: FailurePolicy) {
        self.metrics
            .store_failures
            .with_label_values(&[failure.cause.name()])
            .inc();
        self.metrics
            .degraded
            .with_label_values(&[policy.name()])
            .inc();
        if let Some(more) = self.warnings.admit() {
            let remedy = (failure.cause == Cause::Timeout)
                .then_some("if the store is far away, give fixed windows `sync`");
            tracing::warn!(cause = %failure, policy = policy.name(), more, remedy, "the store gave no answer");
        }
    }
}
