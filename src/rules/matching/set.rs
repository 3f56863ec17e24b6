//! The rules in force, and the walk from a descriptor to its rule.

use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::policy::FailurePolicy;
use crate::rules::matching::siblings::SiblingIndex;
use crate::rules::{ClientSettings, DescriptorEntry, Effect, Gate, HeldBack, Masked, Rule, RuleId};

/// The compiled rules of all domains.
#[derive(Debug, Default)]
pub struct RuleSet {
    /// The most wildcards and regexes that one value can be tried against.
    pub most_patterns: usize,
    /// A fixed window of one month follows the calendar, also in an override.
    pub calendar_months: bool,
    /// The reference's kind of rule is counted under the reference's keys.
    pub envoy_keys: bool,
    /// A digest of the documents that these rules came from, by which replicas can be compared.
    pub digest: String,
    /// The first few places that use something which the reference lacks.
    pub beyond_reference: Vec<String>,
    /// The files that were left out of this set.
    pub held_back: HeldBack,
    /// The settings for a domain that has no rules. They have the secret keys of all the others.
    pub(in crate::rules) all_secrets: ClientSettings,
    pub(in crate::rules) domains: AHashMap<Box<[u8]>, Domain>,
    /// The rules of all domains, indexed by id. Each parent comes before its children.
    pub(in crate::rules) rules: Vec<Rule>,
    /// The children of each rule, indexed by the parent's id.
    pub(in crate::rules) children: Vec<Option<Box<SiblingIndex>>>,
}

/// A domain's settings and its top-level rules.
#[derive(Debug)]
pub struct Domain {
    pub name: Arc<str>,
    pub on_store_failure: Option<FailurePolicy>,
    pub gate: Gate,
    pub clients: ClientSettings,
    /// One of its rules limits calls in flight.
    pub limits_in_flight: bool,
    pub(in crate::rules) top: SiblingIndex,
}

impl RuleSet {
    pub(crate) fn domain(&self, name: &[u8]) -> Option<&Domain> {
        self.domains.get(name)
    }

    /// The entries of a descriptor as they may be shown or stored.
    pub(crate) fn masked<'a>(
        &self,
        domain: &[u8],
        entries: impl Iterator<Item = DescriptorEntry<'a>>,
    ) -> Masked<'a> {
        let clients = self.clients_or_secrets(domain);
        Masked::new(entries, |entry| {
            self.hides(domain, entry.0).then(|| clients.id_of(entry))
        })
    }

    /// Whether the values of a key may not be shown.
    pub(crate) fn hides(&self, domain: &[u8], key: &[u8]) -> bool {
        // A file that is held back has the list of its domain's secret keys.
        self.is_held_back(domain) || self.clients_or_secrets(domain).may_be_secret_key(key)
    }

    /// A domain without rules may be misspelt, so it has the secret keys of all the others.
    pub(crate) fn clients_or_secrets(&self, domain: &[u8]) -> &ClientSettings {
        self.domain(domain)
            .map_or(&self.all_secrets, |domain| &domain.clients)
    }

    /// The entries of a descriptor as the log may have them. Any value may be a credential, so each is replaced by its ID.
    pub(crate) fn as_ids<'a>(
        &self,
        domain: &[u8],
        entries: impl Iterator<Item = DescriptorEntry<'a>>,
    ) -> Masked<'a> {
        let clients = self.clients_or_secrets(domain);
        Masked::new(entries, |entry| Some(clients.id_of(entry)))
    }

    /// Whether these rules keep a key secret that the `earlier` ones did not.
    pub(crate) fn has_new_secrets(&self, earlier: &Self) -> bool {
        self.domains().any(|domain| {
            let known = earlier.domain(domain.name.as_bytes());
            let was_secret =
                |key: &str| known.is_some_and(|known| known.clients.is_secret_key(key.as_bytes()));
            !domain.clients.secret_keys.iter().all(|key| was_secret(key))
        })
    }

    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.domains.values()
    }

    /// Whether descriptors are meant to end on this rule, rather than only pass through it.
    pub(crate) fn is_terminal(&self, rule: RuleId) -> bool {
        !matches!(self.rules[rule].effect, Effect::Nothing) || self.children[rule].is_none()
    }

    /// Whether any domain has records or a ledger, which must outlive a restart.
    pub(crate) fn keeps_state(&self) -> bool {
        self.domains().any(|domain| {
            !domain.clients.client_keys.is_empty() || !domain.clients.ledgers.is_empty()
        })
    }

    pub(crate) fn domain_count(&self) -> usize {
        self.domains.len()
    }

    pub(crate) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Returns the rule that the last entry reaches, whatever its effect.
    pub(crate) fn find<'a>(
        &self,
        domain: &Domain,
        mut entries: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> Option<&Rule> {
        let (key, value) = entries.next()?;
        let mut rule = domain.top.find(key, value)?;
        for (key, value) in entries {
            rule = self.children[rule].as_ref()?.find(key, value)?;
        }
        Some(&self.rules[rule])
    }

    /// The rules below `parent`, or those at the top of the domain. With an entry, only the one that it matches.
    pub(crate) fn below(
        &self,
        domain: &Domain,
        parent: Option<RuleId>,
        entry: Option<DescriptorEntry<'_>>,
    ) -> Vec<&Rule> {
        let level = parent.map_or(Some(&domain.top), |parent| self.children[parent].as_deref());
        let ids = match (level, entry) {
            (Some(level), Some((key, value))) => level.find(key, value).into_iter().collect(),
            (Some(level), None) => level.rules.clone(),
            (None, _) => Vec::new(),
        };
        ids.into_iter().map(|id| &self.rules[id]).collect()
    }

    /// The rules from the top level down to `rule` itself.
    pub(crate) fn ancestry<'a>(&'a self, rule: &'a Rule) -> SmallVec<[&'a Rule; 4]> {
        let upward = std::iter::successors(Some(rule), |rule| {
            rule.parent.map(|parent| &self.rules[parent])
        });
        let mut rules: SmallVec<_> = upward.collect();
        rules.reverse();
        rules
    }

    /// Returns the labels from the top level down to `rule`, such as `plan=free,user`.
    pub(crate) fn path(&self, rule: &Rule) -> String {
        self.ancestry(rule)
            .iter()
            .map(|rule| rule.label())
            .collect::<Vec<_>>()
            .join(",")
    }
}
