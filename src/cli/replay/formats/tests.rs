use http::header::USER_AGENT;

use super::*;
use crate::cli::replay::fields;

const NOON: Micros = 1_740_830_400_000_000;
const ENVOY: &str = r#"[2025-03-01T12:00:00.250Z] "POST /a?b=1 HTTP/2" 204 - 154 0 226 100 "192.0.2.1, 10.0.0.7" "say "hi"" "id-1" "shop.example" "10.0.2.1:80""#;
const ISTIO: &str = r#"[2025-03-01T12:00:00.250Z] "GET /a HTTP/1.1" 418 - via_upstream - "-" 0 135 4 4 "192.0.2.1" "curl/8" "id-1" "httpbin:8000" "10.0.2.1:80" inbound|8000|| 127.0.0.6:1 10.0.2.1:80 10.0.2.3:2 - default"#;
const OLD_ISTIO: &str = r#"[2025-03-01T12:00:00.250Z] "GET /a" HTTP/1.1" 503 UF "-" "no route" 0 135 4 - "-" "curl/8" "id-1" "httpbin:8000" "-" - - 10.0.2.1:80 192.0.2.1:2 -"#;
const TRAEFIK_TEXT: &str = r#"10.0.0.7 - - [01/Mar/2025:12:00:00 +0000] "GET /a HTTP/1.1" 200 5 "-" "curl/8" 7 "192.0.2.9" "http://10.0.2.1:80" 1ms"#;
const NGINX: &str = r#"10.0.0.7 - a [b] [01/Mar/2025:13:00:00 +0100] "GET /a\x22b HTTP/1.1" 200 5 "-" "caf\xC3\xA9 \ \x" "192.0.2.1""#;
const APACHE: &str = r#"shop.example:443 192.0.2.1 - "" [01/Mar/2025:12:00:00 +0000] "GET /a\"b HTTP/1.1" 304 - "-" "say \"hi\" \\""#;
const ALB: &str = r#"h2 2025-03-01T12:00:00.000250Z app/shop/0 2001:db8::1:4000 - -1 -1 -1 503 - 10 20 "GET https://shop.example:443/a?b=1 HTTP/2.0" "curl/8" - - - "Root=1-0-0" "-""#;
const ENVOY_GATEWAY: &str = r#"{":authority":"shop.example","downstream_remote_address":"[2001:db8::1]:4000","method":"GET","start_time":"2025-03-01T12:00:00.250Z","user-agent":"curl/8","x-envoy-origin-path":"/a","x-forwarded-for":null}"#;
const ISTIO_JSON: &str = r#"{"authority":"shop.example","downstream_remote_address":"192.0.2.1:0","method":"GET","path":"/a","start_time":"2025-03-01T12:00:00.250Z","user_agent":"curl/8","x_forwarded_for":"192.0.2.1,198.51.100.9"}"#;
const CADDY: &str = r#"{"ts":1740830400.25,"logger":"http.log.access.log0","request":{"remote_ip":"198.51.100.9","client_ip":"192.0.2.1","method":"GET","host":"shop.example","uri":"/a","headers":{"User-Agent":["curl/8","other"]}}}"#;
const TRAEFIK: &str = r#"{"ClientAddr":"198.51.100.9:1","ClientHost":"192.0.2.1, 10.0.0.7","RequestHost":"shop.example","RequestMethod":"GET","RequestPath":"/a","StartUTC":"2025-03-01T12:00:00.250000001Z","request_User-Agent":"curl/8","time":"2025-03-01T13:00:09+01:00"}"#;
const CALL: &str = r#"{"time":1740830400,"domain":"d","cost":"2","descriptors":["a=1,b=\\x41",{"entries":[{"key":"a","value":"1"}],"cost":1.0,"limit":{"requests_per_unit":5,"unit":"day","unit_multiplier":2}}]}"#;
pub const SAMPLES: [&str; 12] = [
    ENVOY,
    ISTIO,
    OLD_ISTIO,
    TRAEFIK_TEXT,
    NGINX,
    APACHE,
    ALB,
    ENVOY_GATEWAY,
    ISTIO_JSON,
    CADDY,
    TRAEFIK,
    CALL,
];

fn parser(named: &[&str]) -> Parser {
    let named = named.iter().map(|text| fields::field(text).unwrap());
    Parser {
        fields: NamedFields::new(named.collect(), Vec::new()),
        headers: vec![USER_AGENT],
        trusted_proxies: Vec::new(),
    }
}

fn describe(line: &str, trusted: &str) -> String {
    let record = parser(&[]).parse(line.as_bytes()).unwrap();
    let request = record.request.unwrap();
    let request = request.for_gate(&[trusted.parse().unwrap()]);
    let agent = request
        .headers
        .get(USER_AGENT)
        .map(|agent| agent.as_bytes());
    let parts = [request.method, request.uri, request.host, agent]
        .map(|part| str::from_utf8(part.unwrap_or(b"none")).unwrap());
    let client = request
        .client
        .map_or("none".into(), |client| client.to_string());
    format!("{}|{client}|{}", record.time - NOON, parts.join("|"))
}

fn error(line: &str) -> String {
    format!(
        "{:#}",
        parser(&[]).parse(line.as_bytes()).err().expect(line)
    )
}

#[test]
fn each_format_gives_the_time_the_client_and_the_request() {
    for (line, expected) in [
        (
            ENVOY,
            r#"250000|192.0.2.1|POST|/a?b=1|shop.example|say "hi""#,
        ),
        (ISTIO, "250000|192.0.2.1|GET|/a|httpbin:8000|curl/8"),
        (OLD_ISTIO, r#"250000|192.0.2.1|GET|/a"|httpbin:8000|curl/8"#),
        (TRAEFIK_TEXT, "0|10.0.0.7|GET|/a|none|curl/8"),
        (NGINX, r#"0|192.0.2.1|GET|/a"b|none|café \ \x"#),
        (
            APACHE,
            r#"0|192.0.2.1|GET|/a"b|shop.example:443|say "hi" \"#,
        ),
        (
            ALB,
            "250|2001:db8::1|GET|https://shop.example:443/a?b=1|shop.example:443|curl/8",
        ),
        (
            ENVOY_GATEWAY,
            "250000|2001:db8::1|GET|/a|shop.example|curl/8",
        ),
        (ISTIO_JSON, "250000|192.0.2.1|GET|/a|shop.example|curl/8"),
        (CADDY, "250000|192.0.2.1|GET|/a|shop.example|curl/8"),
        (TRAEFIK, "250000|192.0.2.1|GET|/a|shop.example|curl/8"),
    ] {
        for prefix in [
            "",
            "2025-03-01T12:00:09.1Z stdout F ",
            "2025-03-01T13:00:09.1+01:00 stderr F ",
            "[pod/a/b] 2025-03-01T12:00:09Z ",
        ] {
            assert_eq!(describe(&format!("{prefix}{line}"), "10.0.0.0/8"), expected);
        }
    }
    for line in [ENVOY, NGINX, TRAEFIK] {
        assert!(
            describe(line, "127.0.0.0/8").contains("|10.0.0.7|"),
            "{line}"
        );
    }
}

#[test]
fn a_common_line_may_start_with_a_host_and_several_addresses() {
    for (start, client, host) in [
        ("192.0.2.1", "192.0.2.1", "none"),
        ("192.0.2.1, 10.0.0.2", "192.0.2.1", "none"),
        ("192.0.2.1,10.0.0.2 10.0.0.3", "192.0.2.1", "none"),
        ("\"192.0.2.1, 10.0.0.2\"", "192.0.2.1", "none"),
        ("unknown, 192.0.2.1", "192.0.2.1", "none"),
        ("198.51.100.9, 192.0.2.1", "192.0.2.1", "none"),
        ("- 192.0.2.1", "192.0.2.1", "none"),
        (
            "shop.example 192.0.2.1, 10.0.0.2",
            "192.0.2.1",
            "shop.example",
        ),
        ("198.51.100.9:80 10.0.0.2", "10.0.0.2", "198.51.100.9:80"),
        (
            "[2001:db8::2]:80 fe80::1%eth0",
            "fe80::1",
            "[2001:db8::2]:80",
        ),
        ("client.example", "none", "none"),
        ("-", "none", "none"),
    ] {
        let line = format!(r#"{start} - ada [01/Mar/2025:12:00:00 +0000] "GET / HTTP/1.1" 200 5"#);
        assert_eq!(
            describe(&line, "10.0.0.0/8"),
            format!("0|{client}|GET|/|{host}|none"),
            "{start}"
        );
    }
}

#[test]
fn a_line_cut_before_the_end_of_its_user_agent_is_unreadable() {
    for (line, agent) in [
        (ENVOY, "say"),
        (ISTIO, "curl"),
        (NGINX, "caf"),
        (ALB, "curl"),
    ] {
        for cut in (0..line.find(agent).unwrap() + agent.len()).map(|end| &line[..end]) {
            // Up to its size, a combined line is a whole line of the common format.
            let is_common = line == NGINX && cut.trim_end().ends_with(" 200 5");
            assert_eq!(
                parser(&[]).parse(cut.as_bytes()).is_ok(),
                is_common,
                "{cut}"
            );
        }
    }
}

#[test]
fn what_a_proxy_logs_besides_requests_is_not_a_call() {
    assert!(error(&ISTIO.replace("GET /a HTTP/1.1", "- - -")).contains("TCP"));
    assert!(error(&ISTIO_JSON.replace("\"GET\"", "null")).contains("TCP"));
    assert!(error(&CADDY.replace("log.access", "log.error")).contains("not from its access log"));
    for broken in ["", "-", "HELP", r"\x16\x03\x01 \x02"] {
        let line = TRAEFIK_TEXT.replace("GET /a HTTP/1.1", broken);
        assert!(error(&line).contains("a broken request"), "{line}");
    }
    assert!(error(&ALB.replace("\"GET ", "\"- ")).contains("a broken request"));
}

#[test]
fn an_envoy_line_with_more_quoted_fields_is_not_guessed_at() {
    for line in [
        format!("{ENVOY} \"tenant\""),
        ENVOY.replace("192.0.2.1,", "198.51.100.9\" \"x,"),
        ENVOY.replace("say", "\" \""),
    ] {
        assert_eq!(error(&line), "not in Envoy's default format");
    }
}

#[test]
fn several_forwarded_headers_make_one_list() {
    let headers = r#""X-Forwarded-For":["198.51.100.1","192.0.2.7, 10.0.0.8"],"User-Agent""#;
    let line = CADDY
        .replace("192.0.2.1", "10.0.0.7")
        .replace("\"User-Agent\"", headers);
    assert!(describe(&line, "10.0.0.0/8").contains("|192.0.2.7|"));
}

#[test]
fn a_redacted_header_is_absent() {
    assert!(describe(&CADDY.replace("curl/8", "REDACTED"), "::1/128").ends_with("|none"));
}

#[test]
fn a_named_time_takes_the_usual_spellings() {
    let time = |written: &str| {
        let line = format!(r#"{{"log": {{"at.utc": {written}}}}}"#);
        let parsed = parser(&["time=log.at.utc"]).parse(line.as_bytes());
        parsed
            .map(|record| record.time)
            .map_err(|error| error.to_string())
    };
    for written in [
        "1740830400",
        "\"1740830400.000\"",
        "1740830400000",
        "1740830400000000",
        "1740830400000000000",
        "\"2025-03-01 13:00:00+0100\"",
        "\"01/Mar/2025:12:00:00 +0000\"",
    ] {
        assert_eq!(time(written), Ok(NOON), "{written}");
    }
    for written in [
        "\"2025-03-01 12:00:00\"",
        "\"NaN\"",
        "\"inf\"",
        "-1",
        "true",
    ] {
        assert_eq!(
            time(written),
            Err("`log.at.utc` is not a time".into()),
            "{written}"
        );
    }
}
