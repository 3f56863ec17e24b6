//! What a store does for the counters.

use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::time::Instant;

use super::fallback::Fallback;
use super::{Check, Failure, Readings, Swap, Swapped};
use crate::policy::FailurePolicy;

/// What a store will answer. A store in this process has the answer at once.
pub type Answer<'a, T> = BoxFuture<'a, Result<T, Failure>>;

pub trait Counters: Send + Sync {
    /// Checks and charges one call, and returns a reading for each check. It fails only under
    /// [`FailurePolicy::Error`]. The store's own timeout may end the wait before `deadline`.
    fn apply(
        &self,
        checks: &[&Check],
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Answer<'_, Readings>;

    /// Makes a swap, and applies `checks` only if it succeeds. After a failure, either may have happened.
    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped>;

    /// The most that any of these counters has used. They must share a hash tag. No call waits for this, and a failure
    /// does not count as one of the store.
    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64>;

    /// Writes the counts that are held in memory on their way to the store.
    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::ready(()))
    }

    fn health(&self) -> Health;

    /// Drops expired counters from memory. Only a store on a simulated clock needs to be told.
    fn sweep(&self);

    /// What answers while the store is away. A store in this process never is, and has none.
    fn fallback(&self) -> Option<&Fallback> {
        None
    }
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
