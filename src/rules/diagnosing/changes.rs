//! What a reload takes away: the things that an operator would want to hear of, if they were not meant.

use ahash::AHashMap;

use crate::rules::{Effect, Rule, RuleLimit, RuleSet};

/// How many rules a warning names.
const MAX_NAMED: usize = 5;

impl RuleSet {
    /// Warnings about what is lost by replacing these rules with `new`.
    pub(crate) fn losses(&self, new: &RuleSet) -> Vec<String> {
        let name = |rules: &RuleSet, rule: &Rule| format!("{} {}", rule.domain, rules.path(rule));
        let new_rules: AHashMap<_, _> = new
            .rules()
            .iter()
            .map(|rule| (name(new, rule), rule))
            .collect();

        let mut domains: Vec<_> = self
            .domains
            .values()
            .map(|domain| domain.name.to_string())
            .collect();
        domains.retain(|domain| new.domain(domain.as_bytes()).is_none());
        domains.sort();
        let mut removed = Vec::new();
        let mut restarted = Vec::new();
        for rule in self.rules().iter().filter(|rule| restrictions(rule) > 0) {
            if new.domain(rule.domain.as_bytes()).is_none() {
                continue;
            }
            let name = name(self, rule);
            match new_rules.get(&name) {
                Some(now) if restrictions(now) >= restrictions(rule) => {
                    if restarts_counters(rule, now) {
                        restarted.push(name);
                    }
                }
                _ => removed.push(name),
            }
        }

        let mut plans = Vec::new();
        for (old, new) in self
            .domains()
            .filter_map(|old| Some((old, new.domain(old.name.as_bytes())?)))
        {
            let gone = old
                .clients
                .plans
                .keys()
                .filter(|plan| !new.clients.plans.contains_key(*plan));
            plans.extend(gone.map(|plan| format!("{} {plan}", old.name)));
        }
        plans.sort();
        let warnings = [
            (
                "the new rules lack these plans, whose clients now get the rules' own sizes",
                plans,
            ),
            (
                "the new rules lack these domains, whose calls now all pass",
                domains,
            ),
            ("the new rules remove limits from these rules", removed),
            (
                "the new rules rename the counters of these rules, so their counts restart from zero",
                restarted,
            ),
        ];
        warnings
            .into_iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(what, names)| format!("{what}: {}", list(&names)))
            .collect()
    }
}

/// How many limits a rule has. A `deny` counts as one.
fn restrictions(rule: &Rule) -> usize {
    if matches!(rule.effect, Effect::Deny) {
        1
    } else {
        rule.limits().len()
    }
}

/// A counter is named by its algorithm, its window, its time zone and which values share it.
fn restarts_counters(old: &Rule, new: &Rule) -> bool {
    let same_counter = |one: &RuleLimit, other: &RuleLimit| one.counter() == other.counter();
    let is_kept = |limit| {
        old.shares_on_path == new.shares_on_path
            && old.respells_on_path == new.respells_on_path
            && old.ipv6_prefix == new.ipv6_prefix
            && old.fold == new.fold
            && new.limits().iter().any(|other| same_counter(limit, other))
    };
    !new.limits().is_empty() && !old.limits().iter().all(is_kept)
}

fn list(names: &[String]) -> String {
    let named = names[..names.len().min(MAX_NAMED)].join("; ");
    match names.len().checked_sub(MAX_NAMED) {
        Some(more @ 1..) => format!("{named}; and {more} more"),
        _ => named,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn losses(old: &str, new: &str) -> Vec<String> {
        let load = |text: &str| RuleSet::parse("rules", text).unwrap().rules;
        load(old).losses(&load(new))
    }

    #[test]
    fn a_reload_names_what_it_removes_or_restarts() {
        let file = |limit: &str| format!("{{domain: d, descriptors: [{{key: user, {limit}}}]}}");
        let daily = file("rate_limit: {requests_per_unit: 5, unit: day}");
        assert!(losses(&daily, &daily.replace('5', "9")).is_empty());
        assert!(losses(&daily, &file("deny: true")).is_empty());
        for (new, warning) in [
            (
                daily.replace("domain: d", "domain: e"),
                "lack these domains, whose calls now all pass: d",
            ),
            (
                daily.replace("user", "other"),
                "remove limits from these rules: d user",
            ),
            (
                file("rate_limit: {unlimited: true}"),
                "remove limits from these rules: d user",
            ),
            (daily.replace("day", "hour"), "restart from zero: d user"),
            (
                daily.replace("day", "day, calendar: Europe/Paris"),
                "restart from zero: d user",
            ),
            (
                daily.replace("day", "day, algorithm: token_bucket"),
                "restart from zero: d user",
            ),
        ] {
            assert!(
                matches!(&losses(&daily, &new)[..], [only] if only.ends_with(warning)),
                "{new}"
            );
        }
    }
}
