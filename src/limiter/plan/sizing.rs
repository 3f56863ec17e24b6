//! The limits of one descriptor, as its client's record and the request's override leave them.

use super::{Descriptor, MatchedDescriptor, Planner};
use crate::clients::scope_of;
use crate::limiter::active::meter_of;
use crate::limiter::{Override, overrides};
use crate::rules::{Charging, ClientId, ClientSettings, Rule, RuleLimit};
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

impl Planner<'_> {
    /// Calls `add` with each of the descriptor's limits.
    pub(super) fn for_each_limit(
        &self,
        rule: Option<&Rule>,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
        mut add: impl FnMut(&RuleLimit, MeterId, SizeSource),
    ) {
        // A counter that many clients share is no one client's to resize.
        let settings = self
            .clients
            .filter(|_| !matched.terms.is_empty() && !rule.is_some_and(|rule| rule.shares_on_path));
        let mut add_with_terms = |limit: &RuleLimit, meter, source| {
            let Some(settings) = settings else {
                return add(limit, meter, source);
            };
            let mut limit = limit.clone();
            let source = self.apply_terms(&mut limit, source, settings, matched, descriptor);
            add(&limit, meter, source);
        };
        if let Some(given) = descriptor.limit {
            let (limits, overridden) = self.overridden_limits(rule, given);
            for (position, limit) in limits.iter().enumerate() {
                let source = if position == overridden {
                    SizeSource::Request
                } else {
                    SizeSource::Rule
                };
                add_with_terms(limit, meter_of(limit), source);
            }
        } else if let Some(rule) = rule {
            for (limit, &meter) in rule.limits().iter().zip(&self.active.state(rule).meters) {
                add_with_terms(limit, meter, SizeSource::Rule);
            }
        }
    }

    /// The rule's limits under a request's override, and the position of the one that it sets.
    fn overridden_limits(&self, rule: Option<&Rule>, given: Override) -> (Vec<RuleLimit>, usize) {
        let mut limits = rule.map(Rule::limits).unwrap_or_default().to_vec();
        let charge = if rule.is_some() {
            Charging::IfAllowed
        } else {
            Charging::AsTheReference
        };
        let position = overrides::apply(given, &mut limits, charge);
        if self.active.rules.calendar_months {
            limits[position].follow_calendar_months();
        }
        (limits, position)
    }

    fn apply_terms(
        &self,
        limit: &mut RuleLimit,
        mut source: SizeSource,
        settings: &ClientSettings,
        matched: &MatchedDescriptor,
        descriptor: &Descriptor<'_>,
    ) -> SizeSource {
        let (terms, now) = (&matched.terms, self.now);
        if limit
            .limit
            .calendar()
            .is_some_and(|calendar| calendar.billing.is_some())
            && let Some(day) = terms.billing_day(now)
        {
            limit.set_billing_day(day);
        }
        let Some(name) = limit.name.as_deref() else {
            return source;
        };
        let limit = &mut limit.limit;
        if source == SizeSource::Rule {
            if let Some(own) = terms.own_size(name, now) {
                own.size().apply_to(limit);
                source = SizeSource::Client;
            } else if let Some(plan) = terms.plan() {
                match settings.plans.get(plan).map(|sizes| sizes.get(name)) {
                    Some(Some(size)) => {
                        size.apply_to(limit);
                        source = SizeSource::Plan;
                    }
                    Some(None) => {}
                    None => self.active.warn_of_missing_plan(self.domain, plan),
                }
            }
        }
        // A grant that is older than its key's `fold` or prefix names the values as they were given.
        let scopes = || {
            [
                scope_of(
                    descriptor
                        .entries()
                        .map(|entry| descriptor.id_of(settings, entry)),
                ),
                scope_of(
                    descriptor
                        .entries()
                        .map(|(key, value)| ClientId::of(key, value)),
                ),
            ]
        };
        let granted = terms.granted(name, limit, scopes, now);
        if granted > 0 && !limit.is_unlimited {
            limit.resize(limit.rate.saturating_add(granted));
            source = SizeSource::Grant;
        }
        source
    }
}
