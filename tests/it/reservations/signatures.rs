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
        let allowed = replica.metric("headgate_decisions_total", &[("verdict", "allowed")]);
        assert!(allowed.await <= 1.0, "only the reserve was allowed");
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
        // The answer to a reservation that meets no limit waits until the key is published.
        reserve(one, "unlimited=a").await;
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
    eventually("the key", async || !signing_keys(&valkey).is_empty()).await;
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
    eventually("the key", async || !signing_keys(&valkey).is_empty()).await;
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

#[tokio::test]
async fn a_replica_keeps_the_key_of_one_whose_reservation_it_has_settled() {
    let valkey = Valkey::start().await;
    let replicas = two_replicas(&valkey.url()).await;
    reserve(&replicas[0], "unlimited=a").await;
    let first = reserve(&replicas[0], "team=a").await;
    let second = reserve(&replicas[0], "team=a").await;
    replicas[0].process.kill();
    valkey.run("CONFIG SET slowlog-log-slower-than 0");
    assert_eq!(
        settle(&replicas[1], &first, 7).await.json()["found"],
        "open"
    );
    let is_read = async || valkey.cli(&["SLOWLOG", "GET", "-1"]).contains("}s1:");
    eventually("the key to be read", is_read).await;

    valkey.run("FLUSHALL");
    let is_charged = async || settle(&replicas[1], &second, 9).await.status == 200;
    eventually("the settle", is_charged).await;
    assert_eq!(used(&replicas[1], "team=a").await, json!([0, 9]));
}

#[tokio::test]
async fn a_key_that_cannot_be_read_makes_a_settle_degraded_and_a_retry_charges_it() {
    let valkey = Valkey::start().await;
    let replicas = two_replicas(&valkey.url()).await;
    reserve(&replicas[0], "unlimited=a").await;
    let text = reserve(&replicas[0], "team=a").await;
    replicas[0].process.kill();
    for key in valkey.keys().iter().filter(|key| !key.contains("}s1:")) {
        valkey.cli(&["DEL", key]);
    }

    // A counter's hash tag has three characters, and a signing key's has more.
    valkey.run("ACL SETUSER default resetkeys ~hg1:{???}* ~*probe*");
    let reply = settle(&replicas[1], &text, 7).await;
    assert_eq!(reply.json(), json!({"found": "unknown", "degraded": true}));
    assert_eq!(used(&replicas[1], "team=a").await, json!([0, 0]));
    let failures = replicas[1].metric("headgate_store_failures_total", &[("cause", "rejected")]);
    assert_eq!(failures.await, 1.0);

    valkey.run("ACL SETUSER default allkeys");
    let reply = settle(&replicas[1], &text, 7).await;
    assert_eq!(reply.json(), json!({"found": "unknown", "degraded": false}));
    assert_eq!(used(&replicas[1], "team=a").await, json!([0, 7]));
}

/// Callers hold texts, and stores hold keys, across an upgrade.
#[tokio::test]
async fn the_forms_of_a_text_and_of_its_key_are_pinned() {
    const TEXT: &str = "AgoQ0YxiFCsOnLVRBjnGmfX7OhIEam9icxoJCgR0ZWFtCgFhJA_IoP3h9hGgs1zx6efq\
        Uzf0aAy-RNgWCsvpJwho_j7juyBiBnbFVyx1tXpHcy8dO2sXbg";
    const SET_KEY: &str =
        "return redis.call('SET', 'hg1:{o1RKqwxL0R99}s1:240fc8a0fde1f611', string.char(
        240, 152, 46, 140, 127, 21, 181, 118, 187, 184, 54, 176, 27, 89, 204, 102,
        245, 139, 49, 174, 245, 146, 234, 134, 55, 57, 222, 240, 250, 69, 217, 75))";
    let valkey = Valkey::start().await;
    let server = Headgate::with_rules(RULES)
        .store(&valkey.url())
        .start()
        .await;
    let reply = settle(&server, TEXT, 7).await;
    assert!(
        reply.status == 400 && reply.body.contains("no longer kept"),
        "{reply:?}"
    );
    valkey.cli(&["EVAL", SET_KEY, "0"]);
    assert_eq!(settle(&server, TEXT, 7).await.json()["found"], "unknown");
    assert_eq!(used(&server, "team=a").await, json!([0, 7]));
}
