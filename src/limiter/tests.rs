//! What the limiter adds to rules and stores. The recorded cases in `tests/conformance` cover the reference's share.

mod pools;
mod quotas;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::*;
use crate::clock::SimulatedTime;
use crate::rules::Unit;
use crate::store::Capacity;
use crate::tasks::Tasks;
use crate::time::{Micros, SECOND};

/// A midnight in UTC.
const START: Micros = 1_800_057_600 * SECOND;

/// The most that 32 bits hold.
const MOST: u64 = u32::MAX as u64;

struct Rig {
    limiter: Arc<Limiter>,
    time: SimulatedTime,
}

impl Rig {
    fn new(descriptors: &str) -> Self {
        Self::with(Settings::default(), descriptors)
    }

    fn with(settings: Settings, descriptors: &str) -> Self {
        let (time, metrics) = (SimulatedTime::default(), Arc::new(Metrics::default()));
        time.set(START);
        let store = Store::in_memory(
            Capacity::default(),
            time.clock(),
            metrics.clone(),
            Tasks::without_background(),
        );
        let limiter = Limiter::new(store, settings, metrics);
        limiter.install(
            RuleSet::parse(
                "rules",
                &format!("{{domain: d, descriptors: [{descriptors}]}}"),
            )
            .unwrap()
            .rules,
        );
        Self { limiter, time }
    }

    async fn decide(&self, descriptors: impl IntoIterator<Item = Descriptor<'_>>) -> Decision {
        self.limiter.decide(&call(descriptors), None).await.unwrap()
    }

    async fn used(&self, descriptor: &str) -> Vec<u64> {
        let usage = self
            .limiter
            .admin("test")
            .usage(&call([hits(descriptor, 0)]), None)
            .await
            .unwrap();
        usage
            .limits
            .iter()
            .map(|status| status.reading.after)
            .collect()
    }

    fn stat(&self, name: &str) -> Option<u64> {
        let name = format!("ratelimit.service.rate_limit.d.{name}");
        self.limiter
            .observers
            .metrics
            .stats()
            .into_iter()
            .find(|(found, _)| *found == name)
            .map(|(_, value)| value)
    }
}

fn call<'a>(descriptors: impl IntoIterator<Item = Descriptor<'a>>) -> Call<'a> {
    Call {
        api: Api::Envoy,
        domain: b"d",
        descriptors: descriptors.into_iter().collect(),
    }
}

fn hits(descriptor: &str, hits: u64) -> Descriptor<'_> {
    Descriptor::new(
        descriptor
            .split(',')
            .map(|entry| entry.split_once('=').unwrap()),
        hits,
    )
}

fn resized(descriptor: &str, requests_per_unit: u64, unit: Unit) -> Descriptor<'_> {
    Descriptor {
        limit: Some(Override {
            requests_per_unit,
            unit,
            unit_multiplier: None,
        }),
        ..hits(descriptor, 1)
    }
}

fn sizes(decision: &Decision) -> Vec<(&'static str, u64, u64, u64)> {
    let size = |it: &LimitStatus| {
        (
            it.matched.check.limit.algorithm.name(),
            it.matched.check.limit.rate,
            it.reading.capacity,
            it.matched.check.limit.window / SECOND,
        )
    };
    decision.limits.iter().map(size).collect()
}

const PLAN: &str = "{key: user, rate_limits: [
    {name: burst, algorithm: token_bucket, requests_per_unit: 10, unit: second, burst: 50},
    {name: day, requests_per_unit: 60, unit: day}]}";

#[tokio::test]
async fn the_binding_limit_has_least_left_or_the_longest_wait() {
    let rig = Rig::new(PLAN);
    let binding = async |cost| {
        let decision = rig.decide([hits("user=a", cost)]).await;
        (
            decision.name(decision.tightest().unwrap()),
            decision.retry_after(),
        )
    };
    assert_eq!(binding(45).await, ("burst".into(), None));
    assert_eq!(binding(10).await, ("burst".into(), Some(SECOND / 2)));
    assert_eq!(binding(20).await, ("day".into(), Some(86_400 * SECOND)));
    rig.time.set(START + 10 * SECOND);
    assert_eq!(binding(1).await, ("day".into(), None));
}

#[tokio::test]
async fn spent_quotas_are_retried_when_the_first_has_room() {
    let rig = Rig::new(
        "{key: a, quota_mode: true, rate_limit: {requests_per_unit: 0, unit: hour}},
         {key: b, quota_mode: true, rate_limit: {requests_per_unit: 0, unit: minute}}",
    );
    assert_eq!(
        rig.decide([hits("a=x", 1), hits("b=x", 1)])
            .await
            .retry_after(),
        Some(60 * SECOND)
    );
}

#[tokio::test]
async fn an_override_resizes_one_limit_and_keeps_the_rest() {
    let log =
        "{key: login, rate_limit: {algorithm: sliding_log, requests_per_unit: 5, unit: hour}}";
    let rig = Rig::new(&format!("{PLAN}, {log}"));
    let (bucket, day) = (
        ("token_bucket", 10, 50, 1),
        ("fixed_window", 60, 60, 86_400),
    );
    for (descriptor, expected) in [
        (
            resized("user=a", 4, Unit::Second),
            vec![("token_bucket", 4, 20, 1), day],
        ),
        (
            resized("user=a", 7, Unit::Day),
            vec![bucket, ("fixed_window", 7, 7, 86_400)],
        ),
        (
            resized("user=a", 7, Unit::Hour),
            vec![bucket, day, ("fixed_window", 7, 7, 3600)],
        ),
        (
            resized("user=a", MOST, Unit::Second),
            vec![("token_bucket", MOST, MOST, 1), day],
        ),
        (
            resized("login=a", 9, Unit::Minute),
            vec![("sliding_log", 9, 9, 60)],
        ),
        (
            resized("login=a", 200_000, Unit::Hour),
            vec![("sliding_log", 100_000, 100_000, 3600)],
        ),
    ] {
        assert_eq!(sizes(&rig.decide([descriptor]).await), expected);
    }
    assert_eq!(rig.used("user=a").await, [4, 4]);
}

#[tokio::test]
async fn an_override_keeps_the_flags_of_a_rule_that_a_network_or_regex_leads_to() {
    let rule = "shadow_mode: true, rate_limit: {requests_per_unit: 9, unit: day}";
    let rig = Rig::new(&format!(
        "{{key: ip, cidr: 10.0.0.0/8, {rule}}}, {{key: a, regex: b+, descriptors: [{{key: c, {rule}}}]}}"
    ));
    for descriptor in ["ip=10.0.0.1", "a=bb,c=d"] {
        assert_eq!(
            rig.decide([resized(descriptor, 0, Unit::Day)])
                .await
                .verdict,
            Verdict::Shadowed
        );
    }
}

#[tokio::test]
async fn deny_beats_an_override_charges_nothing_and_lets_a_refund_through() {
    let rig = Rig::new(
        "{key: banned, deny: true}, {key: user, rate_limit: {requests_per_unit: 9, unit: day}}",
    );
    rig.decide([hits("user=a", 5)]).await;
    let refund = Descriptor {
        cost: Cost::Refund(2),
        ..hits("user=a", 0)
    };
    let decision = rig
        .decide([
            hits("user=a", 1),
            refund,
            resized("banned=a", 100, Unit::Day),
        ])
        .await;
    assert_eq!(
        (decision.verdict, decision.retry_after()),
        (Verdict::Denied, None)
    );
    assert_eq!(rig.used("user=a").await, [3]);
}

#[tokio::test]
async fn a_shadow_deny_is_only_counted() {
    let rig = Rig::new(&format!(
        "{{key: banned, deny: true, shadow_mode: true}}, {PLAN}"
    ));
    assert_eq!(
        rig.decide([hits("banned=a", 1), hits("user=a", 1)])
            .await
            .verdict,
        Verdict::Shadowed
    );
    assert_eq!(
        (rig.used("user=a").await, rig.stat("banned.shadow_mode")),
        (vec![1, 1], Some(1))
    );
}

#[tokio::test]
async fn global_shadow_mode_charges_as_if_it_refused() {
    let rig = Rig::with(
        Settings {
            shadow_mode: true,
            ..Settings::default()
        },
        PLAN,
    );
    assert_eq!(
        rig.decide([hits("user=a", 51)]).await.verdict,
        Verdict::Shadowed
    );
    assert_eq!(rig.used("user=a").await, [0, 0]);
}

#[tokio::test]
async fn hits_are_multiplied_and_a_network_can_share_a_counter() {
    let limit = "rate_limit: {requests_per_unit: 100, unit: day, hits_multiplier: 25}";
    let rig = Rig::new(&format!(
        "{{key: ip, cidr: 10.0.0.0/8, share_threshold: true, {limit}}}, {{key: ip, {limit}}}"
    ));
    rig.decide([
        hits("ip=10.0.0.1", 1),
        hits("ip=10.9.9.9", 2),
        hits("ip=11.0.0.1", 1),
    ])
    .await;
    assert_eq!(
        [rig.used("ip=10.1.1.1").await, rig.used("ip=11.0.0.2").await],
        [[75], [0]]
    );
}

#[tokio::test]
async fn replaces_takes_one_limit_out_of_a_list() {
    let vip =
        "{key: vip, rate_limit: {requests_per_unit: 500, unit: day, replaces: [{name: day}]}}";
    let decision = Rig::new(&format!("{PLAN}, {vip}"))
        .decide([hits("user=a", 1), hits("vip=a", 1)])
        .await;
    assert_eq!(
        sizes(&decision),
        [
            ("token_bucket", 10, 50, 1),
            ("fixed_window", 500, 500, 86_400)
        ]
    );
}

#[tokio::test]
async fn the_references_statistics_split_hits_at_the_near_mark_and_the_limit() {
    let rig = Rig::new(
        "{key: a, descriptors: [{key: b, value_to_metric: true, rate_limit: {requests_per_unit: 10, unit: day}}]}",
    );
    for cost in [7, 2, 3, 4] {
        rig.decide([hits("a=x,b=y", cost)]).await;
    }
    let stats = ["total_hits", "within_limit", "near_limit", "over_limit"]
        .map(|stat| rig.stat(&format!("a.b_y.{stat}")));
    assert_eq!(stats, [16, 9, 2, 6].map(Some));
}

#[tokio::test(start_paused = true)]
async fn samples_stay_small_and_find_the_most_refused_client_in_a_flood() {
    fastrand::seed(1);
    let rig = Rig::new("{key: user, rate_limit: {requests_per_unit: 0, unit: day}}");
    for number in 0..20_000 {
        let user = if number % 10 == 0 {
            "user=greedy".into()
        } else {
            format!("user={number}")
        };
        rig.decide([hits(&user, 1), hits(&format!("typo={number}"), 1)])
            .await;
    }
    let clients = rig
        .limiter
        .observers
        .samples
        .refused_clients(usize::MAX, Instant::now());
    assert_eq!(
        (
            clients.len(),
            &*crate::rules::show_descriptor(clients[0].sample.entries()),
            rig.limiter.observers.samples.misses().len()
        ),
        (128, "user=greedy", 32)
    );
    assert!(
        (1000..3000).contains(&clients[0].calls()),
        "{:?}",
        clients[0]
    );
    assert!(
        rig.limiter
            .observers
            .samples
            .refused_clients(1, Instant::now() + Duration::from_secs(7200))
            .is_empty()
    );
}
