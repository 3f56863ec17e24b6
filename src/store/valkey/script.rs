//! The script, the names of its keys, and the form of its input and reply. `lua/batch.lua` has the legend.

use std::sync::LazyLock;

use ahash::AHashMap;
use base64::Engine;
use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::connection::{Value, slot_of};
use crate::algorithm::{Limit, Micros, SECOND};
use crate::store::{Action, Charge, Check, CounterKey, PerCheck, Reading, Role};

pub const SOURCE: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/fixed_window.lua"),
    include_str!("lua/sliding_window.lua"),
    include_str!("lua/token_bucket.lua"),
    include_str!("lua/sliding_log.lua"),
    include_str!("lua/batch.lua"),
);

pub static DIGEST: LazyLock<String> = LazyLock::new(|| {
    let digest = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, SOURCE.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
});

/// The version of the stored format, which is part of every key.
const VERSION: &[u8] = b"hg1:";
/// The script's number for the reference's kind of counter.
const REFERENCE_METER: u8 = 5;
const READING_BYTES: usize = 25;

/// Writes the key of a check made at `now`, by the replica's clock.
fn write_key(out: &mut BytesMut, prefix: &str, check: &Check, now: Micros) {
    out.put_slice(prefix.as_bytes());
    if let Some(key) = &check.envoy_key {
        out.put_slice(key);
        return out.put_slice(((now - now % check.limit.window) / SECOND).to_string().as_bytes());
    }
    let text = base64_of(&check.key);
    for part in [VERSION, b"{", &text[..3], b"}", &text[3..]] {
        out.put_slice(part);
    }
}

/// This alphabet has no `_`, which all the reference's keys have.
fn base64_of(key: &CounterKey) -> [u8; 20] {
    let mut text = [0; 20];
    let written = base64::engine::general_purpose::STANDARD_NO_PAD.encode_slice(key.bytes(), &mut text);
    debug_assert_eq!(written, Ok(text.len()));
    text
}

/// The Cluster slot of a check's key.
pub fn slot(prefix: &str, check: &Check, now: Micros) -> u16 {
    if check.envoy_key.is_none() {
        return slot_of(&base64_of(&check.key)[..3]);
    }
    let mut key = BytesMut::new();
    write_key(&mut key, prefix, check, now);
    slot_of(&key)
}

/// The input of one run of the script. It keeps its buffers from one to the next.
#[derive(Default)]
pub struct Input {
    keys: Vec<Value>,
    own_keys: AHashMap<CounterKey, u16>,
    reference_keys: AHashMap<Bytes, u16>,
    /// With the end of the window, for the reference's kind.
    limits: AHashMap<(Limit, Option<Micros>), u16>,
    names: BytesMut,
    header: BytesMut,
    checks: BytesMut,
}

impl Input {
    pub fn push(&mut self, prefix: &str, checks: &[Check], now: Micros) {
        for (left, check) in (0..checks.len() as u16).rev().zip(checks) {
            let (key, limit) = (self.key(prefix, check, now), self.limit(check, now));
            let action = match check.action {
                Action::Take(Charge::Always | Charge::UnlessCached) => 1,
                Action::Take(Charge::UnlessSpared) => 2,
                Action::Take(Charge::IfAllowed) => 3,
                Action::Take(Charge::Never) => 4,
                Action::Refund => 5,
                Action::Undo { .. } => 6,
                Action::Clear => 7,
            };
            let role = match check.role {
                Role::Enforced => 0,
                Role::Advisory => 1,
                Role::Quota(descriptor) => 2 + descriptor,
            };
            [key, limit, left].into_iter().for_each(|number| self.checks.put_u16_le(number));
            self.checks.put_u8(action);
            self.checks.put_u16_le(role);
            self.checks.put_f64_le(check.hits as f64);
            if let Action::Undo { taken_at } = check.action {
                self.checks.put_f64_le(taken_at as f64);
            }
        }
    }

    /// The arguments of `EVALSHA`. A `time` replaces Valkey's own.
    pub fn take(&mut self, time: Option<Micros>) -> Vec<Value> {
        let header = [&(time.unwrap_or(0) as f64).to_le_bytes()[..], &self.header].concat();
        let mut arguments = Vec::with_capacity(self.keys.len() + 4);
        arguments.extend([Value::from_static_str(&DIGEST), Value::Integer(self.keys.len() as i64)]);
        arguments.append(&mut self.keys);
        arguments.extend([Value::Bytes(header.into()), Value::Bytes(self.checks.split().freeze())]);
        self.own_keys.clear();
        self.reference_keys.clear();
        self.limits.clear();
        self.header.clear();
        arguments
    }

    fn key(&mut self, prefix: &str, check: &Check, now: Micros) -> u16 {
        let next = self.keys.len() as u16 + 1;
        let mut name = || {
            write_key(&mut self.names, prefix, check, now);
            self.names.split().freeze()
        };
        // The reference's keys collide, so those are told apart by name.
        if check.envoy_key.is_some() {
            return *self.reference_keys.entry(name()).or_insert_with_key(|name| {
                self.keys.push(Value::Bytes(name.clone()));
                next
            });
        }
        *self.own_keys.entry(check.key).or_insert_with(|| {
            self.keys.push(Value::Bytes(name()));
            next
        })
    }

    fn limit(&mut self, Check { limit, envoy_key, .. }: &Check, now: Micros) -> u16 {
        let (next, end) = (self.limits.len() as u16 + 1, envoy_key.as_ref().map(|_| limit.window_end(now)));
        *self.limits.entry((limit.clone(), end)).or_insert_with(|| {
            let times = match (end, &limit.calendar) {
                (Some(end), _) => [end - now, 0, 0],
                (None, Some(calendar)) => [0, 1, 2].map(|ahead| calendar.period_start(now, ahead)),
                (None, None) => [0; 3],
            };
            self.header.put_u8(if end.is_some() { REFERENCE_METER } else { limit.algorithm as u8 });
            let numbers = [limit.rate.into(), limit.capacity.into(), limit.window].into_iter().chain(times);
            numbers.for_each(|number| self.header.put_f64_le(number as f64));
            next
        })
    }
}

/// The script's reply, to be read call by call.
pub struct Reply {
    at: Micros,
    rest: Bytes,
}

impl Reply {
    /// `None` unless it holds that many readings.
    pub fn new(mut bytes: Bytes, readings: usize) -> Option<Self> {
        (bytes.len() == 8 + readings * READING_BYTES).then(|| Self { at: bytes.get_f64_le() as u64, rest: bytes })
    }

    pub fn next(&mut self, checks: &[Check]) -> PerCheck<Reading> {
        let read = |check: &Check| {
            let flags = self.rest.get_u8();
            let [before, after, reset] = [(); 3].map(|()| self.rest.get_f64_le() as u64);
            let [over, over_alone, charged] = [1, 2, 4].map(|bit| flags & bit != 0);
            let capacity = check.limit.capacity;
            Reading { over, over_alone, charged, before, after, capacity, reset, at: self.at, unanswered: false }
        };
        checks.iter().map(read).collect()
    }
}
