//! Matches a call against the rules, asks the store, and makes one decision. Every API goes through here.

mod active;
mod admin;
mod call;
mod carrying;
mod conclusion;
mod decision;
mod direct;
mod held_back;
mod history;
mod lockout;
mod naming;
mod observers;
mod overrides;
mod plan;
mod refusal;
mod reports;
mod reservation;
mod rule_calls;
mod samples;
mod status;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::future::join_all;
use tokio::time::Instant;

pub use self::active::ActiveRules;
pub use self::admin::{
    Admin, BACKUP_VERSION, BackupEntry, CreditOrder, EventQuery, GrantOrder, LedgerLine,
    LedgerQuery, mask_event, record_in,
};
pub use self::call::{
    Api, BACKEND_KEYS, Call, Cost, Descriptor, Invalid, Override, RESERVE_KEY, SETTLE_KEY,
};
pub use self::decision::{Decision, Verdict};
pub use self::status::LimitStatus;

pub use self::history::{ClientLog, History};
use self::observers::Observers;
pub use self::plan::{Match, MatchedDescriptor, SizeSource};
use self::plan::{Plan, Purpose, Settle};
pub use self::refusal::RefusalCause;
pub use self::reservation::{Costs, Reservation, ReservationState};
use self::reservation::{Reservations, Settled};
pub use self::rule_calls::CallCounts;
pub use self::samples::{HeavyClients, Sample};
use self::waiting::{Waiters, Waiting};
use crate::clients::{self, Clients};
use crate::events::Events;
use crate::ledger::Ledgers;
use crate::memory_limit::MemoryLimit;
use crate::policy::FailurePolicy;
use crate::rules::{Rule, RuleSet};
use crate::store::{self, Cause, Store};
use crate::telemetry::Metrics;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Count and report as usual, but allow every call.
    pub shadow_mode: bool,
    /// Refuse a call only when all of its descriptors are over a limit.
    pub quota_mode: bool,
    /// The reference's `STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT`.
    pub stop_increment: bool,
    pub on_store_failure: FailurePolicy,
    pub key_format: KeyFormat,
    /// It bounds what waiting calls and unwritten usage may hold.
    pub memory: MemoryLimit,
    /// Refusals are written to the store, for `why`.
    pub refusal_history: bool,
    /// It is off in a simulation, whose bills nobody reads.
    pub keeps_ledgers: bool,
    /// The store is named by the reference's variables, so it may hold the reference's counts.
    pub follows_the_reference: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            shadow_mode: false,
            quota_mode: false,
            stop_increment: false,
            on_store_failure: FailurePolicy::default(),
            key_format: KeyFormat::default(),
            memory: MemoryLimit::default(),
            refusal_history: false,
            keeps_ledgers: true,
            follows_the_reference: false,
        }
    }
}

/// How counters are named in Valkey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeyFormat {
    #[default]
    Headgate,
    /// Rules that the reference understands use the reference's keys.
    Envoy,
}

/// Why a call got no decision.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("no rate limit configuration loaded")]
    NoRules,
    #[error("this domain has no rules, because a rule file is held back")]
    HeldBack,
    #[error("the store gave no answer: {0}")]
    Store(#[from] store::Failure),
    /// A request about clients or a ledger is wrong.
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    NotFound(String),
    /// An `id` is known, and stands for something else.
    #[error("{0}")]
    Conflict(String),
}

impl From<clients::Error> for Error {
    fn from(error: clients::Error) -> Self {
        match error {
            clients::Error::Invalid(message) => Self::BadRequest(message),
            clients::Error::Conflict(message) => Self::Conflict(message),
            clients::Error::Store(failure) => Self::Store(failure),
        }
    }
}

pub struct Limiter {
    active: ArcSwapOption<ActiveRules>,
    pub store: Store,
    pub settings: Settings,
    pub clients: Arc<Clients>,
    pub ledgers: Arc<Ledgers>,
    pub events: Arc<Events>,
    pub waiters: Waiters,
    pub observers: Observers,
    reservations: Arc<Reservations>,
    carrier: Arc<carrying::Carrier>,
    /// The tasks that write usage and events have been started.
    is_keeping_state: AtomicBool,
}

impl Limiter {
    /// Calls fail until [`Limiter::install`] gives the limiter its first rules.
    pub fn new(store: Store, settings: Settings, metrics: Arc<Metrics>) -> Arc<Self> {
        let events = Arc::new(Events::new(store.clone(), metrics.clone()));
        let ledgers = Ledgers::new(
            store.clone(),
            events.clone(),
            metrics.clone(),
            settings.memory,
        );
        let history = settings
            .refusal_history
            .then(|| History::new(store.clock.clone(), &metrics));
        Arc::new(Self {
            active: ArcSwapOption::empty(),
            clients: Clients::new(store.clone(), metrics.clone()),
            carrier: carrying::Carrier::new(store.clone(), &metrics),
            reservations: Reservations::new(store.clone(), ledgers.clone(), metrics.clone()),
            ledgers,
            events,
            waiters: Waiters::new(settings.memory),
            observers: Observers::new(metrics, history),
            store,
            settings,
            is_keeping_state: AtomicBool::new(false),
        })
    }

    /// Replaces the rules and leaves the counters as they are. Returns the old rules, which calls
    /// under way may still hold.
    pub fn install(self: &Arc<Self>, rules: impl Into<Arc<RuleSet>>) -> Option<Arc<ActiveRules>> {
        let rules = rules.into();
        let old = self.active.load_full();
        let records = self.clients.follow(&rules, old.is_none());
        if rules.keeps_state() && self.settings.keeps_ledgers {
            self.ledgers.declare(&rules);
            if !self.is_keeping_state.swap(true, Relaxed) {
                self.ledgers.keep_writing();
                self.events.keep_trimmed();
                admin::keep_erased(self);
            }
        }
        let new = ActiveRules::new(rules, records, old.as_deref());
        self.active.swap(Some(Arc::new(new)))
    }

    pub fn active(&self) -> Result<Arc<ActiveRules>, Error> {
        self.active.load_full().ok_or(Error::NoRules)
    }

    /// What an operator can see and change. Events name `caller` as the one who did it.
    pub fn admin<'a>(&'a self, caller: &'a str) -> Admin<'a> {
        Admin {
            limiter: self,
            caller,
        }
    }

    /// Whether a refund for this descriptor could lower a bill or end a lockout.
    pub fn guards_refunds(&self, domain: &[u8], mut descriptor: Descriptor<'_>) -> bool {
        let Ok(active) = self.active() else {
            return false;
        };
        descriptor.read_reservation_entry(None);
        let domain = active.rules.domain(domain);
        let rule = domain.and_then(|domain| active.rules.find(domain, descriptor.entries()));
        let mut limits = rule.into_iter().flat_map(Rule::limits);
        limits.any(|limit| limit.ledger.is_some() || limit.lockout.is_some())
    }

    /// Checks and charges a call. It waits for the store until `deadline` or the store's own
    /// timeout, whichever comes first.
    pub async fn decide(
        self: &Arc<Self>,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let start = Instant::now();
        let decided = self.decide_unobserved(call, deadline).await;
        self.observers.record(call, &decided, Some(start));
        decided
    }

    async fn decide_unobserved(
        self: &Arc<Self>,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let mut plan = self
            .plan_with_records(call, Purpose::Decide, deadline)
            .await?;
        // Settles and reports tell of work that is done, so they go on even if the caller hangs up.
        let settles: Vec<_> = std::mem::take(&mut plan.settles)
            .into_iter()
            .map(|settle| self.start_settle(settle, 0, deadline))
            .collect();
        let mut decision = if plan.limits.iter().any(|limit| {
            limit
                .reporting
                .as_ref()
                .is_some_and(|reporting| reporting.is_likely())
        }) {
            let limiter = self.clone();
            let counting = self.store.tasks.finish(None, async move {
                limiter.count(plan, Purpose::Decide, deadline).await
            });
            counting
                .await
                .ok_or_else(|| Cause::Down.because("the runtime is shutting down"))??
        } else {
            self.count(plan, Purpose::Decide, deadline).await?
        };
        if !settles.is_empty() {
            decision.degraded |= Box::pin(join_all(settles))
                .await
                .iter()
                .any(|settled| settled.degraded);
        }
        self.conclude(&mut decision, deadline).await;
        Ok(decision)
    }

    /// Like [`Limiter::decide`], but a call that will fit within `max_wait` is held until it does.
    pub async fn decide_within(
        self: &Arc<Self>,
        call: &Call<'_>,
        max_wait: Duration,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        // A report is charged at once, so there is nothing to wait for.
        let has_report = || {
            self.plan(call, Purpose::Decide)
                .is_ok_and(|plan| plan.limits.iter().any(|limit| limit.reporting.is_some()))
        };
        if max_wait.is_zero() || has_report() {
            return self.decide(call, deadline).await;
        }
        let waiting = Waiting {
            limiter: self,
            waiters: &self.waiters,
        };
        let mut decided =
            Box::pin(waiting.hold(call, waiting::hold_until(max_wait, deadline), deadline)).await;
        if let Ok(decision) = &mut decided {
            self.conclude(decision, deadline).await;
        }
        self.observers.record(call, &decided, None);
        decided
    }

    /// Asks the store about a call, and takes none of the steps that follow from a verdict.
    async fn ask(
        &self,
        call: &Call<'_>,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let plan = self.plan_with_records(call, purpose, deadline).await?;

        self.count(plan, purpose, deadline).await
    }

    fn plan(&self, call: &Call<'_>, purpose: Purpose) -> Result<Plan, Error> {
        Ok(Plan::new(
            self.active()?,
            &self.settings,
            &self.store,
            call,
            purpose,
            None,
        )?)
    }

    /// Plans a call, after a short wait if its domain's records are still being read.
    async fn plan_with_records(
        &self,
        call: &Call<'_>,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Plan, Error> {
        let plan = self.plan(call, purpose)?;
        match &plan.unread_records {
            // The box keeps this larger future out of every call's.
            Some(records) if Box::pin(records.first_read(deadline)).await.is_ok() => {
                self.plan(call, purpose)
            }
            _ => Ok(plan),
        }
    }

    /// Applies a plan's checks, and charges its reports.
    async fn count(
        &self,
        plan: Plan,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        if plan.is_held_back {
            return self.answer_held_back(plan, purpose);
        }
        let checks = plan.checks();
        let readings = if plan.unread_records.is_some() && plan.needs_records {
            self.store.apply_policy(
                &checks,
                plan.policy,
                Cause::Down.because("this replica has not yet read the clients' records"),
            )
        } else {
            match self.store.apply(&checks, plan.policy, deadline).await {
                Ok(readings)
                    if carrying::is_due(&plan, &readings)
                        && Box::pin(self.carry_counts(&plan, &readings, deadline)).await =>
                {
                    Box::pin(self.store.apply(&checks, plan.policy, deadline)).await
                }
                answered => answered,
            }
        };
        drop(checks);
        let readings = readings.inspect_err(|_| self.bill_unanswered(&plan))?;
        let mut decision = Decision::new(plan, readings, self.settings.shadow_mode);
        if decision.statuses().any(|status| status.is_report) {
            Box::pin(self.charge_reports(&mut decision)).await;
        }
        Ok(decision)
    }

    /// Starts a settle, of whose cost `billed` hits were billed already if the store does not know it.
    fn start_settle(
        self: &Arc<Self>,
        settle: Settle,
        billed: u64,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Settled> + use<> {
        let limiter = self.clone();
        let settling = self.store.tasks.finish(deadline, async move {
            let settled = limiter.reservations.settle(settle, billed).await;
            for (check, reading) in &settled.freed_slots {
                limiter.waiters.note_freed_slot(check, reading);
            }
            settled
        });
        async { settling.await.unwrap_or_else(Settled::unanswered) }
    }
}

#[cfg(test)]
mod tests;
