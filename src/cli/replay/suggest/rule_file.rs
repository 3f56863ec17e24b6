//! Writes the suggested limits as a rule file.

use std::collections::{BTreeMap, BTreeSet};

use super::Shape;
use super::peaks::{Suggestion, UNITS};
use crate::rules::{Domain, Gate, GateSource, RuleSet};

/// Deeper rules than this are taken for a mistake in the log.
const MAX_KEYS: usize = 16;

pub fn can_match(keys: &[String]) -> bool {
    (1..=MAX_KEYS).contains(&keys.len()) && !keys.contains(&String::new())
}

/// There is one YAML document for each domain. `given` has the settings to carry over.
pub fn text(suggestions: &BTreeMap<&Shape, Suggestion>, given: &RuleSet) -> String {
    let domains: BTreeSet<_> = suggestions.keys().map(|shape| &shape.domain).collect();
    let document = |name: &String| {
        let mut lines = vec![format!("domain: {}", scalar(name))];
        lines.extend(
            given
                .domain(name.as_bytes())
                .map(settings)
                .unwrap_or_default(),
        );
        // The shapes are in order, so a rule comes just before those below it.
        let mut above: &[String] = &[];
        for (shape, suggestion) in suggestions
            .iter()
            .filter(|(shape, _)| shape.domain == *name)
        {
            let shared = above
                .iter()
                .zip(&shape.keys)
                .take_while(|(one, other)| one == other)
                .count();
            for (level, key) in shape.keys.iter().enumerate().skip(shared) {
                let indent = "    ".repeat(level);
                if level >= above.len() || level > shared {
                    lines.push(format!("{indent}descriptors:"));
                }
                lines.push(format!("{indent}  - key: {}", scalar(key)));
            }
            let indent = "    ".repeat(shape.keys.len());
            lines.extend(
                limits(suggestion)
                    .into_iter()
                    .map(|line| format!("{indent}{line}")),
            );
            above = &shape.keys;
        }
        lines.join("\n") + "\n"
    };
    domains
        .into_iter()
        .map(document)
        .collect::<Vec<_>>()
        .join("---\n")
}

fn limits(suggestion: &Suggestion) -> Vec<String> {
    let mut lines = vec![
        format!("# {}", suggestion.in_words()),
        "shadow_mode: true".into(),
        "rate_limits:".into(),
    ];
    for (unit, size) in UNITS.iter().zip(suggestion.limits) {
        lines.extend(
            size.map(|size| format!("  - {{requests_per_unit: {size}, unit: {}}}", unit.name())),
        );
    }
    lines
}

fn settings(domain: &Domain) -> Vec<String> {
    let mut lines = Vec::new();
    if !domain.clients.secret_keys.is_empty() {
        let keys: Vec<_> = domain
            .clients
            .secret_keys
            .iter()
            .map(|key| scalar(key))
            .collect();
        lines.push(format!("secret_keys: [{}]", keys.join(", ")));
    }
    if domain.gate != Gate::default() {
        lines.extend([
            "gate:".into(),
            format!("  ipv6_prefix: {}", domain.gate.ipv6_prefix),
            "  descriptors:".into(),
        ]);
        for descriptor in &domain.gate.descriptors {
            let entries: Vec<_> = descriptor
                .iter()
                .map(|entry| gate_entry(&entry.choices))
                .collect();
            lines.push(format!("    - [{}]", entries.join(", ")));
        }
    }
    lines
}

fn gate_entry(choices: &[(Box<str>, GateSource)]) -> String {
    let (key, source) = &choices[0];
    let from = match source {
        GateSource::ClientIp => "client_ip".into(),
        GateSource::Path => "path".into(),
        GateSource::Method => "method".into(),
        GateSource::Host => "host".into(),
        GateSource::Header(name) => format!("header:{name}"),
        GateSource::Query(name) => format!("query:{name}"),
    };
    let otherwise = if choices.len() > 1 {
        format!(", otherwise: {}", gate_entry(&choices[1..]))
    } else {
        String::new()
    };
    format!(
        "{{key: {}, from: {}{otherwise}}}",
        scalar(key),
        scalar(&from)
    )
}

/// A text as YAML. It is quoted unless it is a plain word.
fn scalar(text: &str) -> String {
    let is_word = text.starts_with(|letter: char| letter.is_ascii_lowercase())
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter))
        && text != "null";
    if is_word {
        text.into()
    } else {
        serde_json::Value::from(text).to_string()
    }
}
