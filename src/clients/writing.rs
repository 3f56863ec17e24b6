//! Changes records. In a shared store, a write is made only if no other replica has changed its records since
//! they were read, so that two writers never undo each other.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::record::{Grant, Name, Record};
use super::{Change, ClientRef, DomainRecords, Error, WRITE_LOCKS};
use crate::bounds::MAX_CHANGES;
use crate::rules::{ClientId, ClientSettings};
use crate::store::Cause;
use crate::store::valkey::{RecordWrite, StoredRecords};
use crate::time::Micros;

const MAX_RECORDS: usize = 5_000_000;
const MAX_RECORD_BYTES: usize = 16 << 10;
const MAX_ATTEMPTS: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteMode {
    #[default]
    Write,
    /// Check the changes, and write nothing.
    ValidateOnly,
    /// Write, and declare that the store again has every record that it should.
    EndImport,
}

/// The records that a write is about, in the order of their IDs. `None` stands for no record.
type Records = [(ClientId, Option<Record>)];

impl DomainRecords {
    /// Makes all the changes or none. Returns each client's record as it now is.
    pub async fn set(
        &self,
        settings: &ClientSettings,
        changes: &[Change],
        mode: WriteMode,
        now: Micros,
    ) -> Result<Vec<Record>, Error> {
        if changes.len() > MAX_CHANGES {
            return Err(Error::Invalid(format!(
                "one request may set at most {MAX_CHANGES} clients"
            )));
        }
        let mut resolved = Vec::with_capacity(changes.len());
        for change in changes {
            let (id, name) = change.client.resolve(settings, &self.table)?;
            change.check(settings, self.table.terms(id).as_deref(), now)?;
            resolved.push((change, (id, name)));
        }
        let ids = resolved.iter().map(|(_, (id, _))| *id).collect();
        let edit = |records: &mut Records| {
            let mut results = Vec::with_capacity(resolved.len());
            for (change, (id, name)) in &resolved {
                let record = open(
                    records,
                    *id,
                    name,
                    &change.client,
                    settings,
                    change.restores.is_some(),
                )?;
                change.apply(record, now);
                check_size(record, &change.client, settings, "sizes")?;
                results.push(record.clone());
            }
            Ok(results)
        };
        self.update(ids, mode, edit).await
    }

    /// Returns whether there was a record.
    pub async fn delete(
        &self,
        settings: &ClientSettings,
        client: &ClientRef,
    ) -> Result<bool, Error> {
        let (id, _) = client.resolve(settings, &self.table)?;
        let edit = |records: &mut Records| Ok(records[0].1.take().is_some());
        self.update(vec![id], WriteMode::Write, edit).await
    }

    /// Returns the grant that has this `id`, and whether it is new.
    pub async fn grant(
        &self,
        settings: &ClientSettings,
        client: &ClientRef,
        grant: Grant,
        now: Micros,
    ) -> Result<(Grant, bool), Error> {
        let (id, name) = client.resolve(settings, &self.table)?;
        let edit = |records: &mut Records| {
            let record = open(records, id, &name, client, settings, false)?;
            let terms = Arc::make_mut(&mut record.terms);
            terms.remove_expired(now);
            if let Some(known) = terms.grants.iter().find(|known| known.id == grant.id) {
                return Ok((known.clone(), false));
            }
            terms.grants.push(grant.clone());
            check_size(record, client, settings, "grants")?;
            Ok((grant.clone(), true))
        };
        self.update(vec![id], WriteMode::Write, edit).await
    }

    /// `edit` is called again whenever another writer came first.
    async fn update<T>(
        &self,
        mut ids: Vec<ClientId>,
        mode: WriteMode,
        edit: impl Fn(&mut Records) -> Result<T, Error>,
    ) -> Result<T, Error> {
        ids.sort_unstable();
        ids.dedup();
        let new = ids
            .iter()
            .filter(|&&id| self.table.terms(id).is_none())
            .count();
        let edit = |records: &mut Records| {
            let result = edit(records)?;
            if new > 0
                && self.len() + new > MAX_RECORDS
                && records.iter().any(|(_, record)| record.is_some())
            {
                return Err(Error::Invalid(format!(
                    "a domain may have at most {MAX_RECORDS} records"
                )));
            }
            Ok(result)
        };
        match &self.stored {
            Some(stored) if mode != WriteMode::ValidateOnly => {
                Box::pin(self.update_in_store(stored, &ids, mode, edit)).await
            }
            _ => self.update_in_memory(&ids, mode, edit).await,
        }
    }

    async fn update_in_memory<T>(
        &self,
        ids: &[ClientId],
        mode: WriteMode,
        edit: impl Fn(&mut Records) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut progress = self.progress.lock().await;
        let mut records: Vec<_> = ids.iter().map(|&id| (id, self.table.get(id))).collect();
        let result = edit(&mut records)?;
        if mode == WriteMode::ValidateOnly {
            return Ok(result);
        }
        for (id, record) in &records {
            self.put(&mut progress, *id, record.as_ref());
        }
        if !self.has_warned_of_memory.swap(true, Relaxed) {
            tracing::warn!(
                domain = &*self.domain,
                "the memory store forgets clients' records at a restart. To keep them, use Valkey with AOF"
            );
        }
        Ok(result)
    }

    async fn update_in_store<T>(
        &self,
        stored: &StoredRecords,
        ids: &[ClientId],
        mode: WriteMode,
        edit: impl Fn(&mut Records) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _turn = match ids {
            [only] => Some(
                self.write_locks[usize::from(only.0[0]) % WRITE_LOCKS]
                    .lock()
                    .await,
            ),
            _ => None,
        };
        let raw_ids: Vec<_> = ids.iter().map(|id| id.0).collect();
        for _ in 0..MAX_ATTEMPTS {
            let (epoch, old) = stored.read(&raw_ids).await?;
            let mut records = self.decode_for_writing(ids, &epoch, &old).await?;
            let result = edit(&mut records)?;
            let write = |((id, record), old): (&(ClientId, Option<Record>), Bytes)| RecordWrite {
                id: id.0,
                old,
                new: record.as_ref().map(Record::encode).unwrap_or_default(),
            };
            let writes: Vec<_> = records.iter().zip(old).map(write).collect();
            if let Some(written) = stored.write(&writes, mode == WriteMode::EndImport).await? {
                self.apply_own_write(stored, written, &records, mode).await;
                return Ok(result);
            }
        }
        Err(Cause::Rejected
            .because("other writers kept changing these records")
            .into())
    }

    /// A record that the store has lost is taken from this replica, so that a change keeps its other fields.
    async fn decode_for_writing(
        &self,
        ids: &[ClientId],
        epoch: &Bytes,
        stored: &[Bytes],
    ) -> Result<Vec<(ClientId, Option<Record>)>, Error> {
        let progress = self.progress.lock().await;
        let decode = |(&id, bytes): (&ClientId, &Bytes)| {
            if bytes.is_empty() {
                return Ok((
                    id,
                    self.table
                        .get(id)
                        .filter(|_| progress.may_have_lost(id, epoch)),
                ));
            }
            let unreadable = || {
                Cause::Rejected.because(format_args!(
                    "the stored record {id} is not in a form that this release reads"
                ))
            };
            Ok((id, Some(Record::decode(id, bytes).ok_or_else(unreadable)?)))
        };
        ids.iter().zip(stored).map(decode).collect()
    }
}

/// The client's record, which is made if it has none.
fn open<'a>(
    records: &'a mut Records,
    id: ClientId,
    name: &Option<Name>,
    client: &ClientRef,
    settings: &ClientSettings,
    is_restored: bool,
) -> Result<&'a mut Record, Error> {
    let position = records.partition_point(|(other, _)| *other < id);
    let slot = &mut records[position].1;
    let can_be_made = |name: &Name| {
        name.value.is_some() || is_restored || settings.is_secret_key(name.key.as_bytes())
    };
    let mut record = match (slot.take(), name) {
        (Some(record), _) => record,
        (None, Some(name)) if can_be_made(name) => Record {
            id,
            name: name.clone(),
            terms: Arc::default(),
        },
        (None, _) => {
            return Err(client.invalid(
                settings,
                "id",
                "no record has it, so give the key and the value",
            ));
        }
    };
    // The key may have become secret since the record was made.
    if settings.is_secret_key(record.name.key.as_bytes()) {
        record.name.value = None;
    }
    Ok(slot.insert(record))
}

fn check_size(
    record: &Record,
    client: &ClientRef,
    settings: &ClientSettings,
    field: &str,
) -> Result<(), Error> {
    if record.encode().len() > MAX_RECORD_BYTES {
        return Err(client.invalid(
            settings,
            field,
            format_args!("a record may take at most {} KiB", MAX_RECORD_BYTES >> 10),
        ));
    }
    Ok(())
}
