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
use super::{Call, Decision, Descriptor, MatchedDescriptor, RefusalCause};
use crate::clock::Clock;
use crate::rules::{ClientSettings, Masked, RuleSet, Selector, show_whole_descriptor};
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

    /// Notes a refusal under the descriptor that was refused, and under each client that the call's others name.
    pub(super) fn note(
        &self,
        call: &Call<'_>,
        decision: &Decision,
        refusal: &Refusal<'_>,
        now: Instant,
    ) {
        let refused = &call.descriptors[refusal.descriptor.index];
        let sharers =
            call.descriptors
                .iter()
                .zip(&decision.descriptors)
                .filter(|(descriptor, matched)| {
                    refusal.cause != RefusalCause::Shadow
                        && !decision.is_over(matched)
                        && names_a_client(call, descriptor, matched, decision)
                });
        let sharers = sharers
            .map(|(descriptor, _)| descriptor)
            .take(MAX_SINGLE_ENTRIES);
        let counter = refusal.limit.map(|status| status.matched.check.key);
        let (domain, rules) = (call.domain, decision.rules());
        let settings = decision.active.client_settings(domain);

        for client in [refused].into_iter().chain(sharers) {
            let hash = self.hasher.hash_one((
                domain,
                &client.entries,
                &refused.entries,
                refusal.cause,
                counter,
            ));
            self.tallies.add(hash, now, || {
                let [of_client, of_refused] = [client, refused]
                    .map(|descriptor| descriptor.masked(rules, domain).folded(settings));
                let mut logs = logs_of(domain, &of_client, settings);
                if !std::ptr::eq(client, refused) {
                    // An entry that both have already has this refusal.
                    let noted = logs_of(domain, &of_refused, settings);
                    logs.retain(|log| !noted.contains(log));
                }
                Refused {
                    domain: String::from_utf8_lossy(
                        &domain[..domain.len().min(MAX_DESCRIPTOR_BYTES)],
                    )
                    .into(),
                    descriptor: shown(of_refused.entries()),
                    secret_keys: client
                        .entries()
                        .chain(refused.entries())
                        .filter(|(key, _)| rules.hides(domain, key))
                        .map(|(key, _)| String::from_utf8_lossy(key).into())
                        .collect(),
                    cause: refusal.cause,
                    limit: decision.refusing_name(refusal).unwrap_or_default(),
                    logs,
                }
            });
        }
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

/// Whether a descriptor has one of the domain's `client_keys`. In a call that has none, any that is counted by its value may.
fn names_a_client(
    call: &Call<'_>,
    descriptor: &Descriptor<'_>,
    matched: &MatchedDescriptor,
    decision: &Decision,
) -> bool {
    let settings = decision.rules().clients_or_secrets(call.domain);
    let has_client_key = |descriptor: &Descriptor<'_>| {
        descriptor
            .entries()
            .any(|(key, _)| settings.is_client_key(key))
    };
    if call.descriptors.iter().any(has_client_key) {
        return has_client_key(descriptor);
    }
    decision.rule(matched).is_some_and(|rule| {
        let levels = decision.rules().ancestry(rule);
        levels
            .iter()
            .any(|level| !matches!(level.selector, Selector::Exact(_)) && !level.share_threshold)
    })
}

/// The logs by which a descriptor can be found, each with the client that it is of.
fn logs_of(
    domain: &[u8],
    descriptor: &Masked<'_>,
    settings: Option<&ClientSettings>,
) -> Vec<(HistoryKey, String)> {
    let log = |entries: &[Entry<'_>]| {
        (
            HistoryKey::new(domain, entries.iter().copied()),
            shown(entries.iter().copied()),
        )
    };
    let mut entries: Vec<_> = descriptor.entries().collect();
    let mut logs = vec![log(&entries)];
    if entries.len() > 1 {
        entries
            .sort_by_key(|(key, _)| !settings.is_some_and(|settings| settings.is_client_key(key)));
        entries.dedup();
        logs.extend(entries.chunks(1).take(MAX_SINGLE_ENTRIES).map(log));
    }
    logs
}

/// A text that is cut ends in a digest of the whole, so that two of them do not look alike.
fn shown<'a>(entries: impl Iterator<Item = Entry<'a>>) -> String {
    let text = show_whole_descriptor(entries);
    if text.len() <= MAX_DESCRIPTOR_BYTES {
        return text;
    }
    let kept = &text[..text.floor_char_boundary(MAX_DESCRIPTOR_BYTES)];
    format!("{kept}…{}", &blake3::hash(text.as_bytes()).to_hex()[..8])
}

impl ClientLog {
    /// Whether only the start of its client's text was kept.
    pub fn is_cut(&self) -> bool {
        self.client.len() > MAX_DESCRIPTOR_BYTES
    }
}

fn decode(saved: &Saved) -> Option<ClientLog> {
    serde_json::from_slice(saved.content()).ok()
}
