use serde_json::json;

use super::*;
use crate::policy::FailurePolicy;

fn limit(fields: &str) -> String {
    file(&[format!("key: a, rate_limit: {{{fields}}}")])
}

#[test]
fn an_error_gives_file_line_snippet_and_fix() {
    let text = "domain: d\ndescriptors:\n  - key: é\n    rate_limit: {name: é, request_per_unit: 4, unit: day}\n";
    let expected = "\
error: `request_per_unit` is not a field of a limit
  --> r.yaml:4
   |     rate_limit: {name: é, request_per_unit: 4, unit: day}
   |                           ^
   = did you mean `requests_per_unit`?";
    assert_eq!(rejection(text), expected);
    assert_eq!(
        rejection(&format!("\u{feff}{}", text.replace('\n', "\r\n"))),
        expected
    );
}

#[test]
fn bad_limits_name_their_cause() {
    for (fields, cause) in [
        ("", "a limit needs `unit`"),
        ("unit: hours", "did you mean `hour`?"),
        ("unit: unknown", "use one of: second, minute"),
        ("unit: day, requests_per_unit: '5'", "remove the quotes"),
        (
            "unit: day, requests_per_unit: -1",
            "a whole number from 0 to 1000000000000, not the number -1",
        ),
        (
            "unit: day, requests_per_unit: 1000000000001",
            "not the number 1000000000001",
        ),
        (
            "unit: day, requests_per_unit: 4294967296, algorithm: token_bucket",
            "may be at most 4294967295",
        ),
        (
            "unit: day, requests_per_unit: 1e+06",
            "not the number 1e+06",
        ),
        (
            "unit: day, unlimited: true",
            "an unlimited rule cannot have `unit`",
        ),
        (
            "unlimited: true, burst: 3",
            "an unlimited rule cannot have `burst`",
        ),
        (
            "unit: day, algorithm: token-bucket",
            "did you mean `token_bucket`?",
        ),
        ("unit: day, charge: never", "use one of: always, if_allowed"),
        (
            "unit: day, requests_per_unit: 1, burst: 3",
            "only a token bucket has `burst`",
        ),
        (
            "unit: day, requests_per_unit: 0, algorithm: token_bucket, burst: 3",
            "never refills",
        ),
        (
            "unit: day, requests_per_unit: 100001, algorithm: sliding_log",
            "at most 100000",
        ),
        ("unit: year, unit_multiplier: 51", "longer than 50 years"),
        (
            "unit: year, unit_multiplier: 4294967295",
            "longer than 50 years",
        ),
        ("unit: day, unit_multiplier: 0", "from 1 to"),
        ("unit: day, hits_multiplier: 0", "from 1 to"),
        (
            "unit: day, calendar: Europe/Pari",
            "did you mean `Europe/Paris`?",
        ),
        (
            "unit: hour, calendar: UTC",
            "`calendar` needs a fixed window",
        ),
        (
            "unit: day, unit_multiplier: 2, calendar: UTC",
            "`calendar` needs a fixed window",
        ),
        (
            "unit: day, algorithm: sliding_window, calendar: UTC",
            "`calendar` needs a fixed window",
        ),
        (
            "unit: day, name: x, replaces: [{name: x}]",
            "`x` replaces itself",
        ),
        ("unit: day, replaces: [{name: ''}]", "needs `name`"),
        ("unit: day, replaces: [x]", "must be a mapping"),
    ] {
        let message = rejection(&limit(fields));
        assert_has(&message, cause);
        assert_has(&message, "r.yaml:3");
        assert_eq!(message.matches("error:").count(), 1, "{message}");
    }
}

#[test]
fn bad_rules_name_their_cause() {
    for (rule, cause) in [
        ("value: x", "a rule needs `key`"),
        ("key: a, value: 1.10", "put it in quotes: \"1.10\""),
        ("key: a, value: [x]", "must be text, not a list"),
        ("key: a, value: *", "in quotes"),
        ("key: a, deny: 'true'", "remove the quotes"),
        ("key: a, 12: x", "`12` is not a field"),
        ("key: a, value: x, regex: x", "both `value` and `regex`"),
        ("key: a, cidr: 10.0.0.0/33", "is not a network"),
        ("key: a, cidr: ''", "is not a network"),
        ("key: a, regex: 'a)|(b'", "unopened group"),
        ("key: a, share_threshold: true", "`share_threshold` needs"),
        ("key: a, metadata: x", "must be a mapping"),
        ("key: a, metadata: {x: !!binary /w==}", "not UTF-8"),
        ("key: a, descriptors: {key: b}", "must be a list"),
        ("key: a, rate_limit: [{unit: day}]", "use `rate_limits`"),
        (
            "key: a, rate_limit: {unit: day}, rate_limits: [{unit: hour}]",
            "both `rate_limit` and `rate_limits`",
        ),
        (
            "key: a, rate_limits: [{unlimited: true}]",
            "cannot hold `unlimited`",
        ),
        (
            "key: a, rate_limits: [{unit: hour}, {unit: minute, unit_multiplier: 60}]",
            "would share a counter",
        ),
        ("key: a, <<: x", "`<<` takes a mapping"),
        (
            "key: a, descriptors: &all [{key: b, descriptors: *all}]",
            "inside its own anchor",
        ),
    ] {
        let message = rejection(&file(&[rule]));
        assert_has(&message, cause);
        assert_has(&message, "r.yaml:3");
    }
}

#[test]
fn bad_files_name_their_cause() {
    for (text, cause) in [
        ("", "this file is empty"),
        ("# nothing\n---\n", "this file is empty"),
        ("descriptors: []", "needs `domain`"),
        ("- domain: d", "must be a mapping, not a list"),
        ("domain: d\ndescriptors:\n\t- key: a\n", "spaces, not tabs"),
        ("domain: {{ .Values.domain }}", "render it first"),
        ("apiVersion: v1", "this manifest"),
        ("domain: d\non_store_failure: alow", "did you mean `allow`?"),
        (
            "domain: d\ngate: {descriptors: [{key: a, from: path}]}",
            "a list of one or more entries",
        ),
        (
            "domain: d\ngate: {descriptors: [[{key: a, from: clientip}]]}",
            "did you mean `client_ip`?",
        ),
        (
            "domain: d\ngate: {descriptors: [[{key: a, from: 'header:a b'}]]}",
            "not a header name",
        ),
        (
            "domain: d\ngate: {descriptors: [[{key: a}]]}",
            "needs `from`",
        ),
    ] {
        assert_has(&rejection(text), cause);
    }
    let latin1 = RuleSet::load(
        &[document("r.yaml", b"domain: d\n# caf\xe9\n")],
        None,
        Default::default(),
    );
    assert_has(
        &latin1.unwrap_err().to_string(),
        "this is not UTF-8\n  --> r.yaml:2",
    );
}

#[test]
fn a_repeated_rule_points_at_both_lines() {
    let message = rejection(&file(&["key: a, value: x", "key: b", "key: a, value: x"]));
    assert_has(&message, "--> r.yaml:5");
    assert_has(&message, "--> r.yaml:3");
}

#[test]
fn what_is_ignored_or_never_matches_earns_one_warning() {
    let cases: &[(&[&str], &str)] = &[
        (
            &["key: a, unit: day"],
            "r.yaml:3: `unit` is ignored, because it is not a field of a rule",
        ),
        (
            &["key: a, key: b"],
            "`key` is ignored, because it is set again",
        ),
        (
            &["key: a, rate_limit: {unit: day}"],
            "`requests_per_unit` is missing",
        ),
        (
            &["key: a, rate_limit: {unlimited: true, requests_per_unit: 5}"],
            "the rule is unlimited",
        ),
        (
            &["key: a, deny: true, rate_limit: {unlimited: true}"],
            "because of `deny`",
        ),
        (&["key: a, cidr: 10.1.2.3/8"], "all of 10.0.0.0/8"),
        (
            &["key: a, shadow_mode: true, descriptors: [{key: b}]"],
            "children inherit nothing",
        ),
        (&["key: a*"], "a `*` in a key"),
        (
            &["key: a, rate_limit: {unlimited: true, replaces: [{name: x}]}"],
            "no limit of the domain has that name",
        ),
        (
            &["key: a, rate_limit: {unit: day, requests_per_unit: 2, hits_multiplier: 3}"],
            "refuses every call",
        ),
        (
            &["key: a, value: x*", "key: a, value: xy*z"],
            "r.yaml:4: `a=xy*z` can never match, because `a=x*`",
        ),
        (
            &["key: a, value: '*é'", "key: a, value: x*yé"],
            "`a=x*yé` can never match",
        ),
        (
            &["key: a, value: '*'", "key: a, regex: x"],
            "`a=x` can never match",
        ),
        (
            &["key: a", "key: a, value: '*'"],
            "r.yaml:3: `a` can never match",
        ),
    ];
    for (rules, warning) in cases {
        let loaded = load(&file(rules));
        assert_has(&warnings(&loaded), warning);
        assert_eq!(loaded.warnings.len(), 1, "{rules:?}");
    }
    assert_has(
        &warnings(&load(
            "domain: d\ngate: {descriptors: [[{key: a, from: path}]]}",
        )),
        "no top-level rule",
    );
    let reachable = [
        "key: a, value: xy*",
        "key: a, value: x*z",
        "key: a, value: x*",
        "key: b, value: xy*",
        "key: a",
    ];
    assert_eq!(warnings(&load(&file(&reachable))), "");
}

#[test]
fn scalars_read_as_in_the_reference() {
    for (typed, rate) in [
        ("010", 8),
        ("1_000", 1000),
        ("0x20", 32),
        ("+7", 7),
        ("0b11", 3),
        ("0", 0),
        ("~", 0),
    ] {
        let rules = load(&limit(&format!("unit: DAY, requests_per_unit: {typed}"))).rules;
        assert_eq!(rules.rules()[0].limits()[0].limit.rate, rate, "{typed}");
    }
    for typed in [
        "007",
        "yes",
        "0x1F",
        "1.2.3",
        "12:30",
        "2031-04-05",
        "+inf",
        "ключ",
    ] {
        let rules = load(&file(&[format!("key: a, value: {typed}")])).rules;
        assert_eq!(rules.rules()[0].selector, Selector::Exact(typed.into()));
    }
    let rules = load(&file(&[
        "key: a, value: '', shadow_mode: y, metadata: {1: on, b: '1', c: [.5, ~, 010]}",
    ]))
    .rules;
    let rule = &rules.rules()[0];
    assert_eq!((&rule.selector, rule.shadow_mode), (&Selector::Any, true));
    assert_eq!(
        json!(rule.metadata),
        json!({"1": true, "b": "1", "c": [0.5, null, 8]})
    );
    let rules = load(&limit("unlimited: true, unit: unknown")).rules;
    assert_eq!(rules.rules()[0].flags(), ["unlimited"]);
}

#[test]
fn written_keys_win_over_merged_ones_and_the_last_over_the_first() {
    let loaded = load(&file(&[
        "key: a, rate_limit: &five {unit: hour, requests_per_unit: 4, requests_per_unit: 5}",
        "key: b, rate_limit: {requests_per_unit: 9, <<: *five}",
        "key: c, rate_limit: {<<: [{unit: day}, *five]}",
    ]));
    let limits: Vec<_> = loaded
        .rules
        .rules()
        .iter()
        .map(|rule| rule.limits()[0].to_string())
        .collect();
    assert_eq!(
        limits,
        [
            "5 per hour, fixed_window",
            "9 per hour, fixed_window",
            "5 per day, fixed_window"
        ]
    );
}

#[test]
fn new_fields_reach_the_rule() {
    let loaded = load(&file(&[
        "key: a, rate_limit: {unit: day, requests_per_unit: 1}",
        "key: b, rate_limit: {unit: day, requests_per_unit: 1, calendar: europe/paris}",
        "key: c, rate_limits: [{unit: day, requests_per_unit: 1}]",
        "key: d, rate_limit: {name: n, unit: minute, unit_multiplier: 15, requests_per_unit: 5, \
         algorithm: token_bucket, burst: 9, hits_multiplier: 2, charge: always}",
    ]));
    let describe = |rule: &Rule| {
        (
            rule.limits()[0].to_string(),
            rule.limits()[0].charge,
            rule.extended,
        )
    };
    let expected = [
        ("1 per day, fixed_window", Charging::AsTheReference, false),
        (
            "1 per day, fixed_window, calendar Europe/Paris",
            Charging::AsTheReference,
            true,
        ),
        ("1 per day, fixed_window", Charging::Unstated, true),
        (
            "n: 5 per 15 minutes, token_bucket, burst 9, a hit costs 2, charge always",
            Charging::Always,
            true,
        ),
    ];
    let expected = expected.map(|(text, charge, extended)| (text.to_owned(), charge, extended));
    assert_eq!(
        loaded
            .rules
            .rules()
            .iter()
            .map(describe)
            .collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn every_document_of_a_file_is_read() {
    let gate = "gate: {descriptors: [[{key: u, from: 'header:X-User', otherwise: {key: q, from: 'query:id'}}]]}";
    let rules = load(&format!(
        "---\nname: x\ndomain: a\n---\n---\ndomain: b\non_store_failure: local\n{gate}"
    ))
    .rules;
    let [a, b] = [b"a", b"b"].map(|name| rules.domain(name).unwrap());
    assert_eq!((a.on_store_failure, &a.gate), (None, &Gate::default()));
    assert_eq!(b.on_store_failure, Some(FailurePolicy::Local));
    let header = GateSource::Header("x-user".parse().unwrap());
    assert_eq!(
        b.gate.descriptors[0][0].choices,
        [
            ("u".into(), header),
            ("q".into(), GateSource::Query("id".into()))
        ]
    );
    assert_eq!(
        RuleSet::load(&[], None, Default::default())
            .unwrap()
            .rules
            .domain_count(),
        0
    );
}

#[test]
fn files_share_a_domain_only_when_merging_and_without_clashes() {
    let load = |other: &str, merge| {
        let first = file(&["key: a"]) + "on_store_failure: deny";
        RuleSet::load(
            &[document("1.yaml", first), document("2.yaml", other)],
            None,
            merge,
        )
        .map_err(|it| it.to_string())
    };
    assert_eq!(
        load(&file(&["key: b"]), MERGING)
            .unwrap()
            .rules
            .rules()
            .len(),
        2
    );
    assert_has(
        &load(&file(&["key: b"]), Default::default()).unwrap_err(),
        "domain `d` is already defined at 1.yaml:1",
    );
    assert_has(
        &load(&file(&["key: a"]), MERGING).unwrap_err(),
        "the rule `a` is already defined at 1.yaml:3",
    );
    assert_has(
        &load("domain: d\non_store_failure: allow", MERGING).unwrap_err(),
        "disagree on `on_store_failure`",
    );
}

#[test]
fn input_past_the_limits_is_refused_by_name() {
    let nested = |levels: usize| {
        format!(
            "domain: d\ndescriptors: {}[]{}",
            "[{key: a, descriptors: ".repeat(levels),
            "}]".repeat(levels)
        )
    };
    assert_eq!(load(&nested(32)).rules.rules().len(), 32);
    assert_has(&rejection(&nested(33)), "more than 32 levels");
    assert_has(&rejection(&nested(100)), "more than 128 deep");
    let doubling: String = (1..60)
        .map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1))
        .collect();
    assert_has(
        &rejection(&format!("- &a0 x\n{doubling}")),
        "aliases repeat more than 64 MiB",
    );
    let chain: String = (1..200)
        .map(|n| format!("- &a{n} [*a{}]\n", n - 1))
        .collect();
    assert_has(
        &rejection(&format!("- &a0 x\n{chain}")),
        "more than 128 deep",
    );
    assert_has(&rejection(&" ".repeat(MAX_BYTES + 1)), "larger than 64 MiB");

    let flood = rejection(&file(&vec![format!("{}: 1", "x".repeat(900)); 1000]));
    assert_has(&flood, "800 more are not shown");
    assert!(flood.len() < 250_000, "{}", flood.len());
}

#[test]
fn damaged_files_load_or_give_a_located_error() {
    let whole = file(&[
        "key: é, value: 'x*é', rate_limit: &l {unit: day, requests_per_unit: 0x1}, metadata: {a: [1]}",
        "key: b, cidr: '::/0', rate_limits: [{<<: *l, calendar: UTC}], descriptors: [{key: c, regex: a+}]",
    ]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut bytes = whole.clone().into_bytes();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"{}[]:,*&!|>'\"#-?%\n\r\t 0\\\xff").unwrap();
        }
        match RuleSet::load(&[document("r.yaml", bytes)], None, Default::default()) {
            Ok(loaded) => assert_eq!(loaded.rules.domain_count(), 1),
            Err(problems) => assert_has(&problems.to_string(), "--> r.yaml:"),
        }
    }
}

#[test]
fn regexes_have_a_budget_of_memory() {
    let rules: Vec<_> = (0..100)
        .map(|index| format!(r"key: a, regex: '\w{{1,64}}@{index}'"))
        .collect();
    let message = RuleSet::parse("rules", &file(&rules))
        .err()
        .unwrap()
        .to_string();
    assert!(
        message.contains("the regexes take more than 64 MiB"),
        "{message}"
    );
}

const MERGING: LoadOptions = LoadOptions {
    envoy_keys: false,
    merge_domains: true,
    calendar_months: false,
};
