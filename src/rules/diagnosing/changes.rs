//! What an edit of the rules does: to limits, counts, ledgers and records.

use std::collections::BTreeSet;

use serde::Serialize;

use super::outline::{ClientCounts, DomainOutline, LimitOutline, Outline};
use crate::rules::RuleSet;

/// How many rules a warning names.
const MAX_NAMED: usize = 5;

#[derive(Debug, Serialize)]
pub struct Edit {
    pub kind: EditKind,
    pub domain: String,
    /// The path of a rule, or the name of a plan, a limit, a ledger or a key.
    pub subject: String,
    pub detail: String,
    /// How many clients it touches, where a server knows that.
    pub clients: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EditKind {
    DomainGoes,
    LimitAppears,
    LimitGoes,
    LimitChanges,
    CountsRestart,
    LedgerEnds,
    PlanAppears,
    PlanChanges,
    PlanGoes,
    SizesAreLost,
    RecordsAreLost,
}

impl EditKind {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::DomainGoes => "domain goes",
            Self::LimitAppears => "limit appears",
            Self::LimitGoes => "limit goes",
            Self::LimitChanges => "limit changes",
            Self::CountsRestart => "counts restart",
            Self::LedgerEnds => "ledger ends",
            Self::PlanAppears => "plan appears",
            Self::PlanChanges => "plan changes",
            Self::PlanGoes => "plan goes",
            Self::SizesAreLost => "own sizes, grants and credit are lost",
            Self::RecordsAreLost => "records stop applying",
        }
    }
}

impl Edit {
    /// Whether counts restart, a ledger ends, or records lose what they name.
    pub fn is_loss(&self) -> bool {
        match self.kind {
            EditKind::CountsRestart | EditKind::LedgerEnds => true,
            EditKind::PlanGoes | EditKind::SizesAreLost | EditKind::RecordsAreLost => {
                self.clients != Some(0)
            }
            _ => false,
        }
    }
}

impl Outline {
    pub fn edits(&self, new: &Self) -> Vec<Edit> {
        let (none, mut edits) = (DomainOutline::default(), Vec::new());
        for domain in self.0.keys().chain(new.0.keys()).collect::<BTreeSet<_>>() {
            let mut comparison = Comparison {
                domain,
                old: self.0.get(domain).unwrap_or(&none),
                new: new.0.get(domain).unwrap_or(&none),
                edits: &mut edits,
            };
            if !new.0.contains_key(domain) {
                comparison.add(
                    EditKind::DomainGoes,
                    domain,
                    "its calls all pass".into(),
                    None,
                );
            }
            comparison.compare_rules();
            comparison.compare_names();
            comparison.compare_plans();
        }
        edits
    }
}

/// One domain, before and after.
struct Comparison<'a> {
    domain: &'a str,
    old: &'a DomainOutline,
    new: &'a DomainOutline,
    edits: &'a mut Vec<Edit>,
}

impl Comparison<'_> {
    fn add(&mut self, kind: EditKind, subject: &str, detail: String, clients: Option<u64>) {
        self.edits.push(Edit {
            kind,
            domain: self.domain.into(),
            subject: subject.into(),
            detail,
            clients,
        });
    }

    fn count(&self, count: impl Fn(&ClientCounts) -> Option<&u64>) -> Option<u64> {
        self.old
            .clients
            .as_ref()
            .map(|clients| count(clients).copied().unwrap_or(0))
    }

    fn compare_rules(&mut self) {
        let (old, new) = (self.old, self.new);
        let added = new
            .rules
            .iter()
            .filter(|(path, _)| !old.rules.contains_key(*path));
        let names_on_new_paths: BTreeSet<_> = added
            .flat_map(|(_, limits)| limits)
            .flat_map(|limit| &limit.names)
            .collect();
        for path in old
            .rules
            .keys()
            .chain(new.rules.keys())
            .collect::<BTreeSet<_>>()
        {
            let [before, after] = [old, new].map(|domain| domain.rules.get(path));
            match [before, after].map(|limits| limits.is_some_and(Vec::is_empty)) {
                [false, true] => self.add(EditKind::LimitAppears, path, "deny".into(), None),
                [true, false] if after.is_none() => {
                    self.add(EditKind::LimitGoes, path, "deny".into(), None)
                }
                _ => {}
            }
            for (old_limit, new_limit) in pair_up(
                before.map_or(&[], Vec::as_slice),
                after.map_or(&[], Vec::as_slice),
            ) {
                let clients = old_limit.and_then(|limit| {
                    self.count(|clients| clients.by_ledger.get(limit.ledger.as_ref()?))
                        .filter(|_| limit.ledger.is_some())
                });
                let (kind, detail) = match (old_limit, new_limit) {
                    (Some(old), Some(new)) if !new.keeps_counts_of(old) => (
                        EditKind::CountsRestart,
                        format!("{} -> {}", old.summary, new.summary),
                    ),
                    (Some(old), Some(new)) if old.summary != new.summary => (
                        EditKind::LimitChanges,
                        format!("{} -> {}", old.summary, new.summary),
                    ),
                    (Some(old), None)
                        if old
                            .names
                            .iter()
                            .any(|name| names_on_new_paths.contains(name)) =>
                    {
                        (
                            EditKind::CountsRestart,
                            format!("{} moves to another rule", old.summary),
                        )
                    }
                    (Some(old), None) if after.is_some_and(Vec::is_empty) => {
                        (EditKind::LimitChanges, format!("{} -> deny", old.summary))
                    }
                    (Some(old), None) => (EditKind::LimitGoes, old.summary.clone()),
                    (None, Some(new)) => (EditKind::LimitAppears, new.summary.clone()),
                    _ => continue,
                };
                self.add(kind, path, detail, clients);
            }
        }
    }

    /// Ledgers and records go by names, whichever rule has them.
    fn compare_names(&mut self) {
        const KEEP: &str = "if the limit has only been renamed, give it `renamed_from`";
        let (old, new) = (self.old, self.new);
        let new_names: BTreeSet<_> = limits_of(new).flat_map(|limit| &limit.names).collect();
        let new_ledgers: BTreeSet<_> = limits_of(new)
            .filter(|limit| limit.ledger.is_some())
            .flat_map(|limit| limit.names.iter().chain(&limit.ledger))
            .collect();
        for ledger in limits_of(old)
            .flat_map(|limit| &limit.ledger)
            .collect::<BTreeSet<_>>()
            .difference(&new_ledgers)
        {
            let detail = if new_names.contains(ledger) {
                "credit and overage stop applying, and its rows can be listed until they expire"
            } else {
                KEEP
            };
            self.add(
                EditKind::LedgerEnds,
                ledger,
                detail.into(),
                self.count(|clients| clients.by_ledger.get(*ledger)),
            );
        }
        if old.client_keys.is_empty() {
            return;
        }
        for name in limits_of(old)
            .flat_map(|limit| &limit.names)
            .collect::<BTreeSet<_>>()
            .difference(&new_names)
        {
            self.add(
                EditKind::SizesAreLost,
                name,
                KEEP.into(),
                self.count(|clients| clients.by_limit.get(*name)),
            );
        }
        for key in old
            .client_keys
            .iter()
            .filter(|key| !new.client_keys.contains(key))
        {
            self.add(
                EditKind::RecordsAreLost,
                key,
                "it is no longer among `client_keys`".into(),
                self.count(|clients| Some(&clients.records)),
            );
        }
    }

    fn compare_plans(&mut self) {
        let (old, new) = (self.old, self.new);
        let former_names = old
            .plans
            .values()
            .filter_map(|plan| Some((plan.renamed_from.as_ref()?, plan)));
        for (name, plan) in old.plans.iter().chain(former_names) {
            let clients = self.count(|clients| clients.by_plan.get(name));
            match new.plans.get(name).or_else(|| {
                new.plans
                    .values()
                    .find(|plan| plan.renamed_from.as_ref() == Some(name))
            }) {
                None => self.add(
                    EditKind::PlanGoes,
                    name,
                    "its clients get the rules' own sizes, unless a plan is `renamed_from` it"
                        .into(),
                    clients,
                ),
                Some(now) if now.sizes != plan.sizes => self.add(
                    EditKind::PlanChanges,
                    name,
                    format!("{} -> {}", plan.sizes, now.sizes),
                    clients,
                ),
                Some(_) => {}
            }
        }
        for (name, plan) in new
            .plans
            .iter()
            .filter(|(name, _)| !old.plans.contains_key(*name))
        {
            self.add(EditKind::PlanAppears, name, plan.sizes.clone(), None);
        }
    }
}

fn limits_of(domain: &DomainOutline) -> impl Iterator<Item = &LimitOutline> {
    domain.rules.values().flatten()
}

/// Finds which of a rule's new limits each old one has become: by its name, by its counter, or else by its position.
fn pair_up<'a>(
    old: &'a [LimitOutline],
    new: &'a [LimitOutline],
) -> Vec<(Option<&'a LimitOutline>, Option<&'a LimitOutline>)> {
    let likenesses: [fn(&LimitOutline, &LimitOutline) -> bool; 3] = [
        |old, new| old.names.iter().any(|name| new.names.contains(name)),
        |old, new| new.keeps_counts_of(old),
        |_, _| true,
    ];
    let (mut pairs, mut left): (Vec<_>, Vec<_>) = (
        old.iter().map(|old| (Some(old), None)).collect(),
        new.iter().collect(),
    );
    for is_alike in likenesses {
        for (old, partner) in pairs.iter_mut().filter(|(_, partner)| partner.is_none()) {
            *partner = left
                .iter()
                .position(|new| old.is_some_and(|old| is_alike(old, new)))
                .map(|position| left.remove(position));
        }
    }
    pairs.extend(left.into_iter().map(|new| (None, Some(new))));
    pairs
}

impl RuleSet {
    /// Warnings about what is lost by replacing these rules with `new`.
    pub(crate) fn losses(&self, new: &RuleSet) -> Vec<String> {
        let edits = self.outline().edits(&new.outline());
        let warnings = [
            (
                EditKind::PlanGoes,
                "lack these plans, whose clients now get the rules' own sizes",
            ),
            (
                EditKind::DomainGoes,
                "lack these domains, whose calls now all pass",
            ),
            (EditKind::LimitGoes, "remove limits from these rules"),
            (
                EditKind::CountsRestart,
                "rename the counters of these rules, so their counts restart from zero",
            ),
            (
                EditKind::LedgerEnds,
                "end these ledgers, so their calls are no longer billed",
            ),
        ];
        let warning = |(kind, what): (EditKind, &str)| {
            let name = |edit: &Edit| match kind {
                EditKind::DomainGoes => Some(edit.domain.clone()),
                _ => new
                    .domain(edit.domain.as_bytes())
                    .map(|_| format!("{} {}", edit.domain, edit.subject)),
            };
            let mut names: Vec<_> = edits
                .iter()
                .filter(|edit| edit.kind == kind)
                .filter_map(name)
                .collect();
            names.dedup();
            (!names.is_empty()).then(|| format!("the new rules {what}: {}", list(&names)))
        };
        warnings.into_iter().filter_map(warning).collect()
    }
}

fn list(names: &[String]) -> String {
    let named = names[..names.len().min(MAX_NAMED)].join("; ");
    match names.len().checked_sub(MAX_NAMED) {
        Some(more @ 1..) => format!("{named}; and {more} more"),
        _ => named,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn losses(old: &str, new: &str) -> Vec<String> {
        let load = |text: &str| RuleSet::parse("rules", text).unwrap().rules;
        load(old).losses(&load(new))
    }

    #[test]
    fn a_reload_names_what_it_removes_or_restarts() {
        let file = |limit: &str| format!("{{domain: d, descriptors: [{{key: user, {limit}}}]}}");
        let daily = file("rate_limit: {requests_per_unit: 5, unit: day}");
        assert!(losses(&daily, &daily.replace('5', "9")).is_empty());
        assert!(losses(&daily, &file("deny: true")).is_empty());
        for (new, warning) in [
            (
                daily.replace("domain: d", "domain: e"),
                "lack these domains, whose calls now all pass: d",
            ),
            (
                daily.replace("user", "other"),
                "remove limits from these rules: d user",
            ),
            (
                file("rate_limit: {unlimited: true}"),
                "remove limits from these rules: d user",
            ),
            (daily.replace("day", "hour"), "restart from zero: d user"),
            (
                daily.replace("day", "day, calendar: Europe/Paris"),
                "restart from zero: d user",
            ),
            (
                daily.replace("day", "day, algorithm: token_bucket"),
                "restart from zero: d user",
            ),
        ] {
            assert!(
                matches!(&losses(&daily, &new)[..], [only] if only.ends_with(warning)),
                "{new}"
            );
        }
    }
}
