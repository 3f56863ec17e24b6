//! The stores on a simulated clock, with real servers behind them.

mod behaviour;
mod billing;
mod cap;
mod format;
mod hang_ups;
mod overload;
mod parts;
mod regions;
mod remembered;
pub mod servers;
mod twins;

use std::num::NonZeroUsize;
use std::sync::Arc;

use futures_util::future::join_all;

use self::servers::{PATIENCE, Server};
use super::memory::Memory;
use super::*;
use crate::algorithm::{Algorithm, Calendar, Limit, Period};
use crate::clock::SimulatedTime;
use crate::telemetry::Metrics;
use crate::time::{Micros, SECOND};
use crate::workers::Workers;

const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;
const DAY: Micros = 24 * HOUR;
/// 2061-01-01T00:00:00Z. Keys expire by the server's real clock, so simulated times lie far ahead of it.
const START: Micros = 2_871_763_200 * SECOND;

/// A store, and the time that it goes by.
struct Rig {
    store: Store,
    metrics: Arc<Metrics>,
    time: SimulatedTime,
    server: Option<Server>,
    /// The counters of a store in memory.
    memory: Option<Arc<Memory>>,
    /// A second connection to the server, past the remembered refusals.
    backend: Option<valkey::Valkey>,
}

impl Rig {
    fn memory() -> Self {
        Self::holding(Capacity::default())
    }

    fn capped(max_counters: usize) -> Self {
        Self::holding(Capacity {
            counters: NonZeroUsize::new(max_counters).unwrap(),
            ..Capacity::default()
        })
    }

    fn holding(capacity: Capacity) -> Self {
        let time = SimulatedTime::default();
        time.set(START);

        let metrics = Arc::<Metrics>::default();
        let memory = Memory::start(capacity, time.clock(), metrics.counters_evicted.clone());
        Self {
            store: Store::on_one_node(
                memory.clone(),
                memory::MemoryTables::new(capacity),
                time.clock(),
                Tasks::without_background(),
            ),
            memory: Some(memory),
            backend: None,
            metrics,
            time,
            server: None,
        }
    }

    async fn on(program: &str) -> Self {
        Self::with(Server::start_with(program, &[]).await, |_| {}).await
    }

    async fn with(server: Server, adjust: impl FnOnce(&mut SharedSettings)) -> Self {
        let main = valkey::Settings::from(server.url().parse::<valkey::Address>().unwrap());
        let mut settings = SharedSettings {
            timeout: PATIENCE,
            ..main.into()
        };
        adjust(&mut settings);
        let Self { metrics, time, .. } = Self::memory();
        let workers = Workers::only(tokio::runtime::Handle::current());
        let store = Store::connect(
            settings,
            Capacity::default(),
            time.clock(),
            metrics.clone(),
            &workers,
            Tasks::on(tokio::runtime::Handle::current()),
        )
        .await;
        servers::eventually("a connection", async || store.health().failure().is_none()).await;
        Self {
            store,
            metrics,
            time,
            server: Some(server),
            memory: None,
            backend: None,
        }
    }

    /// A rig with a `backend`.
    async fn with_backend(program: &str) -> Self {
        let rig = Self::on(program).await;
        let settings = rig
            .server()
            .url()
            .parse::<valkey::Address>()
            .unwrap()
            .into();
        let workers = Workers::only(tokio::runtime::Handle::current());
        let backend = valkey::Valkey::start(
            settings,
            PATIENCE,
            rig.time.clock(),
            workers,
            rig.metrics.clone(),
        );
        backend.first_attempt().await;
        Self {
            backend: Some(backend),
            ..rig
        }
    }

    fn in_memory(&self) -> &Memory {
        self.memory.as_ref().unwrap()
    }

    fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    fn pass(&self, time: Micros) {
        self.time.set(self.time.get() + time);
    }

    async fn apply(&self, checks: &[Check]) -> Readings {
        self.store
            .apply(checks, FailurePolicy::Error, None)
            .await
            .unwrap()
    }

    async fn read(&self, check: &Check) -> Reading {
        self.apply(std::slice::from_ref(check)).await[0]
    }

    async fn used(&self, check: &Check) -> u64 {
        self.read(&check.charge(Charge::Never)).await.before
    }

    /// How many of `calls` calls, sent one after another, pass.
    async fn admitted(&self, calls: usize, checks: &[&Check]) -> usize {
        let (checks, mut admitted) = (checks.iter().copied().cloned().collect::<Vec<_>>(), 0);
        for _ in 0..calls {
            admitted +=
                usize::from(!check::Outcome::of(&checks, &self.apply(&checks).await).refused);
        }
        admitted
    }
}

fn limit(algorithm: Algorithm, rate: u64, window: Micros) -> Limit {
    Limit::new(algorithm, rate, window)
}

fn monthly(rate: u64, zone: &str) -> Limit {
    let calendar = Calendar::new(jiff::tz::TimeZone::get(zone).unwrap(), Period::Month);
    Limit {
        alignment: crate::algorithm::Alignment::Calendar(Arc::new(calendar)),
        ..limit(Algorithm::FixedWindow, rate, 30 * DAY)
    }
}

/// One hit by a user, enforced, and charged if the call is allowed.
fn hit(user: &str, limit: Limit) -> Check {
    let subject = Subject::new(
        b"shop",
        [(&b"user"[..], CountedValue::Own(user.as_bytes()))].into_iter(),
    );
    let key = CounterKey::new(subject, MeterId::of(&limit));
    Check::new(
        key,
        limit,
        Action::Take(Charge::IfAllowed),
        1,
        Role::Enforced,
    )
}

impl Check {
    fn times(&self, hits: u64) -> Self {
        Self {
            hits,
            ..self.clone()
        }
    }

    fn to(&self, action: Action) -> Self {
        Self {
            action,
            ..self.clone()
        }
    }

    fn charge(&self, charge: Charge) -> Self {
        self.to(Action::Take(charge))
    }

    fn in_role(&self, role: Role) -> Self {
        Self {
            role,
            ..self.clone()
        }
    }

    fn resized(&self, rate: u64) -> Self {
        Self {
            limit: Limit {
                rate,
                capacity: rate,
                ..self.limit.clone()
            },
            ..self.clone()
        }
    }
}
