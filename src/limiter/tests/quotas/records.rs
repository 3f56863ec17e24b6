//! Plans, own sizes, blocks, grants and billing days.

use super::*;
use crate::clients::OwnSize;
use crate::rules::{ClientId, Size};

const RULES: &str = "
client_keys: [tenant, api_key]
secret_keys: [api_key]
plans:
  pro: {burst: 20, calls: 1000}
  enterprise: {calls: unlimited}
descriptors:
  - key: tenant
    rate_limits: &limits
      - {name: burst, algorithm: token_bucket, requests_per_unit: 10, unit: hour, burst: 200}
      - {name: calls, requests_per_unit: 100, unit: month, calendar: UTC}
    descriptors: [{key: api_key, rate_limits: *limits}]
  - {key: tenant, value: 'trial-*', share_threshold: true, rate_limits: *limits}
  - {key: api_key, rate_limits: *limits}
";

on_every_store!(
    a_size_is_the_first_of_override_own_plan_and_rule,
    the_later_record_wins_field_by_field_and_any_block_wins,
    a_bad_change_names_its_client_and_field_and_changes_nothing,
    a_grant_lasts_one_period_and_its_id_two,
    billing_months_follow_short_months_leap_years_and_daylight_saving,
    a_spent_period_runs_on_to_a_new_billing_day,
    a_secret_value_is_known_by_its_id_alone,
);

fn own(size: Size, until: Option<Micros>) -> Change {
    Change {
        sizes: vec![OwnSize::new("calls".into(), size, until)],
        ..Change::default()
    }
}

fn clear(field: &str) -> Change {
    Change {
        clear: vec![field.into()],
        ..Change::default()
    }
}

fn block(until: Option<Micros>) -> Change {
    Change {
        blocked: Some(true),
        blocked_until: until,
        ..Change::default()
    }
}

async fn a_size_is_the_first_of_override_own_plan_and_rule(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let acme = "tenant=acme";
    assert!(quotas.allows(acme, 100).await && !quotas.allows(acme, 1).await);
    assert_eq!(quotas.sizes(acme).await, [(200, "rule"), (100, "rule")]);

    quotas.set(acme, plan("pro")).await;
    assert_eq!(quotas.sizes(acme).await, [(400, "plan"), (1000, "plan")]);
    assert_eq!(quotas.used(acme).await, [100, 100]);
    assert!(quotas.allows(acme, 1).await);

    quotas.set(acme, own(Size::Hits(500), None)).await;
    quotas
        .set(acme, own(Size::Hits(7), Some(quotas.now() + MINUTE)))
        .await;
    assert_eq!(quotas.sizes(acme).await, [(400, "plan"), (7, "client")]);
    let overridden = quotas.rig.decide([resized(acme, 150, Unit::Month)]).await;
    assert_eq!(overridden.limits[1].remaining(), 48);
    quotas.pass(MINUTE);
    assert_eq!(quotas.sizes(acme).await[1], (500, "client"));

    quotas
        .set(
            acme,
            Change {
                plan: Some("enterprise".into()),
                ..clear("sizes.calls")
            },
        )
        .await;
    assert_eq!(quotas.sizes(acme).await, [(200, "rule"), (MOST, "plan")]);
    assert_eq!(quotas.spend(acme, 1).await.limits[1].remaining(), MOST);
    assert_eq!(quotas.used(acme).await[1], 103);

    quotas
        .install(&RULES.replace("enterprise", "business"))
        .await;
    assert_eq!(quotas.sizes(acme).await[1], (100, "rule"));
    quotas.set("tenant=trial-1", plan("pro")).await;
    assert_eq!(quotas.sizes("tenant=trial-1").await[1], (100, "rule"));
}

async fn the_later_record_wins_field_by_field_and_any_block_wins(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let both = "tenant=acme,api_key=k";
    quotas.set("tenant=acme", plan("pro")).await;
    quotas.set("api_key=k", own(Size::Hits(5), None)).await;
    assert_eq!(quotas.sizes(both).await, [(400, "plan"), (5, "client")]);

    quotas
        .set("tenant=acme", block(Some(quotas.now() + HOUR)))
        .await;
    for descriptor in [both, "region=eu,tenant=acme"] {
        let decision = quotas.spend(descriptor, 1).await;
        assert_eq!(
            (decision.verdict, decision.retry_after()),
            (Verdict::Denied, None)
        );
    }
    assert_eq!(quotas.used(both).await, [0, 0]);
    quotas.pass(HOUR);
    assert!(quotas.allows(both, 1).await);

    quotas
        .set("tenant=acme", block(Some(quotas.now() + HOUR)))
        .await;
    quotas.set("tenant=acme", block(None)).await;
    quotas.pass(2 * HOUR);
    assert!(!quotas.allows(both, 1).await);
    quotas.set("tenant=acme", clear("blocked")).await;
    assert!(quotas.allows(both, 1).await);
    assert_eq!(quotas.sizes("tenant=acme").await[1], (1000, "plan"));
}

async fn a_bad_change_names_its_client_and_field_and_changes_nothing(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let no_such_limit = Change {
        sizes: vec![OwnSize::new("cals".into(), Size::Hits(1), None)],
        ..Change::default()
    };
    let long_note = Change {
        note: Some("n".repeat(513)),
        ..Change::default()
    };
    for (entry, change, cause) in [
        ("tenant=bad", plan("por"), "client tenant=bad: `plan`"),
        (
            "tenant=bad",
            no_such_limit,
            "client tenant=bad: `sizes.cals`",
        ),
        (
            "tenant=bad",
            billing_day(32),
            "client tenant=bad: `billing_day`",
        ),
        ("tenant=bad", long_note, "client tenant=bad: `note`"),
        ("tenant=bad", clear("plans"), "client tenant=bad: `clear`"),
        ("apikey=hunter2", plan("pro"), "`key`"),
        ("api_key=hunter2", plan("por"), "`plan`"),
    ] {
        let changes = [
            change_to("tenant=good", plan("pro")),
            change_to(entry, change),
        ];
        let message = quotas.try_set(&changes).await.unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
    assert_eq!(
        quotas
            .limiter()
            .admin("test")
            .list_clients("d", 0, "")
            .await
            .unwrap()
            .0,
        []
    );
}

async fn a_grant_lasts_one_period_and_its_id_two(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let acme = "tenant=acme";
    assert!(quotas.allows(acme, 100).await);
    assert!(quotas.grant(acme, 50, "order-1").await.unwrap());
    assert!(!quotas.grant(acme, 50, "order-1").await.unwrap());
    assert_eq!(quotas.sizes(acme).await, [(200, "rule"), (150, "grant")]);
    assert_eq!(
        quotas.sizes("tenant=acme,api_key=k").await[1],
        (100, "rule")
    );
    assert!(quotas.allows(acme, 50).await && !quotas.allows(acme, 1).await);
    quotas.set(acme, plan("pro")).await;
    assert_eq!(quotas.sizes(acme).await[1], (1050, "grant"));

    quotas.go_to("2061-02-28T23:59:59Z");
    assert!(!quotas.grant(acme, 50, "order-1").await.unwrap());
    assert_eq!(quotas.sizes(acme).await[1], (1000, "plan"));
    assert!(quotas.grant("tenant=trial-1", 50, "order-2").await.is_err());
}

async fn billing_months_follow_short_months_leap_years_and_daylight_saving(program: Option<&str>) {
    let quotas = Quotas::new(program, &RULES.replace("UTC", "America/New_York")).await;
    let acme = "tenant=acme";
    quotas.set(acme, billing_day(31)).await;
    for (now, end) in [
        ("2061-01-10T00:00:00Z", "2061-01-31T05:00:00Z"),
        ("2061-01-31T05:00:00Z", "2061-02-28T05:00:00Z"),
        ("2061-02-28T05:00:00Z", "2061-03-31T04:00:00Z"),
        ("2061-04-30T03:59:59Z", "2061-04-30T04:00:00Z"),
        ("2061-10-31T04:00:00Z", "2061-11-30T05:00:00Z"),
        ("2064-02-28T12:00:00Z", "2064-02-29T05:00:00Z"),
        ("2064-02-29T05:00:00Z", "2064-03-31T04:00:00Z"),
    ] {
        quotas.go_to(now);
        assert!(quotas.allows(acme, 100).await, "{now}");
        assert!(!quotas.allows(acme, 1).await, "{now}");
        assert_eq!(quotas.period_end(acme).await, end, "{now}");
    }
}

async fn a_spent_period_runs_on_to_a_new_billing_day(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.allows("tenant=spent", 100).await);
    for tenant in ["tenant=spent", "tenant=fresh"] {
        quotas.set(tenant, billing_day(15)).await;
    }
    assert_eq!(
        quotas.period_end("tenant=fresh").await,
        "2061-01-15T00:00:00Z"
    );
    assert_eq!(
        quotas.period_end("tenant=spent").await,
        "2061-02-15T00:00:00Z"
    );
    quotas.go_to("2061-02-14T23:59:59Z");
    assert!(!quotas.allows("tenant=spent", 1).await);
    quotas.pass(SECOND);
    assert!(quotas.allows("tenant=spent", 100).await);
    assert_eq!(
        quotas.period_end("tenant=spent").await,
        "2061-03-15T00:00:00Z"
    );
}

async fn a_secret_value_is_known_by_its_id_alone(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.set("api_key=hunter2", plan("pro")).await;
    let by_id = format!("api_key={}", ClientId::of(b"api_key", b"hunter2"));
    let record = quotas
        .limiter()
        .admin("test")
        .client("d", &client(&by_id))
        .await
        .unwrap();
    assert_eq!(record.name.value, None);
    assert!(quotas.grant(&by_id, 5, "order-1").await.unwrap());
    assert_eq!(quotas.sizes("api_key=hunter2").await[1], (1005, "grant"));
    // An ID is no credential, so a call that presents it gets nothing of the record.
    assert_eq!(
        quotas.spend(&by_id, 1).await.limits[1].reading.capacity,
        100
    );
    assert!(
        quotas
            .limiter()
            .admin("test")
            .delete_client("d", &client(&by_id))
            .await
            .unwrap()
    );
    assert_eq!(quotas.sizes("api_key=hunter2").await[1], (100, "rule"));
}
