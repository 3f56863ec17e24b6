//! The real limiter, in memory, on a clock that a rule test or a log sets.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use jiff::Timestamp;

use crate::clients::WriteMode;
use crate::clock::SimulatedTime;
use crate::limiter::{
    ActiveRules, Call, Cost, Decision, Descriptor, Error, GrantOrder, Limiter, Match, Settings,
};
use crate::rules::RuleSet;
use crate::server::change_of;
use crate::store::{Capacity, Store};
use crate::tasks::Tasks;
use crate::telemetry::Metrics;
use crate::time::{Micros, SECOND};
use crate::wire::headgate::v1 as wire;

/// The start of 2100.
const END_OF_TIME: Micros = 4_102_444_800 * SECOND;
/// The fewest calls between two sweeps.
const SWEEP_CALLS: usize = 1 << 15;

pub struct Simulation {
    pub active: Arc<ActiveRules>,
    limiter: Arc<Limiter>,
    time: SimulatedTime,
    metrics: Arc<Metrics>,
    capacity: Capacity,
    calls_until_sweep: usize,
}

impl Simulation {
    pub fn new(
        rules: RuleSet,
        settings: Settings,
        max_counters: NonZeroUsize,
    ) -> anyhow::Result<Self> {
        let (time, metrics) = (SimulatedTime::default(), Arc::new(Metrics::default()));
        // A simulation must be exact, so its logs never become coarse.
        let capacity = Capacity {
            counters: max_counters,
            log_bytes: usize::MAX / 4,
        };
        let limiter = start(
            Settings {
                keeps_ledgers: false,
                ..settings
            },
            capacity,
            &time,
            &metrics,
        );
        limiter.install(rules);
        Ok(Self {
            active: limiter.active()?,
            limiter,
            time,
            metrics,
            capacity,
            calls_until_sweep: SWEEP_CALLS,
        })
    }

    pub fn decide(&mut self, now: Micros, call: &Call<'_>) -> anyhow::Result<Decision> {
        self.time.set(now);
        self.calls_until_sweep -= 1;
        if self.calls_until_sweep == 0 {
            self.limiter.store.counters.sweep();
            // A sweep visits every counter, so as many calls pay for the next one.
            self.calls_until_sweep = self.limiter.store.health().counters.max(SWEEP_CALLS);
        }
        at_once(self.limiter.decide(call, None))
    }

    pub fn set_clients(
        &mut self,
        now: Micros,
        domain: &str,
        clients: &[wire::Client],
    ) -> anyhow::Result<()> {
        if clients.is_empty() {
            return Ok(());
        }
        self.time.set(now);
        let settings = self.active.settings_of(domain)?;
        let changes: Vec<_> = clients
            .iter()
            .map(|client| change_of(client.clone(), settings))
            .collect::<Result<_, _>>()?;
        at_once(
            self.limiter
                .admin("")
                .set_clients(domain, &changes, WriteMode::Write),
        )
        .map(drop)
    }

    pub fn grant(&mut self, now: Micros, order: &GrantOrder) -> anyhow::Result<()> {
        self.time.set(now);
        at_once(self.limiter.admin("").grant(order)).map(drop)
    }

    /// Drops every counter and every record.
    pub fn forget(&mut self) {
        self.limiter = start(
            self.limiter.settings.clone(),
            self.capacity,
            &self.time,
            &self.metrics,
        );
        self.limiter.install(self.active.rules.clone());
    }

    /// How many live counters were dropped for want of room.
    pub fn evicted(&self) -> u64 {
        self.metrics.counters_evicted.get()
    }
}

fn start(
    settings: Settings,
    capacity: Capacity,
    time: &SimulatedTime,
    metrics: &Arc<Metrics>,
) -> Arc<Limiter> {
    Limiter::new(
        Store::in_memory(
            capacity,
            time.clock(),
            metrics.clone(),
            Tasks::without_background(),
        ),
        settings,
        metrics.clone(),
    )
}

fn at_once<T>(work: impl Future<Output = Result<T, Error>>) -> anyhow::Result<T> {
    Ok(work
        .now_or_never()
        .context("the memory store did not answer at once")??)
}

pub fn descriptor<K: AsRef<[u8]>, V: AsRef<[u8]>>(
    entries: &[(K, V)],
    cost: Cost,
) -> Descriptor<'_> {
    Descriptor {
        cost,
        ..Descriptor::new(entries.iter().map(|(key, value)| (key, value)), 0)
    }
}

pub fn matches_nothing(decision: &Decision) -> bool {
    decision
        .descriptors
        .iter()
        .all(|matched| matched.matched == Match::Miss)
}

/// Takes microseconds since the epoch, and keeps them in the range that counters can hold.
pub fn instant(micros: impl Into<i128>) -> anyhow::Result<Micros> {
    let micros = micros.into();
    ensure!(
        (0..END_OF_TIME.into()).contains(&micros),
        "the time must be between 1970 and 2100"
    );
    Ok(micros as Micros)
}

pub fn parse_instant(text: &str) -> anyhow::Result<Micros> {
    instant(
        text.parse::<Timestamp>()
            .ok()
            .context("expected a time such as 2025-03-01T12:00:00Z")?
            .as_microsecond(),
    )
}
