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
