//! The calls about a whole server, as JSON. The handlers' comments and attributes are the OpenAPI document.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::{HttpError, Input};
use crate::server::access::Permission;
use crate::server::app::App;
use crate::server::backup;
use crate::wire::headgate::v1::{
    BackupRequest, BackupResponse, OutlineRequest, OutlineResponse, RestoreRequest, RestoreResponse,
};

/// Read a backup, for `headgate backup`
#[utoipa::path(post, path = "/v1/backup", request_body = BackupRequest, responses(
    (status = 200, description = "A page of entries.", body = BackupResponse),
))]
pub async fn backup(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<BackupRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(backup::backup(&app, &permission, request).await?).into_response())
        })
        .await
}

/// Take one step of `headgate restore`
#[utoipa::path(post, path = "/v1/restore", request_body = RestoreRequest, responses(
    (status = 200, description = "The step has been taken.", body = RestoreResponse),
))]
pub async fn restore(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<RestoreRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(backup::restore(&app, &permission, request).await?).into_response())
        })
        .await
}

/// Describe the rules in force, for `headgate diff`
#[utoipa::path(post, path = "/v1/outline", request_body = OutlineRequest, responses(
    (status = 200, description = "The outline.", body = OutlineResponse),
))]
pub async fn outline(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(request): Input<OutlineRequest>,
) -> Result<Response, HttpError> {
    let workers = app.workers.clone();
    workers
        .run_large(async move {
            Ok(Json(backup::outline(&app, &permission, request).await?).into_response())
        })
        .await
}
