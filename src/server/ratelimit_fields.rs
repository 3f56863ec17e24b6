//! The `RateLimit-Policy` and `RateLimit` fields of draft-ietf-httpapi-ratelimit-headers-10.

use crate::algorithm::Algorithm;
use crate::limiter::{Decision, LimitStatus, Verdict};
use crate::time::SECOND;

/// The most policies in one field.
const MAX_POLICIES: usize = 8;
const MAX_NAME_CHARACTERS: usize = 64;

/// The names and the values of the two fields, or nothing if no limit applies.
pub fn of(decision: &Decision) -> Vec<(&'static str, String)> {
    let (Some(tightest), Some(headline)) = (decision.tightest(), decision.headline()) else {
        return Vec::new();
    };
    if tightest.matched.check.limit.is_unlimited {
        return Vec::new();
    }
    let mut policies = vec![policy(decision, tightest)];
    for status in decision
        .limits
        .iter()
        .filter(|status| is_enforced(decision, status))
    {
        let policy = policy(decision, status);
        if policies.len() < MAX_POLICIES && !policies.iter().any(|(name, _)| *name == policy.0) {
            policies.push(policy);
        }
    }
    // A refused call may leave a rest that is too small for it, which must not invite another try.
    let remaining = if decision.verdict == Verdict::Refused {
        0
    } else {
        headline.remaining
    };
    let standing = format!(
        "\"{}\";r={remaining};t={}",
        policies[0].0,
        headline.reset.div_ceil(SECOND)
    );
    let policies: Vec<_> = policies
        .iter()
        .map(|(name, terms)| format!("\"{name}\";{terms}"))
        .collect();
    vec![
        ("ratelimit-policy", policies.join(", ")),
        ("ratelimit", standing),
    ]
}

/// The limit's short name, in the printable ASCII that a structured field allows.
pub fn policy_name(decision: &Decision, status: &LimitStatus) -> String {
    let name = decision.short_name(status);
    let plain = |letter: char| {
        if matches!(letter, ' '..='~') && !matches!(letter, '"' | '\\') {
            letter
        } else {
            '_'
        }
    };
    name.chars().take(MAX_NAME_CHARACTERS).map(plain).collect()
}

pub fn is_enforced(decision: &Decision, status: &LimitStatus) -> bool {
    !status.is_dry_run()
        && !status.matched.check.limit.is_unlimited
        && !decision.is_in_shadow(decision.descriptor_of(status))
}

/// A limit's name, and its parameters.
fn policy(decision: &Decision, status: &LimitStatus) -> (String, String) {
    let limit = &status.matched.check.limit;
    let terms = if limit.algorithm == Algorithm::InFlight {
        format!("q={};qu=\"concurrent-requests\"", limit.rate)
    } else {
        format!("q={};w={}", limit.rate, limit.window / SECOND)
    };
    (policy_name(decision, status), terms)
}
