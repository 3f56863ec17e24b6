//! `ShouldRateLimit`: Envoy's messages to a call, and a decision back to them.

mod headers;
mod metadata;

use serde_json::Map;
use tokio::time::Instant;

use super::app::App;
use super::trace::Trace;
use super::{ApiSettings, ratelimit_fields};
use crate::limiter::{
    Api, Call, Cost, Decision, Descriptor, Error, Invalid, Match, MatchedDescriptor, Override,
};
use crate::rules::Unit;
use crate::time::{Micros, SECOND};
use crate::wire::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use crate::wire::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride;
use crate::wire::envoy::service::ratelimit::v3::rate_limit_response::{
    Code, DescriptorStatus, RateLimit,
};
use crate::wire::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use crate::wire::json::json_to_struct;

/// The units in the order of their numbers on the wire, from 1. An override cannot name the last.
const UNITS: [Unit; 7] = [
    Unit::Second,
    Unit::Minute,
    Unit::Hour,
    Unit::Day,
    Unit::Month,
    Unit::Year,
    Unit::Week,
];

pub async fn decide(
    app: &App,
    request: &RateLimitRequest,
    deadline: Option<Instant>,
    trace: &mut Trace,
) -> Result<RateLimitResponse, Error> {
    let descriptors = request
        .descriptors
        .iter()
        .map(|given| descriptor(given, request.hits_addend));
    let descriptors = descriptors
        .collect::<Result<_, _>>()
        .map_err(Error::from)
        .inspect_err(|error| app.limiter.observers.record_error(error))?;
    let call = Call {
        api: Api::Envoy,
        domain: &request.domain,
        descriptors,
    };
    let decided = app.limiter.decide(&call, deadline).await;
    trace.note(&request.domain, decided.as_ref());
    let decision = decided.as_ref().map_err(Error::clone)?;
    let mut answer = answer(&app.settings, decision);
    let mut fields = Map::new();
    if app.settings.dynamic_metadata {
        fields = metadata::metadata(request, &call, decision);
    }
    if app.settings.refusal_metadata
        && let Some(refused_by) = metadata::refused_by(decision)
    {
        fields.insert("refusedBy".into(), refused_by);
    }
    if !fields.is_empty() {
        answer.dynamic_metadata = Some(json_to_struct(fields));
    }
    Ok(answer)
}

fn answer(settings: &ApiSettings, decision: &Decision) -> RateLimitResponse {
    let retry_after = decision.retry_after();
    let statuses = decision
        .descriptors
        .iter()
        .map(|descriptor| status(decision, descriptor, retry_after));
    let mut answer = RateLimitResponse {
        overall_code: code(!decision.verdict.allows()),
        statuses: statuses.collect(),
        ..RateLimitResponse::default()
    };
    if settings.per_unit_headers {
        answer.response_headers_to_add = headers::per_unit(&answer.statuses);
    }
    if let Some(names) = &settings.response_headers {
        answer.response_headers_to_add.extend(headers::of_tightest(
            names,
            decision,
            &answer.statuses,
        ));
    }
    if let Some(names) = &settings.request_headers {
        answer.request_headers_to_add = headers::of_tightest(names, decision, &answer.statuses);
    }
    if settings.ratelimit_fields {
        let fields = ratelimit_fields::of(decision).into_iter();
        answer
            .response_headers_to_add
            .extend(fields.map(|(name, value)| headers::header(name, value)));
    }
    if let Some(body) = settings.refusal_body
        && !decision.verdict.allows()
    {
        answer
            .response_headers_to_add
            .push(headers::header("content-type", body.content_type()));
        if let Some(wait) = retry_after {
            answer
                .response_headers_to_add
                .push(headers::header("retry-after", wait.div_ceil(SECOND)));
        }
        answer.raw_body = body.of(decision).to_string().into();
    }
    answer
}

fn descriptor(given: &RateLimitDescriptor, request_hits: u32) -> Result<Descriptor<'_>, Invalid> {
    let hits = given.hits_addend.unwrap_or(request_hits.max(1).into());
    let limit = |&RateLimitOverride {
                     requests_per_unit,
                     unit,
                     unit_multiplier,
                 }: &_| match unit {
        1..=6 => Ok(Override {
            requests_per_unit: requests_per_unit.into(),
            unit: UNITS[unit as usize - 1],
            unit_multiplier,
        }),
        _ => Err(Invalid::OverrideUnit),
    };
    let mut descriptor = Descriptor {
        entries: given
            .entries
            .iter()
            .map(|entry| (&entry.key[..], &entry.value[..]))
            .collect(),
        cost: if given.is_negative_hits {
            Cost::Refund(hits)
        } else {
            Cost::Hits(hits)
        },
        limit: given.limit.as_ref().map(limit).transpose()?,
        masked_identity: None,
        has_own_cost: given.hits_addend.is_some(),
    };
    descriptor.read_reservation_entry(given.hits_addend);
    Ok(descriptor)
}

/// Envoy's fields have 32 bits.
fn clamped(amount: u64) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}

fn code(over: bool) -> i32 {
    if over { Code::OverLimit } else { Code::Ok }.into()
}

fn status(
    decision: &Decision,
    descriptor: &MatchedDescriptor,
    retry_after: Option<Micros>,
) -> DescriptorStatus {
    let over = decision.is_over(descriptor);
    let code = code(over && !descriptor.shadow);
    let is_extended = decision.rule(descriptor).is_some_and(|rule| rule.extended);
    // Envoy makes headers of its own from every limit that it is told of.
    let is_hidden = is_extended && decision.is_in_shadow(descriptor);
    let Some(tightest) = decision.tightest_of(descriptor).filter(|_| !is_hidden) else {
        let is_unlimited = descriptor.matched == Match::Unlimited;
        return DescriptorStatus {
            code,
            limit_remaining: if is_unlimited { u32::MAX } else { 0 },
            ..DescriptorStatus::default()
        };
    };
    let limit = &tightest.matched;
    // Envoy copies the name between quotes into a header, and does not check it.
    let name = limit
        .name
        .as_deref()
        .unwrap_or_default()
        .replace(|letter: char| letter.is_control() || letter == '"', "_");
    let unit = UNITS
        .iter()
        .position(|&unit| unit == limit.unit)
        .map_or(0, |index| index as i32 + 1);
    // Envoy shows the rate as the limit, so a bucket's larger burst must not show as remaining.
    let most_shown = if limit.account.is_some() {
        u64::MAX
    } else {
        limit.check.limit.rate
    };
    // Envoy's `Retry-After` comes from here, and the call may have used up another of its limits.
    let reset = retry_after
        .filter(|_| over && is_extended)
        .unwrap_or(tightest.reading.reset);
    DescriptorStatus {
        code,
        current_limit: Some(RateLimit {
            requests_per_unit: clamped(limit.check.limit.rate),
            unit,
            name,
            unit_multiplier: limit.unit_multiplier,
        }),
        limit_remaining: if over {
            0
        } else {
            clamped(tightest.remaining().min(most_shown))
        },
        // The time is rounded up, since Envoy drops the fraction.
        duration_until_reset: Some(prost_types::Duration {
            seconds: reset.div_ceil(SECOND) as i64,
            nanos: 0,
        }),
    }
}

#[cfg(test)]
mod tests;
