//! What the console shows, as `script/types.d.ts` describes it.

use std::collections::BTreeMap;

use prometheus::core::Collector;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{fleet, rules};
use crate::limiter::{ActiveRules, Sample};
use crate::rules::{RuleSet, show_whole_descriptor};
use crate::server::access::Permission;
use crate::server::app::{App, now_ms};

const MAX_CLIENTS: usize = 20;
const MAX_DOMAINS: usize = 1000;
const TOO_LONG: &str = "The descriptor matched no rule, and is too long to keep whole and explain.";

/// Clients' values are shown only for the domains that `permission` covers.
pub fn of(app: &App, permission: &Permission, filter: &str) -> Value {
    let (limiter, metrics) = (&app.limiter, &app.metrics);
    let active = limiter.active().ok();
    let active = active.as_deref();
    let listing = active
        .map(|active| rules::list(limiter, active, filter))
        .unwrap_or_default();
    let load = app.load.lock().clone();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "now_ms": now_ms(),
        "started_ms": app.started_ms,
        "draining": app.draining.is_cancelled(),
        "shadow_mode": limiter.settings.shadow_mode,
        "has_fleet_data": permission.may_see_clients() && fleet::has_data(limiter),
        "has_ledger": fleet::has_ledger(limiter),
        "load": load,
        "domains": active.map(|active| domains(&active.rules)).unwrap_or_default(),
        "held_back": active.map(|active| held_back(&active.rules)),
        "store": store(app, active),
        "totals": {
            "allowed": metrics.allowed.get(),
            "refused": metrics.refused.get() + metrics.denied.get(),
            "shadowed": metrics.shadowed.get(),
            "failed": metrics.failed.get(),
        },
        "pools": active.map(|active| pools(app, permission, active)).unwrap_or_default(),
        "rule_count": listing.count,
        "rules": listing.rows,
        "refused_clients": active.map(|active| refused_clients(app, permission, &active.rules)).unwrap_or_default(),
        "misses": active.map(|active| misses(app, permission, &active.rules)).unwrap_or_default(),
    })
}

fn domains(rules: &RuleSet) -> Vec<&str> {
    let mut names: Vec<_> = rules.domains().map(|domain| &*domain.name).collect();
    names.sort_unstable();
    names.truncate(MAX_DOMAINS);
    names
}

fn held_back(rules: &RuleSet) -> Value {
    let held = &rules.held_back;
    let (with_old_rules, without_rules): (Vec<_>, Vec<_>) = held
        .domains
        .iter()
        .partition(|name| rules.domain(name.as_bytes()).is_some());
    json!({"files": held.files, "with_old_rules": with_old_rules, "without_rules": without_rules})
}

fn pools(app: &App, permission: &Permission, active: &ActiveRules) -> Vec<Value> {
    let mut pools: Vec<_> = active
        .pool_levels(app.limiter.store.now())
        .filter(|(domain, ..)| permission.covers(domain.as_bytes()))
        .collect();
    pools.sort_by_key(|&(domain, name, _)| (domain, name));
    pools
        .into_iter()
        .map(|(domain, name, level)| json!({"domain": domain, "name": name, "level": level}))
        .collect()
}

fn store(app: &App, active: Option<&ActiveRules>) -> Value {
    let default_policy = app.limiter.settings.on_store_failure;
    let mut other_policies = BTreeMap::<_, Vec<&str>>::new();
    for domain in active.iter().flat_map(|active| active.rules.domains()) {
        if let Some(policy) = domain.on_store_failure
            && policy != default_policy
        {
            let domains = other_policies.entry(policy.name()).or_default();
            domains.push(&domain.name);
        }
    }
    for domains in other_policies.values_mut() {
        domains.sort_unstable();
    }
    let degraded = app.metrics.degraded.collect();
    let degraded = degraded
        .iter()
        .flat_map(|family| family.get_metric())
        .map(|series| series.get_counter().get_value());

    let mut store = json!(app.limiter.store.health());
    store["on_failure"] = default_policy.name().into();
    store["other_policies"] = json!(other_policies);
    store["degraded"] = (degraded.sum::<f64>() as u64).into();
    store
}

/// Each client comes with the rule that it would meet now, which a reload may have changed.
fn refused_clients(app: &App, permission: &Permission, rules: &RuleSet) -> Vec<Value> {
    let samples = &app.limiter.observers.samples;
    let mut clients = samples.refused_clients(MAX_CLIENTS, Instant::now());
    clients.retain(|client| permission.covers(&client.sample.domain));
    let rows = clients.into_iter().map(|client| {
        let sample = &client.sample;
        let rule_now = rules
            .domain(&sample.domain)
            .filter(|_| !sample.is_cut)
            .and_then(|domain| rules.find(domain, sample.entries()));
        let mut row = row_of(sample);
        row["rule"] = rule_now
            .map_or(client.rule.clone(), |rule| rules.path(rule))
            .into();
        row["causes"] = json!(client.causes);
        row["calls"] = client.calls().into();
        row
    });
    rows.collect()
}

/// Misses are explained by the rules in force now, so one that has been mended is gone.
fn misses(app: &App, permission: &Permission, rules: &RuleSet) -> Vec<Value> {
    let mut misses = app.limiter.observers.samples.misses();
    misses.retain(|miss| permission.covers(&miss.sample.domain));
    let rows = misses.into_iter().filter_map(|miss| {
        let sample = &miss.sample;
        let entries: Vec<_> = sample.entries().collect();
        let mut explanation = rules.explain(&sample.domain, &entries);
        if sample.is_cut {
            explanation.matched = false;
            explanation.steps.clear();
            explanation.cause = Some(TOO_LONG.to_owned());
        }
        if explanation.matched {
            return None;
        }
        let mut row = row_of(sample);
        let age_ms = miss.seen.elapsed().as_millis() as u64;
        row["seen_ms"] = now_ms().saturating_sub(age_ms).into();
        row["explanation"] = json!(explanation);
        Some(row)
    });
    rows.collect()
}

fn row_of(sample: &Sample) -> Value {
    json!({
        // JavaScript's numbers are too short for it.
        "id": sample.id.to_string(),
        "domain": String::from_utf8_lossy(&sample.domain),
        "descriptor": show_whole_descriptor(sample.entries()),
        "is_cut": sample.is_cut,
    })
}
