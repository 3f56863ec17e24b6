//! Reserves, settles and renews for direct callers, who name a reservation by its text.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::Instant;

use super::plan::Purpose;
use super::reservation::{Costs, Settled};
use super::{ActiveRules, Call, Cost, Decision, Error, Limiter, Reservation, ReservationState};
use crate::rules::RuleLimit;

impl Limiter {
    /// Decides a direct caller's call. It is a reservation if the caller asks for one, or if it meets a limit on calls
    /// in flight. The reservation is returned if the call is allowed.
    pub async fn check(
        self: &Arc<Self>,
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
            let reservation = reservation.insert(Reservation::new(&active, call)?);
            for (position, descriptor) in call.descriptors.iter_mut().enumerate() {
                if let Cost::Hits(estimate) = descriptor.cost {
                    descriptor.cost = Cost::Reserve {
                        id: reservation.id(position),
                        estimate,
                    };
                }
            }
        }
        let decision = self.decide_within(call, max_wait, deadline).await?;
        let reservation = reservation
            .filter(|_| decision.verdict.allows())
            .map(|reservation| reservation.made_by(&decision));
        Ok((decision, reservation))
    }

    /// Frees a reservation's slots, and corrects its estimates to `costs`.
    ///
    /// A text says whose counters a secret value names, and nothing can check that. So if the store does not know the
    /// reservation, those are charged only for a caller that `may_charge_anyone`.
    pub async fn settle(
        self: &Arc<Self>,
        reservation: &Reservation,
        costs: Costs,
        may_charge_anyone: bool,
        deadline: Option<Instant>,
    ) -> Result<Settled, Error> {
        let identities = reservation.masked_identities();
        let call = reservation.settling_call(&identities, &reservation.spread(costs)?);
        let mut settling = Vec::new();
        for ((mut settle, stored), identity) in self
            .plan(&call, Purpose::Decide)?
            .settles
            .into_iter()
            .zip(reservation.places())
            .zip(&identities)
        {
            let Some((key, estimate)) = stored else {
                continue;
            };
            settle.key = key;
            if identity.is_some() && !may_charge_anyone {
                settle.limits.clear();
            }
            settling.push(self.start_settle(settle, estimate, deadline));
        }
        let all = join_all(settling).await;
        // A reservation is open only if all of its descriptors' are. One that met no limit has nothing that could end.
        let state = all
            .iter()
            .map(|settled| settled.state)
            .find(|&state| state != ReservationState::Open);
        Ok(Settled {
            state: state.unwrap_or(ReservationState::Open),
            degraded: all.iter().any(|settled| settled.degraded),
            freed_slots: Vec::new(),
        })
    }

    /// Starts an open reservation's timeout again.
    pub async fn renew(
        self: &Arc<Self>,
        reservation: &Reservation,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let renewals = reservation.places().flatten().map(|(key, _)| {
            let reservations = self.reservations.clone();
            let renewing = self
                .store
                .tasks
                .finish(deadline, async move { reservations.renew(key).await });
            async {
                renewing
                    .await
                    .unwrap_or_else(|| Err(crate::store::Failure::late()))
            }
        });
        if try_join_all(renewals.collect::<Vec<_>>())
            .await?
            .contains(&false)
        {
            return Err(Error::NotFound("the reservation has ended".into()));
        }
        Ok(())
    }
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
