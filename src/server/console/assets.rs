//! The files of the console's page, which are built into the binary.

use axum::Router;
use axum::routing::{MethodRouter, get};
use http::header::CONTENT_TYPE;

/// Pairs the path of each module with its text.
macro_rules! modules {
    ($($name:literal),+) => {
        [$((concat!("/script/", $name, ".js"), include_str!(concat!("script/", $name, ".js")))),+]
    };
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let page = asset("text/html; charset=utf-8", include_str!("index.html"));
    let style = asset("text/css; charset=utf-8", include_str!("console.css"));
    let mut routes = Router::new().route("/", page).route("/console.css", style);
    let modules = modules![
        "card",
        "clients",
        "dom",
        "explanation",
        "fleet",
        "format",
        "heaviest",
        "limit",
        "list",
        "load",
        "lookup",
        "main",
        "misses",
        "nearest",
        "pools",
        "rates",
        "request",
        "rules",
        "store",
        "story",
        "traffic",
        "verdict",
        "view"
    ];
    for (path, text) in modules {
        routes = routes.route(path, asset("text/javascript; charset=utf-8", text));
    }
    routes
}

fn asset<S: Clone + Send + Sync + 'static>(
    content_type: &'static str,
    text: &'static str,
) -> MethodRouter<S> {
    get(move || async move { ([(CONTENT_TYPE, content_type)], text) })
}
