//! `headgate check` against Envoy's configuration, and in CI.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::headgate::BINARY;
use crate::support::repository;

const RULES: &str = "domain: shop
descriptors:
  - key: plan
    value: free
    descriptors: [{key: user, rate_limit: {requests_per_unit: 1, unit: day}}]
  - {key: remote_address, cidr: 10.0.0.0/8, rate_limit: {requests_per_unit: 1, unit: day}}
";
const TYPES: &str = "type.googleapis.com/envoy.extensions.filters";

/// Runs a command on these files. Returns its exit code and what it prints.
fn run(files: &[(&str, &str)], command: &str) -> (i32, String) {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let ran = Command::new(BINARY)
        .env_clear()
        .current_dir(&folder)
        .args(command.split(' '))
        .output()
        .unwrap();
    (
        ran.status.code().unwrap(),
        String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap(),
    )
}

/// Each finding's severity and message.
fn findings(config: &Value) -> Vec<String> {
    let (code, output) = run(
        &[
            ("rules.yaml", RULES),
            ("envoy.json", &format!("{config:#}")),
        ],
        "check rules.yaml --envoy envoy.json --json",
    );
    let report: Value = serde_json::from_str(&output).unwrap();
    let text = |finding: &Value| {
        format!(
            "{}: {}",
            finding["severity"].as_str().unwrap(),
            finding["message"].as_str().unwrap()
        )
    };
    let found: Vec<_> = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(text)
        .collect();
    assert_eq!(
        code,
        i32::from(found.iter().any(|finding| finding.starts_with("error")))
    );
    found
}

#[track_caller]
fn assert_finds(config: &Value, expected: &[&str]) {
    let found = findings(config);
    let is_as_expected = found.len() == expected.len()
        && found
            .iter()
            .zip(expected)
            .all(|(found, parts)| parts.split('*').all(|part| found.contains(part)));
    assert!(is_as_expected, "{found:#?}");
}

fn filter(domain: &str) -> Value {
    json!({"name": "limit", "typed_config": {"@type": format!("{TYPES}.http.ratelimit.v3.RateLimit"), "domain": domain}})
}

fn header(key: &str) -> Value {
    json!({"request_headers": {"header_name": "x", "descriptor_key": key}})
}

fn constant(key: &str, value: &str) -> Value {
    json!({"genericKey": {"descriptorKey": key, "descriptorValue": value}})
}

/// These reach both rules.
fn fitting() -> Vec<Value> {
    vec![
        json!({"actions": [header("plan"), header("user")]}),
        json!({"actions": [{"remote_address": {}}]}),
    ]
}

fn manager(domain: &str, host: Value) -> Value {
    json!({"static_resources": {"listeners": [{"http_filters": [filter(domain)], "route_config": {"virtual_hosts": [host]}}]}})
}

/// A configuration that fits, and also sends this.
fn with(item: Value) -> Value {
    manager(
        "shop",
        json!({"rate_limits": ([fitting(), vec![item]].concat()), "routes": [{"route": {"cluster": "app"}}]}),
    )
}

#[test]
fn the_shipped_configurations_fit_their_rules() {
    for (envoy, rules) in [
        ("envoy.yaml", "rules"),
        ("quotas/envoy.yaml", "quotas/rules.yaml"),
        ("reservations/envoy.yaml", "reservations/rules.yaml"),
        ("llm/envoy.yaml", "llm/rules.yaml"),
    ] {
        let config = repository("config");
        let (code, output) = run(
            &[],
            &format!("check {0}/{rules} --envoy {0}/{envoy}", config.display()),
        );
        assert!(code == 0 && output.contains(" 0 errors"), "{output}");
    }
}

#[test]
fn a_descriptor_that_cannot_match_is_reported_with_its_cause() {
    for (actions, cause) in [
        (
            json!([constant("plan", "Free"), header("user")]),
            "letter case",
        ),
        (json!([header("user"), header("plan")]), "can match no rule"),
        (
            json!([header("plan"), header("usr")]),
            "near spelling of `user`",
        ),
        (json!([header("plan")]), "too shallow"),
        (
            json!([{"destination_cluster": {}}]),
            "`destination_cluster=app`",
        ),
    ] {
        assert_finds(
            &with(json!({"actions": actions})),
            &[&format!("error*{cause}")],
        );
    }
    assert_finds(
        &manager(
            "shpo",
            json!({"rate_limits": fitting(), "routes": [{"route": {}}]}),
        ),
        &[
            "error*near spelling of `shop`",
            "warning*never names the domain `shop`",
        ],
    );
}

#[test]
fn what_is_known_only_at_run_time_raises_no_alarm() {
    let optional = json!({"request_headers": {"header_name": "y", "descriptor_key": "team", "skip_if_absent": true}});
    for item in [
        json!({"actions": [constant("plan", "%REQ(x)%"), header("user")]}),
        json!({"actions": [header("plan"), optional, header("user")]}),
        json!({"actions": [header("other")], "limit": {"dynamic_metadata": {}}}),
    ] {
        assert_finds(&with(item), &[]);
    }
    assert_finds(
        &with(json!({"actions": [{"moon_phase": {}}, header("user")]})),
        &["notice*`moon_phase`"],
    );
}

#[test]
fn rules_that_envoys_precedence_hides_are_not_reached() {
    let [plan, address] = &fitting()[..] else {
        unreachable!()
    };
    let host = |route: Value| manager("shop", json!({"rate_limits": [plan], "routes": [route]}));
    let per_route = |mut config: Value| {
        config["@type"] = format!("{TYPES}.http.ratelimit.v3.RateLimitPerRoute").into();
        json!({"route": {"rate_limits": [address]}, "typed_per_filter_config": {"limit": config}})
    };
    assert_finds(
        &host(json!({"route": {"rate_limits": [address]}})),
        &["warning*`plan=free,user`"],
    );
    assert_finds(&host(per_route(json!({"vh_rate_limits": "INCLUDE"}))), &[]);
    assert_finds(
        &host(per_route(json!({"rate_limits": [plan]}))),
        &["warning*`remote_address=10.0.0.0/8`"],
    );
    let disabled = json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "disabled": true});
    let off = json!({"route": {"rate_limits": [{"actions": [header("other")]}]}, "typed_per_filter_config": {"limit": disabled}});
    assert_finds(
        &manager(
            "shop",
            json!({"rate_limits": fitting(), "routes": [off, {"route": {}}]}),
        ),
        &[],
    );
    let optional = json!({"request_headers": {"header_name": "y", "descriptor_key": "user", "skip_if_absent": true}});
    assert_finds(
        &with(json!({"actions": [header("plan"), optional]})),
        &["warning*becomes `plan=<any>`"],
    );
    assert_finds(
        &with(json!({"stage": 1, "actions": [header("other")]})),
        &["warning*stage 1"],
    );
}

#[test]
fn a_reserve_needs_a_settle_at_the_streams_end() {
    let item = |key, at_end| json!({"actions": [{"remote_address": {}}, header(key)], "apply_on_stream_done": at_end});
    let config = |items: Vec<Value>| {
        manager(
            "shop",
            json!({"rate_limits": ([fitting(), items].concat()), "routes": [{"route": {}}]}),
        )
    };
    assert_finds(
        &config(vec![item("headgate_reserve", false)]),
        &["error*reserves, but"],
    );
    assert_finds(
        &config(vec![
            item("headgate_reserve", false),
            item("headgate_settle", false),
        ]),
        &["error*apply_on_stream_done"],
    );
    assert_finds(
        &config(vec![
            item("headgate_reserve", false),
            item("headgate_settle", true),
        ]),
        &[],
    );
}

#[test]
fn a_config_dump_and_envoy_filters_are_read() {
    let host = json!({"rate_limits": fitting(), "routes": [{"route": {}}]});
    let listener = |domain, table| json!({"active_state": {"listener": {"http_filters": [filter(domain)], "rds": {"route_config_name": table}}}});
    let dump = |table| {
        json!({"configs": [
        {"dynamic_listeners": [listener("shop", "a"), listener("mail", "b")]},
        {"dynamic_route_configs": [{"route_config": {"name": table, "virtual_hosts": [host]}}]}]})
    };
    assert_finds(&dump("a"), &[]);
    assert_finds(
        &dump("b"),
        &["error*`mail`", "warning*reaches", "warning*reaches"],
    );

    let wrapped = json!({"name": "limit", "typed_config": {"@type": "type.googleapis.com/udpa.type.v1.TypedStruct",
        "type_url": format!("{TYPES}.http.ratelimit.v3.RateLimit"), "value": {"domain": "shop"}}});
    let patch = |target, value| json!({"kind": "EnvoyFilter", "spec": {"configPatches": [{"applyTo": target, "patch": {"value": value}}]}});
    let actions = patch("VIRTUAL_HOST", json!({"rate_limits": fitting()}));
    assert_finds(
        &json!({"items": [patch("HTTP_FILTER", wrapped), actions]}),
        &[],
    );
    assert_finds(&actions, &["error*no filter here"]);
}

#[test]
fn check_and_test_print_annotations_for_several_files() {
    let tests = "rules: a.yaml\ntests:\n  - name: one\n    domain: shop\n    calls: [{descriptors: ['plan=free,user=a'], expect: refused}]\n";
    let callers = "callers:\n  - {name: a, network: 10.0.0.0/8, domains: [shpo], may: [check]}\n";
    let files = [
        ("a.yaml", RULES),
        ("b.yaml", "domain: b\ndescriptors:\n  - {kye: x}\n"),
        ("tests.yaml", tests),
        ("callers.yaml", callers),
        ("bad.yaml", &callers.replace("/8", "/88")),
    ];
    for (command, code, start) in [
        ("check a.yaml b.yaml", 1, "::error file=b.yaml,line=3::"),
        (
            "test tests.yaml",
            1,
            "::error file=tests.yaml,line=5::one: ",
        ),
        (
            "check a.yaml --callers-file callers.yaml",
            0,
            "::warning file=callers.yaml::the caller `a`",
        ),
        (
            "check --callers-file bad.yaml",
            1,
            "::error file=bad.yaml,line=2::`network`",
        ),
    ] {
        let (exited, output) = run(&files, &format!("{command} --format github"));
        assert!(
            exited == code && output.starts_with(start),
            "{command}: {output}"
        );
    }
}
