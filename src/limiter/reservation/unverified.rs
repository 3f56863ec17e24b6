//! Reservations whose signer's key this replica does not have.
//!
//! Such a text is genuine if the store knows one of its IDs. So a call waits for the key only if the store knows none.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Reservation, Settled, is_unknown};
use crate::algorithm::{Presenter, Standing};
use crate::limiter::plan::{Plan, Purpose};
use crate::limiter::{Call, Decision, Error, Invalid, LimitStatus, Limiter, ledger};
use crate::store::{AnsweredBy, Failure};

const UNANSWERED: Settled = Settled {
    standing: Standing::Unknown,
    degraded: true,
};

impl Limiter {
    /// A genuine reservation must be charged, so this goes on after the caller has hung up or its deadline has passed.
    pub(super) async fn settle_unverified(
        self: &Arc<Self>,
        reservation: &Reservation,
        cost: Option<u64>,
        deadline: Option<Instant>,
    ) -> Result<Settled, Error> {
        let (limiter, reservation) = (self.clone(), reservation.clone());
        let work = async move {
            let (start, stand_ins) = (Instant::now(), reservation.stand_ins());
            let unverified = reservation.settling_call(&stand_ins, cost, Presenter::Unverified);
            let verified = reservation.settling_call(&stand_ins, cost, Presenter::Direct);
            let mut decided = limiter.ask(&unverified, Purpose::Decide, deadline).await;
            if let Ok(decision) = &mut decided
                && let Err(error) = limiter
                    .charge_unknown(&reservation, &verified, decision)
                    .await
            {
                decided = Err(error);
            }
            limiter.record(&unverified, &decided, Some(start));
            decided.map(|decision| Settled::of(&decision))
        };
        self.store
            .finish(self.store.deadline_within(deadline), work)
            .await
            .unwrap_or(Ok(UNANSWERED))
    }

    /// Fails unless the reservation that a renewal's `decision` is about is genuine.
    pub(super) async fn confirm_renewal(
        self: &Arc<Self>,
        reservation: &Reservation,
        decision: &Decision,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let (limiter, reservation, is_known) =
            (self.clone(), reservation.clone(), is_known(decision));
        let work = async move { limiter.confirm(&reservation, is_known).await };
        let confirmed = self
            .store
            .finish(self.store.deadline_within(deadline), work)
            .await;
        confirmed.ok_or_else(Failure::late)?
    }

    /// An unverified settle, whose outcome is `first`, charges nothing for an unknown ID. If the reservation turns out
    /// to be genuine, this makes up for that with the `verified` call.
    async fn charge_unknown(
        self: &Arc<Self>,
        reservation: &Reservation,
        verified: &Call<'_>,
        first: &mut Decision,
    ) -> Result<(), Error> {
        let is_answered = |status: &LimitStatus| status.reading.answered_by == AnsweredBy::Store;
        if first.degraded && !first.reservations().any(is_answered) {
            return Ok(());
        }
        match self.confirm(reservation, is_known(first)).await {
            Ok(()) if first.reservations().any(is_unknown) => {
                first.degraded |= self.ask(verified, Purpose::Decide, None).await?.degraded;
            }
            Ok(()) => {}
            Err(Error::Store(failure)) => {
                first.degraded = true;
                self.note_missed_settle(verified, failure)?;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Makes sure that a reservation is genuine. Its key is fetched in either case, for the signer's other reservations.
    async fn confirm(
        self: &Arc<Self>,
        reservation: &Reservation,
        is_known: bool,
    ) -> Result<(), Error> {
        let signature = *reservation.signature();
        if is_known {
            let limiter = self.clone();
            tokio::spawn(async move { limiter.keyring.fetch_key(&signature).await });
            return Ok(());
        }
        self.keyring.fetch_key(&signature).await?;
        match self.presenter_of(reservation)? {
            Presenter::Unverified => Err(Invalid::ReservationSigner.into()),
            _ => Ok(()),
        }
    }

    /// Tells the metrics, the log and the ledgers of a settle that could not be verified.
    fn note_missed_settle(&self, call: &Call<'_>, failure: Failure) -> Result<(), Error> {
        let plan = Plan::new(self, call, Purpose::Decide)?;
        self.store.report_failure(&failure, plan.policy);
        for limit in plan
            .settlements
            .iter()
            .flat_map(|settlement| &settlement.limits)
        {
            ledger::note_missed(&plan.active, &limit.matched, self.store.now());
        }
        Ok(())
    }
}

/// Whether the store, or the `local` policy, knows any of a reservation's IDs.
fn is_known(decision: &Decision) -> bool {
    !decision.reservations().all(is_unknown)
}
