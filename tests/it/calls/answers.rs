//! What a client is told: waits, headers and bodies. `src/server/rls/tests.rs` holds the same as properties.

use serde_json::{Value, json};

use crate::commands::check::{assert_ran, headgate};
use crate::support::calls::{self, Code, RateLimitResponse, Reply, json_request, request};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::rules::{ALGORITHMS, each_algorithm};
use crate::support::stores::{Store, on_both_stores};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const HEADERS_FOR_ENVOY: [(&str, &str); 2] = [
    ("LIMIT_RESPONSE_HEADERS_ENABLED", "true"),
    ("HEADGATE_REFUSAL_BODY", "true"),
];

on_both_stores!(
    the_wait_covers_a_limit_that_the_refused_call_used_up,
    a_spent_quota_that_can_never_fit_the_call_does_not_shorten_the_wait,
    a_lowered_bucket_names_the_wait_that_it_keeps,
    a_limit_of_zero_is_closed_to_a_check_that_costs_nothing,
    check_and_usage_take_an_override,
);

fn rules(descriptors: &[&str]) -> String {
    format!(
        "{{domain: test, descriptors: [{}]}}",
        descriptors.join(", ")
    )
}

async fn check(server: &Headgate, descriptors: &[&str], cost: u32) -> Reply {
    let mut body = json_request("test", descriptors);
    body["cost"] = cost.into();
    server.post("/v1/check", &body).await
}

fn header<'a>(answer: &'a RateLimitResponse, name: &str) -> Option<&'a str> {
    let mut headers = answer.response_headers_to_add.iter();
    Some(&headers.find(|header| header.key == name)?.value)
}

fn limit_and_remaining(answer: &RateLimitResponse) -> [Option<&str>; 2] {
    ["RateLimit-Limit", "RateLimit-Remaining"].map(|name| header(answer, name))
}

/// The time has been running since the calls began, so it may be a little less than `seconds`.
#[track_caller]
fn assert_about(told: u64, seconds: u64) {
    assert!(
        (seconds - 120..=seconds).contains(&told),
        "{told} s, not {seconds} s"
    );
}

async fn the_wait_covers_a_limit_that_the_refused_call_used_up(store: &Store) {
    let rules = rules(&[
        "{key: burst, rate_limit: {algorithm: sliding_log, requests_per_unit: 2, unit: hour}}",
        "{key: plan, rate_limit: {algorithm: sliding_log, requests_per_unit: 3, unit: day, charge: always}}",
    ]);
    let server = store.server(&rules).envs(HEADERS_FOR_ENVOY).start().await;
    let direct = ["burst=a", "plan=a"];
    assert_eq!(check(&server, &direct, 2).await.status, 200);
    let reply = check(&server, &direct, 1).await;
    assert_eq!(reply.status, 429);
    assert_about(reply.number("retry-after"), DAY);
    assert_eq!(
        reply.number("x-ratelimit-reset"),
        reply.number("retry-after")
    );

    let (client, proxied) = (server.client().await, ["burst=b", "plan=b"]);
    assert_eq!(client.admitted(2, "test", &proxied).await, 2);
    let answer = client.ask("test", &proxied).await;
    assert_eq!(answer.statuses[0].code(), Code::OverLimit);
    let reset = answer.statuses[0].duration_until_reset.unwrap().seconds;
    assert_about(reset.unsigned_abs(), DAY);
}

async fn a_spent_quota_that_can_never_fit_the_call_does_not_shorten_the_wait(store: &Store) {
    let rules = rules(&[
        "{key: small, quota_mode: true, rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: second}}",
        "{key: large, quota_mode: true, rate_limit: {algorithm: sliding_log, requests_per_unit: 2, unit: day}}",
    ]);
    let server = store.server(&rules).start().await;
    assert_eq!(check(&server, &["small=a", "large=a"], 2).await.status, 200);
    let reply = check(&server, &["small=a", "large=a"], 2).await;
    assert_about(reply.number("retry-after"), DAY);
}

async fn a_lowered_bucket_names_the_wait_that_it_keeps(store: &Store) {
    let bucket = |size: u32| {
        rules(&[&format!(
            "{{key: user, rate_limit: {{algorithm: token_bucket, requests_per_unit: {size}, unit: hour}}}}"
        )])
    };
    let server = store.server(&bucket(1000)).start().await;
    assert_eq!(check(&server, &["user=a"], 900).await.status, 200);
    server.write_rules(&bucket(10));
    eventually("the new size", async || {
        check(&server, &["user=b"], 0)
            .await
            .number("x-ratelimit-limit")
            == 10
    })
    .await;

    // The debt is one burst at most, so the call waits for eleven tokens.
    let wait = check(&server, &["user=a"], 1).await.number("retry-after");
    assert_about(wait, 11 * HOUR / 10);
    if let Store::Valkey(valkey) = store {
        let lifetime: u64 = valkey.cli(&["TTL", &valkey.keys()[0]]).parse().unwrap();
        assert!(lifetime > wait, "the key expires in {lifetime} s");
    }
}

async fn a_limit_of_zero_is_closed_to_a_check_that_costs_nothing(store: &Store) {
    let plain = "  - {key: plain, rate_limit: {requests_per_unit: 0, unit: year}}\n";
    let server = store.server(&(each_algorithm(0) + plain)).start().await;
    let client = server.client().await;
    for key in ALGORITHMS.into_iter().chain(["plain"]) {
        let descriptor = format!("{key}=a");
        assert_eq!(check(&server, &[&descriptor], 0).await.status, 429, "{key}");

        let mut free = request("test", &[&descriptor]);
        free.descriptors[0].hits_addend = Some(0);
        let answer = client.should_rate_limit(free).await.unwrap();
        // The reference lets a free check through its own kind of rule.
        assert_eq!(answer.overall_code() == Code::Ok, key == "plain", "{key}");
    }
}

async fn check_and_usage_take_an_override(store: &Store) {
    let rules = rules(&["{key: user, rate_limit: {requests_per_unit: 1, unit: year}}"]);
    let server = store.server(&rules).start().await;
    let mut body = json_request("test", &["user=a"]);
    body["descriptors"][0]["limit"] = json!({"requests_per_unit": 3, "unit": "YEAR"});
    for status in [200, 200, 200, 429] {
        let reply = server.post("/v1/check", &body).await;
        assert_eq!(
            (reply.status, reply.number("x-ratelimit-limit")),
            (status, 3)
        );
    }
    // The same override names the same counter over `ShouldRateLimit`.
    assert_eq!(server.post("/json", &body).await.status, 429);
    let usage = server.post("/v1/usage", &body).await.json();
    assert_eq!(
        [&usage["limits"][0]["size"], &usage["limits"][0]["used"]],
        [3, 5]
    );

    body["descriptors"][0]["limit"]["unit"] = "fortnight".into();
    let reply = server.post("/v1/check", &body).await;
    assert!(
        reply.status == 400 && reply.body.contains("unit"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn a_call_to_an_unknown_domain_says_so() {
    let server = Headgate::with_rules(&each_algorithm(1)).start().await;
    for path in ["/v1/check", "/v1/usage"] {
        for (domain, is_unknown) in [("tset", true), ("test", false)] {
            let reply = server.post(path, &json_request(domain, &["k=v"])).await;
            assert_eq!(reply.status, 200);
            assert_eq!(reply.json()["unknown_domain"], is_unknown, "{reply:?}");
        }
    }
    let call = calls::check_request("tset", &["k=v"]);
    let answer = server.client().await.check(call).await.unwrap();
    assert!(answer.allowed && answer.unknown_domain);
    assert_eq!(answer.message, "allowed, because no rules have this domain");
}

#[tokio::test]
async fn remaining_stays_within_the_limit_of_a_bucket_with_a_larger_burst() {
    let rules = rules(&[
        "{key: user, rate_limit: {algorithm: token_bucket, requests_per_unit: 10, unit: day, burst: 50}}",
    ]);
    let server = Headgate::with_rules(&rules)
        .envs(HEADERS_FOR_ENVOY)
        .start()
        .await;
    let answer = server.client().await.ask("test", &["user=a"]).await;
    assert_eq!(limit_and_remaining(&answer), [Some("50"), Some("49")]);
    let status = &answer.statuses[0];
    let rate = status.current_limit.as_ref().unwrap().requests_per_unit;
    assert_eq!((rate, status.limit_remaining), (10, 10));
}

#[tokio::test]
async fn a_limit_in_shadow_mode_shows_in_no_header() {
    let rules = rules(&[
        "{key: trial, shadow_mode: true, rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: day}}",
        "{key: user, rate_limit: {requests_per_unit: 100, unit: year}}",
    ]);
    let server = Headgate::with_rules(&rules)
        .envs(HEADERS_FOR_ENVOY)
        .start()
        .await;
    let client = server.client().await;
    for remaining in ["99", "98"] {
        let answer = client.ask("test", &["trial=a", "user=a"]).await;
        assert_eq!(limit_and_remaining(&answer), [Some("100"), Some(remaining)]);
        assert_eq!(answer.statuses[0].current_limit, None);
    }
    let reply = check(&server, &["trial=a", "user=a"], 1).await;
    assert_eq!(reply.number("x-ratelimit-limit"), 100);

    let all_in_shadow = Headgate::with_rules(&rules).env("SHADOW_MODE", "true");
    let all_in_shadow = all_in_shadow.start().await;
    for (server, descriptor) in [(&server, "trial=a"), (&all_in_shadow, "user=a")] {
        let reply = check(server, &[descriptor], 1).await;
        assert!(
            !reply.headers.contains_key("x-ratelimit-limit"),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn a_deny_gives_no_time_to_retry() {
    let rules = rules(&[
        "{key: agent, deny: true}",
        "{key: user, rate_limit: {requests_per_unit: 0, unit: day}}",
    ]);
    let server = Headgate::with_rules(&rules)
        .envs(HEADERS_FOR_ENVOY)
        .start()
        .await;
    let reply = check(&server, &["user=a", "agent=b"], 1).await;
    assert_eq!(
        (reply.status, &reply.json()["retry_after_ms"]),
        (403, &json!(0))
    );
    for name in ["retry-after", "x-ratelimit-reset"] {
        assert!(!reply.headers.contains_key(name), "{reply:?}");
    }

    let answer = server
        .client()
        .await
        .ask("test", &["user=a", "agent=b"])
        .await;
    assert_eq!(answer.overall_code(), Code::OverLimit);
    assert!(
        answer
            .statuses
            .iter()
            .all(|it| it.duration_until_reset.is_none())
    );
    assert_eq!(header(&answer, "RateLimit-Reset"), None);
    assert_eq!(answer.raw_body, br#"{"message":"denied"}"#);
}

#[tokio::test]
async fn the_body_for_envoy_is_json_whatever_the_name_and_comes_only_when_asked_for() {
    let rules = rules(&[
        r#"{key: user, rate_limit: {name: 'a "b"', algorithm: sliding_log, requests_per_unit: 1, unit: hour}}"#,
    ]);
    for is_on in [true, false] {
        let server = Headgate::with_rules(&rules).env("HEADGATE_REFUSAL_BODY", is_on.to_string());
        let server = server.start().await;
        let client = server.client().await;
        assert!(client.ask("test", &["user=a"]).await.raw_body.is_empty());
        let refusal = client.ask("test", &["user=a"]).await;
        if is_on {
            let body: Value = serde_json::from_slice(&refusal.raw_body).unwrap();
            assert_eq!(body["limit"], r#"a "b""#);
            assert_about(body["retry_after_seconds"].as_u64().unwrap(), HOUR);
        } else {
            assert!(refusal.raw_body.is_empty() && refusal.response_headers_to_add.is_empty());
        }
    }
}

#[test]
fn check_warns_of_a_sliding_window_that_is_too_small_to_be_fair() {
    for (size, expected) in [(1, "sliding_log"), (9, "1 warning"), (10, "0 warnings")] {
        let rules = rules(&[&format!(
            "{{key: user, rate_limit: {{algorithm: sliding_window, requests_per_unit: {size}, unit: minute}}}}"
        )]);
        assert_ran(
            headgate(&[("r.yaml", &rules)], &["check", "r.yaml"]),
            0,
            &[expected],
        );
    }
}

#[test]
fn the_help_says_that_the_stop_flag_still_charges_the_window_that_refuses() {
    let (_, help) = headgate(&[], &["serve", "--help"]);
    let words: Vec<_> = help.split_whitespace().collect();
    assert!(
        words
            .join(" ")
            .contains("charge only the windows that refuse it")
    );
}

#[tokio::test]
async fn a_reload_that_renames_counters_warns_that_they_restart() {
    let daily = |fields: &str| {
        rules(&[&format!(
            "{{key: user, rate_limit: {{requests_per_unit: 5, unit: day, {fields}}}}}"
        )])
    };
    let server = Headgate::with_rules(&daily("calendar: UTC")).start().await;
    for (earlier, fields) in ["calendar: Europe/Paris", "algorithm: token_bucket"]
        .into_iter()
        .enumerate()
    {
        server.write_rules(&daily(fields));
        eventually("a warning", async || {
            let log = server.process.log();
            log.matches("counts restart from zero: test user").count() == earlier + 1
        })
        .await;
    }
}

#[tokio::test]
async fn a_rule_can_count_the_ipv6_clients_of_envoy_by_network() {
    let rules = rules(&[
        "{key: remote_address, ipv6_prefix: 56, rate_limit: {requests_per_unit: 1, unit: year}}",
        "{key: client, ipv6_prefix: 64, descriptors: [{key: path, rate_limit: {requests_per_unit: 1, unit: year}}]}",
    ]);
    let server = Headgate::with_rules(&rules).start().await;
    let client = server.client().await;
    for (descriptor, is_new) in [
        ("remote_address=2001:db8:0:100::1", true),
        ("remote_address=2001:DB8:0:1ff::2", false),
        ("remote_address=2001:db8:0:200::1", true),
        ("remote_address=192.0.2.1", true),
        ("remote_address=192.0.2.2", true),
        ("remote_address=64:ff9b::192.0.2.2", false),
        ("remote_address=not an address", true),
        ("client=2001:db8::1,path=/a", true),
        ("client=2001:db8::2,path=/a", false),
        ("client=2001:db8::2,path=/b", true),
    ] {
        assert_eq!(
            client.allows("test", &[descriptor]).await,
            is_new,
            "{descriptor}"
        );
    }
}
