//! How a caller is recognised, and what its verbs allow.

use std::net::Ipv4Addr;

use serde_json::json;
use tonic::Code;

use super::{
    ADMIN_TOKEN, RULES, VERBS, entry, post, post_from, refusals, token_of, with_callers, with_token,
};
use crate::support::calls::{
    self, check_request, json_request, rate_limit_descriptor, request, v1,
};
use crate::support::headgate::Headgate;
use crate::support::process::{free_port, loopback};

const PROXY: Ipv4Addr = Ipv4Addr::new(127, 0, 7, 1);
const BY_NETWORK: &str =
    "  - {name: proxy, network: 127.0.7.0/24, domains: [shop-eu], may: [check]}\n";

async fn used(server: &Headgate) -> u64 {
    let body = json_request("shop-eu", &["user=a"]);
    let reply = post(server, "/v1/usage", Some(ADMIN_TOKEN), &body).await;
    reply.json()["limits"][0]["used"].as_u64().unwrap()
}

#[tokio::test]
async fn a_refund_and_an_override_need_their_own_verbs() {
    let entries = entry("plain", "*", &["check"]) + &entry("trusted", "*", &VERBS);
    let server = with_callers(&entries).start().await;
    let client = server.client().await;

    // The second descriptor carries each of them, so that a look at only the first would miss it.
    let mut refund = request("shop-eu", &["other=a", "user=a"]);
    let mut overriding = refund.clone();
    refund.descriptors[1].is_negative_hits = true;
    overriding.descriptors[1].limit = Some(rate_limit_descriptor::RateLimitOverride {
        requests_per_unit: 9,
        unit: 4,
        ..Default::default()
    });
    let mut direct = check_request("shop-eu", &["other=a", "user=a"]);
    direct.descriptors[1].limit = Some(v1::LimitOverride {
        requests_per_unit: 9,
        unit: "day".to_owned(),
        ..Default::default()
    });
    let limit = json!({"requests_per_unit": 9, "unit": "DAY"});
    let over_http = [
        ("/json", "isNegativeHits", json!(true)),
        ("/json", "is_negative_hits", json!(true)),
        ("/json", "limit", limit.clone()),
        ("/v1/check", "limit", limit),
    ];

    let mut spend = request("shop-eu", &["user=a"]);
    spend.hits_addend = 10;
    let spent = client.should_rate_limit(with_token(spend, &token_of("plain")));
    spent.await.unwrap();
    for (caller, code, status, left) in [
        ("plain", Some(Code::PermissionDenied), 403, 10),
        ("trusted", None, 200, 7),
    ] {
        let token = token_of(caller);
        for message in [&refund, &overriding] {
            let answer = client.should_rate_limit(with_token(message.clone(), &token));
            assert_eq!(answer.await.err().map(|it| it.code()), code);
        }
        let answer = client
            .limiter()
            .check(with_token(direct.clone(), &token))
            .await;
        assert_eq!(answer.err().map(|it| it.code()), code);
        for (path, field, value) in &over_http {
            let mut body = json_request("shop-eu", &["other=a", "user=a"]);
            body["descriptors"][1][field] = value.clone();
            let reply = post(&server, path, Some(&token), &body).await;
            assert_eq!(reply.status, status, "{caller}: {field} on {path}");
        }
        assert_eq!(used(&server).await, left);
    }
    assert_eq!(refusals(&server, "plain", "verb").await, 7);
    assert_eq!(refusals(&server, "trusted", "verb").await, 0);
    let line = server.process.logged("refused access").await;
    assert!(line.contains("plain") && line.contains("refund"), "{line}");
}

#[tokio::test]
async fn a_wrong_token_never_falls_back_to_the_network() {
    let server = with_callers(BY_NETWORK).start().await;
    let body = json_request("shop-eu", &["user=a"]);
    let ask = async |source, token| post_from(source, &server, "/v1/check", token, &body).await;
    assert_eq!(ask(PROXY, None).await.status, 200);
    assert_eq!(ask(PROXY, Some("secret-of-nobody")).await.status, 401);
    assert_eq!(ask(PROXY, Some("")).await.status, 401);
    let unknown = ask(Ipv4Addr::LOCALHOST, None).await;
    assert_eq!(unknown.status, 401);
    assert_eq!(unknown.header("www-authenticate"), "Bearer");
    let basic = calls::http_from(PROXY).post(server.url("/v1/check"));
    let basic = basic.basic_auth("ada", Some("secret-of-ada")).json(&body);
    assert_eq!(calls::send(basic).await.status, 401);
    let elsewhere = json_request("mail", &["user=a"]);
    let reply = post_from(PROXY, &server, "/json", None, &elsewhere).await;
    assert_eq!(reply.status, 403);

    assert_eq!(
        used(&server).await,
        1,
        "a refused caller is charged nothing"
    );
    assert_eq!(refusals(&server, "unknown", "wrong_token").await, 3);
    assert_eq!(refusals(&server, "unknown", "unknown_caller").await, 1);
    assert_eq!(refusals(&server, "proxy", "domain").await, 1);
}

#[tokio::test]
async fn the_gate_reads_its_token_only_from_its_own_header() {
    let entries = entry("edge", "shop-*", &["check"]) + BY_NETWORK;
    let server = with_callers(&entries).start().await;
    let token = token_of("edge");
    let bearer = format!("Bearer {token}");
    for (source, name, value, status) in [
        (Ipv4Addr::LOCALHOST, "headgate-token", token.as_str(), 200),
        (Ipv4Addr::LOCALHOST, "headgate-token", &bearer, 200),
        (Ipv4Addr::LOCALHOST, "authorization", &bearer, 401),
        (Ipv4Addr::LOCALHOST, "x-forwarded-for", "127.0.7.1", 401),
        (PROXY, "authorization", "Bearer of-an-end-user", 200),
        (PROXY, "headgate-token", "wrong", 401),
    ] {
        let request = calls::http_from(source).get(server.url("/v1/gate/shop-eu"));
        let reply = calls::send(request.header(name, value)).await;
        assert_eq!(reply.status, status, "{name}: {value} from {source}");
    }
}

#[tokio::test]
async fn manage_calls_are_logged_by_name_and_no_token_is() {
    let entries = entry("support", "shop-*", &["manage"]);
    let server = with_callers(&entries)
        .env("LOG_LEVEL", "trace")
        .start()
        .await;
    let body = json_request("shop-eu", &["user=a"]);
    let status = async |path, token: &str| post(&server, path, Some(token), &body).await.status;
    assert_eq!(status("/v1/reset", "secret-of-nobody").await, 401);
    assert_eq!(status("/v1/check", ADMIN_TOKEN).await, 403);
    assert_eq!(status("/v1/reset", &token_of("support")).await, 200);
    let reset = v1::ResetRequest {
        limit: String::new(),
        domain: "mail".to_owned(),
        descriptors: check_request("mail", &["user=a"]).descriptors,
    };
    let mut limiter = server.client().await.limiter();
    limiter.reset(with_token(reset, ADMIN_TOKEN)).await.unwrap();

    for (call, caller, domain) in [
        ("Limiter/Reset", "admin-token", "mail"),
        ("/v1/reset", "support", "shop-eu"),
    ] {
        let parts = ["manage call", call, caller, domain, "127.0.0.1"];
        let is_logged = async || {
            let log = server.process.log();
            log.lines()
                .any(|line| parts.iter().all(|part| line.contains(part)))
        };
        crate::support::eventually(&format!("the line of {call}"), is_logged).await;
    }
    assert!(!server.process.log().contains("secret-of"));
}

#[tokio::test]
async fn a_refused_body_leaves_the_connection_usable() {
    let server = with_callers(BY_NETWORK).start().await;
    let client = calls::http();
    for _ in 0..2 {
        let request = client.post(server.url("/json")).body(vec![b' '; 3 << 20]);
        assert_eq!(calls::send(request).await.status, 401);
    }
    assert_eq!(server.get("/v1/reset").await.status, 405);
}

#[tokio::test]
async fn off_loopback_the_consoles_data_needs_read() {
    let entries = entry("shop", "shop-*", &["read"]) + &entry("envoy", "*", &["check"]);
    let on_loopback = with_callers(&entries).start().await;
    let state = calls::get(&on_loopback.debug_url("/api/state")).await;
    assert_eq!(state.status, 200);

    let server = with_callers(&entries)
        .env("DEBUG_HOST", "0.0.0.0")
        .start()
        .await;
    let url = |path: &str| format!("http://{}{path}", loopback(server.debug.port()));
    let get = async |path, caller| {
        calls::send(calls::http().get(url(path)).bearer_auth(token_of(caller))).await
    };
    assert_eq!(calls::get(&url("/")).await.status, 200);
    for path in ["/api/state", "/rlconfig", "/stats"] {
        assert_eq!(calls::get(&url(path)).await.status, 401, "{path}");
        assert_eq!(get(path, "envoy").await.status, 403, "{path}");
        assert_eq!(get(path, "shop").await.status, 200, "{path}");
    }
    for (domain, status) in [("shop-eu", 200), ("mail", 403)] {
        // One descriptor is refused and the other misses, so that both of the console's lists have it.
        let (refused, missed) = (format!("user=in-{domain}"), format!("usr=in-{domain}"));
        let mut body = json_request(domain, &[&refused, &missed]);
        body["cost"] = json!(2_000_000);
        let reply = post(&server, "/v1/check", Some(&token_of("envoy")), &body).await;
        assert_eq!(reply.status, 429);

        let question = json!({"domain": domain, "descriptors": ["user=a"]});
        let request = calls::http().post(url("/api/explain")).json(&question);
        let reply = calls::send(request.bearer_auth(token_of("shop"))).await;
        assert_eq!(reply.status, status);
    }
    let state = get("/api/state", "shop").await.body;
    assert!(state.contains("user=in-shop-eu") && state.contains("usr=in-shop-eu"));
    assert!(!state.contains("in-mail"), "{state}");
}

#[tokio::test]
async fn without_a_callers_file_a_token_is_ignored() {
    let server = Headgate::with_rules(RULES).start().await;
    let body = json_request("mail", &["user=a"]);
    for path in ["/json", "/v1/check", "/v1/usage"] {
        assert_eq!(post(&server, path, Some("any"), &body).await.status, 200);
    }
}

#[tokio::test]
async fn livez_does_not_depend_on_the_store() {
    let server = Headgate::with_rules(RULES)
        .store(&format!("redis://{}", loopback(free_port())))
        .env("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION", "true")
        .start()
        .await;
    assert_eq!(server.get("/healthcheck").await.status, 500);
    assert_eq!(server.get("/livez").await.status, 200);
}
