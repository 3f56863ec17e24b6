//! Counters in Valkey or Redis: one server, a proxy, a primary behind sentinels, or a Cluster.
//!
//! A job goes from here to a `primary`, through its `pipeline`, and out in a `batch`. The batch uses
//! the `counting` script or plain `commands`, as the store's `capabilities` allow, and `replay` reads the reply.
//! Scripts that no decision waits for, as for `records` and `tables`, go through `control`.

mod address;
mod batch;
mod breaker;
mod capabilities;

mod commands;
mod connection;
mod control;
mod counting;
mod discovery;

mod greeting;
mod history;
mod inspection;
mod job;
mod keys;
mod old_ledger;
mod replay;
mod tables;

mod monitor;
mod pipeline;
mod primary;
mod probe;
mod records;
mod script;
mod sentinel;

mod topology;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

pub use self::address::{Address, Endpoint, Layout, Login, LoginFile};
pub use self::capabilities::{Capabilities, Reach, TimeSource};
use self::connection::{Dialer, into_bytes};
use self::control::{ControlConnections, WhenSplit};
use self::discovery::Discovery;
pub use self::inspection::{Inspection, inspect};
use self::job::{Job, JobError, Redirect, Route};
use self::keys::KeyWriter;
use self::primary::Primary;
use self::script::Script;

use self::topology::Topology;
use super::backend::{Backend, Partition, Timing, Unanswered};
use super::{Cause, Check, CounterKey, Failure, Health, Readings, Swap};
use crate::clock::Clock;
use crate::telemetry::Metrics;
use crate::time::Micros;
use crate::tls::ClientTls;
use crate::workers::Workers;

/// A server is taken to be gone only after a silence of this long, however short the timeout of calls is.
const PATIENCE: Duration = Duration::from_secs(1);
/// Two nodes can redirect to each other for a moment. After this many redirects, a job pauses between tries.
const PROMPT_REDIRECTS: u32 = 4;

#[derive(Clone, Debug)]
pub struct Settings {
    pub address: Address,
    pub sentinel_login: Login,
    pub login_file: Option<LoginFile>,
    /// It is used if the address asks for TLS.
    pub tls: ClientTls,
    pub client_name: String,
    /// It may hold no brace, which would choose the Cluster slot.
    pub key_prefix: String,
    /// Some checks may have the reference's keys.
    pub envoy_keys: bool,
    /// Count with scripts of this reach, whatever the store would allow.
    pub reach: Option<Reach>,
}

impl From<Address> for Settings {
    fn from(address: Address) -> Self {
        Self {
            address,
            sentinel_login: Login::default(),
            login_file: None,
            tls: ClientTls::default(),
            client_name: "headgate".into(),
            key_prefix: String::new(),
            envoy_keys: false,
            reach: None,
        }
    }
}

impl Settings {
    fn is_cluster(&self) -> bool {
        matches!(self.address.layout, Layout::Cluster(_))
    }
}

/// What all the parts of one [`Valkey`] share.
struct Context {
    settings: Settings,
    dialer: Dialer,
    timeout: Duration,
    clock: Clock,
    workers: Workers,
    metrics: Arc<Metrics>,
    /// What the last connection found that the store allows. Each connection checks jobs against its own.
    capabilities: ArcSwapOption<Capabilities>,
    refresh_topology: Notify,
}

impl Context {
    fn is_cluster(&self) -> bool {
        self.settings.is_cluster()
    }

    fn capabilities(&self) -> Option<Capabilities> {
        self.capabilities.load().as_deref().copied()
    }

    fn note_capabilities(&self, found: Capabilities) {
        if self.capabilities.swap(Some(Arc::new(found))).as_deref() == Some(&found) {
            return;
        }
        let scripts = found.scripts.map_or("none", |scripts| scripts.reach.name());
        tracing::info!(
            scripts,
            plain_commands = found.plain_commands,
            "found what the store allows"
        );
        if found
            .scripts
            .is_some_and(|scripts| scripts.time == TimeSource::Replica)
            && !self.settings.envoy_keys
        {
            tracing::warn!(
                "the store refuses TIME in scripts, so each replica counts by its own clock. If two clocks differ \
                 by a second, a client can get its allowance a second early"
            );
        }
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Valkey {
    context: Arc<Context>,
    topology: Arc<Topology>,
    control: Arc<ControlConnections>,
}

impl Valkey {
    /// Connects in the background, for as long as it takes.
    pub fn start(
        settings: Settings,
        timeout: Duration,
        clock: Clock,
        workers: Workers,
        metrics: Arc<Metrics>,
    ) -> Self {
        let discovery = Discovery::new(
            settings.address.layout.clone(),
            Dialer::for_discovery(&settings),
            timeout.max(PATIENCE),
        );
        let context = Arc::new(Context {
            dialer: Dialer::for_data(&settings),
            settings,
            timeout,
            clock,
            workers,
            metrics,
            capabilities: ArcSwapOption::empty(),
            refresh_topology: Notify::new(),
        });
        let topology = Topology::start(context.clone(), discovery);
        Self {
            context,
            topology,
            control: Arc::default(),
        }
    }

    /// Waits until the first attempt to connect has succeeded or failed.
    pub async fn first_attempt(&self) {
        self.topology.first_attempt().await;
    }

    fn slot_of_key(&self, key: CounterKey) -> u16 {
        if self.context.is_cluster() {
            keys::slot_of_key(key)
        } else {
            0
        }
    }

    fn slot(&self, check: &Check, now: Micros) -> u16 {
        if self.context.is_cluster() {
            keys::slot(&self.context.settings.key_prefix, check, now)
        } else {
            0
        }
    }
}

impl Backend for Valkey {
    fn partition(&self, check: &Check, now: Micros) -> Partition {
        let partition = match self.context.capabilities() {
            Some(capabilities) => capabilities.partition(check),
            None => None,
        };
        partition
            .unwrap_or_else(|| Partition::Primary(self.topology.owner_index(self.slot(check, now))))
    }

    fn partition_of_key(&self, key: CounterKey) -> Partition {
        let partition = self
            .context
            .capabilities()
            .and_then(|capabilities| capabilities.partition_of_key(key));
        partition
            .unwrap_or_else(|| Partition::Primary(self.topology.owner_index(self.slot_of_key(key))))
    }

    fn report_health(&self, health: &mut Health) {
        health.kind = self.context.settings.address.layout.name();
        match self.topology.health() {
            Ok(primaries) => health.primaries.extend(primaries),
            Err(failure) => health.error = Some(failure.to_string()),
        }
    }

    /// It goes apart from the calls' batches, which a key outside the ACL would fail.
    async fn peek(&self, checks: Vec<Check>) -> Result<u64, Failure> {
        static READ: LazyLock<Script> = LazyLock::new(|| {
            Script::new("return redis.call('MGET', (table.unpack or unpack)(KEYS))")
        });
        let (now, mut writer) = (
            self.context.clock.now(),
            KeyWriter::new(&self.context.settings.key_prefix, checks.len()),
        );
        let keys = checks.iter().map(|check| writer.key(check, now)).collect();
        let values = self
            .run_on_primary(&READ, keys, [], WhenSplit::Wait)
            .await?
            .into_array();
        let used = |(check, value): (&Check, _)| {
            Some(
                replay::open(&into_bytes(value), check, now, now)?
                    .meter()
                    .used(&check.limit, now),
            )
        };
        Ok(checks
            .iter()
            .zip(values)
            .filter_map(used)
            .max()
            .unwrap_or(0))
    }

    fn is_one_partition(&self) -> bool {
        self.context
            .capabilities()
            .is_some_and(|capabilities| capabilities.reach() == Reach::AllKeys)
    }

    /// Only a job that certainly did not run is sent again.
    async fn apply(
        &self,
        swap: Option<Arc<Swap>>,
        checks: Arc<[Check]>,
        timing: &Timing,
    ) -> Result<Readings, Unanswered> {
        let first_key = swap.as_ref().map_or_else(|| checks[0].key, |swap| swap.key);
        let slot = match &swap {
            Some(swap) => self.slot_of_key(swap.key),
            None => self.slot(&checks[0], timing.now),
        };
        let mut route = Route::default();
        let mut redirected_to: Option<Arc<Primary>> = None;
        for redirects in 0.. {
            let (answer, answered) = oneshot::channel();
            let job = Job {
                swap: swap.clone(),
                checks: checks.clone(),
                timing: timing.clone(),
                route,
                answer,
            };
            let submitted = match redirected_to.take() {
                Some(primary) => primary.submit(job),
                None => self.topology.submit(slot, job),
            };
            submitted.map_err(Unanswered::Failed)?;

            let redirect = match timeout_at(timing.deadline, answered).await {
                Ok(Ok(Ok(readings))) => return Ok(readings),
                Ok(Ok(Err(JobError::Redirect(redirect)))) => redirect,
                Ok(Ok(Err(JobError::Conflict(found)))) => return Err(Unanswered::Conflict(found)),
                Ok(Ok(Err(JobError::Failed(failure)))) => return Err(Unanswered::Failed(failure)),
                Ok(Err(_dropped)) if Instant::now() < timing.deadline => {
                    return Err(Unanswered::Failed(
                        Cause::Down.because("the connection was lost before the reply"),
                    ));
                }
                Ok(Err(_)) | Err(_) => break,
            };
            route.declared = true;
            route.asking = matches!(redirect, Redirect::Ask(Some(_)));
            if matches!(redirect, Redirect::Moved(_) | Redirect::NotLocal) {
                self.context.refresh_topology.notify_one();
            }
            match redirect {
                Redirect::Split => return Err(Unanswered::Split),
                Redirect::Moved(target) | Redirect::Ask(target) => {
                    redirected_to = target.map(|endpoint| self.topology.primary_at(&endpoint));
                }
                Redirect::NotLocal => {}
                Redirect::TryAgain
                    if route.alone && checks.iter().any(|check| check.key != first_key) =>
                {
                    return Err(Unanswered::Split);
                }
                Redirect::TryAgain => route.alone = true,
            }
            if redirects >= PROMPT_REDIRECTS {
                sleep(Duration::from_millis(1)).await;
            }
        }
        Err(Unanswered::Failed(Failure::late()))
    }
}
