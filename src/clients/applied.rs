//! What the records of a descriptor's entries say together.

use std::sync::Arc;

use smallvec::SmallVec;

use super::record::{Grant, OwnSize, Terms, end_of};
use crate::algorithm::{BillingDay, Limit};
use crate::time::Micros;

/// The terms of each entry that has a record, in the descriptor's order. The later one wins, field by field.
#[derive(Clone, Debug, Default)]
pub struct AppliedTerms(SmallVec<[Arc<Terms>; 1]>);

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

    pub fn own_size(&self, limit: &str, now: Micros) -> Option<&OwnSize> {
        self.latest_first()
            .find_map(|terms| terms.own_size(limit, now))
    }

    pub fn billing_day(&self, now: Micros) -> Option<BillingDay> {
        let with_day = self
            .latest_first()
            .find(|terms| terms.billing_day.is_some());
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
        })
    }

    /// The hits that are granted to one of a descriptor's limits. `scopes` is called only if there is a grant.
    pub fn granted(
        &self,
        name: &str,
        limit: &Limit,
        scopes: impl FnOnce() -> [u64; 2],
        now: Micros,
    ) -> u32 {
        let all = self.latest_first().flat_map(|terms| &terms.grants);
        let is_running = |grant: &Grant| now < limit.spent_window_end(grant.until, now);
        let mut grants = all
            .filter(|grant| grant.limit == name && is_running(grant))
            .peekable();
        if grants.peek().is_none() {
            return 0;
        }
        let scopes = scopes();
        let hits = grants
            .filter(|grant| scopes.contains(&grant.scope))
            .map(|grant| grant.hits);
        hits.fold(0, u32::saturating_add)
    }

    fn latest_first(&self) -> impl Iterator<Item = &Terms> {
        self.0.iter().rev().map(|terms| &**terms)
    }
}
