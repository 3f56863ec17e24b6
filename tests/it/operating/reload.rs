//! Rule files change under a running server.

use crate::support::calls::{Grpc, request};
use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::process::Signal;
use crate::support::rules::{ALGORITHMS, each_algorithm};
use crate::support::stores::{Store, on_both_stores};

on_both_stores!(a_reload_keeps_what_was_spent);

async fn limit_becomes(client: &Grpc, limit: u32) {
    eventually(&format!("a limit of {limit}"), async || {
        let response = client
            .should_rate_limit(request("test", &["fixed_window=probe"]))
            .await
            .unwrap();
        response.statuses[0]
            .current_limit
            .as_ref()
            .is_some_and(|current| current.requests_per_unit == limit)
    })
    .await;
}

async fn a_reload_keeps_what_was_spent(store: &Store) {
    let server = store.server(&each_algorithm(4)).start().await;
    let client = server.client().await;
    let descriptors = ALGORITHMS.map(|algorithm| format!("{algorithm}=a"));
    for descriptor in &descriptors {
        assert_eq!(client.admitted(3, "test", &[descriptor]).await, 3);
    }

    server.write_rules(&each_algorithm(9));
    limit_becomes(&client, 9).await;
    for descriptor in &descriptors {
        assert_eq!(
            client.admitted(9, "test", &[descriptor]).await,
            6,
            "{descriptor}"
        );
    }
}

#[tokio::test]
async fn bad_rules_leave_the_old_ones_in_force_until_they_are_mended() {
    let server = Headgate::with_rules(&each_algorithm(2)).start().await;
    let client = server.client().await;
    assert!(client.allows("test", &["sliding_log=a"]).await);

    server.write_rules(&each_algorithm(5).replacen("year", "fortnight", 1));
    server.process.logged("rules.yaml:3").await;
    eventually("the failed load", async || {
        server.metric("headgate_rules_last_load_ok", &[]).await == 0.0
    })
    .await;
    assert_eq!(client.admitted(5, "test", &["sliding_log=a"]).await, 1);
    assert_eq!(server.get("/healthcheck").await.status, 200);

    server.write_rules(&each_algorithm(5));
    limit_becomes(&client, 5).await;
    assert_eq!(client.admitted(5, "test", &["sliding_log=a"]).await, 3);
    eventually("the good load", async || {
        server.metric("headgate_rules_last_load_ok", &[]).await == 1.0
    })
    .await;
}

#[tokio::test]
async fn files_come_and_go_in_a_folder() {
    let server = Headgate::builder()
        .file("rules/a.yaml", "domain: other")
        .args(["--rules", "rules"])
        .start()
        .await;
    let client = server.client().await;

    std::fs::write(server.path("rules/b.yaml"), each_algorithm(7)).unwrap();
    limit_becomes(&client, 7).await;

    std::fs::remove_file(server.path("rules/b.yaml")).unwrap();
    let unmatched = async || {
        client.ask("test", &["fixed_window=a"]).await.statuses[0]
            .current_limit
            .is_none()
    };
    eventually("the rule to go", unmatched).await;
}

#[tokio::test]
async fn sighup_loads_the_rules_again_even_if_unchanged() {
    let server = Headgate::with_rules(&each_algorithm(2)).start().await;
    let loads = async || {
        server
            .metric("ratelimit_service_config_load_success", &[])
            .await
    };
    let before = loads().await;
    server.process.signal(Signal::HUP);
    eventually("another load", async || loads().await > before).await;
    limit_becomes(&server.client().await, 2).await;
}
