//! Matches a call against the rules, asks the store, and makes one decision. Every API goes through here.

mod active;
mod call;
mod decision;
mod held_back;
mod history;
mod ledger;
mod lockout;
mod naming;
mod overrides;
mod plan;
mod records;
mod refusal;
mod reporting;
mod reservation;
mod rule_calls;
mod samples;
mod settling;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::time::Instant;

pub use self::active::ActiveRules;
pub use self::call::{Api, BACKEND_KEYS, Call, Cost, Descriptor, Invalid, Override};
pub use self::decision::{Decision, LimitStatus, Verdict};
pub use self::history::{ClientLog, History};
pub use self::ledger::{LedgerLine, LedgerQuery};
pub use self::plan::{Match, MatchedDescriptor, SizeSource};
use self::plan::{Plan, Purpose};
pub use self::records::GrantOrder;
pub use self::refusal::RefusalCause;
use self::reservation::Keyring;
pub use self::reservation::Reservation;
pub use self::rule_calls::CallCounts;
pub use self::samples::Sample;
use self::samples::Samples;
use self::waiting::Waiters;
use crate::clients::{self, Clients};
use crate::memory_limit::MemoryLimit;
use crate::policy::FailurePolicy;
use crate::rules::{Rule, RuleSet};
use crate::store::{self, Store};
use crate::telemetry::{Metrics, Throttle};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Count and report as usual, but allow every call.
    pub shadow_mode: bool,
    /// Refuse a call only when all of its descriptors are over a limit.
    pub quota_mode: bool,
    /// The reference's `STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT`.
    pub stop_increment: bool,
    pub on_store_failure: FailurePolicy,
    pub key_format: KeyFormat,
    /// It bounds what waiting calls may hold.
    pub memory: MemoryLimit,
    /// Refusals are written to the store, for `why`.
    pub refusal_history: bool,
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
}

impl From<clients::Error> for Error {
    fn from(error: clients::Error) -> Self {
        match error {
            clients::Error::Invalid(message) => Self::BadRequest(message),
            clients::Error::Store(failure) => Self::Store(failure),
        }
    }
}

pub struct Limiter {
    active: ArcSwapOption<ActiveRules>,
    pub store: Store,
    pub settings: Settings,
    pub samples: Samples,
    pub clients: Clients,
    pub history: Option<History>,
    metrics: Arc<Metrics>,
    keyring: Keyring,
    waiters: Waiters,
    refusal_log: Throttle,
    started: Instant,
}

impl Limiter {
    /// Calls fail until [`Limiter::install`] gives the limiter its first rules.
    pub fn new(store: Store, settings: Settings, metrics: Arc<Metrics>) -> Self {
        Self {
            active: ArcSwapOption::empty(),
            clients: Clients::new(&store),
            history: settings
                .refusal_history
                .then(|| History::new(store.clock(), &metrics)),
            keyring: Keyring::new(&store),
            store,
            waiters: Waiters::new(settings.memory),
            settings,
            samples: Samples::default(),
            metrics,
            refusal_log: Throttle::new(Duration::from_secs(1)),
            started: Instant::now(),
        }
    }

    /// Replaces the rules and leaves the counters as they are. Returns the old rules, which calls
    /// under way may still hold.
    pub fn install(&self, rules: RuleSet) -> Option<Arc<ActiveRules>> {
        let old = self.active.load_full();
        let records = self.clients.follow(&rules, &self.store, old.is_none());
        let new = ActiveRules::new(rules, records, old.as_deref());
        self.active.swap(Some(Arc::new(new)))
    }

    /// How one of the `active` rules has answered on this replica.
    pub fn calls_of(&self, active: &ActiveRules, rule: &Rule, now: Instant) -> CallCounts {
        active.state(rule).calls.counts(now - self.started)
    }

    pub fn active(&self) -> Result<Arc<ActiveRules>, Error> {
        self.active.load_full().ok_or(Error::NoRules)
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
        &self,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let start = Instant::now();
        let mut decided = self.ask(call, Purpose::Decide, deadline).await;
        if let Ok(decision) = &mut decided
            && !decision.follow_ups.is_empty()
        {
            Box::pin(self.follow_up(decision, deadline)).await;
        }
        self.record(call, &decided, Some(start));
        decided
    }

    /// Reports what is used of the call's limits. It charges nothing and leaves no trace in metrics.
    pub async fn usage(
        &self,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        self.ask_about(call, Purpose::Usage, deadline).await
    }

    /// Like [`Limiter::usage`], but it also finds the open reservations.
    pub async fn story(
        &self,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        self.ask_about(call, Purpose::Story, deadline).await
    }

    /// Clears the counters of the call's limits.
    pub async fn reset(
        &self,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        self.ask_about(call, Purpose::Reset, deadline).await
    }

    async fn ask(
        &self,
        call: &Call<'_>,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let mut plan = Plan::new(self, call, purpose)?;
        if !plan.has_domain && plan.active.rules.is_held_back(call.domain) {
            return self.answer_held_back(plan, purpose);
        }
        if let Some(records) = plan.unread_records.take() {
            // The box keeps this larger future out of every call's.
            if let Err(failure) = Box::pin(records.first_read(deadline)).await {
                let readings = self
                    .store
                    .apply_policy(&plan.limits, plan.policy, failure)?;
                return Ok(Decision::new(plan, readings, self.settings.shadow_mode));
            }
            plan = Plan::new(self, call, purpose)?;
        }
        if plan.settlements.is_empty() {
            let readings = self
                .store
                .apply(&plan.limits, plan.policy, deadline)
                .await?;
            return Ok(Decision::new(plan, readings, self.settings.shadow_mode));
        }
        let readings = self.apply_settling(&mut plan, deadline).await?;
        let decision = Decision::new(plan, readings, self.settings.shadow_mode);
        for status in decision
            .reservations()
            .filter(|status| status.matched.check.action == store::Action::Settle)
        {
            self.waiters.note_freed_slot(status);
        }
        Ok(decision)
    }
}

#[cfg(test)]
mod tests;
