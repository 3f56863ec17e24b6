//! The answers recorded from the reference in `tests/conformance/`, on both stores.
//!
//! The whole response is compared. A field that a case leaves out must have its default, except that
//! a status with a limit must give the time left in that limit's window.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::time::UNIX_EPOCH;

use prost_types::value::Kind;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::support::calls::{
    Code, Grpc, RateLimitDescriptor, RateLimitRequest, RateLimitResponse, rate_limit_descriptor,
};
use crate::support::headgate::{Builder, Headgate};
use crate::support::repository;
use crate::support::stores::{Store, on_both_stores};
use crate::support::wire::envoy::config::core::v3::HeaderValue;
use crate::support::wire::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use crate::support::wire::envoy::service::ratelimit::v3::rate_limit_response::{
    DescriptorStatus, RateLimit,
};
use crate::support::wire::envoy::r#type::v3::RateLimitUnit;

const RESET_TOLERANCE_SECONDS: u64 = 2;

/// Only a failure that straddled the end of a window is tried again.
const ATTEMPTS: usize = 10;

on_both_stores!(every_recorded_case_passes);

async fn every_recorded_case_passes(store: &Store) {
    let mut failures = Vec::new();
    let files: Vec<_> = fs::read_dir(repository("tests/conformance"))
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    let files = files.iter().filter(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    });
    let cases: Vec<Case> = files
        .flat_map(|path| serde_json::from_slice::<Vec<Case>>(&fs::read(path).unwrap()).unwrap())
        .collect();
    assert!(!cases.is_empty());
    for case in &cases {
        if let Err(problem) = case.run(store).await {
            failures.push(format!("{}: {}\n{problem}", case.name, case.why));
        }
    }
    assert!(
        failures.is_empty(),
        "{} of {} cases failed:\n\n{}",
        failures.len(),
        cases.len(),
        failures.join("\n\n")
    );
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    why: String,
    env: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
    load: Option<Load>,
    #[serde(default)]
    steps: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Load {
    Rejected,
}

impl Case {
    async fn run(&self, store: &Store) -> Result<(), String> {
        if let Some(Load::Rejected) = self.load {
            let server = self.server(store, 0);
            let process = server.spawn();
            let ended = async || {
                (!process.is_running() || process.log().contains("listening")).then_some(())
            };
            process.wait_for("a verdict on the rules", ended).await;
            let refused = !process.is_running()
                && process.exited().await.code().is_some_and(|code| code == 1);
            return if refused {
                Ok(())
            } else {
                Err(format!("expected exit status 1:\n{}", process.log()))
            };
        }
        let mut attempt = 1;
        loop {
            let server = self.server(store, attempt).start().await;
            let client = server.client().await;
            let start = now();
            let outcome = self.take_steps(&client).await;
            let straddled = self
                .windows()
                .any(|window| start / window != now() / window);
            if outcome.is_ok() || !straddled || attempt == ATTEMPTS {
                return outcome;
            }
            attempt += 1;
        }
    }

    /// Configured as the reference would be, with none of Headgate's own settings for rules or store.
    fn server(&self, store: &Store, attempt: usize) -> Builder {
        let server = Headgate::builder();
        let root = server.folder().to_owned();
        fs::create_dir_all(root.join("ratelimit/config")).unwrap();
        let server = self.files.iter().fold(server, |server, (name, text)| {
            server.file(&format!("ratelimit/config/{name}"), text)
        });
        let server = match store {
            Store::Memory => server.env("BACKEND_TYPE", "memory"),
            Store::Cluster(cluster) => server.store(&cluster.url()),
            Store::Valkey(valkey) => server.envs([
                ("BACKEND_TYPE", "redis"),
                ("REDIS_SOCKET_TYPE", "tcp"),
                ("REDIS_URL", &valkey.address()),
                ("CACHE_KEY_PREFIX", &format!("{}-{attempt}-", self.name)),
            ]),
        };
        server
            .env("RUNTIME_ROOT", root)
            .envs([
                ("RUNTIME_SUBDIRECTORY", "ratelimit"),
                ("RUNTIME_WATCH_ROOT", "false"),
                ("USE_STATSD", "false"),
            ])
            .envs(&self.env)
    }

    async fn take_steps(&self, client: &Grpc) -> Result<(), String> {
        for (index, step) in self.steps.iter().enumerate() {
            step.take(client)
                .await
                .map_err(|problem| format!("step {}: {problem}", index + 1))?;
        }
        Ok(())
    }

    fn windows(&self) -> impl Iterator<Item = u64> {
        let statuses = self
            .steps
            .iter()
            .flat_map(|step| &step.expect)
            .flat_map(|response| &response.statuses);
        statuses
            .flat_map(|status| &status.current_limit)
            .map(|limit| window(&limit.unit))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Step {
    request: Request,
    repeat: Option<usize>,
    expect: Option<Response>,
    #[serde(default)]
    expect_error: bool,
}

impl Step {
    async fn take(&self, client: &Grpc) -> Result<(), String> {
        for _ in 1..self.repeat.unwrap_or(1) {
            client
                .should_rate_limit(self.request.wire())
                .await
                .map_err(|status| status.to_string())?;
        }
        let sent = now();
        match (
            client.should_rate_limit(self.request.wire()).await,
            &self.expect,
        ) {
            (Ok(got), Some(expected)) => {
                let expected = expected.wire(&got, &(sent..=now()));
                if got == expected {
                    Ok(())
                } else {
                    Err(format!("\nexpected {expected:?}\n     got {got:?}"))
                }
            }
            (Err(status), _)
                if self.expect_error && status.code() == tonic::Code::InvalidArgument =>
            {
                Ok(())
            }
            (got, _) => Err(format!("unexpected {got:?}")),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Request {
    domain: String,
    descriptors: Vec<Descriptor>,
    hits_addend: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Descriptor {
    entries: Vec<Pair>,
    limit: Option<Limit>,
    /// proto3 JSON writes 64-bit numbers as strings.
    hits_addend: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pair {
    key: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limit {
    name: String,
    requests_per_unit: u32,
    unit: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Response {
    overall_code: String,
    statuses: Vec<Status>,
    response_headers_to_add: Vec<Pair>,
    dynamic_metadata: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Status {
    code: String,
    current_limit: Option<Limit>,
    limit_remaining: u32,
}

impl Request {
    fn wire(&self) -> RateLimitRequest {
        let entry = |Pair { key, value }: &Pair| rate_limit_descriptor::Entry {
            key: key.clone(),
            value: value.clone(),
        };
        let descriptors = self
            .descriptors
            .iter()
            .map(|descriptor| RateLimitDescriptor {
                entries: descriptor.entries.iter().map(entry).collect(),
                limit: descriptor.limit.as_ref().map(|limit| {
                    rate_limit_descriptor::RateLimitOverride {
                        requests_per_unit: limit.requests_per_unit,
                        unit: RateLimitUnit::from_str_name(&limit.unit).unwrap().into(),
                        unit_multiplier: None,
                    }
                }),
                hits_addend: descriptor
                    .hits_addend
                    .as_ref()
                    .map(|hits| hits.parse().unwrap()),
                is_negative_hits: false,
            });
        RateLimitRequest {
            domain: self.domain.clone(),
            descriptors: descriptors.collect(),
            hits_addend: self.hits_addend,
        }
    }
}

impl Response {
    /// The expected message. Its reset times are those of `got`, where they are within tolerance.
    fn wire(&self, got: &RateLimitResponse, during: &RangeInclusive<u64>) -> RateLimitResponse {
        let statuses = self
            .statuses
            .iter()
            .enumerate()
            .map(|(index, status)| DescriptorStatus {
                code: Code::from_str_name(&status.code).unwrap().into(),
                current_limit: status.current_limit.as_ref().map(|limit| RateLimit {
                    requests_per_unit: limit.requests_per_unit,
                    unit: Unit::from_str_name(&limit.unit).unwrap().into(),
                    name: limit.name.clone(),
                    unit_multiplier: None,
                }),
                limit_remaining: status.limit_remaining,
                duration_until_reset: status.current_limit.as_ref().map(|limit| {
                    let got = got
                        .statuses
                        .get(index)
                        .and_then(|got| got.duration_until_reset?.seconds.try_into().ok());
                    prost_types::Duration {
                        seconds: reset(&limit.unit, got, during).cast_signed(),
                        nanos: 0,
                    }
                }),
            });
        let headers =
            self.response_headers_to_add
                .iter()
                .enumerate()
                .map(|(index, Pair { key, value })| {
                    let got = got
                        .response_headers_to_add
                        .get(index)
                        .and_then(|got| got.value.parse().ok());
                    let unit = value
                        .strip_prefix("<reset:")
                        .and_then(|rest| rest.strip_suffix('>'));
                    HeaderValue {
                        key: key.clone(),
                        value: unit
                            .map_or(value.clone(), |unit| reset(unit, got, during).to_string()),
                    }
                });
        RateLimitResponse {
            overall_code: Code::from_str_name(&self.overall_code).unwrap().into(),
            statuses: statuses.collect(),
            response_headers_to_add: headers.collect(),
            dynamic_metadata: self.dynamic_metadata.as_ref().map(wire_struct),
            ..Default::default()
        }
    }
}

/// The seconds left in `unit`'s window: `got` if that was about right during the call.
fn reset(unit: &str, got: Option<u64>, during: &RangeInclusive<u64>) -> u64 {
    let left = |now: u64| window(unit) - now % window(unit);
    let close = |got: &u64| {
        during
            .clone()
            .any(|now| got.abs_diff(left(now)) <= RESET_TOLERANCE_SECONDS)
    };
    got.filter(close).unwrap_or(left(*during.start()))
}

fn window(unit: &str) -> u64 {
    const DAY: u64 = 86_400;
    match unit {
        "SECOND" => 1,
        "MINUTE" => 60,
        "HOUR" => 3600,
        "DAY" => DAY,
        "WEEK" => 7 * DAY,
        "MONTH" => 30 * DAY,
        "YEAR" => 365 * DAY,
        _ => panic!("unknown unit {unit}"),
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn wire_struct(fields: &Map<String, Value>) -> prost_types::Struct {
    prost_types::Struct {
        fields: fields
            .iter()
            .map(|(name, value)| (name.clone(), wire_value(value)))
            .collect(),
    }
}

fn wire_value(value: &Value) -> prost_types::Value {
    match value {
        Value::Null => Kind::NullValue(0).into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_f64().unwrap().into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(wire_value).collect::<Vec<_>>().into(),
        Value::Object(fields) => Kind::StructValue(wire_struct(fields)).into(),
    }
}
