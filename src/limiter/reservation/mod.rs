//! Reservations: a charge that is made when work starts, and corrected when it ends.
//!
//! A reserve is an ordinary call, after which `opening` stores a [`record::Record`] of what it charged. `settling`
//! reads that record, and swaps it for an ended one in the same step as it corrects the counters.

mod charge;
mod opening;
mod record;
mod settling;
mod text;

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;

use self::charge::Charged;
use self::record::Record;
pub use self::record::ReservationState;
pub use self::settling::Settled;
pub use self::text::{Costs, Reservation};
use crate::algorithm::Slots;
use crate::ledger::Ledgers;
use crate::store::{
    Action, AnsweredBy, Cause, Charge, Check, CounterKey, Failure, Readings, Store, Swap, Swapped,
};
use crate::telemetry::Metrics;

/// How many settles may wait for the store to come back.
const MAX_WAITING_SETTLES: usize = 20_000;
/// A swap is tried this often, if others keep changing the same reservation.
const MAX_ATTEMPTS: usize = 20;

pub struct Reservations {
    store: Store,
    ledgers: Arc<Ledgers>,
    metrics: Arc<Metrics>,
    retries: Arc<Semaphore>,
}

/// Where a record is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Home {
    Store,
    /// The store was away at the reserve, so only this replica knows it.
    Replica,
}

impl Reservations {
    pub fn new(store: Store, ledgers: Arc<Ledgers>, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            store,
            ledgers,
            metrics,
            retries: Arc::new(Semaphore::new(MAX_WAITING_SETTLES)),
        })
    }

    /// Starts an open reservation's timeout again. Returns whether it was open.
    pub async fn renew(&self, key: CounterKey) -> Result<bool, Failure> {
        let (home, mut stored) = self.read(key).await?;
        for _ in 0..MAX_ATTEMPTS {
            let now = self.store.now();
            let Some(mut record) =
                Record::from_stored(&stored, now).filter(|record| record.can_be_renewed(now))
            else {
                return Ok(false);
            };
            let mut charges: Vec<_> = record
                .charges
                .iter()
                .filter_map(|charge| charge.charged())
                .collect();
            let slots = charges.iter().filter(|charged| charged.is_slot());
            let moves = slots.filter_map(|slot| {
                Some([
                    (slot.place, slot.free_slot()?),
                    (slot.place, slot.check.then(Action::Take(Charge::Always), 1)),
                ])
            });
            let moves: Vec<_> = moves.flatten().collect();
            record.restart_timeout(now);
            set_slots_time(&mut record, &mut charges, now);
            let swap = record.swap(key, stored);
            let readings = match self.swap(home, swap.clone(), &moves).await? {
                Swapped::Done(readings) => readings,
                Swapped::Conflict(found) => {
                    stored = found;
                    continue;
                }
            };
            // The slots went by the store's clock, and a settle must free them under the same deadline.
            if let Some(moved) = readings.last()
                && Slots::deadline(record.timeout, moved.at) != record.deadline
                && moved.answered_by != AnsweredBy::Policy
            {
                set_slots_time(&mut record, &mut charges, moved.at);
                self.swap(home, record.swap(key, swap.new), &[]).await?;
            }
            return Ok(true);
        }
        Err(too_busy())
    }

    /// The stored record, which is empty if there is none.
    async fn read(&self, key: CounterKey) -> Result<(Home, Bytes), Failure> {
        if let Some(fallback) = self.store.counters.fallback()
            && let Swapped::Conflict(stored) = fallback.swap_locally(&Swap::read(key))
        {
            return Ok((Home::Replica, stored));
        }
        Ok(
            match self
                .store
                .counters
                .swap(Swap::read(key), Vec::new())
                .await?
            {
                Swapped::Conflict(stored) => (Home::Store, stored),
                Swapped::Done(_) => (Home::Store, Bytes::new()),
            },
        )
    }

    /// Swaps a record, and if that succeeds applies each check where its counter is. The readings are in their order.
    async fn swap(
        &self,
        home: Home,
        swap: Swap,
        checks: &[(AnsweredBy, Check)],
    ) -> Result<Swapped, Failure> {
        let is_local = |(place, _): &&(AnsweredBy, Check)| *place == AnsweredBy::LocalCount;
        let (local, in_store): (Vec<_>, Vec<_>) = checks.iter().partition(is_local);
        let [local, in_store] = [local, in_store].map(|checks| {
            checks
                .into_iter()
                .map(|(_, check)| check.clone())
                .collect::<Vec<_>>()
        });
        let swapped = match self
            .store
            .counters
            .fallback()
            .filter(|_| home == Home::Replica)
        {
            Some(fallback) => match fallback.swap_locally(&swap) {
                Swapped::Done(_) => {
                    Swapped::Done(self.store.follow_up(AnsweredBy::Store, &in_store).await)
                }
                conflict => conflict,
            },
            None => self.store.counters.swap(swap, in_store).await?,
        };
        let Swapped::Done(of_store) = swapped else {
            return Ok(swapped);
        };
        let (mut of_store, mut of_local) = (
            of_store.into_iter(),
            self.store
                .follow_up(AnsweredBy::LocalCount, &local)
                .await
                .into_iter(),
        );
        let in_order = checks.iter().filter_map(|check| {
            if is_local(&check) {
                of_local.next()
            } else {
                of_store.next()
            }
        });
        Ok(Swapped::Done(in_order.collect::<Readings>()))
    }
}

fn set_slots_time(record: &mut Record, charges: &mut [Charged], time: crate::time::Micros) {
    for slot in charges.iter_mut().filter(|charged| charged.is_slot()) {
        slot.taken_at = time;
    }
    record.charges = charges.iter().map(Into::into).collect();
}

fn too_busy() -> Failure {
    Cause::Overloaded.because("other calls kept changing this reservation")
}
