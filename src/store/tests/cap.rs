//! The promises of `--max-counters`.

use super::*;

const CAP: usize = 5000;

async fn flood(rig: &Rig, name: &str, users: usize, limit: &Limit) {
    for user in 0..users {
        assert!(
            !rig.read(&hit(&format!("{name}{user}"), limit.clone()))
                .await
                .over,
            "a newcomer is locked out"
        );
        assert!(rig.store.health().counters <= rig.store.health().max_counters);
    }
}

#[tokio::test]
async fn a_flood_of_new_keys_frees_no_refused_client_and_locks_nobody_out() {
    // With a limit of one, the flood's counters are as spent as a refused client's.
    for limit in Algorithm::RATES
        .into_iter()
        .flat_map(|algorithm| [1, 10].map(|rate| limit(algorithm, rate, HOUR)))
    {
        let rig = Rig::capped(CAP / 10);
        let refused: Vec<_> = (0..50)
            .map(|user| hit(&format!("refused{user}"), limit.clone()))
            .collect();
        for check in &refused {
            assert_eq!(rig.admitted(11, &[check]).await, limit.rate as usize);
        }
        flood(&rig, "new", CAP, &limit).await;
        for check in &refused {
            assert!(rig.read(check).await.over, "{limit:?}");
        }
        assert_eq!(
            rig.admitted(11, &[&hit("late", limit.clone())]).await,
            limit.rate as usize
        );
        assert_eq!(
            rig.metrics.counters_evicted.get() as usize + rig.store.health().counters,
            50 + CAP + 1
        );
    }
}

#[tokio::test]
async fn a_flood_that_is_refused_at_first_sight_frees_no_refused_client() {
    for (size, calls) in [(0, 3), (5, 1)] {
        let rig = Rig::capped(100);
        let refused: Vec<_> = (0..10)
            .map(|n| {
                hit(
                    &format!("refused{n}"),
                    limit(Algorithm::TokenBucket, 5, DAY),
                )
            })
            .collect();
        for check in &refused {
            assert_eq!(rig.admitted(6, &[check]).await, 5);
        }
        for user in 0..1000 {
            let check = hit(&user.to_string(), limit(Algorithm::FixedWindow, size, DAY));
            assert_eq!(
                rig.admitted(calls, &[&check.times(99).charge(Charge::Always)])
                    .await,
                0
            );
        }
        assert!(
            rig.apply(&refused).await.iter().all(|reading| reading.over),
            "a limit of {size}"
        );
    }
}

#[tokio::test]
async fn the_least_spent_go_first() {
    let (rig, limit) = (Rig::capped(CAP), limit(Algorithm::FixedWindow, 100, HOUR));
    let busy: Vec<_> = (0..CAP / 2)
        .map(|user| hit(&format!("busy{user}"), limit.clone()).times(30))
        .collect();
    rig.apply(&busy).await;
    flood(&rig, "new", 3 * CAP, &limit).await;
    assert!(
        rig.apply(&busy)
            .await
            .iter()
            .all(|reading| reading.before == 30)
    );
}

#[tokio::test]
async fn expired_counters_go_before_any_other() {
    let rig = Rig::capped(CAP);
    flood(&rig, "old", CAP, &limit(Algorithm::FixedWindow, 1, MINUTE)).await;
    rig.pass(MINUTE);
    flood(
        &rig,
        "new",
        CAP / 2,
        &limit(Algorithm::FixedWindow, 1000, MINUTE),
    )
    .await;
    assert_eq!(rig.metrics.counters_evicted.get(), 0);
}

#[tokio::test]
async fn a_cap_of_one_still_limits_the_latest_client() {
    let rig = Rig::capped(1);
    for user in 0..20 {
        assert_eq!(
            rig.admitted(
                5,
                &[&hit(
                    &user.to_string(),
                    limit(Algorithm::TokenBucket, 3, HOUR)
                )]
            )
            .await,
            3
        );
        assert_eq!(rig.store.health().counters, 1);
    }
}

#[tokio::test]
async fn a_sweep_drops_a_counter_once_it_is_unspent_and_no_sooner() {
    for (algorithm, lifetime) in Algorithm::RATES.into_iter().zip([60, 120, 60, 12]) {
        let rig = Rig::capped(CAP);
        flood(&rig, "user", 100, &limit(algorithm, 5, MINUTE)).await;
        for (time, counters) in [(lifetime * SECOND - 1, 100), (1, 0)] {
            rig.pass(time);
            rig.store.counters.sweep();
            assert_eq!(rig.store.health().counters, counters, "{algorithm:?}");
        }
    }
}

#[tokio::test]
async fn calls_that_spend_nothing_keep_nothing() {
    let rig = Rig::capped(CAP);
    for check in Algorithm::RATES.map(|algorithm| hit("ann", limit(algorithm, 5, MINUTE))) {
        for call in [
            check.times(0),
            check.times(6),
            check.charge(Charge::Never),
            check.to(Action::Refund),
        ] {
            rig.read(&call).await;
        }
    }
    assert_eq!(rig.store.health().counters, 0);
}

#[test]
fn threads_that_name_counters_in_any_order_neither_deadlock_nor_overspend() {
    let rig = Rig::memory();
    let memory = rig.in_memory();
    let checks = Algorithm::RATES.map(|algorithm| hit("ann", limit(algorithm, 3000, HOUR)));
    let race = |first: usize| {
        let call: Vec<_> = checks.iter().cycle().skip(first).take(4).cloned().collect();
        move || (0..1000).filter(|_| memory.count(&call)[0].charged).count()
    };
    let admitted = std::thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|first| scope.spawn(race(first)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(admitted.iter().sum::<usize>(), 3000);
}

#[tokio::test]
async fn long_logs_stop_growing_and_still_never_admit_too_much() {
    let rig = Rig::holding(Capacity {
        log_bytes: 10_000,
        ..Capacity::default()
    });
    let check = hit("ann", limit(Algorithm::SlidingLog, 5000, HOUR));
    let mut admitted = Vec::new();
    for _ in 0..40_000 {
        rig.pass(SECOND / 2);
        if rig.admitted(1, &[&check]).await == 1 {
            admitted.push(rig.time.get());
        }
        assert!(rig.in_memory().log_bytes() < 16_000);
    }
    assert!(
        admitted
            .windows(5001)
            .all(|times| times[5000] - times[0] >= HOUR)
    );
    // An exact log admits 29,000. Each of the five hours may last a 64th longer, at two calls a second.
    assert!(
        admitted.len() >= 29_000 - 5 * 2 * 3600 / 64,
        "only {} calls passed",
        admitted.len()
    );
    rig.pass(2 * HOUR);
    rig.store.counters.sweep();
    assert_eq!(rig.in_memory().log_bytes(), 0);
}

#[tokio::test]
async fn many_logs_are_evicted_by_their_size() {
    let rig = Rig::holding(Capacity {
        counters: NonZeroUsize::new(1000).unwrap(),
        log_bytes: 10_000,
    });
    for user in 0..900 {
        for _ in 0..30 {
            rig.pass(1);
            rig.read(&hit(
                &user.to_string(),
                limit(Algorithm::SlidingLog, 100, HOUR),
            ))
            .await;
        }
    }
    assert!(rig.in_memory().log_bytes() < 140_000 && rig.metrics.counters_evicted.get() > 0);
}

#[tokio::test]
async fn a_flood_of_new_keys_takes_no_quota_and_no_lockout() {
    let rig = Rig::capped(500);
    let kept = |name: &str, retention, size| Check {
        retention,
        ..hit(name, limit(Algorithm::FixedWindow, size, DAY))
    };
    let lasting = [
        kept("barely used quota", Retention::Quota, 1_000_000),
        kept("lockout", Retention::Vital, 1),
    ];
    rig.apply(&lasting).await;
    for user in 0..CAP {
        let flooding = hit(&user.to_string(), limit(Algorithm::FixedWindow, 1, DAY));
        assert_eq!(rig.admitted(2, &[&flooding]).await, 1);
    }
    assert!(rig.metrics.counters_evicted.get() > 4000);
    for check in &lasting {
        assert_eq!(rig.used(check).await, 1);
    }
}
