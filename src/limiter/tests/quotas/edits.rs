//! Edits that leave a window's periods as they were.

use super::*;

on_every_store!(another_name_for_the_zone_keeps_the_count_once);

async fn another_name_for_the_zone_keeps_the_count_once(program: Option<&str>) {
    let rules = |more: &str| {
        format!(
            "descriptors: [{{key: t, rate_limit: {{requests_per_unit: 100, unit: day, charge: if_allowed, {more}}}}}]"
        )
    };
    let quotas = Quotas::new(program, &rules("")).await;
    assert!(quotas.allows("t=a", 60).await && quotas.allows("t=reset", 60).await);
    quotas.install(&rules("calendar: UTC")).await;
    assert!(!quotas.allows("t=a", 41).await && quotas.allows("t=a", 10).await);
    quotas
        .install(&rules("calendar: Etc/UTC, ledger: {}"))
        .await;
    assert_eq!(quotas.used("t=a").await, [70]);
    assert!(quotas.allows("t=a", 5).await);
    assert_eq!(
        quotas
            .rows(LedgerQuery {
                limit: "t".into(),
                ..ledger::query(0)
            })
            .await,
        ["a 5/100 01-10 01-11"]
    );
    for client in ["t=a", "t=reset"] {
        quotas
            .limiter()
            .admin("test")
            .reset(&call([hits(client, 0)]), None, None)
            .await
            .unwrap();
        assert!(quotas.allows(client, 100).await, "{client}");
    }
}
