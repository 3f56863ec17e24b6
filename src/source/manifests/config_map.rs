//! Takes rule files and the overlay out of ConfigMaps, and notes which lines they came from.

use std::borrow::Cow;
use std::sync::Arc;

use super::recognise::{Kind, Recogniser};
use crate::rules::yaml::YamlNode;
use crate::rules::{Diagnostics, Document, Placement};

/// What the ConfigMaps of one load hold.
#[derive(Default)]
pub struct Contents {
    pub rules: Vec<(Document, Placement)>,
    pub overlay: Option<(Document, Placement)>,
}

pub struct Unpacker<'a> {
    /// The name and the text of each file of manifests.
    files: &'a [(Arc<str>, Cow<'a, str>)],
    recogniser: Recogniser,
    pub contents: Contents,
}

impl<'a> Unpacker<'a> {
    pub fn new(files: &'a [(Arc<str>, Cow<'a, str>)], recogniser: Recogniser) -> Self {
        Self {
            files,
            recogniser,
            contents: Contents::default(),
        }
    }

    pub fn unpack(&mut self, manifest: &YamlNode, diagnostics: &mut Diagnostics) {
        match manifest.get("kind").map(YamlNode::text) {
            Some("ConfigMap") => self.config_map(manifest, diagnostics),
            // `kubectl get` prints several objects as one list.
            Some("List") => {
                for item in items(manifest) {
                    self.unpack(item, diagnostics);
                }
            }
            // The items of the API's own list have no `kind`.
            Some("ConfigMapList") => {
                for item in items(manifest) {
                    self.config_map(item, diagnostics);
                }
            }
            _ => {}
        }
    }

    fn config_map(&mut self, manifest: &YamlNode, diagnostics: &mut Diagnostics) {
        let Some(data) = manifest.get("data") else {
            return;
        };
        let rules_before = self.contents.rules.len();
        let mut others = Vec::new();
        for (key, value) in data.entries() {
            // A server skips the files of a mounted ConfigMap whose names start with a dot.
            if key.text().starts_with('.') {
                continue;
            }
            if !value.entries().is_empty() {
                diagnostics.error(key.at.diagnostic(
                    format!("`{}` must be text, not a mapping", key.text()),
                    "write `|` after the colon",
                ));
                continue;
            }
            match self.recogniser.kind(value.text()) {
                Kind::Rules => self.contents.rules.push(self.document(value)),
                Kind::Overlay if self.contents.overlay.is_some() => {
                    diagnostics.error(key.at.diagnostic(
                        "this is a second overlay",
                        "give the manifests of one server at a time",
                    ))
                }
                Kind::Overlay => self.contents.overlay = Some(self.document(value)),
                Kind::Other => others.push(key),
            }
        }
        if self.contents.rules.len() > rules_before {
            for key in others {
                diagnostics.warn(key.at.diagnostic(
                    format!(
                        "`{}` is not checked, because it does not look like rules",
                        key.text()
                    ),
                    "a server fails to load a rule folder that holds such a file: correct it, or mount it elsewhere",
                ));
            }
        }
    }

    fn document(&self, value: &YamlNode) -> (Document, Placement) {
        let (name, file) = &self.files[value.at.file as usize];
        let document = Document {
            name: name.to_string(),
            bytes: value.text().into(),
        };
        (document, placement(value, file))
    }
}

fn items<'n>(list: &'n YamlNode<'n>) -> &'n [YamlNode<'n>] {
    list.get("items").map_or(&[], YamlNode::items)
}

/// Only a `|` block keeps its lines as the file has them, so the two are compared.
fn placement(value: &YamlNode, file: &str) -> Placement {
    // The location of a block is that of its first line that is not blank.
    let lines = value.text().lines().map(str::trim);
    let blank = lines.clone().take_while(|line| line.is_empty()).count();
    let written = file.get(value.at.offset as usize..).unwrap_or_default();
    let mut pairs = lines.skip(blank).zip(written.lines().map(str::trim));
    match value.at.line.checked_sub(blank as u32 + 1) {
        Some(before) if pairs.all(|(read, written)| read == written) => Placement::After(before),
        _ => Placement::Within(value.at.line),
    }
}
