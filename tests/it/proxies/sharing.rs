//! One limit shared through real Envoys: by the members of a pool, and by regions.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::support::eventually;
use crate::support::headgate::Headgate;
use crate::support::proxy::Proxy;
use crate::support::relay::Relay;
use crate::support::valkey::Valkey;

async fn proxy(replicas: &[Headgate]) -> Proxy {
    let ports: Vec<_> = replicas.iter().map(|replica| replica.grpc.port()).collect();
    Proxy::start(&ports, |parts| {
        parts.filter["domain"] = "shop".into();
        *parts.rate_limits = json!([{"actions": [{"request_headers": {"header_name": "x-user-id", "descriptor_key": "user"}}]}]);
    })
    .await
}

#[tokio::test]
async fn a_pool_keeps_its_cap_and_its_weights_and_lets_a_quiet_member_through() {
    // The rate is so low that the floods outrun it on any machine.
    const RATE: f64 = 30.0;
    let rules = "
domain: shop
pools: {search: {requests_per_unit: 30, unit: second, burst: 30}}
descriptors:
  - {key: user, rate_limit: {pool: search}}
  - {key: user, value: paying, rate_limit: {pool: search, weight: 2}}
";
    let valkey = Valkey::start().await;
    let replicas =
        join_all([(); 2].map(|()| Headgate::with_rules(rules).store(&valkey.url()).start())).await;
    let proxy = proxy(&replicas).await;
    let (start, all) = (Instant::now(), Cell::new(0));
    // Shares are measured once the pool has settled.
    let member = async |name: &str, pause: u64| {
        let (mut asked, mut allowed) = (0.0, 0.0);
        while start.elapsed() < Duration::from_secs(20) {
            let is_allowed = proxy.status("/", name).await == 200;
            all.set(all.get() + u32::from(is_allowed));
            if start.elapsed() > Duration::from_secs(5) {
                asked += 1.0;
                allowed += f64::from(is_allowed);
            }
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        (asked, allowed)
    };
    let (paying, more, free, quiet) = tokio::join!(
        member("paying", 10),
        member("paying", 10),
        member("free", 10),
        member("quiet", 500)
    );
    let paying = paying.1 + more.1;
    println!(
        "paying {paying}, free {free:?}, quiet {quiet:?}, {} in {:?}",
        all.get(),
        start.elapsed()
    );
    assert!(f64::from(all.get()) <= RATE * (1.0 + start.elapsed().as_secs_f64()));
    assert_eq!(quiet.0, quiet.1);
    let share = free.1 / (paying + free.1);
    assert!((0.85 / 3.0..1.15 / 3.0).contains(&share), "{share}");
}

#[tokio::test]
async fn three_regions_decide_alone_and_bill_exactly() {
    let rules = "
domain: shop
descriptors:
  - {key: user, rate_limit: {name: calls, requests_per_unit: 90, unit: year, sync: 100ms, ledger: {}}}
";
    let valkey = Valkey::start().await;
    let mut regions = Vec::new();
    for _ in 0..3 {
        let relay = Relay::to(valkey.port).await;
        relay.delay_replies(Duration::from_millis(80));
        let replica = [Headgate::with_rules(rules)
            .with_admin_token()
            .store(&relay.url())
            .start()
            .await];
        regions.push((proxy(&replica).await, replica, relay));
    }
    let spend = async |proxy: &Proxy| {
        let mut allowed = 0;
        while proxy.status("/", "acme").await == 200 {
            allowed += 1;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        allowed
    };
    let allowed: u64 = join_all(regions.iter().map(|(proxy, ..)| spend(proxy)))
        .await
        .into_iter()
        .sum();
    // Each region would allow 90 by itself. The exact bound is held on a simulated clock.
    println!("{allowed} allowed of 90");
    assert!((90..135).contains(&allowed), "{allowed}");
    let query = json!({"domain": "shop", "limit": "calls"});
    eventually("the bill", async || {
        regions[0].1[0]
            .admin("/v1/ledger", query.clone())
            .await
            .json()["rows"][0]["used"]
            == allowed
    })
    .await;

    // With the store out of reach, a call that waited for it would get no answer.
    let (proxy, _, relay) = &regions[0];
    relay.delay_replies(Duration::from_secs(3600));
    assert_eq!(
        (
            proxy.status("/", "acme").await,
            proxy.status("/", "new").await
        ),
        (429, 200)
    );
}

#[tokio::test]
async fn what_a_replica_allows_while_the_store_is_down_is_added_once() {
    let rules = "{domain: shop, descriptors: [{key: user, rate_limit: {requests_per_unit: 10, unit: year, sync: 100ms}}]}";
    let mut valkey = Valkey::start().await;
    let [near, other] = [(); 2].map(|()| Headgate::with_rules(rules).store(&valkey.url()));
    let near = near.start().await;
    valkey.process.kill();
    eventually("the outage", async || {
        near.metric("headgate_store_primary_up", &[]).await == 0.0
    })
    .await;
    assert_eq!(
        near.client().await.admitted(7, "shop", &["user=a"]).await,
        7
    );
    valkey.restart().await;
    let other = other.start().await;
    eventually("the sum", async || {
        other.usage("shop", "user=a").await[0]["used"] == 7
    })
    .await;
}
