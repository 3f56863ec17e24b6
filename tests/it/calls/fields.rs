//! The IETF's `RateLimit` fields, and problem details.

use serde_json::json;

use crate::support::calls::json_request;
use crate::support::headgate::Headgate;
use crate::support::proxy::Proxy;

const RULES: &str = r#"
domain: shop
descriptors:
  - key: user
    rate_limits:
      - {name: 'a "year"', algorithm: sliding_log, requests_per_unit: 2, unit: year}
      - {algorithm: sliding_log, requests_per_unit: 50, unit: day}
      - {name: trial, requests_per_unit: 0, unit: hour, dry_run: true}
  - {key: remote_address, rate_limits: [{name: address, algorithm: sliding_log, requests_per_unit: 1000, unit: day}]}
  - {key: remote_address, value: 192.0.2.1, deny: true}
"#;

#[tokio::test]
async fn envoys_clients_get_the_fields_and_a_problem() {
    let server = Headgate::with_rules(RULES)
        .args(["--ratelimit-fields", "--problem-details"])
        .start()
        .await;
    let proxy = Proxy::start(&[server.grpc.port()], |parts| {
        parts.filter["domain"] = "shop".into();
        *parts.rate_limits = json!([{"actions": [{"request_headers": {"header_name": "x-user-id", "descriptor_key": "user"}}]}]);
    })
    .await;
    let first = proxy.get("/", "ada").await;
    assert_eq!(
        first.header("ratelimit-policy"),
        r#""a _year_";q=2;w=31536000, "user-86400s";q=50;w=86400"#
    );
    assert_eq!(first.header("ratelimit"), r#""a _year_";r=1;t=31536000"#);

    proxy.get("/", "ada").await;
    let refused = proxy.get("/", "ada").await;
    assert_eq!(
        (refused.status, refused.header("content-type")),
        (429, "application/problem+json")
    );
    assert_eq!(
        refused.header("ratelimit"),
        format!(r#""a _year_";r=0;t={}"#, refused.number("retry-after"))
    );
    assert_eq!(refused.json()["violated-policies"], json!(["a _year_"]));
    assert!(
        refused.json()["type"]
            .as_str()
            .unwrap()
            .ends_with("#quota-exceeded")
    );
}

#[tokio::test]
async fn the_gate_and_direct_calls_get_them_too() {
    let server = Headgate::with_rules(RULES)
        .args(["--ratelimit-fields", "--problem-details"])
        .start()
        .await;
    let check = server
        .post("/v1/check", &json_request("shop", &["user=a"]))
        .await;
    assert!(check.header("ratelimit").starts_with(r#""a _year_";r=1;"#));
    assert_eq!(
        server.get("/v1/gate/shop").await.header("ratelimit"),
        r#""address";r=999;t=86400"#
    );
    let request = crate::support::calls::http()
        .get(server.url("/v1/gate/shop"))
        .header("x-forwarded-for", "192.0.2.1");
    let denied = crate::support::calls::send(request).await;
    assert_eq!(
        (denied.status, denied.header("content-type"), denied.json()),
        (403, "application/problem+json", json!({"detail": "denied"}))
    );
    assert!(!denied.headers.contains_key("ratelimit"));
}
