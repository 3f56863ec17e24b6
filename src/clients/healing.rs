//! Joins what the store has with what this replica holds, and writes back what the store has lost.

use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashSet;
use bytes::Bytes;

use super::DomainRecords;
use super::item::Item;
use crate::rules::ClientId;
use crate::store::Failure;
use crate::store::records::{Bucket, RecordId, RecordWrite};

const WRITES_PER_STEP: usize = 500;
const MAX_ATTEMPTS: usize = 10;

/// What it means if the store lacks an item that this replica holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    /// The log leads here, so somebody removed it.
    Removed,
    Lost,
}

impl DomainRecords {
    /// Puts the better of the stored item and the held one into force. If that is not the stored one, it returns
    /// the write that makes it so.
    pub(super) fn take_in(
        &self,
        raw_id: RecordId,
        old: Bytes,
        absence: Absence,
    ) -> Option<RecordWrite> {
        let (id, now) = (ClientId(raw_id), self.store.now());
        let stored = Item::decode(id, &old);
        if stored.is_none() && !old.is_empty() {
            tracing::warn!(domain = self.domain(), %id, "ignored a stored record that this release cannot read");
            return None;
        }
        let best = match (stored.clone(), self.table.item(id)) {
            // A record without a time cannot be compared, so it is newer if the log led to it.
            (Some(stored), Some(held)) if stored.changed == 0 => {
                Some(if absence == Absence::Lost {
                    held
                } else {
                    stored
                })
            }
            (Some(stored), Some(held)) => Some(stored.merge(held, now)),
            (None, Some(held)) if absence == Absence::Lost && !held.has_expired(now) => Some(held),
            (stored, _) => stored,
        };
        match &best {
            Some(item) => self.table.insert(item),
            None => self.table.remove(id),
        }
        let repaired = best.filter(|best| Some(best) != stored.as_ref())?;
        Some(RecordWrite {
            id: raw_id,
            old,
            new: repaired.encode(),
        })
    }

    pub(super) fn take_in_bucket(
        &self,
        bucket: usize,
        stored: Bucket,
        absence: Absence,
    ) -> Vec<RecordWrite> {
        let mut absent: AHashSet<_> = self.table.ids_in(bucket).into_iter().collect();
        self.table.reserve(bucket, stored.len());
        for (id, _) in &stored {
            absent.remove(&ClientId(*id));
        }
        let all = stored
            .into_iter()
            .chain(absent.into_iter().map(|id| (id.0, Bytes::new())));
        all.filter_map(|(id, stored)| self.take_in(id, stored, absence))
            .collect()
    }

    /// Other replicas may be writing the same items back, so a step that finds one changed reads its items again.
    pub(super) async fn write_back(&self, repairs: Vec<RecordWrite>) -> Result<(), Failure> {
        if repairs.is_empty() {
            return Ok(());
        }
        self.lost.store(repairs.len(), Relaxed);
        for step in repairs.chunks(WRITES_PER_STEP) {
            let mut writes = step.to_vec();
            for _ in 0..MAX_ATTEMPTS {
                if writes.is_empty()
                    || self
                        .store
                        .records
                        .write(&self.domain, &writes)
                        .await?
                        .is_some()
                {
                    break;
                }
                let ids: Vec<_> = writes.iter().map(|write| write.id).collect();
                let stored = self.store.records.read(&self.domain, &ids).await?;
                writes = ids
                    .into_iter()
                    .zip(stored)
                    .filter_map(|(id, stored)| self.take_in(id, stored, Absence::Lost))
                    .collect();
            }
            self.metrics
                .client_records_healed
                .inc_by(writes.len() as u64);
        }
        self.lost.store(0, Relaxed);
        tracing::error!(
            domain = self.domain(),
            records = repairs.len(),
            "the store had lost clients' records, and this replica has written them back"
        );
        self.announce().await;
        Ok(())
    }

    pub(super) async fn remove_old_tombstones(&self) -> Result<(), Failure> {
        let now = self.store.now();
        for expired in self
            .table
            .others(|item| item.has_expired(now))
            .chunks(WRITES_PER_STEP)
        {
            let removal = |item: &Item| RecordWrite {
                id: item.id.0,
                old: item.encode(),
                new: Bytes::new(),
            };
            let writes: Vec<_> = expired.iter().map(removal).collect();
            if self
                .store
                .records
                .write(&self.domain, &writes)
                .await?
                .is_some()
            {
                let _position = self.position.lock().await;
                for item in expired
                    .iter()
                    .filter(|item| self.table.item(item.id).as_ref() == Some(item))
                {
                    self.table.remove(item.id);
                }
            }
        }
        Ok(())
    }
}
