//! `headgate check --envoy`: compares the rules with the descriptors that Envoy's actions can send.

mod actions;
mod config;
mod proto;
mod reach;
mod sending;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use self::actions::Entry;
use self::config::Config;
use self::reach::{AT_RUN_TIME, Reach};
use self::sending::{Sending, Sent, before_last};
use super::counted;
use crate::cli::findings::{Finding, Severity};
use crate::cli::input;
use crate::limiter::{RESERVE_KEY, SETTLE_KEY};
use crate::rules::{Diagnostics, Effect, RuleId, RuleLimit, RuleSet, show_descriptor, yaml};
use crate::source::manifests;

/// The number of a file, and a line in it.
type Place = (u32, u32);

/// What has been found in Envoy's files. A finding that several routes share is there once.
struct Report<'a> {
    files: &'a [(Arc<str>, Cow<'a, str>)],
    found: BTreeSet<(Place, String, Severity)>,
}

/// Adds what does not fit to `findings`, and returns a summary.
pub fn check(
    paths: &[PathBuf],
    rules: &RuleSet,
    findings: &mut Vec<Finding>,
) -> anyhow::Result<String> {
    let mut files = Vec::new();
    for path in paths {
        let name = manifests::name(path);
        let bytes = input::read(path).with_context(|| format!("cannot read {name}"))?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
        files.push((Arc::from(name), Cow::Owned(text)));
    }
    let diagnostics = &mut Diagnostics::new(&files);
    let (mut documents, mut alias_budget) = (Vec::new(), yaml::ALIAS_BUDGET);
    for (number, (_, text)) in (0..).zip(&files) {
        let parsed = yaml::parse(number, text, &mut alias_budget, diagnostics);
        documents.extend(diagnostics.ok_or_report(parsed).unwrap_or_default());
    }
    let names = files
        .iter()
        .map(|(name, _)| &**name)
        .collect::<Vec<_>>()
        .join(" ");
    if let Err(problems) = diagnostics.finish() {
        findings.extend(problems.0.iter().map(Finding::from));
        return Ok(format!("{names}: this is not YAML or JSON"));
    }

    let mut config = Config::default();
    documents.iter().for_each(|document| config.read(document));
    if config.all_filters().is_empty() && config.network_filters.is_empty() {
        let local = if config.has_local_filter {
            ", only Envoy's local one"
        } else {
            ""
        };
        let message = format!(
            "no filter here calls a rate limit service{local}. If the filter is in another file, give that with --envoy too"
        );
        findings.push(Finding::at(&files[0].0, Severity::Error, message));
        return Ok(format!("{names}: nothing is sent"));
    }
    let mut report = Report {
        files: &files,
        found: BTreeSet::new(),
    };
    let sending = Sending::of(&config, &mut report);
    let reached = compare(&sending, rules, &mut report);
    if config.is_dump {
        let mut said = BTreeSet::new();
        report
            .found
            .retain(|(_, message, _)| said.insert(message.clone()));
    }
    let before = findings.len();
    findings.extend(report.findings());
    findings.extend(unreached(&sending, rules, &reached));
    let count = |severity| {
        findings[before..]
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    let descriptors: BTreeSet<_> = sending
        .descriptors
        .iter()
        .map(|((_, entries), sent)| (entries, &sent.domains))
        .collect();
    Ok(format!(
        "{names}: {}, {}, {}",
        counted(descriptors.len(), "descriptor"),
        counted(count(Severity::Error), "error"),
        counted(count(Severity::Warning), "warning")
    ))
}

/// Reports what is wrong on Envoy's side. Returns the rules that some descriptor can end on.
fn compare(sending: &Sending<'_>, rules: &RuleSet, report: &mut Report<'_>) -> BTreeSet<RuleId> {
    for (&name, &place) in &sending.domains {
        let mut sent = sending
            .descriptors
            .values()
            .filter(|sent| sent.domains.contains(name))
            .peekable();
        // A filter's own domain is never sent if each of its routes names another.
        let is_used = sent.peek().is_some() || sending.descriptors.is_empty();
        if is_used && rules.domain(name.as_bytes()).is_none() {
            let cause = rules
                .explain(name.as_bytes(), &[])
                .cause
                .unwrap_or_default();
            report.add(
                place,
                Severity::Error,
                format!(
                    "Envoy names a domain that has no rules, so nothing in it is limited. {cause}"
                ),
            );
        }
    }
    let mut reached = BTreeSet::new();
    for ((place, entries), sent) in &sending.descriptors {
        let mut add = |severity, message: &str| {
            report.add(*place, severity, format!("`{}` {message}", shown(entries)))
        };
        let (reserved, settled) = (
            before_last(entries, RESERVE_KEY),
            before_last(entries, SETTLE_KEY),
        );
        if sent.lacks_settle {
            add(
                Severity::Error,
                "reserves, but its route has no descriptor that ends in `headgate_settle` after the same entries. Each reservation stays open until it times out",
            );
        }
        if settled.is_some() && !sent.is_sent_at_end {
            add(
                Severity::Error,
                "settles before the request has begun: give it `apply_on_stream_done: true`",
            );
        }
        let entries = reserved.or(settled).unwrap_or(entries);
        let domains: Vec<_> = sent
            .domains
            .iter()
            .filter_map(|name| rules.domain(name.as_bytes()))
            .collect();
        let reaches: Vec<_> = domains
            .iter()
            .map(|domain| Reach::of(rules, domain, entries))
            .collect();
        let ends: Vec<_> = reaches.iter().flat_map(|reach| &reach.ends).collect();
        reached.extend(ends.iter().map(|rule| rule.id));
        if ends.is_empty()
            && !sent.has_override
            && let Some((reach, domain)) = reaches.iter().zip(&domains).next()
        {
            let cause = reach.cause(rules, domain, entries).unwrap_or_default();
            add(
                severity_of_miss(sent),
                format!(
                    "can match no rule of `{}`, so it is never limited. {cause}",
                    domain.name
                )
                .trim_end(),
            );
        }
        let required: Vec<_> = entries
            .iter()
            .filter(|entry| !entry.is_optional || entry.key.is_none())
            .cloned()
            .collect();
        if !ends.is_empty()
            && !required.is_empty()
            && !sent.has_override
            && domains
                .iter()
                .all(|domain| Reach::of(rules, domain, &required).ends.is_empty())
        {
            add(
                Severity::Warning,
                &format!(
                    "becomes `{}` if a request lacks what is optional, and then matches no rule",
                    shown(&required)
                ),
            );
        }
        let limits_in_flight = !ends.is_empty()
            && ends
                .iter()
                .all(|rule| rule.limits().iter().any(RuleLimit::is_in_flight));
        if limits_in_flight && reserved.or(settled).is_none() {
            add(
                Severity::Warning,
                "meets an `in_flight` limit, but takes no slot of it: end it with `headgate_reserve`, and settle it",
            );
        }
    }
    reached
}

fn severity_of_miss(sent: &Sent<'_>) -> Severity {
    if sent.may_be_local {
        Severity::Warning
    } else {
        Severity::Error
    }
}

/// These are only warnings, since a direct call or another proxy may reach them.
fn unreached(sending: &Sending<'_>, rules: &RuleSet, reached: &BTreeSet<RuleId>) -> Vec<Finding> {
    let (mut findings, mut unnamed) = (Vec::new(), BTreeSet::new());
    for rule in rules
        .rules()
        .iter()
        .filter(|rule| !matches!(rule.effect, Effect::Nothing) && !reached.contains(&rule.id))
    {
        let message = if sending.domains.contains_key(&*rule.domain) {
            format!(
                "no descriptor that Envoy sends reaches the rule `{}`",
                rules.path(rule).escape_debug()
            )
        } else if unnamed.insert(&rule.domain) {
            format!(
                "Envoy never names the domain `{}`",
                rule.domain.escape_debug()
            )
        } else {
            continue;
        };
        findings.push(Finding::at(
            &rule.origin.to_string(),
            Severity::Warning,
            message,
        ));
    }
    findings
}

fn shown(entries: &[Entry]) -> String {
    show_descriptor(entries.iter().map(|Entry { key, value, .. }| {
        (
            key.as_deref().unwrap_or(AT_RUN_TIME).as_bytes(),
            value.as_deref().unwrap_or(AT_RUN_TIME).as_bytes(),
        )
    }))
}

fn place_of(node: proto::Node<'_>) -> Place {
    (node.at.file, node.at.line)
}

impl Report<'_> {
    fn add(&mut self, place: Place, severity: Severity, message: String) {
        self.found.insert((place, message, severity));
    }

    fn findings(self) -> impl Iterator<Item = Finding> {
        self.found
            .into_iter()
            .map(|((file, line), message, severity)| {
                Finding::at(
                    &format!("{}:{line}", self.files[file as usize].0),
                    severity,
                    message,
                )
            })
    }
}
