//! Stores that allow less than one plain server does, and what `headgate doctor` says of them.

use super::*;
use crate::commands::check::{assert_ran, headgate};
use crate::support::cluster::Cluster;
use crate::support::process::free_port;
use crate::support::shards::{HashTags, Proxy, Shards};
use crate::support::valkey::{REDIS, STRICT, VALKEY, Valkey};

const CLIENTS: usize = 12;
const LIMIT: usize = 10;
const RULES: &str = "
domain: test
descriptors:
  - {key: plain, rate_limit: {requests_per_unit: 10, unit: year}}
  - key: several
    rate_limits:
      - {algorithm: sliding_log, requests_per_unit: 10, unit: year}
      - {algorithm: token_bucket, requests_per_unit: 1000, unit: year}
  - {key: site, rate_limit: {algorithm: sliding_window, requests_per_unit: 100000, unit: year}}
";

fn doctor(url: &str, more: &[&str]) -> (i32, String) {
    headgate(&[], &[&["doctor", "--store", url], more].concat())
}

/// Checks that two replicas count exactly. Many clients call at once, so that their calls share batches.
async fn counts_exactly(url: &str, arguments: &[&str]) -> [Headgate; 2] {
    let replicas = pair(|| Headgate::with_rules(RULES).store(url).args(arguments)).await;
    let connections = join_all(replicas.iter().map(Headgate::client)).await;
    for key in ["plain", "several"] {
        let clients = (0..CLIENTS).map(async |client| {
            let own = format!("{key}={client}");
            let descriptors = [own.as_str(), "site=all"];
            let callers = connections
                .iter()
                .cycle()
                .take(4)
                .map(|connection| connection.admitted(LIMIT, "test", &descriptors));
            join_all(callers).await.into_iter().sum::<usize>()
        });
        assert_eq!(join_all(clients).await, [LIMIT; CLIENTS], "{key} on {url}");
    }
    let shared = used(&replicas[0], &["site=all", "several=0"]).await;
    assert_eq!(
        shared,
        [2 * CLIENTS * LIMIT, LIMIT, LIMIT].map(|hits| hits as u64),
        "refused calls are charged nothing"
    );
    replicas
}

async fn counts_exactly_behind(proxy: Proxy, reach: &str) {
    let shards = Shards::behind(proxy).await;
    counts_exactly(&shards.url(), &[]).await;
    assert!(
        shards
            .servers
            .iter()
            .all(|server| !server.keys().is_empty()),
        "both shards are in use"
    );
    assert_ran(doctor(&shards.url(), &[]), 0, &[reach]);
}

#[tokio::test]
async fn envoys_proxy_with_hash_tags_gets_a_script_for_each_descriptor() {
    counts_exactly_behind(Proxy::Envoy(HashTags::Honoured), "one-tag").await;
}

#[tokio::test]
async fn envoys_proxy_without_hash_tags_gets_a_script_for_each_limit() {
    counts_exactly_behind(Proxy::Envoy(HashTags::Ignored), "one-key").await;
}

#[tokio::test]
async fn twemproxy_counts_with_and_without_hash_tags() {
    counts_exactly_behind(Proxy::Twemproxy(HashTags::Honoured), "one-tag").await;
    counts_exactly_behind(Proxy::Twemproxy(HashTags::Ignored), "one-key").await;
}

#[tokio::test]
async fn a_proxy_that_ignores_keys_is_not_counted_on() {
    let shards = Shards::behind(Proxy::RoundRobin).await;
    let server = server(&shards.url()).start().await;
    server.process.logged("would not be exact").await;
    assert_eq!(
        Outcome::of(&server.client().await, call("user=a")).await,
        Outcome::Failed
    );
    assert_ran(doctor(&shards.url(), &[]), 1, &["would not be exact"]);
}

#[tokio::test]
async fn a_server_that_wants_one_slot_a_script_counts_at_a_plain_address() {
    let bus_port = free_port().to_string();
    let node = Valkey::start_with(
        VALKEY,
        &["--cluster-enabled", "yes", "--cluster-port", &bus_port],
    )
    .await;
    node.run("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("the node to serve", async || {
        node.cli(&["CLUSTER", "INFO"]).contains("state:ok")
    })
    .await;
    counts_exactly(&node.url(), &[]).await;
    assert_ran(doctor(&node.url(), &[]), 0, &["one-tag"]);
}

#[tokio::test]
async fn a_store_without_time_or_pxat_on_lua_5_4_counts_by_the_replicas_clock() {
    let store = Valkey::start_with(STRICT, &[]).await;
    let replicas = counts_exactly(&store.url(), &[]).await;
    replicas[0].process.logged("counts by its own clock").await;
    assert_eq!(store.statistic("db0:keys="), store.statistic(",expires="));
    assert_ran(
        doctor(&store.url(), &[]),
        0,
        &["each replica's own", "Allow TIME"],
    );
}

#[tokio::test]
async fn an_acl_without_time_counts() {
    for program in [VALKEY, REDIS] {
        let valkey = Valkey::start_with(program, &[]).await;
        valkey.run("ACL SETUSER default -time");
        counts_exactly(&valkey.url(), &[]).await;
    }
}

#[tokio::test]
async fn a_cluster_gets_one_script_for_all_of_a_primarys_slots_under_the_documented_acl() {
    for program in [VALKEY, REDIS] {
        let cluster = Cluster::start(program).await;
        for node in &cluster.nodes {
            node.run(&documented_acl("headgate"));
        }
        let url = cluster.url().replace("://", "://headgate:PASSWORD@");
        let replicas = counts_exactly(&url, &[]).await;

        let scripts = async || {
            replicas[0]
                .metric("headgate_store_batch_calls_count", &[])
                .await
        };
        let clients: Vec<_> = (100..160).map(|client| format!("plain={client}")).collect();
        let before = scripts().await;
        assert!(
            replicas[0]
                .client()
                .await
                .allows(
                    "test",
                    &clients.iter().map(String::as_str).collect::<Vec<_>>()
                )
                .await
        );
        assert_eq!(scripts().await - before, 3.0, "{program}");
        assert!(
            cluster
                .nodes
                .iter()
                .all(|node| node.cli(&["ACL", "LOG"]).is_empty()),
            "{program} denied a command"
        );
        // The doctor comes last, because it also tries the commands that only records need.
        assert_ran(
            doctor(&url, &[]),
            0,
            &["cross-slot", &cluster.nodes[2].address()],
        );
    }
}

#[tokio::test]
async fn a_flag_overrides_the_choice() {
    let valkey = Valkey::start().await;
    let replicas = counts_exactly(&valkey.url(), &["--store-scripts", "one-key"]).await;
    let scripts = async || {
        replicas[0]
            .metric("headgate_store_batch_calls_count", &[])
            .await
    };
    let before = scripts().await;
    assert!(
        replicas[0]
            .client()
            .await
            .allows("test", &["plain=a", "plain=b"])
            .await
    );
    assert_eq!(scripts().await - before, 2.0);
    assert_ran(
        doctor(&valkey.url(), &["--store-scripts", "cross-slot"]),
        2,
        &["needs a Cluster"],
    );
}

#[tokio::test]
async fn the_doctor_names_what_to_change() {
    let valkey = Valkey::start().await;
    let url = valkey.url();
    assert_ran(
        doctor(&url, &[]),
        0,
        &[
            "Valkey 9",
            "Round trip:",
            "noeviction",
            "all-keys",
            "Nothing.",
        ],
    );

    valkey.run("CONFIG SET maxmemory-policy allkeys-lru");
    valkey.run("ACL SETUSER default -lset");
    assert_ran(
        doctor(&url, &[]),
        0,
        &[
            "allkeys-lru",
            "Set `maxmemory-policy noeviction`",
            "Allow LSET",
        ],
    );
    assert_eq!(valkey.statistic("db0:keys="), 0, "the doctor leaves no key");

    valkey.run("ACL SETUSER default -@scripting");
    assert_ran(doctor(&url, &[]), 1, &["NOPERM", "cannot count"]);
    assert_ran(
        doctor(&url, &["--key-format", "envoy"]),
        0,
        &["INCRBY and EXPIRE count", "refused"],
    );

    valkey.run("CONFIG SET requirepass 0pen-sesame");
    let (code, output) = doctor(&url.replace("://", "://:hunter2@"), &[]);
    assert!(
        code == 1 && output.contains("Check the login") && !output.contains("hunter2"),
        "{output}"
    );
    assert_ran(
        doctor(&format!("redis://127.0.0.1:{}", free_port()), &[]),
        1,
        &["Connection refused"],
    );
    assert_ran(doctor("memory", &[]), 2, &["name a store"]);
}
