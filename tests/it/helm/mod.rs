//! The chart, rendered by a real Helm.

mod alerts;
mod cluster;
mod pods;
mod rules;
mod values;

use std::fmt::Display;
use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::support::certs::Authority;
use crate::support::{PATIENCE, calls, repository};

/// Runs Helm on the chart, with values in JSON or YAML. It sees no cluster unless the arguments name one.
fn helm(arguments: &[&str], values: &impl Display) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("values.yaml"), values.to_string()).unwrap();
    Command::new("helm")
        .args(arguments)
        .arg(repository("helm/headgate"))
        .args(["--values", "values.yaml"])
        .current_dir(&folder)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", folder.path())
        .env("KUBECONFIG", folder.path().join("none"))
        .output()
        .expect("scripts/test provides helm")
}

/// Runs Helm, which must succeed, and returns what it prints.
#[track_caller]
fn helm_ok(arguments: &[&str], values: &impl Display) -> String {
    let ran = helm(arguments, values);
    assert!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr)
    );
    String::from_utf8(ran.stdout).unwrap()
}

/// Asserts that Helm refuses the values with a message that has all these texts, and returns the message.
#[track_caller]
fn assert_refused(values: &impl Display, texts: &[&str]) -> String {
    let ran = helm(&["template", "headgate"], values);
    let error = String::from_utf8(ran.stderr).unwrap();
    assert!(
        !ran.status.success() && texts.iter().all(|text| error.contains(text)),
        "{values}: {error}"
    );
    error
}

struct Manifests(Vec<Value>);

impl Manifests {
    fn render(values: &impl Display) -> Self {
        let rendered = helm_ok(&["template", "headgate", "--namespace", "limits"], values);
        Self(serde_saphyr::from_multiple(&rendered).unwrap())
    }

    fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.0
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    #[track_caller]
    fn get(&self, kind: &str, name: &str) -> &Value {
        self.find(kind, name).unwrap()
    }

    fn pod(&self) -> &Value {
        &self.get("Deployment", "headgate")["spec"]["template"]
    }
}

/// Values that turn on every optional object and field.
fn everything() -> Value {
    let on = json!({"enabled": true});
    json!({
        "image": {"digest": format!("sha256:{}", "0123abcd".repeat(8))},
        "valkey": {"enabled": true, "persistence": {"enabled": true, "storageClass": "fast"}},
        "store": {"passwordSecret": {"name": "store"}},
        "existingRulesConfigMap": "mine",
        "teamRulesConfigMaps": [
            {"name": "shop", "domains": ["shop"]},
            {"name": format!("team.{}", "x".repeat(100)), "domains": ["x-*"]},
        ],
        "overlay": [{"domain": "api", "on_store_failure": "local"}],
        "callers": [{"name": "envoy", "network": "10.0.0.0/8", "domains": ["*"], "may": ["check"]}],
        "adminTokenSecret": {"name": "admin"},
        "webhook": {"url": "https://billing.example/events", "secret": {"name": "hooks"}},
        "grpcTls": {"secret": "tls", "requireClientCertificate": true},
        "httpTls": {"secret": "tls", "askForClientCertificate": true},
        "serviceAccountName": "mine",
        "sidecars": [{"name": "tunnel", "image": "tunnel:1"}],
        "extraVolumes": [{"name": "socket", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "socket", "mountPath": "/run/tunnel"}],
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
        "autoscaling": on, "networkPolicy": on, "serviceMonitor": on, "prometheusRule": on, "dashboard": on,
    })
}

/// An HTTPS client that trusts only this authority.
fn https(authority: &Authority) -> reqwest::ClientBuilder {
    // Making a plain client installs the TLS provider.
    drop(calls::http());
    let trusted = reqwest::Certificate::from_pem(&fs::read(&authority.certificate).unwrap());
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([trusted.unwrap()])
        .timeout(PATIENCE)
}

#[track_caller]
fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The item of a list that has this `name`.
#[track_caller]
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list)
        .iter()
        .find(|item| item["name"] == name)
        .unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
