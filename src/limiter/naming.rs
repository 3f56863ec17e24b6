//! Names the counters of a descriptor.

use std::borrow::Cow;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::Descriptor;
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
            .stand_in
            .and_then(|stand_in| stand_in.subject)
        {
            Some(subject) => subject,
            None => Subject::new(self.domain, self.entries()),
        }
    }

    /// The name of the descriptor's row in a ledger. It is stored, as each key and value after its length in 2 bytes.
    pub fn row_name(&self, settings: &ClientSettings) -> Bytes {
        let mut name = SmallVec::<[u8; 128]>::new();
        for ((key, counted), given) in self.entries().zip(self.descriptor.entries()) {
            let id = || {
                Cow::Owned(
                    self.descriptor
                        .id_of(settings, given)
                        .to_string()
                        .into_bytes(),
                )
            };
            let value: Cow<[u8]> = match counted {
                CountedValue::Shared(pattern) => pattern.into(),
                CountedValue::Network(network) => network.to_string().into_bytes().into(),
                CountedValue::Rewritten(text)
                    if settings.is_secret_key(key) || text.len() > MAX_ROW_VALUE =>
                {
                    ClientId::of(key, &text).to_string().into_bytes().into()
                }
                CountedValue::Rewritten(text) => text.into(),
                CountedValue::Own(value)
                    if settings.is_secret_key(key)
                        || value.len() > MAX_ROW_VALUE
                        || name.len() > MAX_ROW_NAME =>
                {
                    id()
                }
                CountedValue::Own(value) => value.into(),
            };
            for part in [key, &value] {
                let part = &part[..part.len().min(MAX_ROW_VALUE)];
                name.extend_from_slice(&(part.len() as u16).to_le_bytes());
                name.extend_from_slice(part);
            }
        }
        Bytes::copy_from_slice(&name)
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

/// The entries of a name that [`CountedEntries::row_name`] made.
pub fn entries_of_row(mut name: &[u8]) -> Vec<(&[u8], &[u8])> {
    let mut next = || {
        let length = name.try_get_u16_le().ok()?;
        name.split_off(..usize::from(length))
    };
    std::iter::from_fn(|| Some((next()?, next()?))).collect()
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
