//! Gateways that ask at a cost of 0, and report the usage afterwards.

use super::*;

const RULES: &str = "
descriptors:
  - {key: fixed, rate_limit: {name: calls, requests_per_unit: 100, unit: month, calendar: UTC, ledger: {keep: 1}}}
  - {key: sliding, rate_limit: {algorithm: sliding_window, requests_per_unit: 100, unit: hour}}
  - {key: log, rate_limit: {algorithm: sliding_log, requests_per_unit: 100, unit: hour}}
  - {key: bucket, rate_limit: {algorithm: token_bucket, requests_per_unit: 100, unit: hour}}
  - {key: stated, rate_limit: {algorithm: token_bucket, requests_per_unit: 100, unit: hour, charge: reported}}
";

on_every_store!(
    a_report_is_charged_and_billed_even_if_it_does_not_fit,
    a_cost_that_is_stated_up_front_is_not_charged_for_a_refusal
);

async fn own_cost(quotas: &Quotas, descriptor: &str, cost: u64) -> bool {
    quotas
        .rig
        .decide([Descriptor {
            has_own_cost: true,
            ..hits(descriptor, cost)
        }])
        .await
        .verdict
        .allows()
}

async fn a_report_is_charged_and_billed_even_if_it_does_not_fit(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    for client in ["fixed=a", "sliding=a", "log=a", "bucket=a", "stated=a"] {
        let mut served = 0;
        while served < 50 && own_cost(&quotas, client, 0).await {
            own_cost(&quotas, client, 60).await;
            served += 1;
        }
        assert_eq!(served, 2, "{client}");
    }
    assert_eq!(
        quotas.rows(ledger::query(0)).await,
        ["a 120/100 01-01 02-01"]
    );
}

async fn a_cost_that_is_stated_up_front_is_not_charged_for_a_refusal(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    for client in ["fixed=a", "sliding=a", "log=a", "bucket=a"] {
        assert!(own_cost(&quotas, client, 60).await && !own_cost(&quotas, client, 60).await);
        assert_eq!(quotas.used(client).await, [60], "{client}");
    }
}
