//! Puts a store of each kind together.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::history::MemoryHistory;
use super::local::{LocalState, LocalTables};
use super::memory::{Memory, MemoryTables};
use super::shared::{Options, SharedStore};
use super::synced::Synced;
use super::valkey::{self, Valkey};
use super::{Capacity, Counters, Parts, Store};
use crate::clock::Clock;
use crate::tasks::Tasks;
use crate::telemetry::Metrics;
use crate::workers::Workers;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_millis(250);
/// Start-up waits this long for a first connection, so that the first calls do not fail without one.
const FIRST_CONNECTION: Duration = Duration::from_secs(2);

/// The settings of a store that replicas share.
#[derive(Clone, Debug)]
pub struct SharedSettings {
    pub main: valkey::Settings,
    /// A second store, which takes the limits whose window is one second.
    pub per_second: Option<valkey::Settings>,
    pub timeout: Duration,
    /// The `local` policy divides each limit by this.
    pub local_replicas: NonZeroU32,
    /// Whether the reference's `LOCAL_CACHE_SIZE_IN_BYTES` is set.
    pub local_cache: bool,
}

impl From<valkey::Settings> for SharedSettings {
    fn from(main: valkey::Settings) -> Self {
        Self {
            main,
            per_second: None,
            timeout: DEFAULT_TIMEOUT,
            local_replicas: NonZeroU32::MIN,
            local_cache: false,
        }
    }
}

impl Store {
    pub fn in_memory(
        capacity: Capacity,
        clock: Clock,
        metrics: Arc<Metrics>,
        tasks: Tasks,
    ) -> Self {
        let memory = Memory::start(capacity, clock.clone(), metrics.counters_evicted.clone());
        Self::on_one_node(memory, MemoryTables::new(capacity), clock, tasks)
    }

    /// Counts in memory. Once the file has been opened, it keeps all that must last.
    #[cfg(feature = "sqlite")]
    pub fn with_file(
        path: std::path::PathBuf,
        capacity: Capacity,
        clock: Clock,
        metrics: Arc<Metrics>,
        tasks: Tasks,
    ) -> anyhow::Result<(Self, Arc<super::DataFile>)> {
        let memory = Memory::start(capacity, clock.clone(), metrics.counters_evicted.clone());
        let file = super::DataFile::new(path, memory, metrics)?;
        tasks.keep_running(file.clone().keep_saving());
        Ok((
            Self::on_one_node(file.clone(), file.tables.clone(), clock, tasks),
            file,
        ))
    }

    pub(super) fn on_one_node(
        counters: impl Counters + 'static,
        tables: impl LocalTables,
        clock: Clock,
        tasks: Tasks,
    ) -> Self {
        let state = Arc::new(LocalState::new(tables));
        Self(Arc::new(Parts {
            counters: Box::new(counters),
            tables: state.clone(),
            records: state,
            history: Arc::<MemoryHistory>::default(),
            clock,
            tasks,
        }))
    }

    /// Counts in Valkey, which need not be up yet. `capacity` bounds the `local` policy.
    pub async fn connect(
        settings: SharedSettings,
        capacity: Capacity,
        clock: Clock,
        metrics: Arc<Metrics>,
        workers: &Workers,
        tasks: Tasks,
    ) -> Self {
        let start = |server: &valkey::Settings| {
            Valkey::start(
                server.clone(),
                settings.timeout,
                clock.clone(),
                workers.clone(),
                metrics.clone(),
            )
        };
        let backends: Vec<_> = [&settings.main]
            .into_iter()
            .chain(&settings.per_second)
            .map(start)
            .collect();
        let first_attempts =
            futures_util::future::join_all(backends.iter().map(Valkey::first_attempt));
        let _ = tokio::time::timeout(FIRST_CONNECTION, first_attempts).await;

        let main = Arc::new(backends[0].clone());
        let local = Memory::start(capacity, clock.clone(), metrics.counters_evicted.clone());
        let options = Options {
            timeout: settings.timeout,
            local_replicas: settings.local_replicas,
            local_cache: settings.local_cache,
        };
        let shared = SharedStore::new(
            backends,
            local.clone(),
            &options,
            clock.clone(),
            metrics,
            tasks.clone(),
        );
        Self(Arc::new(Parts {
            counters: Box::new(Synced::new(
                Box::new(Arc::new(shared)),
                local,
                clock.clone(),
                tasks.clone(),
            )),
            tables: main.clone(),
            records: main.clone(),
            history: main,
            clock,
            tasks,
        }))
    }
}
