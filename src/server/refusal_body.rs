//! The body that a refused client reads. It is not told which rule denied it.

use serde_json::{Value, json};

use super::ratelimit_fields::{is_enforced, policy_name};
use super::{RefusalBody, v1};
use crate::limiter::{Decision, Verdict};
use crate::time::SECOND;

/// The problem type that the draft of the `RateLimit` fields defines.
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

impl RefusalBody {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Problem => "application/problem+json",
        }
    }

    /// It has no `status`, since the proxy chooses that.
    pub fn of(self, decision: &Decision) -> Value {
        let refusing = decision
            .tightest()
            .filter(|_| decision.verdict == Verdict::Refused);
        let Some((status, wait)) = refusing.zip(decision.retry_after()) else {
            return match self {
                Self::Json => json!({"message": "denied"}),
                Self::Problem => json!({"detail": "denied"}),
            };
        };
        let (message, seconds) = (v1::message(decision), wait.div_ceil(SECOND));
        match self {
            Self::Json => {
                json!({"message": message, "limit": decision.name(status), "retry_after_seconds": seconds})
            }
            Self::Problem => {
                let violated = decision
                    .limits
                    .iter()
                    .filter(|status| status.reading.over && is_enforced(decision, status));
                json!({
                    "type": QUOTA_EXCEEDED,
                    "title": "Quota exceeded",
                    "detail": message,
                    "violated-policies": violated.map(|status| policy_name(decision, status)).collect::<Vec<_>>(),
                    "retry_after_seconds": seconds,
                })
            }
        }
    }
}
