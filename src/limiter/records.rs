//! Reads and changes clients' records, as the rules in force allow.

use std::sync::Arc;

use smallvec::smallvec;
use tokio::time::Instant;

use super::active::ActiveRules;
use super::call::{Entry, StandIn};
use super::plan::{Kind, Plan, Purpose};
use super::{Api, Call, Decision, Descriptor, Error, Invalid, Limiter};
use crate::algorithm::{Algorithm, Alignment};
use crate::clients::{
    AppliedTerms, Change, ClientRef, DomainRecords, Grant, Record, WriteMode, scope_of, unknown,
};
use crate::policy::FailurePolicy;
use crate::rules::{ClientId, ClientSettings, Explanation};
use crate::time::{Micros, show_time};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
const MAX_GRANT_ID_BYTES: usize = 128;

/// A request to enlarge one fixed window until its period ends.
#[derive(Clone, Debug)]
pub struct GrantOrder {
    pub domain: String,
    pub entries: Vec<(String, String)>,
    pub limit: String,
    pub hits: u32,
    pub id: String,
}

impl ActiveRules {
    pub fn settings_of(&self, domain: &str) -> Result<&ClientSettings, Error> {
        let cause = || Error::BadRequest("`domain`: no rules have this domain".into());
        self.client_settings(domain.as_bytes()).ok_or_else(cause)
    }

    async fn clients_of(&self, domain: &str) -> Result<(&ClientSettings, &DomainRecords), Error> {
        let settings = self.settings_of(domain)?;
        let Some(records) = self
            .records(domain)
            .filter(|_| !settings.client_keys.is_empty())
        else {
            return Err(Error::BadRequest(
                "`domain`: its rules have no `client_keys`, so it has no records".into(),
            ));
        };
        records.first_read(None).await?;
        Ok((settings, records))
    }
}

impl Limiter {
    pub async fn set_clients(
        &self,
        domain: &str,
        changes: &[Change],
        mode: WriteMode,
    ) -> Result<Vec<Record>, Error> {
        let active = self.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        Ok(records
            .set(settings, changes, mode, self.store.now())
            .await?)
    }

    pub async fn client(&self, domain: &str, client: &ClientRef) -> Result<Record, Error> {
        let active = self.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let record = records.get(settings, client)?;
        let record = record.ok_or_else(|| {
            Error::NotFound(format!(
                "the client {} has no record",
                client.shown(settings)
            ))
        })?;
        Ok(as_shown(record, settings, self.store.now()))
    }

    /// Returns whether there was a record.
    pub async fn delete_client(&self, domain: &str, client: &ClientRef) -> Result<bool, Error> {
        let active = self.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        Ok(records.delete(settings, client).await?)
    }

    /// A page of records and the token of the next, which is empty after the last. A `page_size` of zero stands for
    /// the default.
    pub async fn list_clients(
        &self,
        domain: &str,
        page_size: usize,
        page_token: &str,
    ) -> Result<(Vec<Record>, String), Error> {
        let active = self.active()?;
        let (settings, records) = active.clients_of(domain).await?;
        let after = ClientId::parse(page_token.as_bytes());
        if after.is_none() && !page_token.is_empty() {
            return Err(Error::BadRequest(
                "`page_token` is not one that an answer gave".into(),
            ));
        }
        let (page, has_more) = records.list(
            after,
            if page_size == 0 {
                DEFAULT_PAGE
            } else {
                page_size.min(MAX_PAGE)
            },
        );
        let next = page
            .last()
            .filter(|_| has_more)
            .map(|record| record.id.to_string());
        let now = self.store.now();
        Ok((
            page.into_iter()
                .map(|record| as_shown(record, settings, now))
                .collect(),
            next.unwrap_or_default(),
        ))
    }

    /// Returns the grant that has the order's `id`, and whether it is new.
    pub async fn grant(&self, order: &GrantOrder) -> Result<(Grant, bool), Error> {
        let active = self.active()?;
        let (settings, records) = active.clients_of(&order.domain).await?;
        let mut clients = order
            .entries
            .iter()
            .filter(|(key, _)| settings.is_client_key(key.as_bytes()));
        let Some((key, value)) = clients.next_back() else {
            return Err(Error::BadRequest(
                "`entries`: none of them has one of the domain's `client_keys`".into(),
            ));
        };
        let client = ClientRef {
            key: key.clone(),
            value: Some(value.clone()),
            id: None,
        };
        let invalid = |field, cause: &str| Error::from(client.invalid(settings, field, cause));
        if order.id.is_empty() || order.id.len() > MAX_GRANT_ID_BYTES {
            return Err(invalid(
                "id",
                &format!("give one of 1 to {MAX_GRANT_ID_BYTES} bytes, such as the order's number"),
            ));
        }
        if order.hits == 0 {
            return Err(invalid("hits", "it must be at least 1"));
        }

        let given = order
            .entries
            .iter()
            .map(|(key, value)| (key.as_bytes(), value.as_bytes()));
        let spelt = Spelt::new(given, settings, records);
        let descriptor = spelt.descriptor();
        let scope = scope_of(
            descriptor
                .entries()
                .map(|entry| descriptor.id_of(settings, entry)),
        );
        let call = Call {
            api: Api::Direct,
            domain: order.domain.as_bytes(),
            descriptors: smallvec![descriptor],
        };
        let plan = Plan::new(self, &call, Purpose::Usage)?;
        let named = plan
            .limits
            .iter()
            .filter(|limit| matches!(limit.kind, Kind::Limit | Kind::DryRun));
        let Some(limit) = named
            .clone()
            .find(|limit| limit.name.as_deref() == Some(&order.limit))
        else {
            let names = named.filter_map(|limit| limit.name.as_deref());
            return Err(invalid(
                "limit",
                &unknown("limit on these entries", &order.limit, names),
            ));
        };
        if limit.check.limit.algorithm != Algorithm::FixedWindow {
            return Err(invalid(
                "limit",
                "only a fixed window has a period to enlarge",
            ));
        }
        if plan.descriptors[0]
            .rule
            .is_some_and(|id| plan.active.rule(id).shares_on_path)
        {
            return Err(invalid(
                "limit",
                "its counter is shared by `share_threshold`",
            ));
        }

        let reading = self
            .store
            .apply(&[limit], FailurePolicy::Error, None)
            .await?[0];
        let limit = &limit.check.limit;
        let until = reading.at + reading.reset;
        // A month can run on to a new billing day, so the period after it can end up to a month later.
        let margin = limit
            .calendar()
            .map_or(0, |calendar| calendar.longest_run_on());
        let next_end = if limit.alignment == Alignment::FirstCall {
            until + limit.window
        } else {
            limit.window_end(until)
        };
        let grant = Grant {
            id: order.id.clone(),
            limit: order.limit.clone(),
            scope,
            hits: order.hits,
            until,
            remembered_until: next_end + margin,
        };
        Ok(records
            .grant(settings, &client, grant, self.store.now())
            .await?)
    }

    /// Asks about clients for an operator, who may give a record's ID in the place of its value.
    pub(super) async fn ask_about(
        &self,
        call: &Call<'_>,
        purpose: Purpose,
        deadline: Option<Instant>,
    ) -> Result<Decision, Error> {
        call.validate()?;
        let active = self.active()?;
        let domain = active.rules.domain(call.domain);
        let Some((domain, records)) =
            domain.and_then(|domain| Some((domain, active.records(&domain.name)?)))
        else {
            return self.ask(call, purpose, deadline).await;
        };
        let spelt: Vec<_> = call
            .descriptors
            .iter()
            .map(|descriptor| Spelt::new(descriptor.entries(), &domain.clients, records))
            .collect();
        if spelt.iter().any(|spelt| spelt.lacks_a_secret) {
            return Err(Invalid::SecretAsId.into());
        }
        let descriptors = spelt
            .iter()
            .zip(&call.descriptors)
            .map(|(spelt, given)| Descriptor {
                entries: spelt.descriptor().entries,
                ..given.clone()
            });
        let call = Call {
            descriptors: descriptors.collect(),
            ..*call
        };
        self.ask(&call, purpose, deadline).await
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
        let Ok(plan) = Plan::new(self, &call, Purpose::Usage) else {
            return explanation;
        };
        let (terms, lines) = (&plan.descriptors[0].terms, &mut explanation.client);
        if let Some(block) = terms.block(self.store.now()) {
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

/// A descriptor as an operator gave it, with the value of each record in the place of its ID.
struct Spelt<'a> {
    entries: Vec<(&'a [u8], Vec<u8>)>,
    /// A secret value was given by its ID, so all secret values are IDs here.
    lacks_a_secret: bool,
}

impl<'a> Spelt<'a> {
    fn new(
        given: impl Iterator<Item = Entry<'a>>,
        settings: &ClientSettings,
        records: &DomainRecords,
    ) -> Self {
        let found: Vec<_> = given
            .map(|(key, value)| (key, value, records.written_as_id(key, value)))
            .collect();
        let lacks_a_secret = found.iter().any(|(_, _, record)| {
            record
                .as_ref()
                .is_some_and(|record| record.name.value.is_none())
        });
        let spell = |(key, value, record): (&'a [u8], &[u8], Option<Record>)| {
            let value = match record.map(|record| record.name.value) {
                Some(None) => return (key, value.to_vec()),
                Some(Some(known)) => known.into_bytes(),
                None => value.to_vec(),
            };
            let is_masked = lacks_a_secret && settings.is_secret_key(key);
            (
                key,
                if is_masked {
                    settings.id_of((key, &value)).to_string().into()
                } else {
                    value
                },
            )
        };
        Self {
            entries: found.into_iter().map(spell).collect(),
            lacks_a_secret,
        }
    }

    fn descriptor(&self) -> Descriptor<'_> {
        Descriptor {
            stand_in: self.lacks_a_secret.then_some(StandIn::NOTHING),
            ..Descriptor::new(self.entries.iter().map(|(key, value)| (*key, value)), 0)
        }
    }
}

/// The record without what has expired, and without a value whose key has become secret since it was written.
fn as_shown(mut record: Record, settings: &ClientSettings, now: Micros) -> Record {
    if record.terms.plan_alone().is_none() {
        Arc::make_mut(&mut record.terms).remove_expired(now);
    }
    if settings.is_secret_key(record.name.key.as_bytes()) {
        record.name.value = None;
    }
    record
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
                    && limits.all(|status| status.reading.after == 0)
            })
    }
}
