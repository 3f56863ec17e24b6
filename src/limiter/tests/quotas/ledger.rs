//! What a ledger keeps, and how it is listed.

use super::*;
use crate::ledger::GapCause;

const RULES: &str = "
client_keys: [tenant]
plans: {pro: {calls: 1000}}
descriptors:
  - key: tenant
    rate_limit: {name: calls, requests_per_unit: 100, unit: month, calendar: UTC, ledger: {keep: 2, log_at: [80, 100]}}
";

on_every_store!(
    a_ledger_has_each_clients_own_periods,
    pages_hold_every_row_once,
    turning_a_ledger_on_keeps_the_count,
    each_threshold_is_counted_once_a_period,
    a_settle_corrects_the_ledger,
    a_late_settle_is_billed_to_its_reserves_period,
    a_reset_and_shadow_mode_leave_the_bill_whole,
    a_row_is_final_once_its_reservations_have_timed_out,
    a_range_of_ends_gives_each_row_once,
    a_renamed_limit_keeps_its_rows_and_its_sizes,
    an_edit_of_the_period_starts_a_row_at_its_first_call
);

pub(super) fn query(periods_ago: u32) -> LedgerQuery {
    LedgerQuery {
        domain: "d".into(),
        limit: "calls".into(),
        periods_ago,
        ..LedgerQuery::default()
    }
}

impl Quotas {
    pub(super) async fn rows(&self, query: LedgerQuery) -> Vec<String> {
        let (mut rows, mut query) = (Vec::new(), query);
        loop {
            let listing = self.limiter().admin("test").ledger(&query).await.unwrap();
            assert_eq!(listing.gaps, []);
            rows.extend(listing.lines.iter().map(|period: &LedgerLine| {
                let [start, end] =
                    [period.start, period.end].map(|time| show_time(time)[5..10].to_owned());
                format!(
                    "{} {}/{} {start} {end}",
                    period.name.entries().next().unwrap().1.escape_ascii(),
                    period.used,
                    period.size
                )
            }));
            if listing.next_page_token.is_empty() {
                rows.sort();
                return rows;
            }
            query.page_token = listing.next_page_token;
        }
    }
}

async fn a_ledger_has_each_clients_own_periods(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas
        .set(
            "tenant=b",
            Change {
                billing_day: Some(20),
                ..plan("pro")
            },
        )
        .await;
    assert!(quotas.allows("tenant=a", 90).await && quotas.allows("tenant=b", 300).await);
    assert!(!quotas.allows("tenant=a", 20).await);
    assert_eq!(
        quotas.rows(query(0)).await,
        ["a 90/100 01-01 02-01", "b 300/1000 12-20 01-20"]
    );
    assert_eq!(
        quotas
            .rows(LedgerQuery {
                min_percent: 90.0,
                ..query(0)
            })
            .await,
        ["a 90/100 01-01 02-01"]
    );

    quotas.go_to("2061-01-25T00:00:00Z");
    assert!(quotas.allows("tenant=b", 7).await);
    assert_eq!(quotas.rows(query(1)).await, ["b 300/1000 12-20 01-20"]);
    quotas.go_to("2061-03-05T00:00:00Z");
    assert!(quotas.rows(query(0)).await.is_empty());
    assert_eq!(quotas.rows(query(1)).await, ["b 7/1000 01-20 02-20"]);
    assert_eq!(
        quotas.rows(query(2)).await,
        ["a 90/100 01-01 02-01", "b 300/1000 12-20 01-20"]
    );
    let too_old = quotas
        .limiter()
        .admin("test")
        .ledger(&query(3))
        .await
        .unwrap_err();
    assert!(too_old.to_string().contains("at most 2"), "{too_old}");
}

async fn pages_hold_every_row_once(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let mut expected = Vec::new();
    for tenant in 0..150 {
        quotas.spend(&format!("tenant={tenant}"), 1).await;
        expected.push(format!("{tenant} 1/100 01-01 02-01"));
    }
    expected.sort();
    assert_eq!(
        quotas
            .rows(LedgerQuery {
                page_size: 7,
                ..query(0)
            })
            .await,
        expected
    );
}

async fn turning_a_ledger_on_keeps_the_count(program: Option<&str>) {
    let quotas = Quotas::new(
        program,
        &RULES.replace(", ledger: {keep: 2, log_at: [80, 100]}", ""),
    )
    .await;
    quotas.spend("tenant=a", 40).await;
    quotas.install(RULES).await;
    quotas.spend("tenant=a", 1).await;
    assert_eq!(quotas.used("tenant=a").await, [41]);
    // The ledger is no copy of the counter, and says that it missed the calls before it began.
    let listing = quotas
        .limiter()
        .admin("test")
        .ledger(&query(0))
        .await
        .unwrap();
    assert_eq!(listing.lines[0].used, 1);
    assert_eq!(
        listing
            .gaps
            .iter()
            .map(|gap| (gap.cause, gap.to))
            .collect::<Vec<_>>(),
        [(GapCause::Began, quotas.now())]
    );
}

async fn each_threshold_is_counted_once_a_period(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let thresholds = &quotas.limiter().observers.metrics.ledger_thresholds;
    for (cost, expected) in [
        (79, [0, 0]),
        (1, [1, 0]),
        // The first refusal counts as all of the quota.
        (30, [1, 1]),
        (20, [1, 1]),
        (1, [1, 1]),
        (0, [1, 1]),
    ] {
        quotas.spend("tenant=a", cost).await;
        quotas.limiter().ledgers.write().await.unwrap();
        let crossed = ["80", "100"]
            .map(|percent| thresholds.with_label_values(&["d", "calls", percent]).get());
        assert_eq!(crossed, expected, "after {cost}");
    }
}

async fn a_settle_corrects_the_ledger(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.spend("tenant=a,headgate_reserve=1", 50).await;
    quotas.spend("tenant=a,headgate_settle=1", 12).await;
    assert_eq!(quotas.rows(query(0)).await, ["a 12/100 01-01 02-01"]);
}

async fn a_late_settle_is_billed_to_its_reserves_period(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.go_to("2061-01-31T23:59:30Z");
    assert!(quotas.allows("tenant=a,headgate_reserve=1", 80).await);
    quotas.pass(MINUTE);
    assert!(quotas.allows("tenant=a", 3).await);
    quotas.spend("tenant=a,headgate_settle=1", 50).await;
    assert_eq!(quotas.rows(query(1)).await, ["a 50/100 01-01 02-01"]);
    assert_eq!(quotas.rows(query(0)).await, ["a 3/100 02-01 03-01"]);
}

async fn a_reset_and_shadow_mode_leave_the_bill_whole(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.allows("tenant=a", 100).await);
    quotas
        .limiter()
        .admin("test")
        .reset(&call([hits("tenant=a", 0)]), None, None)
        .await
        .unwrap();
    assert!(quotas.allows("tenant=a", 100).await && !quotas.allows("tenant=a", 1).await);
    quotas
        .install(&RULES.replace("- key: tenant", "- key: tenant\n    shadow_mode: true"))
        .await;
    assert!(quotas.allows("tenant=a", 7).await);
    assert_eq!(quotas.rows(query(0)).await, ["a 207/100 01-01 02-01"]);
}

async fn a_row_is_final_once_its_reservations_have_timed_out(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.spend("tenant=a", 1).await;
    for (time, is_final) in [
        ("2061-02-01T00:04:00Z", false),
        ("2061-02-01T00:06:00Z", true),
    ] {
        quotas.go_to(time);
        let listing = quotas
            .limiter()
            .admin("test")
            .ledger(&query(1))
            .await
            .unwrap();
        assert_eq!(listing.lines[0].is_final, is_final);
    }
}

async fn a_range_of_ends_gives_each_row_once(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.set("tenant=b", billing_day(20)).await;
    for (tenant, cost) in [("tenant=a", 5), ("tenant=b", 9), ("tenant=c", 7)] {
        quotas.spend(tenant, cost).await;
    }
    let top = quotas
        .limiter()
        .admin("test")
        .ledger(&LedgerQuery { top: 2, ..query(0) })
        .await
        .unwrap();
    assert_eq!(
        top.lines.iter().map(|line| line.used).collect::<Vec<_>>(),
        [9, 7]
    );
    let (first, mut exported) = (quotas.now(), Vec::new());
    quotas.go_to("2061-02-10T00:00:00Z");
    for day in 0..30 {
        let [from, to] = [day, day + 1].map(|day| Some(first + day * 24 * HOUR));
        exported.extend(
            quotas
                .rows(LedgerQuery {
                    ended_from: from,
                    ended_to: to,
                    ..query(0)
                })
                .await,
        );
    }
    assert_eq!(
        exported,
        [
            "b 9/100 12-20 01-20",
            "a 5/100 01-01 02-01",
            "c 7/100 01-01 02-01"
        ]
    );
}

async fn a_renamed_limit_keeps_its_rows_and_its_sizes(program: Option<&str>) {
    let quotas = Quotas::new(
        program,
        &RULES.replace("calls", "hits").replace("pro:", "old:"),
    )
    .await;
    quotas.set("tenant=a", plan("old")).await;
    quotas.spend("tenant=a", 400).await;
    let renamed = RULES
        .replace("name: calls", "name: calls, renamed_from: hits")
        .replace("{calls: 1000}", "{calls: 1000, renamed_from: old}");
    quotas.install(&renamed).await;
    assert!(quotas.allows("tenant=a", 600).await && !quotas.allows("tenant=a", 1).await);
    assert_eq!(quotas.rows(query(0)).await, ["a 1000/1000 01-01 02-01"]);
}

async fn an_edit_of_the_period_starts_a_row_at_its_first_call(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.go_to("2090-03-02T12:00:00Z");
    assert!(quotas.allows("tenant=a", 10).await);
    assert_eq!(quotas.rows(query(0)).await, ["a 10/100 03-01 04-01"]);
    quotas.go_to("2090-03-15T12:00:00Z");
    quotas
        .install(&RULES.replace("unit: month", "unit: week"))
        .await;
    assert!(quotas.allows("tenant=a", 3).await);
    assert_eq!(quotas.rows(query(0)).await, ["a 3/100 03-15 03-20"]);
    assert_eq!(quotas.rows(query(1)).await, ["a 10/100 03-01 03-15"]);
}
