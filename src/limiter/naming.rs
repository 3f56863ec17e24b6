//! Names the counters of a descriptor.

use std::borrow::Cow;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Descriptor;
use crate::ledger::RowName;
use crate::rules::address::ClientNetwork;
use crate::rules::{ClientId, ClientSettings, Rule, RuleSet, Selector, fold};
use crate::store::{CountedValue, Subject};

/// A longer key is not worth its memory in Valkey, so its counter gets one of Headgate's own keys.
const MAX_ENVOY_KEY: usize = 1024;

/// In a ledger, a longer value is replaced by its ID. So is any value once the row's name is `MAX_ROW_NAME` long.
const MAX_ROW_VALUE: usize = 512;
const MAX_ROW_NAME: usize = 1024;

/// The domain and the entries that a descriptor is counted under.
pub struct CountedEntries<'a, 'call> {
    domain: &'a [u8],
    descriptor: &'a Descriptor<'call>,
    /// The rule at each level. It is empty unless one of them has `share_threshold`, `fold` or `ipv6_prefix`.
    ancestry: SmallVec<[&'a Rule; 4]>,
}

impl<'a, 'call> CountedEntries<'a, 'call> {
    pub fn new(
        rules: &'a RuleSet,
        rule: Option<&'a Rule>,
        domain: &'a [u8],
        descriptor: &'a Descriptor<'call>,
    ) -> Self {
        let ancestry = match rule {
            Some(rule) if rule.shares_on_path || rule.respells_on_path => rules.ancestry(rule),
            _ => SmallVec::new(),
        };
        Self {
            domain,
            descriptor,
            ancestry,
        }
    }

    pub fn subject(&self) -> Subject {
        match self
            .descriptor
            .masked_identity
            .and_then(|masked_identity| masked_identity.subject)
        {
            Some(subject) => subject,
            None => Subject::new(self.domain, self.entries()),
        }
    }

    /// The name of the descriptor's row in a ledger.
    pub fn row_name(&self, settings: &ClientSettings) -> RowName {
        let mut length = 0;
        RowName::new(self.entries().zip(self.descriptor.entries()).map(
            |((key, counted), given)| {
                let is_hidden = |value: &[u8]| {
                    settings.is_secret_key(key)
                        || value.len() > MAX_ROW_VALUE
                        || length > MAX_ROW_NAME
                };
                let as_id = |id: ClientId| (Cow::Owned(id.to_string().into_bytes()), true);
                let (value, is_id) = match counted {
                    CountedValue::Shared(pattern) => (
                        Cow::Borrowed(&pattern[..pattern.len().min(MAX_ROW_VALUE)]),
                        false,
                    ),
                    CountedValue::Network(network) => {
                        (network.to_string().into_bytes().into(), false)
                    }
                    CountedValue::Rewritten(_)
                        if self.descriptor.masked_identity.is_some()
                            && settings.is_secret_key(key) =>
                    {
                        as_id(self.descriptor.id_of(settings, given))
                    }
                    CountedValue::Rewritten(text) if is_hidden(&text) => {
                        as_id(ClientId::of(key, &text))
                    }
                    CountedValue::Rewritten(text) => (text.into(), false),
                    CountedValue::Own(value) if is_hidden(value) => {
                        as_id(self.descriptor.id_of(settings, given))
                    }
                    CountedValue::Own(value) => (value.into(), false),
                };
                let key = &key[..key.len().min(MAX_ROW_VALUE)];
                length += key.len() + value.len() + 2 * size_of::<u16>();
                (key, value, is_id)
            },
        ))
    }

    /// The reference's key without its prefix and window, if it has one for these entries.
    pub fn envoy_key(&self) -> Option<Bytes> {
        let mut parts = SmallVec::<[&[u8]; 8]>::from_slice(&[self.domain]);
        for (key, value) in self.entries() {
            match value {
                CountedValue::Own(value) | CountedValue::Shared(value) => {
                    parts.extend([key, value])
                }
                CountedValue::Network(_) | CountedValue::Rewritten(_) => return None,
            }
        }
        let length = parts.iter().map(|part| part.len() + 1).sum();
        if length > MAX_ENVOY_KEY {
            return None;
        }
        let mut key = Vec::with_capacity(length);
        for part in parts {
            key.extend_from_slice(part);
            key.push(b'_');
        }
        Some(key.into())
    }

    /// A rule with `share_threshold` counts all of its values together, under its pattern.
    fn entries(&self) -> impl Iterator<Item = (&'a [u8], CountedValue<'a>)> {
        self.descriptor
            .entries()
            .enumerate()
            .map(|(level, (key, value))| match self.ancestry.get(level) {
                Some(rule) if rule.share_threshold => (key, shared_value(&rule.selector)),
                Some(Rule {
                    ipv6_prefix: Some(prefix),
                    ..
                }) if let Some(client) = ClientNetwork::parse(value, *prefix) => {
                    (key, CountedValue::Rewritten(client.to_string().into()))
                }
                Some(rule) if rule.fold => (key, CountedValue::Rewritten(fold(value).into())),
                _ => (key, CountedValue::Own(value)),
            })
    }
}

fn shared_value(selector: &Selector) -> CountedValue<'_> {
    match selector {
        Selector::Any => CountedValue::Shared(b""),
        Selector::Exact(text) | Selector::Wildcard(text) | Selector::Regex(text) => {
            CountedValue::Shared(text.as_bytes())
        }
        Selector::Cidr(network) => CountedValue::Network(*network),
    }
}
