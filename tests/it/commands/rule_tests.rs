//! `headgate test`.

use crate::commands::check::{assert_ran, headgate};
use crate::support::repository;

const RULES: &str = "\
domain: d
descriptors:
  - key: user
    rate_limit: {unit: minute, requests_per_unit: 2}
  - key: team
    rate_limit: {unit: minute, requests_per_unit: 3}
";

/// Runs one test, whose first call is on line 6 of a file in a folder of its own.
fn run(calls: &[&str]) -> (i32, String) {
    let calls: String = calls
        .iter()
        .map(|call| format!("      - {{{call}}}\n"))
        .collect();
    let file = format!("rules: r.yaml\ntests:\n  - name: one\n    domain: d\n    calls:\n{calls}");
    headgate(
        &[("ci/r.yaml", RULES), ("ci/t.yaml", &file)],
        &["test", "ci/t.yaml"],
    )
}

#[test]
fn the_example_rules_pass_their_tests() {
    let ran = headgate(
        &[],
        &[
            "test",
            repository("config/rules.test.yaml").to_str().unwrap(),
        ],
    );
    assert_ran(
        ran,
        0,
        &[
            "ok      a user gets five calls in any minute",
            "8 passed, 0 failed",
        ],
    );
}

#[test]
fn the_clock_moves_only_as_the_calls_say() {
    let ran = run(&[
        "descriptors: [user=a], at: 1999-12-31T23:59:30Z, times: 2, every: 29s, expect: allowed, remaining: 0",
        "descriptors: [user=a], after: 999ms, expect: refused, retry_after: 1ms",
        "descriptors: [user=a], after: 1ms, cost: 2, expect: allowed",
        "descriptors: [user=a], refund: 1, expect: allowed, remaining: 1",
    ]);
    assert_eq!(ran, (0, "ok      one\n\n1 passed, 0 failed\n".into()));
}

#[test]
fn a_failure_gives_the_line_the_call_and_the_limit() {
    let ran = run(&[
        "descriptors: [team=a], expect: allowed",
        "descriptors: [user=a], times: 4, every: 1s, expect: allowed",
    ]);
    let failure =
        "ci/t.yaml:7: call 3 of 4, at 2024-01-01T00:00:02Z: expected allowed, got refused";
    assert_ran(
        ran,
        1,
        &[
            "FAILED  one",
            failure,
            "user=a: over the limit user, 0 of 2 left",
            "r.yaml:3",
            "0 passed, 1 failed",
        ],
    );
    assert_ran(
        run(&["descriptors: [user=a], expect: allowed, remaining: 2"]),
        1,
        &["expected 2 remaining, got 1"],
    );
    let ran = run(&["descriptors: [user=a], cost: 3, expect: refused, retry_after: 59s"]);
    assert_ran(ran, 1, &["expected a retry after 59s, got 1m"]);
}

#[test]
fn a_misspelt_descriptor_does_not_pass_for_allowed() {
    assert_ran(
        run(&["descriptors: [User=a], expect: allowed"]),
        1,
        &["expected allowed, got unmatched", "case"],
    );
    assert_ran(
        run(&["descriptors: [User=a], expect: unmatched"]),
        0,
        &["1 passed"],
    );
}

#[test]
fn each_test_starts_unspent_and_a_failure_does_not_stop_the_rest() {
    let test = |expect| {
        format!(
            "{{name: t, domain: d, calls: [{{descriptors: [user=a], cost: 2, expect: {expect}}}]}}"
        )
    };
    let file = format!(
        "{{rules: r.yaml, tests: [{}, {}]}}",
        test("denied"),
        test("allowed")
    );
    let ran = headgate(
        &[("r.yaml", RULES), ("t.yaml", &file)],
        &["test", "t.yaml", "t.yaml"],
    );
    assert_ran(ran, 1, &["2 passed, 2 failed"]);
}

#[test]
fn a_file_can_name_an_overlay_and_the_settings_that_change_verdicts() {
    let overlay = "overlay: [{domain: d, path: user, rate_limit: {hits_multiplier: 2}}]";
    let file =
        "{rules: r.yaml, overlay: o.yaml, quota_mode: true, tests: [{name: t, domain: d, calls: [
        {descriptors: [user=a], expect: allowed, remaining: 0},
        {descriptors: [user=a, team=a], times: 3, expect: allowed},
        {descriptors: [user=a, team=a], expect: refused}]}]}";
    let ran = headgate(
        &[("r.yaml", RULES), ("o.yaml", overlay), ("t.yaml", file)],
        &["test", "t.yaml"],
    );
    assert_ran(ran, 0, &["1 passed"]);
}

#[test]
fn a_mistake_in_the_file_is_an_error_at_its_line() {
    let cases = [
        ("descriptors: [user=a], expect: ok", "`ok`"),
        ("descriptors: [user=a], expect: allowed, time: 2", "`time`"),
        ("descriptors: [user=a]", "`expect`"),
        (
            "descriptors: [user], expect: allowed",
            "t.yaml:7: `user` is not key=value",
        ),
        (
            "descriptors: [], expect: allowed",
            "t.yaml:7: rate limit descriptor list must not be empty",
        ),
        (
            "descriptors: [user=a], expect: allowed, after: soon",
            "a duration with a unit",
        ),
        (
            "descriptors: [user=a], expect: allowed, after: 99999d",
            "t.yaml:7: the time must be between",
        ),
        (
            "descriptors: [user=a], expect: allowed, at: 2020-01-01T00:00:00Z",
            "t.yaml:7: `at` goes back in time",
        ),
        (
            "descriptors: [user=a], expect: allowed, at: 2030-01-01T00:00:00Z, after: 1s",
            "not both",
        ),
        (
            "descriptors: [user=a], expect: allowed, cost: 1, refund: 1",
            "not both",
        ),
    ];
    for (call, cause) in cases {
        assert_ran(
            run(&["descriptors: [user=a], expect: allowed", call]),
            2,
            &[cause, "t.yaml", "7"],
        );
    }
}

#[test]
fn a_file_that_tests_nothing_or_has_bad_rules_does_not_pass() {
    let run = |rules, tests: &str| {
        headgate(
            &[
                ("r.yaml", rules),
                ("t.yaml", &format!("{{rules: r.yaml, tests: [{tests}]}}")),
            ],
            &["test", "t.yaml"],
        )
    };
    assert_ran(run(RULES, ""), 2, &["no tests"]);
    assert_ran(
        run(RULES, "{name: t, domain: d, calls: []}"),
        2,
        &["no calls"],
    );
    let test = "{name: t, domain: d, calls: [{descriptors: [a=b], expect: unmatched}]}";
    assert_ran(
        run("descriptors: []", test),
        1,
        &["r.yaml:1", "the rules do not load"],
    );
    assert_ran(
        headgate(&[], &["test", "absent.yaml"]),
        2,
        &["cannot read absent.yaml"],
    );
}
