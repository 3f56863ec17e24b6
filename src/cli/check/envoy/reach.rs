//! Finds the rules that a descriptor can reach, when some of its values are known only at run time.

use std::collections::BTreeMap;

use super::actions::Entry;
use crate::rules::{Domain, Rule, RuleId, RuleSet, Selector};

/// How a value that is known only at run time is shown.
pub const AT_RUN_TIME: &str = "<any>";

/// Where one descriptor can get to.
pub struct Reach<'a> {
    /// The rules that it can end on, and that are meant to be ended on.
    pub ends: Vec<&'a Rule>,
    /// The values that take it farthest, from its first entry on.
    farthest: Vec<String>,
}

impl<'a> Reach<'a> {
    pub fn of(rules: &'a RuleSet, domain: &Domain, entries: &[Entry]) -> Self {
        // Each rule that the entries so far can reach, with values that do so. `None` is the top of the domain.
        let mut reached = BTreeMap::<Option<RuleId>, Vec<String>>::from([(None, Vec::new())]);
        let mut farthest = Vec::new();
        for entry in entries {
            let mut next = if entry.is_optional {
                reached.clone()
            } else {
                BTreeMap::new()
            };
            let known = entry
                .key
                .as_ref()
                .zip(entry.value.as_ref())
                .map(|(key, value)| (key.as_bytes(), value.as_bytes()));
            for (&parent, values) in &reached {
                for rule in rules.below(domain, parent, known) {
                    if entry.key.as_deref().is_none_or(|key| key == &*rule.key) {
                        let value = entry
                            .value
                            .clone()
                            .unwrap_or_else(|| example(&rule.selector));
                        next.insert(Some(rule.id), [&values[..], &[value]].concat());
                    }
                }
            }
            reached = next;
            farthest = reached
                .values()
                .chain([&farthest])
                .max_by_key(|values| values.len())
                .cloned()
                .unwrap_or_default();
        }
        let ends = reached
            .into_keys()
            .flatten()
            .filter(|&id| rules.is_terminal(id));
        Self {
            ends: ends.map(|id| &rules.rules()[id]).collect(),
            farthest,
        }
    }

    /// Why it reaches no rule, as `headgate explain` would say of the call that gets farthest.
    pub fn cause(&self, rules: &RuleSet, domain: &Domain, entries: &[Entry]) -> Option<String> {
        let mut call = Vec::new();
        for (position, entry) in entries.iter().enumerate() {
            let value = entry.value.as_ref().or(self.farthest.get(position));
            call.push((
                entry.key.as_ref()?.as_bytes(),
                value.map_or(AT_RUN_TIME, String::as_str).as_bytes(),
            ));
        }
        // An example may miss the pattern that it stands for, and the cause would then be the example's.
        let gets_as_far = self.farthest.is_empty()
            || rules
                .find(domain, call.iter().copied().take(self.farthest.len()))
                .is_some();
        rules
            .explain(domain.name.as_bytes(), &call)
            .cause
            .filter(|_| gets_as_far)
    }
}

fn example(selector: &Selector) -> String {
    match selector {
        Selector::Any | Selector::Regex(_) => AT_RUN_TIME.into(),
        Selector::Exact(text) | Selector::Wildcard(text) => text.to_string(),
        Selector::Cidr(network) => network.addr().to_string(),
    }
}
