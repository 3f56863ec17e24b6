//! What a rule set says of limits and plans, in a form that can be compared with another's and sent to a command.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::algorithm::Calendar;
use crate::rules::clients::PlanSizes;
use crate::rules::{Effect, Rule, RuleLimit, RuleSet};
use crate::time::Micros;

/// Each domain, by its name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outline(pub BTreeMap<String, DomainOutline>);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DomainOutline {
    pub client_keys: Vec<String>,
    /// The limits of each rule that has any, by its path. A `deny` rule has none.
    pub rules: BTreeMap<String, Vec<LimitOutline>>,
    pub plans: BTreeMap<String, PlanOutline>,
    /// Only a server knows these.
    pub clients: Option<ClientCounts>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClientCounts {
    pub records: u64,
    pub by_plan: BTreeMap<String, u64>,
    /// The own sizes, grants and balances that name each limit.
    pub by_limit: BTreeMap<String, u64>,
    pub by_ledger: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PlanOutline {
    pub sizes: String,
    pub renamed_from: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LimitOutline {
    /// Its name, and any other that records can call it by.
    pub names: Vec<String>,
    pub summary: String,
    pub ledger: Option<String>,
    /// All that names its counters, apart from the next two.
    counter: String,
    zone: Option<String>,
    has_references_key: bool,
    window: Micros,
    primary_zone: Option<String>,
    is_carried: bool,
}

impl LimitOutline {
    fn of(rule: &Rule, limit: &RuleLimit, rules: &RuleSet) -> Self {
        let spellings: Vec<_> = rules
            .ancestry(rule)
            .iter()
            .map(|level| (level.share_threshold, level.fold, level.ipv6_prefix))
            .collect();
        let (calendar, window) = (
            limit.limit.calendar(),
            if limit.is_in_flight() {
                0
            } else {
                limit.limit.window
            },
        );
        Self {
            names: limit.names().map(str::to_owned).collect(),
            summary: format!(
                "{limit}{}",
                if rule.shadow_mode {
                    ", in shadow mode"
                } else {
                    ""
                }
            ),
            ledger: limit.ledger.as_ref().map(|ledger| ledger.name.to_string()),
            counter: format!(
                "{:?}",
                (
                    limit.limit.algorithm,
                    window,
                    limit.dry_run,
                    limit.pool.as_deref(),
                    spellings
                )
            ),
            zone: calendar.map(|calendar| calendar.zone_name().into()),
            has_references_key: rules.envoy_keys && !rule.extended,
            window,
            primary_zone: calendar.map(|calendar| calendar.primary_zone_name().into()),
            is_carried: limit.limit.is_carried() && !limit.dry_run,
        }
    }

    /// Whether this limit goes on from the counts of `old`, as it is or by `limiter/carrying.rs`.
    pub fn keeps_counts_of(&self, old: &Self) -> bool {
        let has_same_key =
            self.zone == old.zone && self.has_references_key == old.has_references_key;
        let was_plain_day = old.zone.is_none()
            && Calendar::is_plain_day(
                self.primary_zone.as_deref().unwrap_or_default(),
                self.window,
            );
        let has_same_periods = if self.has_references_key {
            self.zone == old.zone
        } else {
            self.primary_zone == old.primary_zone || was_plain_day
        };
        self.counter == old.counter && (has_same_key || (self.is_carried && has_same_periods))
    }
}

impl RuleSet {
    pub(crate) fn outline(&self) -> Outline {
        let mut domains = BTreeMap::new();
        for domain in self.domains() {
            let plan = |(name, sizes): (&str, &PlanSizes)| {
                let mut sizes: Vec<_> = sizes
                    .iter()
                    .map(|(limit, allowance)| format!("{limit}={allowance}"))
                    .collect();
                sizes.sort();
                let renamed = domain
                    .clients
                    .renamed_plans
                    .iter()
                    .find(|(_, now)| &***now == name);
                (
                    name.to_string(),
                    PlanOutline {
                        sizes: sizes.join(", "),
                        renamed_from: renamed.map(|(former, _)| former.to_string()),
                    },
                )
            };
            let outline = DomainOutline {
                client_keys: domain
                    .clients
                    .client_keys
                    .iter()
                    .map(ToString::to_string)
                    .collect(),
                plans: domain
                    .clients
                    .plans
                    .iter()
                    .map(|(name, sizes)| plan((name, sizes)))
                    .collect(),
                ..DomainOutline::default()
            };
            domains.insert(domain.name.to_string(), outline);
        }
        for rule in self
            .rules()
            .iter()
            .filter(|rule| matches!(rule.effect, Effect::Deny | Effect::Limits(_)))
        {
            let limits = rule
                .limits()
                .iter()
                .map(|limit| LimitOutline::of(rule, limit, self));
            if let Some(domain) = domains.get_mut(&*rule.domain) {
                domain.rules.insert(self.path(rule), limits.collect());
            }
        }
        Outline(domains)
    }
}
