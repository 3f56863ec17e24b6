//! A gateway asks at a cost of 0, and reports the usage after the response.

use serde_json::json;

use crate::support::eventually;
use crate::support::proxy::Proxy;
use crate::support::rules::ALGORITHMS;
use crate::support::stores::{Store, on_both_stores};

on_both_stores!(a_report_is_charged_whether_or_not_it_fits);

async fn a_report_is_charged_whether_or_not_it_fits(store: &Store) {
    let rule = |name| {
        format!(
            "  - {{key: user, value: {name}, rate_limits: [{{algorithm: {name}, requests_per_unit: 100, unit: year}}]}}\n"
        )
    };
    let replicas = store
        .replicas(&format!(
            "domain: shop\ndescriptors:\n{}",
            ALGORITHMS.map(rule).concat()
        ))
        .await;
    let ports: Vec<_> = replicas.iter().map(|replica| replica.grpc.port()).collect();
    let proxy = Proxy::start(&ports, |parts| {
        let actions =
            json!([{"request_headers": {"header_name": "x-user-id", "descriptor_key": "user"}}]);
        parts.filter["domain"] = "shop".into();
        *parts.rate_limits = json!([
            {"actions": actions, "hits_addend": {"number": 0}},
            {"actions": actions, "hits_addend": {"number": 60}, "apply_on_stream_done": true},
        ]);
    })
    .await;
    for algorithm in ALGORITHMS {
        for used in [60, 120] {
            assert_eq!(proxy.status("/", algorithm).await, 200, "{algorithm}");
            eventually("the report", async || {
                replicas[0]
                    .usage("shop", &format!("user={algorithm}"))
                    .await[0]["used"]
                    == used
            })
            .await;
        }
        assert_eq!(proxy.status("/", algorithm).await, 429, "{algorithm}");
    }
}
