//! Sets fields that xDS cannot carry, on rules chosen by domain and path.
//!
//! The rules can change without the overlay's author knowing, so an entry that does not fit them
//! is only a warning.

use crate::rules::compiling::limit;
use crate::rules::diagnosing::problem::{Diagnostics, Location};
use crate::rules::matching::pattern::Wildcard;
use crate::rules::reading::fields::Section;
use crate::rules::reading::limit::LimitOptions;
use crate::rules::reading::reader::Fields;
use crate::rules::reading::spec::{DomainSettings, DomainSpec, RuleSpec};
use crate::rules::reading::yaml::YamlNode;
use crate::rules::rule::label;
use crate::time::Micros;

/// Applies each entry of an overlay document in turn.
pub fn apply(document: &YamlNode, domains: &mut [DomainSpec], diagnostics: &mut Diagnostics) {
    let Some(fields) = Fields::read(document, Section::Overlay, diagnostics) else {
        return;
    };
    for node in fields.list("overlay") {
        if let Some(entry) = OverlayEntry::read(node, diagnostics) {
            entry.apply(domains, diagnostics);
        }
    }
}

/// One item of an overlay: the domains and rules that it selects, and what it sets on them.
struct OverlayEntry {
    at: Location,
    domain: Wildcard,
    path: Wildcard,
    options: LimitOptions,
    deny: Option<bool>,
    fold: Option<bool>,
    ipv6_prefix: Option<u8>,
    reservation_timeout: Option<Micros>,
    settings: DomainSettings,
}

impl OverlayEntry {
    fn read(node: &YamlNode, diagnostics: &mut Diagnostics) -> Option<Self> {
        let fields = Fields::read(node, Section::OverlayEntry, diagnostics)?;
        let settings = DomainSettings::read(&fields, diagnostics);
        if !settings.is_empty() && fields.text("path").is_some() {
            let message = "`on_store_failure`, `gate`, `plans`, `pools`, `sync` and the lists of keys apply to a whole domain, not to a `path`";
            diagnostics.error(
                fields
                    .location("path")
                    .diagnostic(message, "give them an entry of their own"),
            );
        }
        let options = match fields.node("rate_limit") {
            Some(node) => LimitOptions::read(
                &Fields::read(node, Section::OverlayLimit, diagnostics)?,
                diagnostics,
            )?,
            None => LimitOptions::default(),
        };
        if !fields.valid {
            return None;
        }
        Some(Self {
            at: fields.at,
            domain: Wildcard::new(fields.text("domain")?),
            path: Wildcard::new(fields.text("path").unwrap_or("*")),
            options,
            deny: fields.node("deny").map(|_| fields.flag("deny")),
            fold: fields.node("fold").map(|_| fields.flag("fold")),
            ipv6_prefix: fields.ipv6_prefix(),
            reservation_timeout: diagnostics
                .ok_or_report(fields.duration("reservation_timeout"))?,
            settings,
        })
    }

    /// Whether it sets something that a rule without a limit can have.
    fn sets_rule_fields(&self) -> bool {
        self.deny.is_some()
            || self.fold.is_some()
            || self.ipv6_prefix.is_some()
            || self.reservation_timeout.is_some()
    }

    fn apply(&self, domains: &mut [DomainSpec], diagnostics: &mut Diagnostics) {
        let mut matched_domain = false;
        let mut matched_rule = false;
        for domain in domains {
            if self.domain.matches(domain.name.as_bytes()) {
                domain.settings.override_with(self.settings.clone());
                matched_domain = true;
                matched_rule |= self.change_rules(&mut domain.rules, "", diagnostics);
            }
        }
        let mut warn = |message: &str, fix: &str| {
            diagnostics.warn(
                self.at
                    .diagnostic(format!("this overlay entry {message}"), fix),
            );
        };
        let changes_rules = self.sets_rule_fields() || !self.options.is_empty();
        if !matched_domain {
            warn(
                "matches no domain",
                "compare `domain` with those that the console shows",
            );
        } else if changes_rules && !matched_rule {
            if self.sets_rule_fields() {
                warn("matches no rule", PATH_FIX);
            } else {
                warn("matches no rule that has a limit", PATH_FIX);
            }
        } else if !changes_rules && self.settings.is_empty() {
            warn(
                "sets nothing",
                "add `rate_limit`, `deny`, `on_store_failure` or `gate`",
            );
        }
    }

    /// Changes the matching rules among `rules` and their descendants, and returns whether any of
    /// them had something to change.
    fn change_rules(
        &self,
        rules: &mut [RuleSpec],
        parent_path: &str,
        diagnostics: &mut Diagnostics,
    ) -> bool {
        let mut matched = false;
        for rule in rules {
            let path = format!("{parent_path}{}", label(&rule.key, &rule.selector));
            if self.path.matches(path.as_bytes()) {
                matched |= self.sets_rule_fields() || !rule.limits.is_empty();
                self.change(rule, &path, diagnostics);
            }
            matched |= self.change_rules(&mut rule.children, &(path + ","), diagnostics);
        }
        matched
    }

    fn change(&self, rule: &mut RuleSpec, path: &str, diagnostics: &mut Diagnostics) {
        rule.deny = self.deny.unwrap_or(rule.deny);
        rule.fold = self.fold.unwrap_or(rule.fold);
        rule.ipv6_prefix = self.ipv6_prefix.or(rule.ipv6_prefix);
        rule.reservation_timeout = self.reservation_timeout.or(rule.reservation_timeout);
        let mut limits = rule.limits.clone();
        for limit in &mut limits {
            limit.options = self.options.with_defaults(&limit.options);
        }
        let Err(errors) = limit::compile(&limits, rule.uses_limit_list) else {
            rule.limits = limits;
            return;
        };
        for diagnostic in errors {
            let message = format!(
                "this overlay entry is not applied to `{path}`: {}",
                diagnostic.message
            );
            diagnostics.warn(
                self.at
                    .diagnostic(message, "narrow its `path`, or change its `rate_limit`")
                    .conflicts_with(diagnostic.at),
            );
        }
    }
}

const PATH_FIX: &str = "`path` must match a rule's whole path, such as `plan=free,user`; end it with `*` for those below";
