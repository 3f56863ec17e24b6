//! A client's card: what it may do now, why, and until when.

use serde_json::json;

use super::{change_client, fits_narrow_screens, look_up, open, with_plans};
use crate::support::browser::Browser;
use crate::support::headgate::Headgate;

const BURST: &str = "#usage > li:nth-child(1)";
const CALLS: &str = "#usage > li:nth-child(2)";

/// Makes `calls` as a user that has this limit, and looks the user up.
async fn card_after(calls: usize, limit: &str) -> (Headgate, Browser) {
    let rules = format!("{{domain: shop, descriptors: [{{key: user, rate_limit: {limit}}}]}}");
    let server = Headgate::with_rules(&rules).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(calls, "shop", &["user=ada"]).await;
    look_up(&browser, "shop", "user=ada").await;
    (server, browser)
}

#[tokio::test]
async fn a_tenant_is_shown_its_own_sizes_and_where_each_came_from() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=acme --plan pro --size burst=70").await;
    change_client(
        &server,
        "credit shop tenant=acme --limit calls --amount 200 --id a",
    )
    .await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(4, "shop", &["tenant=acme"]).await;
    look_up(&browser, "shop", "tenant=acme").await;
    browser
        .sees_only("#verdict .status", &["Next call: allowed"])
        .await;
    browser
        .sees_only("#usage .size", &["70 per second", "1,000,000 per year"])
        .await;
    browser.sees(BURST, "from the client’s record").await;
    browser.sees(CALLS, "4 used, 1,000,696 left").await;
    browser
        .sees_only(&format!("{CALLS} dt"), &["Size", "Credit", "Overage"])
        .await;
    let terms = [
        "from the plan",
        "200, which does not expire",
        "500 from the plan",
    ];
    browser.sees_only(&format!("{CALLS} dd"), &terms).await;

    client.admitted(6, "shop", &["tenant=acme,search=a"]).await;
    look_up(&browser, "shop", "tenant=acme,search=a").await;
    browser.sees_only("#usage .size", &["Weight 3"]).await;
    browser.sees("#usage .amount", "6 used recently").await;
}

#[tokio::test]
async fn a_boost_and_a_grant_show_their_end_and_what_returns() {
    let server = with_plans().start().await;
    for change in [
        "set shop tenant=acme --plan pro",
        "set shop tenant=acme --size burst=500 --until 48h",
        "grant shop tenant=acme --limit calls --hits 5000 --id order-17",
    ] {
        change_client(&server, change).await;
    }
    let browser = open(&server).await;
    look_up(&browser, "shop", "tenant=acme").await;
    browser
        .sees_only("#usage .size", &["500 per second", "1,005,000 per year"])
        .await;
    browser
        .sees(BURST, "(in 47 h 59 min), then 100 per second from the plan")
        .await;
    browser
        .sees(CALLS, "1,000,000 from the plan, and 5,000 granted")
        .await;
    browser
        .sees(CALLS, "then 1,000,000 per year from the plan")
        .await;
    browser
        .sees("#record", "Grant order-17: 5,000 for calls")
        .await;

    change_client(&server, "set shop tenant=acme --overage calls=9 --until 2h").await;
    browser
        .sees(CALLS, "9 from the client’s record until")
        .await;
    browser.sees(CALLS, "(in 1 h 59 min), then 500").await;
    fits_narrow_screens(&browser).await;
}

#[tokio::test]
async fn an_unlimited_tenant_is_called_so_and_is_not_near_its_quota() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=globex --plan enterprise").await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(5, "shop", &["tenant=globex"]).await;
    client.ask("shop", &["tenant=acme"]).await;
    look_up(&browser, "shop", "tenant=globex").await;
    browser
        .sees_only(&format!("{CALLS} .size"), &["Unlimited"])
        .await;
    browser
        .sees_only(&format!("{CALLS} .amount"), &["5 used"])
        .await;
    browser
        .sees_only("#nearest .descriptor", &["tenant=acme"])
        .await;
    assert!(!browser.texts("#lookup").await[0].contains("4,294"));
}

#[tokio::test]
async fn a_lockout_is_named_with_its_end_to_the_minute_and_a_zone() {
    let limit =
        "{name: logins, requests_per_unit: 1, unit: minute, align: first_call, lockout: 2h}";
    let (_server, browser) = card_after(3, limit).await;
    browser.sees("#verdict .status", "refused").await;
    browser.sees("#reasons", "Locked out of logins until").await;
    browser.sees_only("#usage .amount", &["Locked out"]).await;
    let zone = "new Date(Date.now() + 7200000).toLocaleString('en-GB', {timeZoneName: 'short'}).split(' ').pop()";
    let zone = browser.evaluate(zone).await;
    let end = format!("{} (in 1 h 59 min)", zone.as_str().unwrap());
    browser.sees("#reasons", &end).await;
}

#[tokio::test]
async fn a_hit_that_costs_more_than_is_left_is_refused() {
    let limit = "{requests_per_unit: 35, unit: year, hits_multiplier: 25}";
    let (_server, browser) = card_after(1, limit).await;
    browser
        .sees_only("#verdict .status[data-tone=bad]", &["Next call: refused"])
        .await;
    browser
        .sees("#reasons", "10 left, and a hit costs 25. It resets on")
        .await;
}

#[tokio::test]
async fn a_bucket_says_when_it_is_full_again() {
    let limit = "{algorithm: token_bucket, requests_per_unit: 1, unit: hour, burst: 5}";
    let (_server, browser) = card_after(2, limit).await;
    browser
        .sees_only("#usage .size", &["1 per hour, burst 5"])
        .await;
    browser.sees("#usage", "full again in 1 h 59 min").await;
    let soon = "import('./script/format.js').then(format => format.fromNow(100))";
    assert_eq!(browser.evaluate(soon).await, "in under a second");
}

#[tokio::test]
async fn the_plan_the_block_and_the_refusals_are_in_view_on_a_desktop() {
    let server = with_plans().start().await;
    change_client(
        &server,
        "set shop tenant=acme --plan pro --blocked-until 24h",
    )
    .await;
    let (client, browser) = (server.client().await, open(&server).await);
    browser.resize(1280).await;
    client.ask("shop", &["tenant=acme"]).await;
    browser.sees("#refused-scope", "whole fleet").await;
    browser.sees("#refused", "tenant=acme").await;
    browser.click("#refused button").await;
    browser.sees("#reasons", "Blocked until").await;
    browser.sees("#record", "Plan: pro").await;
    browser.sees("#refusals", "1 refusal by the block").await;
    let out_of_view =
        "[...document.querySelectorAll('#reasons li, #story li, #usage .size')].filter(line => {
        const box = line.getBoundingClientRect();
        return !line.contains(document.elementFromPoint(box.left + 2, box.bottom - 2));
    }).map(line => line.innerText)";
    assert_eq!(browser.evaluate(out_of_view).await, json!([]));
}
