//! Istio's sample deployment, and rules from a mounted ConfigMap.

use serde_json::{Value, json};

use crate::support::envoy::Envoy;
use crate::support::headgate::Headgate;
use crate::support::mount::mount;
use crate::support::process::free_port;
use crate::support::proxy::Proxy;
use crate::support::valkey::Valkey;
use crate::support::{eventually, repository};

fn rules(domain: &str, limit: u32) -> String {
    format!(
        "domain: {domain}\ndescriptors: [{{key: PATH, rate_limit: {{unit: year, requests_per_unit: {limit}}}}}]"
    )
}

/// Only ports and the roots of paths differ from the sample.
#[tokio::test]
async fn istio_needs_only_the_image_changed() {
    let valkey = Valkey::start().await;
    let builder = Headgate::builder().envs([
        ("LOG_LEVEL", "debug"),
        ("REDIS_SOCKET_TYPE", "tcp"),
        ("REDIS_URL", &valkey.address()),
        ("USE_STATSD", "false"),
        ("RUNTIME_ROOT", "data"),
        ("RUNTIME_SUBDIRECTORY", "ratelimit"),
        ("RUNTIME_WATCH_ROOT", "false"),
        ("RUNTIME_IGNOREDOTFILES", "true"),
        ("HOST", "::"),
        ("GRPC_HOST", "::"),
        // Kubernetes adds this for the sample's Service.
        ("REDIS_PORT", &format!("tcp://{}", valkey.address())),
    ]);
    let config = builder.folder().join("data/ratelimit/config");
    mount(&config, &[("config.yaml", rules("productpage", 2))]);
    let server = builder.start().await;
    assert!(server.grpc.is_ipv6() && server.http.is_ipv6());

    // Over IPv4, which `::` must serve too.
    let proxy = Proxy::start(&[server.grpc.port()], |mut envoy| {
        envoy.manage_cluster("outbound|8081||ratelimit.default.svc.cluster.local");
        envoy.filter["domain"] = "productpage".into();
        let path = json!({"request_headers": {"header_name": ":path", "descriptor_key": "PATH"}});
        *envoy.rate_limits = json!([{"actions": [path]}]);
    })
    .await;
    assert_eq!(proxy.statuses("/a", "").await, [200, 200, 429]);
    assert_eq!(valkey.keys().len(), 1);

    mount(
        &config,
        &[("config.yaml", "domain: productpage\ndescriptor: []")],
    );
    server.process.logged("config.yaml:2").await;
    assert_eq!(proxy.statuses("/b", "").await, [200, 200, 429]);

    mount(&config, &[("config.yaml", rules("productpage", 1))]);
    let limited =
        async || proxy.statuses(&format!("/{}", fastrand::u64(..)), "").await == [200, 429];
    eventually("the new limit", limited).await;
}

#[tokio::test]
async fn a_config_map_is_loaded_once_and_follows_each_swap_with_default_settings() {
    let builder = Headgate::builder().env("RUNTIME_ROOT", "data");
    let config = builder.folder().join("data/config");
    mount(
        &config,
        &[("a.yaml", rules("a", 1)), ("b.yaml", rules("b", 1))],
    );
    let server = builder.start().await;
    let client = server.client().await;
    let allowance = async |domain| {
        client
            .admitted(9, domain, &[&format!("PATH={}", fastrand::u64(..))])
            .await
    };
    assert_eq!((allowance("a").await, allowance("b").await), (1, 1));

    for limit in [2, 3] {
        mount(
            &config,
            &[("a.yaml", rules("a", limit)), ("c.yaml", rules("c", 5))],
        );
        eventually("the new limit", async || {
            allowance("a").await == limit as usize
        })
        .await;
    }
    assert_eq!((allowance("b").await, allowance("c").await), (9, 5));
    assert_eq!(
        server
            .metric("ratelimit_service_config_load_success", &[])
            .await,
        3.0
    );
    assert_eq!(
        server
            .metric("ratelimit_service_config_load_error", &[])
            .await,
        0.0
    );
}

/// An Envoy on `port` that passes gRPC on to Headgate, as a sidecar does.
async fn sidecar(port: u16, server: &Headgate) -> Envoy {
    let address =
        |port: u16| json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "inbound"}});
    let manager = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "inbound",
        "route_config": {"virtual_hosts": [{"name": "inbound", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router",
        }}],
    });
    let endpoint = json!({"endpoint": {"address": address(server.grpc.port())}});
    let config = json!({"static_resources": {
        "listeners": [{
            "address": address(port),
            "filter_chains": [{"filters": [{"name": "manager", "typed_config": manager}]}],
        }],
        "clusters": [{
            "name": "inbound",
            "http2_protocol_options": {},
            "load_assignment": {"cluster_name": "inbound", "endpoints": [{"lb_endpoints": [endpoint]}]},
        }],
    }});
    Envoy::start(&config.to_string()).await
}

#[tokio::test]
async fn the_filter_of_the_guide_limits_through_a_sidecar_and_needs_its_authority() {
    let page = std::fs::read_to_string(repository("docs/istio.md")).unwrap();
    let example = page
        .split("```")
        .find(|block| block.contains("kind: EnvoyFilter"));
    let example: Value =
        serde_saphyr::from_str(example.unwrap().trim_start_matches("yaml")).unwrap();
    let [filter, host] =
        [0, 1].map(|index| &example["spec"]["configPatches"][index]["patch"]["value"]);
    let service = &filter["typed_config"]["rate_limit_service"];
    let cluster = service["grpc_service"]["envoy_grpc"]["cluster_name"]
        .as_str()
        .unwrap();

    let server = Headgate::with_rules(&rules("api", 1).replace("PATH", "user"))
        .start()
        .await;
    let port = free_port();
    let _sidecar = sidecar(port, &server).await;
    for (has_authority, statuses) in [(true, [200, 429]), (false, [500, 500])] {
        let proxy = Proxy::start(&[port], |mut envoy| {
            envoy.manage_cluster(cluster);
            envoy.filter["rate_limit_service"] = service.clone();
            if !has_authority {
                envoy.filter["rate_limit_service"]["grpc_service"]["envoy_grpc"]["authority"] =
                    "".into();
            }
            *envoy.rate_limits = host["rate_limits"].clone();
        })
        .await;
        assert_eq!(proxy.statuses("/", "alice").await, statuses);
    }
}
