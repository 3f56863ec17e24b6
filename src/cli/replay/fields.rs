//! The flags that name the fields of a log, and make descriptors of them.

use anyhow::{Context, ensure};

use crate::rules::{GateSource, parse_descriptor};

/// What `--field` says that a field holds.
#[derive(Clone, PartialEq)]
pub enum Meaning {
    Time,
    Cost,
    Source(GateSource),
}

/// The key of each entry of a `--descriptor`, and where its value comes from.
pub type DescriptorPattern = Vec<(String, ValuePattern)>;

#[derive(Clone, PartialEq)]
pub enum ValuePattern {
    Constant(String),
    /// A field of a JSON line. If the line has none, and the name is that of a part of a request, it is that part.
    Field(String, Option<GateSource>),
}

#[derive(Default)]
pub struct NamedFields {
    pub time: Option<String>,
    pub cost: Option<String>,
    pub sources: Vec<(GateSource, String)>,
    pub descriptors: Vec<DescriptorPattern>,
}

impl NamedFields {
    /// The last of several fields with one meaning wins.
    pub fn new(fields: Vec<(Meaning, String)>, descriptors: Vec<DescriptorPattern>) -> Self {
        let mut named = Self::default();
        for (meaning, field) in fields {
            match meaning {
                Meaning::Time => named.time = Some(field),
                Meaning::Cost => named.cost = Some(field),
                Meaning::Source(source) => named.sources.push((source, field)),
            }
        }
        for descriptor in descriptors {
            // A repeat would charge each call twice.
            if !named.descriptors.contains(&descriptor) {
                named.descriptors.push(descriptor);
            }
        }
        named
    }

    pub fn is_empty(&self) -> bool {
        !self.names_fields() && self.descriptors.is_empty()
    }

    /// Whether `--field` was given.
    pub fn names_fields(&self) -> bool {
        self.time.is_some() || self.cost.is_some() || !self.sources.is_empty()
    }

    /// The parts of a request that the descriptors may be made of.
    pub fn descriptor_sources(&self) -> impl Iterator<Item = GateSource> {
        self.descriptors
            .iter()
            .flatten()
            .filter_map(|(_, value)| match value {
                ValuePattern::Field(_, source) => source.clone(),
                ValuePattern::Constant(_) => None,
            })
    }

    pub fn of_source(&self, source: &GateSource) -> Option<&str> {
        let (_, field) = self.sources.iter().rfind(|(named, _)| named == source)?;
        Some(field)
    }
}

/// Reads the value of `--field`.
pub fn field(text: &str) -> anyhow::Result<(Meaning, String)> {
    let (meaning, field) = text
        .split_once('=')
        .filter(|(_, field)| !field.is_empty())
        .context("expected SOURCE=FIELD, such as time=timestamp or header:x-tenant=tenant")?;
    let meaning = match meaning {
        "time" => Meaning::Time,
        "cost" => Meaning::Cost,
        _ => Meaning::Source(source(meaning).with_context(|| {
            format!(
                "expected time, cost, client_ip, path, method, host or header:NAME before the `=`; \
                 for a key of the rules, use --descriptor {text}"
            )
        })?),
    };
    Ok((meaning, field.to_owned()))
}

fn source(name: &str) -> Option<GateSource> {
    Some(match name {
        "client_ip" => GateSource::ClientIp,
        "path" => GateSource::Path,
        "method" => GateSource::Method,
        "host" => GateSource::Host,
        _ => GateSource::Header(name.strip_prefix("header:")?.parse().ok()?),
    })
}

/// Reads the value of `--descriptor`.
pub fn descriptor(text: &str) -> anyhow::Result<DescriptorPattern> {
    let entries = parse_descriptor(text)?;
    ensure!(
        entries
            .iter()
            .all(|(key, field)| !key.is_empty() && !field.is_empty()),
        "expected KEY=FIELD, such as tenant=tenant_id"
    );
    let pattern = |(key, value): (String, String)| match value.strip_prefix('=') {
        Some(constant) => (key, ValuePattern::Constant(constant.into())),
        None => {
            let source = source(&value);
            (key, ValuePattern::Field(value, source))
        }
    };
    Ok(entries.into_iter().map(pattern).collect())
}

/// The source in words, to follow "from" or "lacks".
pub fn describe(source: &GateSource) -> String {
    match source {
        GateSource::ClientIp => "the client's address".into(),
        GateSource::Path => "the path".into(),
        GateSource::Method => "the method".into(),
        GateSource::Host => "the host".into(),
        GateSource::Header(name) => format!("the header {name}"),
        GateSource::Query(name) => format!("the query parameter {}", name.escape_debug()),
    }
}

/// How to give a replay a source that its log lacks.
pub fn how_to_supply(source: &GateSource) -> String {
    let meaning = match source {
        GateSource::ClientIp => "client_ip",
        GateSource::Path => "path",
        GateSource::Method => "method",
        GateSource::Host => "host",
        GateSource::Header(name) => &format!("header:{name}"),
        GateSource::Query(_) => return "Have the proxy log each path with its query.".into(),
    };
    format!(
        "Have the proxy log it. If a JSON log has it under another name, give --field {meaning}=FIELD."
    )
}
