//! Prometheus metrics, `/stats` and `/rlconfig`.

use std::fs::{self, File};
use std::process::Command;

use regex::Regex;

use crate::support::calls::{self, RateLimitRequest, rate_limit_descriptor, request};
use crate::support::headgate::{Headgate, listener};
use crate::support::process::Signal;
use crate::support::repository;
use crate::support::valkey::Valkey;
use crate::support::wire::envoy::r#type::v3::RateLimitUnit;

const RULES: &str = "
domain: shop
descriptors:
  - {key: user, rate_limit: {unit: year, requests_per_unit: 10}}
  - key: plan
    value: free
    descriptors:
      - {key: user, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
  - {key: host, value: api.example.test, rate_limit: {unit: year, requests_per_unit: 5}}
  - {key: network, value: 192.0.2.0/24, rate_limit: {unit: year, requests_per_unit: 5}}
  - {key: client, detailed_metric: true, rate_limit: {unit: year, requests_per_unit: 5}}
";

async fn per_rule(server: &Headgate, labels: &[(&str, &str)]) -> Vec<f64> {
    let mut values = Vec::new();
    for stat in [
        "total_hits",
        "within_limit",
        "near_limit",
        "over_limit",
        "shadow_mode",
    ] {
        values.push(
            server
                .metric(&format!("ratelimit_service_rate_limit_{stat}"), labels)
                .await,
        );
    }
    values
}

#[tokio::test]
async fn the_references_metrics_keep_their_names_labels_and_meanings() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    assert_eq!(client.admitted(13, "shop", &["user=a"]).await, 10);
    assert_eq!(client.admitted(3, "shop", &["plan=free,user=a"]).await, 3);
    client
        .should_rate_limit(request("", &["user=a"]))
        .await
        .unwrap_err();

    assert_eq!(
        per_rule(&server, &[("domain", "shop"), ("key1", "user")]).await,
        [13.0, 10.0, 2.0, 3.0, 0.0]
    );
    assert_eq!(
        per_rule(&server, &[("key1", "plan_free"), ("key2", "user")]).await,
        [3.0, 1.0, 1.0, 2.0, 2.0]
    );
    let method = &[("grpc_method", "ShouldRateLimit")][..];
    for (name, labels, value) in [
        ("ratelimit_service_total_requests", method, 17.0),
        (
            "ratelimit_service_response_time_seconds_count",
            method,
            17.0,
        ),
        (
            "ratelimit_service_should_rate_limit_error",
            &[("err_type", "service_error")],
            1.0,
        ),
        ("headgate_decisions_total", &[("verdict", "allowed")], 11.0),
        ("headgate_decisions_total", &[("verdict", "refused")], 3.0),
        ("headgate_decisions_total", &[("verdict", "shadowed")], 2.0),
        ("headgate_counters", &[], 2.0),
        ("headgate_rules_last_load_ok", &[], 1.0),
    ] {
        assert_eq!(
            server.metric(name, labels).await,
            value,
            "{name} {labels:?}"
        );
    }

    let stats = calls::get(&server.debug_url("/stats")).await.body;
    assert!(
        stats.contains("ratelimit.service.rate_limit.shop.plan_free.user.over_limit: 2\n"),
        "{stats}"
    );
    let rules = calls::get(&server.debug_url("/rlconfig")).await.body;
    let line = "shop.plan_free.user: unit=YEAR requests_per_unit=1, shadow_mode: true, quota_mode: false\n";
    assert!(
        rules.contains(line) && rules.lines().count() == 5,
        "{rules}"
    );
}

#[tokio::test]
async fn dots_leave_one_intact_series_for_a_rule() {
    let server = Headgate::with_rules(RULES).start().await;
    server
        .client()
        .await
        .ask("shop", &["host=api.example.test", "network=192.0.2.0/24"])
        .await;
    let metrics = server.metrics().await;
    let series = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("ratelimit_service_rate_limit_total_hits"));
    let mut series: Vec<_> = series.filter(|series| series.ends_with(" 1")).collect();
    series.sort_unstable();
    // The reference writes the dots of an address as `_`, and Envoy Gateway's queries count on that.
    let expected = ["host_api.example.test", "network_192_0_2_0/24"];
    assert_eq!(
        series,
        expected.map(|key| format!(r#"{{domain="shop",key1="{key}",key2=""}} 1"#))
    );
}

#[tokio::test]
async fn a_million_distinct_values_grow_neither_series_nor_memory() {
    let server = Headgate::with_rules(RULES)
        .args(["--max-series", "200", "--max-counters", "5000"])
        .start()
        .await;
    let client = server.client().await;
    let flood = async |calls: std::ops::Range<u32>| {
        for call in calls {
            let descriptors = (call * 1000..(call + 1) * 1000).map(|n| {
                let mut descriptor = calls::descriptor(&format!(
                    "{}={n}",
                    if n % 2 == 0 { "client" } else { "other" }
                ));
                let unit = RateLimitUnit::Year.into();
                let limit = rate_limit_descriptor::RateLimitOverride {
                    requests_per_unit: 5,
                    unit,
                    ..Default::default()
                };
                descriptor.limit = (n % 2 == 1).then_some(limit);
                descriptor
            });
            let request = RateLimitRequest {
                descriptors: descriptors.collect(),
                ..request("shop", &[])
            };
            client.should_rate_limit(request).await.unwrap();
            for n in 0..5 {
                client
                    .ask(&format!("unknown-{call}-{n}"), &["user=a"])
                    .await;
            }
        }
        let stats = calls::get(&server.debug_url("/stats")).await.body;
        (
            server.metrics().await.lines().count() + stats.lines().count(),
            server.process.rss(),
        )
    };
    let (lines, memory) = flood(0..100).await;
    let (lines_later, memory_later) = flood(100..1000).await;
    assert!(
        lines < 3000 && lines_later == lines,
        "{lines} lines, then {lines_later}"
    );
    assert!(
        memory_later < memory + (16 << 20),
        "{memory} bytes, then {memory_later}"
    );

    let hits = "ratelimit_service_rate_limit_total_hits";
    assert_eq!(server.metric(hits, &[]).await, 1e6, "no hit is lost");
    assert!(server.metric(hits, &[("key1", "__overflow__")]).await >= 1e6 - 200.0);
}

#[tokio::test]
async fn a_domain_with_more_rules_than_series_leaves_some_for_the_others() {
    let mut huge = "domain: huge\ndescriptors:\n".to_owned();
    for n in 0..200 {
        huge += &format!("- {{key: k{n}, rate_limit: {{unit: year, requests_per_unit: 5}}}}\n");
    }
    let server = Headgate::with_rules(&format!("{huge}---{RULES}"))
        .args(["--max-series", "50"])
        .start()
        .await;
    let client = server.client().await;
    for n in 0..200 {
        client.ask("huge", &[&format!("k{n}=a")]).await;
    }
    client.ask("shop", &["user=a", "client=a"]).await;

    let hits = "ratelimit_service_rate_limit_total_hits";
    for (domain, expected) in [("huge", 40.0), ("__overflow__", 160.0), ("shop", 2.0)] {
        assert_eq!(server.metric(hits, &[("domain", domain)]).await, expected);
    }
}

/// These add a record, a ledger, a dry run and a pool to `RULES`.
const QUOTA_RULES: &str = "  - key: tenant
    rate_limits:
      - {name: calls, unit: year, requests_per_unit: 2, ledger: {log_at: [50]}}
      - {name: trial, unit: day, requests_per_unit: 0, dry_run: true}
  - {key: member, rate_limit: {pool: search}}
pools: {search: {unit: second, requests_per_unit: 5}}
client_keys: [tenant]
";

/// The metrics of a server that has allowed, refused, met odd bytes and lost its store.
async fn eventful_metrics() -> String {
    let valkey = Valkey::start().await;
    let server = Headgate::builder()
        .file("rules/shop.yaml", format!("{RULES}{QUOTA_RULES}"))
        .file("rules/bad.yaml", "domain: bad\ndescriptors: 1")
        .args(["--rules", "rules", "--isolate-domains"])
        .store(&valkey.url())
        .args(["--on-store-failure", "local"])
        .start()
        .await;
    let client = server.client().await;
    client
        .admitted(
            11,
            "shop",
            &["user=a", "plan=free,user=a", "client=\"\\\n{}é\0"],
        )
        .await;
    client.ask("shop", &["tenant=a"]).await;
    client.ask("un known\n", &["user=a"]).await;
    valkey.process.signal(Signal::KILL);
    valkey.process.exited().await;
    client.ask("shop", &["user=b"]).await;
    server.metrics().await
}

#[tokio::test]
async fn promtool_faults_only_the_references_own_names() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, eventful_metrics().await).unwrap();
    let ran = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(File::open(&file).unwrap())
        .output()
        .unwrap();
    let faults = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    let inherited =
        Regex::new(r#"^ratelimit_service_\w+ counter metrics should have "_total" suffix$"#)
            .unwrap();
    assert!(
        !faults.is_empty() && faults.lines().all(|fault| inherited.is_match(fault)),
        "{faults}"
    );
}

#[tokio::test]
async fn every_metric_of_the_dashboard_and_the_guide_exists() {
    let metrics = eventful_metrics().await;
    let names = Regex::new(r"\b(headgate|ratelimit_service)_\w*[a-z]\b").unwrap();
    for file in [
        "helm/headgate/dashboards/headgate.json",
        "docs/observability.md",
    ] {
        let text = fs::read_to_string(repository(file)).unwrap();
        assert!(names.find_iter(&text).count() > 15);
        for name in names.find_iter(&text).map(|name| name.as_str()) {
            assert!(
                Regex::new(&format!(r"(?m)^{name}(_count)?[{{ ]"))
                    .unwrap()
                    .is_match(&metrics),
                "{file}: {name}"
            );
        }
    }
    for histogram in [
        "headgate_decision_duration_seconds",
        "headgate_store_duration_seconds",
    ] {
        for bound in ["0.001", "0.005", "0.01", "0.02"] {
            assert!(
                metrics.contains(&format!("{histogram}_bucket{{le=\"{bound}\"}}")),
                "{histogram} {bound}"
            );
        }
    }
}

#[tokio::test]
async fn the_metrics_listener_serves_its_path_and_nothing_else() {
    let settings = [
        ("USE_PROMETHEUS", "true"),
        ("PROMETHEUS_ADDR", "127.0.0.1:0"),
        ("PROMETHEUS_PATH", "/scrape"),
    ];
    let server = Headgate::with_rules(RULES).envs(settings).start().await;
    let address = listener(&server.process, "metrics").await;
    let reply = calls::get(&format!("http://{address}/scrape")).await;
    assert!(
        reply.header("content-type").starts_with("text/plain")
            && reply.body.contains("headgate_build_info")
    );
    for path in ["json", "v1/check", "rlconfig"] {
        assert_eq!(
            calls::get(&format!("http://{address}/{path}")).await.status,
            404
        );
    }
}

#[tokio::test]
async fn metrics_name_the_refusing_limit_the_misses_and_the_held_back_file() {
    let metrics = eventful_metrics().await;
    for series in [
        "headgate_unknown_domain_calls_total 1\n",
        "headgate_rule_file_held_back{file=\"rules/bad.yaml\"} 1\n",
        "headgate_descriptors_total{domain=\"shop\",matched=\"yes\"} ",
    ] {
        assert!(metrics.contains(series), "{series} is not in {metrics}");
    }

    let rules = "
domain: d
descriptors:
  - {key: exempt}
  - key: user
    rate_limits:
      - {name: wide, unit: year, requests_per_unit: 9}
      - {unit: month, requests_per_unit: 1}
";
    let server = Headgate::with_rules(rules).start().await;
    server
        .client()
        .await
        .admitted(3, "d", &["user=a", "exempt=1", "usr=a"])
        .await;
    let count = async |name, label, value| server.metric(name, &[(label, value)]).await;
    assert_eq!(
        count("headgate_limit_refusals_total", "limit", "user-2592000s").await,
        2.0
    );
    assert_eq!(
        count("headgate_limit_refusals_total", "limit", "wide").await,
        0.0
    );
    assert_eq!(
        count("headgate_descriptors_total", "matched", "yes").await,
        6.0
    );
    assert_eq!(
        count("headgate_descriptors_total", "matched", "no").await,
        3.0
    );
}
