//! `headgate ask`, `usage` and `reset`.

use serde_json::Value;

use crate::commands::check::{assert_ran, headgate};
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::{free_port, loopback};

const RULES: &str = "\
domain: d
descriptors:
  - {key: user, rate_limit: {name: plan, algorithm: sliding_log, unit: day, requests_per_unit: 3}}
  - {key: job, rate_limit: {algorithm: token_bucket, unit: second, requests_per_unit: 2, burst: 1}}
  - {key: banned, deny: true}
";

fn builder() -> Builder {
    Headgate::with_rules(RULES)
        .file("token", "sesame")
        .env("HEADGATE_ADMIN_TOKEN_FILE", "token")
}

/// Runs a command, written with spaces, against a server.
fn run(url: &str, command: &str) -> (i32, String) {
    let args: Vec<_> = command.split(' ').chain(["--server", url]).collect();
    headgate(&[("right", "sesame\n"), ("wrong", "barley")], &args)
}

#[tokio::test]
async fn ask_spends_and_its_exit_code_is_the_verdict() {
    let server = builder().start().await;
    let run = |command| run(&server.url("/"), command);
    let table = "\
DESCRIPTOR  LIMIT  RATE                   USED  LEFT    RESET
user=a      plan   3 per 1d, sliding_log  2     1 of 3  1d
";
    assert_eq!(
        run("ask d user=a --cost 2"),
        (0, format!("allowed\n{table}"))
    );
    assert_ran(run("ask d user=a user=b"), 0, &["0 of 3", "2 of 3"]);
    assert_ran(
        run("ask d user=a"),
        1,
        &["refused: over the limit plan: retry in 86", "23h59m"],
    );
    assert_ran(
        run("ask d user=b --cost 99"),
        1,
        &["smaller than the call's cost"],
    );
    assert_eq!(
        run("ask d banned=x"),
        (1, "denied by the rule banned\n".into())
    );
    assert_eq!(
        run("ask d other=x"),
        (
            0,
            "allowed\nno limit applies; `headgate explain` says why\n".into()
        )
    );

    let (code, output) = run("ask d user=a --json");
    let answer: Value = serde_json::from_str(&output).unwrap();
    assert!(
        code == 1 && answer["allowed"] == false && answer["limits"][0]["name"] == "plan",
        "{answer}"
    );
}

#[tokio::test]
async fn ask_can_wait_for_room() {
    let server = builder().start().await;
    let start = std::time::Instant::now();
    for _ in 0..3 {
        assert_ran(
            run(&server.url(""), "ask d job=a --max-wait 1m0.5s"),
            0,
            &["allowed"],
        );
    }
    assert!(start.elapsed().as_millis() >= 1000);
}

#[tokio::test]
async fn usage_charges_nothing_and_reset_clears_with_the_token() {
    let server = builder().start().await;
    let run = |command| run(&server.url(""), command);
    assert_eq!(
        server.client().await.admitted(2, "d", &["user=a=b"]).await,
        2
    );
    assert_ran(run("usage d user=a=b"), 0, &["1 of 3"]);
    assert_ran(
        run("reset d user=a=b --admin-token-file wrong"),
        2,
        &["401"],
    );
    assert_ran(run("usage d user=a=b"), 0, &["1 of 3"]);
    assert_ran(
        run("reset d user=a=b --admin-token-file right"),
        0,
        &["cleared", "plan"],
    );
    assert_ran(run("usage d user=a=b"), 0, &["3 of 3"]);
    assert_ran(run("usage d other=a"), 1, &["no limit applies"]);
    assert_ran(
        run("reset d other=a --admin-token-file right"),
        1,
        &["no limit applies"],
    );
}

#[tokio::test]
async fn a_store_failure_is_an_error_or_is_marked() {
    let store = format!("redis://{}", loopback(free_port()));
    let failing = builder().store(&store).start().await;
    assert_ran(run(&failing.url(""), "ask d user=a"), 2, &["503", "store"]);
    let allowing = builder()
        .store(&store)
        .env("HEADGATE_ON_STORE_FAILURE", "allow")
        .start()
        .await;
    assert_ran(
        run(&allowing.url(""), "ask d user=a"),
        0,
        &["allowed", "the failure policy did"],
    );
    assert_ran(run(&allowing.url(""), "usage d user=a"), 2, &["store"]);
}

#[tokio::test]
async fn no_answer_is_exit_code_2_with_the_cause() {
    let server = Headgate::with_rules(RULES).start().await;
    assert_ran(
        run(&server.url(""), "reset d user=a --admin-token-file right"),
        2,
        &["403", "--admin-token-file"],
    );
    assert_ran(
        run(&server.url(""), "reset d user=a --admin-token-file absent"),
        2,
        &["cannot read absent"],
    );
    assert_ran(
        run(&server.url(""), "ask d user"),
        2,
        &["`user` is not key=value"],
    );
    assert_ran(
        run(&server.debug_url(""), "ask d user=a"),
        2,
        &["must be the HTTP port"],
    );
    assert_ran(
        run(&server.http.to_string(), "ask d user=a"),
        2,
        &["http://"],
    );

    let closed = loopback(free_port());
    let ran = run(&format!("http://me:hunter2@{closed}"), "usage d user=a");
    assert!(!ran.1.contains("hunter2"));
    assert_ran(ran, 2, &[&format!("cannot reach http://{closed}")]);
}
