//! The chart, installed into a real kube-apiserver under the restricted Pod Security level.
//!
//! There is no node and no controller, so the test itself submits each pod and does the autoscaler's part.

use std::fs;
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{everything, helm_ok, https, items, text};
use crate::support::calls::{self, Reply};
use crate::support::certs::Authority;
use crate::support::eventually;
use crate::support::process::{Process, free_port};

const TOKEN: &str = "administrator";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/limits/deployments";

struct Cluster {
    api_server: Process,
    _etcd: Process,
    url: String,
    client: reqwest::Client,
    folder: TempDir,
}

impl Cluster {
    async fn start() -> Self {
        let (folder, authority) = (TempDir::new().unwrap(), Authority::new());
        let identity = authority.issue(&["127.0.0.1"]);
        let [port, etcd_port, peer_port] = [(); 3].map(|()| free_port());
        let url = format!("https://127.0.0.1:{port}");
        let etcd_url = format!("http://127.0.0.1:{etcd_port}");
        let peer_url = format!("http://127.0.0.1:{peer_port}");

        let etcd = Process::spawn(
            Command::new("etcd")
                .args([
                    "--listen-client-urls",
                    &etcd_url,
                    "--advertise-client-urls",
                    &etcd_url,
                ])
                .args([
                    "--listen-peer-urls",
                    &peer_url,
                    "--initial-advertise-peer-urls",
                    &peer_url,
                ])
                .args(["--initial-cluster", &format!("default={peer_url}")])
                .current_dir(&folder),
        );
        etcd.listening(etcd_port).await;

        let authority_pem = fs::read(&authority.certificate).unwrap();
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "limits"}}],
        });
        let write = |name, contents: &[u8]| fs::write(folder.path().join(name), contents).unwrap();
        write("ca.crt", &authority_pem);
        write("kubeconfig", kubeconfig.to_string().as_bytes());
        write(
            "tokens.csv",
            format!("{TOKEN},admin,1,system:masters\n").as_bytes(),
        );
        write("tls.crt", &fs::read(&identity.certificate).unwrap());
        write("tls.key", &fs::read(&identity.key).unwrap());
        let arguments = format!(
            "--etcd-servers={etcd_url} --bind-address=127.0.0.1 --secure-port={port} \
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 \
             --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv \
             --service-account-issuer={url} --service-account-key-file=tls.crt \
             --service-account-signing-key-file=tls.key --disable-admission-plugins=ServiceAccount"
        );
        let api_server = Process::spawn(
            Command::new("kube-apiserver")
                .args(arguments.split_whitespace())
                .current_dir(&folder),
        );

        let client = https(&authority).build().unwrap();
        let cluster = Self {
            api_server,
            _etcd: etcd,
            url,
            client,
            folder,
        };
        let is_ready = async || {
            let reply = cluster.request(Method::GET, "/readyz").send().await.ok()?;
            reply.status().is_success().then_some(())
        };
        cluster.api_server.wait_for("readiness", is_ready).await;
        cluster
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.client
            .request(method, format!("{}{path}", self.url))
            .bearer_auth(TOKEN)
    }

    async fn get(&self, path: &str) -> Reply {
        calls::send(self.request(Method::GET, path)).await
    }

    async fn post(&self, path: &str, object: &Value) -> Reply {
        calls::send(self.request(Method::POST, path).json(object)).await
    }

    async fn create(&self, path: &str, object: &Value) {
        let reply = self.post(path, object).await;
        assert_eq!(reply.status, 201, "{reply:?}");
    }

    /// Stands in for one of the Prometheus Operator's kinds. It does not check the fields under `spec`.
    async fn define(&self, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let definition = json!({
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {
                "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
            },
        });
        self.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            &definition,
        )
        .await;
        eventually(kind, async || {
            self.get("/apis/monitoring.coreos.com/v1")
                .await
                .body
                .contains(kind)
        })
        .await;
    }

    fn install(&self, release: &str, values: &Value) {
        let kubeconfig = self.folder.path().join("kubeconfig");
        helm_ok(
            &[
                "--kubeconfig",
                kubeconfig.to_str().unwrap(),
                "upgrade",
                "--install",
                release,
            ],
            values,
        );
    }

    /// Asks whether a pod made from this template would be admitted.
    async fn try_pod(&self, template: &Value) -> Reply {
        let mut pod = template.clone();
        pod["metadata"]["name"] = json!("trial");
        self.post("/api/v1/namespaces/limits/pods?dryRun=All", &pod)
            .await
    }

    async fn replicas(&self) -> Value {
        self.get(&format!("{DEPLOYMENTS}/headgate")).await.json()["spec"]["replicas"].take()
    }
}

/// One test, because the API server takes seconds to start.
#[tokio::test]
async fn the_chart_installs_and_upgrades_under_the_restricted_level() {
    let cluster = Cluster::start().await;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    cluster
        .create(
            "/api/v1/namespaces",
            &json!({"metadata": {"name": "limits", "labels": labels}}),
        )
        .await;
    cluster.define("ServiceMonitor").await;
    cluster.define("PrometheusRule").await;

    every_pod_is_admitted(&cluster).await;
    turning_on_autoscaling_keeps_the_pods(&cluster).await;
    pods_that_would_count_apart_never_run_side_by_side(&cluster).await;
}

async fn every_pod_is_admitted(cluster: &Cluster) {
    // None of these names would do for a Service.
    cluster.install("1st", &json!({"persistence": {"enabled": true}}));
    cluster.install(&format!("a.{}", "b".repeat(51)), &everything());

    let deployments = cluster.get(DEPLOYMENTS).await.json();
    assert_eq!(items(&deployments["items"]).len(), 3);
    for deployment in items(&deployments["items"]) {
        let mut template = deployment["spec"]["template"].clone();
        let reply = cluster.try_pod(&template).await;
        assert_eq!(reply.status, 201, "{reply:?}");

        // This shows that the level is being enforced.
        template["spec"]["securityContext"] = json!({});
        let refusal = cluster.try_pod(&template).await.json();
        assert!(
            text(&refusal["message"]).contains("violates PodSecurity"),
            "{refusal}"
        );
    }
}

async fn turning_on_autoscaling_keeps_the_pods(cluster: &Cluster) {
    let mut values = json!({"replicas": 4, "valkey": {"enabled": true}});
    cluster.install("headgate", &values);
    values["autoscaling"] = json!({"enabled": true});
    for _ in 0..2 {
        cluster.install("headgate", &values);
        assert_eq!(cluster.replicas().await, 4);
    }

    let scale = cluster
        .request(
            Method::PATCH,
            &format!("{DEPLOYMENTS}/headgate/scale?fieldManager=autoscaler"),
        )
        .header("content-type", "application/merge-patch+json")
        .body(json!({"spec": {"replicas": 6}}).to_string());
    assert_eq!(calls::send(scale).await.status, 200);
    cluster.install("headgate", &values);
    assert_eq!(cluster.replicas().await, 6);
}

async fn pods_that_would_count_apart_never_run_side_by_side(cluster: &Cluster) {
    let (memory, shared) = (json!({"replicas": 1}), json!({"valkey": {"enabled": true}}));
    let other = json!({"store": {"url": "valkey://other"}});
    let prefixed = json!({"store": other["store"], "env": {"CACHE_KEY_PREFIX": "new"}});
    for (values, strategy) in [
        (&shared, "RollingUpdate"),
        (&memory, "Recreate"),
        (&memory, "Recreate"),
        (&shared, "Recreate"),
        (&shared, "RollingUpdate"),
        (&other, "Recreate"),
        (&prefixed, "Recreate"),
        (&prefixed, "RollingUpdate"),
    ] {
        cluster.install("moving", values);
        let deployment = cluster
            .get(&format!("{DEPLOYMENTS}/moving-headgate"))
            .await
            .json();
        assert_eq!(deployment["spec"]["strategy"]["type"], strategy);
    }
}
