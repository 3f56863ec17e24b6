//! Decides the limits that have `sync` on this replica, and shares their counts with the store afterwards.
//!
//! Such a counter in this replica's memory is the last count that the store gave, plus what has been allowed here since.
//! At each interval the difference goes to the store, whose answer is the new count.

mod tallies;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::tallies::{Exchange, Tallies};
use super::check::Outcome;
use super::fallback::Fallback;
use super::memory::Memory;
use super::undo::Undos;
use super::{
    Action, Answer, Cause, Charge, Check, Counters, Failure, Health, Reading, Readings, Swap,
    Swapped, refuses,
};
use crate::clock::Clock;
use crate::policy::FailurePolicy;
use crate::tasks::Tasks;
use crate::telemetry::Throttle;
use crate::time::Micros;

const TICK: Duration = Duration::from_millis(10);
/// A tally takes about as much memory as four counters, so the tallies take a quarter of what the counters may.
const COUNTERS_PER_TALLY: usize = 16;
pub struct Synced {
    store: Box<dyn Counters>,
    local: Arc<Memory>,
    /// A local counter is changed only under this lock, so that it always agrees with its tally.
    tallies: Mutex<Tallies>,
    /// The store has failed, and has not answered since. Only a read is sent, since a sum's reply could be lost.
    is_away: AtomicBool,
    is_ticking: AtomicBool,
    clock: Clock,
    tasks: Tasks,
    warnings: Throttle,
}

impl Synced {
    pub fn new(
        store: Box<dyn Counters>,
        local: Arc<Memory>,
        clock: Clock,
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            local,
            tallies: Mutex::default(),
            is_away: false.into(),
            is_ticking: false.into(),
            clock,
            tasks,
            warnings: Throttle::new(Duration::from_secs(10)),
        })
    }

    fn count_here(self: &Arc<Self>, checks: &[impl AsRef<Check>]) -> Readings {
        if !self.is_ticking.load(Relaxed) && !self.is_ticking.swap(true, Relaxed) {
            let synced = Arc::downgrade(self);
            self.tasks.keep_running(async move {
                while let ((), Some(synced)) = (tokio::time::sleep(TICK).await, synced.upgrade()) {
                    drop(synced.tasks.finish(None, synced.exchange_due()));
                }
            });
        }
        let mut tallies = self.tallies.lock();
        let readings = self.local.count(checks);
        for (check, reading) in checks.iter().zip(&readings) {
            if !tallies.note(
                check.as_ref(),
                reading,
                self.local.max_counters() / COUNTERS_PER_TALLY + 1,
            ) && self.warnings.admit().is_some()
            {
                tracing::warn!(
                    "too many clients have counts to share, so some are counted only on this replica. Raise --max-memory"
                );
            }
        }
        readings
    }

    /// Sends the sums that are due. The result takes in the answers.
    pub(super) fn exchange_due(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        self.exchange(self.clock.now())
    }

    fn exchange(self: &Arc<Self>, due_by: Micros) -> impl Future<Output = ()> + use<> {
        // A sum that is sent to a store which is known to be down would be lost, though it never left.
        let is_down =
            || !self.tallies.lock().due.is_empty() && self.store.health().failure().is_some();
        let is_away = self.is_away.load(Relaxed) || is_down();
        let exchanges = self
            .tallies
            .lock()
            .take_due(due_by, self.clock.now(), is_away);
        let synced = self.clone();
        async move {
            join_all(exchanges.iter().map(async |exchange| {
                let answer = synced
                    .store
                    .apply(&[&exchange.check], FailurePolicy::Error, None)
                    .await;
                synced.is_away.store(answer.is_err(), Relaxed);
                synced.take_in(exchange, answer.map(|readings| readings[0]));
            }))
            .await;
        }
    }

    fn take_in(&self, exchange: &Exchange, answer: Result<Reading, Failure>) {
        let (key, now, mut tallies) = (exchange.check.key, self.clock.now(), self.tallies.lock());
        let Some(tally) = tallies.by_key.get_mut(&key) else {
            return;
        };
        tally.in_flight -= 1;
        match answer {
            _ if tally.window_end != exchange.window_end => {}
            Ok(reading)
                if reading.at + reading.reset == tally.window_end
                    && now < tally.window_end
                    && exchange.number > tally.answered =>
            {
                let count = reading
                    .after
                    .saturating_add_signed(tally.allowed - exchange.allowed);
                let limit = crate::algorithm::Limit {
                    pinned_end: Some(tally.window_end),
                    ..tally.check.limit.clone()
                };
                let counter = Check {
                    limit,
                    ..tally.check.clone()
                };
                let set = [
                    counter.then(Action::Clear, 0),
                    counter.then(Action::Take(Charge::Always), count),
                    counter.then(Action::Take(Charge::Never), counter.hits),
                ];
                (tally.is_spent, tally.answered) =
                    (self.local.count(&set)[2].over, exchange.number);
            }
            // The store certainly did not add this sum.
            Err(Failure {
                cause: Cause::Overloaded | Cause::Rejected,
                ..
            }) => tally.sent -= exchange.sum,
            Ok(_) | Err(_) => {}
        }
        tallies.schedule(key, now);
    }

    /// A call that has exact limits too takes from each kind by itself, and then gives back what it does not owe.
    async fn apply_mixed(
        self: &Arc<Self>,
        checks: Vec<Check>,
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Result<Readings, Failure> {
        let on_its_own = |check: &Check| Check {
            role: check.role.on_its_own(),
            ..check.clone()
        };
        let (here, mut there): (Vec<_>, Vec<_>) = checks.iter().map(on_its_own).partition(is_local);
        let of_here = self.count_here(&here);
        let taken = Taken {
            synced: self,
            undos: Undos::abandon(&here, &of_here.iter().copied().map(Ok).collect()).in_store,
        };
        if refuses(
            here.iter()
                .map(|check| check.role)
                .zip(of_here.iter().map(|reading| reading.over)),
        ) {
            for check in there
                .iter_mut()
                .filter(|check| check.charges_only_allowed_calls())
            {
                check.action = Action::Take(Charge::Never);
            }
        }
        let of_there = self
            .store
            .apply(&there.iter().collect::<Vec<_>>(), policy, deadline)
            .await?;
        taken.keep();
        let mut readings = interleave(&checks, of_here, of_there);
        let outcome = Outcome::of(&checks, &readings);
        let (here, there): (Vec<_>, Vec<_>) = Undos::for_outcome(&checks, &mut readings, outcome)
            .in_store
            .into_iter()
            .partition(is_local);
        self.count_here(&here);
        if !there.is_empty() {
            self.store
                .apply(
                    &there.iter().collect::<Vec<_>>(),
                    FailurePolicy::Allow,
                    deadline,
                )
                .await?;
        }
        Ok(readings)
    }
}

/// Local takes, which are given back if their call fails or is dropped.
struct Taken<'a> {
    synced: &'a Arc<Synced>,
    undos: Vec<Check>,
}

impl Taken<'_> {
    fn keep(mut self) {
        self.undos.clear();
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.synced.count_here(&self.undos);
    }
}

/// What is not a call's own doing, such as a reset, goes to the store at once.
fn is_local(check: &Check) -> bool {
    check.limit.sync.is_some()
        && matches!(
            check.action,
            Action::Take(_) | Action::Refund | Action::Undo { .. }
        )
}

/// Puts the readings of the local checks and of the others back into the order of `checks`.
fn interleave(checks: &[Check], here: Readings, there: Readings) -> Readings {
    let (mut here, mut there) = (here.into_iter(), there.into_iter());
    checks
        .iter()
        .filter_map(|check| {
            if is_local(check) {
                here.next()
            } else {
                there.next()
            }
        })
        .collect()
}

impl Counters for Arc<Synced> {
    fn apply(
        &self,
        checks: &[&Check],
        policy: FailurePolicy,
        deadline: Option<Instant>,
    ) -> Answer<'_, Readings> {
        for check in checks
            .iter()
            .filter(|check| check.limit.sync.is_some() && check.action == Action::Clear)
        {
            let mut tallies = self.tallies.lock();
            self.local.count(&[check]);
            let exchanges = tallies.exchanges;
            tallies
                .by_key
                .entry(check.key)
                .and_modify(|tally| (tally.sent, tally.answered) = (tally.allowed, exchanges));
        }
        match checks.iter().filter(|check| is_local(check)).count() {
            0 => self.store.apply(checks, policy, deadline),
            local if local == checks.len() => {
                Box::pin(std::future::ready(Ok(self.count_here(checks))))
            }
            _ => Box::pin(self.apply_mixed(
                checks.iter().copied().cloned().collect(),
                policy,
                deadline,
            )),
        }
    }

    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped> {
        if !checks.iter().any(is_local) {
            return self.store.swap(swap, checks);
        }
        Box::pin(async move {
            let (here, there): (Vec<_>, Vec<_>) = checks.iter().cloned().partition(is_local);
            Ok(match self.store.swap(swap, there).await? {
                Swapped::Done(of_there) => {
                    Swapped::Done(interleave(&checks, self.count_here(&here), of_there))
                }
                conflict => conflict,
            })
        })
    }

    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64> {
        self.store.peek(checks)
    }

    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            while !self.tallies.lock().due.is_empty()
                && !self.is_away.load(Relaxed)
                && self.store.health().failure().is_none()
            {
                self.exchange(Micros::MAX).await;
            }
        })
    }

    fn health(&self) -> Health {
        self.store.health()
    }

    fn sweep(&self) {
        self.store.sweep();
    }

    fn fallback(&self) -> Option<&Fallback> {
        self.store.fallback()
    }
}
