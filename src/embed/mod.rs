//! The library's API: the limiter, inside another program.

mod clients;
mod layer;
mod reservation;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use self::clients::{Client, ClientChange, LedgerQuery, LedgerRow, Page};
pub use self::layer::{RateLimitLayer, RateLimited};
pub use self::reservation::Reservation;
use crate::clock::Clock;
use crate::limiter::{self, Api, Call, Descriptor, SizeSource};
use crate::policy::FailurePolicy;
use crate::rules::Loaded;
use crate::source;
use crate::store::{Capacity, Store, valkey};
use crate::tasks::Tasks;
use crate::telemetry::Metrics;
use crate::workers::Workers;

/// Rules that have been checked, in the format of Headgate's rule files.
pub struct Rules(Loaded);

/// Decides on requests. Clones share their rules and counters.
#[derive(Clone)]
pub struct Limiter(Arc<limiter::Limiter>);

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// A call that wants to go ahead.
#[derive(Clone, Debug)]
pub struct Request {
    domain: String,
    /// Each has its entries, and its own cost if it has one.
    descriptors: Vec<(Entries, Option<u64>)>,
    cost: u64,
    max_wait: Duration,
}

/// The verdict on a request. A refusal is a decision, not an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Decision {
    /// The call may go ahead.
    pub allowed: bool,
    /// The store did not answer, so the [`FailurePolicy`] did.
    pub degraded: bool,
    /// If a limit refused the call, how long until it would pass. A `deny` rule gives no time.
    pub retry_after: Option<Duration>,
    /// Every limit that the call met.
    pub limits: Vec<Limit>,
    /// The rules lack the request's domain, so nothing was limited.
    pub unknown_domain: bool,
}

/// Where one limit stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limit {
    /// Its `name`, or else the path of its rule.
    pub name: String,
    /// The most that can be spent at once.
    pub size: u64,
    /// What is spent.
    pub used: u64,
    /// What is left, with credit and overage.
    pub remaining: u64,
    /// A quota's balance.
    pub credit: i64,
    /// The end of a fixed window. For the others: if over, when the call would pass; else when full.
    pub reset: Duration,
    /// The call does not fit in it.
    pub over: bool,
    /// Where its size came from.
    pub size_source: SizeSource,
}

/// What went wrong. Each holds a message that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The rules cannot be read, or have errors.
    #[error("{0}")]
    Rules(String),
    /// The store's URL or the request is malformed.
    #[error("{0}")]
    Invalid(String),
    /// The store gave no answer, under [`FailurePolicy::Error`].
    #[error("{0}")]
    Unavailable(String),
    /// The reservation has ended.
    #[error("{0}")]
    NotFound(String),
}

impl Error {
    fn of(error: limiter::Error) -> Self {
        let message = error.to_string();
        match error {
            limiter::Error::Invalid(_)
            | limiter::Error::BadRequest(_)
            | limiter::Error::Conflict(_) => Self::Invalid(message),
            limiter::Error::NotFound(_) => Self::NotFound(message),
            limiter::Error::NoRules | limiter::Error::HeldBack | limiter::Error::Store(_) => {
                Self::Unavailable(message)
            }
        }
    }
}

impl Rules {
    /// Reads rules from YAML text.
    pub fn parse(yaml: &str) -> Result<Self, Error> {
        crate::rules::RuleSet::parse("rules", yaml)
            .map(Self)
            .map_err(|problems| Error::Rules(problems.to_string()))
    }

    /// Reads a rule file, or every file in a folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let loaded = source::load_files(path.as_ref(), &source::Options::default());
        loaded
            .map(Self)
            .map_err(|error| Error::Rules(format!("{error:#}")))
    }

    /// What loaded but is probably a mistake, each with its file and line.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.warnings.iter().map(|warning| warning.brief())
    }
}

impl Limiter {
    /// Counts in this process, in at most two million counters.
    pub fn in_memory(rules: Rules) -> Self {
        let metrics = Arc::new(Metrics::default());
        Self::new(
            rules,
            Store::in_memory(
                Capacity::default(),
                Clock::System,
                metrics.clone(),
                Tasks::on_own_thread(),
            ),
            FailurePolicy::default(),
            metrics,
        )
    }

    /// Counts in Valkey or Redis, at a URL such as `--store` takes. The store need not be up yet.
    ///
    /// Its connections run on the Tokio runtime that calls this.
    pub async fn connect(
        rules: Rules,
        url: &str,
        on_failure: FailurePolicy,
    ) -> Result<Self, Error> {
        let address: valkey::Address = url
            .parse()
            .map_err(|error| Error::Invalid(format!("the store's URL: {error:#}")))?;
        let (metrics, workers) = (
            Arc::new(Metrics::default()),
            Workers::only(tokio::runtime::Handle::current()),
        );
        let store = Store::connect(
            valkey::Settings::from(address).into(),
            Capacity::default(),
            Clock::System,
            metrics.clone(),
            &workers,
            Tasks::on(tokio::runtime::Handle::current()),
        )
        .await;
        Ok(Self::new(rules, store, on_failure, metrics))
    }

    fn new(
        rules: Rules,
        store: Store,
        on_store_failure: FailurePolicy,
        metrics: Arc<Metrics>,
    ) -> Self {
        let settings = limiter::Settings {
            on_store_failure,
            ..limiter::Settings::default()
        };
        let limiter = Self(limiter::Limiter::new(store, settings, metrics));
        limiter.set_rules(rules);
        limiter
    }

    /// Replaces the rules, keeping what was spent.
    pub fn set_rules(&self, rules: Rules) {
        self.0.install(rules.0.rules);
    }

    /// Spends the request's cost from every limit that its descriptors match.
    ///
    /// An `in_flight` limit must have a free slot, but only [`Limiter::reserve`] takes one.
    pub async fn check(&self, request: &Request) -> Result<Decision, Error> {
        let decided = self
            .0
            .decide_within(&request.call(), request.max_wait, None)
            .await;
        Ok(Decision::of(&decided.map_err(Error::of)?))
    }

    /// Reports what is used and left of each limit that the request's descriptors match. It charges nothing.
    pub async fn usage(&self, request: &Request) -> Result<Vec<Limit>, Error> {
        let usage = self.admin().usage(&request.call(), None).await;
        Ok(Decision::of(&usage.map_err(Error::of)?).limits)
    }

    /// Clears the counters of those limits. What was billed stays billed.
    pub async fn reset(&self, request: &Request) -> Result<(), Error> {
        self.admin()
            .reset(&request.call(), None, None)
            .await
            .map(drop)
            .map_err(Error::of)
    }

    /// Writes the usage that this limiter still holds, and stops its background work. Call it before the program ends,
    /// if the rules have a `ledger`. Otherwise up to a second of usage is lost, and the ledger shows a gap.
    pub async fn close(self) {
        self.0.store.tasks.drain().await;
        self.0.ledgers.sign_off(Duration::from_secs(10)).await;
    }

    fn admin(&self) -> limiter::Admin<'_> {
        self.0.admin("library")
    }
}

impl Decision {
    fn of(decision: &limiter::Decision) -> Self {
        let limits = decision.limits.iter().map(|status| Limit {
            name: decision.name(status),
            size: status.reading.capacity,
            remaining: status.remaining(),
            used: status.reading.after,
            credit: status.credit(),
            reset: Duration::from_micros(status.reading.reset),
            over: status.reading.over,
            size_source: status.matched.source,
        });
        Self {
            allowed: decision.verdict.allows(),
            degraded: decision.degraded,
            retry_after: decision.retry_after().map(Duration::from_micros),
            limits: limits.collect(),
            unknown_domain: !decision.has_domain,
        }
    }
}

impl Request {
    /// A request with no descriptors yet, that costs 1.
    pub fn new(domain: impl Into<String>) -> Self {
        Self {
            domain: domain.into(),
            descriptors: Vec::new(),
            cost: 1,
            max_wait: Duration::ZERO,
        }
    }

    /// Adds one path down the rules, as keys and values.
    pub fn descriptor<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        mut self,
        entries: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let entries = entries
            .into_iter()
            .map(|(key, value)| (key.as_ref().into(), value.as_ref().into()));
        self.descriptors.push((entries.collect(), None));
        self
    }

    /// Adds a path that has a cost of its own, in the place of the request's.
    pub fn descriptor_with_cost<K: AsRef<[u8]>, V: AsRef<[u8]>>(
        self,
        entries: impl IntoIterator<Item = (K, V)>,
        cost: u64,
    ) -> Self {
        let mut request = self.descriptor(entries);
        if let Some((_, own_cost)) = request.descriptors.last_mut() {
            *own_cost = Some(cost);
        }
        request
    }

    /// The hits to spend. Zero only asks whether a limit is overspent.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Holds the call until it fits, for at most this long and at most ten minutes, instead of refusing it.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    fn call(&self) -> Call<'_> {
        let descriptors = self
            .descriptors
            .iter()
            .map(|(entries, own_cost)| Descriptor {
                has_own_cost: own_cost.is_some(),
                ..Descriptor::new(
                    entries.iter().map(|(key, value)| (key, value)),
                    own_cost.unwrap_or(self.cost),
                )
            });
        Call {
            api: Api::Direct,
            domain: self.domain.as_bytes(),
            descriptors: descriptors.collect(),
        }
    }
}
