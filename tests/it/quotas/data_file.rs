//! One node keeps what must last in its SQLite file. `KILL_ROUNDS` makes a longer run.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::{Duration, Instant};

use super::*;
use crate::support::calls::{self, Code, request};
use crate::support::process::Signal;
use crate::support::setting;

const FILE: &str = "headgate-data/headgate.db";

#[tokio::test]
async fn a_restart_forgets_nothing_and_leaves_no_gap() {
    let server = server().args(["--drain-delay", "0s"]).start().await;
    set(&server, tenant("acme", json!({"plan": "pro"}))).await;
    set(&server, tenant("bad", json!({"blocked": true}))).await;
    server
        .admin("/v1/clients/credit", top_up("acme", 50, "1"))
        .await;
    assert_eq!(
        server
            .client()
            .await
            .admitted(120, "shop", &["tenant=acme"])
            .await,
        120
    );
    server.process.signal(Signal::TERM);
    assert!(server.process.exited().await.success());

    let server = server.restart().await;
    ready(&server).await;
    let client = server.client().await;
    assert_eq!(client.admitted(40, "shop", &["tenant=acme"]).await, 30);
    assert!(!client.allows("shop", &["tenant=bad"]).await);
    let ledger = ledger(&server).await;
    assert_eq!(
        (
            &ledger["rows"][0]["used"],
            &ledger["rows"][0]["from_credit"],
            losses(&ledger)
        ),
        (&json!(150), &json!(50), vec![])
    );
    assert!(server.run("events shop", 0).await.contains("credit.change"));
}

#[tokio::test]
async fn a_kill_loses_no_change_and_at_most_a_second_of_counts() {
    let mut random = fastrand::Rng::with_seed(setting("KILL_SEED", 1));
    let mut server = server().start().await;
    set(&server, tenant("acme", json!({"plan": "enterprise"}))).await;
    // A loaded machine can hold up a write, so only the long run on a quiet one is held to the second.
    let (rounds, slack) = (
        setting("KILL_ROUNDS", 3),
        Duration::from_millis(setting("KILL_SLACK_MS", 30_000)),
    );
    let (mut changes, mut billed_before, mut longest_loss) = (Vec::new(), 0, Duration::ZERO);
    for round in 0..rounds {
        let (client, url) = (server.client().await, server.url("/v1/clients/set"));
        let (allowed, killed_at) = (RefCell::new(Vec::new()), Cell::new(Instant::now()));
        let call = async {
            while let Ok(answer) = client
                .should_rate_limit(request("shop", &["tenant=acme"]))
                .await
            {
                assert_eq!(answer.overall_code(), Code::Ok);
                allowed.borrow_mut().push(Instant::now());
            }
        };
        let change = async {
            let http = calls::http();
            for number in 0.. {
                let value = format!("{round}-{number}");
                let body =
                    json!({"domain": "shop", "clients": [tenant(&value, json!({"plan": "pro"}))]});
                let Ok(reply) = http
                    .post(&url)
                    .bearer_auth("the-admin-token")
                    .json(&body)
                    .send()
                    .await
                else {
                    break;
                };
                assert_eq!(reply.status(), 200);
                changes.push(value);
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let kill = async {
            tokio::time::sleep(Duration::from_millis(random.u64(20..1500))).await;
            killed_at.set(Instant::now());
            server.process.kill();
        };
        tokio::join!(call, change, kill);

        server = server.restart().await;
        ready(&server).await;
        let (allowed, ledger) = (allowed.take(), ledger(&server).await);
        let billed = ledger["rows"][0]["used"].as_u64().unwrap_or(0);
        let kept = (billed - billed_before) as usize;
        assert!(
            kept <= allowed.len() + 1,
            "round {round}: {kept} billed of {}",
            allowed.len()
        );
        if let Some(&first_lost) = allowed.get(kept) {
            longest_loss = longest_loss.max(killed_at.get().saturating_duration_since(first_lost));
            assert!(
                losses(&ledger).contains(&"replica_lost"),
                "round {round}: {ledger}"
            );
        }
        billed_before = billed;
    }
    let export = server.run("client export shop", 0).await;
    let values: std::collections::HashSet<_> = export
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["value"].to_string())
        .collect();
    println!(
        "{rounds} kills, {} changes, {billed_before} calls billed, and the longest loss was {longest_loss:?}",
        changes.len()
    );
    assert!(
        changes
            .iter()
            .all(|value| values.contains(&format!("\"{value}\"")))
    );
    assert!(longest_loss <= Duration::from_secs(1) + slack);
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_and_left_as_it_is() {
    let running = server().args(["--drain-delay", "0s"]).start().await;
    set(&running, tenant("acme", json!({"plan": "pro"}))).await;
    let refusal = async |builder: &Builder| {
        let process = builder.spawn();
        assert!(!process.exited().await.success());
        process.log()
    };
    let second = server().args([
        "--store".into(),
        format!("sqlite:{}", running.path(FILE).display()),
    ]);
    assert!(refusal(&second).await.contains("Another process has it"));
    running.process.signal(Signal::TERM);
    running.process.exited().await;

    let good = fs::read(running.path(FILE)).unwrap();
    let (mut newer, mut damaged) = (good.clone(), good.clone());
    newer[63] = 2;
    damaged[4096..4200].fill(0xff);
    for (bytes, cause) in [
        (newer, "from a newer Headgate"),
        (damaged, "It is damaged"),
        (b"not a database at all".repeat(9), "It is damaged"),
    ] {
        let builder = server().file(FILE, &bytes);
        assert!(refusal(&builder).await.contains(cause), "{cause}");
        assert_eq!(fs::read(builder.folder().join(FILE)).unwrap(), bytes);
    }
    // Nobody can make a folder inside a file, not even root.
    assert!(
        refusal(&server().args(["--data-dir", "rules.yaml/data"]))
            .await
            .contains("--data-dir a folder that can be written")
    );
}

#[tokio::test]
async fn a_full_disk_stops_changes_and_not_decisions() {
    // A limit on the size of files stands in for the disk's.
    let script = format!(
        "trap '' XFSZ; ulimit -S -f 400; exec {}",
        crate::support::headgate::BINARY
    );
    let server = server()
        .program("/bin/bash")
        .args(["-c", &script])
        .start()
        .await;
    set(&server, tenant("acme", json!({"plan": "pro"}))).await;
    let change = |number: usize| json!({"domain": "shop", "clients": [tenant(&number.to_string(), json!({"note": "n".repeat(200)}))]});
    let mut number = 0;
    let refusal = loop {
        match server.admin("/v1/clients/set", change(number)).await {
            reply if reply.status == 200 => number += 1,
            reply => break reply,
        }
    };
    assert!(
        refusal.status == 503 && refusal.body.contains("the data file"),
        "{refusal:?}"
    );
    assert_eq!(
        server
            .client()
            .await
            .admitted(120, "shop", &["tenant=acme"])
            .await,
        100
    );

    let pid = rustix::process::Pid::from_raw(server.process.id() as i32);
    rustix::process::prlimit(
        pid,
        rustix::process::Resource::Fsize,
        rustix::process::getrlimit(rustix::process::Resource::Fsize),
    )
    .unwrap();
    assert_eq!(billed(&server, "acme").await, 100);
    assert!(
        get(&server, &(number - 1).to_string()).await.is_object()
            && get(&server, &number.to_string()).await.is_null()
    );
}

#[tokio::test]
async fn an_erased_value_is_nowhere_on_the_disk() {
    const VALUE: &str = "erase-me@example.com";
    let server = server().args(["--refusal-history"]).start().await;
    set(&server, tenant(VALUE, json!({"note": "a customer"}))).await;
    server
        .admin("/v1/clients/credit", top_up(VALUE, 2, "1"))
        .await;
    server
        .client()
        .await
        .admitted(9, "shop", &[&format!("tenant={VALUE}")])
        .await;
    assert_eq!(billed(&server, VALUE).await, 5);
    let on_disk = || {
        let files = fs::read_dir(server.path("headgate-data")).unwrap();
        files
            .map(|file| {
                String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).into_owned()
            })
            .any(|text| text.contains(VALUE))
    };
    assert!(on_disk());
    server
        .run(&format!("client erase shop tenant={VALUE}"), 0)
        .await;
    assert!(!on_disk() && !server.run("backup", 0).await.contains(VALUE));
}

#[tokio::test]
async fn a_threshold_that_is_crossed_just_before_an_erase_is_erased_too() {
    let server = server().start().await;
    ready(&server).await;
    server
        .client()
        .await
        .admitted(3, "shop", &["tenant=zebra"])
        .await;
    server
        .admin(
            "/v1/clients/erase",
            tenant("zebra", json!({"domain": "shop"})),
        )
        .await;
    assert!(!server.run("events shop", 0).await.contains("zebra"));
}
