//! The console's lookup of one client.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use smallvec::smallvec;

use crate::algorithm::{Limit, NO_CEILING};
use crate::limiter::{Api, Call, Descriptor, Error, Invalid, LimitStatus, SizeSource, Verdict};
use crate::rules::{ClientId, DescriptorEntry, parse_descriptor_bytes, show_whole_descriptor};
use crate::server::access::Scoped;
use crate::server::app::{App, now_ms};
use crate::server::clients::shown_terms;
use crate::server::http::{HttpError, Input};
use crate::server::why::{self, Told};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Question {
    domain: String,
    descriptor: String,
}

impl Scoped for Question {
    fn domain(&self) -> &[u8] {
        self.domain.as_bytes()
    }
}

pub async fn answer(
    State(app): State<Arc<App>>,
    Input(Question { domain, descriptor }): Input<Question>,
) -> Result<Json<Value>, HttpError> {
    let entries = parse_descriptor_bytes(&descriptor)
        .map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error))?;
    let shared = app.clone();
    // Finding the cause of a miss takes longer the more rules there are.
    let lookup = async move {
        let entries: Vec<_> = entries
            .iter()
            .map(|(key, value)| (&key[..], &value[..]))
            .collect();
        card(&shared, domain.as_bytes(), &entries).await
    };
    Ok(Json(app.workers.run_large(lookup).await?))
}

/// What `why` tells, and what the console adds: the next call's verdict, the records, and the sizes that will return.
async fn card(app: &App, domain: &[u8], entries: &[DescriptorEntry<'_>]) -> Result<Value, Error> {
    let told = why::tell(app, domain, entries).await?;
    let active = app.limiter.active()?;

    let masked = active.rules.masked(domain, entries.iter().copied());
    let has_id = entries
        .iter()
        .any(|(key, value)| active.rules.hides(domain, key) && ClientId::parse(value).is_some());
    let mut card = json!(told.story);
    card["explanation"] = json!(told.explanation);
    card["whole_client"] = show_whole_descriptor(masked.entries()).into();
    card["needs_value"] = (told.story.cause == Invalid::SecretAsId.to_string()).into();
    card["may_be_id"] = (has_id && told.story.limits.is_empty()).into();
    card["records"] = told
        .terms
        .iter()
        .map(|terms| json!(shown_terms(terms)))
        .collect();
    card["now_ms"] = now_ms().into();
    card["next_call"] = next_call(&told).into();

    let Some(usage) = &told.usage else {
        return Ok(card);
    };
    let call = Call {
        api: Api::Direct,
        domain,
        descriptors: smallvec![Descriptor::new(entries.iter().copied(), 0)],
    };
    for (position, status) in usage.limits.iter().enumerate() {
        let limit = &mut card["limits"][position];
        limit["hit_cost"] = status.matched.hits_multiplier.into();
        limit["has_room"] = has_room(status).into();
        let grants_end = (status.matched.source == SizeSource::Grant)
            .then(|| status.reading.at + status.counter_reading().reset);
        let origins = usage.origins(status);
        for (field, time) in [
            ("after_size_until", origins.size_until),
            ("after_overage_until", origins.overage_until),
            ("after_grants", grants_end),
        ] {
            let Some(time) = time else { continue };
            let later = app.limiter.admin("").limits_at(&call, time + 1)?;
            if let Some(later) = later.iter().find(|later| later.name == status.matched.name) {
                limit[field] = sizes_from(time / 1000, &later.check.limit, later.source);
            }
        }
    }
    Ok(card)
}

/// A limit's sizes from `from_ms` on, under the names that the limit itself has for them.
fn sizes_from(from_ms: u64, limit: &Limit, source: SizeSource) -> Value {
    let is_overage_unlimited = limit.overage == NO_CEILING;
    json!({
        "from_ms": from_ms,
        "size": limit.capacity,
        "requests_per_window": limit.rate,
        "unlimited": limit.is_unlimited,
        "weight": limit.membership.weight,
        "size_source": source.name(),
        "overage": if is_overage_unlimited { 0 } else { limit.overage },
        "unlimited_overage": is_overage_unlimited,
    })
}

/// The verdict that a call of one hit would get now.
fn next_call(
    Told {
        story,
        explanation,
        usage,
        ..
    }: &Told,
) -> &'static str {
    let is_in_shadow = explanation.flags.iter().any(|flag| flag == "shadow");
    let Some(usage) = usage else {
        return if story.blocked && !is_in_shadow {
            Verdict::Denied.name()
        } else {
            "unknown"
        };
    };
    let mut full = usage
        .limits
        .iter()
        .filter(|status| !has_room(status))
        .peekable();
    let verdict = if !story.blocked && full.peek().is_none() {
        Verdict::Allowed
    } else if usage.is_in_shadow(&usage.descriptors[0]) {
        Verdict::Shadowed
    } else if story.blocked {
        Verdict::Denied
    } else if full.all(LimitStatus::is_dry_run) {
        Verdict::Shadowed
    } else {
        Verdict::Refused
    };
    verdict.name()
}

fn has_room(status: &LimitStatus) -> bool {
    !status.reading.over
        && (status.is_pool() || status.remaining() >= status.matched.hits_multiplier.into())
}
