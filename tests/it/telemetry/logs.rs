//! What reaches the log, and what cannot.

use std::io::{PipeWriter, Write};
use std::time::Instant;

use serde_json::Value;

use crate::support::calls::Grpc;
use crate::support::headgate::Headgate;
use crate::support::process::{Process, Signal, free_port, loopback};
use crate::support::rules::each_algorithm;
use crate::support::valkey::{VALKEY, Valkey};

const FORGERY: &str = "fixed_window=mallory\r\n2031-01-01T00:00:00.000Z ERROR forged \"}\x1b";

/// The whole log of a server that has refused one client 500 times, and the seconds that took.
async fn refusals(level: &str, format: &str) -> (String, usize) {
    let builder = Headgate::with_rules(&each_algorithm(0))
        .env("LOG_LEVEL", level)
        .env("LOG_FORMAT", format);
    let (server, start) = (builder.start().await, Instant::now());
    assert_eq!(
        server
            .client()
            .await
            .admitted(500, "test", &[FORGERY])
            .await,
        0
    );
    server.process.signal(Signal::INT);
    server.process.exited().await;
    (server.process.log(), start.elapsed().as_secs() as usize)
}

#[tokio::test]
async fn refusals_name_rule_and_client_and_are_throttled() {
    let (log, seconds) = refusals("debug", "text").await;
    let lines: Vec<_> = log
        .lines()
        .filter(|line| line.contains("mallory"))
        .collect();
    assert!((1..=seconds + 1).contains(&lines.len()), "{log}");
    assert!(
        lines[0].contains("rule=") && lines[0].contains("forged"),
        "{log}"
    );
    assert!(
        !log.contains(['\r', '\x1b']) && !log.contains("\n2031"),
        "{log}"
    );
}

#[tokio::test]
async fn above_debug_a_refusal_names_its_client_only_by_id() {
    let (log, _) = refusals("info", "text").await;
    let by_id = regex::Regex::new("refused.*fixed_window=[0-9a-f]{32}").unwrap();
    assert!(by_id.is_match(&log) && !log.contains("mallory"), "{log}");
}

#[tokio::test]
async fn each_json_line_has_the_references_fields() {
    let (log, _) = refusals("debug", "json").await;
    assert!(log.contains("mallory"), "{log}");
    for line in log.lines() {
        let record: Value = line.parse().unwrap();
        record["@timestamp"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap();
        assert!(
            record["@message"].is_string()
                && ["info", "debug"].contains(&record["level"].as_str().unwrap()),
            "{line}"
        );
    }
}

#[tokio::test]
async fn no_level_shows_a_password() {
    let valkey = Valkey::start_with(VALKEY, &["--requirepass", "hunter2"]).await;
    let builder = Headgate::with_rules(&each_algorithm(1)).env("LOG_LEVEL", "trace");
    let server = builder
        .store(&format!("redis://:hunter2@{}", valkey.address()))
        .start()
        .await;
    assert_eq!(
        server
            .client()
            .await
            .admitted(2, "test", &["fixed_window=a"])
            .await,
        1
    );
    server.process.signal(Signal::INT);
    server.process.exited().await;
    assert!(
        !server.process.log().contains("hunter2"),
        "{}",
        server.process.log()
    );
}

/// Keeps a pipe full for as long as its other end is open.
fn fill(mut pipe: PipeWriter) {
    std::thread::spawn(move || while pipe.write_all(&[b'.'; 4096]).is_ok() {});
}

#[tokio::test]
async fn a_closed_or_stalled_stderr_stops_nothing() {
    for closed in [true, false] {
        let (port, (reader, writer)) = (free_port(), std::io::pipe().unwrap());
        let _reader = (!closed).then_some(reader);
        fill(writer.try_clone().unwrap());
        let builder = Headgate::with_rules(&each_algorithm(1))
            .env("LOG_LEVEL", "debug")
            .env("GRPC_PORT", port.to_string());
        let process = Process::spawn_with_stderr(&mut builder.command(), Some(writer.into()));
        process.listening(port).await;
        assert_eq!(
            Grpc::connect(loopback(port))
                .await
                .admitted(50, "test", &["fixed_window=a"])
                .await,
            1
        );
        process.signal(Signal::INT);
        assert!(process.exited().await.success());
    }
}
