//! The later settings of envoyproxy/ratelimit, and what its deployments and callers expect of it.

use std::io::Write;
use std::os::unix::process::CommandExt;

use bytes::Bytes;
use flate2::write::GzEncoder;
use jiff::ToSpan;
use prost::Message;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::commands::check::{assert_ran, headgate};
use crate::support::calls::{self, Code, RateLimitResponse, json_request, request};
use crate::support::headgate::Headgate;
use crate::support::process::Process;
use crate::support::stores::{Store, on_both_stores};
use crate::support::valkey::Valkey;

const RULES: &str = "
domain: shop
descriptors:
  - {key: user, detailed_metric: true, rate_limit: {requests_per_unit: 2, unit: year}}
  - {key: team, rate_limit: {requests_per_unit: 9, unit: year}}
  - {key: plan, rate_limit: {requests_per_unit: 50, unit: month}}
";

on_both_stores!(quotas_are_grouped_by_backend_and_model);

fn headers(answer: &Value, field: &str) -> Vec<String> {
    let headers = answer[field].as_array().into_iter().flatten();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    headers
        .map(|header| format!("{}: {}", text(&header["key"]), text(&header["value"])))
        .collect()
}

#[tokio::test]
async fn a_month_follows_the_calendar_in_rules_overrides_and_keys() {
    let valkey = Valkey::start().await;
    let server = Headgate::with_rules(RULES).store(&valkey.url()).envs([
        ("USE_CALENDAR_MONTH_RATE_LIMIT", "true"),
        ("HEADGATE_KEY_FORMAT", "envoy"),
    ]);
    let server = server.start().await;
    let mut call = json_request("shop", &["plan=a", "other=b"]);
    call["descriptors"][1]["limit"] = json!({"requests_per_unit": 5, "unit": "MONTH"});
    let now = jiff::Timestamp::now();
    let answer = server.post("/json", &call).await.json();

    let utc = jiff::tz::TimeZone::UTC;
    let first = utc.to_datetime(now).date().first_of_month();
    let [start, end] =
        [first, first.saturating_add(1.month())].map(|day| utc.to_timestamp(day.into()).unwrap());
    let left = end.as_second() - now.as_second();
    for (status, entry) in [(0, "plan_a"), (1, "other_b")] {
        let reset = answer["statuses"][status]["durationUntilReset"].as_str();
        let reset: i64 = reset.unwrap().trim_end_matches('s').parse().unwrap();
        assert!((left - 60..=left).contains(&reset), "{reset} of {left}");
        let key = format!("shop_{entry}_{}", start.as_second());
        let lifetime: i64 = valkey.cli(&["TTL", &key]).parse().unwrap();
        assert!(lifetime >= reset - 60, "{key} expires in {lifetime} s");
    }
}

#[tokio::test]
async fn headers_can_describe_each_unit_and_go_to_the_application() {
    let server = Headgate::with_rules(RULES).envs([
        ("LIMIT_PER_UNIT_HEADERS_ENABLED", "true"),
        ("LIMIT_REQUEST_HEADERS_ENABLED", "true"),
        ("LIMIT_REQUEST_REMAINING_HEADER", "X-Left"),
    ]);
    let server = server.start().await;
    let call = json_request("shop", &["team=a", "plan=a", "user=a", "other=a"]);
    let answer = server.post("/json", &call).await.json();
    assert_eq!(
        headers(&answer, "responseHeadersToAdd"),
        [
            "RateLimit-Limit-Years: 2",
            "RateLimit-Remaining-Years: 1",
            "RateLimit-Limit-Months: 50",
            "RateLimit-Remaining-Months: 49",
        ]
    );
    let reset = answer["statuses"][2]["durationUntilReset"]
        .as_str()
        .unwrap();
    assert_eq!(
        headers(&answer, "requestHeadersToAdd"),
        [
            "RateLimit-Limit: 2",
            "X-Left: 1",
            &format!("RateLimit-Reset: {}", reset.trim_end_matches('s')),
        ]
    );
}

async fn quotas_are_grouped_by_backend_and_model(store: &Store) {
    let rules = "
domain: ai
descriptors:
  - key: backend_name
    descriptors:
      - key: model_name_override
        quota_mode: true
        rate_limit: {requests_per_unit: 100, unit: year}
        descriptors:
          - {key: tenant, quota_mode: true, rate_limit: {requests_per_unit: 1, unit: year}}
";
    let server = store.server(rules).env("RESPONSE_DYNAMIC_METADATA", "true");
    let server = server.start().await;
    let [east, west] =
        ["east", "west"].map(|it| format!("backend_name={it},model_name_override=m"));
    let [east_tenant, west_tenant] = [&east, &west].map(|model| format!("{model},tenant=t"));
    let passed = async |descriptors: &[&str]| {
        let reply = server.post("/json", &json_request("ai", descriptors)).await;
        (
            reply.status,
            reply.json()["dynamicMetadata"]["passedBackends"].take(),
        )
    };
    let only = |backend| json!([{"backend_name": backend, "model_name_override": "m"}]);

    assert_eq!(passed(&[&east, &east_tenant]).await, (200, only("east")));
    // The tenant's quota is spent, so the model's own does not keep the backend open.
    assert_eq!(passed(&[&east, &east_tenant]).await, (429, Value::Null));
    let both = [&east, &west, &east_tenant, &west_tenant].map(String::as_str);
    assert_eq!(passed(&both).await, (200, only("west")));
    assert_eq!(passed(&both).await, (429, Value::Null));
}

#[tokio::test]
async fn metrics_have_refunds_the_process_and_the_whole_name_of_a_long_route() {
    let route = "r".repeat(300);
    let long_rule = format!(
        "  - {{key: {route}, value: {route}, rate_limit: {{requests_per_unit: 1, unit: year}}}}"
    );
    let server = Headgate::with_rules(&format!("{RULES}{long_rule}"))
        .start()
        .await;
    let mut call = request("shop", &["team=a", &format!("{route}={route}")]);
    call.descriptors[0].is_negative_hits = true;
    call.descriptors[0].hits_addend = Some(3);
    server.client().await.should_rate_limit(call).await.unwrap();

    for (stat, key1, value) in [
        ("total_negative_hits", "team", 3.0),
        ("total_hits", "team", 0.0),
        ("total_hits", &format!("{route}_{route}"), 1.0),
    ] {
        let name = format!("ratelimit_service_rate_limit_{stat}");
        assert_eq!(
            server.metric(&name, &[("key1", key1)]).await,
            value,
            "{stat}"
        );
    }
    if cfg!(target_os = "linux") {
        for name in [
            "process_resident_memory_bytes",
            "process_virtual_memory_bytes",
        ] {
            assert!(server.metric(name, &[]).await > 1e6, "{name}");
        }
    }
}

#[tokio::test]
async fn the_dots_of_a_value_can_be_kept_out_of_a_stats_name() {
    for (setting, name) in [("true", "user_a_b"), ("false", "user_a.b")] {
        let server = Headgate::with_rules(RULES).env("SANITIZE_DESCRIPTOR_METRIC_DOTS", setting);
        let server = server.start().await;
        server.client().await.ask("shop", &["user=a.b"]).await;
        let stats = calls::get(&server.debug_url("/stats")).await.body;
        assert!(
            stats.contains(&format!("shop.{name}.total_hits")),
            "{stats}"
        );
    }
}

#[tokio::test]
async fn each_store_can_have_its_login_in_a_file() {
    let (main, per_second) = (Valkey::start().await, Valkey::start().await);
    main.run("CONFIG SET requirepass first");
    per_second.run("ACL SETUSER limiter on >second ~* +@all");
    per_second.run("CONFIG SET requirepass other");
    let rules =
        format!("{RULES}  - {{key: burst, rate_limit: {{requests_per_unit: 5, unit: second}}}}");
    let server = Headgate::with_rules(&rules)
        .file("main", "first\n")
        .file("per-second", "limiter:second\r\n")
        .envs([
            ("REDIS_URL", &*main.address()),
            ("REDIS_AUTH_FILE", "main"),
            ("REDIS_PERSECOND", "true"),
            ("REDIS_PERSECOND_URL", &per_second.address()),
            ("REDIS_PERSECOND_AUTH_FILE", "per-second"),
        ]);
    let server = server.start().await;
    let client = server.client().await;
    assert_eq!(client.admitted(3, "shop", &["user=a", "burst=a"]).await, 2);
}

#[tokio::test]
async fn an_iam_login_stops_the_start_and_says_why() {
    for name in ["REDIS_AWS_IAM_AUTH", "REDIS_PERSECOND_AWS_IAM_AUTH"] {
        let process = Headgate::with_rules(RULES).env(name, "true").spawn();
        let ran = (process.exited().await.code().unwrap(), process.log());
        assert_ran(ran, 2, &[name, "every call would fail", "REDIS_AUTH_FILE"]);
        Headgate::with_rules(RULES).env(name, "false").start().await;
    }
}

#[tokio::test]
async fn arguments_that_the_reference_never_read_do_not_stop_the_start() {
    let ai_gateway = "--quotaRateLimitServiceAddr=limits:8081";
    for (program, arguments) in [
        ("/bin/ratelimit", &[ai_gateway][..]),
        ("/bin/ratelimit", &["--config", "secret", "-x"]),
        ("headgate", &[ai_gateway]),
    ] {
        let builder = Headgate::with_rules(RULES)
            .env("HEADGATE_STORE", "memory")
            .args(arguments);
        let process = Process::spawn(builder.command().arg0(program));
        let server = builder.attach(process).await;
        assert_eq!(
            server.client().await.admitted(3, "shop", &["user=a"]).await,
            2
        );
        let log = server.process.log();
        assert_eq!(
            log.matches("has no effect").count(),
            arguments.len(),
            "{log}"
        );
        assert!(!log.contains("secret"), "{log}");
    }
    assert_ran(headgate(&[], &["--rulez", "r.yaml"]), 2, &["--rulez"]);
}

#[test]
fn the_rules_that_envoy_gateway_makes_earn_no_warning() {
    let rules = "
domain: default/eg/http
descriptors:
  - key: httproute/default/api/rule/0/match/0/*
    value: httproute/default/api/rule/0/match/0/*
    shadow_mode: true
    descriptors:
      - key: rule-0-match-0
        shadow_mode: true
        descriptors:
          - {key: rule-0-match-1, shadow_mode: true, rate_limit: {requests_per_unit: 5, unit: hour}}
";
    let check = |rules: &str| headgate(&[("r.yaml", rules)], &["check", "r.yaml"]);
    assert_ran(check(rules), 0, &["0 warnings"]);
    // Here the limit is live, although its parents say otherwise.
    let mistaken = rules.replace("shadow_mode: true, ", "");
    assert_ran(check(&mistaken), 0, &["2 warnings"]);
}

fn gzip(message: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(message).unwrap();
    encoder.finish().unwrap()
}

/// Calls `ShouldRateLimit` with a message that is marked as compressed.
async fn call_compressed(
    server: &Headgate,
    encoding: &str,
    message: &[u8],
) -> Result<Code, tonic::Code> {
    let socket = TcpStream::connect(server.grpc).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let head = http::Request::post(
        "http://headgate/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
    )
    .header("content-type", "application/grpc")
    .header("grpc-encoding", encoding);
    let (response, mut body) = client.send_request(head.body(()).unwrap(), false).unwrap();
    let framed = [&[1][..], &(message.len() as u32).to_be_bytes(), message].concat();
    body.send_data(Bytes::from(framed), true).unwrap();
    let mut response = response.await.unwrap();
    if let Some(status) = tonic::Status::from_header_map(response.headers()) {
        return Err(status.code());
    }
    let framed = response.body_mut().data().await.unwrap().unwrap();
    Ok(RateLimitResponse::decode(&framed[5..])
        .unwrap()
        .overall_code())
}

#[tokio::test]
async fn a_request_may_be_compressed_with_gzip() {
    let server = Headgate::with_rules(RULES).start().await;
    for user in ["a".to_owned(), "b".repeat(1 << 20)] {
        let message = gzip(&request("shop", &[&format!("user={user}")]).encode_to_vec());
        for code in [Code::Ok, Code::Ok, Code::OverLimit] {
            assert_eq!(call_compressed(&server, "gzip", &message).await, Ok(code));
        }
    }

    let message = gzip(&request("shop", &["team=a"]).encode_to_vec());
    let too_large = gzip(&vec![0; 5 << 20]);
    let understated = [&too_large[..too_large.len() - 4], &[9, 0, 0, 0]].concat();
    for (encoding, message, code) in [
        ("zstd", &message[..], tonic::Code::Unimplemented),
        ("gzip", b"", tonic::Code::InvalidArgument),
        ("gzip", &message[1..], tonic::Code::InvalidArgument),
        ("gzip", &understated, tonic::Code::InvalidArgument),
        ("gzip", &too_large, tonic::Code::ResourceExhausted),
    ] {
        assert_eq!(call_compressed(&server, encoding, message).await, Err(code));
    }
}
