//! Samples of heavy clients, of refused ones, and of descriptors that match nothing. Their size is bounded.

mod heaviest;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use self::heaviest::Heaviest;
pub use self::heaviest::HeavyClients;
use super::RefusalCause;
use super::call::Entry;
use crate::ranking::Ranking;
use crate::rules::Masked;

/// Every event is sampled up to this many a second, and a shrinking share of those beyond.
const FULL_RATE: u64 = 128;
const MAX_CLIENTS: usize = 128;
const MAX_MISSES: usize = 32;
/// The bytes kept of a domain and its descriptor together. Proxies seldom pass on a longer header.
const MAX_SAMPLE_BYTES: usize = 8192;
/// Counts are halved this often, so that the ranking is of recent refusals.
const HALF_LIFE: Duration = Duration::from_secs(300);

pub struct Samples {
    /// Its key is random, so that no client can choose to share a row with another.
    hasher: ahash::RandomState,
    call_sampler: Sampler,
    refusal_sampler: Sampler,
    miss_sampler: Sampler,
    heaviest: Mutex<Heaviest>,
    refusals: Mutex<RecentRefusals>,
    /// The newest comes first.
    misses: Mutex<VecDeque<Miss>>,
}

/// A copy of one descriptor and its domain.
#[derive(Debug)]
pub struct Sample {
    /// A hash of the whole text, which tells apart two samples that were cut alike.
    pub id: u64,
    pub domain: Vec<u8>,
    entries: Vec<(Vec<u8>, Vec<u8>)>,
    /// The text was too long to keep whole, so it may match other rules than the original did.
    pub is_cut: bool,
}

#[derive(Clone, Debug)]
pub struct RefusedClient {
    pub sample: Arc<Sample>,
    /// The rule of one of its refusals.
    pub rule: String,
    pub causes: BTreeMap<RefusalCause, u64>,
}

/// A descriptor that matched no rule.
#[derive(Clone, Debug)]
pub struct Miss {
    pub sample: Arc<Sample>,
    pub seen: Instant,
}

struct RecentRefusals {
    /// Ranks a sample's id together with a cause.
    ranking: Ranking<(u64, RefusalCause), LatestRefusal>,
    halved: Instant,
}

struct LatestRefusal {
    sample: Arc<Sample>,
    rule: String,
}

/// Chooses which events to keep, so that a flood costs little.
struct Sampler {
    origin: Instant,
    second: AtomicU64,
    seen: AtomicU64,
}

impl Default for Samples {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            hasher: ahash::RandomState::new(),
            call_sampler: Sampler::new(now),
            heaviest: Mutex::new(Heaviest::new(now)),
            refusal_sampler: Sampler::new(now),
            miss_sampler: Sampler::new(now),
            refusals: Mutex::new(RecentRefusals {
                ranking: Ranking::new(MAX_CLIENTS),
                halved: now,
            }),
            misses: Mutex::default(),
        }
    }
}

impl Samples {
    /// Notes a call that is one of `earlier_calls` which its rule has just had. A busy rule is sampled more
    /// thinly than a quiet one, so that it does not crowd that out.
    pub(super) fn note_call<'a>(
        &self,
        domain: &[u8],
        descriptor: impl FnOnce() -> Masked<'a>,
        rule: impl FnOnce() -> String,
        hits: u64,
        earlier_calls: u64,
        now: Instant,
    ) {
        let Some(of_rule) = weight_after(earlier_calls) else {
            return;
        };
        let Some(of_all) = self.call_sampler.weight(now) else {
            return;
        };
        let sample = self.sample(domain, &descriptor(), heaviest::MAX_CLIENT_BYTES);
        let rule = (String::from_utf8_lossy(domain).into(), rule());
        self.heaviest
            .lock()
            .add(rule, sample, hits.saturating_mul(of_rule * of_all), now);
    }

    /// The `count` heaviest clients of each rule of a domain. The busiest rule comes first.
    pub fn heaviest(&self, domain: &str, count: usize, now: Instant) -> Vec<HeavyClients> {
        self.heaviest.lock().of_domain(domain, count, now)
    }

    pub(super) fn note_refusal<'a>(
        &self,
        domain: &[u8],
        descriptor: impl FnOnce() -> Masked<'a>,
        cause: RefusalCause,
        rule: impl FnOnce() -> String,
        now: Instant,
    ) {
        let Some(calls) = self.refusal_sampler.weight(now) else {
            return;
        };
        let latest = LatestRefusal {
            sample: self.sample(domain, &descriptor(), MAX_SAMPLE_BYTES),
            rule: rule(),
        };
        let row = (latest.sample.id, cause);
        self.aged_refusals(now).ranking.add(row, calls, latest);
    }

    pub(super) fn note_miss<'a>(
        &self,
        domain: &[u8],
        descriptor: impl FnOnce() -> Masked<'a>,
        now: Instant,
    ) {
        if self.miss_sampler.weight(now).is_none() {
            return;
        }
        let sample = self.sample(domain, &descriptor(), MAX_SAMPLE_BYTES);
        let mut misses = self.misses.lock();
        misses.retain(|known| known.sample.id != sample.id);
        misses.truncate(MAX_MISSES - 1);
        misses.push_front(Miss { sample, seen: now });
    }

    fn sample(&self, domain: &[u8], descriptor: &Masked<'_>, mut room: usize) -> Arc<Sample> {
        let mut is_cut = false;
        let mut keep = |text: &[u8]| {
            let kept = &text[..text.len().min(room)];
            room -= kept.len();
            is_cut |= kept.len() < text.len();
            kept.to_vec()
        };
        let id = self.hasher.hash_one((domain, descriptor));
        let domain = keep(domain);
        let entries = descriptor
            .entries()
            .map(|(key, value)| (keep(key), keep(value)))
            .collect();
        Arc::new(Sample {
            id,
            domain,
            entries,
            is_cut,
        })
    }

    /// The most refused client comes first.
    pub fn refused_clients(&self, count: usize, now: Instant) -> Vec<RefusedClient> {
        let refusals = self.aged_refusals(now);
        let mut by_id = BTreeMap::new();
        for (&(id, cause), count) in refusals.ranking.top(MAX_CLIENTS) {
            let client = by_id.entry(id).or_insert_with(|| RefusedClient {
                sample: count.note.sample.clone(),
                rule: count.note.rule.clone(),
                causes: BTreeMap::new(),
            });
            client.causes.insert(cause, count.seen);
        }
        let mut clients: Vec<_> = by_id.into_values().collect();
        clients.sort_by_key(|client| Reverse(client.calls()));
        clients.truncate(count);
        clients
    }

    pub fn clear(&self) {
        self.refusals.lock().ranking = Ranking::new(MAX_CLIENTS);
        self.misses.lock().clear();
        self.heaviest.lock().clear();
    }

    pub fn misses(&self) -> Vec<Miss> {
        self.misses.lock().iter().cloned().collect()
    }

    fn aged_refusals(&self, now: Instant) -> MutexGuard<'_, RecentRefusals> {
        let mut refusals = self.refusals.lock();
        while now.duration_since(refusals.halved) >= HALF_LIFE {
            refusals.halved += HALF_LIFE;
            refusals.ranking.halve();
        }
        refusals
    }
}

impl RefusedClient {
    pub fn calls(&self) -> u64 {
        self.causes.values().sum()
    }
}

impl Sample {
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.entries
            .iter()
            .map(|(key, value)| (&key[..], &value[..]))
    }
}

impl Sampler {
    fn new(origin: Instant) -> Self {
        Self {
            origin,
            second: AtomicU64::new(0),
            seen: AtomicU64::new(0),
        }
    }

    /// How many events this one stands for, if it is sampled.
    fn weight(&self, now: Instant) -> Option<u64> {
        let second = now.duration_since(self.origin).as_secs();
        if second > self.second.load(Relaxed) {
            self.second.store(second, Relaxed);
            self.seen.store(0, Relaxed);
        }
        weight_after(self.seen.fetch_add(1, Relaxed))
    }
}

/// How many events the one after `earlier` others stands for, if it is sampled.
fn weight_after(earlier: u64) -> Option<u64> {
    let weight = earlier / FULL_RATE + 1;
    (fastrand::u64(..weight) == 0).then_some(weight)
}
