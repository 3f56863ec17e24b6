//! Settles one descriptor's reservation: frees its slots, corrects its counters, and bills the difference.

use std::sync::Arc;
use std::time::Duration;

use super::charge::{Charged, StoredCharge};
use super::record::{Record, ReservationState};
use super::{MAX_ATTEMPTS, Reservations, too_busy};
use crate::ledger::{Gap, GapCause};
use crate::limiter::lockout;
use crate::limiter::plan::Settle;
use crate::store::{AnsweredBy, Check, Failure, Reading, Swapped};
use crate::time::Micros;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// What a settle did.
#[derive(Clone, Debug)]
pub struct Settled {
    pub state: ReservationState,
    /// It has not taken effect, or not wholly.
    pub degraded: bool,
    pub freed_slots: Vec<(Check, Reading)>,
}

impl Settled {
    pub fn unanswered() -> Self {
        Self {
            state: ReservationState::Unknown,
            degraded: true,
            freed_slots: Vec::new(),
        }
    }
}

/// A settle, over all of its tries.
struct Settlement {
    settle: Settle,
    /// The hits that were billed already, if the store does not know the reservation.
    billed_if_unknown: u64,
    asked_at: Micros,
    token: u64,
    /// What the last try set out to do. Its reply may have been lost.
    last_try: Option<Corrections>,
}

/// What a settle does to a reservation's limits.
struct Corrections {
    state: ReservationState,
    /// The cost that stands.
    cost: u64,
    at: Micros,
    timeout: Micros,
    /// Each limit, with the position in `checks` of its correction and of its spent hits.
    limits: Vec<(Charged, Option<usize>, Option<usize>)>,
    checks: Vec<(AnsweredBy, Check)>,
}

impl Reservations {
    /// If the store gives no answer, the settle is tried again in the background for one timeout.
    pub async fn settle(self: &Arc<Self>, settle: Settle, billed_if_unknown: u64) -> Settled {
        let mut settlement = Settlement {
            settle,
            billed_if_unknown,
            asked_at: self.store.now(),
            token: fastrand::u64(1..),
            last_try: None,
        };
        let failure = match self.try_to_settle(&mut settlement).await {
            Ok(settled) => return settled,
            Err(failure) => failure,
        };
        self.note_failure(&failure);
        let Ok(permit) = self.retries.clone().try_acquire_owned() else {
            self.give_up(&settlement, GapCause::Overflow);
            return Settled::unanswered();
        };
        let reservations = self.clone();
        self.store.tasks.spawn(async move {
            let (store, _permit) = (&reservations.store, permit);
            while store.now() < settlement.asked_at + settlement.settle.timeout
                && !store.tasks.is_stopping()
            {
                tokio::time::sleep(RETRY_INTERVAL).await;
                if reservations.try_to_settle(&mut settlement).await.is_ok() {
                    return;
                }
            }
            reservations.give_up(&settlement, GapCause::StoreLost);
        });
        Settled::unanswered()
    }

    async fn try_to_settle(&self, settlement: &mut Settlement) -> Result<Settled, Failure> {
        let key = settlement.settle.key;
        let (home, mut stored) = self.read(key).await?;
        for _ in 0..MAX_ATTEMPTS {
            let known = Record::from_stored(&stored, settlement.asked_at);
            if known
                .as_ref()
                .is_some_and(|known| known.settled_by == settlement.token)
                && let Some(applied) = settlement.last_try.take()
            {
                return Ok(self.bill_and_lock(settlement, applied, &[]).await);
            }
            let (state, record) = Record::settled(
                known.as_ref(),
                settlement.settle.timeout,
                settlement.token,
                settlement.asked_at,
            );
            let corrections = settlement.corrections(state, known.as_ref(), self.store.now());
            if state == ReservationState::Unknown && corrections.limits.is_empty() {
                return Ok(Settled {
                    degraded: false,
                    ..Settled::unanswered()
                });
            }
            let checks = &settlement.last_try.insert(corrections).checks;
            match self.swap(home, record.swap(key, stored), checks).await? {
                Swapped::Conflict(found) => stored = found,
                Swapped::Done(readings) if let Some(applied) = settlement.last_try.take() => {
                    return Ok(self.bill_and_lock(settlement, applied, &readings).await);
                }
                Swapped::Done(_) => break,
            }
        }
        Err(too_busy())
    }

    /// Bills a settle that has taken effect, and starts the lockouts that are due. There are no `readings` if its reply was lost.
    async fn bill_and_lock(
        &self,
        settlement: &Settlement,
        applied: Corrections,
        readings: &[Reading],
    ) -> Settled {
        let reading_at = |position: Option<usize>| readings.get(position?);
        let mut settled = Settled {
            state: applied.state,
            degraded: readings
                .iter()
                .any(|reading| reading.answered_by != AnsweredBy::Store),
            freed_slots: Vec::new(),
        };
        self.metrics
            .reservations_settled
            .inc_by((applied.state == ReservationState::Open).into());
        for (charged, correction, spent) in &applied.limits {
            let reading = reading_at(*correction);
            if charged.is_slot()
                && let Some(reading) = reading
            {
                self.metrics
                    .reservations_timed_out
                    .inc_by(reading.timed_out);
                settled.freed_slots.push((charged.check.clone(), *reading));
            }
            if let Some((account, usage)) = charged.bill_for(applied.cost, reading, applied.at) {
                let period_end = usage
                    .end
                    .unwrap_or_else(|| account.limit.window_end(usage.at));
                if settlement.asked_at <= period_end + applied.timeout {
                    self.ledgers.bill(account, usage);
                } else {
                    let client: Vec<_> = account.name.ids().map(|id| id.to_string()).collect();
                    tracing::warn!(
                        client = client.join(","),
                        hits = usage.hits,
                        "did not bill a settle, because its period is final"
                    );
                }
            }
            if let Some((lockout, spent)) = charged.lockout.zip(reading_at(*spent))
                && lockout::is_spent(spent, spent.after, charged.hits_multiplier)
            {
                lockout
                    .start(&self.store, spent.answered_by, spent.wait)
                    .await;
            }
        }
        settled
    }

    /// The estimate stands, so the bill may be wrong for the time in which it may have been reserved.
    fn give_up(&self, settlement: &Settlement, cause: GapCause) {
        let Settlement {
            settle, asked_at, ..
        } = settlement;
        let accounts = settle
            .limits
            .iter()
            .filter_map(|limit| limit.account.as_ref());
        // A settle that met no rule may be of any ledger.
        let ledgers = accounts
            .map(|account| Some(account.ledger))
            .chain(settle.limits.is_empty().then_some(None));
        for ledger in ledgers.filter(|_| settle.cost.is_some()) {
            self.ledgers.note_gap(
                ledger,
                Gap {
                    from: asked_at.saturating_sub(settle.timeout),
                    to: *asked_at,
                    cause,
                },
            );
        }
    }
}

impl Settlement {
    /// The settle table of docs/reservations.md.
    fn corrections(
        &self,
        state: ReservationState,
        known: Option<&Record>,
        now: Micros,
    ) -> Corrections {
        let (given, estimate) = (self.settle.cost, known.map_or(0, |known| known.estimate));
        let (cost, charges) = match (state, given) {
            (ReservationState::Ended, _) | (ReservationState::Unknown, None) => (0, Vec::new()),
            (ReservationState::Unknown, Some(cost)) => (cost, self.current_limits(cost)),
            (ReservationState::Open, _) => (given.unwrap_or(estimate), self.reserved_limits(known)),
            (ReservationState::Forfeited, _) => (
                given.unwrap_or(0).max(estimate),
                self.reserved_limits(known),
            ),
        };
        // A slot that has timed out is free already, and giving it back only lets the store see that.
        let frees_slots = state == ReservationState::Open
            || known.is_some_and(|known| !known.is_open(self.asked_at));
        let timeout = known.map_or(self.settle.timeout, |known| known.timeout);
        let mut corrections = Corrections {
            state,
            cost,
            at: now,
            timeout,
            limits: Vec::new(),
            checks: Vec::new(),
        };
        for charged in charges {
            let mut add = |check: Option<Check>| {
                corrections.checks.push((charged.place, check?));
                Some(corrections.checks.len() - 1)
            };
            let correction = add(if charged.is_slot() {
                charged.free_slot().filter(|_| frees_slots)
            } else {
                charged.correction(estimate, cost, now)
            });
            let spent = add(charged
                .lockout
                .filter(|_| cost > 0)
                .map(|lockout| lockout.spend(&charged.check.limit, charged.hits(cost))));
            corrections.limits.push((charged, correction, spent));
        }
        corrections
    }

    /// The limits that the reserve charged. One that still exists has its size and its credit of now.
    fn reserved_limits(&self, known: Option<&Record>) -> Vec<Charged> {
        let mut charges: Vec<_> = known
            .into_iter()
            .flat_map(|known| &known.charges)
            .filter_map(StoredCharge::charged)
            .collect();
        for charged in charges.iter_mut().filter(|charged| charged.bill.is_some()) {
            if let Some(current) = self
                .settle
                .limits
                .iter()
                .find(|limit| limit.check.key == charged.check.key)
            {
                charged.check.limit = current.check.limit.clone();
                if let Some((account, _)) = &mut charged.bill {
                    Arc::make_mut(account).limit.credit = current.check.limit.credit;
                }
            }
        }
        charges
    }

    /// The limits of a reservation that the store does not know. Nothing is given back, so its bill only rises.
    fn current_limits(&self, cost: u64) -> Vec<Charged> {
        let mut charges: Vec<_> = self
            .settle
            .limits
            .iter()
            .map(|limit| Charged::new(limit, None, self.asked_at))
            .filter(|charged| !charged.is_slot())
            .collect();
        for charged in &mut charges {
            let billed = charged.hits(self.billed_if_unknown.min(cost));
            if let Some((_, usage)) = &mut charged.bill {
                usage.hits = billed as i64;
            }
        }
        charges
    }
}
