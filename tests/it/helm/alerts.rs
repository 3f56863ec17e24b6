//! The chart's PrometheusRule, run by promtool.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::{Manifests, everything, items, text};
use crate::support::process::output;
use crate::support::repository;

const CASES: &str = include_str!("alerts.test.yaml");

#[test]
fn each_alert_fires_for_its_fault_and_for_its_own_release_alone() {
    let manifests = Manifests::render(&everything());
    let rules = &manifests.get("PrometheusRule", "headgate")["spec"];
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rules.json"), rules.to_string()).unwrap();
    fs::write(folder.path().join("cases.yaml"), CASES).unwrap();
    for arguments in [
        ["check", "rules", "rules.json"],
        ["test", "rules", "cases.yaml"],
    ] {
        output(
            Command::new("promtool")
                .args(arguments)
                .current_dir(&folder),
        );
    }

    let guide = fs::read_to_string(repository("docs/observability.md")).unwrap();
    for rule in items(&rules["groups"][0]["rules"]) {
        let name = text(&rule["alert"]);
        assert!(
            CASES.contains(&format!("alertname: {name}")),
            "{name} has no case"
        );
        assert!(
            guide.contains(&format!("`{name}`")),
            "{name} is not in the guide"
        );
    }
}

#[test]
fn a_selector_replaces_the_labels_of_the_service_monitor() {
    let manifests = Manifests::render(
        &json!({"prometheusRule": {"enabled": true, "selector": r#"app="mine""#}}),
    );
    for rule in items(&manifests.get("PrometheusRule", "headgate")["spec"]["groups"][0]["rules"]) {
        assert!(text(&rule["expr"]).contains(r#"app="mine"}"#), "{rule}");
    }
}
