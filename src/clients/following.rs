//! Keeps a replica's records current, by following the store's log of writes. It also notes the times in
//! which a ledger may have missed calls.

use std::sync::Weak;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use ahash::AHashSet;
use bytes::Bytes;
use tokio::time::sleep;

use super::record::Record;
use super::{DomainRecords, WriteMode};
use crate::clock::Clock;
use crate::rules::ClientId;
use crate::store::Failure;
use crate::store::valkey::{BUCKETS, Gap, LogPosition, RecordId, StoredRecords, Written};
use crate::telemetry::Throttle;
use crate::time::Micros;

/// Each look at the log is one small script, however many records there are.
const INTERVAL: Duration = Duration::from_millis(200);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const IDS_PER_READ: usize = 500;

/// How far the table has followed the store.
#[derive(Default)]
pub struct Progress {
    position: LogPosition,
    /// The records that the table kept when the store was found emptied.
    lost: AHashSet<ClientId>,
    /// What the store has been found to have lost since this was last taken.
    loss: Option<Loss>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    /// As after a failover.
    LatestWrites,
    Everything,
}

impl Progress {
    /// Whether a record that the store lacks in this epoch was lost, and not deleted.
    pub fn may_have_lost(&self, id: ClientId, epoch: &Bytes) -> bool {
        self.lost.contains(&id) || self.was_emptied_by(epoch)
    }

    fn was_emptied_by(&self, epoch: &Bytes) -> bool {
        !self.position.epoch.is_empty() && self.position.epoch != epoch
    }
}

/// Runs until the records are no longer wanted.
pub async fn follow(records: Weak<DomainRecords>, clock: Clock) {
    let (failures, losses) = (
        Throttle::new(WARNING_INTERVAL),
        Throttle::new(WARNING_INTERVAL),
    );
    let mut last_whole = None;
    while let Some(records) = records.upgrade()
        && let Some(stored) = &records.stored
    {
        let followed = records.look(stored, &mut last_whole, &clock).await;
        if records.is_loaded() {
            records.delays_readiness.store(false, Relaxed);
        }
        let domain = records.domain();
        if let Err(failure) = followed
            && failures.admit().is_some()
        {
            tracing::warn!(domain, cause = %failure, "cannot read clients' records, so those in memory stay in force");
        }
        if records.lost() > 0 && losses.admit().is_some() {
            tracing::warn!(
                domain,
                records = records.lost(),
                "the store has lost clients' records, which this replica still holds. \
                Restore them with `headgate client export` from this replica and `headgate client import`"
            );
        }
        drop(records);
        sleep(INTERVAL).await;
    }
}

impl DomainRecords {
    /// Notes a time in which the domain's ledgers missed calls.
    pub fn note_gap(&self, start: Micros, end: Micros) {
        let mut gap = self.unreported_gap.lock();
        let known = gap.unwrap_or(Gap { start, end });
        *gap = Some(Gap {
            start: known.start.min(start),
            end: known.end.max(end),
        });
    }

    /// The times in which any replica knows the domain's ledgers to have missed calls.
    pub async fn gaps(&self) -> Result<Vec<Gap>, Failure> {
        let Some(stored) = &self.stored else {
            return Ok(Vec::new());
        };
        let unreported = *self.unreported_gap.lock();
        let mut gaps = stored.gaps().await?;
        gaps.extend(unreported);
        Ok(gaps)
    }

    /// `last_whole` is when the store was last seen up.
    async fn look(
        &self,
        stored: &StoredRecords,
        last_whole: &mut Option<Micros>,
        clock: &Clock,
    ) -> Result<(), Failure> {
        let mut progress = self.progress.lock().await;
        let caught_up = self.catch_up(stored, &mut progress).await;
        let (loss, has_epoch) = (progress.loss.take(), !progress.position.epoch.is_empty());
        drop(progress);

        let (now, is_up) = (clock.now(), stored.is_store_up());
        let keeps_ledgers = self.keeps_ledgers.load(Relaxed);
        match (loss, *last_whole) {
            _ if !keeps_ledgers => {}
            (Some(Loss::Everything), _) => self.note_gap(0, now),
            (_, Some(since)) if loss.is_some() || !is_up => self.note_gap(since, now),
            _ => {}
        }
        if is_up && caught_up.is_ok() {
            *last_whole = Some(now);
        }
        caught_up?;

        let gap = *self.unreported_gap.lock();
        if keeps_ledgers && (!has_epoch || (is_up && gap.is_some())) {
            stored.add_gap(gap).await?;
            self.unreported_gap
                .lock()
                .take_if(|current| Some(*current) == gap);
        }
        Ok(())
    }

    /// Brings a write that the store has confirmed into force here.
    pub(super) async fn apply_own_write(
        &self,
        stored: &StoredRecords,
        written: Written,
        records: &[(ClientId, Option<Record>)],
        mode: WriteMode,
    ) {
        let mut progress = self.progress.lock().await;
        let position = &progress.position;
        if position.epoch == written.after.epoch && position.write > written.after.write {
            return;
        }
        if *position == written.before && mode == WriteMode::Write {
            progress.position = written.after;
        } else if self.catch_up(stored, &mut progress).await.is_ok() {
            return;
        }
        for (id, record) in records {
            self.put(&mut progress, *id, record.as_ref());
        }
    }

    pub(super) fn put(&self, progress: &mut Progress, id: ClientId, record: Option<&Record>) {
        match record {
            Some(record) => self.table.insert(record),
            None => self.table.remove(id),
        }
        if !progress.lost.is_empty() && progress.lost.remove(&id) {
            self.lost.store(progress.lost.len(), Relaxed);
        }
    }

    async fn catch_up(
        &self,
        stored: &StoredRecords,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        loop {
            let changes = stored.changes(&progress.position).await?;
            let epoch = &changes.position.epoch;
            let is_same_epoch = match changes.ids.filter(|_| self.is_loaded()) {
                Some(ids) => self.read_changed(stored, progress, epoch, ids).await?,
                None => self.read_all(stored, progress, epoch).await?,
            };
            if !is_same_epoch {
                continue;
            }
            progress.position = changes.position;
            if !self.is_loaded.swap(true, Release) {
                self.loaded.notify_waiters();
            }
            if changes.has_more {
                continue;
            }
            if changes.is_restored && !progress.lost.is_empty() {
                tracing::warn!(
                    domain = self.domain(),
                    records = progress.lost.len(),
                    "dropped the lost records that the import did not have"
                );
                for id in std::mem::take(&mut progress.lost) {
                    self.table.remove(id);
                }
                self.lost.store(0, Relaxed);
            }
            return Ok(());
        }
    }

    /// This and [`Self::read_all`] return false if the store was emptied meanwhile.
    async fn read_changed(
        &self,
        stored: &StoredRecords,
        progress: &mut Progress,
        epoch: &Bytes,
        mut ids: Vec<RecordId>,
    ) -> Result<bool, Failure> {
        ids.sort_unstable();
        ids.dedup();
        for ids in ids.chunks(IDS_PER_READ) {
            let (found_epoch, records) = stored.read(ids).await?;
            if found_epoch != epoch {
                return Ok(false);
            }
            for (&id, bytes) in ids.iter().zip(records) {
                self.put_stored(progress, ClientId(id), &bytes);
            }
        }
        Ok(true)
    }

    async fn read_all(
        &self,
        stored: &StoredRecords,
        progress: &mut Progress,
        epoch: &Bytes,
    ) -> Result<bool, Failure> {
        let was_emptied = progress.was_emptied_by(epoch);
        if was_emptied {
            progress.loss = Some(Loss::Everything);
        } else if !progress.position.epoch.is_empty() {
            progress.loss = progress.loss.max(Some(Loss::LatestWrites));
        }
        let mut bucket = 0;
        while bucket < BUCKETS {
            let (found_epoch, buckets) = stored.scan(bucket).await?;
            if found_epoch != epoch {
                return Ok(false);
            }
            for records in buckets {
                self.replace_bucket(progress, bucket, &records, was_emptied);
                bucket += 1;
            }
        }
        Ok(true)
    }

    fn replace_bucket(
        &self,
        progress: &mut Progress,
        bucket: usize,
        records: &[(RecordId, Bytes)],
        was_emptied: bool,
    ) {
        let mut absent: AHashSet<_> = self.table.ids_in(bucket).into_iter().collect();
        self.table.reserve(bucket, records.len());
        for (id, bytes) in records {
            absent.remove(&ClientId(*id));
            self.put_stored(progress, ClientId(*id), bytes);
        }
        for id in absent {
            if was_emptied {
                progress.lost.insert(id);
            } else if !progress.lost.contains(&id) {
                self.table.remove(id);
            }
        }
        self.lost.store(progress.lost.len(), Relaxed);
    }

    fn put_stored(&self, progress: &mut Progress, id: ClientId, bytes: &[u8]) {
        let record = Record::decode(id, bytes);
        if record.is_none() && !bytes.is_empty() {
            return tracing::warn!(domain = self.domain(), %id, "ignored a stored record that this release cannot read");
        }
        self.put(progress, id, record.as_ref());
    }
}
