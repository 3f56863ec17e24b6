//! Flags and variables: what is read, what is refused, and what earns a warning.

use std::collections::BTreeSet;

use regex::Regex;

use crate::commands::check::{assert_ran, headgate};
use crate::support::headgate::{Builder, Headgate, listener};
use crate::support::process::{free_port, loopback};
use crate::support::valkey::Valkey;
use crate::support::{calls, repository};

const RULES: &str =
    "{domain: d, descriptors: [{key: k, rate_limit: {unit: year, requests_per_unit: 1}}]}";
const SECRET: &str = "hunter2";

fn server() -> Builder {
    Headgate::with_rules(RULES)
}

async fn ended(builder: Builder) -> (i32, String) {
    let process = builder.spawn();
    (process.exited().await.code().unwrap(), process.log())
}

async fn admitted(builder: Builder) -> usize {
    let server = builder.start().await;
    server.client().await.admitted(2, "d", &["k=v"]).await
}

fn captured(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|found| found[1].to_owned())
        .collect()
}

/// The server's help, on one line.
fn help() -> String {
    headgate(&[], &["serve", "--help"])
        .1
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

fn variables() -> BTreeSet<String> {
    captured(r"\[env: (\w+)", &help())
}

/// The variables in the rows of the migration table whose status is one of `statuses`.
fn documented(statuses: &str) -> BTreeSet<String> {
    let page = std::fs::read_to_string(repository("docs/migration.md")).unwrap();
    let cells = captured(&format!(r"(?m)^\|([^|]+)\| (?:{statuses}) \|"), &page);
    cells
        .iter()
        .flat_map(|cell| captured(r"`([A-Z_]+)`", cell))
        .collect()
}

#[test]
fn every_flag_has_a_variable_named_after_it_and_a_place_in_the_docs() {
    let (own, references): (BTreeSet<_>, _) = variables()
        .into_iter()
        .partition(|name| name.starts_with("HEADGATE_"));
    let flag = |name: &String| {
        name.trim_start_matches("HEADGATE_")
            .to_lowercase()
            .replace('_', "-")
    };
    assert_eq!(
        captured(r"--([a-z-]+)(?: <|\[=)", &help()),
        variables().iter().map(flag).collect()
    );
    assert_eq!(references, documented("Same|Differs"));
    let page = std::fs::read_to_string(repository("docs/settings.md")).unwrap();
    assert_eq!(
        captured(r"(?m)^\| `--([a-z-]+)", &page),
        own.iter().map(flag).collect()
    );
}

#[tokio::test]
async fn each_setting_that_is_ignored_earns_one_warning_and_changes_nothing() {
    let ignored = documented("Ignored");
    assert!(ignored.contains("REDIS_POOL_SIZE") && ignored.is_disjoint(&variables()));
    let server = server()
        .envs(ignored.iter().map(|name| (name, SECRET)))
        .start()
        .await;
    let log = server.process.log();
    assert_eq!(captured(r"(\w+) has no effect", &log), ignored);
    assert_eq!(log.matches("has no effect").count(), ignored.len());
    assert!(!log.contains(SECRET));
    assert_eq!(server.client().await.admitted(2, "d", &["k=v"]).await, 1);
}

#[tokio::test]
async fn empty_variables_and_those_that_kubernetes_injects_count_as_unset() {
    let is_the_harness = |name: &str| {
        ["HOST", "PORT", "RULES", "THREADS"]
            .iter()
            .any(|end| name.ends_with(end))
    };
    let empty = variables()
        .into_iter()
        .filter(|name| !is_the_harness(name))
        .chain(documented("Ignored"));
    let link = format!("tcp://{}", loopback(free_port()));
    let injected = [
        "HEADGATE_PORT",
        "REDIS_PORT",
        "STATSD_PORT",
        "REDIS_SERVICE_HOST",
    ]
    .map(|name| (name, &link));
    let server = server()
        .envs(empty.map(|name| (name, "")))
        .envs(injected)
        .start()
        .await;
    assert_eq!(server.client().await.admitted(2, "d", &["k=v"]).await, 1);
    assert!(!server.process.log().contains("has no effect"));
}

#[tokio::test]
async fn a_switch_takes_gos_booleans_and_a_flag_beats_its_variable() {
    for (value, expected) in [("1", 2), ("T", 2), ("True", 2), ("0", 1), ("FALSE", 1)] {
        assert_eq!(
            admitted(server().env("SHADOW_MODE", value)).await,
            expected,
            "{value}"
        );
    }
    assert_eq!(admitted(server().args(["--shadow-mode"])).await, 2);
    assert_eq!(
        admitted(
            server()
                .args(["serve", "--shadow-mode"])
                .env("SHADOW_MODE", "false")
        )
        .await,
        2
    );
    assert_eq!(
        admitted(
            server()
                .args(["--shadow-mode=false"])
                .env("SHADOW_MODE", "true")
        )
        .await,
        1
    );
}

#[tokio::test]
async fn the_runtime_settings_name_the_rules_unless_the_flag_does() {
    let runtime = |file| {
        Headgate::builder()
            .file(file, RULES)
            .env("RUNTIME_ROOT", "data")
    };
    assert_eq!(admitted(runtime("data/config/r.yaml")).await, 1);
    let parts = [
        ("RUNTIME_SUBDIRECTORY", "/sub"),
        ("RUNTIME_APPDIRECTORY", "app"),
    ];
    assert_eq!(
        admitted(runtime("data/sub/app/r.yaml").envs(parts)).await,
        1
    );

    let server = runtime("data/config/r.yaml")
        .rules("domain: d")
        .start()
        .await;
    server
        .process
        .logged("RUNTIME_ROOT has no effect: --rules")
        .await;
    assert_eq!(server.client().await.admitted(2, "d", &["k=v"]).await, 2);
}

#[tokio::test]
async fn the_store_is_the_one_that_the_most_specific_setting_names() {
    let valkey = Valkey::start().await;
    let redis = || {
        server()
            .env("REDIS_URL", valkey.address())
            .env("CACHE_KEY_PREFIX", "blue:")
    };
    for (name, value) in [("BACKEND_TYPE", "memory"), ("HEADGATE_STORE", "memory")] {
        let server = redis().env(name, value).start().await;
        server.process.logged("REDIS_URL has no effect").await;
        assert!(server.client().await.allows("d", &["k=v"]).await);
        assert!(valkey.keys().is_empty());
    }
    assert_eq!(admitted(redis()).await, 1);
    assert!(valkey.keys()[0].starts_with("blue:"));
}

#[tokio::test]
async fn the_metrics_listener_serves_its_path_alone() {
    let server = server()
        .envs([
            ("PROMETHEUS_ADDR", "127.0.0.1:0"),
            ("PROMETHEUS_PATH", "/stats/prom"),
        ])
        .start()
        .await;
    let address = listener(&server.process, "metrics").await;
    assert!(
        calls::get(&format!("http://{address}/stats/prom"))
            .await
            .body
            .contains("headgate_build_info")
    );
    assert_eq!(
        calls::get(&format!("http://{address}/healthcheck"))
            .await
            .status,
        404
    );
}

#[tokio::test]
async fn a_bad_setting_stops_the_start_and_names_the_cause() {
    let port = free_port();
    let (store, port) = (
        &format!("redis://{}", loopback(port))[..],
        &port.to_string()[..],
    );
    let tls = [
        ("GRPC_SERVER_USE_TLS", "1"),
        ("GRPC_SERVER_TLS_CERT", "c.pem"),
        ("GRPC_SERVER_TLS_KEY", "k.pem"),
    ];
    let dog = [
        ("USE_DOG_STATSD", "1"),
        ("STATSD_HOST", "127.0.0.1"),
        ("STATSD_PORT", port),
    ];
    let cases: [(&[(&str, &str)], &str); 19] = [
        (
            &[("BACKEND_TYPE", "memcache")],
            "Memcached is not supported",
        ),
        (&[("CACHE_KEY_PREFIX", "{a}")], "no braces"),
        (&[("SHADOW_MODE", "maybe")], "expected true or false"),
        (&[("PORT", "65536")], "--port"),
        (&[("HEADGATE_THREADS", "0")], "--threads"),
        (
            &[("HEADGATE_STORE_TIMEOUT", "250")],
            "a duration with a unit",
        ),
        (&[("HEADGATE_STORE_TIMEOUT", "0")], "more than zero"),
        (
            &[("HEADGATE_ON_STORE_FAILURE", "open")],
            "error, allow, deny or local",
        ),
        (
            &[("HEADGATE_TRUSTED_PROXIES", "::1,10/8")],
            r#""10/8" is neither"#,
        ),
        (&[("NEAR_LIMIT_RATIO", "NaN")], "from 0 to 1"),
        (&[("LIMIT_LIMIT_HEADER", "a b")], "header name"),
        (&[("PROMETHEUS_ADDR", "9090")], "HOST:PORT"),
        (&tls[..1], "needs GRPC_SERVER_TLS_CERT"),
        (&tls[..2], "must be set together"),
        (
            &[&tls[..], &[("GRPC_CLIENT_TLS_SAN", "envoy")]].concat(),
            "needs GRPC_CLIENT_TLS_CACERT",
        ),
        (
            &[
                ("HEADGATE_STORE", store),
                ("HEADGATE_STORE_PASSWORD_FILE", "absent"),
            ],
            "cannot read absent",
        ),
        (
            &[
                ("HEADGATE_STORE", store),
                ("REDIS_TLS", "1"),
                ("REDIS_TLS_CACERT", "absent.pem"),
            ],
            "absent.pem",
        ),
        (&[&dog[..], &[("USE_STATSD", "1")]].concat(), "not both"),
        (
            &[&dog[..], &[("USE_DOG_STATSD_MOGRIFIERS", "a")]].concat(),
            "DOG_STATSD_MOGRIFIER_A_PATTERN is not set",
        ),
    ];
    for (settings, cause) in cases {
        assert_ran(
            ended(server().envs(settings.iter().copied())).await,
            2,
            &[cause],
        );
    }
}

#[tokio::test]
async fn bad_or_absent_rules_stop_the_start() {
    let (code, log) = ended(Headgate::with_rules(&RULES.replace("year", "yaer"))).await;
    assert!(
        code == 1 && log.contains("rules.yaml:1") && log.contains("yaer"),
        "{code}: {log}"
    );
    assert_ran(
        ended(Headgate::builder().env("RUNTIME_ROOT", "absent")).await,
        2,
        &["absent/config"],
    );
}

#[tokio::test]
async fn neither_help_nor_an_error_shows_a_secret() {
    let logins = [
        "REDIS_AUTH",
        "REDIS_SENTINEL_AUTH",
        "REDIS_PERSECOND_AUTH",
        "REDIS_PERSECOND_SENTINEL_AUTH",
    ];
    let others = [
        "HEADGATE_STORE",
        "REDIS_URL",
        "REDIS_PERSECOND_URL",
        "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS",
    ];
    let address = loopback(free_port()).to_string();
    let url = format!("redis://:{SECRET}@{address}/first");
    let xds = [
        ("CONFIG_TYPE", "GRPC_XDS_SOTW"),
        ("CONFIG_GRPC_XDS_SERVER_URL", &address),
        (others[3], SECRET),
    ];
    let cases = [
        (
            server()
                .envs(logins.iter().chain(&others).map(|name| (name, SECRET)))
                .args(["--help"]),
            0,
            "REDIS_AUTH",
        ),
        (
            server().args(["--store", &url]),
            2,
            "bad --store: the database must be a number",
        ),
        (server().env("REDIS_URL", &url), 2, "bad REDIS_URL"),
        (
            server().env("REDIS_URL", &url).env("REDIS_TYPE", "cluster"),
            2,
            "bad REDIS_URL",
        ),
        (
            Headgate::builder().envs(xds),
            2,
            "bad CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS",
        ),
    ];
    for (builder, code, part) in cases {
        let ran = ended(builder).await;
        assert!(!ran.1.contains(SECRET), "{}", ran.1);
        assert_ran(ran, code, &[part]);
    }
}

#[tokio::test]
async fn the_servers_variables_do_not_disturb_another_command() {
    let settings = [
        ("PORT", "none"),
        ("BACKEND_TYPE", "memcache"),
        ("MERGE_DOMAIN_CONFIG", ""),
        ("HEADGATE_OVERLAY", ""),
    ];
    assert_ran(
        ended(server().envs(settings).args(["check", "rules.yaml"])).await,
        0,
        &["1 domain"],
    );
}
