//! `/openapi.json`, from the handlers and their types, with what all of them share.

use axum::Json;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{api, backup, clients, gate};
use crate::server::access::{Endpoint, GATE_TOKEN, Requirement};

#[derive(OpenApi)]
#[openapi(
    info(title = "Headgate", description = "Ask whether a call may go ahead."),
    paths(
        api::check,
        api::usage,
        api::reset,
        api::settle,
        api::renew,
        api::why,
        api::top,
        clients::set,
        clients::get,
        clients::delete,
        clients::list,
        clients::grant,
        clients::ledger,
        clients::credit,
        clients::erase,
        clients::events,
        backup::backup,
        backup::restore,
        backup::outline,
        gate::ask
    )
)]
struct Api;

const PROBLEMS: [(&str, &str); 4] = [
    ("400", "The request is malformed, or past a limit on input."),
    ("408", "The body took more than 10 s."),
    ("413", "The body is over 4 MiB."),
    (
        "503",
        "The store gave no answer under the `error` policy, or no rules are loaded yet.",
    ),
];

const HEADERS: [(&str, &str); 4] = [
    ("X-RateLimit-Limit", "The size of the tightest limit."),
    ("X-RateLimit-Remaining", "What is left of it."),
    ("X-RateLimit-Reset", "Seconds until it resets."),
    ("Retry-After", "Seconds until the same call would pass."),
];

pub async fn document() -> Json<Value> {
    let mut document = json!(Api::openapi());
    document["components"]["securitySchemes"]["admin_token"] =
        json!({"type": "http", "scheme": "bearer"});
    document["components"]["securitySchemes"]["caller_token"] =
        json!({"type": "http", "scheme": "bearer"});
    document["components"]["securitySchemes"]["gate_token"] =
        json!({"type": "apiKey", "in": "header", "name": GATE_TOKEN});
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in methods.as_object_mut().into_iter().flatten() {
            operation["tags"] = json!(["limiter"]);
            complete(&mut operation["responses"]);
            describe_access(path, operation);
        }
    }
    let gate = &mut document["paths"]["/v1/gate/{domain}"];
    for method in ["head", "post", "put", "patch", "delete", "options", "trace"] {
        gate[method] = gate["get"].clone();
        gate[method]["operationId"] = format!("gate_by_{method}").into();
    }
    Json(document)
}

/// Adds the credentials that a route takes, and the answers that refuse access.
fn describe_access(path: &str, operation: &mut Value) {
    let (verb, security) = match Endpoint::of_route(path).map(|endpoint| endpoint.requirement) {
        None | Some(Requirement::Open) => return,
        // The empty choice stands for a server without callers, a certificate and a network.
        Some(Requirement::Verb(verb)) if path.starts_with("/v1/gate/") => {
            (verb, json!([{}, {"gate_token": []}]))
        }
        Some(Requirement::Verb(verb)) => (verb, json!([{}, {"caller_token": []}])),
        Some(Requirement::VerbOrAdminToken(verb)) => {
            (verb, json!([{"admin_token": []}, {"caller_token": []}]))
        }
    };
    operation["security"] = security;
    let problem = json!({"$ref": "#/components/schemas/Problem"});
    let answer = |description: &str, schema: &Value| json!({"description": description, "content": {"application/json": {"schema": schema}}});
    let responses = &mut operation["responses"];
    responses["401"] = answer("The caller is unknown, or its token is wrong.", &problem);
    let forbidden = format!("The caller may not `{verb}` in this domain.");
    responses["403"] = match responses.get("403") {
        Some(denied) => {
            let description = denied["description"].as_str().unwrap_or_default();
            let schema = &denied["content"]["application/json"]["schema"];
            let either = json!({"anyOf": [schema, problem]});
            answer(&format!("{description} Or: {forbidden}"), &either)
        }
        None => answer(&forbidden, &problem),
    };
}

fn complete(responses: &mut Value) {
    let content = json!({"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
    for (status, description) in PROBLEMS {
        responses[status] = json!({"description": description, "content": content});
    }
    if responses.get("429").is_some() {
        for (status, headers) in [("200", &HEADERS[..3]), ("429", &HEADERS[..])] {
            for (name, description) in headers {
                let schema = json!({"type": "integer", "minimum": 0});
                let header = json!({"description": description, "required": status == "429", "schema": schema});
                responses[status]["headers"][name] = header;
            }
        }
    }
}
