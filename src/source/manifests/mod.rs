//! Loads rules for the commands, which also take them from Kubernetes manifests and from standard input.

mod config_map;
mod recognise;

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use self::config_map::{Contents, Unpacker};
use self::recognise::{Recogniser, is_manifest};
use super::Options;
use super::files::RulePaths;
use crate::rules::yaml::{self, YamlNode};
use crate::rules::{Diagnostics, Document, Loaded, MAX_BYTES, Problem, Problems, RuleSet};

/// What messages call the rules at `path`.
pub fn name(path: &Path) -> String {
    if path == "-" {
        "<stdin>".into()
    } else {
        path.display().to_string()
    }
}

/// Loads files, folders, and standard input for `-`, as one set of rules. The error for bad rules is a [`Problems`].
pub fn load(paths: &[impl AsRef<Path>], options: &Options) -> anyhow::Result<Loaded> {
    let mut files = RulePaths {
        rules: None,
        overlay: options.overlay.clone(),
    }
    .read()?;
    let mut documents = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        if path == "-" {
            documents.push(read_standard_input(path)?);
        } else {
            documents.extend_from_slice(
                &RulePaths {
                    rules: Some(path.into()),
                    overlay: None,
                }
                .read()?
                .rules,
            );
        }
    }
    files.rules = documents.into();
    let overlay = files.overlay.as_ref();
    let Some((contents, mut warnings)) = unpack(&files.rules)? else {
        return Ok(RuleSet::load(&files.rules, overlay, options.load)?);
    };

    let (documents, mut placements): (Vec<_>, Vec<_>) = contents.rules.into_iter().unzip();
    let overlay = match (overlay, &contents.overlay) {
        (None, Some((document, placement))) => {
            placements.push(*placement);
            Some(document)
        }
        (given, _) => given,
    };
    let mut loaded = RuleSet::load_placed(&documents, overlay, &placements, options.load)?;
    loaded.warnings.append(&mut warnings);
    Ok(loaded)
}

fn read_standard_input(path: &Path) -> anyhow::Result<Document> {
    let mut bytes = Vec::new();
    io::stdin()
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "standard input holds more than the limit of {} MiB of rules",
        MAX_BYTES >> 20
    );
    Ok(Document {
        name: name(path),
        bytes,
    })
}

/// Returns what the manifests hold, with warnings, or `None` if the files should load as they are.
fn unpack(documents: &[Document]) -> Result<Option<(Contents, Vec<Problem>)>, Problems> {
    let mut files: Vec<(Arc<str>, Cow<'_, str>)> = Vec::new();
    for Document { name, bytes } in documents {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            // The loader says where.
            return Ok(None);
        }
        files.push((name.as_str().into(), text));
    }
    let diagnostics = &mut Diagnostics::new(&files);
    let mut alias_budget = yaml::ALIAS_BUDGET;
    let mut nodes = Vec::new();
    let mut syntax_errors = Vec::new();
    for (file, (_, text)) in (0..).zip(&files) {
        match yaml::parse(file, text, &mut alias_budget, diagnostics) {
            Ok(parsed) => nodes.extend(parsed),
            Err(error) => syntax_errors.push(error),
        }
    }

    let mut recogniser = Recogniser::default();
    let Some(first) = nodes.iter().find(|node| is_manifest(node)) else {
        for node in &nodes {
            report_helm_values(node, &mut recogniser, diagnostics);
        }
        return diagnostics.finish().map(|_| None);
    };
    for error in syntax_errors {
        diagnostics.error(error);
    }
    let mut unpacker = Unpacker::new(&files, recogniser);
    for node in &nodes {
        if is_manifest(node) {
            unpacker.unpack(node, diagnostics);
        } else {
            // Passing over it would approve a rule folder that a server refuses.
            diagnostics.error(node.at.diagnostic(
                "this is not a Kubernetes manifest, but it comes with some",
                "keep manifests and rule files apart, and give one kind at a time",
            ));
        }
    }
    if unpacker.contents.rules.is_empty() && !diagnostics.has_errors() {
        diagnostics.error(first.at.diagnostic(
            "no ConfigMap in these manifests holds rules",
            "a rule file is a text under a ConfigMap's `data`, with `domain` and `descriptors`",
        ));
    }
    Ok(Some((unpacker.contents, diagnostics.finish()?)))
}

/// A chart may change its values as it renders them, so the rules in them are pointed at and not loaded.
fn report_helm_values(node: &YamlNode, recogniser: &mut Recogniser, diagnostics: &mut Diagnostics) {
    let is_overlay = node.entries().len() == 1 && node.get("overlay").is_some();
    if is_overlay || node.entries().is_empty() || node.get("descriptors").is_some() {
        return;
    }
    let keys = recogniser.keys_to_rules(node).unwrap_or_default();
    let Some(last) = keys.last() else { return };
    let path: Vec<_> = keys.iter().map(|key| key.text()).collect();
    diagnostics.error(last.at.diagnostic(
        format!(
            "this file looks like Helm values, with rules inside `{}`",
            path.join(".")
        ),
        "render the chart and give its output, as in `helm template CHART --values FILE | headgate check -`",
    ));
}
