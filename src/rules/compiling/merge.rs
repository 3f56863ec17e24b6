//! Joins the documents that define the same domain.

use ahash::AHashMap;

use crate::rules::diagnosing::problem::Diagnostics;
use crate::rules::reading::spec::{DomainSettings, DomainSpec};

/// Joins the documents that share a domain, if that is `allowed`.
pub fn merge(
    specs: Vec<DomainSpec>,
    allowed: bool,
    diagnostics: &mut Diagnostics,
) -> Vec<DomainSpec> {
    let mut domains: Vec<DomainSpec> = Vec::new();
    let mut index = AHashMap::new();
    for spec in specs {
        let position = *index.entry(spec.name.clone()).or_insert(domains.len());
        let Some(first) = domains.get_mut(position) else {
            domains.push(spec);
            continue;
        };
        if !allowed {
            let message = format!(
                "domain `{}` is already defined at {}",
                spec.name,
                diagnostics.origin(first.at)
            );
            let fix = "keep each domain in one file, or set MERGE_DOMAIN_CONFIG=true";
            diagnostics.error(spec.at.diagnostic(message, fix).conflicts_with(first.at));
            continue;
        }
        if let Some(field) = conflicting_field(&first.settings, &spec.settings) {
            let message = format!("the files of domain `{}` disagree on `{field}`", spec.name);
            diagnostics.error(
                spec.at
                    .diagnostic(message, "set it in one of them")
                    .conflicts_with(first.at),
            );
        }
        first.settings.override_with(spec.settings);
        first.rules.extend(spec.rules);
    }
    domains
}

/// Returns the name of a field that both documents set, to different values.
fn conflicting_field(one: &DomainSettings, other: &DomainSettings) -> Option<&'static str> {
    if let (Some(one), Some(other)) = (one.on_store_failure, other.on_store_failure)
        && one != other
    {
        return Some("on_store_failure");
    }
    if let (Some((_, one)), Some((_, other))) = (&one.gate, &other.gate)
        && one != other
    {
        return Some("gate");
    }
    if one
        .sync
        .zip(other.sync)
        .is_some_and(|(one, other)| one != other)
    {
        return Some("sync");
    }
    if one
        .pools
        .iter()
        .any(|(name, pool)| other.pools.get(name).is_some_and(|others| others != pool))
    {
        return Some("pools");
    }
    let differs = |(name, sizes)| other.plans.get(name).is_some_and(|others| others != sizes);
    if one.plans.iter().any(differs) {
        return Some("plans");
    }
    None
}
