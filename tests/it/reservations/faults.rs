//! A settle takes effect once, or says that it has not.

use serde_json::{Value, json};

use crate::support::calls::json_request;
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::relay::Relay;
use crate::support::valkey::{VALKEY, Valkey};

const RULES: &str = "
domain: shop
client_keys: [tenant]
descriptors:
  - {key: tenant, rate_limit: {name: tokens, requests_per_unit: 4000000000, unit: year, ledger: {}}}
";

async fn start(url: &str) -> Headgate {
    let server = Headgate::with_rules(RULES)
        .with_admin_token()
        .store(url)
        .start()
        .await;
    eventually("the records", async || {
        server.get("/healthcheck").await.status == 200
    })
    .await;
    server
}

/// Reserves 100 hits for each descriptor, and returns a settle at 30.
async fn reserve(server: &Headgate, descriptors: &[&str]) -> Value {
    let mut check = json_request("shop", descriptors);
    (check["reserve"], check["cost"]) = (true.into(), 100.into());
    json!({"reservation": server.post("/v1/check", &check).await.json()["reservation"], "cost": 30})
}

async fn comes_to_thirty(server: &Headgate) {
    let query =
        json!({"domain": "shop", "limit": "tokens", "entries": [{"key": "tenant", "value": "a"}]});
    eventually("the bill", async || {
        server.admin("/v1/ledger", query.clone()).await.json()["rows"][0]["used"] == 30
    })
    .await;
    assert_eq!(server.usage("shop", "tenant=a").await[0]["used"], 30);
}

#[tokio::test]
async fn a_settle_that_the_store_missed_says_so_and_counts_once_when_it_is_sent_again() {
    let mut valkey = Valkey::start_with(VALKEY, &["--appendonly", "yes"]).await;
    let server = start(&valkey.url()).await;
    let settle = reserve(&server, &["tenant=a"]).await;
    valkey.process.kill();
    assert_eq!(
        server.post("/v1/settle", &settle).await.json()["degraded"],
        true
    );
    valkey.restart().await;
    eventually("the settle", async || {
        server.post("/v1/settle", &settle).await.json()["degraded"] == false
    })
    .await;
    comes_to_thirty(&server).await;
}

#[tokio::test]
async fn a_settle_whose_reply_is_lost_counts_once() {
    let valkey = Valkey::start().await;
    let relay = Relay::to(valkey.port).await;
    let server = start(&relay.url()).await;
    let settle = reserve(&server, &["tenant=a"]).await;
    tokio::join!(relay.cut_a_reply(), server.post("/v1/settle", &settle));
    comes_to_thirty(&server).await;
}

#[tokio::test]
async fn a_replica_that_has_not_read_the_records_still_settles() {
    let valkey = Valkey::start().await;
    let first = start(&valkey.url()).await;
    let settle = reserve(&first, &["tenant=a"]).await;
    valkey.run("ACL SETUSER unread on nopass +@all ~* &* -hmget");
    let unread = Headgate::with_rules(RULES)
        .store(&valkey.url().replace("://", "://unread:any@"))
        .start()
        .await;
    unread
        .process
        .logged("cannot follow clients' records")
        .await;
    assert_eq!(
        unread.post("/v1/settle", &settle).await.json(),
        json!({"found": "open", "degraded": false})
    );
    valkey.run("ACL SETUSER unread +hmget");
    comes_to_thirty(&first).await;
}

#[tokio::test]
async fn in_memory_a_settle_is_remembered_after_many_others() {
    let server = start("memory").await;
    let settle = reserve(&server, &["tenant=a"]).await;
    server.post("/v1/settle", &settle).await;
    for _ in 0..17 {
        let others = reserve(&server, &["tenant=b"; 1000]).await;
        assert_eq!(
            server.post("/v1/settle", &others).await.json()["found"],
            "open"
        );
    }
    assert_eq!(
        server.post("/v1/settle", &settle).await.json()["found"],
        "ended"
    );
    comes_to_thirty(&server).await;
}

#[tokio::test]
async fn a_grant_takes_a_size_past_32_bits() {
    let server = start("memory").await;
    server
        .run(
            "client grant shop tenant=a --limit tokens --hits 1000000000 --id 1",
            0,
        )
        .await;
    assert_eq!(
        server.usage("shop", "tenant=a").await[0]["size"],
        5_000_000_000_u64
    );
}
