//! Rules inside Kubernetes manifests and Helm values, for `check`, `explain` and `replay`.

use std::process::Command;

use serde_json::json;

use crate::commands::check::{assert_ran, headgate, headgate_reading};
use crate::support::process::output;
use crate::support::repository;

const RULES: &str = "\
domain: shop
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 5, unit: minute}}
";

/// Its rules are on lines 21 and 27.
const STREAM: &str = "\
apiVersion: v1
kind: Service
metadata: {name: limits}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: unrelated}
data:
  settings.yaml: |
    domain: shop.example
    port: 80
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rules}
data:
  shop.yaml: |

    domain: shop
    descriptors:
      - {key: user, rate_limit: {requests_per_unit: 5, unit: minute}}
  web.yaml: |-
    # Each address gets nothing.
    domain: web

    descriptors:
      - {key: remote_address, rate_limit: {requests_per_unit: 0, unit: day}}
";

fn check(text: &str) -> (i32, String) {
    headgate(&[("all.yaml", text)], &["check", "all.yaml"])
}

#[test]
fn a_stream_gives_the_rules_of_its_config_maps_however_it_was_saved() {
    for text in [
        STREAM.to_owned(),
        STREAM.replace('\n', "\r\n"),
        format!("\u{feff}---\n{STREAM}---\n"),
    ] {
        assert_eq!(
            check(&text),
            (0, "all.yaml: 2 domains, 2 rules, 0 warnings\n".into())
        );
    }
}

#[test]
fn mistakes_have_the_line_numbers_of_the_manifest() {
    let typos = STREAM.replace("requests_", "request_");
    for text in [typos.clone(), typos.replace('\n', "\r\n")] {
        assert_ran(
            check(&text),
            1,
            &["all.yaml:21\n", "all.yaml:27\n", "did you mean"],
        );
    }
    let broken = STREAM.replace("domain: web", "domain: web: x");
    assert_ran(check(&broken), 1, &["all.yaml:24\n", "not valid YAML"]);
    let repeated = STREAM.replace("domain: web", "domain: shop");
    assert_ran(
        check(&repeated),
        1,
        &["already defined", "all.yaml:19\n", "all.yaml:24\n"],
    );
}

#[test]
fn every_command_reads_manifests_and_plain_rules_from_standard_input() {
    let log = [(
        "log",
        r#"{"time": 1, "domain": "shop", "descriptors": ["user=a"]}"#,
    )];
    for (input, origin) in [(STREAM, "<stdin>:21"), (RULES, "<stdin>:3")] {
        let run = |args: &[&str]| headgate_reading(input, &log, args);
        assert_ran(run(&["check", "-"]), 0, &["<stdin>: ", "0 warnings"]);
        assert_ran(
            run(&["explain", "--rules", "-", "shop", "user=a"]),
            0,
            &[origin],
        );
        assert_ran(
            run(&["replay", "--rules", "-", "log"]),
            0,
            &["1 allowed", origin],
        );
    }
    // A command that fails before the pipe prints nothing.
    assert_ran(headgate_reading("", &[], &["check", "-"]), 1, &["is empty"]);
}

#[test]
fn rules_escaped_into_one_string_are_located_at_its_start() {
    let typo = RULES.replace("minute", "minuet");
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"r.yaml": typo}});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [config_map]});
    let text = serde_json::to_string_pretty(&list).unwrap();
    let line = 1 + text
        .lines()
        .position(|line| line.contains("r.yaml"))
        .unwrap();
    assert_ran(
        check(&text),
        1,
        &[&format!("all.yaml:{line}\n"), "unit: minuet"],
    );
}

#[test]
fn nothing_is_passed_over_in_silence() {
    let (unrelated, _) = STREAM.rsplit_once("---").unwrap();
    assert_ran(
        check(unrelated),
        1,
        &["no ConfigMap in these manifests holds rules"],
    );
    assert_ran(
        check(&format!("{STREAM}---\n{RULES}")),
        1,
        &["not a Kubernetes manifest", "all.yaml:29"],
    );
    assert_ran(
        check(&format!("{STREAM}  notes: hello\n")),
        0,
        &["`notes` is not checked", "all.yaml:28"],
    );
    assert_ran(
        check(&STREAM.replace("|-", "")),
        1,
        &["`web.yaml` must be text", "all.yaml:22"],
    );
}

#[test]
fn a_folder_of_manifests_is_read_as_one_stream() {
    let (unrelated, rules) = STREAM.rsplit_once("---\n").unwrap();
    let files = [("k8s/a.yaml", unrelated), ("k8s/b.yaml", rules)];
    let ran = headgate(&files, &["explain", "--rules", "k8s", "shop", "user=a"]);
    assert_ran(ran, 0, &["k8s/b.yaml:9"]);
}

#[test]
fn helm_values_get_one_message_that_points_to_the_rules() {
    let indented = RULES.replace('\n', "\n    ");
    for (values, path) in [
        (
            format!("replicaCount: 2\nratelimit:\n  config: |\n    {indented}"),
            "ratelimit.config",
        ),
        (
            format!("kind: Deployment\nrules:\n  shop.yaml:\n    {indented}"),
            "rules.shop.yaml",
        ),
    ] {
        let (code, output) = check(&values);
        assert_eq!(output.matches("-->").count(), 1, "{output}");
        let message = format!("Helm values, with rules inside `{path}`");
        assert_ran(
            (code, output),
            1,
            &[&message, "all.yaml:3\n", "helm template"],
        );
    }
}

#[test]
fn the_charts_output_is_checked_with_its_overlay() {
    let overlay =
        json!([{"domain": "shop", "path": "user", "rate_limit": {"algorithm": "sliding_log"}}]);
    let values =
        json!({"rules": {"shop.yaml": RULES}, "overlay": overlay, "dashboard": {"enabled": true}});
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("values.json"), values.to_string()).unwrap();
    let manifests = output(
        Command::new("helm")
            .args(["template", "headgate", "--values", "values.json"])
            .arg(repository("helm/headgate"))
            .env("KUBECONFIG", folder.path().join("none"))
            .current_dir(&folder),
    );
    assert_ran(check(&manifests), 0, &["1 domain, 1 rule, 0 warnings"]);
    let ran = headgate_reading(
        &manifests,
        &[],
        &["explain", "--rules", "-", "shop", "user=a"],
    );
    assert_ran(ran, 0, &["sliding"]);
}
