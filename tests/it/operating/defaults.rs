//! With default settings, nothing leaks and there is no way round.

use serde_json::json;

use crate::support::calls::{
    Code, RateLimitRequest, json_request, rate_limit_descriptor::RateLimitOverride, request,
};
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::free_port;
use crate::support::valkey::{VALKEY, Valkey};

const RULES: &str = "
domain: shop
client_keys: [tenant]
descriptors:
  - {key: tenant, rate_limit: {name: calls, requests_per_unit: 3, unit: year, ledger: {}}}
  - {key: login, rate_limit: {requests_per_unit: 1, unit: year, lockout: 1h}}
  - {key: api_key, detailed_metric: true, rate_limit: {requests_per_unit: 1, unit: year}}
";

fn server() -> Builder {
    Headgate::with_rules(RULES).with_admin_token()
}

fn changed(
    descriptor: &str,
    change: impl FnOnce(&mut crate::support::calls::RateLimitDescriptor),
) -> RateLimitRequest {
    let mut request = request("shop", &[descriptor]);
    change(&mut request.descriptors[0]);
    request
}

#[tokio::test]
async fn a_value_is_never_logged_and_is_hidden_once_it_is_secret() {
    let server = server()
        .args(["--refusal-history"])
        .env("LOG_LEVEL", "info")
        .start()
        .await;
    let client = server.client().await;
    client.admitted(3, "shop", &["api_key=hush"]).await;
    server.process.logged("refused").await;
    assert!(!server.process.log().contains("hush"));

    let shown = async || {
        let mut shown = server.metrics().await + &server.run("top shop", 0).await;
        for path in ["/api/state", "/api/fleet", "/stats"] {
            shown += &crate::support::calls::get(&server.debug_url(path))
                .await
                .body;
        }
        shown
    };
    assert!(shown().await.contains("hush"));
    server.write_rules(&format!("{RULES}secret_keys: [api_key]\n"));
    eventually("the value to go", async || !shown().await.contains("hush")).await;
    client.ask("shpo", &["api_key=hush"]).await;
    let all = shown().await
        + &server.run("usage shop api_key=hush", 0).await
        + &server.run("why shop api_key=hush", 0).await;
    assert!(!all.contains("hush"), "{all}");
}

#[tokio::test]
async fn an_anonymous_refund_lowers_no_bill_and_ends_no_lockout() {
    let server = server().start().await;
    let client = server.client().await;
    for (descriptor, expected) in [
        ("tenant=a", Err(tonic::Code::Unauthenticated)),
        ("login=a", Err(tonic::Code::Unauthenticated)),
        ("api_key=a", Ok(())),
    ] {
        client.admitted(4, "shop", &[descriptor]).await;
        let refund = changed(descriptor, |refund| {
            (refund.is_negative_hits, refund.hits_addend) = (true, Some(100))
        });
        let answer = client.should_rate_limit(refund).await;
        assert_eq!(
            answer.map(drop).map_err(|status| status.code()),
            expected,
            "{descriptor}"
        );
        assert_eq!(client.allows("shop", &[descriptor]).await, expected.is_ok());
    }
}

#[tokio::test]
async fn an_override_keeps_the_ledger_and_the_lockout() {
    let server = server().start().await;
    let client = server.client().await;
    let by_the_day = |descriptor| {
        changed(descriptor, |descriptor| {
            descriptor.limit = Some(RateLimitOverride {
                requests_per_unit: 50,
                unit: 4,
                unit_multiplier: None,
            })
        })
    };
    for _ in 0..5 {
        assert_eq!(
            client
                .should_rate_limit(by_the_day("tenant=a"))
                .await
                .unwrap()
                .overall_code(),
            Code::Ok
        );
    }
    assert_eq!(
        server
            .admin("/v1/ledger", json!({"domain": "shop", "limit": "calls"}))
            .await
            .json()["rows"][0]["used"],
        5
    );
    client.admitted(2, "shop", &["login=a"]).await;
    assert_eq!(
        client
            .should_rate_limit(by_the_day("login=a"))
            .await
            .unwrap()
            .overall_code(),
        Code::OverLimit
    );
}

#[tokio::test]
async fn a_flood_of_new_keys_ends_no_lockout_and_no_quota() {
    let server = server().args(["--max-counters", "2000"]).start().await;
    let client = server.client().await;
    client.admitted(4, "shop", &["tenant=a"]).await;
    client.admitted(2, "shop", &["login=a"]).await;
    for call in 0..40 {
        let flood: Vec<_> = (0..500)
            .map(|key| format!("api_key={call}-{key}"))
            .collect();
        client
            .ask(
                "shop",
                &flood.iter().map(String::as_str).collect::<Vec<_>>(),
            )
            .await;
    }
    assert!(server.metric("headgate_counters_evicted_total", &[]).await > 10_000.0);
    assert!(
        !client.allows("shop", &["tenant=a"]).await && !client.allows("shop", &["login=a"]).await
    );
}

#[tokio::test]
async fn a_replica_is_not_ready_until_it_has_read_its_records() {
    let port = free_port();
    let server = server()
        .store(&format!("redis://127.0.0.1:{port}"))
        .start()
        .await;
    assert_eq!(server.get("/healthcheck").await.status, 500);
    let _valkey = Valkey::start_on(port, VALKEY, &[]).await;
    eventually("readiness", async || {
        server.get("/healthcheck").await.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_team_that_copies_anothers_domain_costs_that_one_nothing() {
    let builder = Headgate::builder()
        .file("rules/a/rules.yaml", "{domain: shop, descriptors: []}")
        .file("rules/b/rules.yaml", RULES);
    let server = builder
        .args(["--rules", "rules", "--domain-owners", "shop=b"])
        .start()
        .await;
    assert_eq!(
        server
            .client()
            .await
            .admitted(5, "shop", &["tenant=a"])
            .await,
        3
    );
    assert_eq!(
        server
            .post("/v1/usage", &json_request("shop", &["tenant=a"]))
            .await
            .status,
        200
    );
    server
        .process
        .logged("rules/a/rules.yaml names the domain")
        .await;
}

#[tokio::test]
async fn a_report_starts_a_lockout_and_no_cost_gives_envoy_an_error() {
    let rules = RULES.replace("1, unit: year, lockout", "3, unit: year, lockout");
    let server = Headgate::with_rules(&rules).start().await;
    let client = server.client().await;
    let code = async |descriptor, cost| {
        let call = changed(descriptor, |descriptor| descriptor.hits_addend = Some(cost));
        client.should_rate_limit(call).await.unwrap().overall_code()
    };
    for (descriptor, cost) in [("login=a", 3), ("login=b", 9)] {
        assert_eq!(code(descriptor, 0).await, Code::Ok);
        code(descriptor, cost).await;
        assert_eq!(
            server.usage("shop", descriptor).await[0]["locked"],
            true,
            "{descriptor}"
        );
    }
    assert_eq!(code("tenant=a", 0).await, Code::Ok);
    assert_eq!(code("tenant=a", 1_000_000_000_001).await, Code::OverLimit);
    assert_eq!(server.usage("shop", "tenant=a").await[0]["used"], 0);
}
