//! What follows from a call's verdict: reports are charged, lockouts start, reservations are stored, and it is billed.

use tokio::time::Instant;

use super::plan::Plan;
use super::{Decision, LimitStatus, Limiter, Verdict, lockout};
use crate::ledger::{Ledgers, Usage};
use crate::store::{Action, AnsweredBy, Charge};
use crate::time::Micros;

impl Limiter {
    /// Charges the reports that did not fit, and bills all of them.
    pub(super) async fn charge_reports(&self, decision: &mut Decision) {
        for status in decision
            .limits
            .iter_mut()
            .chain(&mut decision.hidden)
            .filter(|status| status.is_report)
        {
            let mut reading = *status.counter_reading();
            if !reading.charged && reading.answered_by != AnsweredBy::Policy {
                let charge = status
                    .matched
                    .check
                    .then(Action::Take(Charge::Always), status.matched.cost);
                reading = self
                    .store
                    .follow_up(reading.answered_by, &[charge])
                    .await
                    .pop()
                    .unwrap_or(reading);
                if reading.charged {
                    (status.reading.charged, status.reading.after) = (true, reading.after);
                }
            }
            if let Some(account) = &status.matched.account {
                self.ledgers.bill(
                    account,
                    status
                        .matched
                        .usage(status.matched.cost as i64, &reading, self.store.now()),
                );
            }
        }
    }

    /// Bills the reports of a call that gets no decision. Its other costs are not billed, but the store may have spent
    /// credit on them, which the ledger must then give back.
    pub(super) fn bill_unanswered(&self, plan: &Plan) {
        for limit in &plan.limits {
            let is_report = limit
                .reporting
                .as_ref()
                .is_some_and(|reporting| reporting.is_likely());
            if let Some(account) = &limit.account
                && (is_report || account.limit.credit > 0)
            {
                self.ledgers.bill(
                    account,
                    Usage::of(
                        if is_report { limit.cost as i64 } else { 0 },
                        self.store.now(),
                    ),
                );
            }
        }
    }

    /// Takes the steps after a call's last decision. Billing comes after the last wait, so that a call that is
    /// abandoned before its answer is never billed.
    pub(super) async fn conclude(&self, decision: &mut Decision, deadline: Option<Instant>) {
        // The boxes keep these larger futures out of every call's.
        for status in decision
            .limits
            .iter_mut()
            .filter(|status| status.before_lockout.is_some())
        {
            Box::pin(self.follow_lockout(status, deadline)).await;
        }
        if !decision.reserves.is_empty() {
            leave_unstored_estimates_unbilled(decision);
            decision.degraded |= !Box::pin(self.reservations.open(decision, deadline)).await;
        }
        if self.settings.keeps_ledgers {
            for status in decision.statuses() {
                bill(&self.ledgers, decision.verdict, status, || self.store.now());
            }
        }
    }

    /// Counts hits that turned out to be spent, or starts a lockout at a limit's first refusal.
    async fn follow_lockout(&self, status: &mut LimitStatus, deadline: Option<Instant>) {
        let (Some(checks), Some(&[own, spent])) =
            (&status.matched.lockout, status.before_lockout.as_deref())
        else {
            return;
        };
        let (store, lockout) = (self.store.clone(), checks.lockout);
        if status.is_report {
            // A report tells of hits that are spent, as a settle does.
            let (spend, multiplier) = (
                checks
                    .spent
                    .then(Action::Take(Charge::Always), status.matched.cost),
                status.matched.hits_multiplier,
            );
            let spending = async move {
                let spent = if spent.charged {
                    spent
                } else {
                    store.follow_up(own.answered_by, &[spend]).await.pop()?
                };
                if !lockout::is_spent(&spent, spent.after, multiplier) {
                    return None;
                }
                lockout.start(&store, own.answered_by, spent.wait).await
            };
            self.store.tasks.finish(deadline, spending).await;
        } else if own.charged && checks.is_spent_later {
            let spend = checks
                .spent
                .then(Action::Take(Charge::Always), checks.spent.hits);
            self.store
                .tasks
                .finish(deadline, async move {
                    store.follow_up(own.answered_by, &[spend]).await
                })
                .await;
        } else if own.over
            && !status.is_locked
            && !status.is_too_small()
            && lockout::is_spent(&spent, spent.before, status.matched.hits_multiplier)
        {
            let starting = async move { lockout.start(&store, own.answered_by, own.wait).await };
            if let Some(Some(time)) = self.store.tasks.finish(deadline, starting).await {
                status.lock_for(time);
            }
        }
    }
}

/// While the store is away, only this replica knows a reservation. Envoy may settle it on another, which then bills its
/// whole cost. So its estimate is not billed, and the settle bills it all wherever it goes.
fn leave_unstored_estimates_unbilled(decision: &mut Decision) {
    for reserve in decision
        .reserves
        .iter()
        .filter(|reserve| reserve.is_from_envoy)
    {
        let statuses = decision.limits.iter_mut().chain(&mut decision.hidden);
        for status in statuses.filter(|status| {
            status.matched.descriptor == reserve.descriptor
                && status.reading.answered_by != AnsweredBy::Store
        }) {
            status.matched.cost = 0;
        }
    }
}

fn bill(ledgers: &Ledgers, verdict: Verdict, status: &LimitStatus, now: impl Fn() -> Micros) {
    let (matched, reading) = (&status.matched, status.counter_reading());
    let Some(account) = &matched.account else {
        return;
    };
    if matched.check.action == Action::Refund {
        // Under `sync`, the reading is only of what this replica has counted.
        let is_known =
            reading.answered_by == AnsweredBy::Store && matched.check.limit.sync.is_none();
        let refunded = if is_known {
            reading.before - reading.after
        } else {
            matched.check.hits
        };
        ledgers.bill(account, matched.usage(-(refunded as i64), reading, now()));
    } else if verdict.allows() && !status.is_report && matched.cost > 0 {
        ledgers.bill(account, matched.usage(matched.cost as i64, reading, now()));
    } else if verdict == Verdict::Refused
        && reading.over
        && reading.answered_by == AnsweredBy::Store
        && account.counter.is_some()
        && !status.is_dry_run()
    {
        ledgers.note_refusal(account, Usage::of(0, now()));
    } else if reading.answered_by != AnsweredBy::Store && account.limit.credit > 0 {
        // The failure policy refused, and the store may yet spend credit on the call.
        ledgers.bill(account, Usage::of(0, now()));
    }
}
