//! The steps of one call on a store that replicas share.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::backend::{Backend, MAX_STEP_WEIGHT, OnHangUp, Timing, Unclaimed, weight};
use super::check::Outcome;
use super::fallback::Fallback;
use super::memory::Memory;
use super::refusals::{RememberedRefusals, RoundTrip, Version};
use super::router::{Answers, Router};
use super::undo::Undos;
use super::{Action, Cause, Charge, Check, Failure, Reading, Readings, SharedSettings};
use crate::clock::Clock;
use crate::policy::FailurePolicy;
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
}

/// The settings that do not depend on the kind of backend.
pub struct Options {
    pub timeout: Duration,
    pub local_replicas: NonZeroU32,
    pub local_cache: bool,
}

impl From<&SharedSettings> for Options {
    fn from(settings: &SharedSettings) -> Self {
        Self {
            timeout: settings.timeout,
            local_replicas: settings.local_replicas,
            local_cache: settings.local_cache,
        }
    }
}

impl<B: Backend> SharedStore<B> {
    /// `backends` are as [`Router::new`] takes them. `local` holds the counters of the `local` policy.
    pub fn new(
        backends: Vec<B>,
        local: Arc<Memory>,
        options: &Options,
        clock: Clock,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            refusals: RememberedRefusals::new(options.local_cache),
            router: Router::new(backends),
            fallback: Fallback::new(local, options.local_replicas, metrics.clone()),
            large_turn: Mutex::new(()),
            timeout: options.timeout,
            clock,
            metrics,
        }
    }

    pub fn backends(&self) -> &[B] {
        self.router.backends()
    }

    pub fn router(&self) -> &Router<B> {
        &self.router
    }

    pub fn local(&self) -> &Memory {
        self.fallback.local()
    }

    pub fn fallback(&self) -> &Fallback {
        &self.fallback
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// When a call that starts now stops waiting for the store, if its caller has not given up before.
    pub fn deadline_within(&self, given: Option<Instant>) -> Instant {
        let own = Instant::now() + self.timeout;
        given.map_or(own, |given| given.min(own))
    }

    pub async fn apply(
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
        tokio::spawn(Box::pin(work))
            .await
            .unwrap_or_else(|_| Err(Cause::Down.because("the runtime is shutting down")))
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
        if policy == FailurePolicy::Local {
            self.fallback.find_local_reservations(checks, &mut readings);
        }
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
                && check.hits <= reading.capacity.into()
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
        Some(tokio::spawn(async move {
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

impl<B: Backend> Unclaimed for SharedStore<B> {
    fn give_back(self: Arc<Self>, checks: &[Check], readings: Readings, timing: &Timing) {
        let answers = readings.into_iter().map(Ok).collect();
        self.start_undo(Undos::abandon(checks, &answers), timing.now);
    }
}
