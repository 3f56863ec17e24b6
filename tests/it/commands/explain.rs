//! `headgate explain`. The wording of each cause is tested beside its code.

use serde_json::{Value, json};

use crate::commands::check::{assert_ran, headgate};
use crate::support::headgate::Headgate;

const RULES: &str = "\
domain: shop
descriptors:
  - key: plan
    value: free
    descriptors:
      - {key: user, rate_limit: {unit: minute, requests_per_unit: 5}}
";

fn explain(args: &[&str]) -> (i32, String) {
    headgate(
        &[("rules.yaml", RULES)],
        &[&["explain", "--rules", "rules.yaml"], args].concat(),
    )
}

#[test]
fn a_match_prints_each_level_and_exits_with_0() {
    let parts = [
        "plan=free (exact value) at rules.yaml:3",
        "user (any value) at rules.yaml:6",
        "limit: 5 per minute",
    ];
    assert_ran(explain(&["shop", "plan=free,user=ada"]), 0, &parts);
}

#[test]
fn one_miss_exits_with_1_and_names_its_cause() {
    let ran = explain(&["shop", "plan=free,user=ada", "plan=Free,user=ada"]);
    assert_ran(
        ran,
        1,
        &[
            "user=ada: matched",
            "user=ada: no match",
            "differs in letter case from `free`",
        ],
    );
}

#[test]
fn json_has_an_explanation_for_each_descriptor() {
    let answer: Value =
        serde_json::from_str(&explain(&["--json", "shop", "plan=free,user=a\\,b", "x=1"]).1)
            .unwrap();
    assert_eq!(answer[0]["limits"], json!(["5 per minute, fixed_window"]));
    assert_eq!(
        answer[1]["steps"],
        json!([{"entry": "x=1", "rule": null, "by": null, "origin": null}])
    );
}

#[test]
fn bad_input_is_named() {
    assert_ran(explain(&["shop", "plan"]), 2, &["`plan` is not key=value"]);
    assert_ran(headgate(&[], &["explain", "shop", "a=1"]), 2, &["--rules"]);
    assert_ran(
        headgate(&[], &["explain", "--server", "localhost:1", "shop", "a=1"]),
        2,
        &["expected a URL"],
    );
    assert_ran(
        headgate(
            &[("r", "domian: a")],
            &["explain", "--rules", "r", "a", "a=1"],
        ),
        1,
        &["did you mean `domain`?"],
    );
}

#[tokio::test]
async fn a_running_server_explains_as_its_files_do() {
    let server = Headgate::with_rules(RULES).start().await;
    let call = ["shop", "plan=free,user=ada", "user=ada,plan=free"];
    let ask = |url: String| headgate(&[], &[&["explain", "--server", &url][..], &call].concat());
    assert_eq!(ask(server.debug_url("")), explain(&call));
    assert_ran(ask(server.url("")), 2, &["must be the debug port"]);
}
