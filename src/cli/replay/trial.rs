//! Tries one set of rules on the records of a log.

use std::sync::Arc;

use anyhow::Context;
use ipnet::IpNet;

use super::formats::Record;
use crate::cli::simulation::{self, Simulation};
use crate::limiter::{Api, Call, Cost, Decision, Descriptor};
use crate::rules::{Domain, Gate, GateSource, Masked, RuleSet, show_descriptor};
use crate::time::Micros;

/// The key of the one descriptor that a domain without a `gate` section gets.
pub const DEFAULT_KEY: &str = "remote_address";

pub struct Trial {
    pub simulation: Simulation,
    /// The domain of lines that name none.
    pub domain: Option<String>,
    pub trusted_proxies: Vec<IpNet>,
    /// The domain has no `gate` section, and no rule for the descriptor that it gets instead.
    pub needs_gate: bool,
}

/// The keys and values of one descriptor, which outlive the record and the rules.
pub type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// What the rules made of one record.
pub struct Outcome {
    pub domain: String,
    pub descriptors: Vec<Entries>,
    /// What each descriptor asked for. A refund or a settle asks for nothing.
    pub hits: Vec<u64>,
    /// A record that gave no descriptor has none.
    pub decision: Option<Decision>,
}

/// One descriptor that refused a call, and its rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Refusal {
    pub domain: String,
    pub rule: String,
    pub descriptor: String,
}

impl Trial {
    pub fn new(
        simulation: Simulation,
        domain: Option<String>,
        trusted_proxies: Vec<IpNet>,
    ) -> Self {
        let mut trial = Self {
            simulation,
            domain,
            trusted_proxies,
            needs_gate: false,
        };
        trial.needs_gate = trial.lacks_gate() && !trial.top_keys().any(|key| key == DEFAULT_KEY);
        trial
    }

    /// Fails for a record that shows a mistake which would make every line bad.
    pub fn ensure_domain(&self, record: &Record) -> anyhow::Result<()> {
        anyhow::ensure!(
            record.request.is_none() || self.domain.is_some(),
            "an access log names no domain: give --domain"
        );
        Ok(())
    }

    pub fn rules(&self) -> &RuleSet {
        &self.simulation.active.rules
    }

    /// The domain that an access log's requests go to.
    pub fn gate_domain(&self) -> Option<&Domain> {
        self.rules().domain(self.domain.as_ref()?.as_bytes())
    }

    pub fn lacks_gate(&self) -> bool {
        self.gate_domain()
            .is_some_and(|domain| domain.gate.descriptors == Gate::default().descriptors)
    }

    /// The keys of that domain's top-level rules.
    pub fn top_keys(&self) -> impl Iterator<Item = &str> {
        let rules = self.rules().rules().iter();
        rules
            .filter(|rule| rule.parent.is_none() && Some(&*rule.domain) == self.domain.as_deref())
            .map(|rule| &*rule.key)
    }

    /// Every source that its gate reads, with the key of the entry.
    pub fn sources(&self) -> impl Iterator<Item = &(Box<str>, GateSource)> {
        let descriptors = self
            .gate_domain()
            .into_iter()
            .flat_map(|domain| &domain.gate.descriptors);
        descriptors.flatten().flat_map(|entry| &entry.choices)
    }

    pub fn decide(&mut self, record: &Record, now: Micros) -> anyhow::Result<Outcome> {
        let domain = record.domain.as_ref().or(self.domain.as_ref());
        let domain = domain.context("no `domain`, and no --domain")?.clone();
        let active = Arc::clone(&self.simulation.active);
        let mut from_gate = Vec::new();
        // A descriptor that can match nothing would still keep quotas from refusing.
        if let Some(request) = &record.request
            && let Some(gate_domain) = active.rules.domain(domain.as_bytes())
            && !self.needs_gate
        {
            let request = request.for_gate(&self.trusted_proxies);
            from_gate = request.descriptors(&active.rules, gate_domain);
        }

        let mut call = Call {
            api: Api::Direct,
            domain: domain.as_bytes(),
            descriptors: from_gate
                .iter()
                .map(|entries| simulation::descriptor(entries, Cost::Hits(record.cost.into())))
                .collect(),
        };
        for logged in &record.descriptors {
            let mut descriptor = Descriptor {
                limit: logged.limit,
                ..simulation::descriptor(&logged.entries, logged.cost)
            };
            descriptor.read_reservation_entry(logged.cost.asked_hits());
            // The gate and `--descriptor` may make the same one, which would be charged twice.
            let mut of_gate = call.descriptors.iter().take(from_gate.len());
            if !of_gate.any(|known| known.entries == descriptor.entries) {
                call.descriptors.push(descriptor);
            }
        }
        let decision = if call.descriptors.is_empty() && record.request.is_some() {
            None
        } else {
            Some(self.simulation.decide(now, &call)?)
        };
        let descriptors = call
            .descriptors
            .iter()
            .map(|descriptor| owned(&descriptor.masked(&active.rules, call.domain)))
            .collect();
        let hits = call
            .descriptors
            .iter()
            .map(|descriptor| descriptor.cost.asked_hits().unwrap_or(0))
            .collect();
        drop(call);
        Ok(Outcome {
            domain,
            descriptors,
            hits,
            decision,
        })
    }
}

fn owned(descriptor: &Masked<'_>) -> Entries {
    let entries = descriptor.entries();
    entries
        .map(|(key, value)| (key.to_vec(), value.to_vec()))
        .collect()
}

pub fn borrowed(entries: &[(Vec<u8>, Vec<u8>)]) -> impl Iterator<Item = (&[u8], &[u8])> {
    entries.iter().map(|(key, value)| (&key[..], &value[..]))
}

impl Outcome {
    /// The decision, unless the call was allowed for want of a rule.
    pub fn matched(&self) -> Option<&Decision> {
        let decision = self.decision.as_ref()?;
        (!simulation::matches_nothing(decision)).then_some(decision)
    }

    pub fn is_refused(&self) -> bool {
        self.decision
            .as_ref()
            .is_some_and(|decision| !decision.verdict.allows())
    }

    /// The descriptors that are denied or over a limit, outside shadow mode.
    pub fn refusals(&self) -> Vec<Refusal> {
        let Some(decision) = &self.decision else {
            return Vec::new();
        };
        let descriptors = decision.descriptors.iter().zip(&self.descriptors);
        descriptors
            .filter(|(matched, _)| !matched.shadow && decision.is_over(matched))
            .map(|(matched, entries)| Refusal {
                domain: self.domain.clone(),
                rule: decision.rule_path(matched),
                descriptor: show_descriptor(borrowed(entries)),
            })
            .collect()
    }
}
