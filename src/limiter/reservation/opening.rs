//! Stores the reservations of a call that has been decided.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::charge::{Charged, StoredCharge};
use super::record::Record;
use super::{Home, MAX_ATTEMPTS, Reservations, too_busy};
use crate::limiter::Decision;
use crate::limiter::plan::Reserve;
use crate::policy::FailurePolicy;
use crate::store::{AnsweredBy, CounterKey, Failure, Swapped};

/// The allowed reservations of one call, while they are being stored. Its caller and each write have a share in it.
/// If the caller has hung up by the time that the last share goes, they are withdrawn.
struct Opening {
    reservations: Arc<Reservations>,
    keys: Vec<CounterKey>,
    is_answered: AtomicBool,
}

impl Drop for Opening {
    fn drop(&mut self) {
        for &key in self.keys.iter().filter(|_| !self.is_answered.load(Relaxed)) {
            let reservations = self.reservations.clone();
            self.reservations
                .store
                .tasks
                .spawn(async move { reservations.withdraw(key).await });
        }
    }
}

impl Reservations {
    /// Returns whether the store has them all.
    pub async fn open(self: &Arc<Self>, decision: &Decision, deadline: Option<Instant>) -> bool {
        let (now, is_allowed) = (self.store.now(), decision.verdict.allows());
        let keys = decision
            .reserves
            .iter()
            .filter(|_| is_allowed)
            .map(|reserve| reserve.key);
        let opening = Arc::new(Opening {
            reservations: self.clone(),
            keys: keys.collect(),
            is_answered: AtomicBool::new(false),
        });
        let mut writes = Vec::new();
        for reserve in decision
            .reserves
            .iter()
            .filter(|reserve| is_allowed || reserve.is_from_envoy)
        {
            let statuses = || {
                decision
                    .statuses()
                    .filter(|status| status.matched.descriptor == reserve.descriptor)
            };
            let charges = is_allowed.then(|| {
                statuses()
                    .map(|status| {
                        (&Charged::new(&status.matched, Some(status.counter_reading()), now)).into()
                    })
                    .collect()
            });
            let is_away = decision.degraded
                && statuses().all(|status| status.reading.answered_by != AnsweredBy::Store);
            let (opening, reserve) = (opening.clone(), reserve.clone());
            writes.push(self.store.tasks.finish(deadline, async move {
                opening
                    .reservations
                    .store_one(&reserve, charges, is_away)
                    .await
            }));
        }
        let homes = join_all(writes).await;
        opening.is_answered.store(true, Relaxed);
        self.metrics
            .reservations_opened
            .inc_by(opening.keys.len() as u64);
        homes.iter().all(|home| *home == Some(Home::Store))
    }

    /// A reserve without `charges` was refused. If the store is away, this replica keeps the record.
    async fn store_one(
        &self,
        reserve: &Reserve,
        charges: Option<Vec<StoredCharge>>,
        is_away: bool,
    ) -> Home {
        if !is_away {
            match self.write(Home::Store, reserve, &charges).await {
                Ok(()) => return Home::Store,
                Err(failure) => self.note_failure(&failure),
            }
        }
        // Memory does not fail.
        let _ = self.write(Home::Replica, reserve, &charges).await;
        Home::Replica
    }

    async fn write(
        &self,
        home: Home,
        reserve: &Reserve,
        charges: &Option<Vec<StoredCharge>>,
    ) -> Result<(), Failure> {
        let mut stored = Bytes::new();
        for _ in 0..MAX_ATTEMPTS {
            let now = self.store.now();
            let known = Record::from_stored(&stored, now);
            let record = match charges {
                Some(charges) => Record::opened(
                    known,
                    reserve.estimate,
                    reserve.timeout,
                    charges.clone(),
                    now,
                ),
                None => Record::refused(known, now),
            };
            match self
                .swap(home, record.swap(reserve.key, stored), &[])
                .await?
            {
                Swapped::Done(_) => return Ok(()),
                Swapped::Conflict(found) => stored = found,
            }
        }
        Err(too_busy())
    }

    /// Counts and logs a failure of the store.
    pub(super) fn note_failure(&self, failure: &Failure) {
        if let Some(fallback) = self.store.counters.fallback() {
            fallback.report(failure, FailurePolicy::Allow);
        }
    }

    /// Gives back all that a reservation took and forgets it, since its call was never answered or billed.
    async fn withdraw(&self, key: CounterKey) -> Result<(), Failure> {
        let ((home, stored), now) = (self.read(key).await?, self.store.now());
        let Some(record) =
            Record::from_stored(&stored, now).filter(|record| record.can_be_renewed(now))
        else {
            return Ok(());
        };
        let undo = |charged: Charged| {
            Some((
                charged.place,
                if charged.is_slot() {
                    charged.free_slot()
                } else {
                    charged.correction(record.estimate, 0, now)
                }?,
            ))
        };
        let undos: Vec<_> = record
            .charges
            .iter()
            .filter_map(StoredCharge::charged)
            .filter_map(undo)
            .collect();
        let mut swap = record.swap(key, stored);
        (swap.new, swap.expires) = (Bytes::new(), now);
        self.swap(home, swap, &undos).await.map(drop)
    }
}
