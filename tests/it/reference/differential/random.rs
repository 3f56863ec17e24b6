//! Random settings, rules and calls. They stay clear of the differences that docs/migration.md lists.

use fastrand::Rng;
use serde_json::{Value, json};

use super::reference::Features;
use crate::support::calls::rate_limit_descriptor::{Entry, RateLimitOverride};
use crate::support::calls::{RateLimitDescriptor, RateLimitRequest};
use crate::support::wire::envoy::r#type::v3::RateLimitUnit;

/// No key or value holds `_`, with which the reference confuses one client with another.
const KEYS: [&str; 3] = ["a", "b", "c"];
const VALUES: [&str; 8] = ["x", "y", "xy", "x/1/y", "X", "10.0.0.1", "é p:q|r", ""];
const WILDCARDS: [&str; 5] = ["x*", "*y", "x*y", "*/*/*", "*"];
const NAMES: [&str; 3] = ["n0", "n1", "n2"];
const DOMAINS: [&str; 2] = ["one", "two"];
const DEPTH: usize = 3;

/// The key of a limit by the second. Each call has its own value, so the end of a second changes nothing.
pub const BY_THE_SECOND: &str = "burst";

const DAY: u64 = 86_400;
const UNITS: [(&str, u64); 6] = [
    ("MINUTE", 60),
    ("HOUR", 3600),
    ("DAY", DAY),
    ("WEEK", 7 * DAY),
    ("MONTH", 30 * DAY),
    ("YEAR", 365 * DAY),
];

/// Everything that two servers are given between their start and their end.
pub struct Round {
    pub env: Vec<(&'static str, &'static str)>,
    pub files: Vec<(String, String)>,
    pub calls: Vec<RateLimitRequest>,
    /// The length in seconds of the shortest window that outlives a call.
    pub shortest_window: u64,
}

impl Round {
    pub fn new(seed: u64, calls: usize, features: Features, now: u64) -> Self {
        let mut generator = Generator::new(seed, features, now);
        let files = DOMAINS.map(|domain| (format!("{domain}.yaml"), generator.file(domain)));
        Self {
            files: files.into(),
            calls: (0..calls).map(|number| generator.call(number)).collect(),
            shortest_window: generator.units[0].1,
            env: generator.env,
        }
    }

    pub fn has(&self, variable: &str) -> bool {
        self.env.iter().any(|(name, _)| *name == variable)
    }
}

pub const STOP_INCREMENT: &str = "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT";
pub const LOCAL_CACHE: &str = "LOCAL_CACHE_SIZE_IN_BYTES";

struct Generator {
    random: Rng,
    env: Vec<(&'static str, &'static str)>,
    units: Vec<(&'static str, u64)>,
    has_shadows_and_quotas: bool,
    has_metadata: bool,
    has_overrides: bool,
    has_refunds: bool,
}

impl Generator {
    fn new(seed: u64, features: Features, now: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let stops_increment = random.u8(..5) == 0;
        let has_local_cache = !stops_increment && random.u8(..8) == 0;
        let mut one_in = |odds: u8| random.u8(..odds) == 0;
        let settings = [
            (STOP_INCREMENT, "true", stops_increment),
            (LOCAL_CACHE, "1000000", has_local_cache),
            ("SHADOW_MODE", "true", one_in(8)),
            ("QUOTA_MODE", "true", one_in(6) && !stops_increment),
            ("RESPONSE_DYNAMIC_METADATA", "true", one_in(2)),
            ("LIMIT_RESPONSE_HEADERS_ENABLED", "true", one_in(2)),
            ("LIMIT_REMAINING_HEADER", "X-Left", one_in(4)),
            ("NEAR_LIMIT_RATIO", "0.55", one_in(3)),
            ("CACHE_KEY_PREFIX", "blue:", one_in(3)),
            (
                "LIMIT_REQUEST_HEADERS_ENABLED",
                "true",
                one_in(2) && features.request_headers,
            ),
            ("LIMIT_REQUEST_LIMIT_HEADER", "X-Size", one_in(4)),
        ];
        let has_metadata = one_in(3);
        let mut units = UNITS[usize::from(!one_in(4))..].to_vec();
        // The reference has one key for two units whose windows start together.
        let mut starts = Vec::new();
        units.retain(|(_, length)| {
            let start = now - now % length;
            let is_new = !starts.contains(&start);
            starts.push(start);
            is_new
        });
        let chosen = settings.into_iter().filter(|(.., is_set)| *is_set);
        Self {
            random,
            env: chosen.map(|(name, value, _)| (name, value)).collect(),
            units,
            has_shadows_and_quotas: !stops_increment,
            has_metadata,
            // The reference's local cache goes on refusing after either has made room.
            has_overrides: !has_local_cache,
            has_refunds: features.refunds && !has_local_cache,
        }
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn unit(&mut self) -> &'static str {
        self.units[self.random.usize(..self.units.len())].0
    }

    fn size(&mut self) -> u32 {
        self.pick(&[0, 1, 2, 3, 5, 8, 10, 20, 50, 1000, u32::MAX])
    }

    fn file(&mut self, domain: &str) -> String {
        let mut rules = self.level(1);
        let limit = json!({"unit": "second", "requests_per_unit": 2});
        rules.push(json!({"key": BY_THE_SECOND, "rate_limit": limit}));
        json!({"domain": domain, "descriptors": rules}).to_string()
    }

    fn level(&mut self, depth: usize) -> Vec<Value> {
        let mut selectors = Vec::new();
        for _ in 0..self.random.usize(2..12 / depth) {
            let value = match self.random.u8(..3) {
                0 => "",
                1 => self.pick(&VALUES),
                _ => self.pick(&WILDCARDS),
            };
            let selector = (self.pick(&KEYS), value);
            if !selectors.contains(&selector) {
                selectors.push(selector);
            }
        }
        let rule = |(key, value)| self.rule(key, value, depth);
        selectors.into_iter().map(rule).collect()
    }

    fn rule(&mut self, key: &str, value: &str, depth: usize) -> Value {
        let mut rule = json!({"key": key, "value": value});
        let flags = [
            ("shadow_mode", self.has_shadows_and_quotas),
            ("quota_mode", self.has_shadows_and_quotas),
            ("share_threshold", value.contains('*')),
            // The reference drops a rule's metadata when it names a metric by a call's values.
            ("detailed_metric", !self.has_metadata),
            ("value_to_metric", !self.has_metadata),
        ];
        for (flag, is_possible) in flags {
            if is_possible && self.one_in(4) {
                rule[flag] = true.into();
            }
        }
        if self.has_metadata && self.one_in(2) {
            let (name, number) = (self.pick(&NAMES), self.random.u8(..));
            // The reference keeps what it merges into a nested mapping, so those all have the same key.
            rule["metadata"] = json!({name: number, "nested": {"tier": name}});
        }
        if !self.one_in(6) {
            rule["rate_limit"] = self.limit();
        }
        if depth < DEPTH && self.one_in(2) {
            rule["descriptors"] = self.level(depth + 1).into();
        }
        rule
    }

    fn limit(&mut self) -> Value {
        let mut limit = if self.one_in(10) {
            json!({"unlimited": true})
        } else {
            json!({"unit": self.unit(), "requests_per_unit": self.size()})
        };
        let (name, replaced) = (self.pick(&NAMES), self.pick(&NAMES));
        if self.one_in(3) {
            limit["name"] = name.into();
        }
        if name != replaced && self.one_in(5) {
            limit["replaces"] = json!([{"name": replaced}]);
        }
        limit
    }

    fn call(&mut self, number: usize) -> RateLimitRequest {
        let mut descriptors: Vec<_> = (0..self.random.usize(1..=4))
            .map(|_| self.descriptor())
            .collect();
        if self.one_in(8) {
            let entry = Entry {
                key: BY_THE_SECOND.into(),
                value: number.to_string(),
            };
            descriptors.push(RateLimitDescriptor {
                entries: vec![entry],
                ..Default::default()
            });
        }
        if self.one_in(10) {
            descriptors.push(descriptors[0].clone());
        }
        let domain = if self.one_in(50) {
            "unknown"
        } else {
            self.pick(&DOMAINS)
        };
        RateLimitRequest {
            domain: domain.into(),
            descriptors,
            hits_addend: self.pick(&[0, 0, 0, 1, 1, 2, 3, 7]),
        }
    }

    fn descriptor(&mut self) -> RateLimitDescriptor {
        let length = self.pick(&[1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, DEPTH + 1]);
        let entries = (0..length).map(|_| Entry {
            key: self.pick(&KEYS).into(),
            value: self.pick(&VALUES).into(),
        });
        let mut descriptor = RateLimitDescriptor {
            entries: entries.collect(),
            ..Default::default()
        };
        if self.one_in(5) {
            descriptor.hits_addend = Some(self.pick(&[0, 0, 0, 1, 1, 2, 2, 4, 4, 30, 1 << 33]));
        }
        descriptor.is_negative_hits = self.one_in(12) && self.has_refunds;
        // An override cannot name a week.
        if let Some(unit) = RateLimitUnit::from_str_name(self.unit())
            && self.one_in(12)
            && self.has_overrides
        {
            descriptor.limit = Some(RateLimitOverride {
                requests_per_unit: self.size(),
                unit: unit.into(),
                unit_multiplier: None,
            });
        }
        descriptor
    }
}
