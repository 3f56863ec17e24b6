//! What the HTTP port does with requests that it cannot serve.

use std::net::SocketAddr;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::PATIENCE;
use crate::support::calls::{self, json_request};
use crate::support::headgate::Headgate;
use crate::support::process::free_port;
use crate::support::rules::each_algorithm;

const HEAD: &str =
    "POST /v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n";

/// Sends these bytes, then reads until the server closes the connection.
async fn until_closed(address: SocketAddr, request: &str) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    tokio::time::timeout(PATIENCE, stream.read_to_string(&mut reply))
        .await
        .expect("still open")
        .unwrap();
    reply
}

#[tokio::test]
async fn a_bad_body_is_400_with_its_cause() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    let with = |field: &str, value| {
        let mut body = json_request("test", &["fixed_window=a"]);
        body[field] = value;
        body.to_string()
    };
    let anywhere = [
        (r#"{"domain": "test", "#.to_owned(), "line 1"),
        (with("domian", json!("test")), "domian"),
        (
            with(
                "descriptors",
                json!([{"entries": [{"key": "k", "valeu": "v"}]}]),
            ),
            "valeu",
        ),
        (with("domain", json!(7)), "domain"),
        (with("domain", json!("")), "domain"),
        (with("descriptors", json!([])), "descriptor"),
        (
            json_request("test", &["fixed_window=a"; 1025]).to_string(),
            "1024",
        ),
        (
            json_request("test", &[&["k=v"; 65].join(",")]).to_string(),
            "64",
        ),
    ];
    let in_check = [
        (with("cost", json!(-1)), "cost"),
        (with("cost", json!(1.5)), "cost"),
        (with("cost", json!(1_000_000_000_001_u64)), "cost"),
        (with("max_wait", json!("soon")), "max_wait"),
        (with("max_wait", json!("-1s")), "max_wait"),
    ];
    let paths = [
        ("/v1/check", &in_check[..]),
        ("/v1/check", &anywhere),
        ("/v1/usage", &anywhere),
        ("/json", &anywhere),
    ];
    for (path, cases) in paths {
        for (body, cause) in cases {
            let request = calls::http()
                .post(server.url(path))
                .header("content-type", "application/json");
            let reply = calls::send(request.body(body.clone())).await;
            assert!(
                reply.status == 400 && reply.body.contains(cause),
                "{path}, {cause}: {reply:?}"
            );
            assert!(
                path == "/json" || reply.json()["message"].is_string(),
                "{reply:?}"
            );
        }
    }
    let whole = serde_json::from_str(&with("cost", json!(1.0))).unwrap();
    assert_eq!(server.post("/v1/check", &whole).await.status, 200);
}

#[tokio::test]
async fn an_oversized_body_is_413_whether_announced_or_not() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    let size = (4 << 20) + 1;
    // Neither request leaves bytes unread, which would make the kernel reset the connection.
    let announced = format!("{HEAD}Content-Length: {size}\r\n\r\n");
    let chunked = format!(
        "{HEAD}Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{}",
        " ".repeat(size)
    );
    for request in [announced, chunked] {
        let reply = until_closed(server.http, &request).await;
        assert!(
            reply.starts_with("HTTP/1.1 413") && reply.contains("4 MiB"),
            "{reply}"
        );
    }
}

#[tokio::test]
async fn an_unknown_path_is_404_and_a_wrong_method_405() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    assert_eq!(server.get("/v1/chekc").await.status, 404);
    let reply = server.get("/v1/check").await;
    assert_eq!((reply.status, reply.header("allow")), (405, "POST"));
    // The console shows clients' values, so it stays off this port.
    assert_eq!(server.get("/api/state").await.status, 404);
}

#[tokio::test]
async fn a_store_failure_is_503() {
    let rules = "{domain: test, descriptors: [{key: remote_address, rate_limit: {requests_per_unit: 1, unit: day}}]}";
    let store = format!("redis://127.0.0.1:{}", free_port());
    let server = Headgate::with_rules(rules)
        .store(&store)
        .args(["--store-timeout", "100ms"])
        .start()
        .await;
    for path in ["/v1/check", "/v1/usage", "/json"] {
        let reply = server
            .post(path, &json_request("test", &["remote_address=a"]))
            .await;
        assert!(
            reply.status == 503 && reply.body.contains("store"),
            "{path}: {reply:?}"
        );
    }
    let reply = server.get("/v1/gate/test?refusal_status=403").await;
    assert_eq!(
        (reply.status, reply.header("x-headgate-verdict")),
        (503, "unavailable")
    );
}

/// One test, because each case takes the server's ten seconds.
#[tokio::test]
async fn slow_and_idle_connections_are_closed() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    let half_a_body = format!("{HEAD}Content-Length: 100\r\n\r\n{{");
    let (silent, slow_head, slow_body, idle, meanwhile) = tokio::join!(
        until_closed(server.http, ""),
        until_closed(server.http, HEAD),
        until_closed(server.http, &half_a_body),
        until_closed(
            server.http,
            "GET /healthcheck HTTP/1.1\r\nHost: localhost\r\n\r\n"
        ),
        server.get("/healthcheck"),
    );
    assert_eq!((silent.as_str(), slow_head.as_str()), ("", ""));
    assert!(slow_body.starts_with("HTTP/1.1 408"), "{slow_body}");
    assert!(idle.starts_with("HTTP/1.1 200"), "{idle}");
    assert_eq!(meanwhile.status, 200);
}
