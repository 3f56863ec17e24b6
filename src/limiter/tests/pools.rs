//! How a pool is shared, under seeded random arrivals on a simulated clock.

use fastrand::Rng;

use super::*;

const RATE: f64 = 500.0;

/// A member, and the calls that it makes each second.
#[derive(Clone)]
struct Member {
    descriptor: String,
    calls: f64,
    cost: u64,
}

/// The hits that a member asked for and got, once the pool had settled.
#[derive(Clone, Copy, Debug, Default)]
struct Got {
    asked: f64,
    allowed: f64,
}

fn members(key: &str, count: usize, calls: f64, cost: u64) -> Vec<Member> {
    (0..count)
        .map(|number| Member {
            descriptor: format!("{key}={calls}-{cost}-{number}"),
            calls,
            cost,
        })
        .collect()
}

fn rig(burst: u64, with_low_priority: bool) -> Rig {
    let rig = Rig::new("");
    let rules = format!(
        "domain: d
pools: {{search: {{requests_per_unit: 500, unit: second, burst: {burst}}}}}
descriptors:
  - {{key: tenant, rate_limit: {{pool: search}}}}
  - {{key: pro, rate_limit: {{pool: search, weight: 3}}}}
  - {{key: trial, shadow_mode: true, rate_limit: {{pool: search}}}}
  - {{key: capped, rate_limits: [{{pool: search}}, {{requests_per_unit: 5, unit: day}}]}}
{}",
        if with_low_priority {
            "  - {key: batch, rate_limit: {pool: search, priority: low}}"
        } else {
            ""
        }
    );
    rig.limiter
        .install(RuleSet::parse("rules", &rules).unwrap().rules);
    rig
}

/// Returns each member's hits a second, over `seconds` after five refill times.
async fn run(seed: u64, burst: u64, members: &[Member], seconds: f64) -> Vec<Got> {
    let rig = rig(
        burst,
        members
            .iter()
            .any(|member| member.descriptor.starts_with("batch")),
    );
    let (mut random, mut got, settled) = (
        Rng::with_seed(seed),
        vec![Got::default(); members.len()],
        5.0 * burst as f64 / RATE,
    );
    let thresholds: Vec<_> = members
        .iter()
        .scan(0.0, |sum, member| {
            *sum += member.calls;
            Some(*sum)
        })
        .collect();
    let (all_calls, mut time, mut bucket) = (thresholds[members.len() - 1], 0.0, burst as f64);
    while time < settled + seconds {
        let pause = -(1.0 - random.f64()).ln() / all_calls;
        (time, bucket) = (time + pause, (bucket + pause * RATE).min(burst as f64));
        rig.time.set(START + (time * 1e6) as Micros);
        let draw = random.f64() * all_calls;
        let chosen = thresholds.partition_point(|&threshold| threshold < draw);
        let Member {
            descriptor, cost, ..
        } = &members[chosen];
        let taken = if rig.decide([hits(descriptor, *cost)]).await.verdict == Verdict::Allowed {
            *cost as f64
        } else {
            0.0
        };
        bucket -= taken;
        assert!(
            bucket > -0.01,
            "seed {seed}: more was admitted than a bucket holds"
        );
        if time > settled {
            got[chosen] = Got {
                asked: got[chosen].asked + *cost as f64 / seconds,
                allowed: got[chosen].allowed + taken / seconds,
            };
        }
    }
    got
}

fn passed(got: &[Got]) -> f64 {
    total(got) / got.iter().map(|got| got.asked).sum::<f64>()
}

fn total(got: &[Got]) -> f64 {
    got.iter().map(|got| got.allowed).sum()
}

#[track_caller]
fn assert_share(got: &[Got], share: f64) {
    assert!(
        got.iter()
            .all(|got| (got.allowed / share - 1.0).abs() <= 0.15),
        "{share} is due to each of {got:?}"
    );
}

#[tokio::test]
async fn a_lone_member_gets_the_whole_rate() {
    for (seed, key) in (0..).zip(["tenant", "pro", "batch"]) {
        let got = run(seed, 1000, &members(key, 1, 1500.0, 1), 4.0).await;
        assert!(total(&got) >= 0.95 * RATE, "{got:?}");
    }
}

#[tokio::test]
async fn floods_share_by_weight_what_quiet_members_leave() {
    for seed in 0..3 {
        let all = [
            members("tenant", 4, 22.0, 1),
            members("tenant", 1, 1500.0, 1),
            members("tenant", 2, 200.0, 1),
            members("pro", 1, 600.0, 1),
        ]
        .concat();
        let got = run(seed, 1000, &all, 6.0).await;
        let share = (RATE - total(&got[..4])) / 6.0;
        assert!(
            passed(&got[..4]) >= 0.98 && total(&got) >= 0.95 * RATE,
            "{got:?}"
        );
        assert_share(&got[4..7], share);
        assert_share(&got[7..], 3.0 * share);
    }
}

#[tokio::test]
async fn shares_are_by_hits() {
    for seed in 0..3 {
        let got = run(
            seed,
            1000,
            &[
                members("tenant", 2, 60.0, 20),
                members("tenant", 2, 500.0, 1),
            ]
            .concat(),
            16.0,
        )
        .await;
        assert_share(&got, RATE / 4.0);
    }
}

#[tokio::test]
async fn a_low_priority_gets_only_what_is_left() {
    for seed in 0..3 {
        let got = run(
            seed,
            1000,
            &[
                members("tenant", 1, 350.0, 1),
                members("batch", 3, 400.0, 1),
            ]
            .concat(),
            6.0,
        )
        .await;
        assert!(
            passed(&got[..1]) >= 0.98 && total(&got[1..]) >= 0.8 * (RATE - got[0].allowed),
            "{got:?}"
        );
        let got = run(
            seed,
            1000,
            &[
                members("tenant", 2, 400.0, 1),
                members("batch", 1, 400.0, 1),
            ]
            .concat(),
            3.0,
        )
        .await;
        assert!(got[2].allowed < 0.02 * RATE, "{got:?}");
    }
}

/// The manual's burst is ten calls for each busy member.
#[tokio::test]
async fn a_thousand_members_are_served_alike() {
    let got = run(
        1,
        3000,
        &[
            members("tenant", 300, 6.0, 1),
            members("tenant", 700, 0.1, 1),
        ]
        .concat(),
        70.0,
    )
    .await;
    assert!(passed(&got[300..]) >= 0.98 && total(&got) >= 0.95 * RATE);
    assert_share(&got[..300], (RATE - total(&got[300..])) / 300.0);
}

#[tokio::test]
async fn a_refusal_by_another_limit_and_a_shadow_take_nothing_from_the_pool() {
    let rig = rig(1000, false);
    for _ in 0..200 {
        rig.decide([hits("capped=a", 1)]).await;
        assert!(rig.decide([hits("trial=a", 20)]).await.verdict.allows());
    }
    assert_eq!(
        rig.decide([hits("tenant=b", 1)]).await.limits[0].remaining(),
        994
    );
}

#[tokio::test]
async fn a_refused_member_passes_after_its_retry_time_and_then_leaves_nothing() {
    let rig = rig(1000, false);
    let mut last = rig.decide([hits("tenant=a", 50)]).await;
    while last.verdict.allows() {
        last = rig.decide([hits("tenant=a", 50)]).await;
    }
    let wait = last.retry_after().unwrap();
    assert!(wait <= 2 * SECOND);
    rig.time.set(START + wait);
    assert!(rig.decide([hits("tenant=a", 50)]).await.verdict.allows());
    rig.time.set(START + 40 * SECOND);
    rig.limiter.store.counters.sweep();
    assert_eq!(rig.limiter.store.health().counters, 0);
}

#[tokio::test]
async fn a_settle_corrects_the_pool_and_the_members_use() {
    let rig = rig(1000, false);
    for (step, cost) in [("reserve", 600), ("settle", 100)] {
        let text = format!("tenant=a,headgate_{step}=1");
        let mut descriptor = hits(&text, cost);
        descriptor.read_reservation_entry(Some(cost));
        assert!(rig.decide([descriptor]).await.verdict.allows());
    }
    let usage = rig
        .limiter
        .admin("test")
        .usage(&call([hits("tenant=a", 0)]), None)
        .await
        .unwrap();
    assert_eq!(
        (usage.limits[0].reading.after, usage.limits[0].remaining()),
        (100, 900)
    );
}

#[tokio::test]
async fn a_lone_member_is_not_told_to_wait_much_longer_than_it_must() {
    let rig = rig(1000, false);
    let refusal = loop {
        let decision = rig.decide([hits("tenant=a", 50)]).await;
        if let Some(wait) = decision.retry_after() {
            break wait;
        }
    };
    rig.time.set(START + refusal / 2);
    assert!(!rig.decide([hits("tenant=a", 50)]).await.verdict.allows());
}
