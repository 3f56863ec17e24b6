//! `max_wait` holds a call until it fits.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tokio::task::JoinHandle;

use crate::support::calls::{self, Grpc, check_request, json_request, v1};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::process::Signal;
use crate::support::relay::Relay;
use crate::support::stores::{Store, on_both_stores};
use crate::support::valkey::Valkey;

/// `tally` never refuses. What it has used is the number of calls that have passed, as the store saw it.
const RULES: &str = "
domain: test
descriptors:
  - key: fast
    rate_limits:
      - {name: pace, algorithm: token_bucket, requests_per_unit: 5, unit: second}
      - {name: tally, requests_per_unit: 1000, unit: year}
  - key: slow
    rate_limits:
      - {name: pace, algorithm: token_bucket, requests_per_unit: 1, unit: minute, unit_multiplier: 5}
      - {name: tally, requests_per_unit: 1000, unit: year}
  - {key: banned, deny: true}
";

/// Longer than the tests' patience, so a call that is wrongly held fails its test.
const LONG: Duration = Duration::from_secs(600);

on_both_stores!(
    waiters_pass_in_order_and_never_faster_than_the_rate,
    a_waiter_that_hangs_up_spends_nothing
);

fn waiting(descriptor: &str, cost: u64, max_wait: Duration) -> v1::CheckRequest {
    v1::CheckRequest {
        cost: Some(cost),
        max_wait: max_wait.try_into().ok(),
        ..check_request("test", &[descriptor])
    }
}

fn queue(client: &Grpc, request: v1::CheckRequest) -> JoinHandle<(v1::CheckResponse, Instant)> {
    let client = client.clone();
    tokio::spawn(async move { (client.check(request).await.unwrap(), Instant::now()) })
}

async fn waiters(server: &Headgate) -> usize {
    server.metric("headgate_waiters", &[]).await as usize
}

async fn waiters_become(server: &Headgate, count: usize) {
    eventually(&format!("{count} waiters"), async || {
        waiters(server).await == count
    })
    .await;
}

async fn waiters_pass_in_order_and_never_faster_than_the_rate(store: &Store) {
    let server = store.server(RULES).start().await;
    let clients = [server.client().await, server.client().await];
    let start = Instant::now();
    assert!(
        clients[0]
            .check(waiting("fast=a", 5, Duration::ZERO))
            .await
            .unwrap()
            .allowed
    );

    let mut calls: Vec<JoinHandle<_>> = Vec::new();
    for client in clients.iter().cycle().take(10) {
        calls.push(queue(client, waiting("fast=a", 1, LONG)));
        eventually("the call to join the queue", async || {
            calls.iter().filter(|call| call.is_finished()).count() + waiters(&server).await
                >= calls.len()
        })
        .await;
    }
    for (place, call) in (1..).zip(calls) {
        let (response, passed) = call.await.unwrap();
        assert!(response.allowed, "{response:?}");
        assert_eq!(
            response.limits[1].used,
            5 + u64::from(place),
            "waiter {place} passed out of turn"
        );
        // The store's clock counts whole milliseconds.
        assert!(
            passed - start >= place * Duration::from_millis(199),
            "waiter {place} passed after {:?}",
            passed - start
        );
    }
    waiters_become(&server, 0).await;
}

async fn a_waiter_that_hangs_up_spends_nothing(store: &Store) {
    let server = store.server(RULES).start().await;
    let client = server.client().await;
    assert!(client.allows("test", &["slow=a"]).await);

    let over_grpc = queue(&client, waiting("slow=a", 1, LONG));
    waiters_become(&server, 1).await;
    over_grpc.abort();
    waiters_become(&server, 0).await;

    let mut body = json_request("test", &["slow=a"]);
    body["max_wait"] = json!("600s");
    let over_http = tokio::spawn(calls::send(
        calls::http().post(server.url("/v1/check")).json(&body),
    ));
    waiters_become(&server, 1).await;
    over_http.abort();
    waiters_become(&server, 0).await;

    // A waiter that had stayed would pass as soon as there is room.
    let mut refund = calls::request("test", &["slow=a"]);
    refund.descriptors[0].is_negative_hits = true;
    client.should_rate_limit(refund).await.unwrap();
    assert!(
        client
            .check(waiting("slow=a", 1, LONG))
            .await
            .unwrap()
            .allowed
    );

    let usage = server
        .post("/v1/usage", &json_request("test", &["slow=a"]))
        .await
        .json();
    assert_eq!(usage["limits"][1]["used"], 1, "{usage}");
}

#[tokio::test]
async fn a_wait_known_to_be_too_long_is_refused_at_once() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    assert!(client.allows("test", &["slow=a"]).await);

    let response = client
        .check(waiting("slow=a", 1, Duration::from_secs(120)))
        .await
        .unwrap();
    assert!(
        !response.allowed && (120_000..=300_000).contains(&response.retry_after_ms),
        "{response:?}"
    );

    let never_fits = client.check(waiting("fast=a", 6, LONG)).await.unwrap();
    assert!(!never_fits.allowed, "{never_fits:?}");
    assert!(
        client
            .check(waiting("banned=a", 1, LONG))
            .await
            .unwrap()
            .denied
    );
}

#[tokio::test]
async fn a_waiter_holds_up_no_other_client() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    assert!(client.allows("test", &["slow=a"]).await);
    let held = queue(&client, waiting("slow=a", 1, LONG));
    waiters_become(&server, 1).await;

    assert!(
        client
            .check(waiting("slow=b", 1, LONG))
            .await
            .unwrap()
            .allowed
    );
    assert!(!held.is_finished());
}

#[tokio::test]
async fn a_waiter_sleeps_instead_of_polling_the_store() {
    let store = Store::valkey().await;
    let server = store.server(RULES).start().await;
    let client = server.client().await;
    assert!(
        client
            .check(waiting("fast=a", 5, Duration::ZERO))
            .await
            .unwrap()
            .allowed
    );

    let mut body = json_request("test", &["fast=a"]);
    body["cost"] = json!(5);
    body["max_wait"] = json!("30.5s");
    assert_eq!(server.post("/v1/check", &body).await.status, 200);
    let trips = server
        .metric("headgate_store_duration_seconds_count", &[])
        .await;
    assert!((2.0..=6.0).contains(&trips), "{trips} trips to the store");
}

/// A server with one limit, on a store that is 50 ms away.
async fn distant_server(limit: &str, relay: &Relay) -> Headgate {
    relay.delay_replies(Duration::from_millis(50));
    let rules = format!("{{domain: test, descriptors: [{{key: job, rate_limit: {limit}}}]}}");
    let server = Headgate::with_rules(&rules)
        .store(&relay.url())
        .start()
        .await;
    eventually("the store", async || {
        server.metric("headgate_store_primary_up", &[]).await == 1.0
    })
    .await;
    server
}

#[tokio::test]
async fn a_queue_passes_many_calls_in_one_round_trip() {
    let valkey = Valkey::start().await;
    let relay = Relay::to(valkey.port).await;
    let server = distant_server(
        "{algorithm: sliding_log, requests_per_unit: 200, unit: second, unit_multiplier: 3}",
        &relay,
    )
    .await;
    let client = server.client().await;
    assert!(
        client
            .check(waiting("job=a", 200, Duration::ZERO))
            .await
            .unwrap()
            .allowed
    );
    let answers = join_all((0..200).map(|_| client.check(waiting("job=a", 1, LONG)))).await;
    assert!(answers.into_iter().all(|answer| answer.unwrap().allowed));
    let trips = server
        .metric("headgate_store_duration_seconds_count", &[])
        .await;
    assert!(trips < 150.0, "{trips} trips to the store");
}

#[tokio::test]
async fn waiters_that_are_refused_at_shutdown_do_not_ask_the_store() {
    let valkey = Valkey::start().await;
    let server = Headgate::with_rules(RULES)
        .store(&valkey.url())
        .args(["--drain-delay", "0"])
        .start()
        .await;
    let client = server.client().await;
    let mut held = Vec::new();
    for descriptor in (0..20).map(|number| format!("slow={number}")) {
        assert!(client.allows("test", &[&descriptor]).await);
        held.push(queue(&client, waiting(&descriptor, 1, LONG)));
    }
    waiters_become(&server, 20).await;
    valkey.process.kill();
    server.process.signal(Signal::TERM);
    for call in held {
        let (response, _) = call.await.unwrap();
        assert!(
            !response.allowed && !response.degraded && response.retry_after_ms > 0,
            "{response:?}"
        );
    }
}
