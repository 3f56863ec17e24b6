//! The real programs, started with the commands, variables and files that the chart renders.
//!
//! Only the ports and the root of the paths differ from a pod's.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::{Manifests, https, items, named, text};
use crate::operating::tls::connect;
use crate::support::calls::{self, json_request};
use crate::support::certs::{Authority, Identity};
use crate::support::headgate::{Builder, Headgate, listener};
use crate::support::mount::mount;
use crate::support::process::{Signal, free_port};
use crate::support::valkey::{VALKEY, Valkey};
use crate::support::{eventually, eventually_some};

/// Headgate's container. `mine` has the data of the Secrets and ConfigMaps that the chart does not make, by name.
fn server(manifests: &Manifests, mine: &Value) -> Builder {
    let (pod, mut builder) = (&manifests.pod()["spec"], Headgate::builder());
    let container = &pod["containers"][0];
    for place in items(&container["volumeMounts"]) {
        let volume = named(&pod["volumes"], text(&place["name"]));
        let name = volume["configMap"]["name"]
            .as_str()
            .unwrap_or_else(|| text(&volume["secret"]["secretName"]));
        let data = manifests
            .find("ConfigMap", name)
            .map_or(&mine[name], |map| &map["data"]);
        let files: Vec<_> = match data.as_object() {
            Some(files) => files
                .iter()
                .map(|(name, file)| (name.as_str(), text(file)))
                .collect(),
            None if volume["configMap"]["optional"] == true => Vec::new(),
            None => panic!("the pod would wait for {name}"),
        };
        let folder = text(&place["mountPath"]).trim_start_matches('/');
        mount(&builder.folder().join(folder), &files);
    }
    for variable in items(&container["env"]) {
        let name = text(&variable["name"]);
        let value = match name {
            "PORT" | "GRPC_PORT" => "0",
            "PROMETHEUS_ADDR" => "127.0.0.1:0",
            _ => text(&variable["value"]).trim_start_matches('/'),
        };
        builder = builder.env(name, value);
    }
    builder
}

fn tls_secret(authority: &Authority, identity: &Identity) -> Value {
    let read = |path| fs::read_to_string(path).unwrap();
    json!({"tls.crt": read(&identity.certificate), "tls.key": read(&identity.key), "ca.crt": read(&authority.certificate)})
}

/// The statuses of the startup, liveness and readiness probes. Like the kubelet, they present no certificate.
async fn probe(manifests: &Manifests, server: &Headgate, client: &reqwest::Client) -> Vec<u16> {
    let mut statuses = Vec::new();
    for kind in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let probe = &manifests.pod()["spec"]["containers"][0][kind]["httpGet"];
        assert_eq!(probe["port"], "http");
        let url = format!(
            "{}://{}{}",
            text(&probe["scheme"]),
            server.http,
            text(&probe["path"])
        );
        statuses.push(calls::send(client.get(url)).await.status);
    }
    statuses
}

fn rules(domain: &str, calls: u32) -> Value {
    let limit = json!({"requests_per_unit": calls, "unit": "year"});
    json!({"domain": domain, "descriptors": [{"key": "user", "rate_limit": limit}]})
}

#[tokio::test]
async fn the_server_runs_with_the_variables_and_files_that_the_chart_renders() {
    let valkey = Valkey::start_with(VALKEY, &["--requirepass", "hunter2"]).await;
    let manifests = Manifests::render(&json!({
        "replicas": 2,
        "store": {"url": valkey.url(), "passwordSecret": {"name": "mine"}},
        "adminTokenSecret": {"name": "mine"},
        "grpcTls": {"secret": "tls", "requireClientCertificate": true},
        "trustedProxies": ["10.0.0.0/8", "fd00::/8"],
        "env": {"HEADGATE_MAX_COUNTERS": 1_000_000},
        "overlay": [{"domain": "api", "rate_limit": {"hits_multiplier": 400_000}}],
        "rules": {"api.yaml": rules("api", 1_000_000), "text.yaml": "domain: other\n"},
    }));
    assert!(
        text(&manifests.get("ConfigMap", "headgate-rules")["data"]["api.yaml"])
            .contains(": 1000000\n")
    );

    let authority = Authority::new();
    let identity = authority.issue(&["127.0.0.1"]);
    let mine = json!({
        "mine": {"password": "hunter2", "token": "open-sesame-open-sesame\n"},
        "tls": tls_secret(&authority, &identity),
    });
    let server = server(&manifests, &mine).start().await;

    assert_eq!(probe(&manifests, &server, &calls::http()).await, [200; 3]);
    assert!(
        !server.process.log().contains("WARN"),
        "{}",
        server.process.log()
    );
    assert!(connect(&server, &authority, None).await.is_none());
    let client = connect(&server, &authority, Some(&identity)).await.unwrap();
    assert_eq!(client.admitted(3, "api", &["user=a"]).await, 2);
    let reset = calls::http()
        .post(server.url("/v1/reset"))
        .json(&json_request("api", &["user=a"]));
    assert_eq!(
        calls::send(reset.bearer_auth("open-sesame-open-sesame"))
            .await
            .status,
        200
    );
    assert!(client.allows("api", &["user=a"]).await);
}

#[tokio::test]
async fn an_outage_of_the_store_fails_no_probe_that_restarts_the_pod() {
    let manifests = Manifests::render(&json!({
        "store": {"url": format!("redis://127.0.0.1:{}", free_port())},
        "env": {"REDIS_HEALTH_CHECK_ACTIVE_CONNECTION": true},
    }));
    let server = server(&manifests, &json!({})).start().await;
    assert_eq!(
        probe(&manifests, &server, &calls::http()).await,
        [200, 200, 500]
    );
}

#[tokio::test]
async fn callers_are_checked_over_tls_while_probes_and_scrapes_stay_open() {
    let manifests = Manifests::render(&json!({
        "httpTls": {"secret": "tls", "askForClientCertificate": true},
        "callers": [{"name": "shop", "certificate": "shop.example", "domains": ["shop"], "may": ["check"]}],
        "rules": {"shop.yaml": rules("shop", 5), "search.yaml": rules("search", 5)},
    }));
    let authority = Authority::new();
    let mine = json!({"tls": tls_secret(&authority, &authority.issue(&["127.0.0.1"]))});
    let server = server(&manifests, &mine).start().await;

    let identity = authority.issue(&["shop.example"]);
    let pem = [identity.certificate, identity.key]
        .map(|file| fs::read(file).unwrap())
        .concat();
    let shop = https(&authority)
        .identity(reqwest::Identity::from_pem(&pem).unwrap())
        .build()
        .unwrap();
    let stranger = https(&authority).build().unwrap();
    assert_eq!(probe(&manifests, &server, &stranger).await, [200; 3]);
    for (client, domain, status) in [
        (&shop, "shop", 200),
        (&shop, "search", 403),
        (&stranger, "shop", 401),
    ] {
        let check = client.post(format!("https://{}/v1/check", server.http));
        let reply = calls::send(check.json(&json_request(domain, &["user=a"]))).await;
        assert_eq!(reply.status, status, "{reply:?}");
    }

    let metrics = listener(&server.process, "metrics").await;
    let scrape = calls::get(&format!("http://{metrics}/metrics")).await;
    assert!(
        scrape.body.contains("headgate_access_refused_total{"),
        "{scrape:?}"
    );
}

#[tokio::test]
async fn one_teams_mistake_stops_neither_the_pod_nor_another_teams_change() {
    let teams =
        ["shop", "search", "not-made-yet"].map(|name| json!({"name": name, "domains": [name]}));
    let manifests = Manifests::render(&json!({"teamRulesConfigMaps": teams}));
    let mine = json!({
        "shop": {"rules.yaml": rules("shop", 1).to_string()},
        "search": {"rules.yaml": "domain: search\ndescriptors: [{key: user, rate_limt: {}}]\n"},
    });
    let server = server(&manifests, &mine).start().await;
    let check = async |domain| {
        server
            .post("/v1/check", &json_request(domain, &["user=a"]))
            .await
    };
    assert_eq!(check("shop").await.number("x-ratelimit-limit"), 1);
    assert_eq!(check("search").await.status, 503);
    assert_eq!(
        server.metric("headgate_rule_files_held_back", &[]).await,
        1.0
    );
    server.process.logged("rules/search/rules.yaml").await;

    mount(
        &server.path("etc/headgate/rules/shop"),
        &[("rules.yaml", rules("shop", 7).to_string())],
    );
    eventually("the shop's change", async || {
        check("shop").await.number("x-ratelimit-limit") == 7
    })
    .await;
}

#[tokio::test]
async fn the_charts_valkey_takes_headgates_password_and_keeps_its_data() {
    // A Secret made from a file that an editor saved, with characters that mean something to a shell.
    let (password, secret) = ("a \"b\" $c *", "\u{feff}a \"b\" $c *\r\n");
    let manifests = Manifests::render(&json!({
        "valkey": {"enabled": true, "persistence": {"enabled": true}},
        "store": {"passwordSecret": {"name": "mine"}},
        "rules": {"api.yaml": rules("api", 2)},
    }));
    let pod = &manifests.get("Deployment", "headgate-valkey")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    let place = &container["volumeMounts"][0];
    let claim = &named(&pod["volumes"], text(&place["name"]))["persistentVolumeClaim"]["claimName"];
    assert!(
        manifests
            .find("PersistentVolumeClaim", text(claim))
            .is_some()
    );
    assert_eq!(
        pod["securityContext"]["fsGroup"],
        pod["securityContext"]["runAsGroup"]
    );

    let (volume, port) = (tempfile::tempdir().unwrap(), free_port());
    let words: Vec<_> = items(&container["command"])
        .iter()
        .chain(items(&container["args"]))
        .map(|word| {
            if *word == place["mountPath"] {
                volume.path().to_str().unwrap()
            } else {
                text(word)
            }
        })
        .collect();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .args(["--bind", "127.0.0.1", "--port", &port.to_string()])
        .env(text(&container["env"][0]["name"]), secret);
    let mut valkey = Valkey::launch(command, tempfile::tempdir().unwrap(), port).await;
    assert!(valkey.cli(&["PING"]).contains("NOAUTH"));
    assert!(
        valkey
            .cli(&["--pass", password, "CONFIG", "GET", "maxmemory-policy"])
            .ends_with("noeviction")
    );

    let server = server(&manifests, &json!({"mine": {"password": secret}}))
        .store(&valkey.url())
        .start()
        .await;
    assert_eq!(
        server.client().await.admitted(2, "api", &["user=a"]).await,
        2
    );
    // Kubernetes stops a pod with SIGTERM.
    valkey.process.signal(Signal::TERM);
    valkey.process.exited().await;
    valkey.restart().await;
    assert_ne!(fs::read_dir(&volume).unwrap().count(), 0);
    let status = eventually_some("Valkey to be back", async || {
        let status = server
            .post("/v1/check", &json_request("api", &["user=a"]))
            .await
            .status;
        (status != 503).then_some(status)
    });
    assert_eq!(status.await, 429);
}
