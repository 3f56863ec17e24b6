//! Reads domains and rules from the YAML tree into specs, which the overlay may change before
//! they are compiled.

use serde_json::{Map, Value};

use crate::policy::FailurePolicy;
use crate::rules::address::DEFAULT_IPV6_PREFIX;
use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::diagnosing::suggest;
use crate::rules::matching::networks;
use crate::rules::reading::fields::Section;
use crate::rules::reading::limit::{self, LimitSpec};
use crate::rules::reading::plans::{self, PlanSpecs};
use crate::rules::reading::pools::{self, PoolSpecs};
use crate::rules::reading::reader::{Counting, Fields};
use crate::rules::reading::scalar::ScalarValue;
use crate::rules::reading::yaml::{NodeContent, YamlNode};
use crate::rules::{Gate, GateEntry, GateSource, Selector};
use crate::time::Micros;

/// The deepest that rules may nest.
const MAX_DEPTH: usize = 32;

/// One YAML document of a rule file: a domain with its settings and rules.
pub struct DomainSpec {
    pub at: Location,
    pub name: Box<str>,
    pub settings: DomainSettings,
    pub rules: Vec<RuleSpec>,
}

/// What a rule file or an overlay entry sets for a whole domain.
#[derive(Clone, Default)]
pub struct DomainSettings {
    pub on_store_failure: Option<FailurePolicy>,
    pub gate: Option<(Location, Gate)>,
    pub client_keys: Vec<Box<str>>,
    pub secret_keys: Vec<Box<str>>,
    pub plans: PlanSpecs,
    pub pools: PoolSpecs,
    pub sync: Option<Counting>,
}

/// A rule as it was written, with its children.
pub struct RuleSpec {
    pub at: Location,
    pub key: Box<str>,
    pub selector: Selector,
    pub selector_at: Location,
    pub limits: Vec<LimitSpec>,
    /// The limits were written under `rate_limits` rather than `rate_limit`.
    pub uses_limit_list: bool,
    pub unlimited: bool,
    pub deny: bool,
    pub replaces: Vec<Box<str>>,
    pub metadata: Option<Box<Map<String, Value>>>,
    pub shadow_mode: bool,
    pub quota_mode: bool,
    pub share_threshold: bool,
    pub detailed_metric: bool,
    pub value_to_metric: bool,
    pub fold: bool,
    pub ipv6_prefix: Option<u8>,
    pub reservation_timeout: Option<Micros>,
    pub children: Vec<RuleSpec>,
}

impl DomainSpec {
    /// The places that use a field which the reference lacks.
    pub fn beyond_reference(&self) -> impl Iterator<Item = Location> {
        let is_beyond = |rule: &&RuleSpec| {
            matches!(rule.selector, Selector::Cidr(_) | Selector::Regex(_))
                || rule.uses_limit_list
                || rule.deny
                || rule.fold
                || rule.ipv6_prefix.is_some()
                || rule.reservation_timeout.is_some()
                || rule.limits.iter().any(|limit| !limit.options.is_empty())
        };
        let rules = self
            .rules
            .iter()
            .flat_map(RuleSpec::with_descendants)
            .filter(is_beyond)
            .map(|rule| rule.at);
        (!self.settings.is_empty())
            .then_some(self.at)
            .into_iter()
            .chain(rules)
    }
    pub fn read(node: &YamlNode, diagnostics: &mut Diagnostics) -> Option<Self> {
        let fields = Fields::read(node, Section::File, diagnostics)?;
        let settings = DomainSettings::read(&fields, diagnostics);
        let rules = rules(&fields, 1, diagnostics);
        Some(Self {
            at: fields.location("domain"),
            name: fields.text("domain")?.into(),
            settings,
            rules,
        })
    }
}

impl DomainSettings {
    pub fn read(fields: &Fields, diagnostics: &mut Diagnostics) -> Self {
        let keys = |name| {
            fields
                .list(name)
                .iter()
                .map(|key| key.text().into())
                .collect()
        };
        Self {
            client_keys: keys("client_keys"),
            pools: fields
                .node("pools")
                .map(|node| pools::read(node, diagnostics))
                .unwrap_or_default(),
            sync: diagnostics.ok_or_report(fields.sync()).flatten(),
            secret_keys: keys("secret_keys"),
            plans: fields
                .node("plans")
                .map(|node| plans::read(node, diagnostics))
                .unwrap_or_default(),
            on_store_failure: diagnostics
                .ok_or_report(fields.choice("on_store_failure", &FailurePolicy::ALL))
                .flatten(),
            gate: fields
                .node("gate")
                .and_then(|node| Some((fields.location("gate"), gate(node, diagnostics)?))),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.on_store_failure.is_none()
            && self.gate.is_none()
            && self.client_keys.is_empty()
            && self.secret_keys.is_empty()
            && self.plans.is_empty()
            && self.pools.is_empty()
            && self.sync.is_none()
    }

    /// Replaces each setting that `other` has. Keys and plans are added to those that are there.
    pub fn override_with(&mut self, other: Self) {
        self.on_store_failure = other.on_store_failure.or(self.on_store_failure);
        self.gate = other.gate.or(self.gate.take());
        self.client_keys.extend(other.client_keys);
        self.secret_keys.extend(other.secret_keys);
        self.plans.extend(other.plans);
        self.pools.extend(other.pools);
        self.sync = other.sync.or(self.sync);
    }
}

fn rules(parent: &Fields, depth: usize, diagnostics: &mut Diagnostics) -> Vec<RuleSpec> {
    let nodes = parent.list("descriptors");
    if depth > MAX_DEPTH && !nodes.is_empty() {
        let message = format!("rules nest more than {MAX_DEPTH} levels deep");
        diagnostics.error(
            parent
                .location("descriptors")
                .diagnostic(message, "use descriptors with fewer entries"),
        );
        return Vec::new();
    }
    nodes
        .iter()
        .filter_map(|node| RuleSpec::read(node, depth, diagnostics))
        .collect()
}

impl RuleSpec {
    fn read(node: &YamlNode, depth: usize, diagnostics: &mut Diagnostics) -> Option<Self> {
        let fields = Fields::read(node, Section::Rule, diagnostics)?;
        let selector = selector(&fields, diagnostics);
        let (selector_at, chosen) = diagnostics.ok_or_report(selector).unzip();
        let usable = fields.valid && chosen.is_some();
        let mut rule = Self {
            at: fields.at,
            key: fields.text("key").unwrap_or_default().into(),
            selector: chosen.unwrap_or(Selector::Any),
            selector_at: selector_at.unwrap_or(fields.at),
            limits: Vec::new(),
            uses_limit_list: !fields.list("rate_limits").is_empty(),
            unlimited: false,
            deny: fields.flag("deny"),
            replaces: Vec::new(),
            metadata: fields.node("metadata").and_then(|node| match json(node) {
                Value::Object(metadata) if !metadata.is_empty() => Some(Box::new(metadata)),
                _ => None,
            }),
            shadow_mode: fields.flag("shadow_mode"),
            quota_mode: fields.flag("quota_mode"),
            share_threshold: fields.flag("share_threshold"),
            detailed_metric: fields.flag("detailed_metric"),
            value_to_metric: fields.flag("value_to_metric"),
            fold: fields.flag("fold"),
            ipv6_prefix: fields.ipv6_prefix(),
            reservation_timeout: diagnostics
                .ok_or_report(fields.duration("reservation_timeout"))
                .flatten(),
            children: rules(&fields, depth + 1, diagnostics),
        };
        for node in fields
            .node("rate_limit")
            .into_iter()
            .chain(fields.list("rate_limits"))
        {
            rule.read_limit(node, diagnostics);
        }
        if rule.uses_limit_list && fields.node("rate_limit").is_some() {
            let message = "a rule cannot have both `rate_limit` and `rate_limits`";
            diagnostics.error(
                fields
                    .location("rate_limit")
                    .diagnostic(message, "move this limit into the list"),
            );
        }
        if usable
            && rule.share_threshold
            && matches!(rule.selector, Selector::Any | Selector::Exact(_))
        {
            let message = "`share_threshold` needs a `value` with `*`, a `cidr` or a `regex`";
            diagnostics.error(
                fields
                    .location("share_threshold")
                    .diagnostic(message, "for all values, add `value: \"*\"`"),
            );
        }
        if rule.deny && (rule.unlimited || !rule.limits.is_empty()) {
            diagnostics.warn(fields.location("deny").diagnostic(
                "this rule's limit is ignored, because of `deny`",
                "remove one",
            ));
        }
        if usable { Some(rule) } else { None }
    }

    /// This rule and all that are below it.
    pub fn with_descendants(&self) -> Vec<&Self> {
        let below = self.children.iter().flat_map(Self::with_descendants);
        std::iter::once(self).chain(below).collect()
    }

    fn read_limit(&mut self, node: &YamlNode, diagnostics: &mut Diagnostics) {
        let Some(fields) = Fields::read(node, Section::Limit, diagnostics) else {
            return;
        };
        for node in fields.list("replaces") {
            let Some(name) = Fields::read(node, Section::Replaced, diagnostics)
                .and_then(|item| item.text("name"))
            else {
                continue;
            };
            if fields.text("name") == Some(name) {
                diagnostics.error(node.at.diagnostic(
                    format!("`{name}` replaces itself"),
                    "name the limit that should give way",
                ));
            }
            self.replaces.push(name.into());
        }
        if !fields.flag("unlimited") {
            if !self.uses_limit_list {
                // Most rules have one limit, and a `Vec` would otherwise allocate room for several.
                self.limits.reserve_exact(1);
            }
            self.limits.extend(LimitSpec::read(&fields, diagnostics));
        } else if self.uses_limit_list {
            let fix = "write `rate_limit: {unlimited: true}` instead of the list";
            diagnostics.error(
                fields
                    .location("unlimited")
                    .diagnostic("`rate_limits` cannot hold `unlimited`", fix),
            );
        } else {
            limit::check_unlimited(&fields, diagnostics);
            self.unlimited = true;
        }
    }
}

fn selector(
    fields: &Fields,
    diagnostics: &mut Diagnostics,
) -> Result<(Location, Selector), Diagnostic> {
    let mut given = ["value", "cidr", "regex"]
        .into_iter()
        .filter_map(|name| Some((name, fields.node(name)?.text())));
    let Some((name, text)) = given.find(|(name, text)| *name != "value" || !text.is_empty()) else {
        return Ok((fields.at, Selector::Any));
    };
    if let Some((other, _)) = given.next() {
        return Err(fields.location(other).diagnostic(
            format!("a rule cannot have both `{name}` and `{other}`"),
            "keep one",
        ));
    }
    let at = fields.location(name);
    let selector = match name {
        "cidr" => {
            let fix = "write an address and a prefix length, such as 10.0.0.0/8 or 2001:db8::/32";
            let network = networks::parse(text)
                .ok_or_else(|| at.diagnostic(format!("`{text}` is not a network"), fix))?;
            if network != network.trunc() {
                let message = format!("`{text}` stands for all of {}", network.trunc());
                diagnostics.warn(at.diagnostic(message, "write that, or a longer prefix"));
            }
            Selector::Cidr(network.trunc())
        }
        "regex" => Selector::Regex(text.into()),
        _ if text.contains('*') => Selector::Wildcard(text.into()),
        _ => Selector::Exact(text.into()),
    };
    Ok((at, selector))
}

fn json(node: &YamlNode) -> Value {
    match &node.content {
        NodeContent::Scalar(_, ScalarValue::Null) => Value::Null,
        NodeContent::Scalar(_, ScalarValue::Flag(flag)) => (*flag).into(),
        NodeContent::Scalar(_, ScalarValue::Integer(number)) => (*number).into(),
        NodeContent::Scalar(_, ScalarValue::Float(number)) if number.is_finite() => {
            (*number).into()
        }
        NodeContent::Scalar(text, _) => text.as_ref().into(),
        NodeContent::List(items) => items.iter().map(json).collect(),
        NodeContent::Mapping(entries) => entries
            .iter()
            .map(|(key, value)| (key.text(), json(value)))
            .collect(),
    }
}

fn gate(node: &YamlNode, diagnostics: &mut Diagnostics) -> Option<Gate> {
    let fields = Fields::read(node, Section::Gate, diagnostics)?;
    let mut descriptors = Vec::new();
    for descriptor in fields.list("descriptors") {
        if descriptor.items().is_empty() {
            let message = "a gate's descriptor must be a list of one or more entries";
            let fix = "write `- [{key: remote_address, from: client_ip}]`";
            diagnostics.error(descriptor.at.diagnostic(message, fix));
        }
        let mut entries = Vec::new();
        for entry in descriptor.items() {
            entries.push(gate_entry(entry, diagnostics));
        }
        descriptors.push(entries);
    }
    Some(Gate {
        descriptors,
        ipv6_prefix: fields.ipv6_prefix().unwrap_or(DEFAULT_IPV6_PREFIX),
    })
}

fn gate_entry(node: &YamlNode, diagnostics: &mut Diagnostics) -> GateEntry {
    let mut choices = Vec::new();
    let mut next = Some(node);
    while let Some(node) = next
        && let Some(fields) = Fields::read(node, Section::GateEntry, diagnostics)
    {
        if let Some(from) = fields.text("from") {
            let source = diagnostics.ok_or_report(gate_source(from, fields.location("from")));
            if let (Some(key), Some(source)) = (fields.text("key"), source) {
                choices.push((key.into(), source));
            }
        }
        next = fields.node("otherwise");
    }
    GateEntry { choices }
}

fn gate_source(text: &str, at: Location) -> Result<GateSource, Diagnostic> {
    let (kind, name) = match text.split_once(':') {
        Some((kind, name)) => (kind, Some(name.trim())),
        None => (text, None),
    };
    match (kind, name) {
        ("client_ip", None) => Ok(GateSource::ClientIp),
        ("path", None) => Ok(GateSource::Path),
        ("method", None) => Ok(GateSource::Method),
        ("host", None) => Ok(GateSource::Host),
        ("header", Some(name)) => name.parse().map(GateSource::Header).map_err(|_| {
            at.diagnostic(
                format!("`{name}` is not a header name"),
                "write one like `header:x-user-id`",
            )
        }),
        ("query", Some(name)) if !name.is_empty() => Ok(GateSource::Query(name.into())),
        _ => {
            let known = [
                "client_ip",
                "path",
                "method",
                "host",
                "header:NAME",
                "query:NAME",
            ];
            Err(at.diagnostic(
                format!("`{text}` is not a source"),
                suggest::correction(text, &known),
            ))
        }
    }
}
