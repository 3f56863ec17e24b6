//! What every listener shares.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::{Access, Permission, Refusal, Scoped};
use super::connections::{self, Connections, call_bytes};
use super::{ApiSettings, Settings, StoreChoice};
use crate::clock::Clock;
use crate::limiter::{Admin, Limiter};
use crate::rules::RuleSet;
use crate::store::{DataFile, Store};
use crate::tasks::Tasks;
use crate::telemetry::Metrics;
use crate::telemetry::traces::Tracer;
use crate::workers::Workers;

/// A value can be made to hold the texts of many patterns, each of which must then read all of it. So
/// under rules with more patterns than this, requests count as large from a smaller size.
const MANY_PATTERNS: usize = 100;
const MAX_SMALL_REQUEST_WITH_MANY_PATTERNS: usize = 2048;

pub struct App {
    pub limiter: Arc<Limiter>,
    pub data_file: Option<Arc<DataFile>>,
    pub access: Access,
    pub metrics: Arc<Metrics>,
    pub tracer: Option<Tracer>,
    pub settings: ApiSettings,
    pub load: Mutex<Load>,
    pub workers: Workers,
    pub connections: Connections,
    /// A request longer than this is a large call.
    max_small_request: AtomicUsize,
    pub started_ms: u64,
    /// Report unhealthy, but keep serving.
    pub draining: CancellationToken,
    /// Take no more calls.
    pub stop: CancellationToken,
    /// The tasks of the listeners and their connections, which the drain waits for.
    pub tasks: TaskTracker,
    /// A scrape holds this, so that two do not see each other's half-filled gauges.
    scraping: Mutex<()>,
}

/// How the loading of rules has gone.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Load {
    pub source: String,
    /// Counts the rule sets that have come into force.
    pub generation: u64,
    pub digest: String,
    pub loaded_ms: Option<u64>,
    /// Why the last rule set was refused or partly held back, if it was.
    pub error: Option<String>,
    /// The first of the warnings, and how many there are in all.
    pub warnings: Vec<String>,
    pub warning_count: usize,
}

impl App {
    pub async fn new(settings: &Settings, workers: &Workers) -> anyhow::Result<Self> {
        let metrics = Arc::new(Metrics::new(&settings.metrics));
        let access = Access::new(&settings.access, metrics.clone())?;
        let tracer = settings.traces.clone().map(Tracer::start).transpose()?;
        let tasks = Tasks::on(tokio::runtime::Handle::current());
        let (capacity, clock) = (settings.capacity, Clock::System);
        let (store, data_file) = match &settings.store {
            StoreChoice::Memory => (
                Store::in_memory(capacity, clock, metrics.clone(), tasks),
                None,
            ),
            StoreChoice::File(path) | StoreChoice::FileIfNeeded(path) => {
                let (store, file) =
                    Store::with_file(path.clone(), capacity, clock, metrics.clone(), tasks)?;
                if matches!(settings.store, StoreChoice::File(_)) {
                    file.open()?;
                }
                (store, Some(file))
            }
            StoreChoice::Shared(shared) => (
                Store::connect(
                    *shared.clone(),
                    capacity,
                    clock,
                    metrics.clone(),
                    workers,
                    tasks,
                )
                .await,
                None,
            ),
        };
        Ok(Self {
            data_file,
            limiter: Limiter::new(store, settings.limiter.clone(), metrics.clone()),
            access,
            connections: Connections::new(settings.limiter.memory, metrics.clone()),
            metrics,
            tracer,
            settings: settings.api.clone(),
            load: Mutex::new(Load {
                source: settings.source.to_string(),
                ..Load::default()
            }),
            workers: workers.clone(),
            max_small_request: AtomicUsize::new(usize::MAX),
            started_ms: now_ms(),
            draining: CancellationToken::new(),
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            scraping: Mutex::new(()),
        })
    }

    pub fn admin<'a>(&'a self, permission: &'a Permission) -> Admin<'a> {
        self.limiter.admin(permission.caller())
    }

    /// Checks that the caller may touch what a decoded request touches.
    pub fn authorize(&self, permission: &Permission, request: &impl Scoped) -> Result<(), Refusal> {
        self.access.check(permission, request)?;
        let mut refunds = request.refunds().into_iter();
        if refunds.any(|refund| self.limiter.guards_refunds(request.domain(), refund)) {
            self.access.check_guarded_refund(permission)?;
        }
        Ok(())
    }

    /// Whether a request of `length` bytes, with so many descriptors and entries, could delay other calls.
    pub fn is_large(&self, length: usize, objects: usize) -> bool {
        connections::is_large(call_bytes(length, objects))
            || length > self.max_small_request.load(Relaxed)
    }

    pub fn note_rules(&self, rules: &RuleSet) {
        let length = if rules.most_patterns > MANY_PATTERNS {
            MAX_SMALL_REQUEST_WITH_MANY_PATTERNS
        } else {
            usize::MAX
        };
        self.max_small_request.store(length, Relaxed);
    }

    /// Why the server is unhealthy, if it is.
    pub fn why_unhealthy(&self) -> Option<String> {
        let has_rules = || {
            self.limiter
                .active()
                .is_ok_and(|active| active.rules.domain_count() > 0)
        };
        if self.draining.is_cancelled() {
            Some("draining".into())
        } else if self.settings.health_needs_rules && !has_rules() {
            Some("no rules are loaded".into())
        } else if !self.limiter.clients.is_ready() {
            Some("reading clients' records".into())
        } else if self.settings.health_needs_store {
            let health = self.limiter.store.health();
            health
                .failure()
                .map(|cause| format!("the store is not connected: {cause}"))
        } else {
            None
        }
    }

    /// Brings the gauges up to date, and renders every metric.
    pub fn scrape(&self) -> String {
        let (metrics, health) = (&self.metrics, self.limiter.store.health());
        metrics.counters.set(health.counters as i64);
        metrics.waiters.set(self.limiter.waiters.len() as i64);
        self.connections.report();
        let _scraping = self.scraping.lock();
        metrics.store_primary_up.reset();
        for primary in &health.primaries {
            metrics
                .store_primary_up
                .with_label_values(&[&primary.address])
                .set(primary.up.into());
        }
        metrics.client_records.reset();
        metrics.client_records_lost.reset();
        metrics.client_records_stranded.reset();
        let active = self.limiter.active().ok();
        metrics.pool_level.reset();
        metrics.file_held_back.reset();
        metrics.rules_info.reset();
        if let Some(active) = &active {
            for file in &active.rules.held_back.files {
                metrics.file_held_back.with_label_values(&[file]).set(1);
            }
            metrics
                .rules_info
                .with_label_values(&[&active.rules.digest])
                .set(1);
            for (domain, pool, level) in active.pool_levels(self.limiter.store.now()) {
                metrics
                    .pool_level
                    .with_label_values(&[domain, pool])
                    .set(level);
            }
        }
        for records in self.limiter.clients.all() {
            let domain = [records.domain()];
            if let Some(settings) = active
                .as_ref()
                .and_then(|active| active.client_settings(records.domain().as_bytes()))
            {
                metrics
                    .client_records_stranded
                    .with_label_values(&domain)
                    .set(records.stranded(settings, self.limiter.store.now()) as i64);
            }
            metrics
                .client_records
                .with_label_values(&domain)
                .set(records.len() as i64);
            metrics
                .client_records_lost
                .with_label_values(&domain)
                .set(records.lost() as i64);
        }
        metrics.render()
    }
}

pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as u64
}
