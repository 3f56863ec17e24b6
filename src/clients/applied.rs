//! What the records of a descriptor's entries say together.

use std::sync::Arc;

use smallvec::SmallVec;

use super::record::{Terms, end_of};
use crate::algorithm::{BillingDay, Limit};
use crate::rules::{Allowance, Size};
use crate::time::Micros;

/// The terms of each entry that has a record, in the descriptor's order. The later one wins, field by field.
#[derive(Clone, Debug, Default)]
pub struct AppliedTerms(SmallVec<[Arc<Terms>; 1]>);

/// A client's own size and overage for one limit, each with its end if it has one.
#[derive(Default)]
pub struct OwnAllowance {
    pub size: Option<(Size, Option<Micros>)>,
    pub overage: Option<(Size, Option<Micros>)>,
}

impl FromIterator<Arc<Terms>> for AppliedTerms {
    fn from_iter<I: IntoIterator<Item = Arc<Terms>>>(terms: I) -> Self {
        Self(terms.into_iter().collect())
    }
}

impl Extend<Arc<Terms>> for AppliedTerms {
    fn extend<I: IntoIterator<Item = Arc<Terms>>>(&mut self, terms: I) {
        self.0.extend(terms);
    }
}

impl AppliedTerms {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Terms> {
        self.0.iter().map(|terms| &**terms)
    }

    /// The terms that block the client for longest, if any do.
    pub fn block(&self, now: Micros) -> Option<&Terms> {
        let blocking = self.latest_first().filter(|terms| terms.is_blocked(now));
        blocking.max_by_key(|terms| end_of(terms.blocked_until))
    }

    pub fn plan(&self) -> Option<&str> {
        self.latest_first().find_map(|terms| terms.plan.as_deref())
    }

    pub fn note(&self) -> Option<&str> {
        self.latest_first().find_map(|terms| terms.note.as_deref())
    }

    /// What the records set for a limit that has these names.
    pub fn own_allowance<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
        now: Micros,
    ) -> OwnAllowance {
        let mut own = OwnAllowance::default();
        for size in self
            .latest_first()
            .flat_map(|terms| terms.own_sizes(names.clone(), now))
        {
            let Allowance {
                size: hits,
                overage,
            } = size.allowance();
            own.size = own.size.or(hits.map(|hits| (hits, size.until)));
            own.overage = own.overage.or(overage.map(|overage| (overage, size.until)));
        }
        own
    }

    pub fn billing_day(&self, now: Micros) -> Option<BillingDay> {
        let with_day = self
            .latest_first()
            .find(|terms| terms.billing_day.is_some() || terms.period_start.is_some());
        // A period also runs on when a billing day is taken away.
        let terms = with_day.or_else(|| {
            self.latest_first()
                .find(|terms| terms.billing_day_changed.is_some())
        })?;
        Some(BillingDay {
            day: terms.billing_day.unwrap_or(1).clamp(1, 31) as i8,
            changed: terms
                .billing_day_changed
                .filter(|changed| now < changed.saturating_add(BillingDay::CHANGE_MATTERS_FOR)),
            is_undone: terms.is_billing_day_undone,
            anchor: terms.period_start,
        })
    }

    /// The hits that are granted to one of a descriptor's limits, and the end of their period. `scopes` is called only
    /// if there is a grant.
    pub fn granted<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
        limit: &Limit,
        scopes: impl FnOnce() -> [u64; 2],
        now: Micros,
    ) -> Option<(u64, Micros)> {
        let all = self.latest_first().flat_map(|terms| &terms.grants);
        let of_limit = all.filter(|grant| names.clone().any(|name| name == grant.limit));
        let mut running = of_limit
            .map(|grant| (grant, limit.spent_window_end(grant.until, now)))
            .filter(|(_, end)| now < *end)
            .peekable();
        running.peek()?;
        let scopes = scopes();
        let own = running
            .filter(|(grant, _)| scopes.contains(&grant.scope))
            .map(|(grant, end)| (grant.hits, end));
        own.reduce(|(hits, end), (more, other_end)| (hits.saturating_add(more), end.min(other_end)))
    }

    fn latest_first(&self) -> impl Iterator<Item = &Terms> {
        self.0.iter().rev().map(|terms| &**terms)
    }
}
