//! Shows and resets clients' counters, and says what applies to a client.

use serde_json::json;
use smallvec::smallvec;
use tokio::time::Instant;

use super::Admin;
use super::given::GivenEntries;
use crate::clients::{AppliedTerms, unknown};
use crate::ledger::Usage;
use crate::limiter::call::Entry;
use crate::limiter::plan::{MatchedLimit, Plan, Purpose};
use crate::limiter::{ActiveRules, Api, Call, Decision, Descriptor, Error, Invalid};
use crate::rules::{ClientId, Explanation};
use crate::store::AnsweredBy;
use crate::time::{Micros, show_time};

impl Admin<'_> {
    /// Reports what is used of the call's limits. It charges nothing and leaves no trace in metrics.
    pub async fn usage(
        &self,
        call: &Call<'_>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        self.limiter
            .count(
                self.plan_given(call, Purpose::Usage, deadline).await?,
                Purpose::Usage,
                deadline,
            )
            .await
    }

    /// Like [`Admin::usage`], but it also finds the open reservations.
    pub async fn inspect(&self, call: &Call<'_>) -> Result<Decision, Error> {
        self.limiter
            .count(
                self.plan_given(call, Purpose::Inspect, None).await?,
                Purpose::Inspect,
                None,
            )
            .await
    }

    /// Clears the counters of the call's limits, or only of the one named `only`. What was billed stays billed.
    pub async fn reset(
        &self,
        call: &Call<'_>,
        only: Option<&str>,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        let limiter = self.limiter;
        let mut plan = self.plan_given(call, Purpose::Reset, deadline).await?;
        if let Some(only) = only {
            let cause = unknown(
                "limit on these descriptors",
                only,
                plan.limits.iter().filter_map(|limit| limit.name.as_deref()),
            );
            plan.limits
                .retain(|limit| limit.name.as_deref() == Some(only));
            if plan.limits.is_empty() {
                return Err(Error::BadRequest(format!("`limit`: {cause}")));
            }
        }
        let lockouts: Vec<_> = plan
            .limits
            .iter()
            .filter_map(|limit| Some(limit.lockout.as_ref()?.lockout.forget()))
            .collect();
        let cleared = limiter.count(plan, Purpose::Reset, deadline).await?;
        limiter.store.follow_up(AnsweredBy::Store, &lockouts).await;

        for status in &cleared.limits {
            if let Some(account) = status
                .matched
                .account
                .as_ref()
                .filter(|account| account.counter.is_some())
            {
                limiter
                    .ledgers
                    .note_reset(account, Usage::of(0, status.counter_reading().at));
            }
        }
        for (descriptor, matched) in call.descriptors.iter().zip(&cleared.descriptors) {
            let used = |status| {
                (
                    cleared.name(status),
                    json!({"used": status.counter_reading().before}),
                )
            };
            let before: serde_json::Map<_, _> = cleared.limits_of(matched).map(used).collect();
            if !before.is_empty() {
                let after: serde_json::Map<_, _> = before
                    .keys()
                    .map(|name| (name.clone(), json!({"used": 0})))
                    .collect();
                self.add_event(
                    cleared.rules(),
                    call.domain,
                    "counter.reset",
                    descriptor,
                    json!({"before": before, "after": after}),
                );
            }
        }
        self.write_events().await;
        Ok(cleared)
    }

    /// The limits that a call will meet at a later time, if no record changes meanwhile.
    pub fn limits_at(&self, call: &Call<'_>, time: Micros) -> Result<Vec<MatchedLimit>, Error> {
        let (limiter, active) = (self.limiter, self.limiter.active()?);
        let given = given_entries(&active, call)?;
        let call = with_values(call, &given);
        let plan = Plan::new(
            active.clone(),
            &limiter.settings,
            &limiter.store,
            &call,
            Purpose::Usage,
            Some(time),
        )?;
        Ok(plan.limits.into_iter().collect())
    }

    async fn plan_given(
        &self,
        call: &Call<'_>,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Plan, Error> {
        let given = given_entries(&*self.limiter.active()?, call)?;
        self.limiter
            .plan_with_records(&with_values(call, &given), purpose, deadline)
            .await
    }

    /// What the records of a descriptor's entries say. A record's ID may stand in for its value.
    pub fn terms_of(
        &self,
        active: &ActiveRules,
        domain: &[u8],
        entries: &[Entry<'_>],
    ) -> AppliedTerms {
        let Some((domain, records)) = active
            .rules
            .domain(domain)
            .and_then(|domain| Some((domain, active.records(&domain.name)?)))
        else {
            return AppliedTerms::default();
        };
        let terms = |&(key, value): &Entry<'_>| match records.written_as_id(key, value) {
            Some(record) => Some(record.terms),
            None => records
                .terms(domain.clients.id_of((key, value)))
                .or_else(|| records.terms(ClientId::of(key, value))),
        };
        entries
            .iter()
            .filter(|(key, _)| domain.clients.is_client_key(key))
            .filter_map(terms)
            .collect()
    }

    /// Explains a descriptor by the rules in force, and by the records of its entries.
    pub fn explain(
        &self,
        active: &ActiveRules,
        domain: &[u8],
        entries: &[Entry<'_>],
    ) -> Explanation {
        let mut explanation = active.rules.explain(domain, entries);
        let call = Call {
            api: Api::Direct,
            domain,
            descriptors: smallvec![Descriptor::new(entries.iter().copied(), 0)],
        };
        let Ok(plan) = self.limiter.plan(&call, Purpose::Usage) else {
            return explanation;
        };
        let (terms, lines) = (&plan.descriptors[0].terms, &mut explanation.client);
        if let Some(block) = terms.block(self.limiter.store.now()) {
            lines.push(block.blocked_until.map_or("blocked".into(), |until| {
                format!("blocked until {}", show_time(until))
            }));
        }
        if let Some(name) = terms.plan() {
            lines.push(format!("has the plan {}", name.escape_debug()));
        }
        if active
            .client_settings(domain)
            .is_some_and(|settings| !settings.client_keys.is_empty())
        {
            for (name, matched) in plan
                .limits
                .iter()
                .filter_map(|limit| Some((limit.name.as_deref()?, limit)))
            {
                let limit = &matched.check.limit;
                let size = if limit.is_unlimited {
                    "unlimited".to_owned()
                } else {
                    limit.rate.to_string()
                };
                lines.push(format!(
                    "{name} is {size}, from the {}",
                    matched.source.name()
                ));
            }
        }
        explanation
    }
}

/// The entries of each descriptor, in which a record's ID may stand for its value. A domain without records has none.
fn given_entries<'a>(
    active: &ActiveRules,
    call: &Call<'a>,
) -> Result<Vec<GivenEntries<'a>>, Invalid> {
    call.validate()?;
    let domain = active.rules.domain(call.domain);
    let Some((domain, records)) =
        domain.and_then(|domain| Some((domain, active.records(&domain.name)?)))
    else {
        return Ok(Vec::new());
    };
    let given: Vec<_> = call
        .descriptors
        .iter()
        .map(|descriptor| GivenEntries::new(descriptor.entries(), &domain.clients, records))
        .collect();
    if given.iter().any(|given| given.lacks_a_secret) {
        return Err(Invalid::SecretAsId);
    }
    Ok(given)
}

fn with_values<'a>(call: &'a Call<'_>, given: &'a [GivenEntries<'_>]) -> Call<'a> {
    let descriptors = call
        .descriptors
        .iter()
        .enumerate()
        .map(|(position, descriptor)| Descriptor {
            entries: match given.get(position) {
                Some(given) => given.descriptor().entries,
                None => descriptor.entries[..].into(),
            },
            cost: descriptor.cost,
            has_own_cost: descriptor.has_own_cost,
            limit: descriptor.limit,
            masked_identity: descriptor.masked_identity,
        });
    Call {
        api: call.api,
        domain: call.domain,
        descriptors: descriptors.collect(),
    }
}

impl Decision {
    /// Whether a secret value of the call looks like an ID and has used nothing. Counters are named by the value
    /// itself, so such figures say nothing of the client that has this ID.
    pub fn may_be_of_an_id(&self, call: &Call<'_>) -> bool {
        let settings = self.rules().clients_or_secrets(call.domain);
        let looks_like_id = |(key, value): Entry<'_>| {
            settings.is_secret_key(key) && ClientId::parse(value).is_some()
        };
        call.descriptors
            .iter()
            .enumerate()
            .any(|(position, descriptor)| {
                let mut limits = self
                    .limits
                    .iter()
                    .filter(|status| status.matched.descriptor == position)
                    .peekable();
                descriptor.entries().any(looks_like_id)
                    && limits.peek().is_some()
                    && limits.all(|status| status.reading.before == 0)
            })
    }
}
