//! `headgate.v1.Clients`, for gRPC and HTTP alike.

mod messages;

use serde_json::{Value, json};

pub use self::messages::{change_of, shown_terms};
use self::messages::{client_ref, shown_grant, shown_record};
use super::access::Permission;
use super::app::App;
use crate::clients::{ClientRef, WriteMode};
use crate::events::Event;
use crate::ledger::Gap;
use crate::limiter::{
    CreditOrder, Error, EventQuery, GrantOrder, LedgerLine, LedgerQuery, record_in,
};
use crate::rules::ClientSettings;
use crate::time::{parse_time, show_time};
use crate::wire::headgate::v1 as wire;
use crate::wire::json::json_to_struct;

pub async fn set(
    app: &App,
    permission: &Permission,
    request: wire::SetClientsRequest,
) -> Result<wire::SetClientsResponse, Error> {
    let active = app.limiter.active()?;
    let settings = active.settings_of(&request.domain)?;
    let changes: Vec<_> = request
        .clients
        .into_iter()
        .map(|client| change_of(client, settings))
        .collect::<Result<_, _>>()?;
    let mode = if request.validate_only {
        WriteMode::ValidateOnly
    } else {
        WriteMode::Write
    };
    let records = app
        .admin(permission)
        .set_clients(&request.domain, &changes, mode)
        .await?;
    permission.log_accepted(&request.domain);
    Ok(wire::SetClientsResponse {
        clients: records.into_iter().map(shown_record).collect(),
    })
}

pub async fn get(
    app: &App,
    permission: &Permission,
    request: wire::ClientRequest,
) -> Result<wire::GetClientResponse, Error> {
    let record = app
        .admin(permission)
        .client(&request.domain, &client_in(app, &request)?)
        .await?;
    Ok(wire::GetClientResponse {
        client: Some(shown_record(record)),
    })
}

pub async fn delete(
    app: &App,
    permission: &Permission,
    request: wire::ClientRequest,
) -> Result<wire::DeleteClientResponse, Error> {
    let deleted = app
        .admin(permission)
        .delete_client(&request.domain, &client_in(app, &request)?)
        .await?;
    permission.log_accepted(&request.domain);
    Ok(wire::DeleteClientResponse { deleted })
}

pub async fn erase(
    app: &App,
    permission: &Permission,
    request: wire::ClientRequest,
) -> Result<wire::EraseClientResponse, Error> {
    let id = app
        .admin(permission)
        .erase_client(&request.domain, &client_in(app, &request)?)
        .await?;
    permission.log_accepted(&request.domain);
    Ok(wire::EraseClientResponse { id: id.to_string() })
}

pub async fn list(
    app: &App,
    permission: &Permission,
    request: wire::ListClientsRequest,
) -> Result<wire::ListClientsResponse, Error> {
    let (records, next_page_token) = app
        .admin(permission)
        .list_clients(
            &request.domain,
            request.page_size as usize,
            &request.page_token,
        )
        .await?;
    Ok(wire::ListClientsResponse {
        clients: records.into_iter().map(shown_record).collect(),
        next_page_token,
    })
}

pub async fn grant(
    app: &App,
    permission: &Permission,
    request: wire::GrantRequest,
) -> Result<wire::GrantResponse, Error> {
    let order = GrantOrder {
        domain: request.domain,
        entries: pairs(request.entries),
        limit: request.limit,
        hits: request.hits,
        id: request.id,
        revoke: request.revoke,
    };
    let (grant, created) = app.admin(permission).grant(&order).await?;
    permission.log_accepted(&order.domain);
    Ok(wire::GrantResponse {
        grant: Some(shown_grant(&grant)),
        created,
    })
}

pub async fn credit(
    app: &App,
    permission: &Permission,
    request: wire::CreditRequest,
) -> Result<wire::CreditResponse, Error> {
    let order = CreditOrder {
        domain: request.domain,
        entries: pairs(request.entries),
        limit: request.limit,
        amount: request.amount,
        id: request.id,
    };
    let (balance, created) = app.admin(permission).credit(&order).await?;
    permission.log_accepted(&order.domain);
    Ok(wire::CreditResponse { balance, created })
}

pub async fn ledger(
    app: &App,
    permission: &Permission,
    request: wire::LedgerRequest,
) -> Result<wire::LedgerResponse, Error> {
    let time = |field: &str, text: &str| {
        let cause = || {
            Error::BadRequest(format!(
                "`{field}`: expected a time such as 2030-01-31T00:00:00Z"
            ))
        };
        (!text.is_empty())
            .then(|| parse_time(text).ok_or_else(cause))
            .transpose()
    };
    let query = LedgerQuery {
        ended_from: time("ended_from", &request.ended_from)?,
        ended_to: time("ended_to", &request.ended_to)?,
        domain: request.domain,
        limit: request.limit,
        periods_ago: request.periods_ago,
        min_percent: request.min_percent,
        entries: pairs(request.entries),
        top: request.top as usize,
        page_size: request.page_size as usize,
        page_token: request.page_token,
    };
    let listing = app.admin(permission).ledger(&query).await?;
    let entry = |(key, value): (&[u8], &[u8])| wire::Entry {
        key: String::from_utf8_lossy(key).into(),
        value: String::from_utf8_lossy(value).into(),
    };
    let row = |line: LedgerLine| wire::LedgerRow {
        entries: line.name.entries().map(entry).collect(),
        used: line.used,
        size: line.size,
        period_start: show_time(line.start),
        period_end: show_time(line.end),
        plan: line.plan,
        r#final: line.is_final,
        from_credit: line.from_credit,
        overage: line.overage,
        unlimited: line.is_unlimited,
    };
    let gap = |gap: &Gap| wire::LedgerGap {
        from: show_time(gap.from),
        to: show_time(gap.to),
        cause: gap.cause.name().into(),
    };
    Ok(wire::LedgerResponse {
        rows: listing.lines.into_iter().map(row).collect(),
        next_page_token: listing.next_page_token,
        incomplete: !listing.gaps.is_empty(),
        gaps: listing.gaps.iter().map(gap).collect(),
    })
}

pub async fn events(
    app: &App,
    permission: &Permission,
    request: wire::EventsRequest,
) -> Result<wire::EventsResponse, Error> {
    let active = app.limiter.active()?;
    let settings = active.settings_of(&request.domain)?;
    let has_client = !request.key.is_empty() || !request.value.is_empty();
    let client = has_client.then_some(ClientRef {
        key: request.key,
        value: Some(request.value),
        id: None,
    });
    let query = EventQuery {
        domain: request.domain,
        client,
        after: request.after,
        page_size: request.page_size as usize,
    };
    let (events, more) = app.admin(permission).events(&query).await?;
    let events = events
        .iter()
        .map(|(number, event)| shown_event(&query.domain, *number, event, settings));
    Ok(wire::EventsResponse {
        events: events.collect(),
        more,
    })
}

pub fn shown_event(
    domain: &str,
    number: u64,
    event: &Event,
    settings: &ClientSettings,
) -> wire::Event {
    let text = |name: &str| {
        event
            .details
            .get(name)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    };
    let amount = |name: &str| event.details.get(name).and_then(Value::as_u64);
    let state = |name: &str| {
        let record = record_in(event, &format!("record_{name}"), settings);
        let state = record
            .map(|record| {
                json!(wire::Client {
                    replace: true,
                    ..shown_record(record)
                })
            })
            .or_else(|| event.details.get(name).cloned());
        state?.as_object().cloned().map(json_to_struct)
    };
    wire::Event {
        id: event.id(number),
        time: show_time(event.time),
        r#type: event.kind.clone(),
        client: event.client.clone(),
        caller: event.caller.clone(),
        domain: domain.into(),
        before: state("before"),
        after: state("after"),
        limit: text("limit"),
        order: text("order"),
        percent: amount("percent").map(|percent| percent as u32),
        used: amount("used"),
        size: amount("size"),
        period_start: text("period_start"),
        period_end: text("period_end"),
    }
}

fn client_in(app: &App, request: &wire::ClientRequest) -> Result<ClientRef, Error> {
    Ok(client_ref(
        request.key.clone(),
        request.value.clone(),
        &request.id,
        app.limiter.active()?.settings_of(&request.domain)?,
    )?)
}

fn pairs(entries: Vec<wire::Entry>) -> Vec<(String, String)> {
    entries
        .into_iter()
        .map(|entry| (entry.key, entry.value))
        .collect()
}
