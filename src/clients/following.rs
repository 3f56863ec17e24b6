//! Keeps a replica's records current, by following each domain's log of writes.
//!
//! A writer sends a signal, so one small read tells of changes in any domain. Each domain's log is also looked at in
//! turn, since the store can lose writes without a word.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::healing::Absence;
use super::{Clients, DomainRecords};
use crate::store::records::{BUCKETS, LogPosition, RecordId};
use crate::store::{Failure, signals};
use crate::telemetry::Throttle;

/// A signal's topic is this, followed by the domain.
pub const TOPIC: &str = "records ";
const INTERVAL: Duration = Duration::from_millis(200);
/// Within this many turns, every domain that has records is looked at.
const TURNS_A_ROUND: usize = 15;
const TURNS_BETWEEN_EVICTION_CHECKS: usize = 10;
/// Where the store does not say whether it evicts, its records are counted after this many turns.
const TURNS_BETWEEN_BLIND_COUNTS: usize = 20;
const TURNS_BETWEEN_TIDYING: usize = 18_000;
const IDS_PER_READ: usize = 500;
/// The store's log has this many writes. A replica that is further behind has missed some, and the store has lost none.
const LOG_LENGTH: u64 = 10_000;

/// How hard to look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Log,
    /// Also count each bucket's records, since eviction takes a bucket and leaves the log.
    Buckets,
}

/// Runs until the records are no longer wanted.
pub async fn follow(clients: Weak<Clients>) {
    let (mut watcher, mut evictions) = (signals::Watcher::default(), Evictions::new());
    for turn in 1.. {
        sleep(INTERVAL).await;
        let Some(clients) = clients.upgrade() else {
            return;
        };
        let mut domains = clients.all();
        domains.sort_by(|one, other| one.domain.cmp(&other.domain));
        let mut depth = Depth::Log;
        if clients.store.is_shared() {
            if turn % TURNS_BETWEEN_EVICTION_CHECKS == 0
                && evictions
                    .have_grown(&clients)
                    .await
                    .unwrap_or(turn % TURNS_BETWEEN_BLIND_COUNTS == 0)
            {
                depth = Depth::Buckets;
            }
            if !domains.is_empty() {
                let changed = watcher
                    .news(&clients.store, TOPIC)
                    .await
                    .unwrap_or_default();
                for records in changed
                    .iter()
                    .filter_map(|domain| clients.domains.get(&**domain))
                {
                    records.is_look_due.store(true, SeqCst);
                }
            }
        }
        for (position, records) in domains.iter().enumerate() {
            let has_records = !records.table.is_empty();
            let round = if has_records {
                domains.len().min(TURNS_A_ROUND)
            } else {
                domains.len()
            };
            let is_its_turn =
                turn % round == position % round || (has_records && depth == Depth::Buckets);
            if records.is_look_due.load(SeqCst) || (is_its_turn && clients.store.is_shared()) {
                records.start_look(depth);
            }
            if turn % TURNS_BETWEEN_TIDYING == 0 {
                // What fails now is tried again in an hour.
                let _ = records.remove_old_tombstones().await;
            }
        }
    }
}

/// The store's count of evicted keys, as it was last read.
struct Evictions {
    seen: Option<u64>,
    warnings: Throttle,
}

impl Evictions {
    fn new() -> Self {
        Self {
            seen: None,
            warnings: Throttle::new(Duration::from_secs(60)),
        }
    }

    /// It is `None` if the store does not say.
    async fn have_grown(&mut self, clients: &Clients) -> Option<bool> {
        let evicted = clients.store.tables.evictions().await.ok()??;
        let Some(seen) = self.seen.replace(evicted) else {
            return Some(evicted > 0);
        };
        let keys = evicted.saturating_sub(seen);
        clients.metrics.store_evictions.inc_by(keys);
        if keys > 0 && self.warnings.admit().is_some() {
            tracing::error!(
                keys,
                "the store is evicting keys, so counts are being lost. Give it more memory, and set `maxmemory-policy noeviction`"
            );
        }
        Some(keys > 0)
    }
}

impl DomainRecords {
    /// Looks at the store in the background, unless a look is under way.
    pub(super) fn start_look(self: &Arc<Self>, depth: Depth) {
        if self.is_looking.swap(true, SeqCst) {
            return;
        }
        self.is_look_due.store(false, SeqCst);
        let records = self.clone();
        drop(self.store.tasks.finish(None, async move {
            if let Err(failure) = records.look(depth).await {
                records.is_look_due.store(true, SeqCst);
                if records.failures.admit().is_some() {
                    tracing::warn!(domain = records.domain(), cause = %failure, "cannot follow clients' records, so those in memory stay in force");
                }
            }
            records.is_looking.store(false, SeqCst);
        }));
    }

    /// Brings the table up to date.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        self.look(Depth::Log).await
    }

    async fn look(&self, depth: Depth) -> Result<(), Failure> {
        let mut position = self.position.lock().await;
        self.follow_log(&mut position).await?;
        // Buckets that could not be written back are counted again.
        if depth == Depth::Buckets || self.lost.load(Relaxed) > 0 {
            let held: Vec<_> = (0..BUCKETS)
                .map(|bucket| (bucket, self.table.ids_in(bucket).len()))
                .filter(|(_, held)| *held > 0)
                .collect();
            let buckets: Vec<_> = held.iter().map(|(bucket, _)| *bucket).collect();
            let stored = self.store.records.lengths(&self.domain, &buckets).await?;
            let short = held
                .iter()
                .zip(stored)
                .filter(|((_, held), stored)| stored < held);
            self.read_buckets(
                &short.map(|((bucket, _), _)| *bucket).collect::<Vec<_>>(),
                Absence::Lost,
            )
            .await?;
        }
        Ok(())
    }

    async fn follow_log(&self, position: &mut LogPosition) -> Result<(), Failure> {
        loop {
            let changes = self.store.records.changes(&self.domain, position).await?;
            match changes.ids {
                Some(ids) if self.is_loaded() || changes.position.write == 0 => {
                    self.read_changed(ids).await?
                }
                _ => {
                    let is_far_behind = changes.position.epoch == position.epoch
                        && changes.position.write >= position.write + LOG_LENGTH;
                    let absence = if is_far_behind {
                        Absence::Removed
                    } else {
                        Absence::Lost
                    };
                    self.read_buckets(&(0..BUCKETS).collect::<Vec<_>>(), absence)
                        .await?;
                }
            }
            *position = changes.position;
            if !self.is_loaded.swap(true, Release) {
                self.loaded.notify_waiters();
            }
            if !changes.has_more {
                return Ok(());
            }
        }
    }

    async fn read_changed(&self, mut ids: Vec<RecordId>) -> Result<(), Failure> {
        ids.sort_unstable();
        ids.dedup();
        for ids in ids.chunks(IDS_PER_READ) {
            let stored = self.store.records.read(&self.domain, ids).await?;
            let repairs = ids
                .iter()
                .zip(stored)
                .filter_map(|(id, stored)| self.take_in(*id, stored, Absence::Removed));
            self.write_back(repairs.collect()).await?;
        }
        Ok(())
    }

    async fn read_buckets(&self, mut buckets: &[usize], absence: Absence) -> Result<(), Failure> {
        let mut repairs = Vec::new();
        while !buckets.is_empty() {
            let scanned = self.store.records.scan(&self.domain, buckets).await?;
            let read = buckets.split_off(..scanned.len()).unwrap_or_default();
            for (&bucket, records) in read.iter().zip(scanned) {
                repairs.extend(self.take_in_bucket(bucket, records, absence));
            }
            if repairs.len() >= IDS_PER_READ {
                self.write_back(std::mem::take(&mut repairs)).await?;
            }
        }
        self.write_back(repairs).await?;
        self.lost.store(0, Relaxed);
        Ok(())
    }
}
