//! The steps of one call on a store that replicas share.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::backend::{Backend, MAX_STEP_WEIGHT, OnHangUp, Timing, Unanswered, Unclaimed, weight};
use super::check::Outcome;
use super::fallback::Fallback;
use super::memory::Memory;
use super::refusals::{RememberedRefusals, RoundTrip, Version};
use super::router::{Answers, Router};
use super::undo::Undos;
use super::{
    Action, Answer, Cause, Charge, Check, Counters, Failure, Health, Reading, Readings, Swap,
    Swapped,
};
use crate::clock::Clock;
use crate::policy::FailurePolicy;
use crate::tasks::Tasks;
use crate::telemetry::Metrics;
use crate::time::Micros;

pub struct SharedStore<B> {
    refusals: RememberedRefusals,
    router: Router<B>,
    fallback: Fallback,
    large_turn: Mutex<()>,
    timeout: Duration,
    clock: Clock,
    metrics: Arc<Metrics>,
    tasks: Tasks,
}

/// The settings that do not depend on the kind of backend.
pub struct Options {
    pub timeout: Duration,
    pub local_replicas: NonZeroU32,
    pub local_cache: bool,
}

impl<B: Backend> SharedStore<B> {
    /// `backends` are as [`Router::new`] takes them. `local` holds the counters of the `local` policy.
    pub fn new(
        backends: Vec<B>,
        local: Arc<Memory>,
        options: &Options,
        clock: Clock,
        metrics: Arc<Metrics>,
        tasks: Tasks,
    ) -> Self {
        Self {
            refusals: RememberedRefusals::new(options.local_cache),
            router: Router::new(backends),
            fallback: Fallback::new(local, options.local_replicas, metrics.clone()),
            large_turn: Mutex::new(()),
            timeout: options.timeout,
            clock,
            metrics,
            tasks,
        }
    }

    #[cfg(test)]
    pub fn backends(&self) -> &[B] {
        self.router.backends()
    }

    /// When a call that starts now stops waiting for the store, if its caller has not given up before.
    fn deadline_within(&self, given: Option<Instant>) -> Instant {
        let own = Instant::now() + self.timeout;
        given.map_or(own, |given| given.min(own))
    }

    pub async fn count(
        self: &Arc<Self>,
        checks: Arc<[Check]>,
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Result<Readings, Failure> {
        // Large calls take turns, and the store's timeout starts with the turn. Otherwise a few of them
        // together would outlast it, and the failure policy would answer for a healthy store.
        let is_large = weight(&checks) > MAX_STEP_WEIGHT;
        let _turn = if is_large {
            Box::pin(self.wait_for_large_turn(deadline)).await
        } else {
            None
        };
        let mut timing = Timing {
            now: self.clock.now(),
            deadline: self.deadline_within(deadline),
            on_hang_up: OnHangUp::Nothing,
        };
        let version = self.refusals.version(&checks);
        if let Some(readings) = self.refusals.recall(&checks, version, timing.now) {
            self.metrics.remembered_refusals.inc();
            return Ok(readings);
        }
        if !checks.iter().any(Check::is_conditional) {
            let answers = self.router.apply(&checks, &timing).await;
            return self
                .conclude(&checks, answers, policy, version, &timing)
                .await;
        }
        if checks.len() == 1 || self.router.is_one_partition() {
            timing.on_hang_up = OnHangUp::Report(self.clone());
            if let Some(answers) = self.router.apply_whole(&checks, &timing).await {
                return self
                    .conclude(&checks, answers, policy, version, &timing)
                    .await;
            }
        }

        // One part's takes may have to be given back once the others have answered, even if the caller has hung up.
        // So the call runs in a task that outlives this future.
        let caller = Arc::new(());
        timing.on_hang_up = OnHangUp::Finish(Arc::downgrade(&caller));
        let store = self.clone();
        let work = async move {
            let answers = store.router.apply(&checks, &timing).await;
            store
                .conclude(&checks, answers, policy, version, &timing)
                .await
        };
        // Spawning would copy the future several times if it were not in a box.
        self.tasks
            .spawn(Box::pin(work))
            .await
            .unwrap_or_else(|_| Err(Cause::Down.because("the runtime is shutting down")))
    }

    /// The checks that one script can reach together with the value are applied with it, and the others after it.
    async fn swap_value(
        self: &Arc<Self>,
        swap: Arc<Swap>,
        checks: Vec<Check>,
    ) -> Result<Swapped, Failure> {
        let timing = Timing {
            now: self.clock.now(),
            deadline: self.deadline_within(None),
            on_hang_up: OnHangUp::Nothing,
        };
        let mut is_near: Vec<_> = checks
            .iter()
            .map(|check| self.router.is_beside(swap.key, check, timing.now))
            .collect();
        let pick = |is_near: &[bool], wanted: bool| -> Arc<[Check]> {
            checks
                .iter()
                .zip(is_near)
                .filter(|(_, is_near)| **is_near == wanted)
                .map(|(check, _)| check.clone())
                .collect()
        };
        let mut near = loop {
            match self.router.backends()[0]
                .apply(Some(swap.clone()), pick(&is_near, true), &timing)
                .await
            {
                Ok(readings) => break readings.into_iter(),
                Err(Unanswered::Conflict(found)) => return Ok(Swapped::Conflict(found)),
                Err(Unanswered::Failed(failure)) => return Err(failure),
                Err(Unanswered::Split) => is_near.fill(false),
            }
        };
        self.refusals.forget(&checks);
        let mut far = Readings::new().into_iter();
        if is_near.contains(&false) {
            far = self
                .count(pick(&is_near, false), FailurePolicy::Allow, None)
                .await?
                .into_iter();
        }
        let in_order = is_near
            .iter()
            .filter_map(|&is_near| if is_near { near.next() } else { far.next() });
        Ok(Swapped::Done(in_order.collect()))
    }

    /// A call whose deadline passes first goes on without a turn, and then sends nothing.
    async fn wait_for_large_turn(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, ()>> {
        match deadline {
            Some(deadline) => timeout_at(deadline, self.large_turn.lock()).await.ok(),
            None => Some(self.large_turn.lock().await),
        }
    }

    /// Fills in what the store did not answer, and gives back what the call does not owe.
    async fn conclude(
        self: &Arc<Self>,
        checks: &Arc<[Check]>,
        answers: Answers,
        policy: FailurePolicy,
        version: Version,
        timing: &Timing,
    ) -> Result<Readings, Failure> {
        if timing.is_abandoned() {
            self.undo(Undos::abandon(checks, &answers), timing).await;
            return Err(Cause::Timeout.because("the caller hung up"));
        }
        let (mut readings, failure) = self.fallback.complete(checks, answers, policy);

        let outcome = Outcome::of(checks, &readings);
        self.undo(Undos::for_outcome(checks, &mut readings, outcome), timing)
            .await;

        self.refusals.note_changes(checks, &readings, timing.now);
        if outcome.refused && self.is_lasting_refusal(checks, &readings) {
            let trip = RoundTrip {
                sent: timing.now,
                answered: self.clock.now(),
            };
            self.refusals.remember(checks, &readings, version, trip);
        }
        match failure {
            // A refusal by a limit that did answer stands, whatever became of the others.
            Some(failure) if policy == FailurePolicy::Error && !outcome.refused => Err(failure),
            _ => Ok(readings),
        }
    }

    /// Where calls are applied in parts, a conditional limit may be over only because another call has
    /// taken hits that it is about to give back. No replica can see that from the counter.
    fn is_lasting_refusal(&self, checks: &[Check], readings: &[Reading]) -> bool {
        let may_be_tentative = |(check, reading): (&Check, &Reading)| {
            reading.over
                && check.action != Action::Take(Charge::UnlessCached)
                && check.hits <= reading.ceiling
        };
        self.router.is_one_partition() || !checks.iter().zip(readings).any(may_be_tentative)
    }

    /// Gives back what the call turned out not to owe, and waits for that until the call's deadline.
    async fn undo(self: &Arc<Self>, undos: Undos, timing: &Timing) {
        if let Some(undoing) = self.start_undo(undos, timing.now) {
            let _ = timeout_at(timing.deadline, undoing).await;
        }
    }

    /// An undo in the store has a deadline of its own, and goes on after the caller's has passed.
    fn start_undo(self: &Arc<Self>, undos: Undos, now: Micros) -> Option<JoinHandle<()>> {
        self.fallback.apply_locally(&undos.local);
        if undos.in_store.is_empty() {
            return None;
        }
        let store = self.clone();
        Some(self.tasks.spawn(async move {
            let undos = undos.in_store.into();
            let timing = Timing {
                now,
                deadline: Instant::now() + store.timeout,
                on_hang_up: OnHangUp::Nothing,
            };
            store.router.apply(&undos, &timing).await;
            store.refusals.forget(&undos);
        }))
    }
}

impl<B: Backend> Counters for Arc<SharedStore<B>> {
    fn apply(
        &self,
        checks: &[&Check],
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Answer<'_, Readings> {
        Box::pin(self.count(checks.iter().copied().cloned().collect(), policy, deadline))
    }

    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped> {
        Box::pin(self.swap_value(Arc::new(swap), checks))
    }

    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64> {
        Box::pin(self.router.backends()[0].peek(checks))
    }

    fn health(&self) -> Health {
        let mut health = self.fallback.local().health();
        // The main store comes last, so that its kind is the one shown.
        for backend in self.router.backends().iter().rev() {
            backend.report_health(&mut health);
        }
        health
    }

    fn sweep(&self) {
        self.fallback.local().sweep();
    }

    fn fallback(&self) -> Option<&Fallback> {
        Some(&self.fallback)
    }
}

impl<B: Backend> Unclaimed for SharedStore<B> {
    fn give_back(self: Arc<Self>, checks: &[Check], readings: Readings, timing: &Timing) {
        let answers = readings.into_iter().map(Ok).collect();
        self.start_undo(Undos::abandon(checks, &answers), timing.now);
    }
}
