//! Calls that wait for room, under `max_wait`.

use super::*;

const BUCKET: &str = "{key: job, rate_limit: {algorithm: token_bucket, requests_per_unit: 6, unit: minute, burst: 1}}";

impl Rig {
    /// Waits on tokio's paused clock, which the limiter's follows.
    async fn wait(
        &self,
        descriptor: Descriptor<'_>,
        seconds: u64,
        origin: Instant,
    ) -> (Verdict, u64) {
        self.wait_for(call([descriptor]), seconds, None, origin)
            .await
    }

    async fn wait_for(
        &self,
        call: Call<'_>,
        seconds: u64,
        deadline: Option<Instant>,
        origin: Instant,
    ) -> (Verdict, u64) {
        let mut waiting = std::pin::pin!(self.limiter.decide_within(
            &call,
            Duration::from_secs(seconds),
            deadline
        ));
        let decision = std::future::poll_fn(|context| {
            self.time.set(START + origin.elapsed().as_micros() as u64);
            waiting.as_mut().poll(context)
        });
        (decision.await.unwrap().verdict, origin.elapsed().as_secs())
    }
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_already_too_long_refuses_at_once() {
    let (rig, origin) = (Rig::new(BUCKET), Instant::now());
    let waits = [60, 60, 60, 60, 15, 60].map(|seconds| rig.wait(hits("job=a", 1), seconds, origin));
    let passed = |seconds| (Verdict::Allowed, seconds);
    let expected = [
        passed(0),
        passed(10),
        passed(20),
        passed(30),
        (Verdict::Refused, 0),
        passed(40),
    ];
    assert_eq!(futures_util::future::join_all(waits).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_its_own_limit_holds_leaves_the_shared_queue() {
    let own =
        "{key: user, rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: minute}}";
    let (rig, origin) = (Rig::new(&format!("{BUCKET}, {own}")), Instant::now());
    rig.decide([hits("job=a", 1)]).await;
    let both = rig.wait_for(
        call([hits("job=a", 1), hits("user=a", 1)]),
        600,
        None,
        origin,
    );
    let shared = async {
        rig.decide([hits("user=a", 1)]).await;
        rig.wait(hits("job=a", 1), 30, origin).await
    };
    assert_eq!(
        tokio::join!(biased; both, shared),
        ((Verdict::Allowed, 60), (Verdict::Allowed, 10))
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_makes_its_last_attempt_before_the_stores_deadline() {
    let (rig, origin) = (Rig::new(BUCKET), Instant::now());
    rig.decide([hits("job=a", 1)]).await;
    let hurried = rig.wait_for(
        call([hits("job=a", 1)]),
        60,
        Some(origin + Duration::from_secs(10)),
        origin,
    );
    assert_eq!(
        hurried.await,
        (Verdict::Refused, 0),
        "the token is due at the deadline itself"
    );
}

#[tokio::test(start_paused = true)]
async fn waiters_are_capped_and_released_for_the_drain() {
    let (rig, origin) = (Arc::new(Rig::new(BUCKET)), Instant::now());
    let mut waits = tokio::task::JoinSet::new();
    for job in (0..10_001).map(|number| format!("job={number}")) {
        rig.decide([hits(&job, 1)]).await;
        let rig = rig.clone();
        waits.spawn(async move { rig.wait(hits(&job, 1), 60, origin).await });
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(
        (
            rig.limiter.waiters.len(),
            waits.try_join_next().unwrap().unwrap()
        ),
        (10_000, (Verdict::Refused, 0))
    );
    rig.limiter.waiters.release();
    assert_eq!(waits.join_all().await, [(Verdict::Refused, 1); 10_000]);
    assert_eq!(rig.limiter.waiters.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn max_wait_never_changes_a_verdict_that_needs_no_wait() {
    let quota = |key, rate| {
        format!(
            "{{key: {key}, quota_mode: true, rate_limit: {{algorithm: token_bucket, requests_per_unit: {rate}, unit: minute}}}}"
        )
    };
    let (rig, origin) = (
        Rig::new(&format!("{}, {}", quota("a", 1), quota("b", 6))),
        Instant::now(),
    );
    rig.decide([hits("a=x", 1)]).await;
    let held = rig.wait(hits("a=x", 1), 600, origin);
    let other_quota_has_room =
        rig.wait_for(call([hits("a=x", 1), hits("b=x", 1)]), 5, None, origin);
    assert_eq!(
        tokio::join!(biased; held, other_quota_has_room),
        ((Verdict::Allowed, 60), (Verdict::Allowed, 0))
    );

    rig.decide([hits("b=y", 4)]).await;
    let (costly, cheap) = (
        rig.wait(hits("b=y", 4), 600, origin),
        rig.wait(hits("b=y", 1), 5, origin),
    );
    assert_eq!(
        tokio::join!(biased; costly, cheap),
        ((Verdict::Allowed, 90), (Verdict::Allowed, 60))
    );
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_can_never_fit_one_of_its_limits_is_refused_at_once() {
    let rig = Rig::new(
        "{key: job, rate_limits: [{algorithm: token_bucket, requests_per_unit: 3, unit: second},
          {algorithm: token_bucket, requests_per_unit: 5, unit: second, unit_multiplier: 10}]}",
    );
    let origin = Instant::now();
    rig.decide([hits("job=a", 3)]).await;
    assert_eq!(
        rig.wait(hits("job=a", 4), 60, origin).await,
        (Verdict::Refused, 0)
    );
    let twice = call([hits("job=a", 2), hits("job=a", 2)]);
    assert_eq!(
        rig.wait_for(twice, 60, None, origin).await,
        (Verdict::Refused, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn waiters_pass_in_order_and_on_time_under_every_algorithm() {
    for (algorithm, seconds) in [
        ("fixed_window", [0, 0, 60, 60, 120, 120]),
        ("sliding_log", [0, 0, 60, 60, 120, 120]),
        // One hit in the previous window weighs one until that window has wholly left.
        ("sliding_window", [0, 0, 90, 120, 180, 240]),
        ("token_bucket", [0, 0, 30, 60, 90, 120]),
    ] {
        let rig = Rig::new(&format!(
            "{{key: job, rate_limit: {{algorithm: {algorithm}, requests_per_unit: 2, unit: minute}}}}"
        ));
        let origin = Instant::now();
        let waits = [(); 6].map(|()| rig.wait(hits("job=a", 1), 600, origin));
        assert_eq!(
            futures_util::future::join_all(waits).await,
            seconds.map(|at| (Verdict::Allowed, at)),
            "{algorithm}"
        );
    }
}
