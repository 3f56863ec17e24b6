//! Reserves, settles and renews for direct callers.

mod keyring;
mod text;
mod unverified;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use self::keyring::Authenticity;
pub(super) use self::keyring::Keyring;
pub use self::text::Reservation;
use super::active::ActiveRules;
use super::plan::Purpose;
use super::{Call, Cost, Decision, Error, Invalid, LimitStatus, Limiter};
use crate::algorithm::{Presenter, Standing};
use crate::rules::RuleLimit;
use crate::store::{AnsweredBy, Cause};

/// What a settle found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settled {
    pub standing: Standing,
    /// The store gave no answer, so the reservation will time out.
    pub degraded: bool,
}

impl Settled {
    fn of(decision: &Decision) -> Self {
        Self {
            standing: standing_of(decision),
            degraded: decision.degraded,
        }
    }
}

impl Limiter {
    /// Decides a direct caller's call. It is a reservation if the caller asks for one, or if it meets a limit on calls
    /// in flight. The reservation is returned if the call is allowed.
    pub async fn check(
        &self,
        call: &mut Call<'_>,
        reserve: bool,
        max_wait: Duration,
        deadline: Option<Instant>,
    ) -> Result<(Decision, Option<Reservation>), Error> {
        let mut reservation = None;
        if let Ok(active) = self.active()
            && call.validate().is_ok()
            && (reserve || meets_limit_in_flight(&active, call))
        {
            let reservation = reservation.insert(Reservation::new(&active, call, &self.keyring)?);
            for (descriptor, id) in call.descriptors.iter_mut().zip(reservation.ids()) {
                if let Cost::Hits(estimate) = descriptor.cost {
                    descriptor.cost = Cost::Reserve { id, estimate };
                }
            }
        }
        let decision = self.decide_within(call, max_wait, deadline).await?;
        let reservation = reservation.filter(|_| decision.verdict.allows());
        Ok((decision, reservation))
    }

    /// Lets other replicas verify this one's reservations. Call it before the text of one leaves the process.
    pub async fn share_signing_key(&self, decision: &Decision, deadline: Option<Instant>) {
        self.keyring.start_publishing();
        // The store can vouch for a reservation that it holds, and a wait would give its caller time to hang up on it.
        if decision.reservations().next().is_none()
            && let Some(deadline) = self.store.deadline_within(deadline)
        {
            let _ = timeout_at(deadline, self.keyring.first_publication()).await;
        }
    }

    /// Frees a reservation's slots, and corrects its estimate to `cost`.
    pub async fn settle(
        self: &Arc<Self>,
        reservation: &Reservation,
        cost: Option<u64>,
        deadline: Option<Instant>,
    ) -> Result<Settled, Error> {
        let presenter = self.presenter_of(reservation)?;
        if presenter == Presenter::Unverified {
            return self.settle_unverified(reservation, cost, deadline).await;
        }
        let stand_ins = reservation.stand_ins();
        let call = reservation.settling_call(&stand_ins, cost, presenter);
        Ok(Settled::of(&self.decide(&call, deadline).await?))
    }

    /// Starts an open reservation's timeout again.
    pub async fn renew(
        self: &Arc<Self>,
        reservation: &Reservation,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let presenter = self.presenter_of(reservation)?;
        let stand_ins = reservation.stand_ins();
        let decision = self
            .ask(
                &reservation.call(&stand_ins, Cost::Renew),
                Purpose::Decide,
                deadline,
            )
            .await?;
        for status in decision.reservations() {
            self.metrics
                .reservations_timed_out
                .inc_by(status.reading.timed_out.into());
        }
        let is_unanswered = |status: &LimitStatus| {
            status.reading.answered_by != AnsweredBy::Store && is_unknown(status)
        };
        if decision.reservations().any(is_unanswered) {
            return Err(Cause::Down
                .because("the reservation was not renewed")
                .into());
        }
        if presenter == Presenter::Unverified {
            self.confirm_renewal(reservation, &decision, deadline)
                .await?;
        }
        match standing_of(&decision) {
            Standing::Open => Ok(()),
            _ => Err(Error::NotFound("the reservation has ended".into())),
        }
    }

    /// Checks the signature with the keys that this replica has.
    fn presenter_of(&self, reservation: &Reservation) -> Result<Presenter, Invalid> {
        match reservation.authenticity(&self.keyring) {
            Authenticity::Genuine => Ok(Presenter::Direct),
            Authenticity::UnknownSigner => Ok(Presenter::Unverified),
            Authenticity::Forged => Err(Invalid::Reservation),
        }
    }
}

fn is_unknown(status: &LimitStatus) -> bool {
    status.reading.standing == Standing::Unknown
}

/// A reservation is open only if all of its descriptors' are. One that met no limit has nothing that could end.
fn standing_of(decision: &Decision) -> Standing {
    let mut standings = decision
        .reservations()
        .map(|status| status.reading.standing);
    standings
        .find(|&standing| standing != Standing::Open)
        .unwrap_or(Standing::Open)
}

fn meets_limit_in_flight(active: &ActiveRules, call: &Call<'_>) -> bool {
    let Some(domain) = active
        .rules
        .domain(call.domain)
        .filter(|domain| domain.limits_in_flight)
    else {
        return false;
    };
    let rules = call
        .descriptors
        .iter()
        .filter_map(|descriptor| active.rules.find(domain, descriptor.entries()));
    rules
        .flat_map(|rule| rule.limits())
        .any(RuleLimit::is_in_flight)
}
