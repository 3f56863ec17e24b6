//! Notices when a log does not give the gate what live requests would, even if its calls match rules.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::fields::{self, NamedFields};
use super::formats::Record;
use super::trial::{DEFAULT_KEY, Trial};
use super::unmatched::ADD_GATE;
use crate::rules::GateSource;

/// What the requests of a log had for one set of rules.
pub struct Coverage {
    records: u64,
    /// How many records lacked each field that `--descriptor` names.
    missing_fields: BTreeMap<String, u64>,
    requests: u64,
    sources: Vec<SourceUse>,
    /// How many requests were put down to an address that forwarded for another.
    forwarded: u64,
    /// The first such address, or the first private one if there is any.
    forwarder: Option<IpAddr>,
}

struct SourceUse {
    key: String,
    source: GateSource,
    /// The requests that had the source.
    requests: u64,
}

impl Coverage {
    pub fn new(trial: &Trial) -> Self {
        let mut sources: Vec<SourceUse> = Vec::new();
        for (key, source) in trial.sources() {
            if !trial.needs_gate && !sources.iter().any(|known| known.source == *source) {
                sources.push(SourceUse {
                    key: key.to_string(),
                    source: source.clone(),
                    requests: 0,
                });
            }
        }
        Self {
            records: 0,
            missing_fields: BTreeMap::new(),
            requests: 0,
            sources,
            forwarded: 0,
            forwarder: None,
        }
    }

    pub fn add(&mut self, record: &Record, trial: &Trial) {
        for field in &record.missing_fields {
            *self.missing_fields.entry(field.clone()).or_default() += 1;
        }
        self.records += 1;
        let Some(request) = &record.request else {
            return;
        };
        self.requests += 1;
        for used in &mut self.sources {
            used.requests += u64::from(request.has(&used.source));
        }
        if let Some(client) = request.client(&trial.trusted_proxies)
            && request.hops.last() != Some(&client)
        {
            self.forwarded += 1;
            let forwarder = self.forwarder.get_or_insert(client);
            if is_private(client) && !is_private(*forwarder) {
                *forwarder = client;
            }
        }
    }

    pub fn warnings(&self, trial: &Trial, named: &NamedFields) -> Vec<String> {
        let mut warnings = Vec::new();
        for (field, lacking) in &self.missing_fields {
            warnings.push(format!(
                "--descriptor needs the field `{field}`, which is missing in {lacking} of {} lines",
                self.records
            ));
        }
        if self.requests > 0 {
            warnings.extend(domain_warning(trial, named));
            // Rules without a `gate` section are given their descriptors by `--descriptor`.
            if !trial.lacks_gate() || named.descriptors.is_empty() {
                for used in &self.sources {
                    warnings.extend(used.warning(self.requests));
                }
            }
            warnings.extend(self.proxy_warning());
        }
        warnings
    }

    /// Any client can claim to forward for another, so a public address is suspected only when
    /// most requests do so.
    fn proxy_warning(&self) -> Option<String> {
        let proxy = self.forwarder?;
        let is_likely = is_private(proxy) || self.forwarded > self.requests / 2;
        let mut sources = self.sources.iter();
        let matters = sources.any(|used| used.source == GateSource::ClientIp);
        (is_likely && matters).then(|| {
            format!(
                "in {} of {} requests the client is an address that forwarded for another, such as \
                 {proxy}. If that is your proxy, add it to --trusted-proxies.",
                self.forwarded, self.requests
            )
        })
    }
}

impl SourceUse {
    fn warning(&self, all: u64) -> Option<String> {
        let lacking = all - self.requests;
        // A live request may lack a header or a parameter, but never one of these.
        let is_always_sent = matches!(self.source, GateSource::ClientIp | GateSource::Host);
        let extent = if lacking == all {
            "the log lacks".into()
        } else if lacking > 0 && is_always_sent {
            format!("is missing in {lacking} of {all} requests")
        } else {
            return None;
        };
        Some(format!(
            "the gate takes `{}` from {}, which {extent}. {}",
            self.key,
            fields::describe(&self.source),
            fields::how_to_supply(&self.source)
        ))
    }
}

fn domain_warning(trial: &Trial, named: &NamedFields) -> Option<String> {
    if trial.gate_domain().is_none() {
        let domain = trial.domain.as_deref().unwrap_or_default();
        return Some(format!(
            "there is no domain {domain:?}, so every request is allowed"
        ));
    }
    if !trial.lacks_gate() || !named.descriptors.is_empty() {
        return None;
    }
    let key = trial.top_keys().find(|key| *key != DEFAULT_KEY)?;
    Some(format!(
        "the domain has no `gate`, so only `{DEFAULT_KEY}` is tried, and never `{key}`. {ADD_GATE}"
    ))
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_loopback(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}
