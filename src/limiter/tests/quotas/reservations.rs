//! Reserving and settling, and the limits that build on them.

use futures_util::FutureExt;

use super::*;

use crate::store::tests::servers::{VALKEY, eventually};

const RULES: &str = "
secret_keys: [api_key]
descriptors:
  - key: t
    reservation_timeout: 2m
    rate_limits: &limits
      - {name: streams, algorithm: in_flight, max: 2}
      - {name: tokens, requests_per_unit: 100, unit: hour}
  - {key: api_key, rate_limits: *limits}
  - {key: slots, rate_limit: {algorithm: in_flight, max: 2}}
  - {key: bucket, rate_limit: {algorithm: token_bucket, requests_per_unit: 60, unit: minute}}
  - {key: plain, rate_limit: {requests_per_unit: 100, unit: hour}}
  - key: login
    rate_limit: {requests_per_unit: 5, unit: minute, unit_multiplier: 15, align: first_call, lockout: 1h}
  - key: trial
    rate_limits:
      - {name: live, requests_per_unit: 3, unit: hour}
      - {name: next, requests_per_unit: 1, unit: hour, dry_run: true}
";

on_every_store!(
    a_settle_frees_the_slot_and_corrects_the_estimate_once,
    a_refused_an_unknown_and_a_timed_out_id_free_nothing,
    a_repeated_id_gains_nothing,
    a_correction_goes_only_to_what_was_charged,
    a_settle_corrects_the_counters_that_its_reserve_charged,
    a_reload_between_a_reserve_and_its_settle_changes_nothing,
    each_descriptor_gets_its_own_cost,
    settled_hits_start_a_lockout_once,
    an_override_keeps_the_lockout,
    a_direct_reservation_is_renewed_and_settled_by_its_text,
    a_made_up_text_only_charges_and_only_once,
    only_spent_hits_start_a_lockout,
    a_window_can_open_at_the_first_call,
    a_dry_run_counts_and_never_refuses,
);

impl Quotas {
    async fn reserve(&self, descriptor: &str, id: &str, estimate: u64) -> bool {
        self.allows(&format!("{descriptor},headgate_reserve={id}"), estimate)
            .await
    }

    /// One call, with a descriptor for each of the costs.
    async fn settle(&self, descriptor: &str, id: &str, costs: &[Option<u64>]) {
        let text = format!("{descriptor},headgate_settle={id}");
        let settles = costs.iter().map(|&cost| {
            let mut descriptor = hits(&text, 1);
            descriptor.read_reservation_entry(cost);
            descriptor
        });
        assert_eq!(self.rig.decide(settles).await.verdict, Verdict::Allowed);
    }
}

async fn a_settle_frees_the_slot_and_corrects_the_estimate_once(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.reserve("t=a", "1", 30).await && quotas.reserve("t=a", "2", 30).await);
    let refused = quotas.spend("t=a,headgate_reserve=3", 30).await;
    assert_eq!(refused.retry_after(), Some(SECOND));
    assert_eq!(quotas.used("t=a").await, [2, 60]);

    quotas.settle("t=a", "1", &[None, Some(10)]).await;
    quotas.settle("t=a", "1", &[Some(50)]).await;
    assert_eq!(quotas.used("t=a").await, [1, 40]);
    quotas.settle("t=a", "2", &[None]).await;
    assert_eq!(quotas.used("t=a").await, [0, 40]);
    assert!(quotas.reserve("t=a", "4", 1).await);
    quotas.settle("t=a", "4", &[Some(500)]).await;
    assert_eq!(quotas.used("t=a").await, [0, 540]);
    let metrics = &quotas.limiter().observers.metrics;
    assert_eq!(
        [
            metrics.reservations_opened.get(),
            metrics.reservations_settled.get()
        ],
        [3, 3]
    );
}

async fn a_refused_an_unknown_and_a_timed_out_id_free_nothing(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.reserve("t=a", "1", 20).await && quotas.reserve("t=a", "2", 20).await);
    for refused in ["3", "4", "5"] {
        assert!(!quotas.reserve("t=a", refused, 20).await);
        quotas.settle("t=a", refused, &[Some(9)]).await;
    }
    assert_eq!(quotas.used("t=a").await, [2, 40]);
    quotas.settle("t=a", "unknown", &[Some(5)]).await;
    assert_eq!(quotas.used("t=a").await, [2, 45]);

    quotas.pass(2 * MINUTE + SECOND);
    quotas.settle("t=a", "1", &[Some(3)]).await;
    quotas.settle("t=a", "2", &[Some(27)]).await;
    assert_eq!(quotas.used("t=a").await, [0, 52]);
    assert_eq!(
        quotas
            .limiter()
            .observers
            .metrics
            .reservations_timed_out
            .get(),
        2
    );
}

async fn a_repeated_id_gains_nothing(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.reserve("t=a", "same", 10).await && quotas.reserve("t=a", "same", 10).await);
    for _ in 0..3 {
        assert!(!quotas.reserve("t=a", "same", 10).await);
        quotas.settle("t=a", "same", &[Some(0)]).await;
    }
    assert_eq!(quotas.used("t=a").await, [2, 20]);
    quotas.pass(2 * MINUTE + SECOND);
    assert_eq!(quotas.used("t=a").await, [0, 20]);
}

async fn a_correction_goes_only_to_what_was_charged(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.go_to("2061-01-10T00:59:30Z");
    assert!(quotas.reserve("t=a", "1", 80).await && quotas.reserve("bucket=a", "1", 40).await);
    quotas.pass(30 * SECOND);
    assert!(quotas.reserve("t=a", "2", 50).await && quotas.allows("bucket=a", 20).await);
    quotas.settle("t=a", "1", &[Some(0)]).await;
    quotas.settle("bucket=a", "1", &[Some(0)]).await;
    assert_eq!(quotas.used("t=a").await, [1, 50]);
    assert_eq!(quotas.used("bucket=a").await, [20]);
}

async fn a_settle_corrects_the_counters_that_its_reserve_charged(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    for client in ["t=a", "plain=a"] {
        let send = async |entry: &str, cost: u64, unit: Unit| {
            let text = format!("{client},{entry}");
            let mut descriptor = Descriptor {
                cost: Cost::Hits(cost),
                ..resized(&text, 1000, unit)
            };
            descriptor.read_reservation_entry(Some(cost));
            assert!(quotas.rig.decide([descriptor]).await.verdict.allows());
        };
        let tokens = async || quotas.used(client).await.pop().unwrap();
        assert!(quotas.allows(client, 60).await);

        send("headgate_reserve=day", 50, Unit::Day).await;
        quotas.settle(client, "day", &[Some(0)]).await;
        assert_eq!(tokens().await, 60);
        // That settle gave the day its estimate back, though it lacked the override.
        send("headgate_reserve=whole day", 1000, Unit::Day).await;

        // An override with the rule's own window charges the rule's counter, so its settle needs none.
        send("headgate_reserve=hour", 50, Unit::Hour).await;
        quotas.settle(client, "hour", &[Some(5)]).await;
        assert_eq!(tokens().await, 65);
    }
}

async fn reserve_directly<'a>(
    quotas: &Quotas,
    descriptors: impl IntoIterator<Item = Descriptor<'a>>,
) -> Reservation {
    let mut call = Call {
        api: Api::Direct,
        ..call(descriptors)
    };
    quotas
        .limiter()
        .check(&mut call, true, Duration::ZERO, None)
        .await
        .unwrap()
        .1
        .unwrap()
}

async fn a_made_up_text_only_charges_and_only_once(program: Option<&str>) {
    let (quotas, elsewhere) = (
        Quotas::new(program, RULES).await,
        Quotas::new(None, RULES).await,
    );
    reserve_directly(&quotas, [hits("t=a", 30)]).await;
    let made_up = reserve_directly(&elsewhere, [hits("t=a", 30)]).await;
    for (cost, state) in [(5, ReservationState::Unknown), (7, ReservationState::Ended)] {
        let settled = quotas
            .limiter()
            .settle(&made_up, Costs::OfCall(cost), true, None)
            .await
            .unwrap();
        assert_eq!(
            (settled.state, quotas.used("t=a").await),
            (state, vec![1, 35])
        );
    }
}

async fn a_reload_between_a_reserve_and_its_settle_changes_nothing(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.reserve("t=a", "1", 80).await);
    let with_a_day = RULES.replace(
        "- {name: tokens, requests_per_unit: 100, unit: hour}",
        "- {name: tokens, requests_per_unit: 100, unit: day}",
    );
    quotas.install(&with_a_day).await;
    assert!(quotas.allows("t=a", 90).await);
    quotas.settle("t=a", "1", &[Some(5)]).await;
    assert_eq!(quotas.used("t=a").await, [0, 90]);
    quotas.install(RULES).await;
    assert_eq!(quotas.used("t=a").await, [0, 5]);
}

async fn each_descriptor_gets_its_own_cost(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let own = |descriptor, cost| Descriptor {
        has_own_cost: true,
        ..hits(descriptor, cost)
    };
    let settle = async |reservation, costs| {
        quotas
            .limiter()
            .settle(reservation, costs, true, None)
            .await
    };
    let mixed = reserve_directly(
        &quotas,
        [own("plain=requests", 1), hits("plain=tokens", 50)],
    )
    .await;
    settle(&mixed, Costs::OfCall(20)).await.unwrap();
    let unequal =
        reserve_directly(&quotas, [own("plain=requests", 1), own("plain=tokens", 50)]).await;
    assert!(matches!(
        settle(&unequal, Costs::OfCall(9)).await,
        Err(Error::Invalid(Invalid::NeedsCosts))
    ));
    settle(&unequal, Costs::OfDescriptors(vec![2, 9]))
        .await
        .unwrap();
    assert_eq!(
        [
            quotas.used("plain=requests").await,
            quotas.used("plain=tokens").await
        ],
        [[3], [29]]
    );
}

async fn settled_hits_start_a_lockout_once(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let mut guesses = 0;
    for minute in 0..120 {
        // The guesser stops at five, so as never to be refused by the limit itself.
        if guesses < 5 * (1 + minute / 15)
            && quotas.reserve("login=a", &minute.to_string(), 1).await
        {
            quotas
                .settle("login=a", &minute.to_string(), &[Some(1)])
                .await;
            guesses += 1;
        }
        quotas.pass(MINUTE);
    }
    assert_eq!(guesses, 10);
}

async fn an_override_keeps_the_lockout(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    assert!(quotas.allows("login=a", 5).await && !quotas.allows("login=a", 1).await);
    assert_eq!(
        quotas
            .rig
            .decide([resized("login=a", 1000, Unit::Second)])
            .await
            .retry_after(),
        Some(HOUR)
    );
}

async fn a_direct_reservation_is_renewed_and_settled_by_its_text(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let (limiter, client) = (quotas.limiter(), "api_key=hunter2");
    let mut call = Call {
        api: Api::Direct,
        ..call([hits(client, 30)])
    };
    let (_, reservation) = limiter
        .check(&mut call, false, Duration::ZERO, None)
        .await
        .unwrap();
    let text = reservation.unwrap().text();
    for position in 0..text.len() {
        let other = if text[position..].starts_with('A') {
            "B"
        } else {
            "A"
        };
        let altered = [&text[..position], other, &text[position + 1..]].concat();
        assert_eq!(Reservation::parse(&altered), Err(Invalid::Reservation));
    }
    let reservation = Reservation::parse(&text).unwrap();
    assert!(
        !format!("{reservation:?}").contains(format!("{:?}", b"hunter2").trim_matches(['[', ']']))
    );

    for _ in 0..3 {
        quotas.pass(4 * MINUTE);
        limiter.renew(&reservation, None).await.unwrap();
    }
    assert_eq!(quotas.used(client).await, [1, 30]);
    for state in [ReservationState::Open, ReservationState::Ended] {
        assert_eq!(
            limiter
                .settle(&reservation, Costs::OfCall(4), true, None)
                .await
                .unwrap()
                .state,
            state
        );
        assert_eq!(quotas.used(client).await, [0, 4]);
    }
    assert!(matches!(
        limiter.renew(&reservation, None).await,
        Err(Error::NotFound(_))
    ));
}

async fn only_spent_hits_start_a_lockout(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    let ids = ["1", "2", "3", "4", "5"];
    for id in ids {
        assert!(quotas.reserve("login=a", id, 1).await);
    }
    assert!(!quotas.reserve("login=a", "6", 1).await);
    for id in ids {
        quotas.settle("login=a", id, &[Some(0)]).await;
    }
    assert!(!quotas.allows("login=a", 6).await);

    for _ in 0..5 {
        assert!(quotas.allows("login=a", 1).await);
    }
    assert_eq!(quotas.spend("login=a", 1).await.retry_after(), Some(HOUR));
    quotas.pass(HOUR - MINUTE);
    assert_eq!(quotas.spend("login=a", 1).await.retry_after(), Some(MINUTE));
    quotas.pass(MINUTE);
    assert!(quotas.allows("login=a", 5).await && !quotas.allows("login=a", 1).await);
    quotas
        .limiter()
        .admin("test")
        .reset(&call([hits("login=a", 0)]), None, None)
        .await
        .unwrap();
    assert!(quotas.allows("login=a", 1).await);
}

async fn a_window_can_open_at_the_first_call(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    quotas.go_to("2061-01-10T00:14:00Z");
    assert!(quotas.allows("login=a", 4).await);
    assert_eq!(quotas.period_end("login=a").await, "2061-01-10T00:29:00Z");
    quotas.pass(15 * MINUTE - 1);
    assert_eq!(quotas.used("login=a").await, [4]);
    quotas.pass(1);
    assert_eq!(quotas.used("login=a").await, [0]);
}

async fn a_dry_run_counts_and_never_refuses(program: Option<&str>) {
    let quotas = Quotas::new(program, RULES).await;
    for (verdict, remaining) in [
        (Verdict::Allowed, 2),
        (Verdict::Shadowed, 1),
        (Verdict::Shadowed, 0),
        (Verdict::Refused, 0),
    ] {
        let decision = quotas.spend("trial=a", 1).await;
        let headline = decision.headline().unwrap();
        assert_eq!(
            (decision.verdict, headline.size, headline.remaining),
            (verdict, 3, remaining)
        );
    }
    assert_eq!(
        quotas
            .limiter()
            .observers
            .metrics
            .dry_run_refusals
            .with_label_values(&["d", "next"])
            .get(),
        3
    );
}

#[tokio::test]
async fn reservations_that_are_never_settled_leave_the_store_bounded() {
    let quotas = Quotas::new(Some(VALKEY), RULES).await;
    for id in 0..200 {
        quotas.reserve("t=a", &id.to_string(), 0).await;
    }
    let server = quotas.server.as_ref().unwrap();
    for key in server.keys() {
        let expires_ms: u64 = server.cli(&["PEXPIRETIME", &key]).parse().unwrap();
        assert!(expires_ms * 1000 < quotas.now() + 5 * MINUTE, "{key}");
    }
    assert_eq!(
        server.keys().len(),
        201,
        "one key for each ID, and one for the slots"
    );
}

#[tokio::test]
async fn a_settle_is_carried_out_after_its_caller_has_hung_up() {
    let quotas = Quotas::new(Some(VALKEY), RULES).await;
    for (descriptor, expected) in [("slots=a", &[0][..]), ("t=a", &[0, 12])] {
        assert!(quotas.reserve(descriptor, "1", 30).await);
        let settle = quotas.settle(descriptor, "1", &[Some(12)]);
        assert!(settle.now_or_never().is_none());
        eventually("the settle", async || {
            quotas.used(descriptor).await == expected
        })
        .await;
    }
}

#[tokio::test]
async fn a_lost_reservation_is_charged_on_another_replica_after_its_caller_has_hung_up() {
    let quotas = Quotas::new(Some(VALKEY), RULES).await;
    let one = quotas.limiter();
    let other = Limiter::new(one.store.clone(), Settings::default(), Arc::default());
    other.install(
        RuleSet::parse("rules", &format!("domain: d\n{RULES}"))
            .unwrap()
            .rules,
    );
    let mut reserving = Call {
        api: Api::Direct,
        ..call([hits("t=a", 30)])
    };
    let (_, reservation) = one
        .check(&mut reserving, true, Duration::ZERO, None)
        .await
        .unwrap();
    quotas.server.as_ref().unwrap().run("FLUSHALL");

    assert!(
        other
            .settle(&reservation.unwrap(), Costs::OfCall(12), true, None)
            .now_or_never()
            .is_none()
    );
    eventually("the charge", async || quotas.used("t=a").await == [0, 12]).await;
}
