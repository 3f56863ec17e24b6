//! Describes the rules in force, with how many clients each plan, limit and ledger has.

use super::Admin;
use crate::clients::Content;
use crate::limiter::Error;
use crate::rules::{ClientCounts, Ledger, Outline};

impl Admin<'_> {
    pub async fn outline(&self) -> Result<Outline, Error> {
        let (ledgers, active) = (&self.limiter.ledgers, self.limiter.active()?);
        let (mut outline, now) = (active.rules.outline(), self.limiter.store.now());
        if active.rules.keeps_state() {
            ledgers.catch_up().await?;
        }
        for (domain, described) in &mut outline.0 {
            let mut clients = ClientCounts::default();
            if let Some(records) = active.records(domain) {
                records.catch_up().await?;
                for item in records.items_after(None) {
                    let mut limits = Vec::new();
                    match item.content {
                        Content::Client(_, terms) => {
                            clients.records += 1;
                            if let Some(plan) = &terms.plan {
                                *clients.by_plan.entry(plan.clone()).or_default() += 1;
                            }
                            limits.extend(terms.limits_named(now).map(str::to_owned));
                        }
                        Content::TopUp(top_up) => limits.push(top_up.limit),
                        Content::Deleted | Content::Erased => {}
                    }
                    limits.dedup();
                    for limit in limits {
                        *clients.by_limit.entry(limit).or_default() += 1;
                    }
                }
            }
            for name in active.settings_of(domain)?.ledgers.keys() {
                if let Some(book) = ledgers.book(Ledger::id_of(domain, name)).await? {
                    let count = clients.by_ledger.entry(name.to_string()).or_default();
                    ledgers
                        .visit_rows(&book, |_, row| {
                            *count += u64::from(
                                row.periods.first().is_some_and(|period| period.end > now),
                            )
                        })
                        .await?;
                }
            }
            described.clients = Some(clients);
        }
        Ok(outline)
    }
}
