//! Makes an event when a client's billed usage reaches a percentage of `log_at`.

use serde_json::{Value, json};

use super::pending::Sum;
use super::{Book, RowName};
use crate::events::{Event, Events, THRESHOLD};
use crate::rules::show_descriptor;
use crate::store::billing::{Entry, NO_NUMBER, Period, Placement, Total};
use crate::time::show_time;

/// Adds the events that are due after `entry` has brought its period to `total`. If there are any, it returns an entry
/// that notes that in the row.
pub fn announce(
    events: &Events,
    book: &Book,
    entry: &Entry,
    sum: &Sum,
    total: &Total,
) -> Option<Entry> {
    let period = &total.period;
    if period.size == NO_NUMBER {
        return None;
    }
    let is_reached = |percent: u32| {
        let threshold = (period.size * u64::from(percent)).div_ceil(100).max(1);
        period.billed() >= threshold || (sum.refused_at_size == Some(period.size) && percent <= 100)
    };
    let due = book
        .log_at
        .iter()
        .copied()
        .filter(|&percent| percent > period.announced.into() && is_reached(percent));
    let (name, _) = RowName::in_header(&entry.header);
    let mut highest = None;
    for percent in due {
        let Value::Object(details) = json!({
            "limit": book.name,
            "percent": percent,
            "used": period.billed(),
            "size": period.size,
            "period_start": show_time(period.start),
            "period_end": show_time(period.end),
        }) else {
            continue;
        };
        // Two replicas can see the same crossing, and both then give it this key.
        let what = [
            &book.storage_id()[..],
            &entry.id,
            &period.start.to_be_bytes(),
            &percent.to_be_bytes(),
        ]
        .concat();
        events.add(
            book.domain.as_str().into(),
            Event {
                key: blake3::hash(&what).to_hex()[..16].into(),
                client: show_descriptor(name.entries()),
                client_ids: name.ids().map(|id| id.to_string()).collect(),
                details,
                ..Event::new(THRESHOLD, sum.period.stamp)
            },
        );
        highest = Some(percent as u16);
    }
    let note = Period {
        start: period.start,
        end: period.end,
        announced: highest?,
        first_count: NO_NUMBER,
        ..Period::default()
    };
    Some(Entry {
        placement: Placement::OnlyTerms,
        period: note,
        ..entry.clone()
    })
}
