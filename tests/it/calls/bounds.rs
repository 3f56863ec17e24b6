//! What one caller holds is bounded, and other callers go on.

use std::process::Command;

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::calls::{RateLimitRequest, check_request, json_request, request, v1};
use crate::support::eventually;
use crate::support::frames::{DATA, Frames, SETTINGS};
use crate::support::headgate::{BINARY, Headgate};
use crate::support::process::Process;
use crate::support::valkey::Valkey;

const RULES: &str = "
domain: test
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 1000000, unit: year}}
  - {key: slow, rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: minute, unit_multiplier: 5}}
  - key: big
    rate_limits:
      - {algorithm: sliding_log, requests_per_unit: 3, unit: year}
      - {algorithm: sliding_log, requests_per_unit: 9, unit: month}
";

/// Starts a server whose pools for small and for large calls hold 6 MiB each.
async fn small_server() -> Headgate {
    Headgate::with_rules(RULES)
        .args(["--max-memory", "64MiB"])
        .start()
        .await
}

fn many(key: &str, count: usize) -> RateLimitRequest {
    let descriptors: Vec<_> = (0..count).map(|number| format!("{key}={number}")).collect();
    request(
        "test",
        &descriptors.iter().map(String::as_str).collect::<Vec<_>>(),
    )
}

async fn serves_small_calls(server: &Headgate) {
    assert_eq!(
        server
            .client()
            .await
            .admitted(20, "test", &["user=modest"])
            .await,
        20
    );
    assert_eq!(
        server
            .post("/v1/check", &json_request("test", &["user=modest"]))
            .await
            .status,
        200
    );
    assert_eq!(server.get("/healthcheck").await.status, 200);
}

async fn turned_away(server: &Headgate) -> f64 {
    server
        .metric("headgate_turned_away_total", &[("cause", "memory")])
        .await
}

#[tokio::test]
async fn stalled_uploads_turn_away_only_other_large_requests() {
    let server = small_server().await;
    let mut upload = TcpStream::connect(server.http).await.unwrap();
    upload
        .write_all(b"POST /v1/check HTTP/1.1\r\nhost: x\r\ncontent-length: 4194304\r\n\r\n{")
        .await
        .unwrap();
    eventually("the upload to start", async || {
        server.metric("headgate_call_bytes", &[]).await > 4e6
    })
    .await;

    let refused = server
        .client()
        .await
        .should_rate_limit(many("user", 1000))
        .await
        .unwrap_err();
    assert_eq!(
        (refused.code(), refused.message()),
        (
            tonic::Code::ResourceExhausted,
            "the server is receiving too many large requests"
        )
    );
    serves_small_calls(&server).await;

    drop(upload);
    let client = server.client().await;
    eventually("room for a large call", async || {
        client.should_rate_limit(many("user", 1000)).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_reads_no_answers_is_turned_away_and_then_closed() {
    let server = small_server().await;
    let mut greedy = Frames::connect(server.grpc).await;
    // A window of zero for every stream means that no answer can be sent.
    greedy.send(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 0]).await;
    for stream in (1..).step_by(2).take(2500) {
        greedy.open(stream).await;
        greedy
            .finish(stream, &request("test", &["user=greedy"]))
            .await;
    }
    eventually("calls to be turned away", async || {
        turned_away(&server).await > 0.0
    })
    .await;
    assert!(server.metric("headgate_call_bytes", &[]).await <= f64::from(6 << 20));
    serves_small_calls(&server).await;

    server.process.logged("it does not read its answers").await;
    eventually("the answers to be freed", async || {
        server.metric("headgate_call_bytes", &[]).await < 1e5
    })
    .await;
}

#[tokio::test]
async fn large_waiters_are_refused_at_their_bound_and_small_ones_still_wait() {
    let server = small_server().await;
    let client = server.client().await;
    assert!(client.allows("test", &["slow=a"]).await && client.allows("test", &["slow=b"]).await);
    let waiter = |descriptors: &[&str]| {
        let max_wait = std::time::Duration::from_secs(600).try_into().ok();
        let (client, request) = (
            client.clone(),
            v1::CheckRequest {
                max_wait,
                ..check_request("test", descriptors)
            },
        );
        tokio::spawn(async move { client.check(request).await })
    };
    let waiters_become = async |count: f64| {
        eventually("a waiter", async || {
            server.metric("headgate_waiters", &[]).await == count
        })
        .await
    };

    // Large waiters may hold 2 MiB in all, and each of these counts as 1.5 MiB.
    let padding = format!("padding={}", "x".repeat(500_000));
    let _first = waiter(&["slow=a", &padding]);
    waiters_become(1.0).await;
    let second = waiter(&["slow=b", &padding]).await.unwrap().unwrap();
    assert!(!second.allowed && second.retry_after_ms > 0, "{second:?}");
    let _small = waiter(&["slow=b"]);
    waiters_become(2.0).await;
}

#[tokio::test]
async fn idle_connections_make_way_for_probes_and_leave_descriptors_for_a_reload() {
    let builder = Headgate::with_rules(RULES);
    let plain = builder.command();
    let mut limited = Command::new("/bin/sh");
    limited
        .args([
            "-c",
            "ulimit -Sn 64 && ulimit -Hn 200 && exec \"$0\"",
            BINARY,
        ])
        .current_dir(builder.folder());
    limited.env_clear().envs(
        plain
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let server = builder.attach(Process::spawn(&mut limited)).await;

    let mut idle = Vec::new();
    for _ in 0..300 {
        idle.push(Frames::connect(server.grpc).await);
    }
    serves_small_calls(&server).await;
    // The soft limit was raised to 200, and half of that is for connections.
    assert!((90.0..=116.0).contains(&server.metric("headgate_connections", &[]).await));
    server.write_rules("domain: other\ndescriptors: [{key: a}]");
    server
        .process
        .logged("the new rules lack these domains, whose calls now all pass: test")
        .await;
}

/// Opens a connection that has 1,000 calls open at once, and reads all their answers.
async fn connection_after_a_burst(server: &Headgate) -> Frames {
    let streams = || (1..).step_by(2).take(1000);
    let mut frames = Frames::connect(server.grpc).await;
    frames.open_all(streams()).await;
    for stream in streams() {
        frames
            .finish(stream, &request("test", &["user=bursty"]))
            .await;
    }
    for _ in streams() {
        frames.next(DATA).await.expect("a call was lost");
    }
    frames
}

#[tokio::test]
async fn connections_that_keep_large_buffers_are_asked_to_reconnect_and_then_closed() {
    let server = small_server().await;
    let mut modest = Frames::connect(server.grpc).await;
    let mut bursty = Vec::new();
    // Each keeps 0.6 MiB. Six fit in the bound of 4 MiB, and three more can be on their way out.
    for _ in 0..12 {
        bursty.push(connection_after_a_burst(&server).await);
    }
    server
        .process
        .logged("asked a connection to reconnect")
        .await;
    assert_eq!(
        server
            .metric("headgate_connections_closed_total", &[])
            .await,
        3.0
    );
    // The fourth was asked, and may still finish calls. The first did not leave, and was closed.
    assert_eq!(bursty[3].goaway().await, [u32::MAX >> 1, 0]);
    assert_eq!(
        bursty[3]
            .call(2001, &request("test", &["user=bursty"]))
            .await
            .overall_code,
        1
    );
    assert_eq!(bursty[0].next(DATA).await, None);
    let answer = modest.call(1, &request("test", &["user=modest"])).await;
    assert_eq!(answer.overall_code, 1);
}

#[tokio::test]
async fn large_calls_reach_valkey_in_short_scripts_and_are_exact() {
    let valkey = Valkey::start_with(
        "valkey-server",
        &[
            "--slowlog-log-slower-than",
            "0",
            "--slowlog-max-len",
            "100000",
        ],
    )
    .await;
    let server = Headgate::with_rules(RULES)
        .store(&valkey.url())
        .start()
        .await;
    let client = server.client().await;
    let answers = join_all((0..5).map(|_| client.should_rate_limit(many("big", 500)))).await;
    let allowed = answers
        .into_iter()
        .filter(|answer| answer.as_ref().unwrap().overall_code == 1)
        .count();
    assert_eq!(allowed, 3);

    // The log shows how many arguments it left out of each command, beyond the first 31.
    let log = valkey.cli(&["--no-raw", "SLOWLOG", "GET", "-1"]);
    let left_out = regex::Regex::new(r"\((\d+) more arguments\)").unwrap();
    let most = left_out
        .captures_iter(&log)
        .map(|found| found[1].parse::<usize>().unwrap())
        .max();
    assert!(
        most.is_some_and(|most| most + 31 < 140),
        "a script had {most:?} more keys"
    );
}

#[tokio::test]
async fn calls_that_have_waited_past_their_deadline_are_shed_and_the_connection_lives_on() {
    let server = Headgate::with_rules(RULES).start().await;
    let mut frames = Frames::connect(server.grpc).await;
    // No server can read this many calls in a fifth of their timeout, so some must be shed.
    let calls = 3000;
    let (answered, shed) = frames
        .burst(calls, "1m", &request("test", &["user=hurried"]))
        .await;
    assert!(
        shed > 0 && answered + shed == calls,
        "{answered} answered, {shed} shed"
    );
    assert_eq!(
        server
            .metric("headgate_turned_away_total", &[("cause", "overload")])
            .await,
        shed as f64
    );
    let later = frames
        .call(2 * calls as u32 + 1, &request("test", &["user=hurried"]))
        .await;
    assert_eq!(
        later.statuses[0].limit_remaining,
        1_000_000 - answered as u32 - 1,
        "a shed call is not charged"
    );

    let mut patient = Frames::connect(server.grpc).await;
    assert_eq!(
        patient
            .burst(calls, "1H", &request("test", &["user=patient"]))
            .await,
        (calls, 0)
    );
}
