//! What one replica's console shows of the others.

use serde_json::json;

use super::{PLANS, change_client, open, with_plans};
use crate::calls::why::{server, set};
use crate::support::headgate::Headgate;
use crate::support::stores::Store;
use crate::support::valkey::Valkey;

#[tokio::test]
async fn the_console_shows_the_fleets_refusals_and_quotas() {
    let store = Store::valkey().await;
    let replicas = store.replicas_of(server).await;
    set(
        &replicas[1],
        json!({"value": "acme", "plan": "pro", "note": "<b>key account</b>"}),
    )
    .await;
    let client = replicas[1].client().await;
    client.admitted(9, "shop", &["tenant=acme"]).await;
    client.ask("shop", &["tenant=globex"]).await;

    let browser = open(&replicas[0]).await;
    browser.sees_only("#refused .calls", &["5"]).await;
    browser.sees("#refused .path", "limit calls, ").await;
    browser.sees("#refused-scope", "whole fleet").await;
    browser
        .sees_only("#nearest .descriptor", &["tenant=acme", "tenant=globex"])
        .await;
    browser.sees_only("#nearest .calls", &["100%", "50%"]).await;

    browser.click("#refused button").await;
    browser.sees("#usage", "from the plan").await;
    browser
        .sees_only("#record li", &["Plan: pro", "Note: <b>key account</b>"])
        .await;
    browser
        .sees("#refusals", "5 refusals by the limit calls")
        .await;
    set(&replicas[1], json!({"value": "acme", "blocked": true})).await;
    browser.sees("#lookup .status", "denied").await;
    browser.sees("#reasons", "Blocked, with no end").await;
    assert_eq!(browser.errors().await, json!([]));
}

#[tokio::test]
async fn a_clients_refusals_are_counted_by_cause() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=acme --note new").await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(31, "shop", &["tenant=acme"]).await;
    change_client(&server, "set shop tenant=acme --blocked-until 1h").await;
    client.ask("shop", &["tenant=acme"]).await;
    change_client(&server, "set shop tenant=acme --clear blocked").await;

    browser.sees("#refused-scope", "whole fleet").await;
    browser
        .sees_only("#refused .tag", &["28 by a limit", "1 by a block"])
        .await;
    browser.sees_only("#refused .calls", &["29"]).await;
    assert!(!browser.texts("#refused").await[0].contains("blocked"));
}

#[tokio::test]
async fn long_values_in_the_fleets_list_can_be_looked_up_or_told_apart() {
    let server = with_plans().start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    browser.sees("#refused-scope", "whole fleet").await;
    let long = format!("user={}", "a".repeat(300));
    client.admitted(5, "shop", &[&format!("{long}-one")]).await;
    client.admitted(3, "shop", &["user=a…b"]).await;
    browser.sees_only("#refused .calls", &["5", "3"]).await;
    browser.sees("#refused .descriptor", "a-one").await;
    for (row, refusals) in [(1, "5 refusals"), (2, "3 refusals")] {
        browser
            .click(&format!("#refused > li:nth-child({row}) button"))
            .await;
        browser.sees("#refusals", refusals).await;
    }

    for end in ["one", "two"] {
        client
            .ask("shop", &[&format!("user={}{end}", "b".repeat(2000))])
            .await;
    }
    browser
        .sees_only("#refused .cut", &["Too long to look up"; 2])
        .await;
    let shown = browser
        .texts("#refused li:has(.cut:not([hidden])) .descriptor")
        .await;
    assert_ne!(shown[0], shown[1]);
}

#[tokio::test]
async fn the_quota_list_says_when_it_is_loading_and_how_old_it_is() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=acme --note new").await;
    server
        .client()
        .await
        .admitted(3, "shop", &["tenant=acme"])
        .await;
    let browser = open(&server).await;
    browser.sees_only("#nearest .calls", &["100%"]).await;
    browser.sees("#nearest-age", " s ago").await;
    change_client(&server, "set shop tenant=acme --plan pro").await;
    browser.sees_only("#nearest .calls", &["0%"]).await;

    // A large ledger takes long to read, and is then not read again for minutes.
    let show = |arguments| {
        format!(
            "import('./script/nearest.js').then(list => {{
        list.showNearest({arguments});
        return document.querySelector('#nearest-panel').innerText;
    }})"
        )
    };
    for (arguments, text) in [
        ("null, null, 0", "Reading the ledger…"),
        (
            "{nearest: [], quotas: {as_of_ms: 0, rows: 0}}, null, 150000",
            "2 min 30 s ago",
        ),
    ] {
        let shown = browser.evaluate(&show(arguments)).await;
        assert!(shown.as_str().unwrap().contains(text), "{shown}");
    }
}

#[tokio::test]
async fn the_quota_list_says_when_it_is_cut_or_unavailable() {
    let valkey = Valkey::start().await;
    let server = Headgate::with_rules(PLANS)
        .store(&valkey.url())
        .args(["--refusal-history"]);
    let server = server.start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    for number in 0..25 {
        client
            .admitted(4, "shop", &[&format!("tenant={number}")])
            .await;
    }
    browser
        .sees(
            "#nearest-scope",
            "The nearest 20 of 25 quotas, with 25 at 100%",
        )
        .await;
    assert!(browser.texts("#nearest-warnings li").await.is_empty());

    valkey.process.kill();
    browser
        .sees("#nearest-warnings", "The ledger is unavailable")
        .await;
    browser.sees("#refused-problem", "unavailable").await;
    browser.sees("#refused-scope", "This replica").await;
    browser.sees("#refused", "1 by a limit").await;
}

#[tokio::test]
async fn the_quota_list_says_when_the_ledger_has_a_gap() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=acme --note new").await;
    server.client().await.ask("shop", &["tenant=acme"]).await;
    open(&server).await.sees("#nearest", "tenant=acme").await;

    let killed_and_restarted = server.restart().await;
    let browser = open(&killed_and_restarted).await;
    browser.sees("#nearest-warnings", "has a gap").await;
}
