//! Every route in the OpenAPI document, and every RPC that reflection lists, is guarded or known to be open.

use std::collections::BTreeSet;

use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_types::FileDescriptorProto;
use serde_json::{Value, json};
use tonic::Code;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tower::ServiceExt;

use super::{VERBS, entry, token_of, with_callers};
use crate::support::calls::{self, Grpc, json_request};
use crate::support::headgate::Headgate;

const OPEN_ROUTES: [&str; 3] = ["/healthcheck", "/livez", "/openapi.json"];
/// The routes that the OpenAPI document does not describe.
const OTHER_ROUTES: [(&str, &str); 2] = [("post", "/json"), ("get", "/metrics")];
const OPEN_SERVICES: [&str; 3] = [
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
];

/// The verb that a route or an RPC must ask for. A new one fails the tests until it is listed.
fn verb_of(name: &str) -> &'static str {
    match name {
        "/json" | "/v1/check" | "/v1/gate/{domain}" => "check",
        "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit" => "check",
        "headgate.v1.Limiter/Check" => "check",
        "/metrics" | "/v1/usage" | "headgate.v1.Limiter/Usage" => "read",
        "/v1/settle" | "/v1/renew" | "headgate.v1.Limiter/Settle" | "headgate.v1.Limiter/Renew" => {
            "check"
        }
        "/v1/top" | "headgate.v1.Limiter/Top" => "read",
        "/v1/why" | "/v1/clients/get" | "/v1/clients/list" | "/v1/ledger" => "read",
        "headgate.v1.Limiter/Why"
        | "headgate.v1.Clients/Get"
        | "headgate.v1.Clients/List"
        | "headgate.v1.Clients/Ledger" => "read",
        "/v1/reset" | "headgate.v1.Limiter/Reset" => "manage",
        "/v1/clients/set" | "/v1/clients/delete" | "/v1/clients/grant" => "manage",
        "headgate.v1.Clients/Set" | "headgate.v1.Clients/Delete" | "headgate.v1.Clients/Grant" => {
            "manage"
        }
        "/v1/events" | "/v1/backup" | "/v1/outline" => "read",
        "headgate.v1.Clients/Events"
        | "headgate.v1.Clients/Backup"
        | "headgate.v1.Clients/Outline" => "read",
        "/v1/clients/credit" | "/v1/clients/erase" | "/v1/restore" => "manage",
        "headgate.v1.Clients/Credit"
        | "headgate.v1.Clients/Erase"
        | "headgate.v1.Clients/Restore" => "manage",
        _ => panic!("{name} is neither guarded by a known verb nor listed as open"),
    }
}

fn is_of_every_domain(name: &str) -> bool {
    ["/backup", "/restore", "/outline"]
        .iter()
        .any(|end| name.to_lowercase().ends_with(end))
}

/// The caller that has just enough rights.
fn entitled_to(name: &str) -> String {
    format!(
        "{}-{}",
        if is_of_every_domain(name) {
            "all"
        } else {
            "only"
        },
        verb_of(name)
    )
}

/// A body that the route can decode, in the domain `mail`.
fn body_of(path: &str, reservation: &str) -> Value {
    match path {
        "/v1/settle" | "/v1/renew" => json!({"reservation": reservation}),
        "/v1/why" => json!({"domain": "mail", "entries": []}),
        _ if is_of_every_domain(path) => json!({}),
        _ if path.starts_with("/v1/clients/")
            || ["/v1/ledger", "/v1/events", "/v1/top"].contains(&path) =>
        {
            json!({"domain": "mail"})
        }
        _ => json_request("mail", &["user=a"]),
    }
}

/// A message that the RPC can decode, in the domain `mail`. Field 1 of every request is its domain or its reservation.
fn message_of(rpc: &str, reservation: &str) -> Vec<u8> {
    let has_reservation = rpc.ends_with("/Settle") || rpc.ends_with("/Renew");
    if has_reservation { reservation } else { "mail" }
        .to_owned()
        .encode_to_vec()
}

async fn reserve(server: &Headgate) -> String {
    let mut body = json_request("mail", &["user=reserver"]);
    body["reserve"] = true.into();
    let request = calls::http().post(server.url("/v1/check")).json(&body);
    let reply = calls::send(request.bearer_auth(token_of("only-check"))).await;
    reply.json()["reservation"].as_str().unwrap().to_owned()
}

/// For each verb, `only-VERB` has that verb in `mail`, `all-VERB` has it everywhere, and `not-VERB` all the others. `elsewhere` has every
/// verb, but not in `mail`.
async fn server() -> Headgate {
    let mut entries = entry("elsewhere", "shop-*", &VERBS);
    for verb in VERBS {
        let others: Vec<_> = VERBS.into_iter().filter(|other| *other != verb).collect();
        entries += &entry(&format!("only-{verb}"), "mail", &[verb]);
        entries += &entry(&format!("all-{verb}"), "*", &[verb]);
        entries += &entry(&format!("not-{verb}"), "*", &others);
    }
    with_callers(&entries).start().await
}

#[tokio::test]
async fn every_route_is_guarded_or_listed_as_open() {
    let server = server().await;
    let reservation = reserve(&server).await;
    for path in OPEN_ROUTES {
        assert_eq!(server.get(path).await.status, 200, "{path}");
    }
    let document = server.get("/openapi.json").await.json();
    let mut routes = Vec::from(OTHER_ROUTES);
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let responses = &operation["responses"];
            assert!(responses["401"].is_object() && responses["403"].is_object());
            routes.push((method, path));
        }
    }
    assert!(routes.contains(&("post", "/v1/reset")), "{routes:?}");

    let client = calls::http();
    for (method, path) in routes {
        let status = async |caller: Option<&str>| {
            let url = server.url(&path.replace("{domain}", "mail"));
            let mut request = client.request(method.to_uppercase().parse().unwrap(), url);
            if method == "post" {
                request = request.json(&body_of(path, &reservation));
            }
            request = match caller.map(token_of) {
                Some(token) if path.contains("gate") => request.header("headgate-token", token),
                Some(token) => request.bearer_auth(token),
                None => request,
            };
            calls::send(request).await.status
        };
        let verb = verb_of(path);
        assert_eq!(status(None).await, 401, "{method} {path}");
        assert_eq!(status(Some("nobody")).await, 401, "{method} {path}");
        let lacking = status(Some(&format!("not-{verb}"))).await;
        assert_eq!(lacking, 403, "{method} {path}");
        // The metrics belong to no one domain.
        let expected = if path == "/metrics" { 200 } else { 403 };
        assert_eq!(status(Some("elsewhere")).await, expected, "{method} {path}");
        let entitled = status(Some(&entitled_to(path))).await;
        assert!(![401, 403].contains(&entitled), "{method} {path}");
    }
    let unlisted = server.post("/v1/unlisted", &json!({})).await;
    assert_eq!(unlisted.status, 404);
}

#[tokio::test]
async fn every_rpc_is_guarded_or_listed_as_open() {
    let server = server().await;
    let reservation = reserve(&server).await;
    let client = server.client().await;
    let rpcs = reflected_rpcs(&client).await;
    assert!(rpcs.contains("headgate.v1.Limiter/Reset"), "{rpcs:?}");
    let health = "grpc.health.v1.Health/Check";
    assert_eq!(call(&client, health, None, Vec::new()).await, Code::Ok);

    for rpc in &rpcs {
        if OPEN_SERVICES.contains(&rpc.split_once('/').unwrap().0) {
            continue;
        }
        let code = async |caller: Option<&str>| {
            call(&client, rpc, caller, message_of(rpc, &reservation)).await
        };
        let verb = verb_of(rpc);
        let refusals = [Code::Unauthenticated, Code::PermissionDenied];
        // The entitled caller goes first, so the others also show that the connection keeps no rights.
        let entitled = code(Some(&entitled_to(rpc))).await;
        assert!(!refusals.contains(&entitled), "{rpc}");
        assert_eq!(code(None).await, Code::Unauthenticated, "{rpc}");
        assert_eq!(code(Some("nobody")).await, Code::Unauthenticated, "{rpc}");
        let lacking = code(Some(&format!("not-{verb}"))).await;
        assert_eq!(lacking, Code::PermissionDenied, "{rpc}");
        let elsewhere = code(Some("elsewhere")).await;
        assert_eq!(elsewhere, Code::PermissionDenied, "{rpc}");
    }
}

/// Every method of every service that the server lists, as `service/method`.
async fn reflected_rpcs(client: &Grpc) -> BTreeSet<String> {
    let listed = reflect(client, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(listed) = listed else {
        panic!("{listed:?}")
    };
    let mut rpcs = BTreeSet::new();
    for service in listed.service {
        let found = reflect(client, MessageRequest::FileContainingSymbol(service.name)).await;
        let MessageResponse::FileDescriptorResponse(found) = found else {
            panic!("{found:?}")
        };
        let file = FileDescriptorProto::decode(&found.file_descriptor_proto[0][..]).unwrap();
        for service in &file.service {
            let prefix = format!("{}.{}", file.package(), service.name());
            let methods = service.method.iter();
            rpcs.extend(methods.map(|method| format!("{prefix}/{}", method.name())));
        }
    }
    rpcs
}

async fn reflect(client: &Grpc, question: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    };
    let answers = ServerReflectionClient::new(client.0.clone())
        .server_reflection_info(futures_util::stream::iter([request]))
        .await;
    let answer = answers.unwrap().into_inner().message().await;
    answer.unwrap().unwrap().message_response.unwrap()
}

/// Calls any unary RPC with an encoded message, and gives the status.
async fn call(client: &Grpc, rpc: &str, caller: Option<&str>, message: Vec<u8>) -> Code {
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    let framed = bytes::Bytes::from([&[0][..], &length, &message].concat());
    let mut request = http::Request::post(format!("/{rpc}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    if let Some(caller) = caller {
        request = request.header("authorization", format!("Bearer {}", token_of(caller)));
    }
    let request = request.body(tonic::body::Body::new(Full::new(framed)));
    let response = client.0.clone().oneshot(request.unwrap()).await.unwrap();
    if let Some(status) = tonic::Status::from_header_map(response.headers()) {
        return status.code();
    }
    let body = response.into_body().collect().await.unwrap();
    let status = tonic::Status::from_header_map(body.trailers().unwrap());
    status.unwrap().code()
}
