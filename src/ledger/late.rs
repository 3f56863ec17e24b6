//! Divides a settle that came after its period among the size, credit and overage.
//!
//! Within a period the quota's counter does that. Afterwards only the row knows how much the period had used.

use super::pending::Sum;
use super::{LedgerId, Ledgers};
use crate::policy::FailurePolicy;
use crate::store::billing::{Entry, NO_NUMBER, Period, Placement, Total};
use crate::store::{Action, Check};

/// Hits that a row has been billed, as if all were within its size.
pub struct LateHits {
    pub ledger: LedgerId,
    hits: i64,
    entry: Entry,
    period: Period,
    credit_spent: u64,
    counter: Check,
}

impl LateHits {
    /// `entry` brought its period to `total`.
    pub fn of(entry: &Entry, sum: &Sum, total: &Total) -> Option<Self> {
        let key = sum.account.counter.filter(|_| sum.late_hits != 0)?;

        Some(Self {
            ledger: sum.account.ledger,
            hits: sum.late_hits,
            entry: entry.clone(),
            period: total.period.clone(),
            credit_spent: total.credit_spent.max(0) as u64,
            counter: Check::of_quota(key, sum.account.limit.clone(), Action::SpendCredit, 0),
        })
    }

    /// Spends or gives back credit, and returns the entry that notes the parts in the row.
    pub async fn divide(&self, ledgers: &Ledgers) -> Entry {
        let period = &self.period;
        let apply = async |action, hits: i64| {
            let check = self.counter.then(action, hits as u64);
            ledgers
                .store
                .apply(&[check], FailurePolicy::Error, None)
                .await
        };
        // If the store gives no answer, `balancing` brings the counter to what the row says.
        let (from_credit, overage) = if self.hits < 0 {
            let overage = period.overage.clamp(0, -self.hits);
            let from_credit = period.from_credit.clamp(0, -self.hits - overage);
            let _ = apply(Action::ReturnCredit, from_credit).await;
            (-from_credit, -overage)
        } else {
            let as_if_within =
                period.billed_since_reset() as i64 - period.from_credit - period.overage;
            let beyond = (as_if_within - period.size as i64).clamp(0, self.hits);
            let spent = apply(Action::SpendCredit, beyond).await;
            let credit_spent = spent.map_or(self.credit_spent, |readings| readings[0].credit_spent);
            let credit = self.counter.limit.credit.saturating_sub(credit_spent);
            let from_credit = beyond.min(credit as i64);
            (from_credit, beyond - from_credit)
        };
        let parts = Period {
            start: period.start,
            end: period.end,
            from_credit,
            overage,
            first_count: NO_NUMBER,
            ..Period::default()
        };
        Entry {
            placement: Placement::OnlyTerms,
            period: parts,
            ..self.entry.clone()
        }
    }
}
