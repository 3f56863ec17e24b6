//! The debug port: the console's page and data, and the reference's `/rlconfig` and `/stats`.

mod assets;
mod fleet;
mod lookup;
mod reference;
mod rules;
mod state;

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::middleware::{from_fn_with_state, map_request_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use serde::Deserialize;

use self::fleet::Fleet;
use super::access::{Endpoint, Permission, Scoped};
use super::app::App;
use super::http::{HttpError, Input, Service, off_worker, read_body, top};
use crate::bounds::MAX_DESCRIPTORS;
use crate::gate::parse_address;
use crate::rules::parse_descriptor;
use crate::wire::json::AtMost;

const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Deserialize)]
struct Filter {
    filter: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    domain: String,
    descriptors: AtMost<String, MAX_DESCRIPTORS>,
}

impl Scoped for Question {
    fn domain(&self) -> &[u8] {
        self.domain.as_bytes()
    }
}

/// On loopback the console is open, since only this machine can reach it.
pub fn service(app: Arc<App>, on_loopback: bool) -> Service {
    Service {
        routes: routes(app.clone(), on_loopback),
        app,
        endpoint_of: if on_loopback {
            |_| Some(Endpoint::open())
        } else {
            |path| Some(Endpoint::of_console(path))
        },
        certificates: None,
    }
}

fn routes(app: Arc<App>, on_loopback: bool) -> Router {
    let with_body = from_fn_with_state(app.clone(), read_body);
    let routes = assets::routes()
        .route("/api/state", get(current_state))
        .route(
            "/api/fleet",
            get(fleet).layer(Extension(Arc::<Fleet>::default())),
        )
        .route("/api/explain", post(explain).route_layer(with_body.clone()))
        .route("/api/top", post(top).route_layer(with_body.clone()))
        .route("/api/lookup", post(lookup::answer).route_layer(with_body))
        .route("/rlconfig", get(reference::rlconfig))
        .route("/stats", get(reference::stats))
        .layer(map_response(async |response: Response| {
            (
                [
                    (CONTENT_SECURITY_POLICY, POLICY),
                    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
                    (CACHE_CONTROL, "no-store"),
                ],
                response,
            )
        }));
    routes
        .layer(map_request_with_state(
            (app.clone(), on_loopback),
            refuse_foreign_host,
        ))
        .with_state(app)
}

/// A web page can point its own name at this server, and would then read clients' values from here. It cannot
/// do that with an address, or with a name that the operator has listed.
async fn refuse_foreign_host(
    State((app, on_loopback)): State<(Arc<App>, bool)>,
    request: Request,
) -> Result<Request, HttpError> {
    // The reference serves these two under any name, and the scrapers of a cluster use its service's.
    if !on_loopback && matches!(request.uri().path(), "/rlconfig" | "/stats") {
        return Ok(request);
    }
    let host = request
        .headers()
        .get(HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_known = |host: &str| {
        let mut names = app
            .settings
            .console_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"]);
        parse_address(host).is_some() || names.any(|name| host.eq_ignore_ascii_case(name))
    };
    match host {
        Some(host) if is_known(host.host()) => Ok(request),
        _ => Err(HttpError::new(
            StatusCode::FORBIDDEN,
            "the Host must be localhost, an IP address, or a name in --console-hosts",
        )),
    }
}

async fn current_state(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Query(Filter { filter }): Query<Filter>,
) -> Response {
    off_worker(move || Json(state::of(&app, &permission, &filter.unwrap_or_default()))).await
}

async fn fleet(
    State(app): State<Arc<App>>,
    Extension(fleet): Extension<Arc<Fleet>>,
    Extension(permission): Extension<Permission>,
) -> Json<serde_json::Value> {
    // A look goes on if the page stops waiting, so that the next request finds it.
    let look = tokio::spawn(async move {
        app.workers
            .run_large(fleet.show(app.clone(), permission))
            .await
    });
    Json(look.await.unwrap_or_default())
}

async fn explain(
    State(app): State<Arc<App>>,
    Extension(permission): Extension<Permission>,
    Input(question): Input<Question>,
) -> Result<Response, HttpError> {
    let rules = app.limiter.active()?;
    let explain = move |text: &String| {
        let entries = parse_descriptor(text)
            .map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error))?;
        let entries: Vec<_> = entries
            .iter()
            .map(|(key, value)| (key.as_bytes(), value.as_bytes()))
            .collect();
        let domain = question.domain.as_bytes();
        if permission.may_see_clients() {
            Ok(app.admin(&permission).explain(&rules, domain, &entries))
        } else {
            Ok(rules.rules.explain(domain, &entries))
        }
    };
    let descriptors = question.descriptors.0;
    Ok(off_worker(move || {
        descriptors
            .iter()
            .map(explain)
            .collect::<Result<Vec<_>, HttpError>>()
            .map(Json)
    })
    .await)
}
