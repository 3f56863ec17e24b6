//! The rules in force, with what the limiter keeps for each.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ahash::AHashMap;
use smallvec::SmallVec;

use super::rule_calls::RuleCalls;
use crate::clients::DomainRecords;
use crate::rules::{ClientSettings, Rule, RuleId, RuleLimit, RuleSet};
use crate::store::{Companion, MeterId, Reading};
use crate::telemetry::Series;
use crate::time::Micros;

pub struct ActiveRules {
    pub rules: Arc<RuleSet>,
    /// Indexed by [`RuleId`].
    states: Box<[RuleState]>,
    /// There is an entry for each domain that has `client_keys`.
    records: AHashMap<Arc<str>, Arc<DomainRecords>>,
    /// The rules of domains with `secret_keys`, by domain and path. A reservation names its rule in this way.
    by_path: AHashMap<(Arc<str>, String), RuleId>,
    warned_of_missing_plan: AtomicBool,
    /// The pools by domain and name.
    pools: AHashMap<(Arc<str>, Arc<str>), PoolLevel>,
}

/// What this replica last saw of a pool.
struct PoolLevel {
    refill_time: Micros,
    full_at: AtomicU64,
}

#[derive(Default)]
pub(super) struct RuleState {
    /// The hash of each of the rule's limits, kept so that a call need not compute it.
    pub meters: SmallVec<[MeterId; 1]>,
    /// The rule's statistics, unless their name depends on a client's values.
    pub series: OnceLock<Arc<Series>>,
    /// The count of its domain's descriptors that matched a rule.
    pub matched: OnceLock<prometheus::IntCounter>,
    /// A rule that a reload leaves at its path keeps these.
    pub calls: Arc<RuleCalls>,
    /// A gateway has asked about this rule at a cost of 0, so it will report usage afterwards.
    pub gets_reports: AtomicBool,
}

impl ActiveRules {
    pub(super) fn new(
        rules: Arc<RuleSet>,
        records: AHashMap<Arc<str>, Arc<DomainRecords>>,
        previous: Option<&Self>,
    ) -> Self {
        let counterparts = previous.map(|previous| previous.counterparts(&rules));
        let calls_so_far = |rule: &Rule| {
            let counterpart = counterparts.as_ref()?[rule.id]?;
            Some(previous?.states[counterpart].calls.clone())
        };
        let state = |rule: &Rule| RuleState {
            meters: rule.limits().iter().map(meter_of).collect(),
            calls: calls_so_far(rule).unwrap_or_default(),
            ..RuleState::default()
        };
        let has_secrets = |rule: &&Rule| {
            rules
                .domain(rule.domain.as_bytes())
                .is_some_and(|domain| !domain.clients.secret_keys.is_empty())
        };
        fn pools_of(rule: &Rule) -> impl Iterator<Item = ((Arc<str>, Arc<str>), PoolLevel)> {
            let level = |limit: &RuleLimit| PoolLevel {
                refill_time: limit.limit.refill_time(),
                full_at: AtomicU64::new(0),
            };
            rule.limits().iter().filter_map(move |limit| {
                Some(((rule.domain.clone(), limit.pool.clone()?), level(limit)))
            })
        }
        let paths = rules
            .rules()
            .iter()
            .filter(has_secrets)
            .map(|rule| ((rule.domain.clone(), rules.path(rule)), rule.id));
        Self {
            records,
            pools: rules.rules().iter().flat_map(pools_of).collect(),
            by_path: paths.collect(),
            warned_of_missing_plan: AtomicBool::new(false),
            states: rules.rules().iter().map(state).collect(),
            rules,
        }
    }

    pub(super) fn rule(&self, id: RuleId) -> &Rule {
        &self.rules.rules()[id]
    }

    pub(super) fn note_pool(&self, domain: &Arc<str>, pool: &Arc<str>, reading: &Reading) {
        if let Some(level) = self.pools.get(&(domain.clone(), pool.clone())) {
            let lacking = reading.after as f64 / reading.capacity.max(1) as f64;
            level.full_at.store(
                reading.at + (lacking * level.refill_time as f64) as Micros,
                Relaxed,
            );
        }
    }

    /// Each pool's domain and name, with the share of its burst that is left.
    pub fn pool_levels(&self, now: Micros) -> impl Iterator<Item = (&str, &str, f64)> {
        self.pools.iter().map(move |((domain, pool), level)| {
            let lacking =
                level.full_at.load(Relaxed).saturating_sub(now) as f64 / level.refill_time as f64;
            (&**domain, &**pool, (1.0 - lacking).max(0.0))
        })
    }

    pub(super) fn rule_at(&self, domain: &Arc<str>, path: &str) -> Option<&Rule> {
        self.by_path
            .get(&(domain.clone(), path.to_owned()))
            .map(|&id| self.rule(id))
    }

    pub(super) fn records(&self, domain: &str) -> Option<&Arc<DomainRecords>> {
        self.records.get(domain)
    }

    pub fn client_settings(&self, domain: &[u8]) -> Option<&ClientSettings> {
        self.rules.domain(domain).map(|domain| &domain.clients)
    }

    /// Warns once for each rule set that is loaded.
    pub(super) fn warn_of_missing_plan(&self, domain: &[u8], plan: &str) {
        if !self.warned_of_missing_plan.swap(true, Relaxed) {
            tracing::warn!(
                domain = &*String::from_utf8_lossy(domain),
                plan,
                "a client has a plan that the rules lack, so the rules' own sizes apply"
            );
        }
    }

    pub(super) fn state(&self, rule: &Rule) -> &RuleState {
        &self.states[rule.id]
    }

    /// For each of the `new` rules, the rule here that has the same domain and path.
    fn counterparts(&self, new: &RuleSet) -> Vec<Option<RuleId>> {
        let by_place: AHashMap<_, _> = self
            .rules
            .rules()
            .iter()
            .map(|rule| {
                (
                    (&rule.domain, rule.parent, &rule.key, &rule.selector),
                    rule.id,
                )
            })
            .collect();
        let mut counterparts: Vec<Option<RuleId>> = Vec::with_capacity(new.rules().len());
        for rule in new.rules() {
            let below = |parent| by_place.get(&(&rule.domain, parent, &rule.key, &rule.selector));
            // A parent comes before its children, so its counterpart is known by now.
            let found = match rule.parent {
                None => below(None),
                Some(parent) => counterparts[parent].and_then(|parent| below(Some(parent))),
            };
            counterparts.push(found.copied());
        }
        counterparts
    }
}

pub(super) fn meter_of(limit: &RuleLimit) -> MeterId {
    let mut meter = MeterId::of(&limit.limit);
    if limit.is_in_flight() {
        meter = meter.companion(Companion::Slots);
    }
    if limit.dry_run {
        meter.companion(Companion::DryRun)
    } else {
        meter
    }
}
