//! What each of Envoy's rate limit actions adds to a descriptor.

use super::proto::{Node, field, is_named, is_true, text, unpack};

/// The actions whose value is written in the configuration, each with its default key.
const CONSTANTS: [(&str, &str); 4] = [
    ("generic_key", "generic_key"),
    ("header_value_match", "header_match"),
    ("query_parameter_value_match", "query_match"),
    ("remote_address_match", "remote_address_match"),
];
/// The actions whose key is their own name.
const SELF_NAMED: [&str; 3] = ["remote_address", "masked_remote_address", "source_cluster"];
/// The actions whose key is their `descriptor_key`, and whose value is known only at run time.
const KEYED: [&str; 4] = [
    "request_headers",
    "query_parameters",
    "metadata",
    "dynamic_metadata",
];

/// One entry that Envoy can send.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// It is `None` for an action that is not understood, which may add anything.
    pub key: Option<String>,
    /// It is `None` if it is known only at run time.
    pub value: Option<String>,
    /// The descriptor may be sent without it.
    pub is_optional: bool,
}

impl Entry {
    pub const UNKNOWN: Self = Self {
        key: None,
        value: None,
        is_optional: true,
    };

    /// `value` may be a format string, whose result is known only at run time.
    pub fn new(key: &str, value: Option<&str>) -> Self {
        let is_constant = |value: &&str| value.matches('%').count() < 2;
        Self {
            key: Some(key.into()),
            value: value.filter(is_constant).map(String::from),
            is_optional: false,
        }
    }
}

/// The action's entry, or else its name. `cluster` is the route's, if it has just one.
pub fn entry(action: Node<'_>, cluster: Option<&str>) -> Result<Entry, String> {
    let Some((name, settings)) = action.entries().first() else {
        return Err(action.text().into());
    };
    let key = text(settings, "descriptor_key");
    let keyed = |settings: Node<'_>| {
        let is_optional = is_true(settings, "skip_if_absent") || is_true(settings, "skip_if_error");
        Some(Entry {
            is_optional,
            ..Entry::new(text(settings, "descriptor_key")?, None)
        })
    };
    let entry = if let Some((_, default_key)) =
        CONSTANTS.iter().find(|(kind, _)| is_named(name, kind))
    {
        Some(Entry::new(
            key.unwrap_or(default_key),
            text(settings, "descriptor_value"),
        ))
    } else if let Some(key) = SELF_NAMED.iter().find(|kind| is_named(name, kind)) {
        Some(Entry::new(key, None))
    } else if is_named(name, "destination_cluster") {
        Some(Entry::new("destination_cluster", cluster))
    } else if KEYED.iter().any(|kind| is_named(name, kind)) {
        keyed(settings)
    } else if is_named(name, "extension") {
        match field(settings, "typed_config").and_then(unpack) {
            Some((kind, config)) if kind.contains(".rate_limit_descriptors.") => keyed(config),
            // A matcher's input goes under the extension's name, and is left out if it is empty.
            Some((kind, _)) if kind.ends_with("Input") => text(settings, "name").map(|key| Entry {
                is_optional: true,
                ..Entry::new(key, None)
            }),
            Some((kind, _)) => return Err(kind.rsplit('/').next().unwrap_or(kind).into()),
            None => None,
        }
    } else {
        None
    };
    entry.ok_or_else(|| name.text().into())
}
