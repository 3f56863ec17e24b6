//! Counts what became of the lines and their calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ahash::AHashMap;

use super::log::{Flaws, Timed};
use super::ranked::{Client, MAX_RANKED_CLIENTS};
use super::report::{Counts, Report, RuleReport, Totals};
use super::trial::{Outcome, Trial, borrowed};
use super::unmatched::Unmatched;
use crate::cli::simulation::Simulation;
use crate::limiter::{Match, Verdict};
use crate::ranking::Ranking;
use crate::rules::{Effect, RuleId, show_descriptor};
use crate::time::{Micros, show_time};

#[derive(Default)]
pub struct Tally {
    totals: Totals,
    /// The times of the first call and of the latest.
    span: Option<(Micros, Micros)>,
    rules: AHashMap<RuleId, RuleTally>,
    /// The limits that lines set for descriptors without a rule of their own, by domain.
    overrides: BTreeMap<String, RuleTally>,
    unmatched: Unmatched,
}

/// What one rule did, and whom it refused most.
struct RuleTally {
    counts: Counts,
    ranking: Ranking<String>,
}

impl Default for RuleTally {
    fn default() -> Self {
        Self {
            counts: Counts::default(),
            ranking: Ranking::new(MAX_RANKED_CLIENTS),
        }
    }
}

impl RuleTally {
    fn report(self, domain: String, rule: String, origin: String, top: usize) -> RuleReport {
        let top = self.ranking.top(top).into_iter();
        RuleReport {
            domain,
            rule,
            origin,
            counts: self.counts,
            clients: self.ranking.distinct(),
            top_clients: top
                .map(|(descriptor, count)| Client::new(descriptor, count))
                .collect(),
        }
    }
}

impl Tally {
    pub fn add(
        &mut self,
        &Timed {
            line,
            now,
            ref record,
        }: &Timed,
        outcome: &Outcome,
        trial: &Trial,
    ) {
        self.totals.calls += 1;
        self.span = Some((self.span.map_or(now, |(first, _)| first), now));
        let Some(decision) = outcome.matched() else {
            self.totals.unmatched += 1;
            return self.unmatched.add(line, record, outcome, trial);
        };
        match decision.verdict {
            Verdict::Allowed => self.totals.allowed += 1,
            Verdict::Shadowed => self.totals.shadowed += 1,
            Verdict::Refused => self.totals.refused += 1,
            Verdict::Denied => self.totals.denied += 1,
        }
        for (matched, entries) in decision.descriptors.iter().zip(&outcome.descriptors) {
            let RuleTally { counts, ranking } = match matched.rule {
                Some(rule) => self.rules.entry(rule).or_default(),
                None if matched.matched == Match::Miss => continue,
                None => self.overrides.entry(outcome.domain.clone()).or_default(),
            };
            counts.calls += 1;
            // A spent quota refuses nothing while another has room.
            let is_refused =
                decision.is_over(matched) && !matched.shadow && !decision.verdict.allows();
            let is_shadowed = (matched.shadow && decision.is_over(matched))
                || decision
                    .limits_of(matched)
                    .any(|status| status.is_dry_run() && status.reading.over);
            if is_refused {
                counts.refused += 1;
            } else if is_shadowed {
                counts.shadowed += 1;
            } else {
                continue;
            }
            ranking.add(show_descriptor(borrowed(entries)), 1, ());
        }
    }

    pub fn report(mut self, simulation: &Simulation, flaws: Flaws, top: usize) -> Report {
        let set = &simulation.active.rules;
        let mut rules = Vec::new();
        for rule in set.rules() {
            let tally = self.rules.remove(&rule.id);
            // An override can give a limit to a rule that has no effect of its own.
            if tally.is_some() || !matches!(rule.effect, Effect::Nothing) {
                let (domain, origin) = (rule.domain.to_string(), rule.origin.to_string());
                rules.push(
                    tally
                        .unwrap_or_default()
                        .report(domain, set.path(rule), origin, top),
                );
            }
        }
        for (domain, tally) in self.overrides {
            rules.push(tally.report(domain, "override".into(), "the log".into(), top));
        }
        rules.sort_by_key(|RuleReport { counts, .. }| {
            Reverse((counts.refused + counts.shadowed, counts.calls))
        });
        Report {
            totals: Totals {
                out_of_order: flaws.late,
                unreadable: flaws.unreadable,
                first_unreadable: flaws.first_unreadable,
                ..self.totals
            },
            from: self.span.map(|(first, _)| show_time(first)),
            to: self.span.map(|(_, latest)| show_time(latest)),
            longest_step_back_ms: flaws.longest_delay / 1000,
            evicted_counters: simulation.evicted(),
            rules,
            unmatched_causes: self.unmatched.report(),
            against: None,
        }
    }
}
