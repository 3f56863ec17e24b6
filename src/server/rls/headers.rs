//! The headers that Envoy is asked to add.

use crate::limiter::Decision;
use crate::time::SECOND;
use crate::wire::envoy::config::core::v3::HeaderValue;
use crate::wire::envoy::service::ratelimit::v3::rate_limit_response::{
    Code, DescriptorStatus, RateLimit,
};

pub fn header(key: impl Into<String>, value: impl ToString) -> HeaderValue {
    HeaderValue {
        key: key.into(),
        value: value.to_string(),
    }
}

/// The limit, what remains of it and the seconds until its reset, under these names.
pub fn of_tightest(
    names: &[String; 3],
    decision: &Decision,
    statuses: &[DescriptorStatus],
) -> Vec<HeaderValue> {
    let mut rules = decision
        .descriptors
        .iter()
        .filter_map(|descriptor| decision.rule(descriptor));
    let values = if rules.any(|rule| rule.extended) {
        decision.headline().map(|headline| {
            [
                headline.size,
                headline.remaining,
                headline.reset.div_ceil(SECOND),
            ]
        })
    } else {
        as_the_reference(decision, statuses)
    };
    names
        .iter()
        .zip(values.into_iter().flatten())
        .map(|(name, value)| header(name, value))
        .collect()
}

/// The reference describes the last status that refuses, or else the first with least left.
fn as_the_reference(decision: &Decision, statuses: &[DescriptorStatus]) -> Option<[u64; 3]> {
    let limited = statuses
        .iter()
        .zip(&decision.descriptors)
        .filter(|(status, _)| status.current_limit.is_some());
    let refusing = limited.clone().rfind(|(status, descriptor)| {
        status.code() == Code::OverLimit && descriptor.quota.is_none()
    });
    let (status, _) = refusing.or_else(|| {
        // The reference takes the largest number to mean that nothing is limited.
        let countable = limited.filter(|(status, _)| status.limit_remaining < u32::MAX);
        countable.min_by_key(|(status, _)| status.limit_remaining)
    })?;
    Some([
        status.current_limit.as_ref()?.requests_per_unit.into(),
        status.limit_remaining.into(),
        status.duration_until_reset?.seconds.unsigned_abs(),
    ])
}

/// A pair such as `RateLimit-Limit-Seconds` and `RateLimit-Remaining-Seconds` for each unit, from its limit
/// with least left.
pub fn per_unit(statuses: &[DescriptorStatus]) -> Vec<HeaderValue> {
    let mut tightest: Vec<(&RateLimit, u32)> = Vec::new();
    for status in statuses {
        let Some(limit) = &status.current_limit else {
            continue;
        };
        match tightest
            .iter_mut()
            .find(|(known, _)| known.unit == limit.unit)
        {
            Some(known) if status.limit_remaining < known.1 => {
                *known = (limit, status.limit_remaining)
            }
            Some(_) => {}
            None => tightest.push((limit, status.limit_remaining)),
        }
    }
    let pair = |(limit, remaining): (&RateLimit, u32)| {
        let (initial, rest) = limit.unit().as_str_name().split_at(1);
        let units = format!("{initial}{}s", rest.to_ascii_lowercase());
        [
            header(format!("RateLimit-Limit-{units}"), limit.requests_per_unit),
            header(format!("RateLimit-Remaining-{units}"), remaining),
        ]
    };
    tightest.into_iter().flat_map(pair).collect()
}
