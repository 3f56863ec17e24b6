//! Turns a `Client` message into a change, and a record into a `Client` message.

use std::collections::BTreeMap;

use crate::clients::{Change, ClientRef, Error, Grant, OwnSize, Record, Restored, end_of};
use crate::rules::{ClientId, ClientSettings, Size};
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
    let size = |field: &str, hits, is_unlimited| match (hits, is_unlimited) {
        (Some(hits), false) => Ok(Size::Hits(hits)),
        (None, true) => Ok(Size::Unlimited),
        _ => Err(client.invalid(settings, field, "give either `size` or `unlimited: true`")),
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
                size(&field, later.size, later.unlimited)?,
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
                size(&field, lasting.size, lasting.unlimited)?,
                None,
            ));
        }
        sizes.push(OwnSize::new(
            limit,
            size(&field, own.size, own.unlimited)?,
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
            hits: grant.hits,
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
        plan: terms.plan.clone(),
        sizes: shown_sizes(&terms.sizes),
        blocked: terms.blocked.then_some(true),
        blocked_until: terms.blocked_until.map(show_time),
        billing_day: terms.billing_day,
        note: terms.note.clone(),
        clear: Vec::new(),
        replace: false,
        grants: terms.grants.iter().map(shown_grant).collect(),
        billing_day_changed: terms.billing_day_changed.map(show_time),
    }
}

fn shown_sizes(sizes: &[OwnSize]) -> BTreeMap<String, wire::ClientSize> {
    let mut sizes: Vec<_> = sizes.iter().collect();
    sizes.sort_by_key(|size| end_of(size.until));
    let mut shown = BTreeMap::<_, wire::ClientSize>::new();
    for own in sizes {
        let (size, unlimited, until) = (own.hits, own.hits.is_none(), own.until.map(show_time));
        match (shown.get_mut(&own.limit), until) {
            (Some(first), Some(until)) => first.then.push(wire::EndingSize {
                size,
                unlimited,
                until,
            }),
            (Some(first), None) => first.afterwards = Some(wire::LastingSize { size, unlimited }),
            (None, until) => {
                shown.insert(
                    own.limit.clone(),
                    wire::ClientSize {
                        size,
                        unlimited,
                        until,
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
        hits: grant.hits,
        until: show_time(grant.until),
        remembered_until: show_time(grant.remembered_until),
        scope: format!("{:016x}", grant.scope),
    }
}
