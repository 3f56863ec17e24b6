//! Runs the commands of a guide as they are written, apart from their ports.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::support::headgate::BINARY;
use crate::support::process::{Process, free_port};
use crate::support::repository;

/// Hot restart claims a machine-wide name, and a loaded machine can make any answer late.
const PREAMBLE: &str = r#"
set -e
trap 'kill -9 $(jobs -p)' EXIT
envoy() { exec envoy --disable-hot-restart --concurrency 1 "$@"; }
export HEADGATE_STORE_TIMEOUT=30s HEADGATE_THREADS=2 HOST=127.0.0.1 GRPC_HOST=127.0.0.1 DEBUG_PORT=0
export PORT=8080 GRPC_PORT=8081 HEADGATE_SERVER=http://127.0.0.1:8080
"#;

/// Runs the pages' shell blocks as one script, beside a copy of one folder of `config/`. Returns all that it prints.
async fn run(pages: &[&str], config: &str) -> String {
    let ports = ["6379", "8080", "8081", "8090", "10000", "10001", "10002"]
        .map(|shipped| (shipped, free_port().to_string()));
    let adapt = |text: &str| {
        let port =
            |found: &regex::Captures| match ports.iter().find(|(shipped, _)| *shipped == &found[0])
            {
                Some((_, free)) => free.clone(),
                None => found[0].to_owned(),
            };
        regex::Regex::new(r"\d+")
            .unwrap()
            .replace_all(text, port)
            .replace("timeout: 0.25s", "timeout: 30s")
    };
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join(config)).unwrap();
    for entry in fs::read_dir(repository(config)).unwrap() {
        let file = Path::new(config)
            .join(entry.unwrap().file_name())
            .display()
            .to_string();
        fs::write(
            folder.path().join(&file),
            adapt(&fs::read_to_string(repository(&file)).unwrap()),
        )
        .unwrap();
    }
    let mut script = PREAMBLE.to_owned();
    for page in pages {
        let text = fs::read_to_string(repository(page)).unwrap();
        script.extend(
            text.split("```sh\n")
                .skip(1)
                .map(|rest| rest.split("```").next().unwrap()),
        );
    }
    let path = format!(
        "{}:{}",
        Path::new(BINARY).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut command = Command::new("timeout");
    command
        .args(["600", "bash", "-c", &adapt(&script)])
        .current_dir(&folder);
    let shell = Process::spawn(
        command
            .env_clear()
            .env("PATH", path)
            .env("PYTHON", repository(".tools/bin/venv-python"))
            .env("TMPDIR", folder.path()),
    );
    // Listing a ledger gives way to all other work, so on a loaded machine a guide can outlast the usual wait.
    while shell.status().is_none() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(shell.exited().await.success());
    shell.log()
}

fn statuses(output: &str) -> Vec<u16> {
    output
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect()
}

#[tokio::test]
async fn the_quota_guide_leads_from_plans_to_an_export() {
    let guide = fs::read_to_string(repository("docs/quotas.md")).unwrap();
    assert!(guide.contains(&fs::read_to_string(repository("config/quotas/rules.yaml")).unwrap()));
    let output = run(
        &[
            "docs/quotas.md",
            "docs/clients.md",
            "docs/ledger.md",
            "docs/budgets.md",
        ],
        "config/quotas",
    )
    .await;
    assert_eq!(
        statuses(&output),
        [
            200, 200, 200, 429, 200, 200, 429, 200, 200, 200, 200, 200, 200, 200, 429
        ],
        "{output}"
    );
    assert_has(
        &output,
        &[
            "plan: pro",
            "\"tenant=acme\",4,1005000,",
            "\"tenant=globex\",1,4294967295,",
            "unpaid invoice",
            r#""size":5000"#,
            "2 from credit, 2 overage",
            "revoked 100 of calls",
            "erased the client with the ID",
        ],
    );
}

fn assert_has(output: &str, texts: &[&str]) {
    for text in texts {
        assert!(output.contains(text), "{text} is not in {output}");
    }
}

#[tokio::test]
async fn the_runbooks_keep_every_bill() {
    let output = run(&["docs/runbooks.md"], "config/quotas").await;
    assert_has(
        &output,
        &[
            "999960 of 1000000",
            "\"tenant=acme\",40,1000000,",
            "shop calls: ledger ends",
            "Nothing is lost.",
            "envoyproxy/ratelimit can load the new files.",
        ],
    );
}

#[tokio::test]
async fn the_llm_guide_leads_to_an_invoice() {
    let guide = fs::read_to_string(repository("docs/llm-gateway.md")).unwrap();
    assert!(guide.contains(&fs::read_to_string(repository("config/llm/rules.yaml")).unwrap()));
    let output = run(&["docs/llm-gateway.md"], "config/llm").await;
    assert_eq!(
        statuses(&output),
        [200, 200, 401, 200, 429, 429, 200, 200, 200, 429, 200],
        "{output}"
    );
    assert_has(
        &output,
        &[
            "org=acme has reached 80% of spend",
            "model large: $0.100",
            "model small: $0.006",
            "team acme/support: $0.056",
            "total $0.106, from credit $0.006, overage $0.000",
        ],
    );
}

#[tokio::test]
async fn the_reservation_guide_settles_and_refuses() {
    let output = run(&["docs/reservations.md"], "config/reservations").await;
    assert_eq!(
        statuses(&output),
        [401, 401, 401, 401, 401, 429],
        "{output}"
    );
    assert!(
        output.contains("958 of 1000") && output.contains(r#""found":"open""#),
        "{output}"
    );
}
