//! Turns an HTTP request into descriptors, so that every spelling of one thing gives the same value.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use http::HeaderMap;
use percent_encoding::percent_decode;

use crate::rules::address::{ClientNetwork, embedded_ipv4};
use crate::rules::{Domain, Effect, GateEntry, GateSource, Rule, RuleSet, Selector};

/// The keys and values of one descriptor.
pub type Entries<'rules> = Vec<(&'rules str, Vec<u8>)>;

/// An HTTP request, as a proxy or its log describes it.
pub struct HttpRequest<'a> {
    pub client: Option<IpAddr>,
    pub uri: Option<&'a [u8]>,
    pub method: Option<&'a [u8]>,
    pub host: Option<&'a [u8]>,
    pub headers: &'a HeaderMap,
}

impl HttpRequest<'_> {
    /// A descriptor that lacks a source is left out. So is a repeat, which would charge the request twice.
    pub fn descriptors<'rules>(
        &self,
        rules: &RuleSet,
        domain: &'rules Domain,
    ) -> Vec<Entries<'rules>> {
        let mut descriptors = Vec::new();
        for entries in &domain.gate.descriptors {
            if let Some(descriptor) = self.descriptor(entries, rules, domain)
                && !descriptors.contains(&descriptor)
            {
                descriptors.push(descriptor);
            }
        }
        descriptors
    }

    /// Whether a segment is `..` to some servers and a name to others, because it has an encoded slash or
    /// a parameter.
    pub fn has_ambiguous_path(&self) -> bool {
        let is_ambiguous = |segment: &[u8]| {
            let decoded = Cow::from(percent_decode(segment));
            let mut parts = decoded.split(|&byte| byte == b'/');
            *decoded != *b".." && parts.any(|part| before(part, b";") == b"..")
        };
        before(self.uri.unwrap_or_default(), b"?#")
            .split(|&byte| byte == b'/')
            .any(is_ambiguous)
    }

    fn descriptor<'rules>(
        &self,
        entries: &'rules [GateEntry],
        rules: &RuleSet,
        domain: &Domain,
    ) -> Option<Entries<'rules>> {
        let mut descriptor = Entries::new();
        for entry in entries {
            let (key, source, value) = entry
                .choices
                .iter()
                .find_map(|(key, source)| Some((&**key, source, self.value(source)?)))?;
            descriptor.push((key, value));
            if *source == GateSource::ClientIp
                && let IpAddr::V6(address) = self.client?.to_canonical()
            {
                let entries = descriptor
                    .iter()
                    .map(|(key, value)| (key.as_bytes(), &value[..]));
                let client = ipv6_client(
                    address,
                    rules.find(domain, entries),
                    domain.gate.ipv6_prefix,
                );
                descriptor.last_mut()?.1 = client.into();
            }
        }
        Some(descriptor)
    }

    pub fn value(&self, source: &GateSource) -> Option<Vec<u8>> {
        let value = match source {
            GateSource::ClientIp => self.client?.to_canonical().to_string().into(),
            GateSource::Path => path(self.uri?),
            GateSource::Method => self.method?.to_ascii_uppercase(),
            GateSource::Host => host(self.host?),
            GateSource::Header(name) => self.headers.get(name)?.as_bytes().to_vec(),
            GateSource::Query(name) => {
                let query = before(self.uri?, b"#")
                    .splitn(2, |&byte| byte == b'?')
                    .nth(1)?;
                form_urlencoded::parse(query)
                    .find(|(key, _)| **key == **name)?
                    .1
                    .into_owned()
                    .into()
            }
        };
        Some(value).filter(|value| !value.is_empty())
    }
}

/// The value for an IPv6 client whose whole address reaches `rule`. It is the client's network, unless the
/// rule names less than that and so would no longer match.
fn ipv6_client(address: Ipv6Addr, rule: Option<&Rule>, prefix: u8) -> String {
    let is_denied = rule.is_some_and(|rule| matches!(rule.effect, Effect::Deny));
    let holds_ipv4 = embedded_ipv4(address).is_some();
    match rule.map(|rule| &rule.selector) {
        Some(Selector::Exact(_)) => address.to_string(),
        Some(Selector::Cidr(network)) if holds_ipv4 && (is_denied || network.prefix_len() > 0) => {
            address.to_string()
        }
        Some(Selector::Cidr(network)) if network.prefix_len() > prefix => network.to_string(),
        _ => ClientNetwork::of(IpAddr::from(address).into(), prefix).to_string(),
    }
}

/// An address as proxies write it: with or without brackets and a port.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    let address = text.parse().map(|with_port: SocketAddr| with_port.ip());
    address
        .or_else(|_| text.trim_matches(['[', ']']).parse())
        .ok()
        .map(|address| address.to_canonical())
}

/// The path, decoded, with no parameters and no empty or dot segments, and so no closing slash.
fn path(uri: &[u8]) -> Vec<u8> {
    let target = before(uri, b"?#");
    let scheme = before(target, b":/");
    let path = match target[scheme.len()..].strip_prefix(b"://") {
        Some(rest) => &rest[before(rest, b"/").len()..],
        None => target,
    };
    let decoded: Vec<u8> = percent_decode(path).collect();
    let mut segments = Vec::new();
    for segment in decoded.split(|&byte| byte == b'/') {
        // Servlet containers serve `/login;a=b` as `/login`, and a proxy in between may decode a `%3B`.
        match before(segment, b";") {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            name => segments.push(name),
        }
    }
    [b"/", &segments.join(&b'/')[..]].concat()
}

/// The first host of a list, in lower case, with no port or closing dot.
fn host(text: &[u8]) -> Vec<u8> {
    let name = match text.strip_prefix(b"[") {
        Some(address) => before(address, b"]"),
        None => before(text, b":,"),
    };
    name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase()
}

fn before<'a>(text: &'a [u8], stops: &[u8]) -> &'a [u8] {
    &text[..text
        .iter()
        .position(|byte| stops.contains(byte))
        .unwrap_or(text.len())]
}
