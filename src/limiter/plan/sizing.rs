//! The limits of one descriptor, as its client's record and the request's override leave them.

use std::borrow::Cow;

use super::{Descriptor, MatchedDescriptor, Planner};

use crate::algorithm::{Algorithm, Alignment};
use crate::clients::{AppliedTerms, scope_of};
use crate::limiter::active::meter_of;
use crate::limiter::{Override, overrides};
use crate::rules::{Allowance, Charging, ClientId, ClientSettings, Rule, RuleLimit};
use crate::store::MeterId;

/// Where a limit's size came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SizeSource {
    /// The rule file.
    Rule,
    /// The client's plan.
    Plan,
    /// The client's own `sizes`.
    Client,
    /// A grant enlarges the size that one of the others gave.
    Grant,
    /// The request's override.
    Request,
}

impl SizeSource {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rule => "rule",
            Self::Plan => "plan",
            Self::Client => "client",
            Self::Grant => "grant",
            Self::Request => "request",
        }
    }
}

/// One of a descriptor's limits, as it is for this call.
pub struct SizedLimit<'a> {
    pub limit: &'a RuleLimit,
    pub meter: MeterId,
    pub source: SizeSource,
    /// The limit without the override, and its meter, if an override has given it another window. The ledger and the
    /// lockout still go by this one.
    pub without_override: Option<(&'a RuleLimit, MeterId)>,
}

impl Planner<'_> {
    /// Calls `add` with each of the descriptor's limits.
    pub(super) fn for_each_limit(
        &self,
        rule: Option<&Rule>,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
        mut add: impl FnMut(SizedLimit<'_>),
    ) {
        // A counter that many clients share is no one client's to resize.
        let settings = self
            .clients
            .filter(|_| self.records.is_some() && !rule.is_some_and(|rule| rule.shares_on_path));
        let with_terms = |limit, source| match settings {
            Some(settings) => self.with_terms(limit, source, settings, matched, descriptor),
            None => (Cow::Borrowed(limit), source),
        };
        let own_limits = rule.map(Rule::limits).unwrap_or_default();
        let meters = rule
            .map(|rule| &self.active.state(rule).meters[..])
            .unwrap_or_default();
        let Some(given) = descriptor.limit else {
            for (limit, &meter) in own_limits.iter().zip(meters) {
                let (limit, source) = with_terms(limit, SizeSource::Rule);
                add(SizedLimit {
                    limit: &limit,
                    meter,
                    source,
                    without_override: None,
                });
            }
            return;
        };
        let (limits, overridden) = self.overridden_limits(rule, given);
        for (position, limit) in limits.iter().enumerate() {
            let source = if position == overridden {
                SizeSource::Request
            } else {
                SizeSource::Rule
            };
            let (limit, source) = match settings {
                Some(settings) => self.with_terms(limit, source, settings, matched, descriptor),
                None => (Cow::Borrowed(limit), source),
            };
            let own = own_limits
                .get(position)
                .filter(|own| own.limit.window != limit.limit.window);
            let own = own.map(|own| with_terms(own, SizeSource::Rule).0);
            let without_override = own.as_deref().map(|own| (own, meters[position]));
            add(SizedLimit {
                limit: &limit,
                meter: meter_of(&limit),
                source,
                without_override,
            });
        }
    }

    /// The rule's limits under a request's override, and the position of the one that it sets.
    fn overridden_limits(&self, rule: Option<&Rule>, given: Override) -> (Vec<RuleLimit>, usize) {
        let mut limits = rule.map(Rule::limits).unwrap_or_default().to_vec();
        let charge = if rule.is_some() {
            Charging::Unstated
        } else {
            Charging::AsTheReference
        };
        let position = overrides::apply(given, &mut limits, charge);
        if self.active.rules.calendar_months {
            limits[position].follow_calendar_months();
        }
        (limits, position)
    }

    /// The limit with the client's billing day, size, overage, grants and credit.
    fn with_terms<'l>(
        &self,
        original: &'l RuleLimit,
        mut source: SizeSource,
        settings: &ClientSettings,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
    ) -> (Cow<'l, RuleLimit>, SizeSource) {
        let (terms, now, names) = (&matched.terms, self.now, original.names());
        let scope = || {
            scope_of(
                descriptor
                    .entries()
                    .map(|entry| descriptor.id_of(settings, entry)),
            )
        };
        let records = self
            .records
            .filter(|_| original.ledger.is_some() && original.limit.sync.is_none());
        let credit = records.map_or(0, |records| records.credit(scope, names.clone()));
        if terms.is_empty() && credit == 0 {
            return (Cow::Borrowed(original), source);
        }
        let mut sized = original.clone();
        if sized
            .limit
            .calendar()
            .is_some_and(|calendar| calendar.billing.is_some())
            && let Some(day) = terms.billing_day(now)
        {
            sized.set_billing_day(day);
        }
        let limit = &mut sized.limit;
        let (own, of_plan) = (
            terms.own_allowance(names.clone(), now),
            self.allowance_of_plan(settings, terms, original),
        );
        if source == SizeSource::Rule {
            if let Some((size, _)) = own.size {
                size.apply_to(limit);
                source = SizeSource::Client;
            } else if let Some(size) = of_plan.size {
                size.apply_to(limit);
                source = SizeSource::Plan;
            }
        }
        if original.ledger.is_some()
            && let Some(overage) = own.overage.map(|(overage, _)| overage).or(of_plan.overage)
        {
            limit.overage = overage.as_overage();
        }
        // A grant that is older than its key's `fold` or prefix names the values as they were given.
        let scopes = || {
            [
                scope(),
                scope_of(
                    descriptor
                        .entries()
                        .map(|(key, value)| ClientId::of(key, value)),
                ),
            ]
        };
        if limit.algorithm == Algorithm::FixedWindow
            && let Some((granted, end)) = terms.granted(names, limit, scopes, now)
        {
            // The rule's window may have become shorter since the grant.
            limit.pinned_end = Some(end).filter(|_| {
                limit.alignment != Alignment::Epoch
                    && end <= now + 2 * (limit.window + limit.window / 16)
            });
            if granted > 0 && !limit.is_unlimited {
                limit.resize(limit.rate.saturating_add(granted));
                source = SizeSource::Grant;
            }
        }
        if !limit.is_unlimited {
            limit.credit = credit;
        }
        (Cow::Owned(sized), source)
    }

    fn allowance_of_plan(
        &self,
        settings: &ClientSettings,
        terms: &AppliedTerms,
        limit: &RuleLimit,
    ) -> Allowance {
        let Some(plan) = terms.plan() else {
            return Allowance::default();
        };
        let Some((_, sizes)) = settings.plan(plan) else {
            self.active.warn_of_missing_plan(self.domain, plan);
            return Allowance::default();
        };
        limit
            .names()
            .find_map(|name| sizes.get(name))
            .copied()
            .unwrap_or_default()
    }
}
