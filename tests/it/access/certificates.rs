//! TLS on the HTTP port, and callers that are known by their certificates.

use std::fs;
use std::path::Path;

use tonic::Code;
use tonic::transport::{self, Certificate, ClientTlsConfig, Endpoint};

use super::{RULES, entry, refusals, token_of, with_callers, with_token};
use crate::commands::check::{assert_ran, headgate};
use crate::support::calls::{self, Grpc, json_request, request};
use crate::support::certs::{Authority, Identity};
use crate::support::headgate::{Builder, Headgate};
use crate::support::mount::mount;
use crate::support::{PATIENCE, eventually};

const SPIFFE_ID: &str = "spiffe://mesh.test/ns/shop/sa/web";

fn install(folder: &Path, identity: &Identity) {
    let files = [
        ("tls.crt", &identity.certificate),
        ("tls.key", &identity.key),
    ];
    let files = files.map(|(name, path)| (name, fs::read(path).unwrap()));
    mount(&folder.join("certs"), &files);
}

fn with_tls(builder: Builder, authority: &Authority) -> Builder {
    install(builder.folder(), &authority.issue(&["127.0.0.1"]));
    builder
        .envs([
            ("HEADGATE_HTTP_TLS_CERT", "certs/tls.crt"),
            ("HEADGATE_HTTP_TLS_KEY", "certs/tls.key"),
            ("GRPC_SERVER_USE_TLS", "true"),
            ("GRPC_SERVER_TLS_CERT", "certs/tls.crt"),
            ("GRPC_SERVER_TLS_KEY", "certs/tls.key"),
        ])
        .env("HEADGATE_HTTP_TLS_CLIENT_CA", &authority.certificate)
        .env("GRPC_CLIENT_TLS_CACERT", &authority.certificate)
}

fn https(trusted: &Authority, identity: Option<&Identity>) -> reqwest::Client {
    // This installs the provider that reqwest needs.
    calls::http();
    let root = reqwest::Certificate::from_pem(&fs::read(&trusted.certificate).unwrap());
    let mut builder = reqwest::Client::builder()
        .no_proxy()
        .timeout(PATIENCE)
        .tls_certs_only([root.unwrap()]);
    if let Some(Identity { certificate, key }) = identity {
        let pem = [fs::read(certificate).unwrap(), fs::read(key).unwrap()].concat();
        builder = builder.identity(reqwest::Identity::from_pem(&pem).unwrap());
    }
    builder.build().unwrap()
}

async fn grpc(server: &Headgate, trusted: &Authority, identity: &Identity) -> Grpc {
    let read = |path| fs::read(path).unwrap();
    let identity = transport::Identity::from_pem(read(&identity.certificate), read(&identity.key));
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(read(&trusted.certificate)))
        .identity(identity);
    let endpoint = Endpoint::from_shared(format!("https://{}", server.grpc)).unwrap();
    let endpoint = endpoint.timeout(PATIENCE).tls_config(tls).unwrap();
    Grpc(endpoint.connect().await.unwrap())
}

/// The status of a call, or `None` if the connection fails.
async fn status(
    client: &reqwest::Client,
    server: &Headgate,
    path: &str,
    token: Option<&str>,
) -> Option<u16> {
    let mut request = client.post(format!("https://{}{path}", server.http));
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let response = request.json(&json_request("mail", &["user=a"])).send();
    Some(response.await.ok()?.status().as_u16())
}

#[tokio::test]
async fn a_caller_is_known_by_a_dns_name_or_a_uri_on_both_ports() {
    let (ours, other) = (Authority::new(), Authority::new());
    let entries = format!(
        "  - {{name: envoy, certificate: envoy.test, domains: ['*'], may: [check]}}\n  \
           - {{name: web, certificate: '{SPIFFE_ID}', domains: [web], may: [check]}}\n{}",
        entry("app", "*", &["check"])
    );
    let server = with_tls(with_callers(&entries), &ours).start().await;
    for (names, expected, code) in [
        (&["a.test", "Envoy.test"][..], 200, None),
        (&[SPIFFE_ID], 403, Some(Code::PermissionDenied)),
        (&["stranger.test"], 401, Some(Code::Unauthenticated)),
    ] {
        let identity = ours.issue(names);
        let client = https(&ours, Some(&identity));
        assert_eq!(
            status(&client, &server, "/json", None).await,
            Some(expected)
        );
        let with_wrong_token = status(&client, &server, "/json", Some("wrong")).await;
        assert_eq!(with_wrong_token, Some(401));

        let client = grpc(&server, &ours, &identity).await;
        let message = request("mail", &["user=a"]);
        let answer = client.should_rate_limit(message.clone()).await;
        assert_eq!(answer.err().map(|it| it.code()), code, "{names:?}");
        let answer = client.should_rate_limit(with_token(message, "wrong")).await;
        assert_eq!(answer.unwrap_err().code(), Code::Unauthenticated);
    }
    assert_eq!(refusals(&server, "web", "domain").await, 2);

    let plain = https(&ours, None);
    let with_a_token = status(&plain, &server, "/json", Some(&token_of("app"))).await;
    assert_eq!(with_a_token, Some(200));
    let foreign = https(&ours, Some(&other.issue(&["envoy.test"])));
    assert_eq!(status(&foreign, &server, "/json", None).await, None);
    eventually("the count", async || {
        refusals(&server, "unknown", "tls").await == 1
    })
    .await;
}

#[tokio::test]
async fn without_a_callers_file_only_the_open_routes_need_no_certificate() {
    let authority = Authority::new();
    let server = with_tls(Headgate::with_rules(RULES), &authority)
        .start()
        .await;
    let identity = authority.issue(&["anyone.test"]);
    let (with, without) = (https(&authority, Some(&identity)), https(&authority, None));
    for path in ["/json", "/v1/check", "/v1/usage", "/v1/gate/mail"] {
        assert_eq!(status(&with, &server, path, None).await, Some(200));
        assert_eq!(status(&without, &server, path, None).await, Some(401));
    }
    for path in ["/healthcheck", "/livez"] {
        assert_eq!(status(&without, &server, path, None).await, Some(200));
    }

    let ask = |scheme: &str, flags: &[(&str, &Path)]| {
        let url = format!("{scheme}://{}", server.http);
        let mut args = vec!["ask", "mail", "user=a", "--server", &url];
        for (flag, path) in flags {
            args.extend([*flag, path.to_str().unwrap()]);
        }
        headgate(&[], &args)
    };
    let flags = [
        ("--tls-ca", &*authority.certificate),
        ("--tls-cert", &*identity.certificate),
        ("--tls-key", &*identity.key),
    ];
    assert_ran(ask("https", &flags), 0, &["allowed"]);
    assert_ran(ask("https", &flags[..1]), 2, &["client certificate"]);
    assert_ran(ask("https", &flags[..2]), 2, &["--tls-key"]);
    assert_ran(ask("http", &flags), 2, &["https://"]);
}

#[tokio::test]
async fn the_http_ports_certificate_is_reloaded() {
    let (old, new) = (Authority::new(), Authority::new());
    let server = with_tls(Headgate::with_rules(RULES), &old).start().await;
    let is_trusted = async |authority| {
        status(&https(authority, None), &server, "/livez", None).await == Some(200)
    };
    assert!(is_trusted(&old).await && !is_trusted(&new).await);
    install(&server.path(""), &new.issue(&["127.0.0.1"]));
    eventually("the new certificate", async || is_trusted(&new).await).await;
}

#[tokio::test]
async fn half_of_the_settings_ends_the_process() {
    for name in ["HEADGATE_HTTP_TLS_CERT", "HEADGATE_HTTP_TLS_CLIENT_CA"] {
        let builder = Headgate::with_rules(RULES).env(name, "some.pem");
        let process = builder.spawn();
        assert!(!process.exited().await.success());
        assert!(process.log().contains("HEADGATE_HTTP_TLS_KEY"));
    }
}
