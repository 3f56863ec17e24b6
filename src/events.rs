//! Events: what was changed by hand, and the thresholds that clients have crossed.
//!
//! Each domain has a table with its events under consecutive numbers. An event waits on its replica until the store
//! has it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::store::{Cause, Failure, Field, Store, signals};
use crate::telemetry::{Metrics, Throttle};
use crate::time::{Micros, SECOND};

pub const KEPT_FOR: Micros = 30 * 86_400 * SECOND;
/// A domain keeps this many events. Beyond that, the oldest go.
pub const MAX_EVENTS: u64 = 100_000;
/// A signal's topic is this, followed by the domain.
pub const TOPIC: &str = "events ";
/// A replica holds this many events while the store is away.
const MAX_WAITING: usize = 20_000;
const EVENTS_PER_STEP: u64 = 500;
const TRIM_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_ATTEMPTS: usize = 20;
/// The field that has the [`Span`].
const SPAN: &str = "span";

/// Its JSON is the stored form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Events with the same key are the same event, and only the first is kept.
    pub key: String,
    pub time: Micros,
    /// Such as `client.set` or `quota.threshold`.
    pub kind: String,
    /// The entries as `key=value`. A secret value is shown as its ID.
    pub client: String,
    /// The ID of each entry, by which a client's events are found.
    pub client_ids: Vec<String>,
    pub caller: String,
    /// What else the kind of event says, such as `before` and `after`.
    pub details: Map<String, Value>,
    /// It came from a backup, so it is no news.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restored: bool,
}

/// The numbers that a domain's events have: from `first`, and below `next`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    pub first: u64,
    pub next: u64,
}

pub struct Events {
    store: Store,
    metrics: Arc<Metrics>,
    waiting: Mutex<VecDeque<(Arc<str>, Event)>>,
    /// Whoever holds this is writing, so that events keep their order.
    turn: tokio::sync::Mutex<()>,
    warnings: Throttle,
}

impl Event {
    /// An event that is unlike any other.
    pub fn new(kind: &str, time: Micros) -> Self {
        Self {
            key: format!("{:016x}", fastrand::u64(..)),
            time,
            kind: kind.into(),
            ..Self::default()
        }
    }

    /// The ID that users see. It starts with the event's number, and is unique even if the store has lost events.
    pub fn id(&self, number: u64) -> String {
        format!("{number}-{}", self.key)
    }

    /// The number in an ID.
    pub fn number_in(id: &str) -> Option<u64> {
        id.split('-').next()?.parse().ok()
    }
}

pub fn table_of(domain: &str) -> String {
    format!("events {domain}")
}

fn field_of(number: u64) -> Bytes {
    format!("e{number}").into()
}

fn field_of_key(event: &Event) -> Bytes {
    format!("k{}", event.key).into()
}

fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value)
        .expect("an event has only texts and numbers")
        .into()
}

impl Events {
    pub fn new(store: Store, metrics: Arc<Metrics>) -> Self {
        Self {
            store,
            metrics,
            waiting: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            warnings: Throttle::new(Duration::from_secs(60)),
        }
    }

    /// Queues an event for the next [`Events::write`].
    pub fn add(&self, domain: Arc<str>, event: Event) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_WAITING {
            return waiting.push_back((domain, event));
        }
        self.metrics.events_dropped.inc();
        if let Some(more) = self.warnings.admit() {
            tracing::error!(
                more,
                "dropped an event, because too many are waiting for the store"
            );
        }
    }

    /// Writes the events that are waiting.
    pub async fn write(&self) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        loop {
            let (domain, events) = {
                let waiting = self.waiting.lock();
                let Some((domain, _)) = waiting.front() else {
                    return Ok(());
                };
                let same = waiting
                    .iter()
                    .take(EVENTS_PER_STEP as usize)
                    .take_while(|(other, _)| other == domain);
                (
                    domain.clone(),
                    same.map(|(_, event)| event.clone()).collect::<Vec<_>>(),
                )
            };
            let added = self.append(&domain, &events).await?;
            self.waiting.lock().drain(..events.len());
            for event in added.into_iter().filter(|event| event.kind == THRESHOLD) {
                self.report_threshold(&domain, event);
            }
        }
    }

    /// Adds those of the events that the domain does not have yet, and returns them.
    pub async fn append<'a>(
        &self,
        domain: &str,
        events: &'a [Event],
    ) -> Result<Vec<&'a Event>, Failure> {
        let table = table_of(domain);
        for _ in 0..MAX_ATTEMPTS {
            let fields = events
                .iter()
                .map(field_of_key)
                .chain([SPAN.into()])
                .collect();
            let mut known = self.store.tables.get(&table, fields).await?;
            let stored_span = known.pop().unwrap_or_default();
            let mut span: Span = serde_json::from_slice(&stored_span).unwrap_or_default();
            let (mut added, mut changes) = (Vec::new(), BTreeMap::new());
            for (event, _) in events
                .iter()
                .zip(known)
                .filter(|(_, known)| known.is_empty())
            {
                if changes.insert(field_of_key(event), "1".into()).is_none() {
                    changes.insert(field_of(span.next), json(event));
                    span.next += 1;
                    added.push(event);
                }
            }
            changes.insert(SPAN.into(), json(&span));
            if self
                .store
                .tables
                .write(
                    &table,
                    vec![(SPAN.into(), stored_span)],
                    changes.into_iter().collect(),
                )
                .await?
            {
                if span.next - span.first > MAX_EVENTS {
                    self.trim(domain).await?;
                }
                signals::send(&self.store, &format!("{TOPIC}{domain}")).await?;
                return Ok(added);
            }
        }
        Err(Cause::Overloaded.because("other replicas kept adding events"))
    }

    pub async fn span(&self, domain: &str) -> Result<Span, Failure> {
        let stored = self.store.tables.get_one(&table_of(domain), SPAN).await?;
        Ok(serde_json::from_slice(&stored).unwrap_or_default())
    }

    /// The events among a few hundred numbers from `first` on, and the number after those.
    pub async fn read(
        &self,
        domain: &str,
        first: u64,
        span: Span,
    ) -> Result<(Vec<(u64, Event)>, u64), Failure> {
        let numbers = first.max(span.first)
            ..span
                .next
                .min(first.max(span.first).saturating_add(EVENTS_PER_STEP));
        if numbers.is_empty() {
            return Ok((Vec::new(), span.next));
        }
        let stored = self
            .store
            .tables
            .get(&table_of(domain), numbers.clone().map(field_of).collect())
            .await?;
        let decode =
            |(number, stored): (u64, Bytes)| Some((number, serde_json::from_slice(&stored).ok()?));
        Ok((
            numbers.clone().zip(stored).filter_map(decode).collect(),
            numbers.end,
        ))
    }

    /// Trims the events of every domain once an hour, until nobody else has them.
    pub fn keep_trimmed(self: &Arc<Self>) {
        let events = Arc::downgrade(self);
        self.store.tasks.keep_running(async move {
            while let ((), Some(events)) =
                (tokio::time::sleep(TRIM_INTERVAL).await, events.upgrade())
            {
                // What fails now is tried again next time.
                for domain in events.domains().await.unwrap_or_default() {
                    let _ = events.trim(&domain).await;
                }
            }
        });
    }

    /// The domains that have had events.
    pub async fn domains(&self) -> Result<Vec<String>, Failure> {
        signals::Watcher::default().news(&self.store, TOPIC).await
    }

    /// Removes the events that are too old, or too many.
    pub async fn trim(&self, domain: &str) -> Result<(), Failure> {
        loop {
            let span = self.span(domain).await?;
            let (events, end) = self.read(domain, 0, span).await?;
            let is_kept = |(number, event): &&(u64, Event)| {
                number + MAX_EVENTS >= span.next && event.time + KEPT_FOR > self.store.now()
            };
            let first = events
                .iter()
                .find(is_kept)
                .map_or(end, |(number, _)| *number);
            if first <= span.first {
                return Ok(());
            }
            let mut changes = removal(events.iter().filter(|(number, _)| *number < first));
            changes.push((SPAN.into(), json(&Span { first, ..span })));
            self.store
                .tables
                .write(&table_of(domain), vec![(SPAN.into(), json(&span))], changes)
                .await?;
        }
    }

    /// Removes each of the domain's events that `is_unwanted`.
    pub async fn remove(
        &self,
        domain: &str,
        is_unwanted: impl Fn(&Event) -> bool,
    ) -> Result<(), Failure> {
        let (span, mut first) = (self.span(domain).await?, 0);
        while first < span.next {
            let events;
            (events, first) = self.read(domain, first, span).await?;
            let changes = removal(events.iter().filter(|(_, event)| is_unwanted(event)));
            if !changes.is_empty() {
                self.store
                    .tables
                    .write(&table_of(domain), Vec::new(), changes)
                    .await?;
            }
        }
        Ok(())
    }

    /// The replica that stores a threshold's event logs it, so the fleet does that once.
    fn report_threshold(&self, domain: &str, event: &Event) {
        let number = |name: &str| event.details.get(name).and_then(Value::as_u64).unwrap_or(0);
        let limit = event
            .details
            .get("limit")
            .and_then(Value::as_str)
            .unwrap_or_default();
        let labels = [domain, limit, &number("percent").to_string()];
        self.metrics
            .ledger_thresholds
            .with_label_values(&labels)
            .inc();
        tracing::warn!(
            domain,
            limit,
            client = event.client_ids.join(","),
            percent = number("percent"),
            used = number("used"),
            size = number("size"),
            "a client has reached a percentage of its quota"
        );
    }
}

/// The kind of event for a `log_at` percentage.
pub const THRESHOLD: &str = "quota.threshold";

fn removal<'a>(events: impl Iterator<Item = &'a (u64, Event)>) -> Vec<Field> {
    let fields = events.flat_map(|(number, event)| [field_of(*number), field_of_key(event)]);
    fields.map(|field| (field, Bytes::new())).collect()
}
