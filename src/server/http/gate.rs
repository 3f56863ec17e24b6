//! `/v1/gate/{domain}`: a proxy asks about the HTTP request that its headers describe.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::{HeaderMap, HeaderValue, StatusCode};
use ipnet::IpNet;
use serde::Deserialize;

use super::PeerAddress;
use super::reply::{self, HttpError};
use crate::gate::{HttpRequest, parse_address};
use crate::limiter::{Api, Call, Descriptor, Verdict};
use crate::server::access::Permission;
use crate::server::app::App;
use crate::server::trace::Trace;
use crate::server::{RefusalBody, v1};
use crate::telemetry::Throttle;
use crate::wire::headgate::v1::CheckResponse;

const VERDICT: &str = "x-headgate-verdict";

static UNTRUSTED_PROXY: LazyLock<Throttle> =
    LazyLock::new(|| Throttle::new(Duration::from_secs(60)));

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// The status of a refusal. nginx's `auth_request` passes 403 along, but not 429.
    #[param(inline, nullable = false)]
    refusal_status: Option<RefusalStatus>,
}

#[derive(Clone, Copy, Deserialize, utoipa::ToSchema)]
enum RefusalStatus {
    #[serde(rename = "403")]
    Forbidden,
    #[serde(rename = "429")]
    TooManyRequests,
}

/// Decide on the HTTP request that a proxy describes in its forwarding headers
///
/// Every method does the same, also those that OpenAPI cannot list. `X-Headgate-Verdict` is `allowed`, `refused`, `denied` or `unavailable`.
#[utoipa::path(get, path = "/v1/gate/{domain}", operation_id = "gate", params(
    ("domain" = String, Path, description = "The domain whose `gate` section makes the descriptors.", min_length = 1),
    Options,
), responses(
    (status = 200, description = "The request may go ahead.", body = CheckResponse),
    (status = 403, description = "A `deny` rule refused it, or a limit did under `refusal_status`.", body = CheckResponse),
    (status = 404, description = "No rules have this domain.", body = HttpError),
    (status = 429, description = "A limit refused it.", body = CheckResponse),
))]
pub async fn ask(
    State(app): State<Arc<App>>,
    Extension(PeerAddress(peer)): Extension<PeerAddress>,
    Extension(permission): Extension<Permission>,
    domain: Result<Path<String>, PathRejection>,
    options: Result<Query<Options>, QueryRejection>,
    headers: HeaderMap,
) -> Response {
    let decided = async {
        let Path(domain) =
            domain.map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
        app.authorize(&permission, &domain)?;
        let Query(options) =
            options.map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
        let refusal = match options.refusal_status {
            Some(RefusalStatus::Forbidden) => StatusCode::FORBIDDEN,
            Some(RefusalStatus::TooManyRequests) | None => StatusCode::TOO_MANY_REQUESTS,
        };
        decide(&app, &domain, peer, &headers, refusal).await
    };
    match decided.await {
        Ok((verdict, response)) => {
            let verdict = if verdict.allows() {
                Verdict::Allowed
            } else {
                verdict
            };
            ([(VERDICT, verdict.name())], response).into_response()
        }
        Err(problem) => (
            problem
                .status
                .is_server_error()
                .then_some([(VERDICT, "unavailable")]),
            problem,
        )
            .into_response(),
    }
}

async fn decide(
    app: &App,
    domain: &str,
    peer: IpAddr,
    headers: &HeaderMap,
    refusal: StatusCode,
) -> Result<(Verdict, Response), HttpError> {
    let active = app.limiter.active()?;
    let rules = active.rules.domain(domain.as_bytes());
    if rules.is_none() && !active.rules.is_held_back(domain.as_bytes()) {
        return Err(HttpError::new(
            StatusCode::NOT_FOUND,
            format_args!("no rules have the domain {domain:?}"),
        ));
    }
    let client = client(peer, headers, &app.settings.trusted_proxies);
    if headers.contains_key("x-forwarded-for")
        && !app
            .settings
            .trusted_proxies
            .iter()
            .any(|network| network.contains(&peer))
        && UNTRUSTED_PROXY.admit().is_some()
    {
        tracing::warn!(%peer, "the gate ignores X-Forwarded-For from this peer, so all clients behind it count as one. If it is your proxy, add it to --trusted-proxies");
    }
    let request = HttpRequest {
        client: Some(client),
        uri: agreed(headers, ["x-forwarded-uri", "x-original-uri"])?,
        method: agreed(headers, ["x-forwarded-method", "x-original-method"])?,
        host: headers
            .get("x-forwarded-host")
            .or(headers.get("host"))
            .map(HeaderValue::as_bytes),
        headers,
    };
    if request.has_ambiguous_path() {
        return Err(HttpError::new(
            StatusCode::BAD_REQUEST,
            "the path has `..` beside an encoded slash or a parameter",
        ));
    }
    let found = match rules {
        Some(rules) => request.descriptors(&active.rules, rules),
        // The failure policy answers, whatever the descriptor is.
        None => vec![vec![("remote_address", client.to_string().into_bytes())]],
    };
    if found.is_empty() {
        let message = "allowed: the request lacks a source of every descriptor".to_owned();
        let answer = CheckResponse {
            allowed: true,
            message,
            ..CheckResponse::default()
        };
        return Ok((Verdict::Allowed, Json(answer).into_response()));
    }
    let descriptors = found
        .iter()
        .map(|entries| Descriptor::new(entries.iter().map(|(key, value)| (*key, value)), 1));
    let call = Call {
        api: Api::Gate,
        domain: domain.as_bytes(),
        descriptors: descriptors.collect(),
    };
    let mut trace = Trace::start(app, "/v1/gate/{domain}", headers);
    let decided = app.limiter.decide(&call, None).await;
    trace.note(call.domain, decided.as_ref());
    let decision = decided?;
    let body = match app.settings.refusal_body {
        Some(body @ RefusalBody::Problem) if !decision.verdict.allows() => (
            [(http::header::CONTENT_TYPE, body.content_type())],
            Json(body.of(&decision)),
        )
            .into_response(),
        _ => Json(v1::answer(&decision, None)).into_response(),
    };
    Ok((
        decision.verdict,
        reply::verdict(&app.settings, &decision, body, refusal),
    ))
}

/// Walks back from the peer for as long as each hop is trusted to name the one before it.
fn client(peer: IpAddr, headers: &HeaderMap, trusted: &[IpNet]) -> IpAddr {
    let lines = headers.get_all("x-forwarded-for").into_iter().rev();
    let mut hops = lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
    let mut nearest = peer;
    while trusted.iter().any(|network| network.contains(&nearest))
        && let Some(hop) = hops
            .next()
            .and_then(|hop| parse_address(str::from_utf8(hop).ok()?))
    {
        nearest = hop;
    }
    nearest
}

/// A proxy sets one of these headers and may pass on a client's forgery of the other, so they must agree.
fn agreed<'a>(headers: &'a HeaderMap, names: [&str; 2]) -> Result<Option<&'a [u8]>, HttpError> {
    let mut values = names.into_iter().flat_map(|name| headers.get_all(name));
    let first = values.next();
    if values.any(|value| Some(value) != first) {
        return Err(HttpError::new(
            StatusCode::BAD_REQUEST,
            format_args!("{} disagree", names.join(" and ")),
        ));
    }
    Ok(first.map(HeaderValue::as_bytes))
}
