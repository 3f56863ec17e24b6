//! What the chart makes of its values.

use std::fs;

use serde_json::{Value, json};

use super::{Manifests, assert_refused, everything, helm, items, named, text};
use crate::support::repository;

#[test]
fn strict_lint_passes() {
    for values in [json!({}), everything()] {
        let ran = helm(&["lint", "--strict"], &values);
        assert!(
            ran.status.success(),
            "{}",
            String::from_utf8_lossy(&ran.stdout)
        );
    }
}

#[test]
fn values_that_cannot_work_are_refused() {
    for (values, cause) in [
        (json!({"replicas": 2}), "memory store"),
        (json!({"autoscaling": {"enabled": true}}), "memory store"),
        (json!({"replica": 2}), "replica"),
        (
            json!({"store": {"url": "redis://:secret@valkey:6379"}}),
            "holds a password",
        ),
        (json!({"store": {"onFailure": "ignore"}}), "onFailure"),
        (json!({"env": {"GRPC_PORT": 1}}), "set by the chart"),
        (
            json!({"rules": {"a.yaml": "domain: a"}, "existingRulesConfigMap": "mine"}),
            "not both",
        ),
        (
            json!({"callers": [{"name": "a", "network": "10.0.0.0/8", "domains": ["a"], "may": ["check"]}],
                "existingCallersConfigMap": "mine"}),
            "not both",
        ),
        (
            json!({"callers": [{"name": "a", "token": "secret", "domains": ["a"], "may": ["check"]}]}),
            "token",
        ),
        (
            json!({"httpTls": {"askForClientCertificate": true}}),
            "needs httpTls.secret",
        ),
        (
            json!({"valkey": {"persistence": {"existingClaim": "mine"}}}),
            "needs valkey.enabled",
        ),
        (
            json!({"valkey": {"enabled": true, "persistence": {"enabled": false, "existingClaim": "mine"}}}),
            "needs valkey.persistence.enabled",
        ),
        (
            json!({"teamRulesConfigMaps": [{"name": "../a", "domains": ["a"]}]}),
            "teamRulesConfigMaps",
        ),
        (
            json!({"teamRulesConfigMaps": [{"name": "a", "domains": ["a"]}, {"name": "a", "domains": ["b"]}]}),
            "teamRulesConfigMaps has a twice",
        ),
        (json!({"teamRulesConfigMaps": [{"name": "a"}]}), "domains"),
        (
            json!({"teamRulesConfigMaps": [{"name": "headgate-rules", "domains": ["a"]}]}),
            "own rules",
        ),
        (
            json!({"prometheusRule": {"enabled": true}}),
            "needs serviceMonitor",
        ),
        (json!({"image": {"digest": "latest"}}), "digest"),
        (
            json!({"persistence": {"enabled": true}, "replicas": 2}),
            "for one replica",
        ),
        (
            json!({"persistence": {"enabled": true}, "autoscaling": {"enabled": true}}),
            "for one replica",
        ),
        (
            json!({"persistence": {"enabled": true}, "valkey": {"enabled": true}}),
            "makes a file the store",
        ),
        (
            json!({"persistence": {"existingClaim": "mine"}}),
            "needs persistence.enabled",
        ),
        (
            json!({"webhook": {"url": "https://billing.example"}}),
            "or neither",
        ),
        (
            json!({"webhook": {"url": "https://me:secret@billing.example", "secret": {"name": "mine"}}}),
            "no password",
        ),
    ] {
        assert_refused(&values, &[cause]);
    }
}

#[test]
fn a_password_anywhere_in_the_stores_url_is_refused_and_not_shown() {
    for url in [
        "redis://me:hunter2@a",
        "redis://hunter2@a",
        "redis://me:hunter2/x@a",
        "redis://me:x@hunter2@a",
        "redis://me:hunter2",
        "redis://a?password=hunter2",
        "redis://a/0#hunter2",
        "redis://a/hunter2",
        "redis://a:6379,password=hunter2",
        "redis-cluster://a:1,:hunter2@b:2",
        "redis-sentinel://a/main?sentinel_password=hunter2",
        "http://:hunter2@a",
    ] {
        let error = assert_refused(&json!({"store": {"url": url}}), &["store.passwordSecret"]);
        assert!(!error.contains("hunter2"), "{error}");
    }

    let with_secret = |url| json!({"store": {"url": url, "passwordSecret": {"name": "mine"}}});
    for url in ["redis://me:hunter2@a", "redis://me%3Ahunter2@a"] {
        assert_refused(&with_secret(url), &["holds a password"]);
    }
    // Beside a Secret, a lone word is the user.
    Manifests::render(&with_secret("redis://me@a"));
    for url in [
        "memory",
        "redis://me:@a",
        "rediss://my_store.example:6380/3",
        "valkey-cluster://a:1,[::1]:2",
        "valkeys-sentinel://a,b:7/my-primary/3",
    ] {
        Manifests::render(&json!({"store": {"url": url}}));
    }
}

#[test]
fn the_charts_valkey_has_a_volume_and_admits_only_headgate() {
    let manifests = Manifests::render(&json!({"valkey": {"enabled": true}}));
    let spec = |kind, name| &manifests.get(kind, name)["spec"];
    let valkey = spec("Deployment", "headgate-valkey");
    let pod = &valkey["template"]["spec"];
    let claim = &pod["volumes"][0]["persistentVolumeClaim"]["claimName"];
    assert!(
        manifests
            .find("PersistentVolumeClaim", text(claim))
            .is_some()
    );
    assert!(items(&pod["containers"][0]["args"]).contains(&json!("--appendonly")));
    assert_eq!(
        *spec("NetworkPolicy", "headgate-valkey"),
        json!({
            "podSelector": valkey["selector"],
            "policyTypes": ["Ingress"],
            "ingress": [{
                "from": [{"podSelector": spec("Deployment", "headgate")["selector"]}],
                "ports": [{"port": 6379}],
            }],
        })
    );
    assert!(manifests.find("NetworkPolicy", "headgate").is_none());
}

#[test]
fn one_node_keeps_records_on_a_volume_that_no_second_pod_gets() {
    let manifests = Manifests::render(&json!({
        "persistence": {"enabled": true},
        "rules": {"a.yaml": {"domain": "a", "client_keys": ["tenant"]}},
    }));
    let deployment = &manifests.get("Deployment", "headgate")["spec"];
    assert_eq!(deployment["strategy"], json!({"type": "Recreate"}));
    let pod = &manifests.pod()["spec"];
    assert_eq!(pod["securityContext"]["fsGroup"], 65532);
    let volume = named(&pod["volumes"], "headgate-data");
    let claim = text(&volume["persistentVolumeClaim"]["claimName"]);
    assert_eq!(
        manifests.get("PersistentVolumeClaim", claim)["spec"]["accessModes"],
        json!(["ReadWriteOncePod"])
    );
    let server = &pod["containers"][0];
    let folder = text(&named(&server["volumeMounts"], "headgate-data")["mountPath"]);
    assert_eq!(
        named(&server["env"], "HEADGATE_STORE")["value"],
        format!("sqlite:{folder}/headgate.db")
    );
}

#[test]
fn the_webhooks_key_comes_from_a_secret() {
    let manifests = Manifests::render(&everything());
    let pod = &manifests.pod()["spec"];
    let secret = &named(&pod["volumes"], "webhook-secret")["secret"];
    assert_eq!(secret["secretName"], "hooks");
    let server = &pod["containers"][0];
    let folder = text(&named(&server["volumeMounts"], "webhook-secret")["mountPath"]);
    assert_eq!(
        named(&server["env"], "HEADGATE_WEBHOOK_SECRET_FILE")["value"],
        format!("{folder}/{}", text(&secret["items"][0]["path"]))
    );
}

#[test]
fn a_name_override_reaches_every_name_and_label() {
    let mut values = everything();
    values["nameOverride"] = json!("quota");
    let manifests = Manifests::render(&values);
    for object in &manifests.0 {
        let metadata = &object["metadata"];
        assert!(
            text(&metadata["name"]).starts_with("headgate-quota"),
            "{metadata}"
        );
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "quota");
    }
    let pod = &manifests.get("Deployment", "headgate-quota")["spec"]["template"];
    assert_eq!(pod["metadata"]["labels"]["app.kubernetes.io/name"], "quota");
    assert_eq!(
        named(&pod["spec"]["containers"][0]["env"], "HEADGATE_STORE")["value"],
        "valkey://headgate-quota-valkey:6379"
    );
}

#[test]
fn a_spread_constraint_selects_the_releases_pods_unless_it_has_a_selector() {
    let mut plain = everything()["topologySpreadConstraints"][0].take();
    let mut selecting = plain.clone();
    selecting["labelSelector"] = json!({"matchLabels": {"tier": "edge"}});
    let manifests = Manifests::render(&json!({"topologySpreadConstraints": [plain, selecting]}));
    plain["labelSelector"] = manifests.get("Deployment", "headgate")["spec"]["selector"].clone();
    assert_eq!(
        manifests.pod()["spec"]["topologySpreadConstraints"],
        json!([plain, selecting])
    );
}

#[test]
fn the_image_starts_as_the_reference_and_the_chart_as_headgate() {
    let dockerfile = fs::read_to_string(repository("Dockerfile")).unwrap();
    let starts: Vec<_> = dockerfile
        .lines()
        .filter(|line| line.starts_with("ENTRYPOINT") || line.starts_with("CMD"))
        .collect();
    assert_eq!(starts, [r#"ENTRYPOINT ["/bin/ratelimit"]"#]);
    let manifests = Manifests::render(&json!({}));
    assert_eq!(
        manifests.pod()["spec"]["containers"][0]["command"],
        json!(["/bin/headgate"])
    );
}

#[test]
fn the_image_takes_no_headgate_from_the_build_cache() {
    let dockerfile = fs::read_to_string(repository("Dockerfile")).unwrap();
    let caches: Vec<_> = dockerfile
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("--mount=type=cache,"))
        .collect();
    assert_eq!(caches, ["target=/usr/local/cargo/registry"]);
}

#[test]
fn the_pod_is_locked_down_and_every_selector_finds_it() {
    let manifests = Manifests::render(&everything());
    let (pod, labels) = (
        &manifests.pod()["spec"],
        &manifests.pod()["metadata"]["labels"],
    );
    assert_eq!(pod["securityContext"]["runAsNonRoot"], true);
    assert_eq!(
        pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"],
        true
    );
    assert_eq!(named(&pod["volumes"], "rules")["configMap"]["name"], "mine");
    assert!(manifests.0.iter().all(|object| object["kind"] != "Secret"));

    let spec = |kind, name| &manifests.get(kind, name)["spec"];
    assert_eq!(spec("Service", "headgate-headless")["clusterIP"], "None");
    assert_eq!(
        spec("HorizontalPodAutoscaler", "headgate")["scaleTargetRef"]["name"],
        "headgate"
    );
    let selects = |selector: &Value, labels: &Value| {
        selector
            .as_object()
            .unwrap()
            .iter()
            .all(|(k, v)| labels[k] == *v)
    };
    for selector in [
        &spec("Service", "headgate")["selector"],
        &spec("Service", "headgate-headless")["selector"],
        &spec("PodDisruptionBudget", "headgate")["selector"]["matchLabels"],
        &spec("NetworkPolicy", "headgate")["podSelector"]["matchLabels"],
    ] {
        let valkey = &spec("Deployment", "headgate-valkey")["template"]["metadata"]["labels"];
        assert!(
            selects(selector, labels) && !selects(selector, valkey),
            "{selector}"
        );
    }
    let service = &manifests.get("Service", "headgate")["metadata"]["labels"];
    assert!(selects(
        &spec("ServiceMonitor", "headgate")["selector"]["matchLabels"],
        service
    ));
    let dashboard: Value =
        text(&manifests.get("ConfigMap", "headgate-dashboard")["data"]["headgate.json"])
            .parse()
            .unwrap();
    assert!(!items(&dashboard["panels"]).is_empty());
}

#[test]
fn a_peer_that_may_scrape_may_not_call() {
    let gateway = json!([{"podSelector": {"matchLabels": {"app": "gateway"}}}]);
    let prometheus = json!([{"podSelector": {"matchLabels": {"app": "prometheus"}}}]);
    // Without `metricsFrom`, the peers of `from` can scrape, as values from before it existed expect.
    for (metrics_from, scrapers) in [(&prometheus, &prometheus), (&json!([]), &gateway)] {
        let manifests = Manifests::render(&json!({
            "networkPolicy": {"enabled": true, "from": gateway, "metricsFrom": metrics_from},
        }));
        assert_eq!(
            manifests.get("NetworkPolicy", "headgate")["spec"]["ingress"],
            json!([
                {"from": gateway, "ports": [{"port": 8080}, {"port": 8081}]},
                {"from": scrapers, "ports": [{"port": 9090}]},
            ])
        );
    }
}

#[test]
fn scraping_follows_a_metrics_listener_that_env_has_moved() {
    let mut values = everything();
    values["env"] = json!({"PROMETHEUS_ADDR": "[::]:9102", "PROMETHEUS_PATH": "/scrape"});
    let manifests = Manifests::render(&values);
    let spec = |kind| &manifests.get(kind, "headgate")["spec"];
    let container = &manifests.pod()["spec"]["containers"][0];
    let endpoint = &spec("ServiceMonitor")["endpoints"][0];
    let service_port = named(&spec("Service")["ports"], text(&endpoint["port"]));
    let pod_port = named(&container["ports"], text(&service_port["targetPort"]));
    assert_eq!(
        named(&container["env"], "PROMETHEUS_ADDR")["value"],
        "[::]:9102"
    );
    assert_eq!(endpoint["path"], "/scrape");
    assert_eq!(pod_port["containerPort"], 9102);
    assert_eq!(
        spec("NetworkPolicy")["ingress"][1]["ports"][0]["port"],
        9102
    );
}

#[test]
fn the_pod_takes_a_digest_an_account_a_sidecar_and_a_volume() {
    let values = everything();
    let manifests = Manifests::render(&values);
    let pod = &manifests.pod()["spec"];
    let server = named(&pod["containers"], "headgate");
    assert_eq!(
        server["image"],
        format!("headgate:0.2.0@{}", text(&values["image"]["digest"]))
    );
    assert_eq!(pod["serviceAccountName"], "mine");
    assert_eq!(named(&pod["containers"], "tunnel")["image"], "tunnel:1");
    assert_eq!(named(&pod["volumes"], "socket"), &values["extraVolumes"][0]);
    assert_eq!(
        named(&server["volumeMounts"], "socket"),
        &values["extraVolumeMounts"][0]
    );
}

/// `helm upgrade --reuse-values` renders the chart with no defaults for the values that are newer than the release.
#[test]
fn the_values_of_the_first_chart_are_enough() {
    let on = json!({"enabled": true});
    let values = json!({"valkey": on, "networkPolicy": on, "serviceMonitor": on});
    let mut old = values.clone();
    for newer in [
        "teamRulesConfigMaps",
        "httpTls",
        "callers",
        "existingCallersConfigMap",
        "prometheusRule",
        "serviceAccountName",
        "sidecars",
        "extraVolumes",
        "extraVolumeMounts",
        "topologySpreadConstraints",
        "nameOverride",
        "persistence",
        "webhook",
    ] {
        old[newer] = Value::Null;
    }
    old["image"]["digest"] = Value::Null;
    old["valkey"]["persistence"] = Value::Null;
    old["networkPolicy"]["metricsFrom"] = Value::Null;
    assert_eq!(Manifests::render(&old).0, Manifests::render(&values).0);
}
