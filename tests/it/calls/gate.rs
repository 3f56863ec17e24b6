//! `/v1/gate/{domain}`, asked as a proxy would ask it.

use crate::support::calls::{self, Reply};
use crate::support::headgate::Headgate;

const FORWARDED_FOR: &str = "x-forwarded-for";
const URI: &str = "x-forwarded-uri";

/// One request a year for each value of `source`, so a 429 shows that two requests share a counter.
fn once_by(source: &str) -> String {
    format!(
        "
domain: test
gate: {{descriptors: [[{{key: subject, from: {source}}}]]}}
descriptors: [{{key: subject, rate_limit: {{requests_per_unit: 1, unit: year}}}}]
"
    )
}

async fn ask(server: &Headgate, headers: &[(&str, &str)]) -> Reply {
    let request = calls::http().get(server.url("/v1/gate/test"));
    calls::send(headers.iter().fold(request, |request, &(name, value)| {
        request.header(name, value.as_bytes())
    }))
    .await
}

/// Each group's values of `header` share a counter, which no other group does.
async fn assert_groups(server: &Headgate, header: &str, groups: &[&[&str]]) {
    for group in groups {
        for (index, value) in group.iter().enumerate() {
            let reply = ask(server, &[(header, value)]).await;
            assert_eq!(
                reply.status,
                if index == 0 { 200 } else { 429 },
                "{header}: {value} in {group:?}"
            );
        }
    }
}

#[tokio::test]
async fn without_a_gate_section_it_counts_by_address() {
    let rules = "
domain: test
descriptors: [{key: remote_address, rate_limit: {algorithm: sliding_log, requests_per_unit: 2, unit: hour}}]
";
    let server = Headgate::with_rules(rules).start().await;
    for (status, verdict, remaining) in [
        (200, "allowed", 1),
        (200, "allowed", 0),
        (429, "refused", 0),
    ] {
        let reply = ask(&server, &[(FORWARDED_FOR, "192.0.2.1")]).await;
        assert_eq!(
            (reply.status, reply.header("x-headgate-verdict")),
            (status, verdict)
        );
        assert_eq!(
            (
                reply.number("x-ratelimit-limit"),
                reply.number("x-ratelimit-remaining")
            ),
            (2, remaining)
        );
        assert!(
            (3400..=3600).contains(&reply.number("x-ratelimit-reset")),
            "{reply:?}"
        );
        assert_eq!(
            reply.headers.get("retry-after"),
            reply
                .headers
                .get("x-ratelimit-reset")
                .filter(|_| status == 429)
        );
    }
    assert!(
        !server
            .client()
            .await
            .allows("test", &["remote_address=192.0.2.1"])
            .await
    );
    assert_eq!(
        ask(&server, &[(FORWARDED_FOR, "192.0.2.2")]).await.status,
        200
    );
}

#[tokio::test]
async fn another_spelling_of_an_address_gains_nothing() {
    let server = Headgate::with_rules(&once_by("client_ip")).start().await;
    let groups: [&[&str]; _] = [
        &[
            "192.0.2.1",
            "192.0.2.1:4711",
            "::ffff:192.0.2.1",
            "::FFFF:c000:201",
            "[::ffff:192.0.2.1]:80",
        ],
        &["192.0.2.2"],
        &[
            "2001:db8::1",
            "2001:DB8:0:0:0:0:0:1",
            "[2001:db8::1]",
            "[2001:db8::1]:443",
            "2001:db8::ffff:1:2:3",
        ],
        &["2001:db8:0:1::1"],
    ];
    assert_groups(&server, FORWARDED_FOR, &groups).await;
}

#[tokio::test]
async fn the_client_is_the_nearest_address_that_is_not_a_trusted_proxy() {
    let server = Headgate::with_rules(&once_by("client_ip"))
        .args(["--trusted-proxies", "127.0.0.0/8,10.0.0.0/8"]);
    let server = server.start().await;
    let forged = [
        "192.0.2.1",
        "198.51.100.1, 192.0.2.1",
        "10.0.0.1,192.0.2.1",
        "junk, 192.0.2.1",
        "192.0.2.1, 10.0.0.9",
    ];
    assert_groups(&server, FORWARDED_FOR, &[&forged, &["198.51.100.1"]]).await;

    let on_two_lines = [
        (FORWARDED_FOR, "198.51.100.2"),
        (FORWARDED_FOR, "192.0.2.1"),
    ];
    assert_eq!(ask(&server, &on_two_lines).await.status, 429);

    // What is not an address gives no fresh counter, and hides whatever was claimed before it.
    assert_groups(
        &server,
        FORWARDED_FOR,
        &[&["unknown", "other", "198.51.100.3, unknown", ""]],
    )
    .await;
}

#[tokio::test]
async fn an_untrusted_peer_is_counted_by_its_own_address() {
    let server = Headgate::with_rules(&once_by("client_ip"))
        .args(["--trusted-proxies", "10.0.0.0/8"])
        .start()
        .await;
    assert_groups(
        &server,
        FORWARDED_FOR,
        &[&["192.0.2.1", "192.0.2.2", "192.0.2.3, 10.0.0.1"]],
    )
    .await;
    let client = server.client().await;
    assert!(!client.allows("test", &["subject=127.0.0.1"]).await);
    assert!(client.allows("test", &["subject=192.0.2.1"]).await);
}

#[tokio::test]
async fn another_spelling_of_a_path_gains_nothing() {
    let server = Headgate::with_rules(&once_by("path")).start().await;
    let login = [
        "/login",
        "/login?next=/",
        "/login#top",
        "//login",
        "/./login",
        "/a/../login",
        "/../login",
        "/%6cogin",
        "/%6Cogin",
        "/a/%2e%2E/login",
        "%2flogin",
        "/login/",
        "/login;jsessionid=1",
        "/login%3Bx",
        "/;x/login",
        "/.;x/login",
        "http://example.test/login",
    ];
    assert_groups(
        &server,
        URI,
        &[
            &login,
            &["/logins"],
            &["/a/login"],
            &["/caf%C3%A9", "/caf%c3%a9", "/café"],
        ],
    )
    .await;
    assert_eq!(
        ask(&server, &[("x-original-uri", "/login")]).await.status,
        429
    );
    for ambiguous in [
        "/a%2f..%2flogin",
        "/files/..%2Fx",
        "/files/%2e%2e%2fx",
        "/files/..;/login",
    ] {
        assert_eq!(
            ask(&server, &[(URI, ambiguous)]).await.status,
            400,
            "{ambiguous}"
        );
    }
}

#[tokio::test]
async fn method_host_header_and_query_are_sources() {
    let cases: [(&str, &str, [&[&str]; 2]); _] = [
        (
            "method",
            "x-forwarded-method",
            [&["POST", "POST", "post"], &["PUT"]],
        ),
        ("method", "x-original-method", [&["POST", "POST"], &["PUT"]]),
        (
            "host",
            "x-forwarded-host",
            [&["a.test", "A.Test", "a.test:443", "a.test."], &["b.test"]],
        ),
        ("host", "host", [&["a.test", "a.test:8080"], &["b.test"]]),
        (
            "'header:X-Api-Key'",
            "x-api-key",
            [&["one", "one"], &["ONE"]],
        ),
        (
            "'query:key'",
            URI,
            [
                &["/?key=a+b", "/x?z=1&key=a%20b", "/?%6bey=a+b"],
                &["/?key=c"],
            ],
        ),
    ];
    for (source, header, groups) in cases {
        assert_groups(
            &Headgate::with_rules(&once_by(source)).start().await,
            header,
            &groups,
        )
        .await;
    }
}

#[tokio::test]
async fn headers_that_disagree_are_400() {
    let server = Headgate::with_rules(&once_by("path")).start().await;
    assert_eq!(
        ask(&server, &[(URI, "/decoy"), ("x-original-uri", "/login")])
            .await
            .status,
        400
    );
    assert_eq!(
        ask(&server, &[(URI, "/login"), ("x-original-uri", "/login")])
            .await
            .status,
        200
    );

    let server = Headgate::with_rules(&once_by("method")).start().await;
    assert_eq!(
        ask(
            &server,
            &[("x-forwarded-method", "GET"), ("x-original-method", "POST")]
        )
        .await
        .status,
        400
    );
}

#[tokio::test]
async fn a_missing_source_leaves_its_descriptor_out() {
    let server = Headgate::with_rules(&once_by("'header:x-api-key'"))
        .start()
        .await;
    for _ in 0..2 {
        let reply = ask(&server, &[]).await;
        assert!(
            reply.status == 200 && !reply.headers.contains_key("x-ratelimit-limit"),
            "{reply:?}"
        );
    }
}

#[tokio::test]
async fn anonymous_callers_fall_back_to_their_address() {
    let rules = "
domain: test
gate: {descriptors: [[{key: user, from: 'header:x-user-id', otherwise: {key: anonymous, from: client_ip}}]]}
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 1, unit: year}}
  - {key: anonymous, rate_limit: {requests_per_unit: 1, unit: year}}
";
    let server = Headgate::with_rules(rules).start().await;
    assert_groups(&server, "x-user-id", &[&["alice", "alice"], &["192.0.2.1"]]).await;
    assert_groups(
        &server,
        FORWARDED_FOR,
        &[&["192.0.2.1", "192.0.2.1"], &["192.0.2.2"]],
    )
    .await;
    assert_eq!(
        ask(
            &server,
            &[("x-user-id", "alice"), (FORWARDED_FOR, "192.0.2.3")]
        )
        .await
        .status,
        429
    );
    assert_eq!(
        ask(&server, &[("x-user-id", ""), (FORWARDED_FOR, "192.0.2.1")])
            .await
            .status,
        429
    );
}

#[tokio::test]
async fn deny_comes_before_a_throttle_and_a_dry_run_refuses_nobody() {
    let rules = "
domain: test
gate: {descriptors: [[{key: address, from: client_ip}], [{key: route, from: path}]]}
descriptors:
  - {key: address, rate_limit: {requests_per_unit: 3, unit: year}}
  - {key: route, value: /admin, deny: true}
  - {key: route, value: /search, shadow_mode: true, rate_limit: {requests_per_unit: 1, unit: year}}
";
    let server = Headgate::with_rules(rules).start().await;
    let steps = [
        ("/admin", 403),
        ("/search", 200),
        ("/search", 200),
        ("/", 200),
        ("/", 429),
        ("/admin", 403),
    ];
    for (step, (path, status)) in steps.into_iter().enumerate() {
        let reply = ask(&server, &[(URI, path)]).await;
        assert_eq!(reply.status, status, "step {step}");
        assert_eq!(
            reply.header("x-headgate-verdict") == "denied",
            status == 403
        );
        assert_eq!(reply.headers.contains_key("retry-after"), status == 429);
    }
    assert_eq!(
        server
            .metric("headgate_decisions_total", &[("verdict", "shadowed")])
            .await,
        1.0
    );
}

#[tokio::test]
async fn other_methods_may_ask_and_a_refusal_can_be_403() {
    let server = Headgate::with_rules(&once_by("client_ip")).start().await;
    assert_eq!(
        calls::send(
            calls::http()
                .post(server.url("/v1/gate/test"))
                .body("ignored")
        )
        .await
        .status,
        200
    );

    let reply =
        calls::send(calls::http().head(server.url("/v1/gate/test?refusal_status=403"))).await;
    assert_eq!(
        (reply.status, reply.header("x-headgate-verdict")),
        (403, "refused")
    );
    assert!(reply.number("retry-after") > 0);

    assert_eq!(
        server.get("/v1/gate/test?refusal_status=200").await.status,
        400
    );
}

#[tokio::test]
async fn an_unknown_domain_is_404_rather_than_an_open_gate() {
    let server = Headgate::with_rules(&once_by("client_ip")).start().await;
    let reply = server.get("/v1/gate/tset").await;
    assert!(
        reply.status == 404 && reply.body.contains("domain"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn every_method_is_served() {
    let server = Headgate::with_rules(&once_by("header:x-name"))
        .start()
        .await;
    for name in ["PROPFIND", "MKCALENDAR", "PURGE", "QUERY", "OPTIONS"] {
        for status in [200, 429] {
            let request = calls::http().request(name.parse().unwrap(), server.url("/v1/gate/test"));
            assert_eq!(
                calls::send(request.header("x-name", name)).await.status,
                status,
                "{name}"
            );
        }
    }
}

#[tokio::test]
async fn an_ipv4_client_inside_an_ipv6_address_counts_as_itself() {
    let server = Headgate::with_rules(&once_by("client_ip")).start().await;
    let groups: [&[&str]; _] = [
        &["64:ff9b::192.0.2.1", "192.0.2.1", "2002:c000:201::1"],
        &["64:ff9b::198.51.100.1", "::ffff:198.51.100.1"],
    ];
    assert_groups(&server, FORWARDED_FOR, &groups).await;
}

#[tokio::test]
async fn the_length_of_an_ipv6_clients_network_can_be_set() {
    let by_48: [&[&str]; _] = [
        &["2001:db8:0:1::1", "2001:db8:0:ffff::2"],
        &["2001:db8:1::1"],
    ];
    let by_128: [&[&str]; _] = [&["2001:db8::1", "2001:db8:0::1"], &["2001:db8::2"]];
    for (prefix, groups) in [(48, by_48), (128, by_128)] {
        let rules =
            once_by("client_ip").replace("gate: {", &format!("gate: {{ipv6_prefix: {prefix}, "));
        let server = Headgate::with_rules(&rules).start().await;
        assert_groups(&server, FORWARDED_FOR, &groups).await;
    }
}

#[tokio::test]
async fn a_rule_for_an_ipv6_address_or_a_narrow_network_applies() {
    let rules = r#"
domain: test
descriptors:
  - {key: remote_address, rate_limit: {requests_per_unit: 1, unit: year}}
  - {key: remote_address, cidr: "2001:db8::5", deny: true}
  - {key: remote_address, value: "2001:db8::6", rate_limit: {requests_per_unit: 6, unit: year}}
  - {key: remote_address, cidr: "2001:db8::700/120", rate_limit: {requests_per_unit: 7, unit: year}}
  - {key: remote_address, cidr: 198.51.100.0/24, deny: true}
"#;
    let server = Headgate::with_rules(rules).start().await;
    for address in ["2001:db8::5", "64:ff9b::198.51.100.1"] {
        assert_eq!(
            ask(&server, &[(FORWARDED_FOR, address)]).await.status,
            403,
            "{address}"
        );
    }
    for (address, expected) in [
        ("2001:db8::4", [1, 0]),
        ("2001:db8::6", [6, 5]),
        ("2001:db8::701", [7, 6]),
        ("2001:db8::702", [7, 5]),
    ] {
        let reply = ask(&server, &[(FORWARDED_FOR, address)]).await;
        let told = ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|name| reply.number(name));
        assert_eq!((reply.status, told), (200, expected), "{address}");
    }
}

#[tokio::test]
async fn a_request_whose_descriptors_come_out_the_same_is_charged_once() {
    let rules = r#"
domain: test
gate:
  descriptors:
    - [{key: remote_address, from: client_ip}]
    - [{key: user, from: "header:x-user-id", otherwise: {key: remote_address, from: client_ip}}]
descriptors:
  - {key: remote_address, rate_limit: {requests_per_unit: 2, unit: year}}
  - {key: user, rate_limit: {requests_per_unit: 100, unit: year}}
"#;
    let server = Headgate::with_rules(rules).start().await;
    for status in [200, 200, 429] {
        assert_eq!(ask(&server, &[]).await.status, status);
    }
}
