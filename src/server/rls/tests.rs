//! What a client is told, held as properties over seeded random rules and calls.
//!
//! To see what a client could have done next, a test repeats the whole history under a new name.

use std::cell::Cell;
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::clock::SimulatedTime;
use crate::limiter::{Limiter, Settings};
use crate::rules::RuleSet;
use crate::server::v1;
use crate::store::{Capacity, Store};
use crate::telemetry::Metrics;

const SEEDS: u64 = 1500;
const START: Micros = 1_800_057_600 * SECOND;
const KEYS: [&str; 3] = ["a", "b", "c"];
const ALGORITHMS: [&str; 4] = [
    "fixed_window",
    "sliding_window",
    "sliding_log",
    "token_bucket",
];

/// The key and the cost of each descriptor of a call.
type Costs = Vec<(&'static str, u64)>;

/// Random rules, and the calls that one client has made under them.
struct Scenario {
    limiter: Arc<Limiter>,
    time: SimulatedTime,
    api: Api,
    /// Each call comes with the pause before it.
    history: Vec<(Micros, Costs)>,
    has_multipliers: bool,
    clients: Cell<usize>,
    description: String,
}

/// Limits in shadow mode have odd sizes and the others even ones, so a header shows which kind it is about.
fn random_limit(random: &mut Rng, seconds: u32, is_shadow: bool, is_plain: bool) -> Value {
    let size = |random: &mut Rng| 2 * random.u32(1..6) - u32::from(is_shadow);
    if is_plain {
        let unit = random.choice(["second", "minute", "hour"]);
        return json!({"requests_per_unit": size(random), "unit": unit});
    }
    let algorithm = ALGORITHMS[random.usize(..ALGORITHMS.len())];
    let mut limit = json!({
        "algorithm": algorithm,
        "requests_per_unit": size(random),
        "unit": "second",
        "unit_multiplier": seconds,
        "charge": random.choice(["always", "if_allowed"]),
    });
    if algorithm == "token_bucket" && random.bool() {
        limit["burst"] = size(random).into();
    }
    if random.u8(..12) == 0 {
        limit["hits_multiplier"] = 2.into();
    }
    limit
}

fn random_rule(random: &mut Rng, key: &str, api: Api) -> Value {
    let is_shadow = random.u8(..6) == 0;
    let mut rule = json!({"key": key, "shadow_mode": is_shadow, "quota_mode": random.u8(..4) == 0});
    // Over `ShouldRateLimit`, a plain rule gives the reference's answers instead.
    let is_plain = api != Api::Envoy && random.u8(..4) == 0;
    let mut windows = [1, 7, 60, 600];
    random.shuffle(&mut windows);
    if is_plain || random.bool() {
        rule["rate_limit"] = random_limit(random, windows[0], is_shadow, is_plain);
    } else {
        let limits = windows[..2]
            .iter()
            .map(|&seconds| random_limit(random, seconds, is_shadow, false));
        rule["rate_limits"] = limits.collect();
    }
    rule
}

fn random_call(random: &mut Rng) -> (Micros, Costs) {
    let longest_pause = [1, SECOND / 10, SECOND, 20 * SECOND][random.usize(..4)];
    let costs = (0..random.usize(1..=3)).map(|_| {
        let cost = [0, 1, 1, 1, 1, 2, 3][random.usize(..7)];
        (KEYS[random.usize(..KEYS.len())], cost)
    });
    let costs = costs.collect();
    (random.u64(..longest_pause), costs)
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let api = [Api::Direct, Api::Envoy][random.usize(..2)];
        let rules = KEYS.map(|key| random_rule(random, key, api));
        let rules = json!({"domain": "d", "descriptors": rules}).to_string();
        let settings = Settings {
            quota_mode: random.u8(..8) == 0,
            stop_increment: random.u8(..4) == 0,
            ..Settings::default()
        };
        let history: Vec<_> = (0..random.usize(1..16))
            .map(|_| random_call(random))
            .collect();
        let description = format!("seed {seed}, {api:?}, {settings:?}\n{rules}\n{history:?}");

        let time = SimulatedTime::default();
        let metrics = Arc::new(Metrics::default());
        let store = Store::in_memory(
            Capacity::default(),
            time.clock(),
            metrics.clone(),
            crate::tasks::Tasks::without_background(),
        );
        let limiter = Limiter::new(store, settings, metrics);
        limiter.install(RuleSet::parse("rules", &rules).unwrap().rules);
        Self {
            limiter,
            time,
            api,
            history,
            has_multipliers: rules.contains("hits_multiplier"),
            clients: Cell::new(0),
            description,
        }
    }

    /// The decision on the last of these calls, for a client that has made no others.
    async fn play(&self, calls: &[(Micros, Costs)]) -> Decision {
        let client = self.clients.replace(self.clients.get() + 1).to_string();
        self.time.set(START);
        let mut last = None;
        for (pause, costs) in calls {
            self.time.set(self.time.get() + pause);
            let descriptors = costs
                .iter()
                .map(|&(key, cost)| Descriptor::new([(key, &client)], cost));
            let call = Call {
                api: self.api,
                domain: b"d",
                descriptors: descriptors.collect(),
            };
            last = Some(self.limiter.decide(&call, None).await.unwrap());
        }
        last.unwrap()
    }

    async fn last_decision(&self) -> Decision {
        self.play(&self.history).await
    }

    fn last_call(&self) -> Costs {
        self.history.last().unwrap().1.clone()
    }

    /// The last call with one descriptor for each of its keys, at this cost.
    fn last_keys_at(&self, cost: u64) -> Costs {
        let last_call = self.last_call();
        KEYS.into_iter()
            .filter(|key| last_call.iter().any(|(used, _)| used == key))
            .map(|key| (key, cost))
            .collect()
    }

    /// Whether this call would pass, this long after the history.
    async fn passes_after(&self, pause: Micros, costs: Costs) -> bool {
        let calls = [&self.history[..], &[(pause, costs)]].concat();
        self.play(&calls).await.verdict.allows()
    }
}

fn envoy_answer(decision: &Decision) -> RateLimitResponse {
    let settings = ApiSettings {
        console_hosts: Vec::new(),
        response_headers: Some(["limit", "remaining", "reset"].map(String::from)),
        request_headers: None,
        per_unit_headers: true,
        ratelimit_fields: false,
        refusal_body: Some(crate::server::RefusalBody::Json),
        dynamic_metadata: false,
        trusted_proxies: Vec::new(),
        refusal_metadata: false,
        health_needs_rules: false,
        health_needs_store: false,
    };
    answer(&settings, decision)
}

fn header(answer: &RateLimitResponse, name: &str) -> Option<u64> {
    let mut headers = answer.response_headers_to_add.iter();
    headers
        .find(|header| header.key == name)?
        .value
        .parse()
        .ok()
}

#[tokio::test]
async fn a_refused_call_passes_after_its_wait_and_not_before() {
    let mut refusals = 0;
    for scenario in (0..SEEDS).map(Scenario::new) {
        let about = &scenario.description;
        let decision = scenario.last_decision().await;
        let call = scenario.last_call();
        let can_ever_pass = scenario.play(&[(0, call.clone())]).await.verdict.allows();
        let Some(wait) = decision.retry_after().filter(|_| can_ever_pass) else {
            continue;
        };
        refusals += 1;
        let seconds = wait.div_ceil(SECOND);
        for pause in [wait, seconds * SECOND] {
            let passes = scenario.passes_after(pause, call.clone()).await;
            assert!(passes, "a wait of {pause} is too short: {about}");
        }
        let passes_sooner = scenario.passes_after(wait - 1, call).await;
        assert!(!passes_sooner, "a wait of {wait} is too long: {about}");

        assert_eq!(decision.headline().unwrap().reset, wait, "{about}");
        let told = v1::answer(&decision, None).retry_after_ms;
        assert_eq!(told, wait.div_ceil(1000), "{about}");
        if scenario.api == Api::Envoy {
            // Envoy takes `Retry-After` from the statuses that are over.
            let answer = envoy_answer(&decision);
            let statuses = answer.statuses.iter();
            for status in statuses.filter(|status| status.code() == Code::OverLimit) {
                let reset = status.duration_until_reset.unwrap().seconds;
                assert_eq!(reset.unsigned_abs(), seconds, "{about}");
            }
            assert_eq!(header(&answer, "reset"), Some(seconds), "{about}");
            let body: Value = serde_json::from_slice(&answer.raw_body).unwrap();
            assert_eq!(body["retry_after_seconds"], seconds, "{about}");
        }
    }
    assert!(refusals > SEEDS / 5, "only {refusals} calls were refused");
}

#[tokio::test]
async fn remaining_is_within_the_limit_and_no_header_is_about_a_shadow_limit() {
    for scenario in (0..SEEDS).map(Scenario::new) {
        let about = &scenario.description;
        let decision = scenario.last_decision().await;
        for limit in v1::answer(&decision, None).limits {
            assert!(limit.remaining <= limit.size, "{about}");
        }
        let headline = decision.headline();
        let mut shown = Vec::from_iter(headline.map(|it| (it.size, it.remaining)));
        if scenario.api == Api::Envoy {
            let answer = envoy_answer(&decision);
            for status in &answer.statuses {
                if let Some(limit) = &status.current_limit {
                    shown.push((
                        limit.requests_per_unit.into(),
                        status.limit_remaining.into(),
                    ));
                }
            }
            for [limit, remaining] in [
                ["limit", "remaining"],
                ["RateLimit-Limit-Seconds", "RateLimit-Remaining-Seconds"],
            ] {
                shown.extend(header(&answer, limit).zip(header(&answer, remaining)));
            }
        }
        for (limit, remaining) in shown {
            assert!(remaining <= limit, "{remaining} of {limit}: {about}");
            assert_eq!(limit % 2, 0, "a shadow limit shows: {about}");
        }
    }
}

#[tokio::test]
async fn an_allowed_client_can_spend_what_remains_and_has_room_at_the_reset() {
    let mut exhausted = 0;
    // The headers count a limit's own units, which are hits only without a multiplier.
    for scenario in (0..SEEDS)
        .map(Scenario::new)
        .filter(|it| !it.has_multipliers)
    {
        let about = &scenario.description;
        let decision = scenario.last_decision().await;
        let Some(headline) = decision.headline().filter(|_| decision.verdict.allows()) else {
            continue;
        };
        if headline.remaining == 0 {
            exhausted += 1;
        } else {
            let all_that_remains = scenario.last_keys_at(headline.remaining);
            let passes = scenario.passes_after(0, all_that_remains).await;
            assert!(passes, "{headline:?} promises too much: {about}");
        }
        let one_hit = scenario.last_keys_at(1);
        let passes = scenario.passes_after(headline.reset, one_hit).await;
        assert!(passes, "{headline:?} resets too early: {about}");
    }
    assert!(exhausted > SEEDS / 50, "only {exhausted} limits ran out");
}
