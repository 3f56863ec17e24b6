//! Counts outlive the swap from the reference and edits of the rules, and `diff` says when they do not.

use std::fs;

use super::*;
use crate::support::valkey::Valkey;

const PLAIN: &str =
    "{domain: shop, descriptors: [{key: user, rate_limit: {requests_per_unit: 10, unit: year}}]}";

#[tokio::test]
async fn a_count_of_the_reference_is_carried_once() {
    let valkey = Valkey::start().await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    valkey.run(&format!("SET shop_user_a_{} 7", now - now % (365 * 86_400)));
    let builder = Headgate::with_rules(PLAIN).with_admin_token();
    let server = builder
        .envs([
            ("REDIS_SOCKET_TYPE", "tcp"),
            ("REDIS_URL", &valkey.address()),
        ])
        .start()
        .await;
    let client = server.client().await;
    assert_eq!(client.admitted(5, "shop", &["user=a"]).await, 3);
    server.run("reset shop user=a", 0).await;
    assert_eq!(client.admitted(12, "shop", &["user=a"]).await, 10);
}

#[tokio::test]
async fn a_new_dry_run_under_the_references_keys_gives_no_second_allowance() {
    let valkey = Valkey::start().await;
    let server = Headgate::with_rules(PLAIN)
        .store(&valkey.url())
        .args(["--key-format", "envoy"])
        .start()
        .await;
    let client = server.client().await;
    client.admitted(7, "shop", &["user=a"]).await;
    server.write_rules(
        &PLAIN
            .replace(
                "rate_limit: {",
                "rate_limits: [{requests_per_unit: 1, unit: day, dry_run: true}, {",
            )
            .replace("year}", "year}]"),
    );
    eventually("the edit", async || {
        server.usage("shop", "user=b").await[1].is_object()
    })
    .await;
    assert_eq!(client.admitted(5, "shop", &["user=a"]).await, 3);

    server.write_rules(PLAIN);
    eventually("the edit to be undone", async || {
        server.usage("shop", "user=b").await[1].is_null()
    })
    .await;
    eventually("the carry's flag to expire", async || {
        valkey.keys().len() == 2
    })
    .await;
    assert_eq!(client.admitted(5, "shop", &["user=a"]).await, 0);
}

#[tokio::test]
async fn under_sync_a_carried_count_and_a_settle_on_another_replica_count_once() {
    let valkey = Valkey::start().await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    valkey.run(&format!("SET shop_user_a_{} 2", now - now % (365 * 86_400)));
    let replica = || {
        Headgate::with_rules(&PLAIN.replace("year", "year, sync: 100ms"))
            .envs([
                ("REDIS_SOCKET_TYPE", "tcp"),
                ("REDIS_URL", &valkey.address()),
            ])
            .start()
    };
    let (one, other) = tokio::join!(replica(), replica());
    let comes_to = async |used: u64| {
        eventually("the count", async || {
            other.usage("shop", "user=a").await[0]["used"] == used
        })
        .await
    };
    let mut check = crate::support::calls::json_request("shop", &["user=a"]);
    (check["reserve"], check["cost"]) = (true.into(), 5.into());
    let reservation = one.post("/v1/check", &check).await.json()["reservation"].take();
    comes_to(7).await;
    other
        .post(
            "/v1/settle",
            &json!({"reservation": reservation, "cost": 1}),
        )
        .await;
    comes_to(3).await;
}

#[tokio::test]
async fn diff_fails_only_for_an_edit_that_loses_something() {
    let server = server().start().await;
    set(&server, tenant("acme", json!({"plan": "pro"}))).await;
    let renamed = RULES
        .replace("{calls:", "{requests:")
        .replace("name: calls", "name: requests");
    for (rules, code, text) in [
        (
            RULES.replace("requests_per_unit: 3", "requests_per_unit: 4"),
            0,
            "limit changes",
        ),
        (
            RULES.replace("3, unit: year", "3, unit: day"),
            1,
            "counts restart",
        ),
        (RULES.replace("pro:", "plus:"), 1, "plan goes (1 client)"),
        (
            RULES.replace("enterprise:", "plus:"),
            0,
            "plan goes (0 clients)",
        ),
        (renamed.clone(), 1, "ledger ends"),
        (
            renamed.replace("name: requests", "name: requests, renamed_from: calls"),
            0,
            "Nothing is lost",
        ),
    ] {
        fs::write(server.path("new.yaml"), rules).unwrap();
        let output = server
            .run(&format!("diff --server {} new.yaml", server.url("")), code)
            .await;
        assert!(output.contains(text), "{text} is not in {output}");
    }
}
