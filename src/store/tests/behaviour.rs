//! What every store must do.

use super::*;
use crate::algorithm::Algorithm::{FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use crate::algorithm::MAX_COUNT;

/// Turns each `async fn name(rig: &Rig)` into a test for each store.
macro_rules! on_every_store {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::store::tests::{Rig, servers};

            #[tokio::test]
            async fn memory() {
                super::$name(&Rig::memory()).await;
            }

            #[tokio::test]
            async fn valkey() {
                super::$name(&Rig::on(servers::VALKEY).await).await;
            }

            #[tokio::test]
            async fn redis() {
                super::$name(&Rig::on(servers::REDIS).await).await;
            }

            #[tokio::test]
            async fn strict() {
                super::$name(&Rig::on(servers::STRICT).await).await;
            }
        }
    )+};
}

on_every_store!(
    each_user_gets_the_limit_and_gets_it_again,
    racing_calls_admit_exactly_the_limit,
    a_refused_call_drains_no_other_limit,
    raising_a_limit_helps_at_once,
    refused_hits_count_only_when_always_charged,
    the_stop_flag_spares_what_was_not_over,
    quotas_refuse_together_and_advice_never,
    a_counter_named_twice_in_a_call_is_spent_twice,
    zero_hits_are_refused_only_when_overspent,
    hits_saturate,
    a_refund_applies_in_order_and_never_overfills,
    a_log_refunds_its_newest_hits,
    an_undo_stays_in_its_own_window,
    clearing_restores_the_whole_limit,
    polling_does_not_starve_a_bucket,
    a_bucket_does_not_overfill,
    a_bucket_owes_one_burst_at_most,
    a_month_follows_the_calendar,
    resets_are_the_same_on_every_store,
    a_clock_that_steps_back_grants_nothing_twice,
    a_call_may_hold_thousands_of_checks,
);

/// A hit under each algorithm.
fn each(user: &str, rate: u64) -> [Check; 4] {
    Algorithm::RATES.map(|algorithm| hit(user, limit(algorithm, rate, MINUTE)))
}

async fn each_user_gets_the_limit_and_gets_it_again(rig: &Rig) {
    for _ in 0..2 {
        for check in each("ann", 5).iter().chain(&each("bob", 5)) {
            assert_eq!(rig.admitted(8, &[check]).await, 5, "{check:?}");
        }
        rig.pass(2 * MINUTE);
    }
}

async fn racing_calls_admit_exactly_the_limit(rig: &Rig) {
    for check in each("ann", 437) {
        let calls = [&check];
        let admitted = join_all((0..600).map(|_| rig.admitted(1, &calls))).await;
        assert_eq!(admitted.into_iter().sum::<usize>(), 437, "{check:?}");
    }
}

async fn a_refused_call_drains_no_other_limit(rig: &Rig) {
    for (team, export) in each("team", 8).iter().zip(&each("export", 2)) {
        assert_eq!(rig.admitted(6, &[team, export]).await, 2, "{team:?}");
        assert_eq!(rig.admitted(9, &[team]).await, 6, "{team:?}");
    }
}

async fn raising_a_limit_helps_at_once(rig: &Rig) {
    for check in Algorithm::RATES.map(|algorithm| hit("ann", limit(algorithm, 4, HOUR))) {
        assert_eq!(rig.admitted(30, &[&check]).await, 4, "{check:?}");
        assert_eq!(rig.admitted(6, &[&check.resized(9)]).await, 5, "{check:?}");
    }
}

async fn refused_hits_count_only_when_always_charged(rig: &Rig) {
    for (always, if_allowed) in each("ann", 4).iter().zip(&each("bob", 4)) {
        assert_eq!(
            rig.admitted(7, &[&always.charge(Charge::Always), if_allowed])
                .await,
            4
        );
        assert_eq!(
            (rig.used(always).await, rig.used(if_allowed).await),
            (7, 4),
            "{always:?}"
        );
    }
}

async fn the_stop_flag_spares_what_was_not_over(rig: &Rig) {
    let check =
        |user, rate| hit(user, limit(FixedWindow, rate, MINUTE)).charge(Charge::StopIncrement);
    let (small, large) = (check("small", 2), check("large", 9));
    assert_eq!(rig.admitted(5, &[&large, &small]).await, 2);
    assert_eq!((rig.used(&small).await, rig.used(&large).await), (5, 2));
}

async fn quotas_refuse_together_and_advice_never(rig: &Rig) {
    let check = |user, rate, role| hit(user, limit(SlidingWindow, rate, MINUTE)).in_role(role);
    let (first, second) = (
        check("first", 2, Role::Quota(0)),
        check("second", 4, Role::Quota(1)),
    );
    let (shadow, enforced) = (
        check("shadow", 1, Role::Advisory),
        check("enforced", 9, Role::Enforced),
    );
    assert_eq!(
        rig.admitted(7, &[&first, &second, &shadow, &enforced])
            .await,
        4
    );
    for (check, used) in [(first, 2), (second, 4), (shadow, 1), (enforced, 4)] {
        assert_eq!(rig.used(&check).await, used, "{check:?}");
    }
}

async fn a_counter_named_twice_in_a_call_is_spent_twice(rig: &Rig) {
    for check in each("ann", 5) {
        assert_eq!(rig.admitted(4, &[&check, &check]).await, 2, "{check:?}");
        assert_eq!(rig.admitted(4, &[&check]).await, 1, "{check:?}");
    }
}

async fn zero_hits_are_refused_only_when_overspent(rig: &Rig) {
    for check in each("ann", 5).map(|check| check.charge(Charge::Always)) {
        assert_eq!(rig.admitted(1, &[&check.times(5)]).await, 1);
        assert_eq!(rig.admitted(3, &[&check.times(0)]).await, 3, "{check:?}");
        assert_eq!(rig.admitted(1, &[&check]).await, 0);
        assert_eq!(rig.admitted(3, &[&check.times(0)]).await, 0, "{check:?}");
    }
}

async fn hits_saturate(rig: &Rig) {
    for (check, most) in each("ann", 5)
        .iter()
        .zip([MAX_COUNT, MAX_COUNT, 1 << 32, 10])
    {
        assert_eq!(
            rig.admitted(3, &[&check.charge(Charge::Always).times(MAX_COUNT)])
                .await,
            0
        );
        assert_eq!(rig.used(check).await, most, "{check:?}");
    }
}

async fn a_refund_applies_in_order_and_never_overfills(rig: &Rig) {
    for check in each("ann", 5) {
        let refund = check.to(Action::Refund);
        assert_eq!(rig.admitted(6, &[&check]).await, 5);
        assert_eq!(rig.admitted(1, &[&refund, &check]).await, 1, "{check:?}");
        assert_eq!(rig.admitted(1, &[&check, &refund]).await, 0, "{check:?}");
        assert_eq!(
            rig.used(&check).await,
            4,
            "a refused call still refunds: {check:?}"
        );
        assert_eq!(rig.read(&refund.times(100)).await.after, 0);
        assert_eq!(rig.admitted(9, &[&check]).await, 5, "{check:?}");
    }
}

async fn a_log_refunds_its_newest_hits(rig: &Rig) {
    let check = hit("ann", limit(SlidingLog, 9, MINUTE));
    for _ in 0..3 {
        rig.read(&check.times(3)).await;
        rig.pass(10 * SECOND);
    }
    assert_eq!(rig.read(&check.to(Action::Refund).times(4)).await.after, 5);
    rig.time.set(START + MINUTE);
    assert_eq!(rig.used(&check).await, 2);
}

async fn an_undo_stays_in_its_own_window(rig: &Rig) {
    for check in each("ann", 5) {
        let taken_at = rig.read(&check.times(3)).await.at;
        let undo = check.to(Action::Undo { taken_at });
        assert_eq!(rig.read(&undo).await.after, 2, "{check:?}");
        rig.pass(2 * MINUTE);
        rig.read(&check.times(4)).await;
        assert_eq!(rig.read(&undo).await.after, 4, "{check:?}");
    }
}

async fn clearing_restores_the_whole_limit(rig: &Rig) {
    for check in each("ann", 5) {
        assert_eq!(rig.admitted(7, &[&check]).await, 5);
        rig.pass(SECOND / 2);
        let cleared = rig.read(&check.to(Action::Clear)).await;
        assert_eq!((cleared.before, cleared.after), (5, 0), "{check:?}");
        assert_eq!(rig.admitted(7, &[&check]).await, 5, "{check:?}");
    }
}

/// How many of `calls` calls pass, with `gap` after each.
async fn paced(rig: &Rig, check: &Check, calls: usize, gap: Micros) -> usize {
    let mut admitted = 0;
    for _ in 0..calls {
        admitted += rig.admitted(1, &[check]).await;
        rig.pass(gap);
    }
    admitted
}

async fn polling_does_not_starve_a_bucket(rig: &Rig) {
    let check = hit(
        "ann",
        Limit {
            capacity: 6,
            ..limit(TokenBucket, 15, MINUTE)
        },
    );
    assert_eq!(paced(rig, &check, 60, SECOND).await, 20);
}

async fn a_bucket_does_not_overfill(rig: &Rig) {
    let check = hit("ann", limit(TokenBucket, 5, SECOND));
    assert_eq!(paced(rig, &check, 200, SECOND / 20).await, 54);
    rig.pass(HOUR);
    assert_eq!(rig.admitted(9, &[&check]).await, 5);
}

async fn a_bucket_owes_one_burst_at_most(rig: &Rig) {
    let check = hit("ann", limit(TokenBucket, 10, 10 * SECOND));
    assert!(
        rig.read(&check.charge(Charge::Always).times(1000))
            .await
            .over
    );
    assert_eq!(rig.read(&check).await.reset, 11 * SECOND);
    rig.pass(11 * SECOND);
    assert_eq!(rig.admitted(2, &[&check]).await, 1);
}

async fn a_month_follows_the_calendar(rig: &Rig) {
    let check = hit("ann", monthly(5, "UTC"));
    rig.time.set(START + 31 * DAY - MINUTE);
    assert_eq!(rig.admitted(6, &[&check]).await, 5);
    rig.pass(MINUTE);
    let february = rig.read(&check).await;
    assert_eq!((february.over, february.reset), (false, 28 * DAY));
}

async fn resets_are_the_same_on_every_store(rig: &Rig) {
    rig.pass(15 * SECOND);
    // In seconds: after one hit, for a refused hit, and for a call that can never fit.
    for (check, expected) in
        each("ann", 5)
            .iter()
            .zip([[45, 45, 45], [105, 57, 60], [60, 60, 60], [12, 12, 60]])
    {
        let first = rig.read(check).await;
        rig.read(&check.times(4)).await;
        let resets = [
            first.reset,
            rig.read(check).await.reset,
            rig.read(&check.times(6)).await.reset,
        ];
        assert_eq!(
            resets,
            expected.map(|seconds| seconds * SECOND),
            "{check:?}"
        );
    }
}

async fn a_clock_that_steps_back_grants_nothing_twice(rig: &Rig) {
    for check in each("ann", 5) {
        for (time, admitted) in [(START + HOUR, 5), (START, 0), (START + HOUR, 0)] {
            rig.time.set(time);
            assert_eq!(rig.admitted(6, &[&check]).await, admitted, "{check:?}");
        }
    }
}

async fn a_call_may_hold_thousands_of_checks(rig: &Rig) {
    let checks: Vec<_> = (0..1024)
        .flat_map(|user| each(&user.to_string(), 2))
        .collect();
    assert_eq!(rig.admitted(3, &checks.iter().collect::<Vec<_>>()).await, 2);
    assert!(
        rig.apply(&checks)
            .await
            .iter()
            .all(|reading| reading.over && reading.after == 2)
    );
}
