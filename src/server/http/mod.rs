//! The HTTP port: its connections and its routes.

mod api;
mod backup;
mod body;
mod clients;
mod connection;
mod gate;
mod openapi;
mod reply;
mod rls_json;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use http::header::CONTENT_TYPE;
use http::{StatusCode, Uri};
use tokio::sync::Semaphore;

pub use self::api::top;
pub use self::body::{Input, read_body};
pub use self::connection::Service;
pub use self::reply::HttpError;
use super::access::Endpoint;
use super::app::App;
use super::certificates::Certificates;

/// The address at the other end of the connection.
#[derive(Clone, Copy)]
struct PeerAddress(std::net::IpAddr);

/// The HTTP port. A new route also needs a row in `access/endpoint.rs`.
pub fn public(app: Arc<App>, certificates: Option<Arc<Certificates>>) -> Service {
    let with_body = from_fn_with_state(app.clone(), read_body);
    let mut routes = Router::new();
    let json_routes = [
        ("/v1/check", post(api::check)),
        ("/v1/usage", post(api::usage)),
        ("/v1/reset", post(api::reset)),
        ("/v1/settle", post(api::settle)),
        ("/v1/renew", post(api::renew)),
        ("/v1/why", post(api::why)),
        ("/v1/top", post(api::top)),
        ("/v1/clients/set", post(clients::set)),
        ("/v1/clients/get", post(clients::get)),
        ("/v1/clients/delete", post(clients::delete)),
        ("/v1/clients/list", post(clients::list)),
        ("/v1/clients/grant", post(clients::grant)),
        ("/v1/ledger", post(clients::ledger)),
        ("/v1/clients/credit", post(clients::credit)),
        ("/v1/clients/erase", post(clients::erase)),
        ("/v1/events", post(clients::events)),
        ("/v1/backup", post(backup::backup)),
        ("/v1/restore", post(backup::restore)),
        ("/v1/outline", post(backup::outline)),
    ];
    for (path, handler) in json_routes {
        routes = routes.route(path, handler.route_layer(with_body.clone()));
    }
    let routes = routes
        .route("/healthcheck", any(healthcheck))
        .route("/livez", any(livez))
        .route("/metrics", get(metrics))
        .route("/json", any(rls_json::decide).layer(with_body))
        .route("/v1/gate/{domain}", any(gate::ask))
        .route("/openapi.json", get(openapi::document))
        .method_not_allowed_fallback(async || HttpError::wrong_method())
        .fallback(async || HttpError::no_such_path())
        .with_state(app.clone());
    Service {
        app,
        routes,
        endpoint_of: Endpoint::of_route,
        certificates,
    }
}

pub fn metrics_alone(app: Arc<App>, path: String) -> Service {
    // Not a route, since axum would read a pattern into the operator's path.
    let only = async move |app: State<Arc<App>>, uri: Uri| {
        if uri.path() == path {
            metrics(app).await
        } else {
            StatusCode::NOT_FOUND.into_response()
        }
    };
    let routes = Router::new()
        .fallback(move |app, uri| {
            let only = only.clone();
            async move { only(app, uri).await }
        })
        .with_state(app.clone());
    Service {
        app,
        routes,
        endpoint_of: |_| Some(Endpoint::open()),
        certificates: None,
    }
}

/// Runs work that grows with the rules or the series on another thread, so that calls do not wait for it.
pub async fn off_worker<T: IntoResponse>(work: impl FnOnce() -> T + Send + 'static) -> Response {
    // Each takes a thread and builds a whole page, so only a few run at once.
    static TURNS: Semaphore = Semaphore::const_new(2);
    let turn = TURNS.acquire().await;
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work().into_response()
    })
    .await;
    done.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn healthcheck(State(app): State<Arc<App>>) -> (StatusCode, String) {
    match app.why_unhealthy() {
        None => (StatusCode::OK, "OK".into()),
        Some(reason) => (StatusCode::INTERNAL_SERVER_ERROR, reason),
    }
}

/// Says only that a worker answers. A restart mends neither the store nor the rules, and would cut a
/// drain short.
async fn livez() -> &'static str {
    "OK"
}

async fn metrics(State(app): State<Arc<App>>) -> Response {
    off_worker(move || {
        (
            [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
            app.scrape(),
        )
    })
    .await
}
