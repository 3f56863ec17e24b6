//! One client's story, across replicas.

use serde_json::{Value, json};

use crate::support::calls::json_request;
use crate::support::headgate::{Builder, Headgate};
use crate::support::stores::{Store, on_every_store};
use crate::support::valkey::Valkey;
use crate::support::{calls, eventually};

pub const RULES: &str = "
domain: shop
client_keys: [tenant]
plans: {pro: {calls: 4}}
descriptors:
  - key: tenant
    rate_limit: {name: calls, requests_per_unit: 2, unit: year, ledger: {}}
    descriptors:
      - {key: action, shadow_mode: true, rate_limit: {name: actions, requests_per_unit: 0, unit: year}}
";

on_every_store!(a_quiet_clients_refusals_are_found_beside_a_loud_ones);

pub fn server() -> Builder {
    Headgate::with_rules(RULES)
        .with_admin_token()
        .args(["--refusal-history"])
}

pub async fn set(server: &Headgate, mut client: Value) {
    client["key"] = "tenant".into();
    let request = json!({"domain": "shop", "clients": [client]});
    eventually("a write", async || {
        server
            .admin("/v1/clients/set", request.clone())
            .await
            .status
            == 200
    })
    .await;
}

async fn story(server: &Headgate, tenant: &str) -> Value {
    server
        .admin(
            "/v1/why",
            json!({"domain": "shop", "entries": [{"key": "tenant", "value": tenant}]}),
        )
        .await
        .json()
}

/// Waits for these refusals, each written as `cause limit count`.
async fn has_refusals(server: &Headgate, tenant: &str, expected: &[&str]) {
    eventually(&format!("{expected:?}"), async || {
        let story = story(server, tenant).await;
        let groups = story["refusals"].as_array().unwrap().iter();
        let mut found: Vec<_> = groups
            .map(|it| format!("{} {} {}", it["cause"], it["limit"], it["count"]).replace('"', ""))
            .collect();
        found.sort();
        found == expected
    })
    .await;
}

async fn a_quiet_clients_refusals_are_found_beside_a_loud_ones(store: &Store) {
    let replicas = store.replicas_of(server).await;
    let (one, other) = (&replicas[0], replicas.last().unwrap());
    for replica in [one, other] {
        set(replica, json!({"value": "quiet", "plan": "pro"})).await;
    }
    one.client()
        .await
        .ask("shop", &["tenant=quiet,headgate_reserve=1"])
        .await;
    for (replica, quiet) in [(one, 7), (other, 4)] {
        let client = replica.client().await;
        client.admitted(155, "shop", &["tenant=loud"]).await;
        client.admitted(quiet, "shop", &["tenant=quiet"]).await;
        client.ask("shop", &["tenant=quiet,action=export"]).await;
    }
    set(
        other,
        json!({"value": "quiet", "blocked_until": "2099-01-01T00:00:00Z"}),
    )
    .await;
    other.client().await.ask("shop", &["tenant=quiet"]).await;

    has_refusals(
        one,
        "quiet",
        &["block  1", "limit calls 8", "shadow actions 2"],
    )
    .await;
    has_refusals(other, "loud", &["limit calls 308"]).await;
    let (code, told) = other.command(&["why", "shop", "tenant=quiet"]).await;
    assert_eq!(code, 0);
    for text in [
        "rule: tenant at rules.yaml:6",
        "plan: pro",
        "blocked until 2099",
        "open reservations: 1",
        "0 of 4",
        "tenant=quiet,action=export",
    ] {
        assert!(told.contains(text), "{text} is not in {told}");
    }
}

#[tokio::test]
async fn refusals_by_the_failure_policy_are_written_when_the_store_is_back() {
    let mut valkey = Valkey::start().await;
    let server = server()
        .store(&valkey.url())
        .args(["--on-store-failure", "deny"])
        .start()
        .await;
    set(&server, json!({"value": "other"})).await;
    valkey.process.kill();
    assert_eq!(
        server
            .client()
            .await
            .admitted(3, "shop", &["tenant=acme"])
            .await,
        0
    );
    assert_eq!(story(&server, "acme").await["degraded"], true);
    valkey.restart().await;
    has_refusals(&server, "acme", &["failure_policy  3"]).await;
}

#[tokio::test]
async fn a_flood_of_new_clients_does_not_push_out_a_history_in_silence() {
    let server = server().start().await;
    let client = server.client().await;
    client.admitted(3, "shop", &["tenant=quiet"]).await;
    has_refusals(&server, "quiet", &["limit calls 1"]).await;
    for batch in 0..20 {
        let flood: Vec<_> = (0..1000)
            .map(|number| format!("tenant={batch}-{number},action=a"))
            .collect();
        client
            .ask(
                "shop",
                &flood.iter().map(String::as_str).collect::<Vec<_>>(),
            )
            .await;
    }
    eventually("the loss to be told", async || {
        story(&server, "quiet").await["incomplete_until"] != ""
    })
    .await;
    has_refusals(&server, "quiet", &["limit calls 1"]).await;
    assert!(
        server
            .metric("headgate_refusal_history_dropped_total", &[])
            .await
            > 0.0
    );
}

#[tokio::test]
async fn the_history_is_off_by_default_and_metadata_can_name_the_limit() {
    let server = Headgate::with_rules(RULES)
        .with_admin_token()
        .args(["--refusal-metadata"])
        .start()
        .await;
    server
        .client()
        .await
        .admitted(2, "shop", &["tenant=acme"])
        .await;
    let refused = server
        .post("/json", &json_request("shop", &["tenant=acme"]))
        .await
        .json();
    assert_eq!(
        refused["dynamicMetadata"],
        json!({"refusedBy": {"cause": "limit", "limit": "calls"}})
    );
    assert!(
        server
            .command(&["why", "shop", "tenant=acme"])
            .await
            .1
            .contains("--refusal-history")
    );
    let fleet = calls::get(&server.debug_url("/api/fleet")).await.json();
    assert_eq!(
        json!([fleet["has_history"], fleet["refused_clients"]]),
        json!([false, []])
    );
}
