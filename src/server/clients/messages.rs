//! Turns a `Client` message into a change, and a record into a `Client` message.

use std::collections::BTreeMap;

use crate::algorithm::MAX_AMOUNT;
use crate::clients::{Change, ClientRef, Error, Grant, OwnSize, Record, Restored, Terms, end_of};
use crate::rules::{Allowance, ClientId, ClientSettings, Size};
use crate::time::{parse_time, show_time};
use crate::wire::headgate::v1 as wire;

/// `id` is empty if it was not given.
pub fn client_ref(
    key: String,
    value: Option<String>,
    id: &str,
    settings: &ClientSettings,
) -> Result<ClientRef, Error> {
    let client = ClientRef {
        key,
        value,
        id: ClientId::parse(id.as_bytes()),
    };
    if client.id.is_none() && !id.is_empty() {
        return Err(client.invalid(settings, "id", "expected 32 hexadecimal digits"));
    }
    Ok(client)
}

pub fn change_of(given: wire::Client, settings: &ClientSettings) -> Result<Change, Error> {
    let client = client_ref(given.key, given.value, &given.id, settings)?;
    let time = |field: &str, text: &str| {
        parse_time(text).ok_or_else(|| {
            client.invalid(
                settings,
                field,
                "expected a time such as 2030-01-31T12:00:00Z",
            )
        })
    };
    let optional_time =
        |field: &str, text: Option<String>| text.map(|text| time(field, &text)).transpose();
    let size = |field: &str, [size, overage]: [(Option<u64>, bool); 2]| {
        let read = |given| match given {
            (Some(hits), false) => Ok(Some(Size::Hits(hits))),
            (None, is_unlimited) => Ok(is_unlimited.then_some(Size::Unlimited)),
            (Some(_), true) => Err(client.invalid(
                settings,
                field,
                "give either a number or unlimited, not both",
            )),
        };
        // A larger overage would be stored as an unlimited one.
        let overage = (overage.0.map(|hits| hits.min(MAX_AMOUNT + 1)), overage.1);
        match (read(size)?, read(overage)?) {
            (None, None) => Err(client.invalid(
                settings,
                field,
                "give either `size` or `unlimited: true`, or an overage",
            )),
            (size, overage) => Ok(Allowance { size, overage }),
        }
    };

    let mut sizes = Vec::new();
    for (limit, own) in given.sizes {
        let field = format!("sizes.{limit}");
        let until = optional_time(&format!("{field}.until"), own.until)?;
        for later in own.then {
            let field = format!("{field}.then");
            let end = time(&format!("{field}.until"), &later.until)?;
            if until.is_none_or(|until| end <= until) {
                return Err(client.invalid(
                    settings,
                    &field,
                    "it needs an earlier `until` above it",
                ));
            }
            sizes.push(OwnSize::new(
                limit.clone(),
                size(
                    &field,
                    [
                        (later.size, later.unlimited),
                        (later.overage, later.unlimited_overage),
                    ],
                )?,
                Some(end),
            ));
        }
        if let Some(lasting) = own.afterwards {
            let field = format!("{field}.afterwards");
            if until.is_none() {
                return Err(client.invalid(settings, &field, "it needs `until`"));
            }
            sizes.push(OwnSize::new(
                limit.clone(),
                size(
                    &field,
                    [
                        (lasting.size, lasting.unlimited),
                        (lasting.overage, lasting.unlimited_overage),
                    ],
                )?,
                None,
            ));
        }
        sizes.push(OwnSize::new(
            limit,
            size(
                &field,
                [
                    (own.size, own.unlimited),
                    (own.overage, own.unlimited_overage),
                ],
            )?,
            until,
        ));
    }

    let grant = |grant: wire::Grant| {
        let scope = u64::from_str_radix(&grant.scope, 16);
        Ok(Grant {
            scope: scope.map_err(|_| {
                client.invalid(
                    settings,
                    "grants.scope",
                    "expected the one that an export gave",
                )
            })?,
            until: time("grants.until", &grant.until)?,
            remembered_until: time("grants.remembered_until", &grant.remembered_until)?,
            id: grant.id,
            limit: grant.limit,
            hits: if grant.revoked {
                0
            } else {
                grant.hits.min(MAX_AMOUNT)
            },
            revoked_hits: if grant.revoked {
                grant.hits.min(MAX_AMOUNT)
            } else {
                0
            },
            made: 0,
        })
    };
    let restored = Restored {
        grants: given
            .grants
            .into_iter()
            .map(grant)
            .collect::<Result<_, Error>>()?,
        billing_day_changed: optional_time("billing_day_changed", given.billing_day_changed)?,
    };
    Ok(Change {
        plan: given.plan,
        sizes,
        blocked: given.blocked,
        blocked_until: optional_time("blocked_until", given.blocked_until)?,
        billing_day: given.billing_day,
        period_start: optional_time("period_start", given.period_start)?,
        note: given.note,
        clear: given.clear,
        restores: given.replace.then_some(restored),
        client,
    })
}

pub fn shown_record(Record { id, name, terms }: Record) -> wire::Client {
    wire::Client {
        key: name.key,
        value: name.value,
        id: id.to_string(),
        ..shown_terms(&terms)
    }
}

/// A record's fields, without the client that it is of.
pub fn shown_terms(terms: &Terms) -> wire::Client {
    wire::Client {
        plan: terms.plan.clone(),
        sizes: shown_sizes(&terms.sizes),
        blocked: terms.blocked.then_some(true),
        blocked_until: terms.blocked_until.map(show_time),
        billing_day: terms.billing_day,
        period_start: terms.period_start.map(show_time),
        note: terms.note.clone(),
        grants: terms.grants.iter().map(shown_grant).collect(),
        billing_day_changed: terms.billing_day_changed.map(show_time),
        ..wire::Client::default()
    }
}

fn shown_sizes(sizes: &[OwnSize]) -> BTreeMap<String, wire::ClientSize> {
    let mut sizes: Vec<_> = sizes.iter().collect();
    sizes.sort_by_key(|size| end_of(size.until));
    let mut shown = BTreeMap::<_, wire::ClientSize>::new();
    for own in sizes {
        let Allowance { size, overage } = own.allowance();
        let hits = |size| match size {
            Some(Size::Hits(hits)) => Some(hits),
            _ => None,
        };
        let (unlimited, unlimited_overage) = (
            size == Some(Size::Unlimited),
            overage == Some(Size::Unlimited),
        );
        let (size, overage, until) = (hits(size), hits(overage), own.until.map(show_time));
        match (shown.get_mut(&own.limit), until) {
            (Some(first), Some(until)) => first.then.push(wire::EndingSize {
                size,
                unlimited,
                until,
                overage,
                unlimited_overage,
            }),
            (Some(first), None) => {
                first.afterwards = Some(wire::LastingSize {
                    size,
                    unlimited,
                    overage,
                    unlimited_overage,
                })
            }
            (None, until) => {
                shown.insert(
                    own.limit.clone(),
                    wire::ClientSize {
                        size,
                        unlimited,
                        until,
                        overage,
                        unlimited_overage,
                        ..Default::default()
                    },
                );
            }
        }
    }
    shown
}

pub fn shown_grant(grant: &Grant) -> wire::Grant {
    wire::Grant {
        id: grant.id.clone(),
        limit: grant.limit.clone(),
        hits: grant.hits + grant.revoked_hits,
        revoked: grant.revoked_hits > 0,
        until: show_time(grant.until),
        remembered_until: show_time(grant.remembered_until),
        scope: format!("{:016x}", grant.scope),
    }
}
