//! Applies a call's checks, in this process's memory or in a Valkey that replicas share.
//!
//! `memory/` and `valkey/` are the backends, which hold the counters. `shared.rs` puts three parts in
//! front of Valkey: the remembered refusals, the router, and the fallback for a store that fails.

mod backend;
mod check;
mod evaluate;
mod failure;
mod fallback;
pub mod history;
mod key;
mod ledger;
mod memory;
mod refusals;
mod router;
mod shared;
mod undo;
pub mod valkey;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

pub use self::check::{Action, AnsweredBy, Charge, Check, Reading, Readings, Role, refuses};
pub use self::failure::{Cause, Failure};
pub use self::key::{Companion, CountedValue, CounterKey, MeterId, Subject};
pub use self::ledger::{LedgerCursor, LedgerEntry, LedgerId, LedgerPage, LedgerPeriod, LedgerRow};
pub use self::memory::Capacity;
use self::memory::Memory;
use self::shared::SharedStore;
use self::valkey::Valkey;
use crate::clock::Clock;
use crate::policy::FailurePolicy;
use crate::telemetry::Metrics;
use crate::time::Micros;
use crate::workers::Workers;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_millis(250);
/// Start-up waits this long for a first connection, so that the first calls do not fail without one.
const FIRST_CONNECTION: Duration = Duration::from_secs(2);

/// The settings of a store that replicas share.
#[derive(Clone, Debug)]
pub struct SharedSettings {
    pub main: valkey::Settings,
    /// A second store, which takes the limits whose window is one second.
    pub per_second: Option<valkey::Settings>,
    pub timeout: Duration,
    /// The `local` policy divides each limit by this.
    pub local_replicas: NonZeroU32,
    /// Whether the reference's `LOCAL_CACHE_SIZE_IN_BYTES` is set.
    pub local_cache: bool,
}

impl From<valkey::Settings> for SharedSettings {
    fn from(main: valkey::Settings) -> Self {
        Self {
            main,
            per_second: None,
            timeout: DEFAULT_TIMEOUT,
            local_replicas: NonZeroU32::MIN,
            local_cache: false,
        }
    }
}

#[derive(Clone)]
pub enum Store {
    Memory(Arc<Memory>),
    Shared(Arc<SharedStore<Valkey>>),
}

/// The state of the store, as the console and the metrics show it.
#[derive(Debug, Serialize)]
pub struct Health {
    pub kind: &'static str,
    pub counters: usize,
    pub max_counters: usize,
    pub primaries: Vec<PrimaryHealth>,
    /// Why no primary is known.
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct PrimaryHealth {
    pub address: String,
    pub up: bool,
    pub error: Option<String>,
}

impl Store {
    pub fn in_memory(capacity: Capacity, clock: Clock, metrics: Arc<Metrics>) -> Self {
        Self::Memory(Memory::start(
            capacity,
            clock,
            metrics.counters_evicted.clone(),
        ))
    }

    /// Counts in Valkey, which need not be up yet. `capacity` bounds the `local` policy.
    pub async fn connect(
        settings: SharedSettings,
        capacity: Capacity,
        clock: Clock,
        metrics: Arc<Metrics>,
        workers: &Workers,
    ) -> Self {
        let start = |server: &valkey::Settings| {
            Valkey::start(
                server.clone(),
                settings.timeout,
                clock.clone(),
                workers.clone(),
                metrics.clone(),
            )
        };
        let backends: Vec<_> = [&settings.main]
            .into_iter()
            .chain(&settings.per_second)
            .map(start)
            .collect();
        let first_attempts =
            futures_util::future::join_all(backends.iter().map(Valkey::first_attempt));
        let _ = tokio::time::timeout(FIRST_CONNECTION, first_attempts).await;
        let local = Memory::start(capacity, clock.clone(), metrics.counters_evicted.clone());
        Self::Shared(Arc::new(SharedStore::new(
            backends,
            local,
            &(&settings).into(),
            clock,
            metrics,
        )))
    }

    /// Returns a reading for each check. It fails only under [`FailurePolicy::Error`]. The store's own
    /// timeout may end the wait before `deadline`.
    pub async fn apply(
        &self,
        checks: &[impl AsRef<Check>],
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Result<Readings, Failure> {
        match self {
            _ if checks.is_empty() => Ok(Readings::new()),
            Self::Memory(memory) => Ok(memory.apply(checks)),
            Self::Shared(shared) => {
                let checks = checks.iter().map(|check| check.as_ref().clone()).collect();
                shared.apply(checks, policy, deadline).await
            }
        }
    }

    /// Answers checks as if the store had failed, without asking it.
    pub fn apply_policy(
        &self,
        checks: &[impl AsRef<Check>],
        policy: FailurePolicy,
        failure: Failure,
    ) -> Result<Readings, Failure> {
        let Self::Shared(shared) = self else {
            return Err(failure);
        };
        let checks: Vec<_> = checks.iter().map(|check| check.as_ref().clone()).collect();
        let answers = checks.iter().map(|_| Err(failure.clone())).collect();
        let (readings, _) = shared.fallback().complete(&checks, answers, policy);
        if policy == FailurePolicy::Error {
            return Err(failure);
        }
        Ok(readings)
    }

    /// When a call that starts now stops waiting. The memory store never makes one wait.
    pub fn deadline_within(&self, given: Option<Instant>) -> Option<Instant> {
        match self {
            Self::Memory(_) => None,
            Self::Shared(shared) => Some(shared.deadline_within(given)),
        }
    }

    /// Counts and logs a failure of the store that came after a call's checks were answered.
    pub fn report_failure(&self, failure: &Failure, policy: FailurePolicy) {
        if let Self::Shared(shared) = self {
            shared.fallback().report(failure, policy);
        }
    }

    /// Applies checks to the counters of the `local` policy.
    pub fn apply_locally(&self, checks: &[Check]) {
        if let Self::Shared(shared) = self {
            shared.fallback().apply_locally(checks);
        }
    }

    /// Up to `count` rows of a ledger, from `cursor` on. A ledger is in the store that has its `window`.
    pub async fn read_ledger(
        &self,
        ledger: LedgerId,
        window: Micros,
        cursor: LedgerCursor,
        count: usize,
    ) -> Result<LedgerPage, Failure> {
        match self {
            Self::Memory(memory) => Ok(memory.ledgers.read(ledger, cursor, count)),
            Self::Shared(shared) => {
                let backend = shared.router().backend_for_window(window);
                backend.read_ledger(ledger, cursor, count).await
            }
        }
    }

    /// The main Valkey, unless the store is in memory.
    pub fn valkey(&self) -> Option<&Valkey> {
        match self {
            Self::Memory(_) => None,
            Self::Shared(shared) => shared.backends().first(),
        }
    }

    pub fn clock(&self) -> Clock {
        match self {
            Self::Memory(memory) => memory.clock().clone(),
            Self::Shared(shared) => shared.clock().clone(),
        }
    }

    /// Runs work that must go on even if its caller hangs up, and waits for it until `deadline`.
    pub fn finish<T: Send + 'static>(
        &self,
        deadline: Option<Instant>,
        work: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Option<T>> {
        // The box keeps a large future out of its caller's, and spawning would copy it several times.
        let work = Box::pin(work);
        async move {
            // The memory store never waits, and may be used without a runtime.
            if matches!(self, Self::Memory(_)) {
                return Some(work.await);
            }
            let task = tokio::spawn(work);
            match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, task).await.ok()?.ok(),
                None => task.await.ok(),
            }
        }
    }

    /// This replica's time.
    pub fn now(&self) -> Micros {
        match self {
            Self::Memory(memory) => memory.clock().now(),
            Self::Shared(shared) => shared.clock().now(),
        }
    }

    /// Drops expired counters from memory. Only a store on a simulated clock needs to be told.
    pub fn sweep(&self) {
        self.memory().sweep();
    }

    pub fn health(&self) -> Health {
        let mut health = Health {
            kind: "memory",
            counters: self.memory().len(),
            max_counters: self.memory().max_counters(),
            primaries: Vec::new(),
            error: None,
        };
        if let Self::Shared(shared) = self {
            // The main store comes last, so that its kind is the one shown.
            for valkey in shared.backends().iter().rev() {
                health.kind = valkey.layout().name();
                match valkey.health() {
                    Ok(primaries) => health.primaries.extend(primaries),
                    Err(failure) => health.error = Some(failure.to_string()),
                }
            }
        }
        health
    }

    /// All the counters, or with Valkey those of the `local` policy.
    fn memory(&self) -> &Memory {
        match self {
            Self::Memory(memory) => memory,
            Self::Shared(shared) => shared.local(),
        }
    }
}

impl Health {
    /// Why nothing can be counted, if that is so. A Cluster with one primary down still serves the other slots.
    pub fn failure(&self) -> Option<&str> {
        if self.error.is_some()
            || self.primaries.is_empty()
            || self.primaries.iter().any(|primary| primary.up)
        {
            return self.error.as_deref();
        }
        Some(
            self.primaries
                .iter()
                .find_map(|primary| primary.error.as_deref())
                .unwrap_or("still connecting"),
        )
    }
}

#[cfg(test)]
pub mod tests;
