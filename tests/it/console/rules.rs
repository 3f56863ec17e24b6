//! The list of rules, its filter, and rules from xDS.

use serde_json::json;

use super::{PLANS, RULES, look_up, open, with_shipped_rules};
use crate::support::headgate::Headgate;
use crate::support::process::free_port;
use crate::support::xds::{Node, RateLimitConfig, RateLimitPolicy, RateLimitUnit, Xds};
use crate::support::{calls, eventually};

const LIMIT: &str = "rate_limit: {requests_per_unit: 100, unit: year}";

/// A domain with a limited rule for each key.
fn rules_for(keys: impl IntoIterator<Item = String>) -> String {
    let rule = |key| format!("  - {{key: '{key}', {LIMIT}}}\n");
    let rules: String = keys.into_iter().map(rule).collect();
    format!("domain: shop\ndescriptors:\n{rules}")
}

#[tokio::test]
async fn the_filter_finds_whatever_a_row_shows_and_survives_a_reload() {
    let server = with_shipped_rules().start().await;
    let browser = open(&server).await;
    let in_api = [
        "user",
        "remote_address",
        "remote_address=10.0.0.0/8",
        "tokens",
    ];
    for (filter, paths, count) in [
        ("tokens", &["tokens"][..], "1 matching rule"),
        ("credits", &["tenant,action=export"], "1 matching rule"),
        (
            "SHADOW",
            &["remote_address,route=/search*"],
            "1 matching rule",
        ),
        ("api.yaml", &in_api, "4 matching rules"),
        ("shop export", &["tenant,action=export"], "1 matching rule"),
    ] {
        browser.fill("#filter", filter).await;
        browser.sees_only("#rules .path", paths).await;
        browser.sees_only("#rule-count", &[count]).await;
    }

    browser.click("#rules input").await;
    browser.reload().await;
    let charted = ["shop › tenant,action=export"];
    browser.sees_only("#chart-title", &charted).await;
    browser.sees_only("#rule-count", &["1 matching rule"]).await;
    assert_eq!(browser.texts("#rules tr:has(:checked)").await.len(), 1);
}

#[tokio::test]
async fn a_reload_keeps_the_totals_and_counts_every_warning() {
    let nested = format!(
        "domain: shop
descriptors:
  - {{key: plan, value: free, descriptors: [{{key: user, {LIMIT}}}]}}
  - {{key: plan, value: paid, descriptors: [{{key: user, {LIMIT}}}]}}
"
    );
    let server = Headgate::with_rules(&nested).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(3, "shop", &["plan=paid,user=ada"]).await;
    client.admitted(1, "shop", &["plan=free,user=ada"]).await;

    let exempt = "descriptors:\n  - {key: plan, value: staff}\n";
    server.write_rules(&nested.replace("descriptors:\n", exempt));
    let paths = ["plan=paid,user", "plan=free,user", "plan=staff"];
    browser.sees_only("#rules .path", &paths).await;
    browser
        .sees_only("#rules .allowed .total", &["3", "1", "0"])
        .await;
    browser.fill("#filter", "exempt").await;
    browser.sees_only("#rules .path", &["plan=staff"]).await;

    // A star in a key earns a warning. The loader itself keeps only 200.
    for count in [150, 250] {
        server.write_rules(&rules_for((0..count).map(|number| format!("{number}*"))));
        let summary = format!("{count} warnings about the rules; the first 100 are listed");
        browser.sees_only("#warning-count", &[&summary]).await;
    }
}

#[tokio::test]
async fn the_busiest_rules_are_those_with_calls_now() {
    let keys = (0..=210).map(|number| format!("key{number}"));
    let server = Headgate::with_rules(&rules_for(keys)).start().await;
    let client = server.client().await;
    let idle: Vec<_> = (0..210).map(|number| format!("key{number}=a")).collect();
    let idle: Vec<_> = idle.iter().map(String::as_str).collect();
    assert_eq!(client.admitted(99, "shop", &idle).await, 99);
    let browser = open(&server).await;
    browser.sees("#rule-count", "Busiest 200 of 211").await;
    eventually("the calls to be no longer recent", async || {
        let state = calls::get(&server.debug_url("/api/state")).await.json();
        state["rules"][0]["recent"] == 0
    })
    .await;

    for _ in 0..50 {
        client.ask("shop", &["key210=a"]).await;
    }
    browser.sees("#rules tr:first-child .path", "key210").await;
}

#[tokio::test]
async fn rules_from_xds_are_shown_with_their_source_and_their_errors() {
    let config = |requests_per_unit, unit: RateLimitUnit| {
        let rate_limit = Some(RateLimitPolicy {
            requests_per_unit,
            unit: unit.into(),
            ..Default::default()
        });
        [RateLimitConfig {
            name: "gateway".into(),
            domain: "default/eg/http".into(),
            descriptors: vec![Node {
                key: "user".into(),
                rate_limit,
                ..Default::default()
            }],
        }]
    };
    let port = free_port();
    let mut xds = Xds::start(port, None);
    let server = Headgate::builder().envs([
        ("CONFIG_TYPE", "GRPC_XDS_SOTW"),
        ("CONFIG_GRPC_XDS_SERVER_URL", &format!("127.0.0.1:{port}")),
        ("FORCE_START_WITHOUT_INITIAL_CONFIG", "true"),
    ]);
    let server = server.start().await;
    let mut subscription = xds.subscription().await;
    let (client, browser) = (server.client().await, open(&server).await);
    browser.sees("#load-source", "the xDS server").await;
    browser.sees("#load-source", "not loaded").await;
    browser.sees("#rules-empty", "No rules have loaded").await;

    subscription
        .push_accepted("1", &config(2, RateLimitUnit::Year))
        .await;
    browser.sees("#rules .limits", "2 per year").await;
    browser.sees("#rules .origin", "gateway").await;
    client.admitted(3, "default/eg/http", &["user=ada"]).await;
    browser.sees("#refused", "user=ada").await;
    look_up(&browser, "default/eg/http", "user=ada").await;
    browser.sees("#usage", "3 used, 0 left").await;

    subscription
        .push("2", &config(5, RateLimitUnit::Unknown))
        .await;
    browser.sees("#load-error", "stay in force").await;
    subscription
        .push_accepted("3", &config(5, RateLimitUnit::Year))
        .await;
    browser.sees("#usage", "3 used, 2 left").await;
    browser.sees_only("#load-error", &[]).await;
    browser.sees_only("#rules .allowed .total", &["2"]).await;
}

#[tokio::test]
async fn a_file_that_is_held_back_is_told_from_those_that_loaded() {
    let mail = RULES.replace("shop", "mail").replace("year", "yaer");
    let server = Headgate::builder()
        .file("rules/shop.yaml", RULES)
        .file("rules/mail.yaml", mail)
        .env("HEADGATE_RULES", "rules")
        .args(["--isolate-domains"]);
    let server = server.start().await;
    let browser = open(&server).await;
    browser
        .sees("#load-error", "No rules are in force for mail.")
        .await;
    browser.sees("#load-error", "The other files loaded").await;
    assert!(!browser.texts("#load-error").await[0].contains("stay in force"));

    std::fs::write(
        server.path("rules/shop.yaml"),
        RULES.replace("year", "yaer"),
    )
    .unwrap();
    browser.sees("#load-error", "stay in force for shop.").await;
}

#[tokio::test]
async fn the_filter_leaves_the_suggested_domains_alone() {
    let server = with_shipped_rules().start().await;
    let browser = open(&server).await;
    browser.fill("#filter", "tokens").await;
    browser.sees_only("#rules .domain", &["api"]).await;
    let suggested = "[...document.querySelectorAll('#domains option')].map(option => option.value)";
    assert_eq!(
        browser.evaluate(suggested).await,
        json!(["api", "shop", "web"])
    );
}

#[tokio::test]
async fn the_page_shows_the_digest_and_how_full_each_pool_is() {
    let server = Headgate::with_rules(PLANS).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    let state = calls::get(&server.debug_url("/api/state")).await.json();
    let digest = format!("digest {}", state["load"]["digest"].as_str().unwrap());
    browser.sees("#load-source", &digest).await;
    client.admitted(25, "shop", &["tenant=acme,search=a"]).await;
    browser.sees_only("#pools .path", &["search"]).await;
    browser.sees_only("#pools .level", &["75% full"]).await;
}

#[tokio::test]
async fn a_chosen_rule_lists_its_heaviest_clients() {
    let server = Headgate::with_rules(&rules_for(["user".into()]))
        .start()
        .await;
    let (client, browser) = (server.client().await, open(&server).await);
    browser.sees("#heaviest-empty", "Choose a rule").await;
    browser.click("#rules input").await;
    browser.sees("#heaviest-empty", "no calls").await;
    client.admitted(2, "shop", &["user=ada"]).await;
    client.admitted(9, "shop", &["user=bob"]).await;
    browser
        .sees_only("#heaviest .descriptor", &["user=bob", "user=ada"])
        .await;
    browser.click("#heaviest button").await;
    browser.sees("#usage", "9 used, 91 left").await;
    assert_eq!(browser.errors().await, json!([]));
}
