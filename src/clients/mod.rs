//! Clients' records: their plans, sizes, blocks, billing days, grants and credit.
//!
//! Each replica holds a copy of what the store has in a [`table::Table`], so that a decision needs no further round
//! trip. `writing` changes records, and `following` keeps the copy current. Where the store has lost something that
//! the copy has, `healing` writes it back.

mod applied;
mod change;
mod following;
mod healing;
mod item;
mod record;
mod table;
mod writing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ahash::AHashMap;
use dashmap::DashMap;
use prost::Message;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use self::applied::AppliedTerms;
pub use self::change::{Change, ClientRef, Restored, unknown};
pub use self::item::{Content, Item, TopUp};
pub use self::record::{Grant, OwnSize, Record, Terms, end_of, scope_of};
use self::table::Table;
pub use self::writing::{Changed, WriteMode};
use crate::rules::{ClientId, ClientSettings, RuleSet};
use crate::store::records::LogPosition;
use crate::store::{Cause, Failure, Store};
use crate::telemetry::{Metrics, Throttle};
use crate::time::Micros;

/// When a domain gets `client_keys`, its calls wait this long for the records. Most are read well within it.
const FIRST_READ: Duration = Duration::from_millis(100);
/// A page of records ends after about this many bytes.
const MAX_PAGE_BYTES: usize = 512 << 10;
/// Writes to single clients take turns on one of this many locks, so that few have to try again.
const WRITE_LOCKS: usize = 64;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    /// An `id` is known, and stands for something else.
    #[error("{0}")]
    Conflict(String),
    #[error("the store gave no answer: {0}")]
    Store(#[from] Failure),
}

/// The records of every domain that has any.
pub struct Clients {
    domains: DashMap<Arc<str>, Arc<DomainRecords>>,
    store: Store,
    metrics: Arc<Metrics>,
    is_following: AtomicBool,
}

pub struct DomainRecords {
    domain: Arc<str>,
    table: Table,
    store: Store,
    metrics: Arc<Metrics>,
    /// How far the table has followed the store. Whoever holds this may change the table.
    position: tokio::sync::Mutex<LogPosition>,
    write_locks: [tokio::sync::Mutex<()>; WRITE_LOCKS],
    created: Instant,
    is_loaded: AtomicBool,
    loaded: Notify,
    /// The replica started with this domain, and so is not ready until it has read it.
    delays_readiness: bool,
    /// The store is to be asked for changes, or is being asked.
    is_look_due: AtomicBool,
    is_looking: AtomicBool,
    /// How many of the table's records the store has lost and does not have again yet.
    lost: AtomicUsize,
    failures: Throttle,
}

impl Clients {
    pub fn new(store: Store, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            domains: DashMap::new(),
            store,
            metrics,
            is_following: AtomicBool::new(false),
        })
    }

    /// Returns the records of each domain that has `client_keys`, and starts to follow those that are new. A domain
    /// that has left the rules keeps its records here, in case it comes back.
    pub fn follow(
        self: &Arc<Self>,
        rules: &RuleSet,
        is_first: bool,
    ) -> AHashMap<Arc<str>, Arc<DomainRecords>> {
        let mut used = AHashMap::new();
        for domain in rules
            .domains()
            .filter(|domain| !domain.clients.client_keys.is_empty())
        {
            let new = || Arc::new(DomainRecords::new(domain.name.clone(), self, is_first));
            let records = self
                .domains
                .entry(domain.name.clone())
                .or_insert_with(new)
                .clone();
            if !records.is_loaded() {
                records.start_look(following::Depth::Log);
            }
            used.insert(domain.name.clone(), records);
        }
        self.domains
            .retain(|name, records| used.contains_key(name) || !records.table.is_empty());
        if (self.store.is_shared() || !used.is_empty()) && !self.is_following.swap(true, Relaxed) {
            self.store
                .tasks
                .keep_running(following::follow(Arc::downgrade(self)));
        }
        used
    }

    pub fn all(&self) -> Vec<Arc<DomainRecords>> {
        self.domains.iter().map(|records| records.clone()).collect()
    }

    pub fn is_ready(&self) -> bool {
        self.domains
            .iter()
            .all(|records| records.is_loaded() || !records.delays_readiness)
    }
}

impl DomainRecords {
    fn new(domain: Arc<str>, clients: &Clients, delays_readiness: bool) -> Self {
        Self {
            domain,
            table: Table::default(),
            store: clients.store.clone(),
            metrics: clients.metrics.clone(),
            position: tokio::sync::Mutex::default(),
            write_locks: std::array::from_fn(|_| tokio::sync::Mutex::default()),
            created: Instant::now(),
            is_loaded: AtomicBool::new(false),
            loaded: Notify::new(),
            delays_readiness,
            is_look_due: AtomicBool::new(false),
            is_looking: AtomicBool::new(false),
            lost: AtomicUsize::new(0),
            failures: Throttle::new(Duration::from_secs(60)),
        }
    }

    pub fn domain(&self) -> &str {
        &self.domain
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn lost(&self) -> usize {
        self.lost.load(Relaxed)
    }

    /// How many records name a plan or a limit that these settings lack.
    pub fn stranded(&self, settings: &ClientSettings, now: Micros) -> usize {
        self.table.count(|terms| {
            terms
                .plan
                .as_ref()
                .is_some_and(|plan| settings.plan(plan).is_none())
                || terms
                    .limits_named(now)
                    .any(|limit| !settings.named_limits.contains_key(limit))
        })
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded.load(std::sync::atomic::Ordering::Acquire)
    }

    /// Waits for the first read of the records, if that has only just begun.
    pub async fn first_read(&self, deadline: Option<Instant>) -> Result<(), Failure> {
        let loaded = self.loaded.notified();
        if !self.is_loaded() {
            let until = self.created + FIRST_READ;
            let _ = timeout_at(
                deadline.map_or(until, |deadline| deadline.min(until)),
                loaded,
            )
            .await;
        }
        if self.is_loaded() {
            return Ok(());
        }
        Err(Cause::Down.because("this replica has not yet read the clients' records"))
    }

    pub fn terms(&self, id: ClientId) -> Option<Arc<Terms>> {
        self.table.terms(id)
    }

    pub fn item(&self, id: ClientId) -> Option<Item> {
        self.table.item(id)
    }

    /// All the credit that a scope has had for a limit with these names.
    pub fn credit<'a>(
        &self,
        scope: impl FnOnce() -> u64,
        names: impl Iterator<Item = &'a str>,
    ) -> u64 {
        self.table.credit(scope, names)
    }

    /// A number that grows whenever a client is erased.
    pub fn erasures(&self) -> usize {
        self.table.erasures.load(Relaxed)
    }

    /// Whether any client has periods of its own.
    pub fn has_billing_days(&self) -> bool {
        self.table
            .count(|terms| terms.billing_day.is_some() || terms.period_start.is_some())
            > 0
    }

    /// When each client was erased that still has its tombstone.
    pub fn erased(&self) -> AHashMap<ClientId, Micros> {
        let tombstones = self.table.others(|item| item.content == Content::Erased);
        tombstones
            .into_iter()
            .map(|item| (item.id, item.changed))
            .collect()
    }

    /// The record whose ID is written in the place of a value, if there is one.
    pub fn written_as_id(&self, key: &[u8], value: &[u8]) -> Option<Record> {
        self.table.get(self.table.id_written_as(key, value)?)
    }

    pub fn id_of(&self, settings: &ClientSettings, client: &ClientRef) -> Result<ClientId, Error> {
        Ok(client.resolve(settings, &self.table)?.0)
    }

    /// Every record, top-up and tombstone, in the order of their IDs.
    pub fn items_after(&self, after: Option<ClientId>) -> impl Iterator<Item = Item> {
        self.table.items_after(after)
    }

    /// Up to `count` records that follow `after`, and whether there are more.
    pub fn list(&self, after: Option<ClientId>, count: usize) -> (Vec<Record>, bool) {
        let mut page = Vec::new();
        let mut bytes = 0;
        for record in self
            .table
            .items_after(after)
            .filter_map(|item| item.record())
        {
            if page.len() == count || bytes > MAX_PAGE_BYTES {
                return (page, true);
            }
            bytes += record.name.encoded_len() + record.terms.encoded_len();
            page.push(record);
        }
        (page, false)
    }
}

#[cfg(test)]
mod tests;
