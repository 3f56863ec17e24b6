use super::*;
use crate::policy::FailurePolicy;

/// Two domains, and `entries` one a line from line 2 of the overlay.
fn overlaid(entries: &[&str]) -> Result<Loaded, Problems> {
    let day = "rate_limit: {unit: day, requests_per_unit: 5}";
    let rules = file(&[
        format!("key: plan, value: free, descriptors: [{{key: user, {day}}}]"),
        "key: ip, rate_limit: {unit: second, requests_per_unit: 2}".into(),
    ]);
    let rules = format!("{rules}---\ndomain: other\ndescriptors: [{{key: ip, {day}}}]");
    let entries: String = entries
        .iter()
        .map(|entry| format!("- {{{entry}}}\n"))
        .collect();
    RuleSet::load(
        &[document("r.yaml", rules)],
        Some(&document("o.yaml", format!("overlay:\n{entries}"))),
        Default::default(),
    )
}

fn limits(loaded: &Loaded) -> Vec<String> {
    loaded
        .rules
        .rules()
        .iter()
        .flat_map(Rule::limits)
        .map(RuleLimit::to_string)
        .collect()
}

#[test]
fn entries_apply_in_order_to_the_rules_they_choose() {
    let loaded = overlaid(&[
        "domain: d, rate_limit: {algorithm: sliding_window, hits_multiplier: 2}",
        "domain: '*', path: 'plan=*,user', rate_limit: {algorithm: token_bucket, burst: 9}",
    ])
    .unwrap();
    let expected = [
        "5 per day, token_bucket, burst 9, a hit costs 2",
        "2 per second, sliding_window, a hit costs 2",
        "5 per day, fixed_window",
    ];
    assert_eq!(limits(&loaded), expected);
    assert_eq!(
        loaded
            .rules
            .rules()
            .iter()
            .map(|rule| rule.extended)
            .collect::<Vec<_>>(),
        [false, true, true, false]
    );
    assert_eq!(
        loaded.rules.rules()[2].limits()[0].charge,
        Charging::Unstated
    );
    assert_eq!(
        warnings(&loaded),
        "r.yaml:4: this sliding window is so small that its estimate refuses clients who keep below the rate; \
use `algorithm: sliding_log`, which is exact"
    );
}

#[test]
fn it_sets_deny_the_failure_policy_and_the_gate() {
    let settings =
        "domain: o*, on_store_failure: local, gate: {descriptors: [[{key: ip, from: host}]]}";
    let rules = overlaid(&[settings, "domain: d, path: ip, deny: true"])
        .unwrap()
        .rules;
    let other = rules.domain(b"other").unwrap();
    assert_eq!(other.on_store_failure, Some(FailurePolicy::Local));
    assert_eq!(
        other.gate.descriptors[0][0].choices,
        [("ip".into(), GateSource::Host)]
    );
    assert_eq!(rules.domain(b"d").unwrap().on_store_failure, None);
    assert_eq!(explain(&rules, "d", "ip=1").flags, ["deny"]);
    assert!(explain(&rules, "other", "ip=1").flags.is_empty());
}

#[test]
fn an_entry_that_changes_nothing_earns_a_warning() {
    for (entry, warning) in [
        ("domain: e*, deny: true", "matches no domain"),
        ("domain: d, path: user, deny: true", "matches no rule"),
        (
            "domain: d, path: plan=free, rate_limit: {charge: always}",
            "matches no rule that has a limit",
        ),
        ("domain: d", "sets nothing"),
    ] {
        assert_has(
            &warnings(&overlaid(&[entry]).unwrap()),
            &format!("o.yaml:2: this overlay entry {warning};"),
        );
    }
}

#[test]
fn a_rule_that_an_entry_does_not_fit_is_left_as_it_was() {
    let loaded = overlaid(&["domain: d, rate_limit: {calendar: UTC}"]).unwrap();
    assert_eq!(
        limits(&loaded)[..2],
        [
            "5 per day, fixed_window, calendar UTC",
            "2 per second, fixed_window"
        ]
    );
    assert_has(
        &warnings(&loaded),
        "not applied to `ip`: `calendar` needs a fixed window",
    );
}

#[test]
fn a_faulty_overlay_is_an_error() {
    for (entry, cause) in [
        (
            "domain: d, rate_limit: {algoritm: sliding_log}",
            "did you mean `algorithm`?",
        ),
        (
            "domain: d, rate_limit: {requests_per_unit: 1}",
            "not a field of an overlay's `rate_limit`",
        ),
        ("deny: true", "needs `domain`"),
        (
            "domain: d, path: ip, on_store_failure: deny",
            "a whole domain",
        ),
    ] {
        let message = overlaid(&[entry]).unwrap_err().to_string();
        assert_has(&message, cause);
        assert_has(&message, "o.yaml:2");
    }
}
