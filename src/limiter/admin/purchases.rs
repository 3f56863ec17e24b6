//! What a client can buy: a grant for one period, and credit that outlives periods.

use serde_json::json;
use smallvec::smallvec;

use super::Admin;
use super::events::stored_record;
use super::given::GivenEntries;
use crate::algorithm::{Algorithm, Alignment, Limit, MAX_AMOUNT, NO_CEILING};
use crate::clients::{self, Changed, ClientRef, Grant, TopUp, scope_of, unknown};
use crate::limiter::plan::{MatchedLimit, Purpose};
use crate::limiter::{Api, Call, Descriptor, Error};
use crate::policy::FailurePolicy;
use crate::rules::{ClientId, ClientSettings};
use crate::store::Reading;

const MAX_ID_BYTES: usize = 128;

/// A request to enlarge one fixed window until its period ends.
#[derive(Clone, Debug, Default)]
pub struct GrantOrder {
    pub domain: String,
    pub entries: Vec<(String, String)>,
    pub limit: String,
    pub hits: u64,
    pub id: String,
    /// Take back the grant that has this `id`.
    pub revoke: bool,
}

/// A request to change one quota's balance.
#[derive(Clone, Debug, Default)]
pub struct CreditOrder {
    pub domain: String,
    pub entries: Vec<(String, String)>,
    pub limit: String,
    pub amount: i64,
    pub id: String,
}

/// What an order is about.
struct Purchase<'a> {
    settings: &'a ClientSettings,
    client: ClientRef,
    descriptor: Descriptor<'a>,
    scope: u64,
    limit: MatchedLimit,
    /// The limit's names, now and before.
    names: Vec<String>,
    reading: Reading,
}

impl Purchase<'_> {
    fn invalid(&self, field: &str, cause: impl std::fmt::Display) -> clients::Error {
        self.client.invalid(self.settings, field, cause)
    }

    fn conflict(&self) -> clients::Error {
        clients::Error::Conflict(format!(
            "client {}: `id`: it is known, with another limit, other entries or another amount",
            self.client.shown(self.settings)
        ))
    }

    /// Refuses hits that would bring the size, the balance and the overage together above the largest amount.
    fn check_room(&self, field: &str, hits: u64, balance: i64) -> Result<(), clients::Error> {
        let Limit {
            capacity,
            overage,
            is_unlimited,
            ..
        } = self.limit.check.limit;
        let held = if is_unlimited { 0 } else { capacity }
            + if overage == NO_CEILING { 0 } else { overage }
            + balance.max(0) as u64;
        if hits.saturating_add(held) > MAX_AMOUNT {
            return Err(self.invalid(
                field,
                format_args!(
                    "a size with its grants, credit and overage may be at most {MAX_AMOUNT}"
                ),
            ));
        }
        Ok(())
    }

    fn balance(&self) -> i64 {
        self.limit.check.limit.credit as i64 - self.reading.credit_spent as i64
    }
}

fn as_bytes(entries: &[(String, String)]) -> impl Iterator<Item = (&[u8], &[u8])> {
    entries
        .iter()
        .map(|(key, value)| (key.as_bytes(), value.as_bytes()))
}

impl Admin<'_> {
    /// Returns the grant that has the order's `id`, and whether the order changed anything.
    pub async fn grant(&self, order: &GrantOrder) -> Result<(Grant, bool), Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(&order.domain).await?;
        let given = GivenEntries::new(as_bytes(&order.entries), settings, records);
        let purchase = self
            .purchase(
                &order.domain,
                settings,
                &order.entries,
                &given,
                &order.limit,
                &order.id,
            )
            .await?;
        if order.hits == 0 && !order.revoke {
            return Err(purchase.invalid("hits", "it must be at least 1").into());
        }
        let (limit, now) = (&purchase.limit.check.limit, self.limiter.store.now());
        let until = purchase.reading.at + purchase.reading.reset;
        // A month can run on to a new billing day, so the period after it can end up to a month later.
        let margin = limit
            .calendar()
            .map_or(0, |calendar| calendar.longest_run_on());
        let next_end = if limit.alignment == Alignment::FirstCall {
            until + limit.window
        } else {
            limit.window_end(until)
        };
        let edit = |grants: &mut Vec<Grant>| {
            let Some(known) = grants.iter_mut().find(|known| known.id == order.id) else {
                if order.revoke {
                    return Err(purchase.invalid("id", "the client has no such grant"));
                }
                purchase.check_room("hits", order.hits, purchase.balance())?;
                grants.push(Grant {
                    id: order.id.clone(),
                    limit: order.limit.clone(),
                    scope: purchase.scope,
                    hits: order.hits,
                    until,
                    remembered_until: next_end + margin,
                    made: now,
                    revoked_hits: 0,
                });
                return Ok(());
            };
            let hits = known.hits + known.revoked_hits;
            if !purchase.names.contains(&known.limit)
                || known.scope != purchase.scope
                || (order.hits != 0 && order.hits != hits)
            {
                return Err(purchase.conflict());
            }
            if order.revoke {
                (known.hits, known.revoked_hits) = (0, hits);
            }
            Ok(())
        };
        let Changed { before, after } = records
            .edit_grants(settings, &purchase.client, now, edit)
            .await?;
        let own = |grants: &[Grant]| grants.iter().find(|grant| grant.id == order.id).cloned();
        let grant = own(&after.terms.grants).unwrap_or_default();
        let has_changed = before
            .as_ref()
            .and_then(|before| own(&before.terms.grants))
            .as_ref()
            != Some(&grant);
        if has_changed {
            let details = json!({"limit": order.limit, "order": order.id, "record_before": before.as_ref().map(stored_record), "record_after": stored_record(&after)});
            let kind = if order.revoke {
                "grant.revoke"
            } else {
                "grant.add"
            };
            self.add_event(
                &active.rules,
                order.domain.as_bytes(),
                kind,
                &purchase.descriptor,
                details,
            );
            self.note_terms(&order.domain, purchase.descriptor);
            self.write_events().await;
        }
        Ok((grant, has_changed))
    }

    /// Returns the balance, and whether the order is new.
    pub async fn credit(&self, order: &CreditOrder) -> Result<(i64, bool), Error> {
        let active = self.limiter.active()?;
        let (settings, records) = active.clients_of(&order.domain).await?;
        // The balance must include what another replica has just added.
        records.catch_up().await?;
        let given = GivenEntries::new(as_bytes(&order.entries), settings, records);
        let purchase = self
            .purchase(
                &order.domain,
                settings,
                &order.entries,
                &given,
                &order.limit,
                &order.id,
            )
            .await?;
        let Some(account) = &purchase.limit.account else {
            return Err(purchase
                .invalid(
                    "limit",
                    "only a quota, which is a fixed window with `ledger`, can have credit",
                )
                .into());
        };
        if account.limit.sync.is_some() {
            return Err(purchase
                .invalid(
                    "limit",
                    "it has `sync`, under which a balance could be overspent",
                )
                .into());
        }
        if order.amount == 0 || order.amount.unsigned_abs() > MAX_AMOUNT {
            return Err(purchase
                .invalid(
                    "amount",
                    format_args!("it must be from 1 to {MAX_AMOUNT}, or the negative of that"),
                )
                .into());
        }
        // The ledger knows what was spent even if the counter was lost, or is named by a secret value.
        self.limiter.ledgers.write().await?;
        let mut spent = purchase.reading.credit_spent as i64;
        if spent == 0
            && self.limiter.settings.keeps_ledgers
            && let Some(book) = self.limiter.ledgers.book(account.ledger).await?
        {
            spent = self
                .limiter
                .ledgers
                .row(&book, &account.name)
                .await?
                .map_or(0, |row| row.credit_spent);
        }
        let balance = || {
            records.credit(|| purchase.scope, purchase.names.iter().map(String::as_str)) as i64
                - spent
        };
        let before = balance();
        let client_id = records.id_of(settings, &purchase.client)?;
        let id = ClientId::of(
            &[b"top-up ", &client_id.0[..]].concat(),
            order.id.as_bytes(),
        );
        if order.amount > 0 && records.item(id).is_none() {
            purchase.check_room("amount", order.amount as u64, before)?;
        }
        let descriptor = &purchase.descriptor;
        let top_up = TopUp {
            entry_ids: descriptor
                .entries()
                .map(|entry| descriptor.id_of(settings, entry).0.into())
                .collect(),
            scope: purchase.scope,
            limit: order.limit.clone(),
            asked: order.amount,
            amount: order.amount.max(-before.max(0)),
        };
        match records.top_up(id, top_up).await? {
            Some(known)
                if known.scope == purchase.scope
                    && known.asked == order.amount
                    && purchase.names.contains(&known.limit) =>
            {
                Ok((balance(), false))
            }
            Some(_) => Err(purchase.conflict().into()),
            None => {
                let details = json!({"limit": order.limit, "order": order.id, "before": {"balance": before}, "after": {"balance": balance()}});
                self.add_event(
                    &active.rules,
                    order.domain.as_bytes(),
                    "credit.change",
                    descriptor,
                    details,
                );
                self.write_events().await;
                Ok((balance(), true))
            }
        }
    }

    async fn purchase<'a>(
        &self,
        domain: &'a str,
        settings: &'a ClientSettings,
        entries: &[(String, String)],
        given: &'a GivenEntries<'_>,
        name: &str,
        id: &str,
    ) -> Result<Purchase<'a>, Error> {
        let Some((key, value)) = entries
            .iter()
            .rfind(|(key, _)| settings.is_client_key(key.as_bytes()))
        else {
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
        if id.is_empty() || id.len() > MAX_ID_BYTES {
            return Err(invalid(
                "id",
                &format!(
                    "give one of 1 to {MAX_ID_BYTES} bytes, such as the number of the order's line"
                ),
            ));
        }
        let descriptor = given.descriptor();
        let call = Call {
            api: Api::Direct,
            domain: domain.as_bytes(),
            descriptors: smallvec![descriptor.clone()],
        };
        let plan = self.limiter.plan(&call, Purpose::Usage)?;
        let Some(limit) = plan
            .limits
            .iter()
            .find(|limit| limit.name.as_deref() == Some(name))
        else {
            let names = plan.limits.iter().filter_map(|limit| limit.name.as_deref());
            return Err(invalid(
                "limit",
                &unknown("limit on these entries", name, names),
            ));
        };
        if limit.check.limit.algorithm != Algorithm::FixedWindow {
            return Err(invalid(
                "limit",
                "only a fixed window has a period to enlarge",
            ));
        }
        let rule = plan.descriptors[0].rule.map(|id| plan.active.rule(id));
        if rule.is_some_and(|rule| rule.shares_on_path) {
            return Err(invalid(
                "limit",
                "its counter is shared by `share_threshold`",
            ));
        }
        let of_rule = rule
            .into_iter()
            .flat_map(|rule| rule.limits())
            .filter(|limit| limit.name.as_deref() == Some(name));
        Ok(Purchase {
            reading: self
                .limiter
                .store
                .apply(&[&limit.check], FailurePolicy::Error, None)
                .await?[0],
            scope: scope_of(
                descriptor
                    .entries()
                    .map(|entry| descriptor.id_of(settings, entry)),
            ),
            names: of_rule
                .take(1)
                .flat_map(|limit| limit.names())
                .map(str::to_owned)
                .collect(),
            limit: limit.clone(),
            settings,
            client,
            descriptor,
        })
    }
}
