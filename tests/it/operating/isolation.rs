//! With HEADGATE_ISOLATE_DOMAINS, a bad rule file holds back only its own domain.

use std::path::Path;

use crate::support::calls::{Code, Grpc, json_request, request};
use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};
use crate::support::mount::mount;

fn rules(domain: &str, limit: u32) -> String {
    format!(
        "domain: {domain}\ndescriptors:\n  - {{key: user, rate_limit: {{unit: year, requests_per_unit: {limit}}}}}\n"
    )
}

fn typo(domain: &str) -> String {
    rules(domain, 1).replace("year", "yaer")
}

/// Each team has a ConfigMap of its own, mounted as a folder inside the rule folder.
fn deploy(folder: &Path, team: &str, text: &str) {
    mount(&folder.join("rules").join(team), &[("rules.yaml", text)]);
}

fn two_teams(shop: &str, mail: &str) -> Builder {
    let builder = Headgate::builder().envs([
        ("HEADGATE_RULES", "rules"),
        ("HEADGATE_ISOLATE_DOMAINS", "true"),
    ]);
    deploy(builder.folder(), "shop", shop);
    deploy(builder.folder(), "mail", mail);
    builder
}

async fn limit(client: &Grpc, domain: &str) -> Option<u32> {
    let answer = client.should_rate_limit(request(domain, &["user=a"])).await;
    let limit = answer.ok()?.statuses.remove(0).current_limit?;
    Some(limit.requests_per_unit)
}

async fn files_held_back_become(server: &Headgate, count: f64) {
    eventually(&format!("{count} files held back"), async || {
        server.metric("headgate_rule_files_held_back", &[]).await == count
            && server.metric("headgate_rules_last_load_ok", &[]).await == f64::from(count == 0.0)
    })
    .await;
}

#[tokio::test]
async fn one_teams_typo_does_not_block_another_teams_change() {
    let server = two_teams(&rules("shop", 1), &rules("mail", 2))
        .start()
        .await;
    let (client, folder) = (server.client().await, server.path(""));

    deploy(&folder, "mail", &typo("mail"));
    server.process.logged("mail/rules.yaml:3").await;
    files_held_back_become(&server, 1.0).await;
    deploy(&folder, "shop", &rules("shop", 3));
    eventually("the change", async || {
        limit(&client, "shop").await == Some(3)
    })
    .await;
    assert_eq!(limit(&client, "mail").await, Some(2));

    deploy(&folder, "mail", &rules("mail", 4));
    files_held_back_become(&server, 0.0).await;
    assert_eq!(limit(&client, "mail").await, Some(4));
}

#[tokio::test]
async fn a_file_that_cannot_be_read_keeps_its_rules() {
    let server = two_teams(&rules("shop", 1), &rules("mail", 2))
        .start()
        .await;
    let client = server.client().await;
    std::fs::remove_file(server.path("rules/mail/..data")).unwrap();
    deploy(&server.path(""), "shop", &rules("shop", 3));
    eventually("the change", async || {
        limit(&client, "shop").await == Some(3)
    })
    .await;
    files_held_back_become(&server, 1.0).await;
    assert_eq!(limit(&client, "mail").await, Some(2));
    server
        .process
        .logged("cannot read rules/mail/rules.yaml")
        .await;
}

#[tokio::test]
async fn a_domain_that_never_loaded_gets_the_failure_policy() {
    for (policy, code, status) in [
        ("error", Err(tonic::Code::Unavailable), 503),
        ("allow", Ok(Code::Ok), 200),
        ("local", Ok(Code::Ok), 200),
        ("deny", Ok(Code::OverLimit), 429),
    ] {
        let builder = two_teams(&rules("shop", 1), &typo("mail"));
        let server = builder
            .env("HEADGATE_ON_STORE_FAILURE", policy)
            .start()
            .await;
        let client = server.client().await;
        assert_eq!(server.get("/healthcheck").await.status, 200);
        assert_eq!(client.admitted(2, "shop", &["user=a"]).await, 1);
        assert!(client.allows("other", &["user=a"]).await, "{policy}");

        let answer = client.should_rate_limit(request("mail", &["user=a"])).await;
        let codes = answer.map(|it| [it.overall_code(), it.statuses[0].code()]);
        assert_eq!(codes.map_err(|it| it.code()), code.map(|it| [it, it]));
        let body = json_request("mail", &["user=a"]);
        for reply in [
            server.post("/v1/check", &body).await,
            server.get("/v1/gate/mail").await,
        ] {
            assert_eq!(reply.status, status, "{policy}: {reply:?}");
            assert!(reply.body.contains("held back"), "{reply:?}");
            assert!(status == 503 || reply.json()["degraded"] == true);
            assert!(status != 429 || reply.number("retry-after") == 1);
        }
        assert_eq!(server.post("/v1/usage", &body).await.status, 503);
        let degraded = "headgate_degraded_decisions_total";
        assert_eq!(server.metric(degraded, &[("policy", policy)]).await, 3.0);
        files_held_back_become(&server, 1.0).await;
    }
}

#[tokio::test]
async fn without_the_setting_a_typo_stops_the_start() {
    let builder = two_teams(&rules("shop", 1), &typo("mail"));
    let builder = builder.env("HEADGATE_ISOLATE_DOMAINS", "false");
    let process = builder.spawn();
    assert_eq!(process.exited().await.code(), Some(1));
    assert!(process.log().contains("mail/rules.yaml:3"));
}
