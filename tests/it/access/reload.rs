//! The callers file changes under a running server, and `headgate token` makes its entries.

use std::os::unix::fs::PermissionsExt;

use futures_util::future::join_all;
use tonic::Code;

use super::{entry, entry_with_token, metric, token_of, with_callers, with_token};
use crate::commands::check::{assert_ran, headgate};
use crate::support::calls::{Grpc, request};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::mount::mount;

fn deploy(server: &Headgate, entries: &str) {
    let text = format!("callers:\n{entries}");
    mount(&server.path("mounted"), &[("callers.yaml", text)]);
}

async fn start(entries: &str) -> Headgate {
    let builder = with_callers(entries).env("HEADGATE_CALLERS_FILE", "mounted/callers.yaml");
    let files = [("callers.yaml", format!("callers:\n{entries}"))];
    mount(&builder.folder().join("mounted"), &files);
    builder.start().await
}

async fn code(client: &Grpc, token: &str) -> Code {
    let answer = client.should_rate_limit(with_token(request("mail", &["user=a"]), token));
    answer.await.err().map_or(Code::Ok, |status| status.code())
}

#[tokio::test]
async fn a_token_is_rotated_without_a_dropped_call() {
    let [old, new] = ["old", "new"].map(|token| entry_with_token("app", token, "*", &["check"]));
    let server = start(&old).await;
    // Each connection only ever sends one token, so it is the reload that must end what it remembers.
    let (with_old, with_new) = (server.client().await, server.client().await);

    deploy(&server, &format!("{old}{new}"));
    eventually("the new token", async || {
        assert_eq!(code(&with_old, "old").await, Code::Ok);
        code(&with_new, "new").await == Code::Ok
    })
    .await;
    deploy(&server, &new);
    eventually("the end of the old token", async || {
        assert_eq!(code(&with_new, "new").await, Code::Ok);
        code(&with_old, "old").await == Code::Unauthenticated
    })
    .await;
}

#[tokio::test]
async fn callers_that_share_a_connection_are_never_taken_for_each_other() {
    let callers = [("writer", "check"), ("reader", "read")];
    let entries = callers.map(|(name, verb)| entry_with_token(name, name, "*", &[verb]));
    let server = start(&entries.concat()).await;
    let client = server.client().await;
    let expected = [
        ("writer", Code::Ok),
        ("reader", Code::PermissionDenied),
        ("nobody", Code::Unauthenticated),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut calls = Vec::new();
        for _ in 0..random.usize(1..3) {
            calls.extend(vec![random.choice(expected).unwrap(); random.usize(1..4)]);
        }
        let codes = join_all(calls.iter().map(|(token, _)| code(&client, token))).await;
        assert!(calls.iter().map(|(_, code)| code).eq(&codes), "{calls:?}");
    }
}

#[tokio::test]
async fn a_reload_changes_the_rights_of_an_open_connection() {
    let by_network = "  - {name: app, network: 127.0.0.1, domains: [mail], may: [check]}\n";
    let server = start(by_network).await;
    let client = server.client().await;
    assert!(client.allows("mail", &["user=a"]).await);
    deploy(&server, &by_network.replace("check", "read"));
    eventually("the refusal", async || {
        let answer = client.should_rate_limit(request("mail", &["user=a"])).await;
        answer.is_err_and(|status| status.code() == Code::PermissionDenied)
    })
    .await;
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_callers_in_force() {
    let good = entry("app", "*", &["check"]);
    let server = start(&good).await;
    let client = server.client().await;
    for (entries, is_ok) in [(good.replace("check", "chek"), 0), (good.clone(), 1)] {
        deploy(&server, &entries);
        eventually("the load", async || {
            assert_eq!(code(&client, &token_of("app")).await, Code::Ok);
            metric(&server, "headgate_callers_last_load_ok").await == is_ok
        })
        .await;
    }
    let line = server.process.logged("refused new callers").await;
    assert!(line.contains("chek"), "{line}");
}

#[tokio::test]
async fn a_bad_or_missing_file_ends_the_process() {
    let pasted = "  - {name: app, token_sha256: secret-of-app, domains: [a], may: [check]}\n";
    let missing = with_callers("").env("HEADGATE_CALLERS_FILE", "absent.yaml");
    for (builder, cause) in [
        (with_callers(pasted), "callers.yaml:2: `token_sha256`"),
        (missing, "cannot read absent.yaml"),
    ] {
        let process = builder.spawn();
        assert!(!process.exited().await.success());
        let log = process.log();
        assert!(log.contains(cause) && !log.contains("secret-of"), "{log}");
    }
}

#[tokio::test]
async fn the_token_command_prints_an_entry_that_works() {
    let (exit_code, printed) = headgate(&[], &["token"]);
    assert_eq!(exit_code, 0);
    let mut words = printed.split_whitespace();
    let shown = words.find(|word| word.starts_with("hg_")).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("support.token");
    let file = file.to_str().unwrap();
    let command = "token support --domains shop-*,web --may read,manage --out";
    let command: Vec<_> = command.split(' ').chain([file]).collect();
    let (_, saved) = headgate(&[], &command);
    assert!(!saved.contains("hg_"), "{saved}");
    let mode = std::fs::metadata(file).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_ran(headgate(&[], &command), 2, &["cannot create"]);

    let server = start(&format!("{}\n{saved}", printed.lines().last().unwrap())).await;
    assert_eq!(code(&server.client().await, shown).await, Code::Ok);
    let url = server.url("");
    let run = |command: &str| {
        let flags = ["--server", &url, "--token-file", file];
        headgate(&[], &command.split(' ').chain(flags).collect::<Vec<_>>())
    };
    assert_ran(run("usage shop-eu user=a"), 0, &["1000000"]);
    assert_ran(run("reset shop-eu user=a"), 0, &["cleared"]);
    assert_ran(run("reset mail user=a"), 2, &["403", "mail"]);
    assert_ran(run("ask shop-eu user=a"), 2, &["403", "`check`"]);
}
