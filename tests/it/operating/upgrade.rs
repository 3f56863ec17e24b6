//! A rolling upgrade from the last release. `scripts/upgrade-test` builds that, and names it in `OLD_HEADGATE`.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::quotas::{ready, set};
use crate::support::calls::request;
use crate::support::cluster::Cluster;
use crate::support::headgate::{Builder, Headgate};
use crate::support::load::{Load, Outcome};
use crate::support::process::Signal;
use crate::support::valkey::{VALKEY, Valkey};
use crate::support::{eventually, eventually_some};

const RULES: &str = "
domain: shop
client_keys: [tenant]
plans: {pro: {calls: 1000000}}
descriptors:
  - {key: tenant, rate_limit: {name: calls, requests_per_unit: 150, unit: year, ledger: {}}}
  - {key: bucket, rate_limit: {algorithm: token_bucket, requests_per_unit: 150, unit: year}}
  - {key: window, rate_limit: {algorithm: sliding_window, requests_per_unit: 150, unit: year}}
  - {key: log, rate_limit: {algorithm: sliding_log, requests_per_unit: 150, unit: year}}
";
/// The first has a plan that it never uses up.
const CLIENTS: [&str; 5] = [
    "tenant=paying",
    "tenant=free",
    "bucket=a",
    "window=a",
    "log=a",
];

#[tokio::test]
#[ignore = "scripts/upgrade-test builds the release that it needs"]
async fn on_one_valkey() {
    let valkey = Valkey::start().await;
    roll(&valkey.url()).await;
}

#[tokio::test]
#[ignore = "scripts/upgrade-test builds the release that it needs"]
async fn on_a_cluster() {
    let cluster = Cluster::start(VALKEY).await;
    roll(&cluster.url()).await;
}

async fn start(builder: Builder) -> Headgate {
    let server = builder.start().await;
    ready(&server).await;
    server
}

async fn roll(url: &str) {
    let new = || {
        Headgate::with_rules(RULES)
            .with_admin_token()
            .store(url)
            .args(["--drain-delay", "0s"])
    };
    let old = || new().program(std::env::var("OLD_HEADGATE").expect("OLD_HEADGATE"));
    let mut replicas = [start(old()).await, start(old()).await];
    set(
        &replicas[0],
        json!({"key": "tenant", "value": "paying", "plan": "pro"}),
    )
    .await;
    eventually("the plan", async || {
        replicas[1].usage("shop", CLIENTS[0]).await[0]["size"] == 1_000_000
    })
    .await;

    // In turn there are two old replicas, one of each, and two new ones. The limits are reached in the middle.
    let (mut allowed, mut last_old_call) = ([0; 5], Timestamp::MIN);
    for (stage, calls) in [200, 1000, 200].into_iter().enumerate() {
        if stage > 0 {
            replicas[stage - 1].process.signal(Signal::TERM);
            replicas[stage - 1].process.exited().await;
            replicas[stage - 1] = start(new()).await;
        }
        let load = Load::numbered(&replicas, |call| request("shop", &[CLIENTS[call % 5]])).await;
        for (number, replica) in replicas.iter().enumerate() {
            set(
                replica,
                json!({"key": "tenant", "value": format!("{stage}-{number}"), "blocked": true}),
            )
            .await;
        }
        eventually("more calls", async || {
            load.count(Outcome::Allowed) + load.count(Outcome::Refused) >= calls
        })
        .await;
        if stage == 1 {
            // The old replica goes on after the rows have been carried over.
            replicas[0].process.logged("carried a ledger over").await;
            last_old_call = Timestamp::now();
            let old_load = Load::numbered(&replicas[1..], |_| request("shop", &[CLIENTS[0]])).await;
            eventually("an old call", async || old_load.count(Outcome::Allowed) > 0).await;
            allowed[0] += old_load
                .stop()
                .await
                .0
                .iter()
                .filter(|&&outcome| outcome == Outcome::Allowed)
                .count() as u64;
        }
        for (call, outcome) in load.stop().await.0.into_iter().enumerate() {
            assert_ne!(outcome, Outcome::Failed);
            allowed[call % 5] += u64::from(outcome == Outcome::Allowed);
        }
    }
    assert_eq!(allowed[1..], [150; 4]);

    let fresh = start(new()).await;
    let records = fresh
        .admin("/v1/clients/list", json!({"domain": "shop"}))
        .await
        .json();
    assert_eq!(records["clients"].as_array().unwrap().len(), 7, "{records}");
    for (value, allowed) in ["paying", "free"].into_iter().zip(allowed) {
        let query = json!({"domain": "shop", "limit": "calls", "entries": [{"key": "tenant", "value": value}]});
        let covers_the_roll = |gap: &Value| {
            gap["to"].as_str().unwrap().parse::<Timestamp>().unwrap() >= last_old_call
        };
        let ledger = eventually_some("a gap up to the last call of an old replica", async || {
            let ledger = fresh.admin("/v1/ledger", query.clone()).await.json();
            ledger["gaps"]
                .as_array()
                .unwrap()
                .iter()
                .any(covers_the_roll)
                .then_some(ledger)
        })
        .await;
        let billed = ledger["rows"][0]["used"].as_u64().unwrap();
        println!(
            "{value}: {allowed} allowed, {billed} billed, gaps {}",
            ledger["gaps"]
        );
        assert!(
            billed > 0 && billed <= allowed && ledger["incomplete"] == true,
            "{ledger}"
        );
    }
}
