//! Settles reservations. The store first says what it knows of each, and the limits over time are then corrected.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::active::ActiveRules;
use super::plan::{MatchedLimit, Plan};
use super::{Limiter, ledger};
use crate::algorithm::{Found, MAX_COUNT, Presenter, Standing};
use crate::policy::FailurePolicy;
use crate::store::{
    Action, AnsweredBy, Cause, Charge, Check, CounterKey, Failure, Reading, Readings, Role, Store,
};
use crate::telemetry::Metrics;

/// One descriptor's settle.
pub struct Settlement {
    /// The position among the plan's limits of the check that finds the reservation.
    pub position: usize,
    pub cost: Option<u64>,
    pub limits: Vec<Correctable>,
    pub presenter: Presenter,
}

/// A limit that was charged the estimate.
pub struct Correctable {
    pub matched: MatchedLimit,
    pub hits_multiplier: u32,
    /// The counter of spent hits, if the limit has a lockout.
    pub spent_hits: Option<CounterKey>,
}

impl Settlement {
    /// The limits to change, each with its correction as its check.
    fn corrections(self, found: Found) -> Vec<MatchedLimit> {
        let (charged, cost) = match (found.standing, self.cost) {
            (Standing::Ended, _) | (Standing::Unknown, None) => return Vec::new(),
            (Standing::Unknown, _) if self.presenter == Presenter::Unverified => return Vec::new(),
            (Standing::Unknown, Some(cost)) => (0, cost),
            (Standing::Open, cost) => (found.estimate, cost.unwrap_or(found.estimate)),
            (Standing::Forfeited, cost) => (found.estimate, cost.unwrap_or(0).max(found.estimate)),
        };
        let mut corrections = Vec::new();
        for Correctable {
            mut matched,
            hits_multiplier,
            spent_hits,
        } in self.limits
        {
            let [charged, cost] = [charged, cost]
                .map(|hits| hits.saturating_mul(hits_multiplier.into()).min(MAX_COUNT));
            let check = &mut matched.check;
            check.role = Role::Advisory;
            check.hits = cost.abs_diff(charged);
            check.action = if cost > charged {
                Action::Take(Charge::Always)
            } else {
                Action::Undo {
                    taken_at: check.limit.time_of_rest(found.reserved_at, cost),
                }
            };
            if let Some(key) = spent_hits {
                let check = Check::new(
                    key,
                    check.limit.clone(),
                    Action::Take(Charge::Always),
                    cost,
                    Role::Advisory,
                );
                corrections.push(MatchedLimit {
                    check,
                    ledger: None,
                    ..matched.clone()
                });
            }
            corrections.push(matched);
        }
        corrections.retain(|correction| correction.check.hits > 0);
        corrections
    }
}

/// What the corrections need, once they may outlive the call.
struct Corrector {
    store: Store,
    active: Arc<ActiveRules>,
    metrics: Arc<Metrics>,
}

impl Limiter {
    /// Applies a plan that settles reservations. Once the store has freed their slots, the corrections must
    /// follow, so they go on after the caller has hung up or its deadline has passed.
    pub(super) async fn apply_settling(
        &self,
        plan: &mut Plan,
        deadline: Option<Instant>,
    ) -> Result<Readings, Failure> {
        let only_frees_slots = plan.limits.len() == 1 && plan.settlements[0].limits.is_empty();
        if only_frees_slots {
            // Nothing has to follow this settle, and once it is queued it is sent even if its caller hangs up.
            return self.store.apply(&plan.limits, plan.policy, deadline).await;
        }
        let corrector = Corrector {
            store: self.store.clone(),
            active: plan.active.clone(),
            metrics: self.metrics.clone(),
        };
        let checks: SmallVec<[_; 1]> = plan
            .limits
            .iter()
            .map(|limit| limit.check.clone())
            .collect();
        let (settlements, policy) = (std::mem::take(&mut plan.settlements), plan.policy);
        let work = async move {
            let readings = corrector.store.apply(&checks, policy, deadline).await?;
            let corrections = corrector.corrections(settlements, &readings);
            if !corrections.is_empty() {
                let store = corrector.store.clone();
                store
                    .finish(
                        deadline,
                        async move { corrector.correct(corrections).await },
                    )
                    .await;
            }
            Ok(readings)
        };
        let finished = self.store.finish(None, work).await;
        finished.unwrap_or_else(|| Err(Cause::Down.because("the runtime is shutting down")))
    }
}

impl Corrector {
    /// Returns the corrections for the store. Those of reservations under the `local` policy are made here and now.
    fn corrections(&self, settlements: Vec<Settlement>, readings: &[Reading]) -> Vec<MatchedLimit> {
        let mut in_store = Vec::new();
        for settlement in settlements {
            let reading = &readings[settlement.position];
            if reading.answered_by != AnsweredBy::Store {
                for limit in &settlement.limits {
                    ledger::note_missed(&self.active, &limit.matched, self.store.now());
                }
            }
            match reading.answered_by {
                AnsweredBy::Store => in_store.extend(settlement.corrections(reading.found())),
                AnsweredBy::LocalCount => {
                    let corrections = settlement.corrections(reading.found()).into_iter();
                    self.store
                        .apply_locally(&corrections.map(|limit| limit.check).collect::<Vec<_>>());
                }
                AnsweredBy::Policy => {}
            }
        }
        in_store
    }

    async fn correct(&self, corrections: Vec<MatchedLimit>) {
        let readings = self
            .store
            .apply(&corrections, FailurePolicy::Allow, None)
            .await;
        for (correction, reading) in corrections.iter().zip(readings.unwrap_or_default()) {
            if reading.answered_by == AnsweredBy::Store {
                ledger::log_thresholds(&self.metrics, &self.active, correction, &reading);
            } else {
                ledger::note_missed(&self.active, correction, self.store.now());
            }
        }
    }
}
