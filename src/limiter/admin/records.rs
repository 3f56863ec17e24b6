//! Reads and changes clients' records, as the rules in force allow.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use smallvec::smallvec;

use super::Admin;
use super::events::stored_record;
use crate::clients::{Change, Changed, ClientRef, Content, Record, WriteMode};
use crate::ledger::WRITE_INTERVAL;
use crate::limiter::call::MaskedIdentity;
use crate::limiter::plan::Purpose;
use crate::limiter::{ActiveRules, Api, Call, Descriptor, Error, Limiter};
use crate::rules::{ClientId, ClientSettings};
use crate::time::Micros;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// Within this long of the store going back in time, every replica has sent its usage again.
const TIME_TO_HEAL: Duration = Duration::from_secs(5);

impl Admin<'_> {
    /// Makes all the changes or none. Returns each client's record as it now is.
    pub async fn set_clients(
        &self,
        domain: &str,
        changes: &[Change],
        mode: WriteMode,
    ) -> Result<Vec<Record>, Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let all = records
            .set(settings, changes, mode, self.limiter.store.now())
            .await?;
        if mode == WriteMode::Write {
            for Changed { before, after } in &all {
                self.note_change(&active, domain, "client.set", before.as_ref(), Some(after));
            }
            self.write_events().await;
        }
        Ok(all.into_iter().map(|changed| changed.after).collect())
    }

    pub async fn client(&self, domain: &str, client: &ClientRef) -> Result<Record, Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let record = records
            .item(records.id_of(settings, client)?)
            .and_then(|item| item.record());
        let record = record.ok_or_else(|| {
            Error::NotFound(format!(
                "the client {} has no record",
                client.shown(settings)
            ))
        })?;
        Ok(as_shown(record, settings, self.limiter.store.now()))
    }

    /// Returns whether there was a record.
    pub async fn delete_client(&self, domain: &str, client: &ClientRef) -> Result<bool, Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let deleted = records
            .delete(records.id_of(settings, client)?, Content::Deleted)
            .await?;
        let deleted = deleted.map(|record| as_shown(record, settings, self.limiter.store.now()));
        self.note_change(&active, domain, "client.delete", deleted.as_ref(), None);
        self.write_events().await;
        Ok(deleted.is_some())
    }

    /// Removes a client's record, credit, ledger rows, refusals and events. Returns its ID.
    pub async fn erase_client(&self, domain: &str, client: &ClientRef) -> Result<ClientId, Error> {
        let (limiter, active) = (self.limiter, self.limiter.active()?);
        let (settings, records) = active.clients_of(domain).await?;
        let id = records.id_of(settings, client)?;
        records.delete(id, Content::Erased).await?;
        // Other replicas may hold usage of the client that they have yet to write.
        limiter.ledgers.catch_up().await?;
        let erased_at = records.item(id).map_or(0, |tombstone| tombstone.changed);
        remove_traces(limiter, domain, |other| (other == id).then_some(erased_at)).await?;
        self.add_event_by_id(domain, "client.erase", id);
        self.write_events().await;
        Ok(id)
    }

    /// A page of records and the token of the next, which is empty after the last. A `page_size` of zero stands for
    /// the default.
    pub async fn list_clients(
        &self,
        domain: &str,
        page_size: usize,
        page_token: &str,
    ) -> Result<(Vec<Record>, String), Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let after = ClientId::parse(page_token.as_bytes());
        if after.is_none() && !page_token.is_empty() {
            return Err(Error::BadRequest(
                "`page_token` is not one that an answer gave".into(),
            ));
        }
        let (page, has_more) = records.list(
            after,
            if page_size == 0 {
                DEFAULT_PAGE
            } else {
                page_size.min(MAX_PAGE)
            },
        );
        let next = page
            .last()
            .filter(|_| has_more)
            .map(|record| record.id.to_string());
        let now = self.limiter.store.now();
        Ok((
            page.into_iter()
                .map(|record| as_shown(record, settings, now))
                .collect(),
            next.unwrap_or_default(),
        ))
    }

    /// Makes the event for a change to a record, and brings the sizes in the client's ledger rows up to date.
    fn note_change(
        &self,
        active: &ActiveRules,
        domain: &str,
        kind: &str,
        before: Option<&Record>,
        after: Option<&Record>,
    ) {
        let Some(record) = after.or(before).filter(|_| before != after) else {
            return;
        };
        let id = record.id.to_string();
        let descriptor = Descriptor {
            masked_identity: record
                .name
                .value
                .is_none()
                .then_some(MaskedIdentity::NOTHING),
            ..Descriptor::new(
                [(&record.name.key, record.name.value.as_ref().unwrap_or(&id))],
                0,
            )
        };
        let details = json!({"record_before": before.map(stored_record), "record_after": after.map(stored_record)});
        self.add_event(&active.rules, domain.as_bytes(), kind, &descriptor, details);
        self.note_terms(domain, descriptor);
    }

    /// Tells the ledgers of this descriptor that its size or its plan may have changed.
    pub(super) fn note_terms<'a>(&self, domain: &'a str, descriptor: Descriptor<'a>) {
        let limiter = self.limiter;
        let call = Call {
            api: Api::Direct,
            domain: domain.as_bytes(),
            descriptors: smallvec![descriptor],
        };
        let limits = limiter
            .plan(&call, Purpose::Usage)
            .map(|plan| plan.limits)
            .unwrap_or_default();
        for account in limits
            .iter()
            .filter_map(|limit| limit.account.as_ref())
            .filter(|_| limiter.settings.keeps_ledgers)
        {
            limiter.ledgers.note_terms(account, limiter.store.now());
        }
    }
}

/// Removes what is kept of each client up to the time that `erased_at` gives for it.
async fn remove_traces(
    limiter: &Limiter,
    domain: &str,
    erased_at: impl Fn(ClientId) -> Option<Micros> + Copy,
) -> Result<(), Error> {
    limiter.ledgers.erase(domain, erased_at).await?;
    limiter.events.write().await?;
    limiter
        .events
        .remove(domain, |event| {
            let mut ids = event
                .client_ids
                .iter()
                .filter_map(|id| ClientId::parse(id.as_bytes()));
            event.kind != "client.erase"
                && ids.any(|id| erased_at(id).is_some_and(|time| event.time <= time))
        })
        .await?;
    if let Some(history) = &limiter.observers.history {
        history
            .erase(&limiter.store, domain, |id| erased_at(id).is_some())
            .await?;
    }
    limiter.observers.forget_values();
    Ok(limiter.store.tables.scrub().await?)
}

/// An older snapshot, or usage that replicas send again, can bring back what was erased. This erases it once more.
pub fn keep_erased(limiter: &Arc<Limiter>) {
    let weak = Arc::downgrade(limiter);
    limiter.store.tasks.keep_running(async move {
        let (mut done_for, mut known_erasures) = (0, 0);
        loop {
            tokio::time::sleep(WRITE_INTERVAL).await;
            let Some(limiter) = weak.upgrade() else {
                return;
            };
            // Another replica may have erased a client whose value is in this one's samples.
            let erasures = limiter
                .clients
                .all()
                .iter()
                .map(|records| records.erasures())
                .sum();
            if std::mem::replace(&mut known_erasures, erasures) != erasures {
                limiter.observers.forget_values();
            }
            let went_back_at = limiter.ledgers.went_back_at();
            if went_back_at > done_for
                && limiter.store.now() > went_back_at + TIME_TO_HEAL.as_micros() as Micros
            {
                let mut is_done = true;
                for records in limiter.clients.all() {
                    let erased = records.erased();
                    is_done &= erased.is_empty()
                        || remove_traces(&limiter, records.domain(), |id| erased.get(&id).copied())
                            .await
                            .is_ok();
                }
                if is_done {
                    done_for = went_back_at;
                }
            }
        }
    });
}

/// The record without what has expired, and without a value whose key has become secret since it was written.
fn as_shown(mut record: Record, settings: &ClientSettings, now: Micros) -> Record {
    if record.terms.plan_alone().is_none() {
        Arc::make_mut(&mut record.terms).remove_expired(now);
    }
    if settings.is_secret_key(record.name.key.as_bytes()) {
        record.name.value = None;
    }
    record
}
