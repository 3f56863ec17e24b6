//! `headgate.v1.Limiter`, for gRPC and HTTP alike.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::access::Permission;
use super::app::App;
use super::trace::Trace;
use crate::algorithm::NO_CEILING;
use crate::limiter::{
    Api, Call, Costs, Decision, Descriptor, Error, Invalid, LimitStatus, Match, Override,
    Reservation, ReservationState, Verdict,
};
use crate::rules::Unit;
use crate::store::AnsweredBy;
use crate::time::{SECOND, show_time};
use crate::wire::headgate::v1 as wire;

pub async fn check(
    app: &App,
    request: &wire::CheckRequest,
    deadline: Option<Instant>,
    trace: &mut Trace,
) -> Result<(Decision, Option<Reservation>), Error> {
    let max_wait = Duration::try_from(request.max_wait.unwrap_or_default())
        .map_err(|_| Invalid::NegativeWait)?;
    let mut call = call(
        &request.domain,
        &request.descriptors,
        request.cost.unwrap_or(1),
    )?;
    let checked = app
        .limiter
        .check(&mut call, request.reserve, max_wait, deadline)
        .await;
    trace.note(call.domain, checked.as_ref().map(|(decision, _)| decision));

    checked
}

/// A request to settle or to renew, with its reservation read. Only then is its domain known.
pub struct Presented {
    pub reservation: Reservation,
    costs: Costs,
}

impl TryFrom<wire::SettleRequest> for Presented {
    type Error = Invalid;

    fn try_from(request: wire::SettleRequest) -> Result<Self, Invalid> {
        let costs = match (request.cost, request.costs) {
            (cost, costs) if costs.is_empty() => cost.into(),
            (None, costs) => Costs::OfDescriptors(costs),
            (Some(_), _) => return Err(Invalid::WrongCosts),
        };
        Ok(Self {
            reservation: Reservation::parse(&request.reservation)?,
            costs,
        })
    }
}

impl TryFrom<wire::RenewRequest> for Presented {
    type Error = Invalid;

    fn try_from(request: wire::RenewRequest) -> Result<Self, Invalid> {
        Ok(Self {
            reservation: Reservation::parse(&request.reservation)?,
            costs: Costs::AsEstimated,
        })
    }
}

pub async fn settle(
    app: &App,
    permission: &Permission,
    request: Presented,
    deadline: Option<Instant>,
) -> Result<wire::SettleResponse, Error> {
    let settled = app
        .limiter
        .settle(
            &request.reservation,
            request.costs,
            permission.covers_all(),
            deadline,
        )
        .await?;
    let found = match settled.state {
        ReservationState::Open => "open",
        ReservationState::Ended => "ended",
        ReservationState::Forfeited => "timed_out",
        ReservationState::Unknown => "unknown",
    };
    Ok(wire::SettleResponse {
        found: found.into(),
        degraded: settled.degraded,
    })
}

pub async fn renew(
    app: &App,
    request: &Presented,
    deadline: Option<Instant>,
) -> Result<wire::RenewResponse, Error> {
    app.limiter.renew(&request.reservation, deadline).await?;
    Ok(wire::RenewResponse {})
}

pub async fn usage(
    app: &App,
    request: &wire::UsageRequest,
    deadline: Option<Instant>,
) -> Result<wire::UsageResponse, Error> {
    let call = call(&request.domain, &request.descriptors, 0)?;
    let usage = app.limiter.admin("").usage(&call, deadline).await?;
    Ok(wire::UsageResponse {
        limits: limits(&usage),
        degraded: usage.degraded,
        unknown_domain: !usage.has_domain,
        secret_keys: secret_keys(&usage, &request.domain, &request.descriptors),
        may_be_id: usage.may_be_of_an_id(&call),
    })
}

pub async fn reset(
    app: &App,
    permission: &Permission,
    request: &wire::ResetRequest,
    deadline: Option<Instant>,
) -> Result<wire::ResetResponse, Error> {
    let call = call(&request.domain, &request.descriptors, 0)?;
    let only = Some(&*request.limit).filter(|name| !name.is_empty());
    let cleared = app.admin(permission).reset(&call, only, deadline).await?;
    permission.log_accepted(&request.domain);
    let may_be_id = cleared.may_be_of_an_id(&call);
    Ok(wire::ResetResponse {
        limits: limits(&cleared),
        secret_keys: secret_keys(&cleared, &request.domain, &request.descriptors),
        may_be_id,
    })
}

/// The verdict in words.
pub fn message(decision: &Decision) -> String {
    let denying = decision
        .descriptors
        .iter()
        .find(|descriptor| descriptor.denies());
    match (decision.verdict, denying, decision.tightest()) {
        (Verdict::Denied, Some(descriptor), _) if descriptor.matched == Match::Blocked => {
            "denied, because the client is blocked".to_owned()
        }
        (Verdict::Denied, Some(descriptor), _) => {
            format!("denied by the rule {}", decision.rule_path(descriptor))
        }
        (Verdict::Refused, _, Some(status)) if status.reading.answered_by == AnsweredBy::Policy => {
            "refused, because the store gave no answer".to_owned()
        }
        (Verdict::Refused, _, Some(status)) if status.is_too_small() => {
            format!(
                "the limit {} is smaller than the call's cost",
                decision.name(status)
            )
        }
        (Verdict::Refused, _, Some(status)) if status.is_pool() => format!(
            "the pool {} is short, and this member has lately used {} with a weight of {}: retry in {} s",
            decision.name(status),
            status.reading.before,
            status.matched.check.limit.membership.weight,
            decision.retry_after().unwrap_or(0).div_ceil(SECOND)
        ),
        (Verdict::Refused, _, Some(status)) => {
            format!(
                "over the limit {}: retry in {} s",
                decision.name(status),
                decision.retry_after().unwrap_or(0).div_ceil(SECOND)
            )
        }
        (verdict, ..) if decision.is_held_back() => {
            format!("{}, because a rule file is held back", verdict.name())
        }
        (Verdict::Shadowed, ..)
            if decision
                .refusal()
                .and_then(|refusal| refusal.limit)
                .is_some_and(LimitStatus::is_dry_run) =>
        {
            "allowed, though a dry_run limit is over".to_owned()
        }
        (Verdict::Shadowed, ..) => "allowed, by shadow mode".to_owned(),
        _ if !decision.has_domain => "allowed, because no rules have this domain".to_owned(),
        (verdict, ..) => verdict.name().to_owned(),
    }
}

pub fn answer_check(
    request: &wire::CheckRequest,
    decision: &Decision,
    reservation: Option<Reservation>,
) -> wire::CheckResponse {
    wire::CheckResponse {
        secret_keys: secret_keys(decision, &request.domain, &request.descriptors),
        ..answer(decision, reservation)
    }
}

pub fn answer(decision: &Decision, reservation: Option<Reservation>) -> wire::CheckResponse {
    wire::CheckResponse {
        allowed: decision.verdict.allows(),
        denied: decision.verdict == Verdict::Denied,
        degraded: decision.degraded,
        retry_after_ms: decision.retry_after().unwrap_or(0).div_ceil(1000),
        limits: limits(decision),
        message: message(decision),
        reservation: reservation
            .map(|reservation| reservation.text())
            .unwrap_or_default(),
        unknown_domain: !decision.has_domain,
        secret_keys: Vec::new(),
    }
}

fn call<'a>(
    domain: &'a str,
    descriptors: &'a [wire::Descriptor],
    cost: u64,
) -> Result<Call<'a>, Invalid> {
    let descriptor = |given: &'a wire::Descriptor| {
        let entries = given.entries.iter().map(|entry| (&entry.key, &entry.value));
        Ok(Descriptor {
            limit: given.limit.as_ref().map(limit_override).transpose()?,
            has_own_cost: given.cost.is_some(),
            ..Descriptor::new(entries, given.cost.unwrap_or(cost))
        })
    };
    Ok(Call {
        api: Api::Direct,
        domain: domain.as_bytes(),
        descriptors: descriptors
            .iter()
            .map(descriptor)
            .collect::<Result<_, _>>()?,
    })
}

/// The keys of these descriptors whose values may not be shown.
pub fn secret_keys(
    decision: &Decision,
    domain: &str,
    descriptors: &[wire::Descriptor],
) -> Vec<String> {
    let keys = descriptors
        .iter()
        .flat_map(|descriptor| &descriptor.entries)
        .map(|entry| &entry.key);
    let secret: BTreeSet<_> = keys
        .filter(|key| decision.rules().hides(domain.as_bytes(), key.as_bytes()))
        .collect();
    secret.into_iter().cloned().collect()
}

pub fn limit_override(given: &wire::LimitOverride) -> Result<Override, Invalid> {
    let unit = Unit::ALL
        .into_iter()
        .find(|unit| unit.name().eq_ignore_ascii_case(&given.unit));
    Ok(Override {
        requests_per_unit: given.requests_per_unit,
        unit: unit.ok_or(Invalid::OverrideUnit)?,
        unit_multiplier: given.unit_multiplier,
    })
}

pub fn limits(decision: &Decision) -> Vec<wire::Limit> {
    let limit = |status: &LimitStatus| {
        let (origins, overage) = (decision.origins(status), status.matched.check.limit.overage);
        wire::Limit {
            weight: status.matched.check.limit.membership.weight.into(),
            unlimited: status.matched.check.limit.is_unlimited,
            size_until: origins.size_until.map(show_time).unwrap_or_default(),
            credit: status.credit(),
            overage: if overage == NO_CEILING { 0 } else { overage },
            unlimited_overage: overage == NO_CEILING,
            overage_source: origins.overage.name().into(),
            overage_until: origins.overage_until.map(show_time).unwrap_or_default(),
            descriptor: status.matched.descriptor as u32,
            name: decision.name(status),
            algorithm: status.matched.check.limit.algorithm.name().to_owned(),
            requests_per_window: status.matched.check.limit.rate,
            window_seconds: status.matched.check.limit.window / SECOND,
            size: status.reading.capacity,
            used: status.reading.after,
            remaining: status.remaining(),
            reset_ms: status.reading.reset.div_ceil(1000),
            over: status.reading.over,
            shadow: decision.descriptor_of(status).shadow || status.is_dry_run(),
            size_source: status.matched.source.name().to_owned(),
            locked: status.is_locked,
            calendar: status
                .matched
                .check
                .limit
                .calendar()
                .map_or("", |calendar| calendar.period.name())
                .to_owned(),
        }
    };
    decision.limits.iter().map(limit).collect()
}
