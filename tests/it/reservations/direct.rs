//! Reserving, waiting, settling and renewing over the API and in the library.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use headgate::{FailurePolicy, Limiter, Request, Rules};
use serde_json::json;

use crate::support::calls::{check_request, json_request, v1};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::stores::{Store, on_every_store};
use crate::support::valkey::Valkey;

const RULES: &str = "
domain: jobs
descriptors:
  - {key: team, rate_limit: {algorithm: in_flight, max: 3}}
  - {key: site, rate_limit: {requests_per_unit: 1000, unit: year}}
";

on_every_store!(
    any_replica_settles_and_an_altered_text_changes_nothing,
    waiting_workers_share_the_slots,
    the_librarys_guard_settles_even_when_dropped,
);

async fn any_replica_settles_and_an_altered_text_changes_nothing(store: &Store) {
    let replicas = store.replicas(RULES).await;
    let (one, other) = (&replicas[0], replicas.last().unwrap());
    let mut call = json_request("jobs", &["team=a", "site=all"]);
    call["cost"] = 100.into();
    let answers = join_all((0..10).map(|_| one.post("/v1/check", &call))).await;
    let texts: Vec<_> = answers
        .iter()
        .filter_map(|reply| reply.json()["reservation"].as_str().map(String::from))
        .collect();
    assert_eq!(texts.len(), 3);
    let used = async || {
        json!([
            one.usage("jobs", "team=a").await[0]["used"],
            one.usage("jobs", "site=all").await[0]["used"]
        ])
    };
    assert_eq!(used().await, json!([3, 300]));

    for forged in ["", "guess", &texts[0][1..], &texts[0].to_uppercase()] {
        let reply = other
            .post("/v1/settle", &json!({"reservation": forged, "cost": 0}))
            .await;
        assert!(
            reply.status == 400 && reply.body.contains("not a reservation"),
            "{reply:?}"
        );
    }
    let presented = json!({"reservation": texts[0]});
    assert_eq!(other.post("/v1/renew", &presented).await.status, 200);
    for found in ["open", "ended"] {
        let reply = other
            .post("/v1/settle", &json!({"reservation": texts[0], "cost": 7}))
            .await;
        assert_eq!(reply.json(), json!({"found": found, "degraded": false}));
        assert_eq!(used().await, json!([2, 207]));
    }
    assert_eq!(one.post("/v1/renew", &presented).await.status, 404);
}

async fn waiting_workers_share_the_slots(store: &Store) {
    let replicas = store.replicas(RULES).await;
    let clients = join_all(replicas.iter().map(Headgate::client)).await;
    let (working, most) = (Cell::new(0), Cell::new(0));
    let worker = async |number: usize| {
        let client = &clients[number % clients.len()];
        let max_wait = Some(Duration::from_secs(50).try_into().unwrap());
        let answer = client
            .check(v1::CheckRequest {
                max_wait,
                ..check_request("jobs", &["team=a"])
            })
            .await
            .unwrap();
        assert!(answer.allowed, "{answer:?}");
        working.set(working.get() + 1);
        most.set(most.get().max(working.get()));
        eventually("three at work", async || most.get() >= 3).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
        working.set(working.get() - 1);
        let settle = v1::SettleRequest {
            costs: Vec::new(),
            reservation: answer.reservation,
            cost: None,
        };
        assert_eq!(
            client
                .limiter()
                .settle(settle)
                .await
                .unwrap()
                .into_inner()
                .found,
            "open"
        );
    };
    join_all((0..40).map(worker)).await;
    assert_eq!(most.get(), 3);
}

async fn the_librarys_guard_settles_even_when_dropped(store: &Store) {
    let rules = Rules::parse(RULES).unwrap();
    let limiter = match store {
        Store::Memory => Limiter::in_memory(rules),
        _ => Limiter::connect(rules, &store.url(), FailurePolicy::Error)
            .await
            .unwrap(),
    };
    let request = Request::new("jobs")
        .descriptor([("team", "a")])
        .descriptor([("site", "all")]);
    let remaining = async || {
        let decision = limiter.check(&request.clone().cost(0)).await.ok()?;
        Some([decision.limits[0].remaining, decision.limits[1].remaining])
    };
    eventually("the store", async || remaining().await.is_some()).await;
    let estimated = request.clone().cost(100);
    let (settled, dropped) = (
        limiter.reserve(&estimated).await.unwrap(),
        limiter.reserve(&estimated).await.unwrap(),
    );
    assert_eq!(remaining().await, Some([1, 800]));
    settled.renew().await.unwrap();
    settled.settle(Some(1)).await.unwrap();
    assert_eq!(remaining().await, Some([2, 899]));
    drop(dropped);
    eventually("the slot", async || remaining().await == Some([3, 899])).await;
}

#[tokio::test]
async fn each_failure_policy_answers_a_reserve_and_never_refuses_a_settle() {
    let valkey = Valkey::start().await;
    let start = |policy| {
        Headgate::with_rules(RULES)
            .store(&valkey.url())
            .args(["--on-store-failure", policy])
            .start()
    };
    let replicas = join_all(["error", "allow", "deny", "local"].map(start)).await;
    let call = json_request("jobs", &["team=a"]);
    let before = replicas[0].post("/v1/check", &call).await.json()["reservation"].take();
    valkey.process.kill();

    for (replica, expected) in
        replicas
            .iter()
            .zip([[503; 4], [200; 4], [429; 4], [200, 200, 200, 429]])
    {
        let mut answers = Vec::new();
        for _ in expected {
            answers.push(replica.post("/v1/check", &call).await);
        }
        assert_eq!(
            answers.iter().map(|reply| reply.status).collect::<Vec<_>>(),
            expected
        );
        assert_eq!(
            replica
                .post("/v1/renew", &json!({"reservation": before}))
                .await
                .status,
            503
        );
        let missed = replica
            .post("/v1/settle", &json!({"reservation": before}))
            .await;
        assert_eq!(missed.json(), json!({"found": "unknown", "degraded": true}));
        if expected[2] != expected[3] {
            replica
                .post(
                    "/v1/settle",
                    &json!({"reservation": answers[0].json()["reservation"]}),
                )
                .await;
            assert_eq!(replica.post("/v1/check", &call).await.status, 200);
        }
    }
}
