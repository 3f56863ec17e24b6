//! Tells one client's rule, record, usage and recent refusals, for the API and the console.

use smallvec::smallvec;

use super::app::App;
use super::v1;
use crate::clients::AppliedTerms;
use crate::limiter::{
    ActiveRules, Api, Call, ClientLog, Decision, Descriptor, Error, History, Invalid,
};
use crate::rules::{ClientId, DescriptorEntry, Explanation, Masked};
use crate::store::Failure;
use crate::time::show_time;
use crate::wire::headgate::v1 as wire;

/// What is known of one client.
pub struct Told {
    pub story: wire::WhyResponse,
    pub explanation: Explanation,
    /// The terms of the records that apply to it.
    pub terms: AppliedTerms,
    /// Where its limits stand, if the store could say.
    pub usage: Option<Decision>,
}

pub async fn answer(app: &App, request: wire::WhyRequest) -> Result<wire::WhyResponse, Error> {
    let entries: Vec<_> = request
        .entries
        .iter()
        .map(|entry| (entry.key.as_bytes(), entry.value.as_bytes()))
        .collect();
    Ok(tell(app, request.domain.as_bytes(), &entries).await?.story)
}

/// The rule and the record are worth showing even while the store is away, so that is no error.
pub async fn tell(
    app: &App,
    domain: &[u8],
    entries: &[DescriptorEntry<'_>],
) -> Result<Told, Error> {
    let (limiter, active) = (&app.limiter, app.limiter.active()?);
    let call = Call {
        api: Api::Direct,
        domain,
        descriptors: smallvec![Descriptor::new(entries.iter().copied(), 0)],
    };
    call.validate()?;
    let explanation = limiter.admin("").explain(&active, domain, entries);
    let terms = limiter.admin("").terms_of(&active, domain, entries);
    let block = terms.block(limiter.store.now());
    let last_step = explanation.steps.last().filter(|_| explanation.matched);
    let labels = explanation
        .steps
        .iter()
        .filter_map(|step| step.rule.as_deref());
    let mut story = wire::WhyResponse {
        client: explanation.descriptor.clone(),
        rule: last_step
            .map(|_| labels.collect::<Vec<_>>().join(","))
            .unwrap_or_default(),
        origin: last_step
            .and_then(|step| step.origin.clone())
            .unwrap_or_default(),
        cause: explanation.cause.clone().unwrap_or_default(),
        plan: terms.plan().unwrap_or_default().into(),
        blocked: block.is_some() || explanation.flags.iter().any(|flag| flag == "deny"),
        blocked_until: block
            .and_then(|terms| terms.blocked_until)
            .map(show_time)
            .unwrap_or_default(),
        note: terms.note().unwrap_or_default().into(),
        has_history: limiter.observers.history.is_some(),
        // The console asks every second, and each failure would count as a degraded decision.
        degraded: limiter.store.health().failure().is_some(),
        ..Default::default()
    };
    if story.degraded {
        return Ok(Told {
            story,
            explanation,
            terms,
            usage: None,
        });
    }
    let mut known_usage = None;

    match limiter.admin("").inspect(&call).await {
        Ok(usage) if usage.may_be_of_an_id(&call) => story.cause = Invalid::SecretAsId.to_string(),
        Ok(usage) => {
            story.limits = v1::limits(&usage);
            story.open_reservations = usage
                .statuses()
                .filter(|status| status.matched.tracks_reservations())
                .map(|status| status.reading.after)
                .sum();
            story.degraded = usage.degraded;
            known_usage = Some(usage).filter(|usage| !usage.degraded);
        }
        Err(Error::Store(_)) => story.degraded = true,
        Err(Error::Invalid(cause @ Invalid::SecretAsId)) => story.cause = cause.to_string(),
        Err(error) => return Err(error),
    }
    if let Some(history) = &limiter.observers.history {
        match refusals(app, &active, history, domain, entries).await {
            Ok(log) => add_refusals(&mut story, log),
            Err(_) => story.degraded = true,
        }
    }
    Ok(Told {
        story,
        explanation,
        terms,
        usage: known_usage,
    })
}

/// The console shows a secret value as its ID, so a value that spells an ID is also looked up as one.
async fn refusals(
    app: &App,
    active: &ActiveRules,
    history: &History,
    domain: &[u8],
    entries: &[DescriptorEntry<'_>],
) -> Result<ClientLog, Failure> {
    let (store, settings) = (&app.limiter.store, active.client_settings(domain));
    let client = active
        .rules
        .masked(domain, entries.iter().copied())
        .folded(settings);
    let log = history
        .of_client(store, &active.rules, domain, &client)
        .await?;
    let spells_id = |(key, value): &DescriptorEntry<'_>| {
        settings.is_some_and(|settings| settings.is_secret_key(key))
            && ClientId::parse(value).is_some()
    };
    if log.groups.is_empty() && entries.iter().any(spells_id) {
        return history
            .of_client(
                store,
                &active.rules,
                domain,
                &Masked::already(entries.iter().copied()),
            )
            .await;
    }
    Ok(log)
}

fn add_refusals(story: &mut wire::WhyResponse, log: ClientLog) {
    if log.incomplete_until_ms > 0 {
        story.incomplete_until = show_time(log.incomplete_until_ms.saturating_mul(1000));
    }
    for group in log.groups.into_iter().rev() {
        story.refusals.push(wire::Refusals {
            client: group.descriptor,
            cause: group.cause.name().into(),
            limit: group.limit,
            first: show_time(group.first_ms.saturating_mul(1000)),
            last: show_time(group.last_ms.saturating_mul(1000)),
            count: group.count,
        });
    }
}
