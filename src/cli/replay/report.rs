//! The result of a replay, as JSON and as text.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

use super::comparison::ComparisonReport;
use super::ranked::Client;
use super::unmatched::UnmatchedCause;
use crate::cli::{table, value};

#[derive(Default, Serialize)]
pub struct Totals {
    pub calls: u64,
    pub allowed: u64,
    pub shadowed: u64,
    pub refused: u64,
    pub denied: u64,
    /// Allowed for want of a rule.
    pub unmatched: u64,
    /// They came too late to be put in order, and ran more than a second after their time.
    pub out_of_order: u64,
    pub unreadable: u64,
    pub first_unreadable: Vec<Unreadable>,
}

#[derive(Serialize)]
pub struct Unreadable {
    pub line: u64,
    pub cause: String,
}

/// Of the descriptors that reached one rule.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub calls: u64,
    pub refused: u64,
    pub shadowed: u64,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub totals: Totals,
    pub from: Option<String>,
    pub to: Option<String>,
    pub longest_step_back_ms: u64,
    pub evicted_counters: u64,
    /// Every rule with an effect, the most refusing first.
    pub rules: Vec<RuleReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmatched_causes: Vec<UnmatchedCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<ComparisonReport>,
}

#[derive(Serialize)]
pub struct RuleReport {
    pub domain: String,
    pub rule: String,
    pub origin: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// How many were refused or shadowed; `None` if too many to count.
    pub clients: Option<usize>,
    pub top_clients: Vec<Client>,
}

impl Report {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let Totals {
            calls,
            allowed,
            shadowed,
            refused,
            denied,
            unmatched,
            ..
        } = self.totals;
        let (Some(from), Some(to)) = (&self.from, &self.to) else {
            return writeln!(out, "The log is empty.");
        };
        writeln!(out, "Calls: {calls}, from {from} to {to}")?;
        writeln!(
            out,
            "{allowed} allowed, {refused} refused, {denied} denied, {shadowed} shadowed, {unmatched} unmatched\n"
        )?;

        let reached: Vec<_> = self
            .rules
            .iter()
            .filter(|rule| rule.counts.calls > 0)
            .collect();
        let row = |rule: &&RuleReport| {
            let [calls, refused, shadowed] =
                [rule.counts.calls, rule.counts.refused, rule.counts.shadowed]
                    .map(|n| n.to_string());
            let clients = rule
                .clients
                .map_or("many".into(), |count| count.to_string());
            [
                rule.domain.clone(),
                rule.rule.clone(),
                calls,
                refused,
                shadowed,
                clients,
                rule.origin.clone(),
            ]
        };
        let header = [
            "DOMAIN", "RULE", "CALLS", "REFUSED", "SHADOWED", "CLIENTS", "WHERE",
        ];
        table::write(out, header, reached.iter().map(row).collect())?;
        if reached.len() < self.rules.len() {
            writeln!(
                out,
                "Rules that no call reached: {} (--json lists them)",
                self.rules.len() - reached.len()
            )?;
        }
        for rule in reached.iter().filter(|rule| !rule.top_clients.is_empty()) {
            let verb = match (rule.counts.refused, rule.counts.shadowed) {
                (_, 0) => "refused",
                (0, _) => "shadowed",
                _ => "refused or shadowed",
            };
            writeln!(out, "\nMost {verb} by {} {}", rule.domain, rule.rule)?;
            for client in &rule.top_clients {
                writeln!(out, "{client}")?;
            }
        }
        if let Some(against) = &self.against {
            against.write(out)?;
        }
        if !self.unmatched_causes.is_empty() {
            writeln!(out, "\nUnmatched calls, by cause")?;
        }
        for cause in &self.unmatched_causes {
            cause.write(out)?;
        }
        self.write_doubts(out)
    }

    fn write_doubts(&self, out: &mut impl Write) -> io::Result<()> {
        let Totals {
            out_of_order,
            unreadable,
            ref first_unreadable,
            ..
        } = self.totals;
        if out_of_order > 0 {
            let longest = value::show_duration(Duration::from_millis(self.longest_step_back_ms));
            writeln!(
                out,
                "\nLines out of order: {out_of_order}, by up to {longest}. Each ran at the latest time before it."
            )?;
        }
        if let evicted @ 1.. = self.evicted_counters {
            writeln!(
                out,
                "\nCounters evicted: {evicted}. Refusals may be missing: raise --max-counters."
            )?;
        }
        if unreadable > 0 {
            writeln!(out, "\nUnreadable lines: {unreadable}")?;
        }
        first_unreadable
            .iter()
            .try_for_each(|Unreadable { line, cause }| writeln!(out, "  line {line}: {cause}"))
    }
}
