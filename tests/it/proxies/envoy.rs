//! A real Envoy with `config/envoy.yaml` limits plain HTTP by `config/rules`.

use http::HeaderValue;
use serde_json::json;

use crate::support::calls::{self, Reply, json_request};
use crate::support::envoy::Envoy;
use crate::support::headgate::Headgate;
use crate::support::process::free_port;
use crate::support::proxy::Proxy;
use crate::support::stores::{Store, on_both_stores};
use crate::support::{eventually, repository, shipped_config};

/// Requests a minute for each user, in `config/rules/api.yaml`.
const LIMIT: u64 = 5;

on_both_stores!(envoy_enforces_the_example_rules);

struct Fixture {
    server: Headgate,
    port: u16,
    _envoy: Envoy,
}

impl Fixture {
    async fn start(store: &Store) -> Self {
        let server = Headgate::builder()
            .env("HEADGATE_RULES", repository("config/rules"))
            .store(&store.url());
        let server = server.start().await;
        let port = free_port();
        let config = shipped_config(
            "envoy.yaml",
            &[
                (10000, port),
                (10001, free_port()),
                (8081, server.grpc.port()),
            ],
        );
        // Envoy lets a late answer through, and a loaded machine can make any answer late.
        let envoy = Envoy::start(&config.replace("timeout: 0.25s", "timeout: 30s")).await;
        Self {
            server,
            port,
            _envoy: envoy,
        }
    }

    async fn get(&self, path: &str, user: &[u8]) -> Reply {
        let request = calls::http().get(format!("http://127.0.0.1:{}{path}", self.port));
        calls::send(request.header("x-user-id", HeaderValue::from_bytes(user).unwrap())).await
    }

    async fn assert_limited(&self, user: &[u8]) {
        for remaining in (0..LIMIT).rev() {
            let reply = self.get("/", user).await;
            assert_eq!((reply.status, reply.body.as_str()), (200, "hello\n"));
            assert!(
                reply.header("x-ratelimit-limit").starts_with("5, "),
                "{reply:?}"
            );
            assert!(
                reply.header("x-ratelimit-limit").contains(" 5;w=60"),
                "{reply:?}"
            );
            assert_eq!(reply.number("x-ratelimit-remaining"), remaining);
            assert!(
                (1..=60).contains(&reply.number("x-ratelimit-reset")),
                "{reply:?}"
            );
        }
        let reply = self.get("/", user).await;
        assert_eq!(
            (reply.status, reply.number("x-ratelimit-remaining")),
            (429, 0)
        );
        assert!((1..=60).contains(&reply.number("retry-after")), "{reply:?}");
    }

    /// Envoy reports usage after it has answered, so the client cannot know when it has landed.
    async fn tokens_used_reach(&self, user: &str, about: u64) {
        let request = json_request("api", &[&format!("tokens={user}")]);
        eventually(&format!("about {about} tokens used"), async || {
            let used = self.server.post("/v1/usage", &request).await.json()["limits"][0]["used"]
                .as_u64()
                .unwrap();
            // The bucket regains 17 tokens a minute.
            (about - 50..=about).contains(&used)
        })
        .await;
    }
}

/// One test, because Envoy is slow to start.
async fn envoy_enforces_the_example_rules(store: &Store) {
    let fixture = Fixture::start(store).await;
    for user in [&b"alice"[..], b"bob", b"\xff\xfe", b"\xfe\xff"] {
        fixture.assert_limited(user).await;
    }

    // Each chat uses 600 of 1,000 tokens, so the second overspends.
    for used in [600, 1200] {
        assert_eq!(fixture.get("/chat", b"carol").await.status, 200);
        fixture.tokens_used_reach("carol", used).await;
    }
    assert_eq!(fixture.get("/chat", b"carol").await.status, 429);
    assert_eq!(fixture.get("/chat", b"dave").await.status, 200);

    assert_eq!(fixture.get("/refund", b"carol").await.status, 200);
    fixture.tokens_used_reach("carol", 600).await;
    assert_eq!(fixture.get("/chat", b"carol").await.status, 200);
}

const HOURLY: &str = "
domain: api
descriptors:
  - {key: user, rate_limit: {name: hourly, algorithm: sliding_log, requests_per_unit: 1, unit: hour}}
  - {key: user, value: mallory, deny: true}
";

#[tokio::test]
async fn a_refused_client_gets_headers_and_a_json_body() {
    let server =
        Headgate::with_rules(HOURLY).args(["--refusal-body", "--limit-response-headers-enabled"]);
    let server = server.start().await;
    // Envoy's own Retry-After is never less than 1, even for a `deny`.
    let proxy = Proxy::start(&[server.grpc.port()], |envoy| {
        envoy.filter["enable_retry_after_header"] = false.into()
    })
    .await;
    let reply = proxy.get("/", "alice").await;
    assert_eq!((reply.status, &*reply.body), (200, "hello\n"));
    assert_eq!(reply.number("ratelimit-remaining"), 0);

    let reply = proxy.get("/", "alice").await;
    let wait = reply.number("retry-after");
    assert!(
        reply.status == 429 && (3400..=3600).contains(&wait),
        "{reply:?}"
    );
    assert_eq!(
        [
            reply.number("ratelimit-reset"),
            reply.number("x-ratelimit-reset")
        ],
        [wait; 2]
    );
    let types: Vec<_> = reply.headers.get_all("content-type").iter().collect();
    assert_eq!(types, ["application/json"]);
    let message = format!("over the limit hourly: retry in {wait} s");
    assert_eq!(
        reply.json(),
        json!({"message": message, "limit": "hourly", "retry_after_seconds": wait})
    );

    let reply = proxy.get("/", "mallory").await;
    assert_eq!(
        (reply.status, reply.json()),
        (429, json!({"message": "denied"}))
    );
    assert!(!reply.headers.contains_key("retry-after"), "{reply:?}");
}

/// Envoy sends the name as `:authority`, where none of these is valid.
#[tokio::test]
async fn the_cluster_may_have_any_name() {
    let server = Headgate::with_rules(HOURLY).start().await;
    for name in ["default/ratelimit", "default:ratelimit:8081", "rate limit"] {
        let proxy = Proxy::start(&[server.grpc.port()], |mut envoy| {
            envoy.manage_cluster(name)
        })
        .await;
        assert_eq!(proxy.statuses("/", name).await, [200, 429], "{name}");
    }
}

/// Google's client sends the socket's path as `:authority`.
#[tokio::test]
async fn googles_grpc_client_can_call_through_a_unix_socket() {
    let builder = Headgate::with_rules(HOURLY);
    let socket = builder.folder().join("grpc.sock");
    let builder = builder.env("GRPC_UDS", &socket);
    let server = builder.spawn();
    server
        .wait_for("the socket", async || socket.exists().then_some(()))
        .await;
    let proxy = Proxy::start(&[free_port()], |mut envoy| {
        envoy.manage_cluster("unused");
        let target = format!("unix:{}", socket.display());
        envoy.filter["rate_limit_service"]["grpc_service"] =
            json!({"google_grpc": {"target_uri": target, "stat_prefix": "headgate"}});
    })
    .await;
    assert_eq!(proxy.statuses("/", "alice").await, [200, 429]);
}
