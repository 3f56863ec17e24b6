//! The console on the debug port, in a real browser.

mod address;
mod card;
mod clients;
mod fleet;
mod rules;
mod stores;

use std::time::Duration;

use serde_json::json;

use crate::support::browser::Browser;
use crate::support::headgate::{Builder, Headgate};
use crate::support::{calls, eventually, repository};

const RULES: &str = "
domain: shop
descriptors:
  - {key: user, rate_limit: {requests_per_unit: 2, unit: year}}
  - {key: plan, value: free, rate_limit: {requests_per_unit: 1000000, unit: year}}
";
const PLANS: &str = "
domain: shop
client_keys: [tenant, api_key]
secret_keys: [api_key]
pools:
  search: {requests_per_unit: 100, unit: day, burst: 100}
plans:
  pro: {burst: 100, calls: {size: 1000000, overage: 500}, search: 3}
  enterprise: {calls: unlimited}
descriptors:
  - key: tenant
    rate_limits:
      - {name: burst, algorithm: token_bucket, requests_per_unit: 50, unit: second}
      - {name: calls, requests_per_unit: 3, unit: year, calendar: UTC, ledger: {}}
    descriptors: [{key: search, rate_limit: {pool: search}}]
  - {key: api_key, rate_limit: {name: keyed, requests_per_unit: 3, unit: year, ledger: {}}}
  - {key: user, rate_limit: {requests_per_unit: 0, unit: year}}
";
const MARKUP: &str = "<script>window.injected=1</script><img src=x onerror='window.injected=1'>";

fn with_shipped_rules() -> Builder {
    Headgate::builder().env("HEADGATE_RULES", repository("config/rules"))
}

async fn open(server: &Headgate) -> Browser {
    let browser = Browser::open(&server.debug_url("/")).await;
    browser.sees("#connection", "Live").await;
    browser
}

/// A server with [`PLANS`], a file for its records, and the refusal history.
fn with_plans() -> Builder {
    Headgate::with_rules(PLANS)
        .with_admin_token()
        .args(["--data-dir", "data", "--refusal-history"])
}

/// Runs `headgate client`, once the server has read its records.
async fn change_client(server: &Headgate, arguments: &str) {
    eventually("the records", async || {
        server.command(&["client", "list", "shop"]).await.0 == 0
    })
    .await;
    server.run(&format!("client {arguments}"), 0).await;
}

async fn look_up(browser: &Browser, domain: &str, descriptor: &str) {
    browser.fill("#lookup-domain", domain).await;
    browser.fill("#lookup-descriptor", descriptor).await;
    browser.click("#lookup-submit").await;
}

#[tokio::test]
async fn the_console_shows_traffic_and_explains_descriptors() {
    let server = Headgate::with_rules(RULES).start().await;
    let client = server.client().await;
    let traffic = tokio::spawn(async move {
        loop {
            for descriptor in [
                &format!("user={MARKUP}"),
                &format!("usr={MARKUP}"),
                "plan=free",
            ] {
                client.ask("shop", &[descriptor]).await;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    });

    let browser = open(&server).await;
    browser.sees("header", "this replica").await;
    browser.sees("#store", "Healthy").await;
    browser.sees("#rules > tr", "rules.yaml:4").await;
    assert_eq!(browser.texts("#rules > tr").await.len(), 2);
    for series in ["allowed", "refused"] {
        let line = format!("document.querySelector('#chart .{series}').getTotalLength() > 0");
        eventually(&format!("the {series} line"), async || {
            browser.evaluate(&line).await == true
        })
        .await;
    }
    browser.sees("#refused > li", MARKUP).await;
    browser.sees("#misses > li", MARKUP).await;
    browser.sees("#misses > li .cause", "user").await;

    for (descriptor, verdict, detail) in [
        ("plan=free", "Next call: allowed", "rules.yaml:5"),
        ("plan=Free", "No match", "case"),
        (&format!("user={MARKUP}"), "Next call: refused", MARKUP),
    ] {
        look_up(&browser, "shop", descriptor).await;
        browser.sees("#lookup-result", detail).await;
        browser.sees("#lookup-result .status", verdict).await;
    }
    let injected =
        "'injected' in window || document.querySelector('body script, body img') !== null";
    assert_eq!(browser.evaluate(injected).await, false);

    assert!(browser.texts("#load-error").await.is_empty());
    server.write_rules(&RULES.replace("year", "fortnight"));
    browser.sees("#load-error", "fortnight").await;
    assert_eq!(browser.texts("#rules > tr").await.len(), 2);

    let foreign =
        "performance.getEntriesByType('resource').filter(r => !r.name.startsWith(location.origin))";
    assert_eq!(browser.evaluate(foreign).await, json!([]));
    assert_eq!(browser.errors().await, json!([]));
    assert!(!traffic.is_finished());
    traffic.abort();
}

#[tokio::test]
async fn no_two_labels_overlap_on_a_narrow_screen() {
    let server = with_shipped_rules().start().await;
    let client = server.client().await;
    client.admitted(7, "api", &["user=ada", "usr=ada"]).await;
    let browser = open(&server).await;
    look_up(&browser, "api", "user=ada").await;
    browser.sees("#usage", "5 used").await;
    fits_narrow_screens(&browser).await;
}

async fn fits_narrow_screens(browser: &Browser) {
    for width in [320, 420, 700] {
        browser.resize(width).await;
        let overlaps = browser.overlapping_texts().await;
        assert_eq!(overlaps, json!([]), "at {width} px");
        let page_width = "document.documentElement.scrollWidth";
        assert_eq!(browser.evaluate(page_width).await, width);
    }
}

#[tokio::test]
async fn on_loopback_a_foreign_host_is_refused() {
    let server = Headgate::with_rules(RULES).start().await;
    let hosts = [
        ("localhost:6070", 200),
        ("127.0.0.1:9999", 200),
        ("[::1]:6070", 200),
        ("rebound.example.test:6070", 403),
        ("localhost.example.test", 403),
        ("127.0.0.1.example.test", 403),
    ];
    for path in ["/", "/api/state", "/rlconfig"] {
        for (host, status) in hosts {
            let reply = calls::send(
                calls::http()
                    .get(server.debug_url(path))
                    .header("host", host),
            )
            .await;
            assert_eq!(reply.status, status, "{path} as {host}");
        }
    }
}
