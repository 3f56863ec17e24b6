//! `--against`: the calls that the rules and the old rules answer differently.

use std::io::{self, Write};

use serde::Serialize;

use super::ranked::{Client, MAX_RANKED_CLIENTS};
use super::trial::{Outcome, Refusal, Trial};
use crate::ranking::Ranking;

pub struct Comparison {
    /// The old rules, which keep counters of their own.
    pub old: Trial,
    name: String,
    refused_before: u64,
    newly_refused: Change,
    newly_allowed: Change,
}

/// The calls whose answer changed in one direction.
struct Change {
    calls: u64,
    ranking: Ranking<Refusal>,
}

#[derive(Serialize)]
pub struct ComparisonReport {
    rules: String,
    /// The calls that the old rules refused or denied.
    refused: u64,
    newly_refused: ChangeReport,
    newly_allowed: ChangeReport,
}

#[derive(Serialize)]
struct ChangeReport {
    calls: u64,
    /// This is `None` if there are too many to count.
    clients: Option<usize>,
    top_clients: Vec<ChangedClient>,
}

#[derive(Serialize)]
struct ChangedClient {
    domain: String,
    /// The rule that refuses the client, or that used to.
    rule: String,
    #[serde(flatten)]
    client: Client,
}

impl Comparison {
    pub fn new(old: Trial, name: String) -> Self {
        Self {
            old,
            name,
            refused_before: 0,
            newly_refused: Change::new(),
            newly_allowed: Change::new(),
        }
    }

    pub fn add(&mut self, old: &Outcome, new: &Outcome) {
        self.refused_before += u64::from(old.is_refused());
        match (old.is_refused(), new.is_refused()) {
            (false, true) => self.newly_refused.add(new),
            (true, false) => self.newly_allowed.add(old),
            _ => {}
        }
    }

    pub fn report(self, top: usize) -> ComparisonReport {
        ComparisonReport {
            rules: self.name,
            refused: self.refused_before,
            newly_refused: self.newly_refused.report(top),
            newly_allowed: self.newly_allowed.report(top),
        }
    }
}

impl Change {
    fn new() -> Self {
        Self {
            calls: 0,
            ranking: Ranking::new(MAX_RANKED_CLIENTS),
        }
    }

    fn add(&mut self, refused: &Outcome) {
        self.calls += 1;
        for refusal in refused.refusals() {
            self.ranking.add(refusal, 1, ());
        }
    }

    fn report(&self, top: usize) -> ChangeReport {
        let top = self.ranking.top(top).into_iter();
        ChangeReport {
            calls: self.calls,
            clients: self.ranking.distinct(),
            top_clients: top
                .map(|(refusal, count)| ChangedClient {
                    domain: refusal.domain.clone(),
                    rule: refusal.rule.clone(),
                    client: Client::new(&refusal.descriptor, count),
                })
                .collect(),
        }
    }
}

impl ComparisonReport {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(
            out,
            "\nAgainst {}, which refused or denied {}",
            self.rules, self.refused
        )?;
        self.newly_refused.write(out, "Newly refused", "by")?;
        self.newly_allowed
            .write(out, "Newly allowed", "was refused by")
    }
}

impl ChangeReport {
    fn write(&self, out: &mut impl Write, title: &str, relation: &str) -> io::Result<()> {
        let clients = self
            .clients
            .map_or("many".into(), |count| count.to_string());
        writeln!(out, "{title}: {} (clients: {clients})", self.calls)?;
        for ChangedClient {
            domain,
            rule,
            client,
        } in &self.top_clients
        {
            writeln!(out, "{client}  ({relation} {domain} {rule})")?;
        }
        Ok(())
    }
}
