//! `headgate.v1.Limiter`, and its JSON form under `/v1/`.

use serde_json::{Value, json};
use tonic::Code::{InvalidArgument, PermissionDenied, Unauthenticated};

use crate::support::calls::{self, Grpc, Reply, check_request, json_request, v1};
use crate::support::headgate::Headgate;
use crate::support::rules::{ALGORITHMS, each_algorithm};
use crate::support::stores::{Store, on_both_stores};

const RULES: &str = "
domain: test
descriptors:
  - key: user
    rate_limits:
      - {name: burst, algorithm: token_bucket, requests_per_unit: 1, unit: hour, burst: 3}
      - {name: plan, requests_per_unit: 100, unit: year}
  - {key: trial, shadow_mode: true, rate_limit: {requests_per_unit: 1, unit: year}}
  - {key: banned, deny: true}
";
const TOKEN: &str = "correct-horse";
const HOUR_MS: u64 = 3_600_000;

on_both_stores!(
    check_reports_every_limit,
    usage_charges_nothing,
    reset_clears_one_client_on_every_algorithm
);

async fn with_token(store: &Store, rules: &str) -> Headgate {
    store
        .server(rules)
        .file("token", format!("{TOKEN}\n"))
        .args(["--admin-token-file", "token"])
        .start()
        .await
}

async fn usage(client: &Grpc, descriptor: &str) -> Vec<v1::Limit> {
    let v1::CheckRequest {
        domain,
        descriptors,
        ..
    } = check_request("test", &[descriptor]);
    client
        .limiter()
        .usage(v1::UsageRequest {
            domain,
            descriptors,
        })
        .await
        .unwrap()
        .into_inner()
        .limits
}

async fn reset(
    client: &Grpc,
    descriptor: &str,
    token: Option<&str>,
) -> Result<v1::ResetResponse, tonic::Status> {
    let v1::CheckRequest {
        domain,
        descriptors,
        ..
    } = check_request("test", &[descriptor]);
    let mut request = tonic::Request::new(v1::ResetRequest {
        limit: String::new(),
        domain,
        descriptors,
    });
    if let Some(token) = token {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client
        .limiter()
        .reset(request)
        .await
        .map(tonic::Response::into_inner)
}

async fn reset_over_http(server: &Headgate, descriptor: &str, token: Option<&str>) -> Reply {
    let request = calls::http()
        .post(server.url("/v1/reset"))
        .json(&json_request("test", &[descriptor]));
    calls::send(
        token
            .into_iter()
            .fold(request, reqwest::RequestBuilder::bearer_auth),
    )
    .await
}

async fn check_reports_every_limit(store: &Store) {
    let server = store.server(RULES).start().await;
    let client = server.client().await;
    let request = v1::CheckRequest {
        cost: Some(2),
        ..check_request("test", &["unmatched=a", "user=a"])
    };

    let first = client.check(request.clone()).await.unwrap();
    assert_eq!(
        (
            first.allowed,
            first.denied,
            first.degraded,
            first.retry_after_ms
        ),
        (true, false, false, 0)
    );
    let burst = v1::Limit {
        calendar: String::new(),
        descriptor: 1,
        name: "burst".into(),
        algorithm: "token_bucket".into(),
        requests_per_window: 1,
        window_seconds: 3600,
        size: 3,
        used: 2,
        remaining: 1,
        reset_ms: 2 * HOUR_MS,
        over: false,
        shadow: false,
        size_source: "rule".into(),
        locked: false,
        overage_source: "rule".into(),
        ..v1::Limit::default()
    };
    let plan = v1::Limit {
        name: "plan".into(),
        algorithm: "fixed_window".into(),
        requests_per_window: 100,
        window_seconds: 365 * 86_400,
        size: 100,
        remaining: 98,
        reset_ms: first.limits[1].reset_ms,
        ..burst.clone()
    };
    assert_eq!(first.limits, [burst, plan]);

    let second = client.check(request).await.unwrap();
    assert!(
        !second.allowed && !second.denied && second.message.contains("burst"),
        "{second:?}"
    );
    assert!(
        (HOUR_MS - 120_000..=HOUR_MS).contains(&second.retry_after_ms),
        "{second:?}"
    );
    let standing: Vec<_> = second
        .limits
        .iter()
        .map(|limit| (limit.over, limit.remaining))
        .collect();
    assert_eq!(standing, [(true, 1), (false, 98)]);
}

#[tokio::test]
async fn a_descriptors_cost_replaces_the_requests_and_zero_spends_nothing() {
    let server = Headgate::with_rules(RULES).start().await;
    let mut request = v1::CheckRequest {
        cost: Some(3),
        ..check_request("test", &["user=a", "user=b", "user=c"])
    };
    request.descriptors[1].cost = Some(1);
    request.descriptors[2].cost = Some(0);
    let response = server.client().await.check(request).await.unwrap();
    let plans = response.limits.iter().filter(|limit| limit.name == "plan");
    assert_eq!(plans.map(|limit| limit.used).collect::<Vec<_>>(), [3, 1, 0]);
}

#[tokio::test]
async fn shadow_mode_reports_without_refusing_and_deny_charges_nothing() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    let trial = client
        .check(v1::CheckRequest {
            cost: Some(2),
            ..check_request("test", &["trial=a"])
        })
        .await
        .unwrap();
    assert!(
        trial.allowed && trial.limits[0].over && trial.limits[0].shadow,
        "{trial:?}"
    );

    let banned = client
        .check(check_request("test", &["user=a", "banned=a"]))
        .await
        .unwrap();
    assert_eq!(
        (banned.allowed, banned.denied, banned.retry_after_ms),
        (false, true, 0)
    );
    let reply = server
        .post("/v1/check", &json_request("test", &["user=a", "banned=a"]))
        .await;
    assert_eq!((reply.status, &reply.json()["denied"]), (403, &json!(true)));
    assert!(!reply.headers.contains_key("retry-after"), "{reply:?}");
    assert_eq!(usage(&client, "user=a").await[1].used, 0);
}

#[tokio::test]
async fn over_http_a_refusal_is_429_with_headers_and_a_message() {
    let server = Headgate::with_rules(RULES).start().await;
    let request = json_request("test", &["user=a"]);
    for remaining in [2, 1, 0] {
        let reply = server.post("/v1/check", &request).await;
        assert_eq!(
            (reply.status, reply.header("content-type")),
            (200, "application/json")
        );
        assert_eq!(
            (
                reply.number("x-ratelimit-limit"),
                reply.number("x-ratelimit-remaining")
            ),
            (3, remaining)
        );
        assert!(!reply.headers.contains_key("retry-after"), "{reply:?}");
        assert_eq!(
            (
                &reply.json()["allowed"],
                &reply.json()["limits"][0]["remaining"]
            ),
            (&json!(true), &json!(remaining))
        );
    }
    let reply = server.post("/v1/check", &request).await;
    let body = reply.json();
    assert_eq!((reply.status, &body["allowed"]), (429, &json!(false)));
    assert_eq!(
        (
            reply.number("x-ratelimit-limit"),
            reply.number("x-ratelimit-remaining")
        ),
        (3, 0)
    );
    assert_eq!(
        reply.number("retry-after"),
        body["retry_after_ms"].as_u64().unwrap().div_ceil(1000)
    );
    assert_eq!(
        reply.number("x-ratelimit-reset"),
        reply.number("retry-after")
    );
    assert!(
        body["message"].as_str().unwrap().contains("burst"),
        "{body}"
    );
}

#[tokio::test]
async fn json_speaks_proto3_json_as_the_reference_does() {
    let server = Headgate::with_rules(&each_algorithm(3)).start().await;
    let mut request = json_request("test", &["fixed_window=a"]);
    request["hitsAddend"] = json!(3);
    let reply = server.post("/json", &request).await;
    let reset = &reply.json()["statuses"][0]["durationUntilReset"];
    assert!(
        reset.as_str().is_some_and(|reset| reset.ends_with('s')),
        "{reply:?}"
    );
    let status = json!({"code": "OK", "currentLimit": {"requestsPerUnit": 3, "unit": "YEAR"}, "durationUntilReset": reset});
    assert_eq!(
        (reply.status, reply.json()),
        (200, json!({"overallCode": "OK", "statuses": [status]}))
    );

    let reply = server
        .post("/json", &json_request("test", &["fixed_window=a"]))
        .await;
    assert_eq!(
        (reply.status, &reply.json()["overallCode"]),
        (429, &json!("OVER_LIMIT"))
    );
}

async fn usage_charges_nothing(store: &Store) {
    let server = store.server(&each_algorithm(5)).start().await;
    let client = server.client().await;
    for algorithm in ALGORITHMS {
        let descriptor = format!("{algorithm}=a");
        let standing = async || {
            usage(&client, &descriptor)
                .await
                .iter()
                .map(|it| (it.used, it.remaining))
                .collect::<Vec<_>>()
        };
        assert_eq!(standing().await, [(0, 5)], "{algorithm}");
        assert_eq!(client.admitted(2, "test", &[&descriptor]).await, 2);
        assert_eq!(standing().await, [(2, 3)], "{algorithm}");
        assert_eq!(client.admitted(3, "test", &[&descriptor]).await, 3);

        let reply = server
            .post("/v1/usage", &json_request("test", &[&descriptor]))
            .await;
        assert_eq!(
            (reply.status, &reply.json()["limits"][0]["used"]),
            (200, &json!(5)),
            "{algorithm}"
        );
    }
    assert_eq!(usage(&client, "unmatched=a").await, []);
    assert_eq!(server.metric("headgate_decisions_total", &[]).await, 20.0);
}

async fn reset_clears_one_client_on_every_algorithm(store: &Store) {
    let server = with_token(store, &each_algorithm(2)).await;
    let client = server.client().await;
    for algorithm in ALGORITHMS {
        let [over_grpc, over_http, other] =
            ["grpc", "http", "other"].map(|value| format!("{algorithm}={value}"));
        for descriptor in [&over_grpc, &over_http, &other] {
            assert_eq!(client.admitted(4, "test", &[descriptor]).await, 2);
        }
        assert_eq!(
            reset(&client, &over_grpc, Some(TOKEN))
                .await
                .unwrap()
                .limits
                .len(),
            1
        );
        assert_eq!(
            reset_over_http(&server, &over_http, Some(TOKEN))
                .await
                .status,
            200
        );
        for (descriptor, left) in [(&over_grpc, 2), (&over_http, 2), (&other, 0)] {
            assert_eq!(
                client.admitted(3, "test", &[descriptor]).await,
                left,
                "{descriptor}"
            );
        }
        server.process.logged(&over_grpc).await;
        server.process.logged(&over_http).await;
    }
    assert!(!server.process.log().contains(TOKEN));
}

#[tokio::test]
async fn reset_needs_the_whole_token() {
    let server = with_token(&Store::Memory, RULES).await;
    let client = server.client().await;
    assert!(client.allows("test", &["user=a"]).await);
    for token in [
        None,
        Some(""),
        Some("wrong"),
        Some(&TOKEN[..7]),
        Some(&format!("{TOKEN}x")),
    ] {
        assert_eq!(
            reset(&client, "user=a", token).await.unwrap_err().code(),
            Unauthenticated,
            "{token:?}"
        );
        assert_eq!(
            reset_over_http(&server, "user=a", token).await.status,
            401,
            "{token:?}"
        );
    }
    assert_eq!(usage(&client, "user=a").await[1].used, 1);
}

#[tokio::test]
async fn reset_is_off_without_a_token_file() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    for token in [None, Some(""), Some(TOKEN)] {
        assert_eq!(
            reset(&client, "user=a", token).await.unwrap_err().code(),
            PermissionDenied
        );
        let reply = reset_over_http(&server, "user=a", token).await;
        assert!(
            reply.status == 403 && reply.body.contains("--admin-token-file"),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn check_names_what_is_wrong_with_a_request() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    let max_wait = Some(prost_types::Duration {
        seconds: -1,
        nanos: 0,
    });
    for (request, cause) in [
        (check_request("", &["user=a"]), "domain"),
        (check_request("test", &[]), "descriptor"),
        (check_request("test", &["user=a"; 1025]), "1024"),
        (check_request("test", &[&["k=v"; 65].join(",")]), "64"),
        (
            v1::CheckRequest {
                max_wait,
                ..check_request("test", &["user=a"])
            },
            "max_wait",
        ),
    ] {
        let status = client.check(request).await.unwrap_err();
        assert!(
            status.code() == InvalidArgument && status.message().contains(cause),
            "{cause}: {status}"
        );
    }
}

#[tokio::test]
async fn openapi_documents_the_refusal_and_what_the_server_sends() {
    let server = Headgate::with_rules(RULES).start().await;
    let document = server.get("/openapi.json").await.json();
    let names = |object: &Value| {
        object
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect::<Vec<_>>()
    };
    for path in ["/v1/check", "/v1/usage", "/v1/reset", "/v1/gate/{domain}"] {
        assert!(document["paths"][path].is_object(), "{path}");
    }
    for operation in [
        &document["paths"]["/v1/check"]["post"],
        &document["paths"]["/v1/gate/{domain}"]["get"],
    ] {
        let headers = names(&operation["responses"]["429"]["headers"]);
        for header in [
            "Retry-After",
            "X-RateLimit-Limit",
            "X-RateLimit-Remaining",
            "X-RateLimit-Reset",
        ] {
            assert!(
                headers.iter().any(|name| name == header),
                "{header} is not in {headers:?}"
            );
        }
    }
    let mut request = json_request("test", &["user=a"]);
    request["reserve"] = true.into();
    let answer = server.post("/v1/check", &request).await.json();
    let schemas = &document["components"]["schemas"];
    assert_eq!(
        names(&answer),
        names(&schemas["CheckResponse"]["properties"])
    );
    assert_eq!(
        names(&answer["limits"][0]),
        names(&schemas["Limit"]["properties"])
    );
}
