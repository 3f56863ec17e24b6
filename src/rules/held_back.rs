//! What a load left out, when a bad file holds back only its own domains.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use regex::Regex;

use crate::rules::diagnosing::problem::Diagnostics;
use crate::rules::reading::yaml::{self, NodeContent, YamlNode};
use crate::rules::{Document, RuleSet};

#[derive(Debug, Default)]
pub struct HeldBack {
    /// The files that are not in force as they now stand.
    pub files: Vec<String>,
    /// There is a message for each group of files that did not load.
    pub causes: Vec<String>,
    /// The domains that those files name.
    pub domains: BTreeSet<String>,
    /// Patterns for the domains that may be meant by a file which has never loaded and names none.
    pub unnamed_domains: Vec<String>,
}

impl RuleSet {
    /// Whether the domain has no rules because its file has never loaded.
    pub(crate) fn is_held_back(&self, domain: &[u8]) -> bool {
        let held = &self.held_back;
        !held.files.is_empty() && self.domain(domain).is_none() && {
            let name = String::from_utf8_lossy(domain);
            held.domains.contains(&*name)
                || held
                    .unnamed_domains
                    .iter()
                    .any(|pattern| matches_pattern(pattern, &name))
        }
    }
}

impl Document {
    /// The domains that the document names, as far as can be told even if it has errors.
    pub fn domains(&self) -> BTreeSet<String> {
        let (text, _, _) = encoding_rs::UTF_8.decode(&self.bytes);
        let files = [(Arc::from(self.name.as_str()), text)];
        let text = &files[0].1;
        let mut alias_budget = yaml::ALIAS_BUDGET;
        match yaml::parse(0, text, &mut alias_budget, &mut Diagnostics::new(&files)) {
            Ok(nodes) => nodes.iter().filter_map(domain_of).collect(),
            Err(_) => domains_in_broken_text(text),
        }
    }
}

fn domain_of(node: &YamlNode<'_>) -> Option<String> {
    let NodeContent::Mapping(fields) = &node.content else {
        return None;
    };
    let (_, name) = fields.iter().find(|(key, _)| key.text() == "domain")?;
    if name.is_null() || name.text().is_empty() {
        return None;
    }
    Some(name.text().to_owned())
}

/// Finds `domain:` at the start of a line, or as the first field of a JSON object. An indented one
/// is left alone, since it may be a rule's metadata that names another team's domain.
fn domains_in_broken_text(text: &str) -> BTreeSet<String> {
    static DOMAIN: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r#"(?m)^(?:\{\s*)?["']?domain["']?[ \t]*:[ \t]*["']?([^\s"',}#]+)"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    let found = DOMAIN.captures_iter(text);
    found.map(|groups| groups[1].to_owned()).collect()
}

/// Whether a domain's name fits a pattern in which `*` stands for any text.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name
        .strip_prefix(first)
        .and_then(|name| name.strip_suffix(last));
    between.is_some_and(|between| {
        middle
            .split('*')
            .try_fold(between, |left, part| Some(left.split_once(part)?.1))
            .is_some()
    })
}
