//! Makes the records and the ledgers of a backup the ones in force. Each step can be repeated.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;

use super::{Admin, BACKUP_VERSION, BackupEntry};
use crate::bounds::MAX_CHANGES;
use crate::clients::{Content, Item};
use crate::events::Event;
use crate::ledger::Book;
use crate::limiter::Error;
use crate::rules::{ClientId, Ledger};
use crate::store::billing::{Row, RowId};
use crate::time::Micros;

impl Admin<'_> {
    /// Starts a restore of the backup that has this first entry. Returns its generation, which is the time.
    pub async fn start_restore(&self, first: &BackupEntry) -> Result<Micros, Error> {
        let active = self.limiter.active()?;
        for domain in domains_of(first)? {
            active
                .clients_of(domain)
                .await
                .map_err(|error| match error {
                    Error::BadRequest(_) => Error::BadRequest(format!(
                        "the backup has the records of the domain {domain:?}, so the server needs its rules, with `client_keys`"
                    )),
                    other => other,
                })?;
        }
        Ok(self.limiter.ledgers.start_generation().await?)
    }

    pub async fn restore(&self, generation: Micros, entries: &[BackupEntry]) -> Result<(), Error> {
        let (limiter, active) = (self.limiter, self.limiter.active()?);
        for run in entries.chunk_by(go_together) {
            match &run[0] {
                BackupEntry::HeadgateBackup { .. } => return Err(damaged()),
                BackupEntry::Record { domain, .. } => {
                    let items = run
                        .iter()
                        .map(item_in)
                        .collect::<Option<_>>()
                        .ok_or_else(damaged)?;
                    active
                        .clients_of(domain)
                        .await?
                        .1
                        .replace(items, Some(generation))
                        .await?;
                }
                BackupEntry::Ledger { stored, gaps, time } => {
                    let book = decode(stored)
                        .and_then(|stored| Book::from_stored(&stored))
                        .ok_or_else(damaged)?;
                    limiter.ledgers.restore_book(book, gaps, *time).await?;
                }
                BackupEntry::Row { domain, limit, .. } => {
                    let book = Book::read(&limiter.store, Ledger::id_of(domain, limit))
                        .await?
                        .ok_or_else(damaged)?;
                    limiter
                        .ledgers
                        .restore_rows(
                            &book,
                            run.iter()
                                .map(row_in)
                                .collect::<Option<_>>()
                                .ok_or_else(damaged)?,
                        )
                        .await?;
                }
                BackupEntry::Event { domain, .. } => {
                    limiter
                        .events
                        .append(domain, &run.iter().filter_map(event_in).collect::<Vec<_>>())
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Deletes the records that the backup's domains had before the restore, and that it lacks.
    pub async fn finish_restore(
        &self,
        generation: Micros,
        first: &BackupEntry,
    ) -> Result<(), Error> {
        let active = self.limiter.active()?;
        for domain in domains_of(first)? {
            let (_, records) = active.clients_of(domain).await?;
            records.catch_up().await?;
            let is_earlier =
                |item: &Item| !item.is_tombstone() && item.changed.max(item.renewed) < generation;
            let earlier: Vec<_> = records
                .items_after(None)
                .filter(is_earlier)
                .map(|item| item.id)
                .collect();
            for ids in earlier.chunks(MAX_CHANGES) {
                records
                    .replace(
                        ids.iter()
                            .map(|&id| Item::new(id, Content::Deleted))
                            .collect(),
                        None,
                    )
                    .await?;
            }
            self.add(
                domain,
                Event::new("backup.restore", generation),
                active.settings_of(domain)?,
            );
        }
        self.write_events().await;
        // A data file must have the counters before the restore is acknowledged.
        self.limiter.store.counters.flush().await;
        self.limiter.ledgers.finish_generation().await?;
        Ok(())
    }
}

fn domains_of(first: &BackupEntry) -> Result<&[String], Error> {
    match first {
        BackupEntry::HeadgateBackup {
            version: BACKUP_VERSION,
            domains,
            ..
        } => Ok(domains),
        BackupEntry::HeadgateBackup { version, .. } => Err(Error::BadRequest(format!(
            "the backup has format {version}, and this server reads format {BACKUP_VERSION}"
        ))),
        _ => Err(damaged()),
    }
}

/// Whether one write can take both.
fn go_together(one: &BackupEntry, other: &BackupEntry) -> bool {
    use BackupEntry::{Event, Record, Row};
    match (one, other) {
        (Record { domain, .. }, Record { domain: other, .. })
        | (Event { domain, .. }, Event { domain: other, .. }) => domain == other,
        (
            Row { domain, limit, .. },
            Row {
                domain: other_domain,
                limit: other_limit,
                ..
            },
        ) => (domain, limit) == (other_domain, other_limit),
        _ => false,
    }
}

fn item_in(entry: &BackupEntry) -> Option<Item> {
    let BackupEntry::Record { id, stored, .. } = entry else {
        return None;
    };
    Item::decode(ClientId::parse(id.as_bytes())?, &decode(stored)?)
}

fn row_in(entry: &BackupEntry) -> Option<(RowId, Row)> {
    let BackupEntry::Row { stored, .. } = entry else {
        return None;
    };
    let stored = decode(stored)?;
    Some((
        *stored.first_chunk()?,
        Row::decode(stored.slice(size_of::<RowId>()..))?,
    ))
}

fn event_in(entry: &BackupEntry) -> Option<Event> {
    let BackupEntry::Event { event, .. } = entry else {
        return None;
    };
    Some(Event {
        is_restored: true,
        ..event.clone()
    })
}

fn decode(text: &str) -> Option<Bytes> {
    STANDARD.decode(text).ok().map(Bytes::from)
}

fn damaged() -> Error {
    Error::BadRequest("`entries`: these are not the entries of a backup, in their order".into())
}
