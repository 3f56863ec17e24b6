//! Changes records. A write is made only if nobody has changed its records since they were read, so that two writers
//! never undo each other.

use std::sync::Arc;

use bytes::Bytes;

use super::following::TOPIC;
use super::item::{Content, Item, TopUp};
use super::record::{Grant, Name, Record};
use super::{Change, ClientRef, DomainRecords, Error, WRITE_LOCKS};
use crate::bounds::MAX_CHANGES;
use crate::rules::{ClientId, ClientSettings};
use crate::store::records::{RecordWrite, Written};
use crate::store::{Cause, signals};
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
}

/// A client's record before and after a change.
#[derive(Clone, Debug)]
pub struct Changed {
    pub before: Option<Record>,
    pub after: Record,
}

/// What a write is about, in the order of the IDs. `None` stands for nothing being stored.
type Contents = [(ClientId, Option<Content>)];

impl DomainRecords {
    /// Makes all the changes or none.
    pub async fn set(
        &self,
        settings: &ClientSettings,
        changes: &[Change],
        mode: WriteMode,
        now: Micros,
    ) -> Result<Vec<Changed>, Error> {
        if changes.len() > MAX_CHANGES {
            return Err(Error::Invalid(format!(
                "one request may set at most {MAX_CHANGES} clients"
            )));
        }
        let mut resolved = Vec::with_capacity(changes.len());
        for change in changes {
            let (id, name) = change.client.resolve(settings, &self.table)?;
            change.check(settings, self.table.terms(id).as_deref(), now)?;
            resolved.push((change, id, name));
        }
        let ids = resolved.iter().map(|(_, id, _)| *id).collect();
        let edit = |contents: &mut Contents| {
            let apply = |(change, id, name): &(&Change, ClientId, Option<Name>)| {
                let name = name.as_ref().filter(|name| {
                    name.value.is_some()
                        || change.restores.is_some()
                        || settings.is_secret_key(name.key.as_bytes())
                });
                edit_record(contents, *id, name, &change.client, settings, |record| {
                    change.apply(record, now);
                    Ok("sizes")
                })
            };
            resolved.iter().map(apply).collect()
        };
        self.update(ids, mode, edit).await
    }

    /// Leaves a tombstone in the place of a client's record, and returns the record if there was one. An erase also
    /// removes the client's credit.
    pub async fn delete(&self, id: ClientId, tombstone: Content) -> Result<Option<Record>, Error> {
        if tombstone == Content::Erased {
            let is_own = |item: &Item| matches!(&item.content, Content::TopUp(top_up) if top_up.entry_ids.contains(&id.0.to_vec()));
            for top_ups in self.table.others(is_own).chunks(MAX_CHANGES) {
                let deleted = top_ups
                    .iter()
                    .map(|item| Item::new(item.id, Content::Deleted));
                self.replace(deleted.collect(), None).await?;
            }
        }
        let edit = |contents: &mut Contents| {
            let record = contents[0]
                .1
                .clone()
                .and_then(|content| Item::new(id, content).record());
            if record.is_some() || tombstone == Content::Erased {
                contents[0].1 = Some(tombstone.clone());
            }
            Ok(record)
        };
        self.update_as_of(vec![id], WriteMode::Write, Renewal::Always(0), edit)
            .await
    }

    /// Changes a client's grants, and returns its record.
    pub async fn edit_grants(
        &self,
        settings: &ClientSettings,
        client: &ClientRef,
        now: Micros,
        edit: impl Fn(&mut Vec<Grant>) -> Result<(), Error>,
    ) -> Result<Changed, Error> {
        let (id, name) = client.resolve(settings, &self.table)?;
        let edit = |contents: &mut Contents| {
            edit_record(contents, id, name.as_ref(), client, settings, |record| {
                let terms = Arc::make_mut(&mut record.terms);
                terms.remove_expired(now);
                edit(&mut terms.grants).map(|()| "grants")
            })
        };
        self.update(vec![id], WriteMode::Write, edit).await
    }

    /// Stores a top-up under `id`, unless that has one. It then returns that one.
    pub async fn top_up(&self, id: ClientId, new: TopUp) -> Result<Option<TopUp>, Error> {
        let edit = |contents: &mut Contents| {
            if let Some(Content::TopUp(known)) = &contents[0].1 {
                return Ok(Some(TopUp::clone(known)));
            }
            contents[0].1 = Some(Content::TopUp(Box::new(new.clone())));
            Ok(None)
        };
        self.update(vec![id], WriteMode::Write, edit).await
    }

    /// Stores these contents whatever was there. After a restore at `restored_at`, no earlier grant comes back.
    pub async fn replace(
        &self,
        mut items: Vec<Item>,
        restored_at: Option<Micros>,
    ) -> Result<(), Error> {
        items.sort_by_key(|item| item.id);
        items.dedup_by_key(|item| item.id);
        let edit = |contents: &mut Contents| {
            for ((_, content), item) in contents.iter_mut().zip(&items) {
                *content = Some(item.content.clone());
            }
            Ok(())
        };
        self.update_as_of(
            items.iter().map(|item| item.id).collect(),
            WriteMode::Write,
            Renewal::Always(restored_at.unwrap_or(0)),
            edit,
        )
        .await
    }

    async fn update<T>(
        &self,
        ids: Vec<ClientId>,
        mode: WriteMode,
        edit: impl Fn(&mut Contents) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.update_as_of(ids, mode, Renewal::IfChanged, edit).await
    }

    /// `edit` is called again whenever another writer came first.
    async fn update_as_of<T>(
        &self,
        mut ids: Vec<ClientId>,
        mode: WriteMode,
        renewal: Renewal,
        edit: impl Fn(&mut Contents) -> Result<T, Error>,
    ) -> Result<T, Error> {
        ids.sort_unstable();
        ids.dedup();
        if mode == WriteMode::ValidateOnly {
            let held = ids
                .iter()
                .map(|&id| (id, self.table.item(id).map(|item| item.content)));
            return edit(&mut held.collect::<Vec<_>>());
        }
        let _turn = match ids[..] {
            [only] => Some(
                self.write_locks[usize::from(only.0[0]) % WRITE_LOCKS]
                    .lock()
                    .await,
            ),
            _ => None,
        };
        let raw_ids: Vec<_> = ids.iter().map(|id| id.0).collect();
        for _ in 0..MAX_ATTEMPTS {
            let stored = self.store.records.read(&self.domain, &raw_ids).await?;
            let current = ids
                .iter()
                .zip(&stored)
                .map(|(&id, stored)| self.current(id, stored))
                .collect::<Result<Vec<_>, _>>()?;
            let mut contents: Vec<_> = ids
                .iter()
                .zip(&current)
                .map(|(&id, item)| (id, item.clone().map(|item| item.content)))
                .collect();
            let result = edit(&mut contents)?;
            let items = self.edited(contents, current, renewal)?;
            let write = |(item, old): (&Option<Item>, Bytes)| {
                let item = item.as_ref()?;
                Some(RecordWrite {
                    id: item.id.0,
                    new: item.encode(),
                    old,
                })
                .filter(|write| write.new != write.old)
            };
            let writes: Vec<_> = items.iter().zip(stored).filter_map(write).collect();
            let mut written = None;
            if !writes.is_empty() {
                written = self.store.records.write(&self.domain, &writes).await?;
                if written.is_none() {
                    continue;
                }
            }
            self.put_into_force(items.into_iter().flatten(), written)
                .await;
            return Ok(result);
        }
        Err(Cause::Rejected
            .because("other writers kept changing these records")
            .into())
    }

    /// What the store has, joined with what this replica holds, so that a change keeps what the store has lost.
    fn current(&self, id: ClientId, stored: &Bytes) -> Result<Option<Item>, Error> {
        let held = self.table.item(id);
        if stored.is_empty() {
            return Ok(held);
        }
        let unreadable = || {
            Cause::Rejected.because(format_args!(
                "the stored record {id} is not in a form that this release reads"
            ))
        };
        let stored = Item::decode(id, stored).ok_or_else(unreadable)?;
        Ok(Some(match held {
            Some(held) if stored.changed > 0 => stored.merge(held, self.store.now()),
            _ => stored,
        }))
    }

    /// The items that hold the edited contents. One that has changed gets a later time than it had, whatever this clock says.
    fn edited(
        &self,
        contents: Vec<(ClientId, Option<Content>)>,
        current: Vec<Option<Item>>,
        renewal: Renewal,
    ) -> Result<Vec<Option<Item>>, Error> {
        let is_record = |content: Option<&Content>| matches!(content, Some(Content::Client(..)));
        let (mut items, mut new_records) = (Vec::new(), 0);
        for ((id, content), old) in contents.into_iter().zip(current) {
            let old_content = old.as_ref().map(|old| &old.content);
            new_records += usize::from(is_record(content.as_ref()) && !is_record(old_content));
            let Some(content) = content
                .filter(|content| renewal != Renewal::IfChanged || Some(content) != old_content)
            else {
                items.push(old);
                continue;
            };
            let changed = self
                .store
                .now()
                .max(old.as_ref().map_or(0, |old| old.changed + 1));
            let mut renewed = old.map_or(0, |old| {
                if old.is_tombstone() {
                    old.changed
                } else {
                    old.renewed
                }
            });
            if let Renewal::Always(at) = renewal {
                renewed = renewed.max(at);
            }
            items.push(Some(Item {
                id,
                changed,
                renewed,
                content,
            }));
        }
        if new_records > 0 && self.len() + new_records > MAX_RECORDS {
            return Err(Error::Invalid(format!(
                "a domain may have at most {MAX_RECORDS} records"
            )));
        }
        Ok(items)
    }

    /// Brings items that the store has into force here, and tells the other replicas if they were just `written`.
    async fn put_into_force(&self, items: impl Iterator<Item = Item>, written: Option<Written>) {
        let mut position = self.position.lock().await;
        for item in items {
            if self
                .table
                .item(item.id)
                .is_none_or(|held| held.changed <= item.changed)
            {
                self.table.insert(&item);
            }
        }
        if let Some(written) = written {
            // The first write of all makes the epoch.
            let is_first =
                position.epoch.is_empty() && written.before.write == 0 && self.is_loaded();
            if *position == written.before || is_first {
                *position = written.after;
            }
            drop(position);
            self.announce().await;
        }
    }

    /// If the signal is lost, the other replicas find the change when they next look at this domain.
    pub(super) async fn announce(&self) {
        if self.store.is_shared() {
            let _ = signals::send(&self.store, &format!("{TOPIC}{}", self.domain)).await;
        }
    }
}

/// Which items of a write get a new time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Renewal {
    IfChanged,
    /// All of them. No grant from before this time belongs to them.
    Always(Micros),
}

/// Edits a client's record, which is made under `name` if it has none. `edit` returns the field that it enlarged.
fn edit_record(
    contents: &mut Contents,
    id: ClientId,
    name: Option<&Name>,
    client: &ClientRef,
    settings: &ClientSettings,
    edit: impl FnOnce(&mut Record) -> Result<&'static str, Error>,
) -> Result<Changed, Error> {
    let position = contents.partition_point(|(other, _)| *other < id);
    let content = &mut contents[position].1;
    let mut before = content
        .take()
        .and_then(|content| Item::new(id, content).record());
    // The key may have become secret since the record was made.
    if let Some(before) = &mut before
        && settings.is_secret_key(before.name.key.as_bytes())
    {
        before.name.value = None;
    }
    let new = || {
        Some(Record {
            id,
            name: name?.clone(),
            terms: Arc::default(),
        })
    };
    let mut after = before.clone().or_else(new).ok_or_else(|| {
        client.invalid(
            settings,
            "id",
            "no record has it, so give the key and the value",
        )
    })?;
    let field = edit(&mut after)?;
    let item = Item::from(after.clone());
    if item.encode().len() > MAX_RECORD_BYTES {
        return Err(client.invalid(
            settings,
            field,
            format_args!("a record may take at most {} KiB", MAX_RECORD_BYTES >> 10),
        ));
    }
    *content = Some(item.content);
    Ok(Changed { before, after })
}
