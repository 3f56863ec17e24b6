//! The ledger through outages and behind proxies: it is exact where a replica lived to know, and names the rest.

use futures_util::future::join_all;

use super::*;
use crate::support::process::Signal;
use crate::support::shards::{HashTags, Proxy, Shards};
use crate::support::valkey::{VALKEY, Valkey};

async fn lasting_valkey() -> Valkey {
    Valkey::start_with(VALKEY, &["--appendonly", "yes"]).await
}

async fn replica(url: &str, flags: &[&str]) -> Headgate {
    let server = server()
        .store(url)
        .args(["--on-store-failure", "allow", "--drain-delay", "0s"])
        .args(flags)
        .start()
        .await;
    ready(&server).await;
    ledger(&server).await;
    server
}

/// Makes one call for each of so many thousand clients.
async fn call_thousands(server: &Headgate, thousands: usize) {
    let client = server.client().await;
    for call in 0..thousands {
        let tenants: Vec<_> = (0..1000)
            .map(|number| format!("tenant={call}-{number}"))
            .collect();
        assert!(
            client
                .allows(
                    "shop",
                    &tenants.iter().map(String::as_str).collect::<Vec<_>>()
                )
                .await
        );
    }
}

#[tokio::test]
async fn an_outage_over_a_hundred_thousand_clients_is_held_and_written_afterwards() {
    let mut valkey = lasting_valkey().await;
    let server = replica(&valkey.url(), &[]).await;
    valkey.process.kill();
    call_thousands(&server, 100).await;
    // Further calls of known clients take no more memory, so the outage's length does not matter.
    call_thousands(&server, 20).await;
    valkey.restart().await;

    let (mut query, mut rows, mut used) = (
        json!({"domain": "shop", "limit": "calls", "page_size": 10000}),
        0,
        0,
    );
    assert_eq!(losses(&ledger(&server).await), [""; 0]);
    loop {
        let page = server.admin("/v1/ledger", query.clone()).await.json();
        for row in page["rows"].as_array().unwrap() {
            (rows, used) = (rows + 1, used + row["used"].as_u64().unwrap());
        }
        query["page_token"] = page["next_page_token"].clone();
        if query["page_token"].as_str().unwrap_or_default().is_empty() {
            break;
        }
    }
    assert_eq!((rows, used), (100_000, 120_000));
}

#[tokio::test]
async fn past_the_bound_on_memory_there_is_an_overflow_gap() {
    let mut valkey = lasting_valkey().await;
    let server = replica(&valkey.url(), &["--max-memory", "64MiB"]).await;
    valkey.process.kill();
    call_thousands(&server, 20).await;
    server.process.logged("calls go unbilled").await;
    assert!(
        server
            .metric("headgate_ledger_gaps_total", &[("cause", "overflow")])
            .await
            > 0.0
    );
    valkey.restart().await;
    assert!(losses(&ledger(&server).await).contains(&"overflow"));
}

#[tokio::test]
async fn a_replica_that_stops_while_cut_off_says_so_and_the_others_name_its_gap() {
    let valkey = Valkey::start().await;
    let relay = crate::support::relay::Relay::to(valkey.port).await;
    let (near, far) = (
        replica(&valkey.url(), &[]).await,
        replica(
            &relay.url(),
            &["--store-timeout", "1s", "--drain-timeout", "2s"],
        )
        .await,
    );
    drop(relay);
    assert_eq!(
        far.client()
            .await
            .admitted(2, "shop", &["tenant=acme"])
            .await,
        2
    );
    far.process.signal(Signal::TERM);
    assert!(
        far.process
            .logged("stopped with usage")
            .await
            .contains("hits=2")
    );
    eventually("the gap's metric", async || {
        near.metric("headgate_ledger_gaps_total", &[("cause", "replica_lost")])
            .await
            == 1.0
    })
    .await;
    assert_eq!(losses(&ledger(&near).await), ["replica_lost"]);
}

#[tokio::test]
async fn bills_and_credit_are_exact_behind_a_proxy_with_hash_tags() {
    for proxy in [
        Proxy::Envoy(HashTags::Honoured),
        Proxy::Twemproxy(HashTags::Honoured),
    ] {
        let shards = Shards::behind(proxy).await;
        let replicas = [
            replica(&shards.url(), &[]).await,
            replica(&shards.url(), &[]).await,
        ];
        assert_eq!(
            replicas[0]
                .admin("/v1/clients/credit", top_up("acme", 50, "1"))
                .await
                .status,
            200
        );
        eventually("the credit", async || {
            replicas[1].usage("shop", "tenant=acme").await[0]["credit"] == 50
        })
        .await;
        let callers = replicas.iter().cycle().take(8).map(async |replica| {
            replica
                .client()
                .await
                .admitted(20, "shop", &["tenant=acme"])
                .await
        });
        assert_eq!(join_all(callers).await.into_iter().sum::<usize>(), 53);
        eventually("the bill", async || {
            let row = ledger(&replicas[0]).await["rows"][0].take();
            row["used"] == 53 && row["from_credit"] == 50
        })
        .await;
    }
}

#[tokio::test]
async fn credit_that_a_stalled_store_spent_on_failed_calls_comes_back() {
    let valkey = Valkey::start().await;
    let server = replica(&valkey.url(), &["--store-timeout", "1s"]).await;
    server.write_rules(&format!("{RULES}on_store_failure: error\n"));
    eventually("the policy", async || {
        server
            .metric("ratelimit_service_config_load_success", &[])
            .await
            == 2.0
    })
    .await;
    server
        .admin("/v1/clients/credit", top_up("acme", 100, "1"))
        .await;
    server.run("ask shop tenant=acme --cost 3", 0).await;
    valkey.process.signal(Signal::STOP);
    server.run("ask shop tenant=acme --cost 30", 2).await;
    valkey.process.signal(Signal::CONT);
    // The store runs the call as it wakes, before it answers anything that is sent after.
    ledger(&server).await;
    eventually("the credit", async || {
        server.usage("shop", "tenant=acme").await[0]["credit"] == 100
    })
    .await;
    assert_eq!(server.usage("shop", "tenant=acme").await[0]["used"], 3);
}
