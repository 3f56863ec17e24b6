//! The callers file: who the callers are, how each is recognised, and what each may do.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ahash::AHashMap;
use anyhow::{Context, anyhow, bail, ensure};
use ipnet::IpNet;
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::rules::{RuleSet, Wildcard};

/// What logs and metrics call whoever holds the admin token.
pub const ADMIN: &str = "admin-token";
/// What logs and metrics call a caller that is not recognised.
pub const UNKNOWN: &str = "unknown";
const MAX_NAME_BYTES: usize = 128;

type Sha256 = [u8; 32];

/// Something that a caller may be allowed to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    /// Ask for decisions
    Check,
    /// Give hits back
    Refund,
    /// Set a limit in the request
    Override,
    /// Read usage, clients and metrics
    Read,
    /// Reset counters and change clients
    Manage,
}

impl fmt::Display for Verb {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Check => "check",
            Self::Refund => "refund",
            Self::Override => "override",
            Self::Read => "read",
            Self::Manage => "manage",
        })
    }
}

/// The name and the rights of one entry.
#[derive(Debug)]
pub struct Caller {
    pub name: Arc<str>,
    domains: Vec<Wildcard>,
    verbs: Vec<Verb>,
}

impl Caller {
    pub fn admin() -> Self {
        Self {
            name: ADMIN.into(),
            domains: vec![Wildcard::new("*")],
            verbs: vec![Verb::Read, Verb::Manage],
        }
    }

    pub fn may(&self, verb: Verb) -> bool {
        self.verbs.contains(&verb)
    }

    pub fn has_every_domain(&self) -> bool {
        self.domains.iter().any(Wildcard::matches_everything)
    }

    pub fn has_domain(&self, domain: &[u8]) -> bool {
        self.domains.iter().any(|pattern| pattern.matches(domain))
    }
}

/// One version of the callers file.
#[derive(Debug, Default)]
pub struct Callers {
    by_token: AHashMap<Sha256, Arc<Caller>>,
    /// These are in the order of the file.
    by_certificate: Vec<(String, Arc<Caller>)>,
    /// The narrowest network comes first.
    by_network: Vec<(IpNet, Arc<Caller>)>,
    names: BTreeSet<Arc<str>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    callers: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    token_sha256: Option<String>,
    certificate: Option<String>,
    network: Option<String>,
    domains: Vec<String>,
    may: Vec<Verb>,
}

impl Callers {
    /// An error never quotes a line or a credential, in case someone has pasted a token into the file.
    pub fn parse(path: &Path, bytes: &[u8]) -> anyhow::Result<Self> {
        let path = path.display();
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_malformed, "{path} is not UTF-8");
        let file: File = serde_saphyr::from_str(&text)
            .map_err(|error| anyhow!("{path}: {}", error.without_snippet()))?;
        let mut callers = Self::default();
        for entry in file.callers {
            let line = entry.referenced.line();
            callers
                .add(entry.value)
                .with_context(|| format!("{path}:{line}"))?;
        }
        callers
            .by_network
            .sort_by_key(|(network, _)| Reverse(network.prefix_len()));
        Ok(callers)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(|name| &**name)
    }

    /// The names of the callers with an entry that covers none of the rules' domains.
    pub fn without_domain(&self, rules: &RuleSet) -> BTreeSet<&str> {
        let callers = self
            .by_token
            .values()
            .chain(self.by_certificate.iter().map(|(_, caller)| caller))
            .chain(self.by_network.iter().map(|(_, caller)| caller));
        let lacking = callers.filter(|caller| {
            !rules
                .domains()
                .any(|domain| caller.has_domain(domain.name.as_bytes()))
        });
        lacking.map(|caller| &*caller.name).collect()
    }

    /// The lookup is by hash, so its timing tells nothing about a token.
    pub fn with_token(&self, token: &[u8]) -> Option<&Arc<Caller>> {
        self.by_token.get(&token_sha256(token))
    }

    pub fn with_certificate(&self, names: &[String]) -> Option<&Arc<Caller>> {
        let mut entries = self.by_certificate.iter();
        let (_, caller) = entries.find(|(name, _)| names.contains(name))?;
        Some(caller)
    }

    pub fn with_address(&self, address: IpAddr) -> Option<&Arc<Caller>> {
        let mut entries = self.by_network.iter();
        let (_, caller) = entries.find(|(network, _)| network.contains(&address))?;
        Some(caller)
    }

    fn add(&mut self, entry: Entry) -> anyhow::Result<()> {
        check_name(&entry.name)?;
        ensure!(
            !entry.domains.is_empty() && !entry.domains.contains(&String::new()),
            "`domains` needs at least one name or pattern, such as \"*\", and none may be empty"
        );
        ensure!(!entry.may.is_empty(), "`may` needs at least one verb");
        let caller = Arc::new(Caller {
            name: entry.name.into(),
            domains: entry.domains.iter().map(|it| Wildcard::new(it)).collect(),
            verbs: entry.may,
        });
        self.names.insert(caller.name.clone());
        match (entry.token_sha256, entry.certificate, entry.network) {
            (Some(digits), None, None) => self.add_token(&digits, caller),
            (None, Some(name), None) => self.add_certificate(name, caller),
            (None, None, Some(network)) => self.add_network(&network, caller),
            _ => bail!(
                "an entry needs exactly one of `token_sha256`, `certificate` and `network`; \
                 a caller with several gets an entry for each"
            ),
        }
    }

    fn add_token(&mut self, digits: &str, caller: Arc<Caller>) -> anyhow::Result<()> {
        let mut hash = Sha256::default();
        ensure!(
            hex::decode_to_slice(digits, &mut hash).is_ok(),
            "`token_sha256` must be 64 hexadecimal digits, as `headgate token` prints them"
        );
        // A script that hashes an unset variable would otherwise let in every empty token.
        ensure!(
            hash != token_sha256(b""),
            "`token_sha256` is the hash of an empty token"
        );
        if let Some(first) = self.by_token.insert(hash, caller) {
            bail!("`{}` already has this token", first.name);
        }
        Ok(())
    }

    fn add_certificate(&mut self, mut name: String, caller: Arc<Caller>) -> anyhow::Result<()> {
        ensure!(
            !name.is_empty(),
            "`certificate` must be a DNS name or a URI"
        );
        // Letter case matters in a URI, but not in a DNS name.
        if !name.contains(':') {
            name.make_ascii_lowercase();
        }
        if let Some((_, first)) = self.by_certificate.iter().find(|(it, _)| *it == name) {
            bail!("`{}` already has this certificate", first.name);
        }
        self.by_certificate.push((name, caller));
        Ok(())
    }

    fn add_network(&mut self, text: &str, caller: Arc<Caller>) -> anyhow::Result<()> {
        let network = match text.parse::<IpAddr>() {
            Ok(address) => Some(address.to_canonical().into()),
            Err(_) => text.parse::<IpNet>().ok(),
        };
        let network = network
            .context("`network` must be an address, or a network such as 10.0.0.0/8")?
            .trunc();
        if let Some((_, first)) = self.by_network.iter().find(|(it, _)| *it == network) {
            bail!("`{}` already has this network", first.name);
        }
        self.by_network.push((network, caller));
        Ok(())
    }
}

/// Checks that a caller's name can stand in a log line and in a metric's label.
pub fn check_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
        "a caller's name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
    );
    ensure!(
        name != ADMIN && name != UNKNOWN,
        "the name `{name}` is reserved"
    );
    Ok(())
}

pub fn token_sha256(token: &[u8]) -> Sha256 {
    let mut hash = Sha256::default();
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, token).as_ref());
    hash
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The SHA-256 of `test`.
    const HASH: &str = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";

    /// A file with an entry `c0`, `c1` and so on for each credential.
    fn file(credentials: &[&str]) -> String {
        let mut text = "callers:\n".to_owned();
        for (index, credential) in credentials.iter().enumerate() {
            text += &format!("  - {{name: c{index}, {credential}, domains: [a], may: [check]}}\n");
        }
        text
    }

    fn parse(text: impl AsRef<[u8]>) -> Result<Callers, String> {
        Callers::parse(Path::new("callers.yaml"), text.as_ref()).map_err(|it| format!("{it:#}"))
    }

    fn name(found: Option<&Arc<Caller>>) -> Option<&str> {
        found.map(|caller| &*caller.name)
    }

    #[test]
    fn a_file_loads_however_it_was_saved() {
        let text = file(&[&format!("token_sha256: {HASH}")]);
        let utf16 = format!("\u{feff}{text}");
        for bytes in [
            text.clone().into_bytes(),
            text.replace(HASH, &HASH.to_uppercase()).into_bytes(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            let callers = parse(bytes).unwrap();
            assert_eq!(name(callers.with_token(b"test")), Some("c0"));
            assert_eq!(name(callers.with_token(HASH.as_bytes())), None);
        }
    }

    #[test]
    fn a_hash_that_looks_like_a_number_is_still_text() {
        parse(file(&[&format!("token_sha256: {}", "0".repeat(64))])).unwrap();
    }

    #[test]
    fn the_narrowest_network_wins() {
        let callers = parse(file(&[
            "network: 10.0.0.0/8",
            "network: 10.1.2.3",
            "network: 10.1.0.0/16",
            "network: '2001:db8::/32'",
        ]));
        let callers = callers.unwrap();
        for (address, expected) in [
            ("10.2.0.1", Some("c0")),
            ("10.1.2.3", Some("c1")),
            ("10.1.2.4", Some("c2")),
            ("2001:db8::1", Some("c3")),
            ("11.0.0.1", None),
        ] {
            let found = callers.with_address(address.parse().unwrap());
            assert_eq!(name(found), expected, "{address}");
        }
    }

    #[test]
    fn letter_case_matters_in_a_uri_but_not_in_a_dns_name() {
        let text = file(&["certificate: Envoy.Test", "certificate: 'spiffe://a/B'"]);
        let callers = parse(text).unwrap();
        let find = |given: &str| name(callers.with_certificate(&[given.to_owned()]));
        assert_eq!(find("envoy.test"), Some("c0"));
        assert_eq!(find("spiffe://a/B"), Some("c1"));
        assert_eq!(find("spiffe://a/b"), None);
    }

    #[test]
    fn errors_name_the_cause_and_quote_no_credential() {
        let token = format!("token_sha256: {HASH}");
        let empty = format!("token_sha256: {}", hex::encode(token_sha256(b"")));
        let good = file(&["network: 10.0.0.1"]);
        for (text, cause) in [
            (file(&["token_sha256: hunter2"]), ":2: `token_sha256` must"),
            (file(&["token: hunter2"]), "unknown field"),
            (file(&["token_sha256: [hunter2"]), "line 2"),
            (file(&["network: hunter2"]), "`network` must"),
            (file(&[&empty]), "an empty token"),
            (file(&[&token, &token]), ":3: `c0` already has this token"),
            (
                file(&["network: 10.0.0.0/8", "network: 10.1.0.0/8"]),
                "already has this network",
            ),
            (
                file(&["certificate: a.test", "certificate: A.test"]),
                "already has this certificate",
            ),
            (file(&["certificate: a, network: '::1'"]), "exactly one of"),
            (good.replace("network: 10.0.0.1,", ""), "exactly one of"),
            (good.replace("[check]", "[chek]"), "chek"),
            (good.replace("[check]", "[]"), "`may` needs"),
            (good.replace("[a]", "[]"), "`domains` needs"),
            (good.replace("c0", "unknown"), "reserved"),
            (String::new(), "callers.yaml"),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.starts_with("callers.yaml"), "{error}");
            assert!(error.contains(cause), "{text} gave {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
