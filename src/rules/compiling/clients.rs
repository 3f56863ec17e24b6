//! Checks a domain's plans, keys and ledgers against its rules, and compiles them.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use crate::algorithm::Algorithm;
use crate::rules::diagnosing::problem::Diagnostics;
use crate::rules::diagnosing::suggest;
use crate::rules::reading::limit::LimitSpec;
use crate::rules::reading::spec::{DomainSpec, RuleSpec};
use crate::rules::spelling::Spelling;
use crate::rules::{ClientSettings, GateSource, NamedLimit, Selector};

pub fn check(domain: &DomainSpec, envoy_keys: bool, diagnostics: &mut Diagnostics) {
    let settings = &domain.settings;
    if envoy_keys && !settings.secret_keys.is_empty() {
        diagnostics.error(domain.at.diagnostic(
            "`secret_keys` cannot be used with `--key-format envoy`, whose keys hold the values",
            "use Headgate's key format",
        ));
    }
    let names: AHashSet<_> = limits_of(domain)
        .filter_map(|limit| limit.name.as_ref())
        .collect();
    for limit in limits_of(domain) {
        if let Some(former) = &limit.options.renamed_from
            && names.contains(former)
        {
            diagnostics.error(limit.at.diagnostic(
                format!("this limit is `renamed_from` `{former}`, but a limit still has that name"),
                "remove one of them",
            ));
        }
        if settings.gate.is_some() && limit.algorithm() == Algorithm::InFlight {
            diagnostics.warn(limit.at.diagnostic(
                "the gate never sees a request end, so its requests take no slot of this `in_flight` limit",
                "reserve through Envoy or /v1/check, or use a limit over time",
            ));
        }
    }
    for rule in domain.rules.iter().flat_map(RuleSpec::with_descendants) {
        if rule.fold && matches!(rule.selector, Selector::Exact(_) | Selector::Wildcard(_)) {
            diagnostics.warn(rule.at.diagnostic(
                "`fold` does not change what `value` matches, so another spelling misses this rule",
                "use `regex` with `(?i)`, or the key alone",
            ));
        }
    }
    check_plans(domain, diagnostics);
}

fn check_plans(domain: &DomainSpec, diagnostics: &mut Diagnostics) {
    let settings = &domain.settings;
    if settings.plans.is_empty() {
        return;
    }
    if settings.client_keys.is_empty() {
        diagnostics.warn(domain.at.diagnostic(
            "no client can have one of these `plans`, because the domain has no `client_keys`",
            "add the keys that name clients, such as `client_keys: [tenant]`",
        ));
    }
    let named = named_limits(domain);
    for (plan, spec) in &settings.plans {
        for size in &spec.sizes {
            let Some(&limit) = named.get(&*size.limit) else {
                let message = format!(
                    "the plan `{plan}` sizes `{}`, but no limit of the domain has that name",
                    size.limit
                );
                // The search reads every name, so it is made only for a warning that will be shown.
                let meant = diagnostics
                    .shows_next_warning()
                    .then(|| suggest::nearest(&size.limit, named.keys().map(|name| &**name)));
                let fix = match meant.flatten() {
                    Some(meant) => format!("did you mean `{meant}`?"),
                    None => "give the limit that `name`".into(),
                };
                diagnostics.warn(size.at.diagnostic(message, fix));
                continue;
            };
            if let Err(message) = size.allowance.check(limit) {
                diagnostics.error(
                    size.at
                        .diagnostic(message, "give a smaller size, or use another algorithm"),
                );
            }
        }
    }
}

/// The ledgers are added as their rules are compiled.
pub fn compile(domain: &DomainSpec) -> ClientSettings {
    let settings = &domain.settings;
    let plans = settings.plans.iter().map(|(name, spec)| {
        let sizes = spec
            .sizes
            .iter()
            .map(|size| (size.limit.clone(), size.allowance));
        (name.clone(), sizes.collect())
    });
    let renamed = settings
        .plans
        .iter()
        .filter_map(|(name, spec)| Some((spec.renamed_from.clone()?, name.clone())));
    ClientSettings {
        client_keys: settings.client_keys.clone(),
        secret_keys: settings.secret_keys.clone(),
        plans: plans.collect(),
        renamed_plans: renamed.collect(),
        named_limits: if settings.client_keys.is_empty() {
            AHashMap::new()
        } else {
            named_limits(domain)
        },
        ledgers: AHashMap::new(),
        spellings: spellings(domain),
    }
}

/// A record belongs to a key and not to a rule, so it follows whichever rule or gate joins the most values.
fn spellings(domain: &DomainSpec) -> AHashMap<Box<[u8]>, Spelling> {
    let mut spellings = AHashMap::<Box<[u8]>, Spelling>::new();
    let join_networks = |spelling: &mut Spelling, prefix: u8| {
        spelling.ipv6_prefix = Some(spelling.ipv6_prefix.unwrap_or(prefix).min(prefix));
    };
    for rule in domain.rules.iter().flat_map(RuleSpec::with_descendants) {
        if rule.fold || rule.ipv6_prefix.is_some() {
            let spelling = spellings.entry(rule.key.as_bytes().into()).or_default();
            spelling.folds |= rule.fold;
            if let Some(prefix) = rule.ipv6_prefix {
                join_networks(spelling, prefix);
            }
        }
    }
    let written_gate = domain.settings.gate.as_ref().map(|(_, gate)| gate);
    let gate = written_gate.cloned().unwrap_or_default();
    for (key, source) in gate
        .descriptors
        .iter()
        .flatten()
        .flat_map(|entry| &entry.choices)
    {
        if *source == GateSource::ClientIp {
            let spelling = spellings.entry(key.as_bytes().into()).or_default();
            // A domain that has not written its gate may never use it, so a rule's own prefix wins.
            if written_gate.is_some() || spelling.ipv6_prefix.is_none() {
                join_networks(spelling, gate.ipv6_prefix);
            }
        }
    }
    spellings
}

fn limits_of(domain: &DomainSpec) -> impl Iterator<Item = &LimitSpec> {
    let rules = domain.rules.iter().flat_map(RuleSpec::with_descendants);
    rules.flat_map(|rule| &rule.limits)
}

fn named_limits(domain: &DomainSpec) -> AHashMap<Arc<str>, NamedLimit> {
    let mut named = AHashMap::new();
    for limit in limits_of(domain) {
        let (algorithm, is_quota) = (limit.algorithm(), limit.options.ledger.is_some());
        for name in limit
            .name
            .iter()
            .chain(&limit.options.renamed_from)
            .chain(&limit.options.pool)
        {
            let known = named.entry(name.clone()).or_insert(NamedLimit {
                algorithm,
                is_quota,
            });
            known.is_quota |= is_quota;
            if algorithm.max_size() < known.algorithm.max_size()
                || algorithm == Algorithm::SlidingLog
            {
                known.algorithm = algorithm;
            }
        }
    }
    named
}
