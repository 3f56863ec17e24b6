//! From the bytes of rule files to a [`RuleSet`]: decode, parse, read, overlay, lint, compile.

use std::sync::Arc;

use crate::rules::compiling::{clients, lint, merge, overlay, shorthand, tree};
use crate::rules::diagnosing::problem::{Diagnostics, Location, Placement};
use crate::rules::reading::spec::DomainSpec;
use crate::rules::reading::yaml;
use crate::rules::{Problem, Problems, RuleSet};

/// The largest total size of the documents of one load.
pub const MAX_BYTES: usize = 64 << 20;

const MAX_BEYOND_REFERENCE: usize = 20;

/// A file of rules, or an xDS resource as JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    /// The name that messages use for the document.
    pub name: String,
    /// YAML or JSON text.
    pub bytes: Vec<u8>,
}

/// The settings that change how rules load.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    /// Several documents may share a domain.
    pub merge_domains: bool,
    /// A fixed window of one month follows the calendar, and is not 30 days.
    pub calendar_months: bool,
    /// The reference's kind of rule is counted under the reference's keys.
    pub envoy_keys: bool,
}

/// The result of a load that had no errors.
#[derive(Debug)]
pub struct Loaded {
    /// The rules.
    pub rules: RuleSet,
    /// Warnings about whatever is ignored or can never match.
    pub warnings: Vec<Problem>,
}

impl RuleSet {
    /// Loads the text of one rule file. `name` is what messages call it.
    pub fn parse(name: &str, yaml: &str) -> Result<Loaded, Problems> {
        Self::load(
            &[Document {
                name: name.into(),
                bytes: yaml.into(),
            }],
            None,
            LoadOptions::default(),
        )
    }

    /// Loads all of `documents` or none.
    pub fn load(
        documents: &[Document],
        overlay: Option<&Document>,
        options: LoadOptions,
    ) -> Result<Loaded, Problems> {
        Self::load_placed(documents, overlay, &[], options)
    }

    /// Loads documents that were taken out of other files. The overlay's placement comes last.
    pub(crate) fn load_placed(
        documents: &[Document],
        overlay: Option<&Document>,
        placements: &[Placement],
        options: LoadOptions,
    ) -> Result<Loaded, Problems> {
        let mut files = Vec::new();
        let mut malformed = Vec::new();
        for Document { name, bytes } in documents.iter().chain(overlay) {
            let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
            files.push((Arc::from(name.as_str()), text));
            malformed.push(is_malformed);
        }
        let diagnostics = &mut Diagnostics::new(&files).with_placements(placements);

        // Both limits apply to all the files of a load together.
        let mut total_bytes = 0;
        let mut alias_budget = yaml::ALIAS_BUDGET;
        let mut parse = |file: usize, diagnostics: &mut Diagnostics| {
            let text = &files[file].1;
            total_bytes += text.len();
            let parsed = if total_bytes > MAX_BYTES {
                let message = format!("the rules are larger than {} MiB", MAX_BYTES >> 20);
                Err(start_of(file).diagnostic(message, "remove some"))
            } else if malformed[file] {
                Err(first_invalid_byte(file, text)
                    .diagnostic("this is not UTF-8", "save it as UTF-8"))
            } else {
                yaml::parse(file as u32, text, &mut alias_budget, diagnostics)
            };
            diagnostics.ok_or_report(parsed)
        };

        let (mut domains, mut beyond_reference) = (Vec::new(), Vec::new());
        for file in 0..documents.len() {
            let Some(nodes) = parse(file, diagnostics) else {
                continue;
            };
            if nodes.is_empty() {
                diagnostics.error(start_of(file).diagnostic(
                    "this file is empty: it has no `domain`",
                    "add one, or remove the file",
                ));
            }
            // The reference reads only the first document of a file.
            beyond_reference.extend(nodes.get(1).map(|second| second.at));
            for node in &nodes {
                if let Some(domain) = DomainSpec::read(node, diagnostics) {
                    domains.push(domain);
                }
            }
        }
        beyond_reference.extend(
            domains
                .iter()
                .flat_map(DomainSpec::beyond_reference)
                .take(MAX_BEYOND_REFERENCE),
        );
        let mut domains = merge::merge(domains, options.merge_domains, diagnostics);
        if overlay.is_some() {
            // The overlay is the last of `files`.
            for node in parse(documents.len(), diagnostics).unwrap_or_default() {
                overlay::apply(&node, &mut domains, diagnostics);
            }
        }
        for domain in &mut domains {
            shorthand::expand(domain, diagnostics);
        }
        // Rules with errors are missing from the specs, which would mislead the lints.
        if !diagnostics.has_errors() {
            for domain in &domains {
                lint::check(domain, diagnostics);
                clients::check(domain, options.envoy_keys, diagnostics);
            }
        }
        let mut rules = tree::compile(
            domains,
            options.calendar_months,
            options.envoy_keys,
            diagnostics,
        );
        rules.beyond_reference = beyond_reference
            .into_iter()
            .map(|at| diagnostics.origin(at).to_string())
            .collect();
        // The order of the files and their names change nothing.
        let mut digests: Vec<_> = files
            .iter()
            .map(|(_, text)| *blake3::hash(text.as_bytes()).as_bytes())
            .collect();
        digests.sort_unstable();
        rules.digest = blake3::hash(digests.as_flattened()).to_hex()[..12].into();
        Ok(Loaded {
            rules,
            warnings: diagnostics.finish()?,
        })
    }
}

fn start_of(file: usize) -> Location {
    Location {
        file: file as u32,
        line: 1,
        offset: 0,
    }
}

/// Finds where decoding first replaced invalid UTF-8 in `text`.
fn first_invalid_byte(file: usize, text: &str) -> Location {
    let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
    Location {
        file: file as u32,
        line: text[..offset].matches('\n').count() as u32 + 1,
        offset: offset as u32,
    }
}
