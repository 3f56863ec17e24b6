//! The refused clients, the misses and the lookup.

use serde_json::json;

use super::{look_up, open, with_shipped_rules};
use crate::support::calls;
use crate::support::headgate::Headgate;

const CLOSED: &str = "
domain: shop
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 0, unit: year}}
";

#[tokio::test]
async fn a_lookup_shows_what_is_used_and_follows_the_calls() {
    let server = with_shipped_rules().start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    let export = ["tenant=acme,action=export"];
    client.admitted(3, "shop", &export).await;
    look_up(&browser, "shop", export[0]).await;
    browser.sees("#usage", "75 used, 925 left").await;
    browser
        .sees_only("#lookup .status", &["Next call: allowed"])
        .await;

    client.admitted(37, "shop", &export).await;
    browser.sees("#usage", "1,000 used, 0 left").await;
    browser.sees("#lookup .status", "refused").await;
    browser.sees("#reasons", "nothing left").await;

    look_up(&browser, "shop", "tenant").await;
    browser.sees("#lookup-problem", "is not key=value").await;
    assert!(browser.texts("#usage").await.is_empty());
}

#[tokio::test]
async fn a_refused_client_leads_to_its_usage_and_follows_the_rules() {
    let limited = |size: u32| CLOSED.replace(": 0", &format!(": {size}"));
    let server = Headgate::with_rules(&limited(2)).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(3, "shop", &["user=ada"]).await;
    browser.sees_only("#refused .path", &["rule user"]).await;
    browser.click("#refused button").await;
    browser.sees("#lookup-answer", "rules.yaml:4").await;
    browser.sees("#usage", "3 used, 0 left").await;

    server.write_rules(&limited(7));
    browser.sees("#usage .size", "7 per year").await;
    browser.sees("#usage", "3 used, 4 left").await;

    server.write_rules(&(limited(7) + "  - {key: user, value: ada, deny: true}"));
    browser
        .sees_only("#refused .path", &["rule user=ada"])
        .await;
    browser.sees("#lookup .status", "denied").await;
    browser.sees("#reasons", "always refused").await;
}

#[tokio::test]
async fn shadowed_calls_do_not_count_as_refused_once_shadow_mode_is_off() {
    let in_shadow = CLOSED.replace("key: user,", "key: user, shadow_mode: true,");
    let server = Headgate::with_rules(&in_shadow).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    assert_eq!(client.admitted(5, "shop", &["user=ada"]).await, 5);
    browser.sees_only("#refused .shadowed .calls", &["5"]).await;
    server.write_rules(CLOSED);
    browser.sees("#load-source", "generation 2").await;
    assert_eq!(client.admitted(2, "shop", &["user=ada"]).await, 0);
    browser.sees_only("#refused .refused .calls", &["2"]).await;
    browser
        .sees_only("#refused .tag", &["2 by a limit", "5 in shadow mode"])
        .await;
}

#[tokio::test]
async fn a_long_value_is_explained_and_looked_up_whole() {
    let rules = r#"
domain: files
descriptors:
  - key: path
    value: "*.pdf"
    descriptors: [{key: action, value: download, rate_limit: {requests_per_unit: 5, unit: year}}]
  - {key: token, regex: "[a-z0-9]{1,300}", rate_limit: {requests_per_unit: 5, unit: year}}
  - {key: user, rate_limit: {requests_per_unit: 0, unit: year}}
"#;
    let server = Headgate::with_rules(rules).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    let long = "a".repeat(2000);
    let ask = async |descriptor: String| client.ask("files", &[&descriptor]).await;

    ask(format!("path={long}.pdf,action=Download")).await;
    browser.sees("#misses .cause", "letter case").await;
    browser.click("#misses button").await;
    browser.sees("#lookup .cause", "letter case").await;

    ask(format!("token={long}")).await;
    browser.sees("#misses .cause", "takes the value").await;
    ask(format!("token={}", long.repeat(10))).await;
    browser.sees("#misses .cause", "too long").await;
    assert_eq!(browser.texts("#misses button").await.len(), 2);

    ask(format!("user={long}-one")).await;
    ask(format!("user={long}-two")).await;
    browser.sees("#refused .descriptor", "a-one").await;
    browser.sees("#refused .descriptor", "a-two").await;
}

#[tokio::test]
async fn a_value_that_the_page_shows_can_be_pasted_into_the_lookup() {
    let server = Headgate::with_rules(CLOSED).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    let as_typed = ["user=می\u{200c}خواهم", "user=👩\u{200d}💻"].map(|text| (text, text));
    let spelled_out = [
        ("user=a\u{202e}b", r"user=a\u{202e}b"),
        ("user=a\u{85}b", r"user=a\xc2\x85b"),
        (r"user=a\u{202e}b", r"user=a\\u{202e}b"),
    ];
    for (calls, (sent, shown)) in (1..).zip(as_typed.into_iter().chain(spelled_out)) {
        client.admitted(calls, "shop", &[sent]).await;
        browser.sees("#refused .descriptor", shown).await;
        // The driver cannot type emoji.
        let field = "document.querySelector('#lookup-descriptor')";
        browser
            .evaluate(&format!("{field}.value = {}", json!(shown)))
            .await;
        browser.fill("#lookup-domain", "shop").await;
        browser.click("#lookup-submit").await;
        browser.sees("#usage", &format!("{calls} used")).await;
    }
}

#[tokio::test]
async fn a_new_top_client_appears_under_a_resting_pointer() {
    let server = Headgate::with_rules(CLOSED).start().await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.ask("shop", &["user=ada"]).await;
    browser.sees("#refused", "user=ada").await;
    browser.point_at("#refused > li").await;
    client.admitted(3, "shop", &["user=bob"]).await;
    browser
        .sees_only("#refused .descriptor", &["user=bob", "user=ada"])
        .await;

    // A selection holds the order for as long as it lasts, but hides nobody.
    let select = "getSelection().selectAllChildren(document.querySelector('#refused .descriptor'))";
    browser.evaluate(select).await;
    browser.sees("#refused-panel", "Order held").await;
    client.admitted(5, "shop", &["user=cy"]).await;
    let held = ["user=bob", "user=ada", "user=cy"];
    browser.sees_only("#refused .descriptor", &held).await;
    assert_eq!(browser.evaluate("`${getSelection()}`").await, "user=bob");
}

#[tokio::test]
async fn a_lookup_that_is_malformed_is_told_why() {
    let server = Headgate::with_rules(CLOSED).start().await;
    let too_deep = ["a=b"; 65].join(",");
    for (domain, descriptor, cause) in [
        ("", "user=ada", "domain must not be empty"),
        ("shop", "", "is not key=value"),
        ("shop", &too_deep, "at most 64 entries"),
    ] {
        let request = calls::http()
            .post(server.debug_url("/api/lookup"))
            .json(&json!({"domain": domain, "descriptor": descriptor}));
        let reply = calls::send(request).await;
        assert_eq!(reply.status, 400);
        assert!(reply.body.contains(cause), "{reply:?}");
    }
}
