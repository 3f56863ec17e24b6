//! TLS and mutual TLS on the gRPC port.

use std::fs;
use std::path::Path;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tonic::transport::{self, Certificate, ClientTlsConfig, Endpoint};

use crate::support::calls::{Grpc, request};
use crate::support::certs::{Authority, Identity};
use crate::support::headgate::{Builder, Headgate};
use crate::support::mount::mount;
use crate::support::rules::each_algorithm;
use crate::support::{PATIENCE, eventually};

fn install(folder: &Path, certificate: &Identity, key: &Identity) {
    let files = [("tls.crt", &certificate.certificate), ("tls.key", &key.key)];
    mount(
        &folder.join("certs"),
        &files.map(|(name, path)| (name, fs::read(path).unwrap())),
    );
}

fn with_tls(authority: &Authority) -> Builder {
    let builder = Headgate::with_rules(&each_algorithm(1)).envs([
        ("GRPC_SERVER_USE_TLS", "true"),
        ("GRPC_SERVER_TLS_CERT", "certs/tls.crt"),
        ("GRPC_SERVER_TLS_KEY", "certs/tls.key"),
    ]);
    let identity = authority.issue(&["127.0.0.1"]);
    install(builder.folder(), &identity, &identity);
    builder
}

/// A connection that has answered a call.
pub async fn connect(
    server: &Headgate,
    trusted: &Authority,
    identity: Option<&Identity>,
) -> Option<Grpc> {
    let read = |path| fs::read(path).unwrap();
    let mut tls =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&trusted.certificate)));
    if let Some(Identity { certificate, key }) = identity {
        tls = tls.identity(transport::Identity::from_pem(read(certificate), read(key)));
    }
    let endpoint = Endpoint::from_shared(format!("https://{}", server.grpc))
        .unwrap()
        .timeout(PATIENCE);
    let client = Grpc(endpoint.tls_config(tls).unwrap().connect().await.ok()?);
    client
        .should_rate_limit(request("test", &["probe=1"]))
        .await
        .ok()
        .map(|_| client)
}

#[tokio::test]
async fn a_renewed_certificate_applies_and_a_broken_one_does_not() {
    let (old, new) = (Authority::new(), Authority::new());
    let server = with_tls(&old).start().await;
    let first = connect(&server, &old, None).await.unwrap();
    assert!(connect(&server, &new, None).await.is_none());

    let renewed = new.issue_pkcs1(&["127.0.0.1"]);
    install(&server.path(""), &renewed, &new.issue(&["127.0.0.1"]));
    eventually("the complaint", async || {
        assert!(connect(&server, &old, None).await.is_some());
        server.process.log().contains("with the key certs/tls.key")
    })
    .await;

    install(&server.path(""), &renewed, &renewed);
    eventually("the new certificate", async || {
        connect(&server, &new, None).await.is_some()
    })
    .await;
    assert_eq!(
        first.admitted(2, "test", &["fixed_window=a"]).await,
        1,
        "open connections stay"
    );
}

#[tokio::test]
async fn a_client_needs_the_right_authority_and_name() {
    let (ours, other) = (Authority::new(), Authority::new());
    let builder = with_tls(&ours).env("GRPC_CLIENT_TLS_CACERT", &ours.certificate);
    let server = builder
        .env("GRPC_CLIENT_TLS_SAN", "envoy.test")
        .start()
        .await;
    for identity in [
        None,
        Some(other.issue(&["envoy.test"])),
        Some(ours.issue(&["stranger.test"])),
    ] {
        assert!(connect(&server, &ours, identity.as_ref()).await.is_none());
    }
    assert!(
        connect(&server, &ours, Some(&ours.issue(&["envoy.test"])))
            .await
            .is_some()
    );
}

#[tokio::test]
async fn silent_and_plain_text_clients_hold_up_nobody() {
    let authority = Authority::new();
    let server = with_tls(&authority)
        .env("HEADGATE_THREADS", "1")
        .start()
        .await;
    let _silent = TcpStream::connect(server.grpc).await.unwrap();
    let mut plain = TcpStream::connect(server.grpc).await.unwrap();
    plain
        .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        .await
        .unwrap();
    assert!(connect(&server, &authority, None).await.is_some());
}

#[tokio::test]
async fn a_missing_key_ends_the_process() {
    let builder = with_tls(&Authority::new()).env("GRPC_SERVER_TLS_KEY", "absent.key");
    let process = builder.spawn();
    assert!(!process.exited().await.success());
    assert!(process.log().contains("absent.key"), "{}", process.log());
}
