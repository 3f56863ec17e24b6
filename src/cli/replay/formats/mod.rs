//! Turns one line of a log into a record. Each line is recognised alone, so formats may be mixed.

mod alb;
mod call;
mod common;
mod envoy;
mod haproxy;
mod json;
mod proxy_json;
mod text;
mod wrappers;

#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;

use anyhow::{anyhow, ensure};
use http::HeaderName;
use ipnet::IpNet;
use serde_json::Value;

use super::fields::{NamedFields, ValuePattern};
use super::request::Request;
use crate::limiter::{Cost, Override};
use crate::rules::GateSource;
use crate::time::Micros;

/// A shipper may wrap what Docker has wrapped.
const MAX_WRAPPERS: usize = 2;

/// A proxy logs these too, but asks no limit about them.
const NOT_HTTP: &str = "a TCP connection or a broken request, which no limit is asked about";

/// What one line says.
pub struct Record {
    pub time: Micros,
    /// The cost of each descriptor that the gate makes.
    pub cost: u32,
    pub domain: Option<String>,
    /// An access log's line has a request, which the gate turns into descriptors.
    pub request: Option<Request>,
    /// The descriptors that the line spells out, and those of `--descriptor`.
    pub descriptors: Vec<LoggedDescriptor>,
    /// The fields that `--descriptor` needs and the line lacks.
    pub missing_fields: BTreeSet<String>,
    pub is_json: bool,
}

pub struct LoggedDescriptor {
    pub entries: Vec<(String, String)>,
    pub cost: Cost,
    pub limit: Option<Override>,
}

impl Record {
    fn of_text(time: Micros, request: Request) -> anyhow::Result<Self> {
        ensure!(request.method.is_some(), NOT_HTTP);
        Ok(Self::of_request(time, request))
    }

    fn of_request(time: Micros, request: Request) -> Self {
        Self {
            time,
            cost: 1,
            domain: None,
            request: Some(request),
            descriptors: Vec::new(),
            missing_fields: BTreeSet::new(),
            is_json: false,
        }
    }
}

#[derive(Default)]
pub struct Parser {
    pub fields: NamedFields,
    /// The headers that the rules read. A JSON line may have any number of others.
    pub headers: Vec<HeaderName>,
    pub trusted_proxies: Vec<IpNet>,
}

impl Parser {
    pub fn parse(&self, line: &[u8]) -> anyhow::Result<Record> {
        self.parse_within(line, MAX_WRAPPERS)
    }

    /// Parses a line that may lie within so many JSON objects of log shippers.
    fn parse_within(&self, line: &[u8], wrappers: usize) -> anyhow::Result<Record> {
        let line = wrappers::without_prefixes(line);
        let mut record = match line {
            [b'{', ..] => return self.json(line, wrappers),
            [b'[', rest @ ..] if starts_with_date(rest) => envoy::parse(line),
            _ if alb::recognises(line) => alb::parse(line),
            _ if haproxy::recognises(line) => haproxy::parse(line),
            _ => common::parse(line),
        }?;
        self.add_descriptors(&mut record, &Value::Null);
        Ok(record)
    }

    fn json(&self, line: &[u8], wrappers: usize) -> anyhow::Result<Record> {
        let line: Value = serde_json::from_slice(line).map_err(|error| {
            anyhow!(
                error
                    .to_string()
                    .replace(" at line 1 column ", " at column ")
            )
        })?;
        let is_call = line.get("descriptors").is_some();
        if wrappers > 0
            && !is_call
            && !proxy_json::is_known(&line)
            && let Some(inner) = wrappers::inner_line(&line)
        {
            let record = self.parse_within(inner, wrappers - 1);
            // With named fields, it may be an application's own line that has a `message`.
            if record.is_ok() || self.fields.is_empty() {
                return record;
            }
        }
        let mut record = if is_call {
            call::parse(&line, &self.fields)?
        } else {
            proxy_json::parse(&line, &self.fields, &self.headers)?
        };
        record.is_json = true;
        self.add_descriptors(&mut record, &line);
        Ok(record)
    }

    /// Adds those of `--descriptor`, from a JSON line's fields or from the request.
    fn add_descriptors(&self, record: &mut Record, fields: &Value) {
        let of_request = |source: &Option<GateSource>| {
            let value = record
                .request
                .as_ref()?
                .for_gate(&self.trusted_proxies)
                .value(source.as_ref()?)?;
            Some(String::from_utf8_lossy(&value).into_owned())
        };
        let entry = |(key, value): &(String, ValuePattern)| match value {
            ValuePattern::Constant(value) => Ok((key.clone(), value.clone())),
            ValuePattern::Field(name, source) => {
                let value = json::text(fields, name).or_else(|| of_request(source));
                Ok((key.clone(), value.ok_or_else(|| name.clone())?))
            }
        };
        for wanted in &self.fields.descriptors {
            match wanted.iter().map(entry).collect() {
                Ok(entries) => record.descriptors.push(LoggedDescriptor {
                    entries,
                    cost: Cost::Hits(record.cost.into()),
                    limit: None,
                }),
                Err(field) => {
                    record.missing_fields.insert(field);
                }
            }
        }
    }
}

/// Whether the text starts as `2025-03-01` does.
fn starts_with_date(text: &[u8]) -> bool {
    let shape = |byte: &u8| if byte.is_ascii_digit() { b'0' } else { *byte };
    text.iter().take(10).map(shape).eq(*b"0000-00-00")
}
