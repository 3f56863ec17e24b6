//! What one replica's console shows of the others.

use serde_json::json;

use super::open;
use crate::calls::why::{server, set};
use crate::support::stores::Store;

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
    browser.sees("#usage", "sized by the plan").await;
    browser
        .sees_only("#record li", &["Plan: pro", "Note: <b>key account</b>"])
        .await;
    browser
        .sees("#refusals", "5 refusals by the limit calls")
        .await;
    set(&replicas[1], json!({"value": "acme", "blocked": true})).await;
    browser.sees("#lookup .status", "Blocked").await;
    assert_eq!(browser.errors().await, json!([]));
}
