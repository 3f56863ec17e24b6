//! However calls race, exactly the limit is admitted.

use futures_util::future::join_all;

use crate::support::calls::{Grpc, check_request, json_request};
use crate::support::headgate::Headgate;
use crate::support::rules::{ALGORITHMS, each_algorithm};
use crate::support::stores::{Store, on_both_stores};

const IN_FLIGHT: usize = 256;

on_both_stores!(
    racing_calls_admit_exactly_the_limit,
    racing_refusals_drain_no_other_limit,
    every_api_spends_the_same_counter
);

/// Several to each replica, so that its worker threads race too.
async fn connections(replicas: &[Headgate]) -> Vec<Grpc> {
    join_all(replicas.iter().cycle().take(4).map(Headgate::client)).await
}

/// How many pass of `rounds` calls from each of `IN_FLIGHT` callers.
async fn race(connections: &[Grpc], rounds: usize, descriptors: &[&str]) -> usize {
    let callers = connections.iter().cycle().take(IN_FLIGHT);
    join_all(callers.map(|client| client.admitted(rounds, "test", descriptors)))
        .await
        .into_iter()
        .sum()
}

async fn racing_calls_admit_exactly_the_limit(store: &Store) {
    // It runs out in the middle of a round, with every caller in flight.
    const LIMIT: usize = 2 * IN_FLIGHT + 101;
    let replicas = store.replicas(&each_algorithm(LIMIT)).await;
    let connections = connections(&replicas).await;
    for algorithm in ALGORITHMS {
        assert_eq!(
            race(&connections, 4, &[&format!("{algorithm}=hot")]).await,
            LIMIT,
            "{algorithm}"
        );
    }
}

async fn racing_refusals_drain_no_other_limit(store: &Store) {
    let rules = "
domain: test
descriptors:
  - {key: team, rate_limit: {algorithm: sliding_window, requests_per_unit: 150, unit: year}}
  - {key: export, rate_limit: {algorithm: token_bucket, requests_per_unit: 40, unit: year}}
";
    let replicas = store.replicas(rules).await;
    let connections = connections(&replicas).await;
    assert_eq!(race(&connections, 1, &["team=a", "export=a"]).await, 40);
    assert_eq!(race(&connections, 1, &["team=a"]).await, 110);
}

async fn every_api_spends_the_same_counter(store: &Store) {
    let replicas = store.replicas(&each_algorithm(10)).await;
    let clients = join_all(replicas.iter().map(Headgate::client)).await;
    for algorithm in ALGORITHMS {
        let descriptor = format!("{algorithm}=shared");
        let descriptors = [descriptor.as_str()];
        let over_http = async |server: &Headgate, path| {
            let reply = server.post(path, &json_request("test", &descriptors)).await;
            assert!(matches!(reply.status, 200 | 429), "{reply:?}");
            reply.status == 200
        };
        let call = async |number: usize| {
            let replica = number / 4 % replicas.len();
            match number % 4 {
                0 => clients[replica].allows("test", &descriptors).await,
                1 => {
                    clients[replica]
                        .check(check_request("test", &descriptors))
                        .await
                        .unwrap()
                        .allowed
                }
                2 => over_http(&replicas[replica], "/json").await,
                _ => over_http(&replicas[replica], "/v1/check").await,
            }
        };
        let verdicts = join_all((0..100).map(call)).await;
        assert_eq!(
            verdicts.into_iter().filter(|&allowed| allowed).count(),
            10,
            "{algorithm}"
        );
    }
}
