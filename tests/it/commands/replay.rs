//! `headgate replay`.

use std::io::Write;

use serde_json::{Value, json};

use crate::commands::check::{assert_ran, headgate, headgate_reading};
use crate::support::repository;

const RULES: &str = r#"
domain: web
gate:
  descriptors:
    - [{key: ip, from: client_ip}]
    - [{key: route, from: path}]
    - [{key: agent, from: "header:user-agent"}]
descriptors:
  - {key: ip, rate_limit: {algorithm: sliding_log, unit: minute, requests_per_unit: 20}}
  - {key: route, value: /search, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 7}}
  - {key: agent, value: scraper, deny: true}
  - {key: user, rate_limit: {unit: second, requests_per_unit: 2}}
"#;

/// Takes minutes and seconds past noon, an address, a path and a user agent.
type Format = fn(&str, &str, &str, &str) -> String;

fn nginx(time: &str, ip: &str, path: &str, agent: &str) -> String {
    format!(
        "{ip} - - [01/Mar/2025:13:{time} +0100] \"GET {path} HTTP/1.1\" 200 5 \"-\" \"{agent}\"\n"
    )
}

fn envoy(time: &str, ip: &str, path: &str, agent: &str) -> String {
    let request = format!("[2025-03-01T12:{time}.000Z] \"GET {path} HTTP/2\"");
    format!(
        "{request} 200 - 0 5 2 1 \"{ip}\" \"{agent}\" \"id\" \"example.com\" \"10.0.0.1:80\"\r\n"
    )
}

fn json_line(time: &str, ip: &str, path: &str, agent: &str) -> String {
    let descriptors = [
        format!("ip={ip}"),
        format!("route={path}"),
        format!("agent={agent}"),
    ];
    format!(
        "{}\n",
        json!({"time": format!("2025-03-01T12:{time}Z"), "descriptors": descriptors, "status": 200})
    )
}

/// Envoy Gateway, Istio as JSON and as text, Caddy, Traefik, Apache's vhost format, nginx with forwarded
/// addresses first, and AWS ALB.
const TEMPLATES: [&str; 8] = [
    r#"{":authority":"shop.example","downstream_remote_address":"CLIENT:4000","method":"GET","start_time":"2025-03-01T12:TIME.000Z","user-agent":"AGENT","x-envoy-origin-path":"/PATH?q=1","x-forwarded-for":"CLIENT"}"#,
    r#"{"authority":"shop.example","downstream_remote_address":"CLIENT:4000","method":"GET","path":"/PATH","start_time":"2025-03-01T12:TIME.000Z","user_agent":"AGENT","x_forwarded_for":null}"#,
    r#"[2025-03-01T12:TIME.000Z] "GET /PATH HTTP/1.1" 200 - via_upstream - "-" 0 5 1 1 "-" "AGENT" "id" "shop:80" "10.0.0.2:80" inbound|80|| 127.0.0.6:1 10.0.0.2:80 CLIENT:4000 - default"#,
    r#"{"ts":"2025-03-01T12:TIMEZ","logger":"http.log.access","request":{"remote_ip":"10.0.0.3","client_ip":"CLIENT","method":"GET","host":"shop.example","uri":"/PATH","headers":{"User-Agent":["AGENT"]}}}"#,
    r#"{"ClientHost":"CLIENT","RequestMethod":"GET","RequestPath":"/PATH","StartUTC":"2025-03-01T12:TIMEZ","request_User-Agent":"AGENT","time":"2025-03-01T12:30:00Z"}"#,
    r#"shop.example:443 CLIENT - ada [01/Mar/2025:12:TIME +0000] "GET /PATH HTTP/1.1" 304 - "-" "AGENT""#,
    r#"CLIENT, 10.0.0.2 - - [01/Mar/2025:12:TIME +0000] "GET /PATH HTTP/1.1" 200 5 "-" "AGENT""#,
    r#"https 2025-03-01T12:TIME.000000Z app/shop/0 CLIENT:4000 10.0.0.2:80 0.001 0.001 0.000 200 200 10 20 "GET https://shop.example:443/PATH HTTP/1.1" "AGENT" - -"#,
];

/// Ten minutes, in each of which one client calls 60 times, one 30, one searches 6 times and a scraper calls once.
fn generated(line: impl Fn(&str, &str, &str, &str) -> String) -> String {
    let clients = [
        (1, "/", "a"),
        (2, "/", "a"),
        (10, "/search", "a"),
        (60, "/", "scraper"),
    ];
    let mut log = String::new();
    for second in 0..600 {
        for (period, path, agent) in clients
            .into_iter()
            .filter(|(period, ..)| second % period == 0)
        {
            log += &line(
                &format!("{:02}:{:02}", second / 60, second % 60),
                &format!("192.0.2.{period}"),
                path,
                agent,
            );
        }
    }
    log
}

fn replay(log: &str, flags: &[&str]) -> (i32, String) {
    headgate(
        &[("r.yaml", RULES), ("log", log)],
        &[&["replay", "--rules", "r.yaml", "log"], flags].concat(),
    )
}

fn report(log: &str, flags: &[&str]) -> Value {
    let (code, output) = replay(log, &[flags, &["--json"]].concat());
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

#[test]
fn every_format_gives_the_known_answers() {
    let rule = |rule, line, [calls, refused, shadowed]: [u32; 3], top: &[(&str, u32)]| {
        let top: Vec<_> = top
            .iter()
            .map(|(client, calls)| json!({"descriptor": client, "calls": calls, "exact": true}))
            .collect();
        json!({
            "domain": "web", "rule": rule, "origin": format!("r.yaml:{line}"),
            "calls": calls, "refused": refused, "shadowed": shadowed, "clients": top.len(), "top_clients": top,
        })
    };
    let expected = json!({
        "calls": 970, "allowed": 407, "shadowed": 53, "refused": 500, "denied": 10, "unmatched": 0,
        "from": "2025-03-01T12:00:00Z", "to": "2025-03-01T12:09:59Z",
        "out_of_order": 0, "longest_step_back_ms": 0, "unreadable": 0, "first_unreadable": [], "evicted_counters": 0,
        "rules": [
            rule("ip", 9, [970, 500, 0], &[("ip=192.0.2.1", 400), ("ip=192.0.2.2", 100)]),
            rule("route=/search", 10, [60, 0, 53], &[("route=/search", 53)]),
            rule("agent=scraper", 11, [10, 10, 0], &[("agent=scraper", 10)]),
            rule("user", 12, [0, 0, 0], &[]),
        ],
    });
    for format in [nginx as Format, envoy, json_line] {
        assert_eq!(report(&generated(format), &[]), expected);
    }
    for template in TEMPLATES {
        let log = generated(|time, ip, path, agent| {
            let line = template.replace("TIME", time).replace("CLIENT", ip);
            line.replace("/PATH", path).replace("AGENT", agent) + "\n"
        });
        assert_eq!(
            report(&log, &["--trusted-proxies", "10.0.0.0/8"]),
            expected,
            "{template}"
        );
    }
}

#[test]
fn the_plain_report_lists_rules_and_clients() {
    let expected = "\
Calls: 970, from 2025-03-01T12:00:00Z to 2025-03-01T12:09:59Z
407 allowed, 500 refused, 10 denied, 53 shadowed, 0 unmatched

DOMAIN  RULE           CALLS  REFUSED  SHADOWED  CLIENTS  WHERE
web     ip             970    500      0         2        r.yaml:9
web     route=/search  60     0        53        1        r.yaml:10
web     agent=scraper  10     10       0         1        r.yaml:11
Rules that no call reached: 1 (--json lists them)

Most refused by web ip
       400  ip=192.0.2.1

Most shadowed by web route=/search
        53  route=/search

Most refused by web agent=scraper
        10  agent=scraper
";
    assert_eq!(
        replay(&generated(nginx), &["--top", "1"]),
        (0, expected.into())
    );
}

#[test]
fn a_dash_reads_standard_input() {
    let rules = repository("config/rules");
    let args = [
        "replay",
        "--domain",
        "web",
        "-",
        "--rules",
        rules.to_str().unwrap(),
    ];
    assert_ran(
        headgate_reading(&generated(envoy), &[], &args),
        0,
        &["500 refused"],
    );
    let both = headgate(&[], &["replay", "--rules", "-", "-"]);
    assert_ran(both, 2, &["only one of"]);
}

#[test]
fn json_lines_take_unix_times_costs_and_the_apis_descriptors() {
    let log = r#"
        {"time": 100.1, "domain": "web", "descriptors": ["user=a"], "cost": 2}
        {"time": 100.999999, "descriptors": [{"entries": [{"key": "user", "value": "a"}]}]}
        {"time": 101, "descriptors": [{"entries": [{"key": "user", "value": "a"}], "cost": 2}], "cost": 9}
        {"time": 101, "domain": "other", "descriptors": ["user=a"]}"#;
    assert_ran(
        replay(log, &[]),
        0,
        &["2 allowed, 1 refused, 0 denied, 0 shadowed, 1 unmatched"],
    );
}

#[test]
fn a_client_is_found_behind_trusted_proxies_and_by_its_network() {
    let log: String = (0..21)
        .map(|host| envoy("00:00", &format!("2001:db8::{host}, 10.0.0.7"), "/", "a"))
        .collect();
    assert_ran(replay(&log, &[]), 0, &["1  ip=10.0.0.7"]);
    assert_ran(
        replay(&log, &["--trusted-proxies", "10.0.0.0/8"]),
        0,
        &["1  ip=2001:db8::/64"],
    );
}

#[test]
fn a_line_that_is_too_late_to_reorder_runs_at_the_latest_time() {
    let log = [100, 130, 100, 130]
        .map(|time| format!("{}\n", json!({"time": time, "descriptors": ["user=a"]})));
    assert_ran(replay(&log.concat(), &[]), 0, &["4 allowed, 0 refused"]);
    assert_ran(
        replay(&log.concat(), &["--reorder=0s"]),
        0,
        &[
            "3 allowed, 1 refused",
            "Lines out of order: 1, by up to 30s",
            "put in order: 1, first line 3",
        ],
    );
    // One line that is far ahead waits for its turn, and holds up no other.
    let stray = log.concat().replacen("130", "99999", 1);
    assert_ran(replay(&stray, &[]), 0, &["4 allowed, 0 refused"]);
}

#[test]
fn unreadable_lines_are_counted_and_located() {
    let good = nginx("00:00", "192.0.2.1", "/", "a");
    let bad = [
        ("x".repeat(3 << 20), "longer than 1 MiB"),
        (
            "[2025-03-01T12:00:00Z] started".into(),
            "not in Envoy's default format",
        ),
        (good.trim().replace("Mar", "Mars"), "expected a time"),
        (
            r#"{"time": 1740830400000, "descriptors": ["user=a"]}"#.into(),
            "between 1970 and 2100",
        ),
        (
            r#"{"time": 1, "descriptors": []}"#.into(),
            "must not be empty",
        ),
        (
            r#"{"time": 1, "descriptors": ["\u001b[2J"]}"#.into(),
            r"`\x1b[2J` is not key=value",
        ),
        (r#"{"time": 1}"#.into(), "missing field `descriptors`"),
    ];
    let lines: String = bad.iter().map(|(line, _)| format!("{line}\n")).collect();
    let log = format!("\u{feff}{good}\n{lines}{}{good}", "noise\n".repeat(20));
    let report = report(&log, &[]);
    assert_eq!([&report["allowed"], &report["unreadable"]], [2, 27]);
    let located = report["first_unreadable"].as_array().unwrap();
    assert_eq!(located.len(), 10);
    for ((line, found), (_, cause)) in (3..).zip(located).zip(&bad) {
        assert!(
            found["line"] == line && found["cause"].as_str().unwrap().contains(cause),
            "{found}"
        );
    }
    assert_ran(
        replay(&log, &[]),
        0,
        &["Unreadable lines: 27\n  line 3: the line is longer"],
    );
}

#[test]
fn evictions_are_reported() {
    let log: String = (0..100)
        .map(|host| nginx("00:00", &format!("192.0.2.{host}"), "/", "a"))
        .collect();
    assert_ran(
        replay(&log, &["--max-counters", "10"]),
        0,
        &["raise --max-counters"],
    );
}

#[test]
fn what_cannot_be_replayed_is_named() {
    let log = generated(nginx);
    let example = repository("config/rules");
    let run = |flags: &[&str]| {
        headgate(
            &[("log", &log)],
            &[
                &["replay", "log", "--rules", example.to_str().unwrap()],
                flags,
            ]
            .concat(),
        )
    };
    assert_ran(run(&[]), 2, &["give --domain"]);
    assert_ran(run(&["--domain", "wbe"]), 2, &["no domain \"wbe\""]);
    assert_ran(
        run(&["--domain", "shop"]),
        0,
        &["the header x-user-id, which the log lacks"],
    );
    assert_ran(replay("noise\n", &[]), 2, &["no line is readable; line 1"]);
    assert_ran(replay("", &[]), 0, &["The log is empty."]);
    assert_ran(
        headgate(
            &[("r.yaml", RULES)],
            &["replay", "--rules", "r.yaml", "absent"],
        ),
        2,
        &["cannot replay absent"],
    );
    assert_ran(
        headgate(
            &[("r.yaml", "descriptors: []")],
            &["replay", "--rules", "r.yaml", "-"],
        ),
        1,
        &["r.yaml:1"],
    );

    let mut compressed = tempfile::NamedTempFile::new().unwrap();
    compressed.write_all(b"\x1f\x8b\x08\0").unwrap();
    let ran = headgate(
        &[("r.yaml", RULES)],
        &[
            "replay",
            "--rules",
            "r.yaml",
            compressed.path().to_str().unwrap(),
        ],
    );
    assert_ran(ran, 2, &["zcat"]);
}

/// Replays `log` under other rules than the usual ones.
fn replay_under(rules: &str, log: &str, flags: &[&str]) -> (i32, String) {
    let args = [&["replay", "--rules", "r.yaml", "log"], flags].concat();
    headgate(
        &[("r.yaml", rules), ("old.yaml", RULES), ("log", log)],
        &args,
    )
}

/// Rules without a `gate`, which refuse every call that has `key`.
fn refusing(key: &str) -> String {
    format!(
        "{{domain: d, descriptors: [{{key: {key}, rate_limit: {{requests_per_unit: 0, unit: day}}}}]}}"
    )
}

const COMMON: &str = "192.0.2.1 - - [01/Mar/2025:12:00:00 +0000] \"GET / HTTP/1.1\" 200 5\n";

#[test]
fn the_common_format_gives_the_client_and_lacks_the_user_agent() {
    let (code, output) = replay_under(&refusing("remote_address"), COMMON, &[]);
    assert!(!output.contains("warning"), "{output}");
    assert_ran(
        (code, output),
        0,
        &["1 refused", "1  remote_address=192.0.2.1"],
    );
    assert_ran(
        replay(COMMON, &[]),
        0,
        &["the header user-agent, which the log lacks"],
    );
}

#[test]
fn a_client_that_looks_like_a_proxy_is_pointed_out() {
    let rules = refusing("remote_address");
    let through = |proxy| COMMON.replace("192.0.2.1", &format!("192.0.2.1, {proxy}"));
    for (log, proxy) in [
        (COMMON.repeat(9) + &through("10.0.0.2"), "10.0.0.2"),
        (through("198.51.100.9"), "198.51.100.9"),
    ] {
        let warning =
            format!("such as {proxy}. If that is your proxy, add it to --trusted-proxies");
        assert_ran(replay_under(&rules, &log, &[]), 0, &[&warning]);
    }
    let (_, output) = replay_under(&rules, &(COMMON.repeat(9) + &through("198.51.100.9")), &[]);
    assert!(!output.contains("warning"), "{output}");
}

#[test]
fn a_cost_may_be_a_decimal_or_text_but_must_be_whole() {
    let log = |cost| format!(r#"{{"time": 1, "descriptors": ["user=a"], "cost": {cost}}}"#);
    for (cost, verdict) in [
        ("2.0", "allowed"),
        ("\"2\"", "allowed"),
        ("3.0", "refused"),
        ("\"3\"", "refused"),
    ] {
        assert_eq!(report(&log(cost), &[])[verdict], 1, "{cost}");
    }
    for cost in ["1.5", "-1", "\"1,000\"", "true", "4294967296"] {
        assert_ran(
            replay(&log(cost), &[]),
            2,
            &["`cost` must be a whole number"],
        );
    }
}

#[test]
fn any_json_log_is_read_once_its_fields_are_named() {
    let line = |user: &str, tokens: u32| {
        let line = json!({"at": 1_740_830_400_000_u64, "auth": {"user": user}, "peer": "192.0.2.1", "tokens": tokens});
        format!("{line}\n")
    };
    let log = [
        line("ada", 2),
        line("bob", 1),
        line("ada", 1),
        line("bob", 1),
    ]
    .concat();
    assert_ran(replay(&log, &[]), 2, &["name its fields with --field"]);

    let flags = [
        "--field=time=at",
        "--field=cost=tokens",
        "--descriptor=user=auth.user",
    ];
    let parts = [
        "from 2025-03-01T12:00:00Z",
        "3 allowed, 1 refused",
        "1  user=ada",
    ];
    assert_ran(replay(&log, &flags), 0, &parts);

    let flags = [
        "--field=time=at",
        "--field=client_ip=peer",
        "--field=header:User-Agent=auth.user",
    ];
    let ran = replay(&log.replace("bob", "scraper"), &flags);
    assert_ran(ran, 0, &["2 allowed, 0 refused, 2 denied"]);
}

#[test]
fn a_named_field_that_does_nothing_is_reported() {
    let log = r#"{"time": 1, "tenant": "acme"}"#;
    for (log, flag, message) in [
        (
            log,
            "--descriptor=user=tenant_id",
            "`tenant_id`, which is missing in 1 of 1 lines",
        ),
        (
            log,
            "--field=header:x-tenant=tenant",
            "the gate does not read the header x-tenant",
        ),
        (
            COMMON,
            "--field=time=at",
            "did nothing for the lines that are not JSON",
        ),
    ] {
        assert_ran(replay(log, &[flag]), 0, &[message]);
    }
    assert_ran(
        replay(log, &["--field=time=at"]),
        2,
        &["missing field `at`"],
    );
    assert_ran(
        replay(log, &["--field=cost=tokens"]),
        2,
        &["missing field `tokens`"],
    );
    assert_ran(
        replay(log, &["--field=user=tenant"]),
        2,
        &["use --descriptor user=tenant"],
    );
}

#[test]
fn unmatched_calls_are_counted_by_cause() {
    let call = |domain, descriptor| {
        format!(
            "{}\n",
            json!({"time": 1, "domain": domain, "descriptors": [descriptor]})
        )
    };
    let log = [
        call("web", "user=a"),
        call("wbe", "user=a").repeat(2),
        call("web", "User=a").repeat(3),
        call("web", "User=b"),
        call("web", "user=a,plan=free"),
    ]
    .concat();
    let report = report(&log, &[]);
    assert_eq!(report["unmatched"], 7);
    let causes = report["unmatched_causes"].as_array().unwrap();
    let expected = [(4, 4, "letter case"), (2, 2, "`web`"), (1, 8, "plan")];
    assert_eq!(causes.len(), expected.len());
    for (cause, (calls, line, example)) in causes.iter().zip(expected) {
        assert_eq!([&cause["calls"], &cause["first_line"]], [calls, line]);
        assert!(
            cause["example"].as_str().unwrap().contains(example),
            "{cause}"
        );
    }
    let parts = [
        "4  No rule of `web` takes the `User` entry",
        "2  The rules have no domain `wbe`",
        "Fix: ",
    ];
    assert_ran(replay(&log, &[]), 0, &parts);
}

#[test]
fn endless_causes_are_summed_up() {
    let log: String = (0..500)
        .map(|key| {
            format!(
                "{}\n",
                json!({"time": 1, "descriptors": [format!("k{key}=a")]})
            )
        })
        .collect();
    assert_ran(
        replay(&log, &[]),
        0,
        &["500 unmatched", "490  Other causes."],
    );
}

#[test]
fn a_missing_gate_or_client_is_named_as_the_cause() {
    let parts = [
        "warning: the domain has no `gate`, so only `remote_address` is tried, and never `PATH`",
        "1  The domain `d` has no `gate`",
        "Fix: Add a `gate` section",
    ];
    assert_ran(replay_under(&refusing("PATH"), COMMON, &[]), 0, &parts);

    let log = envoy("00:00", "-", "/", "a") + &envoy("00:00", "192.0.2.1", "/", "a");
    let parts = [
        "1  The line lacks the client's address",
        "missing in 1 of 2 requests",
    ];
    assert_ran(
        replay_under(&refusing("remote_address"), &log, &[]),
        0,
        &parts,
    );
}

#[test]
fn against_shows_who_is_newly_refused_and_newly_allowed() {
    // Addresses get 30 calls a minute where they had 20, and the limit on searches leaves shadow mode.
    let new = RULES
        .replace("unit: 20", "unit: 30")
        .replace("shadow_mode: true, ", "");
    let log = generated(nginx);
    let expected = "
Against old.yaml, which refused or denied 510
Newly refused: 53 (clients: 1)
        53  route=/search  (by web route=/search)
Newly allowed: 200 (clients: 2)
";
    let parts = [
        expected,
        "100  ip=192.0.2.1  (was refused by web ip)",
        "100  ip=192.0.2.2  (was",
    ];
    assert_ran(
        replay_under(&new, &log, &["--against", "old.yaml"]),
        0,
        &parts,
    );

    let unchanged = json!({"calls": 0, "clients": 0, "top_clients": []});
    assert_eq!(
        report(&log, &["--against", "r.yaml"])["against"],
        json!({"rules": "r.yaml", "refused": 510, "newly_refused": unchanged, "newly_allowed": unchanged})
    );
}

#[test]
fn against_says_when_the_old_rules_cannot_be_compared() {
    let ran = replay_under(
        &refusing("remote_address"),
        COMMON,
        &["--against", "old.yaml"],
    );
    assert_ran(
        ran,
        0,
        &[
            "Newly refused: 1",
            "with the old rules, there is no domain \"d\"",
        ],
    );
    assert_ran(replay(COMMON, &["--against", "log"]), 1, &["log:1"]);
}
