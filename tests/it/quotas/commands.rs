//! `headgate client`, `ledger`, and what `usage`, `explain` and `test` say of records.

use std::fs;

use super::*;

/// Runs a command that is written with spaces, and must succeed.
async fn run(server: &Headgate, command: &str) -> String {
    let (code, output) = server
        .command(&command.split(' ').collect::<Vec<_>>())
        .await;
    assert_eq!(code, 0, "{command}: {output}");
    output
}

#[tokio::test]
async fn an_export_and_an_import_restore_every_record() {
    let (old, new) = tokio::join!(server().start(), server().start());
    let lines: String = (0..2500)
        .map(|number| {
            format!(
                "{}\r\n",
                tenant(&number.to_string(), json!({"plan": "pro"}))
            )
        })
        .collect();
    fs::write(old.path("tenants.jsonl"), format!("\u{feff}{lines}\r\n")).unwrap();
    assert_eq!(
        run(&old, "client import shop tenants.jsonl").await,
        "imported 2500 records\n"
    );
    run(
        &old,
        "client set shop tenant=acme --size calls=unlimited --billing-day 31 --note é",
    )
    .await;
    run(
        &old,
        "client set shop tenant=acme --size calls=9 --until 48h --blocked-until 2099-01-01T00:00:00Z",
    )
    .await;
    run(
        &old,
        "client grant shop tenant=acme --limit calls --hits 5 --id o1",
    )
    .await;
    run(&old, "client set shop api_key=hunter2 --size keys=8").await;
    let shown = run(&old, "client get shop tenant=acme").await;
    assert!(
        shown.contains("blocked until 2099")
            && shown.contains(", then unlimited; billing day 31; 5 more calls"),
        "{shown}"
    );

    let export = run(&old, "client export shop").await;
    assert_eq!(export.lines().count(), 2502);
    fs::write(new.path("export.jsonl"), &export).unwrap();
    run(&new, "client set shop tenant=7 --blocked").await;
    run(&new, "client import shop export.jsonl").await;
    assert_eq!(run(&new, "client export shop").await, export);
    assert_eq!(new.usage("shop", "api_key=hunter2").await[0]["size"], 8);
    assert!(
        run(&new, "usage shop tenant=acme")
            .await
            .contains("sized by the grant")
    );
    let explained = run(
        &new,
        &format!("explain --server {} shop tenant=7", new.debug_url("")),
    )
    .await;
    assert!(
        explained.contains("calls is 100, from the plan"),
        "{explained}"
    );

    let listed: Value = serde_json::from_str(&run(&new, "client list --json shop").await).unwrap();
    assert_eq!(listed["clients"].as_array().unwrap().len(), 2502);
    run(&new, "client delete shop tenant=7").await;
    assert_eq!(
        new.command(&["client", "get", "shop", "tenant=7"]).await,
        (1, "the client tenant=7 has no record\n".into())
    );
}

#[tokio::test]
async fn an_import_with_one_bad_line_changes_nothing() {
    let server = server().start().await;
    let good: String = (0..1500)
        .map(|number| format!("{}\n", tenant(&number.to_string(), json!({"plan": "pro"}))))
        .collect();
    for (bad, cause) in [
        (
            tenant("bad", json!({"plan": "gold"})).to_string(),
            "client tenant=bad: `plan`",
        ),
        ("{oops".into(), "tenants.jsonl:1501"),
    ] {
        fs::write(server.path("tenants.jsonl"), good.clone() + &bad).unwrap();
        let (code, output) = server
            .command(&["client", "import", "shop", "tenants.jsonl"])
            .await;
        assert!(
            code == 2 && output.contains(cause) && output.contains("nothing was imported"),
            "{output}"
        );
    }
    assert_eq!(
        run(&server, "client list shop").await,
        "No client has a record.\n"
    );
}

/// The listing of a ledger that began in this period, without the line that says so.
async fn first_period(server: &Headgate, command: &str) -> String {
    let (code, output) = server
        .command(&command.split(' ').collect::<Vec<_>>())
        .await;
    let (listing, gap) = output.split_once("The ledger may lack some calls").unwrap();
    assert!(
        code == 1 && gap.ends_with("it had not begun yet.\n"),
        "{output}"
    );
    listing.to_owned()
}

#[tokio::test]
async fn a_clients_value_stays_text_in_a_spreadsheet() {
    let server = server().start().await;
    for value in ["=1+1", "007", "a\";\n@b"] {
        server
            .client()
            .await
            .ask("shop", &[&format!("tenant={value}")])
            .await;
    }
    let csv = first_period(&server, "ledger shop calls --csv").await;
    let mut clients: Vec<_> = csv
        .lines()
        .skip(1)
        .map(|line| line.split_once(",1,3,").unwrap().0)
        .collect();
    clients.sort_unstable();
    assert_eq!(
        clients,
        [
            r#""tenant=007""#,
            r#""tenant==1+1""#,
            r#""tenant=a"";\x0a@b""#
        ]
    );
    let ledger: Value =
        serde_json::from_str(&first_period(&server, "ledger shop calls --json").await).unwrap();
    assert_eq!(
        (
            ledger["rows"].as_array().unwrap().len(),
            &ledger["incomplete"]
        ),
        // The ledger began in this period.
        (3, &json!(true))
    );
}

#[tokio::test]
async fn a_rule_test_can_set_clients_grant_and_reserve() {
    let tests = "
rules: rules.yaml
tests:
  - name: a plan, a grant and a block
    domain: shop
    clients: [{key: tenant, value: acme, plan: pro}]
    calls:
      - {descriptors: [tenant=acme], cost: 100, expect: allowed, remaining: 0}
      - {descriptors: [tenant=acme], grant: {limit: calls, hits: 5, id: o1}, expect: allowed, remaining: 4}
      - {descriptors: [tenant=acme], clients: [{key: tenant, value: acme, blocked: true}], expect: denied}
  - name: the next test has no records
    domain: shop
    calls:
      - {descriptors: ['tenant=acme,headgate_reserve=1'], cost: 3, expect: allowed, remaining: 0}
      - {descriptors: ['tenant=acme,headgate_settle=1'], cost: 1, expect: allowed}
      - {descriptors: [tenant=acme], expect: allowed, remaining: 1}
";
    let server = server().file("tests.yaml", tests).start().await;
    assert!(
        run(&server, "test tests.yaml")
            .await
            .ends_with("2 passed, 0 failed\n")
    );
}

#[tokio::test]
async fn check_finds_what_cannot_work() {
    let server = server().start().await;
    let gate = "gate: {descriptors: [[{key: tenant, from: host}]]}\ndescriptors:\n  - {key: tenant, value: a, rate_limit: {algorithm: in_flight, max: 1}}";
    for (rules, format, cause) in [
        (
            RULES.replace("{calls: 100}", "{cals: 100}"),
            "headgate",
            "`cals`",
        ),
        (
            RULES.replace("ledger: {}", "ledger: {}, charge: always"),
            "headgate",
            "charge: always",
        ),
        (RULES.replace("descriptors:", gate), "headgate", "in_flight"),
        (RULES.to_owned(), "envoy", "secret_keys"),
    ] {
        fs::write(server.path("new.yaml"), rules).unwrap();
        let (code, output) = server
            .command(&["check", "--strict", "--key-format", format, "new.yaml"])
            .await;
        assert!(code == 1 && output.contains(cause), "{output}");
    }
    assert!(
        run(&server, "check --strict rules.yaml")
            .await
            .contains("0 warnings")
    );
}
