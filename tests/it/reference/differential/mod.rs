//! Headgate beside a real envoyproxy/ratelimit. docs/migration.md says how to run these tests.

mod random;
mod reference;
mod stats;

use std::collections::{BTreeMap, BTreeSet};
use std::time::UNIX_EPOCH;

use futures_util::future::{join, join_all};
use prost_types::value::Kind;

use self::random::{BY_THE_SECOND, LOCAL_CACHE, Round, STOP_INCREMENT};
use self::reference::Reference;
use self::stats::{Counters, Stats};
use crate::support::calls::{Code, Grpc, RateLimitResponse};
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::process::free_port;
use crate::support::valkey::{REDIS, Valkey};

const CALLS_IN_A_ROUND: usize = 500;

/// Only a round that differed across the end of a window is played again.
const ATTEMPTS: usize = 5;

/// Where Headgate counts. The reference always counts in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Counting {
    EnvoyKeys,
    OwnKeys,
    Memory,
}

/// What the rounds share. In each pair, the reference's comes first.
struct Bench {
    reference: Reference,
    reference_port: u16,
    stores: [Valkey; 2],
    metrics_ports: [u16; 2],
}

/// How much was compared.
#[derive(Debug, Default)]
struct Tally {
    calls: usize,
    refused: usize,
    counters: usize,
    keys: usize,
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn number_from(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{variable} must be a whole number"))
    })
}

/// A server with only the reference's settings, so that either program can run with them.
fn configured(files: &[(String, String)], store: &Valkey) -> Builder {
    let server = files
        .iter()
        .fold(Headgate::builder(), |server, (name, text)| {
            server.file(&format!("ratelimit/config/{name}"), text)
        });
    let root = server.folder().to_owned();
    server.env("RUNTIME_ROOT", root).envs([
        ("RUNTIME_SUBDIRECTORY", "ratelimit"),
        ("RUNTIME_WATCH_ROOT", "false"),
        ("USE_STATSD", "false"),
        ("REDIS_SOCKET_TYPE", "tcp"),
        ("REDIS_URL", &store.address()),
    ])
}

/// Go varies the spaces in the text of a message from build to build.
fn close_spaces(value: &mut prost_types::Value) {
    match &mut value.kind {
        Some(Kind::StringValue(text)) => *text = text.replace("  ", " "),
        Some(Kind::StructValue(object)) => object.fields.values_mut().for_each(close_spaces),
        Some(Kind::ListValue(list)) => list.values.iter_mut().for_each(close_spaces),
        _ => {}
    }
}

/// The two servers read the clock apart, so their reset times may differ by the `seconds` that the call took.
fn is_same_answer(
    mut theirs: RateLimitResponse,
    mut ours: RateLimitResponse,
    seconds: u64,
) -> bool {
    let take_resets = |answer: &mut RateLimitResponse| {
        let mut resets = Vec::new();
        for status in &mut answer.statuses {
            if let Some(reset) = &mut status.duration_until_reset {
                resets.push(std::mem::take(&mut reset.seconds));
            }
        }
        let headers = answer.response_headers_to_add.iter_mut();
        for header in headers.chain(&mut answer.request_headers_to_add) {
            if header.key.ends_with("Reset") {
                resets.push(std::mem::take(&mut header.value).parse().unwrap());
            }
        }
        resets
    };
    let mut resets = take_resets(&mut theirs)
        .into_iter()
        .zip(take_resets(&mut ours));
    if let Some(metadata) = &mut theirs.dynamic_metadata {
        metadata.fields.values_mut().for_each(close_spaces);
    }
    theirs == ours && resets.all(|(theirs, ours)| theirs.abs_diff(ours) <= seconds)
}

fn compare(what: &str, theirs: &Counters, ours: &Counters) -> Result<(), String> {
    let names: BTreeSet<_> = theirs.keys().chain(ours.keys()).collect();
    let differences: Vec<_> = names
        .into_iter()
        .map(|name| (name, theirs.get(name), ours.get(name)))
        .filter(|(_, theirs, ours)| theirs != ours)
        .map(|(name, theirs, ours)| format!("{name}: {theirs:?} there, {ours:?} here"))
        .collect();
    if differences.is_empty() {
        Ok(())
    } else {
        Err(format!("{what} differ:\n{}", differences.join("\n")))
    }
}

/// The counts in a store. A count of zero is the same as no key.
fn keys(store: &Valkey) -> Counters {
    let mut names = store.keys();
    names.retain(|name| !name.is_empty() && !name.contains(BY_THE_SECOND));
    let mut command = vec!["MGET"];
    command.extend(names.iter().map(String::as_str));
    let counts = store.cli(&command);
    let counts = counts.lines().map(|count| count.parse().unwrap());
    let pairs = names.iter().cloned().zip(counts);
    pairs.filter(|(_, count)| *count > 0).collect()
}

/// The counters of a server that has answered `calls` calls. It reports them in the background and in any
/// order, so only the third report from now is sure to follow a whole one.
async fn settled(stats: &Stats, client: &Grpc, calls: u64) -> Counters {
    for more in 1..=3 {
        client.ask("one", &["unknown=v"]).await;
        eventually("a report", async || stats.calls().await == calls + more).await;
    }
    stats.read().await
}

impl Bench {
    async fn start() -> Self {
        Self {
            reference: Reference::from_environment(),
            reference_port: free_port(),
            stores: [
                Valkey::start_with(REDIS, &[]).await,
                Valkey::start_with(REDIS, &[]).await,
            ],
            metrics_ports: [free_port(), free_port()],
        }
    }

    async fn play(&self, seed: u64, round: &Round) -> Result<Tally, String> {
        let countings = [Counting::EnvoyKeys, Counting::OwnKeys, Counting::Memory];
        let counting = countings[seed as usize % countings.len()];
        let stats = if seed.is_multiple_of(2) {
            [Stats::statsd().await, Stats::statsd().await]
        } else {
            self.metrics_ports.map(Stats::prometheus)
        };
        let [their_settings, our_settings] = [0, 1].map(|side| {
            self.stores[side].run("FLUSHALL");
            let server = configured(&round.files, &self.stores[side]);
            stats[side].configure(server).envs(round.env.clone())
        });
        let our_settings = match counting {
            Counting::EnvoyKeys => our_settings.env("HEADGATE_KEY_FORMAT", "envoy"),
            Counting::OwnKeys => our_settings,
            Counting::Memory => our_settings.env("BACKEND_TYPE", "memory"),
        };
        let ((_reference, theirs), headgate) = join(
            self.reference.start(&their_settings, self.reference_port),
            our_settings.start(),
        )
        .await;
        let ours = headgate.client().await;
        // The reference has had this call too.
        ours.ask("probe", &["k=v"]).await;

        let mut tally = Tally::default();
        for call in &round.calls {
            let start = now();
            let (expected, got) = join(
                theirs.should_rate_limit(call.clone()),
                ours.should_rate_limit(call.clone()),
            )
            .await;
            let (expected, got) = (expected.unwrap(), got.unwrap());
            if !is_same_answer(expected.clone(), got.clone(), now() - start) {
                return Err(format!(
                    "call {} with {counting:?}: {call:?}\nthere: {expected:?}\n here: {got:?}",
                    tally.calls
                ));
            }
            tally.calls += 1;
            tally.refused += usize::from(got.overall_code() == Code::OverLimit);
        }

        let calls = round.calls.len() as u64 + 1;
        let (mut expected, mut got) = join(
            settled(&stats[0], &theirs, calls),
            settled(&stats[1], &ours, calls),
        )
        .await;
        for counters in [&mut expected, &mut got] {
            counters.retain(|name, _| !is_known_to_differ(name, round));
        }
        compare("metrics", &expected, &got)?;
        tally.counters = got.len();

        // A local cache keeps hits from the store for as long as it remembers, which differs.
        if counting == Counting::EnvoyKeys && !round.has(LOCAL_CACHE) {
            let [expected, got] = self.stores.each_ref().map(keys);
            compare("keys", &expected, &got)?;
            tally.keys = got.len();
        }
        Ok(tally)
    }
}

/// Each of these is a row in docs/migration.md.
fn is_known_to_differ(counter: &str, round: &Round) -> bool {
    let counts_uncharged_hits = counter.contains("within_limit") || counter.contains("near_limit");
    // The reference's Prometheus pattern for nested rules also matches `over_limit_with_local_cache`.
    let counts_cached_hits_twice = counter.contains("over_limit{") && counter.contains("key2=");
    counter.contains("with_local_cache")
        || (round.has(STOP_INCREMENT) && counts_uncharged_hits)
        || (round.has(LOCAL_CACHE) && counts_cached_hits_twice)
}

#[tokio::test]
#[ignore = "needs RATELIMIT_REFERENCE"]
async fn random_rules_and_calls_get_the_same_answers_metrics_and_keys() {
    let bench = Bench::start().await;
    let first_seed = number_from("DIFFERENTIAL_SEED", 0);
    let rounds = number_from("DIFFERENTIAL_CALLS", 100_000).div_ceil(CALLS_IN_A_ROUND as u64);
    let mut total = Tally::default();
    let mut failures = BTreeMap::new();
    for seed in first_seed..first_seed + rounds {
        for attempt in 1..=ATTEMPTS {
            let start = now();
            let round = Round::new(seed, CALLS_IN_A_ROUND, bench.reference.features, start);
            match bench.play(seed, &round).await {
                Ok(tally) => {
                    total.calls += tally.calls;
                    total.refused += tally.refused;
                    total.counters += tally.counters;
                    total.keys += tally.keys;
                }
                Err(_)
                    if attempt < ATTEMPTS
                        && start / round.shortest_window != now() / round.shortest_window =>
                {
                    continue;
                }
                Err(difference) => {
                    let (env, files) = (&round.env, &round.files);
                    println!("seed {seed}: {difference}\n{env:?}\n{files:?}\n");
                    failures.insert(seed, difference);
                }
            }
            break;
        }
    }
    println!("{:?} agreed on {total:?}", bench.reference.features);
    assert!(
        failures.is_empty(),
        "these seeds differ: {:?}",
        failures.keys()
    );
}

#[tokio::test]
#[ignore = "needs RATELIMIT_REFERENCE"]
async fn both_servers_share_one_exact_count_on_one_redis() {
    const LIMIT: u32 = 1000;
    const CALLERS: usize = 20;
    const CALLS_EACH: usize = 100;
    let reference = Reference::from_environment();
    let store = Valkey::start_with(REDIS, &[]).await;
    let rules = format!(
        "{{domain: shop, descriptors: [{{key: user, rate_limit: {{unit: year, requests_per_unit: {LIMIT}}}}}]}}"
    );
    let settings = || configured(&[("shop.yaml".into(), rules.clone())], &store);
    let their_settings = settings();
    let (_reference, theirs) = reference.start(&their_settings, free_port()).await;
    let headgate = settings().args(["--key-format", "envoy"]).start().await;
    let ours = headgate.client().await;

    let spend = async |client: &Grpc| {
        let mut remainders = Vec::new();
        for _ in 0..CALLS_EACH {
            let answer = client.ask("shop", &["user=ada"]).await;
            if answer.overall_code() == Code::Ok {
                remainders.push(answer.statuses[0].limit_remaining);
            }
        }
        remainders
    };
    // Each server gets a call first, so that both admit some however the machine is loaded.
    let first_calls = join(
        theirs.ask("shop", &["user=ada"]),
        ours.ask("shop", &["user=ada"]),
    )
    .await;
    let callers = [&theirs, &ours].into_iter().cycle().take(CALLERS);
    let mut remainders = join_all(callers.map(spend)).await.concat();
    remainders.extend([first_calls.0, first_calls.1].map(|it| it.statuses[0].limit_remaining));
    remainders.sort_unstable();
    assert_eq!(remainders, Vec::from_iter(0..LIMIT));
    let counts: Vec<_> = keys(&store).into_values().collect();
    assert_eq!(counts, [(CALLERS * CALLS_EACH + 2) as u64]);
}
