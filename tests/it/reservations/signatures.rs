//! Telling a forged reservation from a genuine one that the store does not know.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::calls::{Reply, json_request};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::shards::{HashTags, Proxy, Shards};
use crate::support::stores::{Store, on_every_store};
use crate::support::valkey::{VALKEY, Valkey};

const RULES: &str = "
domain: jobs
secret_keys: [api_key]
descriptors:
  - key: team
    rate_limits: &limits
      - {name: slots, algorithm: in_flight, max: 3}
      - {name: tokens, requests_per_unit: 1000, unit: year}
  - {key: api_key, rate_limits: *limits}
";
const DIGEST_BYTES: usize = 12;

on_every_store!(
    a_text_that_is_rewritten_with_its_digest_gets_an_error_and_changes_nothing,
    another_replica_charges_a_genuine_reservation_that_the_store_has_lost,
);

async fn reserve(replica: &Headgate, descriptor: &str) -> String {
    let mut call = json_request("jobs", &[descriptor]);
    (call["cost"], call["reserve"]) = (100.into(), true.into());
    let answer = replica.post("/v1/check", &call).await.json();
    answer["reservation"].as_str().unwrap().into()
}

async fn settle(replica: &Headgate, text: &str, cost: u32) -> Reply {
    let request = json!({"reservation": text, "cost": cost});
    replica.post("/v1/settle", &request).await
}

async fn used(replica: &Headgate, descriptor: &str) -> Value {
    let limits = replica.usage("jobs", descriptor).await;
    json!([limits[0]["used"], limits[1]["used"]])
}

/// What someone who knows the format can make of a text: each byte changed in turn, and a field added.
fn rewritten(text: &str) -> Vec<String> {
    let mut original = URL_SAFE_NO_PAD.decode(text).unwrap();
    original.truncate(original.len() - DIGEST_BYTES);
    let with_digest = |bytes: &[u8]| {
        URL_SAFE_NO_PAD.encode([bytes, &blake3::hash(bytes).as_bytes()[..DIGEST_BYTES]].concat())
    };
    assert_eq!(with_digest(&original), text);

    let mut texts = vec![with_digest(
        &[&original[..1], &[15 << 3, 0], &original[1..]].concat(),
    )];
    for position in 0..original.len() {
        let mut bytes = original.clone();
        // This turns the client `a` into `b`.
        bytes[position] ^= 3;
        texts.push(with_digest(&bytes));
    }
    texts
}

async fn assert_all_are_refused(replica: &Headgate, texts: &[String]) {
    for text in texts {
        let renewal = replica
            .post("/v1/renew", &json!({"reservation": text}))
            .await;
        for reply in [settle(replica, text, 500).await, renewal] {
            assert!(
                reply.status == 400 && reply.body.contains("not a reservation"),
                "{reply:?}"
            );
        }
    }
}

async fn a_text_that_is_rewritten_with_its_digest_gets_an_error_and_changes_nothing(store: &Store) {
    let replicas = store.replicas(RULES).await;
    let text = reserve(&replicas[0], "team=a").await;
    for replica in &replicas {
        assert_all_are_refused(replica, &rewritten(&text)).await;
        assert_eq!(used(replica, "team=a").await, json!([1, 100]));
        assert_eq!(used(replica, "team=b").await, json!([0, 0]));
    }
    let reply = settle(replicas.last().unwrap(), &text, 7).await;
    assert_eq!(reply.json(), json!({"found": "open", "degraded": false}));
}

async fn another_replica_charges_a_genuine_reservation_that_the_store_has_lost(store: &Store) {
    for client in ["team=a", "api_key=hunter2"] {
        let replicas = store
            .replicas_of(|| Headgate::with_rules(RULES).with_admin_token())
            .await;
        let (one, other) = (&replicas[0], replicas.last().unwrap());
        let text = reserve(one, client).await;
        let reset = one
            .admin("/v1/reset", json_request("jobs", &[client]))
            .await;
        assert_eq!(reset.status, 200);

        for found in ["unknown", "ended"] {
            let reply = settle(other, &text, 7).await;
            assert_eq!(reply.json(), json!({"found": found, "degraded": false}));
            assert_eq!(used(one, client).await, json!([0, 7]));
        }
    }
}

fn signing_keys(valkey: &Valkey) -> Vec<String> {
    let mut keys = valkey.keys();
    keys.retain(|key| key.contains("}s1:"));
    keys
}

async fn two_replicas(url: &str) -> Vec<Headgate> {
    join_all((0..2).map(|_| Headgate::with_rules(RULES).store(url).start())).await
}

#[tokio::test]
async fn a_replica_publishes_its_key_with_its_first_reservation_and_again_when_the_store_is_emptied()
 {
    let valkey = Valkey::start().await;
    let replicas = two_replicas(&valkey.url()).await;
    assert_eq!(signing_keys(&valkey), [""; 0]);
    let text = reserve(&replicas[0], "team=a").await;
    let [key] = &signing_keys(&valkey)[..] else {
        panic!("{:?}", valkey.keys())
    };
    assert_eq!(valkey.cli(&["STRLEN", key]), "32");
    let days_kept = valkey
        .cli(&["TTL", key])
        .parse::<u32>()
        .unwrap()
        .div_ceil(86_400);
    assert_eq!(days_kept, 7);

    valkey.run("FLUSHALL");
    eventually("the key", async || !signing_keys(&valkey).is_empty()).await;
    assert_eq!(
        settle(&replicas[1], &text, 7).await.json()["found"],
        "unknown"
    );
    assert_eq!(used(&replicas[1], "team=a").await, json!([0, 7]));
}

#[tokio::test]
async fn an_open_reservation_is_settled_without_its_key_and_a_forged_one_stores_nothing() {
    let valkey = Valkey::start().await;
    let replicas = two_replicas(&valkey.url()).await;
    let text = reserve(&replicas[0], "team=a").await;
    replicas[0].process.kill();
    valkey.cli(&["DEL", &signing_keys(&valkey)[0]]);

    let stored = || {
        let mut keys = valkey.keys();
        // A connection that is idle writes a key of its own.
        keys.retain(|key| !key.contains("probe"));
        keys.sort();
        keys.iter()
            .map(|key| (key.clone(), valkey.cli(&["--no-raw", "DUMP", key])))
            .collect::<Vec<_>>()
    };
    let before = stored();
    assert_all_are_refused(&replicas[1], &rewritten(&text)).await;
    assert_eq!(stored(), before);

    assert_eq!(settle(&replicas[1], &text, 7).await.json()["found"], "open");
    assert_eq!(used(&replicas[1], "team=a").await, json!([0, 7]));
}

#[tokio::test]
async fn a_reservation_that_met_no_limit_is_verified_behind_a_proxy_without_hash_tags() {
    let shards = Shards::behind(Proxy::Envoy(HashTags::Ignored)).await;
    let replicas = two_replicas(&shards.url()).await;
    let text = reserve(&replicas[0], "unlimited=a").await;
    let reply = settle(&replicas[1], &text, 7).await;
    assert_eq!(reply.json(), json!({"found": "open", "degraded": false}));
    assert_all_are_refused(&replicas[1], &rewritten(&text)).await;
}

#[tokio::test]
async fn a_store_that_repeats_the_key_in_an_error_does_not_get_it_into_the_log() {
    let valkey = Valkey::start_with(VALKEY, &["--rename-command", "EVALSHA", ""]).await;
    let server = Headgate::with_rules(RULES)
        .store(&valkey.url())
        .args(["--on-store-failure", "allow"])
        .start()
        .await;
    reserve(&server, "team=a").await;
    server.process.logged("cannot publish the key").await;
    assert!(
        !server.process.log().contains("}s1:"),
        "{}",
        server.process.log()
    );
}
