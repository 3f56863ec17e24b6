//! Rules from an xDS server, as Envoy Gateway sends them.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::net::TcpStream;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::support::calls::{self, Grpc};
use crate::support::certs::Authority;
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate, listener};
use crate::support::mount::mount;
use crate::support::process::{free_port, loopback};
use crate::support::proxy::Proxy;
use crate::support::valkey::Valkey;
use crate::support::wire::envoy::service::discovery::v3::DiscoveryResponse;
use crate::support::xds::{Node, RateLimitConfig, RateLimitPolicy, RateLimitUnit, TYPE_URL, Xds};

const DOMAIN: &str = "default/eg/http";
const ROUTE: &str = "httproute/default/api/rule/0/match/0/api_example_com";
const MATCH: &str = "rule-0-match-0";

/// The tree that Envoy Gateway makes for a limit on each value of a header.
fn policy(requests_per_unit: u32, unit: RateLimitUnit) -> [RateLimitConfig; 1] {
    let rate_limit = Some(RateLimitPolicy {
        requests_per_unit,
        unit: unit.into(),
        ..Default::default()
    });
    let descriptors = vec![Node {
        key: MATCH.into(),
        rate_limit,
        ..Default::default()
    }];
    let route = Node {
        key: ROUTE.into(),
        value: ROUTE.into(),
        descriptors,
        ..Default::default()
    };
    [RateLimitConfig {
        name: DOMAIN.into(),
        domain: DOMAIN.into(),
        descriptors: vec![route],
    }]
}

fn yearly(limit: u32) -> [RateLimitConfig; 1] {
    policy(limit, RateLimitUnit::Year)
}

/// How many of ten calls by a new user pass.
async fn allowance(client: &Grpc) -> usize {
    client
        .admitted(
            10,
            DOMAIN,
            &[&format!("{ROUTE}={ROUTE},{MATCH}={}", fastrand::u64(..))],
        )
        .await
}

fn subscriber(port: u16) -> Builder {
    Headgate::builder().envs([
        ("CONFIG_TYPE", "GRPC_XDS_SOTW"),
        ("CONFIG_GRPC_XDS_SERVER_URL", &format!("localhost:{port}")),
        ("XDS_CLIENT_BACKOFF_INITIAL_INTERVAL", "20ms"),
        ("XDS_CLIENT_BACKOFF_MAX_INTERVAL", "100ms"),
    ])
}

fn forced(port: u16) -> Builder {
    subscriber(port).env("FORCE_START_WITHOUT_INITIAL_CONFIG", "true")
}

fn mutual_tls(authority: &Authority, name: &str) -> Option<ServerTlsConfig> {
    let identity = authority.issue_pkcs1(&[name]);
    let identity = Identity::from_pem(
        fs::read(identity.certificate).unwrap(),
        fs::read(identity.key).unwrap(),
    );
    let clients = Certificate::from_pem(fs::read(&authority.certificate).unwrap());
    Some(
        ServerTlsConfig::new()
            .identity(identity)
            .client_ca_root(clients),
    )
}

/// Mounts Envoy Gateway's Secret at `certs`.
fn mount_certificates(folder: &std::path::Path, authority: &Authority) {
    let identity = authority.issue_pkcs1(&["*.envoy-gateway-system"]);
    let files = [
        ("tls.crt", &identity.certificate),
        ("tls.key", &identity.key),
        ("ca.crt", &authority.certificate),
    ];
    mount(
        &folder.join("certs"),
        &files.map(|(name, path)| (name, fs::read(path).unwrap())),
    );
}

const XDS_TLS: [(&str, &str); 4] = [
    ("CONFIG_GRPC_XDS_SERVER_USE_TLS", "true"),
    ("CONFIG_GRPC_XDS_CLIENT_TLS_CERT", "certs/tls.crt"),
    ("CONFIG_GRPC_XDS_CLIENT_TLS_KEY", "certs/tls.key"),
    ("CONFIG_GRPC_XDS_SERVER_TLS_CACERT", "certs/ca.crt"),
];

/// Only addresses and the roots of paths differ from the pod that Envoy Gateway deploys.
#[tokio::test]
async fn envoy_gateway_needs_only_the_image_changed() {
    let (authority, valkey, port) = (Authority::new(), Valkey::start().await, free_port());
    let mut xds = Xds::start(port, mutual_tls(&authority, "localhost"));
    let builder = Headgate::builder().envs(XDS_TLS).envs([
        ("RUNTIME_ROOT", "data"),
        ("RUNTIME_SUBDIRECTORY", "ratelimit"),
        ("RUNTIME_IGNOREDOTFILES", "true"),
        ("RUNTIME_WATCH_ROOT", "false"),
        ("LOG_LEVEL", "info"),
        ("USE_STATSD", "false"),
        ("FORCE_START_WITHOUT_INITIAL_CONFIG", "true"),
        ("CONFIG_TYPE", "GRPC_XDS_SOTW"),
        ("CONFIG_GRPC_XDS_SERVER_URL", &format!("localhost:{port}")),
        ("CONFIG_GRPC_XDS_NODE_ID", "envoy-ratelimit"),
        ("GRPC_SERVER_USE_TLS", "true"),
        ("GRPC_SERVER_TLS_CERT", "certs/tls.crt"),
        ("GRPC_SERVER_TLS_KEY", "certs/tls.key"),
        ("GRPC_SERVER_TLS_CA_CERT", "certs/ca.crt"),
        ("REDIS_SOCKET_TYPE", "tcp"),
        ("REDIS_URL", &valkey.address()),
        ("USE_PROMETHEUS", "true"),
        ("PROMETHEUS_ADDR", ":0"),
        ("PROMETHEUS_MAPPER_YAML", "statsd-exporter/conf.yaml"),
    ]);
    mount_certificates(builder.folder(), &authority);
    let server = builder.start().await;
    assert_eq!(
        server.get("/healthcheck").await.status,
        200,
        "healthy before any rules"
    );

    let mut stream = xds.subscription().await;
    assert_eq!(
        (
            &*stream.first.type_url,
            &*stream.first.node.as_ref().unwrap().id
        ),
        (TYPE_URL, "envoy-ratelimit")
    );
    stream.push_accepted("1", &yearly(2)).await;

    let proxy = Proxy::start(&[server.grpc.port()], |mut envoy| {
        envoy.manage_cluster("ratelimit_cluster");
        envoy.cluster["transport_socket"] = json!({"name": "envoy.transport_sockets.tls", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
            "common_tls_context": {"validation_context": {"trusted_ca": {"filename": authority.certificate}}},
        }});
        envoy.filter["domain"] = DOMAIN.into();
        *envoy.rate_limits = json!([{"actions": [
            {"generic_key": {"descriptor_key": ROUTE, "descriptor_value": ROUTE}},
            {"request_headers": {"header_name": "x-user-id", "descriptor_key": MATCH}},
        ]}]);
    })
    .await;
    assert_eq!(proxy.statuses("/", "alice").await, [200, 200, 429]);
    assert_eq!(valkey.keys().len(), 1);

    let nack = stream.push("2", &policy(9, RateLimitUnit::Unknown)).await;
    let reason = nack.error_detail.unwrap().message;
    assert!(
        nack.version_info == "1" && reason.contains(DOMAIN) && reason.contains("unit"),
        "{reason}"
    );
    assert_eq!(proxy.statuses("/", "bob").await, [200, 200, 429]);

    stream.push_accepted("3", &yearly(1)).await;
    assert_eq!(proxy.statuses("/", "carol").await, [200, 429]);

    let metrics = loopback(listener(&server.process, "metrics").await.port());
    let metrics = calls::get(&format!("http://{metrics}/metrics")).await.body;
    let labels = format!(r#"{{domain="{DOMAIN}",key1="{ROUTE}_{ROUTE}",key2="{MATCH}"}}"#);
    assert!(
        metrics.contains(&format!(
            "ratelimit_service_rate_limit_over_limit{labels} 3\n"
        )),
        "{metrics}"
    );
    assert!(
        metrics.contains("ratelimit_service_config_load_error 1\n"),
        "{metrics}"
    );
    let rules = calls::get(&server.debug_url("/rlconfig")).await.body;
    assert!(
        rules.starts_with(&format!(
            "{DOMAIN}.{ROUTE}_{ROUTE}.{MATCH}: unit=YEAR requests_per_unit=1,"
        )),
        "{rules}"
    );
}

#[tokio::test]
async fn no_port_opens_before_the_first_good_update() {
    let (port, http) = (free_port(), free_port());
    let builder = subscriber(port).env("PORT", http.to_string());
    let builder = builder.env("CONFIG_GRPC_XDS_NODE_METADATA", "zone=a,tier=b");
    let builder = builder.env("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", "x-tenant:acme");
    let process = builder.spawn();
    process.logged("Connection refused").await;

    let mut xds = Xds::start(port, None);
    let mut stream = xds.subscription().await;
    assert_eq!(stream.headers.get("x-tenant").unwrap(), "acme");
    assert_eq!(
        stream.first.node.clone().unwrap().metadata.unwrap().fields["tier"],
        "b".into()
    );
    assert!(
        stream
            .push("1", &policy(1, RateLimitUnit::Unknown))
            .await
            .error_detail
            .is_some()
    );
    assert!(TcpStream::connect(loopback(http)).await.is_err());

    stream.push_accepted("2", &yearly(3)).await;
    assert_eq!(
        allowance(&builder.attach(process).await.client().await).await,
        3
    );
}

#[tokio::test]
async fn rules_outlive_the_stream_and_follow_a_server_that_counts_versions_afresh() {
    let port = free_port();
    let mut xds = Xds::start(port, None);
    let server = forced(port).start().await;
    let client = server.client().await;
    xds.subscription()
        .await
        .push_accepted("1", &yearly(3))
        .await;

    let mut stream = xds.subscription().await;
    assert_eq!(
        (&*stream.first.version_info, allowance(&client).await),
        ("", 3)
    );
    stream.push_accepted("1", &yearly(4)).await;
    stream.send(DiscoveryResponse {
        type_url: "another type".into(),
        ..Default::default()
    });
    stream.push_accepted("2", &yearly(4)).await;
    assert_eq!(allowance(&client).await, 4);
    assert_eq!(
        server
            .metric("ratelimit_service_config_load_success", &[])
            .await,
        2.0
    );

    stream.push_accepted("3", &[]).await;
    assert_eq!(allowance(&client).await, 10);
}

#[tokio::test]
async fn an_update_that_keeps_coming_back_is_refused_slowly_and_reported_once() {
    let port = free_port();
    let mut xds = Xds::start(port, None);
    let server = forced(port).start().await;
    let mut stream = xds.subscription().await;
    stream.push_accepted("1", &yearly(3)).await;

    let start = Instant::now();
    for _ in 0..3 {
        assert!(
            stream
                .push("2", &[yearly(1), yearly(2)].concat())
                .await
                .error_detail
                .is_some()
        );
    }
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(
        server
            .metric("ratelimit_service_config_load_error", &[])
            .await,
        1.0
    );

    stream.push_accepted("3", &yearly(3)).await;
    assert_eq!(server.metric("headgate_rules_last_load_ok", &[]).await, 1.0);
}

#[tokio::test]
async fn the_server_must_be_trusted_and_certificates_may_rotate() {
    let (old, new, port) = (Authority::new(), Authority::new(), free_port());
    let mut xds = Xds::start(port, mutual_tls(&new, "envoy-gateway"));
    let misnamed = forced(port).envs(XDS_TLS);
    mount_certificates(misnamed.folder(), &new);
    misnamed.spawn().logged("not valid for name").await;

    let builder = forced(port)
        .envs(XDS_TLS)
        .env("CONFIG_GRPC_XDS_SERVER_TLS_SAN", "envoy-gateway");
    mount_certificates(builder.folder(), &old);
    let server = builder.start().await;
    server.process.logged("UnknownIssuer").await;
    mount_certificates(&server.path(""), &new);
    xds.subscription()
        .await
        .push_accepted("1", &yearly(3))
        .await;
}

#[tokio::test]
async fn an_overlay_changes_the_rules_that_arrive() {
    let overlay = |multiplier: &str| {
        let text = format!(
            "overlay:\n  - {{domain: default/*, path: httproute/*, rate_limit: {{hits_multiplier: {multiplier}}}}}\n  \
             - {{domain: elsewhere, on_store_failure: local}}\n"
        );
        [("overlay.yaml", text)]
    };
    let port = free_port();
    let mut xds = Xds::start(port, None);
    let builder = forced(port).env("HEADGATE_OVERLAY", "etc/overlay.yaml");
    mount(&builder.folder().join("etc"), &overlay("2"));
    let server = builder.start().await;
    let (client, mut stream) = (server.client().await, xds.subscription().await);
    stream.push_accepted("1", &yearly(6)).await;
    assert_eq!(allowance(&client).await, 3);
    server.process.logged("overlay.yaml:3").await;

    mount(&server.path("etc"), &overlay("3"));
    eventually("the new overlay", async || allowance(&client).await == 2).await;

    mount(&server.path("etc"), &overlay("many"));
    eventually("the failed load", async || {
        server.metric("headgate_rules_last_load_ok", &[]).await == 0.0
    })
    .await;
    stream.push_accepted("2", &yearly(12)).await;
    assert_eq!(allowance(&client).await, 4, "the last good overlay stays");
}

#[tokio::test]
async fn bad_settings_end_the_process() {
    let port = free_port();
    for (builder, cause) in [
        (
            forced(port).env("CONFIG_GRPC_XDS_SERVER_URL", "no port"),
            "HOST:PORT",
        ),
        (forced(port).envs(XDS_TLS), "certs/ca.crt"),
        (
            forced(port).env("HEADGATE_OVERLAY", "missing.yaml"),
            "missing.yaml",
        ),
        (
            forced(port)
                .file("bad.yaml", "overlay: 3")
                .env("HEADGATE_OVERLAY", "bad.yaml"),
            "bad.yaml:1",
        ),
    ] {
        let process = builder.spawn();
        assert!(!process.exited().await.success());
        assert!(process.log().contains(cause), "{}", process.log());
    }
}

#[tokio::test]
async fn the_load_gauge_is_good_until_an_update_is_too_large() {
    const GAUGE: &str = "headgate_rules_last_load_ok";
    let port = free_port();
    let mut xds = Xds::start(port, None);
    let server = forced(port).env("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES", "1000");
    let server = server.start().await;
    let mut stream = xds.subscription().await;
    assert_eq!(
        server.metric(GAUGE, &[]).await,
        1.0,
        "before the first update"
    );
    stream.push_accepted("1", &yearly(2)).await;

    stream.send(DiscoveryResponse {
        version_info: "2".repeat(2000),
        ..Default::default()
    });
    eventually("the gauge to fall", async || {
        server.metric(GAUGE, &[]).await == 0.0
    })
    .await;
    server
        .process
        .logged("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES")
        .await;
    assert_eq!(allowance(&server.client().await).await, 2);

    xds.subscription()
        .await
        .push_accepted("1", &yearly(2))
        .await;
    eventually("the gauge to rise", async || {
        server.metric(GAUGE, &[]).await == 1.0
    })
    .await;
}
