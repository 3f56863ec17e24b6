//! Where counts and lasting state are kept.
//!
//! A [`Store`] is four traits: [`Counters`], and for what must last, [`Tables`], [`Records`] and the refusal
//! [`history`]. `memory/`, `sqlite/` and `valkey/` implement them, and `opening.rs` puts one together. `shared.rs` puts
//! three parts in front of Valkey's counters: the remembered refusals, the router, and the fallback for a store that fails.
//! In front of that, `synced/` decides the limits that have `sync`.

mod backend;
pub mod billing;
mod check;
mod counters;
mod evaluate;
mod failure;
mod fallback;
pub mod history;
mod key;
mod local;
mod memory;
mod opening;
pub mod records;
mod refusals;
mod router;
mod shared;
pub mod signals;
#[cfg(feature = "sqlite")]
mod sqlite;
mod swap;
mod synced;
mod tables;
mod undo;
pub mod valkey;

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::Instant;

pub use self::check::{
    Action, AnsweredBy, Charge, Check, Reading, Readings, Retention, Role, refuses,
};
pub use self::counters::{Answer, Counters, Health, PrimaryHealth};
pub use self::failure::{Cause, Failure};
use self::history::HistoryShards;
pub use self::key::{Companion, CountedValue, CounterKey, MeterId, Subject};
pub use self::memory::Capacity;
pub use self::opening::{DEFAULT_TIMEOUT, SharedSettings};
use self::records::Records;
#[cfg(feature = "sqlite")]
pub use self::sqlite::DataFile;
pub use self::swap::{Swap, Swapped};
pub use self::tables::{Field, Page, Tables};
use crate::clock::Clock;
use crate::policy::FailurePolicy;
use crate::tasks::Tasks;
use crate::time::Micros;

/// Clones share everything.
#[derive(Clone)]
pub struct Store(Arc<Parts>);

pub struct Parts {
    pub counters: Box<dyn Counters>,
    pub tables: Arc<dyn Tables>,
    pub records: Arc<dyn Records>,
    pub history: Arc<dyn HistoryShards>,
    pub clock: Clock,
    pub tasks: Tasks,
}

impl std::ops::Deref for Store {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Store {
    /// As [`Counters::apply`], for anything that holds checks.
    pub async fn apply(
        &self,
        checks: &[impl AsRef<Check>],
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Result<Readings, Failure> {
        if checks.is_empty() {
            return Ok(Readings::new());
        }
        let checks: SmallVec<[&Check; 4]> = checks.iter().map(AsRef::as_ref).collect();
        self.counters.apply(&checks, policy, deadline).await
    }

    /// Answers checks as if the store had failed, without asking it.
    pub fn apply_policy(
        &self,
        checks: &[impl AsRef<Check>],
        policy: FailurePolicy,
        failure: Failure,
    ) -> Result<Readings, Failure> {
        let Some(fallback) = self.counters.fallback() else {
            return Err(failure);
        };
        let checks: Vec<_> = checks.iter().map(|check| check.as_ref().clone()).collect();
        let answers = checks.iter().map(|_| Err(failure.clone())).collect();
        let (readings, _) = fallback.complete(&checks, answers, policy);
        if policy == FailurePolicy::Error {
            return Err(failure);
        }
        Ok(readings)
    }

    /// Applies checks that follow from a call, where `place` answered it. They are never an error.
    pub async fn follow_up(&self, place: AnsweredBy, checks: &[Check]) -> Readings {
        match self.counters.fallback() {
            Some(fallback) if place == AnsweredBy::LocalCount => {
                fallback.count_locally(checks.iter())
            }
            _ => self
                .apply(checks, FailurePolicy::Allow, None)
                .await
                .unwrap_or_default(),
        }
    }

    /// Whether other replicas share the store. It can then be away, and calls wait for it.
    pub fn is_shared(&self) -> bool {
        self.counters.fallback().is_some()
    }

    /// This replica's time.
    pub fn now(&self) -> Micros {
        self.clock.now()
    }

    pub fn health(&self) -> Health {
        self.counters.health()
    }
}

#[cfg(test)]
pub mod tests;
