//! What the router needs from a place that holds counters.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use tokio::time::Instant;

use super::{Check, CounterKey, Failure, Health, Readings, Swap};
use crate::time::Micros;

/// The most that is applied in one step, by [`Check::weight`]. It holds Valkey for about a millisecond.
pub const MAX_STEP_WEIGHT: usize = 256;

pub fn weight(checks: &[Check]) -> usize {
    checks.iter().map(Check::weight).sum()
}

pub trait Backend: Send + Sync + 'static {
    /// Checks with the same partition can be applied as one atomic step.
    fn partition(&self, check: &Check, now: Micros) -> Partition;

    /// The partition of one of Headgate's own keys.
    fn partition_of_key(&self, key: CounterKey) -> Partition;

    /// Adds the state of its connections to `health`.
    fn report_health(&self, health: &mut Health);

    /// As [`super::Counters::peek`].
    fn peek(&self, checks: Vec<Check>) -> impl Future<Output = Result<u64, Failure>> + Send;

    /// Whether every call can be applied as one step.
    fn is_one_partition(&self) -> bool;

    /// Applies checks that share a partition, and returns a reading for each. Readings that arrive after the
    /// future is dropped go to [`Timing::note_unclaimed`]. With a `swap`, all of it happens or none.
    fn apply(
        &self,
        swap: Option<Arc<Swap>>,
        checks: Arc<[Check]>,
        timing: &Timing,
    ) -> impl Future<Output = Result<Readings, Unanswered>> + Send;
}

/// Names a set of counters that one step can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Partition {
    WholeStore,
    /// All the slots of one Cluster primary.
    Primary(u16),
    /// The counters whose keys have one hash tag.
    Tag(u32),
    Counter(CounterKey),
    /// One counter that is stored under the reference's key.
    EnvoyCounter(CounterKey),
}

impl Partition {
    /// The smallest partition that holds a check, which every backend can reach.
    pub fn of_counter(check: &Check) -> Self {
        if check.envoy_key.is_some() {
            Self::EnvoyCounter(check.key)
        } else {
            Self::Counter(check.key)
        }
    }
}

/// When a call began, and for how long its answer is wanted. It is the same for every part of the call.
#[derive(Clone)]
pub struct Timing {
    /// The replica's time when the call began.
    pub now: Micros,
    pub deadline: Instant,
    pub on_hang_up: OnHangUp,
}

/// How a call's conditional takes are given back if its caller hangs up.
#[derive(Clone)]
pub enum OnHangUp {
    /// The call has none.
    Nothing,
    /// The call is one step, and ends with its caller. The backend reports what it took.
    Report(Arc<dyn Unclaimed>),
    /// The call goes on in a task of its own. This value lives for as long as its caller waits.
    Finish(Weak<()>),
}

/// Takes the readings of a step whose caller has hung up.
pub trait Unclaimed: Send + Sync {
    fn give_back(self: Arc<Self>, checks: &[Check], readings: Readings, timing: &Timing);
}

impl Timing {
    /// Whether a call that goes on in a task of its own has lost its caller.
    pub fn is_abandoned(&self) -> bool {
        matches!(&self.on_hang_up, OnHangUp::Finish(caller) if caller.strong_count() == 0)
    }

    /// Past the deadline, the failure policy has answered the call, and what it took stays taken.
    pub fn note_unclaimed(&self, checks: &[Check], readings: Readings) {
        if let OnHangUp::Report(store) = &self.on_hang_up
            && Instant::now() < self.deadline
        {
            store.clone().give_back(checks, readings, self);
        }
    }
}

/// Why a backend returned no readings.
#[derive(Debug)]
pub enum Unanswered {
    Failed(Failure),
    /// Nothing ran, because the swap found this value.
    Conflict(Bytes),
    /// Nothing ran, because one step cannot reach these counters after all. That happens while a
    /// Cluster slot moves. Each counter can be asked for alone.
    Split,
}
