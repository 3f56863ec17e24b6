//! Timed calls as JSON lines: the body of `/v1/check`, plus `time`.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use serde_json::Value;

use super::{LoggedDescriptor, Record, json};
use crate::cli::replay::fields::NamedFields;
use crate::cli::simulation;
use crate::limiter::Cost;
use crate::rules::parse_descriptor;
use crate::server::limit_override;
use crate::time::{Micros, SECOND};
use crate::wire::headgate::v1 as wire;

/// Other fields are ignored, since a log usually records more than a call.
pub fn parse(line: &Value, fields: &NamedFields) -> anyhow::Result<Record> {
    let time = match &fields.time {
        Some(name) => json::time(line, name)?,
        None => own_time(line)?,
    };
    let domain = match &line["domain"] {
        Value::Null => None,
        Value::String(name) => Some(name.clone()),
        _ => bail!("`domain` must be text"),
    };
    let cost = match &fields.cost {
        Some(name) => json::named_cost(line, name)?,
        None => json::cost(line, "cost")?.unwrap_or(1),
    };
    let descriptors = line["descriptors"]
        .as_array()
        .context("`descriptors` must be a list")?
        .iter()
        .map(|given| descriptor(given, cost))
        .collect::<Result<_, _>>()?;
    Ok(Record {
        time,
        cost,
        domain,
        request: None,
        descriptors,
        missing_fields: BTreeSet::new(),
        is_json: true,
    })
}

fn own_time(line: &Value) -> anyhow::Result<Micros> {
    let time = line
        .get("time")
        .context("missing field `time`: name the time with --field time=FIELD")?;
    match (time.as_str(), time.as_f64()) {
        (Some(text), _) => simulation::parse_instant(text),
        (_, Some(seconds)) => simulation::instant((seconds * SECOND as f64).round() as i128),
        _ => bail!("`time` must be text such as 2025-03-01T12:00:00Z, or Unix seconds"),
    }
}

fn descriptor(given: &Value, call_cost: u32) -> anyhow::Result<LoggedDescriptor> {
    let cost = Cost::Hits(json::cost(given, "cost")?.unwrap_or(call_cost).into());
    let mut object = match given {
        Value::Object(object) => object.clone(),
        Value::String(text) => {
            return Ok(LoggedDescriptor {
                entries: parse_descriptor(text)?,
                cost,
                limit: None,
            });
        }
        _ => bail!("a descriptor must be text such as \"user=ada\", or an object with `entries`"),
    };
    // The API would refuse a cost in quotes.
    object.remove("cost");
    let given: wire::Descriptor = serde_json::from_value(object.into())?;
    let entries = given.entries.into_iter();
    Ok(LoggedDescriptor {
        entries: entries.map(|entry| (entry.key, entry.value)).collect(),
        cost,
        limit: given.limit.as_ref().map(limit_override).transpose()?,
    })
}
