//! The fleet's recent refusals, by client. A call only adds to a tally in memory, and `writing` does the rest.

mod backlog;
mod log;
mod tally;
mod writing;

use std::cmp::Reverse;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::time::Instant;

use self::backlog::Backlog;
pub use self::log::ClientLog;
use self::tally::{Refused, Tallies};
use super::call::Entry;
use super::refusal::Refusal;
use super::{Decision, Descriptor};
use crate::clock::Clock;
use crate::rules::{Masked, RuleSet, show_descriptor};
use crate::store::history::{HistoryKey, KEPT_MS, SHARDS, Saved};
use crate::store::{Failure, Store};
use crate::telemetry::{Metrics, Throttle};

/// A refusal is also kept under this many of its descriptor's entries, so that a client can be found by one.
const MAX_SINGLE_ENTRIES: usize = 4;
/// The most text that is kept of one descriptor.
const MAX_DESCRIPTOR_BYTES: usize = 1024;

pub struct History {
    tallies: Tallies,
    backlog: Mutex<Backlog>,
    hasher: ahash::RandomState,
    clock: Clock,
    dropped: IntCounter,
    warnings: Throttle,
}

impl History {
    pub fn new(clock: Clock, metrics: &Metrics) -> Self {
        Self {
            tallies: Tallies::default(),
            backlog: Mutex::default(),
            hasher: ahash::RandomState::new(),
            clock,
            dropped: metrics.history_dropped.clone(),
            warnings: Throttle::new(Duration::from_secs(60)),
        }
    }

    pub(super) fn note(
        &self,
        domain: &[u8],
        descriptor: &Descriptor<'_>,
        decision: &Decision,
        refusal: &Refusal<'_>,
        now: Instant,
    ) {
        let counter = refusal.limit.map(|status| status.matched.check.key);
        let hash = self
            .hasher
            .hash_one((domain, &descriptor.entries, refusal.cause, counter));
        self.tallies.add(hash, now, || {
            let settings = decision.active.client_settings(domain);
            let masked = descriptor.masked(decision.rules(), domain).folded(settings);
            let whole = shown(masked.entries());
            let mut logs = vec![(HistoryKey::new(domain, masked.entries()), whole.clone())];
            if descriptor.entries.len() > 1 {
                let mut entries: Vec<_> = masked.entries().collect();
                entries.sort_by_key(|(key, _)| {
                    !settings.is_some_and(|settings| settings.is_client_key(key))
                });
                entries.dedup();
                let single = |entry| {
                    (
                        HistoryKey::new(domain, [entry].into_iter()),
                        shown([entry].into_iter()),
                    )
                };
                logs.extend(entries.into_iter().take(MAX_SINGLE_ENTRIES).map(single));
            }
            Refused {
                domain: String::from_utf8_lossy(&domain[..domain.len().min(MAX_DESCRIPTOR_BYTES)])
                    .into(),
                descriptor: whole,
                secret_keys: descriptor
                    .entries()
                    .filter(|(key, _)| decision.rules().hides(domain, key))
                    .map(|(key, _)| String::from_utf8_lossy(key).into())
                    .collect(),
                cause: refusal.cause,
                limit: decision.refusing_name(refusal).unwrap_or_default(),
                logs,
            }
        });
    }

    /// One client's refusals of the last day, on all replicas.
    pub async fn of_client(
        &self,
        store: &Store,
        rules: &RuleSet,
        domain: &[u8],
        client: &Masked<'_>,
    ) -> Result<ClientLog, Failure> {
        let key = HistoryKey::new(domain, client.entries());
        let reading = store.history.read(key.shard(), &[key]).await?;
        let mut log = ClientLog::new(
            String::from_utf8_lossy(domain).into(),
            shown(client.entries()),
        );
        log.incomplete_until_ms = reading.incomplete_until_ms;
        let unwritten = self.backlog.lock().get(key).cloned();
        for mut part in reading
            .values
            .iter()
            .flatten()
            .filter_map(decode)
            .chain(unwritten)
        {
            part.mask(rules.clients_or_secrets(domain));
            log.merge(&part);
        }
        let now_ms = self.now_ms();
        log.forget_expired(now_ms);
        if log.incomplete_until_ms + KEPT_MS < now_ms {
            log.incomplete_until_ms = 0;
        }
        Ok(log)
    }

    /// The logs of the fleet's most refused descriptors, the most refused first. Recent refusals weigh most.
    pub async fn most_refused(
        &self,
        store: &Store,
        rules: &RuleSet,
        count: usize,
    ) -> Result<Vec<ClientLog>, Failure> {
        let shards =
            try_join_all((0..SHARDS).map(|shard| store.history.highest(shard, count))).await?;
        let saved = shards
            .iter()
            .flat_map(|shard| shard.values.iter().flatten());
        let mut logs: Vec<_> = saved.filter_map(decode).collect();
        for log in &mut logs {
            log.forget_expired(self.now_ms());
            log.mask(rules.clients_or_secrets(log.domain.as_bytes()));
            log.groups = log.own_groups().cloned().collect();
        }
        logs.retain(|log| !log.groups.is_empty());
        logs.sort_by_cached_key(|log| Reverse(log.rank()));
        logs.truncate(count);
        Ok(logs)
    }

    fn now_ms(&self) -> u64 {
        self.clock.now() / 1000
    }
}

fn shown<'a>(entries: impl Iterator<Item = Entry<'a>>) -> String {
    let mut text = show_descriptor(entries);
    if text.len() > MAX_DESCRIPTOR_BYTES {
        text.truncate(text.floor_char_boundary(MAX_DESCRIPTOR_BYTES));
        text.push('…');
    }
    text
}

fn decode(saved: &Saved) -> Option<ClientLog> {
    serde_json::from_slice(saved.content()).ok()
}
