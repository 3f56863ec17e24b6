//! Makes the events of changes, and lists a domain's events.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::Admin;
use crate::clients::{ClientRef, Item, Record};
use crate::events::{Event, KEPT_FOR};
use crate::limiter::{Descriptor, Error};
use crate::rules::{
    ClientId, ClientSettings, Masked, RuleSet, parse_descriptor_bytes, show_descriptor,
};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct EventQuery {
    pub domain: String,
    /// Only the events whose entries include this one are listed.
    pub client: Option<ClientRef>,
    /// The ID of the last event that the caller has, or empty.
    pub after: String,
    /// Zero stands for the default.
    pub page_size: usize,
}

/// A record as an event holds it: its ID, and its stored form in base64.
pub(super) fn stored_record(record: &Record) -> String {
    STANDARD.encode([&record.id.0[..], &Item::from(record.clone()).encode()].concat())
}

/// The record that an event holds under `name`.
pub fn record_in(event: &Event, name: &str, settings: &ClientSettings) -> Option<Record> {
    let bytes = STANDARD.decode(event.details.get(name)?.as_str()?).ok()?;
    let (id, stored) = bytes.split_first_chunk()?;
    let mut record = Item::decode(ClientId(*id), stored)?.record()?;
    record
        .name
        .value
        .take_if(|_| settings.is_secret_key(record.name.key.as_bytes()));
    Some(record)
}

impl Admin<'_> {
    /// A page of events in their order, each with its number, and whether more may follow.
    pub async fn events(&self, query: &EventQuery) -> Result<(Vec<(u64, Event)>, bool), Error> {
        let (limiter, active) = (self.limiter, self.limiter.active()?);
        let settings = active.settings_of(&query.domain)?;
        let mut first = match (&*query.after, Event::number_in(&query.after)) {
            ("", _) => 0,
            (_, Some(number)) => number.saturating_add(1),
            (_, None) => {
                return Err(Error::BadRequest(
                    "`after` is not the `id` of an event".into(),
                ));
            }
        };
        let ids: Option<Vec<_>> = query.client.as_ref().map(|client| {
            let value = client.value.as_deref().unwrap_or_default().as_bytes();
            let ids = [
                client.id,
                ClientId::parse(value),
                Some(settings.id_of((client.key.as_bytes(), value))),
            ];
            ids.into_iter().flatten().map(|id| id.to_string()).collect()
        });
        let page_size = if query.page_size == 0 {
            DEFAULT_PAGE
        } else {
            query.page_size.min(MAX_PAGE)
        };
        limiter.events.write().await?;
        let (span, now) = (
            limiter.events.span(&query.domain).await?,
            limiter.store.now(),
        );
        // The store has lost events, and the numbers have started again.
        if first > span.next {
            first = 0;
        }
        let mut page = Vec::new();
        while first < span.next && page.len() <= page_size {
            let events;
            (events, first) = limiter.events.read(&query.domain, first, span).await?;
            let is_wanted = |event: &Event| {
                event.time + KEPT_FOR > now
                    && ids
                        .as_ref()
                        .is_none_or(|ids| ids.iter().any(|id| event.client_ids.contains(id)))
            };
            page.extend(events.into_iter().filter(|(_, event)| is_wanted(event)));
        }
        let has_more = page.len() > page_size;
        page.truncate(page_size);
        for (_, event) in &mut page {
            mask(event, settings);
        }
        Ok((page, has_more))
    }

    /// Queues the event of a change to this descriptor's client, and logs it.
    pub(super) fn add_event(
        &self,
        rules: &RuleSet,
        domain: &[u8],
        kind: &str,
        descriptor: &Descriptor<'_>,
        details: Value,
    ) {
        let settings = rules.clients_or_secrets(domain);
        let event = Event {
            client: show_descriptor(descriptor.masked(rules, domain).entries()),
            client_ids: descriptor
                .entries()
                .map(|entry| descriptor.id_of(settings, entry).to_string())
                .collect(),
            details: details.as_object().cloned().unwrap_or_default(),
            ..Event::new(kind, self.limiter.store.now())
        };
        self.add(&String::from_utf8_lossy(domain), event, settings);
    }

    /// The same for an event that must not say who the client was.
    pub(super) fn add_event_by_id(&self, domain: &str, kind: &str, id: ClientId) {
        let event = Event {
            client: id.to_string(),
            client_ids: vec![id.to_string()],
            ..Event::new(kind, self.limiter.store.now())
        };
        self.add(domain, event, &ClientSettings::default());
    }

    pub(super) fn add(&self, domain: &str, event: Event, settings: &ClientSettings) {
        if !self.limiter.settings.keeps_ledgers {
            return;
        }
        let state = |name: &str| match record_in(&event, &format!("record_{name}"), settings) {
            Some(record) => record.terms.to_string(),
            None => event
                .details
                .get(name)
                .map_or("nothing".into(), Value::to_string),
        };
        tracing::info!(target: "audit", caller = self.caller, change = event.kind, domain, client = event.client, before = state("before"), after = state("after"), "changed a client");
        self.limiter.events.add(
            domain.into(),
            Event {
                caller: self.caller.into(),
                ..event
            },
        );
    }

    /// The change has been made, so a failure here is no error. The events are then written in the background.
    pub(super) async fn write_events(&self) {
        let _ = self.limiter.events.write().await;
    }
}

/// Replaces the values of keys that have become secret since the event.
pub fn mask(event: &mut Event, settings: &ClientSettings) {
    if settings.secret_keys.is_empty() {
        return;
    }
    let Ok(entries) = parse_descriptor_bytes(&event.client) else {
        return;
    };
    let ids = &event.client_ids;
    let id_of = |(key, _): (&[u8], &[u8])| {
        let position = entries
            .iter()
            .position(|(other, _)| other == key)
            .filter(|_| settings.is_secret_key(key))?;
        ClientId::parse(ids.get(position)?.as_bytes())
    };
    if entries.iter().any(|(key, _)| settings.is_secret_key(key)) {
        event.client = show_descriptor(
            Masked::new(
                entries.iter().map(|(key, value)| (&key[..], &value[..])),
                id_of,
            )
            .entries(),
        );
    }
    for name in ["record_before", "record_after"] {
        if let Some(record) = record_in(event, name, settings) {
            event
                .details
                .insert(name.into(), stored_record(&record).into());
        }
    }
}
