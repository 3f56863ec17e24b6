//! statsd and DogStatsD.

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UdpSocket};
use tokio::time::timeout;

use crate::support::PATIENCE;
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::{Signal, free_port, loopback};
use crate::support::rules::each_algorithm;

fn reporting_to(port: u16, interval: &str) -> Builder {
    Headgate::with_rules(&each_algorithm(2))
        .args(["--drain-delay", "0s"])
        .envs([
            ("STATSD_HOST", "127.0.0.1"),
            ("STATSD_PORT", &port.to_string()),
            ("STATS_FLUSH_INTERVAL", interval),
            ("EXTRA_TAGS", "zone:eu"),
        ])
}

/// The sum of the counter's increments.
fn total(lines: &str, name: &str) -> u64 {
    let increments = lines.lines().filter_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(':')?
            .strip_suffix("|c")
    });
    increments
        .map(|increment| increment.parse::<u64>().unwrap())
        .sum()
}

#[tokio::test]
async fn statsd_gets_each_hit_once_even_if_it_starts_late() {
    const HITS: &str = "ratelimit.service.rate_limit.test.fixed_window.total_hits.__zone=eu";
    let port = free_port();
    let server = reporting_to(port, "50ms").start().await;
    let client = server.client().await;
    client.admitted(3, "test", &["fixed_window=a"]).await;
    server.process.logged("cannot send stats").await;

    let (statsd, mut lines) = (
        TcpListener::bind(loopback(port)).await.unwrap(),
        String::new(),
    );
    for expected in [3, 5, 7] {
        while total(&lines, HITS) < expected {
            let (mut connection, _) = timeout(PATIENCE, statsd.accept()).await.unwrap().unwrap();
            connection.read_to_string(&mut lines).await.unwrap();
        }
        assert_eq!(total(&lines, HITS), expected, "{lines}");
        client.admitted(2, "test", &["fixed_window=a"]).await;
    }
    let timer = "ratelimit_server.ShouldRateLimit.response_time.__zone=eu:";
    assert!(
        lines
            .lines()
            .any(|line| line.starts_with(timer) && line.ends_with("|ms")),
        "{lines}"
    );
}

#[tokio::test]
async fn dogstatsd_gets_tags_and_a_last_flush_at_exit() {
    let agent = UdpSocket::bind(loopback(0)).await.unwrap();
    let builder = reporting_to(agent.local_addr().unwrap().port(), "1h").envs([
        ("USE_STATSD", "false"),
        ("USE_DOG_STATSD", "true"),
        ("USE_DOG_STATSD_MOGRIFIERS", "RULE"),
        (
            "DOG_STATSD_MOGRIFIER_RULE_PATTERN",
            r"^ratelimit\.service\.rate_limit\.(.*)\.(.*)\.(.*)$",
        ),
        ("DOG_STATSD_MOGRIFIER_RULE_NAME", "limits.$3"),
        ("DOG_STATSD_MOGRIFIER_RULE_TAGS", "domain:$1,rule:$2"),
    ]);
    let server = builder.start().await;
    server
        .client()
        .await
        .admitted(5, "test", &["fixed_window=a"])
        .await;
    server.process.signal(Signal::TERM);
    assert!(server.process.exited().await.success());

    let mut lines = Vec::with_capacity(1 << 16);
    agent.readable().await.unwrap();
    while agent.try_recv_buf(&mut lines).is_ok() {}
    let lines = String::from_utf8(lines).unwrap();
    assert!(
        lines.contains("limits.over_limit:3|c|#zone:eu,domain:test,rule:fixed_window\n"),
        "{lines}"
    );
}
