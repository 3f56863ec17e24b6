//! `/json`: `ShouldRateLimit` in proto3's JSON, where a field has two names and null is absent.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::Error;
use serde_json::{Value, json};

use super::{HttpError, Input};
use crate::bounds::{MAX_DESCRIPTORS, MAX_ENTRIES};
use crate::limiter;
use crate::server::access::Scoped;
use crate::server::app::App;
use crate::server::rls;
use crate::server::trace::Trace;
use crate::wire::envoy::config::core::v3::HeaderValue;
use crate::wire::envoy::extensions::common::ratelimit::v3::{
    RateLimitDescriptor, rate_limit_descriptor,
};
use crate::wire::envoy::service::ratelimit::v3::rate_limit_response::{
    Code, DescriptorStatus, RateLimit,
};
use crate::wire::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use crate::wire::envoy::r#type::v3::RateLimitUnit;
use crate::wire::json::{AtMost, struct_to_json};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    domain: Option<String>,
    descriptors: Option<AtMost<Descriptor, MAX_DESCRIPTORS>>,
    #[serde(alias = "hitsAddend")]
    hits_addend: Option<Whole<u32>>,
}

impl Request {
    fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.descriptors.iter().flat_map(|list| &list.0)
    }
}

impl Scoped for Request {
    fn domain(&self) -> &[u8] {
        self.domain.as_deref().unwrap_or_default().as_bytes()
    }

    fn refunds(&self) -> Vec<limiter::Descriptor<'_>> {
        fn text(field: &Option<String>) -> &str {
            field.as_deref().unwrap_or_default()
        }
        let refunds = self
            .descriptors()
            .filter(|it| it.is_negative_hits == Some(true));
        refunds
            .map(|it| {
                let entries = it.entries.iter().flat_map(|list| &list.0);
                limiter::Descriptor::new(
                    entries.map(|entry| (text(&entry.key), text(&entry.value))),
                    0,
                )
            })
            .collect()
    }

    fn has_override(&self) -> bool {
        self.descriptors().any(|it| it.limit.is_some())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Descriptor {
    entries: Option<AtMost<Entry, MAX_ENTRIES>>,
    limit: Option<Override>,
    #[serde(alias = "hitsAddend")]
    hits_addend: Option<Whole<u64>>,
    #[serde(alias = "isNegativeHits")]
    is_negative_hits: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    key: Option<String>,
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Override {
    #[serde(alias = "requestsPerUnit")]
    requests_per_unit: Option<Whole<u32>>,
    unit: Option<Scalar>,
    #[serde(alias = "unitMultiplier")]
    unit_multiplier: Option<Whole<u32>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
enum Scalar {
    Whole(u64),
    Fraction(f64),
    Text(String),
}

/// A whole number, bare or in quotes.
struct Whole<T>(T);

impl<'de, T: TryFrom<u64>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let number = match Scalar::deserialize(input)? {
            Scalar::Whole(number) => Some(number),
            Scalar::Fraction(number) => Some(number as u64).filter(|&whole| whole as f64 == number),
            Scalar::Text(text) => text.parse().ok(),
        };
        let expected = || {
            D::Error::custom(format_args!(
                "expected a whole number of {} bits",
                8 * size_of::<T>()
            ))
        };
        number
            .and_then(|number| T::try_from(number).ok())
            .map(Self)
            .ok_or_else(expected)
    }
}

pub async fn decide(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Input(request): Input<Request>,
) -> Result<(StatusCode, Json<Value>), HttpError> {
    let request = RateLimitRequest {
        domain: request.domain.unwrap_or_default().into(),
        descriptors: request
            .descriptors
            .into_iter()
            .flat_map(|list| list.0)
            .map(descriptor)
            .collect(),
        hits_addend: request.hits_addend.map_or(0, |hits| hits.0),
    };
    let answer = rls::decide(
        &app,
        &request,
        None,
        &mut Trace::start(&app, "/json", &headers),
    )
    .await?;
    let status = if answer.overall_code() == Code::Ok {
        StatusCode::OK
    } else {
        StatusCode::TOO_MANY_REQUESTS
    };
    Ok((status, Json(response(&answer))))
}

fn descriptor(given: Descriptor) -> RateLimitDescriptor {
    let entry = |Entry { key, value }| rate_limit_descriptor::Entry {
        key: key.unwrap_or_default().into(),
        value: value.unwrap_or_default().into(),
    };
    let limit = |given: Override| rate_limit_descriptor::RateLimitOverride {
        requests_per_unit: given.requests_per_unit.map_or(0, |count| count.0),
        unit: match given.unit {
            Some(Scalar::Whole(number)) => number.try_into().unwrap_or(0),
            Some(Scalar::Text(name)) => RateLimitUnit::from_str_name(&name)
                .unwrap_or_default()
                .into(),
            Some(Scalar::Fraction(_)) | None => 0,
        },
        unit_multiplier: given.unit_multiplier.map(|count| count.0),
    };
    RateLimitDescriptor {
        entries: given
            .entries
            .into_iter()
            .flat_map(|list| list.0)
            .map(entry)
            .collect(),
        limit: given.limit.map(limit),
        hits_addend: given.hits_addend.map(|hits| hits.0),
        is_negative_hits: given.is_negative_hits.unwrap_or_default(),
    }
}

fn response(answer: &RateLimitResponse) -> Value {
    let limit = |limit: &RateLimit| {
        object([
            ("requestsPerUnit", limit.requests_per_unit.into()),
            ("unit", limit.unit().as_str_name().into()),
            ("name", limit.name.as_str().into()),
            ("unitMultiplier", limit.unit_multiplier.into()),
        ])
    };
    let status = |status: &DescriptorStatus| {
        object([
            ("code", status.code().as_str_name().into()),
            (
                "currentLimit",
                status.current_limit.as_ref().map(limit).into(),
            ),
            ("limitRemaining", status.limit_remaining.into()),
            (
                "durationUntilReset",
                status
                    .duration_until_reset
                    .map(|reset| reset.to_string())
                    .into(),
            ),
        ])
    };
    let headers = |headers: &[HeaderValue]| {
        headers
            .iter()
            .map(|header| json!({"key": header.key, "value": header.value}))
            .collect()
    };
    object([
        ("overallCode", answer.overall_code().as_str_name().into()),
        ("statuses", answer.statuses.iter().map(status).collect()),
        (
            "responseHeadersToAdd",
            headers(&answer.response_headers_to_add),
        ),
        (
            "requestHeadersToAdd",
            headers(&answer.request_headers_to_add),
        ),
        ("rawBody", BASE64_STANDARD.encode(&answer.raw_body).into()),
        (
            "dynamicMetadata",
            answer.dynamic_metadata.as_ref().map(struct_to_json).into(),
        ),
    ])
}

/// Leaves out the fields that hold their default.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let is_default =
        |value: &Value| value.is_null() || value == 0 || value == "" || *value == json!([]);
    fields
        .into_iter()
        .filter(|(_, value)| !is_default(value))
        .collect()
}
