//! A backup of any kind of store restores into any other.

use std::fs;

use super::*;
use crate::support::cluster::Cluster;
use crate::support::valkey::{VALKEY, Valkey};

async fn backup(server: &Headgate) -> String {
    let output = server.run("backup", 0).await;
    output
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| format!("{line}\n"))
        .collect()
}

#[tokio::test]
async fn records_bills_balances_and_events_go_from_store_to_store() {
    let mut source = server().start().await;
    set(&source, tenant("acme", json!({"plan": "pro"}))).await;
    source
        .admin("/v1/clients/credit", top_up("acme", 50, "1"))
        .await;
    source
        .client()
        .await
        .admitted(110, "shop", &["tenant=acme"])
        .await;

    let (valkey, cluster) = (Valkey::start().await, Cluster::start(VALKEY).await);
    for (url, used) in [valkey.url(), cluster.url(), "sqlite:other.db".into()]
        .into_iter()
        .zip(110..)
    {
        let target = server()
            .store(&url)
            .file("backup", backup(&source).await)
            .start()
            .await;
        ready(&target).await;
        set(&target, tenant("later", json!({"blocked": true}))).await;
        target.run("restore backup", 0).await;

        has_size(&target, "acme", 100).await;
        assert!(get(&target, "later").await.is_null(), "{url}");
        assert_eq!(billed(&target, "acme").await, used);
        let limit = target.usage("shop", "tenant=acme").await[0].take();
        assert_eq!(
            (&limit["used"], &limit["credit"]),
            (&json!(used), &json!(150 - used)),
            "{url}"
        );
        assert!(
            target
                .run("events shop tenant=acme", 0)
                .await
                .contains("credit.change")
        );
        assert_eq!(
            target
                .admin("/v1/clients/credit", top_up("acme", 50, "1"))
                .await
                .json()["created"],
            false
        );
        assert!(target.client().await.allows("shop", &["tenant=acme"]).await);
        source = target;
    }
}

#[tokio::test]
async fn other_replicas_discard_what_came_after_the_backup_and_a_cut_file_changes_nothing() {
    let valkey = Valkey::start().await;
    let (one, other) = tokio::join!(
        server().store(&valkey.url()).start(),
        server().store(&valkey.url()).start()
    );
    tokio::join!(ready(&one), ready(&other));
    set(&one, tenant("acme", json!({"plan": "pro"}))).await;
    let whole = backup(&one).await;
    set(&one, tenant("acme", json!({"plan": "enterprise"}))).await;
    set(&other, tenant("later", json!({"plan": "pro"}))).await;

    fs::write(
        one.path("backup"),
        &whole[..whole.trim_end().rfind('\n').unwrap()],
    )
    .unwrap();
    one.run("restore backup", 2).await;
    assert_eq!(get(&one, "acme").await["plan"], "enterprise");

    fs::write(one.path("backup"), whole.replace('\n', "\r\n")).unwrap();
    one.run("restore backup", 0).await;
    has_size(&other, "acme", 100).await;
    has_size(&other, "later", 3).await;
}

#[tokio::test]
async fn a_value_that_has_become_secret_is_not_in_a_backup() {
    use base64::prelude::*;
    let server = server().start().await;
    set(&server, tenant("hush", json!({"plan": "pro"}))).await;
    server.client().await.ask("shop", &["tenant=hush"]).await;
    let places = async || {
        let text = backup(&server).await;
        let decoded = text
            .split('"')
            .filter_map(|part| BASE64_STANDARD.decode(part).ok());
        text.matches("hush").count()
            + decoded
                .filter(|bytes| bytes.windows(4).any(|part| part == b"hush"))
                .count()
    };
    assert_eq!(places().await, 4);
    server.write_rules(&RULES.replace("secret_keys: [", "secret_keys: [tenant, "));
    eventually("the value to go", async || places().await == 0).await;

    fs::write(server.path("backup"), backup(&server).await).unwrap();
    server.run("restore backup", 0).await;
    has_size(&server, "hush", 100).await;
    assert_eq!(billed(&server, "hush").await, 1);
}

#[tokio::test]
async fn restored_rows_that_the_store_then_loses_are_a_gap() {
    let valkey = Valkey::start().await;
    let server = server().store(&valkey.url()).start().await;
    ready(&server).await;
    ledger(&server).await;
    server.client().await.ask("shop", &["tenant=acme"]).await;
    let called = jiff::Timestamp::now();
    fs::write(server.path("backup"), backup(&server).await).unwrap();
    server.run("restore backup", 0).await;
    valkey.run("FLUSHALL");
    let time = |gap: &Value, field| {
        gap[field]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    eventually("a gap over the call", async || {
        let gaps = ledger(&server).await["gaps"].take();
        gaps.as_array().unwrap().iter().any(|gap| {
            gap["cause"] == "store_lost" && (time(gap, "from")..time(gap, "to")).contains(&called)
        })
    })
    .await;
}

#[tokio::test]
async fn a_kill_just_after_a_restore_leaves_the_restored_counts() {
    let server = server().start().await;
    let client = server.client().await;
    client.ask("shop", &["tenant=acme"]).await;
    fs::write(server.path("backup"), backup(&server).await).unwrap();
    client.admitted(2, "shop", &["tenant=acme"]).await;
    server.run("restore backup", 0).await;
    let server = server.restart().await;
    ready(&server).await;
    assert_eq!(
        server
            .client()
            .await
            .admitted(3, "shop", &["tenant=acme"])
            .await,
        2
    );
}
