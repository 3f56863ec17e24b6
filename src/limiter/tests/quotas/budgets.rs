//! Overage, credit, periods that start at an upgrade, events and erasure.

use super::*;

const RULES: &str = "
client_keys: [tenant]
plans: {pro: {calls: {size: 1000, overage: unlimited}}}
descriptors:
  - key: tenant
    rate_limit: {name: calls, requests_per_unit: 100, unit: month, calendar: UTC, overage: 10, ledger: {keep: 3, log_at: [80]}}
";

on_every_store!(
    hits_come_from_the_size_then_from_credit_and_then_from_overage,
    a_balance_outlives_its_period_and_a_reset,
    a_settle_gives_back_overage_and_credit_before_the_size,
    a_known_id_changes_nothing_or_is_a_conflict,
    a_period_can_start_at_an_upgrade,
    undoing_a_change_of_billing_day_restores_the_periods_end,
    a_downgrade_can_cross_a_threshold,
    an_erase_leaves_only_its_own_event,
    amounts_go_up_to_a_million_dollars_in_millionths,
    a_late_settle_is_divided_as_one_in_time_is,
    a_grant_after_overage_is_not_billed_as_overage,
);

impl Quotas {
    async fn credit(&self, amount: i64, id: &str) -> Result<i64, Error> {
        let entries = vec![("tenant".into(), "a".into())];
        let order = CreditOrder {
            domain: "d".into(),
            entries,
            limit: "calls".into(),
            amount,
            id: id.into(),
        };
        Ok(self.limiter().admin("test").credit(&order).await?.0)
    }

    async fn balance(&self) -> i64 {
        self.spend("tenant=a", 0).await.limits[0].credit()
    }

    /// What is used, and the parts of that from credit and from overage.
    async fn bill(&self, periods_ago: u32) -> Vec<[u64; 3]> {
        let listing = self
            .limiter()
            .admin("test")
            .ledger(&ledger::query(periods_ago))
            .await
            .unwrap();
        listing
            .lines
            .iter()
            .map(|line| [line.used, line.from_credit, line.overage])
            .collect()
    }

    async fn events(&self) -> Vec<String> {
        self.limiter().ledgers.write().await.unwrap();
        let query = EventQuery {
            domain: "d".into(),
            ..EventQuery::default()
        };
        let (events, _) = self.limiter().admin("test").events(&query).await.unwrap();
        events.into_iter().map(|(_, event)| event.kind).collect()
    }
}

async fn hits_come_from_the_size_then_from_credit_and_then_from_overage(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert_eq!(quotas.credit(50, "1").await.unwrap(), 50);
    assert_eq!(quotas.spend("tenant=a", 90).await.limits[0].remaining(), 70);
    assert!(!quotas.allows("tenant=a", 71).await && quotas.allows("tenant=a", 65).await);
    assert!(!quotas.allows("tenant=a", 6).await && quotas.allows("tenant=a", 5).await);
    assert_eq!(
        (quotas.bill(0).await, quotas.balance().await),
        (vec![[160, 50, 10]], 0)
    );
    quotas.set("tenant=a", plan("pro")).await;
    assert!(quotas.allows("tenant=a", 5000).await);
}

async fn a_balance_outlives_its_period_and_a_reset(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.credit(50, "1").await.unwrap();
    assert!(quotas.allows("tenant=a", 120).await);
    quotas
        .limiter()
        .admin("test")
        .reset(&call([hits("tenant=a", 0)]), None, None)
        .await
        .unwrap();
    assert_eq!(quotas.balance().await, 30);
    quotas.go_to("2061-06-10T00:00:00Z");
    assert!(quotas.allows("tenant=a", 105).await);
    assert_eq!(quotas.credit(-1000, "refund").await.unwrap(), 0);
    assert_eq!(quotas.credit(7, "2").await.unwrap(), 7);
}

async fn a_settle_gives_back_overage_and_credit_before_the_size(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.credit(50, "1").await.unwrap();
    quotas.go_to("2061-01-31T23:59:00Z");
    assert!(quotas.allows("tenant=a,headgate_reserve=1", 158).await);
    quotas.spend("tenant=a,headgate_settle=1", 120).await;
    assert_eq!(
        (quotas.bill(0).await, quotas.balance().await),
        (vec![[120, 20, 0]], 30)
    );
    assert!(quotas.allows("tenant=a,headgate_reserve=2", 35).await);
    quotas.pass(2 * MINUTE);
    quotas.spend("tenant=a,headgate_settle=2", 4).await;
    assert_eq!(
        (quotas.bill(1).await, quotas.balance().await),
        (vec![[124, 24, 0]], 26)
    );
}

async fn a_known_id_changes_nothing_or_is_a_conflict(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    for number in 1..=300 {
        assert_eq!(
            quotas.credit(2, &number.to_string()).await.unwrap(),
            2 * number
        );
    }
    assert_eq!(quotas.credit(2, "17").await.unwrap(), 600);
    assert!(matches!(
        quotas.credit(3, "17").await,
        Err(Error::Conflict(_))
    ));
    assert!(quotas.grant("tenant=a", 5, "g").await.unwrap());
    assert!(matches!(
        quotas.grant("tenant=a", 6, "g").await,
        Err(Error::Conflict(_))
    ));
}

async fn a_period_can_start_at_an_upgrade(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.grant("tenant=a", 5, "g").await.unwrap();
    assert!(quotas.allows("tenant=a", 70).await);
    quotas.go_to("2061-01-12T09:30:00Z");
    quotas
        .set(
            "tenant=a",
            Change {
                period_start: Some(quotas.now()),
                ..plan("pro")
            },
        )
        .await;
    assert_eq!(quotas.period_end("tenant=a").await, "2061-02-12T09:30:00Z");
    assert!(quotas.allows("tenant=a", 8).await);
    assert_eq!(
        quotas.rows(ledger::query(0)).await,
        ["a 8/1000 01-12 02-12"]
    );
    assert_eq!(
        quotas.rows(ledger::query(1)).await,
        ["a 70/105 01-01 01-12"]
    );
}

async fn undoing_a_change_of_billing_day_restores_the_periods_end(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.grant("tenant=a", 5, "g").await.unwrap();
    for (day, end) in [(1, "02-01"), (25, "02-25"), (1, "02-01")] {
        quotas.pass(HOUR);
        quotas.set("tenant=a", billing_day(day)).await;
        assert!(quotas.allows("tenant=a", 1).await);
        assert_eq!(
            quotas.period_end("tenant=a").await,
            format!("2061-{end}T00:00:00Z")
        );
    }
    assert_eq!(quotas.rows(ledger::query(0)).await, ["a 3/105 01-01 02-01"]);
}

async fn a_downgrade_can_cross_a_threshold(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.set("tenant=a", plan("pro")).await;
    assert!(quotas.allows("tenant=a", 90).await);
    assert!(
        quotas
            .try_set(&[change_to("tenant=a", plan("no such"))])
            .await
            .is_err()
    );
    assert_eq!(quotas.events().await, ["client.set"]);
    quotas
        .set(
            "tenant=a",
            Change {
                clear: vec!["plan".into()],
                ..Change::default()
            },
        )
        .await;
    assert_eq!(
        quotas.events().await,
        ["client.set", "client.set", "quota.threshold"]
    );
    assert!(quotas.allows("tenant=a", 1).await);
    assert_eq!(quotas.events().await.len(), 3);
}

async fn an_erase_leaves_only_its_own_event(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.set("tenant=a", billing_day(3)).await;
    quotas.credit(50, "1").await.unwrap();
    assert!(quotas.allows("tenant=a", 120).await && quotas.allows("tenant=b", 1).await);
    quotas
        .limiter()
        .admin("test")
        .erase_client("d", &client("tenant=a"))
        .await
        .unwrap();
    assert_eq!(quotas.rows(ledger::query(0)).await, ["b 1/100 01-01 02-01"]);
    assert_eq!(quotas.events().await, ["client.erase"]);
    // A client that comes back starts with nothing, and owes nothing.
    assert_eq!(quotas.balance().await, 0);
    quotas.pass(SECOND);
    assert_eq!(quotas.credit(50, "1").await.unwrap(), 50);
}

async fn amounts_go_up_to_a_million_dollars_in_millionths(program: Option<&str>) {
    const MOST: u64 = 1_000_000_000_000;
    let quotas = Quotas::new(
        program,
        &RULES.replace(
            "requests_per_unit: 100,",
            "requests_per_unit: 999999999990,",
        ),
    )
    .await;
    assert!(matches!(
        quotas.credit(1, "1").await,
        Err(Error::BadRequest(_))
    ));
    assert!(!quotas.allows("tenant=a", MOST + 1).await && quotas.allows("tenant=a", MOST).await);
    assert_eq!(quotas.bill(0).await, [[MOST, 0, 10]]);
}

async fn a_late_settle_is_divided_as_one_in_time_is(program: Option<&str>) {
    for (cost, bill, balance) in [
        (300, [350, 200, 50], 0),
        (90, [140, 40, 0], 160),
        (10, [60, 0, 0], 200),
    ] {
        for delay in [0, 2 * MINUTE] {
            let quotas = Quotas::new(program, RULES).await;
            quotas.credit(200, "1").await.unwrap();
            quotas.go_to("2061-01-31T23:59:00Z");
            assert!(
                quotas.allows("tenant=a,headgate_reserve=1", 70).await
                    && quotas.allows("tenant=a", 50).await
            );
            quotas.pass(delay);
            quotas.spend("tenant=a,headgate_settle=1", cost).await;
            assert_eq!(
                (
                    quotas.bill((delay > 0).into()).await,
                    quotas.balance().await
                ),
                (vec![bill], balance),
                "{cost} after {delay}"
            );
            if delay > 0 {
                assert_eq!(
                    quotas.used("tenant=a").await,
                    [0],
                    "the next period has all of its size"
                );
            }
        }
    }
}

async fn a_grant_after_overage_is_not_billed_as_overage(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.allows("tenant=a", 110).await);
    quotas.grant("tenant=a", 5, "g").await.unwrap();
    assert!(quotas.allows("tenant=a", 5).await && !quotas.allows("tenant=a", 1).await);
    assert_eq!(quotas.bill(0).await, [[115, 0, 10]]);
}
