//! The lookup in the page's address, which never holds a secret value.

use super::{change_client, look_up, open, with_plans};
use crate::support::browser::Browser;

async fn address(browser: &Browser) -> String {
    let address = browser.evaluate("location.href").await;
    address.as_str().unwrap().to_owned()
}

#[tokio::test]
async fn a_lookup_survives_a_reload_and_can_be_shared() {
    let server = with_plans().start().await;
    let long = format!("tenant=a&b#{}", "c".repeat(250));
    server.client().await.admitted(2, "shop", &[&long]).await;
    let browser = open(&server).await;
    look_up(&browser, "shop", &long).await;
    browser.sees("#usage", "2 used, 1 left").await;
    browser.reload().await;
    browser.sees("#usage", "2 used, 1 left").await;

    let colleague = Browser::open(&address(&browser).await).await;
    colleague.sees("#usage", "2 used, 1 left").await;
    let field = "document.querySelector('#lookup-descriptor').value";
    assert_eq!(colleague.evaluate(field).await, long);
    colleague.click("#lookup-close").await;
    colleague.sees_only("#lookup-answer", &[]).await;
    assert_eq!(address(&colleague).await, server.debug_url("/"));
}

#[tokio::test]
async fn a_secret_value_never_reaches_the_address() {
    let server = with_plans().start().await;
    let browser = open(&server).await;
    let watch = "void (window.visited = [], navigation.onnavigate = event => visited.push(event.destination.url))";
    browser.evaluate(watch).await;
    let like_an_id = "abcdef01".repeat(4);
    for (descriptor, answer) in [
        ("api_key=hunter2".to_owned(), "0 used, 3 left"),
        ("api_key=hunter2,oops".to_owned(), "is not key=value"),
        (format!("api_key={like_an_id}"), "secret value itself"),
    ] {
        look_up(&browser, "shop", &descriptor).await;
        browser.sees("#lookup-result", answer).await;
    }
    let visited = browser.evaluate("visited").await.to_string();
    assert!(visited.contains("lookup=api_key"), "{visited}");
    assert!(
        !visited.contains("hunter2") && !visited.contains(&like_an_id),
        "{visited}"
    );
}

#[tokio::test]
async fn a_secret_key_from_a_list_keeps_its_id_and_asks_for_the_value() {
    let server = with_plans().start().await;
    change_client(&server, "set shop tenant=acme --note new").await;
    let (client, browser) = (server.client().await, open(&server).await);
    client.admitted(4, "shop", &["api_key=hunter2"]).await;
    for list in ["#refused", "#nearest"] {
        browser.sees(list, "api_key=").await;
        let id = browser
            .texts(&format!("{list} .descriptor"))
            .await
            .remove(0);
        browser.click(&format!("{list} button")).await;
        browser.sees("#reasons", "secret value itself").await;
        browser.reload().await;
        browser.sees_only("#verdict .descriptor", &[&id]).await;
        browser
            .sees_only("#verdict .status", &["Next call: not known"])
            .await;
        browser
            .sees("#refusals", "1 refusal by the limit keyed")
            .await;
        assert!(browser.texts("#usage").await.is_empty());
    }
    look_up(&browser, "shop", "api_key=hunter2").await;
    browser.sees("#usage", "3 used, 0 left").await;
}
