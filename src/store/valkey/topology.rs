//! Tracks which primary serves each slot, and refreshes that in the background.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Context;
use super::address::{Endpoint, Layout};
use super::breaker::State;
use super::connection::Dialer;
use super::discovery::{Discovery, Ranges, SLOTS, all_slots, slots_of};
use super::job::Job;
use super::primary::Primary;
use super::sentinel::{Promotion, SentinelEvents};
use crate::store::{Cause, Failure, PrimaryHealth};
use crate::telemetry::Throttle;

const REFRESH_WHEN_UP: Duration = Duration::from_secs(1);
const REFRESH_WHEN_DOWN: Duration = Duration::from_millis(200);
/// However many calls are redirected, there is this long between two refreshes.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(20);
/// A redirect can name a node that the Cluster does not list yet, because it is importing its first slot.
/// Connections to such a node are kept for this long.
const KEEP_UNLISTED: Duration = Duration::from_secs(30);
/// For this long after a promotion, a sentinel that still names the old primary is taken to be behind.
const TRUST_PROMOTION: Duration = Duration::from_secs(10);
const NO_OWNER: u16 = u16::MAX;

pub struct Topology {
    context: Arc<Context>,
    table: ArcSwap<SlotTable>,
    unlisted: Mutex<HashMap<Endpoint, (Arc<Primary>, Instant)>>,
    /// The last promotion that was seen, and when. Its lock also puts changes of the table in order.
    promotion: Mutex<Option<(Promotion, Instant)>>,
    first_attempt_ended: watch::Sender<bool>,
}

struct SlotTable {
    ranges: Ranges,
    primaries: Vec<Arc<Primary>>,
    /// For each slot, a position in `primaries` or `NO_OWNER`.
    owners: Vec<u16>,
    /// Why a slot has no owner.
    no_owner: Failure,
}

/// The primaries, grouped by whether they answer.
#[derive(Default)]
struct Survey {
    answering: Vec<Endpoint>,
    down: Vec<Endpoint>,
    /// The first reason that one of them cannot count.
    failure: Option<Failure>,
}

impl Topology {
    pub fn start(context: Arc<Context>, discovery: Discovery) -> Arc<Self> {
        let topology = Arc::new(Self {
            context: context.clone(),
            table: ArcSwap::from_pointee(SlotTable::empty(Cause::Down.because("still connecting"))),
            unlisted: Mutex::default(),
            promotion: Mutex::default(),
            first_attempt_ended: watch::Sender::new(false),
        });
        tokio::spawn(follow(Arc::downgrade(&topology), context, discovery));
        topology
    }

    /// Queues a job for the primary that serves `slot`.
    pub fn submit(&self, slot: u16, job: Job) -> Result<(), Failure> {
        let table = self.table.load();
        match table
            .primaries
            .get(usize::from(table.owners[usize::from(slot)]))
        {
            Some(primary) => primary.submit(job),
            None => Err(table.no_owner.clone()),
        }
    }

    /// The address of the primary that serves `slot`, unless it is known to be down.
    pub fn endpoint_of(&self, slot: u16) -> Result<Endpoint, Failure> {
        let table = self.table.load();
        let owner = usize::from(table.owners[usize::from(slot)]);
        let primary = table
            .primaries
            .get(owner)
            .ok_or_else(|| table.no_owner.clone())?;
        match primary.state() {
            State::Down(failure) => Err(failure),
            _ => Ok(primary.endpoint.clone()),
        }
    }

    /// A number that is the same for all the slots of one primary.
    pub fn owner_index(&self, slot: u16) -> u16 {
        self.table.load().owners[usize::from(slot)]
    }

    /// The primary that a redirect names.
    pub fn primary_at(&self, endpoint: &Endpoint) -> Arc<Primary> {
        if let Some(listed) = self.table.load().find(endpoint) {
            return listed.clone();
        }
        let mut unlisted = self.unlisted.lock();
        let (primary, _) = unlisted.entry(endpoint.clone()).or_insert_with(|| {
            let primary = Primary::connect(endpoint.clone(), Vec::new(), &self.context);
            (Arc::new(primary), Instant::now())
        });
        primary.clone()
    }

    pub fn refresh(&self) {
        self.context.refresh_topology.notify_one();
    }

    /// Moves every call to a promoted replica, before the sentinels name it.
    fn promote(&self, promotion: Promotion) {
        let ranges = all_slots(promotion.new.clone());
        *self.promotion.lock() = Some((promotion, Instant::now()));
        self.install(ranges, &[]);
    }

    pub async fn first_attempt(&self) {
        let _ = self
            .first_attempt_ended
            .subscribe()
            .wait_for(|ended| *ended)
            .await;
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.table
            .load()
            .primaries
            .iter()
            .map(|primary| primary.endpoint.clone())
            .collect()
    }

    /// The state of each primary, or why none is known.
    pub fn health(&self) -> Result<Vec<PrimaryHealth>, Failure> {
        let table = self.table.load();
        if table.primaries.is_empty() {
            return Err(table.no_owner.clone());
        }
        let health = |primary: &Arc<Primary>| {
            let state = primary.state();
            let error = match &state {
                State::Up | State::Connecting => None,
                State::Failing(failure) | State::Down(failure) => Some(failure.to_string()),
            };
            PrimaryHealth {
                address: primary.endpoint.to_string(),
                up: state == State::Up,
                error,
            }
        };
        Ok(table.primaries.iter().map(health).collect())
    }

    /// Puts `ranges` into force, unless they would undo a recent promotion. `down` lists the primaries that
    /// do not answer, since a promotion is no longer trusted once its new primary is among them.
    fn install(&self, mut ranges: Ranges, down: &[Endpoint]) {
        let mut promotion = self.promotion.lock();
        if let Some((seen, at)) = &*promotion
            && (at.elapsed() > TRUST_PROMOTION || down.contains(&seen.new))
        {
            *promotion = None;
        }
        if let Some((Promotion { old, new }, _)) = &*promotion
            && ranges == all_slots(old.clone())
        {
            ranges = all_slots(new.clone());
        }
        if ranges != self.table.load().ranges {
            self.table.store(Arc::new(self.table_for(ranges)));
        }
        let table = self.table.load();
        self.unlisted.lock().retain(|endpoint, (_, since)| {
            table.find(endpoint).is_none() && since.elapsed() < KEEP_UNLISTED
        });
    }

    /// A primary that is already connected keeps its connections.
    fn table_for(&self, ranges: Ranges) -> SlotTable {
        let mut table = SlotTable::empty(Cause::Down.because("no primary serves this slot"));
        for (range, endpoint) in &ranges {
            let known = table
                .primaries
                .iter()
                .position(|primary| primary.endpoint == *endpoint);
            let owner = known.unwrap_or(table.primaries.len());
            if known.is_none() {
                let slots = slots_of(&ranges, endpoint);
                let primary = self.connected_primary(endpoint).unwrap_or_else(|| {
                    Arc::new(Primary::connect(
                        endpoint.clone(),
                        slots.clone(),
                        &self.context,
                    ))
                });
                primary.set_slots(slots);
                table.primaries.push(primary);
            }
            for slot in range.clone() {
                table.owners[usize::from(slot)] = owner as u16;
            }
        }
        SlotTable { ranges, ..table }
    }

    fn connected_primary(&self, endpoint: &Endpoint) -> Option<Arc<Primary>> {
        if let Some(listed) = self.table.load().find(endpoint) {
            return Some(listed.clone());
        }
        let unlisted = self.unlisted.lock();
        let (primary, _) = unlisted.get(endpoint)?;
        Some(primary.clone())
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        for primary in &self.table.load().primaries {
            let state = primary.state();
            match state {
                State::Connecting => {}
                State::Up | State::Failing(_) => survey.answering.push(primary.endpoint.clone()),
                State::Down(_) => survey.down.push(primary.endpoint.clone()),
            }
            if let State::Failing(failure) | State::Down(failure) = state {
                survey.failure.get_or_insert(failure);
            }
        }
        survey
    }

    /// Asks where the primaries are now. Returns their states from before that, with any failure to find them.
    async fn update(&self, discovery: &mut Discovery) -> Survey {
        let mut survey = self.survey();
        let known = self.table.load().primaries.len();
        if survey.failure.is_some() || (known > 0 && survey.answering.len() == known) {
            self.first_attempt_ended.send_replace(true);
        }
        match discovery.find(&survey.answering, &survey.down).await {
            Ok(ranges) => self.install(ranges, &survey.down),
            // If discovery fails, the known primaries are kept, since they may still work.
            Err(error) => {
                let failure = Cause::Down.because(error);
                if self.table.load().primaries.is_empty() {
                    self.table
                        .store(Arc::new(SlotTable::empty(failure.clone())));
                    self.first_attempt_ended.send_replace(true);
                }
                survey.failure.get_or_insert(failure);
            }
        }
        survey
    }
}

impl SlotTable {
    fn empty(no_owner: Failure) -> Self {
        Self {
            ranges: Vec::new(),
            primaries: Vec::new(),
            owners: vec![NO_OWNER; SLOTS.into()],
            no_owner,
        }
    }

    fn find(&self, endpoint: &Endpoint) -> Option<&Arc<Primary>> {
        self.primaries
            .iter()
            .find(|primary| primary.endpoint == *endpoint)
    }
}

/// Refreshes the topology again and again until it is dropped, and logs when the store fails or returns.
async fn follow(topology: Weak<Topology>, context: Arc<Context>, mut discovery: Discovery) {
    let mut sentinel_tasks = JoinSet::new();
    if let Layout::Sentinel { sentinels, name } = &context.settings.address.layout {
        for sentinel in sentinels {
            let topology = topology.clone();
            let on_event = move |promotion| {
                let Some(topology) = topology.upgrade() else {
                    return;
                };
                if let Some(promotion) = promotion {
                    topology.promote(promotion);
                }
                topology.refresh();
            };
            let events = SentinelEvents {
                sentinel: sentinel.clone(),
                name: name.clone(),
                sentinel_dialer: Dialer::for_discovery(&context.settings),
                data_dialer: context.dialer.clone(),
                on_event: Box::new(on_event),
            };
            sentinel_tasks.spawn(events.follow());
        }
    }

    let warnings = Throttle::new(Duration::from_secs(10));
    let mut has_warned = false;
    while let Some(topology) = topology.upgrade() {
        let survey = topology.update(&mut discovery).await;
        drop(topology);
        match &survey.failure {
            Some(failure) if warnings.admit().is_some() => {
                match failure.cause {
                    Cause::Down => tracing::warn!(cause = %failure, "cannot reach the store"),
                    _ => tracing::warn!(cause = %failure, "cannot count in the store"),
                }
                has_warned = true;
            }
            None if has_warned && !survey.answering.is_empty() => {
                tracing::warn!("the store is back");
                has_warned = false;
            }
            _ => {}
        }
        sleep(MIN_REFRESH_INTERVAL).await;
        let pause = if survey.failure.is_some() {
            REFRESH_WHEN_DOWN
        } else {
            REFRESH_WHEN_UP
        };
        let _ = timeout(pause, context.refresh_topology.notified()).await;
    }
}
