//! Records and ledgers while writers race and the store fails.

use futures_util::future::join_all;

use super::*;
use crate::support::relay::Relay;
use crate::support::sentinel::Sentinel;
use crate::support::valkey::{VALKEY, Valkey};

async fn replica(url: &str) -> Headgate {
    let server = server()
        .store(url)
        .args(["--store-timeout", "2s"])
        .start()
        .await;
    ready(&server).await;
    server
}

#[tokio::test]
async fn writers_on_two_replicas_do_not_undo_each_other() {
    let valkey = Valkey::start().await;
    let replicas = join_all([valkey.url(), valkey.url()].iter().map(|url| replica(url))).await;
    let grant = async |number: usize| {
        let order = json!({"domain": "shop", "entries": [tenant("acme", json!({}))], "limit": "calls", "hits": 1, "id": (number / 2).to_string()});
        replicas[number % 2]
            .admin("/v1/clients/grant", order)
            .await
            .json()["created"]
            .as_bool()
            .unwrap()
    };
    let (created, ..) = tokio::join!(
        join_all((0..40).map(grant)),
        set(&replicas[0], tenant("acme", json!({"plan": "pro"}))),
        set(
            &replicas[1],
            tenant("acme", json!({"note": "from support"}))
        ),
    );
    assert_eq!(created.into_iter().filter(|&created| created).count(), 20);
    for replica in &replicas {
        has_size(replica, "acme", 120).await;
        eventually("the note", async || {
            get(replica, "acme").await["note"] == "from support"
        })
        .await;
    }
}

#[tokio::test]
async fn a_replica_that_is_cut_off_keeps_its_records_and_catches_up() {
    let valkey = Valkey::start().await;
    let relay = Relay::to(valkey.port).await;
    let (near, far) = (replica(&valkey.url()).await, replica(&relay.url()).await);
    set(&near, tenant("gone", json!({"blocked": true}))).await;
    eventually("the block", async || {
        get(&far, "gone").await["blocked"] == true
    })
    .await;

    relay.point_to(crate::support::process::free_port());
    relay.silence();
    far.process.logged("cannot follow clients' records").await;
    set(&near, tenant("acme", json!({"plan": "pro"}))).await;
    near.admin(
        "/v1/clients/delete",
        tenant("gone", json!({"domain": "shop"})),
    )
    .await;
    assert!(!far.client().await.allows("shop", &["tenant=gone"]).await);
    let write = far
        .admin(
            "/v1/clients/set",
            json!({"domain": "shop", "clients": [tenant("x", json!({}))]}),
        )
        .await;
    assert_eq!(write.status, 503);

    relay.point_to(valkey.port);
    has_size(&far, "acme", 100).await;
    eventually("the delete", async || get(&far, "gone").await.is_null()).await;
    assert!(get(&far, "x").await.is_null());
}

#[tokio::test]
async fn a_failover_keeps_what_the_new_primary_has() {
    let store = Sentinel::start(VALKEY).await;
    let server = replica(&store.url()).await;
    set(&server, tenant("acme", json!({"plan": "pro"}))).await;
    store.replica.caught_up_with(&store.primary).await;
    store.kill_primary();

    let change = json!({"domain": "shop", "clients": [tenant("acme", json!({"note": "later"}))]});
    eventually("a write", async || {
        server.admin("/v1/clients/set", change.clone()).await.status == 200
    })
    .await;
    let record = get(&replica(&store.url()).await, "acme").await;
    assert_eq!(
        json!([record["plan"], record["note"]]),
        json!(["pro", "later"])
    );
    assert_eq!(
        server.metric("headgate_client_records_lost", &[]).await,
        0.0
    );
}

#[tokio::test]
async fn a_store_that_comes_back_empty_gets_its_records_and_its_usage_back() {
    let mut valkey = Valkey::start().await;
    let old = replica(&valkey.url()).await;
    for value in ["acme", "globex", "gone"] {
        set(&old, tenant(value, json!({"plan": "pro"}))).await;
    }
    old.admin(
        "/v1/clients/delete",
        tenant("gone", json!({"domain": "shop"})),
    )
    .await;
    assert_eq!(
        old.client()
            .await
            .admitted(7, "shop", &["tenant=acme"])
            .await,
        7
    );
    assert_eq!(billed(&old, "acme").await, 7);

    valkey.restart().await;
    old.process
        .logged("this replica has written them back")
        .await;
    let new = replica(&valkey.url()).await;
    has_size(&new, "globex", 100).await;
    assert!(get(&new, "gone").await.is_null());
    eventually("the usage", async || billed(&new, "acme").await == 7).await;
    // The next call finds its counter missing, and the ledger mends that.
    assert!(new.client().await.allows("shop", &["tenant=acme"]).await);
    eventually("the count", async || {
        new.usage("shop", "tenant=acme").await[0]["used"] == 8
    })
    .await;
}

#[tokio::test]
async fn until_it_has_read_the_records_a_replica_answers_by_the_failure_policy() {
    let valkey = Valkey::start().await;
    valkey.run("ACL SETUSER default -hmget");
    let server = server()
        .store(&valkey.url())
        .args(["--on-store-failure", "deny"])
        .start()
        .await;
    server
        .process
        .logged("cannot follow clients' records")
        .await;
    assert!(!server.client().await.allows("shop", &["tenant=acme"]).await);
    let (_, report) = server.command(&["doctor", "--store", &valkey.url()]).await;
    assert!(
        report.contains("allow HMGET") && report.contains("AOF is off"),
        "{report}"
    );

    valkey.run("ACL SETUSER default +hmget");
    ready(&server).await;
    assert!(server.client().await.allows("shop", &["tenant=acme"]).await);
}
