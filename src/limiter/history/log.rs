//! One client's recent refusals. Its JSON is the stored form, which a test pins.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::limiter::RefusalCause;
use crate::rules::{
    ClientId, ClientSettings, DescriptorEntry, Masked, parse_descriptor_bytes,
    show_whole_descriptor,
};
use crate::store::history::KEPT_MS;

const MINUTE_MS: u64 = 60_000;
/// A refusal starts a new group if it comes this long after the last of its kind.
const MAX_GAP_MS: u64 = MINUTE_MS;
/// With groups of this length, a client that is refused all day still fits its log.
const MAX_GROUP_MS: u64 = 60 * MINUTE_MS;
const MAX_GROUPS: usize = 32;
/// The most text in one log's groups.
const MAX_TEXT_BYTES: usize = 4096;
/// In a log's rank, a refusal weighs half as much as one that came this much later.
const HALF_LIFE_MS: f64 = 15.0 * MINUTE_MS as f64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientLog {
    pub domain: String,
    /// A whole descriptor, or one entry of the descriptors in `groups`.
    pub client: String,
    /// The group that ended first comes first.
    pub groups: Vec<RefusalGroup>,
    /// Older refusals than this time were removed to make room, or it is 0.
    pub incomplete_until_ms: u64,
    /// The keys whose values were stored as IDs. A log without the field does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_keys: Option<BTreeSet<String>>,
}

/// Refusals of one descriptor, for one reason, that came close together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefusalGroup {
    pub descriptor: String,
    pub cause: RefusalCause,
    /// The name of the limit, or else the path of the rule. It is empty if no rule refused.
    pub limit: String,
    pub first_ms: u64,
    pub last_ms: u64,
    pub count: u64,
}

impl ClientLog {
    pub fn new(domain: String, client: String) -> Self {
        Self {
            domain,
            client,
            groups: Vec::new(),
            incomplete_until_ms: 0,
            secret_keys: None,
        }
    }

    pub fn add(&mut self, new: RefusalGroup) {
        let joined = match self.groups.iter().rposition(|group| group.can_join(&new)) {
            Some(position) => self.groups.remove(position).join(&new),
            None => new,
        };
        let position = self
            .groups
            .partition_point(|group| group.last_ms <= joined.last_ms);
        self.groups.insert(position, joined);
        while self.groups.len() > MAX_GROUPS || self.text_bytes() > MAX_TEXT_BYTES {
            let oldest = self.groups.remove(0);
            self.incomplete_until_ms = self.incomplete_until_ms.max(oldest.last_ms);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if let Some(keys) = &other.secret_keys {
            // What is added may have IDs where this log still has values.
            self.mask_keys(
                |key| keys.contains(key),
                |(key, value)| ClientId::of(key, value),
            );
            self.secret_keys
                .get_or_insert_default()
                .extend(keys.iter().cloned());
        }
        self.incomplete_until_ms = self.incomplete_until_ms.max(other.incomplete_until_ms);
        for group in &other.groups {
            self.add(group.clone());
        }
    }

    /// Replaces the values of keys that have become secret since the log was written.
    pub fn mask(&mut self, settings: &ClientSettings) {
        if !settings.secret_keys.is_empty() {
            self.mask_keys(
                |key| settings.may_be_secret_key(key.as_bytes()),
                |entry| settings.id_of(entry),
            );
        }
    }

    fn mask_keys(
        &mut self,
        is_secret: impl Fn(&str) -> bool,
        id_of: impl Fn(DescriptorEntry<'_>) -> ClientId,
    ) {
        let must_hide = |(key, value): DescriptorEntry<'_>| {
            let key = String::from_utf8_lossy(key);
            let is_id = match &self.secret_keys {
                Some(keys) => keys.contains(&*key) && ClientId::parse(value).is_some(),
                None => ClientId::parse(value).is_some(),
            };
            is_secret(&key) && !is_id
        };
        let descriptors = self.groups.iter_mut().map(|group| &mut group.descriptor);
        for text in descriptors.chain([&mut self.client]) {
            // A text that was cut short may not parse, and then none of it is shown.
            let Ok(entries) = parse_descriptor_bytes(text.trim_end_matches(",…")) else {
                *text = "…".into();
                continue;
            };
            let entries = entries.iter().map(|(key, value)| (&key[..], &value[..]));
            if entries.clone().any(must_hide) {
                let masked = Masked::new(entries, |entry| must_hide(entry).then(|| id_of(entry)));
                *text = show_whole_descriptor(masked.entries());
            }
        }
    }

    pub fn forget_expired(&mut self, now_ms: u64) {
        let oldest_kept = now_ms.saturating_sub(KEPT_MS);
        self.groups.retain(|group| group.last_ms >= oldest_kept);
    }

    /// The groups of the client's own descriptor. The others are of longer or shared ones, which have their own logs too.
    pub fn own_groups(&self) -> impl Iterator<Item = &RefusalGroup> {
        let groups = self.groups.iter();
        groups.filter(|group| group.descriptor == self.client)
    }

    pub fn own_count(&self) -> u64 {
        let counts = self.own_groups().map(|group| group.count);
        counts.fold(0, u64::saturating_add)
    }

    /// The time at which a single refusal would weigh as much as all of these. Unlike a weight, it
    /// needs no updating as time passes.
    pub fn rank(&self) -> u64 {
        let latest = self.groups.last().map_or(0, |group| group.last_ms);
        let weight_of = |group: &RefusalGroup| {
            let half_lives = latest.saturating_sub(group.last_ms) as f64 / HALF_LIFE_MS;
            group.count as f64 / half_lives.exp2()
        };
        let weight: f64 = self.groups.iter().map(weight_of).sum();
        latest.saturating_add((weight.log2() * HALF_LIFE_MS) as u64)
    }

    fn text_bytes(&self) -> usize {
        let length = |group: &RefusalGroup| group.descriptor.len() + group.limit.len();
        self.groups.iter().map(length).sum()
    }
}

impl RefusalGroup {
    /// Replicas write in any order, so `other` may be the earlier of the two.
    fn can_join(&self, other: &Self) -> bool {
        let is_same_kind = self.cause == other.cause
            && self.limit == other.limit
            && self.descriptor == other.descriptor;
        let (earlier_end, later_end) = in_order(self.last_ms, other.last_ms);
        let (earlier_start, later_start) = in_order(self.first_ms, other.first_ms);
        is_same_kind
            && later_start.saturating_sub(earlier_end) <= MAX_GAP_MS
            && later_end.saturating_sub(earlier_start) <= MAX_GROUP_MS
    }

    fn join(self, other: &Self) -> Self {
        Self {
            first_ms: self.first_ms.min(other.first_ms),
            last_ms: self.last_ms.max(other.last_ms),
            count: self.count.saturating_add(other.count),
            ..self
        }
    }
}

fn in_order(one: u64, other: u64) -> (u64, u64) {
    (one.min(other), one.max(other))
}
