//! Stopping without failing a call.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::support::calls::{Code, json_request, request};
use crate::support::eventually;
use crate::support::frames::{ACK, Frames, PING};
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::Signal;
use crate::support::proxy::Proxy;
use crate::support::rules::each_algorithm;
use crate::support::valkey::Valkey;

fn draining(delay: &str, timeout: &str) -> Builder {
    Headgate::with_rules(&each_algorithm(9)).args([
        "--drain-delay",
        delay,
        "--drain-timeout",
        timeout,
    ])
}

#[tokio::test]
async fn during_the_delay_it_is_unhealthy_and_still_serves() {
    let server = draining("1h", "1s").start().await;
    let mut health = HealthClient::new(server.client().await.0);
    let question = || HealthCheckRequest {
        service: "ratelimit".into(),
    };
    assert_eq!(
        health.check(question()).await.unwrap().get_ref().status(),
        ServingStatus::Serving
    );

    server.process.signal(Signal::TERM);
    eventually("ill health", async || {
        server.get("/healthcheck").await.status == 500
    })
    .await;
    let not_serving = async || {
        health.check(question()).await.unwrap().get_ref().status() == ServingStatus::NotServing
    };
    eventually("NOT_SERVING", not_serving).await;
    assert!(
        server
            .client()
            .await
            .allows("test", &["fixed_window=a"])
            .await
    );
    assert_eq!(
        server
            .post("/json", &json_request("test", &["fixed_window=a"]))
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn goaway_comes_in_two_steps_and_a_call_that_crosses_the_first_is_answered() {
    let server = draining("300ms", "1h").start().await;
    let (mut client, call) = (
        Frames::connect(server.grpc).await,
        request("test", &["fixed_window=a"]),
    );
    client.call(1, &call).await;

    let start = Instant::now();
    server.process.signal(Signal::TERM);
    assert_eq!(client.goaway().await, [i32::MAX as u32, 0]);
    assert!(start.elapsed() >= Duration::from_millis(300));
    let (_, ping) = client.next(PING).await.unwrap();
    client.open(3).await;
    client.send(PING, ACK, 0, &ping).await;
    assert_eq!(client.goaway().await, [3, 0]);

    client.finish(3, &call).await;
    assert_eq!(client.answer(3).await.overall_code(), Code::Ok);
    assert!(server.process.exited().await.success());
}

#[tokio::test]
async fn a_client_that_never_finishes_cannot_hold_up_the_exit() {
    let server = draining("0s", "1s").start().await;
    let mut client = Frames::connect(server.grpc).await;
    client.open(1).await;
    let start = Instant::now();
    server.process.signal(Signal::TERM);
    assert!(server.process.exited().await.success());
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn the_default_delay_is_for_sigterm_alone_and_a_second_signal_ends_any_delay() {
    let default = || Headgate::with_rules(&each_algorithm(9));
    for (builder, signal, delay) in [
        (default(), Signal::INT, "0ns"),
        (default(), Signal::TERM, "5s"),
        (draining("1h", "1h"), Signal::INT, "3600s"),
    ] {
        let server = builder.env("LOG_LEVEL", "info").start().await;
        server.process.signal(signal);
        server
            .process
            .logged(&format!("draining delay={delay}"))
            .await;
        if delay != "0ns" {
            server.process.signal(Signal::INT);
        }
        assert!(server.process.exited().await.success());
    }
}

#[tokio::test]
async fn stopping_one_of_two_replicas_behind_envoy_fails_no_call() {
    const LIMIT: u64 = 100_000_000;
    let rules = format!(
        "domain: api\ndescriptors: [{{key: user, rate_limit: {{unit: year, requests_per_unit: {LIMIT}}}}}]"
    );
    let valkey = Valkey::start().await;
    let replica = || Headgate::with_rules(&rules).store(&valkey.url()).start();
    let (leaving, staying) = (replica().await, replica().await);
    let proxy = Proxy::start(&[leaving.grpc.port(), staying.grpc.port()], |_| {}).await;

    let (sent, done) = (Cell::new(0_u64), Cell::new(false));
    let caller = async || {
        while !done.get() {
            assert_eq!(proxy.status("/", "alice").await, 200);
            sent.set(sent.get() + 1);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let rollout = async {
        for replica in [&leaving, &staying] {
            eventually("load", async || {
                replica.metric("headgate_decisions_total", &[]).await >= 100.0
            })
            .await;
        }
        leaving.process.signal(Signal::TERM);
        assert!(leaving.process.exited().await.success());
        let at_exit = sent.get();
        eventually("more load", async || sent.get() > at_exit + 300).await;
        done.set(true);
    };
    tokio::join!(
        futures_util::future::join_all((0..8).map(|_| caller())),
        rollout
    );

    let usage = staying
        .post("/v1/usage", &json_request("api", &["user=alice"]))
        .await
        .json();
    assert_eq!(
        usage["limits"][0]["used"],
        sent.get(),
        "each call is counted once"
    );
}
