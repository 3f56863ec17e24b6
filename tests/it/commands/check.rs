//! `headgate check` and `headgate schema`.

use std::io::{Seek, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::repository;

const RULES: &str = "\
domain: café
descriptors:
  - key: user
    rate_limit: {unit: day, requests_per_unit: 5}
";

/// Runs the binary in a folder of `files`. Gives the exit code, and stdout followed by stderr.
pub fn headgate(files: &[(&str, &str)], args: &[&str]) -> (i32, String) {
    headgate_reading("", files, args)
}

/// The same, with `input` on standard input.
pub fn headgate_reading(input: &str, files: &[(&str, &str)], args: &[&str]) -> (i32, String) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let ran = Command::new(env!("CARGO_BIN_EXE_headgate"))
        .current_dir(&folder)
        .env_clear()
        .args(args)
        .stdin(stdin)
        .output()
        .unwrap();
    (
        ran.status.code().unwrap(),
        String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap(),
    )
}

#[track_caller]
pub fn assert_ran((code, output): (i32, String), expected: i32, parts: &[&str]) {
    assert_eq!(code, expected, "{output}");
    for part in parts {
        assert!(output.contains(part), "no `{part}` in:\n{output}");
    }
}

#[test]
fn good_rules_give_one_line_however_they_were_saved() {
    for text in [
        RULES.to_owned(),
        RULES.replace('\n', "\r\n"),
        format!("\u{feff}{RULES}"),
    ] {
        let ran = headgate(&[("r.yaml", &text)], &["check", "r.yaml"]);
        assert_eq!(ran, (0, "r.yaml: 1 domain, 1 rule, 0 warnings\n".into()));
    }
}

#[test]
fn every_error_and_warning_of_a_folder_is_printed() {
    let (typo, misplaced) = (
        RULES.replace("requests_", "request_"),
        "domain: b\nunit: day\ndescriptors: [{value: x}]",
    );
    let ran = headgate(
        &[("rules/a.yaml", &typo), ("rules/b.yaml", misplaced)],
        &["check", "rules"],
    );
    let first = [
        "a.yaml:4",
        "rate_limit: {unit: day, request_per_unit: 5}",
        "did you mean `requests_per_unit`?",
    ];
    let second = [
        "b.yaml:3",
        "error: a rule needs `key`",
        "b.yaml:2",
        "warning: `unit` is ignored",
    ];
    assert_ran(ran, 1, &[&first[..], &second].concat());
}

#[test]
fn warnings_fail_only_a_strict_check() {
    let files = [(
        "r.yaml",
        "domain: d\ndescriptors: [{key: a, value: '*'}, {key: a}]",
    )];
    assert_ran(
        headgate(&files, &["check", "r.yaml"]),
        0,
        &["can never match", "1 warning"],
    );
    assert_ran(
        headgate(&files, &["check", "--strict", "r.yaml"]),
        1,
        &["can never match"],
    );
}

#[test]
fn it_takes_the_settings_that_change_a_load() {
    let other = RULES.replace("user", "team");
    let files = [
        ("rules/a.yaml", RULES),
        ("rules/b.yaml", &other),
        ("o.yaml", "overlay: [{domain: x, deny: true}]"),
    ];
    assert_ran(
        headgate(&files, &["check", "rules"]),
        1,
        &["already defined"],
    );
    let ran = headgate(
        &files,
        &[
            "check",
            "rules",
            "--merge-domain-config",
            "--overlay",
            "o.yaml",
        ],
    );
    assert_ran(
        ran,
        0,
        &["o.yaml:1", "matches no domain", "1 domain, 2 rules"],
    );
}

#[test]
fn a_missing_path_is_not_a_verdict_on_rules() {
    assert_ran(
        headgate(&[], &["check", "absent.yaml"]),
        2,
        &["absent.yaml"],
    );
}

#[test]
fn the_shipped_rules_and_the_manuals_examples_load_without_warnings() {
    assert_ran(
        headgate(
            &[],
            &[
                "check",
                "--strict",
                repository("config/rules").to_str().unwrap(),
            ],
        ),
        0,
        &[],
    );
    let manual = std::fs::read_to_string(repository("docs/rules.md")).unwrap();
    let examples: Vec<_> = manual
        .split("```yaml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let [rules, overlay] = examples[..] else {
        panic!("the manual has {} examples", examples.len())
    };
    let ran = headgate(
        &[("r", rules), ("o", overlay)],
        &["check", "--strict", "r", "--overlay", "o"],
    );
    assert_ran(ran, 0, &["0 warnings"]);
}

#[test]
fn the_schemas_describe_the_fields_that_the_manual_lists() {
    let manual = std::fs::read_to_string(repository("docs/rules.md")).unwrap();
    let [rules, overlay] = [&["schema"][..], &["schema", "--overlay"]]
        .map(|args| serde_json::from_str::<Value>(&headgate(&[], args).1).unwrap());
    for schema in [&rules, &overlay] {
        for section in schema["definitions"]
            .as_object()
            .unwrap()
            .values()
            .chain([schema])
        {
            assert_eq!(section["additionalProperties"], false);
            for field in section["properties"].as_object().unwrap().keys() {
                assert!(
                    manual.contains(&format!("`{field}`")),
                    "docs/rules.md lacks `{field}`"
                );
            }
        }
    }
    assert_eq!(rules["required"], json!(["domain"]));
    assert_eq!(
        rules["properties"]["descriptors"]["anyOf"][0]["items"]["$ref"],
        "#/definitions/Rule"
    );
    let algorithms =
        &overlay["definitions"]["OverlayLimit"]["properties"]["algorithm"]["anyOf"][0]["enum"];
    assert_eq!(
        *algorithms,
        json!([
            "fixed_window",
            "sliding_window",
            "sliding_log",
            "token_bucket",
            "in_flight"
        ])
    );
}
