//! Clients' records: their plans, sizes, blocks, billing days and grants.
//!
//! The store has the truth, and each replica holds a copy in a [`table::Table`], so that a decision needs no
//! further round trip. `writing` changes records, and `following` keeps the copy current.

mod applied;
mod change;
mod following;
mod record;
mod table;
mod writing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use prost::Message;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use self::applied::AppliedTerms;
pub use self::change::{Change, ClientRef, Restored, unknown};
use self::following::Progress;
pub use self::record::{Grant, OwnSize, Record, Terms, end_of, scope_of};
use self::table::Table;
pub use self::writing::WriteMode;
use crate::rules::{ClientId, ClientSettings, RuleSet};
use crate::store::valkey::{Gap, StoredRecords};
use crate::store::{Cause, Failure, Store};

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
    #[error("the store gave no answer: {0}")]
    Store(#[from] Failure),
}

/// The records of every domain that has any.
pub struct Clients {
    domains: Mutex<AHashMap<Arc<str>, Arc<DomainRecords>>>,
    /// Where the tasks that follow a shared store run.
    runtime: Option<Handle>,
}

pub struct DomainRecords {
    domain: Arc<str>,
    table: Table,
    /// It is `None` with the memory store, where the table is the truth.
    stored: Option<StoredRecords>,
    /// Whoever holds this may change the table.
    progress: tokio::sync::Mutex<Progress>,
    write_locks: [tokio::sync::Mutex<()>; WRITE_LOCKS],
    created: Instant,
    is_loaded: AtomicBool,
    loaded: Notify,
    /// The replica is not ready, because it is reading the records that it started with.
    delays_readiness: AtomicBool,
    keeps_ledgers: AtomicBool,
    has_warned_of_memory: AtomicBool,
    /// How many of the table's records the store has lost.
    lost: AtomicUsize,
    /// A time in which ledgers missed calls, which the store has yet to be told of.
    unreported_gap: Mutex<Option<Gap>>,
}

impl Clients {
    /// With a shared store, this must be called on a runtime.
    pub fn new(store: &Store) -> Self {
        Self {
            domains: Mutex::default(),
            runtime: store.valkey().map(|_| Handle::current()),
        }
    }

    /// Returns the records of each domain that uses any, and starts to follow those that are new. A domain that
    /// has left the rules keeps its records here, in case it comes back.
    pub fn follow(
        &self,
        rules: &RuleSet,
        store: &Store,
        is_first: bool,
    ) -> AHashMap<Arc<str>, Arc<DomainRecords>> {
        let mut known = self.domains.lock();
        let mut used = AHashMap::new();
        for domain in rules
            .domains()
            .filter(|domain| domain.clients.has_stored_state())
        {
            let records = known.entry(domain.name.clone()).or_insert_with(|| {
                let delays_readiness = is_first && !domain.clients.client_keys.is_empty();
                let records = Arc::new(DomainRecords::new(
                    domain.name.clone(),
                    store,
                    delays_readiness,
                ));
                if let Some(runtime) = &self.runtime {
                    runtime.spawn(following::follow(Arc::downgrade(&records), store.clock()));
                }
                records
            });
            records
                .keeps_ledgers
                .store(!domain.clients.ledgers.is_empty(), Relaxed);
            used.insert(domain.name.clone(), records.clone());
        }
        known.retain(|name, records| used.contains_key(name) || records.len() > 0);
        used
    }

    pub fn all(&self) -> Vec<Arc<DomainRecords>> {
        self.domains.lock().values().cloned().collect()
    }

    pub fn is_ready(&self) -> bool {
        let domains = self.domains.lock();
        !domains
            .values()
            .any(|records| records.delays_readiness.load(Relaxed))
    }
}

impl DomainRecords {
    fn new(domain: Arc<str>, store: &Store, delays_readiness: bool) -> Self {
        let stored = store.valkey().map(|valkey| valkey.records(&domain));
        Self {
            domain,
            table: Table::default(),
            is_loaded: stored.is_none().into(),
            delays_readiness: (delays_readiness && stored.is_some()).into(),
            stored,
            progress: tokio::sync::Mutex::default(),
            write_locks: std::array::from_fn(|_| tokio::sync::Mutex::default()),
            created: Instant::now(),
            loaded: Notify::new(),
            keeps_ledgers: AtomicBool::new(false),
            has_warned_of_memory: AtomicBool::new(false),
            lost: AtomicUsize::new(0),
            unreported_gap: Mutex::default(),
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

    /// Empties this replica's table, for a simulation that starts again.
    pub fn forget(&self) {
        for record in self.table.records_after(None) {
            self.table.remove(record.id);
        }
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

    /// The record whose ID is written in the place of a value, if there is one.
    pub fn written_as_id(&self, key: &[u8], value: &[u8]) -> Option<Record> {
        self.table.get(self.table.id_written_as(key, value)?)
    }

    pub fn get(
        &self,
        settings: &ClientSettings,
        client: &ClientRef,
    ) -> Result<Option<Record>, Error> {
        let (id, _) = client.resolve(settings, &self.table)?;
        Ok(self.table.get(id))
    }

    /// Up to `count` records that follow `after`, and whether there are more.
    pub fn list(&self, after: Option<ClientId>, count: usize) -> (Vec<Record>, bool) {
        let mut page = Vec::new();
        let mut bytes = 0;
        for record in self.table.records_after(after) {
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
