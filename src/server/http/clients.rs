//! `headgate.v1.Clients` as JSON. The handlers' comments and attributes are the OpenAPI document.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::{HttpError, Input};
use crate::server::access::Permission;
use crate::server::app::App;
use crate::server::clients;
use crate::wire::headgate::v1::{
    ClientRequest, CreditRequest, CreditResponse, DeleteClientResponse, EraseClientResponse,
    EventsRequest, EventsResponse, GetClientResponse, GrantRequest, GrantResponse, LedgerRequest,
    LedgerResponse, ListClientsRequest, ListClientsResponse, SetClientsRequest, SetClientsResponse,
};

/// Set the given fields of clients' records, and keep the others
#[utoipa::path(post, path = "/v1/clients/set", request_body = SetClientsRequest, responses(
    (status = 200, description = "The records as they now are.", body = SetClientsResponse),
))]
pub async fn set(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<SetClientsRequest>,
) -> Result<Json<SetClientsResponse>, HttpError> {
    Ok(Json(clients::set(&app, &permission, request).await?))
}

/// Get one client's record
#[utoipa::path(post, path = "/v1/clients/get", request_body = ClientRequest, responses(
    (status = 200, description = "The record.", body = GetClientResponse),
    (status = 404, description = "The client has no record.", body = HttpError),
))]
pub async fn get(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<ClientRequest>,
) -> Result<Json<GetClientResponse>, HttpError> {
    Ok(Json(clients::get(&app, &permission, request).await?))
}

/// Delete one client's record
#[utoipa::path(post, path = "/v1/clients/delete", request_body = ClientRequest, responses(
    (status = 200, description = "Whether there was a record.", body = DeleteClientResponse),
))]
pub async fn delete(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<ClientRequest>,
) -> Result<Json<DeleteClientResponse>, HttpError> {
    Ok(Json(clients::delete(&app, &permission, request).await?))
}

/// Remove one client's record and every trace of its value
#[utoipa::path(post, path = "/v1/clients/erase", request_body = ClientRequest, responses(
    (status = 200, description = "The client's ID.", body = EraseClientResponse),
))]
pub async fn erase(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<ClientRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(clients::erase(&app, &permission, request).await?).into_response())
        })
        .await
}

/// List a domain's records
#[utoipa::path(post, path = "/v1/clients/list", request_body = ListClientsRequest, responses(
    (status = 200, description = "A page of records.", body = ListClientsResponse),
))]
pub async fn list(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<ListClientsRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(clients::list(&app, &permission, request).await?).into_response())
        })
        .await
}

/// Enlarge one fixed window until its current period ends, or take that back
#[utoipa::path(post, path = "/v1/clients/grant", request_body = GrantRequest, responses(
    (status = 200, description = "The grant that has this `id`.", body = GrantResponse),
    (status = 409, description = "The `id` stands for another grant.", body = HttpError),
))]
pub async fn grant(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<GrantRequest>,
) -> Result<Json<GrantResponse>, HttpError> {
    Ok(Json(clients::grant(&app, &permission, request).await?))
}

/// Change a quota's balance of prepaid hits
#[utoipa::path(post, path = "/v1/clients/credit", request_body = CreditRequest, responses(
    (status = 200, description = "The balance.", body = CreditResponse),
    (status = 409, description = "The `id` stands for another top-up.", body = HttpError),
))]
pub async fn credit(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<CreditRequest>,
) -> Result<Json<CreditResponse>, HttpError> {
    Ok(Json(clients::credit(&app, &permission, request).await?))
}

/// List what each client has used of one limit
#[utoipa::path(post, path = "/v1/ledger", request_body = LedgerRequest, responses(
    (status = 200, description = "A page of rows.", body = LedgerResponse),
))]
pub async fn ledger(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<LedgerRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(clients::ledger(&app, &permission, request).await?).into_response())
        })
        .await
}

/// List the changes and the thresholds of the last 30 days
#[utoipa::path(post, path = "/v1/events", request_body = EventsRequest, responses(
    (status = 200, description = "A page of events.", body = EventsResponse),
))]
pub async fn events(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<EventsRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(clients::events(&app, &permission, request).await?).into_response())
        })
        .await
}
