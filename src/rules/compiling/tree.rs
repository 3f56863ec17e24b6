//! Builds a [`RuleSet`] from specs, and rejects duplicate rules.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use ahash::AHashMap;
use regex_automata::meta::Regex;

use crate::algorithm::BillingDay;
use crate::rules::compiling::{clients, limit};
use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::matching::pattern::{Pattern, Wildcard, whole_regex};
use crate::rules::matching::siblings::SiblingIndex;
use crate::rules::reading::spec::{DomainSpec, RuleSpec};
use crate::rules::rule::label;
use crate::rules::{
    ClientSettings, DEFAULT_RESERVATION_TIMEOUT, Domain, Effect, Ledger, Rule, RuleId, RuleLimit,
    RuleSet, Selector,
};

/// The memory allowed for all the regexes of a load. A compiled regex is far larger than its text
/// suggests.
const MAX_REGEX_BYTES: usize = 64 << 20;

pub fn compile(
    domains: Vec<DomainSpec>,
    calendar_months: bool,
    envoy_keys: bool,
    diagnostics: &mut Diagnostics,
) -> RuleSet {
    let mut compiler = Compiler {
        set: RuleSet {
            calendar_months,
            envoy_keys,
            ..RuleSet::default()
        },
        regexes: AHashMap::new(),
        regex_bytes: 0,
        clients: ClientSettings::default(),
        diagnostics,
    };
    for spec in domains {
        compiler.clients = clients::compile(&spec);
        compiler
            .set
            .all_secrets
            .secret_keys
            .extend(spec.settings.secret_keys.clone());
        let DomainSpec {
            name,
            settings,
            rules,
            ..
        } = spec;
        let first_rule = compiler.set.rules.len();
        let name = Arc::<str>::from(name);
        let top = compiler.level(&name, None, rules);
        let gate = settings.gate.map(|(_, gate)| gate).unwrap_or_default();
        let limits_in_flight = compiler.set.rules[first_rule..]
            .iter()
            .flat_map(Rule::limits)
            .any(RuleLimit::is_in_flight);
        let key = name.as_bytes().into();
        compiler.set.domains.insert(
            key,
            Domain {
                name,
                on_store_failure: settings.on_store_failure,
                gate,
                clients: std::mem::take(&mut compiler.clients),
                limits_in_flight,
                top,
            },
        );
    }
    let secret_keys = &mut compiler.set.all_secrets.secret_keys;
    secret_keys.sort_unstable();
    secret_keys.dedup();
    compiler.set
}

/// The rule set being built, with a cache so that equal regexes are compiled once.
struct Compiler<'r, 'a> {
    set: RuleSet,
    regexes: AHashMap<Box<str>, Regex>,
    regex_bytes: usize,
    /// The settings of the domain that is being compiled.
    clients: ClientSettings,
    diagnostics: &'r mut Diagnostics<'a>,
}

impl Compiler<'_, '_> {
    fn level(
        &mut self,
        domain: &Arc<str>,
        parent: Option<RuleId>,
        specs: Vec<RuleSpec>,
    ) -> SiblingIndex {
        self.reject_duplicates(&specs);
        let mut level = SiblingIndex::default();
        for mut spec in specs {
            let id = self.set.rules.len();
            let key_index = level.by_key.entry(spec.key.as_bytes().into()).or_default();
            match &spec.selector {
                Selector::Any => key_index.any = Some(id),
                Selector::Exact(value) => {
                    key_index.exact.insert(value.as_bytes().into(), id);
                }
                Selector::Cidr(network) => key_index.networks.insert(*network, id),
                Selector::Wildcard(text) => key_index
                    .patterns
                    .push(Pattern::Wildcard(Wildcard::new(text)), id),
                Selector::Regex(text) => {
                    let regex = self.regex(text, spec.selector_at);
                    if let Some(regex) = self.diagnostics.ok_or_report(regex) {
                        key_index.patterns.push(Pattern::Regex(regex), id);
                    }
                }
            }
            level.rules.push(id);
            let children = std::mem::take(&mut spec.children);
            let rule = self.rule(domain, parent, spec);
            self.set.rules.push(rule);
            self.set.children.push(None);
            if !children.is_empty() {
                self.set.children[id] = Some(Box::new(self.level(domain, Some(id), children)));
            }
        }
        for key_index in level.by_key.values_mut() {
            key_index
                .patterns
                .build_index(|rule| &self.set.rules[rule].selector);
            self.set.most_patterns = self.set.most_patterns.max(key_index.patterns.len());
        }
        level
    }

    fn reject_duplicates(&mut self, siblings: &[RuleSpec]) {
        let mut seen = AHashMap::with_capacity(siblings.len());
        for RuleSpec {
            at, key, selector, ..
        } in siblings
        {
            match seen.entry((key, selector)) {
                Entry::Vacant(entry) => {
                    entry.insert(*at);
                }
                Entry::Occupied(first) => {
                    let rule = label(key, selector);
                    let origin = self.diagnostics.origin(*first.get());
                    let fix = "join the two: `descriptors` can hold several rules, and `rate_limits` several limits";
                    let diagnostic = at.diagnostic(
                        format!("the rule `{rule}` is already defined at {origin}"),
                        fix,
                    );
                    self.diagnostics
                        .error(diagnostic.conflicts_with(*first.get()));
                }
            }
        }
    }

    fn regex(&mut self, text: &str, at: Location) -> Result<Regex, Diagnostic> {
        if let Some(regex) = self.regexes.get(text) {
            return Ok(regex.clone());
        }
        if self.regex_bytes > MAX_REGEX_BYTES {
            let message = format!(
                "the regexes take more than {} MiB once compiled",
                MAX_REGEX_BYTES >> 20
            );
            return Err(at.diagnostic(
                message,
                r"use exact values or wildcards, or ASCII classes such as `[a-z]` for `\w`",
            ));
        }
        let fix =
            "the syntax is that of Rust's regex crate, which has no look-around or backreferences";
        let regex = whole_regex(text)
            .map_err(|cause| at.diagnostic(format!("this regex is not valid: {cause}"), fix))?;
        self.regex_bytes += regex.memory_usage();
        self.regexes.insert(text.into(), regex.clone());
        Ok(regex)
    }

    /// Limits with the same name keep one ledger, so they must have the same periods.
    fn add_ledgers(
        &mut self,
        domain: &Arc<str>,
        parent: Option<RuleId>,
        spec: &RuleSpec,
        limits: &mut [RuleLimit],
    ) {
        let id = self.set.rules.len();
        for (position, (limit, written)) in limits.iter_mut().zip(&spec.limits).enumerate() {
            let Some(ledger) = &written.options.ledger else {
                continue;
            };
            let name = limit.name.clone().unwrap_or_else(|| {
                let above = parent.map(|parent| self.set.path(&self.set.rules[parent]) + ",");
                (above.unwrap_or_default() + &label(&spec.key, &spec.selector)).into()
            });
            let (first_rule, first_position) = *self
                .clients
                .ledgers
                .entry(name.clone())
                .or_insert((id, position));
            let conflicts = match self.set.rules.get(first_rule) {
                Some(rule) => {
                    let first = &rule.limits()[first_position];
                    first.limit.window != limit.limit.window
                        || first.limit.alignment != limit.limit.alignment
                        || first
                            .ledger
                            .as_ref()
                            .is_some_and(|first| first.keep != ledger.keep)
                }
                None => first_position != position,
            };
            if conflicts {
                let message =
                    format!("another limit keeps a ledger named `{name}`, with other periods");
                self.diagnostics.error(written.at.diagnostic(
                    message,
                    "give each its own `name`, or the same window and `keep`",
                ));
            }
            let ledger = Ledger::new(domain.clone(), name, ledger.keep, ledger.log_at.clone());
            limit.ledger = Some(Arc::new(ledger));
        }
    }

    fn rule(&mut self, domain: &Arc<str>, parent: Option<RuleId>, spec: RuleSpec) -> Rule {
        let mut limits = match limit::compile(&spec.limits, spec.uses_limit_list) {
            Ok(limits) => limits,
            Err(errors) => {
                for error in errors {
                    self.diagnostics.error(error);
                }
                Box::default()
            }
        };
        let respells_on_path = spec.fold
            || spec.ipv6_prefix.is_some()
            || parent.is_some_and(|id| self.set.rules[id].respells_on_path);
        let ancestors = std::iter::successors(parent, |&id| self.set.rules[id].parent);
        let has_cidr_or_regex = ancestors
            .map(|id| &self.set.rules[id].selector)
            .chain([&spec.selector])
            .any(|selector| matches!(selector, Selector::Cidr(_) | Selector::Regex(_)));
        let extended = has_cidr_or_regex
            || respells_on_path
            || spec.uses_limit_list
            || spec.deny
            || spec.limits.iter().any(|limit| !limit.options.is_empty());
        let reservation_timeout = spec
            .reservation_timeout
            .unwrap_or(DEFAULT_RESERVATION_TIMEOUT);
        // The reference's keys hold the start of the period, so their periods cannot run on.
        let has_billing_days =
            !self.clients.client_keys.is_empty() && (extended || !self.set.envoy_keys);
        for limit in &mut limits {
            if self.set.calendar_months {
                limit.follow_calendar_months();
            }
            if has_billing_days {
                limit.set_billing_day(BillingDay::FIRST);
            }
            if limit.is_in_flight() {
                limit.limit.window = reservation_timeout;
            }
        }
        if !spec.deny {
            self.add_ledgers(domain, parent, &spec, &mut limits);
        }
        let is_all_dry_run =
            !spec.deny && !limits.is_empty() && limits.iter().all(|limit| limit.dry_run);
        let effect = if spec.deny {
            Effect::Deny
        } else if spec.unlimited {
            Effect::Unlimited
        } else if limits.is_empty() {
            Effect::Nothing
        } else {
            Effect::Limits(limits)
        };
        Rule {
            id: self.set.rules.len(),
            parent,
            domain: domain.clone(),
            key: spec.key,
            selector: spec.selector,
            effect,
            replaces: spec.replaces.into(),
            metadata: spec.metadata,
            shadow_mode: spec.shadow_mode || is_all_dry_run,
            quota_mode: spec.quota_mode,
            share_threshold: spec.share_threshold,
            detailed_metric: spec.detailed_metric,
            value_to_metric: spec.value_to_metric,
            shares_on_path: spec.share_threshold
                || parent.is_some_and(|id| self.set.rules[id].shares_on_path),
            fold: spec.fold,
            ipv6_prefix: spec.ipv6_prefix,
            respells_on_path,
            extended,
            reservation_timeout,
            origin: self.diagnostics.origin(spec.at),
        }
    }
}
