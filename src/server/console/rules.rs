//! The console's list of rules: the busiest of those that a filter finds.

use std::cmp::Reverse;

use serde::Serialize;
use tokio::time::Instant;

use crate::limiter::{ActiveRules, CallCounts, Limiter};
use crate::rules::{Effect, Rule, RuleSet};

const MAX_ROWS: usize = 200;

#[derive(Default)]
pub struct Listing {
    /// How many rules the filter finds, listed or not.
    pub count: usize,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    text: RowText,
    allowed: u64,
    refused: u64,
    shadowed: u64,
    recent: u64,
}

/// All that a row says of its rule, which is also what the filter searches.
#[derive(Serialize)]
struct RowText {
    domain: String,
    path: String,
    origin: String,
    limits: Vec<String>,
    flags: Vec<&'static str>,
}

/// A rule is found if its row holds every word of `filter`, in any letter case.
pub fn list(limiter: &Limiter, active: &ActiveRules, filter: &str) -> Listing {
    let (rules, now) = (&active.rules, Instant::now());
    let filter = filter.to_lowercase();
    let words: Vec<_> = filter.split_whitespace().collect();
    let mut found: Vec<_> = rules
        .rules()
        .iter()
        .filter(|rule| rules.is_terminal(rule.id))
        .filter(|rule| words.is_empty() || RowText::of(rules, rule).has_all(&words))
        .map(|rule| (rule, limiter.observers.calls_of(active, rule, now)))
        .collect();
    found.sort_by_key(|(_, calls)| {
        Reverse((calls.recent, calls.allowed + calls.refused + calls.shadowed))
    });
    let row = |&(rule, calls): &(&Rule, CallCounts)| Row {
        text: RowText::of(rules, rule),
        allowed: calls.allowed,
        refused: calls.refused,
        shadowed: calls.shadowed,
        recent: calls.recent,
    };
    Listing {
        count: found.len(),
        rows: found.iter().take(MAX_ROWS).map(row).collect(),
    }
}

impl RowText {
    fn of(rules: &RuleSet, rule: &Rule) -> Self {
        let limits = match &rule.effect {
            Effect::Limits(limits) => limits.iter().map(ToString::to_string).collect(),
            Effect::Deny => vec!["always refused".to_owned()],
            Effect::Unlimited => vec!["no limit".to_owned()],
            Effect::Nothing => vec!["exempt: no limit, and its calls are not counted".to_owned()],
        };
        Self {
            domain: rule.domain.to_string(),
            path: rules.path(rule),
            origin: rule.origin.to_string(),
            limits,
            flags: rule.flags(),
        }
    }

    fn has_all(&self, words: &[&str]) -> bool {
        let (limits, flags) = (self.limits.join(" "), self.flags.join(" "));
        let text = [&*self.domain, &self.path, &self.origin, &limits, &flags].join(" ");
        let text = text.to_lowercase();
        words.iter().all(|word| text.contains(word))
    }
}
