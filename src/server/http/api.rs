//! `headgate.v1.Limiter` as JSON. The handlers' comments and attributes are the OpenAPI document.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use http::{HeaderMap, StatusCode};

use super::Input;
use super::body::PresentedInput;
use super::reply::{self, HttpError};
use crate::server::access::Permission;
use crate::server::app::App;
use crate::server::trace::Trace;
use crate::server::v1;
use crate::wire::headgate::v1::{
    CheckRequest, CheckResponse, RenewRequest, RenewResponse, ResetRequest, ResetResponse,
    SettleRequest, SettleResponse, TopRequest, TopResponse, UsageRequest, UsageResponse,
    WhyRequest, WhyResponse,
};

/// Spend from every limit that the descriptors match
#[utoipa::path(post, path = "/v1/check", request_body = CheckRequest, responses(
    (status = 200, description = "The call may go ahead.", body = CheckResponse),
    (status = 403, description = "A `deny` rule or a block refused the call.", body = CheckResponse),
    (status = 429, description = "A limit refused the call.", body = CheckResponse),
))]
pub async fn check(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    Input(request): Input<CheckRequest>,
) -> Result<Response, HttpError> {
    let mut trace = Trace::start(&app, "/v1/check", &headers);
    let (decision, reservation) = v1::check(&app, &request, None, &mut trace).await?;
    Ok(reply::verdict(
        &app.settings,
        &decision,
        Json(v1::answer_check(&request, &decision, reservation)),
        StatusCode::TOO_MANY_REQUESTS,
    ))
}

/// Report what is used and left of each limit, charging nothing
#[utoipa::path(post, path = "/v1/usage", request_body = UsageRequest, responses(
    (status = 200, description = "Where the limits stand.", body = UsageResponse),
))]
pub async fn usage(
    State(app): State<Arc<App>>,
    Input(request): Input<UsageRequest>,
) -> Result<Json<UsageResponse>, HttpError> {
    Ok(Json(v1::usage(&app, &request, None).await?))
}

/// Clear the descriptors' counters
#[utoipa::path(post, path = "/v1/reset", request_body = ResetRequest, responses(
    (status = 200, description = "What was cleared.", body = ResetResponse),
))]
pub async fn reset(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<ResetRequest>,
) -> Result<Json<ResetResponse>, HttpError> {
    Ok(Json(v1::reset(&app, &permission, &request, None).await?))
}

/// End a reservation, and correct its estimate to the true cost
#[utoipa::path(post, path = "/v1/settle", request_body = SettleRequest, responses(
    (status = 200, description = "How the reservation was found.", body = SettleResponse),
))]
pub async fn settle(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    input: PresentedInput<SettleRequest>,
) -> Result<Json<SettleResponse>, HttpError> {
    Ok(Json(v1::settle(&app, &permission, input.0, None).await?))
}

/// Start a reservation's timeout again
#[utoipa::path(post, path = "/v1/renew", request_body = RenewRequest, responses(
    (status = 200, description = "The reservation is open.", body = RenewResponse),
    (status = 404, description = "The reservation has ended.", body = HttpError),
))]
pub async fn renew(
    State(app): State<Arc<App>>,
    input: PresentedInput<RenewRequest>,
) -> Result<Json<RenewResponse>, HttpError> {
    Ok(Json(v1::renew(&app, &input.0, None).await?))
}

/// Tell one client's rule, record, usage and recent refusals
#[utoipa::path(post, path = "/v1/why", request_body = WhyRequest, responses(
    (status = 200, description = "The client's standing on all replicas.", body = WhyResponse),
))]
pub async fn why(
    State(app): State<Arc<App>>,
    Input(request): Input<WhyRequest>,
) -> Result<Json<WhyResponse>, HttpError> {
    Ok(Json(crate::server::why::answer(&app, request).await?))
}

/// List the clients that have lately asked most of this replica
#[utoipa::path(post, path = "/v1/top", request_body = TopRequest, responses(
    (status = 200, description = "The heaviest clients of each rule.", body = TopResponse),
))]
pub async fn top(
    State(app): State<Arc<App>>,
    Input(request): Input<TopRequest>,
) -> Result<Json<TopResponse>, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move { Ok(Json(crate::server::top::answer(&app, request)?)) })
        .await
}
